"""Estimates where a camera is from the point order alone.

Seen from the camera, three consecutive pixels are evenly spaced. So the second difference of their
points, which noise and depth edges cause, is parallel to the middle ray.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from octattention_ros.sensors.camera.model_fit import (
    compute_lengths,
    compute_quantile,
    solve_least_squares,
)

_MAX_IRREGULARITY = 0.3  # the second difference of a regular triple, over its step
_MIN_BEND = 0.2  # the same ratio in space, below which a triple says little about its ray
_LINE_COUNT, _HYPOTHESIS_COUNT = 256, 48
_ITERATION_COUNT = 6


class Viewpoint(NamedTuple):
    is_orthographic: bool
    vector: np.ndarray  # (3,) the camera's position, or the unit direction of orthographic rays

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return (..., 3) `points` without their depth: on a plane, or on the unit sphere."""
        if self.is_orthographic:
            return points - (points @ self.vector)[..., None] * self.vector
        offsets = points - self.vector
        return offsets / np.sqrt(np.einsum("...i,...i", offsets, offsets))[..., None]

    def mask_regular_triples(self, triples: np.ndarray) -> np.ndarray:
        """Return which of the (3, n, 3) `triples` of points appear evenly spaced."""
        projected = self.project_points(triples)
        steps = compute_lengths(projected[2] - projected[0]) / 2
        return compute_lengths(_compute_bends(projected)) < _MAX_IRREGULARITY * steps


def _compute_bends(triples: np.ndarray) -> np.ndarray:
    return triples[0] - 2 * triples[1] + triples[2]


def estimate_viewpoints(triples: np.ndarray) -> Iterator[Viewpoint]:
    """Yield the likely viewpoints of the (3, n, 3) `triples` of consecutive points."""
    bends = _compute_bends(triples)
    bend_lengths = compute_lengths(bends)
    is_bent = bend_lengths > _MIN_BEND * compute_lengths(triples[2] - triples[0]) / 2
    if np.count_nonzero(is_bent) < 8:
        return
    indices = np.flatnonzero(is_bent)[:: np.count_nonzero(is_bent) // _LINE_COUNT + 1]
    points, directions = triples[1, indices], bends[indices] / bend_lengths[indices, None]

    # Intersect pairs of lines, and keep the intersection that the most precise third points at.
    first, second = np.random.default_rng(0).integers(len(points), size=(2, _HYPOTHESIS_COUNT))
    normals = np.cross(directions[second], np.cross(directions[first], directions[second]))
    distances = ((points[second] - points[first]) * normals).sum(axis=1)
    distances /= (directions[first] * normals).sum(axis=1)
    candidates = points[first] + distances[:, None] * directions[first]
    rays = points - candidates[:, None]  # (hypotheses, lines, 3)
    squared_cosines = np.einsum("hli,li->hl", rays, directions) ** 2 / (rays * rays).sum(axis=2)
    scores = np.sort(np.nan_to_num(squared_cosines), axis=1)[:, -len(points) // 3]
    parallel_scores = np.sort(np.square(directions[first] @ directions.T))[:, -len(points) // 3]
    if parallel_scores.max() >= scores.max() - 1e-9:
        axis = directions[first[parallel_scores.argmax()]]
        aligned_bends = bends[is_bent] * np.sign(bends[is_bent] @ axis)[:, None]
        is_parallel = aligned_bends @ axis > 0.9999 * bend_lengths[is_bent]
        axis = aligned_bends[is_parallel].sum(axis=0)
        yield Viewpoint(True, axis / np.linalg.norm(axis))
    origin = _refine_origin(triples[:, is_bent], candidates[scores.argmax()])
    yield Viewpoint(False, origin)


def _refine_origin(triples: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Minimise the second differences of the rays' slopes, by robust Gauss-Newton steps."""
    for _ in range(_ITERATION_COUNT):
        offsets = triples - origin
        axis = (offsets[1] / compute_lengths(offsets[1])[:, None]).mean(axis=0)
        depths = offsets @ axis
        slopes = offsets / depths[..., None]
        projectors, residuals = np.eye(3) - slopes[1, :, :, None] * axis, _compute_bends(slopes)
        errors = compute_lengths(residuals)
        scale = 2 * compute_quantile(errors, 0.3) + 1e-9
        weights = np.nan_to_num(1 / (1 + np.square(errors / scale)))
        jacobians = projectors * (_compute_bends(1 / depths) * weights)[:, None, None]
        origin = origin + solve_least_squares(
            np.nan_to_num(jacobians.reshape(-1, 3)),
            np.nan_to_num(residuals * weights[:, None]).ravel(),
        )
    return origin


def locate_plane_viewpoint(points: np.ndarray) -> Viewpoint:
    """Return a camera in front of the (n, 3) `points`. If they are coplanar, any position fits."""
    centroid = points.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(points.T))
    return Viewpoint(False, centroid + 3 * np.sqrt(variances[-1]) * axes[:, 0])
