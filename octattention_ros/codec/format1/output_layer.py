"""The network's output layer, which maps a hidden state to the probability of a decision."""

from typing import NamedTuple

import numpy as np

from octattention_ros.backends.interface import ContextNetwork
from octattention_ros.codec.entropy.range_coder import RangeCoder, code_bit
from octattention_ros.jit import jit_helper
from octattention_ros.models.architecture import (
    CHANNEL_BLOCK_SIZE,
    LOGIT_LIMIT,
    PROBABILITY_BITS,
    WEIGHT_BITS,
)
from octattention_ros.simd import (
    extract_lane,
    load_vector,
    multiply_add_pairs,
    reduce_lanes,
    store_vector,
    widen_to_int32,
)

_EXTRA_PRECISION_BITS = 20
_RATE_BITS = 8


class AdaptiveOutputLayer(NamedTuple):
    """One linear function of the hidden state for each decision index.

    If `rate` is nonzero, each coded bit updates its function by one step of gradient descent,
    identically in encoder and decoder.
    """

    weight: np.ndarray
    bias: np.ndarray
    sigmoid: np.ndarray
    rate: int
    high_precision_weights: np.ndarray  # int32 `weight` with _EXTRA_PRECISION_BITS more bits

    @classmethod
    def from_network(cls, network: ContextNetwork) -> "AdaptiveOutputLayer":
        """Create the initial output layer of `network`."""
        weight, bias, sigmoid, (rate,) = (
            network.arrays[name]
            for name in ("decision_weight", "decision_bias", "sigmoid", "decision_rate")
        )
        precise_weights = (
            weight[: len(weight) if rate else 0].astype(np.int32) << _EXTRA_PRECISION_BITS
        )
        return cls(
            weight, bias, sigmoid, int(rate), precise_weights + (1 << _EXTRA_PRECISION_BITS - 1)
        ).clone()

    def clone(self) -> "AdaptiveOutputLayer":
        """Return a copy that adapts independently; `self` if `rate` is 0."""
        return (
            self._replace(
                weight=self.weight.copy(), high_precision_weights=self.high_precision_weights.copy()
            )
            if self.rate
            else self
        )


@jit_helper
def code_decision(
    coder: RangeCoder,
    output_layer: AdaptiveOutputLayer,
    hidden: np.ndarray,
    node: int,
    decision: int,
    bit: bool,
) -> bool:
    """Encode or decode `bit` as `decision` of `hidden[node]`, adapt `output_layer`, return it."""
    block_count = hidden.shape[1] // CHANNEL_BLOCK_SIZE
    logit = output_layer.bias[np.uint8(decision)]
    node_offset, decision_offset = block_count * node, block_count * decision
    for block in range(block_count):
        weights = load_vector(output_layer.weight, decision_offset + block, CHANNEL_BLOCK_SIZE)
        logit += extract_lane(
            reduce_lanes(
                multiply_add_pairs(
                    weights, load_vector(hidden, node_offset + block, CHANNEL_BLOCK_SIZE)
                ),
                1,
            ),
            0,
        )
    sigmoid_index = np.uint16(
        min(max((logit >> WEIGHT_BITS) + LOGIT_LIMIT, 0), 2 * LOGIT_LIMIT - 1)
    )
    bit = code_bit(coder, output_layer.sigmoid[sigmoid_index], bit)
    if output_layer.rate:
        error = (1 << PROBABILITY_BITS if bit else 0) - output_layer.sigmoid[sigmoid_index]
        gradient_step = error * output_layer.rate + (1 << _RATE_BITS - 1) >> _RATE_BITS
        for block in range(block_count):
            weight_update = (
                widen_to_int32(load_vector(hidden, node_offset + block, CHANNEL_BLOCK_SIZE))
                * gradient_step
            )
            precise_weights = (
                load_vector(
                    output_layer.high_precision_weights, decision_offset + block, CHANNEL_BLOCK_SIZE
                )
                + weight_update
            )
            store_vector(
                output_layer.high_precision_weights, decision_offset + block, precise_weights
            )
            store_vector(
                output_layer.weight,
                decision_offset + block,
                precise_weights >> _EXTRA_PRECISION_BITS,
            )
    return bit
