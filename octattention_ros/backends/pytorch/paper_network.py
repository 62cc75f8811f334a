"""The paper's model in torch integer arithmetic: the reference definition, and the CUDA path.

Values are int64. Products are summed in float64, which is exact at these sizes in any order.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from octattention_ros.models import paper
from octattention_ros.models.paper import (
    ACTIVATION_BITS,
    ACTIVATION_LIMIT,
    ATTENTION_BITS,
    EMBEDDING_ROW_COUNTS,
    EXP_BITS,
    EXP_STEP_BITS,
    EXP_TABLE_SIZE,
    HEAD_COUNT,
    KEY_BITS,
    KEY_LIMIT,
    SCORE_BITS,
    WEIGHT_BITS,
)


def create_torch_paper_network(arrays: Mapping[str, np.ndarray], device: str) -> paper.PaperNetwork:
    """Create the paper's model on `device` from its tensors `arrays`."""
    weights = as_tensors(arrays, device)

    def start_windows(_window_count: int) -> Callable[[np.ndarray], np.ndarray]:
        arithmetic = TorchIntegerArithmetic(weights, int(arrays["window"][0]))

        def compute_next_logits(nodes: np.ndarray) -> np.ndarray:
            return (
                paper.compute_logits(arithmetic, torch.from_numpy(nodes).to(device))
                .short()
                .cpu()
                .numpy()
            )

        return compute_next_logits

    return paper.PaperNetwork(arrays, start_windows, batch_size=128)


def as_tensors(arrays: Mapping[str, np.ndarray], device: str) -> dict[str, Tensor]:
    """Copy `arrays` to `device`: matrices as float64, all others as int64."""
    return {
        name: torch.from_numpy(values.astype("f8" if name.endswith("_matrix") else "i8")).to(device)
        for name, values in arrays.items()
    }


def embed_nodes(tables: list[Tensor], nodes: Tensor) -> Tensor:
    """Concatenate the rows of `tables` for (..., GENERATION_COUNT, 3) indices `nodes`."""
    embeddings = map(torch.nn.functional.embedding, nodes.long().unbind(-1), tables)
    return torch.cat(list(embeddings), -1).flatten(-2)


def split_heads(values: Tensor) -> Tensor:
    """Reshape (windows, nodes, width) `values` to (windows, HEAD_COUNT, nodes, head channels)."""
    return values.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)


class TorchIntegerArithmetic:
    """The `paper.Arithmetic` of int64 tensors, with a key/value cache of `window_size` nodes."""

    def __init__(self, weights: Mapping[str, Tensor], window_size: int) -> None:
        self._weights, self._window_size = weights, window_size
        self._caches: dict[int, tuple[Tensor, int]] = {}  # per layer: keys and values, their count

    def embed(self, nodes: Tensor) -> Tensor:
        return embed_nodes(
            [self._weights[f"{name}_embedding"] for name in EMBEDDING_ROW_COUNTS], nodes
        )

    def linear(self, name: str, inputs: Tensor) -> Tensor:
        sums = (inputs.double() @ self._weights[f"{name}_matrix"].T).long()
        return (sums + self._weights[f"{name}_offset"] >> WEIGHT_BITS).clamp(-32767, 32767)

    def relu(self, inputs: Tensor) -> Tensor:
        return inputs.clamp(0, ACTIVATION_LIMIT)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        key_shift = ACTIVATION_BITS - KEY_BITS
        new_entries = (
            torch.stack([split_heads(keys), split_heads(values)]) + (1 << key_shift - 1)
            >> key_shift
        )
        cache, first_position = self._caches.get(layer) or (
            new_entries.double().new_empty(
                (*new_entries.shape[:3], self._window_size, new_entries.shape[4])
            ),
            0,
        )
        cached_count = first_position + new_entries.shape[3]
        cache[..., first_position:cached_count, :] = new_entries.clamp(-KEY_LIMIT, KEY_LIMIT)
        self._caches[layer], (keys, values) = (cache, cached_count), cache[..., :cached_count, :]

        attention = self.compute_attention(split_heads(queries).double() @ keys.mT)
        weighted_sum = (attention.double() @ values).long() << key_shift
        return (weighted_sum // attention.sum(3, keepdim=True)).transpose(1, 2).flatten(2)

    def compute_attention(self, scores: Tensor) -> Tensor:
        """Return the unnormalised causal softmax of (windows, heads, queries, keys) `scores`."""
        query_count, cached_count = scores.shape[2:]
        is_future = scores.new_ones(query_count, cached_count, dtype=torch.bool).triu(
            cached_count - query_count + 1
        )
        scores = scores.masked_fill(is_future, -(2.0**40)).long()
        shift = ACTIVATION_BITS + KEY_BITS + SCORE_BITS - EXP_STEP_BITS
        exp_indices = (scores.amax(3, keepdim=True) - scores >> shift).clamp(max=EXP_TABLE_SIZE - 1)
        return (
            self._weights["exp"][exp_indices].masked_fill(is_future, 0) >> EXP_BITS - ATTENTION_BITS
        )

    def add_and_normalise(self, name: str, shortcut: Tensor, branch_output: Tensor) -> Tensor:
        sums, width = shortcut + branch_output, shortcut.shape[2]
        row_sum = sums.sum(2, keepdim=True)
        scaled_variance = width * sums.square().sum(2, keepdim=True) - row_sum.square()
        inverse_deviation = (1 << 40) // ((scaled_variance.double() + 0.5).sqrt().long() + 1)
        normalised = (width * sums - row_sum) * inverse_deviation >> 24  # times 2¹⁶
        scaled = normalised * self._weights[f"{name}_gain"] >> 16 + WEIGHT_BITS - ACTIVATION_BITS
        return (scaled + self._weights[f"{name}_centre"]).clamp(-ACTIVATION_LIMIT, ACTIVATION_LIMIT)
