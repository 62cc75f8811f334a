"""Finds the points of a cloud that a list of indices leaves out."""

import numpy as np

from octattention_ros.jit import jit_kernel


def find_unassigned_points(cell_point_indices: np.ndarray, point_count: int) -> np.ndarray:
    """Return the ascending indices below `point_count` that no cell holds."""
    if np.count_nonzero(cell_point_indices >= 0) == point_count:
        return np.empty(0, np.intp)
    point_indices = cell_point_indices.astype(np.int32, copy=False).ravel()
    return np.flatnonzero(mask_other_points(point_indices, point_count))


@jit_kernel
def mask_other_points(point_indices: np.ndarray, point_count: int) -> np.ndarray:
    """Return which of `point_count` points are not in the int32 `point_indices`; -1 is ignored."""
    mask = np.ones(point_count + 1, np.bool_)
    for position in range(len(point_indices)):
        mask[min(np.uint32(point_indices[position]), np.uint32(point_count))] = False
    return mask[:-1]
