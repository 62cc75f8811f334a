"""Quantises, reconstructs and verifies the returns of a range image, one row at a time.

All intermediate arrays of a row fit in the cache, so the sweep is read from memory only once.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.companding import ErrorBound, compress_distances
from octattention_ros.codec.range_image.cell_states import (
    CELL_OFF_RAY,
    CELL_RETURN,
    CELL_ZERO_RANGE,
)
from octattention_ros.codec.range_image.image import MAX_RANGE_BIN
from octattention_ros.codec.range_image.projection import (
    MAX_POSITION_RESIDUAL,
    RESIDUAL_UNIT_PER_STEP,
    Reconstruction,
    gather_row_rays,
    project_row,
    reconstruct_row,
    store_coordinates,
)
from octattention_ros.codec.reconstruction import mask_points_within_bound
from octattention_ros.jit import jit_helper, jit_inline, jit_kernel


class QuantisedRows(NamedTuple):
    """The cells of a range image, and (capacity,) arrays that list its points row by row."""

    cell_states: np.ndarray  # (rows, columns) CELL_RETURN marks the cells to quantise
    ranges: np.ndarray  # as in `RangeImage`
    column_shifts: np.ndarray
    point_indices: np.ndarray  # int32
    range_bins: np.ndarray  # int32
    residuals: np.ndarray  # (capacity, 3) int16


@jit_kernel
def quantise_rows(
    reconstruction: Reconstruction,
    cell_point_indices: np.ndarray,
    xyz: np.ndarray,
    target_error: float,
    bound: ErrorBound,
    rows: QuantisedRows,
) -> int:
    """Fill `rows` and the output of `reconstruction` from the (3, points) `xyz`; return the count.

    Residuals keep points within `target_error`. One that still exceeds `bound` gets CELL_OFF_RAY.
    """
    sensor_model, directions = reconstruction.sensor_model, reconstruction.directions
    column_buffer, count = np.empty(cell_point_indices.shape[1] + 1, np.int32), 0
    for row in range(len(cell_point_indices)):
        states = rows.cell_states[row]
        columns = column_buffer[: _list_return_columns(states, column_buffer)]
        point_indices = rows.point_indices[count : count + len(columns)]
        row_xyz = _gather_points(xyz, cell_point_indices[row], columns, point_indices)
        rays = gather_row_rays(sensor_model, directions, row, columns)
        ray_coordinates = project_row(sensor_model, rays, row_xyz)
        compress_distances(ray_coordinates[0], reconstruction.companding_threshold)
        range_bins, residuals = quantise_ray_coordinates(
            ray_coordinates, reconstruction.range_step, target_error
        )
        decoded_xyz = reconstruct_row(reconstruction, rays, range_bins, residuals)
        is_on_ray = mask_points_within_bound(decoded_xyz, row_xyz, bound[0], bound[1])

        ranges, kept_count = rows.ranges[row, rows.column_shifts[row] :], 0
        for index in range(len(columns)):
            column, range_bin = np.uint32(columns[index]), range_bins[index]
            if is_on_ray[index] and range_bin >= 0:
                ranges[column] = range_bin
                if range_bin == 0:
                    states[column] = CELL_ZERO_RANGE
                if kept_count != index:
                    point_indices[kept_count] = point_indices[index]
                    range_bins[kept_count] = range_bin
                    for axis in range(3):
                        decoded_xyz[axis, kept_count] = decoded_xyz[axis, index]
                        residuals[kept_count, axis] = residuals[index, axis]
                kept_count += 1
            else:
                states[column] = CELL_OFF_RAY
        _copy_values(range_bins, rows.range_bins[count:], kept_count)
        _copy_values(residuals.reshape(-1), rows.residuals.reshape(-1)[3 * count :], 3 * kept_count)
        store_coordinates(reconstruction, decoded_xyz, count, kept_count)
        count += kept_count
    return count


@jit_helper
def _list_return_columns(states: np.ndarray, columns: np.ndarray) -> int:
    count = 0
    for column in range(len(states)):
        columns[np.uint64(count)] = column
        count += states[column] == CELL_RETURN
    return count


@jit_inline
def _gather_points(
    xyz: np.ndarray, cell_point_indices: np.ndarray, columns: np.ndarray, point_indices: np.ndarray
) -> np.ndarray:
    """Return the (3, n) points in the (n,) `columns` of a row, and write their `point_indices`."""
    row_xyz = np.empty((3, len(columns)))
    for index in range(len(columns)):
        point_indices[index] = point_index = np.uint32(
            cell_point_indices[np.uint32(columns[index])]
        )
        for axis in range(3):
            row_xyz[axis, index] = xyz[axis, point_index]
    return row_xyz


@jit_helper
def _copy_values(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@jit_kernel
def quantise_ray_coordinates(
    ray_coordinates: np.ndarray, step: float, max_error: float
) -> tuple[np.ndarray, np.ndarray]:
    """Quantise the (3, n) radial, lateral and vertical coordinates, in metres.

    Return the (n,) range bins, with -1 for a point that is out of range, and the (n, 3) position
    residuals. A residual is 0 unless the point needs it to stay within `max_error`.
    """
    point_count, unit = ray_coordinates.shape[1], RESIDUAL_UNIT_PER_STEP * step
    range_bins, residuals = np.empty(point_count, np.int32), np.zeros((point_count, 3), np.int16)
    needs_residual, squared_bound = np.empty(point_count, np.bool_), max_error * max_error
    radials, laterals, verticals = ray_coordinates[0], ray_coordinates[1], ray_coordinates[2]
    for index in range(point_count):  # without branches, so that it vectorises
        range_bin, lateral, vertical = (
            np.rint(radials[index] / step),
            laterals[index],
            verticals[index],
        )
        is_in_range = (range_bin >= 0) & (range_bin <= MAX_RANGE_BIN)
        is_in_range &= abs(lateral) + abs(vertical) < MAX_POSITION_RESIDUAL * unit
        radial = radials[index] - range_bin * step
        range_bins[index] = range_bin if is_in_range else -1.0
        squared_error = radial * radial + lateral * lateral + vertical * vertical
        needs_residual[index] = is_in_range & (squared_error >= squared_bound)
    for index in range(point_count):
        if not needs_residual[index]:
            continue
        radial = radials[index] - range_bins[index] * step
        lateral, vertical = laterals[index], verticals[index]
        radial_residual = min(max(np.rint(3 * radial / step), -1), 1)  # in thirds of a step
        remainder = radial - radial_residual * step / 3
        if remainder * remainder + lateral * lateral + vertical * vertical >= squared_bound:
            residuals[index, 1] = np.rint(lateral / unit)
            residuals[index, 2] = np.rint(vertical / unit)
            lateral = lateral - residuals[index, 1] * unit
            vertical = vertical - residuals[index, 2] * unit
        if radial * radial + lateral * lateral + vertical * vertical >= squared_bound:
            residuals[index, 0] = radial_residual
    return range_bins, residuals
