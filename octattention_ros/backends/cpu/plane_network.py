"""The plane networks on the CPU: `models.plane_features` and `plane_network`, traced into kernels.

A level's cells lie midway between those of the levels before. For each level the two kinds are
copied into separate rows, the lines, so that every neighbour of a tile is one contiguous load.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.backends.cpu.dense_layers import (
    SCRATCH_SIZE,
    PackedLayers,
    pack_layers,
    run_layers,
)
from octattention_ros.jit import jit_helper, jit_inline
from octattention_ros.lanes import (
    LANE_COUNT,
    Buffer,
    KernelArray,
    KernelInteger,
    LaneOperations,
    Lanes,
    trace_lanes,
)
from octattention_ros.models import plane_network
from octattention_ros.models.plane_features import (
    ROW_ROLE_COUNT,
    STATISTIC_COUNT,
    CellContext,
    RowParameters,
    compute_statistics,
)
from octattention_ros.models.plane_network import (
    ARCHITECTURES,
    GROUP_COUNT,
    LEVEL_COUNT,
    Mixture,
    PlaneArchitecture,
    compute_mixture,
    extract_network_context,
    split_sequence,
)
from octattention_ros.models.plane_slice import PlaneSlice
from octattention_ros.simd import allocate_aligned

_LINE_MARGIN = LANE_COUNT  # absent cells before and after each line


class CpuPlaneNetwork(NamedTuple):
    # Its length less one is the index in ARCHITECTURES. That is part of its numba type, so kernels
    # compile once for each architecture.
    architecture_tag: tuple[int, ...]
    layers: PackedLayers

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> "CpuPlaneNetwork":
        return cls(create_architecture_tag(int(tensors["architecture"][0])), pack_layers(tensors))


class PredictedMixtures(NamedTuple):
    """Distributions that another back end computed. Kernels take it in place of a network."""

    component_tag: tuple[int, ...]  # its length is the number of components
    # (tiles, 2 + 3 · components, LANE_COUNT) float32: the base, then `Mixture.list_parameters`
    parameters: KernelArray


def create_architecture_tag(architecture_index: int) -> tuple[int, ...]:
    return (0,) * (architecture_index + 1)


def get_architecture(architecture_tag: Any) -> PlaneArchitecture:
    return ARCHITECTURES[len(architecture_tag) - 1]


class Workspace(NamedTuple):
    lines: KernelArray  # float32: (planes, 2, rows + 1, line length), flattened; coarse cells first
    row_sums: KernelArray  # (STATISTIC_COUNT * LANE_COUNT,) int32
    scratch: KernelArray  # (SCRATCH_SIZE,) int32


class TilePosition(NamedTuple):
    level: KernelInteger
    tile_count: KernelInteger  # in each row of the level
    row_index: KernelInteger  # in the slice
    tile_index: KernelInteger
    first_tile: KernelInteger  # the index of the level's first tile in `PredictedMixtures`


get_level_columns = jit_helper(plane_network.get_level_columns)


@jit_helper
def count_tiles(width: int, level: int) -> int:
    """Return the number of tiles in each row of `level`, for planes of `width` columns."""
    first_column, stride = get_level_columns(level)
    return -((first_column - width) // (stride * LANE_COUNT))


@jit_inline
def create_workspace(plane_slice: PlaneSlice) -> Workspace:
    tile_count = plane_slice.planes[0].shape[1] // (2 * LANE_COUNT) + 1
    line_count = 2 * len(plane_slice.planes) * (len(plane_slice.rows) + 1)
    return Workspace(
        allocate_aligned(line_count * (tile_count * LANE_COUNT + 2 * _LINE_MARGIN), np.float32),
        allocate_aligned(STATISTIC_COUNT * LANE_COUNT, np.int32),
        allocate_aligned(SCRATCH_SIZE, np.int32),
    )


def locate_line(plane_slice: Any, tile_count: Any, line_set: Any, row_index: Any) -> Any:
    """Return the index of a line's first cell. `line_set` is 2·plane, plus 1 for current cells."""
    line_index = line_set * (plane_slice.rows.shape[0] + 1) + row_index
    return line_index * (tile_count * LANE_COUNT + 2 * _LINE_MARGIN) + _LINE_MARGIN


locate_line_in_kernel = jit_helper(locate_line)


@jit_helper
def fill_lines(plane_slice: PlaneSlice, level: int, tile_count: int, lines: np.ndarray) -> None:
    """Copy the cells of `level`, and of the levels before it, from the planes into `lines`."""
    (first_column, stride), row_count = get_level_columns(level), len(plane_slice.rows)
    for line_set in range(2 * len(plane_slice.planes)):
        plane, start = plane_slice.planes[line_set // 2], first_column * (line_set % 2)
        cell_count = -((start - plane.shape[1]) // stride) if level or line_set % 2 else 0
        for row_index in range(row_count + 1):
            line = lines[
                locate_line_in_kernel(plane_slice, tile_count, line_set, row_index) - _LINE_MARGIN :
            ]
            copied_count = cell_count if row_index < row_count else 0
            source = plane[plane_slice.rows[min(row_index, row_count - 1)], start:]
            for index in range(_LINE_MARGIN):
                line[np.uint64(index)] = -1
            if stride == 2:  # a constant stride vectorises, and this level is half of all cells
                for index in range(copied_count):
                    line[np.uint64(_LINE_MARGIN + index)] = source[np.uint64(2 * index)]
            else:
                for index in range(copied_count):
                    line[np.uint64(_LINE_MARGIN + index)] = source[np.uint64(stride * index)]
            for index in range(copied_count, tile_count * LANE_COUNT + _LINE_MARGIN):
                line[np.uint64(_LINE_MARGIN + index)] = -1


class LineContext:
    """A `TileContext` in traced code."""

    def __init__(self, plane_slice: PlaneSlice, lines: Buffer, position: TilePosition) -> None:
        self._slice, self._lines, self._position = plane_slice, lines, position
        first_index, context_rows = position.row_index * ROW_ROLE_COUNT, plane_slice.context_rows
        other_rows = (context_rows[first_index + role] for role in range(1, ROW_ROLE_COUNT))
        self._rows = position.row_index, *other_rows

    def locate_tile(self, line_set: int, row_role: int) -> Lanes:
        _, tile_count, _, tile_index, _ = self._position
        line_start = locate_line(self._slice, tile_count, line_set, self._rows[row_role])
        return line_start + tile_index * LANE_COUNT

    def load_coarse(self, plane_index: int, row_role: int, offset: int) -> Lanes:
        return self._lines.load(self.locate_tile(2 * plane_index, row_role) + offset)

    def load_current(self, plane_index: int, row_role: int, offset: int = 0) -> Lanes:
        return self._lines.load(self.locate_tile(2 * plane_index + 1, row_role) + offset)


@trace_lanes
def sum_row_statistics(
    ops: LaneOperations,
    network: CpuPlaneNetwork | PredictedMixtures,
    plane_slice: PlaneSlice,
    workspace: Workspace,
    position: TilePosition,
) -> None:
    """Set `workspace.row_sums` for the row of `position`, if `network` uses them."""
    if isinstance(network, PredictedMixtures):
        return
    architecture = get_architecture(network.architecture_tag)
    if not architecture.uses_row_statistics:
        return

    def add_tile(tile_index: Lanes, *sums: Lanes) -> list[Lanes]:
        context = LineContext(
            plane_slice, workspace.lines, position._replace(tile_index=tile_index)
        )
        terms = compute_statistics(ops, context, architecture.network_name)
        return [total + term for total, term in zip(sums, terms, strict=True)]

    sums = ops.run_loop(position.tile_count, [ops.broadcast(0)] * STATISTIC_COUNT, add_tile)
    for index, total in enumerate(sums):
        workspace.row_sums.store_row(index, ops.sum_lanes(total))


def _extract_tile_context(
    ops: LaneOperations,
    architecture: PlaneArchitecture,
    plane_slice: PlaneSlice,
    workspace: Workspace,
    position: TilePosition,
) -> CellContext:
    parameter_count = len(RowParameters._fields)
    first_parameter = position.row_index * parameter_count
    row = RowParameters(
        *(
            ops.broadcast(plane_slice.row_parameters[first_parameter + n])
            for n in range(parameter_count)
        )
    )
    column_count = ops.to_float(ops.broadcast(1 << (LEVEL_COUNT - 1 - position.level)))
    return extract_network_context(
        ops,
        LineContext(plane_slice, workspace.lines, position),
        architecture,
        row._replace(column_spacing=row.column_spacing * column_count),
        [workspace.row_sums.load_row(index) for index in range(STATISTIC_COUNT)],
        ops.to_float(ops.broadcast(position.tile_count * LANE_COUNT)),
    )


def _load_mixture(mixtures: PredictedMixtures, position: TilePosition) -> tuple[Mixture, Lanes]:
    component_count = len(mixtures.component_tag)
    tile = position.first_tile + position.row_index * position.tile_count + position.tile_index
    row_count = 2 + 3 * component_count
    base, zero_probability, *rows = (
        mixtures.parameters.load_row(tile * row_count + row) for row in range(row_count)
    )
    return Mixture(zero_probability, *map(list, split_sequence(rows, [component_count] * 3))), base


def predict_tile(
    ops: LaneOperations,
    network: CpuPlaneNetwork | PredictedMixtures,
    plane_slice: PlaneSlice,
    workspace: Workspace,
    position: TilePosition,
) -> tuple[Mixture, Lanes]:
    """Return the distribution of each cell of a tile, and its `CellContext.base`."""
    if isinstance(network, PredictedMixtures):
        return _load_mixture(network, position)
    architecture = get_architecture(network.architecture_tag)
    cell = _extract_tile_context(ops, architecture, plane_slice, workspace, position)
    outputs = run_layers(
        ops,
        network.layers,
        position.level * GROUP_COUNT + plane_slice.groups[position.row_index],
        [cell.features[name] for name in architecture.feature_names],
        sum(architecture.output_sizes),
        workspace.scratch,
    )
    candidates = [[cell.candidates[name] for name in head] for head in architecture.heads]
    parts = split_sequence(outputs, architecture.output_sizes)
    return compute_mixture(ops, parts, candidates, cell.base), cell.base
