"""All use of numba's private API: compiler flags, and a disk cache that never serves a stale kernel.

numba invalidates a cached function only when the function's own file changes. But a kernel also contains the machine
code of every subroutine that it calls and the value of every constant that it reads, wherever those are defined.
"""

import hashlib
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache

# Without numba's runtime there is no reference counting, which halves compile time and makes slices free.
PRIVATE_FLAGS = {"_nrt": False, "no_cfunc_wrapper": True}


def enable_disk_cache(dispatcher: Any) -> bool:
    """Give `dispatcher` a `SourceKeyedCache`. Return False if no cache directory is writable."""
    try:
        dispatcher._cache = SourceKeyedCache(dispatcher.py_func)
    except RuntimeError:
        return False
    return True


class SourceKeyedCache(FunctionCache):  # type: ignore[misc]
    def _index_key(self, signature: Any, codegen: Any) -> Any:
        digest = hashlib.sha256()
        for part in _iter_cache_key_parts(self._py_func, seen=set()):
            digest.update(part)
        return super()._index_key(signature, codegen), digest.hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without initializing numba's compiler, which takes longer than most training runs."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _iter_cache_key_parts(function: Any, seen: set[Any]) -> Iterator[bytes]:
    """Yield the bytecode of `function`, and of the subroutines and constants that it references."""
    if function in seen:
        return
    seen.add(function)
    blocks = [function.__code__]
    for block in blocks:
        blocks += [constant for constant in block.co_consts if isinstance(constant, CodeType)]
        constants = [constant for constant in block.co_consts if not isinstance(constant, CodeType)]
        yield block.co_code + repr((constants, block.co_names)).encode()
        for name in block.co_names:
            value = function.__globals__.get(name)
            if hasattr(value, "py_func"):  # A subroutine.
                yield repr(sorted(value.targetoptions.items())).encode()
                yield from _iter_cache_key_parts(value.py_func, seen)
            elif hasattr(value, "_defn"):  # An intrinsic.
                yield from _iter_cache_key_parts(value._defn, seen)
            elif isinstance(value, np.ndarray):
                yield value.tobytes()
            elif isinstance(value, int | float | tuple | np.number | np.dtype):
                yield repr(value).encode()
