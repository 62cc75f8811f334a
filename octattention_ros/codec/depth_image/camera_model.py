"""The camera model, which maps each pixel to a ray. An elevation grid is an orthographic camera.

Image coordinates (s, t) run from -1 to 1 across the columns and the rows. The distortion moves them
to (s', t'). With the offset s'·axes[0] + t'·axes[1], the point at a depth is

    origin + depth·(axes[2] + offset)    for a perspective camera, and
    origin + offset + depth·axes[2]      for an orthographic one.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper

MAX_DISTORTION_DEGREE = 12
MAX_IMAGE_SIDE = 1 << 15  # pixels
MAX_PIXELS_PER_POINT = 32
Vector = tuple[float, float, float]


class CameraModel(NamedTuple):
    """Lengths are in metres, in the cloud's frame. Arrays are float64."""

    row_count: int
    column_count: int
    is_orthographic: bool
    origin: np.ndarray  # (3,)
    axes: np.ndarray  # (3, 3)
    # (2, degree + 1, degree + 1): the coefficient of sⁱ·tʲ in s' - s and in t' - t, at [:, i, j].
    # It is 0 for i + j > degree.
    distortion: np.ndarray


def is_valid_image_size(row_count: int, column_count: int, point_count: int) -> bool:
    """Return whether a cloud of `point_count` points may have a depth image of this size."""
    return (
        0 < min(row_count, column_count) <= max(row_count, column_count) <= MAX_IMAGE_SIDE
        and row_count * column_count <= MAX_PIXELS_PER_POINT * point_count
    )


def list_powers(degree: int) -> tuple[np.ndarray, ...]:
    """Return the powers of s and of t in each term of a polynomial of `degree`."""
    return np.nonzero(np.add.outer(np.arange(degree + 1), np.arange(degree + 1)) <= degree)


@jit_helper
def fill_row_rays(model: CameraModel, row: int, rays: np.ndarray) -> None:
    """Write the rays of `row` to the (6, columns) `rays`: x, y, z at depth 0, then per metre."""
    column_count, distortion = model.column_count, model.distortion
    degree, t = distortion.shape[1] - 1, (2 * row + 1 - model.row_count) / model.row_count
    s_values, s_shifts, t_shifts = rays[0], rays[1], rays[2]
    for column in range(column_count):
        s_values[column] = np.int32(2 * column + 1 - column_count) * (1 / column_count)
        s_shifts[column] = t_shifts[column] = 0.0
    for s_power in range(degree, -1, -1):
        s_term = t_term = 0.0
        for t_power in range(degree - s_power, -1, -1):
            s_term = s_term * t + distortion[0, s_power, t_power]
            t_term = t_term * t + distortion[1, s_power, t_power]
        for column in range(column_count):
            s_shifts[column] = s_shifts[column] * s_values[column] + s_term
            t_shifts[column] = t_shifts[column] * s_values[column] + t_term
    for axis in range(3):
        s_axis, t_axis, offsets = model.axes[0, axis], model.axes[1, axis], rays[3 + axis]
        for column in range(column_count):
            offsets[column] = (s_values[column] + s_shifts[column]) * s_axis + (
                t + t_shifts[column]
            ) * t_axis
    for axis in range(3):
        origin, depth_axis = model.origin[axis], model.axes[2, axis]
        starts, directions = rays[axis], rays[3 + axis]
        if model.is_orthographic:
            for column in range(column_count):
                starts[column], directions[column] = origin + directions[column], depth_axis
        else:
            for column in range(column_count):
                starts[column], directions[column] = origin, depth_axis + directions[column]


@jit_helper
def compute_ray_point(rays: np.ndarray, column: int, depth: float) -> Vector:
    """Return the point at `depth` on one of the `rays` of `fill_row_rays`."""
    return (
        rays[0, column] + depth * rays[3, column],
        rays[1, column] + depth * rays[4, column],
        rays[2, column] + depth * rays[5, column],
    )
