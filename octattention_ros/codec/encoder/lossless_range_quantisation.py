"""Recovers the integer ranges and azimuths from which a driver computed a sweep's coordinates.

Any result decodes exactly; the nearer it is to the driver's, the smaller the residuals are.
"""

import itertools
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.encoder.range_step_detection import detect_range_step
from octattention_ros.codec.encoder.sensor_model_quantisation import quantise_sensor_model
from octattention_ros.codec.range_image.image import MAX_RANGE_BIN
from octattention_ros.codec.range_image.last_bits import (
    AZIMUTH_STEP_UNIT,
    apply_azimuth_steps,
)
from octattention_ros.codec.range_image.parameters import DecodedCalibration, RangeImageParameters
from octattention_ros.codec.range_image.projection import compute_ray_coordinates
from octattention_ros.codec.range_image.sensor_model import TAU, SpinningSensorModel
from octattention_ros.sensors.spinning.grid_assignment import SensorFit
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile

_DEFAULT_RANGE_STEP = 0.005  # metres, for a sensor without a step
_ROW_ERROR, _TYPICAL_RANGE = 0.001, 20.0  # metres. The residual filters learn the rows' remainder
_MIN_AZIMUTH_UNIT = 2e-8  # radians
_MIN_GRID_COHERENCE = 0.4
_MAX_AZIMUTH_STEP = 255
_PHASE_WINDOW_RADIUS = 32  # points
_MAX_ZERO_RANGE = 0.05  # metres


class LosslessQuantisation(NamedTuple):
    parameters: RangeImageParameters
    calibration: DecodedCalibration
    range_bins: np.ndarray  # (n,) int32; -1 for a point that is out of range
    azimuth_steps: np.ndarray  # (n,) int32


class _PolarErrors(NamedTuple):
    """The (n,) positions of returns relative to their rays."""

    radii: np.ndarray  # metres from the rotation axis
    azimuths: np.ndarray  # radians from the ray's azimuth to the return's, seen from the axis
    noise: float  # metres: the median distance from the rows' cones

    def compute_ray_errors(self, horizontal_offsets: np.ndarray) -> np.ndarray:
        """Return the angles that turn rays with the (n,) `horizontal_offsets` to the returns."""
        return self.azimuths - np.arcsin((horizontal_offsets / self.radii).clip(-1, 1))


@np.errstate(all="ignore")
def quantise_losslessly(
    fit: SensorFit, row_parities: np.ndarray, cells: np.ndarray, xyz: np.ndarray
) -> LosslessQuantisation:
    """Quantise `fit`, and the (3, n) `xyz` of the returns in the (2, n) `cells`."""
    errors = _compute_polar_errors(fit.sensor_model, cells, xyz)
    aligned_model = _align_to_azimuth_grid(fit.sensor_model, cells, errors)
    ray_errors = errors.compute_ray_errors(fit.sensor_model.horizontal_offset[cells[0]])
    azimuth_unit = max(estimate_quantile(np.abs(ray_errors), 0.5), _MIN_AZIMUTH_UNIT)
    if aligned_model:
        fit, azimuth_unit = fit._replace(sensor_model=aligned_model), AZIMUTH_STEP_UNIT / 1024
    parameters, calibration = quantise_sensor_model(
        fit, row_parities, _ROW_ERROR, _TYPICAL_RANGE, min(azimuth_unit, 1e-4)
    )
    sensor_model, azimuth_steps = calibration.sensor_model, np.zeros(cells.shape[1], np.int32)
    if aligned_model:
        azimuth_steps = _quantise_azimuths(sensor_model, cells, xyz)
    ranges = compute_ray_coordinates(*apply_azimuth_steps(sensor_model, cells, azimuth_steps), xyz)[
        0
    ]
    if step := detect_range_step(ranges):
        range_bins = np.rint(ranges / step - _track_range_phase(cells[0], ranges, step))
    else:
        range_bins = np.rint(ranges / (step := _DEFAULT_RANGE_STEP))
    range_bins[np.abs(ranges) < _MAX_ZERO_RANGE] = 0
    range_bins[~((range_bins >= 0) & (range_bins <= MAX_RANGE_BIN))] = -1
    return LosslessQuantisation(
        parameters._replace(range_step=step),
        calibration,
        range_bins.astype(np.int32),
        azimuth_steps,
    )


def _compute_polar_errors(
    sensor_model: SpinningSensorModel, cells: np.ndarray, xyz: np.ndarray
) -> _PolarErrors:
    radial, lateral, vertical = compute_ray_coordinates(sensor_model, cells, xyz)
    rows, elevations = cells[0], sensor_model.elevation
    forward = radial * np.cos(elevations)[rows] - vertical * np.sin(elevations)[rows]
    lateral += sensor_model.horizontal_offset[rows]
    return _PolarErrors(
        np.sqrt(forward * forward + lateral * lateral).clip(1e-9),
        np.arctan2(lateral, forward),
        estimate_quantile(np.abs(vertical), 0.5),
    )


def _compute_phasors(turns: np.ndarray) -> np.ndarray:
    """Return the complex unit vectors at the angles `turns`, in revolutions."""
    angles = np.nan_to_num((turns - np.rint(turns)).astype(np.float32) * np.float32(TAU))
    return np.cos(angles) + 1j * np.sin(angles)


def _sum_rows(rows: np.ndarray, row_count: int, phasors: np.ndarray) -> np.ndarray:
    """Return the (row_count,) sums of `phasors` by their entry of `rows`."""
    return np.bincount(rows, phasors.real, row_count) + 1j * np.bincount(
        rows, phasors.imag, row_count
    )


def _align_to_azimuth_grid(
    sensor_model: SpinningSensorModel, cells: np.ndarray, errors: _PolarErrors
) -> SpinningSensorModel | None:
    """Return the model whose rays are on the returns' azimuth grid, or None without such a grid.

    The rounding of azimuths biases the fitted horizontal offsets, so each row also tries 0.
    """
    (rows, columns), row_count = cells, len(sensor_model.elevation)
    weights = errors.radii > _MAX_ZERO_RANGE
    candidates = np.array([sensor_model.horizontal_offset, np.zeros(row_count)])
    column_azimuths = sensor_model.azimuth[columns]
    turns = [
        (column_azimuths + errors.compute_ray_errors(offsets[rows])) / AZIMUTH_STEP_UNIT
        for offsets in candidates
    ]
    sums = np.array([_sum_rows(rows, row_count, _compute_phasors(row) * weights) for row in turns])
    choices = np.abs(sums[1]) >= np.abs(sums[0])
    sums = np.where(choices, sums[1], sums[0])
    if not np.abs(sums).sum() > _MIN_GRID_COHERENCE * np.count_nonzero(weights):
        return None

    # Alternately centre the rows and the columns on the integer azimuths of their returns.
    row_turns = np.angle(sums) / TAU
    return_turns = np.rint(np.where(choices[rows], turns[1], turns[0]) - row_turns[rows])
    column_turns, row_shifts = sensor_model.azimuth / AZIMUTH_STEP_UNIT, np.zeros(row_count)
    for indices, values in ((rows, row_shifts), (columns, column_turns)) * 2:
        deviations = np.nan_to_num(return_turns - column_turns[columns] - row_shifts[rows])
        inlier_weights = weights * (np.abs(deviations) < 4)
        counts = np.bincount(indices, inlier_weights, len(values)).clip(1)
        values += np.bincount(indices, deviations * inlier_weights, len(values)) / counts
        np.rint(values, out=values)
    return sensor_model._replace(
        horizontal_offset=np.where(choices, 0.0, sensor_model.horizontal_offset),
        azimuth_offset=sensor_model.azimuth_offset + (row_turns + row_shifts) * AZIMUTH_STEP_UNIT,
        azimuth=column_turns * AZIMUTH_STEP_UNIT,
    )


def _quantise_azimuths(
    sensor_model: SpinningSensorModel, cells: np.ndarray, xyz: np.ndarray
) -> np.ndarray:
    """Return the (n,) azimuth steps. Noise in the coordinates causes no step."""
    errors = _compute_polar_errors(sensor_model, cells, xyz)
    angles = errors.compute_ray_errors(sensor_model.horizontal_offset[cells[0]])
    steps = np.rint(angles / AZIMUTH_STEP_UNIT)
    is_significant = np.abs(angles) * errors.radii > 4 * errors.noise
    is_significant &= (np.abs(steps) <= _MAX_AZIMUTH_STEP) & (errors.radii > _MAX_ZERO_RANGE)
    return np.where(is_significant, steps, 0).astype(np.int32)


def _track_range_phase(rows: np.ndarray, ranges: np.ndarray, step: float) -> np.ndarray:
    """Return the (n,) offsets, in steps, of `ranges` from multiples of `step`.

    The offset is a moving circular mean, unwrapped along each row so that the residuals are
    continuous.
    """
    phasors = _compute_phasors(ranges / step) * (np.abs(ranges) >= _MAX_ZERO_RANGE)
    phases = np.empty(len(ranges))
    starts = np.flatnonzero(np.diff(rows, prepend=-1, append=-1))
    for start, end in itertools.pairwise(starts):
        sums = np.cumsum(phasors[start:end], dtype=complex)
        radius = _PHASE_WINDOW_RADIUS
        sums = np.concatenate([np.zeros(radius + 1), sums, np.full(radius, sums[-1])])
        means = sums[2 * radius + 1 :] - sums[: -2 * radius - 1] + 0.05 * sums[-1] / (end - start)
        turns = np.angle(means) / TAU
        turns[1:] -= np.cumsum(np.rint(np.diff(turns)))
        phases[start:end] = turns - np.rint(turns.mean())
    return phases
