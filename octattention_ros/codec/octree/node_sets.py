"""Builds what format 2's octree networks read: each level's nodes, and the reference trees."""

from collections.abc import Sequence

import numpy as np

from octattention_ros.codec.companding import apply_companding, compand_radially
from octattention_ros.codec.entropy.context_quantisation import quantise_log_size
from octattention_ros.codec.motion_compensation import (
    UNITS_PER_METRE,
    QuantisedPose,
    compensate_points,
    compute_motion_matrix,
)
from octattention_ros.codec.octree.construction import compute_morton_keys, compute_occupancy
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.lanes import LANE_COUNT
from octattention_ros.models import octree_level
from octattention_ros.models.octree_level import (
    NODE_SIDE,
    RECORD_SIZE,
    SENTINEL_POSITION,
    STATE_WORDS,
    NodeSet,
    OctreeLevel,
)
from octattention_ros.models.octree_network import OctreeArchitecture

ReferenceTrees = tuple[
    NodeSet, NodeSet
]  # of the motion-compensated points, and of the same unmoved
count_slices = jit_helper(octree_level.count_slices)
_pack_state_word = jit_helper(octree_level.pack_state_word)
# For each occupancy byte: its occupied octants, ascending, and then the others.
_OCTANTS = np.argsort(
    1 - np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1), kind="stable"
).astype(np.int32)
_RECIPROCALS = np.array([0, *(-(-(1 << 15) // count) for count in range(1, 9))])  # in 1 / 2¹⁵


def create_root_level(
    parameters: OctreeParameters, architecture: OctreeArchitecture, references: Sequence[NodeSet]
) -> OctreeLevel:
    if len(references) != len(architecture.searches) - 1:
        raise ValueError(
            f"the {architecture.network_name} network needs {len(architecture.searches) - 1} "
            f"reference trees, got {len(references)}"
        )
    records = [[NODE_SIDE // 2] * 3 + [0], [SENTINEL_POSITION] * 3 + [0]]
    nodes = NodeSet(np.array(records, np.int32), np.array([0, 1, 1], np.int32))
    # In each node set, node 0 of the level above is a virtual parent of the root.
    lists = [
        index
        for node_set, list_size in zip([nodes, *references], architecture.list_sizes, strict=True)
        for index in [0, *[len(node_set.records) - 1] * (list_size - 1)]
    ]
    return OctreeLevel(
        nodes,
        tuple(references),
        np.zeros(1, np.int32),
        np.array([lists], np.int32),
        np.empty((1, len(lists)), np.int32),
        np.zeros((1, len(architecture.statistic_names), LANE_COUNT), np.int32),
        parameters.sensor_cell.astype(np.int32),
        parameters.depth,
        quantise_log_size(parameters.step),
    )


@jit_helper
def _set_child_position(
    records: np.ndarray, child: int, parents: np.ndarray, parent: int, octant: int
) -> None:
    for axis in range(3):
        side = octant >> 2 - axis & 1
        records[child, axis] = 2 * parents[parent, axis] + side * NODE_SIDE - NODE_SIDE // 2


@jit_kernel
def create_child_level(level: OctreeLevel) -> OctreeLevel:
    """Return the level below `level`, whose nodes must all be coded."""
    parent_records = level.nodes.records
    child_offsets, node_count = np.empty(len(parent_records) + 1, np.int32), 0
    for parent in range(len(parent_records)):
        child_offsets[parent] = node_count
        node_count += parent_records[parent, 3] >> 8 & 15
    child_offsets[-1] = node_count

    # To avoid a branch all 8 octants are written, and the next parent overwrites the empty ones.
    parents = np.empty(node_count + 8, np.int32)
    for parent in range(len(parent_records)):
        first_child, occupancy = (
            np.uint64(child_offsets[parent]),
            np.uint8(parent_records[parent, 3]),
        )
        for rank in range(8):
            parents[first_child + np.uint64(rank)] = 8 * parent + _OCTANTS[occupancy, rank]
    records = np.empty((node_count + 1, RECORD_SIZE), np.int32)
    for node in range(node_count):
        _set_child_position(
            records, node, parent_records, np.uint32(parents[node] >> 3), parents[node] & 7
        )
        records[node, 3] = 0
        parents[node] >>= 3
    for axis in range(RECORD_SIZE):
        records[node_count, axis] = SENTINEL_POSITION if axis < 3 else 0

    slice_count, (parent_slice_count, statistic_count, _) = (
        count_slices(node_count),
        level.statistics.shape,
    )
    statistics = np.empty((slice_count, statistic_count, LANE_COUNT), np.int32)
    for slice_index in range(slice_count):
        source = slice_index * parent_slice_count // slice_count
        for index in range(statistic_count):
            for lane in range(LANE_COUNT):
                statistics[slice_index, index, lane] = level.statistics[source, index, lane]
    return OctreeLevel(
        NodeSet(records, child_offsets),
        level.references,
        parents[:node_count],
        level.neighbours,
        np.empty((node_count if level.height > 2 else 0, level.neighbours.shape[1]), np.int32),
        statistics,
        level.sensor_cell,
        level.height - 1,
        level.leaf_size,
    )


def build_reference_trees(
    xyz: np.ndarray, pose: QuantisedPose, parameters: OctreeParameters
) -> ReferenceTrees:
    """Return the trees of the reference frame's (3, n) float64 points, in the current cells."""
    static_tree = _build_reference_tree(xyz, parameters)
    if not any(pose):
        return static_tree, static_tree
    compensated = compensate_points(compute_motion_matrix(pose), xyz) / UNITS_PER_METRE
    return _build_reference_tree(compensated, parameters), static_tree


def _build_reference_tree(xyz: np.ndarray, parameters: OctreeParameters) -> NodeSet:
    xyz = compand_radially(apply_companding, xyz, parameters.companding_threshold)
    corner, size = np.array(parameters.corner, float), 1 << parameters.depth
    keys = compute_morton_keys(
        quantise_inside_root(np.ascontiguousarray(xyz), parameters.step, corner, size)
    )
    keys.sort()
    occupancy, level_ends = compute_occupancy(keys, parameters.depth)
    return _link_reference_nodes(occupancy, level_ends[-2] if parameters.depth > 1 else 0)


@jit_kernel
def quantise_inside_root(xyz: np.ndarray, step: float, corner: np.ndarray, size: int) -> np.ndarray:
    """Return the (3, m) cells of the points that lie in the tree."""
    cells, count = np.empty(xyz.shape, np.int32), 0
    for point in range(xyz.shape[1]):
        is_inside = True
        for axis in range(3):
            cell = np.rint(xyz[axis, point] / step) - corner[axis]
            is_inside &= 0 <= cell < size
            cells[axis, count] = cell if is_inside else 0.0
        count += is_inside
    return cells[:, :count].copy()


@jit_kernel
def _link_reference_nodes(level_bytes: np.ndarray, inner_count: int) -> NodeSet:
    """Return the nodes of the breadth-first `level_bytes`, after a virtual parent of the root.

    The children of the first `inner_count` are nodes, and those of the rest leaves.
    A node's centroid is the mean of its children's, so it resolves more than its occupancy does.
    """
    node_count, inner_count = 1 + len(level_bytes), 1 + inner_count
    occupancy = np.empty(node_count, np.uint8)
    occupancy[0] = 128 if node_count > 1 else 0
    for node in range(1, node_count):
        occupancy[node] = level_bytes[node - 1]
    child_offsets = np.full(node_count + 2, node_count, np.int32)
    links, first_child = np.empty(node_count + 8, np.int32), 1
    for node in range(inner_count):
        child_offsets[node] = first_child
        for rank in range(8):
            links[np.uint64(first_child + rank)] = 8 * node + _OCTANTS[occupancy[node], rank]
        first_child += STATE_WORDS[occupancy[node]] >> 8 & 15
    records = np.empty((node_count + 1, RECORD_SIZE), np.int32)
    for axis in range(RECORD_SIZE):
        records[0, axis] = NODE_SIDE // 2
        records[node_count, axis] = SENTINEL_POSITION if axis < 3 else 0
    for node in range(1, node_count):
        _set_child_position(records, node, records, np.uint32(links[node] >> 3), links[node] & 7)
        records[node, 3] = 0

    # Until its turn, a state word holds three 10-bit sums of the children's centroids, each 0..63.
    for node in range(node_count - 1, 0, -1):
        sums, state_word = records[node, 3], np.int64(STATE_WORDS[occupancy[node]])
        if node < inner_count:
            child_count = state_word >> 8 & 15
            scale = _RECIPROCALS[np.uint8(child_count)]
            x, y, z = (
                (sums & 1023) * scale >> 15,
                (sums >> 10 & 1023) * scale >> 15,
                (sums >> 20) * scale >> 15,
            )
            state_word = _pack_state_word(occupancy[node], child_count, x - 32, y - 32, z - 32)
        records[node, 3], sums = state_word, 0
        for axis in range(3):
            centroid = (state_word >> 12 + 6 * axis & 63) ^ 32
            sums |= (centroid >> 1 | (links[node] >> 2 - axis & 1) << 5) << 10 * axis
        records[np.uint32(links[node] >> 3), 3] += sums
    return NodeSet(records, child_offsets)
