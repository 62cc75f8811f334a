"""Samples lines that pass near the sensor, for any kind of scanner, and locates their origin.

Three successive returns of one laser are equally spaced in direction. Their second difference
consists of range noise and depth discontinuities, so it is parallel to their ray.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_kernel

MAX_LAG = 264  # points between successive returns of one laser: 128 lasers with two echoes
_RUN_LENGTH = 8  # consecutive points that share one lag
_KEPT_RAY_COUNT = 4  # of each run: those with the longest second differences
_CHORD_COUNT = 2  # of each run: those with the shortest second differences
MIN_MISS_DISTANCE = 0.08  # metres by which a ray may miss its origin
_POSITION_NOISE, _ANGLE_NOISE = 1e-3, 1e-4  # across a ray, in metres and radians
_CANDIDATE_COUNT, _MAX_VOTING_RUN_COUNT = 48, 128
_ITERATION_COUNT = 4
_VERTICAL_DRIFT_WEIGHT = 1e3  # a vehicle moves horizontally in its frame


class Rays(NamedTuple):
    """(3, runs, rays) float32 arrays, in metres."""

    points: np.ndarray
    differences: np.ndarray
    chord_points: np.ndarray
    chords: np.ndarray  # from the first to the last of three returns on a smooth surface

    def select_runs(self, runs: slice) -> "Rays":
        return Rays(*(np.ascontiguousarray(values[:, runs]) for values in self))


def sample_rays(xyz: np.ndarray, starts: np.ndarray) -> Rays:
    """Return the rays of the runs at `starts` in the (3, n) float32 `xyz`."""
    lags = _find_lags(xyz, starts)[:, None]
    indices = (starts[:, None] + np.arange(_RUN_LENGTH)).clip(max=xyz.shape[1] - 1 - 2 * lags)
    first, middle, last = (xyz.take(indices + step * lags, axis=1) for step in range(3))
    differences = first - 2 * middle + last
    order = np.argsort(np.square(differences).sum(axis=0), axis=1)
    order += _RUN_LENGTH * np.arange(len(starts))[:, None]
    rough, smooth = order[:, -_KEPT_RAY_COUNT:], order[:, :_CHORD_COUNT]
    selections = (middle, rough), (differences, rough), (middle, smooth), (last - first, smooth)
    return Rays(*(values.reshape(3, -1).take(kept, axis=1) for values, kept in selections))


@jit_kernel
def _find_lags(xyz: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return for each run the lag that gives the shortest second differences."""
    lags = np.ones(len(starts), np.int64)
    for run, start in enumerate(starts):
        lag_count = min(MAX_LAG, (xyz.shape[1] - start - _RUN_LENGTH) // 2)
        if lag_count < 1:
            continue
        costs = np.zeros(lag_count, np.float32)
        for index in range(start, start + _RUN_LENGTH):
            x, y, z = xyz[0, index:], xyz[1, index:], xyz[2, index:]
            for lag in range(lag_count):
                near, far = np.uint32(lag + 1), np.uint32(2 * lag + 2)
                length = abs(x[0] - x[near] - x[near] + x[far])
                length += abs(y[0] - y[near] - y[near] + y[far])
                costs[lag] += np.sqrt(length + abs(z[0] - z[near] - z[near] + z[far]))
        lags[run] = costs.argmin() + 1
    return lags


def score_origins(rays: Rays, origins: np.ndarray) -> np.ndarray:
    """Return the (runs, k) log-likelihood ratios of the (k, 3) `origins` against no sensor."""
    return _score_origins(*rays[:2], np.ascontiguousarray(origins, np.float32))


@jit_kernel
def _score_origins(points: np.ndarray, differences: np.ndarray, origins: np.ndarray) -> np.ndarray:
    scores = np.zeros((points.shape[1], len(origins)))
    for run in range(points.shape[1]):
        for origin in range(len(origins)):
            likelihood = 1.0
            for ray in range(points.shape[2]):
                squared_range = squared_length = product = 1e-12
                for axis in range(3):
                    offset = np.float64(points[axis, run, ray] - origins[origin, axis])
                    difference = np.float64(differences[axis, run, ray])
                    squared_range += offset * offset
                    squared_length += difference * difference
                    product += offset * difference
                squared_sine = 1 - product * product / (squared_range * squared_length)
                variance = MIN_MISS_DISTANCE**2 / squared_range
                variance += (_POSITION_NOISE**2 + _ANGLE_NOISE**2 * squared_range) / squared_length
                # Half are outliers. The others have a heavy-tailed density on the hemisphere.
                density = 2 * variance * (1 + variance) / (variance + squared_sine) ** 2
                likelihood *= 0.5 + 0.25 * density
            scores[run, origin] = np.log(likelihood)
    return scores


@np.errstate(all="ignore")
def estimate_origin(rays: Rays) -> np.ndarray:
    """Return the (3,) point on which most of `rays` converge."""
    points, differences = (values.reshape(3, -1).T.astype(float) for values in rays[:2])
    lengths = np.linalg.norm(differences, axis=1) + 1e-9
    directions = differences / lengths[:, None]

    # The candidates are the closest approaches of pairs of the more precise half of the lines.
    precise_indices = np.argsort(lengths)[len(lengths) // 2 :]
    first, second = np.random.default_rng(0).choice(precise_indices, (2, _CANDIDATE_COUNT))
    cosines = (directions[first] * directions[second]).sum(axis=1, keepdims=True)
    normals = directions[first] - cosines * directions[second]
    distances = ((points[second] - points[first]) * normals).sum(axis=1) / (
        (directions[first] * normals).sum(axis=1) + 1e-12
    )
    candidates = points[first] + distances.clip(-1e3, 1e3)[:, None] * directions[first]
    sample = rays.select_runs(slice(None, None, rays.points.shape[1] // _MAX_VOTING_RUN_COUNT + 1))
    origin = candidates[score_origins(sample, candidates).sum(axis=0).argmax()]
    miss_distances = [MIN_MISS_DISTANCE] * _ITERATION_COUNT
    return refine_trajectory(rays, np.array([origin, np.zeros(3)]), miss_distances, False)[0]


def _compute_phases(rays: Rays) -> np.ndarray:
    """Return the (runs,) positions of the runs among `rays`, in -0.5..0.5."""
    return (np.arange(run_count := rays.points.shape[1]) + 0.5) / run_count - 0.5


def score_trajectory(rays: Rays, trajectory: np.ndarray) -> np.ndarray:
    """Return the (runs,) scores of the (2, 3) `trajectory`; see `refine_trajectory`."""
    drifts = np.outer(trajectory[1], _compute_phases(rays)).astype(np.float32)
    return score_origins(rays._replace(points=rays.points - drifts[..., None]), trajectory[:1])[
        :, 0
    ]


def refine_trajectory(
    rays: Rays, trajectory: np.ndarray, miss_distances: Sequence[float], is_moving: bool = True
) -> np.ndarray:
    """Return the (2, 3) origin of the middle run, and its drift from the first run to the last.

    Each of `miss_distances`, in metres, scales one step of iteratively reweighted least squares.
    """
    phases = _compute_phases(rays) * is_moving
    for miss_distance in miss_distances:
        system = _accumulate_normal_equations(*rays[:2], phases, trajectory, miss_distance)
        damping = np.diag([1, 1, 1, 1, 1, _VERTICAL_DRIFT_WEIGHT**2]) * 3e-4
        matrix = system[:, :6] + damping * (system[:3, :3].trace() + 1e-9)
        trajectory = trajectory + np.linalg.solve(matrix, system[:, 6]).reshape(2, 3)
    return trajectory


@jit_kernel
def _accumulate_normal_equations(
    points: np.ndarray,
    differences: np.ndarray,
    phases: np.ndarray,
    trajectory: np.ndarray,
    miss_distance: float,
) -> np.ndarray:
    """Return the (6, 6 + 1) matrix and right-hand side for the update of `trajectory`."""
    system, offset, direction = np.zeros((6, 7)), np.empty(3), np.empty(3)
    for run, phase in enumerate(phases):
        for ray in range(points.shape[2]):
            squared_range = squared_length = product = 1e-18
            for axis in range(3):
                origin = trajectory[0, axis] + phase * trajectory[1, axis]
                offset[axis] = points[axis, run, ray] - origin
                direction[axis] = differences[axis, run, ray]
                squared_range += offset[axis] * offset[axis]
                squared_length += direction[axis] * direction[axis]
                product += offset[axis] * direction[axis]
            noise = _POSITION_NOISE**2 + _ANGLE_NOISE**2 * squared_range
            variance = miss_distance**2 + squared_range / squared_length * noise
            squared_miss = abs(squared_range - product * product / squared_length)
            weight = variance / (variance + squared_miss) ** 2
            for row in range(3):
                projection = direction[row] / squared_length
                residual = weight * (offset[row] - product * projection)
                system[row, 6] += residual
                system[row + 3, 6] += residual * phase
                for column in range(3):
                    entry = weight * ((row == column) - projection * direction[column])
                    system[row, column] += entry
                    system[row, column + 3] += entry * phase
                    system[row + 3, column] += entry * phase
                    system[row + 3, column + 3] += entry * phase * phase
    return system
