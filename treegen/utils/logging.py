"""Warnings and progress. The library reports them here, and the CLI decides how to display them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("treegen")

_collected_warnings: ContextVar[list[str] | None] = ContextVar("collected", default=None)
progress_listener: ContextVar[Callable[[str, float, float | None], None] | None] = ContextVar("progress", default=None)


class WarningText(str):
    """A warning that a model may store. `example` quotes user data, so it is displayed but never stored."""

    example = ""


def log_warning(text: str, *, example: str = "") -> None:
    """Log `text`, or add it to the enclosing `collect_warnings` list."""
    warning = WarningText(text)
    warning.example = example or getattr(text, "example", "")
    collected = _collected_warnings.get()
    if collected is None:
        logger.warning(f"{warning} For example: {warning.example}." if warning.example else str(warning))
    elif warning not in collected:
        collected.append(warning)


@contextmanager
def collect_warnings(*, propagate: bool = True) -> Iterator[list[str]]:
    """Collect the distinct warnings of a block. If `propagate`, log them when the block exits."""
    warnings: list[str] = []
    token = _collected_warnings.set(warnings)
    try:
        yield warnings
    finally:
        _collected_warnings.reset(token)
        for text in warnings if propagate else ():  # Also after an exception, which they may explain.
            log_warning(text)


def report_progress(step: str, completed: float = 0, total: float | None = None) -> None:
    if listener := progress_listener.get():
        listener(step, completed, total)


@contextmanager
def pause_progress() -> Iterator[None]:
    """Suppress progress reports, so that a nested task does not update the outer task's progress bar."""
    token = progress_listener.set(None)
    try:
        yield
    finally:
        progress_listener.reset(token)
