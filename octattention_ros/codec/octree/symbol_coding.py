"""A range coder for the 16-way symbols of a tile, with one 32-bit range for all of its lanes.

A stream costs about one byte more than its symbols, and is taken to be followed by zeros.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.backends.cpu.octree_operations import OctreeOperations
from octattention_ros.jit import jit_kernel
from octattention_ros.lanes import LANE_COUNT, LaneOperations, Lanes, trace_lanes
from octattention_ros.models.octree_network import FREQUENCY_BITS, SYMBOL_COUNT

WINDOW_BYTES = 4  # a decoder has read this many bytes from its position on
POSITION, _RANGE, _VALUE = range(3)
_STATE_SIZE = 16  # elements, so that no two threads write to one cache line
_MAX_SYMBOL_BYTES = 2
_MIN_RANGE = 1 << 24
# Rows of the scratch buffer. Row 0 holds zeros, and the next ones the ends of each symbol.
_TRANSPOSED_ROW, _SYMBOL_ROW = SYMBOL_COUNT + 1, SYMBOL_COUNT + 1 + LANE_COUNT


class SymbolCoder(NamedTuple):
    state: np.ndarray  # int64
    stream: np.ndarray  # uint8, with zeros appended; empty in an encoder
    digits: np.ndarray  # int64: the stream in base 256, before carries; empty in a decoder


def create_symbol_encoder(symbol_count: int) -> SymbolCoder:
    state = np.zeros(_STATE_SIZE, np.int64)
    state[_RANGE] = 1 << 32
    digits = np.zeros(_MAX_SYMBOL_BYTES * symbol_count + WINDOW_BYTES, np.int64)
    return SymbolCoder(state, np.empty(0, np.uint8), digits)


def create_symbol_decoder(stream: bytes) -> SymbolCoder:
    padded = bytearray(stream) + bytes(WINDOW_BYTES + _MAX_SYMBOL_BYTES)
    state = np.zeros(_STATE_SIZE, np.int64)
    state[_RANGE], state[_VALUE] = 1 << 32, int.from_bytes(padded[:WINDOW_BYTES], "big")
    return SymbolCoder(state, np.frombuffer(padded, np.uint8), np.empty(0, np.int64))


@jit_kernel
def _propagate_carries(digits: np.ndarray, position: int) -> np.ndarray:
    """Return the least number of `position + 1` bytes that lies in the final interval."""
    stream, carry = np.empty(position + WINDOW_BYTES, np.uint8), _MIN_RANGE - 1
    for index in range(len(stream) - 1, -1, -1):
        carry += digits[index]
        stream[index] = carry & 255
        carry >>= 8
    return stream[: position + 1]


def finish_symbol_stream(coder: SymbolCoder) -> bytes:
    return _propagate_carries(coder.digits, coder.state[POSITION]).tobytes().rstrip(b"\0")


def is_symbol_encoder(coder: Any) -> Lanes:
    return coder.digits.shape[0] > 0


def code_symbols(
    ops: OctreeOperations,
    coder: Any,
    ends: Sequence[Lanes],
    symbols: Lanes,
    lane_count: Lanes,
    scratch: Any,
) -> Lanes:
    """Write the first `lane_count` of `symbols`, or replace them by those read. Return them all."""
    for row, values in enumerate([ops.broadcast(0), *ends]):
        scratch.store_row(row, values)
    scratch.store_row(_SYMBOL_ROW, symbols)

    def narrow_range(lane: Lanes, symbol: Lanes, unit: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        """Return the start of the symbol's interval, the next range, and the shift that it had."""
        start, end = (scratch[(symbol + row) * LANE_COUNT + lane] for row in range(2))
        width = unit * (end - start)
        shift = ops.count_leading_zeros(width) & 24
        return unit * start, width << shift, shift

    def encode_symbol(lane: Lanes, position: Lanes, width: Lanes) -> list[Lanes]:
        symbol = scratch[lane + _SYMBOL_ROW * LANE_COUNT]
        start, width, shift = narrow_range(lane, symbol, width >> FREQUENCY_BITS)
        coder.digits[position + WINDOW_BYTES - 1] += start
        return [position + (shift >> 3), width]

    def decode_symbol(lane: Lanes, position: Lanes, width: Lanes, value: Lanes) -> list[Lanes]:
        unit = width >> FREQUENCY_BITS
        slot = ops.minimum(ops.divide_scalar(value, unit), (1 << FREQUENCY_BITS) - 1)
        symbol = ops.count_true_lanes(scratch.load_row(lane + _TRANSPOSED_ROW) <= slot)
        scratch[lane + _SYMBOL_ROW * LANE_COUNT] = ops.narrow_scalar(symbol)
        start, width, shift = narrow_range(lane, symbol, unit)
        index = ops.minimum(position + WINDOW_BYTES, coder.stream.shape[0] - _MAX_SYMBOL_BYTES)
        next_bytes = (coder.stream[index] & 255) << 8 | coder.stream[index + 1] & 255
        value = (((value - start) << 16 | next_bytes) << shift >> 16) & (1 << 32) - 1
        return [position + (shift >> 3), width, value]

    def run_coder(step: Any, state_size: int) -> list[Lanes]:
        initial = [coder.state[index] for index in range(state_size)]
        for index, value in enumerate(ops.run_loop(lane_count, initial, step)):
            coder.state[index] = value
        return []

    def decode_tile() -> list[Lanes]:
        for first_lane in range(0, LANE_COUNT, 4):
            starts = [(symbol + 1) * LANE_COUNT + first_lane for symbol in range(SYMBOL_COUNT)]
            for lane, row in enumerate(ops.gather_records(scratch, starts), first_lane):
                scratch.store_row(_TRANSPOSED_ROW + lane, row)
        return run_coder(decode_symbol, 3)

    ops.branch(is_symbol_encoder(coder), lambda: run_coder(encode_symbol, 2), decode_tile)
    return scratch.load_row(_SYMBOL_ROW)


@trace_lanes
def _encode_tile(
    lane_ops: LaneOperations, coder: Any, intervals: Any, lane_count: Lanes, scratch: Any
) -> None:
    ops = OctreeOperations(lane_ops.builder)
    for row in (0, 2):
        bounds = [intervals.load_row(row), intervals.load_row(row + 1)]
        code_symbols(ops, coder, bounds, ops.broadcast(1), lane_count, scratch)


@jit_kernel
def encode_intervals(coder: SymbolCoder, intervals: np.ndarray, lane_counts: np.ndarray) -> None:
    """Write the result of `OctreePredictor.predict_intervals`, for each tile's first lanes."""
    scratch = np.empty((_SYMBOL_ROW + 1) * LANE_COUNT, np.int32)
    for index, lane_count in enumerate(lane_counts):
        _encode_tile(coder, intervals[index], lane_count, scratch)
