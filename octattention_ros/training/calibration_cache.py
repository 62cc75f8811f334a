"""Sensor models and range images of training clouds, cached by file."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.codec.encoder.range_image_quantisation import compute_cell_ranges
from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.sensors.spinning.estimator import FIT_TOLERANCE, fit_sensor_model
from octattention_ros.training.sources import CLOUD_CACHE_SIZE, read_training_cloud

_MAX_FIT_COST_BITS = 1.5


class CalibratedRanges(NamedTuple):
    """A fitted sensor model and the unquantised range along each of its rays."""

    sensor_model: SpinningSensorModel
    ranges: np.ndarray  # (rows, columns) metres; NaN for no return


def calibrate_cloud(points: np.ndarray) -> CalibratedRanges | None:
    """Fit a spinning sensor model to the structured array `points`. Return None if none fits."""
    xyz = extract_coordinates(points)
    fit = fit_sensor_model(points, xyz, compute_valid_mask(xyz), FIT_TOLERANCE, None)
    if not fit or fit.calibration.fit_cost_bits > _MAX_FIT_COST_BITS:
        return None
    return CalibratedRanges(fit.sensor_model, compute_cell_ranges(fit, xyz))


@functools.lru_cache(CLOUD_CACHE_SIZE)
def calibrate_file(path: Path) -> CalibratedRanges | None:
    """Return the cached `calibrate_cloud` result of the file `path`. Do not modify it."""
    return calibrate_cloud(read_training_cloud(path))
