"""Codes the grid cells of successive points, each predicted from the steps before it.

The median of an axis's recent steps ignores the jumps between echoes and scan lines. An adaptive
linear filter corrects it, from those steps and from the axes of this point that are already coded.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    MAX_INTEGER_DECISIONS,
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
from octattention_ros.jit import jit_helper, jit_loop

MAX_CELL = 1 << 52  # the magnitude that an encoder stays below
_HISTORY_LENGTH = 5
_INPUT_COUNT = _HISTORY_LENGTH + 3
_LEARNING_RATE, _MIN_ENERGY = 1 / 32, 8.0
_MAX_PREDICTION = 2.0**53
_SCALE_CONTEXT_COUNT, _SURPRISE_CONTEXT_COUNT = 24, 4


class _FilterState(NamedTuple):
    steps: np.ndarray  # (3, _HISTORY_LENGTH) the latest first
    weights: np.ndarray  # (3, _INPUT_COUNT)
    inputs: np.ndarray  # (_INPUT_COUNT,)
    scales: np.ndarray  # (3,) int64: 16 times the moving average of the residuals' bit length
    tables: np.ndarray


def _create_filter_state() -> _FilterState:
    return _FilterState(
        np.zeros((3, _HISTORY_LENGTH)),
        np.zeros((3, _INPUT_COUNT)),
        np.zeros(_INPUT_COUNT),
        np.zeros(3, np.int64),
        create_probability_table(
            3, _SURPRISE_CONTEXT_COUNT, _SCALE_CONTEXT_COUNT, INTEGER_CONTEXT_COUNT
        ),
    )


def encode_cells(cells: np.ndarray) -> bytes:
    """Encode the (3, n) int64 `cells`, which must be within ±MAX_CELL."""
    coder = create_range_encoder(MAX_INTEGER_DECISIONS * cells.size)
    _code_cells(coder, _create_filter_state(), np.ascontiguousarray(cells))
    return finish_stream(coder)


def decode_cells(data: bytes, point_count: int) -> np.ndarray:
    """Decode (3, point_count) int64 cells."""
    cells = np.zeros((3, point_count), np.int64)
    _code_cells(create_range_decoder(data), _create_filter_state(), cells)
    return cells


@jit_helper
def _compute_median(steps: np.ndarray) -> float:
    """Return the median of the five `steps`."""
    lower = max(min(steps[0], steps[1]), min(steps[2], steps[3]))
    upper = min(max(steps[0], steps[1]), max(steps[2], steps[3]))
    return max(min(lower, upper), min(max(lower, upper), steps[4]))


@jit_loop
def _code_cells(coder: RangeCoder, state: _FilterState, cells: np.ndarray) -> None:
    """Encode or decode `cells` in place."""
    inputs, surprise = state.inputs, 0
    for index in range(cells.shape[1]):
        inputs[_HISTORY_LENGTH + 1] = inputs[_HISTORY_LENGTH + 2] = 0.0
        for axis in range(3):
            steps, weights = state.steps[axis], state.weights[axis]
            inputs[_HISTORY_LENGTH] = median = _compute_median(steps)
            for lag in range(_HISTORY_LENGTH):
                inputs[lag] = steps[lag] - median
            prediction, energy = median, _MIN_ENERGY
            for term in range(_INPUT_COUNT):
                prediction += weights[term] * inputs[term]
                energy += inputs[term] * inputs[term]
            prediction = min(max(prediction, -_MAX_PREDICTION), _MAX_PREDICTION)

            previous_cell = cells[axis, index - 1] if index else 0
            predicted_cell = previous_cell + np.int64(np.rint(prediction))
            scale = state.scales[axis]
            table = state.tables[axis, surprise, min(scale >> 3, _SCALE_CONTEXT_COUNT - 1)]
            residual = code_signed(coder, table, scale >> 4, cells[axis, index] - predicted_cell)
            cells[axis, index] = predicted_cell + residual

            bit_length = min(count_bits(abs(residual)), 62)
            excess = 16 * bit_length - scale
            surprise = int(excess > -8) + int(excess > 16) + int(excess > 40)
            state.scales[axis] = scale + (excess >> 3)
            if index:
                step = float(cells[axis, index] - previous_cell)
                error = step - prediction
                gain = _LEARNING_RATE * error / (energy + error * error)
                for term in range(_INPUT_COUNT):
                    weights[term] += gain * inputs[term]
                for lag in range(_HISTORY_LENGTH - 1, 0, -1):
                    steps[lag] = steps[lag - 1]
                steps[0] = step
                if axis < 2:
                    inputs[_HISTORY_LENGTH + 1 + axis] = error
