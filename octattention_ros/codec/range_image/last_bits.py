"""The last bits of a range image, at a `max_error` of 0: azimuth steps, then the exact coordinates.

Many drivers round each return's azimuth to a fixed unit. An azimuth step is the number of those
units between a return and the ray of its cell.
"""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    MAX_INTEGER_DECISIONS,
    code_signed,
    create_probability_table,
)
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.lossless.coordinate_residuals import (
    RayPrediction,
    decode_coordinate_residuals,
    encode_coordinate_residuals,
)
from octattention_ros.codec.range_image.projection import unproject_ranges
from octattention_ros.codec.range_image.sensor_model import (
    SpinningSensorModel,
    transform_points_to_sensor_frame,
)
from octattention_ros.jit import jit_loop

AZIMUTH_STEP_UNIT = math.pi / 18000  # 0.01°
_SYNTAX = ListSyntax("range image last bits", azimuth_steps=bytes, coordinates=bytes)
_MAX_CONTEXT_SUM = 4


class QuantisedReturns(NamedTuple):
    """The points of a range image, row by row."""

    sensor_model: SpinningSensorModel
    range_step: float
    cells: np.ndarray  # (2, n) int32
    range_bins: np.ndarray  # (n,)


def encode_last_bits(
    returns: QuantisedReturns, azimuth_steps: np.ndarray | None, xyz: list[np.ndarray]
) -> bytes:
    """Encode the (n,) int32 `azimuth_steps` and the exact (n,) x, y and z of `returns`."""
    step_stream = b""
    if azimuth_steps is None:
        azimuth_steps = np.zeros(len(returns.range_bins), np.int32)
    elif azimuth_steps.any():
        coder = create_range_encoder(MAX_INTEGER_DECISIONS * len(azimuth_steps))
        _code_azimuth_steps(coder, returns, azimuth_steps)
        step_stream = b"\1" + finish_stream(coder)
    prediction, order = _predict_points(returns, azimuth_steps)
    coordinates = encode_coordinate_residuals(prediction, [values[order] for values in xyz])
    return _SYNTAX.serialise(azimuth_steps=step_stream, coordinates=coordinates)


@np.errstate(all="ignore")
def decode_last_bits(
    payload: bytes, returns: QuantisedReturns, dtype: np.dtype
) -> list[np.ndarray]:
    """Return the exact x, y and z in the types of `dtype`."""
    entries, azimuth_steps = _SYNTAX.parse(payload), np.zeros(len(returns.range_bins), np.int32)
    if entries.azimuth_steps:
        _code_azimuth_steps(create_range_decoder(entries.azimuth_steps[1:]), returns, azimuth_steps)
    prediction, order = _predict_points(returns, azimuth_steps)
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    xyz = decode_coordinate_residuals(entries.coordinates, prediction, dtype)
    return [values[positions] for values in xyz]


def apply_azimuth_steps(
    sensor_model: SpinningSensorModel, cells: np.ndarray, azimuth_steps: np.ndarray
) -> tuple[SpinningSensorModel, np.ndarray]:
    """Return a model and (2, n) cells in which each point with a step has its own column."""
    indices, azimuths = np.flatnonzero(azimuth_steps), sensor_model.azimuth
    step_azimuths = azimuths[cells[1, indices]] + azimuth_steps[indices] * AZIMUTH_STEP_UNIT
    cells = cells.copy()
    cells[1, indices] = np.arange(len(indices)) + len(azimuths)
    # The first and the last azimuth define the origin of time.
    azimuths = np.concatenate([azimuths, step_azimuths, azimuths[-1:]])
    return sensor_model._replace(azimuth=azimuths), cells


def _predict_points(
    returns: QuantisedReturns, azimuth_steps: np.ndarray
) -> tuple[RayPrediction, np.ndarray]:
    """Return the prediction, and the (n,) index into `returns` of each of its points.

    The points at range 0 trace the sensor's trajectory, so they form one last row, by column.
    """
    has_range = returns.range_bins > 0
    zero_indices, return_count = np.flatnonzero(~has_range), np.count_nonzero(has_range)
    zero_indices = zero_indices[np.argsort(returns.cells[1, zero_indices], kind="stable")]
    order = np.concatenate([np.flatnonzero(has_range), zero_indices])
    sensor_model, cells = apply_azimuth_steps(returns.sensor_model, returns.cells, azimuth_steps)
    cells, ranges = cells.take(order, axis=1), returns.range_bins[order] * returns.range_step
    cells[0, return_count:] = 0
    xyz = unproject_ranges(sensor_model, cells, ranges)
    directions = unproject_ranges(sensor_model, cells, ranges + 1) - xyz
    directions[:, return_count:], cells[0, return_count:] = [[1], [0], [0]], -1
    inverse_rotation, z_axis = (
        sensor_model.pose * [0, 0, 0, -1, -1, -1],
        np.array([[0.0], [0], [1]]),
    )
    axis = transform_points_to_sensor_frame(inverse_rotation, z_axis, np.zeros(1))[:, 0]
    return RayPrediction(xyz, directions, ranges, cells[0], axis), order


def _code_azimuth_steps(coder: RangeCoder, returns: QuantisedReturns, steps: np.ndarray) -> None:
    tables = create_probability_table(2 * _MAX_CONTEXT_SUM + 1, 3, INTEGER_CONTEXT_COUNT)
    column_history = np.zeros((len(returns.sensor_model.azimuth), 2), np.int64)
    _code_step_rows(coder, tables, returns.cells, column_history, steps)


@jit_loop
def _code_step_rows(
    coder: RangeCoder,
    tables: np.ndarray,
    cells: np.ndarray,
    column_history: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Encode or decode `steps` in place. Each row has new tables.

    A step depends on the row and on the rotation speed during the firing, which the sum and the
    last of the column's earlier steps indicate. The (columns, 2) `column_history` holds both.
    """
    initial_entry = tables[0, 0, 0]
    for index in range(len(steps)):
        if index and cells[0, index] != cells[0, index - 1]:
            tables[:] = initial_entry
        history = column_history[cells[1, index]]
        table = tables[history[0] + _MAX_CONTEXT_SUM, history[1] + 1]
        steps[index] = code_signed(coder, table, 0, steps[index])
        history[1] = min(max(steps[index], -1), 1)
        history[0] = min(max(history[0] + history[1], -_MAX_CONTEXT_SUM), _MAX_CONTEXT_SUM)
