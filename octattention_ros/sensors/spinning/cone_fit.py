"""The elevation model, for steps 3 and 5 of the fit.

The returns of one ring lie on a cone: z = height + slope · radius.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.pose_refinement import Residuals, compute_radii
from octattention_ros.sensors.spinning.robust_statistics import (
    compute_cauchy_weights,
    compute_line_residuals,
    fit_lines,
)

NOISE_FLOOR = 2e-4  # metres
_RIDGE = 1e-8


class RingCones(NamedTuple):
    """Each ring's vertical offset (`height`) and tangent of elevation (`slope`)."""

    height: np.ndarray  # (rings,)
    slope: np.ndarray  # (rings,)

    def compute_distances(self, rings: np.ndarray, sensor_xyz: np.ndarray) -> np.ndarray:
        """Return the (n,) perpendicular distance of each point from the cone of its ring."""
        vertical_residuals = compute_line_residuals(
            rings, compute_radii(sensor_xyz), sensor_xyz[2], np.array(self)
        )
        return np.abs(vertical_residuals) / np.hypot(1, self.slope)[rings]


def fit_cones(
    rings: np.ndarray, ring_count: int, sensor_xyz: np.ndarray, iteration_count: int = 3
) -> tuple[RingCones, Residuals]:
    """Fit a cone to each ring by iteratively reweighted least squares; residuals are in metres."""
    radii, weights, ring_count = compute_radii(sensor_xyz), np.ones(len(rings)), int(ring_count)
    # Fit z/r = slope + height/r, so that a ring with a single range gets a height of 0.
    inverse_radii = 1 / radii
    tangents = sensor_xyz[2] / radii
    range_weights = radii.clip(max=30) ** 2
    for _ in range(iteration_count):
        total_weights = weights * range_weights
        lines = fit_lines(rings, ring_count, inverse_radii, tangents, total_weights, _RIDGE)
        cosines = (1 / np.hypot(1, lines[0]))[rings]
        residuals = compute_line_residuals(rings, inverse_radii, tangents, lines) * radii * cosines
        weights = compute_cauchy_weights(residuals, NOISE_FLOOR)

    def project_out_model(values: np.ndarray) -> np.ndarray:
        values = values * inverse_radii
        fitted_lines = fit_lines(
            rings, ring_count, inverse_radii, values, weights * range_weights, _RIDGE
        )
        return compute_line_residuals(rings, inverse_radii, values, fitted_lines) * radii

    radial_gradient = -lines[0][rings] * cosines * inverse_radii
    gradient = np.array([radial_gradient * sensor_xyz[0], radial_gradient * sensor_xyz[1], cosines])
    return RingCones(lines[1], lines[0]), Residuals(residuals, weights, gradient, project_out_model)


def find_nearest_cones(cones: RingCones, sensor_xyz: np.ndarray) -> np.ndarray:
    """Return the (n,) index of the cone nearest to each point. `cones` must be sorted by slope."""
    radii = compute_radii(sensor_xyz)
    min_height, max_height = cones.height.min(), cones.height.max()
    return _search_nearest_cones(
        np.array(cones), radii, np.ascontiguousarray(sensor_xyz[2]), min_height, max_height
    )


@jit_kernel
def _search_nearest_cones(
    cones: np.ndarray, radii: np.ndarray, z: np.ndarray, min_height: float, max_height: float
) -> np.ndarray:
    """Search the (2, rings) `cones` whose slopes are feasible for the given range of heights."""
    rings, (height, slope) = np.zeros(len(z), np.int32), cones
    for point_index in range(len(z)):
        ring = max(
            np.searchsorted(slope, (z[point_index] - max_height) / radii[point_index]) - 1, 0
        )
        min_distance = np.inf
        while ring < len(slope):
            intercept = z[point_index] - slope[ring] * radii[point_index]
            if abs(intercept - height[ring]) < min_distance:
                min_distance, rings[point_index] = abs(intercept - height[ring]), ring
            if intercept < min_height:
                break
            ring += 1
    return rings
