"""Extracts the features of an octree whose occupancy is known, for training and for a device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from octattention_ros.backends.cpu.octree_network import (
    Tile,
    create_octree_workspace,
    get_octree_architecture,
    traverse_slice,
)
from octattention_ros.backends.cpu.octree_operations import OctreeOperations
from octattention_ros.jit import jit_kernel
from octattention_ros.lanes import LANE_COUNT, LaneOperations, Lanes, trace_lanes
from octattention_ros.models.octree_level import OctreeLevel
from octattention_ros.models.octree_network import (
    HEIGHT_CLASS_COUNT,
    OCTREE_ARCHITECTURES,
    TILE_LABEL_COUNT,
    split_occupancy,
)

_FEATURES_PER_WORD = 4


@trace_lanes
def _store_tiles(
    lane_ops: LaneOperations,
    architecture_tag: Any,
    level: Any,
    slice_index: Lanes,
    occupancy: Any,
    workspace: Any,
    output_indices: Any,
    tiles: Any,
) -> None:
    ops = OctreeOperations(lane_ops.builder)

    def store_tile(tile: Tile) -> Lanes:
        known = occupancy.gather(tile.node_indices)
        symbols = split_occupancy(tile.reflection.transform_occupancy(ops, known))
        height_class = ops.broadcast(ops.minimum(level.height, HEIGHT_CLASS_COUNT) - 1)
        is_coded = ops.where(ops.broadcast(range(LANE_COUNT)) < tile.lane_count, 1, 0)
        columns = [*symbols, height_class, is_coded, *tile.features]
        for row, first in enumerate(range(0, len(columns), _FEATURES_PER_WORD)):
            parts = enumerate(columns[first : first + _FEATURES_PER_WORD])
            word: Any = sum((column & 255) << 8 * index for index, column in parts)
            tiles.store_row(output_indices[tile.step] * tiles.shape[1] + row, word)
        return known

    traverse_slice(
        ops, get_octree_architecture(architecture_tag), level, slice_index, workspace, store_tile
    )


@jit_kernel
def _sample_slice(
    architecture_tag: Any,
    level: OctreeLevel,
    slice_index: int,
    occupancy: np.ndarray,
    output_indices: np.ndarray,
    tiles: np.ndarray,
) -> None:
    """Write the tile of each step to `tiles[output_indices[step]]`."""
    workspace = create_octree_workspace()
    _store_tiles(architecture_tag, level, slice_index, occupancy, workspace, output_indices, tiles)


def extract_slice_tiles(
    architecture_index: int,
    level: OctreeLevel,
    slice_index: int,
    occupancy: np.ndarray,
    select_tiles: Callable[[int], np.ndarray] | None = None,
) -> np.ndarray:
    """Return (tiles, words, LANE_COUNT) int32, and update `level` as coding the slice does.

    A lane's bytes are its TILE_LABEL_COUNT labels, then its features. `select_tiles` maps a tile
    count to a mask of the tiles to return. The last tile may have no coded lane.
    """
    tile_count = len(occupancy) // (len(level.statistics) * LANE_COUNT) + 1
    is_selected = select_tiles(tile_count) if select_tiles else np.ones(tile_count, bool)
    output_indices = is_selected.cumsum() * is_selected  # tile 0 is discarded
    byte_count = TILE_LABEL_COUNT + OCTREE_ARCHITECTURES[architecture_index].input_count
    tiles = np.zeros(
        (output_indices.max() + 1, byte_count // _FEATURES_PER_WORD, LANE_COUNT), "<i4"
    )
    tag = (0,) * (architecture_index + 1)
    _sample_slice(tag, level, slice_index, occupancy, output_indices, tiles)
    return tiles[1:]


def get_coded_mask(tiles: np.ndarray) -> np.ndarray:
    """Return the (tiles, LANE_COUNT) mask of the lanes of `tiles` that hold a node."""
    return tiles[:, 0] >> 24 > 0
