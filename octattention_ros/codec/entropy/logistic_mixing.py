"""Logistic mixing: combines probabilities as a weighted sum of logits, with adaptive weights."""

from decimal import Decimal

import numpy as np

from octattention_ros.codec.entropy.context_quantisation import to_int64
from octattention_ros.codec.entropy.range_coder import RangeCoder, code_bit
from octattention_ros.jit import jit_helper
from octattention_ros.models.architecture import PROBABILITY_BITS

# Logits are in units of 1/64. Decimal arithmetic makes the tables platform-independent.
_LOGIT_LIMIT = 11 * 64
_PROBABILITY_ONE = 1 << PROBABILITY_BITS
_SIGMOID_TABLE = np.array(
    [
        int(_PROBABILITY_ONE / (1 + (Decimal(-x) / 64).exp()))
        for x in range(-_LOGIT_LIMIT, _LOGIT_LIMIT)
    ]
)
_LOGIT_TABLE = (
    np.searchsorted(_SIGMOID_TABLE, np.arange(8, _PROBABILITY_ONE, 16)) - _LOGIT_LIMIT
).astype(np.int16)
_WEIGHT_BITS = 16
_RATE_SHIFT = 13


def create_mixer_weights(set_count: int, input_count: int) -> np.ndarray:
    """Return (set_count, input_count) int64 fixed-point weights; each set sums to 1.5."""
    return np.full((set_count, input_count), (3 << _WEIGHT_BITS) // (2 * input_count), np.int64)


@jit_helper
def compute_logit(probability: int) -> int:
    """Return the logit, in units of 1/64, of the 16-bit `probability`."""
    return to_int64(_LOGIT_TABLE[np.uint16(probability >> 4)])


@jit_helper
def code_mixed_bit(
    coder: RangeCoder, weights: np.ndarray, logits: tuple[int, ...], bit: bool
) -> bool:
    """Encode or decode `bit` with the mix of `logits`, update `weights`, and return the bit."""
    weighted_sum = 0
    for index in range(len(logits)):
        weighted_sum += weights[index] * logits[index]
    probability = _SIGMOID_TABLE[
        np.uint16(min(max((weighted_sum >> _WEIGHT_BITS) + _LOGIT_LIMIT, 0), 2 * _LOGIT_LIMIT - 1))
    ]
    bit = code_bit(coder, probability, bit)
    error = (_PROBABILITY_ONE if bit else 0) - probability
    for index in range(len(logits)):
        weights[index] += error * logits[index] + (1 << (_RATE_SHIFT - 1)) >> _RATE_SHIFT
    return bit
