"""Estimates the position of a scanner whose cloud is in another frame, such as a vehicle's.

Seen from any other point, the directions of a laser bend wherever its range changes abruptly.
"""

import numpy as np

from octattention_ros.sensors.curves.directions import ReturnDirections, compute_directions
from octattention_ros.sensors.curves.laser_array import (
    MAX_SEARCHED_LASER_COUNT,
    count_smooth_triples,
    mask_smooth_runs,
)
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile, subsample_indices
from octattention_ros.sensors.spinning.zero_range_returns import find_zero_range_returns

_LAG_CANDIDATE_COUNT = 4
_MIN_SMOOTH_FRACTION = 0.01  # of the triples at the best lag
_MIN_RUN_GAIN = 8
_RUN_SPAN, _RUN_LAGS = 24, range(1, 9)
_TRIPLE_COUNT = 1024
_POSITION_ERRORS = 2.0, 1.0, 0.3, 0.1, 0.05, 0.03, 0.01, 0.0  # metres assumed in each iteration
_MIN_NOISE = 5e-4  # metres
_MAX_COST_RATIO = 0.8  # of the typical bend from the estimate, over that from the frame's origin


def find_moved_origin(xyz: np.ndarray, valid_mask: np.ndarray) -> np.ndarray | None:
    """Return the (3,) point to which a transform has moved the missing returns, or None."""
    indices = find_zero_range_returns(xyz, valid_mask)
    indices = indices[valid_mask[indices]]
    return np.median(xyz[:, indices], axis=1) if len(indices) else None


def search_origin(xyz: np.ndarray, laser_count: int | None) -> np.ndarray | None:
    """Return the (3,) position from which the returns `xyz` are smoothest; None for the origin.

    `xyz` is (3, n). `laser_count` is None if it is unknown.
    """
    indices = np.arange(xyz.shape[1])
    directions = compute_directions(xyz, indices, np.zeros(3))
    lags = [laser_count] if laser_count else _list_smooth_lags(directions)
    best_origin, best_count = None, _count_runs(directions) + _MIN_RUN_GAIN if lags else 0
    for lag in lags:
        if (origin := _estimate_origin(xyz, lag)) is not None:
            run_count = _count_runs(compute_directions(xyz, indices, origin))
            if run_count > best_count:
                best_origin, best_count = origin, run_count
    return best_origin


def _list_smooth_lags(directions: ReturnDirections) -> list[int]:
    """Return the lags with the most smooth triples; none if the directions follow no curve."""
    lags = range(1, MAX_SEARCHED_LASER_COUNT + 1)
    counts = {lag: count_smooth_triples(directions, lag) for lag in lags}
    if max(counts.values()) < _MIN_SMOOTH_FRACTION * len(directions.ranges):
        return []
    return sorted(lags, key=lambda lag: -counts[lag])[:_LAG_CANDIDATE_COUNT]


def _count_runs(directions: ReturnDirections) -> int:
    """Return how many spans of _RUN_SPAN returns are smooth at the best lag.

    Seen from a surface, all lasers that hit it look like one. Equal spans do not favour that view.
    """
    masks = (mask_smooth_runs(directions, lag, _RUN_SPAN - 2 * lag) for lag in _RUN_LAGS)
    return max(int(np.count_nonzero(mask)) for mask in masks)


def _estimate_origin(xyz: np.ndarray, lag: int) -> np.ndarray | None:
    """Return the (3,) sensor position, or None if the frame's origin explains `xyz` about as well.

    `xyz` is (3, n), and its points that are `lag` apart are mostly from consecutive firings.
    """
    starts = subsample_indices(xyz.shape[1] - 2 * lag, _TRIPLE_COUNT)
    triples = xyz[:, starts + lag * np.arange(3)[:, None]].clip(-1e5, 1e5)  # (xyz, 3, triples)
    origin = np.zeros(3)
    initial_bends = _compute_bends(triples, origin)[0]
    # While the origin is uncertain, a removed return's bend could pass for parallax.
    lengths = np.abs(initial_bends).sum(axis=0) / (np.abs(triples[:, 1]).sum(axis=0) + 1e-6)
    smooth_triples = triples[..., lengths <= estimate_quantile(lengths, 0.4)]
    for position_error in _POSITION_ERRORS:
        sample = smooth_triples if position_error > 0.1 else triples
        bends, gains, directions = _compute_bends(sample, origin)
        squared_bends = np.square(bends).sum(axis=0)
        noise_variance = max(estimate_quantile(squared_bends, 0.25), _MIN_NOISE**2)
        variances = noise_variance + np.square(gains * position_error)
        weights = gains / (variances * (1 + squared_bends / (4 * variances)) ** 2)
        # Moving the origin changes a bend by -gain times the part that is normal to the ray.
        curvatures = weights * gains
        matrix = np.eye(3) * (curvatures.sum() + 1e-3) - (directions * curvatures) @ directions.T
        origin = origin + np.linalg.solve(matrix, bends @ weights)
    cost = _compute_cost(_compute_bends(triples, origin)[0])
    return origin if cost < _MAX_COST_RATIO * _compute_cost(initial_bends) else None


def _compute_cost(bends: np.ndarray) -> float:
    """Return the geometric mean of the lengths of the (3, n) `bends`, in metres."""
    return float(np.exp(np.log(np.square(bends).sum(axis=0) + _MIN_NOISE**2).mean() / 2))


def _compute_bends(
    triples: np.ndarray, origin: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the triples' second differences of direction, in metres at the middle return.

    Also return their (n,) sensitivities to the origin, and the (3, n) middle directions.
    """
    vectors = triples - origin[:, None, None]
    ranges = np.sqrt(np.square(vectors).sum(axis=0)) + 1e-6
    factors = np.array([[1.0], [-2.0], [1.0]]) * ranges[1] / ranges
    bends, directions = (vectors * factors).sum(axis=1), vectors[:, 1] / ranges[1]
    bends -= directions * (bends * directions).sum(axis=0)
    return bends, factors.sum(axis=0), directions
