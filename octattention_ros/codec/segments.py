"""Relates the segments of a header to their partitions, sections and references."""

from collections.abc import Sequence
from typing import NamedTuple

from octattention_ros.codec.container import SectionPayloads, group_sensor_sections
from octattention_ros.codec.header import NO_PARTITION, Segment
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    Partition,
    ReferenceFrame,
)
from octattention_ros.codec.partition_types import SENSOR_PARTITION_TYPES
from octattention_ros.codec.range_image.sensor_partition import SensorPartition


class PartitionInput(NamedTuple):
    """What decodes one sensor partition."""

    partition_type: type[SensorPartition]
    segment: Segment
    context: DecodingContext  # with the header and the payloads of the segment alone
    reference: InterReference | None


def select_sensor_partitions(partitions: Sequence[Partition]) -> list[SensorPartition]:
    return [partition for partition in partitions if isinstance(partition, SensorPartition)]


def list_segments(partitions: Sequence[Partition], point_count: int) -> tuple[Segment, ...]:
    """Return the segments of the sensor partitions among `partitions`, and those between them."""
    type_numbers = {value: number for number, value in SENSOR_PARTITION_TYPES.items()}
    segments, end = [], 0
    for partition in select_sensor_partitions(partitions):
        indices = partition.segment or range(point_count)
        if end < indices.start:
            segments.append(Segment(range(end, indices.start), NO_PARTITION, 0))
        type_number, end = type_numbers[type(partition)], indices.stop
        segments.append(Segment(indices, type_number, len(partition.point_indices)))
    if 0 < end < point_count:
        segments.append(Segment(range(end, point_count), NO_PARTITION, 0))
    return tuple(segments)


def select_reference_frame(frame: ReferenceFrame, index: int) -> ReferenceFrame:
    """Return `frame` with only its sensor partition number `index`, or with none."""
    partitions = select_sensor_partitions(frame.partitions)[index : index + 1]
    return ReferenceFrame(frame.frame_hash, partitions)


def match_reference(
    reference: InterReference | None, index: int, partition_type: type[SensorPartition]
) -> InterReference | None:
    """Return the reference of a frame's sensor partition number `index`; None if it is intra."""
    if reference is None:
        return None
    frame = select_reference_frame(reference.frame, index)
    return reference._replace(frame=frame) if partition_type.accepts_reference(frame) else None


def list_partition_inputs(
    context: DecodingContext, reference: InterReference | None
) -> list[PartitionInput]:
    """Return the input of each sensor partition. In a prefix, the last ones lack payloads."""
    payloads, header, thread_pool = context
    segments, groups = header.sensor_segments, group_sensor_sections(payloads.sections)
    if len(groups) > len(segments) and header.format_version > 1:
        raise ValueError(f"expected {len(segments)} sensor partitions, got {len(groups)}")
    inputs = []
    for index, segment in enumerate(segments):
        if not (partition_type := SENSOR_PARTITION_TYPES.get(segment.partition_type)):
            raise ValueError(
                f"segment {index}: partition_type must be one of {list(SENSOR_PARTITION_TYPES)},"
                f" got {segment.partition_type}"
            )
        if len(segments) > 1:
            payloads = SectionPayloads(groups[index] if index < len(groups) else [])
        segment_context = DecodingContext(payloads, header.select_segment(segment), thread_pool)
        partition_reference = match_reference(reference, index, partition_type)
        inputs.append(PartitionInput(partition_type, segment, segment_context, partition_reference))
    if reference and inputs and not any(item.reference for item in inputs):
        raise ValueError(f"reference frame {reference.frame.frame_hash.hex()} has no range image")
    return inputs
