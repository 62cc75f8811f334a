"""Adaptive binary probability models, for the syntax elements that no network predicts."""

import numpy as np

from octattention_ros.codec.entropy.context_quantisation import count_bits
from octattention_ros.codec.entropy.range_coder import HALF_PROBABILITY, RangeCoder, code_bit
from octattention_ros.jit import jit_helper
from octattention_ros.models.architecture import PROBABILITY_BITS

# A table entry is an int32: 22 bits of probability, then 8 bits of update count.
_COUNT_BITS, _PRECISION_BITS = 8, 22
_MAX_UPDATE_COUNT = 255
_ADAPTATION_RATES = ((1 << 16) / (np.arange(_MAX_UPDATE_COUNT + 1) + 1.6)).astype(np.int64)
_PROBABILITY_ONE = 1 << _PRECISION_BITS

_BIT_LENGTH_COUNT, _MODELLED_BIT_COUNT = 64, 3
INTEGER_CONTEXT_COUNT = 2 * _BIT_LENGTH_COUNT + _BIT_LENGTH_COUNT * (1 << _MODELLED_BIT_COUNT)
MAX_INTEGER_DECISIONS = 2 * _BIT_LENGTH_COUNT + 2


def create_probability_table(*shape: int) -> np.ndarray:
    """Return an int32 table of `shape` with probability 1/2 and update count 0 in each entry."""
    return np.full(shape, _PROBABILITY_ONE // 2 << _COUNT_BITS, np.int32)


@jit_helper
def get_probability(table: np.ndarray, index: int) -> int:
    """Return the probability of a 1 in `table[index]`, in 1..65535 of 65536."""
    return max(table[np.uint32(index)] >> (_COUNT_BITS + _PRECISION_BITS - PROBABILITY_BITS), 1)


@jit_helper
def update_probability(table: np.ndarray, index: int, bit: bool) -> None:
    """Move `table[index]` towards `bit`, at a rate that decays from 1/1.6 to about 1/256."""
    probability = table[np.uint32(index)] >> _COUNT_BITS
    update_count = table[np.uint32(index)] & _MAX_UPDATE_COUNT
    probability += ((_PROBABILITY_ONE - 1 if bit else 0) - probability) * _ADAPTATION_RATES[
        np.uint8(update_count)
    ] >> 16
    table[np.uint32(index)] = probability << _COUNT_BITS | min(update_count + 1, _MAX_UPDATE_COUNT)


@jit_helper
def code_flag(coder: RangeCoder, table: np.ndarray, index: int, bit: bool) -> bool:
    """Encode or decode `bit` with the probability `table[index]`, update that, return the bit."""
    bit = code_bit(coder, get_probability(table, index), bit)
    update_probability(table, index, bit)
    return bit


@jit_helper
def code_unsigned(
    coder: RangeCoder, table: np.ndarray, expected_bit_length: int, value: int
) -> int:
    """Encode or decode `value` in 0..2⁶³ - 1 with INTEGER_CONTEXT_COUNT entries of `table`.

    The bit length is coded in unary from `expected_bit_length`. Of the bits after the leading 1,
    the first three are modelled and the rest are bypass bits. Return the value.
    """
    value_bit_length, bit_length = count_bits(value), expected_bit_length
    if bit_length == 0 or code_flag(
        coder, table, _BIT_LENGTH_COUNT + bit_length, value_bit_length >= bit_length
    ):
        while bit_length < _BIT_LENGTH_COUNT - 1 and code_flag(
            coder, table, bit_length, value_bit_length > bit_length
        ):
            bit_length += 1
    else:
        bit_length -= 1
        while bit_length and not code_flag(
            coder, table, _BIT_LENGTH_COUNT + bit_length, value_bit_length >= bit_length
        ):
            bit_length -= 1
    coded_value = min(bit_length, 1)
    for bit_index in range(bit_length - 2, -1, -1):
        bit = value >> bit_index & 1 != 0
        if coded_value < 1 << _MODELLED_BIT_COUNT:
            bit = code_flag(
                coder,
                table,
                2 * _BIT_LENGTH_COUNT + (bit_length << _MODELLED_BIT_COUNT) + coded_value,
                bit,
            )
        else:
            bit = code_bit(coder, HALF_PROBABILITY, bit)
        coded_value = 2 * coded_value + bit
    return coded_value


@jit_helper
def code_signed(coder: RangeCoder, table: np.ndarray, expected_bit_length: int, value: int) -> int:
    """Encode or decode `value`, of magnitude below 2⁶³, and return it.

    The sign uses an entry of `table` that `code_unsigned` does not.
    """
    magnitude = code_unsigned(coder, table, expected_bit_length, abs(value))
    return (
        -magnitude
        if magnitude and code_flag(coder, table, _BIT_LENGTH_COUNT, value < 0)
        else magnitude
    )
