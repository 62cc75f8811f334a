"""Scores the rotation axis of a spinning sensor, which tells apart sensors with close origins.

Seen from the sensor, a laser moves perpendicular to the axis. An axis is scaled by the precision
with which that holds, so that it carries no evidence for a scanner that does not spin.
"""

import numpy as np

from octattention_ros.sensors.merged.ray_sampling import Rays
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile

_MAX_PRECISION = 50.0  # per radian
_OUTLIER_FRACTION = 0.3


def _compute_tangents(rays: Rays, origin: np.ndarray) -> np.ndarray:
    """Return the (3, runs, chords) unit vectors in which the lasers move, seen from `origin`."""
    offsets = rays.chord_points - origin.astype(np.float32)[:, None, None]
    radial_parts = (offsets * rays.chords).sum(axis=0) / (np.square(offsets).sum(axis=0) + 1e-9)
    tangents = rays.chords - radial_parts * offsets
    return tangents / np.sqrt(np.square(tangents).sum(axis=0) + 1e-12)


def estimate_scaled_axis(rays: Rays, origin: np.ndarray) -> np.ndarray:
    """Return the (3,) scaled axis of the sensor at `origin`."""
    tangents = _compute_tangents(rays, origin).reshape(3, -1)
    weights, precision = np.ones(tangents.shape[1]), 1.0
    for _ in range(4):
        axis = np.linalg.eigh((tangents * weights) @ tangents.T)[1][:, 0]
        errors = np.abs(axis @ tangents)
        precision = 1 / max(estimate_quantile(errors, 0.5), 1 / _MAX_PRECISION)
        weights = 1 / (1 + np.square(errors * precision)) ** 2
    return axis * precision


def score_axis(rays: Rays, origin: np.ndarray, scaled_axis: np.ndarray) -> np.ndarray:
    """Return the (runs,) log-likelihood ratios of `scaled_axis` against random tangents."""
    errors = np.tensordot(scaled_axis.astype(np.float32), _compute_tangents(rays, origin), 1)
    precision = float(np.linalg.norm(scaled_axis))
    densities = precision / np.arctan(precision) / (1 + errors * errors)
    return np.log(_OUTLIER_FRACTION + (1 - _OUTLIER_FRACTION) * densities).sum(axis=1)
