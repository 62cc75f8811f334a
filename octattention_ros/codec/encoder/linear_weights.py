"""Estimates the weights of the linear method for one channel."""

import functools
from collections.abc import Sequence

import numpy as np

from octattention_ros.codec.attributes.linear_coding import (
    MAX_WEIGHT,
    WEIGHT_BITS,
    list_taps,
    pad_planes,
)
from octattention_ros.jit import jit_kernel

_SAMPLE_SIZE = 768  # for each position in a 2 × 2 block
_ITERATION_COUNT = 3
_RIDGE = 0.3


def fit_linear_weights(planes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (4, taps - planes) weights that predict `planes[0]` from itself and the others.

    Iteratively reweighted least squares minimises the absolute error, relative to the local detail.
    """
    taps, (row_count, width) = list_taps(len(planes) - 1), planes[0].shape
    if row_count < 4 or width < 6:
        return np.zeros((4, len(taps) - len(planes)), np.int64)
    samples, details = _gather_samples(pad_planes(planes), taps, _select_cells(row_count, width))
    weight_count = samples.shape[1] - 1
    weights = np.zeros((4, weight_count, 1))
    for iteration in range(_ITERATION_COUNT):
        products = _sum_products(samples, details, weights, iteration > 0)
        gram = products[:, :-1, :-1] + _RIDGE * np.eye(weight_count)
        weights = np.linalg.solve(gram, products[:, :-1, -1:])
    scaled_weights = np.rint(weights[..., 0] * (1 << WEIGHT_BITS))
    return scaled_weights.clip(-MAX_WEIGHT, MAX_WEIGHT).astype(np.int64)


@jit_kernel
def _gather_samples(
    planes: tuple[np.ndarray, np.ndarray, np.ndarray], taps: np.ndarray, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples at the (4, n) `cells`, and their (4, n) mean absolute regressors.

    The samples are (4, weights + 1, n): each regressor, and then the target. The mean is infinite
    for a sample with an absent cell.
    """
    weight_count, width = len(taps) - taps[-1, 0] - 1, planes[0].shape[1]
    samples = np.empty((4, weight_count + 1, cells.shape[1]))
    details, bases = np.zeros(cells.shape), np.empty(cells.shape[1])
    for position in range(4):
        for index in range(len(taps)):
            plane_index, offset = taps[index, 0], taps[index, 2] - taps[index, 1] * width
            plane, is_first = planes[plane_index].reshape(-1), taps[index - 1, 0] != plane_index
            for sample, cell in enumerate(cells[position]):
                value = plane[np.uint64(cell + offset)]
                if value < 0 or plane[np.uint64(cell)] < 0:
                    details[position, sample] = np.inf
                if not index:
                    samples[position, -1, sample] = plane[np.uint64(cell)] - value
                if is_first or not index:
                    bases[sample] = value
                else:
                    samples[position, index - plane_index - 1, sample] = value - bases[sample]
                    details[position, sample] += abs(value - bases[sample]) / weight_count
    return samples, details


@functools.partial(jit_kernel, fastmath={"reassoc", "contract"})  # reordered sums vectorise
def _sum_products(
    samples: np.ndarray, details: np.ndarray, weights: np.ndarray, has_weights: bool
) -> np.ndarray:
    """Return the (4, weights + 1, weights + 1) weighted products of the rows of `samples`."""
    _, size, count = samples.shape
    products, factors, weighted = np.empty((4, size, size)), np.empty(count), np.empty(count)
    for position in range(4):
        rows, detail = samples[position], details[position]
        for index in range(count):
            factors[index] = rows[size - 1, index]
        for row in range(size - 1):
            weight = weights[position, row, 0]
            for index in range(count):
                factors[index] -= weight * rows[row, index]
        for index in range(count):
            variance = (0.5 + abs(factors[index])) * (1 + detail[index] / 4)
            factors[index] = 1 / (variance if has_weights else (1 + detail[index] / 2) ** 2)
        for row in range(size):
            for index in range(count):
                weighted[index] = factors[index] * rows[row, index]
            for column in range(row + 1):
                total = 0.0
                for index in range(count):
                    total += weighted[index] * rows[column, index]
                products[position, row, column] = products[position, column, row] = total
    return products


@functools.lru_cache(maxsize=4)
def _select_cells(row_count: int, width: int) -> np.ndarray:
    """Return the (4, samples) flat indices of 2 × 2 blocks whose neighbours are in the plane."""
    block_columns = (width - 3) // 2
    block_count = (row_count - 2) // 2 * block_columns
    blocks = np.arange(0, block_count, block_count / min(block_count, _SAMPLE_SIZE)).astype(int)
    rows, columns = np.divmod(blocks.clip(max=block_count - 1), block_columns)
    corners = 2 * (rows + 1) * width + 2 * (columns + 1)
    return corners + np.array([[0], [1], [width], [width + 1]])
