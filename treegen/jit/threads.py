"""A thread pool for kernels, which release the GIL. Unlike numba's pools, it is safe across threads and forks."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numba


def get_thread_count() -> int:
    """Return TREEGEN_THREADS, else NUMBA_NUM_THREADS (which joblib sets for its workers), else the core count."""
    for variable in ("TREEGEN_THREADS", "NUMBA_NUM_THREADS"):
        if (value := os.environ.get(variable, "")).isdecimal() and int(value) > 0:
            return int(value)
    return numba.config.NUMBA_DEFAULT_NUM_THREADS


@cache
def _get_thread_pool(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(64, "treegen")  # One per process: a fork inherits the pool but not its threads.


_thread_state = threading.local()


def count_free_threads() -> int:
    """Return the number of threads that `run_parallel` would use if it were called here."""
    return 1 if getattr(_thread_state, "busy", False) else get_thread_count()


def run_parallel[Task](function: Callable[[Task, int], None], tasks: Iterable[Task], n_threads: int) -> None:
    """Call `function(task, worker)` for each task, with `worker` below `n_threads`. Nested calls run serially."""
    pending = list(tasks)[::-1]
    n_threads = min(n_threads, len(pending))
    if n_threads <= 1 or getattr(_thread_state, "busy", False):
        for task in reversed(pending):
            function(task, 0)
        return

    def run_worker(worker: int) -> None:
        _thread_state.busy = True
        try:
            while True:
                try:
                    task = pending.pop()
                except IndexError:
                    return
                function(task, worker)
        finally:
            _thread_state.busy = False
            pending.clear()  # After an error or Ctrl-C, the other workers stop too.

    futures = [_get_thread_pool(os.getpid()).submit(run_worker, worker) for worker in range(1, n_threads)]
    try:
        run_worker(0)
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()


def map_parallel[Task](function: Callable[[Task], Any], tasks: Iterable[Task], *, parallel: bool = True) -> list[Any]:
    indexed_tasks = list(enumerate(tasks))
    results: list[Any] = [None] * len(indexed_tasks)

    def store_result(task: tuple[int, Task], worker: int) -> None:
        results[task[0]] = function(task[1])

    run_parallel(store_result, indexed_tasks, get_thread_count() if parallel else 1)
    return results
