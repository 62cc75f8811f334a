"""Assigns each point of a cloud that lacks its invalid pixels to a pixel of a known camera."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.depth_image.camera_model import CameraModel
from octattention_ros.jit import jit_kernel

NO_PIXEL = -(1 << 20)
_MAX_PIXEL_ERROR = 0.45
_TABLE_MARGIN = 16  # pixels around the image to which the distortion is extrapolated
_MAX_ITERATION_COUNT = 12


class PixelLocator(NamedTuple):
    """The inverse of a `CameraModel`."""

    projection: np.ndarray  # (3, 4): from a point to its distorted column and row, homogeneous
    shifts: np.ndarray  # (rows, columns, 2) distortion in pixels, with margins; (1, 1, 2) for none

    @classmethod
    def from_model(cls, model: CameraModel) -> "PixelLocator":
        size = np.array([model.column_count, model.row_count])
        inverse_axes = np.linalg.inv(model.axes.T)
        projection = np.column_stack([inverse_axes, -inverse_axes @ model.origin])
        if model.is_orthographic:
            projection[2] = 0, 0, 0, 1
        projection[:2] = (size[:, None] * projection[:2] + np.outer(size - 1, projection[2])) / 2
        if (term_count := model.distortion.shape[1]) == 1:
            return cls(projection, np.zeros((1, 1, 2)))
        margin_pixels = (np.arange(-_TABLE_MARGIN, count + _TABLE_MARGIN) for count in size)
        s_powers, t_powers = (
            np.vander((2 * pixels + 1 - count) / count, term_count, True)
            for pixels, count in zip(margin_pixels, size, strict=True)
        )
        shifts = np.stack([t_powers @ terms.T @ s_powers.T for terms in model.distortion], axis=2)
        return cls(projection, shifts * (size / 2))


@jit_kernel
def locate_pixels(locator: PixelLocator, xyz: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the (2, n) int32 columns and rows of the (3, n) `xyz`, which may be outside the image.

    A point that is invalid or between pixels gets NO_PIXEL.
    """
    (columns, rows, weights), shifts = locator.projection, locator.shifts
    pixels = np.empty((2, len(valid_mask)), np.int32)
    column_shift = row_shift = 0.0
    for index in range(len(valid_mask)):
        x, y, z = xyz[0, index], xyz[1, index], xyz[2, index]
        scale = 1 / (weights[0] * x + weights[1] * y + weights[2] * z + weights[3])
        column = (columns[0] * x + columns[1] * y + columns[2] * z + columns[3]) * scale
        row = (rows[0] * x + rows[1] * y + rows[2] * z + rows[3]) * scale
        is_located = valid_mask[index] & (scale > 0) & (abs(column) + abs(row) < -NO_PIXEL / 2)
        # Invert the distortion by fixed-point iteration, from that of the previous point.
        for _ in range(_MAX_ITERATION_COUNT if is_located and len(shifts) > 1 else 0):
            table_column = min(max(column - column_shift + _TABLE_MARGIN, 0), shifts.shape[1] - 1)
            table_row = min(max(row - row_shift + _TABLE_MARGIN, 0), shifts.shape[0] - 1)
            cell = np.uint32(table_row + 0.5), np.uint32(table_column + 0.5)
            change = abs(shifts[cell][0] - column_shift) + abs(shifts[cell][1] - row_shift)
            column_shift, row_shift = shifts[cell][0], shifts[cell][1]
            if change < 0.4:
                break
        column, row = column - column_shift, row - row_shift
        error = max(abs(column - np.rint(column)), abs(row - np.rint(row)))
        is_located &= (error < _MAX_PIXEL_ERROR) & (abs(column) + abs(row) < -NO_PIXEL)
        pixels[0, index] = np.rint(column) if is_located else NO_PIXEL
        pixels[1, index] = np.rint(row) if is_located else NO_PIXEL
    return pixels


@jit_kernel
def assign_cells(pixels: np.ndarray, row_count: int, column_count: int) -> tuple[np.ndarray, int]:
    """Return the (rows, columns) int32 index of each pixel's first point, or -1.

    Also return the number of points whose pixel is outside the image.
    """
    cell_point_indices, outside_count = np.full((row_count, column_count), -1, np.int32), 0
    for index in range(pixels.shape[1] - 1, -1, -1):
        column, row = np.uint32(pixels[0, index]), np.uint32(pixels[1, index])
        if column < column_count and row < row_count:
            cell_point_indices[row, column] = index
        else:
            outside_count += pixels[0, index] != NO_PIXEL
    return cell_point_indices, outside_count
