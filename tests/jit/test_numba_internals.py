"""numba still has the private API that treegen/jit/numba_internals.py uses."""

import inspect

import numba
import pytest
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from treegen.jit.numba_internals import PRIVATE_FLAGS

MESSAGE = f"numba {numba.__version__} changed {{}}. Update treegen/jit/numba_internals.py."


def increment(value):
    return value + 1


@pytest.mark.parametrize(
    ("method", "parameter_count"),
    [("_index_key", 3), ("load_overload", 3), ("_load_overload", 3), ("_guard_against_spurious_io_errors", 1)],
)
def test_function_cache_has_method(method, parameter_count):
    message = MESSAGE.format(f"FunctionCache.{method}")
    assert hasattr(FunctionCache, method), message
    assert len(inspect.signature(getattr(FunctionCache, method)).parameters) == parameter_count, message


def test_objects_have_private_attributes():
    dispatcher = numba.njit(cache=True)(increment)
    assert isinstance(getattr(dispatcher, "_cache", None), FunctionCache), MESSAGE.format("Dispatcher._cache")
    assert getattr(dispatcher._cache, "_py_func", None) is increment, MESSAGE.format("FunctionCache._py_func")
    assert hasattr(dispatcher, "targetoptions"), MESSAGE.format("Dispatcher.targetoptions")
    assert getattr(intrinsic(increment), "_defn", None) is increment, MESSAGE.format("_Intrinsic._defn")


@pytest.mark.parametrize("flag", PRIVATE_FLAGS)
def test_compiler_accepts_flag(flag):
    assert hasattr(cpu_target.options, flag), MESSAGE.format(f"the compiler flag {flag}")
