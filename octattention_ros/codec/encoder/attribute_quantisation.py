"""Selects the quantisation of an attribute channel: small integers that preserve its smoothness."""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.quantisation import (
    MAX_PALETTE_SIZE,
    QUANTISED_VALUE_LIMIT,
    QuantisationParameters,
    to_monotonic_bits,
)
from octattention_ros.codec.entropy.delta_coding import encode_deltas
from octattention_ros.codec.float_quantisation import (
    as_integer_bits,
    detect_unit,
    encode_float_residual,
    scale_by_unit,
)
from octattention_ros.jit import jit_kernel, jit_loop
from octattention_ros.settings import RelativeTolerance, Tolerance

_MAX_MULTIPLE = QUANTISED_VALUE_LIMIT - 1
_HASH_BITS, _HASH_MULTIPLIER = 14, 0x9E3779B97F4A7C15  # Fibonacci hashing


class QuantisedChannel(NamedTuple):
    """The arrays are (n,), in point order."""

    parameters: QuantisationParameters
    quantised_values: np.ndarray  # int64
    decoded_values: np.ndarray  # in the type of the input
    max_value: int  # of `quantised_values`


def quantise_channel(
    values: np.ndarray, tolerance: Tolerance, cached_unit: float | None = None
) -> QuantisedChannel | None:
    """Quantise the (n,) `values` to within `tolerance`. Return None if their range is too large.

    `cached_unit` is the unit of the previous sweep's lossless quantisation, if it is known.
    """
    if isinstance(tolerance, RelativeTolerance):
        channel = quantise_channel(_merge_values(values, tolerance.percent / 100), 0.0)
        return channel and apply_palette(channel, is_forced=True)
    if len(values) > 1 and _is_constant(values) and not tolerance:
        channel = quantise_channel(values[:1], 0.0)
        zeros = np.broadcast_to(np.int64(0), len(values))
        return channel and channel._replace(quantised_values=zeros, decoded_values=values)
    unit, max_stride, residual = 0.0, 1, b""
    if values.dtype.kind == "f":
        unit, values, integers, residual = _quantise_floats(values, tolerance, cached_unit)
    elif values.itemsize == 8 and max(int(values.max()), -int(values.min())) >= 1 << 62:
        return None
    else:
        integers = values
        max_stride = 2 * math.floor(min(tolerance, QUANTISED_VALUE_LIMIT)) + 1

    offset = int(integers.min())
    if (max_value := int(integers.max()) - offset) >= QUANTISED_VALUE_LIMIT:
        return None
    integers = np.subtract(integers, offset, dtype=np.int64, casting="unsafe")
    stride = int(np.gcd.reduce(integers[:: len(integers) // 256 | 1])) or 1
    if stride > 1 and not _divide_exactly(integers, stride):
        stride = 1
    parameters = QuantisationParameters(unit, offset, max(stride, max_stride), residual)
    if max_stride <= stride:
        return QuantisedChannel(parameters, integers, values, max_value // stride)
    integers = (integers * stride + max_stride // 2) // max_stride
    decoded_values = parameters.dequantise(integers, values.dtype)
    return QuantisedChannel(parameters, integers, decoded_values, int(integers.max()))


def _is_constant(values: np.ndarray) -> bool:
    bits = as_integer_bits(values)
    return bool(bits[0] == bits[len(bits) // 2] and (bits == bits[0]).all())


@jit_loop
def _divide_exactly(integers: np.ndarray, divisor: int) -> bool:
    """Divide `integers` in place if `divisor` divides them all, and return whether it does."""
    inverse = 1 / divisor
    for index in range(len(integers)):
        quotient = np.int64(integers[index] * inverse + 0.5)
        if quotient * divisor != integers[index]:
            quotient = integers[index] // divisor  # the product may have been rounded
            if quotient * divisor != integers[index]:
                for divided_index in range(index):
                    integers[divided_index] *= divisor
                return False
        integers[index] = quotient
    return True


def _quantise_floats(
    values: np.ndarray, tolerance: float, cached_unit: float | None
) -> tuple[float, np.ndarray, np.ndarray, bytes]:
    """Return the unit, the decoded values, their integers, and the float residual."""
    if cached_unit and not tolerance and (integers := _find_multiples(values, cached_unit)).size:
        return cached_unit, values, integers, b""
    unit = 0.0 if cached_unit == 0 and not tolerance else detect_unit(values)
    if 2 * tolerance > unit:
        unit, values = _round_to_tolerance(values, tolerance)
    if not unit:
        return unit, values, to_monotonic_bits(as_integer_bits(values)), b""
    if (integers := _find_multiples(values, unit)).size:
        return unit, values, integers, b""
    with np.errstate(all="ignore"):
        multiples = np.rint(values.astype(float) / unit)
    integers = np.where(np.abs(multiples) < QUANTISED_VALUE_LIMIT, multiples, 0).astype(np.int64)
    residual = encode_float_residual(values, scale_by_unit(integers, unit, values.dtype))
    return unit, values, integers, residual


def _find_multiples(values: np.ndarray, unit: float) -> np.ndarray:
    """Return the integer multiples of `unit` that give `values` exactly; else none."""
    if values.dtype == np.float64:
        with np.errstate(all="ignore"):
            multiples = np.rint(values / unit).clip(-_MAX_MULTIPLE, _MAX_MULTIPLE).astype(np.int64)
        scaled_values = scale_by_unit(multiples, unit, values.dtype)
        is_exact = np.array_equal(as_integer_bits(scaled_values), as_integer_bits(values))
        return multiples if is_exact else multiples[:0]
    integers = np.empty(len(values), np.int32)
    is_exact = values.dtype == np.float32 and _divide_by_unit(
        np.require(values, requirements=["C", "W"]), unit, integers
    )
    return integers if is_exact else integers[:0]


@jit_loop
def _divide_by_unit(values: np.ndarray, unit: float, integers: np.ndarray) -> bool:
    """Set the int32 `integers`, and return whether `unit` scales them to the float32 `values`."""
    inverse_unit, bits, difference = 1 / unit, values.view(np.int32), np.int32(0)
    for index in range(len(values)):
        multiple = np.rint(values[index] * inverse_unit)
        integers[index] = np.int32(multiple if abs(multiple) < 2e9 else 0.0)
        scaled_bits = np.float32(integers[index] * unit).view(np.int32)
        difference = np.int32(difference | scaled_bits ^ bits[index])
    return difference == 0


def _round_to_tolerance(values: np.ndarray, tolerance: float) -> tuple[float, np.ndarray]:
    """Return a unit for `tolerance`, and the float `values` rounded to multiples of it.

    A value is unchanged if it is not finite, or if its type's rounding would exceed `tolerance`.
    """
    with np.errstate(all="ignore"):
        float64_values = values.astype(float)
        rounding_margin = float(np.spacing(np.abs(values[np.isfinite(values)]).max(initial=0)))
        unit = 2 * min(max(tolerance - rounding_margin, tolerance / 2), 1e300)
        multiples = np.rint(float64_values / unit) + 0.0  # the sum converts -0.0 to 0.0
        rounded_values = scale_by_unit(multiples, unit, values.dtype)
        is_within_tolerance = np.abs(rounded_values - float64_values) <= tolerance
        return unit, np.where(is_within_tolerance, rounded_values, values)


def _merge_values(values: np.ndarray, max_fraction: float) -> np.ndarray:
    """Return `values`, each changed by at most `max_fraction` of itself, with few distinct ones.

    The results are values of the input, so that they keep its unit. Zero, and values that are not
    finite or are too large for exact float64 arithmetic, are unchanged.
    """
    bits = as_integer_bits(values).astype(np.int64)
    distinct_bits, indices = _find_distinct(bits) or np.unique(bits, return_inverse=True)
    distinct_values = distinct_bits.astype(f"i{values.itemsize}").view(values.dtype)
    with np.errstate(all="ignore"):
        numbers = distinct_values.astype(float)
    min_magnitude, max_magnitude = (1e-300, 1e300) if values.dtype.kind == "f" else (0, 1 << 52)
    max_fraction, merged_values = max_fraction * (1 - 1e-6), distinct_values.copy()
    for signed_numbers in (numbers, -numbers):
        members = np.flatnonzero(
            (signed_numbers > min_magnitude) & (signed_numbers < max_magnitude)
        )
        members = members[np.argsort(signed_numbers[members])]
        representatives = _select_representatives(signed_numbers[members], max_fraction)
        merged_values[members] = distinct_values[members[representatives]]
    return merged_values.take(indices)


@jit_kernel
def _select_representatives(magnitudes: np.ndarray, max_fraction: float) -> np.ndarray:
    """Cover the ascending `magnitudes` greedily. Return the index of each one's representative."""
    representatives, selected = np.empty(len(magnitudes), np.int64), -1
    for index, magnitude in enumerate(magnitudes):
        if selected < 0 or magnitude - magnitudes[selected] > max_fraction * magnitude:
            selected = index
            while (
                selected + 1 < len(magnitudes)
                and magnitudes[selected + 1] - magnitude <= max_fraction * magnitude
            ):
                selected += 1
        representatives[index] = selected
    return representatives


def apply_palette(channel: QuantisedChannel, is_forced: bool = False) -> QuantisedChannel:
    """Replace the quantised values by palette indices, if they are few and widely spaced.

    With `is_forced`, their spacing does not matter.
    """
    values = channel.quantised_values
    if channel.parameters.palette_size or not channel.max_value:
        return channel
    if not is_forced:
        steps = np.diff(np.sort(values[:: len(values) // 1024 | 1]))
        steps = steps[steps != 0]
        lower_steps = np.sort(steps[: (len(steps) + 1) * 3 // 4])
        if not 0 < len(steps) < 399:
            return channel
        if lower_steps[(len(lower_steps) - 1) // 2] + lower_steps[len(lower_steps) // 2] < 4:
            return channel
    if not (distinct := _find_distinct(values)) or len(distinct[0]) > len(values) // 16:
        return channel
    palette, indices = distinct
    parameters = channel.parameters._replace(
        palette_size=len(palette), palette=encode_deltas(palette)
    )
    return QuantisedChannel(parameters, indices, channel.decoded_values, len(palette) - 1)


def _find_distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `np.unique(values, return_inverse=True)`, or None beyond MAX_PALETTE_SIZE values."""
    distinct_values, indices = _hash_values(values)
    if len(distinct_values) > MAX_PALETTE_SIZE:
        return None
    order = np.argsort(distinct_values)
    return distinct_values[order], np.argsort(order).take(indices, mode="clip")


@jit_kernel
def _hash_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct int64 `values` in order of occurrence, and each value's index in them.

    Stop after more than MAX_PALETTE_SIZE distinct values.
    """
    distinct_values, count = np.empty(MAX_PALETTE_SIZE + 1, np.int64), 0
    table, indices = np.full(1 << _HASH_BITS, -1, np.int16), np.empty(len(values), np.int64)
    for position in range(len(values)):
        value = values[position]
        slot = np.uint64(value) * np.uint64(_HASH_MULTIPLIER) >> np.uint64(64 - _HASH_BITS)
        while table[slot] >= 0 and distinct_values[np.uint16(table[slot])] != value:
            slot = slot + np.uint64(1) & np.uint64(len(table) - 1)
        if table[slot] < 0:
            table[slot], distinct_values[count], count = count, value, count + 1
            if count > MAX_PALETTE_SIZE:
                break
        indices[position] = table[slot]
    return distinct_values[:count], indices
