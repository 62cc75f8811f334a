"""A Kalman filter of a laser array's angles.

Angles are complex: azimuth + i·elevation, in radians. Time is in firings. The state is the array's
position, velocity and acceleration, and then its slope and that slope's rate. The slope is the
error of the predicted offsets that is linear in the laser's rank, as from a rotation of the array.
Each laser also has a small deviation of its own, which is filtered independently.
"""

from typing import Any, NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper
from octattention_ros.sensors.curves.directions import COORDINATE_NOISE, ReturnDirections
from octattention_ros.sensors.curves.laser_array import LaserArray

_NOISE_DURATION = 20  # firings for which an unmodelled derivative keeps its sign
_STATE_SIZE = 5
_POSITION, _VELOCITY, _ACCELERATION, _SLOPE, _SLOPE_RATE = range(_STATE_SIZE)

STATE_FIELDS = [
    ("firing", "i8"),  # of the last return
    ("laser", "i8"),
    ("mean", "c16", (_STATE_SIZE,)),
    ("covariance", "f8", (_STATE_SIZE, _STATE_SIZE)),  # the same for both angles
]
DEVIATION_DTYPE = np.dtype([("mean", "c16"), ("variance", "f8"), ("firing", "i8")])


class Measurement(NamedTuple):
    angles: complex
    x: float  # of the unit vector
    y: float
    z: float
    variance: float


@jit_helper
def load_measurement(directions: ReturnDirections, array: LaserArray, index: int) -> Measurement:
    vectors, position = directions.unit_vectors, np.uint64(index)
    return Measurement(
        directions.angles[position],
        vectors[0, position],
        vectors[1, position],
        vectors[2, position],
        array.angle_noise**2 + (COORDINATE_NOISE / directions.ranges[position]) ** 2,
    )


@jit_helper
def _compute_dot(left: complex, right: complex) -> float:
    return left.real * right.real + left.imag * right.imag


@jit_helper
def _scale_angles(angles: complex, factor: float) -> complex:
    return complex(angles.real * factor, angles.imag * factor)


@jit_helper
def _remove_offset(array: LaserArray, measurement: Measurement, laser: int) -> complex:
    """Return the angles of the array if `measurement` is from `laser`."""
    weights, row = array.offset_weights, np.uint64(laser)
    offset = weights[row, 0] + _scale_angles(weights[row, 1], measurement.x)
    offset += _scale_angles(weights[row, 2], measurement.y)
    return measurement.angles - offset - _scale_angles(weights[row, 3], measurement.z)


@jit_helper
def compute_interval(array: LaserArray, state: Any, firing: int, laser: int) -> float:
    """Return the time in firings from the last return of `state`."""
    return firing - state.firing + array.laser_delay * (laser - state.laser)


@jit_helper
def _get_lever(array: LaserArray, laser: int) -> float:
    """Return the factor of the slope in the angles of `laser`."""
    return array.laser_ranks[np.uint64(laser)] - (len(array.laser_ranks) - 1) / 2


@jit_helper
def _compute_noise_densities(array: LaserArray) -> tuple[float, float]:
    """Return those of the array's jerk and of the slope's acceleration."""
    return (
        _NOISE_DURATION * (array.speed * array.angular_frequency**2) ** 2,
        _NOISE_DURATION * (array.slope_error * array.slope_frequency**2) ** 2,
    )


@jit_helper
def _predict_deviation_variance(array: LaserArray, deviation: Any, firing: int) -> float:
    drift = min((firing - deviation.firing) * array.deviation_frequency, 1.0)
    drift *= array.deviation_error
    return deviation.variance + drift * drift


@jit_helper
def compute_innovation(
    array: LaserArray, state: Any, deviation: Any, measurement: Measurement, firing: int, laser: int
) -> tuple[float, float]:
    """Return the squared error of `measurement` in the given slot, and its variance on one axis."""
    time, lever = compute_interval(array, state, firing, laser), _get_lever(array, laser)
    error = _remove_offset(array, measurement, laser) - deviation.mean
    weights = 1.0, time, time * time / 2, lever, lever * time
    jerk_density, slope_density = _compute_noise_densities(array)
    variance = time**3 * (
        jerk_density * time * time * (1 / 20) + slope_density * lever**2 * (1 / 3)
    )
    for row in range(_STATE_SIZE):
        error -= _scale_angles(state.mean[row], weights[row])
        product = state.covariance[row, row] * weights[row]
        for column in range(row):
            product += 2 * weights[column] * state.covariance[row, column]
        variance += product * weights[row]
    variance = max(variance, 0.0) + measurement.variance
    variance += _predict_deviation_variance(array, deviation, firing)
    return _compute_dot(error, error), variance


@jit_helper
def compute_squared_jump(
    array: LaserArray, state: Any, measurement: Measurement, laser: int
) -> float:
    """Return the squared angle that the array has moved if `measurement` is from `laser`."""
    jump = _remove_offset(array, measurement, laser) - state.mean[_POSITION]
    return _compute_dot(jump, jump)


@jit_helper
def project_firing(
    array: LaserArray,
    state: Any,
    deviation: Any,
    measurement: Measurement,
    laser: int,
    max_gap: int,
) -> int:
    """Return the firing, up to `max_gap` ahead, at which `laser` is nearest to `measurement`."""
    displacement = _remove_offset(array, measurement, laser) - deviation.mean
    displacement -= state.mean[_POSITION] + _scale_angles(
        state.mean[_SLOPE], _get_lever(array, laser)
    )
    time = 0.0
    for _ in range(2):
        velocity = state.mean[_VELOCITY] + _scale_angles(state.mean[_ACCELERATION], time / 2)
        time = _compute_dot(displacement, velocity) / (_compute_dot(velocity, velocity) + 1e-18)
        time = min(max(time, 0.0), max_gap)
    return state.firing + int(time - array.laser_delay * (laser - state.laser) + 0.5)


@jit_helper
def restart_filter(
    array: LaserArray, state: Any, deviations: np.ndarray, measurement: Measurement
) -> None:
    """Initialise `state` and the (lasers,) `deviations`. Its slot is that of `measurement`."""
    covariance, lever = state.covariance, _get_lever(array, state.laser)
    for row in range(_STATE_SIZE):
        state.mean[row] = 0
        for column in range(_STATE_SIZE):
            covariance[row, column] = 0
    state.mean[_POSITION] = _remove_offset(array, measurement, state.laser)
    covariance[_POSITION, _POSITION] = measurement.variance + (lever * array.slope_error) ** 2
    covariance[_VELOCITY, _VELOCITY] = array.speed**2
    covariance[_ACCELERATION, _ACCELERATION] = (array.speed * array.angular_frequency) ** 2
    covariance[_SLOPE, _SLOPE] = array.slope_error**2
    covariance[_SLOPE, _POSITION] = covariance[_POSITION, _SLOPE] = -lever * array.slope_error**2
    covariance[_SLOPE_RATE, _SLOPE_RATE] = (array.slope_error * array.slope_frequency) ** 2
    for laser in range(len(array.offset_weights)):
        deviation = deviations[laser]
        deviation.mean, deviation.firing = 0, state.firing
        deviation.variance = array.deviation_error**2 * (laser != state.laser)


@jit_helper
def _advance_state(array: LaserArray, state: Any, time: float) -> None:
    mean, covariance, half_square = state.mean, state.covariance, time * time / 2
    mean[_POSITION] += _scale_angles(mean[_VELOCITY], time)
    mean[_POSITION] += _scale_angles(mean[_ACCELERATION], half_square)
    mean[_VELOCITY] += _scale_angles(mean[_ACCELERATION], time)
    mean[_SLOPE] += _scale_angles(mean[_SLOPE_RATE], time)
    for index in range(_STATE_SIZE):
        covariance[_POSITION, index] += (
            time * covariance[_VELOCITY, index] + half_square * covariance[_ACCELERATION, index]
        )
        covariance[_VELOCITY, index] += time * covariance[_ACCELERATION, index]
        covariance[_SLOPE, index] += time * covariance[_SLOPE_RATE, index]
    for index in range(_STATE_SIZE):
        covariance[index, _POSITION] += (
            time * covariance[index, _VELOCITY] + half_square * covariance[index, _ACCELERATION]
        )
        covariance[index, _VELOCITY] += time * covariance[index, _ACCELERATION]
        covariance[index, _SLOPE] += time * covariance[index, _SLOPE_RATE]
    # The process noise: one impulse in the middle of the interval, in the lower triangle.
    jerk_density, slope_density = _compute_noise_densities(array)
    impulse = half_square / 4, time / 2, 1.0, time / 2, 1.0
    for row in range(_STATE_SIZE):
        for column in range(0 if row < _SLOPE else _SLOPE, row + 1):
            density = jerk_density if row < _SLOPE else slope_density
            covariance[row, column] += density * time * impulse[row] * impulse[column]


@jit_helper
def update_filter(
    array: LaserArray, state: Any, deviation: Any, measurement: Measurement, time: float
) -> None:
    """Advance `state` by `time` firings, and correct it and its laser's `deviation`."""
    if time:  # lasers may fire simultaneously
        _advance_state(array, state, time)
    mean, covariance, lever = state.mean, state.covariance, _get_lever(array, state.laser)
    # The covariance of the state and the measurement.
    products = (
        covariance[_POSITION, _POSITION] + lever * covariance[_SLOPE, _POSITION],
        covariance[_VELOCITY, _POSITION] + lever * covariance[_SLOPE, _VELOCITY],
        covariance[_ACCELERATION, _POSITION] + lever * covariance[_SLOPE, _ACCELERATION],
        covariance[_SLOPE, _POSITION] + lever * covariance[_SLOPE, _SLOPE],
        covariance[_SLOPE_RATE, _POSITION] + lever * covariance[_SLOPE_RATE, _SLOPE],
    )
    deviation_variance = _predict_deviation_variance(array, deviation, state.firing)
    state_variance = max(products[_POSITION] + lever * products[_SLOPE], 0.0)
    gain = 1 / (state_variance + deviation_variance + measurement.variance)
    error = _remove_offset(array, measurement, state.laser) - deviation.mean
    error -= mean[_POSITION] + _scale_angles(mean[_SLOPE], lever)
    for row in range(_STATE_SIZE):
        mean[row] += _scale_angles(error, products[row] * gain)
        for column in range(row + 1):
            covariance[row, column] -= products[row] * gain * products[column]
            covariance[column, row] = covariance[row, column]
    deviation.mean += _scale_angles(error, deviation_variance * gain)
    deviation.variance = deviation_variance * (1 - deviation_variance * gain)
    deviation.firing = state.firing
