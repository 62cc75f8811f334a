"""The context network in torch: the reference definition, used for training and on CUDA.

With integer weights, each value is an integer below 2²⁴ held in float32, so the result is
independent of the device and of the order of summation.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octattention_ros.models.architecture import (
    HEAD_COUNT,
    POOL_SHIFT,
    SCORE_SHIFT,
    VALUE_LIMIT,
    WEIGHT_BITS,
    ContextFeatures,
    NetworkSize,
)


def compute_hidden_states(
    weights: Mapping[str, Tensor],
    node: Tensor,  # (n, node features)
    neighbours: Tensor,  # (n, NEIGHBOUR_COUNT, neighbour features)
    floor: Callable[[Tensor], Tensor] = torch.floor,
) -> Tensor:
    """Return the (n, width) hidden states for the embedding indices `node` and `neighbours`.

    Training replaces `floor` by a differentiable function.
    """

    def apply_layer(name: str, inputs: Tensor) -> Tensor:
        """Apply the linear layer `name` to `inputs`, and rescale to activation units."""
        sums = functional.linear(inputs, weights[f"{name}_weight"], weights[f"{name}_bias"])
        return floor(sums / 2**WEIGHT_BITS)

    tokens = _clip_activations(
        _sum_embeddings(weights["sibling_table"], neighbours)
    )  # (n, neighbours, width)

    # The query depends on the node's features and on the pooled neighbour tokens.
    pooled_tokens = _clip_activations(floor(tokens.sum(1) / 2**POOL_SHIFT))
    state = _clip_activations(
        _sum_embeddings(weights["node_table"], node) + apply_layer("pool", pooled_tokens)
    )
    query = _clip_activations(apply_layer("query", state), -VALUE_LIMIT)

    channels_per_head = query.shape[1] // HEAD_COUNT
    head_masks = torch.eye(HEAD_COUNT, device=node.device).repeat(
        1, channels_per_head
    )  # (heads, width)
    scores = (query[:, None] * head_masks) @ tokens.mT  # (n, heads, neighbours)
    # Softmax with exp(-x) approximated by (1 - x/4)⁴, which needs no table.
    attention = _clip_activations(
        VALUE_LIMIT - floor((scores.amax(2, keepdim=True) - scores) / 2**SCORE_SHIFT)
    )
    for _ in range(2):
        attention = floor(attention.square() / 2**8)
    weighted_sum = ((attention @ tokens) * head_masks).sum(1)  # (n, width)
    attended = floor(weighted_sum / attention.sum(2).repeat(1, channels_per_head))

    state = _clip_activations(apply_layer("mix", torch.cat([state, attended], dim=1)))
    for name in NetworkSize.from_weights(weights).output_layer_names:
        state = _clip_activations(apply_layer(name, state))
    return state


def _clip_activations(values: Tensor, min_value: int = 0) -> Tensor:
    """Clamp `values` to `min_value`..VALUE_LIMIT."""
    return functional.hardtanh(values, min_value, VALUE_LIMIT)


def _sum_embeddings(table: Tensor, indices: Tensor) -> Tensor:
    """Sum the rows of `table` over the last dimension of `indices`."""
    return _EmbeddingSum.apply(table, indices.flatten(0, -2)).unflatten(0, indices.shape[:-1])


class _EmbeddingSum(torch.autograd.Function):
    """`embedding_bag` with a backward pass that does not sort, and takes half the time."""

    @staticmethod
    def forward(context: Any, table: Tensor, indices: Tensor) -> Tensor:
        context.indices, context.shape = indices, table.shape
        return functional.embedding_bag(indices, table, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        table_gradient, gradient = gradient.new_zeros(context.shape), gradient.contiguous()
        for indices in context.indices.T.contiguous():
            table_gradient.index_add_(0, indices, gradient)
        return table_gradient, None


def as_tensors(context: ContextFeatures, device: str) -> tuple[Tensor, Tensor]:
    """Return the two arrays of `context` as int64 tensors on `device`."""
    node, neighbours = (
        torch.from_numpy(indices.view(np.int16)).to(device).long() for indices in context
    )
    return node, neighbours


class TorchNetwork:
    """The torch implementation of `ContextNetwork` for the tensors `arrays`, on `device`."""

    batch_size = 1 << 16  # nodes; large, to minimise kernel launches

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str) -> None:
        self.arrays, self.device = arrays, device
        self._tensors = {
            name: torch.from_numpy(values.astype(np.float32)).to(device)
            for name, values in arrays.items()
        }

    def __call__(self, context: ContextFeatures) -> np.ndarray:
        # The caller may have enabled autocast, which would round the sums.
        with torch.inference_mode(), torch.autocast(self.device, enabled=False):
            hidden = compute_hidden_states(self._tensors, *as_tensors(context, self.device))
            return hidden.to(torch.int16).cpu().numpy()
