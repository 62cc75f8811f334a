"""Steps 3 and 4 of the fit for firing-major clouds, such as those of Velodyne drivers.

Such a cloud is flat, lists one firing after another and omits missing returns. Without a ring
field, rings come from clustering elevations. Columns come from the lasers' firing order.
"""

from typing import Any

import numpy as np

from octattention_ros.codec.range_image.sensor_model import MAX_ROW_COUNT
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.azimuth_fit import CellIndices, fit_azimuths, sample_columns
from octattention_ros.sensors.spinning.cone_fit import RingCones, find_nearest_cones, fit_cones
from octattention_ros.sensors.spinning.pose_refinement import compute_radii
from octattention_ros.sensors.spinning.ring_merging import merge_split_rings
from octattention_ros.sensors.spinning.robust_statistics import (
    cluster_values,
    compute_group_means,
    compute_line_residuals,
    estimate_quantile,
    subsample_indices,
)

MAX_ECHO_COUNT = 3  # returns per ray
_MIN_CLUSTER_WIDTH = 1.5e-4  # radians
_MAX_EXACT_NOISE = 2e-5  # metres: below it, clustering splits no laser
_AVERAGE_RADIUS, _MAX_RETURN_OFFSET = 128, 0.2  # returns; radians
_MIN_JUMP_RADIUS = 0.3  # metres: below it, an azimuth is too noisy to start a firing


def cluster_rings_by_elevation(
    sensor_xyz: np.ndarray, radial_offset: float, spread: float
) -> np.ndarray | None:
    """Return (n,) ring indices from elevation clusters refined by cone fits, or None on failure.

    `radial_offset` is the lasers' distance from the axis, and `spread` is the elevation noise.
    """
    if not np.isfinite(radial_offset):
        return None
    sample_indices = subsample_indices(sensor_xyz.shape[1], 30_000)
    sample_xyz = sensor_xyz[:, sample_indices]
    elevations = np.arctan2(sample_xyz[2], compute_radii(sample_xyz) - radial_offset)
    centres, rings = cluster_values(elevations, max(_MIN_CLUSTER_WIDTH, 3 * spread))
    if len(centres) > MAX_ROW_COUNT:
        return None
    for _ in range(2):
        ring_sizes = np.bincount(rings)
        cones, residuals = fit_cones(rings, len(ring_sizes), sample_xyz)
        noise = max(4 * estimate_quantile(np.abs(residuals.values), 0.7), 1e-5)
        distinct_rings = _find_distinct_rings(
            np.array(cones), rings, compute_radii(sample_xyz), sample_xyz[2], ring_sizes, noise
        )
        cones = _select_cones(cones, distinct_rings)
        rings = find_nearest_cones(cones, sample_xyz)
    rings = find_nearest_cones(cones, sensor_xyz)
    for _ in range(2 if noise > _MAX_EXACT_NOISE else 0):
        ring_count, height = len(cones.slope), estimate_quantile(cones.height[rings], 0.5)
        rings = merge_split_rings(rings, compute_radii(sensor_xyz), sensor_xyz[2], height)
        cones, _ = fit_cones(rings[sample_indices], rings.max() + 1, sample_xyz)
        sampled_rings = np.flatnonzero(np.bincount(rings[sample_indices]))
        if len(sampled_rings) == ring_count:
            break
        cones = _select_cones(cones, sampled_rings)
        rings = find_nearest_cones(cones, sensor_xyz)
    return rings


def _select_cones(cones: RingCones, indices: np.ndarray) -> RingCones:
    """Return the `cones` at `indices`, sorted by slope."""
    indices = indices[np.argsort(cones.slope[indices])]
    return RingCones(cones.height[indices], cones.slope[indices])


@jit_kernel
def _find_distinct_rings(
    cones: np.ndarray,
    rings: np.ndarray,
    radii: np.ndarray,
    z: np.ndarray,
    ring_sizes: np.ndarray,
    noise: float,
) -> np.ndarray:
    """Return the rings with under half their points within `noise` of a larger neighbour's cone.

    `cones` is (2, rings): heights and slopes.
    """
    overlap_counts = np.zeros(len(ring_sizes), np.int64)
    for point_index, ring in enumerate(rings):
        for neighbour in range(max(ring - 3, 0), min(ring + 4, len(ring_sizes))):
            is_larger = (ring_sizes[neighbour], neighbour) > (ring_sizes[ring], ring)
            residual = (
                z[point_index] - cones[0, neighbour] - cones[1, neighbour] * radii[point_index]
            )
            if is_larger and abs(residual) < noise:
                overlap_counts[ring] += 1
                break
    return np.flatnonzero(2 * overlap_counts < ring_sizes)


def estimate_return_offsets(azimuths: np.ndarray) -> np.ndarray:
    """Return the (n,) offsets of `azimuths` from their moving average, before rings are known."""
    padded = np.pad(azimuths, (_AVERAGE_RADIUS + 1, _AVERAGE_RADIUS), mode="reflect").cumsum()
    window = 2 * _AVERAGE_RADIUS + 1
    offsets = azimuths - (padded[window:] - padded[:-window]) / window
    return offsets * (np.abs(offsets) < _MAX_RETURN_OFFSET)  # else the window spans a gap


def estimate_azimuth_offsets(rings: np.ndarray, azimuths: np.ndarray) -> np.ndarray:
    """Return a coarse (n,) azimuth offset of each return's laser from the mean of its firing."""
    ring_count, ones = int(rings.max()) + 1, np.ones(len(rings))
    blocks = np.arange(len(rings), dtype=np.int32) // (4 * ring_count)
    offsets = np.zeros(len(rings))
    for _ in range(2):
        block_azimuths = compute_group_means(blocks, int(blocks[-1]) + 1, azimuths - offsets, ones)[
            blocks
        ]
        offsets = compute_group_means(rings, ring_count, azimuths - block_azimuths, ones)[rings]
    return offsets


def assign_firing_major_cells(
    rings: np.ndarray, azimuths: np.ndarray, sensor_xyz: np.ndarray
) -> tuple[CellIndices, np.ndarray]:
    """Return each return's cell and coarse (2, rows) offsets.

    A row is one echo of one laser. Rows are in firing order.
    """
    row_count = int(rings.max()) + 1
    advances = _compute_azimuth_advances(rings, row_count, azimuths)
    azimuth_step = (
        estimate_quantile(advances[advances > 1e-4], 0.3) if (advances > 1e-4).any() else 1.0
    )
    echoes = _compute_echo_indices(rings, row_count, advances < azimuth_step / 8)
    inverse_radii = 1 / compute_radii(sensor_xyz)
    is_first_echo = echoes == 0
    firing_order = _select_firing_order(rings[is_first_echo])
    ring_ranks = np.zeros(row_count, np.int32)
    ring_ranks[firing_order] = np.arange(len(firing_order))
    first_rank = _find_first_laser(
        ring_ranks[rings[is_first_echo]], len(firing_order), azimuths[is_first_echo], azimuth_step
    )
    ranks = (ring_ranks[rings] - first_rank) % len(firing_order)

    # Additional echoes follow either their first echo or the entire firing.
    slots = min(
        ranks * MAX_ECHO_COUNT + echoes, echoes * len(firing_order) + ranks, key=_count_restarts
    )
    is_slot_used = np.bincount(slots) > 0
    rows = (np.cumsum(is_slot_used, dtype=np.int32) - 1)[slots]
    row_count = int(np.count_nonzero(is_slot_used))

    # A firing starts where the row index does not increase, or where the azimuth jumps.
    is_firing_start = np.diff(rows, prepend=-1) <= 0
    initial_cells = _split_into_columns(rows, is_firing_start, row_count)
    sample_indices = sample_columns(initial_cells, 12_000)
    offsets = np.zeros((2, row_count))
    offsets = fit_azimuths(
        initial_cells.take(sample_indices),
        azimuths[sample_indices],
        sensor_xyz[:, sample_indices],
        offsets,
        3,
    )[0][1]
    steps = np.diff(compute_line_residuals(rows, inverse_radii, azimuths, offsets))
    is_jump = is_azimuth_jump(steps, azimuth_step, inverse_radii[1:], inverse_radii[:-1])
    is_reliable = np.take(offsets.any(axis=0), rows)
    is_jump &= is_reliable[1:] & is_reliable[:-1]
    # else the jumps are noise
    if np.count_nonzero(is_jump & ~is_firing_start[1:]) < initial_cells.shape[1]:
        is_firing_start[1:] |= is_jump
    return _split_into_columns(rows, is_firing_start, row_count), offsets


def is_azimuth_jump(
    step: Any, azimuth_step: float, inverse_radius: Any, previous_inverse_radius: Any
) -> Any:
    """Return whether `step` between corrected azimuths starts a firing, for scalars or arrays."""
    return (
        (np.abs(step) > 0.6 * azimuth_step + 0.005 * inverse_radius)
        & (inverse_radius < 1 / _MIN_JUMP_RADIUS)
        & (previous_inverse_radius < 1 / _MIN_JUMP_RADIUS)
    )


def _split_into_columns(
    rows: np.ndarray, is_firing_start: np.ndarray, row_count: int
) -> CellIndices:
    """Return cells whose column index increments wherever `is_firing_start` is set."""
    columns = np.cumsum(is_firing_start, dtype=np.int32)
    return CellIndices(rows, columns, (row_count, int(columns[-1]) + 1))


@jit_kernel
def _compute_azimuth_advances(
    rings: np.ndarray, ring_count: int, azimuths: np.ndarray
) -> np.ndarray:
    """Return each return's absolute azimuth step from the previous return of its ring."""
    previous_azimuths, advances = np.full(ring_count, np.inf), np.empty(len(rings))
    for point_index, ring in enumerate(rings):
        advances[point_index] = abs(azimuths[point_index] - previous_azimuths[ring])
        previous_azimuths[ring] = azimuths[point_index]
    return advances


@jit_kernel
def _compute_echo_indices(
    rings: np.ndarray, ring_count: int, is_same_ray: np.ndarray
) -> np.ndarray:
    """Return (n,) echo indices. `is_same_ray` marks returns on their ring's previous ray."""
    previous_echoes, echoes = np.zeros(ring_count, np.int32), np.empty(len(rings), np.int32)
    for point_index, ring in enumerate(rings):
        echoes[point_index] = previous_echoes[ring] = (
            (previous_echoes[ring] + 1) % MAX_ECHO_COUNT if is_same_ray[point_index] else 0
        )
    return echoes


def _select_firing_order(rings: np.ndarray) -> np.ndarray:
    """Return the estimated firing order, or that of the ring indices if it gives fewer firings.

    The estimate can fail if alternate firings use different lasers, as in the Hesai AT128.
    """

    def count_firings(order: np.ndarray) -> int:
        ranks = np.zeros(order.max() + 1, np.int32)
        ranks[order] = np.arange(len(order))
        return _count_restarts(ranks[rings])

    estimate = estimate_firing_order(rings)
    by_index = min(np.sort(estimate), np.sort(estimate)[::-1], key=count_firings)
    return by_index if count_firings(by_index) < 0.9 * count_firings(estimate) else estimate


def _count_restarts(slots: np.ndarray) -> int:
    return int(np.count_nonzero(slots[1:] <= slots[:-1]))


def estimate_firing_order(slots: np.ndarray) -> np.ndarray:
    """Return the distinct values of the (n,) `slots` in their cyclic firing order.

    This is a greedy topological sort of the transitions, starting at the most frequent slot.
    """
    slot_counts = np.bincount(slots)
    size, divisors = len(slot_counts), slot_counts.clip(1)
    transitions = slots[:-1].astype(np.intp) * size + slots[1:]
    transition_counts = np.bincount(transitions, minlength=size * size).reshape(size, size)
    np.fill_diagonal(transition_counts, 0)
    # For each slot, the fraction of its predecessors that are not yet in `order`.
    pending_fractions = transition_counts.sum(axis=0) / divisors
    pending_fractions[slot_counts == 0] = np.inf
    order, slot = np.empty(np.count_nonzero(slot_counts), np.int64), slot_counts.argmax()
    for rank in range(len(order)):
        order[rank], pending_fractions[slot] = slot, np.inf
        pending_fractions -= transition_counts[slot] / divisors
        slot = pending_fractions.argmin()
    return order


def _find_first_laser(
    ranks: np.ndarray, laser_count: int, azimuths: np.ndarray, azimuth_step: float
) -> int:
    """Return the rank, in the cyclic firing order, of the laser that starts a firing.

    Azimuth steps between lasers are constant within a firing, but have jitter between firings.
    """
    ranks, steps = ranks[:40_000], np.diff(azimuths[:40_000])
    pair_indices = np.flatnonzero((ranks[1:] - ranks[:-1]) % laser_count == 1)
    next_ranks = ranks[pair_indices + 1]
    steps = steps[pair_indices]
    weights = np.ones(len(pair_indices))
    for _ in range(3):
        jitter = np.abs(
            steps - compute_group_means(next_ranks, laser_count, steps, weights)[next_ranks]
        )
        weights = 1 / (1 + np.square(jitter * (10 / azimuth_step)))
    mean_jitters = np.nan_to_num(
        compute_group_means(
            next_ranks, laser_count, jitter.clip(max=azimuth_step / 10), np.ones(len(pair_indices))
        )
    )
    mean_jitters[np.bincount(next_ranks, minlength=laser_count) < len(ranks) / laser_count / 8] = 0
    is_significant = (
        mean_jitters.max() > 1.3 * np.sort(mean_jitters)[-min(2, laser_count)] + azimuth_step / 1000
    )
    return int(mean_jitters.argmax() if is_significant else ranks[0])
