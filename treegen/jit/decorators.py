"""Decorators that compile hot loops. Kernels release the GIL and allocate nothing: callers pass scratch buffers."""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core import event

from treegen.jit.numba_internals import PRIVATE_FLAGS, enable_disk_cache
from treegen.utils.logging import logger

_NJIT_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", **PRIVATE_FLAGS}

uint = cast(Callable[[Any], int], numba.uint64)  # An unsigned index avoids numba's check for negative indices.


def jit_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, and cache the machine code on disk."""
    compiled = numba.njit(**_NJIT_OPTIONS)(function)
    if not enable_disk_cache(compiled):
        compile_listener.has_cache = False
    return cast(Function, compiled)


def jit_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_NJIT_OPTIONS)(function))


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine that LLVM inlines into each caller, where constant arguments are folded."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_NJIT_OPTIONS)(function))


def jit_inline_always[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a large subroutine only as part of its single caller, which shortens the first run."""
    return cast(Function, numba.njit(inline="always", **_NJIT_OPTIONS)(function))


def jit_inline_fma[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_inline`, but allow fused multiply-add, which rounds once instead of twice."""
    decorator = numba.njit(no_cpython_wrapper=True, forceinline=True, fastmath={"contract"}, **_NJIT_OPTIONS)
    return cast(Function, decorator(function))


def jit_reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_subroutine`, but allow a sum to be reordered, so that it is vectorized."""
    decorator = numba.njit(no_cpython_wrapper=True, fastmath={"reassoc", "contract"}, **_NJIT_OPTIONS)
    return cast(Function, decorator(function))


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Logs one warning to explain the delay when the first kernel is compiled."""

    has_compiled = False
    has_cache = True

    def on_start(self, start_event: Any) -> None:
        if not self.has_compiled and start_event.data["dispatcher"].py_func.__module__.startswith("treegen."):
            self.has_compiled = True
            if self.has_cache:
                logger.warning("First run: compiling treegen for this machine. It can take half a minute, once.")
            else:
                logger.warning(
                    "No cache directory is writable, so every run spends some seconds compiling. "
                    "Set NUMBA_CACHE_DIR to a writable directory."
                )

    def on_end(self, end_event: Any) -> None:
        pass


compile_listener = _CompileListener()
event.register("numba:compile", compile_listener)
