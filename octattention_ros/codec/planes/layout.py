"""How the rows of a plane relate to each other, and how they are divided into slices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.image import RangeImage, compute_azimuth_step
from octattention_ros.models.plane_features import MAX_VALUE
from octattention_ros.models.plane_slice import PlaneSlice

DEFAULT_RANGE = 256  # range bins
_NO_BIN_EDGES = np.empty(0, np.float32)
_ANGLE_UNIT = 2.0**-20  # radians
_MIN_SPLIT_CELL_COUNT = 48_000
_MAX_SLICE_CELL_COUNT = 1 << 17


class SliceRows(NamedTuple):
    """The entries of `PlaneSlice` with these names."""

    rows: np.ndarray
    groups: np.ndarray
    context_rows: np.ndarray
    row_parameters: np.ndarray


class PlaneLayout(NamedTuple):
    """The slices of all planes of one shape. It never depends on the thread count."""

    slices: list[SliceRows]

    def bind_planes(
        self,
        planes: Sequence[np.ndarray],
        default_value: int = DEFAULT_RANGE,
        max_value: int = MAX_VALUE,
        bin_edges: np.ndarray = _NO_BIN_EDGES,
    ) -> list[PlaneSlice]:
        bound_slices = []
        for rows, groups, context_rows, row_parameters in self.slices:
            row_parameters = row_parameters.copy()
            row_parameters[:, -1] = default_value
            entries = rows, groups, context_rows, row_parameters, max_value, bin_edges
            bound_slices.append(PlaneSlice(tuple(planes), *entries))
        return bound_slices


def create_layout(
    width: int,
    elevations: np.ndarray,
    neighbours: np.ndarray,
    groups: np.ndarray,
    column_pitch: int,
    cell_size: int,
) -> PlaneLayout:
    """Cut the rows into bands of elevation. The arguments are those of a `RangeImage`."""
    row_count = len(elevations)
    cell_count = row_count * width
    slice_count = 2 * -(-cell_count // (2 * _MAX_SLICE_CELL_COUNT))
    slice_count = min(slice_count if cell_count >= _MIN_SPLIT_CELL_COUNT else 1, row_count)
    slice_indices = np.full(row_count + 1, -1)
    slice_indices[np.argsort(-elevations, kind="stable")] = (
        np.arange(row_count) * slice_count // row_count
    )
    is_in_slice = slice_indices[neighbours] == slice_indices[:-1, None]
    is_context = (groups[neighbours] < groups[:-1, None]) & is_in_slice
    candidates = np.where(is_context, neighbours, row_count)
    coded_rows = np.where(is_context[:, :2], candidates[:, :2], candidates[:, 2:])
    context_rows = np.column_stack(
        [np.arange(row_count), coded_rows, np.where(is_in_slice, neighbours, row_count)]
    )

    row_parameters = np.zeros((row_count, 5), np.float32)
    row_parameters[:, 0] = elevations * _ANGLE_UNIT
    row_spacings = np.abs(elevations - elevations.take(coded_rows[:, 0], mode="clip"))
    row_parameters[:, 1] = row_spacings * _ANGLE_UNIT * (coded_rows[:, 0] < row_count)
    row_parameters[:, 2:4] = abs(column_pitch) * _ANGLE_UNIT, min(max(cell_size, -40), 20)

    order = np.lexsort((groups[:-1], slice_indices[:-1]))
    slices, local_indices = [], np.empty(row_count + 1, np.int64)
    for rows in np.split(order, np.cumsum(np.bincount(slice_indices[:-1]))[:-1]):
        local_indices[rows], local_indices[-1] = np.arange(len(rows)), len(rows)
        slices.append(
            SliceRows(rows, groups[rows], local_indices[context_rows[rows]], row_parameters[rows])
        )
    return PlaneLayout(slices)


def lay_out_range_image(range_image: RangeImage) -> PlaneLayout:
    return create_layout(
        range_image.ranges.shape[1],
        range_image.elevations,
        range_image.neighbour_rows,
        range_image.row_groups,
        compute_azimuth_step(range_image.azimuths),
        range_image.cell_size,
    )
