"""The arrangement of the (lasers, firings) cells of scan curves in a range image.

Normally each laser is a row. A raster scanner's image is folded instead: each scan line is a row,
and the lasers' zones lie side by side.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.image import (
    NO_RETURN,
    UNKNOWN_RANGE,
    RangeImage,
    create_empty_range_image,
)
from octattention_ros.codec.range_image.sensor_model import POSE_TERM_COUNT, SpinningSensorModel
from octattention_ros.codec.scan_curves.sensor_model import ScanCurves

PITCH_UNIT = 2.0**-11  # radians. Rows that are closer would count as echoes of one ray
MAX_PITCH = 1 << 10


class Folding(NamedTuple):
    """(pieces,) int64 arrays: where each piece lies in a laser's zone."""

    rows: np.ndarray
    columns: np.ndarray  # the lowest
    is_reversed: np.ndarray  # 1 if the firings run towards the lowest column

    def has_overlap(self, piece_lengths: np.ndarray) -> bool:
        order = np.lexsort((self.columns, self.rows))
        is_too_close = np.diff(self.columns[order]) < piece_lengths[order[:-1]]
        return bool((is_too_close & (np.diff(self.rows[order]) == 0)).any())


class ImageLayout(NamedTuple):
    """The pitches are typical angles between adjacent cells. Only the networks read them."""

    column_pitch: int  # in units of PITCH_UNIT
    row_pitch: int
    folding: Folding | None

    def compute_shape(self, curves: ScanCurves) -> tuple[int, int]:
        """Return the numbers of rows and columns of the image."""
        if not self.folding:
            return len(curves.laser_ranks), int(curves.piece_lengths.sum())
        zone_width = int((self.folding.columns + curves.piece_lengths).max())
        return int(self.folding.rows.max()) + 1, len(curves.laser_ranks) * zone_width


class CellMap:
    """Converts between (lasers, firings) arrays and the (rows, columns) arrays of the image."""

    def __init__(self, curves: ScanCurves, layout: ImageLayout) -> None:
        self._layout, self._shape = layout, layout.compute_shape(curves)
        lengths, width = curves.piece_lengths, self._shape[1]
        positions, laser_stride = np.arange(lengths.sum()), width
        if folding := layout.folding:
            steps = 1 - 2 * folding.is_reversed
            firsts = folding.rows * width + folding.columns + folding.is_reversed * (lengths - 1)
            intercepts = firsts - steps * (lengths.cumsum() - lengths)
            positions = intercepts.repeat(lengths) + steps.repeat(lengths) * positions
            laser_stride = width // len(curves.laser_ranks)
        # (lasers, firings) indices into the flattened image
        self._positions = positions + laser_stride * curves.laser_ranks[:, None]

    def fold_cells(self, values: np.ndarray) -> np.ndarray:
        """Return the (lasers, firings) `values` as an int32 image, with -1 in unused cells."""
        image = np.full(self._shape, -1, np.int32)
        image.reshape(-1)[self._positions] = values
        return image

    def unfold_cells(self, image: np.ndarray) -> np.ndarray:
        """Invert `fold_cells`."""
        return image.take(self._positions)

    def create_range_image(self, range_step: float) -> RangeImage:
        """Return the image with NO_RETURN at each ray. It has no column shifts."""
        row_count, column_count = self._shape
        zeros = np.zeros(row_count)
        regular_grid = SpinningSensorModel(
            elevation=(row_count // 2 - np.arange(row_count))
            * (self._layout.row_pitch * PITCH_UNIT),
            vertical_offset=zeros,
            horizontal_offset=zeros,
            azimuth_offset=zeros,
            azimuth=np.arange(column_count) * (self._layout.column_pitch * PITCH_UNIT),
            pose=np.zeros((POSE_TERM_COUNT, 6)),
            azimuth_offset_affects_time=False,
        )
        image = create_empty_range_image(regular_grid, range_step, np.zeros(row_count, np.int64))
        if self._layout.folding:
            image.ranges.fill(UNKNOWN_RANGE)
            image.ranges.reshape(-1)[self._positions] = NO_RETURN
        return image
