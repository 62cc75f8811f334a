"""Merged clouds: the sweeps of several sensors, concatenated in the vehicle's frame."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octattention_ros.simulate.layouts import DRIVERS, apply_driver_layout
from octattention_ros.simulate.scene import generate_street
from octattention_ros.simulate.sensors import SWEEP_SECONDS, SimulatedSensor, simulate_sweep


class SensorMount(NamedTuple):
    """A sensor and its pose in the vehicle's frame, whose origin is on the ground."""

    sensor: SimulatedSensor
    position: np.ndarray  # (3,) metres
    rotation: np.ndarray  # (3, 3)


def generate_random_mounts(
    sensors: Sequence[SimulatedSensor], rng: np.random.Generator, max_tilt: float = 0.3
) -> list[SensorMount]:
    """Place `sensors` around a roof, with any yaw and a pitch of up to `max_tilt` radians."""
    mounts = []
    for index, sensor in enumerate(sensors):
        bearing = 2 * np.pi * index / len(sensors)
        position = np.array([1 + np.cos(bearing), 0.7 * np.sin(bearing), rng.uniform(1.2, 2.2)])
        yaw, pitch = rng.uniform(-np.pi, np.pi), rng.uniform(-max_tilt, max_tilt)
        rotation = _create_rotation(yaw, (0, 1)) @ _create_rotation(pitch, (2, 0))
        mounts.append(SensorMount(sensor, position, rotation))
    return mounts


def _create_rotation(angle: float, axes: tuple[int, int]) -> np.ndarray:
    """Return the (3, 3) rotation by `angle` radians from the first of `axes` to the second."""
    rotation, cosine, sine = np.eye(3), np.cos(angle), np.sin(angle)
    rotation[np.ix_(axes, axes)] = [[cosine, -sine], [sine, cosine]]
    return rotation


def drive_merged(
    mounts: Sequence[SensorMount], driver: str = "velodyne_flat", speed: float = 8.0, seed: int = 0
) -> Iterator[np.ndarray]:
    """Yield merged clouds indefinitely from a street, with sweeps in the layout `DRIVERS[driver]`.

    Organised sweeps of equal width are stacked. Others are concatenated as flat arrays.
    """
    rng = np.random.default_rng(seed)
    scene, sensors = generate_street(rng), list(map(_transform_rays, mounts))
    for sweep_index in itertools.count():
        position = (sweep_index * speed * SWEEP_SECONDS, 0.0, 0.0)
        clouds = [
            apply_driver_layout(
                simulate_sweep(scene, sensor, rng, position, speed), DRIVERS[driver]
            )
            for sensor in sensors
        ]
        if len({cloud.shape[1:] for cloud in clouds}) > 1:
            clouds = [cloud.reshape(-1) for cloud in clouds]
        yield np.concatenate(clouds, dtype=clouds[0].dtype)


def _transform_rays(mount: SensorMount) -> SimulatedSensor:
    """Return the sensor of `mount` with its rays in the vehicle's frame."""
    x, y, z = np.moveaxis(mount.sensor.directions @ mount.rotation.T, -1, 0)
    return replace(
        mount.sensor,
        elevation=np.arctan2(z, np.hypot(x, y)),
        azimuth=np.arctan2(y, x),
        origins=mount.sensor.origins @ mount.rotation.T + mount.position,
    )
