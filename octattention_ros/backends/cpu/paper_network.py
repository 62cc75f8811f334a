"""The paper's model as numba kernels, bit-exact with `backends.pytorch.paper_network`.

Decoding is bound by the memory bandwidth of the key/value cache, so that is int8.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from octattention_ros.backends.cpu.matmul import (
    BLOCK_ROW_COUNT,
    PANEL_LANE_COUNT,
    PANEL_WIDTH,
    multiply_panel,
    pack_panels,
)
from octattention_ros.jit import jit_helper, jit_kernel, jit_loop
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
    LAYER_COUNT,
    SCORE_BITS,
    WEIGHT_BITS,
)
from octattention_ros.simd import (
    broadcast_scalar,
    copy_aligned,
    load_vector,
    multiply_add_pairs,
    narrow_to_int16,
    store_vector,
    tile_vector,
    widen_to_int32,
)

_KEY_SHIFT = ACTIVATION_BITS - KEY_BITS


def create_cpu_paper_network(arrays: Mapping[str, np.ndarray]) -> paper.PaperNetwork:
    """Create the paper's model on the CPU from its tensors `arrays`."""
    weights, size = dict(arrays), paper.PaperNetworkSize.from_weights(arrays)
    for name, (output_count, _) in size.matrix_shapes.items():
        padded_matrix = np.pad(arrays[f"{name}_matrix"], ((0, -output_count % PANEL_WIDTH), (0, 0)))
        weights[f"{name}_matrix"] = copy_aligned(pack_panels(padded_matrix))
    return paper.PaperNetwork(
        arrays,
        lambda window_count: partial(
            paper.compute_logits, _CpuIntegerArithmetic(weights, size, window_count)
        ),
        1,
    )


def _round_up(count: int, multiple: int) -> int:
    """Round `count` up to a multiple of `multiple`."""
    return -(-count // multiple) * multiple


class _CpuIntegerArithmetic:
    """The `paper.Arithmetic` of int16 arrays, with a key/value cache for `window_count` windows."""

    def __init__(
        self, weights: Mapping[str, np.ndarray], size: paper.PaperNetworkSize, window_count: int
    ) -> None:
        self._weights, self._cached_counts = weights, [0] * LAYER_COUNT
        position_count = _round_up(int(weights["window"][0]), PANEL_WIDTH)
        channel_count = size.width // HEAD_COUNT
        # Both caches are packed as panels. The outputs are positions for keys, and channels for
        # values.
        cache_shape = (LAYER_COUNT, window_count, HEAD_COUNT)
        panel_count = -(-channel_count // PANEL_WIDTH)
        self._keys = copy_aligned(
            np.zeros(
                (*cache_shape, position_count // PANEL_WIDTH, channel_count // 2, PANEL_WIDTH, 2),
                np.int8,
            )
        )
        self._values = copy_aligned(
            np.zeros((*cache_shape, panel_count, position_count // 2, PANEL_WIDTH, 2), np.int8)
        )

    def embed(self, nodes: np.ndarray) -> np.ndarray:
        tables = (self._weights[f"{name}_embedding"] for name in EMBEDDING_ROW_COUNTS)
        embeddings = [table.take(nodes[..., index], axis=0) for index, table in enumerate(tables)]
        return np.concatenate(embeddings, axis=3).reshape(*nodes.shape[:2], -1)

    def linear(self, name: str, inputs: np.ndarray) -> np.ndarray:
        return _apply_linear(
            self._weights[f"{name}_matrix"], self._weights[f"{name}_offset"], inputs
        )

    def relu(self, inputs: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(inputs, 0), ACTIVATION_LIMIT)

    def attend(
        self, layer: int, queries: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        caches = (self._keys[layer], self._values[layer])
        first_position = self._cached_counts[layer]
        self._cached_counts[layer] += queries.shape[1]
        _append_to_cache(*caches, first_position, keys, values)
        return _apply_attention(*caches, first_position, queries, self._weights["exp"])

    def add_and_normalise(
        self, name: str, shortcut: np.ndarray, branch_output: np.ndarray
    ) -> np.ndarray:
        gain, centre = self._weights[f"{name}_gain"], self._weights[f"{name}_centre"]
        return _add_and_normalise(gain, centre, shortcut, branch_output)


@jit_kernel
def _apply_linear(matrix: np.ndarray, offsets: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Apply the packed `matrix` and the bias `offsets` to (windows, nodes, channels) `inputs`."""
    row_count, pair_count = inputs.shape[0] * inputs.shape[1], inputs.shape[2] // 2
    blocks = np.zeros(
        (-(-row_count // BLOCK_ROW_COUNT), BLOCK_ROW_COUNT * 2 * pair_count), np.int16
    )
    source, target = inputs.ravel(), blocks.ravel()
    for index in range(len(source)):
        target[index] = source[index]
    panel_count = len(matrix) // (pair_count * PANEL_LANE_COUNT)
    sums = np.empty((len(blocks) * BLOCK_ROW_COUNT, panel_count * PANEL_WIDTH), np.int32)
    for panel in range(panel_count):  # each panel is read once for all rows
        for block in range(len(blocks)):
            block_sums = multiply_panel(
                matrix, panel * pair_count, pair_count, blocks[block], pair_count
            )
            for row in range(BLOCK_ROW_COUNT):
                store_vector(
                    sums, (BLOCK_ROW_COUNT * block + row) * panel_count + panel, block_sums[row]
                )
    outputs = np.empty((row_count, len(offsets)), np.int16)
    for row in range(row_count):
        for index in range(len(offsets)):
            outputs[row, index] = min(
                max(sums[row, index] + offsets[index] >> WEIGHT_BITS, -32767), 32767
            )
    return outputs.reshape(inputs.shape[0], inputs.shape[1], len(offsets))


@jit_helper
def _quantise_key(value: int) -> int:
    """Round the activation `value` to the int8 format of the key/value cache."""
    return min(max(value + (1 << _KEY_SHIFT - 1) >> _KEY_SHIFT, -KEY_LIMIT), KEY_LIMIT)


@jit_loop
def _append_to_cache(
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    first_position: int,
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    """Store (windows, nodes, width) `keys` and `values` in the caches from `first_position` on."""
    window_count = keys.shape[0]
    node_count = keys.shape[1]
    channel_count = keys.shape[2] // HEAD_COUNT
    for window, head, node in np.ndindex(window_count, HEAD_COUNT, node_count):
        head_keys = key_cache[window, head]
        head_values = value_cache[window, head]
        position = first_position + node
        for channel in range(channel_count):
            source_index = window, node, head * channel_count + channel
            head_keys[
                position // PANEL_WIDTH, channel >> 1, position % PANEL_WIDTH, channel & 1
            ] = _quantise_key(keys[source_index])
            head_values[
                channel // PANEL_WIDTH, position >> 1, channel % PANEL_WIDTH, position & 1
            ] = _quantise_key(values[source_index])


@jit_helper
def _multiply_cache(
    matrix: np.ndarray, panel_count: int, pair_count: int, row: np.ndarray, sums: np.ndarray
) -> None:
    """Fill `sums` with the first `panel_count` panels of int8 `matrix` times `pair_count` pairs."""
    for panel in range(panel_count):
        panel_sums, first_pair = broadcast_scalar(PANEL_WIDTH, 0), panel * matrix.shape[1]
        for pair in range(pair_count):
            weights = narrow_to_int16(
                widen_to_int32(load_vector(matrix, first_pair + pair, PANEL_LANE_COUNT))
            )
            panel_sums = panel_sums + multiply_add_pairs(
                weights, tile_vector(load_vector(row, pair, 2), PANEL_LANE_COUNT)
            )
        store_vector(sums, panel, panel_sums)


@jit_kernel
def _apply_attention(
    keys: np.ndarray,
    values: np.ndarray,
    first_position: int,
    queries: np.ndarray,
    exp_table: np.ndarray,
) -> np.ndarray:
    """Return the causal attention output of `queries`, whose first is at `first_position`."""
    window_count = queries.shape[0]
    node_count = queries.shape[1]
    channel_count = queries.shape[2] // HEAD_COUNT
    attended = np.empty_like(queries)
    attention = np.empty(keys.shape[2] * PANEL_WIDTH + 1, np.int16)
    sums = np.empty(max(keys.shape[2], values.shape[2]) * PANEL_WIDTH, np.int32)
    shift = ACTIVATION_BITS + KEY_BITS + SCORE_BITS - EXP_STEP_BITS
    for window, head, node in np.ndindex(window_count, HEAD_COUNT, node_count):
        visible_count = first_position + node + 1
        query = queries[window, node, head * channel_count :]
        _multiply_cache(
            keys[window, head], -(-visible_count // PANEL_WIDTH), channel_count // 2, query, sums
        )
        max_score, attention_sum = sums[0], 0
        for position in range(visible_count):
            max_score = max(max_score, sums[position])
        for position in range(visible_count):
            exp_index = np.uint64(min(max_score - sums[position] >> shift, EXP_TABLE_SIZE - 1))
            attention[position] = exp_table[exp_index] >> EXP_BITS - ATTENTION_BITS
            attention_sum += attention[position]
        attention[visible_count] = 0
        _multiply_cache(
            values[window, head], values.shape[2], (visible_count + 1) // 2, attention, sums
        )
        for channel in range(channel_count):
            attended[window, node, head * channel_count + channel] = math.floor(
                (np.int64(sums[channel]) << _KEY_SHIFT) / attention_sum
            )
    return attended


@jit_kernel
def _add_and_normalise(
    gain: np.ndarray, centre: np.ndarray, shortcut: np.ndarray, branch_output: np.ndarray
) -> np.ndarray:
    """Layer-normalise `shortcut + branch_output`, with `gain` and the bias `centre`."""
    outputs, width = np.empty_like(shortcut), len(gain)
    for row in np.ndindex(shortcut.shape[:2]):
        shortcut_row, branch_row, output_row = shortcut[row], branch_output[row], outputs[row]
        row_sum = square_sum = 0
        for channel in range(width):
            row_sum += shortcut_row[channel] + branch_row[channel]
            square_sum += (shortcut_row[channel] + branch_row[channel]) * (
                shortcut_row[channel] + branch_row[channel]
            )
        inverse_deviation = (1 << 40) // (
            int(math.sqrt(width * square_sum - row_sum * row_sum + 0.5)) + 1
        )
        for channel in range(width):
            normalised = (
                width * (shortcut_row[channel] + branch_row[channel]) - row_sum
            ) * inverse_deviation >> 24
            scaled = normalised * gain[channel] >> 16 + WEIGHT_BITS - ACTIVATION_BITS
            output_row[channel] = min(
                max(scaled + centre[channel], -ACTIVATION_LIMIT), ACTIVATION_LIMIT
            )
    return outputs
