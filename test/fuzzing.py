"""Fuzz targets. Each uses its input bytes to mutate valid data, and recomputes the checksums.

A target returns if the mutation is rejected with the documented error or is harmless. Any other
exception is a fault, including the IndexError of an out-of-bounds access under NUMBA_BOUNDSCHECK=1.
"""

import contextlib
import functools
import io
import math
import pickle
import random
import sys

import conformance
import golden
import msgpack
import numpy as np
import safetensors.numpy
from support import ManualClock, create_sweep

from octattention_ros import codec
from octattention_ros.backends.selection import create_cpu_model
from octattention_ros.codec.container import (
    parse_container,
    read_format_version,
    serialise_container,
    translate_decode_errors,
)
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.jit import jit_loop
from octattention_ros.lanes import LANE_COUNT, trace_lanes
from octattention_ros.models.weights import ModelFamily, ModelWeights, load_weights
from octattention_ros.simulate.merged import drive_merged, generate_random_mounts
from octattention_ros.simulate.sensors import create_spinning_sensor
from octattention_ros.transport.packets import Packet, append_crc
from octattention_ros.transport.receiver import PacketReceiver
from octattention_ros.transport.receiver_reports import ReceiverReport
from octattention_ros.transport.sender import PacedSender
from octattention_ros.transport.settings import SenderSettings

SMALL_INTEGERS = [0, 1, 2, 3, 255, 256]
LARGE_INTEGERS = [2**16, 2**24, 2**26, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**64 - 1]
BOUNDARY_VALUES = {
    int: [*SMALL_INTEGERS, *LARGE_INTEGERS, -1, -(2**31), -(2**63)],
    float: [0.0, -1.0, 5e-324, 1e-30, 1e-9, 0.5, 199.0, 1e9, 1e300, math.inf, math.nan],
    bool: [False, True],
    str: ["", "x", "ring", "<f2", ">f8", "|b1", "<i8", "|u1", "O"],
}
MIXED_TYPE_VALUES = [None, 0, 1.0, b"", "", [], [[]], {}]


class DataProvider:
    """Derives random choices from the fuzzer's input bytes."""

    def __init__(self, data):
        self._stream = io.BytesIO(data)

    def draw_index(self, count):
        """Return an integer in 0..count - 1, or 0 if `count` is 0."""
        return int.from_bytes(self._stream.read(1 if count <= 256 else 3), "little") % max(count, 1)

    def draw_option(self, options):
        return options[self.draw_index(len(options))]

    def draw_bytes(self, byte_count):
        return self._stream.read(byte_count)


def mutate_bytes(data, provider):
    """Overwrite, insert or delete up to 4 bytes of `data`, or truncate it."""
    offset = provider.draw_index(min(len(data), provider.draw_option([16, 1 << 24])) + 1)
    new_bytes = provider.draw_bytes(provider.draw_index(5))
    removed_count = provider.draw_option([len(new_bytes), len(new_bytes), 0, 1, len(data)])
    return data[:offset] + new_bytes + data[offset + removed_count :]


def mutate_value(value, provider):
    """Change one leaf of the MessagePack tree `value`, or the length of one of its containers."""
    if isinstance(value, bytes):
        return mutate_payload(value, provider)
    if isinstance(value, dict) and value:
        key, entries = provider.draw_option(list(value)), dict(value)
        if provider.draw_index(4):
            return entries | {key: mutate_value(value[key], provider)}
        if provider.draw_index(4):  # an entry that had its default, or an unknown one
            options = provider.draw_option([*BOUNDARY_VALUES.values(), MIXED_TYPE_VALUES])
            return entries | {provider.draw_option([*range(19), 64]): provider.draw_option(options)}
        del entries[key]
        return entries
    if isinstance(value, list) and value:
        index, copy_count = provider.draw_index(len(value)), provider.draw_option([1] * 14 + [0, 2])
        element = mutate_value(value[index], provider) if copy_count == 1 else value[index]
        return [*value[:index], *[element] * copy_count, *value[index + 1 :]]
    if type(value) is int and abs(value) < 2**62 and provider.draw_index(2):
        return value + provider.draw_index(9) - 4
    if provider.draw_index(16):
        return provider.draw_option(BOUNDARY_VALUES.get(type(value), MIXED_TYPE_VALUES))
    return provider.draw_option(MIXED_TYPE_VALUES)


def mutate_payload(payload, provider):
    """Mutate `payload` as a MessagePack list or map if it is one, and otherwise as bytes."""
    with contextlib.suppress(ValueError, TypeError):
        tree = msgpack.unpackb(payload, strict_map_key=False)
        if isinstance(tree, list | dict) and provider.draw_index(8):
            return msgpack.packb(mutate_value(tree, provider))
    return mutate_bytes(payload, provider)


SEED_STREAMS = {}  # by model name


def get_seed_streams(model_name):
    if model_name not in SEED_STREAMS:
        SEED_STREAMS[model_name] = load_seed_streams(model_name)
    return SEED_STREAMS[model_name]


def load_seed_streams(model_name):
    """Return the frames and the last digest of each small stream of `model_name`.

    `best_format1` runs the same code as `fast_format1`.
    """
    if prefix := {"fast_format1": "fast", "paper": "paper_ordered"}.get(model_name):
        index = golden.read_index()
        names = [name for name in index if name.startswith(prefix)]
    else:
        index = conformance.read_vector_index(f"{conformance.FORMAT2_PREFIX}streams")
        streams = conformance.SMALL_FORMAT2_STREAMS
        names = [name for name, (_, settings) in streams.items() if settings["model"] == model_name]
    seed_streams = [
        (conformance.read_vector_frames(name), list(index[name].values())[-1]) for name in names
    ]
    return seed_streams + (encode_merged_streams() if model_name == "realtime" else [])


def encode_merged_streams():
    """Return seed streams with several segments: inter-coded, progressive and lossless."""
    mounts = generate_random_mounts([create_spinning_sensor(8, 400)] * 2, np.random.default_rng(1))
    points, streams = next(drive_merged(mounts))[["x", "y", "z", "ring"]], []
    for settings in (
        {"keyframe_interval": 2},
        {"progressive": True, "keep_order": False, "max_error": 0.1},
        {"progressive": True, "max_error": 0},
    ):
        encoder = codec.Encoder(model="realtime", lattice="beam", threads=1, **settings)
        frames = [encoder.encode(points) for _ in range(encoder.settings.keyframe_interval)]
        assert len(codec.info(frames[-1]).layout.sensor_segments) == 2
        *_, decoded = map(get_decoder().decode, frames)
        streams.append((frames, golden.compute_cloud_digest(decoded)))
    return streams


@functools.cache
def get_decoder():
    return codec.Decoder(device="cpu", threads=1)


def fuzz_frames(model_name, data):
    provider = DataProvider(data)
    (*reference_frames, frame), expected_digest = provider.draw_option(get_seed_streams(model_name))
    sections, _ = parse_container(frame)
    original_header = sections[0]
    for _ in range(provider.draw_option([1, 1, 1, 2, 4])):
        index = provider.draw_index(len(sections))
        copy_count = provider.draw_option([1] * 14 + [int(not sections[1:]), 2])
        section = sections[index]
        mutated_section = section._replace(payload=mutate_payload(section.payload, provider))
        sections[index : index + 1] = [mutated_section if copy_count == 1 else section] * copy_count
    if is_partial := not provider.draw_index(4):
        sections = sections[: provider.draw_index(len(sections)) + 1]
    mutated_frame = serialise_container(sections, read_format_version(frame))
    with contextlib.suppress(codec.DecodeError):
        codec.info(mutated_frame)
    for reference_frame in reference_frames:
        get_decoder().decode(reference_frame)
    with contextlib.suppress(codec.DecodeError):
        decoded = get_decoder().decode(mutated_frame, partial=is_partial)
        # A mutated header may validly describe the same values in another layout.
        if not is_partial and sections[0] == original_header:
            assert golden.compute_cloud_digest(decoded) == expected_digest


def create_sender(clock):
    """Return a sender that has the packets of one frame queued."""
    sender = PacedSender(SenderSettings(transport="packets", max_bitrate=2e6), clock)
    sender.record_sweep_arrival("topic")
    sender.allocate_frame_budget("topic")
    sender.enqueue_packets("topic", [1, 2, "lidar"], golden.read_frames("fast_both_lattices")[0])
    return sender


def drain_sender(sender, clock):
    """Advance `clock` by one second, and return the datagrams that `sender` releases."""
    datagrams = []
    for _ in range(200):
        clock.now += 0.005
        datagrams += [item[1] for item in sender.dequeue_next()[:1] if item]
    return datagrams


def mutate_datagram(datagram, provider):
    """Mutate `datagram` and recompute its CRC."""
    return append_crc(mutate_bytes(datagram[:-4], provider))


def fuzz_link_packets(data):
    provider, clock = DataProvider(data), ManualClock()
    datagrams, receiver = drain_sender(create_sender(clock), clock), PacketReceiver(clock)
    for _ in range(2 * len(datagrams)):
        clock.now += provider.draw_option([0, 0.001, 0.04, 3])
        datagram = provider.draw_option(datagrams)
        if provider.draw_index(2):
            datagram = mutate_datagram(datagram, provider)
        with contextlib.suppress(ValueError):
            for received_frame in receiver.add_packet(datagram):
                assert 0 < received_frame.completeness <= 1
        if report := receiver.create_report():
            ReceiverReport.from_bytes(report)


def fuzz_link_reports(data):
    provider, clock = DataProvider(data), ManualClock()
    sender = create_sender(clock)
    packet = Packet.from_bytes(drain_sender(sender, clock)[-1])
    float_options = [0.0, 1e-40, 0.01, 0.5, 1.0, 3.0, 1e5, 3e38]
    for _ in range(4):
        values = [provider.draw_option(float_options) for _ in range(6)]
        sequence_number = provider.draw_option(SMALL_INTEGERS)
        report = ReceiverReport(packet.stream_id, packet.serial, sequence_number, *values)
        datagram = report.to_bytes()
        if not provider.draw_index(4):
            datagram = mutate_datagram(datagram, provider)
        with contextlib.suppress(ValueError):
            sender.handle_report("topic", datagram)
        clock.now += provider.draw_option([0, 0.1, 3])
        sender.record_sweep_arrival("topic")
        if byte_budget := sender.allocate_frame_budget("topic"):
            assert 0 < byte_budget <= 2e6 / 8
            sender.enqueue_packets("topic", 0, golden.read_frames("fast_beam_capped")[0])
            drain_sender(sender, clock)


@functools.cache
def load_tensors(model_name):
    return safetensors.numpy.load(load_weights(model_name).file_bytes)


def fuzz_weights_files(model_names, data):
    provider = DataProvider(data)
    valid_tensors = load_tensors(provider.draw_option(model_names))
    tensors = dict(valid_tensors)
    for _ in range(provider.draw_index(3)):
        values = valid_tensors[name := provider.draw_option(sorted(valid_tensors))]
        tensors.pop(name, None)
        limit = np.iinfo(values.dtype).min if provider.draw_index(2) else np.iinfo(values.dtype).max
        mutations = [values[:0], values[1:], values.T, values[None], values.ravel()[0], values // 2]
        mutations.append(values.astype(provider.draw_option("bBhiqf?")))
        mutations += [np.full_like(values, limit), values * 0]
        names = [name] * 5 + [name + "2", name.partition(".")[2], "paper.window"]
        name = provider.draw_option(names)
        tensors[name] = np.array(provider.draw_option(mutations), order="C")
    file_bytes = safetensors.numpy.save(tensors)
    if not provider.draw_index(3):
        header_end = 8 + int.from_bytes(file_bytes[:8], "little")
        header = mutate_bytes(file_bytes[8:header_end], provider)
        file_bytes = len(header).to_bytes(8, "little") + header + file_bytes[header_end:]
    try:
        weights = ModelWeights.from_bytes(file_bytes)
    except ValueError:
        return
    is_dense = weights.family == ModelFamily.DENSE
    geometry_mode = provider.draw_option(["beam" if is_dense else "auto", "cartesian"])
    gop_length, decoder = 2 if is_dense else 1, get_decoder()
    encoder = codec.Encoder(
        lattice=geometry_mode, keyframe_interval=gop_length, device="cpu", threads=1
    )
    encoder.model = create_cpu_model(weights)
    decoder.add_model(weights)
    for points in [create_sweep("velodyne_flat", 4, 40)] * gop_length:
        verify_reconstruction(points, decoder.decode(encoder.encode(points)), 0.02)


TARGETS = {
    "fast_frames": functools.partial(fuzz_frames, "fast"),
    "realtime_frames": functools.partial(fuzz_frames, "realtime"),
    "format1_frames": functools.partial(fuzz_frames, "fast_format1"),
    "paper_frames": functools.partial(fuzz_frames, "paper"),
    "link_packets": fuzz_link_packets,
    "link_reports": fuzz_link_reports,
    "weights_files": functools.partial(fuzz_weights_files, ["realtime", "fast"]),
    "format1_weights_files": functools.partial(
        fuzz_weights_files, ["fast_format1"] * 7 + ["paper"]
    ),
}


def run_seeds(target_name, run_count):
    """Run a target on the pseudo-random inputs of the seeds 0..run_count - 1."""
    for seed in range(run_count):
        try:
            TARGETS[target_name](random.Random(seed).randbytes(256))
        except Exception as error:
            raise AssertionError(f"fuzz target {target_name} failed with seed {seed}") from error


@jit_loop
def _read_element(values, index):
    return values[index]


@trace_lanes
def _load_first_lane(ops, values, index):
    return ops.get_lane(values.load(index), 0)


@jit_loop
def _read_lanes(values, index):
    return _load_first_lane(values, index)


def assert_bounds_checks_enabled():
    """Fail unless a kernel's out-of-bounds read raises, and the frame targets would notice it."""
    for read_values, element_count in ((_read_element, 1), (_read_lanes, LANE_COUNT)):
        with contextlib.suppress(IndexError):
            with contextlib.suppress(codec.DecodeError), translate_decode_errors():
                read_values(np.zeros(element_count + 1, np.int32)[:-1], 1)
            raise AssertionError(f"{read_values} raised no IndexError; set NUMBA_BOUNDSCHECK=1")


if __name__ == "__main__":
    assert_bounds_checks_enabled()
    SEED_STREAMS |= pickle.load(sys.stdin.buffer)  # so that this process compiles no encoder
    for argument in sys.argv[1:]:  # TARGET=RUN_COUNT
        name, _, count = argument.partition("=")
        run_seeds(name, int(count))
