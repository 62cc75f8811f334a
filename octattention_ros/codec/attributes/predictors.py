"""The three attribute predictors. Each encodes or decodes quantised values in place.

Values are in scan order. The predictors use only + - × ÷ on float64, so IEEE 754 makes them
bit-exact on all platforms.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.quantisation import QUANTISED_VALUE_LIMIT
from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    code_flag,
    code_signed,
    create_probability_table,
)
from octattention_ros.codec.entropy.context_quantisation import count_bits, quantise_log_magnitude
from octattention_ros.codec.entropy.range_coder import RangeCoder
from octattention_ros.codec.scan_orders import ScanOrder
from octattention_ros.jit import jit_helper, jit_loop

_MAGNITUDE_CONTEXT_COUNT = 40  # quantised magnitudes of the neighbouring residuals
_REGRESSOR_COUNT = 8
_WEIGHT_SET_COUNT = 9


class _NeighbourTables(NamedTuple):
    """Adaptive probability tables of the neighbour model."""

    residuals: np.ndarray
    zero_flags: np.ndarray


class _RegressionState(NamedTuple):
    """Adaptive prediction state of the neighbour model."""

    weights: np.ndarray  # (_WEIGHT_SET_COUNT, _REGRESSOR_COUNT) float64
    magnitudes: np.ndarray  # (n,) int32 absolute residuals


@jit_helper
def _round_prediction(prediction: float) -> int:
    """Round `prediction` to an integer; 0 if it is outside 0..QUANTISED_VALUE_LIMIT or NaN."""
    return int(prediction + 0.5) if 0 < prediction < QUANTISED_VALUE_LIMIT else 0


@jit_helper
def _code_value(
    coder: RangeCoder, table: np.ndarray, expected_magnitude: int, prediction: int, value: int
) -> int:
    """Encode or decode `value` as a signed residual from `prediction`, and return it."""
    residual = code_signed(
        coder, table, min(count_bits(expected_magnitude), 62), value - prediction
    )
    return (prediction + residual) & (QUANTISED_VALUE_LIMIT - 1)  # in range for any bitstream


def code_with_row_column_model(
    coder: RangeCoder, scan_order: ScanOrder, values: np.ndarray
) -> None:
    """Code (n,) `values` as a row term plus a column term: for times, ring numbers and angles."""
    row_terms, column_terms = (
        np.zeros((indices.max() + 1, 2)) for indices in (scan_order.rows, scan_order.columns)
    )
    _code_row_column_values(
        coder,
        scan_order,
        values,
        create_probability_table(2, _MAGNITUDE_CONTEXT_COUNT, INTEGER_CONTEXT_COUNT),
        row_terms,
        column_terms,
    )


@jit_loop
def _code_row_column_values(
    coder: RangeCoder,
    scan_order: ScanOrder,
    values: np.ndarray,
    tables: np.ndarray,
    row_terms: np.ndarray,  # (rows, 2): the additive term, and its sample count
    column_terms: np.ndarray,
) -> None:
    """Kernel of `code_with_row_column_model`."""
    # `mean_magnitudes` is 4 times the mean absolute residual: in known columns, and in new ones.
    column_slope, mean_magnitudes = 0.0, (0, 0)
    previous_row, previous_column = scan_order.rows[0], scan_order.columns[0]
    for index in range(len(values)):
        row_term = row_terms[np.uint32(scan_order.rows[index])]
        column_term = column_terms[np.uint32(scan_order.columns[index])]
        is_new_column = column_term[1] == 0
        column_step = scan_order.columns[index] - previous_column
        if row_term[1] == 0:
            row_term[0] = row_terms[previous_row, 0]
        if is_new_column:
            column_term[0] = column_terms[previous_column, 0] + column_slope * column_step
        prediction = row_term[0] + column_term[0]
        mean_magnitude = mean_magnitudes[1] if is_new_column else mean_magnitudes[0]
        table = tables[
            np.uint8(is_new_column),
            np.uint8(min(count_bits(mean_magnitude), _MAGNITUDE_CONTEXT_COUNT - 1)),
        ]
        values[index] = _code_value(
            coder, table, mean_magnitude >> 2, _round_prediction(prediction), values[index]
        )

        residual = values[index] - prediction
        mean_magnitude += min(
            abs(values[index] - _round_prediction(prediction)), 2 * mean_magnitude + 4
        ) - (mean_magnitude + 3 >> 2)
        mean_magnitudes = (
            (mean_magnitudes[0], mean_magnitude)
            if is_new_column
            else (mean_magnitude, mean_magnitudes[1])
        )
        if is_new_column:
            column_term[0] += residual
            column_slope += (
                residual / column_step / (1 + 3 * (abs(residual) < abs(column_slope)))
                if 0 < abs(column_step) < 4
                else 0.0
            )
        elif abs(residual) > 2 or row_term[1] == 0:
            row_term[0], row_term[1] = row_term[0] + residual, 0
        elif residual:  # rounding noise, which the running means average out
            row_term[0] += residual / min(row_term[1] + 1, 16)
            column_term[0] += residual / (column_term[1] + 1)
        row_term[1], column_term[1] = row_term[1] + 1, column_term[1] + 1
        previous_row, previous_column = scan_order.rows[index], scan_order.columns[index]


def code_with_distance_model(
    coder: RangeCoder, scan_order: ScanOrder, values: np.ndarray, scale: float
) -> None:
    """Code (n,) `values` as `scale` times the decoded distance plus an adaptive offset."""
    _code_distance_values(
        coder, scan_order, values, create_probability_table(6, INTEGER_CONTEXT_COUNT), scale
    )


@jit_loop
def _code_distance_values(
    coder: RangeCoder, scan_order: ScanOrder, values: np.ndarray, tables: np.ndarray, scale: float
) -> None:
    """Kernel of `code_with_distance_model`."""
    # `mean_magnitude` is 16 times the mean absolute residual.
    offset, mean_magnitude, sample_count, no_return_value = 0.0, 0, 0, 0
    for index in range(len(values)):
        if scan_order.distances[index] == 0:
            table = tables[4 + (no_return_value == 0)]
            values[index] = no_return_value = _code_value(
                coder, table, 0, no_return_value, values[index]
            )
            continue
        prediction = scale * np.float64(scan_order.distances[index]) + offset
        rounded_prediction = _round_prediction(prediction)
        fraction = (
            int(min(max(4 * (prediction - rounded_prediction) + 2, 0.0), 3.0))
            if rounded_prediction
            else 0
        )
        values[index] = _code_value(
            coder, tables[fraction], mean_magnitude >> 4, rounded_prediction, values[index]
        )
        sample_count, max_update = (
            sample_count + 1,
            mean_magnitude / 4 + 1 if sample_count else QUANTISED_VALUE_LIMIT,
        )
        offset += min(max(values[index] - prediction, -max_update), max_update) / min(
            sample_count, 512
        )
        mean_magnitude += min(abs(values[index] - rounded_prediction), mean_magnitude + 16) - (
            mean_magnitude + 15 >> 4
        )


def code_with_neighbour_model(
    coder: RangeCoder, scan_order: ScanOrder, values: np.ndarray, reference_values: np.ndarray
) -> None:
    """Code (n,) `values` by adaptive linear prediction: for intensity and colour.

    The regressors are the causal neighbours and `reference_values`, another channel's (n,) values
    or an empty array.
    """
    state = _RegressionState(
        np.zeros((_WEIGHT_SET_COUNT, _REGRESSOR_COUNT)), np.zeros(len(values), np.int32)
    )
    tables = _NeighbourTables(
        create_probability_table(3, _MAGNITUDE_CONTEXT_COUNT, INTEGER_CONTEXT_COUNT),
        create_probability_table(64),
    )
    _code_neighbour_values(coder, scan_order, values, reference_values, tables, state)


@jit_helper
def _is_same_surface(distance: float, other_distance: float) -> bool:
    """Return whether two distances, in metres, differ by less than 0.1 m plus 3%."""
    return abs(distance - other_distance) < 0.1 + 0.03 * distance


@jit_loop
def _code_neighbour_values(
    coder: RangeCoder,
    scan_order: ScanOrder,
    values: np.ndarray,
    reference_values: np.ndarray,
    tables: _NeighbourTables,
    state: _RegressionState,
) -> None:
    """Kernel of `code_with_neighbour_model`."""
    residual_tables, zero_flag_table = tables
    weights, magnitudes = state
    distances = scan_order.distances
    running_mean = mean_row_offset = 0.0  # of the values, and of value minus above
    left = second_left = mean_magnitude = 0  # 16 times the mean absolute residual
    for index in range(len(values)):
        left_index = np.uint32(max(index - 1, 0))
        above_index = np.uint32(scan_order.above_indices[index])
        above_left_index = np.uint32(max(scan_order.above_indices[index] - 1, 0))
        above_right_index = min(above_index + np.uint32(1), left_index)
        above, above_right = (values[above_index], values[above_right_index]) if index else (0, 0)
        above_left = values[above_left_index] if index else 0
        distance = distances[index]
        is_left_connected = _is_same_surface(distance, distances[left_index])
        is_above_connected = _is_same_surface(distance, distances[above_index])

        # Many sensors report 0 for a weak return regardless of its neighbours, so 0 has a flag.
        context = (left == 0) + 2 * (above == 0) + 4 * (second_left == 0) + 8 * (above_right == 0)
        context += 16 * is_left_connected + 32 * (distance == 0)
        if code_flag(coder, zero_flag_table, context, values[index] == 0):
            values[index], magnitudes[index], second_left, left = 0, mean_magnitude >> 4, left, 0
            continue

        base = left if left else running_mean
        above_difference = (above - base + mean_row_offset) * (above != 0)
        regressors = (
            (second_left - base) * (second_left != 0),
            np.float64((above - above_left) * (min(above, above_left) != 0)),
            np.float64((above_right - above) * (min(above, above_right) != 0)),
            above_difference,
            running_mean - base,
            np.float64(reference_values[index] - reference_values[left_index])
            if len(reference_values)
            else 0.0,
            np.float64(reference_values[index] - reference_values[above_index])
            if len(reference_values)
            else np.float64(above - base) * (above != 0),
            np.float64(reference_values[above_index] - reference_values[above_left_index])
            if len(reference_values)
            else 0.0,
        )
        active_weights = weights[
            np.uint8(
                is_left_connected + 2 * is_above_connected + 4 * (left == 0) if distance else 8
            )
        ]
        prediction, regressor_norm = np.float64(base), 4.0
        for regressor_index in range(_REGRESSOR_COUNT):
            prediction = prediction + active_weights[regressor_index] * regressors[regressor_index]
            regressor_norm = regressor_norm + abs(regressors[regressor_index])

        # 8 times the expected absolute residual.
        expected_magnitude = (
            4 * np.int64(magnitudes[left_index])
            + 2 * np.int64(magnitudes[above_index])
            + magnitudes[above_right_index]
        )
        expected_magnitude = (
            expected_magnitude * (index > 0)
            + (mean_magnitude >> 1)
            + int(min(regressor_norm, QUANTISED_VALUE_LIMIT)) // 2
            >> 1
        )
        context_index = min(
            quantise_log_magnitude(expected_magnitude), _MAGNITUDE_CONTEXT_COUNT - 1
        )
        table = residual_tables[
            np.uint8(2 - is_left_connected - is_above_connected), np.uint8(context_index)
        ]
        rounded_prediction = max(_round_prediction(prediction), 1)
        value = values[index] = _code_value(
            coder, table, expected_magnitude >> 4, rounded_prediction, values[index]
        )

        # Normalised sign-LMS update: it estimates the median, so outliers have little effect.
        magnitudes[index] = min(abs(value - rounded_prediction), 1 << 26)
        gradient_step = (
            min(max(value - prediction, -1.0), 1.0) * (0.01 + 8 / (index + 100)) / regressor_norm
        )
        for regressor_index in range(_REGRESSOR_COUNT):
            active_weights[regressor_index] += gradient_step * regressors[regressor_index]
        mean_magnitude += magnitudes[index] - (mean_magnitude + 15 >> 4)
        mean_row_offset += (value - above - mean_row_offset) / 32 * (above != 0)
        running_mean += (value - running_mean) / 4
        second_left, left = left, value
