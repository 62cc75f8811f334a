"""The fitness of a registration: an estimate of its reliability, from 0 to 1."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from octattention_ros.registration.poses import transform_points
from octattention_ros.registration.surface import Surface, SurfaceSample, to_ranges_and_directions

TRUSTED = 0.2
_MAX_NEIGHBOUR_DISTANCE, _MAX_PLANE_DISTANCE = 2.0, 0.35  # in units of point spacing
_MIN_NORMAL_COSINE = np.cos(np.radians(35))
_NEIGHBOUR_RAY_COUNT = 6
_MAX_RAY_ANGLE = 0.1  # radians
_MAX_FREE_SPACE_VIOLATION = 0.12  # moving objects cause a few percent
_NORMAL_NOISE_FRACTION = 0.02  # regulariser: the fraction of normals that noise misdirects


@dataclass(frozen=True)
class Registration:
    """The result of a registration."""

    transform: np.ndarray  # (4, 4), source to target
    fitness: float  # 0 to 1; below TRUSTED the transform may be wrong


def evaluate_fitness(source: Surface, target: Surface, transform: np.ndarray) -> Registration:
    """Return the (4, 4) source-to-target `transform` with its fitness."""
    return Registration(transform, _compute_fitness(source, target, transform))


def _compute_fitness(source: Surface, target: Surface, transform: np.ndarray) -> float:
    """Return the smaller cloud's overlap in its least constrained direction of motion.

    Matching ground therefore contributes nothing for x, y and yaw, and an unconstrained motion
    gives 0. Surfaces in the other cloud's free space are penalised, because any two rooms overlap
    at a corner.
    """
    inverse = np.linalg.inv(transform)
    if len(source.points) * source.spacing**2 > len(target.points) * target.spacing**2:
        source, target, transform, inverse = target, source, inverse, transform
    overlap = _compute_min_overlap(source, target, transform)  # sensitive to small errors
    if source.coarse is not source or target.coarse is not target:
        # The coarse level has no scan lines that could match each other.
        overlap = min(overlap, _compute_min_overlap(source.coarse, target.coarse, transform))
    violation = max(
        _compute_free_space_violation(source, target, transform),
        _compute_free_space_violation(target, source, inverse),
    )
    return overlap * max(1 - (violation / _MAX_FREE_SPACE_VIOLATION) ** 2, 0)


def _compute_min_overlap(source: Surface, target: Surface, transform: np.ndarray) -> float:
    """Return the minimum over rigid motions of inlier / total point-to-plane information."""
    points, normals, weights = _transform_sample(source, transform)
    spacing = max(source.spacing, target.spacing)
    nearest, squared_distances = map(np.asarray, target.tree.batch_nearest_neighbor_search(points))
    is_near = squared_distances < (_MAX_NEIGHBOUR_DISTANCE * spacing) ** 2
    nearest = np.where(is_near, nearest, 0)
    target_normals = target.normals[nearest]
    cosines = np.sum(normals * target_normals, axis=1)
    plane_distances = np.sum((points - target.points[nearest]) * target_normals, axis=1)
    is_inlier = (
        is_near
        & (np.abs(plane_distances) < _MAX_PLANE_DISTANCE * spacing)
        & (np.abs(cosines) > _MIN_NORMAL_COSINE)
    )

    lever_arms = points - np.median(points, axis=0)
    # Distant points are sparse and rarely overlap, so their lever arm is clamped.
    lever_arms /= np.maximum(np.linalg.norm(lever_arms, axis=1, keepdims=True), source.radius / 2)
    # (n, 6)
    source_jacobian, target_jacobian = (
        np.hstack([np.cross(lever_arms, side_normals), side_normals])
        for side_normals in (normals, target_normals)
    )
    # Multiplying source by target normals cancels their independent noise.
    inlier_information = (
        source_jacobian * (weights * is_inlier * np.sign(cosines))[:, None]
    ).T @ target_jacobian
    total_information = (
        source_jacobian * weights[:, None]
    ).T @ source_jacobian + _NORMAL_NOISE_FRACTION * np.diag([0.25, 0.25, 0.25, 1, 1, 1])
    overlaps = scipy.linalg.eigvalsh(
        (inlier_information + inlier_information.T) / 2, total_information
    )
    # Scale by the total flatness: a noise cloud has few planar patches, which match by chance.
    return float(np.clip(overlaps[0] * weights.sum(), 0, 1))


def _compute_free_space_violation(source: Surface, target: Surface, transform: np.ndarray) -> float:
    """Return the maximum fraction, over normal directions, of `source` in `target`'s free space.

    The sensor position is unknown, so free space is the space visible from the target's centre.
    """
    points, normals, weights = _transform_sample(source, transform)
    margin = _MAX_NEIGHBOUR_DISTANCE * max(source.spacing, target.spacing)
    is_unmatched = np.asarray(target.tree.batch_nearest_neighbor_search(points)[1]) > margin**2
    if not is_unmatched.any():
        return 0.0
    total_information = (normals * weights[:, None]).T @ normals + _NORMAL_NOISE_FRACTION * np.eye(
        3
    )
    points, normals, weights = points[is_unmatched], normals[is_unmatched], weights[is_unmatched]
    ranges, rays = to_ranges_and_directions(points)
    ray_neighbours, squared_distances = map(
        np.asarray, target.direction_tree.batch_knn_search(rays, _NEIGHBOUR_RAY_COUNT)
    )
    clearances = np.linalg.norm(target.points[ray_neighbours], axis=2).min(axis=1) - ranges
    clearances *= np.abs(np.sum(rays * normals, axis=1))
    weights = weights * ((clearances > margin) & (squared_distances[:, 0] < _MAX_RAY_ANGLE**2))
    return float(
        scipy.linalg.eigvalsh((normals * weights[:, None]).T @ normals, total_information)[-1]
    )


def _transform_sample(source: Surface, transform: np.ndarray) -> SurfaceSample:
    """Return the sample of `source` after the (4, 4) `transform`."""
    points, normals, weights = source.sample
    return SurfaceSample(
        transform_points(points, transform), normals @ transform[:3, :3].T, weights
    )
