"""The table method: predicts a channel from a term for each row, one for each column, and range.

It suits times, ring numbers, angles and range fields. All its arithmetic is on int64.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.grids import AttributeGrid
from octattention_ros.codec.attributes.quantisation import QUANTISED_VALUE_LIMIT
from octattention_ros.codec.entropy.context_quantisation import count_bits
from octattention_ros.codec.entropy.delta_coding import decode_deltas, encode_deltas
from octattention_ros.codec.entropy.residual_coding import (
    CONTEXT_COUNT,
    NEGATION_FLAG,
    ResidualStreams,
    add_residuals,
    encode_residuals,
)
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.jit import jit_helper, jit_kernel

FRACTION_BITS = 5
RANGE_SCALE_BITS = 16
MANTISSA_BITS = 23  # of a float32
_NO_RETURN_CONTEXT = CONTEXT_COUNT - 1
_TABLE_SYNTAX = ListSyntax(
    "table stream",
    rounding=int,
    range_scale=int,
    column_term_count=int,
    max_column_shift=int,
    terms=bytes,
    side_information=bytes,
    tokens=bytes,
)

# Values of `TableModel.rounding`. From 2 on, the sum of the terms is rounded to a float32, and
# `rounding` is the biased exponent of the sums that have a bit length of 24.
EXACT, FIXED_POINT = 0, 1
MAX_ROUNDING = 254


class TableModel(NamedTuple):
    """The arrays are int64."""

    rounding: int
    range_scale: int  # per range bin, with RANGE_SCALE_BITS more fractional bits than the terms
    row_terms: np.ndarray  # (rows,)
    column_shifts: np.ndarray  # (rows,) index into `column_terms` of each row's column 0
    column_terms: np.ndarray  # (columns + the largest shift,), or empty


def encode_table(grid: AttributeGrid, model: TableModel, values: np.ndarray, offset: int) -> bytes:
    """Encode the (n,) int64 quantised `values`, whose `QuantisationParameters` have `offset`."""
    residuals, contexts = _predict_values(grid, model, offset)
    np.subtract(values, residuals, out=residuals)
    residuals[grid.unassigned_indices] = 0
    side_information, tokens = encode_residuals(residuals, contexts)
    max_column_shift = int(model.column_shifts.max())
    sequences = (
        model.row_terms,
        model.column_shifts[: len(model.row_terms) * (max_column_shift > 0)],
        model.column_terms,
        values[grid.unassigned_indices],
    )
    return _TABLE_SYNTAX.serialise(
        rounding=model.rounding,
        range_scale=model.range_scale,
        column_term_count=len(model.column_terms),
        max_column_shift=max_column_shift,
        terms=encode_deltas(*filter(len, sequences)),
        side_information=side_information,
        tokens=tokens,
    )


def decode_table(grid: AttributeGrid, stream: bytes, offset: int) -> np.ndarray:
    """Return the (n,) int64 quantised values in `stream`. Raise ValueError if it is invalid."""
    entries, (row_count, column_count) = _TABLE_SYNTAX.parse(stream), grid.point_indices.shape
    for name, min_value, max_value in (
        ("rounding", 0, MAX_ROUNDING),
        ("range_scale", -(1 << 62), 1 << 62),
        ("max_column_shift", 0, column_count),
    ):
        if not min_value <= (value := getattr(entries, name)) <= max_value:
            raise ValueError(f"table: {name} must be in {min_value}..{max_value}, got {value}")
    if entries.column_term_count not in (0, term_count := column_count + entries.max_column_shift):
        raise ValueError(
            f"table: column_term_count must be 0 or {term_count}, got {entries.column_term_count}"
        )
    lengths = (
        row_count,
        row_count * (entries.max_column_shift > 0),
        entries.column_term_count,
        len(grid.unassigned_indices),
    )
    sequences = iter(decode_deltas(entries.terms, *filter(None, lengths)))
    row_terms, shifts, column_terms, unassigned_values = (
        next(sequences) if length else np.empty(0, np.int64) for length in lengths
    )
    shifts = shifts if len(shifts) else np.zeros(row_count, np.int64)
    if not 0 <= shifts.min() <= shifts.max() <= entries.max_column_shift:
        raise ValueError(
            f"table: column shifts must be in 0..{entries.max_column_shift},"
            f" got {shifts.min()}..{shifts.max()}"
        )
    model = TableModel(entries.rounding, entries.range_scale, row_terms, shifts, column_terms)
    values, contexts = _predict_values(grid, model, offset)
    add_residuals(ResidualStreams(entries.side_information, entries.tokens), contexts, values)
    values[grid.unassigned_indices] = unassigned_values
    return values


def _predict_values(
    grid: AttributeGrid, model: TableModel, offset: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) predictions and contexts; both are 0 for a point without a cell."""
    predictions = np.empty(grid.point_count + 1, np.int64)  # the last absorbs the empty cells
    contexts = np.zeros(grid.point_count + 1, np.uint8)
    predictions[grid.unassigned_indices] = 0
    _predict_cells(
        grid.point_indices, grid.column_shifts, grid.ranges, model, offset, predictions, contexts
    )
    return predictions[:-1], contexts[:-1]


@jit_helper
def _classify_fraction(eighths: int, is_negative: bool) -> int:
    """Return a context for a sum that lies `eighths` / 8 - 1/2 steps beyond its rounded value."""
    is_below = eighths < 4
    return (3 - eighths if is_below else eighths - 4) + NEGATION_FLAG * (is_below != is_negative)


@jit_helper
def _round_to_float32(total: int, biased_exponent: int) -> tuple[int, int]:
    """Return the monotonic bits of the float32 nearest to the sum `total`, and a context."""
    magnitude = abs(total) & (1 << 62) - 1
    shift = count_bits(magnitude) - MANTISSA_BITS - 1
    if shift > 1:
        magnitude += 1 << shift - 1
        mantissa = magnitude >> shift
        context = _classify_fraction(magnitude << 1 >> shift - 2 & 7, total < 0) + 4 * (shift < 4)
    else:
        mantissa, context = magnitude << 1 - shift >> 1, 8 + min(1 - shift, 6)
    bits = (biased_exponent + shift - 1 << MANTISSA_BITS) + mantissa if magnitude else 0
    return ~bits if total < 0 else bits, context


@jit_kernel
def _predict_cells(
    point_indices: np.ndarray,
    range_shifts: np.ndarray,
    ranges: np.ndarray,
    model: TableModel,
    offset: int,
    predictions: np.ndarray,
    contexts: np.ndarray,
) -> None:
    """Each step is a separate loop over a row, so that most of them vectorise."""
    column_count, last_index = point_indices.shape[1], np.uint32(len(predictions) - 1)
    totals, row_contexts = np.empty(column_count, np.int64), np.zeros(column_count, np.uint8)
    for row, row_indices in enumerate(point_indices):
        row_term, range_bins = model.row_terms[row], ranges[row, range_shifts[row] :]
        column_terms = model.column_terms[model.column_shifts[row] :]
        for column in range(column_count):
            totals[column] = row_term + (column_terms[column] if len(column_terms) else 0)
        for column in range(column_count if model.range_scale else 0):
            totals[column] += range_bins[column] * model.range_scale >> RANGE_SCALE_BITS
        if model.rounding == FIXED_POINT:
            for column in range(column_count):
                total = totals[column] + (1 << FRACTION_BITS - 1)
                row_contexts[column] = _classify_fraction(total >> FRACTION_BITS - 3 & 7, False)
                totals[column] = total >> FRACTION_BITS
        elif model.rounding != EXACT:
            for column in range(column_count):
                bits, row_contexts[column] = _round_to_float32(totals[column], model.rounding)
                totals[column] = bits - offset
        for column in range(column_count if model.range_scale else 0):
            has_return = range_bins[column] > 0
            totals[column] = totals[column] if has_return else 0
            context = row_contexts[column] if model.rounding != EXACT else 0
            row_contexts[column] = context if has_return else _NO_RETURN_CONTEXT
        for column in range(column_count):
            index = min(np.uint32(row_indices[column]), last_index)
            predictions[index] = min(max(totals[column], 0), QUANTISED_VALUE_LIMIT - 1)
            contexts[index] = row_contexts[column]
