"""Caches an encoder's decisions by sweep signature, so that they apply only to similar sweeps."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.encoder.geometry_mode_decision import GeometryModeSelector
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.rate_control import RateModel
from octattention_ros.sensors.spinning.estimator import MIN_RETURN_COUNT
from octattention_ros.sensors.spinning.initial_pose import find_return_pairs
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile, subsample_indices

_MAX_STATE_COUNT = 8
_MAX_POINT_COUNT_RATIO = 1.2
_MAX_SCALE_RATIO = 3.0
_SEGMENT_COUNT = 32  # of consecutive points, sampled for the angular statistics
_MIN_ANGLE = 1e-4  # radians; smaller angles count as equal
_SAMPLE_SIZE = 512


class Signature(NamedTuple):
    """Statistics of a sweep that are cheap to compute and stable over one sensor's stream."""

    layout: tuple[np.dtype, int]  # the point type and the number of array dimensions
    point_count: int  # valid points
    # Medians of the range, and of the angle and the elevation change between successive returns of
    # one laser. Shuffling, subsampling and noise change the last two. Empty for a small cloud.
    scales: tuple[float, ...]

    @classmethod
    def from_sweep(cls, sweep: SourceSweep) -> "Signature":
        point_count = sweep.valid_count
        scales = _measure_scales(sweep) if point_count >= MIN_RETURN_COUNT else ()
        return cls((sweep.points.dtype, sweep.cloud.points.ndim), point_count, scales)

    def is_similar(self, other: "Signature") -> bool:
        """Return whether the decisions for a sweep with this signature apply to `other`."""
        return (
            (self.layout, len(self.scales)) == (other.layout, len(other.scales))
            and _is_within_ratio(self.point_count, other.point_count, _MAX_POINT_COUNT_RATIO)
            and all(
                _is_within_ratio(scale, other_scale, _MAX_SCALE_RATIO)
                for scale, other_scale in zip(self.scales, other.scales, strict=True)
            )
        )


class SensorState(NamedTuple):
    signature: Signature  # of the sweep that created this state
    mode_selector: GeometryModeSelector
    rate_models: dict[bool, RateModel]  # of rate control, by whether the frame has a reference


class StateCache:
    """An LRU cache, so that an atypical cloud neither uses nor replaces the state of a stream."""

    def __init__(self) -> None:
        self._states: list[SensorState] = []  # the most recently used is first

    def discard_costs(self) -> None:
        for state in self._states:
            state.mode_selector.discard_costs()

    def select_state(self, sweep: SourceSweep) -> tuple[SensorState, bool]:
        """Return the state for `sweep`, and whether the previous sweep had the same state."""
        signature = Signature.from_sweep(sweep)
        for index, state in enumerate(self._states):
            if signature.is_similar(state.signature):
                self._states.insert(0, self._states.pop(index))
                return state, index == 0
        state = SensorState(signature, GeometryModeSelector(), {})
        self._states = [state, *self._states[: _MAX_STATE_COUNT - 1]]
        return state, False


def _is_within_ratio(first: float, second: float, max_ratio: float) -> bool:
    return max(first, second) <= max_ratio * min(first, second)


@np.errstate(all="ignore")
def _measure_scales(sweep: SourceSweep) -> tuple[float, ...]:
    """Return `Signature.scales`: one length in metres and two angles in radians."""
    valid_indices = np.flatnonzero(sweep.valid_mask)
    sample_indices = valid_indices[subsample_indices(len(valid_indices), _SAMPLE_SIZE)]
    ranges = np.linalg.norm(sweep.xyz.take(sample_indices, axis=1), axis=0)
    point_pairs = find_return_pairs(sweep.xyz, _SEGMENT_COUNT, valid_indices)
    paired_xyz = sweep.xyz.take(valid_indices[point_pairs.point_indices], axis=1)
    steps = point_pairs.compute_differences(
        np.nan_to_num(paired_xyz / np.linalg.norm(paired_xyz, axis=0))
    )
    angles = np.linalg.norm(steps, axis=0), np.abs(steps[2])
    median_angles = (max(estimate_quantile(values, 0.5), _MIN_ANGLE) for values in angles)
    return estimate_quantile(ranges, 0.5), *median_angles
