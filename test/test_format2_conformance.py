"""Format 2's conformance vectors, and the sample frames of its models. These tests need no ROS."""

import golden
import pytest
from conformance import (
    FORMAT2_PREFIX,
    FORMAT2_STREAMS,
    PARTIAL_FORMAT2_STREAMS,
    assert_prefixes_match_index,
    read_stream_entry,
    read_vector_frames,
)
from support import FORMAT2_MODELS
from torch_devices import TORCH_DEVICES

from octattention_ros import codec
from octattention_ros.backends.selection import create_torch_model
from octattention_ros.codec.container import SectionPayloads, SectionType, parse_container
from octattention_ros.codec.sample_streams import read_sample_frames
from octattention_ros.codec.syntax import parse_levels
from octattention_ros.models.weights import SHIPPED_MODELS, ModelFamily, load_weights

RANGE_IMAGE, OCTREE = SectionType.RANGE_IMAGE_GEOMETRY, SectionType.OCTREE_GEOMETRY


def test_vectors_cover_every_shipped_format2_model():
    names = {name for name in SHIPPED_MODELS if load_weights(name).family == ModelFamily.DENSE}
    assert names == {settings["model"] for _, settings in FORMAT2_STREAMS.values()}


@pytest.mark.parametrize("name", FORMAT2_STREAMS)
def test_stream_decodes_to_pinned_clouds(name):
    decoder, frames = codec.Decoder(device="cpu"), read_vector_frames(name)
    digests = [golden.compute_cloud_digest(decoder.decode(data)) for data in frames]
    assert digests == list(read_stream_entry("streams", name).values())
    last_frame, settings = codec.info(frames[-1]), FORMAT2_STREAMS[name][1]
    assert (last_frame.model, last_frame.layout.format_version) == (settings["model"], 2)
    # Rate control may keep too few points for a sensor fit.
    if "lattice" in settings and "max_bytes" not in settings:
        assert (last_frame.layout.beam_points > 0) == (settings["lattice"] == "beam")
    assert (last_frame.reference is not None) == ("keyframe_interval" in settings)


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("name", FORMAT2_STREAMS)
def test_torch_backend_decodes_stream_to_pinned_clouds(name, device):
    decoder, frames = codec.Decoder(device="cpu"), read_vector_frames(name)
    decoder.model = create_torch_model(load_weights(FORMAT2_STREAMS[name][1]["model"]), device)
    digests = [golden.compute_cloud_digest(decoder.decode(data)) for data in frames]
    assert digests == list(read_stream_entry("streams", name).values())
    assert decoder.model.device == device


@pytest.mark.parametrize("model", FORMAT2_MODELS)
@pytest.mark.parametrize(
    ("case_name", "section_type", "expected_count"),
    [
        ("range_image_gop", RANGE_IMAGE, 2),
        ("range_image_attribute_gop", RANGE_IMAGE, 2),
        ("range_image_four_slices", RANGE_IMAGE, 4),
        ("range_image_long_gop", RANGE_IMAGE, 1),
        ("octree_gop", OCTREE, 2),
        ("octree_tile_boundaries", OCTREE, 2),
    ],
)
def test_last_level_has_expected_slice_count(model, case_name, section_type, expected_count):
    data = read_vector_frames(f"{FORMAT2_PREFIX}{model}_{case_name}")[-1]
    levels = parse_levels(SectionPayloads(parse_container(data)[0]).get_all(section_type))
    assert len(levels[-1]) == expected_count


@pytest.mark.parametrize("name", PARTIAL_FORMAT2_STREAMS)
def test_prefixes_decode_to_pinned_clouds_and_error_bounds(name):
    assert_prefixes_match_index(name)


@pytest.mark.parametrize(
    "name", ["depth_image", "elevation_grid", "scan_curves", "merged", "lossless"]
)
def test_sensor_streams_use_a_sensor_model(name):
    for data in read_vector_frames(f"{FORMAT2_PREFIX}realtime_{name}"):
        layout = codec.info(data).layout
        assert layout.beam_points > 10 * layout.cartesian_points


@pytest.mark.parametrize(
    ("name", "section_type"),
    [("point_sequence", SectionType.POINT_SEQUENCE), ("tiles", SectionType.TILE)],
)
def test_map_streams_have_their_section_type(name, section_type):
    (data,) = read_vector_frames(f"{FORMAT2_PREFIX}realtime_{name}")
    assert SectionPayloads(parse_container(data)[0]).get_all(section_type)


@pytest.mark.parametrize("model", [*FORMAT2_MODELS, "best"])
def test_sample_frames_cover_both_geometry_modes_intra_and_inter(model):
    decoder, cases = codec.Decoder(device="cpu"), set()
    for data in read_sample_frames(f"{model}.*"):
        frame = codec.info(data)
        assert frame.model == model, "run tools/write_sample_frames.py"
        assert decoder.decode(data).size == frame.layout.points
        cases.add((frame.layout.beam_points > 0, frame.reference is not None))
    assert len(cases) == 4
