"""The partitions of training clouds from sensors that do not spin, as the encoder builds them."""

import functools
from pathlib import Path

import numpy as np

from octattention_ros.cloud import Cloud
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.sensor_estimate import SensorEstimate
from octattention_ros.codec.encoder.sensor_estimators import SENSOR_ESTIMATE_TYPES, fit_sensors
from octattention_ros.codec.encoder.spinning_estimate import SpinningEstimate
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.settings import EncoderSettings
from octattention_ros.training.sources import CLOUD_CACHE_SIZE, read_training_cloud

_ESTIMATE_TYPES = [item for item in SENSOR_ESTIMATE_TYPES if item is not SpinningEstimate]


def _create_sweep(points: np.ndarray, max_error: float) -> SourceSweep:
    return SourceSweep.from_cloud(Cloud(points), EncoderSettings(max_error=max_error))


def build_sensor_partition(
    points: np.ndarray, max_error: float, previous: SensorEstimate | None = None
) -> SensorPartition | None:
    """Return the first partition of the structured array `points`, or None if no model fits."""
    sweep = _create_sweep(points, max_error)
    estimates = fit_sensors(sweep, _ESTIMATE_TYPES, previous)
    return next((part for item in estimates for part in item.build_partitions(sweep, None)), None)


@functools.lru_cache(CLOUD_CACHE_SIZE)
def _estimate_file(path: Path) -> SensorEstimate | None:
    sweep = _create_sweep(read_training_cloud(path), EncoderSettings.max_error)
    return next(iter(fit_sensors(sweep, _ESTIMATE_TYPES, None)), None)


def build_file_partition(path: Path, max_error: float) -> SensorPartition | None:
    """Return `build_sensor_partition` of the file `path`, whose search is cached."""
    if not (estimate := _estimate_file(path)):
        return None
    return build_sensor_partition(read_training_cloud(path), max_error, estimate)
