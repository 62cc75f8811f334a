"""Encodes the sections of one frame, given the partitions of its points."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import Cloud
from octattention_ros.codec.attributes.channels import (
    ChannelCoder,
    attach_attribute_planes,
    create_channel_coders,
)
from octattention_ros.codec.container import (
    Section,
    SectionType,
    get_section_rank,
    sum_section_sizes,
)
from octattention_ros.codec.encoder.attribute_encoding import (
    CodedAttribute,
    collect_planes,
    submit_intra_attributes,
)
from octattention_ros.codec.encoder.attribute_mode_decision import (
    AttributeEncoder,
    AttributeMode,
    EncodedAttributes,
    list_candidate_scan_types,
)
from octattention_ros.codec.encoder.octree_quantisation import create_surface_candidate
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.progressive_encoding import insert_coarse_layer
from octattention_ros.codec.entropy_models import EntropyModel
from octattention_ros.codec.header import (
    FrameHeader,
    ReferenceHeader,
    serialise_header,
    serialise_reference_header,
)
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partition import InterReference, Partition
from octattention_ros.codec.point_masks import mask_other_points
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.codec.segments import list_segments, match_reference, select_sensor_partitions
from octattention_ros.codec.syntax import ExactPoints, create_checksum_section, encode_exact_points
from octattention_ros.codec.thread_pool import ThreadPool, gather_results
from octattention_ros.sensors.spinning.estimator import estimate_scan_period
from octattention_ros.settings import AXES
from octattention_ros.stage_timers import time_stage

AttributeModes = Mapping[tuple[int, str], AttributeMode]  # by segment index and field name


class EncodingContext(NamedTuple):
    """What every encoding step of one frame uses."""

    entropy_model: EntropyModel
    thread_pool: ThreadPool
    allows_sensors: bool = True  # False skips the search for a sensor model


class EncodedFrame(NamedTuple):
    sections: list[Section]
    header: FrameHeader
    attribute_modes: AttributeModes  # to reuse for the next sweep
    partitions: list[Partition]  # as they will be decoded
    attributes: Sequence[Sequence[CodedAttribute]] = ()  # of each segment
    # Of each partition, the sections that a keyframe would have too.
    intra_sections: Sequence[list[Section]] = ()
    progressive_sweep: SourceSweep | None = None  # the source, if the frame has a coarse layer

    @property
    def is_keyframe(self) -> bool:
        return all(section.section_type != SectionType.REFERENCE for section in self.sections)

    def encode_keyframe(self, context: EncodingContext) -> "EncodedFrame":
        """Return this inter frame as a keyframe. Only what it predicts is encoded again."""
        with time_stage("fields"):
            coders = create_channel_coders(
                self.header, self.partitions, context.entropy_model, None
            )
            tasks = [
                submit_intra_attributes(attributes, coder, context.thread_pool)
                for attributes, coder in zip(self.attributes, coders.values(), strict=True)
            ]
        geometry, partitions = _encode_primary_geometry(self.partitions, None, context)
        sections = _join_partition_sections(geometry, self.intra_sections)
        with time_stage("fields"):
            for get_payloads in tasks:
                sections += [Section(SectionType.ATTRIBUTE, payload) for payload in get_payloads()]
        kept_types = SectionType.HEADER, SectionType.EXACT_POINTS, SectionType.CHECKSUM
        sections += [section for section in self.sections if section.section_type in kept_types]
        frame = self._replace(
            sections=_sort_sections(sections), partitions=partitions, attributes=()
        )
        return frame.add_coarse_layer(None, context)

    def add_coarse_layer(
        self, reference: InterReference | None, context: EncodingContext
    ) -> "EncodedFrame":
        """Return this frame with its coarse layer, if it is progressive."""
        if not (sweep := self.progressive_sweep):
            return self
        reference = None if self.is_keyframe else reference
        sections = insert_coarse_layer(
            self.sections, self.header, sweep, reference, context.entropy_model, context.thread_pool
        )
        return self._replace(sections=sections)


def encode_frame(
    sweep: SourceSweep,
    partitions: list[Partition],
    cached_modes: AttributeModes,
    reference: InterReference | None,
    context: EncodingContext,
) -> EncodedFrame:
    """Encode `sweep`, whose points outside `partitions` are stored exactly.

    The result is a keyframe if `reference` is None or cannot predict any partition.
    """
    cloud, is_exact = sweep.cloud, _mask_remaining_points(partitions, len(sweep.valid_mask))
    is_outlier = is_exact & sweep.valid_mask
    if not sweep.settings.keep_order:
        cloud, partitions, is_exact = _reorder_points(sweep, partitions, is_outlier)
    points = cloud.points.reshape(-1)
    header = _create_header(sweep, cloud, partitions, is_outlier, context.entropy_model)

    # The pool takes the attributes' tasks first, while this thread encodes the primary geometry.
    with time_stage("fields"):
        coders = create_channel_coders(header, partitions, context.entropy_model, reference)
        attribute_tasks = _submit_attributes(
            sweep, points, partitions, coders, cached_modes, context
        )
    submit = context.thread_pool.submit
    tasks = [submit(_encode_side_information, item, header, points) for item in partitions]
    secondary_partitions = partitions[_count_primary_partitions(partitions) :]
    tasks += [submit(_encode_intra_geometry, item, context) for item in secondary_partitions]
    geometry, partitions = _encode_primary_geometry(partitions, reference, context)
    intra_sections = gather_results(tasks)
    if not header.max_error:
        partitions = [
            replace(item, reconstructed_xyz=_gather_original_xyz(item, points))
            for item in partitions
        ]
    sections = _join_partition_sections(geometry, intra_sections)
    exact_indices = np.flatnonzero(is_exact)
    exact_xyz = [points[axis][exact_indices] for axis in AXES] if header.exact_points else []
    if exact_xyz:
        exact_points = _mask_exact_points(is_exact, exact_xyz, partitions)
        sections.append(encode_exact_points(exact_points, header.format_version))
    with time_stage("fields"):
        segments = [get_attributes() for get_attributes in attribute_tasks]

    sections.append(serialise_header(header))
    attributes = [item for segment in segments for item in segment.attributes]
    sections += [Section(SectionType.ATTRIBUTE, item.payload) for item in attributes]
    values = [item.values for item in attributes]
    sections.append(create_checksum_section(header, partitions, exact_xyz, values))
    planes = [collect_planes(segment.attributes) for segment in segments]
    is_progressive = sweep.settings.progressive and header.format_version > 1
    return EncodedFrame(
        sections=_sort_sections(sections),
        header=header,
        attribute_modes={
            (index, name): mode
            for index, segment in enumerate(segments)
            for name, mode in segment.modes.items()
        },
        partitions=attach_attribute_planes(partitions, header, planes),
        attributes=[segment.attributes for segment in segments],
        intra_sections=intra_sections,
        progressive_sweep=sweep if is_progressive else None,
    ).add_coarse_layer(reference, context)


def _submit_attributes(
    sweep: SourceSweep,
    points: np.ndarray,
    partitions: list[Partition],
    coders: Mapping[range, ChannelCoder],
    cached_modes: AttributeModes,
    context: EncodingContext,
) -> list[Callable[[], EncodedAttributes]]:
    """Queue the attributes of each segment of `points`, which are those of `sweep` reordered."""
    tasks = []
    for index, (indices, coder) in enumerate(coders.items()):
        encoder = AttributeEncoder(
            coder,
            list_candidate_scan_types(partitions, coder.header.scan_line),
            context.thread_pool,
            points[indices.start : indices.stop],
            sweep.settings.tolerances,
        )
        modes = {name: mode for (key, name), mode in cached_modes.items() if key == index}
        tasks.append(encoder.submit(modes))
    return tasks


def _mask_remaining_points(partitions: Sequence[Partition], point_count: int) -> np.ndarray:
    """Return the (point_count,) mask of the points that are in none of `partitions`."""
    mask = np.ones(point_count, bool)
    for partition in partitions:
        mask &= mask_other_points(partition.cloud_indices.astype(np.int32), point_count)
    return mask


def _reorder_points(
    sweep: SourceSweep, partitions: list[Partition], is_outlier: np.ndarray
) -> tuple[Cloud, list[Partition], np.ndarray]:
    """List the valid points in the order that costs no bits: by partition, and then the outliers.

    Return the new cloud, its partitions, and the mask of its exact points.
    """
    reordered_partitions, source_indices, point_count = [], [], 0
    for partition in partitions:
        reordered_partition, indices = partition.reorder_points()
        if partition.segment:
            indices = indices + partition.segment.start
            segment = range(point_count, point_count + len(indices))
            reordered_partition = replace(reordered_partition, segment=segment)
        elif point_count:
            point_indices = reordered_partition.point_indices + point_count
            reordered_partition = replace(reordered_partition, point_indices=point_indices)
        reordered_partitions.append(reordered_partition)
        source_indices.append(indices)
        point_count += len(indices)
    points = sweep.points[np.concatenate([*source_indices, np.flatnonzero(is_outlier)])]
    cloud = replace(sweep.cloud, points=points, is_dense=True, row_padding=0)
    return cloud, reordered_partitions, np.arange(len(points)) >= point_count


def _create_header(
    sweep: SourceSweep,
    cloud: Cloud,
    partitions: list[Partition],
    is_outlier: np.ndarray,
    entropy_model: EntropyModel,
) -> FrameHeader:
    """Return the header of `cloud`, which is that of `sweep` after any reordering."""
    settings = sweep.settings
    sensor_partitions = select_sensor_partitions(partitions)
    needs_scan_period = settings.keep_order and partitions and not sensor_partitions
    return FrameHeader(
        dtype=cloud.points.dtype,
        shape=cloud.points.shape,
        row_padding=int(cloud.row_padding),
        is_dense=bool(cloud.is_dense),
        plain=cloud.is_unstructured_array,
        metadata=dict(cloud.metadata),
        model_id=entropy_model.model_id,
        max_error=settings.max_error,
        sharp_within=settings.sharp_within,
        given_up=sweep.dropped_point_count,
        reach=sweep.drop_distance,
        keep_order=settings.keep_order,
        scan_line=_select_scan_period(sweep) if needs_scan_period else 1,
        beam_points=_count_points(sensor_partitions),
        exact_points=cloud.points.size - _count_points(partitions),
        stray_points=int(np.count_nonzero(is_outlier)),
        format_version=entropy_model.format_version,
        segments=list_segments(partitions, cloud.points.size),
    )


def _count_primary_partitions(partitions: list[Partition]) -> int:
    """Return the number of sensor partitions, or 1 for an octree alone. They may be inter-coded."""
    return len(select_sensor_partitions(partitions) or partitions)


def _count_points(partitions: Sequence[Partition]) -> int:
    return sum(len(partition.point_indices) for partition in partitions)


def _select_scan_period(sweep: SourceSweep) -> int:
    """Return the number of points after which the scan direction repeats."""
    shape = sweep.cloud.points.shape
    if len(shape) == 2 and shape[0] > 1:
        return shape[1]
    with time_stage("fit"):
        return estimate_scan_period(sweep.xyz, sweep.valid_mask)


def _encode_primary_geometry(
    partitions: list[Partition], reference: InterReference | None, context: EncodingContext
) -> tuple[list[list[Section]], list[Partition]]:
    """Return the sections that depend on `reference`, and `partitions` as they will be decoded.

    There is one list of sections for each primary partition, and then any reference header.
    """
    geometry, partitions, is_inter = [], list(partitions), False
    for index, partition in enumerate(partitions[: _count_primary_partitions(partitions)]):
        coder, thread_pool = context.entropy_model.get_coder(type(partition)), context.thread_pool
        source = reference
        if isinstance(partition, SensorPartition):
            source = match_reference(reference, index, type(partition))
        candidates = (
            [partition] if source else _list_intra_candidates(partition, context.entropy_model)
        )
        results = (item.encode_geometry(coder, source, thread_pool) for item in candidates)
        sections, partitions[index] = min(results, key=lambda result: sum_section_sizes(result[0]))
        geometry.append(sections)
        is_inter |= source is not None
    if reference and is_inter:
        reference_header = ReferenceHeader(reference.frame.frame_hash, reference.pose)
        geometry.append([serialise_reference_header(reference_header)])
    return geometry, partitions


def _join_partition_sections(
    geometry: Sequence[list[Section]], intra_sections: Sequence[list[Section]]
) -> list[Section]:
    """Alternate between the two lists, so that the sections of each partition are consecutive."""
    pairs = itertools.zip_longest(geometry, intra_sections, fillvalue=list[Section]())
    return [section for first, second in pairs for section in first + second]


def _list_intra_candidates(partition: Partition, entropy_model: EntropyModel) -> list[Partition]:
    """Return `partition`, and for a dense octree also its variant for the surface network."""
    if (
        isinstance(partition, OctreePartition)
        and entropy_model.get_coder(OctreePartition).supports_surface_mode
        and (surface_candidate := create_surface_candidate(partition))
    ):
        return [partition, surface_candidate]
    return [partition]


def _encode_intra_geometry(partition: Partition, context: EncodingContext) -> list[Section]:
    coder = context.entropy_model.get_coder(type(partition))
    return partition.encode_geometry(coder, None, context.thread_pool)[0]


def _gather_original_xyz(partition: Partition, points: np.ndarray) -> list[np.ndarray]:
    indices = partition.cloud_indices
    return [points[axis][indices] for axis in AXES]


def _encode_side_information(
    partition: Partition, header: FrameHeader, points: np.ndarray
) -> list[Section]:
    if partition.segment:
        header = header.select_segment(
            next(item for item in header.segments if item.indices == partition.segment)
        )
    with time_stage("order"):
        sections = partition.encode_side_information(header)
        if isinstance(partition, SensorPartition) and not header.max_error:
            payload = partition.encode_last_bits(_gather_original_xyz(partition, points))
            sections.append(Section(SectionType.SENSOR_LAST_BITS, payload))
    return sections


def _mask_exact_points(
    is_exact: np.ndarray, xyz: list[np.ndarray], partitions: list[Partition]
) -> ExactPoints:
    """Restrict the mask `is_exact` to the points outside the partitions with a sensor model."""
    sensor_partitions = select_sensor_partitions(partitions)
    if len(sensor_partitions) == len(partitions):
        return ExactPoints(np.ones(len(xyz[0]), bool), xyz)
    return ExactPoints(is_exact[_mask_remaining_points(sensor_partitions, len(is_exact))], xyz)


def _sort_sections(sections: list[Section]) -> list[Section]:
    """Sort in frame order. Sections of equal rank keep their order."""
    return sorted(sections, key=lambda section: get_section_rank(section.section_type))
