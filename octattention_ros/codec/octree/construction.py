"""Conversion between integer cells and levels of occupancy bytes.

Nodes are in Morton order. Octant `4x + 2y + z` is bit `7 - octant` of an occupancy byte.
"""

from typing import Any, NamedTuple

import numpy as np

from octattention_ros.jit import jit_inline, jit_kernel

MAX_OCTREE_DEPTH = 21  # three coordinates in one int64
CHILD_COUNT = np.array([byte.bit_count() for byte in range(256)], np.int32)


class Octree(NamedTuple):
    """The occupancy of an octree, and the mapping between its points and leaves."""

    occupancy: list[np.ndarray]  # uint8, for each level from the root down
    leaf_indices: np.ndarray  # (points,)
    first_point_indices: np.ndarray  # (leaves,) lowest point index in each leaf


def build_octree(cells: np.ndarray, depth: int) -> Octree:
    """Build the octree of (3, n) `cells`, whose coordinates are in 0..2**depth - 1."""
    keys = compute_morton_keys(cells)
    index_bits = len(keys).bit_length()
    if 3 * depth + index_bits < 64:  # sorting values is several times faster than sorting indices
        keys <<= index_bits
        keys |= np.arange(len(keys))
        keys.sort()
        order = keys & (1 << index_bits) - 1
        keys >>= index_bits
    else:
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
    leaf_indices, first_point_indices = _assign_leaves(keys, order)
    occupancy, level_ends = compute_occupancy(keys, depth)
    ends = level_ends.tolist()
    levels = [occupancy[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return Octree(levels, leaf_indices, first_point_indices)


@jit_inline
def _spread_bits(bits: int) -> int:
    """Move bit i of the 21-bit `bits` to bit 3i."""
    bits = (bits | bits << 32) & 0x001F00000000FFFF
    bits = (bits | bits << 16) & 0x001F0000FF0000FF
    bits = (bits | bits << 8) & 0x100F00F00F00F00F
    bits = (bits | bits << 4) & 0x10C30C30C30C30C3
    return (bits | bits << 2) & 0x1249249249249249


@jit_kernel
def compute_morton_keys(cells: np.ndarray) -> np.ndarray:
    """Return the (n,) int64 Morton keys of (3, n) `cells`, with x as the most significant axis."""
    keys = np.zeros(cells.shape[1], np.int64)
    for axis in range(3):
        for point_index in range(len(keys)):
            keys[point_index] = keys[point_index] << 1 | _spread_bits(
                np.int64(cells[axis, point_index])
            )
    return keys


@jit_inline
def _compact_bits(bits: int) -> int:
    """Move bit 3i of `bits` to bit i."""
    bits &= 0x1249249249249249
    bits = (bits | bits >> 2) & 0x10C30C30C30C30C3
    bits = (bits | bits >> 4) & 0x100F00F00F00F00F
    bits = (bits | bits >> 8) & 0x001F0000FF0000FF
    bits = (bits | bits >> 16) & 0x001F00000000FFFF
    return (bits | bits >> 32) & 0x1FFFFF


@jit_kernel
def decode_morton_keys(keys: np.ndarray) -> np.ndarray:
    """Return the (n, 3) int32 cells of (n,) Morton `keys`."""
    cells = np.empty((len(keys), 3), np.int32)
    for point_index, key in enumerate(keys):
        for axis in range(3):
            cells[point_index, axis] = _compact_bits(key >> (2 - axis))
    return cells


@jit_kernel
def _assign_leaves(keys: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's leaf and each leaf's first point. `order` is the stable sort order."""
    leaf_indices, first_points = np.empty(len(keys), np.int32), np.empty(len(keys) + 1, np.int32)
    leaf_count, previous = 0, -1
    for index, key in enumerate(keys):
        first_points[np.uint64(leaf_count)] = order[index]  # overwritten unless the leaf is new
        leaf_count += key != previous
        leaf_indices[np.uint64(order[index])], previous = leaf_count - 1, key
    return leaf_indices, first_points[:leaf_count]


@jit_kernel
def compute_occupancy(sorted_keys: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the occupancy bytes of all levels from the root down, and where each level ends."""
    # Levels are written from the leaves up, and from the end of the buffer backwards.
    occupancy, level_ends = np.empty(depth * len(sorted_keys), np.uint8), np.empty(depth, np.int64)
    start, key_count, keys = len(occupancy), len(sorted_keys), sorted_keys[::-1].copy()
    for level in range(depth - 1, -1, -1):
        parent_count, previous, byte = 0, -1, 0
        for key in keys[:key_count]:
            is_new: Any = np.int64(key >> 3 != previous)
            parent_count += is_new
            previous, byte = key >> 3, byte & is_new - 1 | 128 >> (key & 7)
            keys[np.uint64(parent_count - 1)] = previous
            occupancy[np.uint64(start - parent_count)] = byte
        level_ends[level], start, key_count = start, start - parent_count, parent_count
    return occupancy[start:].copy(), level_ends - start


@jit_kernel
def compute_child_offsets(occupancy: np.ndarray) -> np.ndarray:
    """Return (n + 1,) int32: the index of each node's first child, then the total child count."""
    child_offsets = np.zeros(len(occupancy) + 1, np.int32)
    for node in range(len(occupancy)):
        child_offsets[node + 1] = child_offsets[node] + CHILD_COUNT[occupancy[node]]
    return child_offsets


@jit_kernel
def expand_children(
    cells: np.ndarray, occupancy: np.ndarray, child_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (child_count, 3) children of (n, 3) `cells`, and the parent index of each."""
    # Branch-free: each octant is written, and the output index advances only if it is occupied.
    child_cells = np.empty((child_count + 1, 3), np.int32)
    parents = np.empty(child_count + 1, np.int32)
    child = np.uint64(0)
    for node in range(len(cells)):
        x = 2 * cells[node, 0]
        y = 2 * cells[node, 1]
        z = 2 * cells[node, 2]
        occupancy_byte = occupancy[node]
        for octant in range(8):
            child_cells[child, 0] = x + (octant >> 2)
            child_cells[child, 1] = y + (octant >> 1 & 1)
            child_cells[child, 2] = z + (octant & 1)
            parents[child] = node
            child += np.uint64(occupancy_byte >> (7 - octant) & 1)
    return child_cells[:child_count], parents[:child_count]
