"""A Kalman filter that predicts one component of a sensor model's error along a row.

The error is an offset plus a slope times the range. That covers a wrong ray origin, a wrong angle
and a wrong range step; process noise lets both drift, as in a deskewed sweep.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper, jit_kernel

_INITIAL_OFFSET_VARIANCE, _INITIAL_SLOPE_VARIANCE = 2.0**-18, 2.0**-28
_MIN_NOISE, _OUTLIER_RATIO = 2.0**-62, 9.0
# Rows of (noise range, drift, adaptation rate), which a stream selects by index. The noise is
# proportional to the range above the noise range, in metres.
FILTER_CONFIGURATIONS = np.array(
    list(itertools.product((0.5, 256.0), (2.0**-24, 2.0**-12, 2.0**-6, 1.0), (2.0**-4, 2.0**-7)))
)
_SAMPLE_RUN_COUNT, _SAMPLE_RUN_LENGTH = 6, 512


class FilterState(NamedTuple):
    offset: float
    slope: float
    offset_variance: float
    covariance: float
    slope_variance: float
    noise: float  # variance of the measurements, per square metre of range


@jit_helper
def create_filter_state(noise: float) -> FilterState:
    """Return the state at the start of a row."""
    return FilterState(0.0, 0.0, _INITIAL_OFFSET_VARIANCE, 0.0, _INITIAL_SLOPE_VARIANCE, noise)


@jit_helper
def load_filter_state(states: np.ndarray, index: int) -> FilterState:
    """Return row `index` of the (filters, 6) `states`."""
    row = states[index]
    return FilterState(row[0], row[1], row[2], row[3], row[4], row[5])


@jit_helper
def store_filter_state(states: np.ndarray, index: int, state: FilterState) -> None:
    """Write `state` to row `index` of the (filters, 6) `states`."""
    row = states[index]
    row[0], row[1], row[2], row[3], row[4], row[5] = state


@jit_helper
def predict_error(
    state: FilterState, configuration: np.ndarray, distance: float
) -> tuple[float, float]:
    """Return the mean and the variance, without rounding, of the error at the range `distance`."""
    offset_gain = state.offset_variance + state.covariance * distance
    slope_gain = state.covariance + state.slope_variance * distance
    scale = distance * distance + configuration[0] * configuration[0]
    variance = abs(offset_gain + slope_gain * distance) + state.noise * scale
    return state.offset + state.slope * distance, variance


@jit_helper
def update_filter(
    state: FilterState,
    configuration: np.ndarray,
    distance: float,
    rounding_variance: float,
    error: float,
) -> FilterState:
    """Return the state after observing `error`. An outlier has a bounded influence."""
    noise_range, drift, rate = configuration[0], configuration[1], configuration[2]
    mean, variance = predict_error(state, configuration, distance)
    innovation, weight = error - mean, 1 / (variance + rounding_variance)
    ratio = innovation * innovation * weight
    if ratio > _OUTLIER_RATIO:
        weight, ratio = weight * math.sqrt(_OUTLIER_RATIO / ratio), _OUTLIER_RATIO
    offset_gain = state.offset_variance + state.covariance * distance
    slope_gain = state.covariance + state.slope_variance * distance
    scale = distance * distance + noise_range * noise_range
    min_noise = rounding_variance / (256 * scale) + _MIN_NOISE
    noise = max(state.noise * (1 + rate * (ratio - 1)), min_noise)
    offset_drift = noise * drift * (noise_range * noise_range)
    return FilterState(
        state.offset + offset_gain * weight * innovation,
        state.slope + slope_gain * weight * innovation,
        state.offset_variance - offset_gain * weight * offset_gain + offset_drift,
        state.covariance - offset_gain * weight * slope_gain,
        state.slope_variance - slope_gain * weight * slope_gain + noise * drift,
        noise,
    )


def select_filter(
    rows: np.ndarray, ranges: np.ndarray, rounding_variances: np.ndarray, errors: np.ndarray
) -> tuple[int, int]:
    """Return the index of the cheapest configuration for (n,) `errors`, and log₂ of its noise."""
    indices = np.arange(min(len(errors), _SAMPLE_RUN_COUNT * _SAMPLE_RUN_LENGTH))
    indices += indices // _SAMPLE_RUN_LENGTH * ((len(errors) - len(indices)) // _SAMPLE_RUN_COUNT)
    rows, ranges, errors = rows[indices], ranges[indices], errors[indices]
    rounding_variances = rounding_variances[indices]
    squared_steps = np.square(np.diff(errors, prepend=0.0))
    noise_ranges, inverse = np.unique(FILTER_CONFIGURATIONS[:, 0], return_inverse=True)
    noises = np.median(squared_steps / (ranges**2 + noise_ranges[:, None] ** 2), axis=1)
    noises = np.nan_to_num(noises).clip(_MIN_NOISE, 1)[inverse]
    index = _estimate_costs(rows, ranges, rounding_variances, errors, noises).argmin()
    return int(index), math.floor(math.log2(noises[index]))


@jit_kernel
def _estimate_costs(
    rows: np.ndarray,
    ranges: np.ndarray,
    rounding_variances: np.ndarray,
    errors: np.ndarray,
    noises: np.ndarray,
) -> np.ndarray:
    """Return each configuration's cost under a Student's t distribution, from its `noises`."""
    costs = np.zeros(len(noises))
    for candidate in range(len(noises)):
        state = create_filter_state(noises[candidate])
        configuration = FILTER_CONFIGURATIONS[candidate]
        for index in range(len(errors)):
            if index and rows[index] != rows[index - 1]:
                state = create_filter_state(state.noise)
            mean, variance = predict_error(state, configuration, ranges[index])
            variance += rounding_variances[index]
            tail = 1 + (errors[index] - mean) ** 2 / (4 * variance)
            costs[candidate] += math.log(variance * tail**6)
            state = update_filter(
                state, configuration, ranges[index], rounding_variances[index], errors[index]
            )
    return costs
