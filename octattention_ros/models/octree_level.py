"""The input of an octree network: the nodes of one level, in Morton order, and their schedule.

A level is cut into slices, which are coded independently. A slice is cut into TILE_SIZE lanes of
consecutive nodes, and each step codes a tile: the next node of every lane.
"""

from typing import NamedTuple

import numpy as np

POSITION_BITS = 6  # positions are in 64ths of a node's side
NODE_SIDE = 1 << POSITION_BITS
RECORD_SIZE = 4
SENTINEL_POSITION = -(1 << 29)  # farther from every node than any other node is
_MIN_SPLIT_NODE_COUNT = 4096
_MAX_SLICE_NODE_COUNT = 65536


class NodeSet(NamedTuple):
    # (n + 1, RECORD_SIZE) int32: x, y and z of a node's centre, and its state word. The last record
    # is the sentinel, which pads lists of neighbours and has no children.
    records: np.ndarray
    # int32: the children of node i of the level above are child_offsets[i]..child_offsets[i + 1].
    child_offsets: np.ndarray


class OctreeLevel(NamedTuple):
    nodes: NodeSet  # a state word is 0 until its node is coded
    references: tuple[NodeSet, ...]  # of an inter frame: whole trees, breadth first
    parents: np.ndarray  # (n,) int32
    parent_neighbours: np.ndarray  # `neighbours` of the level above
    neighbours: np.ndarray  # (n, list size) int32, written while coding; no rows at height 1
    statistics: np.ndarray  # (slices, statistics, TILE_SIZE) int32, updated while coding
    sensor_cell: np.ndarray  # (3,) int32, in leaves
    height: int  # 1 where the children are leaves
    leaf_size: int  # floor(2·log₂ of a leaf's side in metres)


def count_slices(node_count: int) -> int:
    """Return the number of slices of a level. It never depends on the thread count."""
    if node_count < _MIN_SPLIT_NODE_COUNT:
        return 1
    return 2 * -(-node_count // (2 * _MAX_SLICE_NODE_COUNT))


def pack_state_word(occupancy: int, child_count: int, x: int, y: int, z: int) -> int:
    """Return a node's state word. `x`, `y` and `z` are its centroid, -32..31 from its centre."""
    return occupancy | child_count << 8 | (x & 63) << 12 | (y & 63) << 18 | (z & 63) << 24


def _compute_state_word(occupancy: int) -> int:
    octants = [octant for octant in range(8) if occupancy & 128 >> octant]
    sums = [sum(16 if octant & axis_bit else -16 for octant in octants) for axis_bit in (4, 2, 1)]
    return pack_state_word(occupancy, len(octants), *(int(s / (len(octants) or 1)) for s in sums))


# For each occupancy byte, with the mean of its children's centres as the centroid.
STATE_WORDS = np.array([_compute_state_word(occupancy) for occupancy in range(256)], np.int32)
