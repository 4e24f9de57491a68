"""The option --config: a TOML file with a table for each command, whose keys are the names of its flags."""

import tomllib
from pathlib import Path
from typing import Any

from treegen.errors import FileError, OptionError, build_not_found_error


def read_default_values(path: str, command_name: str, commands: list[str], parameters: list[Any]) -> dict[str, Any]:
    """Return the values that the file gives the command's `parameters`, by parameter name and as flags would."""
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}.") from None
    for name, table in document.items():
        if not isinstance(table, dict):
            raise OptionError(f"In {path}, {name!r} must be under the table of a command, such as [{command_name}].")
        if name not in commands:
            raise build_not_found_error(f"command, as in {path},", name, commands)

    by_key = {
        flag.removeprefix("--"): parameter
        for parameter in parameters
        for flag in parameter.opts
        if flag.startswith("--") and flag not in ("--config", "--help")
    }
    defaults = {}
    for key, value in document.get(command_name, {}).items():
        parameter = by_key.get(key.replace("_", "-"))
        if parameter is None:
            raise build_not_found_error(f"flag of `{command_name}`, as in {path},", key, list(by_key))
        defaults[parameter.name] = _convert_value(parameter, value, f"In {path}, {key!r}")
    return defaults


def _convert_value(parameter: Any, value: Any, location: str) -> Any:
    if parameter.is_flag != isinstance(value, bool):
        expected = "true or false" if parameter.is_flag else "text or a number"
        raise OptionError(f"{location} takes {expected}; got {value!r}.")
    if parameter.is_flag:
        return value
    if not parameter.multiple:
        if isinstance(value, dict):
            raise OptionError(f"{location} takes one value; got {value!r}.")
        return _format_value(value)
    if isinstance(value, dict):
        return [f"{name}={_format_value(item)}" for name, item in value.items()]
    return list(map(_format_value, value if isinstance(value, list) else [value]))


def _format_value(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
