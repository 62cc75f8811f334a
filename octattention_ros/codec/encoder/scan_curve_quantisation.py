"""Quantises the components of one piece of scan curves, from the sums of weighted least squares.

The shared components are solved together, so that a laser with few returns cannot distort them.
Each laser's own component then corrects what they leave. All values are in coefficient units.
"""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.scan_curves.sensor_model import (
    MAX_COEFFICIENT,
    SHARED_COMPONENT_COUNT,
    TERM_COUNT,
    get_component_weight,
)
from octattention_ros.jit import jit_helper, jit_loop

BITS_PER_SQUARED_ERROR = 2.0  # of ranges and residuals, for a small error in units of the bound
_NONZERO_BITS = 2.0  # of a nonzero coefficient, besides its bit length
_MIN_PIVOT = 1e-7
# Inverse variances of the lowest terms of a laser's own component. Higher terms are mostly 0.
# The second row is for periodic curves, whose prediction already holds the lasers' offsets.
_LASER_TERM_PRECISIONS = (0.01, 1.0, 2.0, 2.0), (1.0, 2.0, 3.0, 3.0)
# Factors of BITS_PER_SQUARED_ERROR for periodic curves. Later pieces inherit a correction of the
# shared components, but one of a laser's own component mostly fits noise, and is then undone.
_PERIODIC_SHARED_WEIGHT, _PERIODIC_LASER_WEIGHT = 1.5, 0.5
_SHARED_TERM_COUNT = SHARED_COMPONENT_COUNT * TERM_COUNT


class NormalEquations(NamedTuple):
    """Symmetric Gram matrices, each followed by two rows: the right-hand sides of both angles."""

    lasers: np.ndarray  # (lasers, TERM_COUNT + 2, TERM_COUNT)
    marginal: np.ndarray  # (TERM_COUNT + 2, TERM_COUNT) of one laser, without its own component
    shared: np.ndarray  # for the shared components, whose terms are interleaved by degree
    solution: np.ndarray  # (2, _SHARED_TERM_COUNT) int64
    laser_series: np.ndarray  # (lasers, 2, TERM_COUNT) the sum of each laser's components


def create_normal_equations(laser_count: int) -> NormalEquations:
    return NormalEquations(
        np.empty((laser_count, TERM_COUNT + 2, TERM_COUNT)),
        np.empty((TERM_COUNT + 2, TERM_COUNT)),
        np.empty((_SHARED_TERM_COUNT + 2, _SHARED_TERM_COUNT)),
        np.empty((2, _SHARED_TERM_COUNT), np.int64),
        np.empty((laser_count, 2, TERM_COUNT)),
    )


@jit_loop
def _solve_integers(system: np.ndarray, solution: np.ndarray, error_weight: float) -> float:
    """Write the integers of lowest rate and distortion to `solution`, and return their bits.

    `system` is overwritten by its Cholesky factor. Terms are rounded from the highest down, and
    each compensates for the rounding of the higher ones.
    """
    size = system.shape[1]
    for column in range(size):
        scale = 0.0
        for row in range(column, size + 2):
            value = system[row, column]
            for index in range(column):
                value -= system[row, index] * system[column, index]
            if row == column:
                value = max(value, 0.0) + _MIN_PIVOT + 1e-12 * system[row, column]
                scale = 1 / math.sqrt(value)
            system[row, column] = value * scale
    bit_cost = 0.0
    for axis in range(2):
        has_higher_term = False
        for term in range(size - 1, -1, -1):
            target, pivot = system[size + axis, term], system[term, term]
            magnitude = int(min(abs(target) / pivot + 0.4, MAX_COEFFICIENT))
            solution[axis, term] = 0
            if magnitude:
                bits = _NONZERO_BITS + math.frexp(float(magnitude))[1]
                bits += 0 if has_higher_term else term * TERM_COUNT / (2 * size)
                gain = target * target - (abs(target) - magnitude * pivot) ** 2
                if error_weight * BITS_PER_SQUARED_ERROR * gain > bits:
                    solution[axis, term] = magnitude if target > 0 else -magnitude
                    has_higher_term, bit_cost = True, bit_cost + bits
                    for index in range(term):
                        system[size + axis, index] -= system[term, index] * solution[axis, term]
            bit_cost += has_higher_term
    return bit_cost


@jit_helper
def _marginalise_laser(equations: NormalEquations, laser: int, is_periodic: bool) -> None:
    """Write the system of `laser` to `equations.marginal`, with its own lowest terms eliminated."""
    system, pivot_row = equations.marginal, equations.laser_series[laser, 0]
    for row in range(TERM_COUNT + 2):
        for column in range(TERM_COUNT):
            system[row, column] = equations.lasers[laser, row, column]
    for term, precision in enumerate(_LASER_TERM_PRECISIONS[int(is_periodic)]):
        scale = 1 / (abs(system[term, term]) + precision)
        for column in range(TERM_COUNT):
            pivot_row[column] = system[term, column] * scale
        for row in range(TERM_COUNT + 2):
            factor = system[row, term]
            for column in range(TERM_COUNT):
                system[row, column] -= factor * pivot_row[column]


@jit_helper
def _quantise_shared_components(
    equations: NormalEquations, coefficients: np.ndarray, is_periodic: bool
) -> float:
    shared, marginal, laser_count = equations.shared, equations.marginal, len(equations.lasers)
    shared.fill(0.0)
    for laser in range(laser_count):
        _marginalise_laser(equations, laser, is_periodic)
        mean_weight = get_component_weight(0, laser, laser_count)
        slope_weight = get_component_weight(1, laser, laser_count)
        for row in range(_SHARED_TERM_COUNT + 2):
            source_row, weight = row >> 1, slope_weight if row & 1 else mean_weight
            if row >= _SHARED_TERM_COUNT:
                source_row, weight = row - TERM_COUNT, 1.0
            for column in range(min(source_row + 1, TERM_COUNT)):
                shared[row, 2 * column] += weight * mean_weight * marginal[source_row, column]
                shared[row, 2 * column + 1] += weight * slope_weight * marginal[source_row, column]
    error_weight = _PERIODIC_SHARED_WEIGHT if is_periodic else 1.0
    bit_cost = _solve_integers(shared, equations.solution, error_weight)
    for axis in range(2):
        for term in range(_SHARED_TERM_COUNT):
            coefficients[term & 1, axis, term >> 1] = equations.solution[axis, term]
    return bit_cost


@jit_loop
def quantise_components(
    equations: NormalEquations, coefficients: np.ndarray, is_periodic: bool
) -> float:
    """Solve `equations.lasers`, and return the estimated bits of the result.

    Write the zeroed (components, 2, TERM_COUNT) `coefficients`, and `equations.laser_series`.
    """
    laser_count, bit_cost, error_weight = len(equations.lasers), 0.0, 1.0
    if laser_count > 1:
        bit_cost = _quantise_shared_components(equations, coefficients, is_periodic)
        error_weight = _PERIODIC_LASER_WEIGHT if is_periodic else 1.0
    for laser in range(laser_count):
        system, series = equations.lasers[laser], equations.laser_series[laser]
        series.fill(0.0)
        for component in range(SHARED_COMPONENT_COUNT * (laser_count > 1)):
            weight = get_component_weight(component, laser, laser_count)
            for axis in range(2):
                for term in range(TERM_COUNT):
                    series[axis, term] += weight * coefficients[component, axis, term]
        for axis in range(2):
            for term in range(TERM_COUNT):
                for column in range(TERM_COUNT):
                    system[TERM_COUNT + axis, column] -= series[axis, term] * system[term, column]
        bit_cost += _solve_integers(system, equations.solution, error_weight)
        component = len(coefficients) - laser_count + laser
        for axis in range(2):
            for term in range(TERM_COUNT):
                coefficients[component, axis, term] = equations.solution[axis, term]
                series[axis, term] += equations.solution[axis, term]
    return bit_cost
