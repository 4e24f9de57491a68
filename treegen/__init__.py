"""Train a decision tree or a scorecard, compile it to standalone code, and prove that the two match."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treegen.errors import (
    CorruptModelError,
    DataError,
    FileError,
    LimitError,
    OptionError,
    TreegenError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from treegen.api.building import build
    from treegen.api.editing import compile as compile
    from treegen.api.gains import gains
    from treegen.api.importing import from_catboost, from_lightgbm, from_sklearn, from_xgboost
    from treegen.api.model import Model, load
    from treegen.api.training import train

__version__ = "0.3.0"
# `compile` is omitted, so that a star import does not shadow the built-in function.
__all__ = ["Model", "TreegenError", "build", "gains", "load", "train"]
__all__ += ["from_catboost", "from_lightgbm", "from_sklearn", "from_xgboost"]
__all__ += ["CorruptModelError", "DataError", "FileError", "LimitError", "OptionError", "UnsupportedModelError"]

# Each name is imported on first use, so that `treegen --help` and `emit` never wait for pandas or numba.
_LAZY_IMPORTS = {
    "Model": "api.model",
    "load": "api.model",
    "train": "api.training",
    "gains": "api.gains",
    "build": "api.building",
    "compile": "api.editing",
    "from_catboost": "api.importing",
    "from_lightgbm": "api.importing",
    "from_xgboost": "api.importing",
    "from_sklearn": "api.importing",
}


def __getattr__(name: str) -> Any:
    if name == "sklearn":
        return import_module("treegen.sklearn")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'treegen' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"treegen.{_LAZY_IMPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "compile", "__version__"]
