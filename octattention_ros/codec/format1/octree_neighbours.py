"""The nearest neighbours of each node within its level, derived from those of its parent."""

import numpy as np

from octattention_ros.jit import jit_inline, jit_kernel
from octattention_ros.models.architecture import NEIGHBOUR_COUNT
from octattention_ros.simd import broadcast_scalar, load_vector, shift_lanes_up, store_vector

_INDEX_BITS = 8
_PADDING_INDEX = (1 << _INDEX_BITS) - 1
_MAX_SQUARED_DISTANCE = 1 << 22  # so that a sort key fits in int32
_MIN_CANDIDATE_COUNT = 32
_CHILD_INDICES = np.arange(8, dtype=np.int32)


@jit_kernel
def find_neighbours(
    cells: np.ndarray,  # (n, 3)
    parents: np.ndarray,  # (n,)
    parent_neighbours: np.ndarray,  # (parents, NEIGHBOUR_COUNT)
    child_offsets: np.ndarray,  # (parents + 1,)
    neighbours: np.ndarray,  # (n, NEIGHBOUR_COUNT)
    span: tuple[int, int],
) -> None:
    """Fill the rows `span` of `neighbours`, nearest first, padded with the node's own index."""
    candidates = np.empty(_PADDING_INDEX + 1, np.int32)
    positions, keys = np.empty((3, _PADDING_INDEX), np.int32), np.empty(_PADDING_INDEX, np.int32)
    parent, candidate_count = -1, 0
    for node in range(*span):
        if parents[node] != parent:
            parent = parents[node]
            candidate_count = _gather_candidates(
                parent, parent_neighbours, child_offsets, candidates
            )
            for candidate_index in range(candidate_count):
                for axis in range(3):
                    positions[axis, candidate_index] = cells[
                        np.uint32(candidates[candidate_index]), axis
                    ]
        x, y, z = cells[node, 0], cells[node, 1], cells[node, 2]
        for candidate_index in range(candidate_count):
            dx = positions[0, candidate_index] - x
            dy = positions[1, candidate_index] - y
            dz = positions[2, candidate_index] - z
            keys[candidate_index] = (
                min(dx * dx + dy * dy + dz * dz, _MAX_SQUARED_DISTANCE) << _INDEX_BITS
                | candidate_index
            )
        padding_key = _MAX_SQUARED_DISTANCE << _INDEX_BITS | _PADDING_INDEX
        keys[node - child_offsets[parent]], candidates[_PADDING_INDEX] = padding_key, node

        # Insertion sort in one vector, which holds the smallest keys in ascending order.
        nearest = broadcast_scalar(NEIGHBOUR_COUNT, padding_key)
        for candidate_index in range(candidate_count):
            nearest = min(nearest, max(shift_lanes_up(nearest), keys[candidate_index]))
        store_vector(keys, 0, nearest)
        for neighbour_index in range(NEIGHBOUR_COUNT):
            neighbours[node, neighbour_index] = candidates[keys[neighbour_index] & _PADDING_INDEX]


@jit_inline
def _gather_candidates(
    parent: int, parent_neighbours: np.ndarray, child_offsets: np.ndarray, candidates: np.ndarray
) -> int:
    """Fill `candidates` with the children of `parent`, then of its neighbours; return the count.

    No further neighbour is added once there are _MIN_CANDIDATE_COUNT candidates.
    """
    candidate_count, source_parent = 0, np.uint32(parent)
    for neighbour_index in range(NEIGHBOUR_COUNT + 1):
        store_vector(
            candidates[candidate_count:],
            0,
            load_vector(_CHILD_INDICES, 0, 8) + child_offsets[source_parent],
        )
        candidate_count += child_offsets[source_parent + 1] - child_offsets[source_parent]
        if neighbour_index == NEIGHBOUR_COUNT or candidate_count >= _MIN_CANDIDATE_COUNT:
            break
        source_parent = np.uint32(parent_neighbours[parent, neighbour_index])
        if source_parent == parent:
            break
    return candidate_count
