"""DeepVCP (Lu et al., 2019): learned keypoints, virtual corresponding points, weighted SVD."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from octattention_ros.registration.learned.layers.cloud_tensors import (
    compute_mean_spacing,
    gather_rows,
    pose_to_array,
    pose_to_tensor,
    surface_to_tensor,
    transform_cloud,
)
from octattention_ros.registration.learned.layers.cost_volume import CostVolume
from octattention_ros.registration.learned.layers.features import (
    FeatureCloud,
    FeatureExtractor,
    create_mlp,
)
from octattention_ros.registration.learned.layers.keypoints import select_salient_points
from octattention_ros.registration.learned.layers.matching import (
    compute_soft_matches,
    solve_rigid_transform,
)
from octattention_ros.registration.learned.layers.pyramid import build_pyramid
from octattention_ros.registration.learned.tensor_names import RegistrationNetwork
from octattention_ros.registration.surface import Surface

_FEATURE_WIDTH, _PATCH_SIZE, _KEYPOINT_COUNT = 32, 12, 256
_COARSE_SEARCH_RADII = 1.5, 1.5, 1.0, 1.0, 0.7, 0.5
_FINE_SEARCH_RADII = 0.7, 0.5, 0.4, 0.3, 0.2, 0.2


class KeypointPatches(NamedTuple):
    """Keypoints with their nearest neighbours."""

    centres: Tensor  # (batch, m, 3) the keypoints
    saliency: Tensor  # (batch, m, 1)
    members: FeatureCloud  # (batch, m·patch, ...)


class DeepVcp(RegistrationNetwork):
    """Predicts a virtual corresponding point for each keypoint from a local cost volume."""

    def __init__(self) -> None:
        super().__init__()
        self.features = FeatureExtractor(_FEATURE_WIDTH, (1, 1))
        self.cost_volume = CostVolume(_FEATURE_WIDTH, grid_size=5)
        self.saliency = create_mlp(_FEATURE_WIDTH, _FEATURE_WIDTH, 1)
        self.point_weight_head = nn.Linear(_FEATURE_WIDTH, 1)
        self.confidence = create_mlp(2, 16, 1)

    def extract_patches(self, cloud: Tensor, count: int = _KEYPOINT_COUNT) -> KeypointPatches:
        """Return the patches around the `count` most salient points of a (batch, n, 6) `cloud`."""
        feature_cloud, neighbour_indices = self.features(cloud)
        saliency = self.saliency(feature_cloud.features)
        # Only selected points receive gradients, so training adds noise to the selection.
        noise = torch.randn_like(saliency) if self.training else 0
        keypoint_indices = select_salient_points(
            saliency + noise, neighbour_indices, count, suppression_penalty=1.0
        )
        members = feature_cloud.select_points(
            gather_rows(neighbour_indices[..., :_PATCH_SIZE], keypoint_indices).flatten(1)
        )
        return KeypointPatches(
            gather_rows(cloud[..., :3], keypoint_indices),
            gather_rows(saliency, keypoint_indices),
            members,
        )

    def forward(
        self, source: KeypointPatches, target: FeatureCloud, pose: Tensor, search_radius: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (batch, m, 3) virtual corresponding points and their (batch, m, 1) weights.

        Each lies within `search_radius` (batch, 1, 1) of its keypoint under the (batch, 3, 4)
        `pose`.
        """
        translation_basis = torch.eye(3, device=pose.device)
        volumes = self.cost_volume(
            source.members.transform(pose), target, translation_basis, search_radius
        )
        volumes = volumes * self.point_weight_head(source.members.features).sigmoid()
        logits = self.cost_volume.regularise(volumes.unflatten(1, (-1, _PATCH_SIZE)).sum(2))
        offsets, variance = compute_soft_matches(logits, self.cost_volume.grid)
        matches = transform_cloud(source.centres, pose) + search_radius * offsets
        peak = logits.amax(-1, keepdim=True) / _PATCH_SIZE
        weights = source.saliency + self.confidence(torch.cat([(variance + 0.01).log(), peak], -1))
        return matches, weights.softmax(1)

    def align(self, source: Surface, target: Surface, transform: np.ndarray) -> np.ndarray:
        """Refine the (4, 4) `transform` from coarse to fine."""
        levels = [(*pair, _COARSE_SEARCH_RADII) for pair in build_pyramid(source, target)]
        for moving, fixed, search_radii in [*levels, (source, target, _FINE_SEARCH_RADII)]:
            spacing = compute_mean_spacing(moving, fixed)
            patches = self.extract_patches(surface_to_tensor(moving, spacing))
            feature_cloud, _ = self.features(surface_to_tensor(fixed, spacing))
            pose = pose_to_tensor(transform, spacing)
            for search_radius in search_radii:
                matches, weights = self(
                    patches, feature_cloud, pose, torch.full((1, 1, 1), search_radius)
                )
                pose = solve_rigid_transform(patches.centres, matches, weights)
            transform = pose_to_array(pose, spacing)
        return transform
