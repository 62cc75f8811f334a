"""Conformance vectors that reach the size-dependent paths of a decoder.

`golden.py` has a small stream for each coding tool. This module adds full-size streams, the partial
decodes of both sets, packets and receiver reports. All inputs are simulated. Run it to write the
vectors that are missing; it never replaces one. With `--rewrite-format2` it first deletes the
vectors of format 2, which is valid only while no release has shipped their weights.
"""

import argparse
import hashlib
import itertools
import json
import shutil
from dataclasses import replace
from unittest import mock

import golden
import msgpack
import numpy as np
import recordings
from support import FORMAT2_MODELS, create_cloud, create_stationary_sweeps

from octattention_ros import codec, simulate
from octattention_ros.codec import tiles
from octattention_ros.simulate import cameras
from octattention_ros.simulate.layouts import DRIVERS, apply_driver_layout
from octattention_ros.simulate.merged import drive_merged, generate_random_mounts
from octattention_ros.simulate.objects import generate_voxelised_object
from octattention_ros.simulate.scan_curves import SCAN_CURVE_GENERATORS
from octattention_ros.simulate.scene import generate_room
from octattention_ros.simulate.sensors import (
    create_spinning_sensor,
    generate_curve_sensor,
    simulate_sweep,
)
from octattention_ros.transport.packets import FecLayer, FecLayout, Packet, packetise_frame
from octattention_ros.transport.receiver_reports import ReceiverReport

DIRECTORY = golden.GOLDEN_DIRECTORY / "conformance"
FORMAT2_PREFIX = "format2/"  # of the names of streams and indices: their subdirectory
XYZ_ONLY = {"fields": "x,y,z"}
UNORDERED = XYZ_ONLY | {"keep_order": False}
RANGE_IMAGE, OCTREE = {"lattice": "beam"}, {"lattice": "cartesian"}
INTER = {"keyframe_interval": 100}
BEST, PAPER = {"model": "best_format1"}, {"model": "paper", "max_error": 0, "keep_order": False}


def simulate_drive(driver, beam_count, firing_count, sweep_count):
    return list(itertools.islice(simulate.drive(driver, beam_count, firing_count), sweep_count))


def simulate_recording(transform, layout, beam_count, firing_count, sweep_count):
    sweeps = (
        recordings.create_sweep(0, beam_count, firing_count, 9 + i / 4) for i in range(sweep_count)
    )
    return [recordings.apply_layout(transform(sweep), layout) for sweep in sweeps]


def simulate_camera_clouds():
    """Return an organised colour cloud, and the same without its invalid pixels."""
    rng = np.random.default_rng(0)
    cloud = cameras.simulate_depth_cloud(cameras.generate_random_camera(rng, 320), rng)
    return [cloud, cameras.remove_invalid_pixels(cloud)]


def simulate_curve_clouds():
    """Return one cloud of each kind of scanner."""
    rng, layout = np.random.default_rng(0), replace(DRIVERS["ouster_xyz"], ring_major=False)
    sensors = (generate_curve_sensor(rng, kind, 12_000) for kind in SCAN_CURVE_GENERATORS)
    sweeps = (simulate_sweep(generate_room(rng), sensor, rng, (0, 0, 1.0)) for sensor in sensors)
    return [apply_driver_layout(sweep, layout) for sweep in sweeps]


def simulate_merged_clouds():
    mounts = generate_random_mounts(
        [create_spinning_sensor(16, 1024)] * 2, np.random.default_rng(0)
    )
    return [next(drive_merged(mounts))]


def create_random_walk_cloud():
    """Return 3,000 points that fit no sensor model, each near the one before."""
    steps = np.random.default_rng(0).normal(0, 0.05, (3000, 3))
    return [create_cloud(steps.cumsum(0) + 1, intensity=(np.arange(3000) // 20).astype("u1"))]


def create_two_partition_sweeps():
    """Return sweeps with outliers, so that each frame has a range image and an octree."""
    sweeps = simulate_recording(lambda sweep: sweep, "firings_with_ring", 32, 1024, 2)
    for points in sweeps:
        points["z"][::40] += 0.1
        points["x"][5000:6100] = points["y"][5000:6100] = 0.001
        points["z"][5000:6100] = np.arange(1100) / 20
        points[9000:9300] = recordings.sort_unstably(points[9000:9300])
    return sweeps


def create_octree_cloud(node_counts):
    """Return an integer cloud whose octree has `node_counts` nodes in the levels below the root."""
    rng, cells = np.random.default_rng(0), np.zeros((1, 3), int)
    octants = np.array(list(np.ndindex(2, 2, 2)))
    for node_count in node_counts:
        priorities = rng.random((len(cells), 8)) + np.arange(8) / 2
        # Every node keeps a child. The corner cell comes first, and so stays the grid's origin.
        priorities[np.arange(len(cells)), rng.integers(0, 2, len(cells)) * 7] = -1
        priorities[0, [0, 7]] = -2, 1
        children = (2 * cells[:, None] + octants).reshape(-1, 3)
        cells = children[np.argsort(priorities, axis=None, kind="stable")[:node_count]]
    return [create_cloud(cells + 1, "i4")]


def create_repetitive_cloud():
    """Return 2¹⁸ points in repeated runs, which the point order's largest hash table predicts."""
    rng = np.random.default_rng(0)
    xyz = rng.integers(1, 32, (8192, 3))
    indices = rng.integers(0, len(xyz) - 256, (1024, 1)) + np.arange(256)
    return [create_cloud(xyz[indices.ravel()], "i2")]


def create_largest_palette_cloud():
    """Return a cloud with a field of 2,048 widely spaced values, most of them rare."""
    rng, point_count = np.random.default_rng(0), 1 << 15
    xyz = np.column_stack([*np.divmod(np.arange(point_count), 128), np.zeros(point_count)]) + 1
    ranks = xyz[:, 1].astype(int) + rng.integers(0, 2, point_count)
    ranks[:2048] = np.arange(2048)
    palette = np.cumsum(rng.integers(3, 9000, 2048)).astype("u4")
    return [create_cloud(xyz, "i2", palette=palette[ranks])]


def create_many_channel_cloud():
    """Return a cloud with a field of the maximum of 16 channels, and one with 17 values."""
    xyz = np.random.default_rng(0).integers(1, 33, (2000, 3)) * (1, 1, 0)
    values = (xyz[:, 1:2] + np.arange(17)).astype("u1")
    return [create_cloud(xyz, "i2", channels_16=values[:, :16], values_17=values)]


def create_padded_cloud():
    """Return 2¹⁹ invalid points: several pcodec chunks, and a frame padded to the size limit."""
    ramp = np.arange(1 << 19)
    return [create_cloud(np.full((len(ramp), 3), np.nan), serial=(ramp << 44).astype("u8"))]


STREAMS = {
    "range_image_gop": (lambda: simulate_drive("velodyne_flat", 64, 2048, 3), RANGE_IMAGE | INTER),
    "range_image_attributes": (lambda: simulate_drive("ouster", 128, 1024, 1), RANGE_IMAGE),
    "range_image_long_gop": (lambda: create_stationary_sweeps(20, 16, 512), RANGE_IMAGE | INTER),
    "range_image_dual_gop": (
        lambda: simulate_recording(recordings.add_second_returns, "firings_with_ring", 32, 1024, 2),
        RANGE_IMAGE | INTER,
    ),
    "range_image_deskewed_gop": (
        lambda: simulate_recording(recordings.deskew_sweep, "rings", 32, 2048, 3),
        RANGE_IMAGE | INTER | XYZ_ONLY,
    ),
    "range_image_best_gop": (
        lambda: simulate_drive("ouster_xyz", 64, 1024, 2),
        RANGE_IMAGE | INTER | BEST,
    ),
    "range_image_2047_nodes": (lambda: simulate_drive("ouster_xyz", 23, 177, 1), RANGE_IMAGE),
    "range_image_2048_nodes": (lambda: simulate_drive("ouster_xyz", 32, 126, 1), RANGE_IMAGE),
    "two_partition_gop": (create_two_partition_sweeps, RANGE_IMAGE | INTER),
    "octree_gop": (lambda: simulate_drive("ouster_xyzi", 64, 2048, 3), OCTREE | INTER),
    "octree_long_gop": (lambda: create_stationary_sweeps(6, 16, 256), OCTREE | INTER | UNORDERED),
    "octree_best_gop": (
        lambda: simulate_drive("ouster_xyz", 64, 768, 2),
        OCTREE | INTER | BEST | UNORDERED,
    ),
    "octree_best_surface": (
        lambda: [create_cloud(generate_voxelised_object(np.random.default_rng(0)) + 1)],
        BEST | UNORDERED | {"max_error": 0},
    ),
    "octree_tile_boundaries": (
        lambda: create_octree_cloud([2, 9, 64, 400, 1023, 1024, 8000, 32768, 32769, 40000]),
        OCTREE | UNORDERED | {"max_error": 0},
    ),
    "octree_max_depth": (
        lambda: create_octree_cloud(range(2, 2 + 21 * 4, 4)),
        OCTREE | {"max_error": 0},
    ),
    "octree_repeated_order": (create_repetitive_cloud, OCTREE | {"max_error": 0}),
    "paper_two_streams": (lambda: create_octree_cloud([2, 9, 40, 200, 1100, 8200, 8300]), PAPER),
    "paper_max_depth": (lambda: create_octree_cloud([2] * 19 + [12, 80]), PAPER),
    "attribute_max_palette": (create_largest_palette_cloud, OCTREE | {"max_error": 0}),
    "attribute_max_channels": (create_many_channel_cloud, OCTREE | {"max_error": 0}),
    "padded_frame": (create_padded_cloud, {}),
}
# The coding tools of `golden`, for each format 2 model.
SMALL_FORMAT2_STREAMS = {
    f"{FORMAT2_PREFIX}{model}_{name.removeprefix('fast_')}": (
        create_clouds,
        settings | {"model": model},
    )
    for model in FORMAT2_MODELS
    for name, (create_clouds, settings) in golden.CASES.items()
    if name.startswith("fast_")
}
_LARGE_FORMAT2_CASES = {
    "range_image_gop": (lambda: simulate_drive("velodyne_flat", 64, 2048, 2), RANGE_IMAGE | INTER),
    "range_image_attribute_gop": (
        lambda: simulate_drive("ouster", 48, 1000, 2),
        RANGE_IMAGE | INTER,
    ),
    "range_image_four_slices": (
        lambda: simulate_drive("ouster_xyz", 128, 2049, 1),
        RANGE_IMAGE | {"max_error": 0.2},
    ),
    "octree_gop": (lambda: simulate_drive("ouster_xyzi", 64, 768, 2), OCTREE | INTER),
    **{
        name: STREAMS[name]
        for name in ("range_image_long_gop", "octree_tile_boundaries", "octree_max_depth")
    },
}
LARGE_FORMAT2_STREAMS = {
    f"{FORMAT2_PREFIX}{model}_{name}": (create_clouds, settings | {"model": model})
    for model in FORMAT2_MODELS
    for name, (create_clouds, settings) in _LARGE_FORMAT2_CASES.items()
}
# `best` differs from the others in its networks alone, so one stream for each of them suffices.
LARGE_FORMAT2_STREAMS |= {
    f"{FORMAT2_PREFIX}best_{name}": (create_clouds, settings | {"model": "best"})
    for name, (create_clouds, settings) in {
        "range_image_gop": (
            lambda: simulate_drive("velodyne_flat", 48, 1024, 2),
            RANGE_IMAGE | INTER,
        ),
        "octree_gop": (
            lambda: simulate_drive("ouster_xyz", 32, 512, 2),
            OCTREE | INTER | UNORDERED,
        ),
        "octree_surface": golden.CASES["best_surface"],
    }.items()
}
# The other kinds of partition and frame, which do not depend on the model.
LARGE_FORMAT2_STREAMS |= {
    f"{FORMAT2_PREFIX}realtime_{name}": (create_clouds, settings | {"model": "realtime"})
    for name, (create_clouds, settings) in {
        "depth_image": (simulate_camera_clouds, {}),
        "elevation_grid": (lambda: [cameras.simulate_elevation_grid(np.random.default_rng(0))], {}),
        "scan_curves": (simulate_curve_clouds, {}),
        "merged": (simulate_merged_clouds, {}),
        "point_sequence": (create_random_walk_cloud, {}),
        "tiles": (create_random_walk_cloud, OCTREE),
        "lossless": (lambda: simulate_drive("velodyne_flat", 16, 1024, 1), {"max_error": 0}),
        "progressive": (
            lambda: simulate_drive("ouster_xyz", 32, 1024, 1),
            UNORDERED | {"progressive": True},
        ),
    }.items()
}
FORMAT2_STREAMS = SMALL_FORMAT2_STREAMS | LARGE_FORMAT2_STREAMS
# Each has a golden stream, the number of sections in the coarse layer, the numbers of packets that
# the coarse and the fine layer need, and the total number of packets.
PACKET_SETS = {
    "no_parity": ("fast_beam_ordered", 0, 2, 2, 2),
    "one_data_packet": ("fast_beam_capped", 3, 1, 1, 3),
    "two_layers": ("fast_both_lattices", 4, 6, 17, 23),
    "over_256_packets": ("fast_ouster", 4, 100, 200, 300),
}
PACKET_MESSAGE_HEADER = [1_700_000_000, 123_456_789, "lidar"]
# The sweep number, serial number and clock are close to wrapping around.
STREAM_ID, SWEEP_NUMBER, FIRST_SERIAL, FIRST_SEND_TIME_MS = 0x89ABCDEF, 2**32 - 2, 65530, 2**32 - 9
REPORTS = {
    "typical": (STREAM_ID, 513, 996, 0.015625, 250_000.0, 0.03125, 0.125, 2.5, 0.25, 0x01020304),
    "zero": (0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0),
    "maximum": (2**32 - 1, 65535, 65534, 2.0**127, 2.0**126, 2.0**125, 1.0, 1e3, 0.5, 2**32 - 2),
}


def read_vector_index(name):
    path = DIRECTORY / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def read_stream_entry(index_name, stream_name):
    """Return the entry of `stream_name` in the index `index_name` of its format version."""
    prefix = FORMAT2_PREFIX if stream_name in FORMAT2_STREAMS else ""
    return read_vector_index(prefix + index_name)[stream_name]


def read_vector_frames(name):
    """Return the frames of a stream of this module or of `golden`."""
    if name in golden.CASES:
        return golden.read_frames(name)
    return [
        (DIRECTORY / file_name).read_bytes() for file_name in read_stream_entry("streams", name)
    ]


def read_packets(name):
    return msgpack.unpackb((DIRECTORY / f"{name}.packets").read_bytes())


def decode_prefixes(decoder, frame, prefix_lengths):
    """Return the point count and the digest of the sorted points for each prefix of `frame`."""
    clouds = (decoder.decode(frame[:length], partial=True) for length in prefix_lengths)
    sorted_clouds = (points[np.lexsort([points[axis] for axis in "zyx"])] for points in clouds)
    return [f"{len(points)} {golden.compute_cloud_digest(points)[:16]}" for points in sorted_clouds]


def assert_prefixes_match_index(name):
    *reference_frames, data = read_vector_frames(name)
    decoder, prefixes = codec.Decoder(device="cpu"), read_stream_entry("prefixes", name)
    for reference_frame in reference_frames:
        decoder.decode(reference_frame)
    lengths = list(map(int, prefixes))
    digests, errors = zip(*(entry.rsplit(maxsplit=1) for entry in prefixes.values()), strict=True)
    assert decode_prefixes(decoder, data, lengths) == list(digests)
    actual_errors = [codec.info(data[:length]).error_reached for length in lengths]
    np.testing.assert_allclose(actual_errors, list(map(float, errors)), rtol=1e-6)


def create_packets(name):
    stream_name, section_count, coarse_count, fine_count, total_count = PACKET_SETS[name]
    message_header, frame = msgpack.packb(PACKET_MESSAGE_HEADER), golden.read_frames(stream_name)[0]
    coarse_size = (
        section_count and len(message_header) + codec.info(frame).prefixes[section_count - 1][0]
    )
    coarse_layer = FecLayer(size=coarse_size, data_shard_count=coarse_count)
    fine_layer = FecLayer(
        size=len(message_header + frame) - coarse_size, data_shard_count=fine_count
    )
    layout = FecLayout(shard_count=total_count, coarse=coarse_layer, fine=fine_layer)
    return [
        Packet(
            stream_id=STREAM_ID,
            sequence=SWEEP_NUMBER,
            serial=(FIRST_SERIAL + index) % 2**16,
            sent_ms=(FIRST_SEND_TIME_MS + index) % 2**32,
            shard_index=index,
            fec_layout=layout,
            payload=payload,
        )
        for index, payload in enumerate(packetise_frame(message_header + frame, layout))
    ]


def create_report(name):
    # By keyword, so that reordering the fields of `ReceiverReport` changes the bytes.
    keywords = (
        "stream_id serial packet_count age receive_rate queue_delay loss_rate mean_burst_length"
        " recent_loss_rate last_undecodable_sequence"
    )
    return ReceiverReport(**dict(zip(keywords.split(), REPORTS[name], strict=True)))


def create_largest_erasure_code():
    """Return the data, layout and payloads of a sweep with the maximum of 16,384 packets."""
    data = hashlib.shake_128(b"octattention").digest(50_001)
    layers = {"coarse": FecLayer(10_001, 5001), "fine": FecLayer(40_000, 12_000)}
    layout = FecLayout(shard_count=16_384, **layers)
    return data, layout, packetise_frame(data, layout)


def _write_file(file_name, data):
    with (DIRECTORY / file_name).open("xb") as file:
        file.write(data)


def _write_stream(name):
    create_clouds, settings = (STREAMS | FORMAT2_STREAMS)[name]
    encoder = codec.Encoder(**{"model": golden.DEFAULT_MODEL} | settings, device="cpu")
    decoder = codec.Decoder(device="cpu")
    digests = {}
    tile_size = 200 if name.endswith("_tiles") else tiles.TILE_POINT_COUNT  # any size is valid
    with mock.patch.object(tiles, "TILE_POINT_COUNT", tile_size):
        frames = list(map(encoder.encode, create_clouds()))
    for index, frame in enumerate(frames):
        _write_file(file_name := f"{name}.{index:02}.oct", frame)
        digests[file_name] = golden.compute_cloud_digest(decoder.decode(frame))
    return digests


def _describe_prefixes(name):
    """Decode the last frame after each section or, if it is slow to decode, inside its geometry."""
    *reference_frames, frame = read_vector_frames(name)
    decoder, frame_info = codec.Decoder(device="cpu"), codec.info(frame)
    for reference_frame in reference_frames:
        decoder.decode(reference_frame)
    prefixes = frame_info.prefixes[:-1]
    if name in STREAMS | LARGE_FORMAT2_STREAMS or name.startswith("paper"):
        labels = [label for label, _ in frame_info.sections]
        prefixes = [prefixes[i] for i, label in enumerate(labels) if "geometry" in label]
        prefixes = prefixes[-4:-2] or prefixes[:1]
    digests = decode_prefixes(decoder, frame, [length for length, _ in prefixes])
    return {
        f"{length:07}": f"{digest} {error!r}"
        for (length, error), digest in zip(prefixes, digests, strict=True)
    }


def _write_packets(name):
    data = msgpack.packb([packet.to_bytes() for packet in create_packets(name)])
    _write_file(f"{name}.packets", data)
    return hashlib.sha256(data).hexdigest()


def _extend_index(index_name, names, create_entry):
    index = read_vector_index(index_name)
    for name in names:
        if name not in index:
            index[name] = create_entry(name)
            text = json.dumps(index, indent=1, sort_keys=True)
            (DIRECTORY / f"{index_name}.json").write_text(text + "\n")


PARTIAL_STREAMS = [
    *(name for name in golden.CASES if name != "paper_overlapping"),
    "range_image_gop",
    "octree_gop",
    "two_partition_gop",
]
PARTIAL_FORMAT2_STREAMS = [
    name
    for name in FORMAT2_STREAMS
    if name.endswith(("_gop", "_inter", "_ordered", "_both_lattices"))
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewrite-format2", action="store_true")
    if parser.parse_args().rewrite_format2:
        shutil.rmtree(DIRECTORY / FORMAT2_PREFIX, ignore_errors=True)
    (DIRECTORY / FORMAT2_PREFIX).mkdir(parents=True, exist_ok=True)
    _extend_index(f"{FORMAT2_PREFIX}streams", FORMAT2_STREAMS, _write_stream)
    _extend_index(f"{FORMAT2_PREFIX}prefixes", PARTIAL_FORMAT2_STREAMS, _describe_prefixes)
    _extend_index("streams", STREAMS, _write_stream)
    _extend_index("prefixes", PARTIAL_STREAMS, _describe_prefixes)
    _extend_index("packets", PACKET_SETS, _write_packets)
    _extend_index("reports", REPORTS, lambda name: create_report(name).to_bytes().hex())
    _extend_index(
        "erasure_code",
        ["16384_packets"],
        lambda _: hashlib.sha256(b"".join(create_largest_erasure_code()[2])).hexdigest(),
    )
