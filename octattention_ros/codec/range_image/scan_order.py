"""The attribute scan order of a range image: row by row, from the highest elevation down."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.image import RangeImage
from octattention_ros.codec.scan_orders import ScanOrder
from octattention_ros.jit import jit_kernel


class _RowLayout(NamedTuple):
    """(rows,) arrays."""

    row_order: np.ndarray  # row indices in scan order
    above_rows: np.ndarray  # the neighbour above each row; `rows` for none
    column_shifts: np.ndarray


def create_range_image_scan_order(
    range_image: RangeImage, cell_point_indices: np.ndarray, range_step: float, point_count: int
) -> ScanOrder:
    """Return the order of all `point_count` points. Those without a cell come last.

    `cell_point_indices` is (rows, columns), with -1 for an empty cell. `range_step` is in metres.
    """
    row_order = np.lexsort((-range_image.elevations, range_image.echo_indices))
    above_rows = range_image.neighbour_rows[:, 0].copy()
    layout = _RowLayout(row_order, above_rows, range_image.column_shifts)
    return _scan_cells(cell_point_indices, range_image.ranges, layout, range_step, point_count)


@jit_kernel
def _scan_cells(
    cell_point_indices: np.ndarray,
    ranges: np.ndarray,
    layout: _RowLayout,
    range_step: float,
    point_count: int,
) -> ScanOrder:
    row_count, column_count = cell_point_indices.shape
    indices, distances = np.empty((4, point_count), np.int32), np.zeros(point_count, np.float32)
    scan = ScanOrder(indices[0], indices[1], indices[2], indices[3], distances)
    # For each cell, the scan position of the last point at or before it in its row.
    last_positions = np.full((row_count + 1, ranges.shape[1]), -1, np.int32)
    has_cell, position = np.zeros(point_count, np.bool_), 0
    for row in layout.row_order:
        shift, last_position = layout.column_shifts[row], -1
        above_positions = last_positions[layout.above_rows[row], shift:]
        row_positions, range_bins = last_positions[row, shift:], ranges[row, shift:]
        for column in range(column_count):
            point_index = cell_point_indices[row, column]
            if point_index >= 0:
                index, above_position = np.uint32(position), above_positions[column]
                has_cell[np.uint32(point_index)] = True
                scan.point_indices[index] = point_index
                scan.rows[index], scan.columns[index] = row, column
                scan.above_indices[index] = (
                    above_position if above_position >= 0 else max(position - 1, 0)
                )
                scan.distances[index] = max(range_bins[column], 0) * range_step
                last_position, position = position, position + 1
            row_positions[column] = last_position
    for point_index in np.flatnonzero(~has_cell):
        scan.point_indices[position] = point_index
        scan.above_indices[position] = max(position - 1, 0)
        scan.rows[position], scan.columns[position] = row_count, column_count
        position += 1
    return scan
