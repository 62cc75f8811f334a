"""The directions of a cloud's returns, as seen from the sensor."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import TAU
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.azimuth_fit import compute_unwrapped_arctan

COORDINATE_NOISE = 0.0003  # metres; the standard deviation of rounding to millimetres
_MIN_RANGE, _MAX_RANGE = 1e-3, 1e5  # metres; squares of the clamped ranges cannot overflow


class ReturnDirections(NamedTuple):
    """The valid points of a cloud, in its order."""

    point_indices: np.ndarray  # (n,) int64
    angles: np.ndarray  # (n,) complex: unwrapped azimuth + i·elevation, in radians
    unit_vectors: np.ndarray  # (3, n)
    ranges: np.ndarray  # (n,) metres


def compute_directions(
    xyz: np.ndarray, point_indices: np.ndarray, origin: np.ndarray
) -> ReturnDirections:
    """Return the directions from the (3,) `origin` to the `point_indices` of the (3, n) `xyz`."""
    vectors, ranges = _normalise_vectors(xyz, point_indices, origin)
    zeros = np.zeros(len(ranges))
    azimuths = compute_unwrapped_arctan(vectors[:2], zeros)
    elevations = compute_unwrapped_arctan(vectors[3:], zeros)
    angles = _unwrap_azimuths(azimuths, elevations)
    return ReturnDirections(point_indices, angles, vectors[:3], ranges)


@jit_kernel
def _normalise_vectors(
    xyz: np.ndarray, point_indices: np.ndarray, origin: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (5, n) rows x, y, z, horizontal length and z of unit vectors, and the (n,) ranges."""
    vectors, ranges = np.empty((5, len(point_indices))), np.empty(len(point_indices))
    for axis in range(3):
        for index, point_index in enumerate(point_indices):
            offset = xyz[axis, np.uint32(point_index)] - origin[axis]
            vectors[axis, index] = min(max(offset, -_MAX_RANGE), _MAX_RANGE)
    for index in range(len(ranges)):
        x, y, z = vectors[0, index], vectors[1, index], vectors[2, index]
        ranges[index] = max(np.sqrt(x * x + y * y + z * z), _MIN_RANGE)
        scale = 1 / ranges[index]
        vectors[0, index], vectors[1, index] = x * scale, y * scale
        vectors[2, index] = vectors[4, index] = z * scale
        vectors[3, index] = np.sqrt(x * x + y * y) * scale
    return vectors, ranges


@jit_kernel
def _unwrap_azimuths(azimuths: np.ndarray, elevations: np.ndarray) -> np.ndarray:
    """Return complex angles whose consecutive azimuths differ by at most π."""
    angles, turn_offset = np.empty(len(azimuths), np.complex128), 0.0
    for index in range(len(angles)):
        turn_offset -= TAU * np.rint((azimuths[index] - azimuths[max(index - 1, 0)]) * (1 / TAU))
        angles[index] = complex(azimuths[index] + turn_offset, elevations[index])
    return angles
