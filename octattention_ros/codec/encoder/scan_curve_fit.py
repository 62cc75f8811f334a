"""Cuts a firing grid into pieces, and quantises the Chebyshev series of each.

A piece is split in two wherever that lowers the estimated bits of coefficients and of position
residuals. A panoramic scanner nearly repeats its curves, so each of its revolutions is instead one
piece, which is predicted from the previous one.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.encoder.scan_curve_quantisation import (
    BITS_PER_SQUARED_ERROR,
    NormalEquations,
    create_normal_equations,
    quantise_components,
)
from octattention_ros.codec.range_image.sensor_model import TAU
from octattention_ros.codec.scan_curves.sensor_model import (
    MAX_EXPONENT,
    TERM_COUNT,
    ScanCurves,
    count_components,
    fill_chebyshev_basis,
)
from octattention_ros.jit import jit_helper, jit_kernel, jit_loop
from octattention_ros.sensors.curves.directions import COORDINATE_NOISE
from octattention_ros.sensors.curves.estimator import FiringGrid
from octattention_ros.sensors.curves.laser_array import LaserArray

_MAX_LENGTH = 320  # firings of a piece
_MIN_SPLIT_LENGTH = 4
_MIN_SPLIT_GAIN = 40.0  # bits above the noise's cost, from which a split is tried
_PIECE_BITS = 12.0  # besides its coefficients
_MIN_REVOLUTION_COUNT = 3
_PREDICTION_GAIN = 100.0  # bits that a periodic piece typically saves

# Reordered sums vectorise. Only the quantised results reach a frame.
_jit_summing_loop = partial(jit_kernel, _nrt=False, fastmath={"reassoc", "contract"})


class _Pieces(NamedTuple):
    """Arrays whose first axis is the piece."""

    starts: np.ndarray
    ends: np.ndarray
    exponents: np.ndarray
    coefficients: np.ndarray
    bit_costs: np.ndarray
    excess_costs: np.ndarray  # the bits that splitting may save
    split_firings: np.ndarray  # where to try a split; 0 if none is worth trying


class _Workspace(NamedTuple):
    basis: np.ndarray  # (2·TERM_COUNT - 1, _MAX_LENGTH)
    samples: np.ndarray  # (3, _MAX_LENGTH)
    firing_errors: np.ndarray  # (_MAX_LENGTH,) sums of the lasers' weighted squared errors
    moments: np.ndarray  # (2·TERM_COUNT - 1,) weighted sums of the basis
    equations: NormalEquations
    prediction: np.ndarray  # (lasers, 2, TERM_COUNT) series in radians


def fit_scan_curves(grid: FiringGrid, array: LaserArray, max_error: float) -> ScanCurves:
    """Return the curves of `grid` for an error bound of `max_error` metres."""
    (laser_count, firing_count), lasers = grid.ranges.shape, array.laser_ranks.argsort()
    angles = grid.angles.take(lasers, axis=1)  # by rank
    weights, noise_costs = _compute_weights(grid.ranges[lasers], max_error, array.angle_noise)
    workspace = _Workspace(
        np.empty((2 * TERM_COUNT - 1, _MAX_LENGTH)),
        np.empty((3, _MAX_LENGTH)),
        np.empty(_MAX_LENGTH),
        np.empty(2 * TERM_COUNT - 1),
        create_normal_equations(laser_count),
        np.empty((laser_count, 2, TERM_COUNT)),
    )

    def fit_pieces(starts: np.ndarray, ends: np.ndarray, is_periodic: bool = False) -> _Pieces:
        shape = len(starts), count_components(laser_count), 2, TERM_COUNT
        exponents, split_firings = np.zeros((2, len(starts)), np.int64)
        coefficients, (bit_costs, excess_costs) = (
            np.zeros(shape, np.int32),
            np.empty((2, len(starts))),
        )
        pieces = _Pieces(
            starts, ends, exponents, coefficients, bit_costs, excess_costs, split_firings
        )
        _fit_pieces(angles, weights, noise_costs, workspace, pieces, is_periodic)
        return pieces

    def create_curves(pieces: _Pieces, is_periodic: bool) -> ScanCurves:
        lengths, ranks = pieces.ends - pieces.starts, array.laser_ranks
        return ScanCurves(ranks, lengths, pieces.exponents, pieces.coefficients, is_periodic)

    revolutions = None
    if period := _unwrap_revolutions(angles[0], weights):
        starts = np.arange(0, firing_count, period)
        revolutions = fit_pieces(starts, np.minimum(starts + period, firing_count), True)
        if revolutions.excess_costs.clip(0).mean() < _PREDICTION_GAIN:
            return create_curves(revolutions, True)

    starts = np.append(0, np.flatnonzero(grid.is_discontinuous[1:]) + 1)
    levels = [fit_pieces(starts, np.append(starts[1:], firing_count))]
    while len(parents := np.flatnonzero((level := levels[-1]).split_firings)):
        edges = np.stack([level.starts, level.split_firings, level.ends], axis=1)[parents]
        levels.append(fit_pieces(edges[:, :2].flatten(), edges[:, 1:].flatten()))
    pieces = _prune_splits(levels)
    if revolutions and revolutions.bit_costs.sum() < pieces.bit_costs.sum():
        return create_curves(revolutions, True)
    return create_curves(pieces, False)


def _unwrap_revolutions(azimuths: np.ndarray, weights: np.ndarray) -> int:
    """Return the firings per revolution, or 0 unless a piece can hold one and there are several.

    Restore the turns that the (lasers, firings) `azimuths` miss in long gaps between returns.
    """
    has_step = (weights[0, 1::8] > 0) & (weights[0, :-1:8] > 0)
    steps = np.sort((azimuths[0, 1::8] - azimuths[0, :-1:8])[has_step])
    if not len(steps) or abs(step := steps[len(steps) // 2]) * _MAX_LENGTH < TAU:
        return 0
    period = round(TAU / max(abs(_unwrap_azimuths(azimuths, weights, step)), 1e-9))
    return period if period <= min(_MAX_LENGTH, len(weights[0]) // _MIN_REVOLUTION_COUNT) else 0


@jit_loop
def _unwrap_azimuths(azimuths: np.ndarray, weights: np.ndarray, step: float) -> float:
    """Add turns so that `azimuths` advance by about `step` per firing. Return their mean step."""
    first_firing, first_azimuth, last_firing, last_azimuth, offset = -1, 0.0, 0, 0.0, 0.0
    for firing in range(azimuths.shape[1]):
        for laser in range(len(azimuths)):
            if weights[laser, firing]:
                if first_firing < 0:
                    first_firing = last_firing = firing
                    first_azimuth = last_azimuth = azimuths[laser, firing]
                error = azimuths[laser, firing] - last_azimuth - step * (firing - last_firing)
                if abs(error + offset) > math.pi:
                    offset = -TAU * np.rint(error / TAU)
                last_firing, last_azimuth = firing, azimuths[laser, firing] + offset
                azimuths[laser, firing] = last_azimuth
    return (last_azimuth - first_azimuth) / max(last_firing - first_firing, 1)


def _prune_splits(levels: list[_Pieces]) -> _Pieces:
    """Return the cheapest pieces, in order. Each level holds the halves of the previous one's."""
    split_masks, child_costs = [], np.empty(0)
    for level in reversed(levels):
        split_costs = np.full(len(level.starts), np.inf)
        split_costs[level.split_firings > 0] = child_costs[::2] + child_costs[1::2]
        split_masks.append(split_costs < level.bit_costs)
        child_costs = np.minimum(split_costs, level.bit_costs)
    leaf_masks, is_reached = [], np.ones(len(levels[0].starts), bool)
    for level, is_split in zip(levels, reversed(split_masks), strict=True):
        leaf_masks.append(is_reached & ~is_split)
        is_reached = (is_reached & is_split)[level.split_firings > 0].repeat(2)
    pieces = _Pieces(*map(np.concatenate, zip(*levels, strict=True)))
    leaves = np.flatnonzero(np.concatenate(leaf_masks))
    leaves = leaves[pieces.starts[leaves].argsort()]
    return _Pieces(*(values[leaves] for values in pieces))


@jit_kernel
def _compute_weights(
    ranges: np.ndarray, max_error: float, angle_noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's inverse squared angular tolerance, and each firing's bits due to noise.

    The tolerance includes the noise, which no curve can follow. A firing without returns costs 0.
    """
    weights, noise_costs = np.empty(ranges.shape), np.zeros(ranges.shape[1])
    for laser in range(len(ranges)):
        for firing in range(ranges.shape[1]):
            squared_range = ranges[laser, firing] ** 2
            noise_variance = squared_range * angle_noise**2 + COORDINATE_NOISE**2
            inverse_tolerance = (squared_range > 0) / (max_error**2 + 4 * noise_variance)
            weights[laser, firing] = squared_range * inverse_tolerance
            noise_costs[firing] += 2 * BITS_PER_SQUARED_ERROR * noise_variance * inverse_tolerance
    return weights, noise_costs


@_jit_summing_loop
def _sum_normal_equations(
    angles: np.ndarray, weights: np.ndarray, start: int, length: int, workspace: _Workspace
) -> None:
    """Fill the basis and each laser's system for the error of its prediction, in radians."""
    basis, samples, moments = workspace.basis, workspace.samples, workspace.moments
    fill_chebyshev_basis(basis, length)
    for laser in range(len(weights)):
        row_weights, system = weights[laser, start:], workspace.equations.lasers[laser]
        azimuths, elevations = angles[0, laser, start:], angles[1, laser, start:]
        for index in range(length):
            samples[0, index] = row_weights[index] * azimuths[index]
            samples[1, index] = row_weights[index] * elevations[index]
        for degree in range(TERM_COUNT):
            upper_degree = degree + TERM_COUNT - 1
            moment = upper_moment = azimuth_sum = elevation_sum = 0.0
            for index in range(length):
                moment += row_weights[index] * basis[degree, index]
                upper_moment += row_weights[index] * basis[upper_degree, index]
                azimuth_sum += samples[0, index] * basis[degree, index]
                elevation_sum += samples[1, index] * basis[degree, index]
            moments[degree], moments[upper_degree] = moment, upper_moment
            system[TERM_COUNT, degree], system[TERM_COUNT + 1, degree] = azimuth_sum, elevation_sum
        for row in range(TERM_COUNT):  # a product of two polynomials is the mean of two others
            for column in range(TERM_COUNT):
                system[row, column] = (moments[row + column] + moments[abs(row - column)]) / 2
        for axis in range(2):
            for row in range(TERM_COUNT):
                coefficient = workspace.prediction[laser, axis, row]
                for column in range(TERM_COUNT if coefficient else 0):
                    system[TERM_COUNT + axis, column] -= coefficient * system[row, column]


@jit_helper
def _scale_normal_equations(systems: np.ndarray, default_exponent: int) -> tuple[int, float]:
    """Convert `systems` to coefficient units, without the azimuth's full turns.

    Return the unit's exponent, and those turns in radians.
    """
    total_weight = azimuth_sum = 0.0
    for laser in range(len(systems)):
        total_weight += systems[laser, 0, 0]
        azimuth_sum += systems[laser, TERM_COUNT, 0]
    if total_weight == 0:
        return default_exponent, 0.0
    full_turns = TAU * np.rint(azimuth_sum / (total_weight * TAU))
    # This unit balances a coefficient's bits against those that its rounding error costs.
    squared_unit = 17 * len(systems) / (BITS_PER_SQUARED_ERROR * total_weight)
    exponent = min(max(round(-math.log2(squared_unit) / 2), 0), MAX_EXPONENT)
    unit = 1 / (1 << exponent)
    for laser in range(len(systems)):
        for column in range(TERM_COUNT):
            systems[laser, TERM_COUNT, column] -= full_turns * systems[laser, 0, column]
        for row in range(TERM_COUNT + 2):
            for column in range(TERM_COUNT):
                systems[laser, row, column] *= unit * unit if row < TERM_COUNT else unit
    return exponent, full_turns


@_jit_summing_loop
def _estimate_residual_bits(
    angles: np.ndarray, weights: np.ndarray, start: int, length: int, workspace: _Workspace
) -> float:
    """Return the bits that the errors of `prediction` cost. A large one costs its logarithm."""
    errors, bit_cost = workspace.samples, 0.0
    workspace.firing_errors.fill(0.0)
    for laser in range(len(weights)):
        for axis in range(2):
            row_angles = angles[axis, laser, start:]
            for index in range(length):
                errors[axis, index] = row_angles[index]
            for degree in range(TERM_COUNT):
                coefficient = workspace.prediction[laser, axis, degree]
                for index in range(length if coefficient else 0):
                    errors[axis, index] -= coefficient * workspace.basis[degree, index]
        row_weights, product = weights[laser, start:], 1.0
        for index in range(length):
            squared_error = row_weights[index] * (errors[0, index] ** 2 + errors[1, index] ** 2)
            errors[2, index] = 1 + min(squared_error, 1e8)
            workspace.firing_errors[index] += squared_error
        for index in range(length):
            product *= errors[2, index]
            if product > 1e290:
                bit_cost, product = bit_cost + math.log(product), 1.0
        bit_cost += math.log(product)
    return BITS_PER_SQUARED_ERROR * bit_cost


@jit_loop
def _select_split(noise_costs: np.ndarray, errors: np.ndarray, start: int, end: int) -> int:
    """Return a firing near the middle that follows a gap, or that has a large error.

    Firings are miscounted in gaps, and a kink or a jump has the largest `errors`.
    """
    best_firing, best_score, gap, previous_error = (start + end) // 2, 0.0, 1, 0.0
    for firing in range(start + 1, end):
        if not noise_costs[firing]:
            gap += 1
            continue
        error = errors[firing - start] if end - start <= len(errors) else 0.0
        score = gap * min(firing - start, end - firing) * math.sqrt(2 + error + previous_error)
        if score > best_score:
            best_firing, best_score = firing, score
        gap, previous_error = 1, error
    return best_firing


@jit_loop
def _fit_pieces(
    angles: np.ndarray,
    weights: np.ndarray,
    noise_costs: np.ndarray,
    workspace: _Workspace,
    pieces: _Pieces,
    is_periodic: bool,
) -> None:
    """Fill the arrays of `pieces` from their starts and ends."""
    equations, prediction, exponent = workspace.equations, workspace.prediction, 0
    for piece, start in enumerate(pieces.starts):
        end = pieces.ends[piece]
        length, excess_cost, pieces.bit_costs[piece] = end - start, np.inf, np.inf
        if not (is_periodic and piece and length == start - pieces.starts[piece - 1]):
            prediction.fill(0.0)
        if length <= _MAX_LENGTH:
            _sum_normal_equations(angles, weights, start, length, workspace)
            exponent, full_turns = _scale_normal_equations(equations.lasers, exponent)
            pieces.exponents[piece] = exponent
            coefficient_cost = quantise_components(
                equations, pieces.coefficients[piece], is_periodic
            )
            unit = 1 / (1 << exponent)
            for laser, series in enumerate(equations.laser_series):
                for degree in range(TERM_COUNT):
                    prediction[laser, 0, degree] += series[0, degree] * unit
                    prediction[laser, 1, degree] += series[1, degree] * unit
                prediction[laser, 0, 0] += full_turns
            residual_cost = _estimate_residual_bits(angles, weights, start, length, workspace)
            pieces.bit_costs[piece] = _PIECE_BITS + coefficient_cost + residual_cost
            excess_cost = residual_cost - noise_costs[start:end].sum() - coefficient_cost / 4
        pieces.excess_costs[piece] = excess_cost
        if length >= _MIN_SPLIT_LENGTH and excess_cost > _MIN_SPLIT_GAIN:
            pieces.split_firings[piece] = _select_split(
                noise_costs, workspace.firing_errors, start, end
            )
