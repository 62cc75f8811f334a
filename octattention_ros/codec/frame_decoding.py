"""The decoding process of one frame, as steps that hold no state between frames."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import Cloud
from octattention_ros.codec.attributes.channels import (
    ChannelCoder,
    DecodedAttributes,
    attach_attribute_planes,
    copy_fields,
    create_channel_coders,
    decode_attributes,
)
from octattention_ros.codec.container import (
    DecodeError,
    SectionPayloads,
    SectionType,
    parse_container,
    read_format_version,
)
from octattention_ros.codec.entropy_models import EntropyModel
from octattention_ros.codec.header import (
    FrameHeader,
    ReferenceHeader,
    get_attribute_names,
    parse_header,
    parse_reference_header,
)
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    Partition,
)
from octattention_ros.codec.point_sequence.partition import PointSequencePartition
from octattention_ros.codec.segments import PartitionInput, list_partition_inputs
from octattention_ros.codec.size_limits import validate_frame_size
from octattention_ros.codec.syntax import (
    ExactPoints,
    create_checksum_section,
    decode_exact_points,
    verify_checksum,
)
from octattention_ros.jit import jit_loop
from octattention_ros.settings import AXES
from octattention_ros.stage_timers import time_stage


class ParsedFrame(NamedTuple):
    payloads: SectionPayloads
    header: FrameHeader
    reference_header: ReferenceHeader | None  # None for a keyframe
    is_complete: bool  # whether all sections are present


class DecodedFrame(NamedTuple):
    cloud: Cloud
    partitions: list[Partition]


class _DecodedGeometry(NamedTuple):
    points: np.ndarray  # (n,) structured array, with only x, y and z set
    partitions: list[Partition]
    exact_xyz: list[np.ndarray]


def parse_frame(data: bytes, allow_prefix: bool) -> ParsedFrame:
    """Parse and validate the container and the headers of `data`.

    With `allow_prefix`, a truncated or corrupt frame gives its valid leading sections.
    """
    sections, error_message = parse_container(data)
    if error_message and not (allow_prefix and sections):
        raise DecodeError(error_message)
    payloads = SectionPayloads(sections)
    header = parse_header(payloads.get_single(SectionType.HEADER), read_format_version(data))
    validate_frame_size(header, sections)
    is_complete = sections[-1].section_type == SectionType.CHECKSUM
    return ParsedFrame(payloads, header, parse_reference_header(payloads), is_complete)


def validate_format_version(header: FrameHeader, entropy_model: EntropyModel) -> None:
    """Raise ValueError if the frame of `header` needs a model of another format version."""
    if header.needs_model and header.format_version != entropy_model.format_version:
        raise ValueError(
            f"model {header.model_id.hex()} codes format version {entropy_model.format_version},"
            f" got a frame of version {header.format_version}"
        )


def decode_frame(
    context: DecodingContext, entropy_model: EntropyModel, reference: InterReference | None
) -> DecodedFrame:
    """Decode a complete frame, and verify its checksum. `reference` is None for a keyframe."""
    payloads, header = context.payloads, context.header
    sensor_partitions = [
        decode_sensor_partition(partition_input, entropy_model)
        for partition_input in list_partition_inputs(context, reference)
    ]
    get_geometry = _start_remaining_geometry(context, entropy_model, reference, sensor_partitions)

    # With a sensor partition, attributes need not wait for the octree.
    primary_partitions = sensor_partitions or get_geometry().partitions
    with time_stage("fields"):
        coders = create_channel_coders(header, primary_partitions, entropy_model, reference)
        segments = _decode_segment_attributes(context, list(coders.values()))

    points, partitions, exact_xyz = get_geometry()
    attributes = [values for segment in segments for values in segment.values]
    expected_checksum = create_checksum_section(header, partitions, exact_xyz, attributes)
    verify_checksum(payloads.get_single(SectionType.CHECKSUM), expected_checksum)
    for indices, segment in zip(coders, segments, strict=True):
        segment_points = points[indices.start : indices.stop]
        fields = [segment_points[name] for name in get_attribute_names(header.dtype)]
        copy_fields(segment.values, fields)
    partitions = attach_attribute_planes(partitions, header, [item.planes for item in segments])
    return DecodedFrame(header.to_cloud(points.reshape(header.shape)), partitions)


def decode_sensor_partition(
    partition_input: PartitionInput, entropy_model: EntropyModel
) -> Partition:
    """Decode a sensor partition, all of whose sections are present."""
    partition_type, segment, context, reference = partition_input
    partition = partition_type.decode(context, entropy_model.get_coder(partition_type), reference)
    if not context.header.max_error and context.header.format_version > 1:
        payload = context.payloads.get_single(SectionType.SENSOR_LAST_BITS)
        with time_stage("order"):
            xyz = partition.decode_last_bits(payload, context.header.dtype)
        partition = replace(partition, reconstructed_xyz=xyz)
    return replace(partition, segment=segment.indices) if segment.indices.start else partition


def _decode_segment_attributes(
    context: DecodingContext, coders: list[ChannelCoder]
) -> list[DecodedAttributes]:
    """Return the attributes of each segment, given its coder."""
    payloads = context.payloads.get_all(SectionType.ATTRIBUTE)
    count = len(get_attribute_names(context.header.dtype))
    if len(payloads) != count * len(coders):
        raise ValueError(f"expected {count * len(coders)} 'field' sections, got {len(payloads)}")
    return [
        decode_attributes(payloads[index * count :][:count], coder, context.thread_pool)
        for index, coder in enumerate(coders)
    ]


def _start_remaining_geometry(
    context: DecodingContext,
    entropy_model: EntropyModel,
    reference: InterReference | None,
    sensor_partitions: list[Partition],
) -> Callable[[], _DecodedGeometry]:
    """Return a function that gives the complete geometry, once it is decoded."""
    task = functools.partial(
        _decode_remaining_geometry, context, entropy_model, reference, sensor_partitions
    )
    return functools.cache(context.thread_pool.submit(task) if sensor_partitions else task)


def _decode_remaining_geometry(
    context: DecodingContext,
    entropy_model: EntropyModel,
    reference: InterReference | None,
    sensor_partitions: list[Partition],
) -> _DecodedGeometry:
    """Decode the exact points and the octree, which hold the points outside `sensor_partitions`."""
    header, partitions = context.header, list(sensor_partitions)
    is_remaining = np.ones(header.points, bool)
    for partition in sensor_partitions:
        is_remaining[partition.cloud_indices.astype(np.intp)] = False  # faster than int32
    remaining_indices = np.flatnonzero(is_remaining)

    exact_points = ExactPoints(np.zeros(len(remaining_indices), bool), [])
    if header.exact_points:
        payload = context.payloads.get_single(SectionType.EXACT_POINTS)
        exact_points = decode_exact_points(payload, header)
    if len(exact_points.mask) != len(remaining_indices):
        raise ValueError(
            f"the range image must leave {len(exact_points.mask)} points,"
            f" got {len(remaining_indices)}"
        )
    if header.cartesian_points and context.payloads.get_all(SectionType.POINT_SEQUENCE):
        point_indices = remaining_indices[~exact_points.mask]
        partitions.append(PointSequencePartition.decode(context, point_indices))
    elif header.cartesian_points:
        octree = OctreePartition.decode(
            context,
            entropy_model.get_coder(OctreePartition),
            None if sensor_partitions else reference,
            remaining_indices[~exact_points.mask],
        )
        partitions.append(octree)

    points = np.zeros(header.points, header.dtype)
    _write_coordinates(points, remaining_indices[exact_points.mask], exact_points.xyz)
    for partition in partitions:
        _write_coordinates(points, partition.cloud_indices, partition.reconstructed_xyz)
    return _DecodedGeometry(points, partitions, exact_points.xyz)


def _write_coordinates(points: np.ndarray, indices: np.ndarray, xyz: list[np.ndarray]) -> None:
    """Set x, y and z of `points[indices]`. `xyz` is empty or holds three arrays like `indices`."""
    fields = [points[axis] for axis in AXES] if xyz else []
    dtypes = {values.dtype for values in (*fields, *xyz)}
    if len(points) > 1 and dtypes in ({np.dtype(np.float32)}, {np.dtype(np.float64)}):
        word_type = f"u{fields[0].itemsize}"
        words = [np.require(values, requirements=["C", "W"]).view(word_type) for values in xyz]
        if any(len(values) != len(indices) for values in words):
            raise ValueError(f"a partition must have {len(indices)} points, got {len(words[0])}")
        field_words = (values.view(word_type) for values in fields)
        _scatter_words(*field_words, indices.astype(np.int32, copy=False), *words)
        return
    for field, values in zip(fields, xyz, strict=True):
        field[indices] = values


@jit_loop
def _scatter_words(
    x_field: np.ndarray,
    y_field: np.ndarray,
    z_field: np.ndarray,
    indices: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
) -> None:
    """Copy `x`, `y` and `z` to `indices` of the fields, in one pass over the points."""
    for position in range(len(indices)):
        index = np.uint32(indices[position])
        x_field[index], y_field[index], z_field[index] = x[position], y[position], z[position]
