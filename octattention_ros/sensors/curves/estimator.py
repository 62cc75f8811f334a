"""Arranges the points of a cloud in a grid of lasers and firings."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import MAX_CELLS_PER_POINT
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.curves.calibration import (
    MAX_MISMATCH_RATE,
    CurveCalibration,
    has_missing_returns,
    mask_returns,
    search_calibration,
)
from octattention_ros.sensors.curves.directions import ReturnDirections, compute_directions
from octattention_ros.sensors.curves.firing_tracker import FiringTrack, track_firings
from octattention_ros.sensors.curves.packet_order import restore_packet_order
from octattention_ros.sensors.curves.slot_search import OUTLIER, RESTART

_MIN_RETURN_COUNT = 256


class FiringGrid(NamedTuple):
    """The (lasers, firings) cells. Reading them column by column gives the firing order."""

    point_indices: np.ndarray  # int32; -1 for a cell without a point
    angles: np.ndarray  # (2, lasers, firings) unwrapped azimuth and elevation, in radians
    ranges: np.ndarray  # metres; 0 for a cell without a return, or with an outlier
    is_discontinuous: np.ndarray  # (firings,) whether the curves jump before a firing


class FiringFit(NamedTuple):
    grid: FiringGrid
    calibration: CurveCalibration
    mismatch_rate: float
    is_cached: bool


@np.errstate(all="ignore")  # extreme coordinates overflow, and then fit no curve
def fit_firing_grid(
    xyz: np.ndarray, valid_mask: np.ndarray, calibration: CurveCalibration | None
) -> FiringFit | None:
    """Return the grid of the (3, n) `xyz`, or None if its directions do not follow curves.

    `calibration` is that of the previous sweep, or None. It is searched again if it fits worse.
    """
    if calibration:
        fit = apply_calibration(xyz, valid_mask, calibration)
        if fit and fit.mismatch_rate <= 2 * calibration.mismatch_rate + 0.005:
            return fit
    if not (calibration := search_calibration(xyz, valid_mask)):
        return None
    if not (fit := apply_calibration(xyz, valid_mask, calibration)):
        return None
    calibration = calibration._replace(mismatch_rate=fit.mismatch_rate)
    return fit._replace(calibration=calibration, is_cached=False)


@np.errstate(all="ignore")
def apply_calibration(
    xyz: np.ndarray, valid_mask: np.ndarray, calibration: CurveCalibration
) -> FiringFit | None:
    """Return None if the valid points of `xyz` do not follow the calibration's curves."""
    array, point_count = calibration.laser_array, xyz.shape[1]
    return_mask = mask_returns(xyz, valid_mask, calibration.origin)
    if len(point_indices := np.flatnonzero(return_mask)) < _MIN_RETURN_COUNT:
        return None
    if not calibration.has_invalid_points and has_missing_returns(return_mask):
        return None
    directions = compute_directions(xyz, point_indices, calibration.origin)
    if calibration.is_interleaved:
        directions = restore_packet_order(directions, array)
    track = track_firings(directions, array)
    mismatch_rate, laser_count = track.mismatch_rate, len(array.offset_weights)
    slot_count = point_count if array.keeps_missing_returns else int(track.slots[-1]) + 1
    shape = laser_count, -(-slot_count // laser_count)
    has_too_many_cells = shape[0] * shape[1] > MAX_CELLS_PER_POINT * point_count
    if mismatch_rate > MAX_MISMATCH_RATE or has_too_many_cells:
        return None
    grid = _fill_grid(directions, track, shape, point_count * array.keeps_missing_returns)
    return FiringFit(grid, calibration, mismatch_rate, is_cached=True)


@jit_kernel
def _fill_grid(
    directions: ReturnDirections, track: FiringTrack, shape: tuple[int, int], kept_count: int
) -> FiringGrid:
    """`kept_count` is the point count of a cloud that keeps its missing returns, or else 0."""
    laser_count, firing_count = shape
    point_indices = np.empty(shape, np.int32)
    for laser in range(laser_count):
        for firing in range(firing_count):
            slot = firing * laser_count + laser
            point_indices[laser, firing] = slot if slot < kept_count else -1
    angles, ranges = np.zeros((2, laser_count, firing_count)), np.zeros(shape)
    is_discontinuous = np.zeros(firing_count, np.bool_)
    for index, event in enumerate(track.events):
        if event != OUTLIER:
            firing = int(np.uint32(track.slots[index]) // np.uint32(laser_count))
            laser = track.slots[index] - firing * laser_count
            point_indices[laser, firing] = directions.point_indices[index]
            angles[0, laser, firing] = directions.angles[index].real
            angles[1, laser, firing] = directions.angles[index].imag
            ranges[laser, firing] = directions.ranges[index]
            is_discontinuous[firing] |= event == RESTART
    return FiringGrid(point_indices, angles, ranges, is_discontinuous)
