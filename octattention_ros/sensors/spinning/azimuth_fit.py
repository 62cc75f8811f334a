"""The azimuth model, for steps 4 and 5 of the fit.

A return's azimuth = column azimuth + azimuth offset + horizontal offset / radius, where both
offsets belong to its row.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import TAU
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.cone_fit import NOISE_FLOOR
from octattention_ros.sensors.spinning.pose_refinement import Residuals, compute_radii
from octattention_ros.sensors.spinning.robust_statistics import (
    compute_cauchy_weights,
    compute_group_means,
    compute_line_residuals,
    compute_weighted_dot,
    estimate_quantile,
    fit_lines,
    subsample_indices,
    wrap_angles,
)

_RIDGE = 1e-5
_MAX_SOLVER_ITERATIONS = 12
_NEGLIGIBLE_ANGLE = 1e-9  # radians
_UNWRAP_BLOCK_COUNT = 48
_MIN_SAMPLES_PER_ROW = 12
_MAX_WEIGHT_RADIUS = 20.0  # metres: a return's weight grows with its radius up to this


class CellIndices(NamedTuple):
    """The row and column of each return."""

    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]

    def take(self, indices: np.ndarray) -> "CellIndices":
        """Return the cells of the returns `indices`."""
        return CellIndices(self.rows[indices], self.columns[indices], self.shape)


class AzimuthFit(NamedTuple):
    """The azimuth of each column and the offsets of each row."""

    columns: np.ndarray  # (columns,), NaN where there is no return
    offsets: np.ndarray  # (2, rows): azimuth offsets and horizontal offsets


def compute_azimuths_near(sensor_xyz: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the (n,) azimuths of `sensor_xyz`, each unwrapped to within π of `reference`."""
    return compute_unwrapped_arctan(np.ascontiguousarray(sensor_xyz), reference)


@partial(jit_kernel, fastmath={"contract"})
def compute_unwrapped_arctan(sensor_xyz: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Evaluate arctan2 to 10⁻⁸ radians by a series that, unlike libm, vectorises on any CPU."""
    x, y, azimuths = sensor_xyz[0], sensor_xyz[1], np.empty(len(reference))
    for index in range(len(azimuths)):
        small, large = min(abs(x[index]), abs(y[index])), max(abs(x[index]), abs(y[index])) + 1e-300
        is_above_pi_8 = small > 0.4142 * large
        ratio = (small - large * is_above_pi_8) / (large + small * is_above_pi_8)
        square, series = ratio * ratio, 0.0
        for term in range(8, -1, -1):
            series = 1 / (2 * term + 1) - square * series
        angle = ratio * series + is_above_pi_8 * (TAU / 8)
        angle = TAU / 4 - angle if abs(y[index]) > abs(x[index]) else angle
        angle = math.copysign(TAU / 2 - angle if x[index] < 0 else angle, y[index])
        azimuths[index] = angle - TAU * np.rint((angle - reference[index]) * (1 / TAU))
    return azimuths


def sample_columns(cells: CellIndices, sample_count: int) -> np.ndarray:
    """Return the indices of about `sample_count` returns: entire columns that cover every row."""
    is_column_selected = np.zeros(cells.shape[1], bool)
    is_column_selected[
        subsample_indices(
            len(is_column_selected), len(is_column_selected) * sample_count // len(cells.rows) + 16
        )
    ] = True
    return _sample_all_rows(*cells, is_column_selected)


@jit_kernel
def _sample_all_rows(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], is_column_selected: np.ndarray
) -> np.ndarray:
    """Select more columns for rows with too few samples; return the selected returns' indices."""
    row_sizes, sample_counts = np.zeros(shape[0], np.int64), np.zeros(shape[0], np.int64)
    for point_index in range(len(rows)):
        row_sizes[np.uint32(rows[point_index])] += 1
        sample_counts[np.uint32(rows[point_index])] += is_column_selected[
            np.uint32(columns[point_index])
        ]
    is_sampled, visit_counts = np.empty(len(rows), np.bool_), np.zeros(shape[0], np.int64)
    for point_index in range(len(rows) * (sample_counts < _MIN_SAMPLES_PER_ROW).any()):
        row = np.uint32(rows[point_index])
        if sample_counts[row] < _MIN_SAMPLES_PER_ROW:
            is_column_selected[columns[point_index]] |= (
                visit_counts[row] % (row_sizes[row] // _MIN_SAMPLES_PER_ROW + 1) == 0
            )
            visit_counts[row] += 1
    for point_index in range(len(rows)):
        is_sampled[point_index] = is_column_selected[np.uint32(columns[point_index])]
    return np.flatnonzero(is_sampled)


def estimate_column_azimuths(
    cells: CellIndices,
    azimuths: np.ndarray,
    sensor_xyz: np.ndarray,
    offsets: np.ndarray,
    sample_residuals: Residuals,
) -> np.ndarray:
    """Return the (columns,) azimuths for fixed `offsets`, interpolating empty columns.

    `sample_residuals` sets the scale of the robust weights.
    """
    residual_scale = max(2 * estimate_quantile(np.abs(sample_residuals.values), 0.5), NOISE_FLOOR)
    inverse_radii = 1 / compute_radii(sensor_xyz)
    corrected_azimuths = compute_line_residuals(cells.rows, inverse_radii, azimuths, offsets)
    return average_column_azimuths(cells, corrected_azimuths, inverse_radii, residual_scale, 2)


def average_column_azimuths(
    cells: CellIndices,
    corrected_azimuths: np.ndarray,
    inverse_radii: np.ndarray,
    residual_scale: float,
    iteration_count: int,
    initial_azimuths: np.ndarray | None = None,
) -> np.ndarray:
    """Return each column's Cauchy-weighted mean of the (n,) `corrected_azimuths`.

    `residual_scale` is in metres. Empty columns are interpolated.
    """
    column_azimuths = initial_azimuths
    if column_azimuths is None:
        weights = 1 / np.maximum(inverse_radii, 1 / _MAX_WEIGHT_RADIUS)
        column_azimuths = compute_group_means(
            cells.columns, cells.shape[1], corrected_azimuths, weights
        )
    for _ in range(iteration_count):
        column_azimuths = _reweight_column_azimuths(
            cells.columns, corrected_azimuths, inverse_radii, column_azimuths, residual_scale
        )
    filled_columns = np.flatnonzero(np.isfinite(column_azimuths))
    if len(filled_columns) in (0, len(column_azimuths)):
        return column_azimuths
    return np.interp(
        np.arange(len(column_azimuths)), filled_columns, column_azimuths[filled_columns]
    )


@jit_kernel
def _reweight_column_azimuths(
    columns: np.ndarray,
    azimuths: np.ndarray,
    inverse_radii: np.ndarray,
    column_azimuths: np.ndarray,
    residual_scale: float,
) -> np.ndarray:
    """Return `column_azimuths` after one reweighted least-squares step; NaN for an empty column."""
    sums = np.zeros((len(column_azimuths), 2))
    for index in range(len(columns)):
        column, inverse_radius = np.uint32(columns[index]), inverse_radii[index]
        residual = azimuths[index] - column_azimuths[column]
        weight = min(_MAX_WEIGHT_RADIUS * inverse_radius, 1.0) ** 2 / (
            (residual_scale * inverse_radius) ** 2 + residual * residual
        )
        sums[column, 0] += weight * residual
        sums[column, 1] += weight
    updated_azimuths = np.empty(len(sums))
    for column_index in range(len(sums)):
        update = sums[column_index, 0] / sums[column_index, 1]
        updated_azimuths[column_index] = column_azimuths[column_index] + update
    return updated_azimuths


def unwrap_azimuths(sensor_xyz: np.ndarray, firing_indices: np.ndarray) -> np.ndarray:
    """Return (n,) azimuths that are continuous along `firing_indices`, the points' time order.

    If the azimuths do not follow that order, return them wrapped to -π..π.
    """
    blocks = (firing_indices * (_UNWRAP_BLOCK_COUNT / (firing_indices.max() + 1))).astype(np.int64)
    sample_indices = subsample_indices(len(blocks), 8192)
    x, y = (
        np.bincount(blocks[sample_indices], values[sample_indices], _UNWRAP_BLOCK_COUNT)
        for values in sensor_xyz[:2]
    )
    filled_blocks = np.flatnonzero(np.bincount(blocks[sample_indices]))
    block_azimuths = np.arctan2(y, x)[filled_blocks]
    # A large backward step is a forward rotation across a gap in the returns.
    steps = wrap_angles(np.diff(block_azimuths))
    direction = np.sign(np.sign(steps).sum()) or 1.0
    steps += direction * TAU * (direction * steps < -TAU / 8)
    reference = np.interp(
        np.arange(_UNWRAP_BLOCK_COUNT), filled_blocks, np.cumsum([block_azimuths[0], *steps])
    ).take(blocks)
    azimuths = compute_azimuths_near(sensor_xyz, reference)
    is_shuffled = (
        estimate_quantile(np.abs(azimuths[sample_indices] - reference[sample_indices]), 0.5)
        > TAU / 16
    )
    return wrap_angles(azimuths) if is_shuffled else azimuths


def fit_azimuths(
    cells: CellIndices,
    azimuths: np.ndarray,
    sensor_xyz: np.ndarray,
    offsets: np.ndarray,
    iteration_count: int,
) -> tuple[AzimuthFit, Residuals]:
    """Fit row offsets and column azimuths by reweighted least squares, starting from `offsets`.

    The residuals are lateral distances in metres.
    """
    radii = compute_radii(sensor_xyz)
    inverse_radii, range_weights = 1 / radii, radii.clip(max=_MAX_WEIGHT_RADIUS) ** 2
    weights = np.sqrt(range_weights)  # limits the initial influence of distant outliers
    for _ in range(iteration_count):
        offsets = _solve_offsets(
            *cells, inverse_radii, azimuths, weights, offsets, _MAX_SOLVER_ITERATIONS
        )
        residuals = (
            _compute_azimuth_residuals(*cells, inverse_radii, azimuths, weights, offsets)[0] * radii
        )
        weights = compute_cauchy_weights(residuals, NOISE_FLOOR) * range_weights
    offsets[0] -= np.median(offsets[0])
    residuals, column_azimuths = _compute_azimuth_residuals(
        *cells, inverse_radii, azimuths, weights, offsets
    )

    def project_out_model(values: np.ndarray) -> np.ndarray:
        fitted_offsets = _solve_offsets(
            *cells, inverse_radii, values * inverse_radii, weights, 0 * offsets, 2
        )
        return (
            _compute_azimuth_residuals(
                *cells, inverse_radii, values * inverse_radii, weights, fitted_offsets
            )[0]
            * radii
        )

    gradient = np.array(
        [-sensor_xyz[1] * inverse_radii, sensor_xyz[0] * inverse_radii, np.zeros(len(radii))]
    )
    lateral = Residuals(residuals * radii, weights / range_weights, gradient, project_out_model)
    return AzimuthFit(column_azimuths, offsets), lateral


@jit_kernel
def _compute_azimuth_residuals(
    rows: np.ndarray,
    columns: np.ndarray,
    shape: tuple[int, int],
    inverse_radii: np.ndarray,
    azimuths: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) angular residuals and the (columns,) azimuths that minimise them."""
    residuals = compute_line_residuals(rows, inverse_radii, azimuths, offsets)
    column_azimuths = compute_group_means(columns, shape[1], residuals, weights)
    for point_index in range(len(residuals)):
        residuals[point_index] -= column_azimuths[np.uint32(columns[point_index])]
    return residuals, column_azimuths


@jit_kernel
def _solve_offsets(
    rows: np.ndarray,
    columns: np.ndarray,
    shape: tuple[int, int],
    inverse_radii: np.ndarray,
    azimuths: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    iteration_count: int,
) -> np.ndarray:
    """Solve for the (2, rows) offsets by preconditioned conjugate gradients.

    Alternating between row and column fits converges too slowly.
    """
    residuals = _compute_azimuth_residuals(
        rows, columns, shape, inverse_radii, azimuths, weights, offsets
    )[0]
    offsets, direction, previous_norm, max_norm = offsets.copy(), np.zeros(offsets.shape), 1.0, 0.0
    # Stop at rounding noise: further steps diverge in the null space shared by rows and columns.
    zeros, noise_floor = np.zeros(len(rows)), _NEGLIGIBLE_ANGLE**2 * weights.sum()
    for _ in range(iteration_count):
        gradient_step = fit_lines(rows, shape[0], inverse_radii, residuals, weights, _RIDGE)
        gradient_norm = -compute_weighted_dot(
            compute_line_residuals(rows, inverse_radii, zeros, gradient_step), residuals, weights
        )
        max_norm = max(max_norm, gradient_norm)
        if not gradient_norm > max(1e-9 * max_norm, noise_floor):
            break
        direction = gradient_step + direction * (gradient_norm / previous_norm)
        previous_norm = gradient_norm
        residual_change = _compute_azimuth_residuals(
            rows, columns, shape, inverse_radii, zeros, weights, direction
        )[0]
        step_length = gradient_norm / (
            compute_weighted_dot(residual_change, residual_change, weights) + 1e-6 * gradient_norm
        )
        offsets += step_length * direction
        residuals += step_length * residual_change
    return offsets
