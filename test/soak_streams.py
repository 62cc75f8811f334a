"""Simulated streams of every kind of sensor, for the soak test."""

import itertools
from dataclasses import replace

import numpy as np

from octattention_ros import simulate
from octattention_ros.cloud import pack_columns
from octattention_ros.codec.encoder.tile_encoding import count_tiles
from octattention_ros.codec.tiles import TILE_POINT_COUNT
from octattention_ros.simulate import cameras
from octattention_ros.simulate.layouts import DRIVERS, apply_driver_layout
from octattention_ros.simulate.merged import drive_merged, generate_random_mounts
from octattention_ros.simulate.scan_curves import SCAN_CURVE_GENERATORS
from octattention_ros.simulate.scene import generate_room, generate_street
from octattention_ros.simulate.sensors import (
    create_spinning_sensor,
    generate_curve_sensor,
    simulate_sweep,
)

_SWEEP_COUNT = 5
_MAP_POINT_COUNT = 12 * TILE_POINT_COUNT + 1


def create_spinning_stream(rng):
    driver, beam_count = rng.choice(list(DRIVERS)), rng.choice([8, 16, 32])
    sweeps = simulate.drive(driver, beam_count, 256, rng.integers(1000))
    return list(itertools.islice(sweeps, _SWEEP_COUNT))


def create_scan_curve_stream(rng):
    """Return Livox or MEMS sweeps, with or without their missing returns."""
    sensor = generate_curve_sensor(rng, rng.choice(list(SCAN_CURVE_GENERATORS)), 6000)
    scene, layout = generate_room(rng), DRIVERS["livox"]
    if rng.random() < 0.5:
        layout = replace(layout, no_return=None)
    return [
        apply_driver_layout(simulate_sweep(scene, sensor, rng, (0.05 * index, 0, 1.2)), layout)
        for index in range(_SWEEP_COUNT)
    ]


def create_camera_stream(rng):
    """Return colour clouds of a depth camera, organised or without their invalid pixels."""
    camera, scene = cameras.generate_random_camera(rng, 128), generate_room(rng)
    clouds = [cameras.simulate_depth_cloud(camera, rng, scene) for _ in range(_SWEEP_COUNT)]
    return clouds if rng.random() < 0.5 else list(map(cameras.remove_invalid_pixels, clouds))


def create_merged_stream(rng):
    sensors = [create_spinning_sensor(rng.choice([8, 16]), 400) for _ in range(rng.integers(2, 4))]
    driver = rng.choice(["velodyne_flat", "ouster", "nebula"])
    clouds = drive_merged(generate_random_mounts(sensors, rng), driver, seed=rng.integers(1000))
    return list(itertools.islice(clouds, _SWEEP_COUNT))


def create_map_stream(rng):
    is_tiled = rng.random() < 0.12
    return [create_tiled_map(rng) if is_tiled else cameras.simulate_elevation_grid(rng, (100, 100))]


def create_tiled_map(rng):
    """Return accumulated sweeps with enough points for tiles."""
    sweep = simulate_sweep(generate_street(rng), create_spinning_sensor(32, 512), rng)
    sweep_points = apply_driver_layout(sweep, DRIVERS["velodyne_flat"])
    names = "x", "y", "z", "intensity"
    points = np.resize(pack_columns({name: sweep_points[name] for name in names}), _MAP_POINT_COUNT)
    assert count_tiles(points) > 1
    points["x"] += np.arange(len(points)) // len(sweep_points) * 3
    return points


STREAM_FACTORIES = {
    "spinning": create_spinning_stream,
    "scan curves": create_scan_curve_stream,
    "depth camera": create_camera_stream,
    "merged": create_merged_stream,
    "map": create_map_stream,
}


def generate_clouds(rng):
    """Yield (sensor kind, points) without end. The sensor and layout change between streams."""
    for kind, create_stream in itertools.cycle(STREAM_FACTORIES.items()):
        clouds = create_stream(rng)
        if len(clouds) > 1:
            clouds = [*clouds, *clouds[::-1]] * rng.integers(1, 4)
        yield from ((kind, points) for points in clouds)
        yield "fragment", clouds[0].ravel()[: rng.choice([0, 1, 100])]
