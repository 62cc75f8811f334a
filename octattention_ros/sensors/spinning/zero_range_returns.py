"""Step 1 of the fit: find missing returns that have valid coordinates.

A driver reports them with a range of 0, and a later transform or deskewing moves them from the
origin to the sensor's trajectory.
"""

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.robust_statistics import subsample_indices

_MAX_COINCIDENT_DISTANCE = 2e-4  # metres
_MAX_TRAJECTORY_DISTANCE = 0.05  # metres
_MAX_TRAJECTORY_LENGTH = 5.0  # metres per sweep


def find_zero_range_returns(xyz: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the indices of the points of `xyz` that lie on the sensor's trajectory.

    The trajectory is a line fitted to points that coincide with both of their neighbours.
    """
    coincident_indices = np.flatnonzero(_compute_coincident_mask(xyz, valid_mask))
    if len(coincident_indices) < 16:
        return coincident_indices[:0]
    coincident_indices = coincident_indices[subsample_indices(len(coincident_indices), 512)]
    trajectory = xyz.take(coincident_indices, axis=1)
    distances = np.linalg.norm(trajectory - np.median(trajectory, axis=1)[:, None], axis=0)
    if np.mean(distances < _MAX_TRAJECTORY_LENGTH / 2) < 0.9:
        return coincident_indices[:0]
    is_inlier = distances < _MAX_TRAJECTORY_LENGTH / 2
    powers = np.vander(coincident_indices[is_inlier] / len(valid_mask), 2, increasing=True)
    line = np.linalg.lstsq(powers, trajectory[:, is_inlier].T, rcond=None)[0]
    return np.flatnonzero(_compute_trajectory_mask(xyz, np.ascontiguousarray(line)))


@jit_kernel
def _compute_trajectory_mask(xyz: np.ndarray, line: np.ndarray) -> np.ndarray:
    """Return the (n,) mask of points near `line` (2, 3): a position, and a velocity per sweep."""
    is_near = np.ones(xyz.shape[1], np.bool_)
    for axis in range(3):
        values, position, step = xyz[axis], line[0, axis], line[1, axis] / len(is_near)
        for index in range(len(is_near)):
            distance = abs(values[index] - position - step * index)
            is_near[index] &= distance < _MAX_TRAJECTORY_DISTANCE
    return is_near


@jit_kernel
def _compute_coincident_mask(xyz: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the (n,) mask of valid points that coincide with the previous and the next point."""
    is_coincident = np.zeros(len(valid_mask), np.bool_)
    for index in range(1, len(valid_mask) - 1):
        distance = 0.0
        for axis in range(3):
            distance += abs(xyz[axis, index] - xyz[axis, index - 1]) + abs(
                xyz[axis, index + 1] - xyz[axis, index]
            )
        is_coincident[index] = (distance < _MAX_COINCIDENT_DISTANCE) & valid_mask[index]
    return is_coincident
