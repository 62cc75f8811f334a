"""Delta coding of short, mostly regular integer sequences: angles, offsets and indices."""

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    MAX_INTEGER_DECISIONS,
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

_MAX_LAG = 16
_RUN_CONTEXT_COUNT = 9
_SAMPLE_SIZE, _SAMPLE_RUN_LENGTH = 256, 16


def encode_deltas(*sequences: np.ndarray) -> bytes:
    """Encode `sequences` of values within ±2⁶⁰ into one stream. Their lengths are not stored."""
    coder = create_range_encoder(
        MAX_INTEGER_DECISIONS * sum(len(sequence) + 2 for sequence in sequences)
    )
    for values in sequences:
        values = np.array(values, np.int64)
        _code_sequence(
            coder,
            create_probability_table(_RUN_CONTEXT_COUNT + 1, INTEGER_CONTEXT_COUNT),
            values,
            *_select_predictor(values),
        )
    return finish_stream(coder)


def decode_deltas(data: bytes, *lengths: int) -> list[np.ndarray]:
    """Decode int64 sequences of the given `lengths` from `data`."""
    coder = create_range_decoder(data)
    sequences = [np.zeros(length, np.int64) for length in lengths]
    for values in sequences:
        _code_sequence(
            coder,
            create_probability_table(_RUN_CONTEXT_COUNT + 1, INTEGER_CONTEXT_COUNT),
            values,
            0,
            0,
        )
    return sequences


@jit_helper
def _get_lagged_value(values: np.ndarray, index: int, lag: int) -> int:
    """Return `values[index - lag]`; the previous value if `index` < `lag`; 0 if either is 0."""
    return values[max(index - lag, 0) if index >= lag else index - 1] if lag and index else 0


@jit_helper
def _select_median(values: np.ndarray) -> int:
    """Return the upper median of `values`, which are reordered. This is Hoare's selection."""
    start, end, middle = 0, len(values) - 1, len(values) // 2
    while start < end:
        pivot, left, right = values[middle], start, end
        while left <= right:
            while values[left] < pivot:
                left += 1
            while values[right] > pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        start, end = left if right < middle else start, right if middle < left else end
    return values[middle]


@jit_kernel
def _select_predictor(values: np.ndarray) -> tuple[int, int]:
    """Return the lag (0 for no differencing) of lowest estimated cost, and its median delta."""
    best, differences = (np.inf, 0, 0), np.zeros(max(min(len(values), _SAMPLE_SIZE), 1), np.int64)
    run_spacing = max(len(values) - _SAMPLE_SIZE, 0) // (_SAMPLE_SIZE // _SAMPLE_RUN_LENGTH - 1)
    for lag in range(_MAX_LAG + 1):
        if not best[0]:
            break
        for sample_index in range(min(len(values), len(differences))):
            # Sample runs from the whole sequence, since it may start with empty columns.
            index = sample_index // _SAMPLE_RUN_LENGTH * run_spacing + sample_index
            differences[sample_index] = values[index] - _get_lagged_value(values, index, lag)
        median_delta, bit_cost = _select_median(differences), 0.0
        for difference in differences:
            bit_cost += count_bits(abs(difference - median_delta))
        bit_cost *= 1.2 if lag > 1 else 1
        if bit_cost < best[0]:
            best = bit_cost, lag, median_delta
    return best[1], best[2]


@jit_loop
def _code_sequence(
    coder: RangeCoder, tables: np.ndarray, values: np.ndarray, lag: int, median_delta: int
) -> None:
    """Encode or decode `lag`, `median_delta` and, in place, `values`."""
    lag = code_unsigned(coder, tables[_RUN_CONTEXT_COUNT], 0, lag)
    median_delta = code_signed(coder, tables[_RUN_CONTEXT_COUNT], 0, median_delta)
    # `scaled_bit_length` is 4 times the moving average of the residuals' bit length.
    zero_run_length = scaled_bit_length = 0
    for index in range(len(values)):
        prediction = _get_lagged_value(values, index, lag) + median_delta
        residual = code_signed(
            coder, tables[zero_run_length], scaled_bit_length >> 2, values[index] - prediction
        )
        values[index] = prediction + residual
        zero_run_length = 0 if residual else min(zero_run_length + 1, _RUN_CONTEXT_COUNT - 1)
        scaled_bit_length += min(count_bits(abs(residual)), 62) - (scaled_bit_length + 3 >> 2)
