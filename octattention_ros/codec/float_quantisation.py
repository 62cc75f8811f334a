"""Lossless coding of floats that are integer multiples of a unit, such as millimetres."""

import numpy as np

from octattention_ros.codec.entropy.generic_compression import (
    as_native_flat_array,
    compress_array,
    decompress_array,
)

_SAMPLE_SIZE = 512
_DECIMAL_UNITS = [10.0**-digits for digits in range(7)]


def detect_unit(values: np.ndarray, min_unit: float = 0.0) -> float:
    """Return the largest unit above `min_unit` that divides over 97% of `values`, or 0."""
    sample = np.unique(values[:: len(values) // _SAMPLE_SIZE | 1])
    sample = sample[np.isfinite(sample)]
    if len(sample) < 2:
        return 0.0
    # Any value is close to a multiple of a unit near the type's resolution, so those are excluded.
    with np.errstate(all="ignore"):
        sample_float64 = sample.astype(float)
        rounding_margin = 2 * np.spacing(np.abs(sample)).astype(float)
        min_difference = float(np.diff(sample_float64).min())
        candidate_units = [float(f"{min_difference / divisor:.3g}") for divisor in (1, 2)]
        if 1e-9 < min_difference < 1:
            candidate_units.append(1 / round(1 / min_difference))
        min_unit = max(
            min_unit,
            4 * float(np.median(rounding_margin)),
            float(np.abs(sample_float64).max()) / 2**52,
        )
        for unit in sorted(
            (
                candidate
                for candidate in {*candidate_units, *_DECIMAL_UNITS}
                if min_unit < candidate < np.inf
            ),
            reverse=True,
        ):
            errors = np.abs(sample_float64 - np.rint(sample_float64 / unit) * unit)
            if np.mean(errors <= np.maximum(rounding_margin, 1e-7 * unit)) > 0.97:
                # A driver may have multiplied by the unit as a float32.
                unit_variants = unit, float(np.float32(unit)) or unit
                return max(
                    unit_variants,
                    key=lambda candidate: np.sum(
                        scale_by_unit(np.rint(sample_float64 / candidate), candidate, sample.dtype)
                        == sample
                    ),
                )
    return 0.0


def scale_by_unit(multiples: np.ndarray, unit: float, dtype: np.dtype) -> np.ndarray:
    """Return `multiples` times `unit`, rounded to `dtype`."""
    with np.errstate(all="ignore"):
        return (multiples * unit).astype(dtype)


def as_integer_bits(values: np.ndarray) -> np.ndarray:
    """Reinterpret `values` as a flat array of signed integers of the same width."""
    return as_native_flat_array(values).view(f"i{values.itemsize}")


def encode_float_residual(values: np.ndarray, reconstructed: np.ndarray) -> bytes:
    """Encode the difference of the bit patterns of `values` and `reconstructed`; empty if zero."""
    differences = as_integer_bits(values) - as_integer_bits(reconstructed)
    return compress_array(differences) if differences.any() else b""


def apply_float_residual(reconstructed: np.ndarray, data: bytes) -> np.ndarray:
    """Add the residual `data` from `encode_float_residual` to the bits of `reconstructed`."""
    if not data:
        return reconstructed
    reconstructed_bits = as_integer_bits(reconstructed)
    return (
        reconstructed_bits
        + decompress_array(data, reconstructed_bits.dtype, len(reconstructed_bits))
    ).view(reconstructed.dtype)
