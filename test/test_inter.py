"""Inter coding: references, GOP control and motion estimation."""

import copy
import itertools
import subprocess
import sys

import msgpack
import numpy as np
import pytest
from support import (
    TESTED_MODELS,
    count_section_bits,
    create_cloud,
    create_stationary_sweeps,
    create_sweep,
    find_keyframe_indices,
)

from octattention_ros import codec, simulate
from octattention_ros.backends.selection import create_torch_model
from octattention_ros.cloud import Cloud, extract_valid_xyz
from octattention_ros.codec.container import (
    Section,
    SectionPayloads,
    SectionType,
    parse_container,
    read_format_version,
    serialise_container,
)
from octattention_ros.codec.encoder.motion_estimation import Odometry, prepare_surface
from octattention_ros.codec.header import parse_reference_header
from octattention_ros.codec.motion_compensation import (
    ROTATION_FRACTION_BITS,
    UNITS_PER_METRE,
    compensate_points,
    compute_motion_matrix,
    quantise_pose,
)
from octattention_ros.codec.partition import compute_frame_hash
from octattention_ros.codec.verification import verify_frame
from octattention_ros.models.architecture import (
    FEATURES,
    INTER_SUFFIX,
    INTRA_NETWORK_NAMES,
    compute_table_offsets,
)
from octattention_ros.models.weights import load_weights, serialise_weights
from octattention_ros.registration.poses import create_transform, transform_points
from octattention_ros.training.augmentation import AugmentationConfig
from octattention_ros.training.examples import sample_examples
from octattention_ros.training.sources import TrainingDataset


@pytest.fixture(scope="module", params=INTRA_NETWORK_NAMES)
def geometry_mode(request):
    return request.param


def encode_and_verify(sweeps, **settings):
    """Encode `sweeps` as one stream, verify each reconstruction, and return the frames."""
    encoder, decoder = codec.Encoder(**{"keyframe_interval": 10, **settings}), codec.Decoder()
    frames = [encoder.encode(points) for points in sweeps]
    for points, data in zip(sweeps, frames, strict=True):
        verify_frame(Cloud(points), data, decoder.decode(data), encoder.settings)
    return frames


@pytest.fixture(scope="module", params=TESTED_MODELS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def frames(geometry_mode, model):
    return encode_and_verify(
        create_stationary_sweeps(5), model=model, lattice=geometry_mode, keyframe_interval=3
    )


def test_inter_frames_of_static_scene_are_much_smaller(frames, geometry_mode, model):
    assert find_keyframe_indices(frames) == [0, 3]
    assert frames[0] == codec.encode(
        create_stationary_sweeps(1)[0], model=model, lattice=geometry_mode
    )
    intra, inter = (count_section_bits(data, f"{geometry_mode} geometry") for data in frames[:2])
    assert inter < 0.75 * intra


def test_inter_frames_of_moving_sensor_are_smaller(model):
    sweeps = list(itertools.islice(simulate.drive("ouster_xyz", 64, 512), 3))
    intra, inter = (
        encode_and_verify(sweeps, model=model, keyframe_interval=interval)[1:]
        for interval in (1, 10)
    )
    assert sum(map(len, inter)) < 0.97 * sum(map(len, intra))


@pytest.mark.parametrize(
    "settings",
    [{"keep_order": False}, {"sharp_within": 10}, {"max_bytes": 4000}, {"max_error": 0.002}],
    ids=str,
)
def test_inter_frames_keep_guarantee_with_other_settings(geometry_mode, settings):
    assert find_keyframe_indices(
        encode_and_verify(create_stationary_sweeps(3), lattice=geometry_mode, **settings)
    ) == [0]


def test_unrelated_and_empty_sweeps_are_no_larger_than_keyframes(geometry_mode):
    noise = create_cloud(np.random.default_rng(0).normal(size=(500, 3)))
    sweeps = [
        create_stationary_sweeps(1)[0],
        noise,
        noise[:0],
        noise[:3],
        create_sweep("hesai", seed=3),
        noise,
    ]
    intra, inter = (
        encode_and_verify(sweeps, lattice=geometry_mode, keyframe_interval=interval)
        for interval in (1, 10)
    )
    assert all(
        len(inter_data) <= len(intra_data)
        for inter_data, intra_data in zip(inter, intra, strict=True)
    )


@pytest.mark.parametrize("partial", [False, True])
def test_decoder_reports_missing_reference_until_next_keyframe(frames, partial):
    decoder = codec.Decoder()
    decoder.decode(frames[0])
    with pytest.raises(codec.MissingReference, match=compute_frame_hash(frames[1]).hex()):
        decoder.decode(frames[2], partial)
    assert [len(decoder.decode(data)) for data in frames[3:]] == [
        len(create_stationary_sweeps(1)[0])
    ] * 2


def test_partial_decode_does_not_become_reference(frames):
    decoder = codec.Decoder()
    decoder.decode(frames[0])
    assert len(decoder.decode(frames[1][: len(frames[1]) // 2], partial=True)) > 0
    with pytest.raises(codec.MissingReference):
        decoder.decode(frames[2])


def test_end_run_forces_keyframe():
    encoder, sweeps = codec.Encoder(keyframe_interval=10), create_stationary_sweeps(4)
    frames = [encoder.encode(points) for points in sweeps[:2]]
    encoder.end_run()
    assert find_keyframe_indices(frames + [encoder.encode(points) for points in sweeps[2:]]) == [
        0,
        2,
    ]


def test_encoder_copies_have_separate_references():
    encoder = codec.Encoder(keyframe_interval=10)
    assert find_keyframe_indices(
        [copy.copy(encoder).encode(points) for points in create_stationary_sweeps(2)]
    ) == [0, 1]


def test_torch_backend_and_thread_count_give_identical_format1_frames(geometry_mode):
    settings = {"model": "fast_format1", "lattice": geometry_mode, "keyframe_interval": 3}
    frames = encode_and_verify(create_stationary_sweeps(3), **settings)
    encoder = codec.Encoder(**settings, threads=5)
    encoder.model = create_torch_model(load_weights("fast_format1"), "cpu")
    assert [encoder.encode(points) for points in create_stationary_sweeps(3)] == frames


def test_decoder_rejects_random_poses_and_keeps_reference(frames):
    rng, decoder = np.random.default_rng(0), codec.Decoder()
    decoder.decode(frames[0])
    for bit_count in (8, 13, 17, 24, 35, 62):
        pose = rng.integers(-(2**bit_count), 2**bit_count, 6).tolist()
        reference = Section(
            SectionType.REFERENCE, msgpack.packb((compute_frame_hash(frames[0]), *pose))
        )
        sections = [
            reference if section.section_type == SectionType.REFERENCE else section
            for section in parse_container(frames[1])[0]
        ]
        with pytest.raises(codec.DecodeError):
            decoder.decode(serialise_container(sections, read_format_version(frames[1])))
    assert len(decoder.decode(frames[1]))


@pytest.mark.parametrize("centre", [(0, 0, 0), (4e5, 5e6, 100)])
def test_quantised_pose_is_accurate_to_2_mm(centre):
    to_centre = create_transform(translation=centre)
    transform = (
        to_centre @ create_transform((0.01, -0.02, 0.3), (1, 2, 0.1)) @ np.linalg.inv(to_centre)
    )
    points = np.random.default_rng(0).uniform(-50, 50, (100, 3)) + centre
    matrix = compute_motion_matrix(quantise_pose(transform, np.array(centre, float)))
    compensated_points = compensate_points(matrix, points.T.copy()).T / UNITS_PER_METRE
    assert np.abs(compensated_points - transform_points(points, transform)).max() < 0.002


def test_inter_features_stay_within_their_table_rows(geometry_mode):
    name, rng = geometry_mode + INTER_SUFFIX, np.random.default_rng(0)
    *context, _ = sample_examples(name, TrainingDataset(), AugmentationConfig(), 50_000, rng)
    for rows, features in zip(context, FEATURES[name], strict=True):
        values = rows - np.array(compute_table_offsets(features.values()), np.int16)
        assert ((values >= 0) & (values < list(features.values()))).all()


def test_encoder_rejects_inter_coding_without_inter_networks(tmp_path):
    networks = load_weights("fast_format1").networks
    (tmp_path / "m").write_bytes(
        serialise_weights({name: networks[name] for name in INTRA_NETWORK_NAMES})
    )
    with pytest.raises(ValueError, match=r"keyframe_interval must be 1 .*lacks inter networks"):
        codec.Encoder(model=tmp_path / "m", keyframe_interval=2)


def create_rotating_surfaces(count):
    """Return surfaces of a scene that rotates too fast for ICP from the identity."""
    xyz = extract_valid_xyz(create_sweep("velodyne_flat", 32, 1024))
    rotations = (create_transform((0, 0, 2.0 * index)) for index in range(count))
    return [prepare_surface(transform_points(xyz, rotation).T) for rotation in rotations]


def test_global_registration_recovers_large_rotation():
    pose, is_reliable = Odometry(use_global_registration=True).estimate_pose(
        *create_rotating_surfaces(2), is_live=False
    )
    rotation = compute_motion_matrix(pose)[:, :3] / 2**ROTATION_FRACTION_BITS
    assert is_reliable
    assert np.abs(rotation - create_transform((0, 0, 2.0))[:3, :3]).max() < 0.01


def test_live_global_registration_runs_in_background():
    odometry, pair = Odometry(use_global_registration=True), create_rotating_surfaces(2)
    assert not any(odometry.estimate_pose(*pair, is_live=True)[1] for _ in range(4))
    odometry._pending_search.result()
    assert odometry.estimate_pose(*pair, is_live=True)[1]


def test_registration_resumes_when_stationary_sensor_moves():
    stationary_sweeps = create_stationary_sweeps(6)
    translations = (np.array([0.3 * index, 0, 0]) for index in (1, 2, 3))
    moving_sweeps = [
        create_cloud(extract_valid_xyz(points) + next(translations))
        for points in stationary_sweeps[3:]
    ]
    frames = encode_and_verify(stationary_sweeps[:3] + moving_sweeps, lattice="cartesian")
    reference_headers = [
        parse_reference_header(SectionPayloads(parse_container(data)[0])) for data in frames
    ]
    assert reference_headers[1].pose == reference_headers[2].pose
    assert compute_motion_matrix(reference_headers[5].pose)[
        0, 3
    ] / UNITS_PER_METRE == pytest.approx(0.3, abs=0.02)


def test_failed_icp_imports_no_torch_by_default():
    script = """
import sys
import numpy as np
from octattention_ros import codec
encoder, decoder = codec.Encoder(keyframe_interval=9, device="cpu"), codec.Decoder(device="cpu")
for points in np.random.default_rng(0).normal(size=(3, 500, 3)):
    assert len(decoder.decode(encoder.encode(points))) == 500
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", script], check=True)


def test_encoder_rejects_global_registration_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # makes it appear not to be installed
    with pytest.raises(ValueError, match="global_registration=true requires torch"):
        codec.Encoder(keyframe_interval=2, global_registration=True, device="cpu")
