"""Format 2's compact form of a point order that is nearly a known one.

The known order is the cell scan order, optionally after an unstable sort. The few cells whose
points deviate from it are listed as moves.
"""

import numpy as np

from octattention_ros.codec.entropy.delta_coding import decode_deltas, encode_deltas
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.introsort import compute_introsort_order, find_sorted_groups
from octattention_ros.jit import jit_kernel

CELL_MOVES_TAG = b"\2"
_SYNTAX = ListSyntax("cell moves", group_count=int, move_count=int, lists=bytes)
_MAX_MOVE_FRACTION = 1 / 32  # of the points; a move takes about 12 bits


def encode_cell_moves(
    cell_point_indices: np.ndarray, cell_ranks: np.ndarray, point_count: int
) -> bytes | None:
    """Encode how (rows, columns) `cell_point_indices` differ from `cell_ranks`; both are int32.

    Return None if that takes too many moves.
    """
    group_sizes, max_move_count = np.empty(0, np.int64), _MAX_MOVE_FRACTION * point_count
    is_moved = cell_ranks != cell_point_indices
    if np.count_nonzero(is_moved) > max_move_count:
        group_sizes = find_sorted_groups(_list_point_columns(cell_point_indices, point_count))
        cell_ranks = _apply_sort(cell_ranks, compute_introsort_order(group_sizes))
        if np.count_nonzero(is_moved := cell_ranks != cell_point_indices) > max_move_count:
            return None
    cells = np.flatnonzero(is_moved)
    distances = cell_point_indices.ravel()[cells] - cell_ranks.ravel()[cells]
    lists = encode_deltas(group_sizes, cells, distances)
    return CELL_MOVES_TAG + _SYNTAX.serialise(
        group_count=len(group_sizes), move_count=len(cells), lists=lists
    )


def decode_cell_moves(data: bytes, cell_ranks: np.ndarray, point_count: int) -> np.ndarray:
    """Return the cells' point indices; `cell_ranks` may be overwritten."""
    entries = _SYNTAX.parse(data[len(CELL_MOVES_TAG) :])
    for name in ("group_count", "move_count"):
        if not 0 <= (count := getattr(entries, name)) <= point_count:
            raise ValueError(f"cell moves: {name} must be in 0..{point_count}, got {count}")
    group_sizes, cells, distances = decode_deltas(
        entries.lists, entries.group_count, entries.move_count, entries.move_count
    )
    if entries.group_count:
        is_in_range = group_sizes.min() > 0 and group_sizes.max() <= point_count
        if not is_in_range or group_sizes.sum() != point_count:
            raise ValueError(f"cell moves: group sizes must be above 0 and sum to {point_count}")
        cell_ranks = _apply_sort(cell_ranks, compute_introsort_order(group_sizes))
    if entries.move_count:
        if cells.min() < 0 or cells.max() >= cell_ranks.size or (cells[1:] <= cells[:-1]).any():
            raise ValueError(f"cell moves: cells must ascend within 0..{cell_ranks.size - 1}")
        # A point may also take the index of one that has no cell.
        indices = cell_ranks.reshape(-1)
        old_indices, new_indices = indices[cells], indices[cells] + distances
        is_valid = min(old_indices.min(), new_indices.min()) >= 0
        is_valid = is_valid and new_indices.max() < point_count
        indices[cells] = new_indices
        if is_valid and not np.array_equal(np.sort(old_indices), np.sort(new_indices)):
            is_valid = np.bincount(indices[indices >= 0]).max() == 1
        if not is_valid:
            raise ValueError(f"cell moves must give distinct indices in 0..{point_count - 1}")
    return cell_ranks


@jit_kernel
def _list_point_columns(cell_point_indices: np.ndarray, point_count: int) -> np.ndarray:
    """Return the int32 column of each point, or -1 for a point without a cell."""
    columns = np.full(point_count + 1, -1, np.int32)
    for row in range(cell_point_indices.shape[0]):
        for column in range(cell_point_indices.shape[1]):
            columns[np.uint32(cell_point_indices[row, column] + 1)] = column
    return columns[1:]


@jit_kernel
def _apply_sort(cell_ranks: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the position of each of `cell_ranks` in `order`; -1 remains."""
    positions = np.empty(len(order) + 1, np.int32)
    positions[0] = -1
    for position in range(len(order)):
        positions[np.uint32(order[position] + 1)] = position
    indices = np.empty_like(cell_ranks)
    for row in range(cell_ranks.shape[0]):
        for column in range(cell_ranks.shape[1]):
            indices[row, column] = positions[np.uint32(cell_ranks[row, column] + 1)]
    return indices
