"""int16 matrix products for the CPU kernels."""

from typing import Any

import numpy as np

from octattention_ros.jit import jit_helper
from octattention_ros.simd import broadcast_scalar, load_vector, multiply_add_pairs, tile_vector

BLOCK_ROW_COUNT = 4  # input rows per block
PANEL_WIDTH = 16  # outputs per panel; a block's accumulators fill half of AVX2's registers
PANEL_LANE_COUNT = 2 * PANEL_WIDTH


def pack_panels(matrix: np.ndarray) -> np.ndarray:
    """Flatten (outputs, inputs) `matrix` in the order (panels, input pairs, PANEL_WIDTH, 2)."""
    return matrix.reshape(-1, PANEL_WIDTH, matrix.shape[1] // 2, 2).swapaxes(1, 2).ravel()


@jit_helper
def multiply_panel(
    matrices: np.ndarray, first_pair: int, pair_count: int, inputs: np.ndarray, row_stride: int
) -> tuple[Any, Any, Any, Any]:
    """Multiply the panel of `matrices` at `first_pair` by BLOCK_ROW_COUNT rows of `inputs`.

    The rows are `row_stride` pairs apart. Return one int32 vector per row; each weight is loaded
    once.
    """
    sums0 = sums1 = sums2 = sums3 = broadcast_scalar(PANEL_WIDTH, 0)
    for pair in range(pair_count):
        weights = load_vector(matrices, first_pair + pair, PANEL_LANE_COUNT)
        sums0 = sums0 + multiply_add_pairs(
            weights, tile_vector(load_vector(inputs, pair, 2), PANEL_LANE_COUNT)
        )
        sums1 = sums1 + multiply_add_pairs(
            weights, tile_vector(load_vector(inputs, row_stride + pair, 2), PANEL_LANE_COUNT)
        )
        sums2 = sums2 + multiply_add_pairs(
            weights, tile_vector(load_vector(inputs, 2 * row_stride + pair, 2), PANEL_LANE_COUNT)
        )
        sums3 = sums3 + multiply_add_pairs(
            weights, tile_vector(load_vector(inputs, 3 * row_stride + pair, 2), PANEL_LANE_COUNT)
        )
    return sums0, sums1, sums2, sums3
