"""Estimates the terms of the table method for one channel."""

import enum
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.grids import AttributeGrid
from octattention_ros.codec.attributes.table_coding import (
    EXACT,
    FIXED_POINT,
    FRACTION_BITS,
    MANTISSA_BITS,
    MAX_ROUNDING,
    RANGE_SCALE_BITS,
    TableModel,
)
from octattention_ros.codec.entropy.context_quantisation import count_bits
from octattention_ros.jit import jit_helper, jit_kernel

_ROW_SAMPLE_SIZE = 7
_RANGE_SAMPLE_SIZE = 2048
_STEP = 1 << FRACTION_BITS  # between fixed-point values, or between the largest float32 values
_INLIER_TOLERANCE = 3 * _STEP


class TableType(enum.Enum):
    """The terms that the encoder estimates."""

    ROWS = enum.auto()  # ring numbers and elevations
    COLUMNS = enum.auto()  # rows and columns, as integers: times and azimuths
    SHIFTED_COLUMNS = enum.auto()  # times of a destaggered image
    FIXED_POINT = enum.auto()  # rows and columns, whose sum the driver rounded to an integer
    FLOAT32 = enum.auto()  # or to a float32
    RANGE = enum.auto()


class _ColumnBounds(NamedTuple):
    """(columns,) statistics of the inliers' values minus their row terms."""

    lower_bounds: np.ndarray  # of a term that predicts all of them
    upper_bounds: np.ndarray
    means: np.ndarray
    counts: np.ndarray


def fit_table(
    table_type: TableType, grid: AttributeGrid, values: np.ndarray, offset: int
) -> TableModel:
    """Return a model of the (n,) int64 quantised `values`.

    For `TableType.FLOAT32`, `values + offset` must be the monotonic bits of floats.
    """
    point_indices, rounding = grid.point_indices, EXACT
    shifts, no_terms = np.zeros(len(point_indices), np.int64), np.empty(0, np.int64)
    if table_type == TableType.RANGE:
        range_scale, row_term = _fit_range_model(grid, values)
        return TableModel(FIXED_POINT, range_scale, shifts + row_term, shifts, no_terms)
    if table_type == TableType.ROWS:
        return TableModel(EXACT, 0, _find_row_medians(point_indices, values), shifts, no_terms)
    if table_type == TableType.FIXED_POINT:
        rounding, values = FIXED_POINT, values << FRACTION_BITS
    elif table_type == TableType.FLOAT32:
        rounding, values = _convert_to_fixed_point(values, offset)
    elif table_type == TableType.SHIFTED_COLUMNS:
        shifts = _estimate_shifts(point_indices, values)
    tolerance = 0 if rounding == EXACT else _INLIER_TOLERANCE
    row_terms, column_terms, is_known = _vote_on_terms(point_indices, values, shifts, tolerance)
    step = _estimate_step(column_terms, is_known)
    if rounding == EXACT:
        bounds = _ColumnBounds(column_terms, column_terms, column_terms, is_known.astype(np.int64))
    else:
        bounds = _refine_terms(point_indices, values, rounding, row_terms, column_terms)
    return TableModel(rounding, 0, row_terms, shifts, _select_column_terms(bounds, round(step)))


def _estimate_shifts(point_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the number of columns by which each row's values are shifted, from 0."""
    shifts = np.zeros(len(point_indices), np.int64)
    # Each column keeps its first term. Otherwise the times' jitter would add up over the rows.
    row_terms, column_terms, is_known = _vote_on_terms(point_indices, values, shifts, 1 << 62)
    if step := _estimate_step(column_terms, is_known):
        shifts = np.rint(row_terms / step).clip(-(1 << 30), 1 << 30).astype(np.int64)
    return (shifts - shifts.min()).clip(max=point_indices.shape[1])


def _fit_range_model(grid: AttributeGrid, values: np.ndarray) -> tuple[int, int]:
    """Return the range scale and the row term of a least-squares line through a sample."""
    point_indices = grid.point_indices
    cells = np.arange(0, point_indices.size, point_indices.size // _RANGE_SAMPLE_SIZE | 1)
    rows, columns = np.divmod(cells, point_indices.shape[1])
    indices, bins = point_indices.take(cells), grid.ranges[rows, columns + grid.column_shifts[rows]]
    is_return = (indices >= 0) & (bins > 0)
    bins, sample = bins[is_return].astype(float), values[indices[is_return]].astype(float)
    if len(bins) < 2 or not (variance := (deviations := bins - bins.mean()) @ deviations):
        return 0, 0
    slope = min(max(deviations @ sample / variance, -(2.0**24)), 2.0**24)
    intercept = (sample - slope * bins).mean()
    return round(slope * (_STEP << RANGE_SCALE_BITS)), round(intercept * _STEP + 0.5)


def _convert_to_fixed_point(values: np.ndarray, offset: int) -> tuple[int, np.ndarray]:
    """Return `TableModel.rounding` for float32 values, and those values in its unit."""
    extreme_bits = (int(values.max()) + offset, offset)
    max_exponent = max(max(bits, ~bits) for bits in extreme_bits) >> MANTISSA_BITS
    rounding = min(max(max_exponent - FRACTION_BITS, FIXED_POINT + 1), MAX_ROUNDING)
    return rounding, _scale_mantissas(values, offset, rounding)


@jit_kernel
def _scale_mantissas(values: np.ndarray, offset: int, rounding: int) -> np.ndarray:
    scaled_values = np.empty_like(values)
    for index in range(len(values)):
        sign_mask = values[index] + offset >> 63
        bits = values[index] + offset ^ sign_mask
        mantissa = (bits & (1 << MANTISSA_BITS) - 1 | 1 << MANTISSA_BITS) << FRACTION_BITS
        shift = min(max(rounding + FRACTION_BITS - (bits >> MANTISSA_BITS), 0), 62)
        scaled_values[index] = ((2 * mantissa >> shift) + 1 >> 1 ^ sign_mask) - sign_mask
    return scaled_values


def _estimate_step(column_terms: np.ndarray, is_known: np.ndarray) -> float:
    """Return the mean of the differences between adjacent terms that are close to their median."""
    steps = np.sort(np.diff(column_terms)[is_known[1:] & is_known[:-1]])
    if not len(steps):
        return 0.0
    deviations = np.abs(steps - steps[len(steps) // 2])
    max_deviation = 4 * np.sort(deviations)[len(steps) * 3 // 4]
    return float(steps[deviations <= max_deviation].mean())


@jit_helper
def _select_median(sample: np.ndarray, count: int) -> int:
    """Return the median of the first `count` elements of `sample`; 0 for none."""
    for candidate in sample[:count]:
        below_count = above_count = 0
        for value in sample[:count]:
            below_count += value < candidate
            above_count += value > candidate
        if 2 * max(below_count, above_count) <= count:
            return candidate
    return 0


@jit_kernel
def _find_row_medians(point_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the median of a few values of each row; for an empty row, that of the previous."""
    medians, sample = np.empty(len(point_indices), np.int64), np.empty(_ROW_SAMPLE_SIZE, np.int64)
    segment_length, median = -(-point_indices.shape[1] // _ROW_SAMPLE_SIZE), 0
    for row, row_indices in enumerate(point_indices):
        count = 0
        for start in range(0, len(row_indices), segment_length):
            for index in row_indices[start : start + segment_length]:
                if index >= 0:
                    sample[count], count = values[index], count + 1
                    break
        medians[row] = median = _select_median(sample, count) if count else median
    return medians


@jit_kernel
def _vote_on_terms(
    point_indices: np.ndarray, values: np.ndarray, shifts: np.ndarray, tolerance: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row terms, the column terms, and which of the latter have a point.

    A row's term is a median over the columns of earlier rows. A column's term is the Boyer-Moore
    majority, within `tolerance`, of its values minus their row terms.
    """
    row_count, column_count = point_indices.shape
    row_terms, sample = np.zeros(row_count, np.int64), np.empty(_ROW_SAMPLE_SIZE, np.int64)
    all_terms, all_votes = np.zeros((2, column_count + shifts.max()), np.int64)
    segment_length, densest_row, max_point_count = -(-column_count // _ROW_SAMPLE_SIZE), 0, 0
    for row in range(row_count):
        point_count = 0
        for column in range(column_count):
            point_count += point_indices[row, column] >= 0
        if point_count > max_point_count:
            densest_row, max_point_count = row, point_count
    row_term = 0
    for row_offset in range(row_count):
        row = (densest_row + row_offset) % row_count
        row_indices, count = point_indices[row], 0
        terms, votes = all_terms[shifts[row] :], all_votes[shifts[row] :]
        for start in range(0, column_count, segment_length):
            for candidate in range(start, min(start + segment_length, column_count)):
                if row_indices[candidate] >= 0 and votes[candidate]:
                    sample[count] = values[row_indices[candidate]] - terms[candidate]
                    count += 1
                    break
        row_terms[row] = row_term = _select_median(sample, count) if count else row_term
        for column in range(column_count):
            index = row_indices[column]
            if index >= 0:
                term = values[np.uint32(index)] - row_term
                if votes[column] and abs(term - terms[column]) <= tolerance:
                    votes[column] += 1
                elif votes[column] > 1:
                    votes[column] -= 1
                else:
                    terms[column], votes[column] = term, 1
    return row_terms, all_terms, all_votes > 0


@jit_kernel
def _refine_terms(
    point_indices: np.ndarray,
    values: np.ndarray,
    rounding: int,
    row_terms: np.ndarray,
    column_terms: np.ndarray,
) -> _ColumnBounds:
    """Move each of `row_terms` to the mean of its inliers, and then bound the column terms."""
    column_count = len(column_terms)
    lower_bounds, upper_bounds, sums, counts = np.zeros((4, column_count), np.int64)
    lower_bounds[:], upper_bounds[:] = -4 * _INLIER_TOLERANCE, 4 * _INLIER_TOLERANCE
    columns, errors, margins = np.empty((3, column_count), np.int64)
    for row, row_indices in enumerate(point_indices):
        inlier_count = error_sum = 0
        for column in range(column_count):
            index = row_indices[column]
            if index >= 0:
                value = values[np.uint32(index)]
                error = value - row_terms[row] - column_terms[column]
                if abs(error) <= _INLIER_TOLERANCE:
                    shift = max(count_bits(abs(value)) - MANTISSA_BITS - 1, 0)
                    step = _STEP if rounding == FIXED_POINT else 1 << shift
                    position = np.uint64(inlier_count)
                    columns[position], errors[position], margins[position] = (
                        column,
                        error,
                        step // 2,
                    )
                    inlier_count, error_sum = inlier_count + 1, error_sum + error
        correction = round(error_sum / max(inlier_count, 1))
        row_terms[row] += correction
        for inlier in range(inlier_count):
            position, error = np.uint64(columns[inlier]), errors[inlier] - correction
            lower_bounds[position] = max(lower_bounds[position], error - margins[inlier])
            upper_bounds[position] = min(upper_bounds[position], error + margins[inlier] - 1)
            sums[position], counts[position] = sums[position] + error, counts[position] + 1
    for column, term in enumerate(column_terms):
        lower_bounds[column], upper_bounds[column] = (
            lower_bounds[column] + term,
            upper_bounds[column] + term,
        )
        sums[column] = term + round(sums[column] / max(counts[column], 1))
    return _ColumnBounds(lower_bounds, upper_bounds, sums, counts)


@jit_kernel
def _select_column_terms(bounds: _ColumnBounds, step: int) -> np.ndarray:
    """Return terms that differ by `step` wherever their bounds allow, since that costs no bits."""
    terms = np.empty(len(bounds.counts), np.int64)
    first_column = np.argmax(bounds.counts > 0)
    term = bounds.means[first_column] - step * (first_column + 1)
    for column in range(len(terms)):
        lower_bound, upper_bound = bounds.lower_bounds[column], bounds.upper_bounds[column]
        term = min(max(term + step, -(1 << 58)), 1 << 58)
        if lower_bound > upper_bound + 1:  # no term predicts all values
            lower_bound, upper_bound = bounds.means[column] - 2, bounds.means[column] + 2
        if bounds.counts[column] and not lower_bound <= term <= upper_bound:
            term = lower_bound + upper_bound >> 1
        terms[column] = term
    return terms
