"""Command-line flags generated from the option dataclasses, so that each option is defined once."""

import functools
import inspect
import typing
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from treegen.errors import OptionError
from treegen.options import format_flag, get_choices

_HELP_PANELS = [
    "Learning",
    "Size",
    "Columns",
    "Constraints",
    "Scale",
    "Weights",
    "Outputs",
    "Code",
    "SQL",
    "Reading",
    "Database",
]
FLAG_METAVAR = " "  # The metavar of a flag. Without one, the help would show its Python type.

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.", show_default=False)]
DataPath = Annotated[str, typer.Argument(metavar="DATA", help="A table, or - for standard input.", show_default=False)]
TargetOption = Annotated[str, typer.Option("--target", "-t", metavar="COL", help="The column to predict.")]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write. Default: standard output.")
]
OutputModelOption = Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The model file to write.")]
OptionalData = Annotated[
    str | None, typer.Argument(metavar="DATA", help="A table, or - for standard input.", show_default=False)
]
DbOption = Annotated[
    str | None, typer.Option("--db", metavar="URL", help="Count the rows in this database, read-only.")
]
DbTableOption = Annotated[str | None, typer.Option("--table", metavar="NAME", help="The table of that database.")]
AsJson = Annotated[bool, typer.Option("--json", metavar=FLAG_METAVAR, help="Print the result as JSON.")]


def with_options(*groups: type, only: Sequence[str] = (), exclude: Sequence[str] = ()) -> Callable[[Any], Any]:
    """Return a decorator that adds a flag per field of `groups`, and passes those that the user set as `options`."""
    selected = {
        f.name: f for group in groups for f in fields(group) if (not only or f.name in only) and f.name not in exclude
    }
    ordered = sorted(selected.values(), key=lambda option: _HELP_PANELS.index(option.metadata["panel"]))
    sizes = Counter(option.metadata["panel"] for option in ordered)  # One flag needs no panel of its own.
    flags = [_build_cli_parameter(f, f.metadata["panel"] if sizes[f.metadata["panel"]] > 1 else None) for f in ordered]

    def decorate(command: Any) -> Any:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in selected}
            set_by_user = {name: value for name, value in values.items() if value is not None and value is not False}
            options = {name: _parse_option_value(selected[name], value) for name, value in set_by_user.items()}
            return command(**arguments, options=options)

        declared = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in declared] + flags
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def _has_container_type(option: Field[Any], container: type) -> bool:
    return any(typing.get_origin(part) is container for part in (option.type, *typing.get_args(option.type)))


def _build_cli_parameter(option: Field[Any], panel: str | None) -> inspect.Parameter:
    types = (option.type, *typing.get_args(option.type))
    choices = get_choices(option.type)
    value_type: Any = bool if bool in types else str  # Not int or float, so that the option's own check reports errors.
    if _has_container_type(option, Mapping) or _has_container_type(option, Sequence):
        value_type = list[str]
    flag = typer.Option(
        format_flag(option),
        help=option.metadata["help"] + (f" One of: {', '.join(choices)}." if choices else ""),
        metavar=option.metadata["metavar"]
        or ("WORD" if choices else "N" if int in types else "X" if float in types else FLAG_METAVAR),
        rich_help_panel=panel,
        show_default=False,
        autocompletion=(lambda: list(choices)) if choices else None,
    )
    annotation: Any = Annotated[value_type if value_type is bool else value_type | None, flag]
    default = False if value_type is bool else None
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parse_option_value(option: Field[Any], value: Any) -> Any:
    if option.default is True:  # The flag turns it off.
        return False
    for number_type in {int, float} & {option.type, *typing.get_args(option.type)}:
        with suppress(ValueError):
            return number_type(value)
    if not _has_container_type(option, Mapping):
        return value
    if value == ["balanced"]:
        return "balanced"
    if invalid := [pair for pair in value if "=" not in pair]:
        raise OptionError(f"--{option.name.replace('_', '-')} takes {option.metadata['metavar']}, not {invalid[0]!r}.")
    split = str.partition if option.name == "order" else str.rpartition  # A category or class may contain "=".
    return {key: item for key, _, item in (split(pair, "=") for pair in value)}


def _hide_types(parameters: list[Any]) -> None:
    """Hide the Python types that typer's help prints beside arguments and its built-in flags."""
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or parameter.metavar is None:
            setattr(parameter, "display_type_rich", lambda ctx: None)  # noqa: B010


def _apply_config(context: typer.Context, path: str | None) -> None:
    """Make the values in the file at `path` the defaults of the command, so that flags win."""
    if path is not None:
        from treegen.cli.config import read_default_values

        group: Any = context.find_root().command
        context.default_map = read_default_values(
            path, str(context.info_name), list(group.commands), context.command.params
        )


def add_config_option(command: Any) -> None:
    """Add the parameter `config` to the signature of `command`, which must accept and ignore it."""
    help_text = "A TOML file that holds flags, in a table for each command."
    flag = typer.Option(metavar="FILE", help=help_text, is_eager=True, callback=_apply_config)
    parameters = list(inspect.signature(command).parameters.values())
    parameters.append(
        inspect.Parameter(
            "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, flag]
        )
    )
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


class CliCommand(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class CliCommandGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types(self.get_params(ctx))
        super().format_help(ctx, formatter)
