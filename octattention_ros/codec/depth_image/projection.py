"""Reconstructs the points of a depth image."""

import numpy as np

from octattention_ros.codec.depth_image.camera_model import (
    CameraModel,
    compute_ray_point,
    fill_row_rays,
)
from octattention_ros.jit import jit_kernel


@jit_kernel
def unproject_depths(
    model: CameraModel, depths: np.ndarray, depth_bins: np.ndarray, cell_point_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, n) float64 points and (n,) indices of the pixels with a return, row by row.

    `depth_bins` and `cell_point_indices` are (rows, columns) int32. A bin must index `depths`.
    """
    point_count = 0
    for row in range(model.row_count):
        for column in range(model.column_count):
            point_count += depth_bins[row, column] > 0
    xyz, point_indices = np.empty((3, point_count)), np.empty(point_count, np.int32)
    rays, position = np.empty((6, model.column_count)), np.uint64(0)
    for row in range(model.row_count):
        fill_row_rays(model, row, rays)
        for column in range(model.column_count):
            depth_bin = depth_bins[row, column]
            if depth_bin > 0:
                point = compute_ray_point(rays, column, depths[np.uint32(depth_bin)])
                xyz[0, position], xyz[1, position], xyz[2, position] = point
                point_indices[position] = cell_point_indices[row, column]
                position += np.uint64(1)
    return xyz, point_indices
