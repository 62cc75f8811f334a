"""Selects the depth table of a depth image, and quantises points to its bins.

The error bound allows each point an interval of depths on its ray. The table is the smallest set
with a depth in each interval, so it follows a camera's own depth steps where those are coarser
than the bound, and a bound that grows with distance.
"""

import functools
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import gather_coordinates
from octattention_ros.codec.depth_image.camera_model import (
    CameraModel,
    compute_ray_point,
    fill_row_rays,
    list_powers,
)
from octattention_ros.codec.depth_image.parameters import (
    MAX_MAGNITUDE,
    MAX_PIXEL_PITCH,
    POSE_DTYPE,
    DepthImageParameters,
)
from octattention_ros.codec.depth_image.partition import DepthImagePartition
from octattention_ros.codec.encoder.lossless_sweep import LosslessSweep
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.entropy.context_quantisation import quantise_log_size
from octattention_ros.codec.range_image.parameters import MAX_ERROR_BOUND, MIN_ERROR_BOUND
from octattention_ros.codec.reconstruction import ERROR_BOUND_MARGIN, check_error_bound
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.jit import jit_kernel, jit_loop
from octattention_ros.sensors.camera.estimator import CameraFit
from octattention_ros.sensors.camera.model_fit import compute_pixel_pitch, compute_quantile
from octattention_ros.settings import AXES

_UNITS_PER_BOUND, _MIN_UNITS_PER_BOUND = 64, 4
_WINDOW_SIZE = 1 << 22  # depth units, centred on the typical depth
_SENSOR_DEPTH_UNIT = 5e-5  # metres; it divides the depth steps that drivers use
_NO_INTERVAL = -1
_BLOCK_SIZE = 1 << 15  # pixels or points of one task
_MIN_RADIAL_FRACTION = 0.3  # of the bound; a point whose interval is narrower is off its ray
_DISTORTION_UNITS_PER_BOUND = 32
_ORTHOGRAPHIC_PITCH = 0.002  # radians, for the networks' context


class _Tolerance(NamedTuple):
    max_error: float  # metres, less a margin
    inverse_threshold: float  # 1 / `sharp_within`, or 0
    rounding_error: float  # of a coordinate's type, relative to its magnitude


def build_depth_image_partition(fit: CameraFit, sweep: SourceSweep) -> DepthImagePartition | None:
    """Return the depth image of the valid points that the rays of `fit` hold within the bound.

    The coordinates of `sweep` must be floats. Return None if the depth image would be empty.
    """
    if not MIN_ERROR_BOUND < sweep.settings.max_error < MAX_ERROR_BOUND:
        return None
    if not (parameters := _quantise_camera_model(fit, sweep.settings.max_error)):
        return None
    with ThreadPool(sweep.settings.threads) as thread_pool:
        if isinstance(sweep, LosslessSweep):
            sensor_parameters = parameters._replace(depth_unit=_SENSOR_DEPTH_UNIT)
            partition = _quantise_depths(
                fit, sweep, sensor_parameters, thread_pool, keeps_sensor_depths=True
            )
            if partition and partition.range_step > _SENSOR_DEPTH_UNIT:  # else they are continuous
                return partition
        return _quantise_depths(fit, sweep, parameters, thread_pool, keeps_sensor_depths=False)


def _quantise_depths(
    fit: CameraFit,
    sweep: SourceSweep,
    parameters: DepthImageParameters,
    thread_pool: ThreadPool,
    keeps_sensor_depths: bool,
) -> DepthImagePartition | None:
    """Complete `parameters` with a depth table, and return their partition unless it is empty."""
    xyz, dtype, bound = sweep.xyz, sweep.points.dtype, sweep.error_bound
    model, cell_point_indices = parameters.decode_camera_model(), fit.cell_point_indices
    first_depth = round(fit.typical_depth / parameters.depth_unit) - _WINDOW_SIZE // 2
    tolerance = _Tolerance(
        bound.max_error * ERROR_BOUND_MARGIN**2,
        1 / bound.sharp_within if bound.sharp_within else 0.0,
        max(float(np.finfo(dtype[axis]).eps) for axis in AXES) / 2,
    )
    intervals = np.empty((2, *cell_point_indices.shape), np.int32)
    block_height = _BLOCK_SIZE // model.column_count
    compute_rows = functools.partial(
        _compute_intervals,
        model,
        cell_point_indices,
        xyz,
        sweep.valid_mask,
        tolerance,
        parameters.depth_unit,
        first_depth,
        intervals,
        block_height,
    )
    thread_pool.map(compute_rows, range(0, model.row_count, block_height))
    if keeps_sensor_depths:
        intervals[:] = (intervals[0] + intervals[1]) >> 1
    range_image = parameters.create_empty_range_image()
    depth_table = _select_depth_bins(intervals, range_image.ranges)
    if not len(depth_table):
        return None
    if len(depth_table) > 1:
        range_step = compute_quantile(np.diff(depth_table), 0.5) * parameters.depth_unit
        parameters = parameters._replace(range_step=range_step)
        range_image = range_image._replace(cell_size=quantise_log_size(range_step))
    parameters = parameters._replace(depth_table=depth_table.astype(np.int64) + first_depth)
    partition = DepthImagePartition.reconstruct(parameters, range_image, cell_point_indices, dtype)

    def check_block(start: int) -> np.ndarray:
        block = slice(start, start + _BLOCK_SIZE)
        decoded_xyz = [values[block] for values in partition.reconstructed_xyz]
        original_xyz = gather_coordinates(xyz, partition.point_indices[block])
        return check_error_bound(decoded_xyz, original_xyz, bound)

    block_starts = range(0, len(partition.point_indices), _BLOCK_SIZE)
    is_within_bound = np.concatenate(thread_pool.map(check_block, block_starts))
    if is_within_bound.all():
        return partition
    if (point_count := np.count_nonzero(is_within_bound)) < len(depth_table) or not point_count:
        return None
    partition.depth_bins[partition.depth_bins > 0] *= is_within_bound
    return DepthImagePartition.reconstruct(parameters, range_image, cell_point_indices, dtype)


def _quantise_camera_model(fit: CameraFit, max_error: float) -> DepthImageParameters | None:
    """Return the parameters without a depth table, or None if a frame cannot hold the model."""
    model = fit.model
    distortion_unit = max_error / _DISTORTION_UNITS_PER_BOUND / max(fit.depth_spread, max_error)
    depth_unit = min(
        max(max_error / _UNITS_PER_BOUND, 32 * fit.depth_spread / _WINDOW_SIZE),
        max_error / _MIN_UNITS_PER_BOUND,
    )
    degree = model.distortion.shape[1] - 1
    terms = model.distortion.transpose(1, 2, 0)[list_powers(degree)].T / distortion_unit
    values = (
        model.axes,
        model.origin,
        terms,
        fit.typical_depth / min(depth_unit, _SENSOR_DEPTH_UNIT),
        1 / distortion_unit,
    )
    if not all((np.abs(value) < MAX_MAGNITUDE / 256).all() for value in values):
        return None
    pitch = _ORTHOGRAPHIC_PITCH if model.is_orthographic else compute_pixel_pitch(model)
    return DepthImageParameters(
        row_count=model.row_count,
        column_count=model.column_count,
        is_orthographic=model.is_orthographic,
        pose=np.array((model.axes, model.origin), POSE_DTYPE).tobytes().rstrip(b"\0"),
        pixel_pitch=min(int(pitch * MAX_PIXEL_PITCH) + 1, MAX_PIXEL_PITCH),
        range_step=2 * max_error,
        distortion_degree=degree,
        distortion_unit=distortion_unit,
        distortion_terms=np.rint(terms).astype(np.int64),
        depth_unit=depth_unit,
        depth_table=np.zeros(0, np.int64),
    )


@jit_kernel
def _compute_intervals(
    model: CameraModel,
    cell_point_indices: np.ndarray,
    xyz: np.ndarray,
    valid_mask: np.ndarray,
    tolerance: _Tolerance,
    depth_unit: float,
    first_depth: int,
    intervals: np.ndarray,
    row_count: int,
    first_row: int,
) -> None:
    """Write `row_count` rows of the (2, rows, columns) `intervals`, from `first_row` on.

    They are the lowest and highest depth that each pixel's point allows, in `depth_unit` from
    `first_depth` on. The lowest is _NO_INTERVAL if there is none.
    """
    column_count, scale = model.column_count, 1 / depth_unit
    rays, points = np.empty((6, column_count)), np.empty((3, column_count))
    for row in range(first_row, min(first_row + row_count, model.row_count)):
        fill_row_rays(model, row, rays)
        for column in range(column_count):
            index = np.uint32(max(cell_point_indices[row, column], 0))
            is_valid = (cell_point_indices[row, column] >= 0) & valid_mask[index]
            points[0, column] = xyz[0, index] if is_valid else np.nan
            points[1, column], points[2, column] = xyz[1, index], xyz[2, index]
        lows, highs = intervals[0, row], intervals[1, row]
        for column in range(column_count):  # without branches, so that it vectorises
            x, y, z = points[0, column], points[1, column], points[2, column]
            dx, dy, dz = rays[3, column], rays[4, column], rays[5, column]
            inverse_square = 1 / (dx * dx + dy * dy + dz * dz)
            depth = inverse_square * (
                (x - rays[0, column]) * dx + (y - rays[1, column]) * dy + (z - rays[2, column]) * dz
            )
            ray_x, ray_y, ray_z = compute_ray_point(rays, column, depth)
            distance = np.sqrt(x * x + y * y + z * z)
            bound = tolerance.max_error * max(distance * tolerance.inverse_threshold, 1.0)
            bound -= min(distance * tolerance.rounding_error, bound / 2)
            slack = bound * bound - (x - ray_x) ** 2 - (y - ray_y) ** 2 - (z - ray_z) ** 2
            half_width = np.sqrt(slack * inverse_square)
            low = np.ceil((depth - half_width) * scale) - first_depth
            high = np.floor((depth + half_width) * scale) - first_depth
            is_on_ray = (slack > (_MIN_RADIAL_FRACTION * bound) ** 2) & (low <= high)
            is_on_ray &= (low >= 0) & (high < _WINDOW_SIZE)
            lows[column] = np.int32(low if is_on_ray else _NO_INTERVAL)
            highs[column] = np.int32(high if is_on_ray else _NO_INTERVAL)


def _select_depth_bins(intervals: np.ndarray, depth_bins: np.ndarray) -> np.ndarray:
    """Return the depth table for `intervals`, and write each pixel's bin to `depth_bins`."""
    lows, highs = intervals.reshape(2, -1)
    if (max_low := int(lows.max())) == _NO_INTERVAL:
        return np.zeros(0, np.int32)
    min_low = int(lows.view(np.uint32).min())
    first_bins = np.full(max_low - min_low + 1, _WINDOW_SIZE, np.int32)
    table = np.full(min(len(first_bins), len(lows)) + 2, _WINDOW_SIZE, np.int32)
    depth_count = _select_depths(lows, highs, min_low, first_bins, table)
    _assign_bins(lows, highs, min_low, first_bins, table, depth_bins.reshape(-1))
    return table[1 : depth_count + 1]


@jit_loop
def _select_depths(
    lows: np.ndarray, highs: np.ndarray, min_low: int, first_bins: np.ndarray, table: np.ndarray
) -> int:
    """Write the fewest depths that meet all intervals to `table` from 1 on, and return how many.

    Each entry of `first_bins` receives a bin that suits the intervals from `min_low` + its index.
    """
    for index in range(len(lows)):
        if lows[index] != _NO_INTERVAL:
            position = np.uint32(lows[index] - min_low)
            first_bins[position] = min(first_bins[position], highs[index])
    depth_count, common_high = 0, -1
    for offset in range(len(first_bins)):
        high = first_bins[offset]
        if high < _WINDOW_SIZE:
            if min_low + offset > common_high:
                depth_count += 1
                common_high = high
            common_high = min(common_high, high)
            table[depth_count] = (min_low + offset + common_high) >> 1
            first_bins[offset] = depth_count
    return depth_count


@jit_loop
def _assign_bins(
    lows: np.ndarray,
    highs: np.ndarray,
    min_low: int,
    first_bins: np.ndarray,
    table: np.ndarray,
    depth_bins: np.ndarray,
) -> None:
    """Keep the previous pixel's bin if it suits, which suppresses noise; else take the nearest."""
    depth_bin = 0
    for index in range(len(lows)):
        low, high = lows[index], highs[index]
        if low != _NO_INTERVAL:
            if not low <= table[np.uint32(depth_bin)] <= high:
                depth_bin = first_bins[np.uint32(low - min_low)]
                depth_bin += table[depth_bin] + table[depth_bin + 1] < low + high
            depth_bins[index] = depth_bin
