"""Builders and assertions that several test modules share."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from octattention_ros import codec, simulate
from octattention_ros.cloud import pack_columns
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.models.weights import load_weights

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
FORMAT2_MODELS = ("fast", "realtime")
# The format 2 models, and the cheapest model of format 1.
TESTED_MODELS = (*FORMAT2_MODELS, "fast_format1")


def create_sweep(driver="ouster", beams=16, firings=256, seed=0):
    """Return the first sweep of a simulated drive, in the layout of `driver`."""
    return next(simulate.drive(driver, beams, firings, seed))


def create_cloud(xyz, dtype="f4", **extra_fields):
    """Return a structured array with the (n, 3) `xyz` as `dtype`, followed by `extra_fields`."""
    columns = np.asarray(xyz, dtype).reshape(-1, 3).T
    return pack_columns({**dict(zip("xyz", columns, strict=True)), **extra_fields})


def create_stationary_sweeps(sweep_count, beams=32, firings=512):
    """Return `sweep_count` sweeps of a stationary sensor, with independent range noise."""
    points, rng = create_sweep("velodyne_flat", beams, firings), np.random.default_rng(0)
    xyz = np.column_stack([points[axis] for axis in "xyz"])
    noise = rng.normal(0, 0.004, (sweep_count, len(xyz), 1)) / np.linalg.norm(
        xyz, axis=1, keepdims=True
    )
    return [create_cloud(xyz * (1 + sweep_noise)) for sweep_noise in noise]


def find_keyframe_indices(frames):
    return [index for index, frame in enumerate(frames) if codec.info(frame).reference is None]


def assert_round_trip(points, max_error=0.02, **settings):
    """Encode and decode `points`, verify the reconstruction, and return the frame."""
    frame = codec.encode(points, max_error=max_error, **settings)
    verify_reconstruction(points, codec.decode(frame), max_error)
    return frame


def count_section_bits(frame, *labels):
    """Return the bits in the sections of `frame` whose labels start with one of `labels`."""
    return 8 * sum(size for label, size in codec.info(frame).sections if label.startswith(labels))


def write_weights_file(path, **replacements):
    """Write format 1 weights to `path`, with `replacements` for tensors of each network."""
    arrays = {
        f"{network_name}.{name}": values(network_name) if callable(values) else values
        for network_name, network in load_weights("fast_format1").networks.items()
        for name, values in {**network, **replacements}.items()
    }
    safetensors.numpy.save_file(arrays, path)
    return path


class ManualClock:
    """A clock that a test advances by setting `now`."""

    now = 0.0

    def __call__(self):
        return self.now
