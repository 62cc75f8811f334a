"""Correspondences from feature similarity, and the rigid transform that fits them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class SimilarityHead(nn.Module):
    """Scaled cosine similarity of projected features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, width)
        self.log_scale = nn.Parameter(torch.tensor(2.7))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return (batch, n, m) logits for (batch, n, width) and (batch, m, width) features."""
        source_vectors, target_vectors = (
            normalize(self.projection(features), dim=-1) for features in (source, target)
        )
        return (source_vectors * self.log_scale.exp()) @ target_vectors.mT


def compute_soft_matches(logits: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (..., 3) mean and (..., 1) variance of `candidates` under softmax(`logits`).

    `candidates` is (m, 3) and `logits` is (..., m).
    """
    probabilities = logits.softmax(-1)
    means = probabilities @ candidates
    mean_squares = probabilities @ candidates.square().sum(-1, keepdim=True)
    return means, (mean_squares - means.square().sum(-1, keepdim=True)).clamp(min=0)


def solve_rigid_transform(points: Tensor, matches: Tensor, weights: Tensor) -> Tensor:
    """Return the (batch, 3, 4) least-squares pose from `points` to `matches`, by SVD.

    Both are (batch, n, 3), and `weights` is (batch, n, 1).
    """
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-20)
    source_centroid, target_centroid = (
        (weights * positions).sum(1, keepdim=True) for positions in (points, matches)
    )
    left, _, right = torch.linalg.svd(
        (weights * (matches - target_centroid)).mT @ (points - source_centroid)
    )
    handedness = torch.linalg.det((left @ right).detach()).sign()[:, None, None]
    rotation = torch.cat([left[..., :2], left[..., 2:] * handedness], -1) @ right
    return torch.cat([rotation, target_centroid.mT - rotation @ source_centroid.mT], -1)
