"""The initial pose for step 2 of the fit, estimated before any ring is known.

It uses return pairs: successive returns of one laser. Both have the same elevation, and the line
through a pair that spans a depth discontinuity passes through the sensor.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.pose_refinement import (
    Residuals,
    compute_radii,
    create_upright_pose,
)
from octattention_ros.sensors.spinning.robust_statistics import (
    compute_cauchy_weights,
    estimate_quantile,
    subsample_indices,
)

_RUN_LENGTH = 12  # consecutive points that are matched with one lag
_RUN_COUNT = 256
_MAX_LAG = 520
_DEPTH_JUMP_COUNT = 256
_NOISE_FLOOR = 2e-5  # radians


class ReturnPairs(NamedTuple):
    """Pairs of successive returns of one laser."""

    point_indices: np.ndarray  # (2 · pairs,): all earlier returns, then all later returns
    lag: int  # the most common index distance: 1 if ring-major, else the points per firing

    @property
    def is_ring_major(self) -> bool:
        return self.lag <= 2  # a second echo follows the first

    def split_values(self, values: np.ndarray) -> list[np.ndarray]:
        """Split (..., 2 · pairs) `values` into those of the earlier and of the later returns."""
        pair_count = values.shape[-1] // 2
        return [values[..., :pair_count], values[..., pair_count:]]

    def compute_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the later minus the earlier of `values` for each pair."""
        earlier, later = self.split_values(values)
        return later - earlier


def find_return_pairs(
    xyz: np.ndarray, run_count: int = _RUN_COUNT, point_indices: np.ndarray | None = None
) -> ReturnPairs:
    """Pair each of `run_count` runs of points with the later run that is closest in direction.

    With `point_indices`, the points are `xyz[:, point_indices]`, which the result then indexes.
    """
    if point_indices is None:
        point_indices = np.arange(xyz.shape[1])
    max_lag = min(_MAX_LAG, len(point_indices) // 4)
    starts = subsample_indices(len(point_indices) - max_lag - _RUN_LENGTH, run_count)
    lags = _find_best_lags(xyz, point_indices, starts, max_lag)
    earlier = starts[:, None] + np.arange(_RUN_LENGTH)
    return ReturnPairs(
        np.ravel([earlier, earlier + lags[:, None]]), int(np.bincount(lags).argmax())
    )


@jit_kernel
def _find_best_lags(
    xyz: np.ndarray, point_indices: np.ndarray, starts: np.ndarray, max_lag: int
) -> np.ndarray:
    """Return the lag in 1..`max_lag` that best matches the directions of the run at each start."""
    lags = np.empty(len(starts), np.int64)
    for run_index, start in enumerate(starts):
        directions = np.empty((3, max_lag + _RUN_LENGTH), np.float32)
        for index in range(max_lag + _RUN_LENGTH):
            point_index = np.uint64(point_indices[start + index])
            x, y, z = xyz[0, point_index], xyz[1, point_index], xyz[2, point_index]
            scale = 1 / np.sqrt(x * x + y * y + z * z)
            directions[0, index] = x * scale
            directions[1, index] = y * scale
            directions[2, index] = z * scale
        costs = np.zeros(max_lag, np.float32)
        for index in range(_RUN_LENGTH):
            for lag in range(max_lag):
                dx = directions[0, index + lag + 1] - directions[0, index]
                dy = directions[1, index + lag + 1] - directions[1, index]
                dz = directions[2, index + lag + 1] - directions[2, index]
                squared_distance = dx * dx + dy * dy + dz * dz
                # Penalise a second echo: it has the same direction and shows no rotation.
                costs[lag] += (
                    np.sqrt(np.sqrt(squared_distance))
                    if squared_distance > 1e-8
                    else np.float32(0.3)
                )
        lags[run_index] = costs.argmin() + 1
    return lags


def estimate_initial_pose(pairs: ReturnPairs, xyz: np.ndarray) -> np.ndarray:
    """Return a coarse stationary pose from `xyz`, the (3, 2 · pairs) coordinates of `pairs`."""
    earlier, later = pairs.split_values(xyz)
    # A missing return misaligns the rest of its run, so a true jump lies between two short pairs.
    centre = np.median(xyz, axis=1)[:, None]
    relative_lengths = np.linalg.norm(later - earlier, axis=0) / (
        np.linalg.norm(later - centre, axis=0) + 1
    )
    is_short = (relative_lengths <= 2 * estimate_quantile(relative_lengths, 0.4)).reshape(
        -1, _RUN_LENGTH
    )
    short_counts_before = is_short.cumsum(axis=1)
    short_counts_after = is_short[:, ::-1].cumsum(axis=1)[:, ::-1]
    jumps = np.argsort(
        relative_lengths * ((short_counts_before > 0) & (short_counts_after > 0)).ravel()
    )[-_DEPTH_JUMP_COUNT:]
    origin = _estimate_origin(earlier[:, jumps], later[:, jumps], centre)
    return create_upright_pose(origin, estimate_axis(pairs, xyz - origin[:, None]))


def estimate_axis(pairs: ReturnPairs, view_directions: np.ndarray) -> np.ndarray:
    """Return the (3,) rotation axis from the (3, 2 · pairs) offsets of `pairs` from the sensor."""
    # Perpendicular to the axis.
    tangents = _normalise_vectors(pairs.compute_differences(_normalise_vectors(view_directions)))
    weights = np.ones(tangents.shape[1])
    for _ in range(8):
        axis = np.linalg.eigh(np.einsum("in,jn->ij", tangents * weights, tangents))[1][:, 0]
        weights = compute_cauchy_weights(np.einsum("i,in->n", axis, tangents), 0.01) ** 2
    return axis


def _normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=0) + 1e-12)


def _estimate_origin(earlier: np.ndarray, later: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the (3,) point on which most lines from `earlier` to `later` (3, jumps) converge.

    Candidates are the origin and the closest approaches of random pairs of lines.
    """
    line_points, line_directions = earlier, _normalise_vectors(later - earlier)  # (3, jumps)
    partners = np.random.default_rng(0).permutation(earlier.shape[1])
    normal = np.cross(
        line_directions[:, partners],
        np.cross(line_directions, line_directions[:, partners], axis=0),
        axis=0,
    )
    line_parameters = ((line_points[:, partners] - line_points) * normal).sum(0) / (
        (line_directions * normal).sum(0) + 1e-12
    )
    candidates = np.hstack([np.zeros((3, 1)), line_points + line_parameters * line_directions])
    # (3, candidates, jumps)
    view_directions = _normalise_vectors(candidates[:, :, None] - line_points[:, None])
    sines_squared = 1 - np.square(np.einsum("icj,ij->cj", view_directions, line_directions))
    votes = (1 / (1 + sines_squared / 0.02**2)).sum(1)
    # Reject distant intersections, such as the vanishing point of a street.
    max_distance = 1.5 * estimate_quantile(np.linalg.norm(line_points - centre, axis=0), 0.5)
    is_near = np.linalg.norm(candidates - centre, axis=0) < max_distance
    return candidates[:, (votes * is_near).argmax()]


class ElevationFit(NamedTuple):
    """The elevation differences within return pairs, after fitting a radial offset."""

    residuals: Residuals  # radians
    radial_offset: float  # metres from the rotation axis to the lasers, along the ray


def fit_pair_elevations(pairs: ReturnPairs, sensor_xyz: np.ndarray) -> ElevationFit:
    """Fit the radial offset that equalises elevations within `pairs`, whose points are given."""
    radii = compute_radii(sensor_xyz)
    squared_ranges = radii**2 + sensor_xyz[2] ** 2
    radius_derivative = -sensor_xyz[2] / squared_ranges
    gradient = np.array(
        [
            radius_derivative * sensor_xyz[0] / radii,
            radius_derivative * sensor_xyz[1] / radii,
            radii / squared_ranges,
        ]
    )
    offset_derivative, radial_offset = pairs.compute_differences(-radius_derivative), 0.0
    residuals = pairs.compute_differences(np.arctan2(sensor_xyz[2], radii))
    for _ in range(3):
        weights = compute_cauchy_weights(residuals, _NOISE_FLOOR)
        projector = weights * offset_derivative / ((weights * offset_derivative**2).sum() + 1e-12)
        radial_offset = float(np.clip(radial_offset - (projector * residuals).sum(), -0.1, 0.1))
        residuals = pairs.compute_differences(np.arctan2(sensor_xyz[2], radii - radial_offset))

    def project_out_model(values: np.ndarray) -> np.ndarray:
        differences = pairs.compute_differences(values)
        return differences - offset_derivative * (projector * differences).sum()

    # Scale the weights to about millimetres at a typical range, as the solver's damping assumes.
    return ElevationFit(
        Residuals(residuals, 1e5 * weights, gradient, project_out_model), radial_offset
    )


def compute_elevation_spread(pairs: ReturnPairs, sensor_xyz: np.ndarray) -> float:
    """Return the 60th percentile of the absolute elevation difference within `pairs`."""
    return estimate_quantile(np.abs(fit_pair_elevations(pairs, sensor_xyz).residuals.values), 0.6)
