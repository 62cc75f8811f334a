"""Conversion between Cartesian points and ray coordinates on scan curves."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.companding import invert_companding
from octattention_ros.codec.range_image.projection import (
    RESIDUAL_UNIT_PER_STEP,
    compute_cos_sin,
    dequantise_ranges,
    from_ray_frame,
    to_ray_frame,
)
from octattention_ros.codec.scan_curves.parameters import ScanCurveParameters
from octattention_ros.codec.scan_curves.sensor_model import ScanCurves, evaluate_angles
from octattention_ros.jit import jit_kernel


class Rays(NamedTuple):
    origin: tuple[float, float, float]  # metres
    azimuths: np.ndarray  # (2, n) cosines and sines
    elevations: np.ndarray  # (2, n)


def compute_rays(curves: ScanCurves, origin: tuple[float, float, float], cells: np.ndarray) -> Rays:
    """Return the rays of the (2, n) int32 lasers and firings in `cells`."""
    return Rays(origin, *map(compute_cos_sin, evaluate_angles(curves, cells)))


@jit_kernel
def project_points(rays: Rays, xyz: np.ndarray) -> np.ndarray:
    """Return the radial, lateral and vertical coordinates of `xyz` on `rays`, both (3, n)."""
    coordinates, (x, y, z) = np.empty(xyz.shape), rays.origin
    for index in range(xyz.shape[1]):
        coordinates[0, index], coordinates[1, index], coordinates[2, index] = to_ray_frame(
            (1.0, 0.0, rays.elevations[0, index], rays.elevations[1, index], 0.0, 0.0),
            rays.azimuths[0, index],
            rays.azimuths[1, index],
            (xyz[0, index] - x, xyz[1, index] - y, xyz[2, index] - z),
        )
    return coordinates


def reconstruct_points(
    rays: Rays, parameters: ScanCurveParameters, range_bins: np.ndarray, residuals: np.ndarray
) -> np.ndarray:
    """Return the (3, n) float64 points at (n,) `range_bins` with (n, 3) position `residuals`."""
    radial = dequantise_ranges(range_bins, residuals.reshape(-1), parameters.range_step)
    radial = invert_companding(radial, parameters.companding_threshold)
    unit = RESIDUAL_UNIT_PER_STEP * parameters.range_step
    return _unproject_points(rays, radial, residuals.reshape(-1), unit)


@jit_kernel
def _unproject_points(
    rays: Rays, radial: np.ndarray, residuals: np.ndarray, unit: float
) -> np.ndarray:
    """`residuals` is flattened from (n, 3)."""
    xyz, origin = np.empty((3, len(radial))), rays.origin
    for index in range(len(radial)):
        x, y, z = from_ray_frame(
            (1.0, 0.0, rays.elevations[0, index], rays.elevations[1, index], 0.0, 0.0),
            rays.azimuths[0, index],
            rays.azimuths[1, index],
            (radial[index], residuals[3 * index + 1] * unit, residuals[3 * index + 2] * unit),
        )
        xyz[0, index], xyz[1, index], xyz[2, index] = x + origin[0], y + origin[1], z + origin[2]
    return xyz
