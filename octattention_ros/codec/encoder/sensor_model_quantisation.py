"""Quantises a fitted sensor model to as few bits as the error bound allows."""

import math

import numpy as np

from octattention_ros.codec.entropy.delta_coding import encode_deltas
from octattention_ros.codec.range_image.parameters import (
    POSE_DTYPE,
    DecodedCalibration,
    RangeImageParameters,
)
from octattention_ros.sensors.spinning.grid_assignment import SensorFit
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile, find_common_step

_MAX_OFFSET = 1000.0  # metres


def quantise_sensor_model(
    fit: SensorFit,
    row_parities: np.ndarray,
    error_bound: float,
    rms_range: float,
    max_azimuth_unit: float = 0.0,
) -> tuple[RangeImageParameters, DecodedCalibration]:
    """Return the parameters for `fit`, without range step and companding, and how they decode.

    The units are a small fraction of `error_bound` at the distance `rms_range`, both in metres.
    A `max_azimuth_unit` above 0, in radians, replaces that rule for the columns.
    """
    model, max_angle_error = fit.sensor_model, error_bound / rms_range
    angle_unit = max(min(max_angle_error, 0.01) / 40, 1e-9)
    length_unit = max(min(error_bound, 0.1) / 40, 1e-9)
    max_azimuth_unit = max_azimuth_unit or max(max_angle_error / 4, 1e-9)
    first_azimuth, azimuth_unit = _fit_azimuth_grid(model.azimuth, max_azimuth_unit)
    multiples = (
        model.elevation / angle_unit,
        np.clip(model.vertical_offset, -_MAX_OFFSET, _MAX_OFFSET) / length_unit,
        np.clip(model.horizontal_offset, -_MAX_OFFSET, _MAX_OFFSET) / length_unit,
        model.azimuth_offset / angle_unit,
        (model.azimuth - first_azimuth) / azimuth_unit,
        fit.grid.start_columns,
        row_parities,
    )
    lists = [np.rint(values).astype(np.int64) for values in multiples]
    row_count, column_count = fit.grid.point_indices.shape
    parameters = RangeImageParameters(
        row_count=row_count,
        column_count=column_count,
        range_step=0.0,
        companding_threshold=0.0,
        angle_unit=angle_unit,
        length_unit=length_unit,
        first_azimuth=first_azimuth,
        azimuth_unit=azimuth_unit,
        pose=np.array((model.pose[0], model.pose[1:]), POSE_DTYPE).tobytes().rstrip(b"\0"),
        azimuth_offset_affects_time=model.azimuth_offset_affects_time,
        ring_major=fit.grid.ring_major,
        calibration=encode_deltas(*lists),
    )
    return parameters, parameters.dequantise_sensor_model(lists)


def _fit_azimuth_grid(azimuths: np.ndarray, max_unit: float) -> tuple[float, float]:
    """Return the origin and the unit, in radians, of a grid for the (columns,) `azimuths`.

    That is the sensor's angular grid if it has one, and otherwise a grid whose unit is at most
    `max_unit` and divides the mean column step.
    """
    steps = np.abs(np.diff(azimuths))
    steps = steps[steps > max_unit / 8]
    if len(steps) < 8:
        return float(azimuths[0]), max_unit
    if unit := find_common_step(steps, min(max_unit / 2, 1e-4)):
        multiples = np.cumsum(np.rint(np.diff(azimuths, prepend=azimuths[0]) / unit))
        deviations = multiples - multiples.mean()
        unit = float((deviations * azimuths).sum() / max(np.square(deviations).sum(), 1))
        residuals = azimuths - multiples * unit
        origin, tolerance = estimate_quantile(residuals, 0.5), max_unit / 2
        if unit > tolerance and estimate_quantile(np.abs(residuals - origin), 0.97) < tolerance:
            return origin, unit
    mean_step = float(steps[steps < 1.5 * estimate_quantile(steps, 0.5)].mean())
    return float(azimuths[0]), mean_step / math.ceil(mean_step / max_unit)
