"""The depth-image partition: depth cameras and elevation grids."""

import functools

import msgpack
import numpy as np
import pytest
from support import assert_round_trip, count_section_bits, create_cloud, create_sweep

from octattention_ros import codec
from octattention_ros.cloud import compute_valid_mask, count_valid_points, extract_coordinates
from octattention_ros.codec.container import SectionType, parse_container, serialise_container
from octattention_ros.codec.verification import (
    verify_reconstruction,
    verify_unordered_reconstruction,
)
from octattention_ros.sensors.camera.estimator import CameraEstimator
from octattention_ros.simulate.cameras import (
    DepthCamera,
    generate_random_camera,
    remove_invalid_pixels,
    simulate_depth_cloud,
    simulate_elevation_grid,
)

SMALL_CAMERA = DepthCamera(row_count=48, column_count=64)


@functools.cache
def encode_small_cloud():
    cloud = simulate_depth_cloud(SMALL_CAMERA, np.random.default_rng(0))[["x", "y", "z"]]
    return cloud, codec.encode(cloud, model="realtime")


def assert_depth_image(cloud, frame, min_fraction=0.99):
    """Assert that a depth image holds the points, and that their order is nearly free."""
    point_count = count_valid_points(cloud)
    assert codec.info(frame).layout.beam_points >= min_fraction * point_count
    assert count_section_bits(frame, "beam order") < 400 + 40 * (1 - min_fraction) * point_count


def estimate_camera(cloud, previous=None):
    xyz = extract_coordinates(cloud)
    return CameraEstimator(cloud.shape, xyz, compute_valid_mask(xyz), 0.02).estimate(previous)


@pytest.mark.parametrize("seed", range(18))
def test_random_camera_keeps_guarantee_and_order(seed):
    rng = np.random.default_rng(seed)
    camera = generate_random_camera(rng, max_column_count=120)
    cloud = simulate_depth_cloud(camera, rng, is_in_scene_frame=seed % 2 == 1)
    cloud = (cloud, remove_invalid_pixels(cloud), cloud.ravel())[seed % 3]
    max_error = float(rng.choice([0.001, 0.005, 0.02]))
    frame = assert_round_trip(cloud, max_error, model="realtime", lattice="beam")
    assert_depth_image(cloud, frame)


@pytest.mark.parametrize("seed", range(6))
def test_random_elevation_grid_keeps_guarantee_and_order(seed):
    rng = np.random.default_rng(seed)
    grid = simulate_elevation_grid(rng, tuple(rng.integers(40, 70, 2)), rng.uniform(0.05, 0.4))
    cloud = (grid, remove_invalid_pixels(grid), remove_invalid_pixels(grid.T))[seed % 3]
    assert_depth_image(cloud, assert_round_trip(cloud, model="realtime", lattice="beam"))


def test_elevation_grid_from_circular_buffer_keeps_order():
    grid = simulate_elevation_grid(np.random.default_rng(1), (60, 60))
    cloud = remove_invalid_pixels(np.roll(grid, (7, 11), (0, 1)))
    frame = assert_round_trip(cloud, model="realtime", lattice="beam")
    assert codec.info(frame).layout.beam_points == len(cloud)


def test_float64_grid_in_map_coordinates():
    xyz = extract_coordinates(simulate_elevation_grid(np.random.default_rng(2), (40, 50))).T
    cloud = create_cloud(xyz + np.array([4e5, 5e6, 300]), "f8").reshape(40, 50)
    assert_depth_image(cloud, assert_round_trip(cloud, 0.001, model="realtime"))


@pytest.mark.parametrize("is_organised", [True, False])
def test_points_off_their_rays_go_to_other_partitions(is_organised):
    rng = np.random.default_rng(3)
    cloud = simulate_depth_cloud(SMALL_CAMERA, rng)
    cloud["x"][rng.random(cloud.shape) < 0.02] += 0.5
    cloud["z"][5, 5:9] = 1e30, -2, np.inf, 3e4
    cloud = cloud if is_organised else remove_invalid_pixels(cloud)
    layout = codec.info(assert_round_trip(cloud, model="realtime", lattice="beam")).layout
    assert layout.beam_points > 0.9 * count_valid_points(cloud)
    assert layout.cartesian_points > 0


def test_coarse_sensor_depths_cost_no_more_at_a_finer_bound():
    camera = SMALL_CAMERA._replace(depth_step=0.05)
    cloud = simulate_depth_cloud(camera, np.random.default_rng(4))
    coarse_bits, fine_bits = (
        count_section_bits(assert_round_trip(cloud, max_error, model="realtime"), "beam geometry")
        for max_error in (0.01, 0.001)
    )
    assert 0 < fine_bits < 1.2 * coarse_bits


def test_bound_that_grows_with_distance_saves_bits():
    cloud, uniform_frame = encode_small_cloud()
    frame = codec.encode(cloud, model="realtime", sharp_within=0.5, lattice="beam")
    verify_reconstruction(cloud, codec.decode(frame), 0.02, sharp_within=0.5)
    assert_depth_image(cloud, frame)
    assert len(frame) < len(uniform_frame)


def test_unordered_frame_and_prefix_hold_the_valid_points():
    cloud, frame = encode_small_cloud()
    unordered_frame = codec.encode(cloud, model="realtime", keep_order=False, lattice="beam")
    verify_unordered_reconstruction(cloud, codec.decode(unordered_frame), 0.02)
    prefix_size = next(size for size, error in codec.info(frame).prefixes if error == 0.02)
    verify_unordered_reconstruction(cloud, codec.decode(frame[:prefix_size], partial=True), 0.02)


@pytest.mark.parametrize("is_organised", [True, False])
def test_stream_follows_changes_of_camera_and_image_extent(is_organised):
    rng, encoder = np.random.default_rng(5), codec.Encoder(model="realtime", lattice="beam")
    clouds = [simulate_depth_cloud(SMALL_CAMERA, rng, None, index > 1) for index in range(4)]
    clouds[0]["z"][:, :5] = np.nan
    for cloud in clouds if is_organised else map(remove_invalid_pixels, clouds):
        frame = encoder.encode(cloud)
        verify_reconstruction(cloud, codec.decode(frame), 0.02)
        assert_depth_image(cloud, frame)


def test_model_is_reused_for_another_scene():
    rng = np.random.default_rng(6)
    first_fit = estimate_camera(simulate_depth_cloud(SMALL_CAMERA, rng))
    second_fit = estimate_camera(simulate_depth_cloud(SMALL_CAMERA, rng), first_fit)
    assert second_fit.model is first_fit.model


def test_other_clouds_are_rejected():
    rng = np.random.default_rng(7)
    line = np.arange(1024)[:, None] * np.array([0.01, 0.02, 0.03])
    clouds = [create_sweep("ouster"), create_sweep("velodyne_flat")]
    for xyz in (rng.normal(size=(1024, 3)), np.ones((1024, 3)), line):
        clouds += [create_cloud(xyz), create_cloud(xyz).reshape(32, 32)]
    assert [estimate_camera(cloud) for cloud in clouds] == [None] * len(clouds)


def replace_payload(frame, section_type, modify_payload):
    sections = [
        item._replace(payload=modify_payload(item.payload))
        if item.section_type == section_type
        else item
        for item in parse_container(frame)[0]
    ]
    return serialise_container(sections, 2)


@pytest.mark.parametrize(
    ("entry_index", "value", "message"),
    [
        (0, 0, "rows and columns"),
        (0, 30_000, "pixels for 3072 points"),
        (1, -64, "rows and columns"),
        (1, 65, "depth bin|must hold|stream|checksum"),
        (2, 1, "is_orthographic must be of type bool"),
        (3, b"0" * 61, "pose must have at most 60 bytes"),
        (3, np.float32(np.nan).tobytes(), "axes must be within"),
        (4, 0, "pixel_pitch must be in"),
        (5, float("nan"), "range_step must be in"),
        (6, 13, "distortion_degree must be in"),
        (7, float("inf"), "distortion_unit must be in"),
        (8, 1, "a depth bin must be in 0..1"),
        (8, 1 << 40, "depth_count must be in"),
        (9, -1.0, "depth_unit must be in"),
        (10, b"z" * 9, "checksum"),
    ],
)
def test_malformed_parameters_are_rejected(entry_index, value, message):
    def replace_entry(payload):
        entries = msgpack.unpackb(payload)
        entries[entry_index] = value
        return msgpack.packb(entries)

    frame = encode_small_cloud()[1]
    with pytest.raises(codec.DecodeError, match=message):
        codec.decode(replace_payload(frame, SectionType.RANGE_IMAGE_PARAMETERS, replace_entry))


def test_malformed_order_is_rejected():
    payload = msgpack.packb([b"", 1 << 30, b"", b""])
    frame = replace_payload(
        encode_small_cloud()[1], SectionType.RANGE_IMAGE_ORDER, lambda _: payload
    )
    with pytest.raises(codec.DecodeError, match="unassigned_count must be"):
        codec.decode(frame)


@pytest.mark.parametrize("depth_step", [0.001, 0])
def test_lossless_frame_uses_the_depth_image(depth_step):
    camera = SMALL_CAMERA._replace(depth_step=depth_step)
    cloud = simulate_depth_cloud(camera, np.random.default_rng(8))
    frame = assert_round_trip(cloud, 0, model="realtime")
    assert_depth_image(cloud, frame)
    max_bits = 8 if depth_step else 24
    assert count_section_bits(frame, "beam residue") < max_bits * count_valid_points(cloud)
