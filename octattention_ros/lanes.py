"""Traces plain Python array expressions into LLVM vector IR, for numba kernels.

A traced function computes on LANE_COUNT elements at once, one in each lane. Python runs it once, at
compile time, so its loops, lists and dictionaries cost nothing at run time, and a function that
takes its operations from an `ops` argument also runs on torch tensors. Floats are float32 with
IEEE 754 rounding and no contraction. Array accesses are bounds-checked only if numba's are, as with
NUMBA_BOUNDSCHECK=1.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANE_COUNT = 16
# The types of the fields of a tuple that kernels pass to traced functions.
KernelArray: TypeAlias = Any  # an ndarray, which a traced function receives as a `Buffer`
KernelInteger: TypeAlias = Any  # an int, which a traced function receives as scalar `Lanes`
_INT16, _INT32, _INT64 = map(ir.IntType, (16, 32, 64))
_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()


def _make_vector_type(element: ir.Type, lane_count: int = LANE_COUNT) -> ir.VectorType:
    return ir.VectorType(element, lane_count)


def _define_operator(integer_name: str, float_name: str = "", reflected: bool = False) -> Any:
    def apply_operator(self: "Lanes", other: Any) -> "Lanes":
        left, right = self.ops.unify_types(*((other, self) if reflected else (self, other)))
        name = float_name if self.is_float else integer_name
        return Lanes(self.ops, getattr(self.ops.builder, name)(left, right))

    return apply_operator


def _define_comparison(symbol: str) -> Any:
    def compare_lanes(self: "Lanes", other: Any) -> "Lanes":
        builder = self.ops.builder
        instruction = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Lanes(self.ops, instruction(symbol, *self.ops.unify_types(self, other)))

    return compare_lanes


class Lanes:
    """A run-time vector of int32, float32 or booleans, or a scalar that broadcasts to one."""

    def __init__(self, ops: "LaneOperations", value: ir.Value) -> None:
        self.ops, self.value = ops, value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.is_float = (value.type.element if self.is_vector else value.type) == _FLOAT

    __add__ = __radd__ = _define_operator("add", "fadd")
    __mul__ = __rmul__ = _define_operator("mul", "fmul")
    __sub__ = _define_operator("sub", "fsub")
    __rsub__ = _define_operator("sub", "fsub", reflected=True)
    __truediv__ = _define_operator("", "fdiv")
    __lshift__ = _define_operator("shl")
    __rlshift__ = _define_operator("shl", reflected=True)
    __rshift__ = _define_operator("ashr")
    __and__, __or__, __xor__ = map(_define_operator, ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__ = map(_define_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_define_comparison, ("==", "!="))

    def __neg__(self) -> "Lanes":
        builder = self.ops.builder
        return Lanes(self.ops, builder.fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> "Lanes":
        if self.is_float:
            return self.ops.view_as_float(self.ops.view_as_int(self) & 0x7FFFFFFF)
        return self.ops.maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value is unknown at compile time; use ops.where")


class Buffer:
    """A contiguous array of a kernel, addressed by flat index."""

    def __init__(self, ops: "LaneOperations", context: Any, array: Any) -> None:
        """`array` is numba's structure of the array, and `context` its target context."""
        self._ops, self._context = ops, context
        self._pointer, self._size = array.data, Lanes(ops, array.nitems)
        self.shape = [Lanes(ops, size) for size in cgutils.unpack_tuple(ops.builder, array.shape)]

    def _emit_bounds_check(self, index: Lanes | int, element_count: int) -> None:
        """Make the kernel raise IndexError unless `element_count` elements from `index` exist."""
        last_start = self._size - element_count
        first, last = self._ops.unify_types(index, last_start)
        builder = self._ops.builder
        is_outside = builder.or_(
            builder.icmp_signed("<", first, _INT64(0)), builder.icmp_signed(">", first, last)
        )
        with cgutils.if_unlikely(builder, is_outside):
            self._context.call_conv.return_user_exc(
                builder, IndexError, ("index of a Buffer is out of bounds",)
            )

    def _get_address(self, index: Lanes | int, lane_count: int = 0) -> ir.Value:
        if self._context.enable_boundscheck:
            self._emit_bounds_check(index, lane_count or 1)
        builder = self._ops.builder
        offset = index.value if isinstance(index, Lanes) else _INT64(index)
        address = builder.gep(self._pointer, [offset])
        vector_type = _make_vector_type(self._pointer.type.pointee, lane_count)
        return builder.bitcast(address, vector_type.as_pointer()) if lane_count else address

    def __getitem__(self, index: Lanes | int) -> Lanes:
        return Lanes(self._ops, self._ops.builder.load(self._get_address(index)))

    def __setitem__(self, index: Lanes | int, scalar: Lanes) -> None:
        self._ops.builder.store(scalar.value, self._get_address(index))

    def load(self, index: Lanes | int) -> Lanes:
        """Return the LANE_COUNT elements from `index` on."""
        address = self._get_address(index, LANE_COUNT)
        return Lanes(self._ops, self._ops.builder.load(address, align=1))

    def store(self, index: Lanes | int, values: Lanes) -> None:
        address = self._get_address(index, LANE_COUNT)
        self._ops.builder.store(self._ops.broadcast(values).value, address, align=1)

    def load_row(self, row_index: Lanes | int) -> Lanes:
        """Return a row of an array whose last axis is the lanes."""
        return self.load(row_index * LANE_COUNT)

    def store_row(self, row_index: Lanes | int, values: Lanes) -> None:
        self.store(row_index * LANE_COUNT, values)

    def gather(self, indices: Lanes) -> Lanes:
        """Return the element at each lane's index. Narrower integers are zero-extended."""
        builder = self._ops.builder
        result = ir.Constant(_make_vector_type(self._pointer.type.pointee), None)
        for lane in map(_INT32, range(LANE_COUNT)):
            index = Lanes(self._ops, builder.extract_element(indices.value, lane))
            result = builder.insert_element(result, self[index].value, lane)
        is_narrow = result.type.element not in (_INT32, _FLOAT)
        return Lanes(self._ops, builder.zext(result, indices.value.type) if is_narrow else result)


class LaneOperations:
    """The operations on `Lanes` that have no Python operator."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def _shuffle(self, left: ir.Value, order: Sequence[int], right: Any = None) -> ir.Value:
        mask = ir.Constant(_make_vector_type(_INT32, len(order)), list(order))
        return self.builder.shuffle_vector(left, right or left, mask)

    def _convert(self, instruction: Any, values: Lanes, element: ir.Type) -> Lanes:
        result_type = _make_vector_type(element) if values.is_vector else element
        return Lanes(self, instruction(values.value, result_type))

    def _resize_integer(self, value: ir.Value, integer_type: ir.IntType) -> ir.Value:
        is_narrower = value.type.width < integer_type.width
        return (self.builder.sext if is_narrower else self.builder.trunc)(value, integer_type)

    def broadcast(self, value: Any) -> Lanes:
        """Return a vector of a scalar, of a Python number, or of one number for each lane."""
        if not isinstance(value, Lanes):
            numbers = list(value) if isinstance(value, Sequence) else [value] * LANE_COUNT
            element = _FLOAT if isinstance(numbers[0], float) else _INT32
            return Lanes(self, ir.Constant(_make_vector_type(element), numbers))
        if value.is_vector:
            return value
        scalar = value.value
        if not value.is_float and scalar.type.width > 1:
            scalar = self._resize_integer(scalar, _INT32)
        single = ir.Constant(_make_vector_type(scalar.type, 1), None)
        single = self.builder.insert_element(single, scalar, _INT32(0))
        return Lanes(self, self._shuffle(single, [0] * LANE_COUNT))

    def unify_types(self, *operands: Any) -> list[ir.Value]:
        """Return IR values of one type. Integer scalars become int64."""
        traced = [operand for operand in operands if isinstance(operand, Lanes)]
        if any(operand.is_float for operand in traced):
            operands = tuple(x if isinstance(x, Lanes) else float(x) for x in operands)
        if not traced or any(operand.is_vector for operand in traced):
            return [self.broadcast(operand).value for operand in operands]
        if traced[0].is_float:
            return [x.value if isinstance(x, Lanes) else _FLOAT(x) for x in operands]
        return [
            self._resize_integer(x.value, _INT64) if isinstance(x, Lanes) else _INT64(x)
            for x in operands
        ]

    def where(self, mask: Lanes, if_true: Any, if_false: Any) -> Lanes:
        if mask.is_vector:
            if_true, if_false = (
                self.broadcast(x) if isinstance(x, Lanes) else x for x in (if_true, if_false)
            )
        return Lanes(self, self.builder.select(mask.value, *self.unify_types(if_true, if_false)))

    def minimum(self, left: Lanes, right: Any) -> Lanes:
        return self.where(left < right, left, right)

    def maximum(self, left: Lanes, right: Any) -> Lanes:
        return self.where(left > right, left, right)

    def clamp(self, values: Lanes, low: Any, high: Any) -> Lanes:
        return self.minimum(self.maximum(values, low), high)

    def reciprocal(self, values: Lanes) -> Lanes:
        return Lanes(self, self.builder.fdiv(*self.unify_types(1.0, values)))

    def to_int(self, values: Lanes) -> Lanes:
        """Convert floats to int32, rounding towards zero."""
        return self._convert(self.builder.fptosi, values, _INT32)

    def to_float(self, values: Lanes) -> Lanes:
        return self._convert(self.builder.sitofp, values, _FLOAT)

    def view_as_int(self, values: Lanes) -> Lanes:
        return self._convert(self.builder.bitcast, values, _INT32)

    def view_as_float(self, values: Lanes) -> Lanes:
        return self._convert(self.builder.bitcast, values, _FLOAT)

    def shift_right_unsigned(self, values: Lanes, bit_count: Any) -> Lanes:
        return Lanes(self, self.builder.lshr(*self.unify_types(values, bit_count)))

    def divide_unsigned(self, dividends: Lanes, divisors: Lanes) -> Lanes:
        """Return the floor of uint32 / positive int32, which float64 division gives exactly."""
        builder, doubles = self.builder, _make_vector_type(_DOUBLE)
        quotients = builder.fdiv(
            builder.uitofp(dividends.value, doubles), builder.sitofp(divisors.value, doubles)
        )
        return Lanes(self, builder.fptosi(quotients, dividends.value.type))

    def multiply_pairs(self, left: Lanes, right: Lanes) -> Lanes:
        """Return the dot product of the two int16 halves of each lane: one instruction on x86."""
        builder, half_count = self.builder, 2 * LANE_COUNT
        halves = (
            builder.bitcast(value, _make_vector_type(_INT16, half_count))
            for value in self.unify_types(left, right)
        )
        products = builder.mul(
            *(builder.sext(value, _make_vector_type(_INT32, half_count)) for value in halves)
        )
        even, odd = (self._shuffle(products, range(first, half_count, 2)) for first in range(2))
        return Lanes(self, builder.add(even, odd))

    def reduce_lanes(self, values: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Return, in every lane, `combine` applied over all lanes."""
        distance = LANE_COUNT
        while distance := distance // 2:
            order = [lane ^ distance for lane in range(LANE_COUNT)]
            values = combine(values, Lanes(self, self._shuffle(values.value, order)))
        return values

    def sum_lanes(self, values: Lanes) -> Lanes:
        """Return the sum of the integer lanes in every lane."""
        return self.reduce_lanes(values, Lanes.__add__)

    def accumulate_lanes(self, values: Lanes) -> Lanes:
        """Return the inclusive prefix sums of integer lanes."""
        zeros, distance = self.broadcast(0).value, 1
        while distance < LANE_COUNT:
            order = [
                lane - distance if lane >= distance else LANE_COUNT for lane in range(LANE_COUNT)
            ]
            values = values + Lanes(self, self._shuffle(values.value, order, zeros))
            distance *= 2
        return values

    def get_lane(self, values: Lanes, lane: int) -> Lanes:
        return Lanes(self, self.builder.extract_element(values.value, _INT32(lane)))

    def pack_mask(self, mask: Lanes) -> Lanes:
        """Return a scalar whose bit i is lane i of `mask`."""
        bits = self.builder.bitcast(mask.value, ir.IntType(LANE_COUNT))
        return Lanes(self, self.builder.zext(bits, _INT64))

    def compute_bit_length(self, values: Lanes) -> Lanes:
        """Return the bit length of integers from 0 to 2²⁴."""
        return self.maximum((self.view_as_int(self.to_float(values)) >> 23) - 126, 0)

    def branch(
        self,
        condition: Lanes,
        if_true: Callable[[], Sequence[Lanes]],
        if_false: Callable[[], Sequence[Lanes]],
    ) -> list[Lanes]:
        """Return the results of one of the two calls, chosen by a scalar at run time."""
        builder, outcomes = self.builder, []
        with builder.if_else(condition.value) as blocks:
            for block, compute_results in zip(blocks, (if_true, if_false), strict=True):
                with block:
                    outcomes.append((compute_results(), builder.block))
        merged = [builder.phi(result.value.type) for result in outcomes[0][0]]
        for results, block in outcomes:
            for phi, result in zip(merged, results, strict=True):
                phi.add_incoming(result.value, block)
        return [Lanes(self, phi) for phi in merged]

    def run_loop(
        self, count: Lanes | int, initial: Sequence[Lanes], step: Callable[..., Sequence[Lanes]]
    ) -> list[Lanes]:
        """Replace `values = initial` by `step(index, *values)` for each index below `count`."""
        builder = self.builder
        slots = [cgutils.alloca_once_value(builder, values.value) for values in initial]
        stop = (
            self._resize_integer(count.value, _INT64) if isinstance(count, Lanes) else _INT64(count)
        )
        with cgutils.for_range(builder, stop) as loop:
            current = [Lanes(self, builder.load(slot)) for slot in slots]
            for slot, values in zip(slots, step(Lanes(self, loop.index), *current), strict=True):
                builder.store(values.value, slot)
        return [Lanes(self, builder.load(slot)) for slot in slots]


def _wrap_argument(context: Any, ops: LaneOperations, numba_type: Any, value: ir.Value) -> Any:
    builder = ops.builder
    if isinstance(numba_type, types.Array):
        return Buffer(ops, context, context.make_array(numba_type)(context, builder, value))
    if isinstance(numba_type, types.BaseTuple):
        items = [
            _wrap_argument(context, ops, item_type, builder.extract_value(value, index))
            for index, item_type in enumerate(numba_type)
        ]
        is_named = isinstance(numba_type, types.BaseNamedTuple)
        return numba_type.instance_class(*items) if is_named else items
    return Lanes(ops, value)


def trace_lanes(function: Callable[..., Lanes | None]) -> Any:
    """Make `function(ops, *arguments)` callable from kernels, as `function(*arguments)`.

    Contiguous arrays arrive as `Buffer` and numbers as scalar `Lanes`; tuples keep their structure.
    The call returns the function's integer scalar, or 0 for None.
    """

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        ops = LaneOperations(builder)
        result = function(ops, *_wrap_argument(context, ops, signature.args[0], values[0]))
        return _INT64(0) if result is None else (result + 0).value

    def infer_signature(_: Any, *argument_types: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(argument_types)), emit_code

    infer_signature.__name__ = function.__name__
    return intrinsic(infer_signature)
