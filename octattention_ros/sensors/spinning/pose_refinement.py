"""Gauss-Newton refinement of the pose, for steps 2, 3 and 5 of the fit.

The pose locates the sensor in the cloud's frame. For a deskewed sweep it includes the motion.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import (
    POSE_TERM_COUNT,
    transform_points_to_sensor_frame,
)
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.robust_statistics import compute_weighted_dot

IDENTITY_POSE = np.zeros((POSE_TERM_COUNT, 6))
_HEIGHT_INDEX, _YAW_INDEX = 2, 5
_DAMPING = 1e-7  # regularises unobservable parameters
# Thresholds on the RMS change of the residuals in one step, in metres.
_CONVERGENCE_THRESHOLD, _RELINEARISATION_THRESHOLD = 1e-4, 0.003
_NEAR_RADIUS_PER_SPEED = 1.5  # metres, per metre of motion in a revolution
_TIME_BLOCK_SIZE = 32  # returns, over which the lasers' azimuth offsets average out
_MAX_TWIST_COMPONENT = 100.0
_MAX_GIBBS_COMPONENT = 1e3  # a rotation within 0.2° of 180°; a diverging fit grows quadratically


class Residuals(NamedTuple):
    """The m residuals of a model of n points, and their derivatives by point position."""

    values: np.ndarray  # (m,)
    weights: np.ndarray  # (m,)
    gradient: np.ndarray  # (3, n)
    # Maps (n,) point displacements to (m,) residual changes after the model is refitted.
    project_out_model: Callable[[np.ndarray], np.ndarray]


def transform_to_sensor_frame(pose: np.ndarray, xyz: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Transform each point of the (3, n) `xyz` by `pose`, evaluated at its entry of `times`."""
    if not pose.any():
        return xyz
    return transform_points_to_sensor_frame(pose, np.ascontiguousarray(xyz), times)


def compute_radii(xyz: np.ndarray) -> np.ndarray:
    """Return the (n,) distances of `xyz` from the z axis, at least 1e-6."""
    return np.sqrt(xyz[0] * xyz[0] + xyz[1] * xyz[1] + 1e-12)


@jit_kernel
def compute_inverse_radii(xyz: np.ndarray) -> np.ndarray:
    """Return 1 / `compute_radii(xyz)` for a contiguous `xyz`, in one pass."""
    x, y, inverse_radii = xyz[0], xyz[1], np.empty(xyz.shape[1])
    for index in range(len(inverse_radii)):
        inverse_radii[index] = 1 / np.sqrt(x[index] * x[index] + y[index] * y[index] + 1e-12)
    return inverse_radii


def interpolate_near_times(
    pose: np.ndarray, times: np.ndarray, inverse_radii: np.ndarray
) -> np.ndarray | None:
    """Return the (n,) `times` of returns in firing order, with those of near returns replaced.

    The motion of `pose` changes the azimuth of a near return about as fast as the rotation does, so
    that its time must come from its neighbours in the cloud. Return None if there is none.
    """
    is_near = inverse_radii > 1 / (_NEAR_RADIUS_PER_SPEED * np.hypot(*pose[1, :2]) + 1e-9)
    if not 0 < np.count_nonzero(is_near) < len(times) - _TIME_BLOCK_SIZE:
        return None
    far_indices = np.flatnonzero(~is_near)
    blocks = far_indices[: -(len(far_indices) % _TIME_BLOCK_SIZE) or None]
    blocks = blocks.reshape(-1, _TIME_BLOCK_SIZE)
    times = times.copy()
    times[is_near] = np.interp(np.flatnonzero(is_near), blocks.mean(1), times[blocks].mean(1))
    return times


def create_upright_pose(origin: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """Return the stationary pose that maps `origin` to 0 and the unit vector `axis` to ±z."""
    x, y, z = axis if axis[2] >= 0 else -axis
    pose = IDENTITY_POSE.copy()
    pose[0] = *origin, y / (1 + z), -x / (1 + z), 0
    return pose


def refine_pose(
    pose: np.ndarray,
    xyz: np.ndarray,
    times: np.ndarray,
    term_count: int,
    compute_residuals: Callable[[np.ndarray], Sequence[Residuals]],
    max_iterations: int,
    estimate_height: bool = False,
) -> np.ndarray:
    """Refine the first `term_count` terms of `pose` for the (3, n) `xyz` at the (n,) `times`.

    `compute_residuals` fits models to sensor-frame points. Yaw is fixed because column azimuths
    absorb it. Unless `estimate_height`, so is the height, which cones absorb. Both would otherwise
    drift between sweeps. If the iteration diverges, return the last bounded pose.
    """
    is_free = np.ones((term_count, 6), bool)
    is_free[:, _YAW_INDEX], is_free[0, _HEIGHT_INDEX] = False, estimate_height
    powers, twist = np.vander(times, term_count, increasing=True).T, np.zeros((term_count, 6))
    jacobians: list[np.ndarray] = []
    for _ in range(max_iterations):
        sensor_xyz = transform_to_sensor_frame(pose, xyz, times)
        residual_sets = compute_residuals(sensor_xyz)
        jacobians = jacobians or [
            _compute_jacobian(residuals, sensor_xyz, powers, is_free) for residuals in residual_sets
        ]
        gram_matrix = np.add.reduce(
            [
                compute_gram_matrix(np.vstack([jacobian, residuals.values]), residuals.weights)
                for residuals, jacobian in zip(residual_sets, jacobians, strict=True)
            ]
        )
        normal_matrix, gradient = gram_matrix[:-1, :-1], gram_matrix[-1, :-1]
        try:
            twist[is_free] = -np.linalg.solve(
                normal_matrix + _DAMPING * np.eye(len(gradient)), gradient
            )
        except np.linalg.LinAlgError:  # singular: the damping is below the rounding error
            break
        if not np.abs(twist).max() < _MAX_TWIST_COMPONENT:
            break
        updated_pose = _apply_twist(pose, twist)
        if not np.abs(updated_pose[:, 3:]).max() < _MAX_GIBBS_COMPONENT:
            break
        pose = updated_pose
        residual_change = np.sqrt(abs(twist[is_free] @ gradient))
        if residual_change < _CONVERGENCE_THRESHOLD:
            break
        if residual_change > _RELINEARISATION_THRESHOLD:
            jacobians = []
    return pose


@jit_kernel
def compute_gram_matrix(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean product of each pair of `rows`. BLAS would start extra threads."""
    gram_matrix = np.empty((len(rows), len(rows)))
    for row in range(len(rows)):
        for column in range(row + 1):
            gram_matrix[row, column] = gram_matrix[column, row] = compute_weighted_dot(
                rows[row], rows[column], weights
            )
    return gram_matrix / len(weights)


def _compute_jacobian(
    residuals: Residuals, sensor_xyz: np.ndarray, powers: np.ndarray, is_free: np.ndarray
) -> np.ndarray:
    """Return the (free parameters, m) derivatives of `residuals`; `powers` is (terms, n)."""
    (x, y, z), (u, v, w) = sensor_xyz, residuals.gradient
    twist_derivatives = u, v, w, y * w - z * v, z * u - x * w, x * v - y * u
    indices = np.argwhere(is_free).tolist()
    rows = (powers[term] * twist_derivatives[component] for term, component in indices)
    return np.array(list(map(residuals.project_out_model, rows)))


def _apply_twist(pose: np.ndarray, twist: np.ndarray) -> np.ndarray:
    """Return `pose` updated by the (terms, 6) sensor-frame translations and rotations `twist`."""
    gibbs, translations, rotations = pose[0, 3:], twist[:, :3], twist[:, 3:]
    inverse_rotation = IDENTITY_POSE.copy()
    inverse_rotation[0, 3:] = -gibbs
    pose = pose.copy()
    pose[: len(twist), :3] -= transform_to_sensor_frame(
        inverse_rotation, translations.T, np.zeros(len(twist))
    ).T
    a, b, c = gibbs
    identity_minus_cross = np.array([[1, -c, b], [c, 1, -a], [-b, a, 1]])
    pose[: len(twist), 3:] += rotations @ (identity_minus_cross + np.outer(gibbs, gibbs)) / 2
    return pose
