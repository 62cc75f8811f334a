"""Coarse-to-fine iterative closest point (ICP), built on small_gicp."""

import numpy as np

from octattention_ros.registration.fitness import evaluate_fitness
from octattention_ros.registration.gicp_library import import_small_gicp
from octattention_ros.registration.surface import Surface

ICP_VARIANTS = {"icp": "GICP", "icp-plane": "PLANE_ICP", "icp-point": "ICP"}
_SEARCH_RADIUS = 1.5  # in units of point spacing


def align_coarse_to_fine(
    source: Surface, target: Surface, transform: np.ndarray, icp_variant: str = "GICP"
) -> np.ndarray:
    """Refine the (4, 4) `transform` by ICP on the coarse surfaces, then on the full ones."""
    transform = _align_with_wide_radius(source.coarse, target.coarse, transform, icp_variant)
    if source.coarse is not source or target.coarse is not target:
        transform = refine_alignment(source.coarse, target.coarse, transform, icp_variant)
    return refine_alignment(source, target, transform, icp_variant)


def _align_with_wide_radius(
    source: Surface, target: Surface, transform: np.ndarray, icp_variant: str
) -> np.ndarray:
    """Refine `transform` with a wide search radius, unless that reduces the fitness.

    A wide radius corrects a poor initial transform, but biases a good one if overlap is partial.
    """
    if (wide_radius := target.radius / 4) <= 1.5 * (
        search_radius := _compute_search_radius(source, target)
    ):
        return transform
    wide_transform = refine_alignment(source, target, transform, icp_variant, wide_radius)
    if np.linalg.norm((wide_transform - transform)[:3, 3]) < 2 * search_radius:
        return wide_transform
    candidates = (
        refine_alignment(source, target, candidate, icp_variant)
        for candidate in (transform, wide_transform)
    )
    return max(
        candidates, key=lambda candidate: evaluate_fitness(source, target, candidate).fitness
    )


def refine_alignment(
    source: Surface,
    target: Surface,
    transform: np.ndarray,
    icp_variant: str = "GICP",
    search_radius: float = 0.0,
) -> np.ndarray:
    """Run ICP from the (4, 4) `transform`; return it unchanged if the result is not finite.

    `search_radius` is the maximum correspondence distance; 0 derives it from the point spacing.
    """
    search_radius = search_radius or _compute_search_radius(source, target)
    refined_transform = (
        import_small_gicp()
        .align(
            target.cloud,
            source.cloud,
            target.tree,
            transform,
            registration_type=icp_variant,
            max_correspondence_distance=search_radius,
            max_iterations=30,
            rotation_epsilon=search_radius / 300 / source.radius,
            translation_epsilon=search_radius / 300,
        )
        .T_target_source
    )
    return np.array(refined_transform) if np.isfinite(refined_transform).all() else transform


def _compute_search_radius(source: Surface, target: Surface) -> float:
    return _SEARCH_RADIUS * max(source.spacing, target.spacing)
