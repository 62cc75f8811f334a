"""Searches a sample of a cloud for the calibration with the highest tracking likelihood."""

from typing import NamedTuple

import numpy as np

from octattention_ros.sensors.curves.directions import ReturnDirections, compute_directions
from octattention_ros.sensors.curves.firing_tracker import FiringTrack, track_firings
from octattention_ros.sensors.curves.laser_array import (
    LaserArray,
    find_complete_array,
    list_filtered_arrays,
)
from octattention_ros.sensors.curves.origin_fit import find_moved_origin, search_origin
from octattention_ros.sensors.curves.packet_order import restore_packet_order

MAX_MISMATCH_RATE = 0.035  # restarts and outliers per return
_MAX_ORDERED_MISMATCH_RATE = 0.007  # above which the packets may be interleaved
_MIN_SAMPLE_RETURN_COUNT = 128
_SAMPLE_BLOCK_COUNT = 12
_SAMPLE_BLOCK_SIZE = 720  # points; a multiple of the usual laser counts, so blocks stay in phase
# Nats per return that justify more lasers, a permutation, and a change of a noise parameter.
_MIN_CANDIDATE_GAIN, _MIN_PERMUTATION_GAIN, _MIN_PARAMETER_GAIN = 0.2, 0.7, 0.03
_NOISE_PARAMETER_NAMES = (
    "deviation_error",
    "slope_error",
    "slope_frequency",
    "deviation_frequency",
    "angular_frequency",  # the only one that applies to a single laser
)
_MAX_OCTAVE_COUNT = 2
_MIN_SPEED = 2e-4  # radians per firing. A distant cloud, such as a map, has nearly one direction
_MAX_SPINNING_SPEED = 0.015  # 420 firings per revolution; the Mid-360 has 270
_MAX_PANORAMIC_SLOPE = 0.7  # the fraction of the speed that is in elevation
_MIN_RETURN_RANGE = 1e-3  # metres
_NEGLIGIBLE_MISMATCH_RATE = 0.002  # the sample's blocks cause most of that


class CurveCalibration(NamedTuple):
    """What the next sweep of the same scanner reuses."""

    laser_array: LaserArray
    origin: np.ndarray  # (3,) the sensor's position in the cloud's frame, in metres
    mismatch_rate: float  # restarts and outliers per return, in the sweep that was searched
    has_invalid_points: bool
    is_interleaved: bool  # whether its packets are; see `packet_order`


class _Candidate(NamedTuple):
    array: LaserArray
    directions: ReturnDirections  # in firing order
    track: FiringTrack
    is_interleaved: bool


def mask_returns(xyz: np.ndarray, valid_mask: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return `valid_mask` without the missing returns that a transform has moved to `origin`."""
    if not origin.any():
        return valid_mask
    return valid_mask & (np.abs(xyz - origin[:, None]).max(axis=0) > _MIN_RETURN_RANGE)


def has_missing_returns(return_mask: np.ndarray) -> bool:
    """Some tools append a zero point to a cloud without missing returns, so a few do not count."""
    return len(return_mask) - int(np.count_nonzero(return_mask)) > 2


def search_calibration(xyz: np.ndarray, valid_mask: np.ndarray) -> CurveCalibration | None:
    """Return the calibration of the (3, n) `xyz`, or None if no candidate explains a sample."""
    sample = _select_sample(len(valid_mask))
    sample_xyz, sample_mask = xyz.take(sample, axis=1), valid_mask[sample]
    if np.count_nonzero(sample_mask) < _MIN_SAMPLE_RETURN_COUNT:
        return None

    def calibrate_from(origin: np.ndarray) -> CurveCalibration | None:
        indices = np.flatnonzero(mask_returns(sample_xyz, sample_mask, origin))
        if len(indices) < _MIN_SAMPLE_RETURN_COUNT:
            return None
        directions = compute_directions(sample_xyz, indices, origin)
        has_invalid_points = has_missing_returns(mask_returns(xyz, valid_mask, origin))
        if has_invalid_points and (array := find_complete_array(directions, len(sample))):
            calibration = CurveCalibration(array, origin, 0.0, has_invalid_points, False)
            return calibration if _is_curve_scanner(directions, array) else None
        candidate = _search_filtered_cloud(directions)
        if not candidate or (rate := candidate.track.mismatch_rate) > MAX_MISMATCH_RATE:
            return None
        array, is_interleaved = candidate.array, candidate.is_interleaved
        return CurveCalibration(array, origin, rate, has_invalid_points, is_interleaved)

    if (origin := find_moved_origin(sample_xyz, sample_mask)) is not None:
        return calibrate_from(origin)
    best = calibrate_from(np.zeros(3))
    laser_count = len(best.laser_array.laser_ranks) if best else None
    origin = search_origin(sample_xyz.compress(sample_mask, axis=1), laser_count)
    translated = None if origin is None else calibrate_from(origin)
    if not (best and translated):
        return best or translated
    # From a wrong origin on a surface, the lasers look like one, or like many close ones.
    array, new_array = best.laser_array, translated.laser_array
    is_same_array = len(new_array.laser_ranks) == laser_count and (
        new_array.laser_spacing >= array.laser_spacing / 2
    )
    # From a wrong origin, several firings can also pass for one firing of a larger array.
    new_count = len(new_array.laser_ranks)
    is_subarray = 1 < new_count < len(array.laser_ranks) and len(array.laser_ranks) % new_count == 0
    is_as_smooth = translated.mismatch_rate < best.mismatch_rate + _NEGLIGIBLE_MISMATCH_RATE
    return translated if (is_same_array or is_subarray) and is_as_smooth else best


def _is_curve_scanner(directions: ReturnDirections, array: LaserArray) -> bool:
    """Return False for a distant cloud, and for a spinning sensor, which has a cheaper model."""
    angles = directions.angles[::16]
    azimuths = angles.real[np.abs(angles.imag) < np.pi / 6]
    sector_counts = np.bincount((azimuths * (4 / np.pi) // 1).astype(np.int64) % 8)
    if np.count_nonzero(sector_counts > 0.02 * len(angles)) <= 4:
        return array.speed >= _MIN_SPEED
    is_level = array.vertical_speed < _MAX_PANORAMIC_SLOPE * array.speed
    # Lasers with one direction are consecutive firings of a single laser.
    firing_count = len(array.laser_ranks) if array.laser_spacing < array.speed / 2 else 1
    return is_level and array.speed > _MAX_SPINNING_SPEED * firing_count


def _select_sample(point_count: int) -> np.ndarray:
    """Return the indices of evenly spread blocks of consecutive points."""
    block_count = point_count // _SAMPLE_BLOCK_SIZE
    if block_count <= _SAMPLE_BLOCK_COUNT:
        return np.arange(point_count)
    blocks = (2 * np.arange(_SAMPLE_BLOCK_COUNT) + 1) * block_count // (2 * _SAMPLE_BLOCK_COUNT)
    return (blocks[:, None] * _SAMPLE_BLOCK_SIZE + np.arange(_SAMPLE_BLOCK_SIZE)).ravel()


def _track_candidate(
    directions: ReturnDirections, array: LaserArray, is_interleaved: bool
) -> _Candidate:
    ordered = restore_packet_order(directions, array) if is_interleaved else directions
    return _Candidate(array, ordered, track_firings(ordered, array), is_interleaved)


def _select_candidate(
    directions: ReturnDirections, arrays: list[LaserArray], is_interleaved: bool
) -> _Candidate | None:
    """Return the most likely of `arrays`, with a preference for earlier ones."""
    best, min_likelihood = None, -np.inf
    for array in arrays:
        candidate = _track_candidate(directions, array, is_interleaved)
        if candidate.track.mean_log_likelihood > min_likelihood:
            best = candidate
            min_likelihood = candidate.track.mean_log_likelihood + _MIN_CANDIDATE_GAIN
    return best


def _search_filtered_cloud(directions: ReturnDirections) -> _Candidate | None:
    """Search a cloud whose missing returns were removed, and whose packets may be interleaved."""
    arrays = list_filtered_arrays(directions)
    if not (arrays and _is_curve_scanner(directions, arrays[0])):
        return None
    best = _select_candidate(directions, arrays, is_interleaved=False)
    if best and best.track.mismatch_rate > _MAX_ORDERED_MISMATCH_RATE:
        min_likelihood = best.track.mean_log_likelihood + _MIN_PERMUTATION_GAIN
        interleaved = _select_candidate(directions, arrays, is_interleaved=True)
        if interleaved and interleaved.track.mean_log_likelihood > min_likelihood:
            best = interleaved
    if not best or best.track.mismatch_rate > 1.5 * MAX_MISMATCH_RATE:
        return None
    best = _optimise_noise_parameters(best)
    if best.is_interleaved:  # better parameters separate the packets better, and vice versa
        best = _optimise_noise_parameters(_track_candidate(directions, best.array, True))
    return best


def _optimise_noise_parameters(candidate: _Candidate) -> _Candidate:
    """Double or halve each noise parameter of the array while that raises the likelihood."""
    for name in _NOISE_PARAMETER_NAMES[-1 if len(candidate.array.laser_ranks) == 1 else 0 :]:
        if (initial := candidate).track.mismatch_rate < _NEGLIGIBLE_MISMATCH_RATE:
            break
        for factor in (2.0, 0.5):
            for _ in range(_MAX_OCTAVE_COUNT):
                array = candidate.array._replace(**{name: factor * getattr(candidate.array, name)})
                track = track_firings(candidate.directions, array)
                gain = track.mean_log_likelihood - candidate.track.mean_log_likelihood
                if gain < _MIN_PARAMETER_GAIN:
                    break
                candidate = candidate._replace(array=array, track=track)
            if candidate is not initial:
                break
    return candidate
