"""Simulated sweeps of one scene from known poses, for training and benchmarks."""

from dataclasses import replace

import numpy as np

from octattention_ros.registration.poses import create_transform
from octattention_ros.simulate.scene import generate_room, generate_street
from octattention_ros.simulate.sensors import (
    SimulatedSensor,
    generate_random_sensor,
    simulate_sweep,
)

_ROOM_PROBABILITY = 0.15


def simulate_views(
    rng: np.random.Generator,
    view_count: int,
    span: float,
    sensor: SimulatedSensor | None = None,
    max_ray_count: int = 10**6,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (n, 3) points and the (4, 4) sensor pose at `view_count` positions over `span` metres.

    If `sensor` is None, a random sensor with at most about `max_ray_count` rays is used, and the
    scene may be a room instead of a street.
    """
    is_room = sensor is None and rng.random() < _ROOM_PROBABILITY
    scene, height = (
        (generate_room(rng), rng.uniform(0.4, 1.6))
        if is_room
        else (generate_street(rng), rng.uniform(1.2, 2.3))
    )
    sensor = sensor or _limit_ray_count(generate_random_sensor(rng), max_ray_count)
    views = []
    for x in np.linspace(-0.5, 0.5, view_count) * (min(span, 2) if is_room else span):
        position = (x, rng.uniform(-0.2, 0.2) * min(span, 5), height + rng.normal(0, 0.03))
        points = simulate_sweep(scene, _perturb_rays(sensor, rng), rng, position).xyz.reshape(-1, 3)
        views.append((points[np.isfinite(points[:, 0])], create_transform(translation=position)))
    return views


def _perturb_rays(sensor: SimulatedSensor, rng: np.random.Generator) -> SimulatedSensor:
    """Return `sensor` with a small random yaw and tilt of its rays. Its frame stays level."""
    azimuth = sensor.azimuth + rng.normal(0, 0.12)
    tilt = rng.normal(0, 0.015) * np.cos(azimuth + rng.uniform(0, np.pi))
    return replace(sensor, azimuth=azimuth, elevation=sensor.elevation + tilt)


def _limit_ray_count(sensor: SimulatedSensor, max_ray_count: int) -> SimulatedSensor:
    """Subsample the firings of `sensor` to about `max_ray_count` rays, as downsampling would."""
    firing_slice = np.s_[:, :: 1 + sensor.azimuth.size // max_ray_count]
    return replace(
        sensor,
        elevation=sensor.elevation[firing_slice],
        azimuth=sensor.azimuth[firing_slice],
        origins=sensor.origins[firing_slice],
    )
