"""Finds the indices at which the scan of one sensor can end and that of another can start."""

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.merged.ray_sampling import MAX_LAG

# A point is linked to its nearest predecessor within this length plus this fraction of its range.
_MIN_LINK_LENGTH, _LINK_LENGTH_PER_RANGE = 0.05, 0.02
_MAX_CROSSING_RATIO = 0.2  # of the links across a break, to their mean on its denser side
_MIN_ERROR = 1e-3  # metres across a ray
_MIN_COST_DIFFERENCE = 2.0  # of one point; below it, the sensors may only differ in noise
_MIN_RANGE = 0.3  # metres; a nearer point is a missing return that was moved with its cloud
_ROW_WIDTHS = (512, 1024, 2048, 4096)
_MIN_ROW_COSINE, _MAX_HALF_ROW_COSINE = 0.95, 0.7


def find_breaks(points: np.ndarray, window: range) -> np.ndarray:
    """Return the indices in `window` that few links between nearby (3, n) `points` cross."""
    start = max(window.start - 2 * MAX_LAG, 0)
    points = np.ascontiguousarray(points[:, start : window.stop + 2 * MAX_LAG])
    lags, count = _link_points(points), points.shape[1]
    indices = np.arange(count)
    counts = np.cumsum(np.bincount(indices - lags + 1, minlength=count + 1)[:count] - (indices > 0))
    sums = np.cumsum(np.pad(counts, MAX_LAG))
    means = (sums[MAX_LAG:] - sums[:-MAX_LAG]) / MAX_LAG
    is_break = counts <= _MAX_CROSSING_RATIO * np.maximum(means[:count], means[MAX_LAG:])
    breaks = start + np.flatnonzero(is_break)
    return breaks[(breaks >= max(window.start, 1)) & (breaks < window.stop)]


@jit_kernel
def _link_points(points: np.ndarray) -> np.ndarray:
    """Return the lag of each point's nearest predecessor, or 0 if none is near."""
    x, y, z = points[0], points[1], points[2]
    distances = np.float32(_MIN_LINK_LENGTH) + np.float32(_LINK_LENGTH_PER_RANGE) * np.sqrt(
        x * x + y * y + z * z
    )
    lags = np.zeros(len(x), np.int32)
    for block_start in range(0, len(x), 1024):  # a block stays in the cache
        for lag in range(1, MAX_LAG + 1):
            start = max(block_start, lag)
            for offset in range(min(block_start + 1024, len(x)) - start):
                index, other = np.uint64(start + offset), np.uint64(start - lag + offset)
                distance = abs(x[index] - x[other]) + abs(y[index] - y[other])
                distance += abs(z[index] - z[other])
                lags[index] = lag if distance < distances[index] else lags[index]
                distances[index] = min(distances[index], distance)
    return lags


def select_boundary(points: np.ndarray, breaks: np.ndarray, origins: np.ndarray) -> int:
    """Return which of the ascending `breaks` best separates the rays of the (2, 3) `origins`.

    Earlier points are best extrapolated from their predecessors, and later ones from successors.
    """
    first, last = int(breaks[0]), int(breaks[-1])
    origins = origins[:, :, None].astype(np.float32)
    earlier = points[:, max(first - 3 * MAX_LAG, 0) : last][:, ::-1] - origins[0]
    later = points[:, first : last + 3 * MAX_LAG] - origins[1]
    costs = _compute_costs(earlier, last - first)[::-1] - _compute_costs(later, last - first)
    costs -= costs.clip(-_MIN_COST_DIFFERENCE, _MIN_COST_DIFFERENCE)
    return int(breaks[np.append(0, costs.cumsum())[breaks - first].argmin()])


def _compute_costs(offsets: np.ndarray, count: int) -> np.ndarray:
    """Return the negative log-likelihood of the first `count` of the (3, n) `offsets`.

    The offsets are from one sensor's origin, and the last of them are that sensor's points.
    """
    ranges = np.linalg.norm(offsets, axis=0) + np.float32(1e-9)
    errors = ranges * _measure_extrapolation(np.ascontiguousarray(offsets / ranges))
    scale = _MIN_ERROR + np.median(errors[-3 * MAX_LAG :][:MAX_LAG])
    return 2 * np.log(errors[:count] + scale) - np.log(scale)


@jit_kernel
def _measure_extrapolation(directions: np.ndarray) -> np.ndarray:
    """Return the least second difference that starts at each of the (3, n) `directions`."""
    errors = np.ones(directions.shape[1], np.float32)
    for lag in range(1, MAX_LAG + 1):
        x, y, z = directions[0], directions[1], directions[2]
        for index in range(len(x) - 2 * lag):
            first, near, far = np.uint32(index), np.uint32(index + lag), np.uint32(index + 2 * lag)
            error = abs(x[first] - x[near] - x[near] + x[far])
            error += abs(y[first] - y[near] - y[near] + y[far])
            error += abs(z[first] - z[near] - z[near] + z[far])
            errors[first] = min(errors[first], error)
    return errors


@np.errstate(all="ignore")
def detect_row_width(xyz: np.ndarray, valid_mask: np.ndarray, origin: np.ndarray) -> int:
    """Return the width of a flattened image whose rows are revolutions around `origin`, or 0."""

    def measure_cosine(lag: int) -> float:
        indices = np.linspace(0, len(valid_mask) - lag - 1, 509).astype(int)
        indices = indices[valid_mask[indices] & valid_mask[indices + lag]]
        first, second = (xyz[:, item] - origin[:, None] for item in (indices, indices + lag))
        ranges = np.linalg.norm([first, second], axis=1)
        cosines = ((first * second).sum(axis=0) / ranges.prod(axis=0))[
            ranges.min(axis=0) > _MIN_RANGE
        ]
        return float(cosines.sum() / np.float64(len(cosines)))

    for width in _ROW_WIDTHS:
        if (
            2 * width < len(valid_mask)
            and measure_cosine(width) > _MIN_ROW_COSINE
            and measure_cosine(width // 2) < _MAX_HALF_ROW_COSINE
        ):
            return width
    return 0
