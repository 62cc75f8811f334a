"""Entropy-codes the tiles of a slice. The same kernel encodes and decodes.

Levels go from coarse to fine, rows in the slice's order, and tiles from left to right. A tile with
no positive neighbour in its row is preceded by a skip flag, which is set if it holds only zeros.
"""

import numpy as np

from octattention_ros.backends.cpu.plane_network import (
    CpuPlaneNetwork,
    LineContext,
    PredictedMixtures,
    TilePosition,
    Workspace,
    count_tiles,
    create_workspace,
    fill_lines,
    get_architecture,
    get_level_columns,
    locate_line_in_kernel,
    predict_tile,
    sum_row_statistics,
)
from octattention_ros.codec.entropy import rans
from octattention_ros.codec.entropy.mixture_coding import MixtureCoder
from octattention_ros.codec.entropy.rans import TOTAL_FREQUENCY, RansCoder
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.lanes import LANE_COUNT, LaneOperations, Lanes, trace_lanes
from octattention_ros.models.plane_features import CURRENT_ROW
from octattention_ros.models.plane_slice import PlaneSlice

# Bits of `_classify_tile`.
_HAS_CELL, _HAS_POSITIVE_NEIGHBOUR, _HAS_POSITIVE_VALUE = 1, 2, 4
_SKIP_RATE_BITS = 4
_MIN_SKIP_FREQUENCY = 64
_LAST_FLAG, _LAST_LEVEL = 2, 3  # in a skip state


def create_skip_state() -> np.ndarray:
    """Return the frequency of a skip after each value of the flag, the last flag and its level."""
    return np.array([TOTAL_FREQUENCY // 2] * 2 + [0, 0], np.int64)


@trace_lanes
def _classify_tile(
    ops: LaneOperations, plane_slice: PlaneSlice, workspace: Workspace, position: TilePosition
) -> Lanes:
    """Return the _HAS_* bits. In a decoder, _HAS_POSITIVE_VALUE is never set."""
    context = LineContext(plane_slice, workspace.lines, position)
    values = context.load_current(0, CURRENT_ROW)
    neighbours = ops.maximum(*(context.load_coarse(0, CURRENT_ROW, offset) for offset in (0, 1)))
    has_cell, has_neighbour, has_value = (
        ops.minimum(ops.pack_mask(mask), 1)
        for mask in (values >= 0.0, neighbours > 0.0, values > 0.0)
    )
    return has_cell | has_neighbour << 1 | has_value << 2


@trace_lanes
def _code_skip_flag(
    ops: LaneOperations, coder: RansCoder, skip_frequency: Lanes, is_skipped: Lanes
) -> Lanes:
    """Code the flag in lane 0 and return it. A decoder ignores `is_skipped`."""
    is_first_lane = ops.broadcast(range(LANE_COUNT)) == 0

    def get_interval(flag: Lanes) -> tuple[Lanes, Lanes]:
        start = ops.where(is_first_lane, ops.where(flag > 0, 0, skip_frequency), 0)
        end = ops.where(flag > 0, skip_frequency, TOTAL_FREQUENCY)
        return start, ops.where(is_first_lane, end, TOTAL_FREQUENCY)

    def encode_flag() -> list[Lanes]:
        rans.record_intervals(coder, *get_interval(is_skipped))
        return [is_skipped]

    def decode_flag() -> list[Lanes]:
        flag = ops.where(
            ops.get_lane(rans.peek_slots(coder), 0) < skip_frequency, 1, is_skipped * 0
        )
        rans.advance_decoder(ops, coder, *get_interval(flag))
        return [flag]

    return ops.branch(rans.is_encoder(coder), encode_flag, decode_flag)[0]


@trace_lanes
def _code_tile(
    ops: LaneOperations,
    network: CpuPlaneNetwork | PredictedMixtures,
    plane_slice: PlaneSlice,
    workspace: Workspace,
    position: TilePosition,
    coder: RansCoder,
) -> None:
    """Encode the tile's cells in `workspace.lines`, or decode them into it."""
    mixture, base = predict_tile(ops, network, plane_slice, workspace, position)
    tile_start = LineContext(plane_slice, workspace.lines, position).locate_tile(1, CURRENT_ROW)
    values, bin_edges = ops.to_int(workspace.lines.load(tile_start)), plane_slice.bin_edges
    is_present = values >= 0
    centres = ops.minimum(ops.to_int(base + 0.5), plane_slice.max_value)

    def locate_bins(values: Lanes) -> Lanes:
        uniform_edges = ops.to_float(values) - 0.5
        if isinstance(network, CpuPlaneNetwork):
            network_name = get_architecture(network.architecture_tag).network_name
            if network_name.startswith("range"):
                return uniform_edges
        has_table = bin_edges.shape[0] > 0
        return ops.branch(has_table, lambda: [bin_edges.gather(values)], lambda: [uniform_edges])[0]

    mixture_coder = MixtureCoder(ops, coder, mixture, plane_slice.max_value, locate_bins)

    def encode_values() -> list[Lanes]:
        mixture_coder.code(values, is_present, centres)
        return []

    def decode_values() -> list[Lanes]:
        decoded = ops.where(is_present, mixture_coder.code(None, is_present, centres), -1)
        workspace.lines.store(tile_start, ops.to_float(decoded))
        return []

    ops.branch(rans.is_encoder(coder), encode_values, decode_values)


@jit_helper
def _store_level(plane_slice: PlaneSlice, level: int, tile_count: int, lines: np.ndarray) -> None:
    """Copy the decoded cells of `level` from `lines` into the first plane."""
    (first_column, stride), plane = get_level_columns(level), plane_slice.planes[0]
    for row_index, row in enumerate(plane_slice.rows):
        line = lines[locate_line_in_kernel(plane_slice, tile_count, 1, row_index) :]
        target = plane[row, first_column:]
        for index in range(-(len(target) // -stride)):
            target[np.uint64(stride * index)] = np.int32(line[np.uint64(index)])


@jit_helper
def _code_level(
    network: CpuPlaneNetwork | PredictedMixtures,
    plane_slice: PlaneSlice,
    workspace: Workspace,
    level: int,
    first_tile: int,
    coder: RansCoder,
    skip_state: np.ndarray,
) -> None:
    tile_count = count_tiles(plane_slice.planes[0].shape[1], level)
    was_skipped = skip_state[_LAST_FLAG] if skip_state[_LAST_LEVEL] == level else 0
    fill_lines(plane_slice, level, tile_count, workspace.lines)
    for row_index in range(len(plane_slice.rows)):
        row_start = TilePosition(level, tile_count, row_index, 0, first_tile)
        sum_row_statistics(network, plane_slice, workspace, row_start)
        for tile_index in range(tile_count):
            position = TilePosition(level, tile_count, row_index, tile_index, first_tile)
            tile_class = _classify_tile(plane_slice, workspace, position)
            if not tile_class & _HAS_CELL:
                continue
            if not tile_class & _HAS_POSITIVE_NEIGHBOUR:
                frequency = skip_state[was_skipped]
                is_skipped = _code_skip_flag(coder, frequency, np.int64(tile_class == _HAS_CELL))
                target = (
                    TOTAL_FREQUENCY - _MIN_SKIP_FREQUENCY if is_skipped else _MIN_SKIP_FREQUENCY
                )
                skip_state[was_skipped] += (target - frequency) >> _SKIP_RATE_BITS
                was_skipped = is_skipped
                if is_skipped:
                    continue
            _code_tile(network, plane_slice, workspace, position, coder)
    skip_state[_LAST_FLAG], skip_state[_LAST_LEVEL] = was_skipped, level
    if not len(coder.intervals):
        _store_level(plane_slice, level, tile_count, workspace.lines)


@jit_kernel
def code_levels(
    network: CpuPlaneNetwork | PredictedMixtures,
    plane_slice: PlaneSlice,
    first_level: int,
    end_level: int,
    coder: RansCoder,
    skip_state: np.ndarray,
) -> np.ndarray:
    """Code these levels, and return the coder's cursor after each."""
    workspace, first_tile = create_workspace(plane_slice), np.int64(0)
    level_ends = np.empty(end_level - first_level, np.int64)
    for level in range(first_level, end_level):
        _code_level(network, plane_slice, workspace, level, first_tile, coder, skip_state)
        level_ends[level - first_level] = coder.cursor[0]
        first_tile += len(plane_slice.rows) * count_tiles(plane_slice.planes[0].shape[1], level)
    return level_ends
