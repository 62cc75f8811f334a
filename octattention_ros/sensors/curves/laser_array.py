"""Estimates how many lasers a scanner fires in turn, and their directions relative to each other.

With L lasers, points that are L apart come from one laser unless a missing return was removed
between them. Three complete firings in a row therefore have small second differences at lag L.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.sensors.curves.directions import COORDINATE_NOISE, ReturnDirections

MAX_SEARCHED_LASER_COUNT = 18  # six lasers with three returns each
_MAX_CANDIDATE_COUNT = 4
_MIN_WINDOW_COUNT = 4
_MIN_RUN_LENGTH = 8  # consecutive smooth second differences; a few occur by chance
_MAX_SQUARED_BEND = 0.1  # second difference over first difference
_MAX_JUMP_RATE = 0.1  # of the triples of a cloud that keeps its missing returns
_MIN_ANGLE_NOISE, _MIN_SPEED = 3e-5, 1e-4  # radians; radians per firing
_ROUNDING_NOISE = 5e-5  # radians; packets hold angles in steps of 0.01°
_OFFSET_RIDGE = 1e-3


class LaserArray(NamedTuple):
    """The statistics of a scanner that hold for all its sweeps. Angles are in radians."""

    # (lasers, 4) complex: a laser's angles minus the array's, as weights of 1 and its unit vector.
    offset_weights: np.ndarray
    laser_ranks: np.ndarray  # (lasers,) int64 position along the array; they may fire in any order
    slope_error: float  # typical error of the predicted offsets that is linear in the rank
    deviation_error: float  # typical remaining error
    laser_spacing: float  # typical angle between consecutive lasers; 0 for a single laser
    laser_delay: float  # firings between consecutive lasers; 0 if they fire simultaneously
    speed: float  # typical angle between consecutive firings
    vertical_speed: float  # its typical part in elevation
    angle_noise: float  # standard deviation on each axis
    keeps_missing_returns: bool  # whether each laser has a point in each firing
    # Radians per firing: how fast the velocity, the slope and the deviations change.
    angular_frequency: float = 0.025
    slope_frequency: float = 0.025
    deviation_frequency: float = 0.025


def find_complete_array(directions: ReturnDirections, point_count: int) -> LaserArray | None:
    """Return the array of a cloud of `point_count` points that keeps its missing returns."""
    indices = np.full(point_count, -1)  # of each point in `directions`
    indices[directions.point_indices] = np.arange(len(directions.ranges))
    jump_rates = np.ones(MAX_SEARCHED_LASER_COUNT + 1)
    for lag in range(1, len(jump_rates)):
        smooth_count, triple_count = _mask_smooth_triples(directions, indices, lag).sum(axis=1)
        jump_rates[lag] = 1 - smooth_count / (triple_count + 1)
    laser_count = int(np.argmax(jump_rates <= 1.5 * jump_rates.min() + 0.02))
    if jump_rates[laser_count] > _MAX_JUMP_RATE:
        return None
    firings = indices[: point_count - point_count % laser_count].reshape(-1, laser_count)
    # A row of second returns is mostly empty, and has the direction of the row before it.
    return_counts = (firings >= 0).sum(axis=0)
    for laser in np.flatnonzero(4 * return_counts < return_counts.max()):
        firings[:, laser] = firings[:, laser - 1]
    windows = np.stack([firings[:-2], firings[1:-1], firings[2:]], axis=1)
    windows = windows[(windows >= 0).all(axis=(1, 2))]
    if len(windows) < _MIN_WINDOW_COUNT:
        return None
    return _fit_laser_array(directions, windows, keeps_missing_returns=True)


def count_smooth_triples(directions: ReturnDirections, lag: int) -> int:
    """Return how many triples of returns that are `lag` apart are evenly spaced."""
    indices = np.arange(len(directions.ranges))
    return int(np.count_nonzero(_mask_smooth_triples(directions, indices, lag)[0]))


def list_filtered_arrays(directions: ReturnDirections) -> list[LaserArray]:
    """Return the candidates, by ascending laser count, for a cloud without its missing returns."""
    run_masks: dict[int, np.ndarray] = {}
    windows_by_count = {}
    for laser_count in range(1, MAX_SEARCHED_LASER_COUNT + 1):
        is_start = run_masks[laser_count] = mask_smooth_runs(
            directions, laser_count, max(laser_count, _MIN_RUN_LENGTH)
        )
        # Fewer lasers, such as those below the horizon, also repeat at multiples of their count.
        for divisor in range(1, laser_count):
            if laser_count % divisor == 0:
                is_start = is_start & ~run_masks[divisor][: len(is_start)]
        windows = _select_complete_firings(directions, np.flatnonzero(is_start), laser_count)
        if len(windows) >= _MIN_WINDOW_COUNT:
            windows_by_count[laser_count] = windows
    laser_counts = sorted(windows_by_count, key=lambda count: -windows_by_count[count].size)
    return [
        _fit_laser_array(directions, windows_by_count[count], keeps_missing_returns=False)
        for count in sorted(laser_counts[:_MAX_CANDIDATE_COUNT])
    ]


@jit_helper
def is_smooth_triple(first: complex, middle: complex, last: complex, distance: float) -> bool:
    """Return whether three angles are evenly spaced. The middle return is at `distance` metres."""
    step, bend = last - middle, last - middle - middle + first
    noise_variance = (COORDINATE_NOISE / distance) ** 2 + _ROUNDING_NOISE**2
    limit = _MAX_SQUARED_BEND * (step.real**2 + step.imag**2) + 48 * noise_variance
    return bend.real**2 + bend.imag**2 < limit


@jit_kernel
def _mask_smooth_triples(directions: ReturnDirections, indices: np.ndarray, lag: int) -> np.ndarray:
    """Test the triples of `indices` at i, i + `lag` and i + 2·`lag`. An index of -1 is no return.

    Return the (2, triples) masks of those that are smooth, and of those that have three returns.
    """
    masks, angles = np.zeros((2, len(indices) - 2 * lag), np.bool_), directions.angles
    for start in range(masks.shape[1]):
        first, middle, last = indices[start], indices[start + lag], indices[start + 2 * lag]
        if min(first, middle, last) >= 0:
            triple = angles[first], angles[middle], angles[last]
            masks[0, start] = is_smooth_triple(*triple, directions.ranges[middle])
            masks[1, start] = True
    return masks


def mask_smooth_runs(directions: ReturnDirections, lag: int, run_length: int) -> np.ndarray:
    """Return for each return whether it starts `run_length` smooth triples with `lag`."""
    is_smooth = _mask_smooth_triples(directions, np.arange(len(directions.ranges)), lag)[0]
    smooth_counts = np.append(0, is_smooth.cumsum())
    return smooth_counts[run_length:] - smooth_counts[:-run_length] == run_length


def _select_complete_firings(
    directions: ReturnDirections, starts: np.ndarray, laser_count: int
) -> np.ndarray:
    """Return the (windows, 3, lasers) indices of three firings, for `starts` that begin one."""
    # A firing ends with the largest step, back to the first laser. A slight bias breaks ties.
    steps = np.diff(directions.angles[starts[:, None] + np.arange(laser_count + 1)])
    steps -= steps.mean(axis=1, keepdims=True)
    step_sizes = np.abs(steps) + 0.05 * steps.real + 0.08 * steps.imag
    starts = starts[step_sizes.argmax(axis=1) == laser_count - 1]
    return starts[:, None, None] + np.arange(3 * laser_count).reshape(3, laser_count)


def _fit_laser_array(
    directions: ReturnDirections, windows: np.ndarray, keeps_missing_returns: bool
) -> LaserArray:
    """`windows` is (windows, 3, lasers) indices into `directions`."""
    windows = windows[:: len(windows) // 256 + 1]
    previous, angles, following = directions.angles[windows].transpose(1, 0, 2)  # (windows, lasers)
    velocities, laser_count = (following - previous).mean(axis=1) / 2, windows.shape[2]
    # A second difference has 6 times the variance, and the median of χ² with 2 degrees is 1.39.
    variances = np.square(np.abs(following - 2 * angles + previous)) / (6 * 1.39)
    variances -= np.square(COORDINATE_NOISE / directions.ranges[windows[:, 1]])
    angle_noise = np.sqrt(max(np.median(variances), 0) + _MIN_ANGLE_NOISE**2)
    speed = max(np.quantile(np.abs(velocities), 0.75), _MIN_SPEED)

    unit_vectors = directions.unit_vectors[:, windows[:, 1]].T  # (lasers, windows, 3)
    features = np.concatenate([np.ones_like(unit_vectors[..., :1]), unit_vectors], axis=2)
    fits = []
    for laser_delay in (0.0, 1 / laser_count):
        offsets = angles - velocities[:, None] * laser_delay * np.arange(laser_count)
        offsets -= offsets.mean(axis=1, keepdims=True)
        weights, errors = _regress_offsets(features, offsets.T)
        fits.append((np.median(np.abs(errors)), laser_delay, weights, errors))
    _, laser_delay, weights, errors = min(fits, key=lambda fit: fit[0])
    laser_ranks = _rank_lasers(offsets)
    levers = laser_ranks - (laser_count - 1) / 2
    slopes = levers @ errors / max(levers @ levers, 0.5)
    deviations = np.abs(errors - levers[:, None] * slopes).max(axis=0)
    spacing = 2 * float(np.median(np.abs(offsets).max(axis=1))) / max(laser_count - 1, 1)
    # The errors have a minimum because the windows may cover only a part of the field of view.
    return LaserArray(
        offset_weights=weights,
        laser_ranks=laser_ranks,
        slope_error=max(float(np.median(np.abs(slopes))), 0.02 * spacing),
        deviation_error=max(float(np.median(deviations)), 0.01 * spacing),
        laser_spacing=spacing,
        laser_delay=laser_delay,
        speed=float(speed),
        vertical_speed=float(np.median(np.abs(velocities.imag))),
        angle_noise=float(angle_noise),
        keeps_missing_returns=keeps_missing_returns,
    )


def _rank_lasers(offsets: np.ndarray) -> np.ndarray:
    """Return each laser's position along the array, from the (windows, lasers) `offsets`."""
    outermost = offsets[:, np.abs(offsets).mean(axis=0).argmax(), None]
    positions = np.median((offsets * outermost.conj()).real, axis=0)
    positions *= 1 if positions[0] < positions[-1] else -1
    return positions.argsort(kind="stable").argsort()


def _regress_offsets(features: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit (lasers, windows) `offsets` to (lasers, windows, 4) `features`, without outliers.

    Return the (lasers, 4) weights and the (lasers, windows) errors.
    """
    is_inlier = np.ones(offsets.shape[1], bool)
    for _ in range(3):
        inliers = features[:, is_inlier].transpose(0, 2, 1)  # (lasers, 4, inliers)
        ridge = np.diag([0, 1, 1, 1]) * _OFFSET_RIDGE * inliers.shape[2]
        gram = inliers @ inliers.transpose(0, 2, 1) + ridge
        weights = np.linalg.solve(gram, inliers @ offsets[:, is_inlier, None])
        errors = (features @ weights)[..., 0] - offsets
        max_errors = np.abs(errors).max(axis=0)
        is_inlier = max_errors <= 3 * np.median(max_errors)
    return np.ascontiguousarray(weights[..., 0]), errors
