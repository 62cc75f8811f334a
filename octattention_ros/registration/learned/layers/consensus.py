"""Pose hypotheses from correspondences that are mostly outliers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from octattention_ros.registration.learned.layers.cloud_tensors import (
    compute_pairwise_distances,
    transform_cloud,
)
from octattention_ros.registration.learned.layers.matching import solve_rigid_transform

_LENGTH_TOLERANCE = 1.5  # in spacings
_SEED_SET_SIZE, _MIN_INLIER_COUNT = 16, 4  # matches


def generate_pose_hypotheses(
    points: Tensor, matches: Tensor, max_count: int
) -> Iterator[tuple[Tensor, int]]:
    """Yield up to `max_count` (1, 3, 4) poses that map (1, n, 3) `points` to `matches`.

    Each comes with its number of inliers that no earlier hypothesis used. A rigid transform
    preserves distances, so inliers are pairwise compatible and have many compatible correspondences
    in common.
    """
    lengths = [
        compute_pairwise_distances(positions, positions)[0] for positions in (points, matches)
    ]
    # Nearby correspondences are compatible even if they are outliers, so exclude them.
    is_compatible = ((lengths[0] - lengths[1]).abs() < _LENGTH_TOLERANCE) & (
        lengths[0] > 2 * _LENGTH_TOLERANCE
    )
    second_order_scores = is_compatible * (is_compatible.float() @ is_compatible.float())
    unused = torch.ones(len(is_compatible))
    for _ in range(max_count):
        seed = (unused * (second_order_scores @ unused)).argmax()
        seed_set = (
            (second_order_scores[seed] * unused)
            .topk(min(_SEED_SET_SIZE, len(is_compatible)))
            .indices
        )
        weights = second_order_scores[seed_set][:, seed_set].sum(1) ** 2
        pose = solve_rigid_transform(
            points[:, seed_set], matches[:, seed_set], weights[None, :, None] + 1e-6
        )
        for kernel_width in (2, 1.5, 1, 1):
            residuals = (transform_cloud(points, pose) - matches).norm(
                dim=-1, keepdim=True
            ) / _LENGTH_TOLERANCE
            pose = solve_rigid_transform(
                points, matches, (1 + (residuals / kernel_width) ** 2) ** -3
            )
        is_inlier = residuals.flatten() < 1.5
        if (support := int(unused[is_inlier].sum())) >= _MIN_INLIER_COUNT:
            yield pose, support
        unused[is_inlier] = unused[seed] = unused[seed_set] = 0
