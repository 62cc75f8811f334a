"""Conversion between Cartesian points and ray coordinates (radial, lateral, vertical).

A point is quantised to a range bin on its ray. If that exceeds the error bound, it also gets a
position residual: radial in thirds of the range step, and lateral (to the left) and vertical in
units of 0.65 range steps.

Reconstruction uses only + - × ÷ on float64, so IEEE 754 makes it bit-exact on all platforms.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.companding import expand_distances
from octattention_ros.codec.range_image.parameters import RangeImageParameters
from octattention_ros.codec.range_image.sensor_model import (
    TAU,
    SpinningSensorModel,
    Vector,
    compute_ray_time,
    to_cloud_frame,
    transform_points_to_sensor_frame,
)
from octattention_ros.codec.reconstruction import (
    cast_coordinates,
    get_coordinate_type,
    round_coordinates,
)
from octattention_ros.jit import jit_helper, jit_inline, jit_kernel

MAX_POSITION_RESIDUAL = 1 << 12
RESIDUAL_UNIT_PER_STEP = 0.65
_TAYLOR_TERM_COUNT = 14  # sufficient for angles in [-π, π]


class DirectionTables(NamedTuple):
    """The cosines and sines of a sensor model's angles, each as a (2, n) array."""

    elevation: np.ndarray
    azimuth_offset: np.ndarray
    azimuth: np.ndarray


class RowRays(NamedTuple):
    """Some rays of one row. Loops over their contiguous (n,) arrays vectorise."""

    row_parameters: tuple[float, ...]  # see `_get_row_parameters`
    cos: np.ndarray  # of the columns' azimuths
    sin: np.ndarray
    times: np.ndarray  # empty if the pose is 0


class Reconstruction(NamedTuple):
    """The constants of the reconstruction, and its (3, n) output in one of two types."""

    sensor_model: SpinningSensorModel
    directions: DirectionTables
    range_step: float
    companding_threshold: float
    float32_xyz: np.ndarray  # empty unless x, y and z are float32
    float64_xyz: np.ndarray  # empty if they are


@jit_kernel
def compute_cos_sin(angles: np.ndarray) -> np.ndarray:
    """Return the (2, n) cosines and sines of `angles`, in radians.

    A Taylor series is used because the platform's sine may differ in its last bit.
    """
    cos_sin = np.empty((2, len(angles)))
    for index in range(len(angles)):
        angle, cos, sin = angles[index] - TAU * np.rint(angles[index] / TAU), 1.0, 1.0
        for term in range(2 * _TAYLOR_TERM_COUNT, 0, -2):
            cos = 1 - cos * (angle * angle) * (1 / (term * (term - 1)))
            sin = 1 - sin * (angle * angle) * (1 / (term * (term + 1)))
        cos_sin[0, index], cos_sin[1, index] = cos, sin * angle
    return cos_sin


def compute_direction_tables(sensor_model: SpinningSensorModel) -> DirectionTables:
    """Return the cosines and sines of the angles of `sensor_model`."""
    return DirectionTables(
        *map(
            compute_cos_sin,
            (sensor_model.elevation, sensor_model.azimuth_offset, sensor_model.azimuth),
        )
    )


@jit_helper
def _add_angles(cos: float, sin: float, other_cos: float, other_sin: float) -> tuple[float, float]:
    """Return the cosine and sine of the sum of two angles."""
    return cos * other_cos - sin * other_sin, sin * other_cos + cos * other_sin


@jit_helper
def compute_heading(directions: DirectionTables, row: int, column: int) -> tuple[float, float]:
    """Return the cosine and sine of the azimuth of the ray at (`row`, `column`)."""
    offset_cos, offset_sin = directions.azimuth_offset[0, row], directions.azimuth_offset[1, row]
    cos, sin = directions.azimuth[0, column], directions.azimuth[1, column]
    return _add_angles(cos, sin, offset_cos, offset_sin)


@jit_helper
def _get_row_parameters(
    sensor_model: SpinningSensorModel, directions: DirectionTables, row: int
) -> tuple[float, ...]:
    """Return the cosines and sines of the azimuth offset and the elevation, then the offsets."""
    return (
        directions.azimuth_offset[0, row],
        directions.azimuth_offset[1, row],
        directions.elevation[0, row],
        directions.elevation[1, row],
        sensor_model.horizontal_offset[row],
        sensor_model.vertical_offset[row],
    )


@jit_helper
def to_ray_frame(
    row_parameters: tuple[float, ...], column_cos: float, column_sin: float, point: Vector
) -> Vector:
    """Return the ray coordinates, in metres, of `point` in the sensor frame."""
    offset_cos, offset_sin, elevation_cos, elevation_sin, left, up = row_parameters
    cos, sin = _add_angles(column_cos, column_sin, offset_cos, offset_sin)
    forward, vertical = point[0] * cos + point[1] * sin, point[2] - up
    return (
        forward * elevation_cos + vertical * elevation_sin,
        point[1] * cos - point[0] * sin - left,
        vertical * elevation_cos - forward * elevation_sin,
    )


@jit_helper
def from_ray_frame(
    row_parameters: tuple[float, ...], column_cos: float, column_sin: float, ray_coordinates: Vector
) -> Vector:
    """Return the point in the sensor frame at `ray_coordinates`, in metres."""
    offset_cos, offset_sin, elevation_cos, elevation_sin, left, up = row_parameters
    cos, sin = _add_angles(column_cos, column_sin, offset_cos, offset_sin)
    forward = ray_coordinates[0] * elevation_cos - ray_coordinates[2] * elevation_sin
    lateral = ray_coordinates[1] + left
    vertical = ray_coordinates[0] * elevation_sin + ray_coordinates[2] * elevation_cos + up
    return forward * cos - lateral * sin, forward * sin + lateral * cos, vertical


@jit_inline
def gather_row_rays(
    sensor_model: SpinningSensorModel, directions: DirectionTables, row: int, columns: np.ndarray
) -> RowRays:
    """Return the rays at the (n,) `columns` of `row`."""
    cos, sin = np.empty(len(columns)), np.empty(len(columns))
    for index in range(len(columns)):
        column = np.uint32(columns[index])
        cos[index], sin[index] = directions.azimuth[0, column], directions.azimuth[1, column]
    has_pose = False
    for coefficient in sensor_model.pose.flat:
        has_pose |= coefficient != 0
    times = np.empty(len(columns) if has_pose else 0)
    for index in range(len(times)):
        times[index] = compute_ray_time(sensor_model, row, np.uint32(columns[index]))
    return RowRays(_get_row_parameters(sensor_model, directions, row), cos, sin, times)


@jit_inline
def project_row(sensor_model: SpinningSensorModel, rays: RowRays, xyz: np.ndarray) -> np.ndarray:
    """Return the ray coordinates of `xyz` on `rays`; both are (3, n)."""
    if len(rays.times):
        xyz = transform_points_to_sensor_frame(sensor_model.pose, xyz, rays.times)
    coordinates = np.empty(xyz.shape)
    x, y, z, cos, sin = xyz[0], xyz[1], xyz[2], rays.cos, rays.sin
    radial, lateral, vertical = coordinates[0], coordinates[1], coordinates[2]
    for index in range(len(cos)):
        radial[index], lateral[index], vertical[index] = to_ray_frame(
            rays.row_parameters, cos[index], sin[index], (x[index], y[index], z[index])
        )
    return coordinates


@jit_kernel
def _unproject_row(
    pose: np.ndarray, rays: RowRays, radial: np.ndarray, residuals: np.ndarray, unit: float
) -> np.ndarray:
    """Return the (3, n) points in the cloud frame. `residuals` is flattened from (n, 3)."""
    xyz, cos, sin = np.empty((3, len(radial))), rays.cos, rays.sin
    x, y, z = xyz[0], xyz[1], xyz[2]
    for index in range(len(radial)):
        coordinates = (
            radial[index],
            residuals[3 * index + 1] * unit,
            residuals[3 * index + 2] * unit,
        )
        x[index], y[index], z[index] = from_ray_frame(
            rays.row_parameters, cos[index], sin[index], coordinates
        )
    # A copy cannot alias `xyz`, which lets the loop vectorise.
    local_pose, times = pose.copy(), rays.times
    for index in range(len(times)):
        point = x[index], y[index], z[index]
        x[index], y[index], z[index] = to_cloud_frame(local_pose, times[index], point)
    return xyz


@jit_kernel
def dequantise_ranges(range_bins: np.ndarray, residuals: np.ndarray, step: float) -> np.ndarray:
    """Return the (n,) companded ranges in metres. `residuals` is flattened from (n, 3)."""
    ranges = np.empty(len(range_bins))
    for index in range(len(ranges)):
        ranges[index] = np.int32(3 * range_bins[index] + residuals[3 * index]) * (step / 3)
    return ranges


@jit_inline
def reconstruct_row(
    reconstruction: Reconstruction, rays: RowRays, range_bins: np.ndarray, residuals: np.ndarray
) -> np.ndarray:
    """Return the (3, n) points of (n,) `range_bins` and (n, 3) `residuals`, as they are stored."""
    step, flat_residuals = reconstruction.range_step, residuals.reshape(-1)
    radial = dequantise_ranges(range_bins, flat_residuals, step)
    expand_distances(radial, reconstruction.companding_threshold)
    pose, unit = reconstruction.sensor_model.pose, RESIDUAL_UNIT_PER_STEP * step
    xyz = _unproject_row(pose, rays, radial, flat_residuals, unit)
    round_coordinates(xyz, step, reconstruction.float32_xyz.size > 0)
    return xyz


@jit_helper
def store_coordinates(
    reconstruction: Reconstruction, xyz: np.ndarray, start: int, count: int
) -> None:
    """Write the first `count` of the (3, n) `xyz` to the output, from the point `start`."""
    for axis in range(3):
        values = xyz[axis]
        if reconstruction.float32_xyz.size:
            float32_values = reconstruction.float32_xyz[axis, start:]
            for index in range(count):
                float32_values[index] = values[index]
        else:
            float64_values = reconstruction.float64_xyz[axis, start:]
            for index in range(count):
                float64_values[index] = values[index]


@jit_helper
def _find_run_end(rows: np.ndarray, start: int) -> int:
    """Return the end of the run of equal `rows` that begins at `start`."""
    end = start + 1
    while end < len(rows) and rows[np.uint64(end)] == rows[np.uint64(start)]:
        end += 1
    return end


def compute_ray_coordinates(
    sensor_model: SpinningSensorModel, cells: np.ndarray, xyz: np.ndarray
) -> np.ndarray:
    """Return the (3, n) ray coordinates of (3, n) `xyz` on the rays of (2, n) `cells`."""
    return _project_points(sensor_model, compute_direction_tables(sensor_model), cells, xyz)


@jit_kernel
def _project_points(
    sensor_model: SpinningSensorModel,
    directions: DirectionTables,
    cells: np.ndarray,
    xyz: np.ndarray,
) -> np.ndarray:
    coordinates, end = np.empty(xyz.shape), 0
    while (start := end) < cells.shape[1]:
        end = _find_run_end(cells[0], start)
        rays = gather_row_rays(sensor_model, directions, cells[0, start], cells[1, start:end])
        row_xyz = np.empty((3, end - start))
        _copy_points(xyz, start, row_xyz, 0, end - start)
        _copy_points(project_row(sensor_model, rays, row_xyz), 0, coordinates, start, end - start)
    return coordinates


@jit_helper
def _copy_points(
    source: np.ndarray, source_start: int, target: np.ndarray, target_start: int, count: int
) -> None:
    for axis in range(3):
        source_values, target_values = source[axis, source_start:], target[axis, target_start:]
        for index in range(count):
            target_values[index] = source_values[index]


def unproject_ranges(
    sensor_model: SpinningSensorModel, cells: np.ndarray, ranges: np.ndarray
) -> np.ndarray:
    """Return the (3, n) float64 points at (n,) `ranges`, in metres, on the rays of `cells`."""
    return _unproject_points(sensor_model, compute_direction_tables(sensor_model), cells, ranges)


@jit_kernel
def _unproject_points(
    sensor_model: SpinningSensorModel,
    directions: DirectionTables,
    cells: np.ndarray,
    ranges: np.ndarray,
) -> np.ndarray:
    xyz, end = np.empty((3, len(ranges))), 0
    while (start := end) < cells.shape[1]:
        end = _find_run_end(cells[0], start)
        rays = gather_row_rays(sensor_model, directions, cells[0, start], cells[1, start:end])
        residuals = np.zeros(3 * (end - start), np.int16)
        row_xyz = _unproject_row(sensor_model.pose, rays, ranges[start:end], residuals, 0.0)
        _copy_points(row_xyz, 0, xyz, start, end - start)
    return xyz


def create_reconstruction(
    sensor_model: SpinningSensorModel,
    parameters: RangeImageParameters,
    dtype: np.dtype,
    point_count: int,
) -> Reconstruction:
    """Return the reconstruction of up to `point_count` points of the type `dtype`."""
    is_float32 = get_coordinate_type(dtype) == np.float32
    return Reconstruction(
        sensor_model,
        compute_direction_tables(sensor_model),
        parameters.range_step,
        parameters.companding_threshold,
        np.empty((3, point_count * is_float32), np.float32),
        np.empty((3, point_count * (not is_float32))),
    )


def finish_reconstruction(
    reconstruction: Reconstruction, dtype: np.dtype, point_count: int
) -> list[np.ndarray]:
    """Return x, y and z of the first `point_count` points, in the types of `dtype`."""
    if (coordinate_type := get_coordinate_type(dtype)) == np.float32:
        return list(reconstruction.float32_xyz[:, :point_count])
    xyz = reconstruction.float64_xyz[:, :point_count]
    if coordinate_type == np.float64:
        return list(xyz)
    return cast_coordinates(xyz, dtype, reconstruction.range_step)


@jit_kernel
def reconstruct_points(
    reconstruction: Reconstruction, cells: np.ndarray, range_bins: np.ndarray, residuals: np.ndarray
) -> None:
    """Output the points of (2, n) `cells`, (n,) `range_bins` and (n, 3) `residuals`."""
    sensor_model, directions, end = reconstruction.sensor_model, reconstruction.directions, 0
    while (start := end) < cells.shape[1]:
        end = _find_run_end(cells[0], start)
        rays = gather_row_rays(sensor_model, directions, cells[0, start], cells[1, start:end])
        xyz = reconstruct_row(reconstruction, rays, range_bins[start:end], residuals[start:end])
        store_coordinates(reconstruction, xyz, start, end - start)
