"""Small streams that together call every kernel of the codec."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from octattention_ros import codec
from octattention_ros.backends.selection import create_cpu_model
from octattention_ros.cloud import pack_columns
from octattention_ros.codec.entropy_models import create_entropy_model
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.models.weights import load_weights
from octattention_ros.settings import AXES
from octattention_ros.simulate.layouts import DRIVERS, apply_driver_layout
from octattention_ros.simulate.scene import generate_room
from octattention_ros.simulate.sensors import generate_curve_sensor, simulate_sweep

_RING_COUNT, _FIRING_COUNT = 8, 160
_IMAGE_SHAPE = 32, 40
OCTREE_STREAM_NAME, SPINNING_STREAM_NAME = "octree", "ring_major"
# These call each network of a model. The kernels of the others are the same for a whole family.
NETWORK_STREAM_NAMES = OCTREE_STREAM_NAME, SPINNING_STREAM_NAME


class WarmupStream(NamedTuple):
    points: np.ndarray  # of every frame
    settings: dict[str, Any]  # of the encoder


def create_warmup_sweep() -> np.ndarray:
    """Return a small (rings, firings) sweep with one attribute for each prediction method."""
    rng = np.random.default_rng(0)
    ring, firing = np.indices((_RING_COUNT, _FIRING_COUNT))
    azimuth, elevation = firing * (2 * np.pi / _FIRING_COUNT), 0.04 * ring - 0.2
    ranges = rng.uniform(5, 6, ring.shape)
    radii = ranges * np.cos(elevation)
    x, y, z = radii * np.cos(azimuth), radii * np.sin(azimuth), ranges * np.sin(elevation)
    z[3, ::50] += 0.05  # these points need position residuals
    columns = {"x": x, "y": y, "z": z, "ring": ring, "range": np.rint(1000 * ranges)}
    columns["noise"] = rng.normal(size=ring.shape)
    columns["intensity"] = np.rint(300 + 20 * ring + rng.normal(0, 3, ring.shape).cumsum(axis=1))
    columns["reflectivity"] = np.square(rng.integers(0, 20, ring.shape))  # needs a palette
    columns["time"] = 0.1 + firing / 1799 + ring / 433_000
    columns["sequence"] = 100 * (_RING_COUNT * firing + ring) + 1  # needs a stride
    points = pack_columns({name: values.astype("f4").ravel() for name, values in columns.items()})
    return points.reshape(ring.shape)


def _create_lossless_sweep() -> np.ndarray:
    """Return a sweep with ranges in millimetres, and azimuths in hundredths of a degree."""
    rng = np.random.default_rng(2)
    ring, firing = np.indices((_RING_COUNT, _FIRING_COUNT))
    azimuth = np.radians(2.25 * firing + 0.01 * (rng.random(ring.shape) < 0.1))
    elevation, ranges = 0.04 * ring - 0.2, rng.uniform(5, 6, ring.shape).round(3)
    radii = ranges * np.cos(elevation)
    xyz = radii * np.cos(azimuth), radii * np.sin(azimuth), ranges * np.sin(elevation)
    return pack_columns(
        {axis: values.astype("f4").ravel() for axis, values in zip(AXES, xyz, strict=True)}
    ).reshape(ring.shape)


def _create_depth_image() -> np.ndarray:
    """Return a pinhole camera's (rows, columns) cloud, with packed colour and missing depths."""
    rng = np.random.default_rng(3)
    row, column = np.indices(_IMAGE_SHAPE)
    z = (2 + 0.01 * row + 0.2 * np.sin(column / 5) + rng.normal(0, 0.002, row.shape)).round(3)
    z[rng.random(row.shape) < 0.03] = np.nan
    grey = rng.integers(0, 200, row.shape)
    rgb = (0x010101 * grey + (column << 8) + row).astype("u4").view("f4")
    columns = {"x": (column - 20) * z / 40, "y": (row - 16) * z / 40, "z": z, "rgb": rgb}
    points = pack_columns({name: values.astype("f4").ravel() for name, values in columns.items()})
    return points.reshape(_IMAGE_SHAPE)


def _create_survey() -> np.ndarray:
    """Return a sparse scan line, which is coded as a point sequence."""
    steps = np.arange(256)
    xyz = 0.7 * steps, 0.001 * steps**2, np.random.default_rng(4).normal(0, 0.01, len(steps))
    return pack_columns(dict(zip(AXES, xyz, strict=True)))


def _create_rosette() -> np.ndarray:
    """Return the scan of one laser behind two rotating prisms, with missing returns."""
    rng, phases = np.random.default_rng(5), np.arange(2048) * np.array([[0.0103], [-0.0067]])
    y, z = 0.15 * np.cos(phases).sum(axis=0), 0.15 * np.sin(phases).sum(axis=0)
    x = (rng.uniform(5, 6, len(y)) * (rng.random(len(y)) < 0.95)).astype("f4")
    return pack_columns({"x": x, "y": (x * y).astype("f4"), "z": (x * z).astype("f4")})


def _create_interleaved_scan() -> np.ndarray:
    """Return a multi-line scan without its missing returns, with some packets interleaved."""
    rng = np.random.default_rng(0)
    sensor = replace(generate_curve_sensor(rng, "multi_line", 3000), dropout=0.1)
    sweep = simulate_sweep(generate_room(rng), sensor, rng, (0.0, 0.0, 1.2))
    points = apply_driver_layout(sweep, DRIVERS["livox"])[["x", "y", "z"]]
    indices = np.arange(len(points))
    points = points[np.argsort(indices + (indices // 96 % 3 == 0) * 88.5)]
    return points[points["x"] != 0]


def create_merged_xyz() -> np.ndarray:
    """Return the (3, n) coordinates of the sweeps of two sensors, one after the other."""
    ring, firing = np.indices((8, 320)).reshape(2, -1)
    azimuth, ranges = firing * (np.pi / 160), np.random.default_rng(6).uniform(5, 9, len(ring))
    xyz = ranges * np.array([np.cos(azimuth), np.sin(azimuth), 0.04 * ring - 0.2])
    return np.hstack([xyz, xyz + np.array([[1.0], [0.5], [0.0]])])


def create_warmup_streams() -> dict[str, WarmupStream]:
    """Return the streams by name. A new coding path needs a stream here."""
    rng, sweep = np.random.default_rng(1), create_warmup_sweep()
    firing_major_points = sweep.T.ravel()
    translated_points = sweep.ravel()[rng.random(sweep.size) < 0.9]
    translated_points["x"] += 0.5
    local_permutation = np.argsort(np.arange(sweep.size) + rng.uniform(0, 10, sweep.size))
    sparse_points = firing_major_points[["x", "y", "z"]][rng.random(sweep.size) < 0.8]
    depth_image, incomplete_sweep = _create_depth_image(), sweep[["x", "y", "z"]].copy()
    incomplete_sweep["x"][rng.random(sweep.shape) < 0.05] = np.nan
    incomplete_sweep["z"][5, ::40] += 3  # too far from their rays for the range image
    return {
        SPINNING_STREAM_NAME: WarmupStream(
            translated_points, {"lattice": "beam", "field_tolerance": "reflectivity=1%"}
        ),
        "firing_major": WarmupStream(sparse_points, {"lattice": "beam"}),
        "permuted": WarmupStream(firing_major_points[local_permutation], {"lattice": "beam"}),
        "companded": WarmupStream(incomplete_sweep, {"lattice": "beam", "sharp_within": 5.5}),
        "progressive": WarmupStream(firing_major_points[["x", "y", "z"]], {"progressive": True}),
        "thinned": WarmupStream(
            sparse_points, {"lattice": "cartesian", "keep_order": False, "max_error": 0.3}
        ),
        "rosette": WarmupStream(_create_rosette(), {}),
        "interleaved": WarmupStream(_create_interleaved_scan(), {}),
        "lossless": WarmupStream(_create_lossless_sweep(), {"lattice": "beam", "max_error": 0}),
        "depth_image": WarmupStream(depth_image, {}),
        "depth_points": WarmupStream(depth_image[np.isfinite(depth_image["z"])], {}),
        "survey": WarmupStream(_create_survey(), {}),
        "float64": WarmupStream(
            sparse_points.astype([(axis, "f8") for axis in AXES]), {"lattice": "cartesian"}
        ),
        OCTREE_STREAM_NAME: WarmupStream(firing_major_points, {"lattice": "cartesian"}),
    }


def encode_warmup_stream(model: str | os.PathLike, name: str, gop_length: int) -> list[bytes]:
    """Return up to `gop_length` frames of the stream `name`; none if `model` cannot code it."""
    points, settings = create_warmup_streams()[name]
    coders = create_entropy_model(create_cpu_model(load_weights(model))).geometry_coders
    if settings.get("lattice") == "beam" and RangeImagePartition not in coders:
        return []
    if not all(coder.supports_inter_coding for coder in coders.values()):
        gop_length = 1
    encoder = codec.Encoder(
        model=model, keyframe_interval=gop_length, device="cpu", threads=1, **settings
    )
    return [encoder.encode(points) for _ in range(gop_length)]


def encode_warmup_streams(
    model: str | os.PathLike, gop_length: int
) -> Iterator[tuple[str, list[bytes]]]:
    """Yield the name and the frames of each stream that `model` can code."""
    for name in create_warmup_streams():
        if frames := encode_warmup_stream(model, name, gop_length):
            yield name, frames
