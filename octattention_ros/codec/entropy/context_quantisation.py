"""Quantisers that map integers to context and embedding indices."""

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from octattention_ros.jit import jit_helper


def create_signed_quantiser(thresholds: list[int]) -> np.ndarray:
    """Return the uint8 lookup table of a symmetric quantiser with ascending `thresholds`.

    It maps each value within ±thresholds[-1] to an index in 0..2·len(thresholds).
    """
    values = np.arange(-thresholds[-1], thresholds[-1] + 1)
    indices = len(thresholds) + np.sign(values) * np.searchsorted(
        thresholds, np.abs(values), side="right"
    )
    return indices.astype(np.uint8)


@jit_helper
def to_int64(value: Any) -> Any:
    """Cast `value` to int64. In numba, `int` leaves a narrower integer type unchanged."""
    return np.int64(value)


@jit_helper
def apply_quantiser(table: np.ndarray, value: int) -> int:
    """Look up `value`, with saturation, in a `table` from `create_signed_quantiser`."""
    return table[np.uint64(min(max(value + len(table) // 2, 0), len(table) - 1))]


@jit_helper
def count_bits(value: int) -> int:
    """Return the bit length of the non-negative `value`."""
    return 64 - leading_zeros(np.int64(value))


@jit_helper
def quantise_log_magnitude(value: int) -> int:
    """Map the non-negative `value` to itself below 4, and above that to two indices per octave."""
    bit_length = count_bits(value)
    return value if value < 4 else 2 * bit_length - 2 + (value >> (bit_length - 2) & 1)


def quantise_log_size(size: float) -> int:
    """Return floor(2·log₂ `size`), without the platform's logarithm."""
    mantissa, exponent = math.frexp(size)
    return 2 * exponent - 2 + (2 * mantissa * mantissa >= 1)
