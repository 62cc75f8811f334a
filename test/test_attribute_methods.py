"""The attribute methods of format 2: planes, tables and differences, and their invalid records."""

import contextlib
import functools

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import create_cloud

from octattention_ros import codec
from octattention_ros.codec.attributes.inter_prediction import _requantise_values
from octattention_ros.codec.attributes.quantisation import QuantisationParameters
from octattention_ros.codec.attributes.records import PredictionMethod
from octattention_ros.codec.container import (
    Section,
    SectionType,
    parse_container,
    serialise_container,
)
from octattention_ros.codec.encoder import attribute_mode_decision
from octattention_ros.codec.encoder.frame_encoding import EncodedFrame
from octattention_ros.codec.encoder.gop_control import GopController
from octattention_ros.codec.entropy.delta_coding import encode_deltas
from octattention_ros.codec.entropy.residual_coding import (
    ResidualStreams,
    add_residuals,
    encode_residuals,
)
from octattention_ros.codec.kernel_warmup import encode_warmup_streams
from octattention_ros.codec.verification import verify_reconstruction

ROW_COUNT, COLUMN_COUNT = 16, 256
METHOD_TAG, SCAN_TYPE_TAG, REFERENCE_TAG, STREAM_TAG = 0, 1, 2, 10
encode = functools.partial(codec.encode, model="realtime", threads=1)


def create_points(column_count=COLUMN_COUNT):
    """Return a firing-major sweep with a field for each method."""
    rng = np.random.default_rng(0)
    column, row = np.indices((column_count, ROW_COUNT)).reshape(2, -1)
    azimuth, elevation = column * (2 * np.pi / column_count), 0.03 * row - 0.2
    ranges = 10 + np.sin(5 * azimuth) + rng.normal(0, 0.3, len(row))
    directions = np.cos(azimuth), np.sin(azimuth), np.tan(elevation)
    xyz = np.stack(directions, 1) * (ranges * np.cos(elevation))[:, None]
    intensity = np.rint(300 + 80 * np.sin(3 * azimuth + row) + rng.normal(0, 4, len(row)))
    jitter = rng.integers(0, 9000, column_count + 40)
    return create_cloud(
        xyz,
        intensity=intensity.astype("f4"),
        ambient=(intensity + rng.normal(0, 4, len(row))).astype("u2"),
        ring=(row * 7 % ROW_COUNT).astype("u2"),
        time=(column / 1799 + row / 433_000 - 0.13).astype("f4"),
        stamp=1.7e9 + column / 1799 + row / 433_000,
        destaggered=(97_000 * np.arange(len(jitter)) + jitter)[column + row % 4 * 12].astype("u4"),
        packet=(np.arange(len(row)) // 100 * 1234).astype("u4"),
        range=np.rint(1000 * ranges).astype("u4"),
    )


def read_records(data):
    """Return the unpacked payload of each attribute of the frame `data`, by name."""
    names = codec.info(data).layout.dtype.names[3:]
    payloads = [
        msgpack.unpackb(section.payload, strict_map_key=False)
        for section in parse_container(data)[0]
        if section.section_type == SectionType.ATTRIBUTE
    ]
    return dict(zip(names, payloads, strict=True))


def replace_records(data, records):
    payloads = iter(map(msgpack.packb, records.values()))
    sections = [
        Section(section.section_type, next(payloads))
        if section.section_type == SectionType.ATTRIBUTE
        else section
        for section in parse_container(data)[0]
    ]
    return serialise_container(sections, 2)


def is_inter_plane(data, name):
    (record,) = read_records(data)[name]
    return record[METHOD_TAG] == PredictionMethod.PLANE and msgpack.unpackb(record[STREAM_TAG])[0]


@contextlib.contextmanager
def exclude_adaptive_methods():
    """Select planes regardless of how well the shipped weights suit synthetic data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attribute_mode_decision, "_MIN_ADAPTIVE_GAIN", 1)
        yield


@pytest.fixture(scope="module")
def frame():
    with exclude_adaptive_methods():
        return encode(create_points(), lattice="beam")


@pytest.mark.parametrize(
    ("name", "method", "max_bits_per_point"),
    [
        ("intensity", PredictionMethod.PLANE, 6),
        ("ambient", PredictionMethod.PLANE, 6),
        ("ring", PredictionMethod.TABLE, 0.1),
        ("time", PredictionMethod.TABLE, 1.2),
        ("stamp", PredictionMethod.TABLE, 0.6),
        ("destaggered", PredictionMethod.TABLE, 1.4),
        ("packet", PredictionMethod.DIFFERENCE, 0.15),
        ("range", PredictionMethod.TABLE, 5.7),
    ],
)
def test_field_uses_expected_method(frame, name, method, max_bits_per_point):
    (record,) = read_records(frame)[name]
    assert record[METHOD_TAG] == method
    assert 8 * len(record[STREAM_TAG]) < max_bits_per_point * ROW_COUNT * COLUMN_COUNT


@pytest.mark.parametrize("lattice", ["beam", "cartesian"])
@pytest.mark.parametrize("layout", ["complete", "sparse", "outliers", "shuffled"])
@exclude_adaptive_methods()
def test_layout_round_trips_with_any_thread_count(lattice, layout):
    points, rng = create_points(), np.random.default_rng(1)
    if layout == "sparse":
        points = points[rng.random(len(points)) < 0.7]
    elif layout == "outliers":
        extra_points = points[:30].copy()
        extra_points["z"] += rng.normal(0, 3, 30)
        extra_points["x"][:10] = np.nan
        points = np.concatenate([points, extra_points])
    elif layout == "shuffled":
        points = rng.permutation(points)
    data = encode(points, lattice=lattice)
    assert encode(points, lattice=lattice, threads=3) == data
    verify_reconstruction(points, codec.decode(data, threads=3), 0.02)


@exclude_adaptive_methods()
def test_plane_with_two_slices_and_reference_round_trips():
    points = create_points(3100)[["x", "y", "z", "intensity", "ambient"]]
    data = encode(points, threads=2)
    (record,) = read_records(data)["ambient"]
    assert (record[METHOD_TAG], record[REFERENCE_TAG]) == (PredictionMethod.PLANE, 1)
    assert len(msgpack.unpackb(record[STREAM_TAG])[-1]) == 2
    verify_reconstruction(points, codec.decode(data, threads=2), 0.02)


def test_neighbour_model_references_plane(monkeypatch):
    monkeypatch.setattr(attribute_mode_decision, "_MIN_ADAPTIVE_GAIN", 0.3)
    points = create_points()
    points["ambient"] = 900 - points["intensity"]
    data = encode(points, threads=2)
    (record,) = read_records(data)["ambient"]
    assert (record[METHOD_TAG], record[REFERENCE_TAG]) == (PredictionMethod.NEIGHBOURS, 1)
    assert read_records(data)["intensity"][0][METHOD_TAG] == PredictionMethod.PLANE
    verify_reconstruction(points, codec.decode(data, threads=2), 0.02)


@exclude_adaptive_methods()
def test_inter_planes_round_trip_across_quantisations_and_recode_as_keyframes(monkeypatch):
    keyframes, select_frame_type = [], GopController.select_frame_type

    def record_keyframe(self, frame: EncodedFrame, context):
        keyframes.append(serialise_container(frame.encode_keyframe(context).sections, 2))
        return select_frame_type(self, frame, context)

    monkeypatch.setattr(GopController, "select_frame_type", record_keyframe)
    encoder = codec.Encoder(model="realtime", lattice="beam", keyframe_interval=9)
    decoder, points = codec.Decoder(), create_points()
    for index, (scale, offset) in enumerate([(1, 0), (1, 0), (1, 77), (0.5, 0)]):
        sweep = points.copy()
        sweep["intensity"] = points["intensity"] * scale + offset
        data = encoder.encode(sweep)
        assert is_inter_plane(data, "intensity") == (index > 0)
        assert not is_inter_plane(keyframes[-1], "intensity")
        verify_reconstruction(sweep, decoder.decode(data), 0.02)
        verify_reconstruction(sweep, codec.decode(keyframes[-1]), 0.02)


def test_requantisation_selects_nearest_value():
    source = QuantisationParameters(0.5, 10, 2, b"")  # 5, 6, 7, ...
    target = QuantisationParameters(0.25, 16, 4, b"", 3, encode_deltas(np.array([0, 2, 9])))
    assert _requantise_values(np.arange(7), source, target).tolist() == [0, 1, 1, 1, 1, 2, 2]
    assert _requantise_values(np.arange(3), target, source).tolist() == [-1, 1, 8]


def test_warmup_streams_use_planes_and_tables():
    frames = [data for _, frames in encode_warmup_streams("realtime", 2) for data in frames]
    fields = [field for data in frames for field in read_records(data).values()]
    methods = {field[0].get(METHOD_TAG) for field in fields if isinstance(field, list)}
    assert methods >= {PredictionMethod.PLANE, PredictionMethod.TABLE}
    assert is_inter_plane(frames[5], "intensity")


@settings(max_examples=150)
@given(
    st.integers(0, 999),
    st.sampled_from([1, 2, 3, 700]),
    st.integers(0, 53),
    st.sampled_from([0, 0.005, 0.05, 1]),
)
def test_residuals_round_trip(seed, count, bit_length, nonzero_fraction):
    rng = np.random.default_rng(seed)
    residuals = rng.integers(1 - (1 << bit_length), 1 << bit_length, count)
    residuals *= rng.random(count) < nonzero_fraction
    contexts, values = rng.integers(0, 32, count, np.uint8), np.full(count, 5)
    add_residuals(encode_residuals(residuals, contexts), contexts, values)
    assert np.array_equal(values - 5, residuals)


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        (ResidualStreams(b"\x01" * 9, b""), "index must be below 3"),
        (ResidualStreams(b"", b"\0"), "even length"),
        (ResidualStreams(b"\x01" * 9, b"\0\0"), "histogram must have"),
    ],
)
def test_invalid_residual_stream_is_rejected(streams, message):
    with pytest.raises(ValueError, match=message):
        add_residuals(streams, np.zeros(3, np.uint8), np.zeros(3, np.int64))


@pytest.mark.parametrize(
    ("name", "entry_index", "value", "message"),
    [
        ("intensity", 0, True, "no reference frame has this channel"),
        ("intensity", 1, 0, "default_value must be in"),
        ("intensity", 2, 1 << 22, "max_value must be in"),
        ("intensity", 3, bytes(129), "bin edge codes are invalid"),
        ("intensity", 5, [], "slices must be 1 byte strings"),
        ("intensity", 5, [7], "slices must be 1 byte strings"),
        ("intensity", 5, [b"abc"], "rANS stream must have"),
        ("time", 0, 255, "rounding must be in"),
        ("range", 1, 1 << 63, "range_scale must be in"),
        ("time", 2, 5, "column_term_count must be"),
        ("time", 3, 1 << 40, "max_column_shift must be in"),
        ("ring", 3, 1, "column shifts must be in"),
        ("packet", 0, 1 << 63, "step must be below"),
    ],
)
def test_invalid_stream_entry_is_rejected(frame, name, entry_index, value, message):
    records = read_records(frame)
    entries = msgpack.unpackb(records[name][0][STREAM_TAG])
    entries[entry_index] = value
    records[name][0][STREAM_TAG] = msgpack.packb(entries)
    with pytest.raises(codec.DecodeError, match=message):
        codec.decode(replace_records(frame, records))


@pytest.mark.parametrize(
    ("name", "tag", "value", "message"),
    [
        ("ring", METHOD_TAG, 8, "method must be in 0..7"),
        ("ring", SCAN_TYPE_TAG, 1, "scan_type must be 0 on a range image"),
        ("ring", REFERENCE_TAG, 1, "method 5 with scan_type 0 cannot reference method 4"),
        ("intensity", REFERENCE_TAG, 1, "reference_channel_offset must be in 0..0"),
        ("ring", 11, 0, "tag must be in"),
    ],
)
def test_invalid_record_entry_is_rejected(frame, name, tag, value, message):
    records = read_records(frame)
    records[name][0][tag] = value
    with pytest.raises(codec.DecodeError, match=message):
        codec.decode(replace_records(frame, records))


def test_corrupt_stream_is_rejected_or_decodes_unchanged(frame):
    rng, expected, rejection_count = np.random.default_rng(0), codec.decode(frame).tobytes(), 0
    decoder = codec.Decoder(threads=1)
    for _ in range(160):
        records = read_records(frame)
        (record,) = records[rng.choice(list(records))]
        stream = bytearray(record[STREAM_TAG])
        stream[rng.integers(min(len(stream), rng.choice([16, 200, 9999])))] = rng.integers(256)
        record[STREAM_TAG] = bytes(stream)
        try:
            assert decoder.decode(replace_records(frame, records)).tobytes() == expected
        except codec.DecodeError:
            rejection_count += 1
    assert rejection_count > 120


def test_colour_bands_share_their_differences():
    rng, encoder = np.random.default_rng(0), codec.Encoder(model="realtime")
    grey = np.repeat(rng.integers(-9, 10, 700).cumsum() % 200, rng.integers(1, 6, 700))
    offsets = {"red": 0, "green": 7, "blue": 20}
    bands = {name: (256 * (grey + offset)).astype("u2") for name, offset in offsets.items()}
    points = create_cloud(rng.normal(0, 0.05, (len(grey), 3)).cumsum(axis=0), **bands)
    for data in (encoder.encode(points), encoder.encode(points)):
        verify_reconstruction(points, codec.decode(data), 0.02)
        sizes = dict(codec.info(data).sections)
        assert sizes["field green"] + sizes["field blue"] < sizes["field red"] / 2
