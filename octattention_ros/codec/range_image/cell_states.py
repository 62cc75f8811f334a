"""Cell states, which map the cells of a range image to point indices.

The cells are scanned in the cloud's point order, so the bitstream only signals the state of each
cell without a return, and the indices of the points that have no cell.
"""

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import code_flag, create_probability_table
from octattention_ros.codec.entropy.context_quantisation import to_int64
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.jit import jit_helper, jit_inline, jit_kernel, jit_loop

# CELL_EMPTY has no point. CELL_OFF_RAY has a point that another partition codes. CELL_ZERO_RANGE
# has a point at range 0: some drivers store a missing return there and then transform it.
CELL_EMPTY, CELL_OFF_RAY, CELL_ZERO_RANGE, CELL_RETURN = range(4)
_CONTEXT_COUNT = 32


def encode_cell_states(cell_states: np.ndarray) -> bytes:
    """Encode the (rows, columns) uint8 `cell_states` other than CELL_RETURN."""
    coder = create_range_encoder(2 * cell_states.size)
    _code_cell_states(coder, create_probability_table(_CONTEXT_COUNT), cell_states)
    return finish_stream(coder)


def decode_cell_states(data: bytes, range_bins: np.ndarray) -> np.ndarray:
    """Decode (rows, columns) uint8 cell states. Cells with `range_bins` > 0 are CELL_RETURN."""
    cell_states = create_uniform_states(CELL_EMPTY, range_bins)
    _code_cell_states(
        create_range_decoder(data), create_probability_table(_CONTEXT_COUNT), cell_states
    )
    return cell_states


def find_uniform_state(cell_states: np.ndarray) -> int | None:
    """Return the state of all cells other than CELL_RETURN, or None if they differ."""
    min_state = int(cell_states.min())
    is_uniform = not ((cell_states != min_state) & (cell_states != CELL_RETURN)).any()
    return min_state % CELL_RETURN if is_uniform else None


def create_uniform_states(state: int, range_bins: np.ndarray) -> np.ndarray:
    """Return CELL_RETURN where the (rows, columns) `range_bins` are above 0, else `state`."""
    if not CELL_EMPTY <= state < CELL_RETURN:
        raise ValueError(f"a uniform cell state must be in 0..{CELL_RETURN - 1}, got {state}")
    return (range_bins > 0).view(np.uint8) * np.uint8(CELL_RETURN - state) + np.uint8(state)


@jit_loop
def _code_cell_states(
    coder: RangeCoder, probabilities: np.ndarray, cell_states: np.ndarray
) -> None:
    """Encode or decode `cell_states` in place, each as a change from the previous coded state."""
    previous_state = CELL_EMPTY
    for row in range(cell_states.shape[0]):
        for column in range(cell_states.shape[1]):
            cell_state = cell_states[row, column]
            if cell_state != CELL_RETURN:
                context = 8 * previous_state + 2 * (
                    cell_states[row, column - 1] == CELL_RETURN if column else 2
                )
                if code_flag(coder, probabilities, context, cell_state != previous_state):
                    skips_state = code_flag(
                        coder, probabilities, context + 1, cell_state != (previous_state + 1) % 3
                    )
                    previous_state = (previous_state + 1 + skips_state) % 3
                cell_states[row, column] = previous_state


@jit_kernel
def assign_point_indices(
    cell_states: np.ndarray,
    ring_major: bool,
    start_columns: np.ndarray,
    unassigned_point_indices: np.ndarray,
) -> np.ndarray:
    """Return the (rows, columns) int32 point index of each cell, or -1 for CELL_EMPTY.

    Cells are numbered in scan order, skipping the ascending `unassigned_point_indices`. If
    `ring_major`, the scan takes each row cyclically from its entry of `start_columns`; otherwise it
    takes each column in turn.
    """
    row_count, column_count = cell_states.shape
    point_indices, count = np.empty(cell_states.shape, np.int32), 0
    if ring_major:
        for row in range(row_count):
            states, indices, start = cell_states[row], point_indices[row], start_columns[row]
            count = _number_cells(states[start:], indices[start:], count)
            count = _number_cells(states[:start], indices[:start], count)
    else:  # in two passes along the rows, which vectorise
        column_starts = np.zeros(column_count, np.int32)
        for row in range(row_count):
            for column in range(column_count):
                column_starts[column] += cell_states[row, column] != CELL_EMPTY
        for column in range(column_count):
            column_starts[column], count = count, count + column_starts[column]
        for row in range(row_count):
            states, indices = cell_states[row], point_indices[row]
            for column in range(column_count):
                indices[column] = column_starts[column] if states[column] != CELL_EMPTY else -1
                column_starts[column] += states[column] != CELL_EMPTY
    if len(unassigned_point_indices):
        _skip_indices(point_indices.reshape(-1), count, unassigned_point_indices)
    return point_indices


@jit_helper
def _number_cells(states: np.ndarray, indices: np.ndarray, count: int) -> int:
    """Write consecutive `indices` from `count` to the cells with a point; return the next one."""
    for column in range(len(states)):
        has_point = to_int64(states[column] != CELL_EMPTY)
        indices[column], count = count | (has_point - 1), count + has_point
    return count


@jit_inline
def _skip_indices(indices: np.ndarray, count: int, skipped_indices: np.ndarray) -> None:
    """Renumber `indices`, which are -1 or below `count`, to leave out the `skipped_indices`."""
    new_indices, skipped_count = np.empty(count + 1, np.int32), 0
    new_indices[0] = -1
    for index in range(count):
        while (
            skipped_count < len(skipped_indices)
            and skipped_indices[np.uint64(skipped_count)] == index + skipped_count
        ):
            skipped_count += 1
        new_indices[index + 1] = index + skipped_count
    for cell in range(len(indices)):
        indices[cell] = new_indices[np.uint32(indices[cell] + 1)]


@jit_kernel
def find_occupied_cells(cell_states: np.ndarray) -> np.ndarray:
    """Return the (2, n) rows and columns of the cells with a point on their ray, row by row."""
    row_count, column_count = cell_states.shape
    cell_count = 0
    for row in range(row_count):
        for column in range(column_count):
            cell_count += cell_states[row, column] >= CELL_ZERO_RANGE
    cells, columns = np.empty((2, cell_count), np.int32), np.empty(column_count + 1, np.int32)
    row_start = np.int64(0)
    for row in range(row_count):
        row_size = np.uint32(0)
        for column in range(column_count):
            columns[row_size] = column
            row_size += np.uint32(cell_states[row, column] >= CELL_ZERO_RANGE)
        cell_rows, cell_columns = cells[0, row_start:], cells[1, row_start:]
        for index in range(row_size):
            cell_rows[index], cell_columns[index] = row, columns[index]
        row_start += np.int64(row_size)
    return cells


@jit_kernel
def gather_cells(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the (n,) entries of the (rows, columns) int32 `values` at the (2, n) `cells`."""
    cell_values = np.empty(cells.shape[1], np.int32)
    for index in range(len(cell_values)):
        cell_values[index] = values[np.uint32(cells[0, index]), np.uint32(cells[1, index])]
    return cell_values
