"""Bin edges of an attribute plane, which make a frequent value's bin wider than its neighbours'.

Calibrated intensities favour some values over adjacent ones, which no smooth mixture can express.
The edge between the values v - 1 and v lies at v - 1 + code / 16. The default code is 8.
"""

import numpy as np

from octattention_ros.jit import jit_kernel

MAX_CODE_COUNT = 256
MAX_TABLE_VALUE = (1 << 16) - 1
_CODE_STEPS = 16
_SMOOTHING = np.array([1, 4, 8, 10, 8, 4, 1]) / 36
_PRIOR_COUNT = 16  # added to each count, so that sampling noise moves no edge
_MIN_VALUE_COUNT = 40  # rarer values do not repay their codes


def select_edge_codes(values: np.ndarray, max_value: int) -> bytes:
    """Return the packed codes for the values from 2 on. `values` may hold -1 for absent cells."""
    if max_value > MAX_TABLE_VALUE:
        return b""
    counts = _count_values(values.ravel())[1 : min(max_value, MAX_CODE_COUNT + 1) + 1]
    frequent_values = np.flatnonzero(counts >= _MIN_VALUE_COUNT)
    if len(frequent_values) < len(_SMOOTHING):
        return b""
    padded = np.pad(counts, len(_SMOOTHING) // 2, "symmetric")
    ratios = (counts + _PRIOR_COUNT) / (np.convolve(padded, _SMOOTHING, "valid") + _PRIOR_COUNT)
    fractions = ratios[:-1] / (ratios[:-1] + ratios[1:])
    codes = np.rint(_CODE_STEPS * fractions).clip(1, _CODE_STEPS - 1).astype(np.uint8)
    codes = codes[: frequent_values[-1] // 2 * 2]
    # For small differences, the gain in nats is about half the squared change of each bin's width.
    width_changes = np.diff(codes.astype(float), prepend=_CODE_STEPS / 2) / _CODE_STEPS
    if np.square(width_changes) @ counts[: len(codes)] / 2 < 8 * len(codes):
        return b""
    return (codes[::2] << 4 | codes[1::2]).tobytes()


@jit_kernel
def _count_values(values: np.ndarray) -> np.ndarray:
    """Return the count of each int32 value from 0 to MAX_CODE_COUNT + 1, and then of all others."""
    # Four histograms alternate, so that equal successive values do not wait for each other.
    counts, last_bin = np.zeros((4, MAX_CODE_COUNT + 3), np.int64), np.uint32(MAX_CODE_COUNT + 2)
    for index in range(len(values)):
        counts[np.uint64(index & 3), min(np.uint32(values[index]), last_bin)] += 1
    return counts[0] + counts[1] + counts[2] + counts[3]


def expand_edge_codes(packed_codes: bytes, max_value: int) -> np.ndarray:
    """Return `PlaneSlice.bin_edges`."""
    if not packed_codes:
        return np.empty(0, np.float32)
    code_count = 2 * len(packed_codes)
    if max_value > MAX_TABLE_VALUE or code_count > min(max_value, MAX_CODE_COUNT):
        raise ValueError(f"{code_count} bin edge codes are invalid for max_value {max_value}")
    pairs = np.frombuffer(packed_codes, np.uint8)
    edges = np.arange(max_value + 2, dtype=np.float32) - np.float32(0.5)
    edges[2 : 2 + code_count] += np.stack([pairs >> 4, pairs & 15], 1).ravel() / _CODE_STEPS - 0.5
    return edges
