"""Inexact matching of the names that users type."""

from collections.abc import Callable, Iterable


def find_unique_match(text: str, choices: Iterable[str], key: Callable[[str], str]) -> str | None:
    """Return `text` if it is in `choices`, or else the only choice with the same `key`, or else None."""
    choices = list(choices)
    if text in choices:
        return text
    matches = [choice for choice in choices if key(choice) == key(text)]
    return matches[0] if len(matches) == 1 else None


def fold_column_name(name: str) -> str:
    """Return `name` without distinctions of letter case, spacing and underscores."""
    return " ".join(name.replace("_", " ").casefold().split())
