"""Terminal output: results, warnings, and a progress bar on standard error for slow commands."""

import json
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treegen.model.formatting import escape_unprintable
from treegen.utils import output
from treegen.utils.logging import logger, progress_listener

PROGRESS_DELAY_SECONDS = 1.0  # A faster command shows no progress bar, and never imports rich.progress.


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Look up sys.stderr on each call, because the progress bar may have replaced it.
        print(f"Note: {escape_unprintable(record.getMessage())}", file=sys.stderr)


def install_log_handler() -> None:
    logger.handlers = [_StderrLogHandler()]
    logger.propagate = False


def print_lines(lines: Iterable[str]) -> None:
    lines = list(lines)  # Generating the lines may be slow, so keep the progress bar until then.
    close_progress_bar()
    sys.stdout.writelines(line + "\n" for line in lines)


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2, default=str) + "\n"


def print_json(value: Any) -> None:
    print_lines([format_json(value).removesuffix("\n")])


def write_output(content: str | bytes, path: Path | None, inputs: Sequence[object]) -> None:
    """Write `content` to `path`, or to standard output in UTF-8 if `path` is None or "-"."""
    if path is None or str(path) == "-":
        close_progress_bar()
        sys.stdout.buffer.write(content.encode() if isinstance(content, str) else content)
    else:
        output.check_writable(path, inputs)
        if isinstance(content, str):
            output.reject_binary_suffix(path, "text")
        output.write_files({path: content})


class _ProgressBar:
    """A progress listener. A timer thread starts its display after PROGRESS_DELAY_SECONDS."""

    def __init__(self, step: str) -> None:
        self._state: tuple[str, float, float | None] = step, 0, None
        self._display: Any = None
        self._lock = threading.Lock()
        self._timer = threading.Timer(PROGRESS_DELAY_SECONDS, self._start_display)
        self._timer.start()

    def __call__(self, step: str, completed: float, total: float | None) -> None:
        with self._lock:
            is_new_step = step != self._state[0]
            self._state = (step, completed, total)
            if self._display:
                self._update_display(is_new_step)

    def _start_display(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TimeElapsedColumn

        columns = "{task.description}", BarColumn(), TimeElapsedColumn(), "{task.fields[count]}"
        with self._lock:
            self._display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._update_display(is_new_step=True)
            self._display.start()

    def _update_display(self, is_new_step: bool) -> None:
        step, completed, total = self._state
        if is_new_step:
            for task in self._display.task_ids:
                self._display.remove_task(task)
            self._display.add_task(step, total=total, count="")
        count = f"{completed:,.0f} rows" if completed and total is None else ""
        self._display.update(self._display.task_ids[0], completed=completed, count=count)

    def close(self) -> None:
        self._timer.cancel()
        self._timer.join()
        if self._display:
            self._display.stop()
            self._display = None


@contextmanager
def open_progress_bar(first_step: str) -> Iterator[None]:
    """Show the progress of the enclosed block, if standard error is a terminal."""
    token = progress_listener.set(_ProgressBar(first_step) if sys.stderr.isatty() else None)
    try:
        yield
    finally:
        close_progress_bar()
        progress_listener.reset(token)


def close_progress_bar() -> None:
    """Erase the progress bar, so that results can be printed."""
    if isinstance(bar := progress_listener.get(), _ProgressBar):
        bar.close()
