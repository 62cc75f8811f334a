"""The breadth-first octree traversal that encoding, decoding and training share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from octattention_ros.codec.entropy.context_quantisation import quantise_log_size
from octattention_ros.codec.format1.octree_intra_contexts import (
    OctreeLevel,
    compute_node_radii,
    compute_sensor_position,
)
from octattention_ros.codec.format1.octree_neighbours import find_neighbours
from octattention_ros.codec.octree.construction import compute_child_offsets, expand_children
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.architecture import NEIGHBOUR_COUNT
from octattention_ros.stage_timers import time_stage

# A level is split into independently coded tiles, so that several threads can decode it.
_MIN_SPLIT_NODE_COUNT = 1024
_MAX_TILE_NODES = 16384


def _compute_tile_size(node_count: int) -> int:
    """Return the size of each tile but the last. It is independent of the thread count."""
    tile_count = (
        1 if node_count < _MIN_SPLIT_NODE_COUNT else 2 * -(-node_count // (2 * _MAX_TILE_NODES))
    )
    return -(-node_count // tile_count)


def split_into_spans(node_count: int, span_size: int) -> list[tuple[int, int]]:
    """Split 0..`node_count` into (start, stop) ranges of at most `span_size`."""
    return [
        (start, min(start + span_size, node_count)) for start in range(0, node_count, span_size)
    ]


def traverse_levels(
    parameters: OctreeParameters,
    max_node_count: int,
    fill_occupancy: Callable[[OctreeLevel], None],
    thread_pool: ThreadPool,
    stop_height: int = 0,
) -> np.ndarray:
    """Call `fill_occupancy` on each level from the root down; it must set `level.occupancy`.

    Return the (3, n) cells `stop_height` levels above the leaves. Raise ValueError if a level has
    more than `max_node_count` nodes.
    """
    cells, parent_count = np.zeros((1, 3), np.int32), 1
    ancestor_occupancy = np.zeros(1, np.uint16)
    neighbours = np.zeros((1, NEIGHBOUR_COUNT), np.int32)
    for height in range(parameters.depth, stop_height, -1):
        sensor_position = compute_sensor_position(parameters.sensor_cell, height)
        level = OctreeLevel(
            cells=cells,
            ancestor_occupancy=ancestor_occupancy,
            radii=compute_node_radii(cells, sensor_position),
            neighbours=neighbours,
            occupancy=np.zeros(len(cells), np.uint8),
            sensor_position=sensor_position,
            height=height,
            cell_size=quantise_log_size(parameters.step) + 2 * height,
            branching=(len(cells) ** 8 // parent_count**8).bit_length() - 1,
            tile_size=_compute_tile_size(len(cells)),
        )
        fill_occupancy(level)

        child_offsets = compute_child_offsets(level.occupancy)
        parent_count, child_count = len(cells), int(child_offsets[-1])
        if child_count > max_node_count:
            raise ValueError(
                f"octree level at height {height - 1}: node count must be in"
                f" 1..{max_node_count}, got {child_count}"
            )
        cells, parents = expand_children(cells, level.occupancy, child_count)
        if height > stop_height + 1:
            ancestor_occupancy = (ancestor_occupancy << 8 | level.occupancy).take(parents)
            neighbours = np.empty((child_count, NEIGHBOUR_COUNT), np.int32)
            find_in_span = partial(
                find_neighbours, cells, parents, level.neighbours, child_offsets, neighbours
            )
            with time_stage("contexts"):
                thread_pool.map(
                    find_in_span, split_into_spans(child_count, _compute_tile_size(child_count))
                )
    return cells.T
