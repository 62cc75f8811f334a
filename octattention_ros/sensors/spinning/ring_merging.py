"""Merges the elevation clusters into which noise or a coarse motion has split one laser."""

import numpy as np

from octattention_ros.jit import jit_kernel

_MAX_JOINT_ERROR = 0.1  # RMS, as a fraction of the mean slope difference between lasers
_MAX_SHARED_FIRING_FRACTION = 0.2
_HEIGHT_PRIOR = 0.004  # the slope error that a metre of height is worth


def merge_split_rings(
    rings: np.ndarray, radii: np.ndarray, z: np.ndarray, typical_height: float
) -> np.ndarray:
    """Return the (n,) `rings`, renumbered so that the parts of one laser share an index.

    The returns are in firing order. Two rings are one laser if they are seldom in the same firing
    and lie on one cone whose vertical offset is near `typical_height`, in metres.
    """
    shared_counts, firing_count = _count_shared_firings(rings, int(rings.max()) + 1)
    x, y = 1 / radii, (z - typical_height) / radii
    weights = radii.clip(max=10) ** 2
    terms = (weights, weights * x, weights * y, weights * x * x, weights * x * y, weights * y * y)
    moments = np.array([np.bincount(rings, values) for values in terms])
    low, high = np.quantile(y[:: len(y) // 1024 | 1], [0.01, 0.99])
    max_error = _MAX_JOINT_ERROR * (high - low) * firing_count / len(rings)
    sizes, targets = np.diag(shared_counts).copy(), np.arange(len(shared_counts))
    for ring in np.argsort(sizes)[np.count_nonzero(sizes == 0) :]:
        is_candidate = shared_counts[ring] <= _MAX_SHARED_FIRING_FRACTION * sizes[ring]
        is_candidate &= sizes > 0
        if not len(candidates := np.flatnonzero(is_candidate)):
            continue
        errors = _compute_joint_errors(moments[:, ring], moments[:, candidates])
        if errors.min() < max_error:
            target = candidates[errors.argmin()]
            moments[:, target] += moments[:, ring]
            shared_counts[target] += shared_counts[ring]
            shared_counts[:, target] += shared_counts[:, ring]
            sizes[target], sizes[ring] = sizes[target] + sizes[ring], 0
            targets[targets == ring] = target
    return np.unique(targets, return_inverse=True)[1].astype(np.int32)[rings]


def _compute_joint_errors(moments: np.ndarray, other_moments: np.ndarray) -> np.ndarray:
    """Return the RMS slope error of a ring's (6,) `moments` in its joint cone with each other."""
    weight, sum_x, sum_y, sum_xx, sum_xy, _ = moments[:, None] + other_moments
    variance = sum_xx - sum_x * sum_x / weight + _HEIGHT_PRIOR**2 * weight
    height = (sum_xy - sum_x * sum_y / weight) / variance
    slope = (sum_y - height * sum_x) / weight
    weight, sum_x, sum_y, sum_xx, sum_xy, sum_yy = moments
    squared_error = sum_yy - 2 * (slope * sum_y + height * sum_xy) + slope * slope * weight
    squared_error += height * (2 * slope * sum_x + height * sum_xx)
    return np.sqrt(np.abs(squared_error) / weight + np.square(_HEIGHT_PRIOR * height))


@jit_kernel
def _count_shared_firings(rings: np.ndarray, ring_count: int) -> tuple[np.ndarray, int]:
    """Return the (rings, rings) counts of the firings with both rings, and the firing count.

    The diagonal holds the number of returns.
    A firing ends before a ring repeats, other than as the next echo.
    """
    counts, last_firings = (
        np.zeros((ring_count, ring_count), np.int64),
        np.zeros(ring_count, np.int64),
    )
    firing, start = 1, 0
    for index in range(len(rings)):
        ring = rings[index]
        if index and ring == rings[index - 1]:
            continue
        if last_firings[ring] == firing:
            firing, start = firing + 1, index
        last_firings[ring], row = firing, counts[ring]
        for other in range(start, index):
            row[np.uint32(rings[other])] += other == start or rings[other] != rings[other - 1]
    for ring in range(ring_count):
        for other in range(ring):
            counts[ring, other] = counts[other, ring] = counts[ring, other] + counts[other, ring]
    for index in range(len(rings)):
        counts[rings[index], rings[index]] += 1
    return counts, firing
