"""The context network as one numba kernel, which processes blocks of four nodes in L1 cache.

It is bit-exact with `backends.pytorch.network.compute_hidden_states`, and needs no torch.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.backends.cpu.matmul import (
    BLOCK_ROW_COUNT,
    PANEL_WIDTH,
    multiply_panel,
    pack_panels,
)
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.models.architecture import (
    CHANNEL_BLOCK_SIZE,
    HEAD_COUNT,
    NEIGHBOUR_COUNT,
    POOL_SHIFT,
    SCORE_SHIFT,
    VALUE_LIMIT,
    WEIGHT_BITS,
    ContextFeatures,
    NetworkSize,
)
from octattention_ros.simd import (
    allocate_aligned,
    broadcast_scalar,
    copy_aligned,
    load_vector,
    multiply_add_pairs,
    narrow_to_int16,
    reduce_lanes,
    reinterpret_as_int16,
    store_vector,
    widen_to_int32,
)

_PAIR_LANE_COUNT = 2 * HEAD_COUNT
_PAIRS_PER_BLOCK = CHANNEL_BLOCK_SIZE // _PAIR_LANE_COUNT
_POOL, _QUERY, _MIX = range(3)  # layer indices


class _KernelParameters(NamedTuple):
    """The weights in the kernel's layout."""

    node_table: np.ndarray
    neighbour_table: np.ndarray
    matrices: np.ndarray  # the panels of all layers
    biases: np.ndarray  # (layers, width)
    # One entry per neighbour feature. A tuple's length is part of its type, so their loop unrolls.
    features: tuple[int, ...]


class _BlockScratch(NamedTuple):
    """Flat, aligned work arrays for BLOCK_ROW_COUNT nodes."""

    tokens: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    scores: np.ndarray


class CpuNetwork:
    """The numba implementation of `ContextNetwork` for the tensors `arrays`."""

    batch_size = 1  # no batching, so that the working set stays in cache

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays, size = arrays, NetworkSize.from_weights(arrays)
        # Make two channels of each head adjacent in a token, as `multiply_add_pairs` requires.
        channel_order = np.arange(size.width).reshape(-1, 2, HEAD_COUNT).swapaxes(1, 2).ravel()
        arrays = {
            **arrays,
            **{name: arrays[name][:, channel_order] for name in ("sibling_table", "pool_weight")},
            **{name: arrays[name][channel_order] for name in ("query_weight", "query_bias")},
        }
        matrices = [pack_panels(arrays[f"{layer}_weight"]) for layer in size.layer_inputs]
        self._parameters = (
            copy_aligned(arrays["node_table"].astype(np.int16)),
            copy_aligned(arrays["sibling_table"].astype(np.int16)),
            copy_aligned(np.concatenate(matrices)),
            copy_aligned(np.stack([arrays[f"{layer}_bias"] for layer in size.layer_inputs])),
        )

    def __call__(self, context: ContextFeatures) -> np.ndarray:
        features = (0,) * context.neighbours.shape[2]
        return _compute_hidden_states(_KernelParameters(*self._parameters, features), *context)


@jit_helper
def _clip_activations(values: Any) -> Any:
    """Clamp the vector `values` to 0..VALUE_LIMIT."""
    return min(max(values, 0), VALUE_LIMIT)


@jit_helper
def _apply_layer(
    matrices: np.ndarray, biases: np.ndarray, layer: int, inputs: np.ndarray, outputs: np.ndarray
) -> None:
    """Apply linear `layer` to BLOCK_ROW_COUNT rows of `inputs`, which are 2·width apart."""
    width = biases.shape[1]
    panel_count, pair_count = width // PANEL_WIDTH, width if layer == _MIX else width // 2
    for panel in range(panel_count):
        first_pair = (layer + (layer > _MIX)) * panel_count * (width // 2) + panel * pair_count
        bias = load_vector(biases, layer * panel_count + panel, PANEL_WIDTH)
        sums0, sums1, sums2, sums3 = multiply_panel(matrices, first_pair, pair_count, inputs, width)
        store_vector(outputs, panel, sums0 + bias >> WEIGHT_BITS)
        store_vector(outputs, panel_count + panel, sums1 + bias >> WEIGHT_BITS)
        store_vector(outputs, 2 * panel_count + panel, sums2 + bias >> WEIGHT_BITS)
        store_vector(outputs, 3 * panel_count + panel, sums3 + bias >> WEIGHT_BITS)


@jit_helper
def _apply_attention(
    query: np.ndarray, block_count: int, tokens: np.ndarray, scores: np.ndarray
) -> None:
    """Overwrite `query` with the attention output.

    `tokens` is laid out as (block_count, NEIGHBOUR_COUNT, CHANNEL_BLOCK_SIZE).
    """
    max_scores = broadcast_scalar(HEAD_COUNT, -(1 << 30))
    attention_sum = broadcast_scalar(HEAD_COUNT, 0)
    for neighbour in range(NEIGHBOUR_COUNT):
        store_vector(scores, 2 * neighbour, attention_sum)
    for block in range(block_count):
        for neighbour in range(NEIGHBOUR_COUNT):
            products = multiply_add_pairs(
                load_vector(query, block, CHANNEL_BLOCK_SIZE),
                load_vector(tokens, block * NEIGHBOUR_COUNT + neighbour, CHANNEL_BLOCK_SIZE),
            )
            store_vector(
                scores,
                2 * neighbour,
                load_vector(scores, 2 * neighbour, HEAD_COUNT) + reduce_lanes(products, HEAD_COUNT),
            )
    for neighbour in range(NEIGHBOUR_COUNT):
        max_scores = max(max_scores, load_vector(scores, 2 * neighbour, HEAD_COUNT))
    for neighbour in range(NEIGHBOUR_COUNT):
        score_deficit = (max_scores - load_vector(scores, 2 * neighbour, HEAD_COUNT)) >> SCORE_SHIFT
        attention = max(broadcast_scalar(HEAD_COUNT, VALUE_LIMIT) - score_deficit, 0)
        for _ in range(2):
            attention = (
                multiply_add_pairs(reinterpret_as_int16(attention), reinterpret_as_int16(attention))
                >> 8
            )
        attention_sum = attention_sum + attention
        # Read as int16 pairs, these two select the first and the second channel of a head.
        store_vector(scores, 2 * neighbour, attention)
        store_vector(scores, 2 * neighbour + 1, attention * (1 << 16))
    for pair in range(block_count * _PAIRS_PER_BLOCK):
        first_channels = second_channels = broadcast_scalar(HEAD_COUNT, 0)
        for neighbour in range(NEIGHBOUR_COUNT):
            token = load_vector(
                tokens,
                (pair // _PAIRS_PER_BLOCK * NEIGHBOUR_COUNT + neighbour) * _PAIRS_PER_BLOCK
                + pair % _PAIRS_PER_BLOCK,
                _PAIR_LANE_COUNT,
            )
            first_channels = first_channels + multiply_add_pairs(
                token, reinterpret_as_int16(load_vector(scores, 2 * neighbour, HEAD_COUNT))
            )
            second_channels = second_channels + multiply_add_pairs(
                token, reinterpret_as_int16(load_vector(scores, 2 * neighbour + 1, HEAD_COUNT))
            )
        store_vector(query, 2 * pair, first_channels // attention_sum)
        store_vector(query, 2 * pair + 1, second_channels // attention_sum)


@jit_helper
def _sum_embeddings(table: np.ndarray, indices: np.ndarray, feature_count: int, block: int) -> Any:
    """Return channel `block` of the sum of the first `feature_count` rows `indices` of `table`."""
    block_count = table.shape[1] // CHANNEL_BLOCK_SIZE
    embedding_sum = load_vector(table, block_count * indices[0] + block, CHANNEL_BLOCK_SIZE)
    for feature_index in range(1, feature_count):
        embedding_sum = embedding_sum + load_vector(
            table, block_count * indices[feature_index] + block, CHANNEL_BLOCK_SIZE
        )
    return embedding_sum


@jit_kernel
def _compute_hidden_states(
    parameters: _KernelParameters, node_features: np.ndarray, neighbour_features: np.ndarray
) -> np.ndarray:
    """Return the (n, width) int16 hidden states for the arrays of a `ContextFeatures`."""
    node_count, width = len(node_features), parameters.node_table.shape[1]
    scratch = _BlockScratch(
        allocate_aligned(BLOCK_ROW_COUNT * NEIGHBOUR_COUNT * width, np.int16),
        allocate_aligned(BLOCK_ROW_COUNT * 2 * width, np.int16),
        allocate_aligned(BLOCK_ROW_COUNT * width, np.int32),
        allocate_aligned(2 * NEIGHBOUR_COUNT * HEAD_COUNT, np.int32),
    )
    hidden = np.empty((node_count + BLOCK_ROW_COUNT, width), np.int16)
    for first_node in range(0, node_count, BLOCK_ROW_COUNT):
        _compute_node_block(
            parameters,
            node_features[first_node:],
            neighbour_features[first_node:],
            scratch,
            hidden[first_node:],
        )
    return hidden[:node_count]


@jit_helper
def _compute_node_block(
    parameters: _KernelParameters,
    node_features: np.ndarray,
    neighbour_features: np.ndarray,
    scratch: _BlockScratch,
    hidden: np.ndarray,
) -> None:
    """Write the hidden states of the first BLOCK_ROW_COUNT nodes to `hidden`."""
    node_table, neighbour_table, matrices, biases, features = parameters
    tokens, inputs, outputs, scores = scratch
    block_count, last_node = biases.shape[1] // CHANNEL_BLOCK_SIZE, len(node_features) - 1
    for node in range(BLOCK_ROW_COUNT):
        neighbour_indices = neighbour_features[np.uint64(min(node, last_node))]
        for block in range(block_count):
            token_sum = narrow_to_int16(broadcast_scalar(CHANNEL_BLOCK_SIZE, 0))
            for neighbour in range(NEIGHBOUR_COUNT):
                token = _clip_activations(
                    _sum_embeddings(
                        neighbour_table, neighbour_indices[neighbour], len(features), block
                    )
                )
                store_vector(
                    tokens, (node * block_count + block) * NEIGHBOUR_COUNT + neighbour, token
                )
                token_sum = token_sum + token
            store_vector(
                inputs, 2 * node * block_count + block, _clip_activations(token_sum >> POOL_SHIFT)
            )
    for layer in range(len(biases)):
        _apply_layer(matrices, biases, layer, inputs, outputs)
        for node in range(BLOCK_ROW_COUNT):
            indices = node_features[np.uint64(min(node, last_node))]
            for block in range(block_count):
                output_offset = node * block_count + block
                state_offset = 2 * node * block_count + block
                sums = load_vector(outputs, output_offset, CHANNEL_BLOCK_SIZE)
                if layer == _POOL:
                    store_vector(
                        inputs,
                        state_offset,
                        _clip_activations(
                            sums
                            + widen_to_int32(
                                _sum_embeddings(node_table, indices, len(indices), block)
                            )
                        ),
                    )
                elif layer == _QUERY:
                    store_vector(
                        inputs,
                        state_offset + block_count,
                        min(max(sums, -VALUE_LIMIT), VALUE_LIMIT),
                    )
                elif layer < len(biases) - 1:
                    store_vector(inputs, state_offset, _clip_activations(sums))
                else:
                    store_vector(hidden, output_offset, _clip_activations(sums))
            if layer == _QUERY:
                query = inputs[(2 * node + 1) * block_count * CHANNEL_BLOCK_SIZE :]
                _apply_attention(
                    query,
                    block_count,
                    tokens[node * block_count * NEIGHBOUR_COUNT * CHANNEL_BLOCK_SIZE :],
                    scores,
                )
