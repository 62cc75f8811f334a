"""Decodes a prefix (the leading sections of a frame) to a coarse cloud, and bounds its error."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates, pack_columns
from octattention_ros.codec.container import Section, SectionPayloads, SectionType
from octattention_ros.codec.entropy_models import EntropyModel
from octattention_ros.codec.frame_decoding import decode_sensor_partition
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.octree.coarse_points import (
    CoarsePoints,
    decode_coarse_points,
    parse_coarse_points,
)
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partition import DecodingContext, InterReference, Partition
from octattention_ros.codec.point_sequence.partition import PointSequencePartition
from octattention_ros.codec.segments import list_partition_inputs
from octattention_ros.codec.syntax import decode_exact_points
from octattention_ros.settings import AXES


def compute_prefix_errors(sections: Sequence[Section], header: FrameHeader) -> Iterator[float]:
    """Yield the error bound in metres of the prefix that ends with each of `sections`.

    Each original point is within that distance of a point of `decode_partial_frame`. The bound is
    infinite while the prefix guarantees none.
    """
    coarse_error = math.inf
    for section, error in zip(sections, _compute_partition_errors(sections, header), strict=True):
        if section.section_type == SectionType.COARSE_POINTS:
            if coarse_error < math.inf:
                raise ValueError("expected at most 1 'coarse geometry' section, got 2")
            coarse_error = parse_coarse_points(section.payload, header.points).error_bound
        yield min(error, max(coarse_error, header.max_error))


def _compute_partition_errors(sections: Sequence[Section], header: FrameHeader) -> Iterator[float]:
    """`compute_prefix_errors` without the coarse points."""
    error_sequences = [
        _compute_sensor_errors(sections, header),
        OctreePartition.compute_prefix_errors(sections, header),
    ]
    outlier_error = math.inf if header.stray_points else 0.0
    for section, *partition_errors in zip(sections, *error_sequences, strict=True):
        if section.section_type == SectionType.EXACT_POINTS:
            outlier_error = 0.0
        if section.section_type == SectionType.CHECKSUM:
            yield header.max_error
        else:
            yield max(header.max_error, *partition_errors, outlier_error)


def _compute_sensor_errors(sections: Sequence[Section], header: FrameHeader) -> Iterator[float]:
    """A missing column may hold any point, so only complete sensor partitions have a bound."""
    last_type = SectionType.RANGE_IMAGE_ORDER if header.max_error else SectionType.SENSOR_LAST_BITS
    missing_count = len(header.sensor_segments)
    for section in sections:
        missing_count -= section.section_type == last_type
        yield math.inf if missing_count > 0 else 0.0


def _select_sections(context: DecodingContext) -> tuple[SectionPayloads, CoarsePoints | None]:
    """Return the sections to decode, and the coarse points if they give the prefix its bound.

    That bound relies on the points before them, so only later sections that add points are kept.
    """
    payloads, header = context.payloads, context.header
    if not payloads.get_all(SectionType.COARSE_POINTS):
        return payloads, None
    entries = parse_coarse_points(payloads.get_single(SectionType.COARSE_POINTS), header.points)
    *_, error = _compute_partition_errors(payloads.sections, header)
    if error <= entries.error_bound:
        return payloads, None
    index = [section.section_type for section in payloads.sections].index(SectionType.COARSE_POINTS)
    additive_types = SectionType.RANGE_IMAGE_PARAMETERS, SectionType.RANGE_IMAGE_GEOMETRY
    additions = [item for item in payloads.sections[index:] if item.section_type in additive_types]
    return SectionPayloads([*payloads.sections[:index], *additions]), entries


def decode_partial_frame(
    context: DecodingContext, entropy_model: EntropyModel, reference: InterReference | None
) -> Cloud:
    """Return x, y and z of the valid points that the prefix holds, unordered."""
    payloads, coarse_points = _select_sections(context)
    context, header = context._replace(payloads=payloads), context.header
    if not header.points:
        points = np.zeros(0, [(axis, "f4") for axis in AXES])
        return Cloud(points, True, is_unstructured_array=header.plain)
    xyz_chunks = [[np.empty(0, header.dtype[axis]) for axis in AXES]]
    if coarse_points and coarse_points.point_count:
        coder = entropy_model.get_coder(OctreePartition)
        xyz_chunks.append(decode_coarse_points(coarse_points, context, coder))
    inputs: list[tuple[type[Partition], DecodingContext, InterReference | None]] = []
    for item in (sensor_inputs := list_partition_inputs(context, reference)):
        if item.context.payloads.get_all(SectionType.SENSOR_LAST_BITS):
            xyz_chunks.append(decode_sensor_partition(item, entropy_model).reconstructed_xyz)
        else:
            inputs.append((item.partition_type, item.context, item.reference))
    inputs.append((OctreePartition, context, None if sensor_inputs else reference))
    inputs.append((PointSequencePartition, context, None))
    for partition_type, partition_context, partition_reference in inputs:
        if partition_context.payloads.get_all(partition_type.geometry_section_type):
            coder = entropy_model.get_coder(partition_type)
            xyz_chunks.append(
                partition_type.decode_coarse(partition_context, coder, partition_reference)
            )
    if header.stray_points and payloads.get_all(SectionType.EXACT_POINTS):
        payload = payloads.get_single(SectionType.EXACT_POINTS)
        xyz_chunks.append(decode_exact_points(payload, header).xyz)
    xyz = map(np.concatenate, zip(*xyz_chunks, strict=True))
    points = pack_columns(dict(zip(AXES, xyz, strict=True)))
    valid_points = points[compute_valid_mask(extract_coordinates(points))]
    return Cloud(valid_points, True, is_unstructured_array=header.plain)
