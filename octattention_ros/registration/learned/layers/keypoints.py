"""Keypoint selection with soft non-maximum suppression."""

import torch
from torch import Tensor

from octattention_ros.registration.learned.layers.cloud_tensors import gather_rows

_SUPPRESSION_NEIGHBOUR_COUNT = 8


@torch.no_grad()
def select_salient_points(
    saliency: Tensor, neighbour_indices: Tensor, keypoint_count: int, suppression_penalty: float
) -> Tensor:
    """Return the (batch, keypoint_count) indices with the highest (batch, n, 1) `saliency`.

    Each more salient neighbour subtracts `suppression_penalty`, which distributes the keypoints.
    """
    higher_neighbour_counts = (
        gather_rows(saliency, neighbour_indices[..., 1 : _SUPPRESSION_NEIGHBOUR_COUNT + 1])
        > saliency[:, :, None]
    ).sum(2)
    return (
        (saliency - suppression_penalty * higher_neighbour_counts)[..., 0]
        .topk(min(keypoint_count, saliency.shape[1]))
        .indices
    )
