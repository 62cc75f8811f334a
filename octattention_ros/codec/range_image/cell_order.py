"""The payload that maps the cells of a sensor partition to the indices of their points."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.delta_coding import decode_deltas, encode_deltas
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.point_masks import find_unassigned_points
from octattention_ros.codec.range_image.cell_moves import (
    CELL_MOVES_TAG,
    decode_cell_moves,
    encode_cell_moves,
)
from octattention_ros.codec.range_image.cell_states import (
    CELL_EMPTY,
    CELL_OFF_RAY,
    assign_point_indices,
    create_uniform_states,
    decode_cell_states,
    encode_cell_states,
    find_uniform_state,
)
from octattention_ros.codec.range_image.permutation import decode_permutation, encode_permutation

_ORDER_SYNTAX = ListSyntax(
    "range image order",
    cell_states=bytes,
    unassigned_count=int,  # points of the cloud that have no cell
    unassigned_indices=bytes,
    permutation=bytes,  # empty if reading the cells in order gives the cloud's order
)
# From format 2 on: for cells that have one state unless they have a return, and come first.
_UNIFORM_ORDER_SYNTAX = ListSyntax("uniform range image order", cell_state=int, permutation=bytes)
_UNIFORM_ORDER_PREFIX = b"\x92"  # a MessagePack list of two


class CellScan(NamedTuple):
    """The order of the cells that costs no bits; see `assign_point_indices`."""

    ring_major: bool
    start_columns: np.ndarray  # (rows,) int64


class CellOrder(NamedTuple):
    """(rows, columns) arrays."""

    cell_states: np.ndarray  # uint8 CELL_* values
    cell_point_indices: np.ndarray  # int32; -1 for CELL_EMPTY


def encode_cell_order(
    order: CellOrder, scan: CellScan, point_count: int, format_version: int = 2
) -> bytes:
    """Return the payload that stores `order`, for a cloud of `point_count` points."""
    cell_states, cell_point_indices = order
    unassigned_indices = find_unassigned_points(cell_point_indices, point_count)
    are_cells_first = (unassigned_indices >= point_count - len(unassigned_indices)).all()
    skipped_indices = unassigned_indices[:0] if are_cells_first else unassigned_indices
    cell_ranks = assign_point_indices(cell_states, *scan, skipped_indices)
    permutation: bytes | None = b""
    if not np.array_equal(cell_ranks, cell_point_indices):
        permutation = None
        if format_version > 1:
            permutation = encode_cell_moves(cell_point_indices, cell_ranks, point_count)
    if permutation is None:
        ranks = np.arange(point_count + 1)  # the last absorbs the index -1 of empty cells
        ranks[cell_point_indices] = cell_ranks
        permutation = encode_permutation(ranks[:-1])
    state = find_uniform_state(cell_states) if format_version > 1 and are_cells_first else None
    if state is not None:
        return _UNIFORM_ORDER_SYNTAX.serialise(cell_state=state, permutation=permutation)
    return _ORDER_SYNTAX.serialise(
        cell_states=encode_cell_states(cell_states),
        unassigned_count=len(unassigned_indices),
        unassigned_indices=encode_deltas(unassigned_indices),
        permutation=permutation,
    )


def decode_cell_order(
    payload: bytes, cell_range_bins: np.ndarray, scan: CellScan, point_count: int
) -> CellOrder:
    """Invert `encode_cell_order`. `cell_range_bins` is (rows, columns), with 0 for no return."""
    if is_uniform := payload.startswith(_UNIFORM_ORDER_PREFIX):
        entries = _UNIFORM_ORDER_SYNTAX.parse(payload)
        cell_states = create_uniform_states(entries.cell_state, cell_range_bins)
    else:
        entries = _ORDER_SYNTAX.parse(payload)
        cell_states = decode_cell_states(entries.cell_states, cell_range_bins)
    if (assigned_count := int(np.count_nonzero(cell_states))) > point_count:
        raise ValueError(f"at most {point_count} cells may hold a point, got {assigned_count}")
    unassigned_indices = np.empty(0, np.int64)
    if not is_uniform:
        if entries.unassigned_count != point_count - assigned_count:
            raise ValueError(
                f"unassigned_count must be {point_count - assigned_count},"
                f" got {entries.unassigned_count}"
            )
        (unassigned_indices,) = decode_deltas(entries.unassigned_indices, entries.unassigned_count)
    cell_ranks = assign_point_indices(cell_states, *scan, unassigned_indices)
    if not entries.permutation:
        return CellOrder(cell_states, cell_ranks)
    if entries.permutation.startswith(CELL_MOVES_TAG):
        indices = decode_cell_moves(entries.permutation, cell_ranks, point_count)
        return CellOrder(cell_states, indices)
    indices_by_rank = np.full(point_count + 1, -1, np.int32)  # the last maps -1 to -1
    indices_by_rank[decode_permutation(entries.permutation, point_count)] = np.arange(point_count)
    return CellOrder(cell_states, indices_by_rank[cell_ranks])


def reorder_cells(
    cell_states: np.ndarray, scan: CellScan, point_indices: np.ndarray
) -> tuple[CellOrder, np.ndarray, np.ndarray]:
    """Renumber the points in the order of `scan`, and empty the CELL_OFF_RAY cells.

    `point_indices` lists the points row by row. Return the new order, the new `point_indices`, and
    the former index of each point.
    """
    cell_states = np.where(cell_states == CELL_OFF_RAY, np.uint8(CELL_EMPTY), cell_states)
    cell_point_indices = assign_point_indices(cell_states, *scan, np.arange(0))
    new_indices = cell_point_indices[cell_states != CELL_EMPTY]
    source_indices = np.empty_like(point_indices)
    source_indices[new_indices] = point_indices
    return CellOrder(cell_states, cell_point_indices), new_indices, source_indices
