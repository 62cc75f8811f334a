"""Codes one binary floating-point value exactly, given its mean and variance.

The number line is divided into intervals about one standard deviation wide. Adaptive flags select
the interval, and raw bits select the value in it.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    code_flag,
    code_unsigned,
    create_probability_table,
)
from octattention_ros.codec.entropy.context_quantisation import to_int64
from octattention_ros.codec.entropy.range_coder import RangeCoder, is_encoding
from octattention_ros.jit import jit_helper

MAX_VALUE_DECISIONS = 128
_SCALE_CLASS_COUNT, _FRACTION_CLASS_COUNT, _UNARY_LENGTH = 12, 8, 12
_ZERO_CONTEXT = _SCALE_CLASS_COUNT * _FRACTION_CLASS_COUNT * _UNARY_LENGTH
_MAX_INTERVAL_INDEX = 2.0**58
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023


class NumberFormat(NamedTuple):
    """A set of values. The integers have 52 mantissa bits and a `min_exponent` of 0."""

    mantissa_bits: int
    min_exponent: int  # log₂ of the smallest spacing


class ValueCoder(NamedTuple):
    """The streams and the adaptive tables of `code_value`."""

    range_coder: RangeCoder
    raw_words: np.ndarray  # int64, with 32 bits each; reads past the end repeat the last word
    raw_position: np.ndarray  # (1,) int64, in bits
    flag_table: np.ndarray
    escape_table: np.ndarray
    exponent_table: np.ndarray


def create_value_coder(range_coder: RangeCoder, raw_words: np.ndarray) -> ValueCoder:
    """Create a coder at the start of both streams. An encoder's `raw_words` must be zeros."""
    return ValueCoder(
        range_coder,
        raw_words,
        np.zeros(1, np.int64),
        create_probability_table(_ZERO_CONTEXT + 1),
        create_probability_table(INTEGER_CONTEXT_COUNT),
        create_probability_table(INTEGER_CONTEXT_COUNT),
    )


@jit_helper
def _get_exponent(value: float) -> int:
    """Return floor(log₂ |`value`|), or -1023 for 0."""
    return to_int64(np.float64(value).view(np.int64) >> _MANTISSA_BITS & 2047) - _EXPONENT_BIAS


@jit_helper
def compute_power_of_two(exponent: int) -> float:
    """Return 2 to the power of `exponent`, which is clamped to ±1000."""
    biased_exponent = min(max(exponent, -1000), 1000) + _EXPONENT_BIAS
    return np.int64(biased_exponent << _MANTISSA_BITS).view(np.float64)


@jit_helper
def compute_spacing_exponent(number_format: NumberFormat, value: float) -> int:
    """Return log₂ of the spacing of the values of `number_format` at `value`."""
    return max(_get_exponent(value) - number_format.mantissa_bits, number_format.min_exponent)


@jit_helper
def _truncate_to_int(value: float) -> int:
    """Return the integer part of the non-negative `value`, or 0 if it is too large or NaN."""
    return to_int64(value if value < _MAX_INTERVAL_INDEX else 0.0)


@jit_helper
def _code_raw_bits(coder: ValueCoder, bit_count: int, value: int) -> int:
    """Encode or decode the `bit_count` low bits of `value`, and return them."""
    result = done_count = to_int64(0)
    while done_count < bit_count:
        position = coder.raw_position[0]
        index, shift = np.uint64(min(position >> 5, len(coder.raw_words) - 1)), position & 31
        count = min(bit_count - done_count, 32 - shift)
        mask = (1 << count) - 1
        if is_encoding(coder.range_coder):
            coder.raw_words[index] |= (value >> done_count & mask) << shift
        result |= (coder.raw_words[index] >> shift & mask) << done_count
        coder.raw_position[0], done_count = position + count, done_count + count
    return result


@jit_helper
def _code_interval(coder: ValueCoder, scale_class: int, position: float, interval: int) -> int:
    """Code the index `interval`, by its rank in distance from `position`."""
    nearest = _truncate_to_int(position)
    sixteenths = _truncate_to_int((position - nearest) * 16) & 15
    direction = 1 if sixteenths >= 8 else -1
    fraction_class = sixteenths - 8 if sixteenths >= 8 else 7 - sixteenths
    fraction_class >>= 2 * (scale_class >= _SCALE_CLASS_COUNT - 3)
    context = (scale_class * _FRACTION_CLASS_COUNT + fraction_class) * _UNARY_LENGTH
    distance = (interval - nearest) * direction
    rank, coded_rank = 2 * distance - 1 if distance > 0 else -2 * distance, np.int64(0)
    while coded_rank < _UNARY_LENGTH and code_flag(
        coder.range_coder, coder.flag_table, context + coded_rank, rank > coded_rank
    ):
        coded_rank += 1
    if coded_rank == _UNARY_LENGTH:
        coded_rank += code_unsigned(coder.range_coder, coder.escape_table, 0, rank - coded_rank)
    return nearest + direction * ((coded_rank >> 1) + 1 if coded_rank & 1 else -(coded_rank >> 1))


@jit_helper
def code_value(
    coder: ValueCoder, number_format: NumberFormat, mean: float, variance: float, value: float
) -> float:
    """Encode or decode `value`, with its sign bit, and return it as it is decoded.

    The result differs from `value` only if that is outside `number_format`, or extremely far from
    `mean`.
    """
    sign, magnitude = -1.0 if mean < 0 else 1.0, abs(value)
    spacing_exponent = compute_spacing_exponent(number_format, mean)
    width_exponent = max(_get_exponent(variance) >> 1, spacing_exponent)
    scale_class = max(_get_exponent(variance) - 2 * width_exponent + _SCALE_CLASS_COUNT - 2, 0)
    inverse_width = compute_power_of_two(-width_exponent)
    position = (abs(mean) + compute_power_of_two(spacing_exponent - 1)) * inverse_width

    # Intervals 0 and -1 are mirror images, and start at 0.0 and -0.0.
    interval = _truncate_to_int(magnitude * inverse_width)
    interval = ~interval if np.float64(value * sign).view(np.int64) < 0 else interval
    interval = _code_interval(coder, scale_class, position, interval)
    sign, interval = (-sign, ~interval) if interval < 0 else (sign, interval)
    start = interval * compute_power_of_two(width_exponent)

    if interval == 0 and width_exponent > number_format.min_exponent:  # spans several exponents
        is_zero = not number_format.min_exponent <= _get_exponent(magnitude) < width_exponent
        if code_flag(coder.range_coder, coder.flag_table, _ZERO_CONTEXT, is_zero):
            return sign * 0.0
        exponent_drop = width_exponent - 1 - _get_exponent(magnitude)
        exponent_drop = code_unsigned(coder.range_coder, coder.exponent_table, 0, exponent_drop)
        width_exponent -= 1 + min(exponent_drop, 2047)
        start = compute_power_of_two(width_exponent)
    spacing_exponent = compute_spacing_exponent(number_format, start)
    index = _truncate_to_int(abs(magnitude - start) * compute_power_of_two(-spacing_exponent))
    index = _code_raw_bits(coder, min(width_exponent - spacing_exponent, _MANTISSA_BITS), index)
    return sign * (start + index * compute_power_of_two(spacing_exponent))
