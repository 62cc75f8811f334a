"""Self-attention within each cloud, followed by cross-attention between the two."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from octattention_ros.registration.learned.layers.cloud_tensors import compute_pairwise_distances
from octattention_ros.registration.learned.layers.features import FeatureCloud, create_mlp

_HEAD_RADII = 2.0, 5.0, 12.0, 40.0  # distance scale of each self-attention head, in spacings


class CrossAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = _AttentionBlock(width), _AttentionBlock(width)
        self.head_radii: Tensor
        self.register_buffer(
            "head_radii", torch.tensor(_HEAD_RADII)[:, None, None], persistent=False
        )

    def forward(self, source: FeatureCloud, target: FeatureCloud) -> tuple[Tensor, Tensor]:
        """Return the updated (batch, n, width) features of `source` and of `target`."""
        source_features = self._apply_self_attention(source)
        target_features = self._apply_self_attention(target)
        return self.cross_attention(source_features, target_features), self.cross_attention(
            target_features, source_features
        )

    def _apply_self_attention(self, points: FeatureCloud) -> Tensor:
        """Apply self-attention with a bias that decreases linearly with distance."""
        distances = compute_pairwise_distances(points.cloud, points.cloud)[:, None]
        return self.self_attention(points.features, points.features, distances / -self.head_radii)


class _AttentionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output_mlp = create_mlp(2 * width, 2 * width, width)

    def forward(self, features: Tensor, context: Tensor, bias: Tensor | None = None) -> Tensor:
        """Attend from (batch, n, width) `features` to (batch, m, width) `context`, residually."""
        normalised = self.norm(features)
        projections = self.query(normalised), *self.key_value(self.norm(context)).chunk(2, -1)
        query, key, value = (
            projection.unflatten(-1, (len(_HEAD_RADII), -1)).transpose(1, 2)
            for projection in projections
        )
        attended = scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)
        return features + self.output_mlp(torch.cat([normalised, attended], -1))
