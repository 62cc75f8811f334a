"""The hybrid method: DGCNN features, keypoints and attention propose poses; ICP refines them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from octattention_ros.registration.fitness import TRUSTED, Registration, evaluate_fitness
from octattention_ros.registration.icp import refine_alignment
from octattention_ros.registration.learned.layers.attention import CrossAttention
from octattention_ros.registration.learned.layers.cloud_tensors import (
    compute_mean_spacing,
    gather_rows,
    pose_to_array,
    pose_to_tensor,
    surface_to_tensor,
    transform_cloud,
)
from octattention_ros.registration.learned.layers.consensus import generate_pose_hypotheses
from octattention_ros.registration.learned.layers.features import (
    FeatureCloud,
    FeatureExtractor,
    create_mlp,
)
from octattention_ros.registration.learned.layers.keypoints import select_salient_points
from octattention_ros.registration.learned.layers.matching import SimilarityHead
from octattention_ros.registration.learned.layers.pyramid import equalise_spacing
from octattention_ros.registration.learned.tensor_names import RegistrationNetwork
from octattention_ros.registration.poses import create_transform, transform_points
from octattention_ros.registration.surface import Surface

HYBRID_FEATURE_WIDTH, _KEYPOINT_COUNT, _MAX_HYPOTHESIS_COUNT = 64, 512, 6
_MIN_SUPPORT_RATIO = 0.2  # a hypothesis needs this fraction of the largest inlier count
_UNAMBIGUOUS_MARGIN = 0.2  # relative fitness margin over the best distinct pose


class Hybrid(RegistrationNetwork):
    """Global registration, which needs no initial transform."""

    def __init__(self) -> None:
        super().__init__()
        self.features = FeatureExtractor(HYBRID_FEATURE_WIDTH, (1, 2, 4, 4))
        self.saliency = create_mlp(HYBRID_FEATURE_WIDTH, HYBRID_FEATURE_WIDTH, 1)
        self.attention = CrossAttention(HYBRID_FEATURE_WIDTH)
        self.similarity_head = SimilarityHead(HYBRID_FEATURE_WIDTH)

    def extract_features(self, cloud: Tensor) -> tuple[FeatureCloud, Tensor, FeatureCloud]:
        """Return the features of all points, their (batch, n, 1) saliency, and the keypoints."""
        feature_cloud, neighbour_indices = self.features(cloud)
        saliency = self.saliency(feature_cloud.features)
        return (
            feature_cloud,
            saliency,
            feature_cloud.select_points(
                select_salient_points(saliency, neighbour_indices, _KEYPOINT_COUNT, 0.25)
            ),
        )

    def forward(self, source: FeatureCloud, target: FeatureCloud) -> Tensor:
        """Return (batch, m, m) match logits between the keypoints `source` and `target`."""
        return self.similarity_head(*self.attention(source, target))

    def propose_transforms(
        self, source: Surface, target: Surface, rotations: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Return candidate (4, 4) transforms from `source` to `target`.

        Features depend on the vertical direction, so each cloud is first rotated by its entry of
        `rotations`.
        """
        spacing = compute_mean_spacing(source, target)
        source_keypoints, target_keypoints = (
            self.extract_features(
                transform_cloud(
                    surface_to_tensor(surface, spacing), pose_to_tensor(rotation, spacing)
                )
            )[2]
            for surface, rotation in zip((source, target), rotations, strict=True)
        )
        logits = self(source_keypoints, target_keypoints)
        source_points = source_keypoints.cloud[..., :3]
        target_points = target_keypoints.cloud[..., :3]
        mutual_scores = logits.log_softmax(1) + logits.log_softmax(2)
        points = torch.cat([source_points, gather_rows(source_points, mutual_scores.argmax(1))], 1)
        matches = torch.cat([gather_rows(target_points, mutual_scores.argmax(2)), target_points], 1)
        hypotheses = list(generate_pose_hypotheses(points, matches, _MAX_HYPOTHESIS_COUNT))
        min_support = _MIN_SUPPORT_RATIO * max((support for _, support in hypotheses), default=0)
        transforms = [
            pose_to_array(pose, spacing) for pose, support in hypotheses if support >= min_support
        ]
        return [rotations[1].T @ pose @ rotations[0] for pose in transforms]

    def align(self, source: Surface, target: Surface, transform: np.ndarray) -> Registration:
        """Return the best registration; `transform` is one candidate among those proposed.

        The fitness is reduced if a distinct pose fits nearly as well.
        """
        coarse = equalise_spacing(source, target)

        def refine_candidates(candidates: list[np.ndarray]) -> list[Registration]:
            return [
                evaluate_fitness(*coarse, refine_alignment(*coarse, candidate))
                for candidate in candidates
            ]

        results = refine_candidates([*self.propose_transforms(*coarse, [np.eye(4)] * 2), transform])
        if all(result.fitness < TRUSTED for result in results):
            results += refine_candidates(
                self.propose_transforms(
                    *coarse, [_estimate_levelling_rotation(surface) for surface in coarse]
                )
            )
        best = max(results, key=lambda result: result.fitness)
        alternative_fitnesses = [
            result.fitness for result in results if _are_distinct(coarse[0], result, best)
        ]
        margin = 1 - max(alternative_fitnesses, default=0) / max(best.fitness, 1e-9)
        final = evaluate_fitness(source, target, refine_alignment(source, target, best.transform))
        return Registration(
            final.transform, final.fitness * min(margin / _UNAMBIGUOUS_MARGIN, 1) ** 2
        )


def _estimate_levelling_rotation(surface: Surface) -> np.ndarray:
    """Return the rotation of the dominant normal to +z, signed so that heights skew upwards."""
    points, normals, weights = surface.sample
    up = np.linalg.eigh((normals * weights[:, None]).T @ normals)[1][:, -1]
    heights = points @ up
    up *= 1 if heights.mean() > np.median(heights) else -1
    tilt, tilt_azimuth = np.arccos(np.clip(up[2], -1, 1)), np.arctan2(up[1], up[0])
    return create_transform((tilt * np.sin(tilt_azimuth), -tilt * np.cos(tilt_azimuth), 0))


def _are_distinct(source: Surface, first: Registration, second: Registration) -> bool:
    """Return whether two registrations differ by a median of over two spacings on `source`."""
    displacements = transform_points(source.sample.points, first.transform - second.transform)
    return bool(np.median(np.linalg.norm(displacements, axis=1)) > 2 * source.spacing)
