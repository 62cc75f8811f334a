"""The parameters of a range image, including its quantised sensor model, with their syntax."""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.delta_coding import decode_deltas
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.range_image.sensor_model import (
    MAX_CELLS_PER_POINT,
    MAX_ROW_COUNT,
    POSE_TERM_COUNT,
    SpinningSensorModel,
)

MAX_ANGLE = 1000.0  # radians
# Metres. Outside this range a range image gains nothing, and its arithmetic would overflow.
MIN_ERROR_BOUND, MAX_ERROR_BOUND = 1e-6, 100.0
POSE_DTYPE = np.dtype([("constant", "<f8", 6), ("motion", "<f4", (POSE_TERM_COUNT - 1, 6))])

_PARAMETERS_SYNTAX = ListSyntax(
    "range image parameters",
    row_count=int,
    column_count=int,
    range_step=float,
    companding_threshold=float,
    angle_unit=float,
    length_unit=float,
    first_azimuth=float,
    azimuth_unit=float,
    pose=bytes,
    azimuth_offset_affects_time=bool,
    ring_major=bool,
    calibration=bytes,
)


class DecodedCalibration(NamedTuple):
    sensor_model: SpinningSensorModel
    start_columns: np.ndarray  # (rows,) the column of each row's first point
    row_parities: np.ndarray  # (rows,) 1 for returns in even columns only, 2 for odd, else 0


class RangeImageParameters(NamedTuple):
    """Angles are in radians, and lengths in metres."""

    row_count: int
    column_count: int
    range_step: float
    companding_threshold: float  # 0 for no companding
    angle_unit: float  # of the rows' elevations and azimuth offsets
    length_unit: float  # of the rows' vertical and horizontal offsets
    first_azimuth: float
    azimuth_unit: float
    pose: bytes  # one `POSE_DTYPE` value, without trailing zero bytes
    azimuth_offset_affects_time: bool
    ring_major: bool  # whether the cloud lists its points row by row, not column by column
    # Delta-coded integers: elevations, vertical offsets, horizontal offsets, azimuth offsets,
    # azimuths, start columns and row parities.
    calibration: bytes

    def decode_sensor_model(self) -> DecodedCalibration:
        """Dequantise `calibration` and `pose`. Raise ValueError if the result is invalid."""
        row_count, column_count = self.row_count, self.column_count
        lengths = *[row_count] * 4, column_count, row_count, row_count
        return self.dequantise_sensor_model(decode_deltas(self.calibration, *lengths))

    @np.errstate(all="ignore")  # non-finite values are rejected below
    def dequantise_sensor_model(self, lists: list[np.ndarray]) -> DecodedCalibration:
        """`decode_sensor_model`, given the seven int64 `lists` that `calibration` holds."""
        elevation, vertical, horizontal, azimuth_offset, azimuth, start_columns, parities = lists
        column_count = self.column_count
        pose = np.frombuffer(self.pose.ljust(POSE_DTYPE.itemsize, b"\0"), POSE_DTYPE, 1)[0]
        sensor_model = SpinningSensorModel(
            elevation=elevation * self.angle_unit,
            vertical_offset=vertical * self.length_unit,
            horizontal_offset=horizontal * self.length_unit,
            azimuth_offset=azimuth_offset * self.angle_unit,
            azimuth=self.first_azimuth + azimuth * self.azimuth_unit,
            pose=np.concatenate([pose["constant"][None], pose["motion"]], dtype=float),
            azimuth_offset_affects_time=self.azimuth_offset_affects_time,
        )
        if message := diagnose_sensor_model(sensor_model):
            raise ValueError(message)
        if start_columns.min() < 0 or start_columns.max() >= column_count:
            row_index = np.argmax((start_columns < 0) | (start_columns >= column_count))
            raise ValueError(
                f"start_column must be in 0..{column_count - 1}, got {start_columns[row_index]}"
                f" in row {row_index}"
            )
        return DecodedCalibration(sensor_model, start_columns, parities % 3)

    def is_valid_for_point_count(self, point_count: int) -> bool:
        """Return whether the image size is within the limits for a cloud of `point_count`."""
        return (
            0 < self.row_count <= MAX_ROW_COUNT
            and 0 < self.row_count * self.column_count <= MAX_CELLS_PER_POINT * point_count
        )


def diagnose_sensor_model(sensor_model: SpinningSensorModel) -> str | None:
    """Return the reason why a frame cannot hold `sensor_model`, or None if it can."""
    all_values = np.concatenate([*sensor_model[:5], sensor_model.pose.ravel()])
    if np.abs(all_values).max() < MAX_ANGLE:
        return None
    for name, values in sensor_model._asdict().items():
        if not np.isfinite(values).all():
            return f"sensor model: {name} must be finite, got {values[~np.isfinite(values)][0]}"
    angles_by_name = {
        "elevation": sensor_model.elevation,
        "azimuth_offset": sensor_model.azimuth_offset,
        "azimuth": sensor_model.azimuth,
    }
    for name, angles in angles_by_name.items():
        if (magnitude := np.abs(angles).max()) >= MAX_ANGLE:
            return f"sensor model: |{name}| must be below {MAX_ANGLE} radians, got {magnitude}"
    return None


def serialise_range_image_parameters(parameters: RangeImageParameters) -> bytes:
    """Return the payload that stores `parameters`."""
    return _PARAMETERS_SYNTAX.serialise(
        row_count=parameters.row_count,
        column_count=parameters.column_count,
        range_step=parameters.range_step,
        companding_threshold=parameters.companding_threshold,
        angle_unit=parameters.angle_unit,
        length_unit=parameters.length_unit,
        first_azimuth=parameters.first_azimuth,
        azimuth_unit=parameters.azimuth_unit,
        pose=parameters.pose,
        azimuth_offset_affects_time=parameters.azimuth_offset_affects_time,
        ring_major=parameters.ring_major,
        calibration=parameters.calibration,
    )


def parse_range_image_parameters(payload: bytes, point_count: int) -> RangeImageParameters:
    """Return the parameters in `payload`. Raise ValueError if invalid for `point_count` points."""
    parameters = RangeImageParameters(**vars(_PARAMETERS_SYNTAX.parse(payload)))
    min_step, max_step = MIN_ERROR_BOUND / 2, 2 * MAX_ERROR_BOUND
    if not min_step < parameters.range_step < max_step:
        raise ValueError(
            f"range_step must be between {min_step} and {max_step} m, got {parameters.range_step}"
        )
    if not 0 <= (threshold := parameters.companding_threshold) < math.inf:
        raise ValueError(f"companding_threshold must be finite and at least 0, got {threshold}")
    if not parameters.is_valid_for_point_count(point_count):
        raise ValueError(
            f"a range image must have 1..{MAX_ROW_COUNT} rows and"
            f" 1..{MAX_CELLS_PER_POINT * point_count} cells for {point_count} points,"
            f" got {parameters.row_count} x {parameters.column_count}"
        )
    return parameters
