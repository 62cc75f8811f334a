"""Coding of position residuals: the (radial, lateral, vertical) offsets of points from bins.

Nonzero residuals are rare, more frequent at long range, and clustered.
"""

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    code_flag,
    code_signed,
    create_probability_table,
)
from octattention_ros.codec.entropy.context_quantisation import quantise_log_magnitude
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.jit import jit_helper, jit_loop

_RANGE_CONTEXT_COUNT = 24
_BLOCK_SIZE = 32  # points. From format 2 on, one flag skips a block whose residuals are all zero


def encode_position_residuals(
    residuals: np.ndarray, range_bins: np.ndarray, format_version: int
) -> bytes:
    """Encode (n, 3) int16 `residuals`, given (n,) `range_bins`. All zeros take no bytes."""
    nonzero_count = int(np.count_nonzero(residuals))
    if not nonzero_count:
        return b""
    coder = create_range_encoder(2 * len(range_bins) + 3 * 32 * nonzero_count)
    _code_residuals(coder, *_create_tables(), residuals, range_bins, format_version > 1)
    return b"\1" + finish_stream(coder)


def decode_position_residuals(
    data: bytes, range_bins: np.ndarray, format_version: int
) -> np.ndarray:
    """Decode the (n, 3) int16 residuals of the points with (n,) `range_bins`."""
    residuals = np.zeros((len(range_bins), 3), np.int16)
    if data:
        _code_residuals(
            create_range_decoder(data[1:]),
            *_create_tables(),
            residuals,
            range_bins,
            format_version > 1,
        )
    return residuals


def _create_tables() -> tuple[np.ndarray, np.ndarray]:
    """Create the probability tables of the nonzero flags and of the residual values."""
    return create_probability_table(6 * _RANGE_CONTEXT_COUNT), create_probability_table(
        3, 3, INTEGER_CONTEXT_COUNT
    )


@jit_helper
def _get_range_context(range_bin: int) -> int:
    return min(quantise_log_magnitude(range_bin >> 3), _RANGE_CONTEXT_COUNT - 1)


@jit_loop
def _code_residuals(
    coder: RangeCoder,
    flag_table: np.ndarray,
    value_tables: np.ndarray,
    residuals: np.ndarray,
    range_bins: np.ndarray,
    has_block_flags: bool,
) -> None:
    """Encode or decode `residuals` in place. A decoder must pass zeros."""
    recent_nonzero_rate = 0  # exponential moving average; 2048 if all are nonzero
    is_block_coded = False
    for start in range(0, len(range_bins), _BLOCK_SIZE):
        end = min(start + _BLOCK_SIZE, len(range_bins))
        if has_block_flags:
            union = max_range_bin = 0
            for index in range(np.uint64(start), np.uint64(end)):
                union |= residuals[index, 0] | residuals[index, 1] | residuals[index, 2]
                max_range_bin = max(max_range_bin, range_bins[index])
            context = 4 * _RANGE_CONTEXT_COUNT + 2 * _get_range_context(max_range_bin)
            is_block_coded = code_flag(coder, flag_table, context + is_block_coded, union != 0)
            if not is_block_coded:
                recent_nonzero_rate = 0
                continue
        for point_index in range(start, end):
            is_nonzero = _code_point(
                coder,
                flag_table,
                value_tables,
                residuals,
                range_bins,
                point_index,
                recent_nonzero_rate,
            )
            recent_nonzero_rate += 64 * is_nonzero - (recent_nonzero_rate + 31 >> 5)


@jit_helper
def _code_point(
    coder: RangeCoder,
    flag_table: np.ndarray,
    value_tables: np.ndarray,
    residuals: np.ndarray,
    range_bins: np.ndarray,
    index: int,
    recent_nonzero_rate: int,
) -> bool:
    """Encode or decode `residuals[index]`, and return whether it is nonzero."""
    was_off_ray = index > 0 and (residuals[index - 1, 1] | residuals[index - 1, 2]) != 0
    history_context = 3 if was_off_ray else (recent_nonzero_rate > 16) + (recent_nonzero_rate > 256)
    is_nonzero = (residuals[index, 0] | residuals[index, 1] | residuals[index, 2]) != 0
    context = 4 * _get_range_context(range_bins[index]) + history_context
    if not code_flag(coder, flag_table, context, is_nonzero):
        return False
    for axis in (2, 1):
        previous_value = residuals[index - 1, axis] if index else 0
        table = value_tables[axis, min(abs(previous_value), 2)]
        residuals[index, axis] = previous_value + code_signed(
            coder, table, 0, residuals[index, axis] - previous_value
        )
    table = value_tables[0, int((residuals[index, 1] | residuals[index, 2]) != 0)]
    residuals[index, 0] = code_signed(coder, table, 0, residuals[index, 0])
    return True
