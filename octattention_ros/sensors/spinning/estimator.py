"""Entry point of the fit: reuses the previous sweep's calibration, or searches for a new one."""

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.cell_tracking import MAX_COLUMN_COUNT_RATIO
from octattention_ros.sensors.spinning.grid_assignment import SensorFit, fit_grid
from octattention_ros.sensors.spinning.hypothesis_search import HypothesisSearch
from octattention_ros.sensors.spinning.initial_pose import find_return_pairs
from octattention_ros.sensors.spinning.ring_assignment import (
    ACCEPTABLE_FIT_COST,
    MAX_FIT_COORDINATE,
    CalibrationState,
    RingAssignment,
    SweepReturns,
)
from octattention_ros.sensors.spinning.tracking import track_sensor_model
from octattention_ros.sensors.spinning.zero_range_returns import find_zero_range_returns

FIT_TOLERANCE = 0.001  # metres: a residual that is negligible at typical error bounds
MIN_RETURN_COUNT = 512
_MAX_ACCEPTABLE_GRID_COST = 2.5
_MAX_REFIT_COUNT = 3


def fit_sensor_model(
    points: np.ndarray,
    xyz: np.ndarray,
    valid_mask: np.ndarray,
    tolerance: float,
    calibration: CalibrationState | None,
    drift: np.ndarray | None = None,
) -> SensorFit | None:
    """Fit a sensor model to the structured array `points`; return None if no model fits.

    `xyz` (3, n) and `valid_mask` (n,) describe `points`. `tolerance` is the residual, in metres,
    that is negligible. `calibration` comes from the previous sweep and is reused if it still fits.
    `drift` (3,) is the sensor's approximate displacement, if it is known to pass near the origin.
    """
    usable_mask = _compute_usable_mask(xyz, valid_mask)
    if calibration and (fit := _fit_by_tracking(points, xyz, usable_mask, tolerance, calibration)):
        return fit
    usable_mask[find_zero_range_returns(xyz, usable_mask)] = False
    if np.count_nonzero(usable_mask) < MIN_RETURN_COUNT:
        return None
    with np.errstate(all="ignore"):
        sweep = SweepReturns(points, xyz, usable_mask, tolerance)
        fit = _fit_with_calibration(sweep, calibration) if calibration else None
        if fit and calibration and _needs_realignment(fit.calibration, calibration):
            fit = _fit_with_calibration(sweep, fit.calibration._replace(offsets=None))
        if (
            not (calibration and fit)
            or _has_higher_cost(fit.calibration, calibration)
            or _has_split_columns(fit, calibration)
        ):
            fit = _fit_by_search(sweep, drift)
            return fit and _set_provisional(fit, not _is_acceptable(fit))
        # A calibration that was searched on a noisy sweep may be a poor one for a clean sweep.
        if calibration.is_provisional or _has_higher_cost(calibration, fit.calibration):
            return _set_provisional(_select_best_fit(_fit_by_search(sweep), fit) or fit, False)
        return _mark_cached(fit, calibration, is_refitted=True)


def _mark_cached(fit: SensorFit, calibration: CalibrationState, is_refitted: bool) -> SensorFit:
    """Return `fit` as a reuse of `calibration`, whose fit cost remains that of its search."""
    calibration = fit.calibration._replace(
        fit_cost_bits=calibration.fit_cost_bits, is_refitted=is_refitted
    )
    return fit._replace(calibration=calibration, is_cached=True)


@np.errstate(all="ignore")
def _fit_by_tracking(
    points: np.ndarray,
    xyz: np.ndarray,
    usable_mask: np.ndarray,
    tolerance: float,
    calibration: CalibrationState,
) -> SensorFit | None:
    """Return the fit of the steady-state path, or None if `calibration` no longer holds."""
    if calibration.is_provisional:
        return None
    sweep = _select_tracked_returns(points, xyz, usable_mask, tolerance, calibration)
    fit = sweep and track_sensor_model(sweep, calibration)
    if (
        not fit
        or _has_higher_cost(fit.calibration, calibration)
        or _has_higher_cost(calibration, fit.calibration)
    ):
        return None
    return _mark_cached(fit, calibration, calibration.is_refitted)


@np.errstate(all="ignore")
def apply_calibration(
    points: np.ndarray,
    xyz: np.ndarray,
    valid_mask: np.ndarray,
    tolerance: float,
    calibration: CalibrationState,
    refits: bool,
) -> SensorFit | None:
    """Track `calibration`, or refit it if `refits`, with no search, however poor the result."""
    usable_mask = _compute_usable_mask(xyz, valid_mask)
    if not (sweep := _select_tracked_returns(points, xyz, usable_mask, tolerance, calibration)):
        return None
    if refits:
        return _fit_with_calibration(sweep, calibration)
    fit = track_sensor_model(sweep, calibration, is_strict=False)
    is_finite = fit and all(np.isfinite(values).all() for values in fit.sensor_model)
    return fit if is_finite else None


def _select_tracked_returns(
    points: np.ndarray,
    xyz: np.ndarray,
    usable_mask: np.ndarray,
    tolerance: float,
    calibration: CalibrationState,
) -> SweepReturns | None:
    """Return the usable returns that have a range, or None if there are too few."""
    if calibration.pose.any():  # otherwise zero-range returns are at the origin, and invalid
        usable_mask = usable_mask.copy()
        usable_mask[find_zero_range_returns(xyz, usable_mask)] = False
    if np.count_nonzero(usable_mask) < MIN_RETURN_COUNT:
        return None
    return SweepReturns(points, xyz, usable_mask, tolerance)


def _has_split_columns(fit: SensorFit, reference: CalibrationState) -> bool:
    """Return whether a deskewed `fit` has both more columns and a higher cost than `reference`.

    Stale azimuth offsets then spread each firing over several columns, at little fit cost.
    """
    if not (reference.is_moving and (state := reference.tracking_state)):
        return False
    return (
        len(fit.sensor_model.azimuth) > MAX_COLUMN_COUNT_RATIO * state.layout.column_count
        and fit.calibration.fit_cost_bits > 2 * reference.fit_cost_bits
    )


def _has_higher_cost(calibration: CalibrationState, reference: CalibrationState) -> bool:
    """Return whether the fit cost of `calibration` is significantly above that of `reference`."""
    return not calibration.fit_cost_bits < 1.5 * reference.fit_cost_bits + ACCEPTABLE_FIT_COST


def _needs_realignment(refitted: CalibrationState, cached: CalibrationState) -> bool:
    """Return whether a change of yaw rate may have scaled the azimuth offsets of `cached`."""
    return cached.is_moving and cached.is_ring_major and _has_higher_cost(refitted, cached)


def _set_provisional(fit: SensorFit, is_provisional: bool) -> SensorFit:
    return fit._replace(calibration=fit.calibration._replace(is_provisional=is_provisional))


def _fit_with_calibration(sweep: SweepReturns, calibration: CalibrationState) -> SensorFit | None:
    """Fit `sweep` without a search, starting from `calibration`."""
    if not (assignment := sweep.assign_rings(calibration)):
        return None
    is_pose_final = not calibration.is_moving or (
        calibration.is_ring_major and assignment.column_indices is None
    )
    return fit_grid(sweep, assignment if is_pose_final else sweep.fit_pose(assignment, 2))


def _fit_by_search(sweep: SweepReturns, drift: np.ndarray | None = None) -> SensorFit | None:
    """Return the best fit of a search. Unordered hypotheses run only while none is acceptable."""
    search = HypothesisSearch(sweep, drift)
    ordered_assignments = search.search_ordered()
    best_fit = None
    for ordered_assignment in ordered_assignments:
        # One of several sensors has less time, and is seldom cut opposite its seam as KITTI is.
        if drift is None or not _is_acceptable(best_fit):
            best_fit = _select_best_fit(best_fit, fit_grid(sweep, ordered_assignment))
    if best_fit and best_fit.calibration.is_moving and _gains_from_refit(best_fit.calibration):
        best_fit = _refit_with_ego_motion(sweep, best_fit)
    elif ordered_assignments and not _is_acceptable(best_fit):
        best_fit = _select_best_fit(best_fit, _recluster_rings(sweep, ordered_assignments[0]))
    unordered_assignments = search.search_unordered(ordered_assignments)
    while not _is_acceptable(best_fit) and (assignment := next(unordered_assignments, None)):
        best_fit = _select_best_fit(best_fit, fit_grid(sweep, assignment))
    return best_fit


def _recluster_rings(sweep: SweepReturns, assignment: RingAssignment) -> SensorFit | None:
    """Cluster elevations again, with the pose from the cones: a coarse pose merges close lasers."""
    calibration = assignment.calibration
    is_clustered = calibration.ring_source.kind == "geometry" and not calibration.is_ring_major
    if not (is_clustered and calibration.pose.any()):
        return None
    return _fit_with_calibration(sweep, sweep.fit_pose(assignment, 1).calibration)


def _gains_from_refit(calibration: CalibrationState) -> bool:
    """The rings of a ring-major cloud that starts at its seam need no better motion."""
    return calibration.is_seam_opposite or not calibration.is_ring_major


def _refit_with_ego_motion(sweep: SweepReturns, fit: SensorFit) -> SensorFit:
    """Return the best of `fit` and its repetitions: its cells came from a coarser motion."""
    fits = [fit]
    while len(fits) <= _MAX_REFIT_COUNT and (new := _fit_with_calibration(sweep, fit.calibration)):
        fits.append(new)
        has_better_grid = _compute_grid_cost(new) < 0.95 * _compute_grid_cost(fit)
        has_better_motion = _has_higher_cost(fit.calibration, new.calibration)
        if not (has_better_grid or has_better_motion):
            break
        fit = new
    return min(fits, key=_compute_grid_cost)


def estimate_scan_period(xyz: np.ndarray, valid_mask: np.ndarray) -> int:
    """Return the most common index distance between points with nearly the same direction.

    This applies to any kind of scanner. The result is 1 if `xyz` (3, n) has too few valid points.
    """
    point_indices = np.flatnonzero(_compute_usable_mask(xyz, valid_mask))
    if len(point_indices) < MIN_RETURN_COUNT:
        return 1
    pairs = find_return_pairs(xyz.take(point_indices, axis=1))
    return int(np.bincount(pairs.compute_differences(point_indices[pairs.point_indices])).argmax())


@jit_kernel
def _compute_usable_mask(xyz: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the (n,) mask of valid points whose coordinates are below MAX_FIT_COORDINATE."""
    usable_mask, x, y, z = np.empty(len(valid_mask), np.bool_), xyz[0], xyz[1], xyz[2]
    for index in range(len(usable_mask)):
        magnitude = max(abs(x[index]), abs(y[index]), abs(z[index]))
        usable_mask[index] = valid_mask[index] & (magnitude < MAX_FIT_COORDINATE)
    return usable_mask


def _is_acceptable(fit: SensorFit | None) -> bool:
    return fit is not None and _compute_grid_cost(fit) < _MAX_ACCEPTABLE_GRID_COST


def _select_best_fit(*fits: SensorFit | None) -> SensorFit | None:
    return min(filter(None, fits), key=_compute_grid_cost, default=None)


def _compute_grid_cost(fit: SensorFit) -> float:
    """Return the approximate bits per point that the residuals and the cells of `fit` cost."""
    cells_per_point = fit.grid.point_indices.size / np.count_nonzero(fit.grid.point_indices >= 0)
    return fit.calibration.fit_cost_bits + cells_per_point * (1 + fit.calibration.is_unordered)
