"""Format 1 golden streams, encoded from simulated sweeps, that every release must decode.

Run this file to write the streams of new cases. It never replaces an existing stream.
"""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import recordings
from support import create_cloud, create_sweep

from octattention_ros import codec, simulate
from octattention_ros.cloud import get_field_layouts
from octattention_ros.simulate.objects import generate_voxelised_object

GOLDEN_DIRECTORY = Path(__file__).with_suffix("")
INDEX_PATH = GOLDEN_DIRECTORY / "index.json"


def make_drive_factory(driver="velodyne_flat", sweep_count=1):
    """Return a function that simulates `sweep_count` small sweeps in the layout of `driver`."""
    return lambda: list(itertools.islice(simulate.drive(driver, 8, 160), sweep_count))


def make_recording_factory(transform, layout, sweep_count=1):
    """Return a function that creates `sweep_count` sweeps, after `transform`, in `layout`."""
    return lambda: [
        recordings.apply_layout(
            transform(recordings.create_sweep(0, 8, 200, 9 + frame_index / 4)), layout
        )
        for frame_index in range(sweep_count)
    ]


def add_zero_ranges_in_vehicle_frame(sweep):
    return recordings.to_vehicle_frame(recordings.add_zero_ranges(sweep))


def make_random_factory(create_points):
    """Return a function that creates one cloud from `create_points` and a seeded generator."""
    return lambda: [create_points(np.random.default_rng(0))]


def create_many_attribute_cloud(rng):
    """Cover each predictor and scan order, reference and byte channels, palettes and residuals."""
    xyz = rng.uniform(-2, 2, (2500, 3)) * (1, 1, 0.01)
    base_values = (8 * xyz[:, 0] + 17 + rng.integers(0, 2, 2500)).astype(int)
    fields = {
        "palette": np.cumsum(rng.integers(3, 90, 40)).astype("u2")[base_values],
        "hundredths": np.where(np.arange(2500) == 5, np.nan, base_values / 100).astype("f4"),
        "rgb": (base_values * 0x010203).astype("u4").view("f4"),
        "flag": xyz[:, 1] > 0,
        "constant": np.full(2500, 7, "u1"),
        "bits": -1 - np.arange(2500, dtype="f4") * np.float32(2**-23),
        "pair": np.stack([base_values, base_values // 2], 1).astype("u1"),
    }
    return create_cloud(xyz, **fields)


def create_unordered_sweep_with_outliers():
    points = recordings.apply_layout(recordings.create_sweep(0, 24, 300), "firings_with_ring")
    points = recordings.sort_unstably(points)
    points["z"][::40] += 0.1
    points["x"][100:110] = points["y"][100:110] = 0.001
    points["x"][7] = 1e30
    points[500:520] = points[500]
    return [points]


def create_unusual_dtype_cloud(rng):
    attributes = {"rgb": rng.integers(1 << 24, size=300).astype("u4").view("f4")}
    attributes |= {"normal": rng.normal(size=(300, 3)).astype("f2"), "id": np.arange(300) << 40}
    points = create_cloud(rng.normal((5e5, 5.4e6, 300), 1, (300, 3)), "f8", **attributes)
    return points.astype(points.dtype.newbyteorder(">"))


DEFAULT_MODEL = "fast_format1"  # of the streams whose names start with "fast"
RANGE_IMAGE, INTER = {"lattice": "beam"}, {"keyframe_interval": 10}
MODES = {
    "ordered": (make_drive_factory(), {}),
    "unordered": (make_drive_factory(), {"keep_order": False, "fields": "x,y,z"}),
    "inter": (make_drive_factory("ouster_xyz", 3), INTER),
}
CASES = {
    **{
        f"{prefix}_{lattice}_{mode}": (
            create_clouds,
            {"model": model, "lattice": lattice, **settings},
        )
        for prefix, model in {"fast": DEFAULT_MODEL, "best": "best_format1"}.items()
        for lattice in ("beam", "cartesian")
        for mode, (create_clouds, settings) in MODES.items()
    },
    **{
        f"fast_{lattice}_{mode}": (make_drive_factory(), {"lattice": lattice, **settings})
        for lattice in ("beam", "cartesian")
        for mode, settings in {
            "knee": {"sharp_within": 5},
            "tolerance": {"field_tolerance": "intensity=2,time=1e-5"},
            "capped": {
                "max_bytes": 700,
                "error_limit": 0.03,
                "keep_order": False,
                "fields": "x,y,z",
            },
        }.items()
    },
    "paper_ordered": (lambda: [create_sweep("velodyne_flat", 4, 40)], {"model": "paper"}),
    "paper_overlapping": (
        make_drive_factory(),
        {"model": "paper", "window_step": 512, "max_error": 0.1},
    ),
    "fast_inter_knee_beam": (
        make_drive_factory("ouster_xyz", 2),
        RANGE_IMAGE | INTER | {"sharp_within": 5},
    ),
    "fast_inter_knee_tree": (
        make_drive_factory("ouster_xyz", 2),
        INTER | {"lattice": "cartesian", "sharp_within": 5},
    ),
    "best_surface": (
        make_random_factory(lambda rng: create_cloud(generate_voxelised_object(rng)[:3000] + 1)),
        {"model": "best_format1", "max_error": 0, "keep_order": False},
    ),
    "fast_exact": (lambda: [create_sweep("velodyne_flat", 4, 40)], {"max_error": 0}),
    "fast_exact_on_a_grid": (
        make_random_factory(lambda rng: create_cloud(rng.normal(size=(300, 3)).round(2))),
        {"max_error": 0},
    ),
    "fast_integers": (
        make_random_factory(lambda rng: create_cloud(rng.integers(-50, 50, (300, 3)), "i2")),
        {"max_error": 2},
    ),
    "fast_repeats": (
        make_random_factory(lambda rng: create_cloud([*rng.uniform(-3, 3, (100, 3))] * 4)),
        {},
    ),
    "fast_fields": (make_random_factory(create_many_attribute_cloud), {}),
    "fast_zero_ranges": (
        make_recording_factory(add_zero_ranges_in_vehicle_frame, "image"),
        RANGE_IMAGE,
    ),
    "fast_ouster": (make_drive_factory("ouster"), RANGE_IMAGE),
    "fast_hesai": (make_drive_factory("hesai"), RANGE_IMAGE),
    "fast_dual": (
        make_recording_factory(recordings.add_second_returns, "firings_with_ring", 2),
        RANGE_IMAGE | INTER,
    ),
    "fast_deskewed": (
        make_recording_factory(recordings.deskew_sweep, "rings", 3),
        RANGE_IMAGE | INTER,
    ),
    "fast_staggered": (
        make_recording_factory(recordings.stagger_rows, "image", 2),
        RANGE_IMAGE | INTER,
    ),
    "fast_both_lattices": (create_unordered_sweep_with_outliers, RANGE_IMAGE),
    "fast_odd_types": (make_random_factory(create_unusual_dtype_cloud), {}),
    "fast_empty": (lambda: [create_cloud([])], {}),
}


def encode_case(name):
    create_clouds, settings = CASES[name]
    encoder = codec.Encoder(**{"model": DEFAULT_MODEL} | settings, device="cpu")
    return list(map(encoder.encode, create_clouds()))


def compute_cloud_digest(points):
    """Return the SHA-256, in hexadecimal, of the layout and the values of `points`."""
    layout = json.dumps([points.shape, points.dtype.itemsize, get_field_layouts(points.dtype)])
    return hashlib.sha256(layout.encode() + points.tobytes()).hexdigest()


def read_index():
    """Return for each stream the file name of each frame and the digest of its decoded cloud."""
    return json.loads(INDEX_PATH.read_text())


def read_frames(name):
    return [(GOLDEN_DIRECTORY / file).read_bytes() for file in read_index()[name]]


if __name__ == "__main__":
    index = read_index()
    for name in CASES.keys() - index.keys():
        decoder, index[name] = codec.Decoder(device="cpu"), {}
        for frame_index, data in enumerate(encode_case(name)):
            with (GOLDEN_DIRECTORY / f"{name}.{frame_index}.oct").open("xb") as file:
                file.write(data)
            index[name][Path(file.name).name] = compute_cloud_digest(decoder.decode(data))
    INDEX_PATH.write_text(json.dumps(index, indent=1, sort_keys=True) + "\n")
