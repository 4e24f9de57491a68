"""LLVM intrinsics for instructions that numba does not offer or does not select by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

SCAN_BLOCK_SIZE = 16  # The number of entries that a scan skips at once where possible.

_INT64 = ir.IntType(64)
_INT64_VECTOR = ir.VectorType(_INT64, SCAN_BLOCK_SIZE)


def _build_splat(builder: Any, number: Any, vector_type: Any) -> Any:
    first = builder.insert_element(vector_type(None), number, _INT64(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector_type.count)(None))


@intrinsic  # type: ignore[untyped-decorator]
def count_block_matches(typing_context: Any, entries: Any, start: Any, length: Any, mask: Any, value: Any) -> Any:
    """Count `entries[start : start + min(length, SCAN_BLOCK_SIZE)] & mask == value`, reading no other entry.

    This takes a few vector instructions, whereas a loop this short would not be vectorized.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        array, start = arguments[:2]
        length, mask, value = (_build_splat(builder, number, _INT64_VECTOR) for number in arguments[2:])
        address = builder.gep(context.make_array(entries)(context, builder, array).data, [start])
        address = builder.bitcast(address, _INT64_VECTOR.as_pointer())
        in_range = builder.icmp_signed("<", _INT64_VECTOR(list(range(SCAN_BLOCK_SIZE))), length)
        operands = [address, ir.IntType(32)(8), in_range, _INT64_VECTOR(None)]
        load_type = ir.FunctionType(_INT64_VECTOR, [operand.type for operand in operands])
        load = cgutils.get_or_insert_function(builder.module, load_type, f"llvm.masked.load.v{SCAN_BLOCK_SIZE}i64.p0")
        equal = builder.icmp_signed("==", builder.and_(builder.call(load, operands), mask), value)
        bits = builder.bitcast(builder.and_(equal, in_range), ir.IntType(SCAN_BLOCK_SIZE))
        return builder.zext(builder.ctpop(bits), _INT64)

    if entries.dtype != types.int64 or entries.layout != "C":
        return None  # numba then raises a typing error.
    return types.int64(entries, *[types.int64] * 4), emit_ir


@intrinsic  # type: ignore[untyped-decorator]
def select_branchless(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false`, without a branch that the processor could mispredict."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        result = builder.select(*arguments)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    value_type = types.unliteral(if_true)
    return value_type(types.boolean, value_type, value_type), emit_ir


def _add_vector(typing_context: Any, array: Any, offset: Any, values: Any) -> Any:
    """Add a tuple of float64 `values` to the contiguous `array` from the flat index `offset`, in one instruction."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> None:
        vector_type = ir.VectorType(ir.DoubleType(), len(values))
        vector = vector_type(None)
        for lane, value in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            vector = builder.insert_element(vector, value, _INT64(lane))
        address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        address = builder.bitcast(address, vector_type.as_pointer())
        builder.store(builder.fadd(builder.load(address, align=8), vector), address, align=8)

    if array.dtype != types.float64 or array.layout != "C":
        return None
    return types.void(array, types.int64, values), emit_ir


def _load_double(typing_context: Any, address: Any) -> Any:
    """Load the float64 at `address`, which may be unaligned. Kernels use this to read columns without a copy."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(types.float64).as_pointer())
        return builder.load(pointer, align=1)

    return types.float64(types.int64), emit_ir


def _prefetch(typing_context: Any, address: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        int32 = cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(2), int32(1)])  # Read access, outer cache levels, data cache.

    return types.void(types.int64), emit_ir


add_vector: Any = intrinsic(_add_vector)
load_double: Any = intrinsic(_load_double)
prefetch: Any = intrinsic(_prefetch)
