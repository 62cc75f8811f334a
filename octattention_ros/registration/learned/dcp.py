"""Deep Closest Point (Wang and Solomon, 2019): global attention, soft matches, SVD."""

import numpy as np
from torch import Tensor

from octattention_ros.registration.learned.layers.attention import CrossAttention
from octattention_ros.registration.learned.layers.cloud_tensors import (
    compute_mean_spacing,
    pose_to_array,
    pose_to_tensor,
    surface_to_tensor,
    transform_cloud,
)
from octattention_ros.registration.learned.layers.features import (
    FeatureCloud,
    FeatureExtractor,
    create_mlp,
)
from octattention_ros.registration.learned.layers.matching import (
    SimilarityHead,
    compute_soft_matches,
    solve_rigid_transform,
)
from octattention_ros.registration.learned.tensor_names import RegistrationNetwork
from octattention_ros.registration.poses import create_transform, transform_points
from octattention_ros.registration.surface import Surface

DCP_POINT_COUNT = 1024
_FEATURE_WIDTH, _MATCHING_ITERATIONS, _REWEIGHTING_ITERATIONS = 64, 4, 5


class Dcp(RegistrationNetwork):
    """Matches every source point to a weighted mean of the target points."""

    def __init__(self) -> None:
        super().__init__()
        self.features = FeatureExtractor(_FEATURE_WIDTH, (1, 1, 3))
        self.position_encoder = create_mlp(3, _FEATURE_WIDTH, _FEATURE_WIDTH)
        self.attention = CrossAttention(_FEATURE_WIDTH)
        self.similarity_head = SimilarityHead(_FEATURE_WIDTH)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return (batch, n, m) match logits for (batch, n, 6) and (batch, m, 6) centred clouds."""
        scale = target[..., :3].std(1).norm(dim=-1)[:, None, None] / 3
        feature_clouds = [
            FeatureCloud(
                cloud,
                self.features(cloud)[0].features + self.position_encoder(cloud[..., :3] / scale),
            )
            for cloud in (source, target)
        ]
        return self.similarity_head(*self.attention(*feature_clouds))

    def align(self, source: Surface, target: Surface, transform: np.ndarray) -> np.ndarray:
        """Return the (4, 4) alignment, starting from `transform`'s rotation and equal centroids."""
        source, target = source.downsample(DCP_POINT_COUNT), target.downsample(DCP_POINT_COUNT)
        spacing, centroid = compute_mean_spacing(source, target), target.points.mean(axis=0)
        centring = pose_to_tensor(create_transform(translation=-centroid), spacing)
        moving = surface_to_tensor(source, spacing)
        fixed = transform_cloud(surface_to_tensor(target, spacing), centring)
        transform = (
            create_transform(translation=-transform_points(source.points, transform).mean(axis=0))
            @ transform
        )
        pose, points = pose_to_tensor(transform, spacing), moving[..., :3]
        for _ in range(_MATCHING_ITERATIONS):
            matches, variance = compute_soft_matches(
                self(transform_cloud(moving, pose), fixed), fixed[..., :3]
            )
            pose = solve_rigid_transform(points, matches, inverse_variance := 1 / (variance + 0.1))
            for _ in range(_REWEIGHTING_ITERATIONS):
                residuals = (transform_cloud(points, pose) - matches).square().sum(-1, keepdim=True)
                pose = solve_rigid_transform(
                    points, matches, inverse_variance / (residuals + residuals.median() / 4 + 1e-4)
                )
        return create_transform(translation=centroid) @ pose_to_array(pose, spacing)
