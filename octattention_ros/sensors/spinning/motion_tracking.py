"""Estimates the motion within a deskewed sweep, for known cones, from the previous motion."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import POSE_TERM_COUNT, TAU, to_cloud_frame
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.azimuth_fit import compute_azimuths_near
from octattention_ros.sensors.spinning.cone_fit import NOISE_FLOOR, RingCones
from octattention_ros.sensors.spinning.pose_refinement import (
    compute_gram_matrix,
    compute_inverse_radii,
    interpolate_near_times,
    transform_to_sensor_frame,
)
from octattention_ros.sensors.spinning.robust_statistics import compute_cauchy_weights

_FREE_COMPONENT_COUNT = 5  # of each pose term; column azimuths absorb the last, the yaw
_DAMPING = 1e-7 * np.eye(POSE_TERM_COUNT * _FREE_COMPONENT_COUNT)
_MAX_POSE_UPDATE = 10.0


class Returns(NamedTuple):
    """Returns in the sensor frame."""

    sensor_xyz: np.ndarray  # (3, n)
    azimuths: np.ndarray  # (n,)
    inverse_radii: np.ndarray  # (n,)

    def take(self, indices: np.ndarray) -> "Returns":
        """Return a copy of the returns `indices`."""
        return Returns(*(values.take(indices, axis=-1) for values in self))


class Motion(NamedTuple):
    """A pose, and the relation between a return's azimuth and its firing time."""

    pose: np.ndarray
    middle_azimuth: float  # at time 0
    time_offsets: np.ndarray  # (2, rows): the offsets that affect the azimuth but not the time

    def compute_times(self, returns: Returns, rows: np.ndarray | None) -> np.ndarray:
        """Return the (n,) firing times of `returns`; without `rows`, ignore `time_offsets`."""
        if rows is None:
            return (returns.azimuths - self.middle_azimuth) * (1 / TAU)
        return _compute_times(
            rows, returns.azimuths, returns.inverse_radii, self.time_offsets, self.middle_azimuth
        )

    def refine_returns(self, xyz: np.ndarray, returns: Returns, rows: np.ndarray | None) -> Returns:
        """Return `xyz` in the sensor frame at the times of `returns`: one fixed-point iteration."""
        sensor_xyz = transform_to_sensor_frame(self.pose, xyz, self.compute_times(returns, rows))
        azimuths = compute_azimuths_near(sensor_xyz, returns.azimuths)
        return Returns(sensor_xyz, azimuths, compute_inverse_radii(sensor_xyz))

    def refine_near_returns(
        self, xyz: np.ndarray, returns: Returns, rows: np.ndarray | None
    ) -> Returns:
        """Return `returns`, in firing order, with the near ones at their neighbours' times."""
        times = self.compute_times(returns, rows)
        if (new_times := interpolate_near_times(self.pose, times, returns.inverse_radii)) is None:
            return returns
        sensor_xyz = transform_to_sensor_frame(self.pose, xyz, new_times)
        azimuths = compute_azimuths_near(sensor_xyz, returns.azimuths + TAU * (new_times - times))
        return Returns(sensor_xyz, azimuths, compute_inverse_radii(sensor_xyz))

    def shift_pose(self, middle_azimuth: float) -> np.ndarray:
        """Return the same pose as a polynomial in the time from `middle_azimuth`."""
        shift = (middle_azimuth - self.middle_azimuth) / TAU
        position, velocity, acceleration = self.pose
        return np.array(
            [
                position + shift * (velocity + shift * acceleration),
                velocity + 2 * shift * acceleration,
                acceleration,
            ]
        )


@jit_kernel
def _compute_times(
    rows: np.ndarray,
    azimuths: np.ndarray,
    inverse_radii: np.ndarray,
    offsets: np.ndarray,
    middle_azimuth: float,
) -> np.ndarray:
    times = np.empty(len(rows))
    for index in range(len(rows)):
        row = np.uint32(rows[index])
        offset = offsets[0, row] + offsets[1, row] * inverse_radii[index]
        times[index] = (azimuths[index] - offset - middle_azimuth) * (1 / TAU)
    return times


def update_motion(
    motion: Motion, xyz: np.ndarray, returns: Returns, rows: np.ndarray, cones: RingCones
) -> tuple[Motion, float]:
    """Take one Gauss-Newton step that moves the (3, n) `xyz` towards the cones of their `rows`.

    `returns` gives their times. Also return the RMS change of the residuals in metres, which is
    NaN if the step diverged.
    """
    times = motion.compute_times(returns, rows)
    sensor_xyz = transform_to_sensor_frame(motion.pose, xyz, times)
    system = _linearise_residuals(motion.pose[0], sensor_xyz, times, rows, *cones)
    gram_matrix = compute_gram_matrix(system, compute_cauchy_weights(system[-1], NOISE_FLOOR))
    gradient = gram_matrix[-1, :-1]
    try:
        update = -np.linalg.solve(gram_matrix[:-1, :-1] + _DAMPING, gradient)
    except np.linalg.LinAlgError:  # singular: the damping is below the rounding error
        return motion, np.nan
    if not np.abs(update).max() < _MAX_POSE_UPDATE:
        return motion, np.nan
    pose = motion.pose.copy()
    pose[:, :_FREE_COMPONENT_COUNT] += update.reshape(POSE_TERM_COUNT, -1)
    return motion._replace(pose=pose), abs(float(update @ gradient)) ** 0.5


@jit_kernel
def _linearise_residuals(
    constant_pose: np.ndarray,
    sensor_xyz: np.ndarray,
    times: np.ndarray,
    rows: np.ndarray,
    heights: np.ndarray,
    slopes: np.ndarray,
) -> np.ndarray:
    """Return (free parameters + 1, n): the Jacobian, then the heights above the cones."""
    system = np.empty((POSE_TERM_COUNT * _FREE_COMPONENT_COUNT + 1, len(times)))
    a, b, c = constant_pose[3], constant_pose[4], constant_pose[5]
    rotation = np.zeros((POSE_TERM_COUNT, 6))
    rotation[0, 3], rotation[0, 4], rotation[0, 5] = a, b, c
    scale = 2 / (1 + a * a + b * b + c * c)
    for index in range(len(times)):
        x, y, z = sensor_xyz[0, index], sensor_xyz[1, index], sensor_xyz[2, index]
        radius, slope = np.sqrt(x * x + y * y + 1e-12), slopes[rows[index]]
        gradient = -slope * x / radius, -slope * y / radius, 1.0
        cloud_gradient = to_cloud_frame(rotation, 0.0, gradient)
        u, v = y - z * gradient[1], z * gradient[0] - x  # position × gradient, whose z is 0
        derivatives = (
            -cloud_gradient[0],
            -cloud_gradient[1],
            -cloud_gradient[2],
            scale * (u + v * c),
            scale * (v - u * c),
        )
        power = 1.0
        for term in range(POSE_TERM_COUNT):
            for component in range(_FREE_COMPONENT_COUNT):
                parameter_index = term * _FREE_COMPONENT_COUNT + component
                system[parameter_index, index] = power * derivatives[component]
            power *= times[index]
        system[-1, index] = z - heights[rows[index]] - slope * radius
    return system
