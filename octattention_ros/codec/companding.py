"""A distance-dependent error bound, and the companding that meets it with a uniform quantiser.

Distances beyond a threshold are compressed approximately logarithmically. Both directions use only
basic arithmetic and square roots, which IEEE 754 makes bit-exact on all platforms.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_loop

_SQUARING_COUNT = 8
_EXPONENT = 1 << _SQUARING_COUNT


class ErrorBound(NamedTuple):
    """The bound `max_error · max(1, d / sharp_within)` on the error of a point at distance d."""

    max_error: float
    sharp_within: float = 0.0  # metres; 0 for a constant bound

    def compute_companding_threshold(self, offset: float = 0.0) -> float:
        """Return the threshold in metres for a sensor within `offset` of the origin; 0 for none."""
        is_companded = self.sharp_within and self.max_error
        return self.sharp_within + offset + 2 * self.max_error if is_companded else 0.0


def compute_distances(xyz: np.ndarray) -> np.ndarray:
    """Return the (n,) distances of (3, n) `xyz` from the origin."""
    with np.errstate(over="ignore"):
        return np.sqrt(xyz[0] * xyz[0] + xyz[1] * xyz[1] + xyz[2] * xyz[2])


def apply_companding(distances: np.ndarray, threshold: float) -> np.ndarray:
    """Compress the `distances` above `threshold`, in the same unit, unless that is 0."""
    return _transform_copy(compress_distances, distances, threshold)


def invert_companding(distances: np.ndarray, threshold: float) -> np.ndarray:
    """Expand companded `distances`: the inverse of `apply_companding`."""
    return _transform_copy(expand_distances, distances, threshold)


def _transform_copy(kernel: Callable, distances: np.ndarray, threshold: float) -> np.ndarray:
    if threshold:
        distances = np.array(distances, float, order="C")
        kernel(distances.reshape(-1), float(threshold))
    return distances


@jit_loop
def compress_distances(distances: np.ndarray, threshold: float) -> None:
    """`apply_companding` in place, on (n,) float64 `distances`."""
    for index in range(len(distances) if threshold else 0):
        ratio = distances[index] / threshold
        for _ in range(_SQUARING_COUNT):
            ratio = np.sqrt(ratio)
        if distances[index] > threshold:
            distances[index] = threshold + (ratio - 1) * (_EXPONENT * threshold)


@jit_loop
def expand_distances(distances: np.ndarray, threshold: float) -> None:
    """`invert_companding` in place, on (n,) float64 `distances`."""
    for index in range(len(distances) if threshold else 0):
        ratio = 1 + (distances[index] - threshold) / (_EXPONENT * threshold)
        for _ in range(_SQUARING_COUNT):
            ratio = ratio * ratio
        if distances[index] > threshold:
            distances[index] = threshold * ratio


def compand_radially(
    compand: Callable[[np.ndarray, float], np.ndarray], xyz: np.ndarray, threshold: float
) -> np.ndarray:
    """Scale (3, n) `xyz` so that their distances from the origin are mapped by `compand`."""
    if not threshold:
        return xyz
    distances = np.maximum(compute_distances(xyz), threshold)
    with np.errstate(invalid="ignore", over="ignore"):
        return xyz * (compand(distances, threshold) / distances)
