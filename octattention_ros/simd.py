"""Fixed-width integer vectors for numba kernels.

A vector supports `+ - * >>`, `min`, `max` and, for values from 0 to 2²³, `//`; the right operand
may be a scalar. Everything lowers to portable LLVM vector IR, so one source serves AVX2, AVX-512
and NEON. Lane counts must be compile-time constants, and nothing is bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

# What an intrinsic returns: its signature and the function that emits its IR.
Lowering = tuple[Any, Callable[..., Any]]
_I32 = ir.IntType(32)
_CACHE_LINE_BYTES = 64


def copy_aligned(values: np.ndarray) -> np.ndarray:
    """Copy `values` to a cache-line-aligned array. A load across two lines is half as fast."""
    buffer = np.empty(values.nbytes + _CACHE_LINE_BYTES, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)
    copy[...] = values
    return copy


@numba.njit(inline="always")
def allocate_aligned(count: int, dtype: type) -> np.ndarray:
    """Allocate, in a kernel, an uninitialised cache-line-aligned array of `count` values."""
    buffer: np.ndarray = np.empty(count + _CACHE_LINE_BYTES, dtype)
    start = -np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + count]


class VectorType(types.Type):
    """The numba type of a vector of `lanes` integers of `dtype`."""

    def __init__(self, dtype: types.Integer, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.llvm = ir.VectorType(ir.IntType(dtype.bitwidth), lanes)
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def _shuffle_lanes(builder: Any, vector: Any, lanes: Any, second: Any = None) -> Any:
    """Emit a shuffle that selects `lanes` from the concatenation of `vector` and `second`."""
    mask = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def _emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    """Emit a vector with `scalar` in each of `lanes` lanes."""
    single = ir.Constant(ir.VectorType(scalar.type, 1), None)
    return _shuffle_lanes(builder, builder.insert_element(single, scalar, _I32(0)), [0] * lanes)


def _emit_address(
    context: Any, builder: Any, array_type: Any, array: Any, element_index: Any, pointee_type: Any
) -> Any:
    """Emit a pointer to `pointee_type` at the flat `element_index` of `array`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [element_index]), pointee_type.as_pointer())


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, row: Any, lanes: Any) -> Lowering:
    """Load row `row` of the contiguous `array`, viewed as rows of `lanes` values."""
    vector = VectorType(array.dtype, lanes.literal_value)

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element_index = builder.mul(args[1], args[1].type(vector.lanes))
        return builder.load(
            _emit_address(context, builder, array, args[0], element_index, vector.llvm), align=1
        )

    return vector(array, types.intp, lanes), emit_ir


@intrinsic
def gather_lanes(_: Any, array: Any, base_index: Any, offsets: Any) -> Lowering:
    """Load the elements of the contiguous `array` at `base_index` plus each of `offsets`."""
    vector = VectorType(array.dtype, len(offsets))

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = ir.Constant(vector.llvm, None)
        for index in range(vector.lanes):
            element_index = builder.add(args[1], builder.extract_value(args[2], index))
            address = _emit_address(
                context, builder, array, args[0], element_index, vector.llvm.element
            )
            result = builder.insert_element(result, builder.load(address), _I32(index))
        return result

    return vector(array, types.intp, offsets), emit_ir


@intrinsic
def store_vector(_: Any, array: Any, row: Any, vector: Any) -> Lowering:
    """Store `vector` at `row`, as addressed by `load_vector`, truncated to the dtype of `array`."""
    stored = VectorType(array.dtype, vector.lanes).llvm

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        element_index = builder.mul(args[1], args[1].type(vector.lanes))
        address = _emit_address(context, builder, array, args[0], element_index, stored)
        builder.store(builder.trunc(args[2], stored), address, align=1)

    return types.none(array, types.intp, vector), emit_ir


@intrinsic(prefer_literal=True)
def broadcast_scalar(_: Any, lanes: Any, value: Any) -> Lowering:
    """Return an int32 vector with `value` in each of `lanes` lanes."""
    vector = VectorType(types.int32, lanes.literal_value)
    return vector(lanes, types.int32), lambda _context, builder, _signature, args: _emit_broadcast(
        builder, args[1], vector.lanes
    )


@intrinsic
def widen_to_int32(_: Any, vector: Any) -> Lowering:
    """Sign-extend each lane of `vector` to int32."""
    wide_type = VectorType(types.int32, vector.lanes)
    return wide_type(vector), lambda _context, builder, _signature, args: builder.sext(
        args[0], wide_type.llvm
    )


@intrinsic
def narrow_to_int16(_: Any, vector: Any) -> Lowering:
    """Truncate each lane of `vector` to int16."""
    result_type = VectorType(types.int16, vector.lanes)
    return result_type(vector), lambda _context, builder, _signature, args: builder.trunc(
        args[0], result_type.llvm
    )


@intrinsic
def reinterpret_as_int16(_: Any, vector: Any) -> Lowering:
    """Split each int32 lane of `vector` into two int16 lanes, low half first."""
    result_type = VectorType(types.int16, 2 * vector.lanes)
    return result_type(vector), lambda _context, builder, _signature, args: builder.bitcast(
        args[0], result_type.llvm
    )


@intrinsic
def interleave_lanes(_: Any, left: Any, right: Any) -> Lowering:
    """Return the lanes `left[0], right[0], left[1], right[1], ...`."""
    order = [i // 2 + i % 2 * left.lanes for i in range(2 * left.lanes)]
    result = VectorType(left.dtype, len(order))
    return result(left, right), lambda _context, builder, _signature, args: _shuffle_lanes(
        builder, args[0], order, args[1]
    )


@intrinsic(prefer_literal=True)
def concatenate_columns(_: Any, left: Any, right: Any, rows: Any) -> Lowering:
    """Join two row-major tables of `rows` rows horizontally. `right` is no wider than `left`."""
    lanes = np.arange(left.lanes + right.lanes)
    tables = (part.reshape(rows.literal_value, -1) for part in np.split(lanes, [left.lanes]))
    order = np.hstack(list(tables)).ravel().tolist()

    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        padded = _shuffle_lanes(
            builder, args[1], [lane % right.lanes for lane in range(left.lanes)]
        )
        return _shuffle_lanes(builder, args[0], order, padded)

    return VectorType(left.dtype, len(order))(left, right, rows), emit_ir


@intrinsic(prefer_literal=True)
def reduce_lanes(_: Any, vector: Any, lanes: Any) -> Lowering:
    """Sum `vector` to `lanes` lanes, a power of two: lane i sums lanes i, i + lanes, ..."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value = args[0]
        while (half := value.type.count // 2) >= lanes.literal_value:
            low, high = range(half), range(half, 2 * half)
            value = builder.add(
                _shuffle_lanes(builder, value, low), _shuffle_lanes(builder, value, high)
            )
        return value

    return VectorType(vector.dtype, lanes.literal_value)(vector, lanes), emit_ir


@intrinsic(prefer_literal=True)
def tile_vector(_: Any, vector: Any, lanes: Any) -> Lowering:
    """Repeat `vector` to fill `lanes` lanes."""
    order = [i % vector.lanes for i in range(lanes.literal_value)]
    result = VectorType(vector.dtype, len(order))
    return result(vector, lanes), lambda _context, builder, _signature, args: _shuffle_lanes(
        builder, args[0], order
    )


@intrinsic
def count_thresholds(_: Any, vector: Any, thresholds: Any) -> Lowering:
    """Count for each lane of `vector` the entries of the tuple `thresholds` that it reaches."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        count = ir.Constant(vector.llvm, None)
        for index in range(len(thresholds)):
            threshold = builder.trunc(builder.extract_value(args[1], index), vector.llvm.element)
            is_reached = builder.icmp_signed(
                ">=", args[0], _emit_broadcast(builder, threshold, vector.lanes)
            )
            count = builder.sub(count, builder.sext(is_reached, vector.llvm))
        return count

    return vector(vector, thresholds), emit_ir


@intrinsic
def shift_lanes_up(_: Any, vector: Any) -> Lowering:
    """Move lane i of `vector` to lane i + 1, and set lane 0 to zero."""
    order = [vector.lanes, *range(vector.lanes - 1)]
    zeros = ir.Constant(vector.llvm, None)
    return vector(vector), lambda _context, builder, _signature, args: _shuffle_lanes(
        builder, args[0], order, zeros
    )


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Lowering:
    """Return lane `index` of `vector` as a scalar."""
    return vector.dtype(
        vector, types.intp
    ), lambda _context, builder, _signature, args: builder.extract_element(*args)


@intrinsic
def multiply_add_pairs(_: Any, left: Any, right: Any) -> Lowering:
    """Return `left[2i]·right[2i] + left[2i+1]·right[2i+1]`, int16 to int32 (x86 `pmaddwd`)."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        wide_type = ir.VectorType(_I32, left.lanes)
        products = builder.mul(builder.sext(args[0], wide_type), builder.sext(args[1], wide_type))
        even, odd = range(0, left.lanes, 2), range(1, left.lanes, 2)
        return builder.add(
            _shuffle_lanes(builder, products, even), _shuffle_lanes(builder, products, odd)
        )

    return VectorType(types.int32, left.lanes // 2)(left, right), emit_ir


def _define_operator(
    function: Callable[..., Any], instruction: Callable[[Any, Any, Any], Any]
) -> None:
    """Overload `function` for a vector and a vector or scalar, to emit `instruction`."""

    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Lowering:
        def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            other = args[1] if right == left else _emit_broadcast(builder, args[1], left.lanes)
            return instruction(builder, args[0], other)

        return left(left, left if isinstance(right, VectorType) else left.dtype), emit_ir

    @overload(function, jit_options={"forceinline": True})
    def select_overload(left: Any, right: Any) -> Any:
        def apply_operator(left: Any, right: Any) -> Any:
            return apply_instruction(left, right)

        return apply_operator if isinstance(left, VectorType) else None


def _emit_division(builder: Any, dividend: Any, divisor: Any) -> Any:
    """Emit the lane-wise integer quotient of `dividend` and `divisor`, both below 2²³."""
    # No CPU divides integer vectors. IEEE division gives the same quotient below 2²³.
    floats = ir.VectorType(ir.FloatType(), dividend.type.count)
    quotient = builder.fdiv(builder.sitofp(dividend, floats), builder.sitofp(divisor, floats))
    return builder.fptosi(quotient, dividend.type)


_define_operator(operator.add, ir.IRBuilder.add)
_define_operator(operator.sub, ir.IRBuilder.sub)
_define_operator(operator.mul, ir.IRBuilder.mul)
_define_operator(operator.rshift, ir.IRBuilder.ashr)
_define_operator(operator.floordiv, _emit_division)
_define_operator(min, lambda builder, x, y: builder.select(builder.icmp_signed("<", x, y), x, y))
_define_operator(max, lambda builder, x, y: builder.select(builder.icmp_signed(">", x, y), x, y))
