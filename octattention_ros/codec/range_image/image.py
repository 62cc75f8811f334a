"""The range image: range bins on a 2D grid in which adjacent cells are adjacent rays.

Columns are coded hierarchically. Level 0 has every 256th column, and each further level has the
columns midway between those already coded. Within a level, rows are coded in groups, and each group
uses the earlier groups as context.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.context_quantisation import quantise_log_size
from octattention_ros.codec.range_image.sensor_model import TAU, SpinningSensorModel
from octattention_ros.jit import jit_kernel

MAX_RANGE_BIN = (1 << 22) - 1
COLUMN_LEVEL_COUNT = 9
TOP_STRIDE = 1 << (COLUMN_LEVEL_COUNT - 1)
ROW_GROUP_COUNT = 6  # four groups of first returns, then second returns, then later ones
_MAX_ECHO_INDEX = ROW_GROUP_COUNT - 4
ANGLE_BITS = 20  # angles are in units of 2⁻²⁰ rad
FULL_ROTATION = round(TAU * (1 << ANGLE_BITS))
NO_RETURN, UNKNOWN_RANGE = 0, -1
ROW_GROUP_PATTERN = np.array([0, 2, 1, 3])  # repeats over the rows in descending elevation
NEIGHBOUR_ROW_OFFSETS = -1, 1, -2, 2
_AZIMUTH_STEP_WINDOW = 16  # columns; averages out uneven firing intervals
_OUTLIER_COST_RATIO = 40  # bits of an octree point, per bit that a parity saves on a return
_SAME_RAY_TOLERANCE = 1 << (ANGLE_BITS - 12)


class RangeImage(NamedTuple):
    """Range bins and their layout. The last row of `ranges` is a sentinel without rays."""

    ranges: np.ndarray  # (rows + 1, width) int32 range bins; UNKNOWN_RANGE without a ray
    column_shifts: np.ndarray  # (rows,) index in `ranges` of each row's column 0
    azimuths: np.ndarray  # (columns,) int64
    elevations: np.ndarray  # (rows,) int64
    azimuth_offsets: np.ndarray  # (rows,) int64
    # (rows, 4): the rows above, below, two above and two below; the sentinel row if there is none
    neighbour_rows: np.ndarray
    row_groups: np.ndarray  # (rows + 1,)
    cell_size: int  # floor(2·log₂ of the range step in metres)

    @property
    def echo_indices(self) -> np.ndarray:
        """(rows,): 0 for a row of first returns, 1 for second returns, 2 for later ones."""
        return (self.row_groups[:-1] - 3).clip(0)

    def get_row_views(self) -> list[np.ndarray]:
        """Return a writable (columns,) view of each row of `ranges`, without its column shift."""
        column_count = len(self.azimuths)
        return [
            self.ranges[row, shift : shift + column_count]
            for row, shift in enumerate(self.column_shifts.tolist())
        ]


def assign_row_parities(has_return: np.ndarray) -> np.ndarray:
    """Return each row's parity: 1 if it uses only even columns, 2 if only odd ones, else 0.

    Returns that violate their row's parity are cleared in the (rows, columns) mask `has_return`;
    another partition must code them.
    """
    even_counts, odd_counts = _count_returns_by_parity(has_return)
    parities = np.where(
        _OUTLIER_COST_RATIO * odd_counts <= even_counts,
        1,
        2 * (_OUTLIER_COST_RATIO * even_counts <= odd_counts),
    )
    if parities.any():
        has_return[parities == 1, 1::2] = has_return[parities == 2, ::2] = False
    return parities


@jit_kernel
def _count_returns_by_parity(has_return: np.ndarray) -> np.ndarray:
    """Return the (2, rows) counts of `has_return` in the even and in the odd columns."""
    counts = np.empty((2, len(has_return)), np.int64)
    for row in range(len(has_return)):
        total_count = odd_count = 0
        for column in range(has_return.shape[1]):
            total_count += has_return[row, column]
            odd_count += has_return[row, column] & column
        counts[0, row], counts[1, row] = total_count - odd_count, odd_count
    return counts


def create_empty_range_image(
    sensor_model: SpinningSensorModel, range_step: float, parities: np.ndarray
) -> RangeImage:
    """Create the range image of `sensor_model`, with NO_RETURN at each ray.

    `range_step` is in metres, and `parities` is from `assign_row_parities`.
    """
    azimuths, elevations, azimuth_offsets = (
        np.rint(angles * (1 << ANGLE_BITS)).astype(np.int64)
        for angles in (sensor_model.azimuth, sensor_model.elevation, sensor_model.azimuth_offset)
    )
    azimuth_step, parities = compute_azimuth_step(azimuths), parities.astype(np.int64, copy=False)
    column_shifts, ranges = _lay_out_rays(azimuth_offsets, azimuth_step, parities, len(azimuths))
    neighbour_rows, row_groups = _link_rows(elevations, azimuth_offsets, abs(azimuth_step))
    return RangeImage(
        ranges,
        column_shifts,
        azimuths,
        elevations,
        azimuth_offsets,
        neighbour_rows,
        row_groups,
        quantise_log_size(range_step),
    )


@jit_kernel
def _lay_out_rays(
    azimuth_offsets: np.ndarray, azimuth_step: int, parities: np.ndarray, column_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `column_shifts` and the initial `ranges` of a `RangeImage`."""
    shifts, min_shift, max_shift = np.empty(len(parities), np.int64), column_count, 0
    for row in range(len(shifts)):
        shift = np.rint(azimuth_offsets[row] / azimuth_step)
        shifts[row] = min(max(shift, -column_count // 4), column_count // 4)
        min_shift = min(min_shift, shifts[row])
    for row in range(len(shifts)):
        shifts[row] -= min_shift
        # Some lasers skip alternate firings. In even columns, they are absent from the last level.
        shifts[row] += (shifts[row] + parities[row] + 1) % 2 * (parities[row] > 0)
        max_shift = max(max_shift, shifts[row])
    ranges = np.full((len(shifts) + 1, column_count + max_shift), UNKNOWN_RANGE, np.int32)
    for row in range(len(shifts)):
        row_ranges, parity = ranges[row, shifts[row] :], parities[row]
        for column in range(column_count):
            has_ray = (parity == 0) | (column & 1 == parity >> 1)
            row_ranges[column] = NO_RETURN if has_ray else UNKNOWN_RANGE
    return shifts, ranges


@jit_kernel
def _link_rows(
    elevations: np.ndarray, azimuth_offsets: np.ndarray, azimuth_step: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `neighbour_rows` and `row_groups` of a `RangeImage`.

    A row with the same ray as an earlier row holds its next echo, and has it as first neighbour.
    """
    row_count = len(elevations)
    echo_indices, first_rows = np.zeros(row_count, np.int64), np.zeros(row_count, np.int64)
    for row in range(row_count):
        for earlier_row in range(row - 1, -1, -1):
            if (
                abs(elevations[row] - elevations[earlier_row]) <= _SAME_RAY_TOLERANCE
                and 4 * abs(azimuth_offsets[row] - azimuth_offsets[earlier_row]) <= azimuth_step
            ):
                echo_indices[row] = min(echo_indices[row] + 1, _MAX_ECHO_INDEX)
                first_rows[row] = earlier_row
    neighbour_rows = np.full((row_count, 4), row_count, np.int64)
    row_groups = np.zeros(row_count + 1, np.int64)
    for echo_index in range(_MAX_ECHO_INDEX + 1):
        # By descending elevation, with two sentinels at each end.
        echo_rows, end = np.full(row_count + 4, row_count, np.int64), 2
        for row in range(row_count):
            if echo_indices[row] == echo_index:
                position, end = end, end + 1
                while position > 2 and elevations[echo_rows[position - 1]] < elevations[row]:
                    echo_rows[position], position = echo_rows[position - 1], position - 1
                echo_rows[position] = row
        for position in range(2, end):
            row = echo_rows[position]
            for line, distance in enumerate(NEIGHBOUR_ROW_OFFSETS):
                neighbour_rows[row, line] = echo_rows[position + distance]
            row_groups[row] = ROW_GROUP_PATTERN[(position - 2) % 4]
            if echo_index:
                row_groups[row], neighbour_rows[row, 0] = 3 + echo_index, first_rows[row]
        # A first row precedes its echoes, so each reads values that are not yet replaced.
        for row in range(row_count - 1, -1, -1):
            if echo_index and echo_indices[row] == echo_index:
                neighbour_rows[row, 2] = neighbour_rows[first_rows[row], 1]
                neighbour_rows[row, 1] = neighbour_rows[first_rows[row], 0]
    return neighbour_rows, row_groups


@jit_kernel
def extract_range_bins(
    ranges: np.ndarray, column_shifts: np.ndarray, column_count: int
) -> np.ndarray:
    """Return the (rows, columns) bins of the `ranges` of a `RangeImage`; 0 without a ray."""
    range_bins = np.empty((len(column_shifts), column_count), np.int32)
    for row in range(len(range_bins)):
        row_bins, row_ranges = range_bins[row], ranges[row, column_shifts[row] :]
        for column in range(column_count):
            row_bins[column] = max(row_ranges[column], NO_RETURN)
    return range_bins


def compute_azimuth_step(azimuths: np.ndarray) -> int:
    """Return the median azimuth step between columns, in the unit of `azimuths`; never 0.

    The median ignores the gaps left by firings without any return, which have no column.
    """
    window = min(_AZIMUTH_STEP_WINDOW, len(azimuths) - 1)
    differences = azimuths[window:] - azimuths[: len(azimuths) - window]
    differences.partition(len(differences) // 2)
    return int(differences[len(differences) // 2]) // max(window, 1) or 1


def create_range_image(
    sensor_model: SpinningSensorModel,
    range_step: float,
    parities: np.ndarray,
    range_bins: np.ndarray,
) -> RangeImage:
    """Create the range image of `sensor_model` that holds the (rows, columns) `range_bins`."""
    range_image = create_empty_range_image(sensor_model, range_step, parities)
    for row_view, row_bins in zip(range_image.get_row_views(), range_bins, strict=True):
        row_view += row_bins
    return range_image
