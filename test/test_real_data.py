"""Tests on recordings from real sensors, which are not shipped. They skip without the data."""

import csv
import statistics

import pytest
from node_harness import assert_same_cloud, create_cloud_message
from rosbags.highlevel import AnyReader
from support import assert_round_trip, count_section_bits

from octattention_ros import codec, files, pointcloud2
from octattention_ros.cloud import compute_valid_mask, count_valid_points, extract_coordinates
from octattention_ros.codec.verification import verify_unordered_reconstruction

SPINNING_DATASETS = (
    "kitti_raw",
    "semantickitti",
    "ouster",
    "hesai",
    "velodyne",
    "velodyne_pair",
    "nuscenes",
)


@pytest.fixture(scope="module")
def datasets(real_data):
    sequences = files.find_cloud_files(real_data / "eval")
    return {
        paths[0].parent.name: {path.name: files.read_cloud(path).points for path in paths}
        for paths in sequences
    }


def test_every_evaluation_cloud_round_trips(datasets):
    clouds = [points for clouds in datasets.values() for points in clouds.values()]
    assert len(clouds) == 33
    for points in clouds:
        assert_round_trip(points)


def test_deskewed_sweeps_of_different_drives_cost_little_more_in_a_stream(datasets):
    encoder = codec.Encoder(fields="x,y,z")
    for points in datasets["semantickitti"].values():
        assert len(encoder.encode(points)) < 1.05 * len(codec.encode(points, fields="x,y,z"))


def test_one_cloud_per_dataset_round_trips_through_nodes(datasets, harness):
    harness.start_node("encoder")
    harness.start_node("decoder")
    received = harness.collect_messages("/points/decoded")
    publisher = harness.create_publisher("/points")
    for clouds in datasets.values():
        sent = create_cloud_message(next(iter(clouds.values())))
        assert_same_cloud(sent, harness.publish_and_receive(publisher, sent, received))


def compute_size_ratio(
    baseline_column, name, datasets, real_data, max_error=0.02, max_file_count=1, **settings
):
    """Return the encoded size of data set `name` divided by `baseline_column` of peers.csv."""
    with (real_data.parent / "peers.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if float(row["max_error"]) == max_error]
    baseline_sizes = {
        row["file"]: int(row[baseline_column]) for row in rows if row[baseline_column]
    }
    byte_count = 0
    file_names = list(datasets[name])[:max_file_count]
    for points in map(datasets[name].get, file_names):
        frame = codec.encode(points, max_error=max_error, **settings)
        decoded = codec.decode(frame).ravel()
        valid_points = decoded[compute_valid_mask(extract_coordinates(decoded))]
        verify_unordered_reconstruction(points, valid_points, max_error)
        byte_count += len(frame)
    return byte_count / sum(baseline_sizes[f"{name}/{file_name}"] for file_name in file_names)


@pytest.mark.parametrize(("model", "max_ratio"), [("fast_format1", 0.65), ("fast", 0.68)])
def test_ordered_geometry_is_under_half_of_gpcc_size(datasets, real_data, model, max_ratio):
    size_ratios = {
        name: compute_size_ratio(
            "gpcc_bytes", name, datasets, real_data, max_file_count=3, fields="x,y,z", model=model
        )
        for name in SPINNING_DATASETS
    }
    assert statistics.geometric_mean(size_ratios.values()) <= 0.45
    assert size_ratios["semantickitti"] <= 0.50
    assert max(size_ratios.values()) <= max_ratio


@pytest.mark.parametrize("name", [*SPINNING_DATASETS, "livox", "terrestrial", "rgbd"])
def test_frame_with_all_fields_is_smaller_than_cloudini(datasets, real_data, name):
    assert compute_size_ratio("cloudini_all_bytes", name, datasets, real_data) < (
        0.4 if name in SPINNING_DATASETS else 1
    )


@pytest.mark.parametrize("max_error", [0.005, 0.1])
@pytest.mark.parametrize("name", [*SPINNING_DATASETS, "livox", "terrestrial"])
def test_unordered_geometry_is_smaller_than_gpcc(datasets, real_data, name, max_error):
    settings = {"max_error": max_error, "fields": "x,y,z", "keep_order": False}
    assert compute_size_ratio("gpcc_bytes", name, datasets, real_data, **settings) < 1


@pytest.mark.parametrize(
    "directory", ["hesai_nebula", "hesai_opencalib", "ouster_monoforce", "spinning_misc"]
)
def test_spinning_sensors_use_range_image_mode(real_data, directory):
    for path in files.find_cloud_files(real_data / "train" / directory)[0]:
        points = files.read_cloud(path).points
        layout = codec.info(assert_round_trip(points)).layout
        assert layout.beam_points > 0.99 * count_valid_points(points), path


def test_exactly_fitting_sweep_preserves_column_order(real_data):
    points = files.read_cloud(real_data / "train" / "ouster_autoware" / "test.pcd").points
    assert count_section_bits(assert_round_trip(points), "beam order") < 0.01 * points.size


def test_cached_calibration_matches_fresh_fit_size_on_kitti(real_data):
    encoder = codec.Encoder(fields="x,y,z")
    for path in files.find_cloud_files(real_data / "train" / "hdl64_kitti_tracking")[0][:4]:
        cloud = files.read_cloud(path)
        sizes = len(encoder.encode(cloud)), len(codec.encode(cloud, fields="x,y,z"))
        assert max(sizes) < min(1.02 * min(sizes), 27_500)


@pytest.mark.parametrize(
    "bag", ["hesai_32_ros2_mcap", "ouster_os0_128_ros2_mcap", "velodyne_vlp16_ros2_db3"]
)
def test_recorded_driver_messages_use_range_image_mode(real_data, bag):
    with AnyReader([real_data / "bags" / bag]) as reader:
        connection, _, raw = next(reader.messages())
        points = pointcloud2.from_message(reader.deserialize(raw, connection.msgtype)).points
    frame = assert_round_trip(points)
    assert len(frame) < points.nbytes / 10
    assert codec.info(frame).layout.beam_points > 0.99 * count_valid_points(points)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_solid_state_cloud_with_a_diverging_pose_fit_encodes(real_data):
    points = files.read_cloud(real_data / "train" / "robosense_nebula" / "e1_0.pcd").points
    assert_round_trip(points, lattice="beam")
