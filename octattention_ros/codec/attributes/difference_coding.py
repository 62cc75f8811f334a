"""The difference method: predicts each value from that of the previous point, plus a fixed step.

It suits a time that advances evenly, or once for each packet. With a reference channel it
also adds that channel's difference, which suits the separate colour fields of a survey.
"""

import numpy as np

from octattention_ros.codec.attributes.quantisation import QUANTISED_VALUE_LIMIT
from octattention_ros.codec.entropy.residual_coding import (
    CONTEXT_COUNT,
    ResidualStreams,
    add_residuals,
    encode_residuals,
)
from octattention_ros.codec.list_syntax import ListSyntax

_SAMPLE_SIZE = 128
_DIFFERENCE_SYNTAX = ListSyntax("difference stream", step=int, side_information=bytes, tokens=bytes)


def _compute_contexts(reference_values: np.ndarray, point_count: int) -> np.ndarray:
    """Return the bit length of each difference of `reference_values`, or zeros if it is empty."""
    if not len(reference_values):
        return np.zeros(point_count, np.uint8)
    bit_lengths = np.frexp(np.diff(reference_values, prepend=0).astype(float))[1]
    return bit_lengths.clip(max=CONTEXT_COUNT - 1).astype(np.uint8)


def encode_differences(values: np.ndarray, reference_values: np.ndarray) -> bytes:
    """Encode the (n,) int64 `values`, in point order. `reference_values` is (n,) or empty."""
    if len(reference_values):
        values = values - reference_values
    residuals = np.empty_like(values)
    residuals[0] = values[0]
    np.subtract(values[1:], values[:-1], out=residuals[1:])
    sample = np.sort(residuals[:: len(values) // _SAMPLE_SIZE | 1])
    if step := int(sample[len(sample) // 2]):
        residuals -= step
    contexts = _compute_contexts(reference_values, len(values))
    side_information, tokens = encode_residuals(residuals, contexts)
    return _DIFFERENCE_SYNTAX.serialise(step=step, side_information=side_information, tokens=tokens)


def decode_differences(stream: bytes, point_count: int, reference_values: np.ndarray) -> np.ndarray:
    """Return the (point_count,) int64 values in `stream`. Raise ValueError if it is invalid."""
    entries = _DIFFERENCE_SYNTAX.parse(stream)
    if abs(entries.step) >= QUANTISED_VALUE_LIMIT:
        raise ValueError(f"the magnitude of step must be below 2**52, got {entries.step}")
    values = np.full(point_count, entries.step, np.int64)
    streams = ResidualStreams(entries.side_information, entries.tokens)
    add_residuals(streams, _compute_contexts(reference_values, point_count), values)
    np.cumsum(values, out=values)
    return values + reference_values if len(reference_values) else values
