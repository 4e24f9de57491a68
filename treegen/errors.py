"""The exceptions that users see, and helpers for formatting their messages."""

import difflib
from collections.abc import Iterable
from typing import SupportsFloat


class TreegenError(ValueError):
    """Bad input or usage. The message is complete: it names the cause and, where there is one, the remedy."""


class OptionError(TreegenError):
    """An option or argument has an invalid value, names something that does not exist, or conflicts with another."""


class DataError(TreegenError):
    """A table cannot be parsed, lacks a column, holds an invalid value, or is too small to train on."""


class FileError(TreegenError):
    """A path cannot be read or written, or writing it would overwrite an input or an edit."""


class LimitError(TreegenError):
    """A table, model or query exceeds a documented size limit."""


class CorruptModelError(TreegenError):
    """A model file is truncated, inconsistent, or not in the format that it should be in."""


class UnsupportedModelError(TreegenError):
    """The model is valid, but the command, backend, dialect or importer cannot handle it."""


def find_closest_match(name: object, choices: Iterable[str]) -> str | None:
    folded = {choice.casefold(): choice for choice in choices}
    return next((folded[match] for match in difflib.get_close_matches(str(name).casefold(), folded, n=1)), None)


def build_not_found_error(noun: str, name: object, choices: Iterable[object]) -> OptionError:
    """Return the error for a `name` that is not in `choices`, suggesting the closest match."""
    names = [str(choice) for choice in choices]
    match = find_closest_match(name, names)
    hint = f"Did you mean {match!r}?" if match else f"Choose from {format_names(names, max_items=30)}."
    return OptionError(f"There is no {noun} {name!r}. {hint}")


def format_names(names: Iterable[object], max_items: int = 12) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - max_items:,} more" if len(quoted) > max_items else ""
    return ", ".join(quoted[:max_items]) + rest


def format_plural(count: SupportsFloat, noun: str, plural: str = "") -> str:
    return f"{count:,.0f} {noun if count == 1 else plural or noun + 's'}"
