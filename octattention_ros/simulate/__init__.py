"""A LiDAR simulator for the demo, the tests and training."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from octattention_ros.simulate.layouts import DRIVERS, apply_driver_layout
from octattention_ros.simulate.scene import generate_room, generate_street
from octattention_ros.simulate.sensors import (
    SWEEP_SECONDS,
    create_spinning_sensor,
    generate_random_sensor,
    simulate_sweep,
)

_VEHICLE_SPEED = 8.0  # m/s
_STREET_LENGTH = 40.0  # metres: the position wraps here, before the buildings end


def drive(
    driver: str = "ouster", beam_count: int = 64, firing_count: int = 1024, seed: int = 0
) -> Iterator[np.ndarray]:
    """Yield sweeps indefinitely from a vehicle in a street, in the layout `DRIVERS[driver]`."""
    rng = np.random.default_rng(seed)
    scene, sensor = generate_street(rng), create_spinning_sensor(beam_count, firing_count)
    for sweep_index in itertools.count():
        position = (sweep_index * _VEHICLE_SPEED * SWEEP_SECONDS % _STREET_LENGTH, 0.0, 1.8)
        yield apply_driver_layout(
            simulate_sweep(scene, sensor, rng, position, _VEHICLE_SPEED), DRIVERS[driver]
        )


def generate_random_cloud(rng: np.random.Generator) -> np.ndarray:
    """Return an organised x, y, z cloud of a random scene, from a random sensor."""
    sensor = generate_random_sensor(rng)
    if rng.random() < 0.2:
        sweep = simulate_sweep(generate_room(rng), sensor, rng, (0.0, 0.0, rng.uniform(0.4, 1.6)))
    else:
        position = (0.0, 0.0, rng.uniform(1.2, 2.3))
        sweep = simulate_sweep(
            generate_street(rng), sensor, rng, position, speed=rng.uniform(0, 15)
        )
    layout = replace(DRIVERS["ouster_xyz"], ring_major=not sensor.has_scan_curves)
    return apply_driver_layout(sweep, layout)
