"""An rANS coder with one 32-bit state for each lane, and one interleaved stream of 16-bit words.

A round codes one symbol in every lane, as an interval of [0, TOTAL_FREQUENCY). An interval of full
width codes nothing. A stream can be cut between any two rounds, and its start decodes alone.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.lanes import (
    LANE_COUNT,
    Buffer,
    KernelArray,
    LaneOperations,
    Lanes,
    trace_lanes,
)

FREQUENCY_BITS = 15
TOTAL_FREQUENCY = 1 << FREQUENCY_BITS
_WORD_BITS = 16
_MIN_STATE = 1 << _WORD_BITS
_STATE_BYTES = 4 * LANE_COUNT
_CURSOR_SIZE = 16  # elements, so that no two threads write to one cache line


class RansCoder(NamedTuple):
    """An encoder records intervals, and `finish_encoding` codes them in reverse."""

    cursor: KernelArray  # int64: element 0 counts the rounds recorded, or the words read
    states: KernelArray  # (LANE_COUNT,) int32; used by a decoder
    words: KernelArray  # uint16, with LANE_COUNT zeros appended; used by a decoder
    intervals: (
        KernelArray  # (rounds, LANE_COUNT) int32: frequency << 16 | start; empty in a decoder
    )


def create_rans_encoder(max_round_count: int) -> RansCoder:
    intervals = np.empty((max_round_count + 1, LANE_COUNT), np.int32)
    cursor, states = np.zeros(_CURSOR_SIZE, np.int64), np.empty(0, np.int32)
    return RansCoder(cursor, states, np.empty(0, np.uint16), intervals)


def create_rans_decoder(stream: bytes) -> RansCoder:
    if len(stream) < _STATE_BYTES or len(stream) % 2:
        raise ValueError(
            f"an rANS stream must have an even length of at least {_STATE_BYTES}, got {len(stream)}"
        )
    states = np.frombuffer(stream, "<i4", LANE_COUNT).astype(np.int32)
    words = np.frombuffer(stream + bytes(2 * LANE_COUNT), "<u2", -1, _STATE_BYTES).astype(np.uint16)
    return RansCoder(
        np.zeros(_CURSOR_SIZE, np.int64), states, words, np.empty((0, LANE_COUNT), np.int32)
    )


def is_encoder(coder: RansCoder) -> Lanes:
    return coder.intervals.shape[0] > 0


def peek_slots(coder: RansCoder) -> Lanes:
    """Return the number that lies within the interval of each lane's next symbol."""
    return coder.states.load(0) & (TOTAL_FREQUENCY - 1)


def advance_decoder(ops: LaneOperations, coder: RansCoder, starts: Lanes, ends: Lanes) -> None:
    """Consume the symbols with the intervals [starts, ends)."""
    quotients = ops.shift_right_unsigned(coder.states.load(0), FREQUENCY_BITS)
    states = (ends - starts) * quotients + peek_slots(coder) - starts
    needs_word = ops.shift_right_unsigned(states, _WORD_BITS) == 0
    word_counts = ops.where(needs_word, 1, 0)
    word_ends, position = ops.accumulate_lanes(word_counts), coder.cursor[0]
    words = coder.words.gather(word_ends - word_counts + position)
    coder.states.store(0, ops.where(needs_word, states << _WORD_BITS | words, states))
    position = position + ops.get_lane(word_ends, LANE_COUNT - 1)
    coder.cursor[0] = ops.minimum(position, coder.words.shape[0] - LANE_COUNT)


def record_intervals(coder: RansCoder, starts: Lanes, ends: Lanes) -> None:
    """Append the symbols with the intervals [starts, ends) to an encoder."""
    coder.intervals.store_row(coder.cursor[0], (ends - starts) << 16 | starts)
    coder.cursor[0] = coder.cursor[0] + 1


@trace_lanes
def _encode_round(
    ops: LaneOperations, intervals: Buffer, round_index: Lanes, states: Buffer, previous: Buffer
) -> Lanes:
    """Advance `states`. Return a mask of the lanes that emit the low word of their `previous`."""
    packed, values = intervals.load_row(round_index), states.load(0)
    frequencies = ops.shift_right_unsigned(packed, 16)
    emits_word = ops.shift_right_unsigned(values, 32 - FREQUENCY_BITS) >= frequencies
    previous.store(0, values)
    values = ops.where(emits_word, ops.shift_right_unsigned(values, _WORD_BITS), values)
    quotients = ops.divide_unsigned(values, frequencies)
    states.store(0, values + quotients * (TOTAL_FREQUENCY - frequencies) + (packed & 0xFFFF))
    return ops.pack_mask(emits_word)


@jit_kernel
def _encode_rounds(intervals: np.ndarray, part_ends: np.ndarray) -> tuple:
    """Return the final states, the words, and the number of words that follow each part."""
    states, previous = np.full(LANE_COUNT, _MIN_STATE, np.int32), np.empty(LANE_COUNT, np.int32)
    words = np.empty(part_ends[-1] * LANE_COUNT + 1, np.uint16)
    position, following_counts = len(words), np.empty(len(part_ends), np.int64)
    for part in range(len(part_ends) - 1, -1, -1):
        following_counts[part] = len(words) - position
        for round_index in range(part_ends[part] - 1, part_ends[part - 1] - 1 if part else -1, -1):
            mask = _encode_round(intervals, round_index, states, previous)
            for lane in range(LANE_COUNT - 1, -1, -1):
                words[np.uint64(position - 1)] = previous[lane]
                position -= mask >> lane & 1
    return states, words[position:], following_counts


def finish_encoding(coder: RansCoder, part_ends: np.ndarray) -> list[bytes]:
    """Return the stream, cut after each of the round counts in `part_ends`."""
    states, words, following_counts = _encode_rounds(coder.intervals, part_ends)
    stream = states.astype("<i4").tobytes() + words.astype("<u2").tobytes()
    ends = (len(stream) - 2 * following_counts).tolist()
    return [stream[start:end] for start, end in zip([0, *ends], ends, strict=False)]
