"""Backend loading. A backend is a directory of templates with a `target.toml`; the user's directory has priority."""

import tomllib
import traceback
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import jinja2
import msgspec
from msgspec import Struct, field

from treegen.codegen.escaping import IdentifierCase, to_pascal_case
from treegen.errors import FileError, OptionError, TreegenError, build_not_found_error

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_WHEEL_TEMPLATES = _PACKAGE_DIRECTORY / "_templates"
BUILTIN_TEMPLATE_DIRECTORY = _WHEEL_TEMPLATES if _WHEEL_TEMPLATES.is_dir() else _PACKAGE_DIRECTORY.parent / "templates"

_C_LIKE_PREDICATES = {
    "at_most": "{x} <= {v}",
    "above": "{x} > {v}",
    "before": "{x} < {v}",
    "from": "{x} >= {v}",
    "is": "{x} == {v}",
    "missing": "{x} == null",
    "not": "!({})",
    "or": " || ",
    "or_group": "({})",
    "and": " && ",
}
_C_LIKE_BLOCKS = {
    "if": "if ({test}) {{",
    "else_if": "}} else if ({test}) {{",
    "else": "}} else {{",
    "end": "}}",
    "comment": " // {}",
}


class HarnessConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[run]` table: how `verify` runs a backend. docs/templates.md describes the harness and its input rows."""

    harness: str  # The name to save the rendered harness.j2 under.
    commands: list[list[str]]  # The last one prints the predictions.
    version: list[str]
    reads_text: bool = True  # Whether numbers and dates may be passed as strings.
    unusual_text: bool = False  # Whether to also test time zones and every missing-value marker.


class EnsembleSyntax(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[sum]` table: how a backend adds tree outputs, for its template sum.j2."""

    blocks: dict[str, str] = field(default_factory=_C_LIKE_BLOCKS.copy)
    add: str = "{score} {operator} {amount};"
    clip: str = ""  # The lesser of {x} and {high}. Without it and `floor`, a slope has a branch for each step.
    floor: str = ""  # The non-negative number {x}, rounded down to the integer {type}.
    max: str = ""  # The greater of the numbers {x} and {y}.
    exp: str = ""  # This and `log` take the number {x}. A calibrated model needs both.
    log: str = ""
    reason_call: str = "{routine}(row, weights);"  # Calls a part of the function that weighs the reasons.
    reads_once: bool = True  # If not, each predicate reads its input with the backend's [read] formats.
    read: str = "{identifier}"  # The variable of a parsed input, in a program with one routine.
    shared_read: str = "inputs.{identifier}"  # The same, in a program with several routines.
    call: str = "{total} = {routine}(inputs, {total});"
    call_many: str = "{routine}(inputs, {total});"
    routine_size: int | None = None
    most_leaves: int | None = None
    table_above: int | None = None
    most_routines: int | None = None
    most_inputs: int | None = None
    expressions_above: int | None = None  # Above this leaf count, the template should use `terms`.


class DecisionSyntax(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[decision]` table, which declares that the backend's sum.j2 supports a policy around a model."""

    outcome: str = "{rule}"
    call: str = "{routine}(row, score)"


class BackendConfig(Struct, frozen=True, forbid_unknown_fields=True):
    file: str = "predict.txt"
    view: Literal["program", "sql", "rules", "workbook"] = "program"  # Selects the template context and the verifier.
    like: str | None = None  # Another backend, whose config supplies the keys that this one omits.
    indent: str = "    "
    strings: Literal["json", "script", "java", "python", "c", "single-quoted", "dot", "mermaid"] = "json"
    escape: str | None = None
    booleans: tuple[str, str] = ("false", "true")
    decimal_points: bool = False  # Whether an integral threshold must be written 5.0.
    date: str = "{iso}"
    month: str = "{number}"
    clock: str = "{arithmetic}"
    types: dict[str, str] = {}
    label: str = "{literal}"  # The format of a string class label.
    category: str = ""  # The format of a category as an enum member. Without it, categories are strings.
    set: str = "CATEGORIES_{number}"  # The name of the constant for a long category list.
    case: IdentifierCase = "snake"  # The case of input identifiers.
    reserved: list[str] = []
    reserved_names: list[str] = []  # Invalid for a function, class or package, but valid for an input.
    refused_names: str | None = None
    max_nesting: int = 60
    most_leaves: int | None = None
    most_categories: int | None = None
    list_routine_size: int | None = None
    routine_size: int | None = None
    gives_probabilities: bool = False  # Whether its templates support them, so they can be added by default.
    checks_inputs: bool = False  # Whether its templates obey `model.strict`.
    unused_options: list[str] = []  # The emit options that its templates ignore, which are therefore rejected.
    has_exp: bool = True
    table_above: int | None = None  # A tree with more leaves is rendered as a node table.
    outcome: str = "{rule}"
    call: str = "{routine}(row)"
    read: dict[str, str] = {}
    tests: dict[str, str] = {}
    sum: EnsembleSyntax = field(default_factory=EnsembleSyntax)
    decision: DecisionSyntax | None = None
    run: HarnessConfig | None = None


class TemplateLoader:
    def __init__(self, user_directory: str | None) -> None:
        if user_directory is not None and not Path(user_directory).is_dir():
            raise FileError(f"--templates {user_directory} is not a directory.")
        user_directories = [] if user_directory is None else [Path(user_directory)]
        self._directories = [*user_directories, BUILTIN_TEMPLATE_DIRECTORY]
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(self._directories),
            undefined=jinja2.StrictUndefined,
            autoescape=jinja2.select_autoescape(["html.j2", "svg.j2"]),
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        self._environment.filters["pascal"] = to_pascal_case

    def list_backends(self) -> list[str]:
        """Return backend names sorted by output file name, so a .py file with no header matches predict.py's first."""
        return sorted(self._find_backend_names(), key=lambda name: self.load_backend(name).file)

    def _find_backend_names(self) -> list[str]:
        names = {path.parent.name for directory in self._directories for path in directory.glob("*/main.j2")}
        return sorted(names | {"excel"})  # A workbook is not text, so it has no template.

    def load_backend(self, name: str) -> BackendConfig:
        if name not in self._find_backend_names():
            raise build_not_found_error("backend", name, self._find_backend_names())
        try:
            config = self._read_config(name)
            if isinstance(base_name := config.get("like"), str):
                base = self._read_config(base_name) | {"checks_inputs": False, "unused_options": [], "category": ""}
                base.pop("decision", None)
                config = _merge_configs(base, config)
            return msgspec.convert({"tests": _C_LIKE_PREDICATES} | config, BackendConfig)
        except (tomllib.TOMLDecodeError, msgspec.ValidationError, UnicodeError) as error:
            raise OptionError(f"{name}/target.toml: {error}.") from None

    def _read_config(self, name: str) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for directory in reversed(self._directories):
            # Overriding templates may not implement --strict, so their own target.toml must declare it.
            if any((directory / name / template).is_file() for template in ("main.j2", "sum.j2")):
                config["checks_inputs"] = False
                config["unused_options"] = []
                config["category"] = ""
                config.pop("decision", None)
            if (path := directory / name / "target.toml").is_file():
                config = _merge_configs(config, tomllib.loads(path.read_text("utf-8-sig")))
        return config

    def has_template(self, template: str) -> bool:
        return any((directory / template).is_file() for directory in self._directories)

    def render_template(self, template: str, context: dict[str, Any]) -> str:
        try:
            return self._environment.get_template(template).render(context)
        except jinja2.TemplateNotFound as error:
            raise FileError(f"There is no template {error.name}.") from None
        except jinja2.TemplateSyntaxError as error:
            raise OptionError(f"Template {error.name}, line {error.lineno}: {error.message}") from None
        except TreegenError:
            raise
        except (jinja2.TemplateError, TypeError, LookupError, ValueError) as error:
            if len(self._directories) > 1 and _is_template_error(error):
                raise OptionError(f"Template {template}, or its target.toml: {error}.") from None
            raise TreegenError(
                f"Internal error in treegen while generating code: {error!r}. Please report it."
            ) from error


def _is_template_error(error: Exception) -> bool:
    """Return whether `error` arose in a template, or in filling a format string of a target.toml."""
    frames = traceback.extract_tb(error.__traceback__)
    package_frames = [frame for frame in frames if Path(frame.filename).is_relative_to(Path(__file__).parents[1])]
    last_frame = package_frames[-1]
    return (
        last_frame.filename == __file__ or last_frame.filename.endswith(".j2") or ".format" in (last_frame.line or "")
    )


def _merge_configs(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    tables = {key: base[key] | value for key, value in overrides.items() if isinstance(value, dict) and key in base}
    return base | overrides | tables


@lru_cache(maxsize=8)
def get_template_loader(user_directory: str | None) -> TemplateLoader:
    return TemplateLoader(user_directory)
