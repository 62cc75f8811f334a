"""A binary range coder with a 32-bit range, whose state persists between kernel calls.

`code_bit` both encodes and decodes, so each model is written once. A stream is implicitly followed
by zeros.
"""

import mmap
from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper, jit_loop
from octattention_ros.models.architecture import PROBABILITY_BITS

HALF_PROBABILITY = 1 << (PROBABILITY_BITS - 1)
_FULL_RANGE = 1 << 32
_TOP_BYTE_SHIFT = 24
# Indices into `RangeCoder.state`. An encoder's value is the low end of its interval; a decoder's is
# the offset of the code value from that low end.
_VALUE, _RANGE, _POSITION, _IS_ENCODER = range(4)
_STATE_WORD_COUNT = 32  # padding against false sharing between threads


class RangeCoder(NamedTuple):
    """The state of a range encoder or decoder."""

    state: np.ndarray  # int64
    buffer: np.ndarray  # uint8; positions past the end are clamped to the last byte


def create_range_encoder(max_decision_count: int) -> RangeCoder:
    """Create an encoder with a buffer for `max_decision_count` decisions at any probability."""
    state = np.zeros(_STATE_WORD_COUNT, np.int64)
    state[_RANGE], state[_IS_ENCODER] = _FULL_RANGE, True
    # With mmap only the pages in use are touched; numpy would request huge pages.
    memory_map = mmap.mmap(
        -1, int(max_decision_count) * PROBABILITY_BITS // 8 + 8, mmap.MAP_PRIVATE
    )
    return RangeCoder(state, np.frombuffer(memory_map, np.uint8))


def create_range_decoder(stream: bytes) -> RangeCoder:
    """Create a decoder at the start of `stream`."""
    state = np.zeros(_STATE_WORD_COUNT, np.int64)
    state[:_IS_ENCODER] = int.from_bytes(stream[:4].ljust(4, b"\0"), "big"), _FULL_RANGE, 4
    return RangeCoder(state, np.frombuffer(bytearray(stream) + b"\0", np.uint8))


def create_range_decoders(streams: list[bytes], expected_count: int) -> list[RangeCoder]:
    """Create a decoder for each of `streams`, of which there must be `expected_count`."""
    if len(streams) != expected_count:
        raise ValueError(f"stream count of a level must be {expected_count}, got {len(streams)}")
    return list(map(create_range_decoder, streams))


def finish_stream(coder: RangeCoder) -> bytes:
    """Flush the encoder `coder` and return its stream, without trailing zeros."""
    length = _flush_encoder(coder)
    if length >= len(coder.buffer):
        raise AssertionError(
            f"stream length must be below the buffer size {len(coder.buffer)}, got {length}"
        )
    return coder.buffer[:length].tobytes().rstrip(b"\0")


@jit_helper
def is_encoding(coder: RangeCoder) -> bool:
    """Return whether `coder` is an encoder."""
    return coder.state[_IS_ENCODER] != 0


@jit_helper
def _propagate_carry(buffer: np.ndarray, position: int) -> None:
    """Add 1 to the big-endian number in `buffer[:position]`."""
    position = min(position, len(buffer))
    while position > 1 and buffer[position - 1] == 255:
        position -= 1
        buffer[position] = 0
    buffer[position - 1] += 1


@jit_helper
def code_bit(coder: RangeCoder, probability_of_one: int, bit: bool) -> bool:
    """Encode `bit`, or ignore it and decode one; return it. `probability_of_one` is in 1..65535."""
    state, buffer = coder
    value, range_size, is_encoder = state[_VALUE], state[_RANGE], is_encoding(coder)
    split = range_size * probability_of_one >> PROBABILITY_BITS
    bit = bit if is_encoder else value < split
    interval_offset = 0 if bit else split
    range_size = split if bit else range_size - split
    value += interval_offset if is_encoder else -interval_offset
    if value >= _FULL_RANGE:
        value -= _FULL_RANGE
        _propagate_carry(buffer, state[_POSITION])
    while range_size < 1 << _TOP_BYTE_SHIFT:
        byte_offset = np.uint64(min(state[_POSITION], len(buffer) - 1))
        if is_encoder:
            buffer[byte_offset] = value >> _TOP_BYTE_SHIFT
            value = value << 8 & _FULL_RANGE - 1
        else:
            value = value << 8 | buffer[byte_offset]
        range_size <<= 8
        state[_POSITION] += 1
    state[_VALUE], state[_RANGE] = value, range_size
    return bit


@jit_loop
def _flush_encoder(coder: RangeCoder) -> int:
    """Write one byte that selects a value in the final interval. Return the stream length."""
    state, buffer = coder
    final_byte = (state[_VALUE] + (1 << _TOP_BYTE_SHIFT) - 1) >> _TOP_BYTE_SHIFT
    position = state[_POSITION]
    if final_byte > 255:
        _propagate_carry(buffer, position)
    buffer[min(position, len(buffer) - 1)] = final_byte & 255
    return position + 1
