"""The linear method: predicts a plane's cells from their neighbours, with stored weights.

It suits colour. Each of the four positions in a 2 × 2 block has its own weights and histograms,
since demosaicing and chroma subsampling treat them differently. The neighbours are in the plane and
in up to two reference planes, which have the same absent cells. A tall plane is cut into slices of
rows, which threads decode in parallel.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.plane_coding import PlaneDecoding
from octattention_ros.codec.entropy.delta_coding import decode_deltas, encode_deltas
from octattention_ros.codec.entropy.residual_coding import (
    TokenDecoder,
    create_token_decoders,
    decode_tokens,
    encode_dense_residuals,
)
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.jit import jit_helper, jit_kernel, jit_loop

MAX_LINEAR_VALUE = (1 << 16) - 1
MAX_REFERENCE_COUNT = 2
WEIGHT_BITS, MAX_WEIGHT = 8, 1 << 11
# Rows up and columns right. A stored weight multiplies a neighbour minus the first neighbour.
TARGET_NEIGHBOURS = ((1, 0), (1, -1), (1, 1), (2, 0), (0, -1), (0, -2))
REFERENCE_NEIGHBOURS = ((0, 0), (1, -1), (1, 1), (2, 0), (0, -1), (0, -2), (1, 0))
_LEFT_TAP = 4  # this tap and the next are in the current row; a decoder applies them cell by cell
_MARGIN, _CHUNK_LENGTH = 2, 256  # columns
_MIN_SLICE_ROW_COUNT, _MIN_SLICE_CELL_COUNT = 112, 1 << 15
_ACTIVITY_QUANTILES = np.array([0.25, 0.55, 0.85])
_LINEAR_SYNTAX = ListSyntax("linear stream", terms=bytes, side_information=bytes, tokens=tuple)


class _LinearModel(NamedTuple):
    taps: np.ndarray  # (taps, 3) int64: plane index, rows up and columns right
    weights: np.ndarray  # (2, taps, _CHUNK_LENGTH) int32, by row parity; columns alternate
    thresholds: np.ndarray  # (3,) int32 activities at which the context changes


class _Symbols(NamedTuple):
    """An encoder's output, for the present cells in row order; a decoder's holds one row."""

    residuals: np.ndarray  # int64
    activities: np.ndarray  # int32: 4 times the activity, plus the cell's position in its block
    contexts: np.ndarray  # uint8


@functools.cache
def list_taps(reference_count: int) -> np.ndarray:
    """Return `_LinearModel.taps`. Plane 0 is the coded one."""
    neighbours = [TARGET_NEIGHBOURS, *[REFERENCE_NEIGHBOURS] * reference_count]
    return np.array([(index, *item) for index, items in enumerate(neighbours) for item in items])


def encode_linear(
    planes: Sequence[np.ndarray], weights: np.ndarray, unassigned_values: np.ndarray
) -> bytes:
    """Encode `planes[0]`, given the others. `weights` is (4, taps - planes) int64."""
    model = _create_model(weights, np.zeros(3), len(planes))
    slices = []
    for slice_planes in _split_planes(planes):
        symbols = _allocate_symbols(slice_planes[0].size + 1)
        count = _compute_symbols(slice_planes, len(planes), model, symbols)
        slices.append(_Symbols(*(values[:count] for values in symbols)))
    stride = sum(len(item.activities) for item in slices) // 1024 | 1
    sample = np.sort(np.concatenate([[0], *(item.activities[::stride] >> 2 for item in slices)]))
    for index, activity in enumerate(sample[(_ACTIVITY_QUANTILES * len(sample)).astype(int)]):
        model.thresholds[index] = max(activity, model.thresholds[index - 1] * (index > 0)) + 1
    for item in slices:
        _classify_activities(item.activities, model.thresholds, item.contexts)
    side_information, tokens = encode_dense_residuals(
        [(item.residuals, item.contexts) for item in slices]
    )
    terms = encode_deltas(model.thresholds, weights.ravel(), unassigned_values)
    return _LINEAR_SYNTAX.serialise(terms=terms, side_information=side_information, tokens=tokens)


def prepare_linear_decoding(
    stream: bytes, planes: Sequence[np.ndarray], unassigned_count: int
) -> PlaneDecoding:
    """Parse `stream`. Each slice decodes into the zeros of `planes[0]`, after the others' has."""
    entries, tap_count = _LINEAR_SYNTAX.parse(stream), len(list_taps(len(planes) - 1))
    thresholds, weights, unassigned_values = decode_deltas(
        entries.terms, 3, 4 * (tap_count - len(planes)), unassigned_count
    )
    if not -MAX_WEIGHT <= weights.min() <= weights.max() <= MAX_WEIGHT:
        raise ValueError(
            f"linear: weights must be in ±{MAX_WEIGHT}, got {weights.min()}..{weights.max()}"
        )
    model = _create_model(weights.reshape(4, -1), thresholds, len(planes))
    slices = _split_planes(planes)
    if [type(item) for item in entries.tokens] != [bytes] * len(slices):
        raise ValueError(
            f"linear: tokens must be {len(slices)} byte strings, got {len(entries.tokens)} entries"
        )

    def decode_slice(slice_planes: tuple[np.ndarray, ...], decoder: TokenDecoder) -> None:
        symbols = _allocate_symbols(planes[0].shape[1] + 1)
        _decode_rows(slice_planes, len(planes), model, symbols, decoder)

    decoders = create_token_decoders(entries.side_information, entries.tokens)
    tasks = [functools.partial(decode_slice, *item) for item in zip(slices, decoders, strict=True)]
    return PlaneDecoding(planes[0], unassigned_values, list(tasks))


def pad_planes(planes: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Return three planes, so that a kernel has one signature."""
    return (*planes, *[planes[0]] * MAX_REFERENCE_COUNT)[: 1 + MAX_REFERENCE_COUNT]


def _split_planes(planes: Sequence[np.ndarray]) -> list[tuple[np.ndarray, ...]]:
    """Return each slice's rows of the padded `planes`."""
    row_count, cell_count = len(planes[0]), planes[0].size
    slice_count = min(row_count // _MIN_SLICE_ROW_COUNT, cell_count // _MIN_SLICE_CELL_COUNT) or 1
    height = 2 * -(-row_count // (2 * slice_count))
    return [
        tuple(plane[start : start + height] for plane in pad_planes(planes))
        for start in range(0, row_count, height)
    ]


def _allocate_symbols(count: int) -> _Symbols:
    return _Symbols(np.empty(count, np.int64), np.empty(count, np.int32), np.empty(count, np.uint8))


def _create_model(weights: np.ndarray, thresholds: np.ndarray, plane_count: int) -> _LinearModel:
    """Give each plane's first neighbour the weight that makes the others' act on differences."""
    taps = list_taps(plane_count - 1)
    is_first = np.diff(taps[:, 0], prepend=-1) > 0
    tap_weights = np.zeros((4, len(taps)), np.int32)
    tap_weights[:, ~is_first] = weights
    tap_weights[:, is_first] = -np.add.reduceat(tap_weights, np.flatnonzero(is_first), axis=1)
    tap_weights[:, 0] += 1 << WEIGHT_BITS
    row_weights = np.tile(tap_weights.reshape(2, 2, -1).transpose(0, 2, 1), _CHUNK_LENGTH // 2)
    thresholds = thresholds.clip(0, 1 << 28).astype(np.int32)
    return _LinearModel(taps, np.ascontiguousarray(row_weights), thresholds)


@jit_loop
def _classify_activities(
    activities: np.ndarray, thresholds: np.ndarray, contexts: np.ndarray
) -> None:
    low, middle, high = 4 * thresholds[0], 4 * thresholds[1], 4 * thresholds[2]
    for index in range(len(activities)):
        activity = activities[index]
        level = int(activity >= low) + int(activity >= middle) + int(activity >= high)
        contexts[index] = 4 * level + (activity & 3)


@jit_helper
def _load_line(cells: np.ndarray, lines: np.ndarray, row: int) -> bool:
    """Copy the `cells` of `row` to one of three `lines`, and return whether any is absent.

    The left margin repeats the cell above the first. An absent cell, and the right margin, repeat
    the cell before. Row 0 stands in for the row two above row 1.
    """
    for column in range(lines.shape[1] if row == 1 else 0):
        lines[2, column] = lines[0, column]
    line = lines[row % 3]
    line[0] = line[1] = value = lines[(row + 2) % 3, _MARGIN]
    values, union = line[_MARGIN:], np.int32(0)
    for column in range(len(cells)):  # this loop vectorises, and the next seldom runs
        values[column] = cells[column]
        union = np.int32(union | cells[column])
    for column in range(len(cells) if union < 0 else 0):
        values[column] = value = cells[column] if cells[column] >= 0 else value
    line[-2] = line[-1] = line[-3]
    return bool(union < 0)


@jit_helper
def _sum_taps(
    lines: np.ndarray, model: _LinearModel, row: int, sums: np.ndarray, skips_left_taps: bool
) -> None:
    """Set the int32 `sums` to the scaled prediction plus a half. Row 0 gets only the half."""
    for start in range(0, len(sums), _CHUNK_LENGTH):
        chunk = sums[start : start + _CHUNK_LENGTH]
        for column in range(len(chunk)):
            chunk[column] = 1 << WEIGHT_BITS - 1
        for index in range(len(model.taps) if row else 0):
            tap, weights = model.taps[index], model.weights[row & 1, index]
            line = lines[tap[0], (row + 3 - tap[1]) % 3, _MARGIN + start + tap[2] :]
            is_skipped = skips_left_taps and _LEFT_TAP <= index <= _LEFT_TAP + 1
            for column in range(0 if is_skipped else len(chunk)):
                chunk[column] += weights[column] * line[column]


@jit_helper
def _measure_activities(
    lines: np.ndarray, errors: np.ndarray, plane_count: int, row: int, activities: np.ndarray
) -> None:
    """Estimate each cell's error from the rows above, and from the first reference's roughness.

    The result is as in `_Symbols.activities`.
    """
    first, second, above = errors[(row + 2) % 3], errors[(row + 1) % 3], lines[0, (row + 2) % 3]
    for column in range(len(activities)):
        activities[column] = (
            4 * first[column + 2]
            + 2 * (first[column + 1] + first[column + 3] + second[column + 2])
            + first[column]
            + first[column + 4]
            + abs(np.int32(above[column + 3] - above[column + 1]))
        )
    line, above = lines[1, row % 3], lines[1, (row + 2) % 3]
    for column in range(len(activities) if plane_count > 1 else 0):
        curvature = line[column + 2] - line[column + 1] - above[column + 2] + above[column + 1]
        activities[column] += 2 * abs(np.int32(curvature))
    for column in range(len(activities)):
        activities[column] = 4 * activities[column] + 2 * (row & 1) + (np.int32(column) & 1)


@jit_helper
def _keep_present(values: np.ndarray, cells: np.ndarray) -> int:
    """Move the `values` of the present `cells` to the front, and return their number."""
    count = 0
    for column in range(len(cells)):
        values[np.uint64(count)] = values[column]
        count += cells[column] >= 0
    return count


@jit_helper
def _split_sum(total: int) -> tuple[int, int]:
    """Return the prediction, and the sign of the residual: -1 if the prediction was rounded up.

    That merges two skewed distributions. With a mask in place of the sign, LLVM emits a branch.
    """
    return total >> WEIGHT_BITS, (total >> WEIGHT_BITS - 2 & 2) - 1


@jit_kernel
def _compute_symbols(
    planes: tuple[np.ndarray, np.ndarray, np.ndarray],
    plane_count: int,
    model: _LinearModel,
    symbols: _Symbols,
) -> int:
    """Write the residuals and activities of `planes[0]` to `symbols`, and return their number."""
    row_count, width = planes[0].shape
    all_lines = np.zeros((plane_count + 2, 3, width + 2 * _MARGIN), np.int32)
    errors, sums, count, has_absent_cells = all_lines[-1], np.empty(width, np.int32), 0, False
    for row in range(row_count):
        for index in range(plane_count - 1, -1, -1):
            has_absent_cells = _load_line(planes[index][row], all_lines[index], row)
        cells, line, row_errors = planes[0][row], all_lines[0, row % 3], errors[row % 3, _MARGIN:]
        residuals, activities = symbols.residuals[count:], symbols.activities[count : count + width]
        _sum_taps(all_lines, model, row, sums, False)
        for column in range(0 if row else width):
            sums[column] += line[column + _MARGIN - 1] << WEIGHT_BITS
        _measure_activities(all_lines, errors, plane_count, row, activities)
        for column in range(width):
            prediction, sign = _split_sum(sums[column])
            residual = np.int32((cells[column] - prediction) * sign)
            residuals[column] = residual
            row_errors[column] = abs(residual) & MAX_LINEAR_VALUE & ~(cells[column] >> 31)
        if has_absent_cells:
            _keep_present(residuals, cells)
        count += _keep_present(activities, cells) if has_absent_cells else width
    return count


@jit_kernel
def _decode_rows(
    planes: tuple[np.ndarray, np.ndarray, np.ndarray],
    plane_count: int,
    model: _LinearModel,
    symbols: _Symbols,
    decoder: TokenDecoder,
) -> None:
    """Decode `planes[0]`."""
    row_count, width = planes[0].shape
    all_lines = np.zeros((plane_count + 2, 3, width + 2 * _MARGIN), np.int32)
    errors, sums, has_absent_cells = all_lines[-1], np.empty(width, np.int32), False
    residuals, activities = symbols.residuals, symbols.activities[:width]
    for row in range(row_count):
        for index in range(plane_count - 1, -1, -1):
            has_absent_cells = _load_line(planes[index][row], all_lines[index], row)
        cells, line, row_errors = planes[0][row], all_lines[0, row % 3], errors[row % 3, _MARGIN:]
        _sum_taps(all_lines, model, row, sums, True)
        _measure_activities(all_lines, errors, plane_count, row, activities)
        count = _keep_present(activities, cells) if has_absent_cells else width
        _classify_activities(activities[:count], model.thresholds, symbols.contexts)
        for index in range(count):
            residuals[index] = 0
        decode_tokens(decoder, symbols.contexts, residuals[:count])
        for column in range(width - 1 if has_absent_cells else -1, -1, -1):
            count -= cells[column] >= 0
            residuals[column] = residuals[np.uint64(count)] if cells[column] >= 0 else 0

        # The weights of the two left taps, for this column and the next.
        weights, values = model.weights[row & 1, _LEFT_TAP:], line[_MARGIN:]
        weight, next_weight = weights[0, 0], weights[0, 1]
        second_weight, next_second_weight = weights[1, 0], weights[1, 1]
        if not row:
            weight = next_weight = np.int32(1 << WEIGHT_BITS)
            second_weight = next_second_weight = np.int32(0)
        left = second_left = line[0]
        for column in range(width):
            total = np.int32(sums[column] + second_weight * second_left + weight * left)
            prediction, sign = _split_sum(total)
            value = prediction + residuals[column] * sign & MAX_LINEAR_VALUE
            second_left, left = left, np.int32(value) if cells[column] >= 0 else left
            values[column] = left
            weight, next_weight = next_weight, weight
            second_weight, next_second_weight = next_second_weight, second_weight
        line[-2] = line[-1] = left
        for column in range(width):
            cells[column] |= values[column]
            row_errors[column] = abs(residuals[column]) & MAX_LINEAR_VALUE
