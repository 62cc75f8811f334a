"""The geometric model of a spinning LiDAR: one straight ray per row, rotating about one axis."""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_inline, jit_kernel

TAU = 2 * math.pi
POSE_TERM_COUNT = 3  # polynomial coefficients of 1, t and t²
MAX_ROW_COUNT = 1024
MAX_CELLS_PER_POINT = 16

Vector = tuple[float, float, float]


class SpinningSensorModel(NamedTuple):
    """The calibration and motion of a sensor. Angles are in radians and lengths in metres."""

    elevation: np.ndarray  # (rows,)
    vertical_offset: np.ndarray  # (rows,) height of the ray at the rotation axis
    horizontal_offset: np.ndarray  # (rows,) offset of the ray to the left of the axis
    azimuth_offset: np.ndarray  # (rows,) azimuth of the ray minus that of its column
    azimuth: np.ndarray  # (columns,) unwrapped
    pose: np.ndarray  # (POSE_TERM_COUNT, 6): see `to_sensor_frame`
    azimuth_offset_affects_time: bool  # whether deskewing derived time from the ray's azimuth


class PointGrid(NamedTuple):
    """The assignment of points to cells. Scan order is point order unless the cloud was sorted."""

    point_indices: np.ndarray  # (rows, columns) int32 index into the cloud, or -1
    ring_major: bool  # the scan is row by row, not column by column
    start_columns: np.ndarray  # (rows,) column at which each row's cyclic scan starts


@jit_inline
def compute_ray_time(sensor_model: SpinningSensorModel, row: int, column: int) -> float:
    """Return the firing time of the ray at (`row`, `column`), in revolutions from mid-sweep."""
    middle_azimuth = (sensor_model.azimuth[0] + sensor_model.azimuth[-1]) / 2
    return (
        sensor_model.azimuth[column]
        + sensor_model.azimuth_offset[row] * sensor_model.azimuth_offset_affects_time
        - middle_azimuth
    ) / TAU


@jit_inline
def _evaluate_pose(pose: np.ndarray, first_component: int, time: float) -> Vector:
    """Evaluate at `time` the three polynomials of `pose` that start at `first_component`."""
    return (
        pose[0, first_component]
        + time * (pose[1, first_component] + time * pose[2, first_component]),
        pose[0, first_component + 1]
        + time * (pose[1, first_component + 1] + time * pose[2, first_component + 1]),
        pose[0, first_component + 2]
        + time * (pose[1, first_component + 2] + time * pose[2, first_component + 2]),
    )


@jit_inline
def _rotate_point(gibbs_vector: Vector, point: Vector) -> Vector:
    """Rotate `point` by `gibbs_vector`, the axis times tan(angle / 2), without trigonometry."""
    (a, b, c), (x, y, z) = gibbs_vector, point
    u, v, w = b * z - c * y, c * x - a * z, a * y - b * x
    k = 2 / (1 + a * a + b * b + c * c)
    return x + k * (u + b * w - c * v), y + k * (v + c * u - a * w), z + k * (w + a * v - b * u)


@jit_inline
def to_sensor_frame(pose: np.ndarray, time: float, point: Vector) -> Vector:
    """Transform `point` from the cloud frame to the sensor frame at `time`, in revolutions.

    `pose` holds the sensor's position and then a Gibbs vector, each as a polynomial in time.
    """
    x, y, z = _evaluate_pose(pose, 0, time)
    return _rotate_point(_evaluate_pose(pose, 3, time), (point[0] - x, point[1] - y, point[2] - z))


@jit_inline
def to_cloud_frame(pose: np.ndarray, time: float, point: Vector) -> Vector:
    """Transform `point` from the sensor frame at `time` to the cloud frame."""
    (x, y, z), (a, b, c) = _evaluate_pose(pose, 0, time), _evaluate_pose(pose, 3, time)
    u, v, w = _rotate_point((-a, -b, -c), point)
    return x + u, y + v, z + w


@jit_kernel
def transform_points_to_sensor_frame(
    pose: np.ndarray, xyz: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Apply `to_sensor_frame` to each point of the (3, n) `xyz`, at its entry of `times`."""
    # A copy cannot alias the output, which lets the loop vectorise.
    sensor_xyz, pose = np.empty(xyz.shape), pose.copy()
    for point_index in range(len(times)):
        position = xyz[0, point_index], xyz[1, point_index], xyz[2, point_index]
        sensor_xyz[0, point_index], sensor_xyz[1, point_index], sensor_xyz[2, point_index] = (
            to_sensor_frame(pose, times[point_index], position)
        )
    return sensor_xyz
