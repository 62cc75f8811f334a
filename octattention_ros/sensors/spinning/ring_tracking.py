"""Assigns returns to the cached rings of a sensor, and unwraps their azimuths.

A segment is a run of consecutive returns whose azimuths are all within π of the segment's centre.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import TAU
from octattention_ros.jit import jit_kernel, jit_loop
from octattention_ros.sensors.spinning.azimuth_fit import CellIndices, unwrap_azimuths
from octattention_ros.sensors.spinning.cone_fit import RingCones
from octattention_ros.sensors.spinning.motion_tracking import Returns
from octattention_ros.sensors.spinning.ring_assignment import CalibrationState
from octattention_ros.sensors.spinning.ring_major import (
    BOUNDARY_SEARCH_RADIUS,
    MAX_AZIMUTH_REVERSAL,
    compute_max_reversal,
)
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile, subsample_indices

_UNWRAP_SAMPLE_SIZE = 512
_SEGMENTS_PER_ROW = 16  # of an organised ring-major cloud
_INITIAL_SEARCH_RADIUS = 12  # returns; a boundary that moves by over half of it is searched again
_MAX_BOUNDARY_COST = 0.01  # metres: the influence of one return on a segment boundary
_BOUNDARY_INERTIA = 1e-4  # metres: the cost of moving a boundary by one return
_CONE_TOLERANCE = 0.25  # of the difference in slope to the nearest other cone


class Segments(NamedTuple):
    starts: np.ndarray  # (segments + 1,) non-decreasing return indices, from 0 to n
    centres: np.ndarray  # (segments,) azimuths

    def unwrap_azimuths(self, azimuths: np.ndarray) -> None:
        """Unwrap the (n,) `azimuths`, in place."""
        _unwrap_segments(azimuths, self.starts, self.centres)

    def compute_rows(self) -> np.ndarray:
        """Return the (n,) int32 row of each return, for two segments in each row."""
        return _fill_rows(self.starts)


@jit_loop
def _unwrap_segments(azimuths: np.ndarray, starts: np.ndarray, centres: np.ndarray) -> None:
    for segment in range(len(centres)):
        values, centre = azimuths[starts[segment] : starts[segment + 1]], centres[segment]
        for index in range(len(values)):
            values[index] -= TAU * np.rint((values[index] - centre) * (1 / TAU))


@jit_kernel
def _fill_rows(starts: np.ndarray) -> np.ndarray:
    rows = np.empty(starts[-1], np.int32)
    for row in range(len(starts) // 2):
        rows[starts[2 * row] : starts[2 * row + 2]] = row
    return rows


def find_firing_major_segments(sensor_xyz: np.ndarray) -> Segments:
    """Return the segments of returns that are in approximate firing order."""
    return_count = sensor_xyz.shape[1]
    sample_indices = subsample_indices(return_count, _UNWRAP_SAMPLE_SIZE)
    centres = unwrap_azimuths(sensor_xyz.take(sample_indices, axis=1), sample_indices)
    return Segments(np.concatenate([[0], sample_indices[1:], [return_count]]), centres)


def find_organised_segments(
    sensor_xyz: np.ndarray, cells: CellIndices, point_indices: np.ndarray
) -> Segments:
    """Return the segments of a ring-major cloud whose `point_indices` give the `cells`."""
    row_count, column_count = cells.shape
    sample_indices = subsample_indices(len(point_indices), _UNWRAP_SAMPLE_SIZE)
    sample_indices = sample_indices[np.argsort(cells.columns[sample_indices])]
    columns = cells.columns[sample_indices]
    azimuths = unwrap_azimuths(sensor_xyz.take(sample_indices, axis=1), columns)
    first_columns = np.arange(_SEGMENTS_PER_ROW) * column_count // _SEGMENTS_PER_ROW
    centres = azimuths.take(np.searchsorted(columns, first_columns), mode="clip")
    first_points = np.arange(row_count + 1)[:, None] * column_count + first_columns
    starts = np.searchsorted(point_indices, first_points.ravel()[: 1 - _SEGMENTS_PER_ROW])
    return Segments(starts, np.tile(centres, row_count))


def find_ring_major_segments(
    returns: Returns,
    calibration: CalibrationState,
    direction: float,
    row_count: int,
    field_rows: np.ndarray | None,
) -> Segments:
    """Return the two half revolutions of each row of a flat ring-major cloud.

    `field_rows` (n,) are the rows that a ring field gives.
    """
    start_azimuth = calibration.ring_start_azimuth
    # Rings start between the azimuths of the cloud's last and first returns.
    angle_to_first = direction * (returns.azimuths[0] - start_azimuth) + MAX_AZIMUTH_REVERSAL
    gap = direction * (returns.azimuths[0] - returns.azimuths[-1]) + MAX_AZIMUTH_REVERSAL
    overlap = MAX_AZIMUTH_REVERSAL + calibration.speed * returns.inverse_radii[-1]
    if angle_to_first % TAU > gap % TAU + overlap:
        start_azimuth = float(returns.azimuths[0])
    starts = np.full(2 * row_count + 1, len(returns.azimuths))
    first_segment = 2 * calibration.has_leading_fragment if field_rows is None else 0
    starts[:first_segment] = 0
    _find_half_revolutions(
        returns.azimuths,
        returns.inverse_radii,
        3 * estimate_quantile(returns.inverse_radii, 0.5),
        calibration.speed,
        start_azimuth,
        direction,
        np.empty(0, np.int32) if field_rows is None else field_rows,
        starts[first_segment:],
    )
    centre_angles = np.array([0.25, 0.75 - calibration.is_seam_opposite]) * TAU
    return Segments(starts, np.tile(start_azimuth + direction * centre_angles, row_count))


@jit_loop
def _find_half_revolutions(
    azimuths: np.ndarray,
    inverse_radii: np.ndarray,
    near_inverse_radius: float,
    speed: float,
    start_azimuth: float,
    direction: float,
    field_rows: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Write to `starts` the first return of each half revolution from `start_azimuth`.

    If `field_rows` is not empty, it determines where each row starts.
    """
    segment, revolution, previous_phase, row = -1, 0, 0.0, -1
    max_reversal, last_segment = MAX_AZIMUTH_REVERSAL / TAU, len(starts) - 2
    for index in range(len(azimuths)):
        phase = (azimuths[index] - start_azimuth) * (direction / TAU)
        phase -= np.floor(phase)
        step, previous_phase = phase - previous_phase, phase
        if index == 0 or (len(field_rows) and field_rows[index] > row):
            row = max(field_rows[index], 0) if len(field_rows) else 0
            revolution = row - (phase > 1 - max_reversal)
            if len(field_rows):
                last_segment = 2 * row + 1
        elif abs(step) > max_reversal:
            inverse_radius = max(inverse_radii[index], inverse_radii[index - 1])
            reversal = compute_max_reversal(inverse_radius, near_inverse_radius, speed) / TAU
            revolution += int(step < -reversal) - int(step >= 1 - reversal)
        while segment < min(max(2 * revolution + (phase > 0.5), 2 * row), last_segment):
            segment += 1
            starts[segment] = index


def refine_segment_boundaries(
    segments: Segments,
    boundaries: np.ndarray,
    compute_distances: Callable[[np.ndarray, Segments, np.ndarray], np.ndarray],
) -> Segments:
    """Move the starts of the segments `boundaries` to minimise the distances to the rows' cones.

    `compute_distances` takes (m,) return indices, their segments and their rows.
    """
    for radius in (_INITIAL_SEARCH_RADIUS, BOUNDARY_SEARCH_RADIUS):
        if len(boundaries):
            starts = _search_boundaries(segments, boundaries, compute_distances, radius)
            boundaries = np.flatnonzero(2 * np.abs(starts - segments.starts) > radius)
            segments = Segments(starts, segments.centres)
    return segments


def _search_boundaries(
    segments: Segments,
    boundaries: np.ndarray,
    compute_distances: Callable[[np.ndarray, Segments, np.ndarray], np.ndarray],
    radius: int,
) -> np.ndarray:
    """Return `segments.starts` with the entries `boundaries` moved by up to `radius`."""
    starts, steps = segments.starts, np.arange(-radius, radius)
    windows = starts[boundaries, None] + steps
    indices = windows.ravel().clip(0, starts[-1] - 1)
    window_starts = np.arange(len(boundaries) + 1) * len(steps)
    previous_distances, next_distances = (
        compute_distances(
            indices,
            Segments(window_starts, segments.centres[candidates]),
            np.repeat((candidates // 2).astype(np.int32), len(steps)),
        )
        for candidates in (boundaries - 1, boundaries)
    )
    starts = starts.copy()
    _move_boundaries(
        starts, boundaries, (previous_distances - next_distances).reshape(windows.shape)
    )
    return starts


@jit_loop
def _move_boundaries(starts: np.ndarray, boundaries: np.ndarray, costs: np.ndarray) -> None:
    """Move `starts[boundaries]` to the minimum prefix sum of the (boundaries, window) `costs`."""
    radius = costs.shape[1] // 2
    for boundary_index in range(len(boundaries)):
        segment = boundaries[boundary_index]
        initial_start = starts[segment]
        window_start = initial_start - radius
        starts[segment] = max(window_start, starts[segment - 1])
        end = min(initial_start + radius, starts[segment + 1])
        prefix_cost = min_cost = 0.0
        for index in range(starts[segment], end):
            cost = costs[boundary_index, index - window_start]
            prefix_cost += min(max(cost, -_MAX_BOUNDARY_COST), _MAX_BOUNDARY_COST)
            prefix_cost += _BOUNDARY_INERTIA if index >= initial_start else -_BOUNDARY_INERTIA
            if prefix_cost < min_cost:
                min_cost, starts[segment] = prefix_cost, index + 1


def find_field_rings(
    ring_field: np.ndarray, point_indices: np.ndarray, ring_values: np.ndarray
) -> np.ndarray:
    """Return the int32 index in `ring_values` of each `ring_field[point_indices]`, or -1."""
    min_value = ring_values.min()
    rings_by_value = np.full(int(ring_values.max() - min_value) + 1, -1, np.int32)
    rings_by_value[(ring_values - min_value).astype(int)] = np.arange(len(ring_values))
    return _look_up_rings(ring_field.astype(float), point_indices, min_value, rings_by_value)


@jit_kernel
def _look_up_rings(
    values: np.ndarray, point_indices: np.ndarray, min_value: float, rings_by_value: np.ndarray
) -> np.ndarray:
    rings = np.empty(len(point_indices), np.int32)
    for index in range(len(rings)):
        value = values[np.uint64(point_indices[index])] - min_value
        rings[index] = rings_by_value[np.uint32(value)] if 0 <= value < len(rings_by_value) else -1
    return rings


def find_cone_rings(returns: Returns, cones: RingCones) -> np.ndarray:
    """Return the (n,) int32 index of each return's cone. `cones` are in firing order."""
    slope_gaps = np.abs(cones.slope - cones.slope[:, None]) + np.eye(len(cones.slope))
    tolerances = _CONE_TOLERANCE * slope_gaps.min(axis=0)
    return _search_cones(returns.sensor_xyz[2], returns.inverse_radii, *cones, tolerances)


@jit_kernel
def _search_cones(
    z: np.ndarray,
    inverse_radii: np.ndarray,
    heights: np.ndarray,
    slopes: np.ndarray,
    tolerances: np.ndarray,
) -> np.ndarray:
    """Take the first cone within its tolerance after that of the last return, else the nearest."""
    rings, ring_count, ring = np.empty(len(z), np.int32), np.uint64(len(slopes)), np.uint64(0)
    for index in range(len(rings)):
        min_error, nearest_ring = np.inf, ring
        for _ in range(len(slopes)):
            ring += np.uint64(1)
            ring = np.uint64(0) if ring == ring_count else ring
            error = abs((z[index] - heights[ring]) * inverse_radii[index] - slopes[ring])
            if error < tolerances[ring]:
                break
            if error < min_error:
                min_error, nearest_ring = error, ring
        else:
            ring = nearest_ring
        rings[index] = ring
    return rings
