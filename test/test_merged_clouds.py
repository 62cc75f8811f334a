"""Merged clouds: one sensor partition for each segment of the cloud."""

import itertools

import msgpack
import numpy as np
import pytest
from support import create_cloud, create_sweep

from octattention_ros import codec
from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates
from octattention_ros.codec.container import SectionType, parse_container, serialise_container
from octattention_ros.codec.verification import verify_frame, verify_reconstruction
from octattention_ros.sensors.merged import segmentation
from octattention_ros.sensors.spinning.hypothesis_search import HypothesisSearch
from octattention_ros.simulate.merged import drive_merged, generate_random_mounts
from octattention_ros.simulate.sensors import create_spinning_sensor

SEGMENTS_TAG = 17


def generate_sweeps(count, driver="velodyne_flat", shapes=((16, 400), (8, 512), (12, 450)), seed=0):
    sensors = [create_spinning_sensor(*shape) for shape in shapes]
    mounts = generate_random_mounts(sensors, np.random.default_rng(seed))
    return list(itertools.islice(drive_merged(mounts, driver, seed=seed), count))


def find_sensor_starts(points):
    """Return the index of each sensor's first point, at which the field `time` restarts."""
    return [0, *(np.flatnonzero(np.diff(points["time"]) < 0) + 1)]


def list_segments(frame):
    return codec.info(frame).layout.segments


@pytest.fixture(scope="module")
def sweeps():
    return generate_sweeps(4)


@pytest.fixture(scope="module")
def frame(sweeps):
    return codec.encode(sweeps[0], model="realtime")


def test_merged_cloud_costs_about_the_sum_of_its_sweeps(sweeps, frame):
    starts = find_sensor_starts(sweeps[0])
    assert [segment.indices.start for segment in list_segments(frame)] == starts
    parts = np.split(sweeps[0], starts[1:])
    assert len(frame) < 1.02 * sum(len(codec.encode(part, model="realtime")) for part in parts)
    verify_reconstruction(sweeps[0], codec.decode(frame), 0.02)


def test_stream_tracks_varying_segments_without_a_search(sweeps, monkeypatch):
    encoder, decoder = codec.Encoder(model="realtime", keyframe_interval=8), codec.Decoder()
    for index, points in enumerate(sweeps):
        if index == 2:
            monkeypatch.delattr(HypothesisSearch, "search_ordered")
            monkeypatch.delattr(segmentation, "estimate_origin")
        frame = encoder.encode(points)
        starts = [segment.indices.start for segment in list_segments(frame)]
        assert starts == find_sensor_starts(points)
        verify_reconstruction(points, decoder.decode(frame), 0.02)
    assert len({tuple(find_sensor_starts(points)) for points in sweeps}) == len(sweeps)


def test_inter_frames_predict_each_partition(sweeps):
    encoder, decoder = codec.Encoder(model="realtime", keyframe_interval=8), codec.Decoder()
    frames = [encoder.encode(sweeps[0]) for _ in range(2)]
    assert codec.info(frames[1]).reference
    assert len(frames[1]) < 0.7 * len(frames[0])
    for frame in frames:
        verify_reconstruction(sweeps[0], decoder.decode(frame), 0.02)


def test_stream_survives_a_missing_and_a_reordered_sensor(sweeps):
    encoder, decoder = codec.Encoder(model="realtime", keyframe_interval=8), codec.Decoder()
    parts = np.split(sweeps[0], find_sensor_starts(sweeps[0])[1:])
    for order in ([0, 1, 2], [2, 0, 1], [0, 2], [0, 1, 2]):
        points = np.concatenate([parts[index] for index in order])
        frame = encoder.encode(points)
        assert len(list_segments(frame)) == len(order)
        verify_reconstruction(points, decoder.decode(frame), 0.02)


@pytest.mark.parametrize("shape", [(-1, 512), (-1,)])
def test_stacked_images_keep_their_rows(shape):
    (points,) = generate_sweeps(1, "ouster_xyzi", [(16, 512), (16, 512)])
    frame = codec.encode(points.reshape(shape), model="realtime")
    assert [len(segment.indices) for segment in list_segments(frame)] == [16 * 512] * 2
    order_sizes = [size for label, size in codec.info(frame).sections if label == "beam order"]
    assert max(order_sizes) < 60


@pytest.mark.parametrize("seed", range(8))
def test_guarantee_holds_for_random_merged_clouds(seed):
    rng = np.random.default_rng(seed)
    shapes = [(rng.integers(8, 17), rng.integers(400, 600)) for _ in range(rng.integers(2, 4))]
    driver = ["velodyne_flat", "hesai", "ouster_xyzi", "nebula"][seed % 4]
    (points,) = generate_sweeps(1, driver, shapes, seed)
    points = points.reshape(-1)
    for index in rng.integers(len(points), size=6):
        points["xyz"[index % 3]][index] = rng.choice([np.nan, np.inf, 1e30, 0.0, 37.0])
    settings = {"max_error": [0.02, 0.003, 0.2, 0.0][seed // 2], "keep_order": seed % 3 > 0}
    encoder = codec.Encoder(model="realtime", lattice="beam", **settings)
    frame = encoder.encode(points)
    assert len(codec.info(frame).layout.sensor_segments) > 1
    verify_frame(Cloud(points), frame, codec.decode(frame), encoder.settings)


def test_segment_without_a_sensor_model_goes_to_the_octree(sweeps):
    xyz = extract_coordinates(sweeps[0]).T
    noise = np.random.default_rng(0).normal(0, 5, (4000, 3))
    rings = np.append(np.zeros(4000, np.uint16), sweeps[0]["ring"])
    points = create_cloud(np.vstack([noise, xyz]), ring=rings)
    frame = codec.encode(points, model="realtime")
    assert [segment.partition_type for segment in list_segments(frame)] == [0, 1, 1, 1]
    verify_reconstruction(points, codec.decode(frame), 0.02)


def test_single_sensor_has_one_span():
    points = create_sweep("velodyne_flat", 32, 512)
    xyz = extract_coordinates(points)
    assert segmentation.find_sensor_spans(xyz, compute_valid_mask(xyz)) == []


def test_prefix_has_a_bound_only_with_all_partitions(frame):
    frame_info = codec.info(frame)
    labels = [label for label, _ in frame_info.sections]
    order_indices = [index for index, label in enumerate(labels) if label == "beam order"]
    counts = itertools.accumulate(item.partition_point_count for item in list_segments(frame))
    for index, point_count in zip(order_indices, counts, strict=True):
        length, error = frame_info.prefixes[index]
        assert len(codec.Decoder().decode(frame[:length], partial=True)) == point_count
        assert error == np.inf or index == order_indices[-1]


@pytest.mark.parametrize(
    ("entry_index", "value", "cause"),
    [
        (0, 0, "segment 0: size must be in 1"),
        (0, 9000, "the segments must have"),
        (1, 99, "segment 0: partition_type must be one of"),
        (1, 0, "partition_point_count must be in 0..0"),
        (2, 1 << 20, "partition_point_count must be in 1"),
        (2, 1.0, "partition_point_count must be of type int"),
    ],
)
def test_decoder_rejects_invalid_segments(frame, entry_index, value, cause):
    (header, *sections), _ = parse_container(frame)
    entries = msgpack.unpackb(header.payload, strict_map_key=False)
    entries[SEGMENTS_TAG][0][entry_index] = value
    data = serialise_container([header._replace(payload=msgpack.packb(entries)), *sections], 2)
    with pytest.raises(codec.DecodeError, match=cause):
        codec.decode(data)


def test_decoder_rejects_a_surplus_partition(frame):
    sections, _ = parse_container(frame)
    assert sections[1].section_type == SectionType.RANGE_IMAGE_PARAMETERS
    with pytest.raises(codec.DecodeError, match="expected 3 sensor partitions, got 4"):
        codec.decode(serialise_container([*sections[:2], *sections[1:]], 2))
