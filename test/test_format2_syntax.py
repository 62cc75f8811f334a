"""Format 2's extension points: skippable sections and tagged header entries."""

import struct
import zlib

import msgpack
import pytest
from support import create_sweep

from octattention_ros import codec
from octattention_ros.codec.container import PREAMBLE_SIZE, parse_container, serialise_container
from octattention_ros.models.weights import load_weights

HEADER_ENTRY_COUNT, MODEL_ID_TAG = 17, 7


@pytest.fixture(scope="module")
def frames():
    """A frame of each format version, by version."""
    points = create_sweep("velodyne", beams=8, firings=64)
    return {1: codec.encode(points, model="fast_format1"), 2: codec.encode(points)}


def insert_section(data, index, section_type):
    """Return `data` with a section of `section_type` before its section `index`."""
    offset = PREAMBLE_SIZE + sum(section.size for section in parse_container(data)[0][:index])
    body = struct.pack("<BI", section_type, 3) + b"new"
    return data[:offset] + body + struct.pack("<I", zlib.crc32(body)) + data[offset:]


def read_header_entries(data):
    return msgpack.unpackb(parse_container(data)[0][0].payload, strict_map_key=False)


def replace_header(data, entries):
    (header, *other_sections), _ = parse_container(data)
    sections = [header._replace(payload=msgpack.packb(entries)), *other_sections]
    return serialise_container(sections, codec.info(data).layout.format_version)


def test_frame_has_the_format_version_of_its_model(frames):
    assert [data[:PREAMBLE_SIZE] for data in frames.values()] == [b"OCTA\x01", b"OCTA\x02"]


@pytest.mark.parametrize("section_type", [128, 200, 255])
def test_skippable_section_is_ignored_between_any_two_sections(frames, section_type):
    decoder, expected = codec.Decoder(), codec.decode(frames[2]).tobytes()
    labels = [label for label, _ in codec.info(frames[2]).sections]
    for index in range(1, len(labels)):
        data = insert_section(frames[2], index, section_type)
        assert decoder.decode(data).tobytes() == expected
        actual_labels = [label for label, _ in codec.info(data).sections]
        assert actual_labels == [*labels[:index], "skippable", *labels[index:]]


def test_skippable_section_does_not_change_partial_decodes(frames):
    decoder = codec.Decoder()
    for index, (length, error) in enumerate(codec.info(frames[2]).prefixes[:-1], 1):
        prefix = insert_section(frames[2][:length], index, 128)
        expected = decoder.decode(frames[2][:length], partial=True)
        assert decoder.decode(prefix, partial=True).tobytes() == expected.tobytes()
        assert codec.info(prefix).error_reached == error


@pytest.mark.parametrize(
    ("format_version", "index", "section_type", "cause"),
    [
        (2, 1, 17, "section 2: type must be in 1..16, got 17"),
        (2, 1, 127, "got 127"),
        (2, 0, 128, "section 1: type must be in 1..16, got 128"),
        (2, 1000, 128, "12 trailing bytes"),
        (1, 1, 128, "section 2: type must be in 1..13, got 128"),
    ],
)
def test_decoder_rejects_unskippable_section(frames, format_version, index, section_type, cause):
    with pytest.raises(codec.DecodeError, match=cause):
        codec.decode(insert_section(frames[format_version], index, section_type))


def test_decoder_verifies_crc_of_skippable_section(frames):
    with pytest.raises(codec.DecodeError, match="section 2 fails its checksum"):
        codec.decode(insert_section(frames[2], 1, 128).replace(b"new", b"old", 1))


@pytest.mark.parametrize("entry", [{64: 1}, {1000: [b"", {"key": None}]}, {2**64 - 1: "text"}])
def test_unknown_optional_header_entry_is_ignored(frames, entry):
    data = replace_header(frames[2], read_header_entries(frames[2]) | entry)
    assert codec.info(data).layout == codec.info(frames[2]).layout
    assert codec.decode(data).tobytes() == codec.decode(frames[2]).tobytes()


@pytest.mark.parametrize("tag", [HEADER_ENTRY_COUNT + 1, 63, -1, "name", 64.0, None])
def test_decoder_rejects_unknown_required_header_entry(frames, tag):
    data = replace_header(frames[2], read_header_entries(frames[2]) | {tag: 0})
    for read_frame in (codec.info, codec.decode):
        with pytest.raises(codec.DecodeError, match=f"at least 64, got {tag!r}"):
            read_frame(data)


def test_header_omits_defaults_and_requires_entries_without_one(frames):
    entries, all_values = read_header_entries(frames[2]), read_header_entries(frames[1])
    assert len(entries) < len(all_values) == HEADER_ENTRY_COUNT
    explicit_frame = replace_header(frames[2], dict(enumerate(all_values)) | entries)
    # Only format 1 estimates a scan period for this cloud.
    expected = codec.info(frames[2]).layout._replace(
        scan_line=codec.info(frames[1]).layout.scan_line
    )
    assert codec.info(explicit_frame).layout == expected
    del entries[MODEL_ID_TAG]
    with pytest.raises(codec.DecodeError, match="model_id must be of type bytes"):
        codec.decode(replace_header(frames[2], entries))


def test_each_format_rejects_the_header_syntax_of_the_other(frames):
    values = read_header_entries(frames[1])
    for format_version, entries, cause in [
        (1, [*values, 0], "must have 17 entries, got 18"),
        (1, {str(tag): value for tag, value in enumerate(values)}, "must be a list"),
        (1, dict(enumerate(values)), "map key"),
        (2, values, "must be a map"),
    ]:
        with pytest.raises(codec.DecodeError, match=cause):
            codec.decode(replace_header(frames[format_version], entries))


@pytest.mark.parametrize(("format_version", "model"), [(1, "fast"), (2, "fast_format1")])
@pytest.mark.parametrize("partial", [False, True])
def test_decoder_rejects_model_of_other_format_version(frames, format_version, model, partial):
    entries = read_header_entries(frames[format_version])
    entries[MODEL_ID_TAG] = load_weights(model).id
    data = replace_header(frames[format_version], entries)
    with pytest.raises(codec.DecodeError, match=f"got a frame of version {format_version}"):
        codec.decode(data[:-1] if partial else data, partial=partial)
