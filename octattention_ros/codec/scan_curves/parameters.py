"""The parameters of a scan curve partition, with their syntax and limits."""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.delta_coding import decode_deltas, encode_deltas
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.range_image.parameters import MAX_ERROR_BOUND, MIN_ERROR_BOUND
from octattention_ros.codec.range_image.sensor_model import MAX_CELLS_PER_POINT, MAX_ROW_COUNT
from octattention_ros.codec.scan_curves.coefficient_coding import (
    decode_coefficients,
    encode_coefficients,
)
from octattention_ros.codec.scan_curves.layout import MAX_PITCH, Folding, ImageLayout
from octattention_ros.codec.scan_curves.sensor_model import (
    MAX_EXPONENT,
    MAX_LASER_COUNT,
    MAX_PIECE_LENGTH,
    TERM_COUNT,
    ScanCurves,
    count_components,
)

_ORIGIN_DTYPE = np.dtype(("<f8", 3))
_PARAMETERS_SYNTAX = ListSyntax(
    "scan curve parameters",
    laser_ranks=bytes,
    piece_count=int,
    range_step=float,
    companding_threshold=float,
    origin=bytes,  # one `_ORIGIN_DTYPE` value, without trailing zero bytes
    column_pitch=int,
    row_pitch=int,
    is_folded=bool,
    is_periodic=bool,
    pieces=bytes,  # delta-coded lengths and exponents, and then the arrays of any `Folding`
    coefficients=bytes,
)


class ScanCurveParameters(NamedTuple):
    """Lengths are in metres."""

    curves: ScanCurves
    layout: ImageLayout
    origin: tuple[float, float, float]  # of all rays
    range_step: float
    companding_threshold: float  # 0 for no companding

    def diagnose_size(self, point_count: int) -> str | None:
        """Return why a cloud of `point_count` points cannot have these parameters, or None."""
        piece_count, component_count = self.curves.coefficients.shape[:2]
        if piece_count * component_count > point_count:
            return (
                f"piece_count must be at most {point_count // component_count}, got {piece_count}"
            )
        row_count, column_count = self.layout.compute_shape(self.curves)
        firing_cell_count = len(self.curves.laser_ranks) * int(self.curves.piece_lengths.sum())
        max_cell_count = MAX_CELLS_PER_POINT * point_count
        if max(row_count * column_count, firing_cell_count) > max_cell_count:
            return (
                f"scan curves must have at most {max_cell_count} cells for {point_count} points,"
                f" got {firing_cell_count} in an image of {row_count} x {column_count}"
            )
        return None


def serialise_scan_curve_parameters(parameters: ScanCurveParameters) -> bytes:
    """Return the payload that stores `parameters`."""
    curves, layout = parameters.curves, parameters.layout
    return _PARAMETERS_SYNTAX.serialise(
        laser_ranks=bytes(curves.laser_ranks.tolist()),
        piece_count=len(curves.piece_lengths),
        range_step=parameters.range_step,
        companding_threshold=parameters.companding_threshold,
        origin=np.array(parameters.origin, _ORIGIN_DTYPE.base).tobytes().rstrip(b"\0"),
        column_pitch=layout.column_pitch,
        row_pitch=layout.row_pitch,
        is_folded=layout.folding is not None,
        is_periodic=curves.is_periodic,
        pieces=encode_deltas(curves.piece_lengths, curves.exponents, *layout.folding or ()),
        coefficients=encode_coefficients(curves),
    )


def _validate_range(name: str, values: np.ndarray | int, min_value: int, max_value: int) -> None:
    for value in (values,) if isinstance(values, int) else (values.min(), values.max()):
        if not min_value <= value <= max_value:
            raise ValueError(
                f"scan curves: {name} must be in {min_value}..{max_value}, got {value}"
            )


def _parse_origin(data: bytes) -> tuple[float, float, float]:
    _validate_range("the length of origin", len(data), 0, _ORIGIN_DTYPE.itemsize)
    x, y, z = np.frombuffer(data.ljust(_ORIGIN_DTYPE.itemsize, b"\0"), _ORIGIN_DTYPE)[0].tolist()
    if not all(map(math.isfinite, (x, y, z))):
        raise ValueError(f"scan curves: origin must be finite, got {(x, y, z)}")
    return x, y, z


def parse_scan_curve_parameters(payload: bytes, point_count: int) -> ScanCurveParameters:
    """Return the parameters in `payload`. Raise ValueError if invalid for `point_count` points."""
    entries = _PARAMETERS_SYNTAX.parse(payload)
    min_step, max_step = MIN_ERROR_BOUND / 2, 2 * MAX_ERROR_BOUND
    if not min_step < (step := entries.range_step) < max_step:
        raise ValueError(f"range_step must be between {min_step} and {max_step} m, got {step}")
    if not 0 <= (threshold := entries.companding_threshold) < math.inf:
        raise ValueError(f"companding_threshold must be finite and at least 0, got {threshold}")
    _validate_range("column_pitch", entries.column_pitch, 1, MAX_PITCH)
    _validate_range("row_pitch", entries.row_pitch, 1, MAX_PITCH)
    _validate_range("the laser count", len(ranks := list(entries.laser_ranks)), 1, MAX_LASER_COUNT)
    if sorted(ranks) != list(range(len(ranks))):
        raise ValueError(f"scan curves: laser_ranks must be a permutation, got {ranks}")
    piece_count, component_count = entries.piece_count, count_components(len(ranks))
    _validate_range("piece_count", piece_count, 1, point_count // component_count)

    sequence_count = 2 + len(Folding._fields) * entries.is_folded
    lengths, exponents, *folding_arrays = decode_deltas(
        entries.pieces, *[piece_count] * sequence_count
    )
    _validate_range("a piece length", lengths, 1, MAX_PIECE_LENGTH)
    _validate_range("an exponent", exponents, 0, MAX_EXPONENT)
    if folding := Folding(*folding_arrays) if entries.is_folded else None:
        _validate_range("a piece's row", folding.rows, 0, MAX_ROW_COUNT - 1)
        _validate_range("a piece's column", folding.columns, 0, MAX_CELLS_PER_POINT * point_count)
        _validate_range("is_reversed", folding.is_reversed, 0, 1)
        if folding.has_overlap(lengths):
            raise ValueError("scan curves: folded pieces must not overlap")
    coefficients = np.zeros((piece_count, component_count, 2, TERM_COUNT), np.int32)
    parameters = ScanCurveParameters(
        ScanCurves(
            np.array(ranks, np.int64), lengths, exponents, coefficients, entries.is_periodic
        ),
        ImageLayout(entries.column_pitch, entries.row_pitch, folding),
        _parse_origin(entries.origin),
        step,
        threshold,
    )
    if message := parameters.diagnose_size(point_count):
        raise ValueError(message)
    decode_coefficients(entries.coefficients, parameters.curves)
    return parameters
