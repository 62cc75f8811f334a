"""Step 4 of the fit for reordered clouds, such as those sorted unstably by packet time.

Columns come from azimuths alone, once each laser's offsets are known.
"""

import numpy as np

from octattention_ros.introsort import compute_introsort_order, find_sorted_groups
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.azimuth_fit import CellIndices, fit_azimuths
from octattention_ros.sensors.spinning.firing_major import MAX_ECHO_COUNT, estimate_firing_order
from octattention_ros.sensors.spinning.pose_refinement import compute_radii
from octattention_ros.sensors.spinning.ring_major import (
    MAX_AZIMUTH_OFFSET,
    cluster_columns,
    estimate_ring_offsets,
)
from octattention_ros.sensors.spinning.robust_statistics import (
    compute_group_means,
    compute_line_residuals,
    estimate_quantile,
)

_MIN_PACKET_COUNT = 16


def estimate_unordered_offsets(
    rings: np.ndarray, azimuths: np.ndarray, sensor_xyz: np.ndarray, step: float
) -> np.ndarray:
    """Return the (2, rings) offsets that map each firing to one column.

    `azimuths` increase with time, by about `step` per firing.
    """
    order, radii = np.lexsort((azimuths, rings)), compute_radii(sensor_xyz)
    offsets = estimate_ring_offsets(rings[order], azimuths[order] - azimuths.min(), radii[order])
    columns, column_step = _assign_columns(rings, azimuths, radii, offsets, step)

    # With evenly spaced firings, an azimuth offset is ambiguous by a multiple of the step.
    # Resolve it by assuming that lasers adjacent in the cloud fired together.
    firing_order = estimate_firing_order(rings)
    ring_ranks = np.zeros(offsets.shape[1], np.int64)
    ring_ranks[firing_order] = np.arange(len(firing_order))
    pair_indices = np.flatnonzero(np.diff(ring_ranks[rings]) % len(firing_order) == 1)
    next_ranks, column_steps = ring_ranks[rings[pair_indices + 1]], np.diff(columns)[pair_indices]
    shifts = np.cumsum(
        [
            estimate_quantile(column_steps[next_ranks == rank], 0.5)
            for rank in range(len(firing_order))
        ]
    )
    candidates = [
        shifts + (np.arange(len(firing_order)) < candidate)
        for candidate in range(len(firing_order))
    ]
    shifts = min(
        (candidate - estimate_quantile(candidate, 0.5) for candidate in candidates),
        key=np.count_nonzero,
    )
    # else the order is uninformative
    if np.abs(shifts).max() * column_step < 2 * MAX_AZIMUTH_OFFSET:
        offsets[0, firing_order] += shifts * column_step
    columns = _assign_columns(rings, azimuths, radii, offsets, step)[0]
    offsets[0] += _align_packets(rings, columns, offsets.shape[1]) * column_step
    columns = _assign_columns(rings, azimuths, radii, offsets, step)[0]
    cells = CellIndices(rings, columns, (offsets.shape[1], int(columns.max()) + 1))
    return fit_azimuths(cells, azimuths, sensor_xyz, offsets, 3)[0].offsets


def assign_unordered_cells(
    rings: np.ndarray, azimuths: np.ndarray, radii: np.ndarray, offsets: np.ndarray, step: float
) -> CellIndices:
    """Return each return's cell. Rows follow the predominant order of lasers in the cloud."""
    columns = _assign_columns(rings, azimuths, radii, offsets, step)[0]
    column_count = int(columns.max()) + 1
    slots = rings * MAX_ECHO_COUNT + _compute_echo_indices(
        rings, columns, offsets.shape[1], column_count
    )
    order = _undo_sort(columns)
    firing_order = estimate_firing_order(slots[order])
    firing_starts = order[1:][np.diff(columns[order]) == 1]
    firing_start_counts = np.bincount(slots[firing_starts], minlength=slots.max() + 1)
    rows = np.zeros(len(firing_start_counts), np.int32)
    rows[np.roll(firing_order, -firing_start_counts[firing_order].argmax())] = np.arange(
        len(firing_order)
    )
    return CellIndices(rows[slots], columns, (len(firing_order), column_count))


def _align_packets(rings: np.ndarray, columns: np.ndarray, ring_count: int) -> np.ndarray:
    """Return the (rings,) shifts of `columns` that give all rings the same columns in a packet.

    A packet ends where no ring has an earlier column after it. Without packets the shifts are 0.
    """
    packets = np.cumsum(_mask_packet_starts(rings, columns, ring_count), dtype=np.int32)
    shifts, weights = np.zeros(ring_count), np.ones(len(rings))
    if (packet_count := int(packets[-1]) + 1) < _MIN_PACKET_COUNT:
        return shifts
    for _ in range(3):
        means = compute_group_means(packets, packet_count, columns - shifts[rings], weights)
        shifts = compute_group_means(rings, ring_count, columns - means[packets], weights)
    return np.nan_to_num(np.rint(shifts - shifts[np.bincount(rings).argmax()]))


@jit_kernel
def _mask_packet_starts(rings: np.ndarray, columns: np.ndarray, ring_count: int) -> np.ndarray:
    """Return the (n,) mask of the returns before and after which each ring's columns are apart."""
    crossing_counts = np.zeros(len(rings) + 1, np.int32)  # as differences
    last_indices = np.full((ring_count, columns.max() + 1), -1, np.int32)
    for index in range(len(rings)):
        last_indices[rings[index], columns[index]] = index
    for ring in range(ring_count):
        max_index = -1
        for index in last_indices[ring]:
            if 0 <= index < max_index:
                crossing_counts[index + 1] += 1
                crossing_counts[max_index + 1] -= 1
            max_index = max(max_index, index)
    is_start, crossing_count, start = np.zeros(len(rings), np.bool_), 0, 0
    for index in range(len(rings)):
        crossing_count += crossing_counts[index]
        if crossing_count == 0 and index - start > ring_count // 2:
            is_start[index], start = True, index
    return is_start


def _undo_sort(columns: np.ndarray) -> np.ndarray:
    """Return the order in which (n,) `columns` ascend, if `std::sort` scrambled them; else 0..n."""
    order = np.empty(len(columns), np.intp)
    order[compute_introsort_order(find_sorted_groups(columns))] = identity = np.arange(len(columns))
    reversal_counts = [
        np.count_nonzero(np.diff(values) < 0) for values in (columns[order], columns)
    ]
    return order if 2 * reversal_counts[0] < reversal_counts[1] else identity


def _assign_columns(
    rings: np.ndarray, azimuths: np.ndarray, radii: np.ndarray, offsets: np.ndarray, step: float
) -> tuple[np.ndarray, float]:
    """Cluster offset-corrected azimuths; return (n,) column indices and the mean column step."""
    centres, columns = cluster_columns(
        compute_line_residuals(rings, 1 / radii, azimuths, offsets), step
    )
    gaps = np.diff(centres)
    regular_gaps = gaps[np.abs(gaps - step) < step / 4]
    return columns, float(regular_gaps.mean()) if len(regular_gaps) else step


@jit_kernel
def _compute_echo_indices(
    rings: np.ndarray, columns: np.ndarray, ring_count: int, column_count: int
) -> np.ndarray:
    """Return each return's index among those of its cell, at most MAX_ECHO_COUNT - 1."""
    echo_counts = np.zeros((ring_count, column_count), np.uint8)
    echoes = np.empty(len(rings), np.int32)
    for point_index in range(len(rings)):
        echoes[point_index] = echo_counts[rings[point_index], columns[point_index]]
        echo_counts[rings[point_index], columns[point_index]] = min(
            echoes[point_index] + 1, MAX_ECHO_COUNT - 1
        )
    return echoes
