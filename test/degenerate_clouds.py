"""Generated clouds that violate the assumptions of the sensor fit."""

import numpy as np
import recordings
from support import create_cloud

from octattention_ros.cloud import extract_coordinates


def generate_geometry(rng):
    """Return (n, 3) coordinates on a degenerate shape, or of a distorted sweep."""
    point_count = int(rng.choice([512, 513, 600, 1024, 2000]))
    noise, parameter = rng.normal(size=(point_count, 3)), np.linspace(0, 1, point_count)[:, None]
    angle = parameter * 2 * np.pi * rng.choice([1e-6, 0.01, 1, 2, 16, 128, point_count - 1])
    circle = np.hstack([np.cos(angle), np.sin(angle), 0 * angle])
    shapes = [
        noise,
        noise[:1] + 0 * noise,
        noise[np.arange(point_count) % rng.integers(2, 40)],
        noise[np.arange(point_count) // rng.integers(2, 300)],
        parameter * noise[0] + rng.integers(2) * noise[1],
        circle,
        circle * (1 + noise[:, :1] ** 2) + [0, 0, 1],
        circle + parameter * [0, 0, 1],
        np.column_stack([*np.divmod(np.arange(point_count), 32), np.ones(point_count)]),
    ]
    if rng.random() < 0.5:
        return shapes[rng.integers(len(shapes))]
    sweep = recordings.create_sweep(rng.integers(99), rng.integers(2, 12), rng.integers(150, 400))
    for distort in (
        recordings.add_second_returns,
        recordings.deskew_sweep,
        recordings.to_vehicle_frame,
    ):
        sweep = distort(sweep) if rng.random() < 0.3 else sweep
    return extract_coordinates(
        recordings.apply_layout(sweep, rng.choice(list(recordings.LAYOUTS)))
    ).T


def generate_degenerate_cloud(rng):
    """Return a structured array with random scale, outliers, fields and shape."""
    xyz = generate_geometry(rng) * rng.choice([1, 1, 1, 1, 1, 1e-30, 1e-6, 1e-3, 1e3, 1e6])
    if rng.random() < 0.2:
        xyz = xyz * rng.integers(2, size=3)
    if rng.random() < 0.2:
        xyz = xyz + rng.choice([1, 1e3, 9e6]) * rng.integers(2, size=3)
    if rng.random() < 0.15:
        xyz = np.rint(xyz)
    if rng.random() < 0.3:
        is_outlier = rng.random(len(xyz)) < rng.choice([0.002, 0.05, 0.5])
        xyz[is_outlier, : rng.integers(1, 4)] = rng.choice([0, 1e-30, 9e6, -1e30, np.nan])
    index = np.arange(len(xyz))
    ring = [index % 8, index // 64, index, index % 2 * 1000, rng.integers(64, size=len(xyz))]
    fields = {"ring": ring[rng.integers(len(ring))].astype("f4")} if rng.random() < 0.5 else {}
    if fields and rng.random() < 0.2:
        fields["ring"][rng.integers(len(xyz))] = rng.choice([np.nan, np.inf, -1e30])
    points = create_cloud(xyz, rng.choice(["f4", "f8"]), **fields)
    if rng.random() < 0.3:
        width = int(rng.choice([1, 2, 8, 32, 256]))
        points = points[: len(points) // width * width].reshape(-1, width)
    return points
