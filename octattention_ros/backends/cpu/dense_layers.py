"""Integer perceptrons on a tile of LANE_COUNT examples, in traced code.

Activations are rows of int32 lanes. Each lane holds two int16 channels, as `multiply_pairs` needs.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.lanes import LANE_COUNT, Buffer, KernelArray, LaneOperations, Lanes
from octattention_ros.models.plane_network import (
    ACTIVATION_BITS,
    ACTIVATION_LIMIT,
    CHANNEL_MULTIPLE,
    MAX_CHANNEL_COUNT,
    WEIGHT_BITS,
)

SCRATCH_SIZE = 2 * MAX_CHANNEL_COUNT * LANE_COUNT  # int32 elements
_HALF_ROW_COUNT = MAX_CHANNEL_COUNT // 2


class PackedLayers(NamedTuple):
    """A perceptron's weights, in the order in which `run_layers` reads them."""

    weights: KernelArray  # int32 pairs: for each layer, (outputs / 4, inputs / 2, 4), flattened
    biases: KernelArray  # (classes, outputs of all layers) int32
    channel_counts: KernelArray  # (layers + 1,) int64: the inputs, then each layer's outputs


def pack_layers(tensors: Mapping[str, np.ndarray]) -> PackedLayers:
    """Arrange `layerN_weight` and `layerN_bias`. The first bias has one row for each class."""
    layer_count = sum(name.startswith("layer") and name.endswith("_weight") for name in tensors)
    matrices = [tensors[f"layer{index}_weight"] for index in range(layer_count)]
    pairs = [np.ascontiguousarray(matrix).view(np.int32) for matrix in matrices]
    blocks = [part.reshape(-1, CHANNEL_MULTIPLE, part.shape[1]).swapaxes(1, 2) for part in pairs]
    class_count = len(tensors["layer0_bias"])
    biases = [
        np.broadcast_to(tensors[f"layer{index}_bias"], (class_count, len(matrix)))
        for index, matrix in enumerate(matrices)
    ]
    return PackedLayers(
        np.concatenate([block.ravel() for block in blocks]),
        np.ascontiguousarray(np.hstack(biases)),
        np.array([matrices[0].shape[1], *map(len, matrices)], np.int64),
    )


def _store_pairs(scratch: Buffer, first_row: Lanes | int, channels: Sequence[Lanes]) -> None:
    for index in range(len(channels) // 2):
        low, high = channels[2 * index : 2 * index + 2]
        scratch.store_row(first_row + index, (low & 0xFFFF) | (high << 16))


def run_layers(
    ops: LaneOperations,
    layers: PackedLayers,
    class_index: Lanes,
    features: Sequence[Lanes],
    output_count: int,
    scratch: Buffer,
) -> list[Lanes]:
    """Return the `output_count` outputs as floats. `scratch` has SCRATCH_SIZE elements."""
    weights, biases, channel_counts = layers
    padding = [ops.broadcast(0)] * (-len(features) % CHANNEL_MULTIPLE)
    _store_pairs(scratch, 0, [*features, *padding])

    def compute_block(weight_index: Lanes, bias_index: Lanes, layer: Lanes) -> list[Lanes]:
        """Return the sums of CHANNEL_MULTIPLE outputs. Layers alternate between two buffers."""

        def add_products(pair: Lanes, *sums: Lanes) -> list[Lanes]:
            inputs = scratch.load_row((layer & 1) * _HALF_ROW_COUNT + pair)
            first_weight = weight_index + pair * CHANNEL_MULTIPLE
            return [
                total + ops.multiply_pairs(inputs, weights[first_weight + index])
                for index, total in enumerate(sums)
            ]

        initial = [ops.broadcast(biases[bias_index + index]) for index in range(CHANNEL_MULTIPLE)]
        return ops.run_loop(channel_counts[layer] >> 1, initial, add_products)

    def run_layer(layer: Lanes, *indices: Lanes, is_last: bool = False) -> list[Lanes]:
        def run_block(block: Lanes, weight_index: Lanes, bias_index: Lanes) -> list[Lanes]:
            sums = compute_block(weight_index, bias_index, layer)
            if is_last:
                for index, total in enumerate(sums):
                    scratch.store_row(2 * _HALF_ROW_COUNT + block * CHANNEL_MULTIPLE + index, total)
            else:
                hidden = [ops.clamp(total >> WEIGHT_BITS, 0, ACTIVATION_LIMIT) for total in sums]
                _store_pairs(scratch, (layer + 1 & 1) * _HALF_ROW_COUNT + block * 2, hidden)
            return [weight_index + channel_counts[layer] * 2, bias_index + CHANNEL_MULTIPLE]

        return ops.run_loop(channel_counts[layer + 1] >> 2, indices, run_block)

    hidden_count = channel_counts.shape[0] - 2
    indices = ops.run_loop(
        hidden_count, [hidden_count * 0, class_index * biases.shape[1]], run_layer
    )
    run_layer(hidden_count, *indices, is_last=True)
    unit = 2.0 ** -(WEIGHT_BITS + ACTIVATION_BITS)
    rows = range(2 * _HALF_ROW_COUNT, 2 * _HALF_ROW_COUNT + output_count)
    return [ops.to_float(scratch.load_row(row)) * unit for row in rows]
