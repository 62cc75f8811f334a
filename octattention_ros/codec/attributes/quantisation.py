"""Dequantisation of an attribute channel, from the coded integers to the field's type."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.delta_coding import decode_deltas
from octattention_ros.codec.float_quantisation import apply_float_residual, scale_by_unit

QUANTISED_VALUE_LIMIT = 1 << 52  # predictions are computed in float64
MAX_PALETTE_SIZE = 2048

ChannelKey = tuple[str, int]  # the name of a field, and the index of one of its channels


class QuantisationParameters(NamedTuple):
    """The integer q decodes to `(offset + stride · palette[q]) · unit`, corrected by `residual`."""

    unit: float  # 0 for integer fields, and for floats that are coded by their bit patterns
    offset: int
    stride: int
    residual: bytes  # see `encode_float_residual`
    palette_size: int = 0  # 0 for no palette
    palette: bytes = b""  # delta-coded

    def validate_integers(self) -> None:
        """Raise ValueError unless `offset` and `stride` fit int64."""
        if max(self.offset, self.stride) >= 1 << 63:
            raise ValueError(f"offset and stride must fit int64, got {self.offset}, {self.stride}")

    def decode_palette(self) -> np.ndarray:
        """Return the (palette_size,) int64 palette. `palette_size` must not be 0."""
        if not 0 < self.palette_size <= MAX_PALETTE_SIZE:
            raise ValueError(
                f"palette_size must be in 0..{MAX_PALETTE_SIZE}, got {self.palette_size}"
            )
        return decode_deltas(self.palette, self.palette_size)[0]

    def dequantise(self, quantised_values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the (n,) int64 `quantised_values` as values of the scalar type `dtype`."""
        self.validate_integers()
        max_value = int(quantised_values.view(np.uint64).max(initial=0))
        if self.palette_size:
            palette = self.decode_palette()
            if max_value >= self.palette_size:
                raise ValueError(f"palette index {max_value} exceeds {self.palette_size - 1}")
            values = self._convert(palette, dtype).take(quantised_values, mode="clip")
        elif dtype.kind != "f" and self._is_within_limits(max_value, dtype):
            values = quantised_values.astype(dtype)
            if (self.offset, self.stride) != (0, 1):
                values = values * dtype.type(self.stride) + dtype.type(self.offset)
        elif max_value < len(quantised_values) // 8:
            table = self._convert(np.arange(max_value + 1), dtype)
            values = table.take(quantised_values, mode="clip")
        else:
            values = self._convert(quantised_values, dtype)
        has_residual = dtype.kind == "f" and self.unit
        return apply_float_residual(values, self.residual) if has_residual else values

    def _is_within_limits(self, max_value: int, dtype: np.dtype) -> bool:
        """Return whether the integer `dtype` holds all terms for values up to `max_value`."""
        limit = min(np.iinfo(dtype).max, (1 << 63) - 1)
        is_positive = self.offset >= 0 and self.stride > 0
        return is_positive and self.offset + self.stride * max(max_value, 1) <= limit

    def _convert(self, numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Apply `offset`, `stride` and `unit` to the int64 `numbers`."""
        integers = self.offset + (numbers if self.stride == 1 else self.stride * numbers)
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            return integers.clip(limits.min, min(limits.max, (1 << 63) - 1)).astype(dtype)
        if self.unit:
            return scale_by_unit(integers, self.unit, dtype)
        return to_monotonic_bits(integers.astype(f"i{dtype.itemsize}", copy=False)).view(dtype)


class AttributePlane(NamedTuple):
    """A channel that was coded as a plane."""

    values: np.ndarray  # int32 quantised values; -1 in a cell without a point
    quantisation: QuantisationParameters


def to_monotonic_bits(bits: np.ndarray) -> np.ndarray:
    """Map the signed-integer `bits` of floats to integers in the floats' order. Self-inverse."""
    return bits ^ (bits >> (8 * bits.itemsize - 1) & np.iinfo(bits.dtype).max)
