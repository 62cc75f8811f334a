"""Global motion between a reference frame and the current frame, in integer arithmetic."""

import numpy as np

from octattention_ros.jit import jit_helper, jit_kernel

# A translation in 1 / UNITS_PER_METRE metres, then a rotation that is applied after it, as a Gibbs
# vector (the axis times tan(angle / 2)) in 1 / _GIBBS_SCALE.
QuantisedPose = tuple[int, ...]
Point = tuple[int, int, int]
UNITS_PER_METRE = 1 << 12
ROTATION_FRACTION_BITS = 24  # of rotation matrix entries, sines and cosines
_GIBBS_SCALE = 1 << 17
_MAX_MAGNITUDE = 1 << 35  # so that two successive transforms do not overflow int64
_POSE_DEAD_ZONE = np.repeat([20, 20], 3)  # 5 mm and 0.02°; a smaller motion is coded as none


def quantise_pose(transform: np.ndarray, centre: np.ndarray | Point = (0, 0, 0)) -> QuantisedPose:
    """Quantise the (4, 4) rigid `transform`, in metres, with the least error at `centre`."""
    rotation = transform[:3, :3]
    gibbs_vector = (
        (rotation - rotation.T)[(2, 0, 1), (1, 2, 0)]
        / max(1 + np.trace(rotation), 1e-4)
        * _GIBBS_SCALE
    )
    target = rotation @ centre + transform[:3, 3]
    if (np.abs([*(target - centre) * UNITS_PER_METRE, *gibbs_vector]) <= _POSE_DEAD_ZONE).all():
        return (0,) * 6
    quantised_rotation = compute_motion_matrix((0, 0, 0, *map(round, gibbs_vector)))[:, :3] / (
        1 << ROTATION_FRACTION_BITS
    )
    translation = (np.linalg.solve(quantised_rotation, target) - centre) * UNITS_PER_METRE
    return tuple(map(round, (*translation.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), *gibbs_vector)))


def compute_motion_matrix(pose: QuantisedPose) -> np.ndarray:
    """Return `pose` as (3, 4) int64: the rotation matrix, then the translation that precedes it."""
    if max(map(abs, pose)) > _MAX_MAGNITUDE:
        raise ValueError(f"each component of pose must be within ±{_MAX_MAGNITUDE}, got {pose}")
    (a, b, c), scale = pose[3:], _GIBBS_SCALE
    squared_norm = a * a + b * b + c * c
    cross_matrix = np.array([(0, -c, b), (c, 0, -a), (-b, a, 0)], object)  # unbounded integers
    rotation = (
        (2 * scale * cross_matrix + 2 * cross_matrix @ cross_matrix) << ROTATION_FRACTION_BITS
    ) // (scale * scale + squared_norm)
    rotation = rotation.astype(np.int64) + (np.eye(3, dtype=np.int64) << ROTATION_FRACTION_BITS)
    return np.column_stack([rotation, pose[:3]])


@jit_helper
def round_to_integer(value: float) -> int:
    """Round `value` to the nearest integer; 0 if it is NaN or not within ±_MAX_MAGNITUDE."""
    return int(np.rint(value)) if abs(value) < _MAX_MAGNITUDE else 0


@jit_helper
def compensate_point(matrix: np.ndarray, point: Point) -> Point:
    """Transform the fixed-point `point` by a `matrix` from `compute_motion_matrix`."""
    x, y, z = point[0] + matrix[0, 3], point[1] + matrix[1, 3], point[2] + matrix[2, 3]
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z >> ROTATION_FRACTION_BITS,
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z >> ROTATION_FRACTION_BITS,
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z >> ROTATION_FRACTION_BITS,
    )


@jit_kernel
def compensate_points(matrix: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Transform (3, n) `xyz`, in metres, by `matrix`. Return int64 fixed-point coordinates."""
    compensated_xyz = np.empty(xyz.shape, np.int64)
    for index in range(xyz.shape[1]):
        point = (
            round_to_integer(xyz[0, index] * UNITS_PER_METRE),
            round_to_integer(xyz[1, index] * UNITS_PER_METRE),
            round_to_integer(xyz[2, index] * UNITS_PER_METRE),
        )
        compensated_xyz[0, index], compensated_xyz[1, index], compensated_xyz[2, index] = (
            compensate_point(matrix, point)
        )
    return compensated_xyz
