"""Invalid settings, clouds, frames and weights raise errors that name the cause."""

import golden
import msgpack
import numpy as np
import pytest
import recordings
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import apply_layout, sort_unstably
from support import create_cloud, create_sweep, write_weights_file

from octattention_ros import codec
from octattention_ros.backends.selection import diagnose_cuda
from octattention_ros.cloud import MAX_POINTS
from octattention_ros.codec.container import (
    PREAMBLE_SIZE,
    SectionType,
    parse_container,
    read_format_version,
    serialise_container,
)
from octattention_ros.models.weights import load_weights


def encode_small_sweep(model):
    return codec.encode(create_sweep("velodyne", beams=8, firings=64), model=model)


@pytest.fixture(scope="module", params=["fast", "fast_format1"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def data(model):
    return encode_small_sweep(model)


@pytest.fixture(scope="module")
def two_partition_frame(model):
    points = sort_unstably(apply_layout(recordings.create_sweep(0, 12, 300), "firings_with_ring"))
    points["z"][::40] += 0.1
    points["x"][100:110] = points["y"][100:110] = 0.001
    points[500:520] = points[500]
    data = codec.encode(points, lattice="beam", model=model)
    assert min(codec.info(data).layout.beam_points, codec.info(data).layout.cartesian_points) > 0
    return data


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_error", value) for value in (-1, float("nan"), float("inf"), "0.02", True)),
        *(("fields", value) for value in ("x,y", "", [], 3, ["x", "y", "z", 4])),
        *(("threads", value) for value in (0, 1.5, 10**6)),
        *(("field_tolerance", value) for value in ("t", "t=-1", "t=nan", "x=1", {"t": "1"}, 3)),
        *(("keyframe_interval", value) for value in (0, 2.5, "10")),
        ("window_step", 1),
        ("lattice", "polar"),
        ("keep_order", "no"),
        ("device", "tpu"),
        ("model", "slow"),
        ("model", None),
        ("max_eror", 0.02),
    ],
)
def test_encoder_rejects_invalid_setting(name, value):
    with pytest.raises(ValueError, match=name):
        codec.Encoder(**{name: value})


def test_encoder_rejects_setting_for_missing_field():
    with pytest.raises(ValueError, match=r"no field \['colour'\]"):
        codec.encode(create_sweep(), fields="x,y,z,colour")
    with pytest.raises(ValueError, match=r"field_tolerance names \['colour'\]"):
        codec.encode(create_sweep(), field_tolerance="colour=1")


def test_cuda_is_selected_or_rejected_with_reason(data, model):
    if reason := diagnose_cuda():
        with pytest.raises(ValueError, match=reason):
            codec.decode(data, device="cuda")
        assert codec.Decoder(model=model).model.device == "cpu"
    else:
        assert codec.Decoder(model=model, device="cuda").model.device == "cuda"


XYZ_FIELDS = [("x", "f4"), ("y", "f4"), ("z", "f4")]
OVERLAPPING_FIELDS = {"names": list("xyz"), "formats": ["f4"] * 3, "offsets": [0, 2, 8]}


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros((5, 2)), "shape"),
        (np.zeros((5, 3), int), "int64"),
        (None, "structured array"),
        (np.zeros(5, XYZ_FIELDS[:2]), "no z"),
        (np.zeros((2, 2, 2), XYZ_FIELDS), "shape"),
        (np.zeros(5, [*XYZ_FIELDS, ("label", "U4")]), "'label'"),
        (np.zeros(5, [*XYZ_FIELDS[:2], ("z", "f4", 2)]), "'z' must be one number"),
        (np.zeros(5, OVERLAPPING_FIELDS), "overlap"),
        (np.zeros((1, 2000)), "limit of 1,024"),
        (np.broadcast_to(create_cloud([1, 2, 3]), MAX_POINTS + 1), "limit of 67,108,864"),
    ],
)
def test_encoder_rejects_invalid_cloud(points, message):
    with pytest.raises(ValueError, match=message):
        codec.encode(points)


def test_decoder_rejects_every_truncation_and_corrupt_byte(data):
    decoder = codec.Decoder()
    for offset in range(len(data)):
        for invalid_data in (
            data[:offset],
            data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :],
        ):
            with pytest.raises(codec.DecodeError):
                decoder.decode(invalid_data)


def test_container_error_names_cause(data):
    for invalid_data, cause in [
        (b"ply\nformat", "not an octattention frame"),
        (data[:4] + b"\x63" + data[5:], "format version 99"),
        (data[:-3], "truncated"),
        (data[:-1] + bytes([data[-1] ^ 1]), "fails its checksum"),
        (data + b"\0", "1 trailing bytes"),
    ]:
        with pytest.raises(codec.DecodeError, match=cause):
            codec.decode(invalid_data)


@settings(max_examples=250)
@given(st.data())
def test_mutation_with_valid_crcs_never_gives_wrong_values(data, two_partition_frame, draws):
    data = draws.draw(st.sampled_from([data, two_partition_frame]))
    sections, _ = parse_container(data)
    index = draws.draw(st.integers(1, len(sections) - 1))
    payload = bytearray(sections[index].payload)
    offset = draws.draw(st.integers(0, max(len(payload) - 1, 0)))
    payload[offset : offset + draws.draw(st.integers(0, 2))] = draws.draw(st.binary(max_size=3))
    sections[index] = sections[index]._replace(payload=bytes(payload))
    try:
        decoded = codec.decode(serialise_container(sections, read_format_version(data)))
    except codec.DecodeError:
        return
    assert decoded.tobytes() == codec.decode(data).tobytes()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ([2**16, 2**16], "past the limit"),
        ([64, 9], "malformed"),
        ("", "shape must be of type tuple"),
    ],
)
def test_decoder_rejects_invalid_header_shape(data, shape, cause):
    (header, *remaining_sections), _ = parse_container(data)
    values = msgpack.unpackb(header.payload, strict_map_key=False)
    values[2] = shape
    with pytest.raises(codec.DecodeError, match=cause):
        codec.decode(
            serialise_container(
                [header._replace(payload=msgpack.packb(values)), *remaining_sections],
                read_format_version(data),
            )
        )


@pytest.mark.parametrize("error_type", [TypeError, IndexError, KeyError, OverflowError])
def test_decoder_fault_is_not_reported_as_malformed_frame(data, error_type, monkeypatch):
    def raise_error(*_):
        raise error_type

    monkeypatch.setattr("octattention_ros.codec.decoder.decode_frame", raise_error)
    with pytest.raises(error_type):
        codec.decode(data)


def replace_element(tree, path, value):
    """Return nested lists `tree` with `value` at the indices `path`."""
    if not path:
        return value
    index, *subpath = path
    return [*tree[:index], replace_element(tree[index], subpath, value), *tree[index + 1 :]]


@pytest.mark.parametrize(
    ("stream_name", "section_name", "path", "value", "cause"),
    [
        ("fast_fields", "HEADER", [0, 0], None, "field layout must be a list"),
        ("fast_fields", "HEADER", [0, 0, 2], -1, "offset and shape of field 'x'"),
        ("fast_fields", "HEADER", [0, 3, 3], [""], "offset and shape of field 'palette'"),
        ("fast_fields", "HEADER", [1], 2**64 - 1, "point_step must"),
        ("fast_fields", "HEADER", [2], [2500.0], "shape must"),
        ("fast_fields", "HEADER", [13], 0, "scan_period must be in 1.."),
        ("fast_fields", "OCTREE_PARAMETERS", [1], 2**64 - 1, "corner must fit int64"),
        ("fast_fields", "OCTREE_GEOMETRY", [], 0, "int in place of a list"),
        ("fast_fields", "OCTREE_GEOMETRY", [0], None, "NoneType in place of a list"),
        ("fast_fields", "ATTRIBUTE", [], 0, "list or bytes, got int"),
        ("fast_fields", "ATTRIBUTE", [0, 5], 2**64 - 1, "must fit int64"),
        ("fast_fields", "ATTRIBUTE", [0, 8], 2, "palette index"),
        ("fast_cartesian_unordered", "HEADER", [2], [5000], "leaves for 5000 points"),
    ],
)
def test_decoder_rejects_invalid_section_value(stream_name, section_name, path, value, cause):
    sections, _ = parse_container(golden.read_frames(stream_name)[0])
    index = [section.section_type.name for section in sections].index(section_name)
    tree = replace_element(msgpack.unpackb(sections[index].payload), path, value)
    sections[index] = sections[index]._replace(payload=msgpack.packb(tree))
    with pytest.raises(codec.DecodeError, match=cause):
        codec.decode(serialise_container(sections, format_version=1))


def test_decoder_rejects_octree_without_geometry():
    sections, _ = parse_container(golden.read_frames("paper_ordered")[0])
    sections = [
        section for section in sections if section.section_type != SectionType.OCTREE_GEOMETRY
    ]
    with pytest.raises(codec.DecodeError, match="no levels"):
        codec.decode(serialise_container(sections, format_version=1))


def create_channel_record(method=1, scan_type=0):
    return [method, scan_type, 0, 0.0, 0.0, 0, 1, b"", 0, b"", b""]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([create_channel_record(scan_type=7)], "scan_type must be in 0..1, got 7"),
        ([create_channel_record(method=4)], "method must be in 0..3, got 4"),
        ([create_channel_record()] * 3, "got 3 channels"),
        (b"x123", "method tag must be .*b'p' or b'z', got b'x'"),
    ],
)
def test_decoder_rejects_invalid_format1_attribute_section(content, cause):
    data = encode_small_sweep("fast_format1")
    (*geometry_sections, field, checksum), _ = parse_container(data)
    invalid_section = field._replace(payload=msgpack.packb(content))
    with pytest.raises(codec.DecodeError, match=cause):
        codec.decode(
            serialise_container(
                [*geometry_sections, invalid_section, checksum], read_format_version(data)
            )
        )


def test_decoder_rejects_misordered_sections_and_nonzero_padding(data):
    (header, *geometry_sections, field, checksum), _ = parse_container(data)
    with pytest.raises(codec.DecodeError, match="section 3 is out of order"):
        codec.decode(
            serialise_container(
                [header, field, *geometry_sections, checksum], read_format_version(data)
            )
        )
    zeros, ones = (
        serialise_container(
            [
                header,
                *geometry_sections,
                field,
                checksum._replace(payload=checksum.payload + padding),
            ],
            read_format_version(data),
        )
        for padding in (b"\0\0", b"\0\1")
    )
    assert codec.decode(zeros).tobytes() == codec.decode(data).tobytes()
    with pytest.raises(codec.DecodeError, match="checksum"):
        codec.decode(ones)


def test_info_describes_frame_and_prefix(data, model):
    complete, prefix = codec.info(data), codec.info(data[: len(data) // 2])
    assert (complete.complete, prefix.complete) == (True, False)
    assert (prefix.layout.shape, prefix.model, prefix.layout.max_error) == (
        (64, 8),
        model,
        0.02,
    )
    assert prefix.error_reached > 0.02
    assert sum(size for _, size in complete.sections) == len(data) - PREAMBLE_SIZE
    assert prefix.sections == complete.sections[: len(prefix.sections)]
    assert "field ring" in dict(complete.sections)


def test_decoder_requires_custom_weights_and_also_loads_shipped_weights(data, tmp_path):
    custom_weights_path = write_weights_file(
        tmp_path / "own.safetensors", decision_bias=np.zeros(256, np.int32)
    )
    custom_data = codec.encode(create_sweep(), model=custom_weights_path)
    with pytest.raises(codec.DecodeError, match=load_weights(custom_weights_path).id.hex()):
        codec.decode(custom_data)
    decoder = codec.Decoder(model=custom_weights_path)
    assert (decoder.decode(custom_data).shape, decoder.decode(data).shape) == ((16, 256), (64, 8))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"out_bias": np.full(64, 2**24 - 5, np.int32)}, r"can reach 2\^24"),
        ({"out_weight": np.full((64, 64), 256, np.int16)}, "must lie from"),
        ({"out_weight": np.zeros((64, 64), np.float32)}, "must be int16"),
        ({"sigmoid": np.zeros(704, np.int32)}, "sigmoid must lie from 1"),
        ({"extra": np.zeros(1)}, "unexpected"),
    ],
)
def test_encoder_rejects_weights_that_allow_inexact_inference(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        codec.Encoder(model=write_weights_file(tmp_path / "bad.safetensors", **changes))


def test_encoder_rejects_non_weights_file():
    with pytest.raises(ValueError, match="not a usable weights file"):
        codec.Encoder(model=__file__)
