"""Makes an octree cheaper, by moving points to other cells that are also within their bound.

A leaf costs fewer bits the more face neighbours it has. So a leaf with few is removed if other
leaves hold all its points, and otherwise moves to the cell with the most.
"""

from dataclasses import replace

import numpy as np

from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.octree.construction import MAX_OCTREE_DEPTH, build_octree
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.reconstruction import check_error_bound
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.settings import AXES

_MAX_LEAF_POINT_COUNT = 4  # a fuller leaf can seldom be removed or moved
_MAX_REMOVED_NEIGHBOUR_COUNT = 2  # with more, a leaf costs fewer bits than its absence
_RADIUS_FRACTION = 0.999  # of `max_error`; the rest is for rounding to the field types
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def thin_octree(octree: OctreePartition, xyz: np.ndarray, max_error: float) -> OctreePartition:
    """Return `octree` with cheaper leaves. `xyz` is the (3, n) cloud; `max_error` is above 0."""
    parameters, leaf_count = octree.parameters, octree.leaf_cells.shape[1]
    if parameters.companding_threshold:
        return octree
    is_movable_leaf = np.bincount(octree.leaf_indices) <= _MAX_LEAF_POINT_COUNT
    movable_indices = np.flatnonzero(is_movable_leaf.take(octree.leaf_indices))
    movable_xyz = xyz.take(octree.point_indices.take(movable_indices), axis=1)
    source_leaves = octree.leaf_indices.take(movable_indices).astype(np.int32)
    target_leaves, moved_cells = source_leaves.copy(), octree.leaf_cells.astype(np.int32, "C")
    _reassign_points(
        movable_xyz / parameters.step - np.array(parameters.corner, float)[:, None],
        target_leaves,
        moved_cells,
        is_movable_leaf,
        _RADIUS_FRACTION * max_error / parameters.step,
        1 << parameters.depth,
    )

    # A point that fails the check of the decoder's computation stays in its original cell.
    axis_types = (values.dtype for values in octree.reconstructed_xyz)
    dtype = np.dtype(list(zip(AXES, axis_types, strict=True)))
    decoded_xyz = parameters.reconstruct_points(moved_cells.take(target_leaves, axis=1), dtype)
    is_within_bound = check_error_bound(decoded_xyz, movable_xyz, ErrorBound(max_error))
    cell_indices = octree.leaf_indices.astype(np.intp)  # into `cells`
    cell_indices[movable_indices] = np.where(
        is_within_bound, leaf_count + target_leaves, source_leaves
    )
    is_used = np.zeros(2 * leaf_count, bool)
    is_used[cell_indices] = True
    cells = np.hstack([octree.leaf_cells, moved_cells]).compress(is_used, axis=1)

    tree = build_octree(cells, parameters.depth)
    leaf_cells = cells.take(tree.first_point_indices, axis=1)
    leaf_indices = tree.leaf_indices.take(is_used.cumsum() - 1).take(cell_indices)
    leaf_xyz = parameters.reconstruct_points(leaf_cells, dtype)
    return replace(
        octree,
        reconstructed_xyz=[values.take(leaf_indices) for values in leaf_xyz],
        occupancy=tree.occupancy,
        leaf_cells=leaf_cells,
        leaf_indices=leaf_indices,
    )


@jit_helper
def _pack_key(x: int, y: int, z: int) -> int:
    return (x << 2 * MAX_OCTREE_DEPTH) + (y << MAX_OCTREE_DEPTH) + z


@jit_helper
def _find_slot(slot_keys: np.ndarray, key: int) -> int:
    """Return the slot of `key` in a hash table with linear probing, or else an empty one."""
    mask = len(slot_keys) - 1
    slot = key * _HASH_MULTIPLIER >> 32 & mask
    while (slot_keys[slot] != key) & (slot_keys[slot] != -1):
        slot = slot + 1 & mask
    return slot


@jit_helper
def _count_neighbours(slot_keys: np.ndarray, slot_leaves: np.ndarray, key: int) -> int:
    count = 0
    for side in range(6):
        offset = (side & 1) * 2 - 1 << (side >> 1) * MAX_OCTREE_DEPTH
        count += slot_leaves[_find_slot(slot_keys, key + offset)] >= 0
    return count


@jit_kernel
def _reassign_points(
    positions: np.ndarray,
    leaf_indices: np.ndarray,
    cells: np.ndarray,
    is_movable_leaf: np.ndarray,
    radius: float,
    grid_size: int,
) -> None:
    """Update the (m,) `leaf_indices` of the (3, m) `positions`, and the (3, leaves) `cells`.

    All lengths are in cells. A point's candidates are the eight cells around it.
    """
    leaf_count, table_size = cells.shape[1], 64
    while table_size < 4 * leaf_count:  # each leaf may take a second slot
        table_size *= 2
    # A hash table from a cell's key to its leaf or -1.
    slot_keys, slot_leaves = np.full(table_size, -1), np.full(table_size, -1, np.int32)

    def get_candidate(point: int, index: int) -> tuple:
        x, y, z = positions[0, point], positions[1, point], positions[2, point]
        return int(x) + (index & 1), int(y) + (index >> 1 & 1), int(z) + (index >> 2)

    def is_near(point: int, x: int, y: int, z: int) -> bool:
        dx, dy, dz = positions[0, point] - x, positions[1, point] - y, positions[2, point] - z
        return dx * dx + dy * dy + dz * dz < radius * radius

    for leaf in range(leaf_count):
        key = _pack_key(cells[0, leaf], cells[1, leaf], cells[2, leaf])
        slot = _find_slot(slot_keys, key)
        slot_keys[slot], slot_leaves[slot] = key, leaf
    # The points of each leaf are a linked list.
    heads, successors = np.full(leaf_count, -1), np.empty(len(leaf_indices), np.int64)
    for point, leaf in enumerate(leaf_indices):
        heads[leaf], successors[point] = point, heads[leaf]
    targets, uncovered_points = np.empty_like(successors), np.empty_like(successors)

    for leaf in range(leaf_count):
        if not is_movable_leaf[leaf]:
            continue
        best_key = key = _pack_key(cells[0, leaf], cells[1, leaf], cells[2, leaf])
        slot_leaves[_find_slot(slot_keys, key)] = -1
        point, uncovered_count, best_count = (
            heads[leaf],
            0,
            _count_neighbours(slot_keys, slot_leaves, key),
        )
        while point >= 0:
            targets[point] = -1
            for index in range(8):
                x, y, z = get_candidate(point, index)
                if is_near(point, x, y, z):
                    targets[point] = max(
                        targets[point], slot_leaves[_find_slot(slot_keys, _pack_key(x, y, z))]
                    )
            uncovered_points[uncovered_count] = point
            uncovered_count += targets[point] < 0
            point = successors[point]

        for index in range(8 if uncovered_count else 0):
            x, y, z = get_candidate(uncovered_points[0], index)
            is_valid = max(x, y, z) < grid_size and _pack_key(x, y, z) != key
            for uncovered_point in uncovered_points[:uncovered_count]:
                is_valid &= is_near(uncovered_point, x, y, z)
            candidate_key = _pack_key(x, y, z)
            count = _count_neighbours(slot_keys, slot_leaves, candidate_key) if is_valid else 0
            if count > best_count:
                best_key, best_count = candidate_key, count
                cells[0, leaf], cells[1, leaf], cells[2, leaf] = x, y, z

        is_removed = not uncovered_count and best_count <= _MAX_REMOVED_NEIGHBOUR_COUNT
        if not is_removed:
            slot = _find_slot(slot_keys, best_key)
            slot_keys[slot], slot_leaves[slot] = best_key, leaf
        point = heads[leaf] if is_removed or best_key != key else -1
        while point >= 0:
            successor, other = successors[point], targets[point]
            if other >= 0:
                leaf_indices[point], successors[point], heads[other] = other, heads[other], point
            point = successor
