"""The query size limits of each engine under its default settings."""

from typing import NamedTuple

from treegen.errors import LimitError

_DEFAULT_HINT = "Use a smaller model, or another backend."


class EngineLimit(NamedTuple):
    maximum: int
    cause: str  # The engine's name for the limit.


class EngineLimits(NamedTuple):
    """None means that no limit is known."""

    terms: EngineLimit | None = None  # Trees summed in one expression.
    trees: EngineLimit | None = None  # Trees summed in one score, over all its partial sums.
    partial_sums: EngineLimit | None = None  # Partial sums in one query.
    leaves: EngineLimit | None = None
    columns: EngineLimit | None = None
    query_bytes: EngineLimit | None = None
    view_bytes: EngineLimit | None = None
    view_columns: EngineLimit | None = None


def check_engine_limit(
    limit: EngineLimit | None, engine: str, count: int, unit: str, hint: str = _DEFAULT_HINT
) -> None:
    if limit and count > limit.maximum:
        raise LimitError(
            f"{engine} takes at most {limit.maximum:,} {unit} ({limit.cause}), and this needs {count:,}. {hint}"
        )
