"""Format 1 never changes: every release must pass these vectors. These tests need no ROS."""

import hashlib
import random

import golden
import msgpack
import pytest
from conformance import (
    PACKET_MESSAGE_HEADER,
    PACKET_SETS,
    PARTIAL_STREAMS,
    REPORTS,
    STREAMS,
    assert_prefixes_match_index,
    create_largest_erasure_code,
    create_packets,
    create_report,
    read_packets,
    read_vector_frames,
    read_vector_index,
)
from torch_devices import requires_cuda

from octattention_ros import codec
from octattention_ros.backends.selection import create_torch_model
from octattention_ros.codec.container import SectionPayloads, SectionType, parse_container
from octattention_ros.codec.syntax import parse_levels
from octattention_ros.models.weights import load_weights
from octattention_ros.transport.packets import Packet, reassemble_frame
from octattention_ros.transport.receiver import PacketReceiver
from octattention_ros.transport.receiver_reports import ReceiverReport

RANGE_IMAGE, OCTREE = SectionType.RANGE_IMAGE_GEOMETRY, SectionType.OCTREE_GEOMETRY
# The number of entropy-coded streams in each of the last levels of the last frame.
STREAM_COUNTS = [
    ("range_image_gop", RANGE_IMAGE, [1, 2, 2, 2, 2, 2, 2]),
    ("range_image_best_gop", RANGE_IMAGE, [1, 2, 2, 2, 2, 2]),
    ("range_image_2047_nodes", RANGE_IMAGE, [1, 1]),
    ("range_image_2048_nodes", RANGE_IMAGE, [1, 2]),
    ("two_partition_gop", RANGE_IMAGE, [2, 2]),
    ("two_partition_gop", OCTREE, [1]),
    ("octree_gop", OCTREE, [2, 4, 6]),
    ("octree_best_gop", OCTREE, [2, 4, 4]),
    ("octree_tile_boundaries", OCTREE, [1, 2, 2, 2, 4]),
    ("octree_max_depth", OCTREE, [1] * 21),
    ("paper_two_streams", OCTREE, [1, 2]),
    ("paper_max_depth", OCTREE, [2] + [1] * 20),
]


@pytest.mark.parametrize("name", STREAMS)
def test_stream_decodes_to_pinned_clouds(name):
    decoder = codec.Decoder(device="cpu")
    digests = [
        golden.compute_cloud_digest(decoder.decode(data)) for data in read_vector_frames(name)
    ]
    assert digests == list(read_vector_index("streams")[name].values())


@requires_cuda
@pytest.mark.parametrize("name", STREAMS)
def test_stream_decodes_to_pinned_clouds_on_cuda(name):
    frames, decoder = read_vector_frames(name), codec.Decoder(device="cpu")
    decoder.model = create_torch_model(load_weights(codec.info(frames[0]).model), "cuda")
    digests = [golden.compute_cloud_digest(decoder.decode(data)) for data in frames]
    assert digests == list(read_vector_index("streams")[name].values())


@pytest.mark.parametrize("name", STREAMS)
def test_stream_has_one_keyframe_and_then_inter_frames(name):
    is_inter = [codec.info(data).reference is not None for data in read_vector_frames(name)]
    assert is_inter == [False] + [True] * (len(is_inter) - 1)
    assert is_inter[-1] == name.endswith("_gop")


@pytest.mark.parametrize(("name", "section_type", "expected_counts"), STREAM_COUNTS)
def test_stream_reaches_size_dependent_paths(name, section_type, expected_counts):
    payloads = SectionPayloads(parse_container(read_vector_frames(name)[-1])[0])
    levels = parse_levels(payloads.get_all(section_type))
    assert list(map(len, levels))[-len(expected_counts) :] == expected_counts


def test_attribute_streams_reach_palette_and_channel_limits():
    def read_channels(name):
        payloads = SectionPayloads(parse_container(read_vector_frames(name)[0])[0])
        return msgpack.unpackb(payloads.get_all(SectionType.ATTRIBUTE)[0])

    palette_size_index = 8
    assert read_channels("attribute_max_palette")[0][palette_size_index] == 2048
    assert len(read_channels("attribute_max_channels")) == 16


@pytest.mark.parametrize("name", PARTIAL_STREAMS)
def test_prefixes_decode_to_pinned_clouds_and_error_bounds(name):
    assert_prefixes_match_index(name)


@pytest.mark.parametrize("name", PACKET_SETS)
def test_packets_serialise_to_and_parse_from_pinned_bytes(name):
    pinned_packets, expected = read_packets(name), create_packets(name)
    digest = hashlib.sha256(msgpack.packb(pinned_packets)).hexdigest()
    assert digest == read_vector_index("packets")[name]
    assert [packet.to_bytes() for packet in expected] == pinned_packets
    assert list(map(Packet.from_bytes, pinned_packets)) == expected


def receive_packets(datagrams):
    """Return the frames that a receiver has delivered after `datagrams` and a timeout."""
    now = 0.0
    receiver = PacketReceiver(lambda: now)
    received = [item for datagram in datagrams for item in receiver.add_packet(datagram)]
    now = 10.0
    return [(item.message_header, item.frame) for item in received + receiver.poll()]


@pytest.mark.parametrize("name", PACKET_SETS)
def test_receiver_repairs_frame_from_pinned_packets(name):
    stream_name, _, _, fine_count, _ = PACKET_SETS[name]
    datagrams = read_packets(name)
    expected = [(PACKET_MESSAGE_HEADER, golden.read_frames(stream_name)[0])]
    assert receive_packets(datagrams[:fine_count]) == expected
    assert receive_packets(datagrams[-fine_count:]) == expected
    assert receive_packets(random.Random(0).sample(datagrams, fine_count)) == expected


@pytest.mark.parametrize("name", ["two_layers", "over_256_packets"])
def test_receiver_recovers_coarse_layer_from_pinned_parity_packets(name):
    stream_name, section_count, coarse_count, _, _ = PACKET_SETS[name]
    datagrams, data = read_packets(name), golden.read_frames(stream_name)[0]
    prefix = data[: codec.info(data).prefixes[section_count - 1][0]]
    assert receive_packets(datagrams[-coarse_count:]) == [(PACKET_MESSAGE_HEADER, prefix)]
    assert receive_packets(datagrams[1 - coarse_count :]) == []


def test_largest_erasure_code_has_pinned_parity():
    data, layout, payloads = create_largest_erasure_code()
    digest = hashlib.sha256(b"".join(payloads)).hexdigest()
    assert digest == read_vector_index("erasure_code")["16384_packets"]
    assert (
        reassemble_frame(dict(list(enumerate(payloads))[-layout.fine.data_shard_count :]), layout)
        == data
    )


@pytest.mark.parametrize("name", REPORTS)
def test_report_serialises_to_and_parses_from_pinned_bytes(name):
    report, data = create_report(name), read_vector_index("reports")[name]
    assert report.to_bytes().hex() == data
    assert ReceiverReport.from_bytes(bytes.fromhex(data)) == report
