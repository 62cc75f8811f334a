"""The sensor model of a Livox or MEMS scanner: piecewise Chebyshev series of the firing index.

Evaluation uses only + - × ÷ on float64, so IEEE 754 makes it bit-exact on all platforms.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper, jit_kernel

TERM_COUNT = 10
MAX_PIECE_LENGTH = 1024  # firings
MAX_LASER_COUNT = 64
MAX_EXPONENT = 30
MAX_COEFFICIENT = (1 << 30) - 1
SHARED_COMPONENT_COUNT = 2  # the mean of the lasers, and their slope over the rank


class ScanCurves(NamedTuple):
    """The firings are cut into pieces. In each, a laser's angles are a sum of components."""

    laser_ranks: np.ndarray  # (lasers,) int64 position along the array, by firing order
    piece_lengths: np.ndarray  # (pieces,) int64 firings
    exponents: np.ndarray  # (pieces,) int64; the coefficients' unit is 2^-exponent radians
    coefficients: np.ndarray  # (pieces, components, 2, TERM_COUNT) int32: azimuth and elevation
    is_periodic: bool  # whether a piece as long as the previous one adds to that one's series


def count_components(laser_count: int) -> int:
    """A single laser has only the mean. Several have the slope too, and one component each."""
    return SHARED_COMPONENT_COUNT + laser_count if laser_count > 1 else 1


@jit_helper
def get_component_weight(component: int, rank: int, laser_count: int) -> float:
    """Return the factor with which `component` contributes to the laser of `rank`."""
    if component == 0:
        return 0.5 if laser_count > 1 else 1.0
    if component == 1:
        return (2 * rank + 1 - laser_count) / laser_count
    return 1.0 if component == rank + SHARED_COMPONENT_COUNT else 0.0


@jit_helper
def fill_chebyshev_basis(basis: np.ndarray, length: int) -> None:
    """Write the Chebyshev polynomials at `length` points in (-1, 1) to the rows of `basis`."""
    for index in range(length):
        basis[0, index], basis[1, index] = 1.0, (2 * index + 1 - length) / length
    for degree in range(2, len(basis)):
        positions, row = basis[1], basis[degree]
        previous, before_previous = basis[degree - 1], basis[degree - 2]
        for index in range(length):
            row[index] = 2 * positions[index] * previous[index] - before_previous[index]


@jit_kernel
def evaluate_angles(curves: ScanCurves, cells: np.ndarray) -> np.ndarray:
    """Return the (2, n) azimuths and elevations of the (2, n) lasers and firings in `cells`."""
    laser_count, component_count = len(curves.laser_ranks), curves.coefficients.shape[1]
    grid = np.zeros((2, laser_count, curves.piece_lengths.sum()))
    basis, series = (
        np.empty((TERM_COUNT, MAX_PIECE_LENGTH + 8)),
        np.zeros((2, laser_count, TERM_COUNT)),
    )
    start = previous_length = 0
    for piece, length in enumerate(curves.piece_lengths):
        is_predicted = curves.is_periodic and length == previous_length
        if length != previous_length:
            fill_chebyshev_basis(basis, length)
        unit = 1 / (1 << curves.exponents[piece])
        for axis in range(2):
            for laser, rank in enumerate(curves.laser_ranks):
                values = grid[axis, laser, start:]
                for degree in range(TERM_COUNT):
                    coefficient = 0.0
                    for position in range(min(component_count, SHARED_COMPONENT_COUNT + 1)):
                        component = position + rank * (position == SHARED_COMPONENT_COUNT)
                        weight = get_component_weight(component, rank, laser_count)
                        coefficient += weight * curves.coefficients[piece, component, axis, degree]
                    coefficient *= unit
                    if is_predicted:
                        coefficient += series[axis, laser, degree]
                    series[axis, laser, degree] = coefficient
                    for index in range(length if coefficient else 0):
                        values[index] += coefficient * basis[degree, index]
        start, previous_length = start + length, length
    angles = np.empty(cells.shape)
    for axis in range(2):
        for index in range(cells.shape[1]):
            angles[axis, index] = grid[axis, np.uint32(cells[0, index]), np.uint32(cells[1, index])]
    return angles
