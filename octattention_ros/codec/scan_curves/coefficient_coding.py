"""Entropy coding of the coefficients of scan curves."""

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    MAX_INTEGER_DECISIONS,
    code_flag,
    code_signed,
    create_probability_table,
)
from octattention_ros.codec.entropy.context_quantisation import count_bits
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.codec.scan_curves.sensor_model import (
    MAX_COEFFICIENT,
    SHARED_COMPONENT_COUNT,
    TERM_COUNT,
    ScanCurves,
)
from octattention_ros.jit import jit_loop

_CLASS_COUNT = SHARED_COMPONENT_COUNT + 1  # the lasers' own components are one class
_MAX_LENGTH_CONTEXT = 12


def encode_coefficients(curves: ScanCurves) -> bytes:
    """Return the stream of `curves.coefficients`."""
    coder = create_range_encoder(MAX_INTEGER_DECISIONS * curves.coefficients.size)
    _code_coefficients(coder, *_create_state(), curves.coefficients)
    return finish_stream(coder)


def decode_coefficients(stream: bytes, curves: ScanCurves) -> None:
    """Write to `curves.coefficients`, which must be zero. Raise ValueError if one is too large."""
    if not _code_coefficients(create_range_decoder(stream), *_create_state(), curves.coefficients):
        raise ValueError(f"a scan curve coefficient must be within ±{MAX_COEFFICIENT}")


def _create_state() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        create_probability_table(_CLASS_COUNT, 2, 2 * TERM_COUNT),
        create_probability_table(_MAX_LENGTH_CONTEXT + 1, INTEGER_CONTEXT_COUNT),
        np.zeros((_CLASS_COUNT, 2, TERM_COUNT), np.int64),
    )


@jit_loop
def _code_coefficients(
    coder: RangeCoder,
    flag_tables: np.ndarray,
    value_tables: np.ndarray,
    mean_lengths: np.ndarray,
    coefficients: np.ndarray,
) -> bool:
    """Encode or decode `coefficients` in place. Return False if one is out of range.

    `mean_lengths` holds 4 times the moving average of the bit lengths.
    """
    for piece in range(len(coefficients)):
        for component in range(coefficients.shape[1]):
            class_index = min(component, SHARED_COMPONENT_COUNT)
            for axis in range(2):
                series, means = (
                    coefficients[piece, component, axis],
                    mean_lengths[class_index, axis],
                )
                term_count, bit_length = TERM_COUNT, 0
                while term_count and not series[term_count - 1]:
                    term_count -= 1
                for degree in range(TERM_COUNT):
                    context = 2 * degree + (bit_length > 1)
                    if not code_flag(
                        coder, flag_tables[class_index, axis], context, degree < term_count
                    ):
                        break
                    expected_length = means[degree] + 2 >> 2
                    table = value_tables[min(expected_length, _MAX_LENGTH_CONTEXT)]
                    value = code_signed(coder, table, expected_length, np.int64(series[degree]))
                    if abs(value) > MAX_COEFFICIENT:
                        return False
                    series[degree], bit_length = value, count_bits(abs(value))
                    means[degree] += bit_length - (means[degree] + 2 >> 2)
    return True
