"""The steady-state path of the fit: applies the cached calibration of a sensor to a new sweep.

Only the cells, the column azimuths and the motion are estimated. The residuals of a sample decide
whether the rows' calibration is refined, and whether the sweep needs a complete fit instead.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.sensors.spinning import cell_tracking, ring_tracking
from octattention_ros.sensors.spinning.azimuth_fit import (
    CellIndices,
    average_column_azimuths,
    compute_azimuths_near,
    fit_azimuths,
    sample_columns,
)
from octattention_ros.sensors.spinning.cell_tracking import MAX_COLUMN_COUNT_RATIO, TrackedCells
from octattention_ros.sensors.spinning.cone_fit import NOISE_FLOOR, RingCones, fit_cones
from octattention_ros.sensors.spinning.grid_assignment import (
    SensorFit,
    build_point_grid,
    is_valid_grid_shape,
)
from octattention_ros.sensors.spinning.motion_tracking import Motion, Returns, update_motion
from octattention_ros.sensors.spinning.pose_refinement import (
    compute_inverse_radii,
    transform_to_sensor_frame,
)
from octattention_ros.sensors.spinning.ring_assignment import (
    ACCEPTABLE_FIT_COST,
    CalibrationState,
    SweepReturns,
)
from octattention_ros.sensors.spinning.ring_tracking import Segments
from octattention_ros.sensors.spinning.robust_statistics import (
    compute_fit_cost,
    compute_line_residuals,
    estimate_quantile,
)
from octattention_ros.sensors.spinning.tracking_state import TrackingState

_MAX_MOTION_ITERATIONS = 12
_MOTION_CONVERGENCE_THRESHOLD = 5e-5  # metres of RMS change in the residuals
_TIME_ITERATION_COUNT = 3
_ROW_SAMPLE_SIZE = 4000
_MAX_UNASSIGNED_FRACTION = 0.002
# Beyond these ratios and margins, in bits per point, a cost differs significantly.
_ROW_FIT_COST_RATIO, _ROW_FIT_COST_MARGIN = 1.1, 0.015
_COMPLETE_FIT_COST_RATIO, _COMPLETE_FIT_COST_MARGIN = 1.25, 0.08
# To the columns of the last complete fit. Above it, misaligned rows may have split the clusters.
_MAX_CLUSTER_COUNT_RATIO = 1.01


class _RingAssignment(NamedTuple):
    returns: Returns  # with unwrapped azimuths
    motion: Motion
    state: TrackingState  # as it applies to this sweep
    assign_cells: Callable[[TrackingState], TrackedCells]


class _ColumnFit(NamedTuple):
    tracked_cells: TrackedCells
    column_azimuths: np.ndarray  # (columns,)
    fit_cost_bits: float


def track_sensor_model(
    sweep: SweepReturns, calibration: CalibrationState, is_strict: bool = True
) -> SensorFit | None:
    """Fit `sweep` with the rows of `calibration`; return None if they do not fit it.

    Unless `is_strict`, a fit that is worse than the last complete one is returned too.
    """
    if not (state := calibration.tracking_state):
        return None
    if not (assignment := _RingTracker(sweep, calibration, state).assign_rings()):
        return None
    state = assignment.state
    if not (fit := _fit_columns(sweep, assignment, state)):
        return None
    if _needs_row_fit(fit, state, calibration):
        state = _fit_rows(assignment.returns, fit.tracked_cells.cells, state)
        if not (fit := _fit_columns(sweep, assignment, state)):
            return None
        state = state._replace(row_fit_cost=fit.fit_cost_bits)
    if is_strict and not _is_acceptable(fit, state, calibration):
        return None

    azimuths, pose = fit.column_azimuths, calibration.pose
    if calibration.is_moving:
        pose = assignment.motion.shift_pose((azimuths[0] + azimuths[-1]) / 2)
    sensor_model = SpinningSensorModel(
        elevation=np.arctan(state.cones.slope),
        vertical_offset=state.cones.height,
        horizontal_offset=state.offsets[1],
        azimuth_offset=state.offsets[0],
        azimuth=azimuths,
        pose=pose,
        azimuth_offset_affects_time=bool(calibration.azimuth_offset_affects_time),
    )
    cells, is_assigned = fit.tracked_cells.cells, fit.tracked_cells.is_assigned
    return SensorFit(
        sensor_model,
        build_point_grid(sweep, calibration, cells, is_assigned),
        calibration._replace(pose=pose, fit_cost_bits=fit.fit_cost_bits, tracking_state=state),
    )


class _RingTracker:
    """Finds the ring and the sensor-frame position of each return of one sweep."""

    def __init__(
        self, sweep: SweepReturns, calibration: CalibrationState, state: TrackingState
    ) -> None:
        self._sweep, self._calibration, self._state = sweep, calibration, state
        zeros = np.zeros(len(sweep.point_indices))
        sensor_xyz = transform_to_sensor_frame(calibration.pose * [[1], [0], [0]], sweep.xyz, zeros)
        # For a moving sensor, these are only the first estimates.
        self._returns = Returns(
            sensor_xyz, compute_azimuths_near(sensor_xyz, zeros), compute_inverse_radii(sensor_xyz)
        )

    def assign_rings(self) -> _RingAssignment | None:
        """Return None if the ring source does not apply, or if the motion diverges."""
        sweep, calibration = self._sweep, self._calibration
        if calibration.ring_source.kind == "period":
            return self._assign_periodic()
        rings = None
        if calibration.ring_source.kind == "field":
            if (ring_field := sweep.get_ring_field(calibration)) is None:
                return None
            ring_values = self._state.layout.ring_values
            rings = ring_tracking.find_field_rings(ring_field, sweep.point_indices, ring_values)
        if calibration.is_ring_major:
            return self._assign_ring_major(rings)
        return self._assign_firing_major(rings)

    def _assign_periodic(self) -> _RingAssignment | None:
        sweep, sensor_xyz = self._sweep, self._returns.sensor_xyz
        cells = sweep.compute_periodic_cells(self._calibration)
        if cells.shape[0] != self._state.offsets.shape[1]:
            return None
        if self._calibration.is_ring_major:
            segments = ring_tracking.find_organised_segments(sensor_xyz, cells, sweep.point_indices)
        else:
            segments = ring_tracking.find_firing_major_segments(sensor_xyz)
        segments.unwrap_azimuths(self._returns.azimuths)
        if not (motion := self._estimate_motion(cells.rows)):
            return None
        returns = self._apply_motion(motion, sweep.xyz, self._returns, cells.rows)

        def assign_cells(state: TrackingState) -> TrackedCells:
            azimuths = cell_tracking.correct_azimuths(returns, cells.rows, state.offsets)
            return TrackedCells(cells, None, azimuths)

        return _RingAssignment(returns, motion, self._state, assign_cells)

    def _assign_ring_major(self, field_rings: np.ndarray | None) -> _RingAssignment | None:
        calibration, state = self._calibration, self._state
        row_count = state.offsets.shape[1]
        segments = ring_tracking.find_ring_major_segments(
            self._returns, calibration, state.layout.direction, row_count, field_rings
        )
        segments.unwrap_azimuths(self._returns.azimuths)
        if not (motion := self._estimate_motion(rows := segments.compute_rows())):
            return None
        # After deskewing, the two ends of a ring overlap in azimuth at the seam.
        is_seam_ambiguous = calibration.is_moving and calibration.is_seam_opposite
        is_ambiguous = np.tile([field_rings is None, is_seam_ambiguous], row_count)
        if len(boundaries := np.flatnonzero(is_ambiguous[1:]) + 1):
            initial_starts = segments.starts
            compute_distances = functools.partial(self._compute_cone_distances, motion)
            segments = ring_tracking.refine_segment_boundaries(
                segments, boundaries, compute_distances
            )
            if (segments.starts != initial_starts).any():
                segments.unwrap_azimuths(self._returns.azimuths)
                rows = segments.compute_rows()
        returns = self._apply_motion(motion, self._sweep.xyz, self._returns, rows)
        if calibration.azimuth_offset_affects_time:
            state = cell_tracking.rescale_azimuth_offsets(returns, rows, state)
        assign_cells = functools.partial(cell_tracking.track_ring_major_cells, returns, rows)
        return _RingAssignment(returns, motion, state, assign_cells)

    def _assign_firing_major(self, rings: np.ndarray | None) -> _RingAssignment | None:
        xyz, returns, calibration = self._sweep.xyz, self._returns, self._calibration
        ring_tracking.find_firing_major_segments(returns.sensor_xyz).unwrap_azimuths(
            returns.azimuths
        )
        first_rows, rows = self._state.layout.ring_rows[:, 0], None
        if calibration.is_moving and rings is not None:
            rows = first_rows.take(rings)
        if not (motion := self._estimate_motion(rows)):
            return None
        returns = self._apply_motion(motion, xyz, returns, rows)
        if rings is None:
            rings = self._find_cone_rings(returns)
            if calibration.is_moving:
                rows = first_rows.take(rings)
                returns = self._apply_motion(motion, xyz, returns, rows, 2)
        track_cells = (
            cell_tracking.track_unordered_cells
            if calibration.is_unordered
            else cell_tracking.track_firing_major_cells
        )
        return _RingAssignment(
            returns, motion, self._state, functools.partial(track_cells, returns, rings)
        )

    def _find_cone_rings(self, returns: Returns) -> np.ndarray:
        first_rows, (heights, slopes) = self._state.layout.ring_rows[:, 0], self._state.cones
        ring_cones = RingCones(heights[first_rows], slopes[first_rows])
        return ring_tracking.find_cone_rings(returns, ring_cones)

    def _estimate_motion(self, rows: np.ndarray | None) -> Motion | None:
        """Fit the motion to a sample; without (n,) `rows`, to the nearest cones.

        Return None if the iteration diverges.
        """
        calibration, state = self._calibration, self._state
        if not calibration.is_moving:
            return Motion(calibration.pose, 0.0, state.offsets)
        indices = self._sweep.sample_indices[::2]
        xyz, returns = self._sweep.xyz.take(indices, axis=1), self._returns.take(indices)
        motion = Motion(
            calibration.pose,
            (returns.azimuths.min() + returns.azimuths.max()) / 2,
            state.offsets * [[not calibration.azimuth_offset_affects_time], [1]],
        )
        sample_rows = None if rows is None else rows[indices]
        for _ in range(_MAX_MOTION_ITERATIONS):
            returns = motion.refine_returns(xyz, returns, sample_rows)
            if rows is None or sample_rows is None:
                sample_rows = state.layout.ring_rows[self._find_cone_rings(returns), 0]
            motion, residual_change = update_motion(motion, xyz, returns, sample_rows, state.cones)
            if not residual_change > _MOTION_CONVERGENCE_THRESHOLD:
                break
        return motion if np.isfinite(residual_change) else None

    def _apply_motion(
        self,
        motion: Motion,
        xyz: np.ndarray,
        returns: Returns,
        rows: np.ndarray | None,
        iteration_count: int = _TIME_ITERATION_COUNT,
    ) -> Returns:
        """Return `xyz` in the sensor frame, starting from the estimates `returns`."""
        for _ in range(iteration_count if self._calibration.is_moving else 0):
            returns = motion.refine_returns(xyz, returns, rows)
        if self._calibration.is_moving and not self._calibration.is_ring_major:
            returns = motion.refine_near_returns(xyz, returns, rows)
        return returns

    def _compute_cone_distances(
        self, motion: Motion, indices: np.ndarray, segments: Segments, rows: np.ndarray
    ) -> np.ndarray:
        """Return the vertical distances of the returns `indices` from the cones of `rows`."""
        returns = self._returns.take(indices)
        if self._calibration.is_moving:
            segments.unwrap_azimuths(returns.azimuths)
            xyz = self._sweep.xyz.take(indices, axis=1)
            returns = self._apply_motion(motion, xyz, returns, rows)
        return np.abs(_compute_vertical_residuals(returns, rows, self._state.cones))


def _compute_vertical_residuals(returns: Returns, rows: np.ndarray, cones: RingCones) -> np.ndarray:
    """Return the (n,) heights, in metres, of `returns` above the cones of their `rows`."""
    radii = 1 / returns.inverse_radii
    return compute_line_residuals(rows, radii, returns.sensor_xyz[2], np.array(cones))


def _fit_columns(
    sweep: SweepReturns, assignment: _RingAssignment, state: TrackingState
) -> _ColumnFit | None:
    """Assign cells and estimate the column azimuths. Return None if the grid is too large."""
    cells, _, corrected_azimuths, initial_azimuths = tracked_cells = assignment.assign_cells(state)
    if not is_valid_grid_shape(sweep, cells):
        return None
    indices = sweep.sample_indices[::2]
    sample, sample_cells = assignment.returns.take(indices), cells.take(indices)
    vertical = _compute_vertical_residuals(sample, sample_cells.rows, state.cones)
    vertical *= (1 / np.hypot(1, state.cones.slope))[sample_cells.rows]
    column_azimuths = average_column_azimuths(
        cells,
        corrected_azimuths,
        assignment.returns.inverse_radii,
        max(2 * estimate_quantile(np.abs(vertical), 0.5), NOISE_FLOOR),
        1 if state.row_fit_cost < ACCEPTABLE_FIT_COST else 2,
        initial_azimuths,
    )
    lateral = corrected_azimuths[indices] - column_azimuths[sample_cells.columns]
    lateral /= sample.inverse_radii
    residuals = np.sqrt(vertical * vertical + lateral * lateral)
    return _ColumnFit(tracked_cells, column_azimuths, compute_fit_cost(residuals, sweep.tolerance))


def _has_clustered_columns(calibration: CalibrationState) -> bool:
    is_flat_ring_major = calibration.is_ring_major and calibration.ring_source.kind != "period"
    return is_flat_ring_major or calibration.is_unordered


def _needs_row_fit(fit: _ColumnFit, state: TrackingState, calibration: CalibrationState) -> bool:
    """Return whether the cost has changed since the rows were fitted, or clusters have split."""
    min_cost, max_cost = sorted((fit.fit_cost_bits, state.row_fit_cost))
    max_cluster_count = _MAX_CLUSTER_COUNT_RATIO * state.layout.column_count
    return max_cost > _ROW_FIT_COST_RATIO * min_cost + _ROW_FIT_COST_MARGIN or (
        _has_clustered_columns(calibration) and len(fit.column_azimuths) > max_cluster_count
    )


def _fit_rows(returns: Returns, cells: CellIndices, state: TrackingState) -> TrackingState:
    """Refine the cones and offsets on a sample. A row without returns keeps its values."""
    indices = sample_columns(cells, _ROW_SAMPLE_SIZE)
    sample, sample_cells = returns.take(indices), cells.take(indices)
    azimuth_fit, _ = fit_azimuths(
        sample_cells, sample.azimuths, sample.sensor_xyz, state.offsets, 2
    )
    sample.sensor_xyz[2] = _compute_vertical_residuals(sample, sample_cells.rows, state.cones)
    update, _ = fit_cones(sample_cells.rows, cells.shape[0], sample.sensor_xyz)
    cones = RingCones(state.cones.height + update.height, state.cones.slope + update.slope)
    return state._replace(cones=cones, offsets=azimuth_fit.offsets)


def _is_acceptable(fit: _ColumnFit, state: TrackingState, calibration: CalibrationState) -> bool:
    """Return whether `fit` is about as good as the last complete fit."""
    max_cost = _COMPLETE_FIT_COST_RATIO * state.complete_fit_cost + _COMPLETE_FIT_COST_MARGIN
    is_clustered = _has_clustered_columns(calibration)
    max_column_ratio = _MAX_CLUSTER_COUNT_RATIO**2 if is_clustered else MAX_COLUMN_COUNT_RATIO
    rows, is_assigned = fit.tracked_cells.cells.rows, fit.tracked_cells.is_assigned
    # If a cloud starts and ends within a firing, the first row may be wrong: that laser may have
    # had no return in the first firing of the search. One complete fit decides.
    is_firing_major = calibration.ring_source.kind != "period" and not is_clustered
    if is_firing_major and rows[-1] < rows[0] and not calibration.is_refitted:
        return False
    return bool(
        fit.fit_cost_bits < max_cost
        and len(fit.column_azimuths) <= max_column_ratio * state.layout.column_count
        and (
            is_assigned is None
            or np.count_nonzero(is_assigned) >= (1 - _MAX_UNASSIGNED_FRACTION) * len(is_assigned)
        )
    )
