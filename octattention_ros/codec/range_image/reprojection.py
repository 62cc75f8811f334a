"""Motion-compensated prediction: integer ray casting against the reference frame's surface.

Each motion-compensated reference ring is a polyline around the sensor. A ray's vertical plane
intersects each ring, and the range is interpolated between the two intersections that enclose the
ray. Lengths are in 1 / UNITS_PER_METRE metres, and inputs are clamped so that no pose or sensor
model can overflow a product. A bearing is an integer pseudo-angle that increases with azimuth.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.context_quantisation import quantise_log_magnitude, to_int64
from octattention_ros.codec.motion_compensation import (
    ROTATION_FRACTION_BITS,
    UNITS_PER_METRE,
    QuantisedPose,
    compensate_point,
    compensate_points,
    compute_motion_matrix,
    round_to_integer,
)
from octattention_ros.codec.range_image.image import (
    FULL_ROTATION,
    UNKNOWN_RANGE,
    RangeImage,
    compute_azimuth_step,
)
from octattention_ros.codec.range_image.projection import (
    DirectionTables,
    compute_direction_tables,
    compute_heading,
)
from octattention_ros.codec.range_image.sensor_model import (
    SpinningSensorModel,
    to_cloud_frame,
    to_sensor_frame,
)
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.jit import jit_helper, jit_kernel

_SECTOR_COUNT = 4096
_SECTOR_WIDTH = 256  # bearings
_BEARING_COUNT = _SECTOR_COUNT * _SECTOR_WIDTH
_MAX_HALF_WIDTH = 48 * _SECTOR_WIDTH  # bearings that a point may cover on each side
_MAX_LINKED_COLUMN_GAP = 3  # a ring's polyline is interrupted at a larger gap
_DEFAULT_RANGE, MAX_FIXED_POINT_RANGE = 20 * UNITS_PER_METRE, 2048 * UNITS_PER_METRE
_SLOPE_BITS, _WEIGHT_BITS = 16, 14
_POSES_PER_REVOLUTION = 1024
_X, _Y, _Z, _RADIUS, _SLOPE = range(5)


class ReferenceReturns(NamedTuple):
    """The decoded returns of the reference frame, row by row."""

    sensor_model: SpinningSensorModel
    range_image: RangeImage
    cells: np.ndarray  # (2, n) rows and columns
    xyz: np.ndarray  # (3, n) float64 metres


class _ReprojectedRings(NamedTuple):
    """The motion-compensated reference rings, indexed by bearing sector."""

    points: np.ndarray  # (n, 5) int32: x, y, z, radius, slope in the current sensor frame
    is_linked: np.ndarray  # (n + 1,) whether a point is on one surface with its predecessor
    # (rings, _SECTOR_COUNT): the point of least radius; if none, the complement of a nearby index
    nearest_point_indices: np.ndarray


class _RayGeometry(NamedTuple):
    """The current frame's sensor model in fixed point."""

    directions: DirectionTables  # with ROTATION_FRACTION_BITS fractional bits
    vertical_offsets: np.ndarray  # (rows,) int64
    horizontal_offsets: np.ndarray  # (rows,) int64


def reproject_ranges(
    reference: ReferenceReturns,
    pose: QuantisedPose,
    sensor_model: SpinningSensorModel,
    range_image: RangeImage,
    expected_ranges: np.ndarray,
    thread_pool: ThreadPool,
) -> tuple[np.ndarray, np.ndarray]:
    """Cast the rays of `range_image` against `reference`, after motion compensation by `pose`.

    `expected_ranges` is an approximate fixed-point range for each cell, or 0. Return (2, rows + 1,
    width) fixed-point ranges, the prediction and the second candidate, and the (rows + 1, width)
    ring proximity classes.
    """
    reference_image = reference.range_image
    ring_starts = np.searchsorted(
        reference.cells[0], np.arange(len(reference_image.column_shifts) + 1)
    )
    xyz = compensate_points(compute_motion_matrix(pose), reference.xyz)
    if sensor_model.pose.any():
        azimuth_offsets = (
            reference_image.azimuth_offsets * reference.sensor_model.azimuth_offset_affects_time
        )
        _transform_to_sensor_frame(
            xyz,
            reference.cells,
            reference_image.azimuths,
            azimuth_offsets,
            _sample_sensor_poses(sensor_model.pose),
        )
    points, bearings = _compute_polar_points(
        xyz, reference.cells[0], _to_fixed_point(reference.sensor_model.vertical_offset)
    )
    min_half_width = min(abs(compute_azimuth_step(reference_image.azimuths)) // 9, _MAX_HALF_WIDTH)
    rings = _build_rings(points, bearings, reference.cells[1], ring_starts, min_half_width)

    ranges = np.zeros((2, *range_image.ranges.shape), np.int32)
    ring_proximities = np.zeros(range_image.ranges.shape, np.int32)
    fixed_point_tables = (
        np.rint(table * (1 << ROTATION_FRACTION_BITS)).astype(np.int64)
        for table in compute_direction_tables(sensor_model)
    )
    ray_geometry = _RayGeometry(
        DirectionTables(*fixed_point_tables),
        _to_fixed_point(sensor_model.vertical_offset),
        _to_fixed_point(sensor_model.horizontal_offset),
    )
    for echo_index in np.unique(range_image.echo_indices):
        sorted_rings = np.flatnonzero(
            (reference_image.echo_indices == echo_index) & (np.diff(ring_starts) > 0)
        )
        if len(
            sorted_rings := sorted_rings[
                np.argsort(reference_image.elevations[sorted_rings], kind="stable")
            ]
        ):
            rows = np.flatnonzero(range_image.echo_indices == echo_index)
            cast_rays = partial(
                _cast_rays,
                rings,
                sorted_rings,
                ray_geometry,
                range_image,
                expected_ranges,
                ranges,
                ring_proximities,
            )
            thread_pool.map(cast_rays, np.array_split(rows, 4))
    return ranges, ring_proximities


def _to_fixed_point(metres: np.ndarray) -> np.ndarray:
    """Convert `metres`, clamped to ±100, to int64 fixed point."""
    return np.rint(metres.clip(-100, 100) * UNITS_PER_METRE).astype(np.int64)


@jit_kernel
def _sample_sensor_poses(pose: np.ndarray) -> np.ndarray:
    """Sample the polynomial `pose` from one revolution before mid-sweep to one after.

    Return (2·_POSES_PER_REVOLUTION, 3, 4) cloud-to-sensor matrices for `compensate_point`.
    """
    matrices, rotation_only = np.empty((2 * _POSES_PER_REVOLUTION, 3, 4), np.int64), pose.copy()
    rotation_only[:, :3] = 0
    for pose_index in range(len(matrices)):
        time = (pose_index + 0.5) / _POSES_PER_REVOLUTION - 1
        for axis, position in enumerate(to_cloud_frame(pose, time, (0.0, 0.0, 0.0))):
            matrices[pose_index, axis, 3] = -round_to_integer(position * UNITS_PER_METRE)
            unit_vector = 1.0 * (axis == 0), 1.0 * (axis == 1), 1.0 * (axis == 2)
            for row, value in enumerate(to_sensor_frame(rotation_only, time, unit_vector)):
                matrices[pose_index, row, axis] = round_to_integer(
                    value * (1 << ROTATION_FRACTION_BITS)
                ) * (abs(value) < 1.01)
    return matrices


@jit_kernel
def _transform_to_sensor_frame(
    xyz: np.ndarray,
    cells: np.ndarray,
    azimuths: np.ndarray,
    azimuth_offsets: np.ndarray,
    poses: np.ndarray,
) -> None:
    """Transform (3, n) fixed-point `xyz` in place, each point by the pose at its firing time."""
    middle_azimuth = azimuths[0] + azimuths[-1] >> 1
    for point_index in range(xyz.shape[1]):
        angle = (
            azimuths[np.uint32(cells[1, point_index])]
            + azimuth_offsets[np.uint32(cells[0, point_index])]
            - middle_azimuth
        )
        pose_index = min(
            max(angle * _POSES_PER_REVOLUTION // FULL_ROTATION + _POSES_PER_REVOLUTION, 0),
            2 * _POSES_PER_REVOLUTION - 1,
        )
        point = xyz[0, point_index], xyz[1, point_index], xyz[2, point_index]
        xyz[0, point_index], xyz[1, point_index], xyz[2, point_index] = compensate_point(
            poses[np.uint32(pose_index)], point
        )


@jit_helper
def _clamp_magnitude(value: int, limit: int) -> int:
    """Clamp `value` to ±`limit`."""
    return min(max(value, -limit), limit)


@jit_helper
def _divide_fixed_point(numerator: int, denominator: int, fraction_bits: int) -> int:
    """Return the quotient with `fraction_bits`, truncated towards 0. A `denominator` of 0 is 1."""
    magnitude = to_int64(
        np.uint64(abs(numerator) << fraction_bits) // np.uint64(max(abs(denominator), 1))
    )
    return magnitude if (numerator ^ denominator) >= 0 else -magnitude


@jit_helper
def _compute_bearing(x: int, y: int) -> int:
    """Return the bearing of (`x`, `y`), in 0.._BEARING_COUNT, without an arctangent."""
    offset = _divide_fixed_point(y * (_BEARING_COUNT // 4), abs(x) + abs(y), 0)
    return _BEARING_COUNT // 4 + offset if x >= 0 else 3 * _BEARING_COUNT // 4 - offset


@jit_kernel
def _compute_polar_points(
    xyz: np.ndarray, rows: np.ndarray, vertical_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 5) `_ReprojectedRings.points` and the (n,) bearings of (3, n) `xyz`."""
    points, bearings = np.empty((len(rows), 5), np.int32), np.empty(len(rows), np.int32)
    for point_index, row in enumerate(rows):
        x = _clamp_magnitude(xyz[0, point_index], MAX_FIXED_POINT_RANGE)
        y = _clamp_magnitude(xyz[1, point_index], MAX_FIXED_POINT_RANGE)
        z = _clamp_magnitude(xyz[2, point_index], MAX_FIXED_POINT_RANGE)
        radius = int(math.sqrt(x * x + y * y))
        slope = _clamp_magnitude(
            _divide_fixed_point(z - vertical_offsets[np.uint32(row)], radius, _SLOPE_BITS), 1 << 30
        )
        for field, value in enumerate((x, y, z, radius, slope)):
            points[point_index, field] = value
        bearings[point_index] = _compute_bearing(x, y)
    return points, bearings


@jit_helper
def _subtract_bearings(bearings: np.ndarray, start_index: int, end_index: int) -> int:
    """Return the bearing from `start_index` to `end_index`, wrapped to ± half a revolution."""
    difference = to_int64(bearings[np.uint32(end_index)]) - bearings[np.uint32(start_index)]
    return (difference + _BEARING_COUNT // 2 & _BEARING_COUNT - 1) - _BEARING_COUNT // 2


@jit_kernel
def _build_rings(
    points: np.ndarray,
    bearings: np.ndarray,
    columns: np.ndarray,
    ring_starts: np.ndarray,
    min_half_width: int,
) -> _ReprojectedRings:
    """Link consecutive `points` of each ring, and rasterise them into sectors with a depth test."""
    is_linked = np.zeros(len(points) + 1, np.bool_)
    nearest_point_indices = np.full((len(ring_starts) - 1, _SECTOR_COUNT), -1, np.int32)
    for ring in range(len(nearest_point_indices)):
        start = ring_starts[ring]
        stop = ring_starts[ring + 1]
        sector_points = nearest_point_indices[ring]
        for point_index in range(start + 1, stop):
            radius = points[point_index, _RADIUS]
            column_gap = columns[point_index] - columns[point_index - 1]
            is_same_surface = abs(
                radius - points[point_index - 1, _RADIUS]
            ) < UNITS_PER_METRE // 12 + (radius >> 5)
            is_adjacent = (
                abs(_subtract_bearings(bearings, point_index - 1, point_index))
                < 2 * _MAX_HALF_WIDTH
            )
            is_linked[point_index] = (
                (column_gap <= _MAX_LINKED_COLUMN_GAP) & is_same_surface & is_adjacent
            )
        for point_index in range(start, stop):
            previous_extent = (
                _subtract_bearings(bearings, point_index, point_index - 1) >> 1
                if is_linked[point_index]
                else 0
            )
            next_extent = (
                _subtract_bearings(bearings, point_index, point_index + 1) + 1 >> 1
                if is_linked[point_index + 1]
                else 0
            )
            centre = bearings[point_index] + _SECTOR_WIDTH // 2
            half_width = min_half_width * (previous_extent * next_extent >= 0)
            low = centre + min(previous_extent, next_extent, -half_width)
            high = centre + max(previous_extent, next_extent, half_width)
            for unwrapped_sector in range(low // _SECTOR_WIDTH, high // _SECTOR_WIDTH):
                sector = unwrapped_sector & (_SECTOR_COUNT - 1)
                current_index = sector_points[sector]
                if (
                    current_index < 0
                    or points[point_index, _RADIUS] < points[np.uint32(current_index), _RADIUS]
                ):
                    sector_points[sector] = point_index
        last_index = start
        for sector in range(_SECTOR_COUNT):
            last_index = sector_points[sector] if sector_points[sector] >= 0 else last_index
            sector_points[sector] = last_index if sector_points[sector] >= 0 else ~last_index
    return _ReprojectedRings(points, is_linked, nearest_point_indices)


@jit_helper
def _get_ring_slope(rings: _ReprojectedRings, ring: int, sector: int) -> int:
    """Return the slope of `ring` in `sector`; for an empty sector, that of a nearby point."""
    point_index = rings.nearest_point_indices[np.uint32(ring), np.uint32(sector)]
    return rings.points[np.uint32(max(point_index, ~point_index)), _SLOPE]


@jit_helper
def _project_to_ray_plane(
    point: np.ndarray, cos: int, sin: int, horizontal_offset: int
) -> tuple[int, int]:
    """Return the forward and lateral coordinates of `point` for a ray of azimuth (`cos`, `sin`)."""
    x, y = point[_X], point[_Y]
    return x * cos + y * sin >> ROTATION_FRACTION_BITS, (
        y * cos - x * sin >> ROTATION_FRACTION_BITS
    ) - horizontal_offset


@jit_helper
def _intersect_ring(
    rings: _ReprojectedRings, point_index: int, cos: int, sin: int, horizontal_offset: int
) -> tuple[int, int]:
    """Return (forward, z) where the ring segment at `point_index` meets a ray's vertical plane."""
    point = rings.points[np.uint32(point_index)]
    has_next = to_int64(rings.is_linked[np.uint32(point_index + 1)])
    forward, lateral = _project_to_ray_plane(point, cos, sin, horizontal_offset)
    _, next_lateral = _project_to_ray_plane(
        rings.points[np.uint32(point_index + has_next)], cos, sin, horizontal_offset
    )
    index_step = (
        has_next
        if (lateral - next_lateral) * lateral > 0
        else -to_int64(rings.is_linked[np.uint32(point_index)])
    )
    other_point = rings.points[np.uint32(point_index + index_step)]
    other_forward, other_lateral = _project_to_ray_plane(other_point, cos, sin, horizontal_offset)
    weight = _divide_fixed_point(lateral, lateral - other_lateral, 8)
    weight = weight if 0 < weight < 384 else 0
    z_difference = other_point[_Z] - point[_Z]
    return forward + (weight * (other_forward - forward) >> 8), point[_Z] + (
        weight * z_difference + 128 >> 8
    )


@jit_kernel
def _cast_rays(
    rings: _ReprojectedRings,
    sorted_rings: np.ndarray,  # reference rings in ascending elevation
    ray_geometry: _RayGeometry,
    range_image: RangeImage,
    expected_ranges: np.ndarray,
    ranges: np.ndarray,
    ring_proximities: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Fill `rows` of `ranges` and `ring_proximities`, the results of `reproject_ranges`."""
    directions, vertical_offsets, horizontal_offsets = ray_geometry
    last_ring = len(sorted_rings) - 1
    for row in rows:
        elevation_cos = max(directions.elevation[0, row], 1 << 18)
        vertical_offset = vertical_offsets[row]
        horizontal_offset = horizontal_offsets[row]
        secant = _divide_fixed_point(1 << ROTATION_FRACTION_BITS, elevation_cos, _SLOPE_BITS)
        lower_ring = 0
        slope = _divide_fixed_point(directions.elevation[1, row], elevation_cos, _SLOPE_BITS)
        for column in range(len(range_image.azimuths)):
            cell = np.uint32(row), np.uint32(column + range_image.column_shifts[row])
            if range_image.ranges[cell] == UNKNOWN_RANGE:
                continue
            cos, sin = compute_heading(directions, cell[0], np.uint32(column))
            cos = cos >> ROTATION_FRACTION_BITS
            sin = sin >> ROTATION_FRACTION_BITS
            expected_range = expected_ranges[cell] or _DEFAULT_RANGE
            x = expected_range * cos - horizontal_offset * sin >> ROTATION_FRACTION_BITS
            y = expected_range * sin + horizontal_offset * cos >> ROTATION_FRACTION_BITS
            sector = _compute_bearing(x, y) // _SECTOR_WIDTH & (_SECTOR_COUNT - 1)
            while (
                lower_ring < last_ring - 1
                and _get_ring_slope(rings, sorted_rings[lower_ring + 1], sector) < slope
            ):
                lower_ring += 1
            while (
                lower_ring > 0 and _get_ring_slope(rings, sorted_rings[lower_ring], sector) > slope
            ):
                lower_ring -= 1
            near, far = sorted_rings[lower_ring], sorted_rings[min(lower_ring + 1, last_ring)]
            slope_error = abs(_get_ring_slope(rings, near, sector) - slope)
            far_slope_error = abs(_get_ring_slope(rings, far, sector) - slope)
            if far_slope_error < slope_error:
                near, far, slope_error = far, near, far_slope_error

            near = rings.nearest_point_indices[near, sector]
            far = rings.nearest_point_indices[far, sector]
            first_forward, first_z = (
                _intersect_ring(rings, near, cos, sin, horizontal_offset) if near >= 0 else (0, 0)
            )
            second_forward, second_z = (
                _intersect_ring(rings, far, cos, sin, horizontal_offset) if far >= 0 else (0, 0)
            )
            first_height = first_z - (first_forward * slope >> _SLOPE_BITS) - vertical_offset
            second_height = second_z - (second_forward * slope >> _SLOPE_BITS) - vertical_offset
            separation = abs(second_forward - first_forward)
            is_vertical_surface = 25 * separation < 5 * UNITS_PER_METRE // 2 + first_forward
            is_ground = (
                16 * abs(second_z - first_z) < UNITS_PER_METRE // 2 + separation
                and 3 * separation < 2 * first_forward
            )
            is_enclosed = abs(first_height) < abs(first_height - second_height)
            is_interpolated = (
                min(near, far) >= 0 and is_enclosed and (is_vertical_surface or is_ground)
            )
            if is_interpolated:
                weight = _divide_fixed_point(
                    first_height, first_height - second_height, _WEIGHT_BITS
                )
                first_forward, second_forward = (
                    first_forward + (weight * (second_forward - first_forward) >> _WEIGHT_BITS),
                    first_forward,
                )
            ranges[0][cell] = min(
                max(first_forward * secant >> _SLOPE_BITS, 0), MAX_FIXED_POINT_RANGE
            )
            ranges[1][cell] = min(
                max(second_forward * secant >> _SLOPE_BITS, 0), MAX_FIXED_POINT_RANGE
            )
            ring_proximities[cell] = (
                1
                + 16 * is_interpolated
                + quantise_log_magnitude(min(slope_error >> _SLOPE_BITS - 12, 255))
            )
