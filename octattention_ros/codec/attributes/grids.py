"""Arranges the points of a cloud in a grid, so that each attribute channel becomes a plane."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from octattention_ros.codec.planes.layout import PlaneLayout, create_layout, lay_out_range_image
from octattention_ros.codec.point_masks import find_unassigned_points
from octattention_ros.codec.range_image.image import (
    NEIGHBOUR_ROW_OFFSETS,
    ROW_GROUP_PATTERN,
    RangeImage,
)
from octattention_ros.jit import jit_loop
from octattention_ros.models.plane_features import MAX_VALUE

_RANGE_STEP, _CELL_SIZE = 0.04, -10  # metres, and 2·log₂ of that
_SEQUENCE_WIDTH = 4096


@dataclass(frozen=True)
class AttributeGrid:
    """A plane has the shape of `ranges`, and holds -1 in each cell that has no point."""

    point_indices: np.ndarray  # (rows, columns) int32; -1 where a cell has no point
    column_shifts: np.ndarray  # (rows,) int64 index in a plane of each row's column 0
    ranges: np.ndarray  # int32 range bins; 0 without a return
    layout: PlaneLayout
    point_count: int

    @cached_property
    def unassigned_indices(self) -> np.ndarray:
        """The ascending indices of the points that have no cell."""
        return find_unassigned_points(self.point_indices, self.point_count)

    @cached_property
    def absent_plane(self) -> np.ndarray:
        """A plane in which no cell exists."""
        return np.full(self.ranges.shape, -1, np.int32)

    def gather_plane(self, values: np.ndarray) -> np.ndarray:
        """Return the plane of the (n,) int64 `values`."""
        plane = self.absent_plane.copy()
        _gather_cells(self.point_indices, self.column_shifts, values, plane)
        return plane

    def create_zero_plane(self) -> np.ndarray:
        """Return the plane in which each point has the value 0."""
        return self._zero_plane.copy()

    @cached_property
    def _zero_plane(self) -> np.ndarray:
        return self.gather_plane(np.zeros(1, np.int64))

    def scatter_plane(self, plane: np.ndarray, unassigned_values: np.ndarray) -> np.ndarray:
        """Invert `gather_plane`, given the values of the points without a cell."""
        values = np.empty(self.point_count + 1, np.int64)
        _scatter_cells(self.point_indices, self.column_shifts, plane, values)
        values[self.unassigned_indices] = unassigned_values
        return values[:-1]


@jit_loop
def _gather_cells(
    point_indices: np.ndarray, column_shifts: np.ndarray, values: np.ndarray, plane: np.ndarray
) -> None:
    """An index past the end of `values` reads its last element."""
    last_index = np.uint32(len(values) - 1)
    for row, row_indices in enumerate(point_indices):
        cells = plane[row, column_shifts[row] :]
        for column in range(len(row_indices)):
            index = row_indices[column]
            cells[column] = values[min(np.uint32(index), last_index)] | index >> 31


@jit_loop
def _scatter_cells(
    point_indices: np.ndarray, column_shifts: np.ndarray, plane: np.ndarray, values: np.ndarray
) -> None:
    """The last element of `values` absorbs the cells without a point."""
    last_index = np.uint32(len(values) - 1)
    for row, row_indices in enumerate(point_indices):
        cells = plane[row, column_shifts[row] :]
        for column in range(len(row_indices)):
            values[min(np.uint32(row_indices[column]), last_index)] = cells[column]


def shift_rows(range_image: RangeImage, cells: np.ndarray) -> np.ndarray:
    """Return (rows, columns) `cells` at their positions in `range_image`, with -1 elsewhere."""
    plane = np.full(range_image.ranges.shape, -1, np.int32)
    for row_view, row in zip(
        range_image._replace(ranges=plane).get_row_views(), cells, strict=True
    ):
        row_view[:] = row
    return plane


def create_range_image_grid(
    range_image: RangeImage, cell_point_indices: np.ndarray, point_count: int
) -> AttributeGrid:
    """`cell_point_indices` is (rows, columns), with -1 for a cell without a point."""
    point_indices = np.ascontiguousarray(cell_point_indices, np.int32)
    layout = lay_out_range_image(range_image)
    return AttributeGrid(
        point_indices, range_image.column_shifts, range_image.ranges, layout, point_count
    )


def create_sequence_grid(
    point_indices: np.ndarray, distances: np.ndarray, scan_period: int
) -> AttributeGrid:
    """Wrap a sequence of points, with their `distances` in metres, after each `scan_period`.

    Rows run along the longer axis. With a `scan_period` of 1, they are no context for each other.
    """
    period = scan_period if scan_period > 1 else min(_SEQUENCE_WIDTH, len(point_indices))
    line_count = -(-len(point_indices) // period)

    def wrap_sequence(values: np.ndarray) -> np.ndarray:
        cells = np.full(line_count * period, -1, np.int32)
        cells[: len(values)] = values
        lines = cells.reshape(line_count, period)
        return (
            np.ascontiguousarray(lines.T) if scan_period > 1 and line_count > 2 * period else lines
        )

    # A corrupt frame can give NaN distances, which `fmin` replaces.
    bins = np.fmin(distances / np.float32(_RANGE_STEP) + np.float32(0.5), MAX_VALUE)
    ranges = wrap_sequence(bins.astype(np.int32))
    row_count, width = ranges.shape
    neighbours = np.arange(row_count)[:, None] + NEIGHBOUR_ROW_OFFSETS
    neighbours[(neighbours < 0) | (neighbours >= row_count) | (scan_period == 1)] = row_count
    groups = np.resize(ROW_GROUP_PATTERN, row_count + 1) * (scan_period > 1)
    layout = create_layout(width, np.zeros(row_count, np.int64), neighbours, groups, 0, _CELL_SIZE)
    shifts = np.zeros(row_count, np.int64)
    return AttributeGrid(wrap_sequence(point_indices), shifts, ranges, layout, len(point_indices))
