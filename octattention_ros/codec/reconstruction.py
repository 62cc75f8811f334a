"""Rounding of reconstructed points to their field types, and the check of the error bound."""

import numpy as np

from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.heap import raise_heap_thresholds
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.settings import AXES

# Beyond this, float64 cannot tell whether a rounded point is within the bound.
MAX_COORDINATE = 2.0**48
ERROR_BOUND_MARGIN = 1 - 5e-6  # fraction of the bound, so that a float32 check passes too
_ORIGIN_STEP_DIVISOR = 1024

raise_heap_thresholds()  # once per process: every encoder and decoder imports this module


def cast_coordinates(xyz: np.ndarray, dtype: np.dtype, step: float) -> list[np.ndarray]:
    """Round (3, n) float64 `xyz` to the types of the fields x, y and z of `dtype`.

    A point at the origin gets x = `step` / 1024, in place.
    """
    # A point at (0, 0, 0) would be read as a missing return.
    if len(indices := np.flatnonzero(xyz[0] == 0)):
        xyz[0, indices[~xyz[:, indices].any(axis=0)]] = step / _ORIGIN_STEP_DIVISOR
    return [cast_values(values, dtype[axis]) for values, axis in zip(xyz, AXES, strict=True)]


def get_coordinate_type(dtype: np.dtype) -> type | None:
    """Return the scalar type of the fields x, y and z of `dtype`, or None if they differ."""
    x_type, y_type, z_type = (dtype[axis].type for axis in AXES)
    return x_type if x_type is y_type is z_type else None


@jit_helper
def round_coordinates(xyz: np.ndarray, step: float, is_float32: bool) -> None:
    """`cast_coordinates` for float32 or float64 fields, in place in the (3, n) float64 `xyz`."""
    x, y, z = xyz[0], xyz[1], xyz[2]
    for index in range(len(x)):
        is_origin = (x[index] == 0) & (y[index] == 0) & (z[index] == 0)
        x[index] = step / _ORIGIN_STEP_DIVISOR if is_origin else x[index]
    for axis in range(3 if is_float32 else 0):
        values = xyz[axis]
        for index in range(len(values)):
            values[index] = np.float32(values[index])


def cast_values(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round `values` to `dtype` in native byte order. Integer types saturate."""
    dtype = dtype.newbyteorder("=")
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.kind == "f":
            return values.astype(dtype)
        limits = np.iinfo(dtype)
        min_value, max_value = max(limits.min, -MAX_COORDINATE), min(limits.max, MAX_COORDINATE)
        return np.rint(values).clip(min_value, max_value).astype(dtype)


def check_error_bound(
    reconstructed_xyz: list[np.ndarray], xyz: np.ndarray, bound: ErrorBound
) -> np.ndarray:
    """Return the (n,) mask of `reconstructed_xyz` that are valid and within `bound` of `xyz`."""
    return mask_points_within_bound(
        np.array(reconstructed_xyz, float), xyz, bound.max_error, bound.sharp_within
    )


@jit_kernel
def mask_points_within_bound(
    decoded_xyz: np.ndarray, xyz: np.ndarray, max_error: float, sharp_within: float
) -> np.ndarray:
    """Kernel of `check_error_bound`, on (3, n) float64 arrays."""
    is_within_bound, scale = np.empty(xyz.shape[1], np.bool_), 1 / max_error
    inverse_threshold_squared = 1 / (sharp_within * sharp_within) if sharp_within else 0.0
    for index in range(len(is_within_bound)):
        x, y, z = decoded_xyz[0, index], decoded_xyz[1, index], decoded_xyz[2, index]
        dx = (x - xyz[0, index]) * scale
        dy = (y - xyz[1, index]) * scale
        dz = (z - xyz[2, index]) * scale
        is_valid = (x != 0) | (y != 0) | (z != 0)
        bound_scale_squared = max(
            inverse_threshold_squared
            * (xyz[0, index] ** 2 + xyz[1, index] ** 2 + xyz[2, index] ** 2),
            1.0,
        )
        is_within_bound[index] = (
            dx * dx + dy * dy + dz * dz
            < ERROR_BOUND_MARGIN * ERROR_BOUND_MARGIN * bound_scale_squared
        ) & is_valid
    return is_within_bound
