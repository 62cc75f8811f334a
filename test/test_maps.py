"""Maps and surveys: tiled frames and point sequences."""

import laspy
import msgpack
import numpy as np
import pytest
from support import count_section_bits, create_cloud

from octattention_ros import codec, files
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.codec import tiles
from octattention_ros.codec.container import SectionType, parse_container, serialise_container
from octattention_ros.codec.verification import verify_frame, verify_reconstruction
from octattention_ros.settings import EncoderSettings


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_POINT_COUNT", 100)


def create_map(point_count=1500):
    rng = np.random.default_rng(0)
    xyz = rng.normal(0, 0.2, (point_count, 3)).cumsum(axis=0)
    xyz[rng.random(point_count) < 0.05] = np.nan
    xyz[7] = 1e30
    return create_cloud(xyz, intensity=rng.integers(0, 50, point_count).astype("u1"))


def count_tiles(frame):
    return sum(label == "tile" for label, _ in codec.info(frame).sections)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1500,), {"keyframe_interval": 4}),
        ((1500,), {"max_error": 0}),
        ((1500,), {"keep_order": False}),
        ((1, 1500), {"max_range": 6, "fields": "x,y,z"}),
        ((17, 200), {"max_range": 6}),
    ],
)
def test_tiled_frame_keeps_guarantee_and_layout(shape, settings):
    points = create_map(np.prod(shape)).reshape(shape)
    cloud = Cloud(points, is_dense=True, row_padding=4, metadata={"crs": b"local"})
    frame = codec.encode(cloud, model="realtime", **settings)
    decoded = codec.Decoder().decode_cloud(frame)
    assert count_tiles(frame) >= 8
    verify_frame(cloud, frame, decoded.points, EncoderSettings.from_mapping(settings))
    assert (decoded.metadata, decoded.is_dense) == (cloud.metadata, True)
    assert codec.info(frame).layout.shape == decoded.points.shape


@pytest.mark.usefixtures("small_tiles")
def test_tiled_frame_is_independent_of_thread_count():
    xyz = np.random.default_rng(1).normal(size=(1300, 3)).astype("f4")
    frames = [codec.encode(xyz, model="realtime", threads=count) for count in (1, 3)]
    assert frames[0] == frames[1]
    assert np.linalg.norm(codec.decode(frames[0], threads=3) - xyz, axis=1).max() <= 0.02


@pytest.mark.usefixtures("small_tiles")
def test_prefix_gives_its_tiles_and_malformed_tiles_are_rejected():
    points = create_map()
    frame = codec.encode(points, model="realtime")
    prefix = frame[: codec.info(frame).prefixes[3][0] + 5]
    assert len(codec.decode(prefix, partial=True)) == count_valid_points(points[:300])
    assert codec.info(prefix).error_reached == np.inf

    header, first, second, *others = parse_container(frame)[0]
    other_frame = codec.encode(points[:100][["x", "y", "z"]], model="realtime")
    cases = {
        "the tiles must have 1500 points, got 1400": [second],
        "checksum": [second, first],
        "keyframe without tiles": [first._replace(payload=frame), second],
        "a tile's dtype must be": [first._replace(payload=other_frame), second],
        "truncated": [first._replace(payload=first.payload[:-1]), second],
    }
    for message, leading_tiles in cases.items():
        with pytest.raises(codec.DecodeError, match=message):
            codec.decode(serialise_container([header, *leading_tiles, *others], 2))


def write_survey(path, point_count, scales, offsets, seed=0):
    """Write an airborne strip: a zigzag scan of terrain, with several echoes in its vegetation."""
    rng = np.random.default_rng(seed)
    pulses = np.sort(rng.integers(0, point_count * 9 // 10, point_count // 5))
    pulses = np.sort(np.append(np.arange(point_count * 4 // 5), pulses % (point_count // 4)))
    echo_counts = np.bincount(pulses)[pulses]
    echo_indices = np.arange(len(pulses)) - np.searchsorted(pulses, pulses)
    across = np.abs(pulses / 300 % 2 - 1) * 200 - 100
    heights = (echo_counts - 1 - echo_indices) * rng.uniform(2, 5, len(pulses))
    header = laspy.LasHeader(point_format=1, version="1.2")
    header.scales, header.offsets = scales, offsets
    las = laspy.LasData(header)
    across *= 1 - heights / 500
    las.x, las.y = 5e5 + 0.8 * across + pulses * 0.002, 54e5 + 0.6 * across - pulses * 0.003
    las.z = 100 + 3 * np.sin(across / 20) + heights + rng.normal(0, 0.03, len(pulses))
    las.intensity = rng.normal(200, 10, len(pulses)).astype("u2")
    las.gps_time = 3e5 + pulses * 1e-5
    las.return_number, las.number_of_returns = echo_indices.clip(max=6) + 1, echo_counts.clip(max=7)
    las.write(path)


@pytest.mark.parametrize("max_error", [0.02, 0])
@pytest.mark.parametrize(
    ("scales", "offsets"),
    [((0.01, 0.01, 0.01), (0, 0, 0)), ((0.01, 0.01, 0.001), (499_987.1234, 5_400_003.77, -3.2))],
)
def test_survey_frame_size_against_its_laz(tmp_path, scales, offsets, max_error):
    write_survey(path := tmp_path / "strip.laz", 10_000, scales, offsets)
    cloud = files.read_cloud(path)
    frame = codec.encode(cloud, model="realtime", max_error=max_error)
    verify_reconstruction(cloud.points, codec.decode(frame), max_error)
    assert count_section_bits(frame, "cartesian sequence") > 0
    # LAZ predicts a point from its echo number, which only pays without quantisation.
    assert len(frame) < (1 if max_error else 1.1) * path.stat().st_size


def test_frame_of_a_small_survey_is_below_its_laz(tmp_path):
    write_survey(path := tmp_path / "strip.laz", 500, (0.01, 0.01, 0.01), (0, 0, 0))
    cloud = files.read_cloud(path)
    frame = codec.encode(cloud, model="realtime")
    assert codec.Decoder().decode_cloud(frame).metadata == cloud.metadata
    assert len(frame) < path.stat().st_size


def encode_curve():
    times = np.linspace(0, 20, 600)
    points = create_cloud(
        np.column_stack([90 * np.sin(times), 70 * np.cos(1.3 * times), 9 * times])
    )
    points["x"][[5, 50, 500]] = np.nan, 1e30, -np.inf
    return points, codec.encode(points, model="realtime")


def test_point_sequence_keeps_invalid_points_and_outliers():
    points, frame = encode_curve()
    assert count_section_bits(frame, "cartesian sequence") > 0
    verify_reconstruction(points, codec.decode(frame), 0.02)
    prefix_size = next(size for size, error in codec.info(frame).prefixes if error == 0.02)
    assert len(codec.decode(frame[:prefix_size], partial=True)) == count_valid_points(points)


def test_point_sequence_is_a_reference_for_inter_frames():
    points, encoder = encode_curve()[0], codec.Encoder(model="realtime", keyframe_interval=3)
    decoder = codec.Decoder()
    for frame in [encoder.encode(points) for _ in range(3)]:
        verify_reconstruction(points, decoder.decode(frame), 0.02)


@pytest.mark.parametrize(
    ("entry_index", "value", "message"),
    [
        (0, b"c1", "exactly 15 values"),
        (0, b"c" + np.float64(np.nan).tobytes(), "grid must be within"),
        (1, b"\xff" * 99, "checksum"),
        (2, b"?", "method tag"),
    ],
    ids=range(4),
)
def test_malformed_point_sequence_is_rejected(entry_index, value, message):
    sections = parse_container(encode_curve()[1])[0]
    assert sections[1].section_type == SectionType.POINT_SEQUENCE
    entries = msgpack.unpackb(sections[1].payload)
    entries[entry_index] = value
    sections[1] = sections[1]._replace(payload=msgpack.packb(entries))
    with pytest.raises(codec.DecodeError, match=message):
        codec.decode(serialise_container(sections, 2))
