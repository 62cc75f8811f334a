"""Steps 3 and 4 of the fit for ring-major clouds, such as KITTI's.

Such a cloud is flat, lists one ring after another and omits missing returns. Ring boundaries come
from the cumulative azimuth. Columns come from aligning all rings to one firing schedule.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import MAX_CELLS_PER_POINT, TAU
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.sensors.spinning.azimuth_fit import CellIndices, compute_azimuths_near
from octattention_ros.sensors.spinning.cone_fit import RingCones
from octattention_ros.sensors.spinning.pose_refinement import compute_radii
from octattention_ros.sensors.spinning.robust_statistics import (
    cluster_values,
    compute_line_residuals,
    estimate_quantile,
    find_common_step,
    subsample_indices,
    wrap_angles,
)

MAX_AZIMUTH_REVERSAL = TAU / 24  # largest backward step due to parallax or deskewing
MAX_AZIMUTH_OFFSET = TAU / 16
_HORIZONTAL_OFFSET_CANDIDATES = np.array(sorted(np.arange(-30, 31) * 0.002, key=abs))
_MAX_LASER_OFFSET = 0.5  # metres from the origin to a laser
_AZIMUTH_BIN_COUNT = 720
_BINS_PER_RADIAN = _AZIMUTH_BIN_COUNT / TAU
_MAX_TYPICAL_RING_COUNT = 256
_BINS_PER_STEP = 12
_SHORT_STEP_GAIN = 4  # weight of aligned short steps relative to aligned firings
_MAX_CONFLICTS_PER_SWAP = 0.2
_MIN_ECHO_FRACTION = 0.08  # below it, the octree takes the second echoes for less
BOUNDARY_SEARCH_RADIUS = 96  # points on each side of a ring boundary


class CumulativeAzimuth(NamedTuple):
    """The azimuth accumulated over the entire cloud, from the azimuth at which rings start."""

    angles: np.ndarray  # (n,), increasing by 2π per ring
    start_azimuth: float
    direction: float  # 1 for anticlockwise

    def compute_ring_indices(self) -> np.ndarray:
        """Return (n,) non-decreasing ring indices: the number of completed revolutions."""
        rings = np.maximum.accumulate(np.floor(self.angles / TAU).astype(np.int32))
        return rings - rings[0]

    def compute_ring_angles(self, rings: np.ndarray) -> np.ndarray:
        """Return each point's angle from the start of its ring, for (n,) sorted `rings`."""
        ring_starts = np.searchsorted(rings, np.arange(rings[-1] + 2, dtype=rings.dtype))
        middle_angles = self.angles[
            ((ring_starts[1:] + ring_starts[:-1]) // 2).clip(max=len(rings) - 1)
        ]
        angles = self.angles - np.repeat(TAU * np.floor(middle_angles / TAU), np.diff(ring_starts))
        is_miscounted = np.abs(angles - TAU / 2) > TAU * 3 / 4
        angles[is_miscounted] %= TAU
        return angles


@jit_helper
def compute_max_reversal(inverse_radius: float, near_inverse_radius: float, speed: float) -> float:
    """Return the largest backward step, in radians, that is parallax and not a gap in the returns.

    It grows at short range, and with the `speed`, in metres per revolution, of a deskewed sweep.
    """
    reversal = MAX_AZIMUTH_REVERSAL * (1 + 5 * (inverse_radius > near_inverse_radius))
    return min(reversal + speed * inverse_radius, TAU / 3)


def accumulate_azimuths(sensor_xyz: np.ndarray, speed: float) -> CumulativeAzimuth:
    """Accumulate the azimuth steps of `sensor_xyz`. Rings start where elevation changes most."""
    azimuths = compute_azimuths_near(sensor_xyz, np.zeros(sensor_xyz.shape[1]))
    inverse_radii = 1 / compute_radii(sensor_xyz)
    sample_indices = subsample_indices(len(azimuths) - 1, 1024)
    direction = (
        np.sign(
            estimate_quantile(
                wrap_angles(azimuths[sample_indices + 1] - azimuths[sample_indices]), 0.5
            )
        )
        or 1.0
    )
    angles, elevation_changes = _accumulate_steps(
        direction * azimuths,
        inverse_radii,
        sensor_xyz[2],
        3 * estimate_quantile(inverse_radii, 0.5),
        speed,
    )
    # Rings start at an azimuth between those of the cloud's last and first points.
    angles_before_first = (
        angles[0]
        + MAX_AZIMUTH_REVERSAL
        - np.arange(_AZIMUTH_BIN_COUNT) * (TAU / _AZIMUTH_BIN_COUNT)
    ) % TAU
    is_candidate = (
        angles_before_first
        <= (angles[0] - angles[-1] + MAX_AZIMUTH_REVERSAL) % TAU + MAX_AZIMUTH_REVERSAL
    )
    start_angle = (elevation_changes * is_candidate).argmax() * TAU / _AZIMUTH_BIN_COUNT
    return CumulativeAzimuth(angles - start_angle, direction * start_angle, direction)


@jit_kernel
def _accumulate_steps(
    azimuths: np.ndarray,
    inverse_radii: np.ndarray,
    z: np.ndarray,
    near_inverse_radius: float,
    speed: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) cumulative angles and the total elevation change across each azimuth bin.

    `azimuths` increase in the direction of rotation. A point whose inverse radius exceeds
    `near_inverse_radius` is at short range.
    """
    angles, elevation_changes = azimuths.copy(), np.zeros(_AZIMUTH_BIN_COUNT)
    for point_index in range(1, len(angles)):
        step = azimuths[point_index] - azimuths[point_index - 1]
        previous_inverse = inverse_radii[point_index - 1]
        current_inverse = inverse_radii[point_index]
        step -= TAU * np.rint(step * (1 / TAU))
        inverse_radius = max(previous_inverse, current_inverse)
        is_gap = step < -compute_max_reversal(inverse_radius, near_inverse_radius, speed)
        angles[point_index] = angles[point_index - 1] + step + TAU * is_gap
        slope_change = abs(
            z[point_index] * current_inverse - z[point_index - 1] * previous_inverse
        ) - _MAX_LASER_OFFSET * abs(current_inverse - previous_inverse)
        if slope_change > 0:
            first_bin = np.ceil(angles[point_index - 1] * _BINS_PER_RADIAN)
            last_bin = angles[point_index] * _BINS_PER_RADIAN
            for bin_index in range(int(first_bin), int(np.floor(last_bin)) + 1):
                elevation_changes[bin_index % _AZIMUTH_BIN_COUNT] += min(slope_change, 0.003)
    return angles, elevation_changes


def refine_ring_boundaries(
    rings: np.ndarray,
    cones: RingCones,
    get_sensor_xyz: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return `rings` with each boundary moved to minimise the points' distances to `cones`.

    `get_sensor_xyz` maps (m,) point indices and candidate rings to (3, m) sensor-frame coordinates.
    In a deskewed sweep these depend on the ring, whose end and start are a revolution apart.
    """
    rings, boundaries = rings.copy(), np.flatnonzero(rings[1:] != rings[:-1]) + 1
    midpoints = np.concatenate([[0], (boundaries[1:] + boundaries[:-1]) // 2, [len(rings)]])
    windows = boundaries[:, None] + np.arange(-BOUNDARY_SEARCH_RADIUS, BOUNDARY_SEARCH_RADIUS)
    is_in_interval = (windows >= midpoints[: len(boundaries), None]) & (
        windows < midpoints[1 : len(boundaries) + 1, None]
    )
    indices, window_sizes = windows[is_in_interval], is_in_interval.sum(axis=1)
    adjacent_rings = [
        np.repeat(rings[ring_points], window_sizes) for ring_points in (boundaries - 1, boundaries)
    ]
    previous_costs, next_costs = (
        np.sqrt(cones.compute_distances(candidate_rings, get_sensor_xyz(indices, candidate_rings)))
        for candidate_rings in adjacent_rings
    )
    rings[indices] = np.where(
        _split_runs(adjacent_rings[0], previous_costs - next_costs),
        adjacent_rings[1],
        adjacent_rings[0],
    )
    return rings


def compute_seam_mask(
    rings: np.ndarray, ring_angles: np.ndarray, seam_costs: np.ndarray | None
) -> np.ndarray:
    """Return the (n,) mask of points after a seam half a revolution from the start of each ring.

    The seam is the azimuth at which the sweep starts and ends. `seam_costs` (n,) is each point's
    cost of lying before the seam minus its cost of lying after it.
    """
    costs = np.sign(ring_angles - TAU / 2)
    if seam_costs is not None:
        np.copyto(costs, seam_costs, where=np.abs(ring_angles - TAU / 2) < MAX_AZIMUTH_REVERSAL)
    return _split_runs(rings, costs)


@jit_kernel
def _split_runs(labels: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Split each run of equal `labels` at the minimum prefix sum of `costs`; mask the suffixes."""
    is_after_split, run_start = np.zeros(len(labels), np.bool_), 0
    prefix_cost, min_cost, split_index = 0.0, 0.0, 0
    for point_index in range(len(labels)):
        prefix_cost += costs[point_index]
        if prefix_cost < min_cost:
            min_cost, split_index = prefix_cost, point_index + 1
        if point_index + 1 == len(labels) or labels[point_index + 1] != labels[run_start]:
            is_after_split[split_index : point_index + 1] = True
            run_start = point_index + 1
            prefix_cost = 0.0
            min_cost = 0.0
            split_index = point_index + 1
    return is_after_split


def drop_echo_steps(steps: np.ndarray) -> np.ndarray:
    """Return the azimuth `steps` between firings. Those between deskewed echoes are not quite 0."""
    return steps[steps > max(1e-5, estimate_quantile(steps, 0.7) / 8)]


def _estimate_azimuth_step(azimuths: np.ndarray) -> float:
    """Return the 40th percentile of the positive steps between successive `azimuths`."""
    sample_indices = subsample_indices(len(azimuths) - 1, 2048)
    steps = drop_echo_steps(azimuths[sample_indices + 1] - azimuths[sample_indices])
    return max(estimate_quantile(steps, 0.4), TAU / 16384) if len(steps) else 1.0


def estimate_ring_step(rings: np.ndarray, azimuths: np.ndarray) -> float:
    """Return the azimuth step of the ring with the most returns, for points in any order."""
    return _estimate_azimuth_step(np.sort(azimuths[rings == np.bincount(rings).argmax()]))


def estimate_cells_per_point(rings: np.ndarray, azimuths: np.ndarray, step: float) -> float:
    """Estimate grid cells per return at azimuth `step`. Ring alignment time grows with it."""
    return float(
        (rings.max() + 1) * (np.ptp(azimuths) + 3 * MAX_AZIMUTH_OFFSET) / step / len(rings)
    )


def estimate_ring_offsets(rings: np.ndarray, azimuths: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the (2, rings) offsets that align all rings to one firing schedule.

    `rings` is sorted and `azimuths` increase along each ring. The horizontal offset is the
    candidate whose parallax makes the steps at depth discontinuities multiples of the firing step.
    """
    ring_count, step = int(rings[-1]) + 1, _estimate_azimuth_step(azimuths)
    # Many short rings indicate another point order, and would be slow to align.
    is_fragmented = ring_count > max(len(rings) / ring_count, _MAX_TYPICAL_RING_COUNT)
    if is_fragmented or estimate_cells_per_point(rings, azimuths, step) > MAX_CELLS_PER_POINT:
        return np.zeros((2, ring_count))
    steps, inverse_radius_steps = np.diff(azimuths), np.diff(1 / radii)
    common_step = find_common_step(
        steps[np.abs(inverse_radius_steps) <= estimate_quantile(np.abs(inverse_radius_steps), 0.5)],
        step / 3.5,
    )
    offsets = np.zeros((2, ring_count))
    ring_starts = np.searchsorted(rings, np.arange(ring_count + 1))
    bin_width = step / _BINS_PER_STEP
    bin_count = 1 << int((np.ptp(azimuths) + 3 * MAX_AZIMUTH_OFFSET) / bin_width).bit_length()
    rings_by_size = np.argsort(-np.diff(ring_starts))[: np.count_nonzero(np.diff(ring_starts))]
    firing_bins = []
    for ring in rings_by_size:
        ring_slice = slice(ring_starts[ring], ring_starts[ring + 1])
        depth_jumps = (
            ring_starts[ring] + np.argsort(np.abs(inverse_radius_steps[ring_slice][:-1]))[-200:]
        )
        phases = (
            steps[depth_jumps]
            - _HORIZONTAL_OFFSET_CANDIDATES[:, None] * inverse_radius_steps[depth_jumps]
        ) * (TAU / (common_step or step))
        scores = np.cos(phases.astype(np.float32)).sum(1)
        offsets[1, ring] = _HORIZONTAL_OFFSET_CANDIDATES[
            (scores - 50 * np.abs(_HORIZONTAL_OFFSET_CANDIDATES)).argmax()
        ]
        angles = azimuths[ring_slice] - offsets[1, ring] / radii[ring_slice]
        firing_bins.append(np.rint(angles / bin_width).astype(int))
    offsets[0, rings_by_size] = (
        _align_rings(firing_bins, bin_count, int(MAX_AZIMUTH_OFFSET / bin_width)) * bin_width
    )
    return offsets


def _align_rings(firing_bins: list[np.ndarray], bin_count: int, max_shift: int) -> np.ndarray:
    """Return each ring's azimuth offset, in bins within ±`max_shift`, by FFT cross-correlation.

    `firing_bins` holds each ring's azimuth bin indices. Rings are aligned in growing batches to the
    rings already aligned, and then once more to all rings.
    """

    def compute_histogram(bin_indices: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(bin_indices & (bin_count - 1), weights, bin_count).astype("f4")

    def compute_spectrum(bin_indices: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.fft.rfft(compute_histogram(bin_indices, weights))

    candidate_shifts = np.arange(-max_shift, max_shift + 1)
    ring_shifts = np.zeros(len(firing_bins), int)
    short_step_weights = list(map(_compute_short_step_weights, firing_bins))
    # Transforms of several rows at once vectorise.
    spectra = np.fft.rfft(
        [
            (compute_histogram(values, None), compute_histogram(values, ring_weights))
            for values, ring_weights in zip(firing_bins, short_step_weights, strict=True)
        ]
    )
    gaussian_filter = np.exp(-2 * np.square(np.pi * np.fft.rfftfreq(bin_count)))
    # Evenly spaced firings correlate at many shifts; prefer the smallest.
    shift_prior = 1 - 0.002 * np.abs(candidate_shifts) / max(max_shift, 1)
    ring_count = len(firing_bins)
    density_filter = (gaussian_filter ** (_BINS_PER_STEP**2)).astype("f4")
    gaussian_filter = gaussian_filter.astype("f4")
    batch_ends = sorted({min(int(1.5**power), ring_count) for power in range(1, 19)})
    for batch_start, batch_end in [*itertools.pairwise(batch_ends), (0, ring_count)]:
        aligned_bins = np.concatenate(
            [firing_bins[ring] - ring_shifts[ring] for ring in range(batch_start or ring_count)]
        )
        firing_spectrum = compute_spectrum(aligned_bins)
        short_step_spectrum = compute_spectrum(
            aligned_bins, np.concatenate(short_step_weights[: batch_start or ring_count])
        )
        # Normalise by the local firing density, so that rings do not align by their gaps.
        density = np.fft.irfft(firing_spectrum * density_filter).clip(0)
        firing_template, short_step_template = (
            np.fft.irfft(values * gaussian_filter) / (density + 1e-3)
            for values in (firing_spectrum, short_step_spectrum)
        )
        # Flatten the peaks, so that rounding to bins does not decide the maximum.
        firing_template = firing_template.clip(max=1.5) + firing_template / 8
        template_spectra = np.fft.rfft(
            np.array(
                [
                    firing_template,
                    density / (density + 1e-3),
                    _SHORT_STEP_GAIN * short_step_template,
                ],
                "f4",
            )
        ).conj()
        products = spectra[batch_start:batch_end, :1] * template_spectra[:2].astype(np.complex64)
        products[:, 0] += spectra[batch_start:batch_end, 1] * template_spectra[2]
        results = np.fft.irfft(products)[..., candidate_shifts]
        for ring, (correlations, overlaps) in enumerate(results, batch_start):
            scores = correlations / (overlaps + len(firing_bins[ring]) / 4) * shift_prior
            ring_shifts[ring] = candidate_shifts[(scores - 1e-9 * candidate_shifts**2).argmax()]
    return ring_shifts


def _compute_short_step_weights(firing_bins: np.ndarray) -> np.ndarray:
    """Return zero-mean weights: positive before a short step, negative before a regular one.

    Where azimuths are coarsely rounded, as in KITTI, short steps distinguish the true azimuth
    offset from one that is wrong by a few columns, which would cost 10% more bits.
    """
    steps = np.diff(firing_bins, append=firing_bins[-1]) / _BINS_PER_STEP
    is_adjacent = (steps > 0.25) & (steps < 1.5)
    is_short = is_adjacent & (steps < 0.75)
    return is_short - is_adjacent * (is_short[is_adjacent].mean() if is_adjacent.any() else 0.0)


def assign_ring_major_cells(
    rings: np.ndarray, azimuths: np.ndarray, radii: np.ndarray, offsets: np.ndarray
) -> tuple[CellIndices, np.ndarray]:
    """Return each return's cell, and the (n,) mask of returns that have a cell of their own."""
    centres, columns = cluster_columns(
        compute_line_residuals(rings, 1 / radii, azimuths, offsets),
        _estimate_azimuth_step(azimuths),
    )
    centres, columns = add_echo_columns(centres, columns)
    is_assigned = resolve_column_conflicts(rings, columns, azimuths, len(centres))
    return CellIndices(rings, columns, (offsets.shape[1], len(centres))), is_assigned


def cluster_columns(angles: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Cluster `angles` into columns about `step` apart; return the centres and (n,) indices."""
    return cluster_values(angles, step / 8, 2 * TAU)


def add_echo_columns(centres: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Double the columns if many returns share the column of their predecessor, as echoes do."""
    is_echo = columns[1:] == columns[:-1]
    if np.count_nonzero(is_echo) <= _MIN_ECHO_FRACTION * len(columns):
        return centres, columns
    columns = 2 * columns
    columns[1:] += is_echo
    return centres.repeat(2), columns


def resolve_column_conflicts(
    rings: np.ndarray, columns: np.ndarray, azimuths: np.ndarray, column_count: int
) -> np.ndarray:
    """Return the (n,) mask of returns with a cell of their own; `columns` may be adjusted.

    Where rings were sorted by azimuth, as in KITTI, parallax swaps some returns. If the columns
    are accurate, each keeps its cell, and the point order codes the swaps.
    """
    is_assigned, swap_count = _mask_first_returns(rings, columns, column_count)
    conflict_count = len(rings) - np.count_nonzero(is_assigned)
    if conflict_count <= _MAX_CONFLICTS_PER_SWAP * swap_count <= len(rings) / 1000:
        return is_assigned
    return _force_ascending_columns(rings, columns, azimuths, column_count)


@jit_kernel
def _mask_first_returns(
    rings: np.ndarray, columns: np.ndarray, column_count: int
) -> tuple[np.ndarray, int]:
    """Return which returns are the first in their cell, and the number of short backward steps."""
    is_first, last_rings = np.empty(len(rings), np.bool_), np.full(column_count, -1, np.int32)
    swap_count = 0
    for index in range(len(rings)):
        column = np.uint32(columns[index])
        is_first[index], last_rings[column] = last_rings[column] != rings[index], rings[index]
    for index in range(len(rings) - 1):
        swap_count += 0 < columns[index] - columns[index + 1] < column_count // 2
    return is_first, swap_count


@jit_kernel
def _force_ascending_columns(
    rings: np.ndarray, columns: np.ndarray, azimuths: np.ndarray, column_count: int
) -> np.ndarray:
    """Adjust `columns` in place to increase strictly along each ring, with one wrap at the seam.

    Return the (n,) mask of returns for which a free column exists.
    """
    is_assigned = np.ones(len(rings), np.bool_)
    first_column, previous_column, column_limit = 0, -1, column_count
    ring, azimuth = -1, 0.0
    for point_index in range(len(rings)):
        previous_ring, previous_azimuth = ring, azimuth
        ring, azimuth = rings[point_index], azimuths[point_index]
        if ring != previous_ring:
            first_column, previous_column, column_limit = columns[point_index], -1, column_count
        elif azimuth < previous_azimuth - TAU / 2 and column_limit == column_count:
            previous_column, column_limit = -1, first_column
        column = max(columns[point_index], previous_column + 1)
        next_column = columns[np.uint64(min(point_index + 1, len(rings) - 1))]
        if column < next_column and column < column_limit:  # the usual case: no conflict
            columns[point_index] = previous_column = column
            continue
        is_ring_end = point_index + 1 == len(rings) or rings[point_index + 1] != ring
        blocks_next = not is_ring_end and previous_column < next_column <= column
        if blocks_next and previous_column + 1 < next_column:
            column, blocks_next = next_column - 1, False
            first_column = (
                min(first_column, column)
                if previous_column < 0 and column_limit == column_count
                else first_column
            )
        is_assigned[point_index] = column < column_limit and not blocks_next
        if is_assigned[point_index]:
            columns[point_index] = previous_column = column
    return is_assigned
