"""Progressive frames: an early prefix has an error bound in every geometry mode."""

import itertools

import msgpack
import numpy as np
import pytest
from scipy.spatial import KDTree
from support import create_cloud, create_sweep

from octattention_ros import codec, simulate
from octattention_ros.cloud import Cloud, extract_valid_xyz
from octattention_ros.codec.container import SectionType, parse_container, serialise_container
from octattention_ros.codec.verification import verify_frame, verify_unordered_reconstruction
from octattention_ros.simulate.cameras import generate_random_camera, simulate_depth_cloud
from octattention_ros.simulate.merged import drive_merged, generate_random_mounts
from octattention_ros.simulate.sensors import create_spinning_sensor

SETTINGS = {"model": "realtime", "progressive": True, "fields": "x,y,z"}


def create_merged_cloud(rng):
    return next(drive_merged(generate_random_mounts([create_spinning_sensor(16, 512)] * 2, rng)))


CLOUD_BUILDERS = {
    "spinning": lambda rng: create_sweep("ouster", 32, 1024),
    "merged": create_merged_cloud,
    "camera": lambda rng: simulate_depth_cloud(generate_random_camera(rng, 160), rng),
    "noise": lambda rng: create_cloud(rng.normal(0, 3, (3000, 3))),
}


def verify_prefixes(points, frame, decoder):
    """Verify the bound of each prefix of `frame`, and that no bound exceeds an earlier one."""
    xyz, prefixes = extract_valid_xyz(points)[::3], codec.info(frame).prefixes
    assert all(first[1] >= second[1] for first, second in itertools.pairwise(prefixes))
    for length, error in prefixes[:-1]:
        if error < np.inf:
            decoded_xyz = extract_valid_xyz(decoder.decode(frame[:length], partial=True))
            assert KDTree(decoded_xyz).query(xyz)[0].max() <= error


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("spinning", {"max_error": 0.02}),
        ("spinning", {"max_error": 0.0}),
        ("spinning", {"max_error": 0.06, "keep_order": False, "lattice": "beam"}),
        ("spinning", {"max_error": 0.135, "keep_order": False, "lattice": "cartesian"}),
        ("merged", {"max_error": 0.01}),
        ("camera", {"max_error": 0.005}),
        ("noise", {"max_error": 0.01, "keep_order": False}),
    ],
)
def test_early_prefix_has_a_valid_bound(kind, settings):
    points, encoder = (
        CLOUD_BUILDERS[kind](np.random.default_rng(0)),
        codec.Encoder(**SETTINGS, **settings),
    )
    frame = encoder.encode(points)
    verify_frame(Cloud(points), frame, codec.decode(frame), encoder.settings)
    assert codec.info(frame[: len(frame) * 2 // 5]).error_reached <= 0.5
    verify_prefixes(points, frame, codec.Decoder())


def test_inter_frames_have_a_coarse_layer():
    encoder, decoder = codec.Encoder(**SETTINGS, keyframe_interval=4), codec.Decoder()
    points = create_sweep("ouster", 16, 512)
    decoder.decode(encoder.encode(points))
    frame = encoder.encode(points)
    assert codec.info(frame).reference
    assert codec.info(frame[: len(frame) * 3 // 4]).error_reached <= 0.5
    verify_prefixes(points, frame, decoder)


@pytest.mark.parametrize("seed", range(6))
def test_merged_points_keep_the_guarantee(seed):
    rng = np.random.default_rng(seed)
    points = create_sweep(["ouster", "velodyne_flat"][seed % 2], 16, 700, seed).reshape(-1)
    if seed % 3 == 0:
        points["x"][rng.integers(len(points), size=3)] = 1e30, np.nan, 2e5
    settings = SETTINGS | {"fields": "x,y,z,ring", "lattice": ["beam", "auto"][seed // 3]}
    encoder = codec.Encoder(**settings, keep_order=False, max_error=rng.uniform(0.15, 0.4))
    frame = encoder.encode(points)
    verify_frame(Cloud(points), frame, codec.decode(frame), encoder.settings)
    assert codec.info(frame).layout.points < len(extract_valid_xyz(points))


@pytest.mark.parametrize("max_bytes", [2500, 14000])
def test_rate_control_selects_the_mode_with_the_least_error(max_bytes):
    points = create_sweep("ouster", 32, 1024)
    settings = SETTINGS | {"keep_order": False, "max_error": 0.002, "max_bytes": max_bytes}
    errors = {}
    for lattice in ("auto", "beam", "cartesian"):
        frame = codec.encode(points, **settings, lattice=lattice)
        assert len(frame) <= max_bytes
        errors[lattice] = codec.info(frame).error_reached
    assert errors["auto"] < 1.05 * min(errors.values()) < max(errors.values())


@pytest.mark.parametrize("max_error", [0.2, 0.5])
def test_coarse_progressive_frame_is_smaller_than_a_plain_octree(max_error):
    points = create_sweep("velodyne_flat", 32, 1024)
    settings = SETTINGS | {"keep_order": False, "max_error": max_error, "lattice": "cartesian"}
    frame = codec.encode(points, **settings)
    verify_unordered_reconstruction(points, codec.decode(frame), max_error)
    assert len(frame) < len(codec.encode(points, **settings | {"progressive": False}))


@pytest.mark.parametrize(("axis_type", "offset"), [("i2", 0), ("f4", 4e6), ("f2", 0)])
def test_thinning_keeps_the_bound_despite_rounding(axis_type, offset):
    xyz = np.random.default_rng(0).normal(offset, 20, (3, 4000)) * [[1], [1], [0.05]]
    points = np.rec.fromarrays(xyz, [(axis, axis_type) for axis in "xyz"]).view(np.ndarray)
    frame = codec.encode(points, **SETTINGS, keep_order=False, max_error=2.1, lattice="cartesian")
    verify_unordered_reconstruction(points, codec.decode(frame), 2.1)


def test_format1_model_uses_the_octree():
    points = next(simulate.drive("ouster", 16, 256))
    frame = codec.encode(points, model="fast_format1", progressive=True)
    assert codec.info(frame).layout.beam_points == 0
    with pytest.raises(ValueError, match="lattice must be 'auto' or 'cartesian' with progressive"):
        codec.Encoder(model="fast_format1", progressive=True, lattice="beam")


@pytest.mark.parametrize(
    ("entry_index", "value", "cause"),
    [
        (0, -1.0, "error_bound must be positive"),
        (1, 1 << 30, "point_count must be in 0"),
        (1, 1, "nodes|leaves|leaf"),
        (2, b"\x90", "octree parameters must have 7 entries"),
    ],
)
def test_decoder_rejects_invalid_coarse_points(entry_index, value, cause):
    sections, _ = parse_container(codec.encode(create_sweep("ouster", 16, 512), **SETTINGS))
    index = [section.section_type for section in sections].index(SectionType.COARSE_POINTS)
    entries = msgpack.unpackb(sections[index].payload)
    entries[entry_index] = value
    prefix = [*sections[:index], sections[index]._replace(payload=msgpack.packb(entries))]
    with pytest.raises(codec.DecodeError, match=cause):
        codec.decode(serialise_container(prefix, 2), partial=True)
