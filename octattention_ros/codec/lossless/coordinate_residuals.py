"""Codes exact coordinates given the points that a sensor model predicts, for any partition type.

A filter predicts the error along the ray and in both transverse directions. Together they give a
Gaussian for the point, from which x, y and z are coded, each conditioned on the earlier ones.
"""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import code_flag, create_probability_table
from octattention_ros.codec.entropy.range_coder import (
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.codec.float_quantisation import (
    apply_float_residual,
    detect_unit,
    encode_float_residual,
)
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.lossless.error_filter import (
    FILTER_CONFIGURATIONS,
    FilterState,
    create_filter_state,
    load_filter_state,
    predict_error,
    select_filter,
    store_filter_state,
    update_filter,
)
from octattention_ros.codec.lossless.value_coding import (
    MAX_VALUE_DECISIONS,
    NumberFormat,
    ValueCoder,
    code_value,
    compute_power_of_two,
    compute_spacing_exponent,
    create_value_coder,
)
from octattention_ros.codec.reconstruction import cast_values
from octattention_ros.jit import jit_helper, jit_kernel, jit_loop
from octattention_ros.settings import AXES

_SYNTAX = ListSyntax(
    "coordinate residuals",
    unit=float,  # metres
    divides=bool,  # whether to divide by 1 / unit, as parsing a decimal number does
    number_format=int,  # index into _NUMBER_FORMATS, of the coordinates in that unit
    filters=bytes,  # for each component, a configuration index and -log₂ of the initial noise
    stream=bytes,
    raw_bits=bytes,
    x=bytes,  # float residuals, for the values that are not in the number format
    y=bytes,
    z=bytes,
)
# Integers, float16, float32 and float64.
_NUMBER_FORMATS = tuple(map(NumberFormat._make, ((52, 0), (10, -24), (23, -149), (52, -900))))
_UNIT_SAMPLE_SIZE = 256
_OUTLIER_RATIO = 9.0
_STATE_SIZE = len(FilterState._fields)


class RayPrediction(NamedTuple):
    """Predicted points, listed along each row. Encoder and decoder must compute equal values."""

    xyz: np.ndarray  # (3, n) float64, before output rounding
    directions: np.ndarray  # (3, n) unit vectors of the rays
    ranges: np.ndarray  # (n,) metres
    rows: np.ndarray  # (n,) int32; the filters restart where this changes
    axis: np.ndarray  # (3,) the rotation axis, or the up vector of an image


class _Geometry(NamedTuple):
    """A `RayPrediction` as the coding loop reads it."""

    xyz: np.ndarray  # (3, n)
    ranges: np.ndarray
    rows: np.ndarray
    bases: np.ndarray  # (n, 3, 3) the radial, lateral and vertical unit vectors
    rounding_variances: np.ndarray  # (n, 3) along each of them


@np.errstate(all="ignore")
def encode_coordinate_residuals(prediction: RayPrediction, xyz: list[np.ndarray]) -> bytes:
    """Encode the finite (n,) x, y and z of `xyz` bit for bit. `n` must be at least 1."""
    coordinates = np.array(xyz, float)
    unit, format_index = _select_number_format(coordinates, xyz[0].dtype)
    geometry = _prepare_geometry(prediction, unit, format_index)
    errors = np.einsum("nca,an->cn", geometry.bases, coordinates - geometry.xyz)
    selections = [
        select_filter(geometry.rows, geometry.ranges, variances, component_errors)
        for variances, component_errors in zip(geometry.rounding_variances.T, errors, strict=True)
    ]
    filters = bytes(value for index, exponent in selections for value in (index, -exponent))
    values = coordinates if format_index else np.rint(coordinates / unit)
    coder = create_value_coder(
        create_range_encoder(2 * MAX_VALUE_DECISIONS * values.size),
        np.zeros(2 * values.size + 1, np.int64),
    )
    _code_coordinates(coder, geometry, unit, format_index, filters, values)
    divides = np.sum(values[0] / (1 / unit) == xyz[0]) > np.sum(values[0] * unit == xyz[0])
    values = values / (1 / unit) if divides else values * unit
    x, y, z = (
        encode_float_residual(original, cast_values(decoded, original.dtype))
        for original, decoded in zip(xyz, values, strict=True)
    )
    raw_words = coder.raw_words[: coder.raw_position[0] // 32 + 1]
    return _SYNTAX.serialise(
        unit=unit,
        divides=bool(divides),
        number_format=format_index,
        filters=filters,
        stream=finish_stream(coder.range_coder),
        raw_bits=raw_words.astype("<u4").tobytes().rstrip(b"\0"),
        x=x,
        y=y,
        z=z,
    )


@np.errstate(all="ignore")
def decode_coordinate_residuals(
    payload: bytes, prediction: RayPrediction, dtype: np.dtype
) -> list[np.ndarray]:
    """Return x, y and z in the types of `dtype`. Raise ValueError if `payload` is invalid."""
    entries = _SYNTAX.parse(payload)
    unit, format_index, filters = entries.unit, entries.number_format, entries.filters
    if not 0 < unit < math.inf:
        raise ValueError(f"coordinate residuals: unit must be finite and above 0, got {unit}")
    if not 0 <= format_index < len(_NUMBER_FORMATS):
        raise ValueError(f"coordinate residuals: number_format must be in 0..3, got {format_index}")
    if len(filters) != 6 or max(filters[::2]) >= len(FILTER_CONFIGURATIONS):
        raise ValueError(
            "coordinate residuals: filters must be 3 pairs with a configuration below"
            f" {len(FILTER_CONFIGURATIONS)}, got {list(filters[:8])}"
        )
    raw_bits = entries.raw_bits + bytes(4 + -len(entries.raw_bits) % 4)
    coder = create_value_coder(
        create_range_decoder(entries.stream), np.frombuffer(raw_bits, "<u4").astype(np.int64)
    )
    geometry = _prepare_geometry(prediction, unit, format_index)
    values = np.zeros(prediction.xyz.shape)
    _code_coordinates(coder, geometry, unit, format_index, filters, values)
    values = values / (1 / unit) if entries.divides else values * unit
    return [
        apply_float_residual(cast_values(decoded, dtype[axis]), getattr(entries, axis))
        for decoded, axis in zip(values, AXES, strict=True)
    ]


def _select_number_format(coordinates: np.ndarray, dtype: np.dtype) -> tuple[float, int]:
    """Return the unit and the index of the smallest number format for (3, n) `coordinates`."""
    if dtype.kind != "f":
        return 1.0, 0
    sample = coordinates[:, :: coordinates.shape[1] // _UNIT_SAMPLE_SIZE | 1].ravel()
    format_index, float_type = next(
        (index, float_type)
        for index, float_type in enumerate((np.float16, np.float32, np.float64), 1)
        if (sample.astype(float_type) == sample).mean() > 0.99
    )
    unit = detect_unit(sample.astype(float_type))
    return (unit, 0) if unit else (1.0, format_index)


def _prepare_geometry(prediction: RayPrediction, unit: float, format_index: int) -> _Geometry:
    xyz, directions, ranges, axis = (
        np.require(values, float, ["C", "W"])
        for values in (prediction.xyz, prediction.directions, prediction.ranges, prediction.axis)
    )
    bases, variances = _compute_bases(xyz, directions, axis, unit, _NUMBER_FORMATS[format_index])
    rows = np.require(prediction.rows, np.int32, ["C", "W"])
    return _Geometry(xyz, ranges, rows, bases, variances)


@jit_helper
def _compute_rounding_variance(number_format: NumberFormat, unit: float, value: float) -> float:
    spacing = unit * compute_power_of_two(compute_spacing_exponent(number_format, value))
    return spacing * spacing * (1 / 12)


@jit_helper
def _compute_cross_product(left: tuple, right: tuple) -> tuple[float, float, float]:
    (a, b, c), (x, y, z) = left, right
    return b * z - c * y, c * x - a * z, a * y - b * x


@jit_kernel
def _compute_bases(
    xyz: np.ndarray,
    directions: np.ndarray,
    axis: np.ndarray,
    unit: float,
    number_format: NumberFormat,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `bases` and `rounding_variances` of `_Geometry`."""
    bases, variances = np.empty((xyz.shape[1], 3, 3)), np.zeros((xyz.shape[1], 3))
    for index in range(len(bases)):
        radial = directions[0, index], directions[1, index], directions[2, index]
        x, y, z = _compute_cross_product((axis[0], axis[1], axis[2]), radial)
        length = math.sqrt(x * x + y * y + z * z)
        lateral = (x / length, y / length, z / length) if length > 1e-6 else (0.0, 1.0, 0.0)
        vertical = _compute_cross_product(radial, lateral)
        for coordinate in range(3):
            variance = _compute_rounding_variance(number_format, unit, xyz[coordinate, index])
            weights = radial[coordinate], lateral[coordinate], vertical[coordinate]
            for component in range(3):
                bases[index, component, coordinate] = weight = weights[component]
                variances[index, component] += weight * weight * variance
    return bases, variances


def _code_coordinates(
    coder: ValueCoder,
    geometry: _Geometry,
    unit: float,
    format_index: int,
    filters: bytes,
    values: np.ndarray,
) -> None:
    """Encode or decode, in place, the (3, n) `values`: the coordinates in multiples of `unit`."""
    states = np.zeros((3, _STATE_SIZE))
    states[:, -1] = [math.ldexp(1, -exponent) for exponent in filters[1::2]]
    workspace = _Workspace(
        FILTER_CONFIGURATIONS[list(filters[::2])],
        states,
        np.zeros((4, 3)),
        create_probability_table(2),
    )
    _code_points(coder, geometry, unit, _NUMBER_FORMATS[format_index], workspace, values)


class _Workspace(NamedTuple):
    configurations: np.ndarray  # (3, 3) of each component's filter
    states: np.ndarray  # (3, _STATE_SIZE)
    gaussian: np.ndarray  # (4, 3) the covariance of the point's error, then its mean
    repeat_table: np.ndarray


@jit_helper
def _predict_gaussian(geometry: _Geometry, workspace: _Workspace, index: int) -> None:
    """Set `workspace.gaussian` for the point `index`."""
    gaussian, basis = workspace.gaussian, geometry.bases[index]
    for row in range(4):
        for column in range(3):
            gaussian[row, column] = 0.0
    for component in range(3):
        mean, variance = predict_error(
            load_filter_state(workspace.states, component),
            workspace.configurations[component],
            geometry.ranges[index],
        )
        for row in range(3):
            gaussian[3, row] += mean * basis[component, row]
            for column in range(row, 3):
                gaussian[row, column] += variance * basis[component, row] * basis[component, column]


@jit_helper
def _condition_gaussian(
    gaussian: np.ndarray, axis: int, rounding_variance: float, error: float
) -> float:
    """Condition the later axes on the `error` of `axis`. Return its squared standard score."""
    innovation = error - gaussian[3, axis]
    weight = 1 / (abs(gaussian[axis, axis]) + rounding_variance)
    for row in range(axis + 1, 3):
        gain = gaussian[axis, row] * weight
        gaussian[3, row] += gain * innovation
        for column in range(row, 3):
            gaussian[row, column] -= gain * gaussian[axis, column]
    return innovation * innovation * weight


@jit_loop
def _code_points(
    coder: ValueCoder,
    geometry: _Geometry,
    unit: float,
    number_format: NumberFormat,
    workspace: _Workspace,
    values: np.ndarray,
) -> None:
    states, gaussian, xyz = workspace.states, workspace.gaussian, geometry.xyz
    inverse_unit, is_repeat = 1 / unit, False
    for index in range(values.shape[1]):
        if index == 0 or geometry.rows[index] != geometry.rows[index - 1]:
            for component in range(3):
                store_filter_state(states, component, create_filter_state(states[component, -1]))
        elif geometry.ranges[index] == 0:  # the missing returns of one firing coincide
            is_equal = True
            for axis in range(3):
                is_equal &= values[axis, index] == values[axis, index - 1]
            is_repeat = code_flag(coder.range_coder, workspace.repeat_table, is_repeat, is_equal)
            if is_repeat:
                for axis in range(3):
                    values[axis, index] = values[axis, index - 1]
                continue

        _predict_gaussian(geometry, workspace, index)
        variance_scale = inverse_unit * inverse_unit
        for axis in range(3):
            values[axis, index] = value = code_value(
                coder,
                number_format,
                (xyz[axis, index] + gaussian[3, axis]) * inverse_unit,
                gaussian[axis, axis] * variance_scale,
                values[axis, index],
            )
            rounding_variance = _compute_rounding_variance(number_format, unit, xyz[axis, index])
            error = value * unit - xyz[axis, index]
            ratio = _condition_gaussian(gaussian, axis, rounding_variance, error)
            if ratio > 4 * _OUTLIER_RATIO:  # an outlier in one axis is usually one in all
                variance_scale = ratio * (1 / _OUTLIER_RATIO) * (inverse_unit * inverse_unit)

        for component in range(3):
            error = 0.0
            for axis in range(3):
                weight = geometry.bases[index, component, axis]
                error += weight * (values[axis, index] * unit - xyz[axis, index])
            state = update_filter(
                load_filter_state(states, component),
                workspace.configurations[component],
                geometry.ranges[index],
                geometry.rounding_variances[index, component],
                error,
            )
            store_filter_state(states, component, state)
