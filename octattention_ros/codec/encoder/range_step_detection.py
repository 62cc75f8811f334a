"""Detects the step in which a sensor reports its ranges, for lossless coding."""

import numpy as np

from octattention_ros.sensors.spinning.robust_statistics import subsample_indices

_STEP_RESOLUTION = 0.00025  # metres
_STEP_MULTIPLES = np.arange(1, 81)
_MIN_DIFFERENCE, _MAX_DIFFERENCE = 0.03, 1.0  # metres; any step fits differences near 0
_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 1024, 64
_MIN_COHERENCE = 0.1


def detect_range_step(ranges: np.ndarray) -> float:
    """Return the step in metres of the (n,) `ranges`, listed along each row, or 0 if none.

    The ranges may have noise of a quarter of the step, and an offset that varies slowly.
    """
    indices = subsample_indices(max(len(ranges) - 8, 0), 8 * _SAMPLE_SIZE)
    differences = np.abs(ranges[indices + 8] - ranges[indices])
    differences = differences[(differences > _MIN_DIFFERENCE) & (differences < _MAX_DIFFERENCE)]
    if len(differences) < _MIN_SAMPLE_SIZE:
        return 0.0
    differences = differences[subsample_indices(len(differences), _SAMPLE_SIZE)]
    phases = differences * (2 * np.pi / _STEP_RESOLUTION / _STEP_MULTIPLES[:, None])
    coherences = np.cos(phases.astype(np.float32)).mean(axis=1)
    best = coherences.argmax()
    if coherences[best] < max(_MIN_COHERENCE, 3 / np.sqrt(len(differences))):
        return 0.0
    # Each divisor of the step is as coherent as the step itself.
    is_step = (_STEP_MULTIPLES % _STEP_MULTIPLES[best] == 0) | (coherences > 0.99)
    is_step &= coherences > 0.8 * coherences[best]
    return round(float(_STEP_MULTIPLES[is_step].max()) * _STEP_RESOLUTION, 6)
