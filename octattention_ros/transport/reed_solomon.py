"""A Reed-Solomon erasure code over GF(2¹⁶), in n·log n by the FFT of Lin, Chung and Han (2014).

Shard i holds the value at point i of one polynomial per 16-bit word. Any k shards determine these
polynomials, where k is the number of data shards. So computing parity is erasure decoding too.
"""

import functools
from collections.abc import Mapping

import numpy as np

from octattention_ros.jit import jit_helper, jit_kernel, jit_loop

_GROUP_ORDER = (1 << 16) - 1
_POLYNOMIAL = 0x1002D


def recover_shards(shards: Mapping[int, bytes], shard_count: int) -> list[bytes]:
    """Return shards 0 to `shard_count` - 1, from exactly k `shards` keyed by shard index."""
    (log, exp), shard_indices = _create_field_tables(), list(shards)
    transform_size = 1 << max(shard_count - 1, *shard_indices).bit_length()
    is_missing = np.ones(transform_size, bool)
    is_missing[shard_indices] = False
    words = np.zeros((transform_size, len(shards[shard_indices[0]]) // 2), np.uint16)
    words[shard_indices] = np.frombuffer(b"".join(shards.values()), "<u2").reshape(
        len(shard_indices), -1
    )
    # The erasure locator: per point, the log of the product of its differences from the erasures.
    spectrum = _apply_walsh_transform(is_missing.astype(np.int64)) * _apply_walsh_transform(
        log[:transform_size].astype(np.int64)
    )
    locator = (
        _apply_walsh_transform(spectrum % _GROUP_ORDER)
        * ((_GROUP_ORDER + 1) // transform_size)
        % _GROUP_ORDER
    )
    _decode_erasures(words, locator, log, exp)
    return [
        shards.get(index) or words[index].astype("<u2").tobytes() for index in range(shard_count)
    ]


def warm_up_reed_solomon() -> None:
    """Load or compile the kernels, so that the first frame is not delayed."""
    recover_shards({0: bytes(2)}, 2)


@functools.cache
def _create_field_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the log (65536,) and exp (131070,) tables for elements in a Cantor basis."""
    powers = [1]
    while len(powers) < _GROUP_ORDER:
        powers.append(powers[-1] << 1 ^ _POLYNOMIAL * (powers[-1] >> 15))
    exp, log = np.array(powers), np.zeros(_GROUP_ORDER + 1, np.int64)
    log[exp] = np.arange(_GROUP_ORDER)
    artin_schreier_values = exp[2 * log % _GROUP_ORDER] ^ np.arange(_GROUP_ORDER + 1)
    elements = np.arange(2)
    while len(elements) <= _GROUP_ORDER:  # next basis element: the least b with b² + b = previous
        basis_element = np.argmax(artin_schreier_values[1:] == elements[len(elements) // 2]) + 1
        elements = np.append(elements, elements ^ basis_element)
    return log[elements].astype(np.uint16), np.tile(np.argsort(elements)[exp], 2).astype(np.uint16)


@jit_kernel
def _apply_walsh_transform(values: np.ndarray) -> np.ndarray:
    """Apply the Walsh-Hadamard transform to `values` (2^k,) in place, and return it."""
    stride = 1
    while stride < len(values):
        for index in range(len(values)):
            if not index & stride:
                low, high = values[index], values[index + stride]
                values[index], values[index + stride] = low + high, low - high
        stride *= 2
    return values


@jit_helper
def _multiply_by_power(word: int, log_factor: int, log: np.ndarray, exp: np.ndarray) -> int:
    """Return the field product of `word` and the element whose logarithm is `log_factor`."""
    return exp[np.uint32(log[word] + log_factor)] * (word != 0)


@jit_helper
def _apply_butterflies(
    words: np.ndarray, stride: int, is_inverse: bool, log: np.ndarray, exp: np.ndarray
) -> None:
    """Apply one FFT stage to the rows of `words` that are `stride` apart, in place."""
    for index in range(len(words)):
        if index & stride:
            continue
        low, high, factor = words[index], words[index + stride], index // stride
        for word in range(len(low)):
            high[word] ^= low[word] * is_inverse
            low[word] ^= _multiply_by_power(high[word], log[factor], log, exp) * (factor != 0)
            high[word] ^= low[word] * (not is_inverse)


@jit_loop
def _decode_erasures(
    words: np.ndarray, locator: np.ndarray, log: np.ndarray, exp: np.ndarray
) -> None:
    """Fill the erased rows of `words` (points, words per shard) in place, and overwrite the others.

    The product of a polynomial and the erasure locator is known at every point, and its derivative
    yields the erased values. `locator` (points,) holds logarithms.
    """
    transform_size, word_count = words.shape
    for index, word in np.ndindex(transform_size, word_count):
        words[index, word] = _multiply_by_power(words[index, word], locator[index], log, exp)
    stride = 1
    while stride < transform_size:
        _apply_butterflies(words, stride, True, log, exp)
        stride *= 2
    for index in range(1, transform_size):  # add the derivative; the value is 0 at erasures
        span = index & -index
        for row, word in np.ndindex(span, word_count):
            words[index - span + row, word] ^= words[index + row, word]
    while stride > 1:
        stride //= 2
        _apply_butterflies(words, stride, False, log, exp)
    for index, word in np.ndindex(transform_size, word_count):
        words[index, word] = _multiply_by_power(
            words[index, word], _GROUP_ORDER - locator[index], log, exp
        )
