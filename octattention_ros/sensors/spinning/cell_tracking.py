"""Assigns returns of known rings to the cached rows of a sensor, and to this sweep's columns."""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.sensors.spinning.azimuth_fit import CellIndices
from octattention_ros.sensors.spinning.firing_major import MAX_ECHO_COUNT, is_azimuth_jump
from octattention_ros.sensors.spinning.motion_tracking import Returns
from octattention_ros.sensors.spinning.ring_major import (
    add_echo_columns,
    cluster_columns,
    resolve_column_conflicts,
)
from octattention_ros.sensors.spinning.robust_statistics import (
    compute_line_residuals,
    estimate_quantile,
)
from octattention_ros.sensors.spinning.tracking_state import TrackingState

MAX_COLUMN_COUNT_RATIO = 1.1  # to the columns of the last complete fit
_SCALE_CHANGES = np.array(sorted(np.arange(-20, 21) * 0.001, key=abs))
_SCALE_WINDOW_COLUMN_COUNT, _BINS_PER_STEP, _SCALE_BIN_COUNT = 48, 16, 1024
_is_azimuth_jump = jit_helper(is_azimuth_jump)


class TrackedCells(NamedTuple):
    cells: CellIndices
    is_assigned: np.ndarray | None  # (n,) whether the return has a cell; None if all have
    corrected_azimuths: np.ndarray  # (n,) azimuths minus the offsets of their rows
    column_azimuths: np.ndarray | None = None  # (columns,) initial estimates


def correct_azimuths(returns: Returns, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the (n,) azimuths of `returns` minus the (2, rows) `offsets` of their `rows`."""
    return compute_line_residuals(rows, returns.inverse_radii, returns.azimuths, offsets)


def track_ring_major_cells(
    returns: Returns, rows: np.ndarray, state: TrackingState
) -> TrackedCells:
    """Cluster the azimuths into columns. `rows` (n,) is sorted."""
    corrected_azimuths, layout = correct_azimuths(returns, rows, state.offsets), state.layout
    angles = layout.direction * corrected_azimuths
    centres, columns = cluster_columns(angles, abs(layout.azimuth_step))
    centres, columns = add_echo_columns(centres, columns)
    is_assigned = resolve_column_conflicts(rows, columns, angles, len(centres))
    cells = CellIndices(rows, columns, (state.offsets.shape[1], len(centres)))
    return TrackedCells(cells, is_assigned, corrected_azimuths, layout.direction * centres)


def rescale_azimuth_offsets(
    returns: Returns, rows: np.ndarray, state: TrackingState
) -> TrackingState:
    """Return `state` with its azimuth offsets scaled so that the columns are narrowest.

    If deskewing derives time from a ray's azimuth, the yaw rate scales all azimuth differences.
    """
    angles = correct_azimuths(returns, rows, state.offsets)
    half_width = _SCALE_WINDOW_COLUMN_COUNT / 2 * abs(state.layout.azimuth_step)
    indices = np.flatnonzero(np.abs(angles - estimate_quantile(angles, 0.5)) < half_width)
    scale = _BINS_PER_STEP / abs(state.layout.azimuth_step)
    scores = _score_offset_scales(
        angles[indices] * scale, state.offsets[0, rows[indices]] * scale, _SCALE_CHANGES
    )
    return state._replace(offsets=state.offsets * [[1 + _SCALE_CHANGES[scores.argmax()]], [1]])


@jit_kernel
def _score_offset_scales(
    angles: np.ndarray, offsets: np.ndarray, scale_changes: np.ndarray
) -> np.ndarray:
    """Return the number of pairs of `angles - change · offsets`, in bins, in near bins."""
    scores = np.zeros(len(scale_changes), np.int64)
    counts = np.zeros(_SCALE_BIN_COUNT, np.int64)
    for candidate, scale_change in enumerate(scale_changes):
        counts[:] = 0
        for index in range(len(angles)):
            angle = np.floor(angles[index] - scale_change * offsets[index])
            counts[np.uint64(np.int64(angle) & (_SCALE_BIN_COUNT - 1))] += 1
        score = 0
        for index in range(1, len(counts)):
            score += counts[index] * (counts[index] + counts[index - 1])
        scores[candidate] = score
    return scores


def track_unordered_cells(
    returns: Returns, rings: np.ndarray, state: TrackingState
) -> TrackedCells:
    """Cluster the azimuths into columns. Returns in one cell go to the rows of later echoes."""
    layout, known_rings = state.layout, rings.clip(0)
    ring_offsets = state.offsets.take(layout.ring_rows[:, 0], axis=1)
    corrected_azimuths = correct_azimuths(returns, known_rings, ring_offsets)
    angles = layout.direction * corrected_azimuths
    centres, columns = cluster_columns(angles, abs(layout.azimuth_step))
    rows, is_assigned = _assign_echo_rows(rings, columns, layout.ring_rows, len(centres))
    cells = CellIndices(rows, columns, (state.offsets.shape[1], len(centres)))
    return TrackedCells(cells, is_assigned, corrected_azimuths, layout.direction * centres)


@jit_kernel
def _assign_echo_rows(
    rings: np.ndarray, columns: np.ndarray, ring_rows: np.ndarray, column_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) rows, and the (n,) mask of returns for whose ring and echo a row exists."""
    rows, is_assigned = np.zeros(len(rings), np.int32), np.zeros(len(rings), np.bool_)
    echo_counts = np.zeros((column_count, len(ring_rows)), np.uint8)
    for index in range(len(rings)):
        if rings[index] >= 0:
            ring, column = np.uint32(rings[index]), np.uint32(columns[index])
            echo = echo_counts[column, ring]
            if echo < MAX_ECHO_COUNT and ring_rows[ring, echo] >= 0:
                rows[index], is_assigned[index] = ring_rows[ring, echo], True
                echo_counts[column, ring] = echo + 1
            else:
                rows[index] = ring_rows[ring, 0]
    return rows, is_assigned


def track_firing_major_cells(
    returns: Returns, rings: np.ndarray, state: TrackingState
) -> TrackedCells:
    """Start a column where the row index does not increase, or where the azimuth jumps."""
    layout = state.layout
    for splits_at_jumps in (True, False):  # without them if they are noise
        rows, columns, is_assigned, corrected_azimuths = _split_firings(
            rings,
            returns.azimuths,
            returns.inverse_radii,
            layout.ring_rows,
            state.offsets,
            abs(layout.azimuth_step),
            splits_at_jumps,
        )
        if columns[-1] < MAX_COLUMN_COUNT_RATIO * layout.column_count:
            break
    cells = CellIndices(rows, columns, (state.offsets.shape[1], int(columns[-1]) + 1))
    return TrackedCells(cells, is_assigned, corrected_azimuths)


@jit_kernel
def _split_firings(
    rings: np.ndarray,
    azimuths: np.ndarray,
    inverse_radii: np.ndarray,
    ring_rows: np.ndarray,
    offsets: np.ndarray,
    azimuth_step: float,
    splits_at_jumps: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the (n,) rows, columns, mask of assigned returns, and corrected azimuths."""
    rows, columns = np.empty(len(rings), np.int32), np.empty(len(rings), np.int32)
    is_assigned, corrected_azimuths = np.empty(len(rings), np.bool_), np.empty(len(rings))
    ring_azimuths, echoes = np.full(len(ring_rows), np.inf), np.zeros(len(ring_rows), np.uint8)
    previous_row, column = -1, 0
    previous_azimuth, previous_inverse_radius = azimuths[0], np.inf
    for index in range(len(rings)):
        ring, azimuth, row = np.uint32(rings[index]), azimuths[index], -1
        if rings[index] >= 0:
            if abs(azimuth - ring_azimuths[ring]) < azimuth_step / 8:
                echoes[ring] = (echoes[ring] + 1) % MAX_ECHO_COUNT
                # Without a row for this echo, the return starts a column as a first echo.
                echoes[ring] *= ring_rows[ring, echoes[ring]] >= 0
            else:
                echoes[ring] = 0
            ring_azimuths[ring], row = azimuth, ring_rows[ring, echoes[ring]]
        is_assigned[index], rows[index] = row >= 0, max(row, 0)
        if row >= 0:
            inverse_radius = inverse_radii[index]
            azimuth -= offsets[0, np.uint32(row)] + offsets[1, np.uint32(row)] * inverse_radius
            column += (row <= previous_row) | (
                splits_at_jumps
                & _is_azimuth_jump(
                    azimuth - previous_azimuth,
                    azimuth_step,
                    inverse_radius,
                    previous_inverse_radius,
                )
            )
            previous_row, previous_azimuth, previous_inverse_radius = row, azimuth, inverse_radius
        columns[index], corrected_azimuths[index] = column, previous_azimuth
    return rows, columns, is_assigned, corrected_azimuths
