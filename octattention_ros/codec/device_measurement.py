"""Compares a model on a torch device with the CPU kernels: in exactness, and in time."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from octattention_ros.backends.selection import LoadedModel, create_cpu_model
from octattention_ros.codec.container import DecodeError, SectionPayloads, translate_decode_errors
from octattention_ros.codec.entropy_models import EntropyModel, create_entropy_model
from octattention_ros.codec.frame_decoding import decode_frame, parse_frame
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.octree.construction import build_octree
from octattention_ros.codec.octree.level_coding import encode_octree_levels
from octattention_ros.codec.octree.node_sets import build_reference_trees
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    Partition,
    ReferenceFrame,
    compute_frame_hash,
)
from octattention_ros.codec.planes.layout import create_layout
from octattention_ros.codec.planes.slice_coding import decode_slice, encode_slice
from octattention_ros.codec.range_image.image import NEIGHBOUR_ROW_OFFSETS, ROW_GROUP_PATTERN
from octattention_ros.codec.sample_streams import read_sample_frames
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.architecture import INTER_SUFFIX
from octattention_ros.models.dense_weights import DENSE_NETWORK_NAMES
from octattention_ros.models.plane_features import NETWORK_PLANES
from octattention_ros.models.weights import ModelFamily, load_weights

_SAMPLE_MODEL_NAME = "fast_format1"
_SAMPLE_STREAM_NAMES = ("ring_major", "octree")
_SAMPLE_ROW_COUNT, _SAMPLE_WIDTH = 64, 2048  # a typical sweep
_SAMPLE_CELL_COUNT, _SAMPLE_DEPTH = 6000, 7  # enough for levels with two slices
_THREAD_COUNT, _REPETITION_COUNT = 2, 3


class DeviceTimes(NamedTuple):
    """Milliseconds to code the same samples."""

    cpu_ms: float
    device_ms: float


def verify_backend(cpu_model: LoadedModel, candidate_model: LoadedModel) -> None:
    """Raise ValueError unless `candidate_model` codes samples exactly as `cpu_model` does.

    This applies to any weights, and covers each network that can run on a device.
    """
    expected, actual = (
        (_create_workload(model, cpu_model)(), _encode_sample_octrees(model))
        for model in (cpu_model, candidate_model)
    )
    if candidate_model.state.has_failed:
        raise ValueError(candidate_model.state.reason)
    if actual != expected:
        raise DecodeError(
            f"device {candidate_model.device!r} and the CPU code a sample differently"
        )


def measure_device_times(cpu_model: LoadedModel, device_model: LoadedModel) -> DeviceTimes:
    """Return the least time of several runs, after one that compiles and captures."""
    times = []
    for model in (cpu_model, device_model):
        run_workload, end_times = _create_workload(model, cpu_model), []
        for _ in range(1 + _REPETITION_COUNT):
            run_workload()
            end_times.append(time.perf_counter())
        times.append(1e3 * float(np.diff(end_times).min()))
    return DeviceTimes(*times)


def _create_workload(model: LoadedModel, cpu_model: LoadedModel) -> Callable[[], list[bytes]]:
    if model.weights.family == ModelFamily.DENSE:
        return _create_plane_workload(model)
    return _create_partition_workload(model, cpu_model)


def _create_plane_workload(model: LoadedModel) -> Callable[[], list[bytes]]:
    """Return a function that encodes and decodes a random plane with each plane network."""
    rows, rng = np.arange(_SAMPLE_ROW_COUNT), np.random.default_rng(0)
    neighbours = (rows[:, None] + NEIGHBOUR_ROW_OFFSETS) % len(rows)
    groups = np.resize(ROW_GROUP_PATTERN, len(rows) + 1)
    layout = create_layout(_SAMPLE_WIDTH, -7000 * rows, neighbours, groups, 3200, -10)
    shape = max(map(len, NETWORK_PLANES.values())), len(rows), _SAMPLE_WIDTH
    planes = (rng.normal(0, 2, shape).cumsum(2) + 200).clip(-1).astype(np.int32)

    def code_plane(name: str, thread_pool: ThreadPool) -> list[bytes]:
        target, *context = planes[: len(NETWORK_PLANES[DENSE_NETWORK_NAMES[name]])]
        network, decoded = model.networks[name], np.minimum(target, 0)
        slices = layout.bind_planes([target, *context])
        streams = thread_pool.map(lambda part: b"".join(encode_slice(network, part)), slices)
        tasks = zip(layout.bind_planes([decoded, *context]), streams, strict=True)
        thread_pool.map(lambda task: decode_slice(network, *task), tasks)
        return [*streams, decoded.tobytes()]

    def code_planes() -> list[bytes]:
        names = [name for name in model.networks if DENSE_NETWORK_NAMES[name] in NETWORK_PLANES]
        with ThreadPool(_THREAD_COUNT) as thread_pool:
            return [result for name in names for result in code_plane(name, thread_pool)]

    return code_planes


def _encode_sample_octrees(model: LoadedModel) -> list[list[list[bytes]]]:
    """Return the streams of a random tree with each format 2 octree network."""
    if model.weights.family != ModelFamily.DENSE:
        return []
    cells = np.random.default_rng(0).integers(1 << _SAMPLE_DEPTH, size=(3, _SAMPLE_CELL_COUNT))
    occupancy = build_octree(cells.astype(np.int32), _SAMPLE_DEPTH).occupancy
    parameters = OctreeParameters(1.0, (0, 0, 0), _SAMPLE_DEPTH)
    trees = build_reference_trees(cells + 0.75, (0,) * 6, parameters)
    return [
        encode_octree_levels(
            occupancy,
            parameters,
            trees if name.endswith(INTER_SUFFIX) else None,
            network,
            ThreadPool(1),
        )
        for name, network in model.networks.items()
        if DENSE_NETWORK_NAMES[name] not in NETWORK_PLANES
    ]


def _create_partition_workload(
    model: LoadedModel, cpu_model: LoadedModel
) -> Callable[[], list[bytes]]:
    """Return a function that decodes the sample partitions, as `cpu_model` encodes them."""
    sample_model = create_entropy_model(create_cpu_model(load_weights(_SAMPLE_MODEL_NAME)))
    cpu_coders, coders = (create_entropy_model(x).geometry_coders for x in (cpu_model, model))
    thread_pool, tasks = ThreadPool(1), []
    for header, partition, reference in _decode_samples(sample_model, thread_pool):
        cpu_coder = cpu_coders.get(type(partition))
        if cpu_coder is not None and (not reference or cpu_coder.supports_inter_coding):
            sections, _ = partition.encode_geometry(cpu_coder, reference, thread_pool)
            context = DecodingContext(SectionPayloads(sections), header, thread_pool)
            tasks.append((partition, context, reference))

    def decode_partitions() -> list[bytes]:
        with translate_decode_errors():
            return [
                np.array(partition.decode_coarse(context, coders[type(partition)], ref)).tobytes()
                for partition, context, ref in tasks
            ]

    return decode_partitions


def _decode_samples(
    entropy_model: EntropyModel, thread_pool: ThreadPool
) -> Iterator[tuple[FrameHeader, Partition, InterReference | None]]:
    """Yield the header, primary partition and reference of sample keyframes and inter frames."""
    for stream_name in _SAMPLE_STREAM_NAMES:
        reference_frame: ReferenceFrame | None = None
        for data in read_sample_frames(f"{_SAMPLE_MODEL_NAME}.{stream_name}")[:2]:
            frame = parse_frame(data, allow_prefix=False)
            reference: InterReference | None = None
            if reference_frame and frame.reference_header:
                reference = InterReference(reference_frame, frame.reference_header.pose)
            context = DecodingContext(frame.payloads, frame.header, thread_pool)
            partitions = decode_frame(context, entropy_model, reference).partitions
            yield frame.header, partitions[0], reference
            reference_frame = ReferenceFrame(compute_frame_hash(data), partitions)
