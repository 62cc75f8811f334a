"""Steps 4 and 5 of the fit: assign returns to grid cells, then fit the sensor model to them."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import (
    MAX_CELLS_PER_POINT,
    MAX_ROW_COUNT,
    TAU,
    PointGrid,
    SpinningSensorModel,
)
from octattention_ros.jit import jit_loop
from octattention_ros.sensors.spinning.azimuth_fit import (
    AzimuthFit,
    CellIndices,
    compute_azimuths_near,
    estimate_column_azimuths,
    fit_azimuths,
    sample_columns,
)
from octattention_ros.sensors.spinning.cone_fit import RingCones, fit_cones
from octattention_ros.sensors.spinning.firing_major import assign_firing_major_cells
from octattention_ros.sensors.spinning.pose_refinement import (
    Residuals,
    compute_radii,
    refine_pose,
    transform_to_sensor_frame,
)
from octattention_ros.sensors.spinning.ring_assignment import (
    CalibrationState,
    RingAssignment,
    SweepReturns,
)
from octattention_ros.sensors.spinning.ring_major import (
    assign_ring_major_cells,
    estimate_cells_per_point,
    estimate_ring_offsets,
    estimate_ring_step,
)
from octattention_ros.sensors.spinning.robust_statistics import compute_fit_cost, estimate_quantile
from octattention_ros.sensors.spinning.tracking_state import create_tracking_state
from octattention_ros.sensors.spinning.unordered_firings import (
    assign_unordered_cells,
    estimate_unordered_offsets,
)

_SAMPLE_SIZE = 5000
_MAX_UNORDERED_CELLS_PER_POINT = 5


class SensorFit(NamedTuple):
    """The result of the fit: the model, each point's cell, and the state for the next sweep."""

    sensor_model: SpinningSensorModel
    grid: PointGrid
    calibration: CalibrationState
    is_cached: bool = False  # whether the previous calibration was reused without a search


class _SampleFit(NamedTuple):
    """The elevation and azimuth models of a sample, with their residuals."""

    cones: RingCones
    vertical: Residuals
    azimuth_fit: AzimuthFit
    lateral: Residuals


class _MotionFit(NamedTuple):
    """The motion under one timing model. Instances are ordered by their first two fields."""

    fit_cost_bits: float
    azimuth_offset_affects_time: bool
    pose: np.ndarray
    sample_fit: _SampleFit


def fit_grid(sweep: SweepReturns, assignment: RingAssignment) -> SensorFit | None:
    """Assign the returns of `sweep` to cells and fit the sensor model.

    Return None if the grid is too large or too sparse, or if the model is not finite.
    """
    calibration = assignment.calibration
    sensor_xyz, azimuths = sweep.to_sensor_frame(assignment)
    is_assigned: np.ndarray | None = None
    offsets = calibration.offsets
    if assignment.column_indices is not None:
        cells = sweep.compute_periodic_cells(calibration)
    elif calibration.is_ring_major:
        cells, is_assigned, calibration = _fit_ring_major_cells(assignment, azimuths, sensor_xyz)
        offsets = calibration.offsets
    elif calibration.is_unordered:
        direction = (
            np.sign(estimate_quantile(azimuths[len(azimuths) // 2 :] - azimuths[0], 0.5)) or 1.0
        )
        laser_offsets = calibration.laser_offsets
        step = estimate_ring_step(assignment.ring_indices, azimuths)
        if (
            estimate_cells_per_point(assignment.ring_indices, azimuths, step)
            > _MAX_UNORDERED_CELLS_PER_POINT
        ):
            return None
        if laser_offsets is None or laser_offsets.shape[1] != assignment.ring_indices.max() + 1:
            laser_offsets = estimate_unordered_offsets(
                assignment.ring_indices, direction * azimuths, sensor_xyz, step
            )
        cells = assign_unordered_cells(
            assignment.ring_indices,
            direction * azimuths,
            compute_radii(sensor_xyz),
            laser_offsets,
            step,
        )
        calibration = calibration._replace(laser_offsets=laser_offsets)
        offsets = np.zeros((2, cells.shape[0]))
        offsets[:, cells.rows] = direction * laser_offsets[:, assignment.ring_indices]
    else:
        cells, offsets = assign_firing_major_cells(assignment.ring_indices, azimuths, sensor_xyz)
    if not is_valid_grid_shape(sweep, cells):
        return None
    row_count = cells.shape[0]
    if offsets is None or offsets.shape[1] != row_count:
        offsets = np.zeros((2, row_count))
    sensor_model, calibration = _fit_model_to_cells(
        sweep, calibration, cells, offsets, azimuths, sensor_xyz
    )
    if not all(np.isfinite(values).all() for values in sensor_model):
        return None
    if is_assigned is None:
        calibration = calibration._replace(
            offsets=np.array([sensor_model.azimuth_offset, sensor_model.horizontal_offset])
        )
    grid = build_point_grid(sweep, calibration, cells, is_assigned)
    row_rings = np.arange(row_count)
    row_rings[cells.rows] = assignment.ring_indices
    tracking_state = create_tracking_state(
        sensor_model, grid, row_rings, sweep.get_ring_field(calibration), calibration.fit_cost_bits
    )
    return SensorFit(sensor_model, grid, calibration._replace(tracking_state=tracking_state))


def is_valid_grid_shape(sweep: SweepReturns, cells: CellIndices) -> bool:
    """Return whether the shape of `cells` is within the limits of a range image for `sweep`."""
    row_count, column_count = cells.shape
    max_cell_count = MAX_CELLS_PER_POINT * sweep.points.size
    return row_count <= MAX_ROW_COUNT and row_count * column_count <= max_cell_count


def _fit_ring_major_cells(
    assignment: RingAssignment, azimuths: np.ndarray, sensor_xyz: np.ndarray
) -> tuple[CellIndices, np.ndarray, CalibrationState]:
    """Return the cells, the (n,) mask of assigned returns, and the calibration with new offsets."""
    direction = np.sign(estimate_quantile(np.diff(azimuths), 0.5)) or 1.0
    radii = compute_radii(sensor_xyz)
    offsets, column_count = assignment.calibration.offsets, assignment.calibration.column_count
    increasing_azimuths = direction * azimuths
    increasing_azimuths -= increasing_azimuths.min()
    if offsets is None or offsets.shape[1] != assignment.ring_indices[-1] + 1:
        offsets = direction * estimate_ring_offsets(
            assignment.ring_indices, increasing_azimuths, radii
        )
        column_count = 0
    cells, is_assigned = assign_ring_major_cells(
        assignment.ring_indices, increasing_azimuths, radii, direction * offsets
    )
    # A slightly misaligned ring creates extra columns. A sample is too small to correct it.
    if cells.shape[1] > 1.006 * column_count:
        (_, offsets), _ = fit_azimuths(
            cells, azimuths, sensor_xyz, offsets, 2 if column_count else 4
        )
        cells, is_assigned = assign_ring_major_cells(
            assignment.ring_indices, increasing_azimuths, radii, direction * offsets
        )
        column_count = cells.shape[1]
    return (
        cells,
        is_assigned,
        assignment.calibration._replace(offsets=offsets, column_count=column_count),
    )


def _fit_model_to_cells(
    sweep: SweepReturns,
    calibration: CalibrationState,
    cells: CellIndices,
    offsets: np.ndarray,
    azimuths: np.ndarray,
    sensor_xyz: np.ndarray,
) -> tuple[SpinningSensorModel, CalibrationState]:
    """Fit the sensor model to `cells`, starting from `offsets`; also update `calibration`.

    Row parameters and the pose are fitted to a sample. Column azimuths use all returns.
    """
    sample_indices = sample_columns(cells, _SAMPLE_SIZE)
    sample_cells, row_count = cells.take(sample_indices), cells.shape[0]

    def fit_sample(sensor_xyz: np.ndarray, iteration_count: int = 2) -> _SampleFit:
        sample_azimuths = compute_azimuths_near(sensor_xyz, azimuths[sample_indices])
        return _SampleFit(
            *fit_cones(sample_cells.rows, row_count, sensor_xyz),
            *fit_azimuths(sample_cells, sample_azimuths, sensor_xyz, offsets, iteration_count),
        )

    cones, vertical, azimuth_fit, lateral = fit_sample(
        sensor_xyz.take(sample_indices, axis=1), 3 + 2 * (not offsets.any())
    )
    offsets = azimuth_fit.offsets
    column_azimuths = estimate_column_azimuths(cells, azimuths, sensor_xyz, offsets, lateral)
    if calibration.is_moving:
        sample_xyz = sweep.xyz.take(sample_indices, axis=1)
        column_times = (column_azimuths - column_azimuths[[0, -1]].mean()) / TAU

        def compute_times(timed_cells: CellIndices, offset_affects_time: bool) -> np.ndarray:
            return (
                column_times[timed_cells.columns]
                + (offsets[0] * (offset_affects_time / TAU))[timed_cells.rows]
            )

        def compute_residuals(sensor_xyz: np.ndarray) -> list[Residuals]:
            sample_fit = fit_sample(sensor_xyz)
            return [sample_fit.vertical, sample_fit.lateral]

        def fit_motion(offset_affects_time: bool) -> _MotionFit:
            sample_times = compute_times(sample_cells, offset_affects_time)
            pose = refine_pose(calibration.pose, sample_xyz, sample_times, 3, compute_residuals, 4)
            sample_fit = fit_sample(transform_to_sensor_frame(pose, sample_xyz, sample_times), 3)
            residuals = np.hypot(sample_fit.vertical.values, sample_fit.lateral.values)
            return _MotionFit(
                compute_fit_cost(residuals, sweep.tolerance), offset_affects_time, pose, sample_fit
            )

        timing_models = (
            (False, True)
            if calibration.azimuth_offset_affects_time is None
            else (calibration.azimuth_offset_affects_time,)
        )
        _, offset_affects_time, pose, (cones, vertical, azimuth_fit, lateral) = min(
            map(fit_motion, timing_models)
        )
        calibration = calibration._replace(
            pose=pose, azimuth_offset_affects_time=offset_affects_time
        )
        sensor_xyz = transform_to_sensor_frame(
            pose, sweep.xyz, compute_times(cells, offset_affects_time)
        )
        offsets = azimuth_fit.offsets
        column_azimuths = estimate_column_azimuths(
            cells, compute_azimuths_near(sensor_xyz, azimuths), sensor_xyz, offsets, lateral
        )
    sensor_model = SpinningSensorModel(
        elevation=np.arctan(cones.slope),
        vertical_offset=cones.height,
        horizontal_offset=offsets[1],
        azimuth_offset=offsets[0],
        azimuth=column_azimuths,
        pose=calibration.pose,
        azimuth_offset_affects_time=bool(calibration.azimuth_offset_affects_time),
    )
    fit_cost_bits = compute_fit_cost(np.hypot(vertical.values, lateral.values), sweep.tolerance)
    return sensor_model, calibration._replace(fit_cost_bits=fit_cost_bits)


def build_point_grid(
    sweep: SweepReturns,
    calibration: CalibrationState,
    cells: CellIndices,
    is_assigned: np.ndarray | None,
) -> PointGrid:
    """Return the grid of point indices for `cells`, omitting returns that are not assigned."""
    is_ring_major = calibration.is_ring_major
    if calibration.ring_source.kind == "period":  # invalid points have cells too
        cell_points = np.arange(cells.shape[0] * cells.shape[1], dtype=np.int32)
        cell_points[sweep.points.size :] = -1
        cell_points = cell_points.reshape(cells.shape, order="C" if is_ring_major else "F")
        start_columns = np.zeros(cells.shape[0], np.int32)
        return PointGrid(np.ascontiguousarray(cell_points), is_ring_major, start_columns)
    if is_assigned is None:
        is_assigned = np.ones(len(cells.rows), bool)
    cell_points = np.full(cells.shape, -1, np.int32)
    start_columns = np.zeros(cells.shape[0], np.int32)
    _scatter_point_indices(
        cells.rows, cells.columns, is_assigned, sweep.point_indices, cell_points, start_columns
    )
    start_columns *= is_ring_major and calibration.is_seam_opposite
    return PointGrid(cell_points, is_ring_major, start_columns)


@jit_loop
def _scatter_point_indices(
    rows: np.ndarray,
    columns: np.ndarray,
    is_assigned: np.ndarray,
    point_indices: np.ndarray,
    cell_points: np.ndarray,
    start_columns: np.ndarray,
) -> None:
    """Write `point_indices` to `cell_points`, and each row's start column if `rows` is sorted."""
    max_row = -1
    for index in range(len(rows)):
        if is_assigned[index]:
            row, column = rows[index], columns[index]
            cell_points[np.uint32(row), np.uint32(column)] = point_indices[index]
            if row > max_row:
                max_row, start_columns[row] = row, column
