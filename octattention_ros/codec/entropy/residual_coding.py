"""Codes integers as residuals from given predictions, in a few nanoseconds each.

The sparse coding lists the nonzero residuals. The dense coding sends a histogram for each context,
and codes each residual as one token of a static rANS coder, followed by the token's raw bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    MAX_INTEGER_DECISIONS,
    code_flag,
    code_signed,
    code_unsigned,
    create_probability_table,
)
from octattention_ros.codec.entropy.context_quantisation import count_bits
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.jit import jit_helper, jit_kernel, jit_loop

CONTEXT_COUNT = 16
NEGATION_FLAG = CONTEXT_COUNT  # added to a context whose residual is the prediction minus the value
_TOKEN_COUNT, _DIRECT_TOKEN_COUNT = 256, 64
_FREQUENCY_BITS = 12
_TOTAL_FREQUENCY = 1 << _FREQUENCY_BITS
_MAX_WEIGHT_ROOT = 1 << 16
_WORD_BITS = 16
_MIN_STATE = 1 << _WORD_BITS
# Fractions of nonzero residuals between which the encoder tries both codings.
_MIN_DENSE_FRACTION, _MAX_SPARSE_FRACTION = 1 / 128, 1 / 12


class ResidualStreams(NamedTuple):
    side_information: bytes  # a range coder's stream: the sparse coding, or the histograms
    tokens: bytes  # the rANS stream; empty for the sparse coding


class _TokenIntervals(NamedTuple):
    """(CONTEXT_COUNT · _TOKEN_COUNT,) uint32 arrays."""

    starts: np.ndarray
    frequencies: np.ndarray


class TokenDecoder(NamedTuple):
    words: np.ndarray  # uint16, ending with five zeros
    intervals: _TokenIntervals
    slot_tokens: np.ndarray  # (CONTEXT_COUNT · _TOTAL_FREQUENCY,) uint8
    state: np.ndarray  # int64: the two rANS states, and the index of the next word


def encode_residuals(residuals: np.ndarray, contexts: np.ndarray) -> ResidualStreams:
    """Encode (n,) int64 `residuals`, of magnitude below 2⁵³, with their (n,) uint8 `contexts`."""
    is_nonzero = residuals != 0
    nonzero_fraction, candidates = np.count_nonzero(is_nonzero) / len(residuals), []
    if nonzero_fraction <= _MAX_SPARSE_FRACTION:
        nonzero_indices = np.flatnonzero(is_nonzero)
        coder = create_range_encoder(2 * MAX_INTEGER_DECISIONS * (len(nonzero_indices) + 1))
        _code_sparse(coder, _create_tables(), residuals, np.append(nonzero_indices, len(residuals)))
        candidates.append(ResidualStreams(finish_stream(coder), b""))
    if nonzero_fraction > _MIN_DENSE_FRACTION:
        side_information, (tokens,) = encode_dense_residuals([(residuals, contexts)])
        candidates.append(ResidualStreams(side_information, tokens))
    return min(candidates, key=lambda streams: sum(map(len, streams)))


def encode_dense_residuals(
    slices: Sequence[tuple[np.ndarray, np.ndarray]],
) -> tuple[bytes, list[bytes]]:
    """Return the shared histograms, and a token stream for each (residuals, contexts) slice."""
    weight_roots = _compute_weight_roots(np.sum([_count_tokens(*item) for item in slices], axis=0))
    coder = create_range_encoder(MAX_INTEGER_DECISIONS * (weight_roots.size + CONTEXT_COUNT))
    _code_histograms(coder, _create_tables(), weight_roots)
    intervals = _compute_intervals(weight_roots)
    streams = [_encode_tokens(*item, intervals).astype("<u2", copy=False) for item in slices]
    return finish_stream(coder), [words.tobytes() for words in streams]


def add_residuals(streams: ResidualStreams, contexts: np.ndarray, values: np.ndarray) -> None:
    """Decode the residuals, and add them to the (n,) int64 predictions in `values`."""
    if streams.tokens:
        (decoder,) = create_token_decoders(streams.side_information, [streams.tokens])
        decode_tokens(decoder, contexts, values)
        return
    coder = create_range_decoder(streams.side_information)
    if not _code_sparse(coder, _create_tables(), values, np.empty(0, np.int64)):
        raise ValueError(f"a sparse residual's index must be below {len(values)}")


def create_token_decoders(side_information: bytes, streams: Sequence[bytes]) -> list[TokenDecoder]:
    """Parse the output of `encode_dense_residuals`. Raise ValueError if it is invalid."""
    if odd_lengths := [len(tokens) for tokens in streams if len(tokens) % 2]:
        raise ValueError(f"a token stream must have an even length, got {odd_lengths[0]}")
    coder = create_range_decoder(side_information)
    weight_roots = np.zeros((CONTEXT_COUNT, _TOKEN_COUNT), np.int64)
    if not _code_histograms(coder, _create_tables(), weight_roots):
        raise ValueError(
            f"a histogram must have at most {_TOKEN_COUNT} entries, each in 0..{_MAX_WEIGHT_ROOT}"
        )
    intervals, decoders = _compute_intervals(weight_roots), []
    slot_tokens = _list_slot_tokens(intervals)
    for tokens in streams:
        words = np.frombuffer(tokens + bytes(10), "<u2")
        state = np.array([*words[:4].view("<u4").tolist(), 4], np.int64)
        decoders.append(TokenDecoder(words.astype(np.uint16), intervals, slot_tokens, state))
    return decoders


def _create_tables() -> np.ndarray:
    return create_probability_table(5, INTEGER_CONTEXT_COUNT)


@jit_loop
def _code_sparse(
    coder: RangeCoder, tables: np.ndarray, values: np.ndarray, nonzero_indices: np.ndarray
) -> bool:
    """Encode the residuals `values`, or add decoded ones to them. Return False for a bad index.

    An encoder's `nonzero_indices` end with `len(values)`; a decoder's are empty.
    """
    is_encoder, index, gap, residual = len(nonzero_indices) > 0, -1, 0, 0
    for nonzero_count in range(len(values) + 1):
        next_index = nonzero_indices[nonzero_count] if is_encoder else 0
        history = np.int64(gap == 0)
        if not code_flag(coder, tables[4], history, next_index < len(values)):
            return True
        gap = code_unsigned(coder, tables[history], count_bits(gap), max(next_index - index - 1, 0))
        if gap >= len(values) - index - 1:
            return False
        index += gap + 1
        if not code_flag(coder, tables[4], 2 + (gap == 0), values[index] == residual):
            base = residual * (gap == 0)
            expected_bit_length = min(count_bits(abs(residual - base)), 62)
            residual = base + code_signed(
                coder, tables[2 + (gap == 0)], expected_bit_length, values[index] - base
            )
        if not is_encoder:
            values[index] += residual
    return False


@jit_loop
def _code_histograms(coder: RangeCoder, tables: np.ndarray, weight_roots: np.ndarray) -> bool:
    """Encode or decode `weight_roots` in place. Return False if one is out of range."""
    for roots in weight_roots:
        length = _TOKEN_COUNT
        while length and not roots[length - 1]:
            length -= 1
        length = code_unsigned(coder, tables[4], 0, length)
        if length > _TOKEN_COUNT:
            return False
        for token in range(length):
            prediction = roots[token - 1] if token > 1 else 0
            table = tables[min(count_bits(prediction) + 1 >> 1, 2) if token > 1 else 3]
            roots[token] = prediction + code_signed(coder, table, 0, roots[token] - prediction)
            if not 0 <= roots[token] <= _MAX_WEIGHT_ROOT:
                return False
    return True


@jit_helper
def _compute_token(residual: int, context: int) -> tuple[np.uint64, int, int]:
    """Return the index into `_TokenIntervals`, the raw bit count, and the zigzag number."""
    sign_mask = -int(context >= NEGATION_FLAG)
    residual = (residual ^ sign_mask) - sign_mask
    number = token = residual << 1 ^ residual >> 63
    raw_bit_count = 0
    if number >= _DIRECT_TOKEN_COUNT:
        raw_bit_count = count_bits(number) - 3
        token = _DIRECT_TOKEN_COUNT - 20 + 4 * raw_bit_count + (number >> raw_bit_count)
    return np.uint64((context & CONTEXT_COUNT - 1) * _TOKEN_COUNT + token), raw_bit_count, number


@jit_kernel
def _count_tokens(residuals: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    counts = np.zeros(CONTEXT_COUNT * _TOKEN_COUNT, np.int64)
    for index in range(len(residuals)):
        counts[_compute_token(residuals[index], contexts[index])[0]] += 1
    return counts


def _compute_weight_roots(counts: np.ndarray) -> np.ndarray:
    """Quantise the square roots of `counts`, in steps of about three standard deviations."""
    roots = np.rint(np.sqrt(counts) * 0.7).clip(max=_MAX_WEIGHT_ROOT)
    return roots.astype(np.int64).reshape(CONTEXT_COUNT, _TOKEN_COUNT)


@jit_kernel
def _compute_intervals(weight_roots: np.ndarray) -> _TokenIntervals:
    """Divide _TOTAL_FREQUENCY among each context's tokens. The first largest gets the remainder."""
    starts, frequencies = np.zeros((2, weight_roots.size), np.uint32)
    for context, roots in enumerate(weight_roots):
        first, total_weight, spare, largest = context * _TOKEN_COUNT, 0, _TOTAL_FREQUENCY, 0
        for token, root in enumerate(roots):
            total_weight, spare = total_weight + root * root, spare - (root > 0)
            largest = token if root > roots[largest] else largest
        remainder, start = _TOTAL_FREQUENCY, 0
        for token, root in enumerate(roots):
            if root:
                frequencies[first + token] = 1 + root * root * spare // total_weight
                remainder -= frequencies[first + token]
        frequencies[first + largest] += remainder
        for index in range(first, first + _TOKEN_COUNT):
            starts[index], start = start, start + frequencies[index]
    return _TokenIntervals(starts, frequencies)


@jit_kernel
def _encode_tokens(
    residuals: np.ndarray, contexts: np.ndarray, intervals: _TokenIntervals
) -> np.ndarray:
    """Return the uint16 words. Two states alternate, so that their divisions overlap."""
    words = np.empty(5 * len(residuals) + 5, np.uint16)
    position, state, other_state = len(words), _MIN_STATE, _MIN_STATE
    for index in range(len(residuals) - 1, -1, -1):
        state, other_state = other_state, state
        entry, raw_bit_count, number = _compute_token(residuals[index], contexts[index])
        while raw_bit_count:
            bit_count = min(raw_bit_count, (raw_bit_count - 1 & _WORD_BITS - 1) + 1)
            raw_bit_count -= bit_count
            if state >> 32 - bit_count:
                position -= 1
                words[position], state = state, state >> _WORD_BITS
            state = state << bit_count | number >> raw_bit_count & (1 << bit_count) - 1
        frequency = np.int64(intervals.frequencies[entry])
        word_count = int(state >> 32 - _FREQUENCY_BITS >= frequency)
        words[np.uint64(position - 1)] = state
        position, state = position - word_count, state >> _WORD_BITS * word_count
        quotient = np.int64(np.uint32(state) // np.uint32(frequency))
        state += quotient * (_TOTAL_FREQUENCY - frequency) + intervals.starts[entry]
    for word in (other_state >> _WORD_BITS, other_state, state >> _WORD_BITS, state):
        position -= 1
        words[position] = word
    return words[position:]


@jit_helper
def _refill_state(state: int, words: np.ndarray, position: int) -> tuple[int, int]:
    """Return `state` and `position` after reading a word, if the state needs one."""
    word_count = int(state < _MIN_STATE)
    word = words[np.uint64(min(position, len(words) - 1))]
    return state << _WORD_BITS * word_count | word & -word_count, position + word_count


@jit_kernel
def _list_slot_tokens(intervals: _TokenIntervals) -> np.ndarray:
    slot_tokens = np.empty(CONTEXT_COUNT * _TOTAL_FREQUENCY, np.uint8)
    for entry, frequency in enumerate(intervals.frequencies):
        first_slot = entry // _TOKEN_COUNT * _TOTAL_FREQUENCY + intervals.starts[entry]
        for slot in range(frequency):
            slot_tokens[np.uint64(first_slot + slot)] = entry
    return slot_tokens


@jit_loop
def decode_tokens(decoder: TokenDecoder, contexts: np.ndarray, values: np.ndarray) -> None:
    """Add the next `len(values)` residuals to the int64 `values`."""
    words, intervals, slot_tokens, saved_state = decoder
    state, other_state, position = saved_state[0], saved_state[1], saved_state[2]
    for index in range(len(values)):
        context, slot = contexts[index] & CONTEXT_COUNT - 1, state & _TOTAL_FREQUENCY - 1
        number: Any = np.int64(slot_tokens[np.uint64(context * _TOTAL_FREQUENCY + slot)])
        token_entry = np.uint64(context * _TOKEN_COUNT + number)
        state = intervals.frequencies[token_entry] * (state >> _FREQUENCY_BITS)
        state, position = _refill_state(
            state + slot - intervals.starts[token_entry], words, position
        )
        if number >= _DIRECT_TOKEN_COUNT:
            raw_bit_count = (number - _DIRECT_TOKEN_COUNT >> 2) + 4
            number = (4 + (number & 3)) << raw_bit_count
            for shift in range(0, raw_bit_count, _WORD_BITS):
                bit_count = min(raw_bit_count - shift, _WORD_BITS)
                number |= (state & (1 << bit_count) - 1) << shift
                state, position = _refill_state(state >> bit_count, words, position)
        sign_mask = -np.int64(contexts[index] >= NEGATION_FLAG)
        values[index] += (number >> 1 ^ -(number & 1) ^ sign_mask) - sign_mask
        state, other_state = other_state, state
    saved_state[0], saved_state[1], saved_state[2] = state, other_state, position
