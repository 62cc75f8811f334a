"""Point features from edge convolutions (DGCNN), invariant to translation and yaw."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octattention_ros.registration.learned.layers.cloud_tensors import (
    find_nearest_neighbours,
    gather_rows,
    transform_cloud,
)

_EDGE_COUNT, _EDGE_FEATURE_COUNT = 12, 11


class FeatureCloud(NamedTuple):
    """A cloud with a feature vector for each point."""

    cloud: Tensor  # (batch, n, 6)
    features: Tensor  # (batch, n, width)

    def select_points(self, index: Tensor) -> "FeatureCloud":
        """Return the points `index`, (batch, ...)."""
        return FeatureCloud(gather_rows(self.cloud, index), gather_rows(self.features, index))

    def transform(self, pose: Tensor) -> "FeatureCloud":
        """Apply the (batch, 3, 4) `pose` to the cloud. The features do not change."""
        return self._replace(cloud=transform_cloud(self.cloud, pose))


def create_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Return a perceptron with one hidden ReLU layer."""
    return nn.Sequential(
        nn.Linear(input_width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, output_width)
    )


class FeatureExtractor(nn.Module):
    """Dilated edge convolutions: a layer of stride s uses every s-th nearest neighbour."""

    def __init__(self, width: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = strides
        self.input_mlp = create_mlp(_EDGE_FEATURE_COUNT, width, width)
        self.edge_convolutions = nn.ModuleList(_EdgeConvolution(width) for _ in strides[1:])
        self.norm = nn.LayerNorm(width)

    def forward(self, cloud: Tensor) -> tuple[FeatureCloud, Tensor]:
        """Return the features of `cloud` and (batch, n, k) neighbour indices, each point first."""
        neighbour_indices = find_nearest_neighbours(
            cloud, cloud, _EDGE_COUNT * max(self.strides) + 1
        )
        edge_indices = {
            stride: neighbour_indices[..., stride : _EDGE_COUNT * stride + 1 : stride]
            for stride in self.strides
        }
        edge_features = {
            stride: _compute_edge_features(cloud, index, 2 * stride**0.5)
            for stride, index in edge_indices.items()
        }
        hidden = self.input_mlp(edge_features[self.strides[0]])  # (batch, n, edges, width)
        features = hidden.max(2).values + hidden.mean(2)
        for layer, stride in zip(self.edge_convolutions, self.strides[1:], strict=True):
            features = features + layer(features, edge_indices[stride], edge_features[stride])
        return FeatureCloud(cloud, self.norm(features)), neighbour_indices


class _EdgeConvolution(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.endpoint_projection = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.edge_projection = nn.Linear(_EDGE_FEATURE_COUNT, width, bias=False)
        self.output_mlp = create_mlp(3 * width, 2 * width, width)

    def forward(self, features: Tensor, edge_indices: Tensor, edge_features: Tensor) -> Tensor:
        """Return the (batch, n, width) update of `features`, pooled over each point's edges."""
        features = self.norm(features)
        centre_terms, neighbour_terms = self.endpoint_projection(features).chunk(2, -1)
        messages = (
            self.edge_projection(edge_features)
            + gather_rows(neighbour_terms, edge_indices)
            + centre_terms[:, :, None]
        ).relu()
        return self.output_mlp(torch.cat([features, messages.max(2).values, messages.mean(2)], -1))


def _compute_edge_features(cloud: Tensor, edge_indices: Tensor, length_scale: float) -> Tensor:
    """Return (batch, n, edges, 11) geometric features, invariant to the signs of normals."""
    neighbours = gather_rows(cloud, edge_indices)
    normals = cloud[:, :, None, 3:].expand_as(neighbours[..., 3:])
    neighbour_normals = neighbours[..., 3:]
    offset = (neighbours[..., :3] - cloud[:, :, None, :3]) / length_scale
    distance = offset.norm(dim=-1)
    offset = offset / (1 + distance[..., None] / 4)  # isolated points have very long edges
    normal_offset = (normals * offset).sum(-1)
    neighbour_normal_offset = (neighbour_normals * offset).sum(-1)
    cosine = (normals * neighbour_normals).sum(-1)
    lateral_offset = normals[..., 0] * offset[..., 1] - normals[..., 1] * offset[..., 0]
    unsigned = torch.stack(
        [
            normal_offset,
            neighbour_normal_offset,
            cosine,
            normals[..., 2],
            neighbour_normals[..., 2],
        ],
        -1,
    ).abs()
    signed = [
        offset[..., 2],
        normal_offset * normals[..., 2],
        normal_offset * neighbour_normal_offset * cosine,
        normal_offset * lateral_offset,
    ]
    lengths = [distance.log1p(), offset[..., :2].norm(dim=-1)]
    return 2 * torch.cat([unsigned - 0.4, torch.stack([*signed, *lengths], -1)], -1)
