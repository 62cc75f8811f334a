"""Decides whether the pieces of scan curves are lines of a raster, and folds them if so."""

import numpy as np

from octattention_ros.codec.range_image.sensor_model import MAX_ROW_COUNT
from octattention_ros.codec.scan_curves.layout import MAX_PITCH, PITCH_UNIT, Folding, ImageLayout
from octattention_ros.codec.scan_curves.sensor_model import ScanCurves
from octattention_ros.sensors.curves.laser_array import LaserArray

_MIN_LINE_COUNT = 8
_MIN_DIRECTED_LENGTH = 6  # firings; a shorter piece has no reliable direction
_MAX_ROW_DISTANCE = 4  # column pitches, up to which adjacent lines predict each other
_MAX_CELLS_PER_FIRING = 2.5


def select_image_layout(curves: ScanCurves, array: LaserArray) -> ImageLayout:
    """Return the layout in which adjacent rows are closest in direction."""
    laser_spacing = array.laser_spacing or np.inf
    if len(curves.piece_lengths) >= _MIN_LINE_COUNT:
        mean_weight = 0.5 if len(curves.laser_ranks) > 1 else 1.0
        series = curves.coefficients[:, 0] * (mean_weight * 0.5 ** curves.exponents[:, None, None])
        # Odd Chebyshev polynomials rise by 2 over a piece, and even ones end where they start.
        azimuth_changes = 2 * series[:, 0, 1::2].sum(axis=1)
        centres = series[:, :, 0] - series[:, :, 2]  # (pieces, 2)
        pitch = float(
            np.median((abs(azimuth_changes) / curves.piece_lengths).repeat(curves.piece_lengths))
        )
        max_distance = min(_MAX_ROW_DISTANCE * pitch, laser_spacing / 2)
        if np.median(abs(np.diff(centres[:, 1]))) < max_distance:
            folding = _fold_pieces(curves.piece_lengths, centres[:, 0] / pitch, azimuth_changes)
            layout = ImageLayout(_quantise_pitch(pitch), 1, folding)
            row_count, column_count = layout.compute_shape(curves)
            distance = np.ptp(centres[:, 1]) / row_count
            max_cell_count = (
                _MAX_CELLS_PER_FIRING * len(curves.laser_ranks) * curves.piece_lengths.sum()
            )
            is_compact = row_count * column_count <= max_cell_count
            if _MIN_LINE_COUNT <= row_count <= MAX_ROW_COUNT and is_compact:
                return layout._replace(row_pitch=_quantise_pitch(distance))
    return ImageLayout(_quantise_pitch(array.speed), _quantise_pitch(array.laser_spacing), None)


def _quantise_pitch(angle: float) -> int:
    return min(max(round(angle / PITCH_UNIT), 1), MAX_PITCH)


def _fold_pieces(lengths: np.ndarray, centres: np.ndarray, azimuth_changes: np.ndarray) -> Folding:
    """Start a row wherever the scan turns or flies back. `centres` are azimuths, in columns."""
    placements, row, direction = [], -1, 0
    cursor = 0  # the first free column of the row, times `direction`
    pieces = zip(lengths.tolist(), centres.tolist(), azimuth_changes.tolist(), strict=True)
    for length, centre, change in pieces:
        is_directed = length >= _MIN_DIRECTED_LENGTH and change != 0
        new_direction = (1 if change > 0 else -1) if is_directed else direction or 1
        start = round(new_direction * centre - length / 2)
        if new_direction != direction or start + max(length // 2, _MIN_DIRECTED_LENGTH) < cursor:
            row, direction = row + 1, new_direction
        elif start < cursor + 2:
            start = cursor
        cursor = start + length
        placements.append((row, start if direction > 0 else -cursor, direction < 0))
    rows, columns, is_reversed = np.array(placements, np.int64).T.copy()
    return Folding(rows, columns - columns.min(), is_reversed)
