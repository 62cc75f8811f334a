"""The traced operations that the octree coder needs beyond those of `lanes`."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from octattention_ros.lanes import LANE_COUNT, Buffer, LaneOperations, Lanes

_INT32 = ir.IntType(32)
_RECORD_SIZE = 4


class OctreeOperations(LaneOperations):
    def sqrt(self, values: Lanes) -> Lanes:
        signature = ir.FunctionType(values.value.type, [values.value.type])
        name = f"llvm.sqrt.v{LANE_COUNT}f32"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Lanes(self, self.builder.call(function, [values.value]))

    def gather_records(self, buffer: Buffer, indices: Sequence[Lanes | int]) -> list[Lanes]:
        """Return 4 vectors: lane i of vector k is the int32 `buffer[indices[i] + k]`."""
        records = [
            self.builder.load(buffer._get_address(index, _RECORD_SIZE), align=1)
            for index in indices
        ]

        def concatenate_vectors(left: ir.Value, right: ir.Value) -> ir.Value:
            return self._shuffle(left, range(2 * left.type.count), right)

        def interleave_vectors(left: ir.Value, right: ir.Value, pattern: Sequence[int]) -> ir.Value:
            """Apply `pattern` to each 4 lanes; its entries from 4 on are lanes of `right`."""
            order = [
                b + n % 4 + n // 4 * LANE_COUNT for b in range(0, LANE_COUNT, 4) for n in pattern
            ]
            return self._shuffle(left, order, right)

        a, b, c, d = [
            concatenate_vectors(
                concatenate_vectors(*records[n : n + 8 : 4]),
                concatenate_vectors(*records[n + 8 :: 4]),
            )
            for n in range(4)
        ]
        return [
            Lanes(
                self,
                interleave_vectors(
                    interleave_vectors(a, b, half), interleave_vectors(c, d, half), pair
                ),
            )
            for half in ((0, 4, 1, 5), (2, 6, 3, 7))
            for pair in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]

    def gather_rows(self, buffer: Buffer, indices: Lanes, length: int) -> list[Lanes]:
        """Return `length` vectors, a multiple of 4: the elements from each lane's index on."""
        starts = [self.get_lane(indices, lane) for lane in range(LANE_COUNT)]
        return [
            column
            for offset in range(0, length, _RECORD_SIZE)
            for column in self.gather_records(buffer, [start + offset for start in starts])
        ]

    def narrow_scalar(self, value: Lanes) -> Lanes:
        """Return the low 32 bits of an integer scalar, which an int32 array can store."""
        return Lanes(self, self._resize_integer(value.value, _INT32))

    def divide_scalar(self, dividend: Lanes, divisor: Lanes) -> Lanes:
        """Return the quotient of two uint32 scalars. `divisor` must not be 0."""
        operands = (self.narrow_scalar(operand).value for operand in (dividend, divisor))
        return Lanes(self, self.builder.zext(self.builder.udiv(*operands), ir.IntType(64)))

    def count_leading_zeros(self, value: Lanes) -> Lanes:
        """Return the number of leading zeros of an int64 scalar."""
        return Lanes(self, self.builder.ctlz(value.value, cgutils.false_bit))

    def count_true_lanes(self, mask: Lanes) -> Lanes:
        return Lanes(self, self.builder.ctpop(self.pack_mask(mask).value))

    def store_sequence(self, buffer: Buffer, index: Lanes, first_value: Lanes) -> None:
        """Store the 8 consecutive integers from `first_value` on, at `index`."""
        values = self.broadcast(range(LANE_COUNT)) + first_value
        half = self._shuffle(values.value, range(8))
        self.builder.store(half, buffer._get_address(index, 8), align=1)
