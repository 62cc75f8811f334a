"""Describes tiles by the addresses of their cells, so that one tensor program serves any plane."""

from typing import NamedTuple

import numpy as np

from octattention_ros.models.plane_features import ROW_ROLE_COUNT, RowParameters
from octattention_ros.models.plane_network import (
    GROUP_COUNT,
    LEVEL_COUNT,
    TILE_SIZE,
    get_level_columns,
)
from octattention_ros.models.plane_slice import PlaneSlice

# The int32 columns of a tile table. A line is the cells of one row in one level.
ROW_STARTS = slice(0, ROW_ROLE_COUNT)  # the address of each role's row; negative for none
FLOATS = slice(ROW_STARTS.stop, ROW_STARTS.stop + len(RowParameters._fields) + 1)
WIDTH, STRIDE, FIRST_COLUMN, TILE_INDEX, CLASS, COLUMN_COUNT = range(FLOATS.stop, FLOATS.stop + 6)


class TileTable(NamedTuple):
    """All tiles of a slice, in coding order. Addresses index `gather_slice_cells`."""

    entries: np.ndarray  # (tiles, COLUMN_COUNT) int32; FLOATS: `RowParameters`, cells in the line
    line_starts: np.ndarray  # (LEVEL_COUNT · rows + 1,) index of each line's first tile


def gather_slice_cells(plane_slice: PlaneSlice) -> np.ndarray:
    """Return the (planes, rows · width) int32 cells of the slice."""
    return np.stack([plane[plane_slice.rows].ravel() for plane in plane_slice.planes])


def create_tile_table(plane_slice: PlaneSlice) -> TileTable:
    row_count, width = len(plane_slice.rows), plane_slice.planes[0].shape[1]
    levels = np.arange(LEVEL_COUNT)[:, None]
    first_columns, strides = np.array(list(map(get_level_columns, range(LEVEL_COUNT)))).T[..., None]
    tile_counts = -((first_columns - width) // (strides * TILE_SIZE))

    floats = np.empty((LEVEL_COUNT, row_count, FLOATS.stop - FLOATS.start), np.float32)
    floats[..., :-1], floats[..., -1] = plane_slice.row_parameters, tile_counts * TILE_SIZE
    floats[..., RowParameters._fields.index("column_spacing")] *= 1 << (LEVEL_COUNT - 1 - levels)
    lines = np.empty((LEVEL_COUNT, row_count, COLUMN_COUNT), np.int32)
    context_rows = plane_slice.context_rows
    lines[..., ROW_STARTS] = np.where(context_rows < row_count, context_rows * width, -1)
    lines[..., FLOATS], lines[..., CLASS] = floats.view(np.int32), levels * GROUP_COUNT
    lines[..., CLASS] += plane_slice.groups
    lines[..., WIDTH], lines[..., STRIDE], lines[..., FIRST_COLUMN] = width, strides, first_columns

    line_sizes = tile_counts.repeat(row_count)
    line_starts = np.concatenate([[0], line_sizes.cumsum()])
    entries = lines.reshape(-1, COLUMN_COUNT).repeat(line_sizes, axis=0)
    entries[:, TILE_INDEX] = np.arange(len(entries)) - line_starts[:-1].repeat(line_sizes)
    return TileTable(entries, line_starts)


def split_whole_lines(entries: np.ndarray, max_tile_count: int) -> list[slice]:
    """Cut `entries` into ranges of whole lines. Only a single line exceeds `max_tile_count`."""
    ranges, start = [], 0
    line_ends = np.append(np.flatnonzero(entries[1:, TILE_INDEX] == 0) + 1, len(entries))
    while start < len(entries):
        first, last = line_ends.searchsorted([start, start + max_tile_count], "right")
        ranges.append(slice(start, start := int(line_ends[max(last - 1, first)])))
    return ranges
