"""The frame header and the reference header, with their syntax."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from octattention_ros.cloud import (
    Cloud,
    FieldLayout,
    build_point_dtype,
    get_field_layouts,
    get_field_names,
    validate_layout,
)
from octattention_ros.codec.container import Section, SectionPayloads, SectionType
from octattention_ros.codec.list_syntax import ListSyntax, TaggedSyntax
from octattention_ros.codec.motion_compensation import QuantisedPose
from octattention_ros.settings import AXES

NO_PARTITION, SPINNING_PARTITION = 0, 1  # values of `Segment.partition_type`
MAX_SEGMENT_COUNT = 256
_MAX_COMPRESSION_RATIO = 64
_FORMAT1_HEADER_ENTRIES: dict[str, type] = {
    "fields": tuple,
    "point_step": int,
    "shape": tuple,
    "row_padding": int,
    "is_dense": bool,
    "is_unstructured_array": bool,
    "metadata": dict,
    "model_id": bytes,
    "max_error": float,
    "sharp_within": float,
    "dropped_point_count": int,
    "drop_distance": float,
    "keep_order": bool,
    "scan_period": int,
    "range_image_point_count": int,
    "exact_point_count": int,
    "outlier_count": int,
}
_HEADER_SYNTAXES: dict[int, ListSyntax | TaggedSyntax] = {  # by format version
    1: ListSyntax("header", **_FORMAT1_HEADER_ENTRIES),
    2: TaggedSyntax(
        ListSyntax("header", **_FORMAT1_HEADER_ENTRIES, segments=tuple),
        row_padding=0,
        is_dense=False,
        is_unstructured_array=False,
        metadata={},
        sharp_within=0.0,
        dropped_point_count=0,
        drop_distance=math.inf,
        keep_order=True,
        scan_period=1,
        range_image_point_count=0,
        exact_point_count=0,
        outlier_count=0,
        segments=(),
    ),
}
_SEGMENT_SYNTAX = ListSyntax("segment", size=int, partition_type=int, partition_point_count=int)
_FIELD_SYNTAX = ListSyntax("field layout", name=str, type=str, offset=int, shape=tuple)
_REFERENCE_SYNTAX = ListSyntax(
    "reference header",
    frame_hash=bytes,
    translation_x=int,
    translation_y=int,
    translation_z=int,
    rotation_x=int,
    rotation_y=int,
    rotation_z=int,
)
_FIELD_TYPES = {np.dtype(byte_order + code).str for byte_order in "<>" for code in "?bBhHiIqQefd"}


class Segment(NamedTuple):
    """Consecutive points of a cloud, which have their own sensor partition and attributes."""

    indices: range
    partition_type: int  # a key of `SENSOR_PARTITION_TYPES`, or NO_PARTITION
    partition_point_count: int


class FrameHeader(NamedTuple):
    """The layout of a cloud and its coding parameters. Public, as `info(data).layout`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    row_padding: int  # bytes after each row of a PointCloud2
    is_dense: bool
    plain: bool  # whether the input was an unstructured (n, 3+) array
    metadata: dict[str, bytes]
    model_id: bytes
    max_error: float  # metres
    sharp_within: float  # metres beyond which the error bound grows with distance; 0 for never
    given_up: int  # number of the farthest points that rate control dropped
    reach: float  # metres from which they were dropped; infinite if none were
    keep_order: bool
    scan_line: int  # scan period: the number of points after which the scan direction repeats
    beam_points: int  # number of points in the sensor partitions
    exact_points: int  # number of points in no partition: invalid returns and outliers
    stray_points: int  # number of outliers: the valid points among the exact points
    format_version: int
    segments: tuple[Segment, ...] = ()  # cover the cloud; empty without a sensor partition

    @property
    def points(self) -> int:
        """The total number of points."""
        return math.prod(self.shape)

    @property
    def cartesian_points(self) -> int:
        """The number of points in the octree."""
        return self.points - self.beam_points - self.exact_points

    @property
    def needs_model(self) -> bool:
        """Whether decoding may run a network: for geometry, or from format 2 on for attributes."""
        has_attributes = self.points > 0 and bool(get_attribute_names(self.dtype))
        return self.points > self.exact_points or (self.format_version > 1 and has_attributes)

    @property
    def sensor_segments(self) -> list[Segment]:
        """The segments that have a sensor partition."""
        return [segment for segment in self.segments if segment.partition_type != NO_PARTITION]

    def select_segment(self, segment: Segment) -> "FrameHeader":
        """Return the header with which `segment` is coded, as if it were the complete cloud."""
        if len(self.segments) == 1:
            return self
        return self._replace(
            shape=(len(segment.indices),),
            scan_line=1,
            beam_points=segment.partition_point_count,
            segments=(),
        )

    def to_cloud(self, points: np.ndarray) -> Cloud:
        """Return the structured array `points` as a cloud with this header's layout."""
        return Cloud(points, self.is_dense, self.row_padding, self.plain, self.metadata)


class ReferenceHeader(NamedTuple):
    """Identifies the reference of an inter frame."""

    frame_hash: bytes
    pose: QuantisedPose  # transforms the reference's points to the coordinates of the inter frame


def get_attribute_names(dtype: np.dtype) -> list[str]:
    """Return the field names of the point type `dtype` other than x, y and z."""
    return [name for name in get_field_names(dtype) if name not in AXES]


def serialise_header(header: FrameHeader) -> Section:
    """Return the section that stores `header`."""
    fields = [
        _FIELD_SYNTAX.to_list(
            name=field.name, type=field.type, offset=field.offset, shape=field.shape
        )
        for field in get_field_layouts(header.dtype)
    ]
    segments = tuple(
        _SEGMENT_SYNTAX.to_list(
            size=len(indices), partition_type=partition_type, partition_point_count=point_count
        )
        for indices, partition_type, point_count in header.segments
        if header.segments != _create_default_segments(header)
    )
    payload = _HEADER_SYNTAXES[header.format_version].serialise(
        fields=fields,
        point_step=header.dtype.itemsize,
        shape=header.shape,
        row_padding=header.row_padding,
        is_dense=header.is_dense,
        is_unstructured_array=header.plain,
        metadata=header.metadata,
        model_id=header.model_id,
        max_error=header.max_error,
        sharp_within=header.sharp_within,
        dropped_point_count=header.given_up,
        drop_distance=header.reach,
        keep_order=header.keep_order,
        scan_period=header.scan_line,
        range_image_point_count=header.beam_points,
        exact_point_count=header.exact_points,
        outlier_count=header.stray_points,
        **({"segments": segments} if header.format_version > 1 else {}),
    )
    if header.format_version > 1 and header.metadata:  # a file's own header compresses well
        compressed = zstandard.compress(payload, level=9)
        if len(compressed) < len(payload) <= _MAX_COMPRESSION_RATIO * len(compressed):
            payload = compressed
    return Section(SectionType.HEADER, payload)


def _decompress_header(payload: bytes) -> bytes:
    max_size = _MAX_COMPRESSION_RATIO * len(payload)
    try:
        if not 0 < (size := zstandard.frame_content_size(payload)) <= max_size:
            raise ValueError(f"a compressed header must have 1..{max_size} bytes, got {size}")
        return zstandard.decompress(payload)
    except zstandard.ZstdError as error:
        raise ValueError(f"compressed header: {error}") from error


def parse_header(payload: bytes, format_version: int) -> FrameHeader:
    """Return the header in `payload`. Raise ValueError if it is invalid."""
    if format_version > 1 and payload.startswith(zstandard.FRAME_HEADER):
        payload = _decompress_header(payload)
    entries = _HEADER_SYNTAXES[format_version].parse(payload)
    _validate_sizes("point_step", [entries.point_step])
    _validate_sizes("shape", entries.shape)
    fields = [_parse_field_layout(values) for values in entries.fields]
    header = FrameHeader(
        dtype=build_point_dtype(fields, entries.point_step),
        shape=entries.shape,
        row_padding=entries.row_padding,
        is_dense=entries.is_dense,
        plain=entries.is_unstructured_array,
        metadata=dict(entries.metadata),
        model_id=entries.model_id,
        max_error=entries.max_error,
        sharp_within=entries.sharp_within,
        given_up=entries.dropped_point_count,
        reach=entries.drop_distance,
        keep_order=entries.keep_order,
        scan_line=entries.scan_period,
        beam_points=entries.range_image_point_count,
        exact_points=entries.exact_point_count,
        stray_points=entries.outlier_count,
        format_version=format_version,
    )
    _validate_header(header)
    if format_version > 1 and entries.segments:
        return header._replace(segments=_parse_segments(entries.segments, header))
    return header._replace(segments=_create_default_segments(header))


def _create_default_segments(header: FrameHeader) -> tuple[Segment, ...]:
    """Return the segments of a header that stores none: at most one, of a spinning sensor."""
    segment = Segment(range(header.points), SPINNING_PARTITION, header.beam_points)
    return (segment,) if header.beam_points else ()


def _parse_segments(lists: Sequence[object], header: FrameHeader) -> tuple[Segment, ...]:
    if len(lists) > MAX_SEGMENT_COUNT:
        raise ValueError(f"a cloud may have at most {MAX_SEGMENT_COUNT} segments, got {len(lists)}")
    segments, end = [], 0
    for index, entries in enumerate(map(_SEGMENT_SYNTAX.from_list, lists)):
        size, point_count = entries.size, entries.partition_point_count
        if not 0 < size <= header.points:
            raise ValueError(f"segment {index}: size must be in 1..{header.points}, got {size}")
        min_count, max_count = (0, 0) if entries.partition_type == NO_PARTITION else (1, size)
        if not min_count <= point_count <= max_count:
            raise ValueError(
                f"segment {index}: partition_point_count must be in {min_count}..{max_count},"
                f" got {point_count}"
            )
        segments.append(Segment(range(end, end + size), entries.partition_type, point_count))
        end += size
    point_count = sum(segment.partition_point_count for segment in segments)
    if (end, point_count) != (header.points, header.beam_points) or not point_count:
        raise ValueError(
            f"the segments must have {header.points} points, with {header.beam_points} > 0 in"
            f" sensor partitions, got {end} and {point_count}"
        )
    return tuple(segments)


def _parse_field_layout(values: object) -> FieldLayout:
    field = _FIELD_SYNTAX.from_list(values)
    _validate_sizes(f"offset and shape of field {field.name!r}", [field.offset, *field.shape])
    if field.type not in _FIELD_TYPES:
        raise ValueError(
            f"type of field {field.name!r} must be one of {sorted(_FIELD_TYPES)},"
            f" got {field.type!r}"
        )
    return FieldLayout(field.name, field.type, field.offset, field.shape)


def _validate_header(header: FrameHeader) -> None:
    validate_layout(header.dtype, header.shape, header.row_padding)
    for key in header.metadata:
        if not isinstance(key, str | bytes):
            raise ValueError(f"a metadata key must be a string, got {key!r}")
    if header.plain and not _is_homogeneous(header.dtype):
        raise ValueError(
            f"an unstructured array must have packed scalar fields of one type, got {header.dtype}"
        )
    if min(header.exact_points, header.beam_points, header.cartesian_points) < 0:
        raise ValueError(
            "range_image_point_count and exact_point_count must be at least 0 and sum to at most"
            f" {header.points}, got {header.beam_points} and {header.exact_points}"
        )
    distances = {
        "max_error": header.max_error,
        "sharp_within": header.sharp_within,
        "drop_distance": header.reach,
    }
    for name, distance in distances.items():
        if not distance >= 0:
            raise ValueError(f"{name} must be at least 0, got {distance}")
    max_period = max(header.points, 1)
    if not 0 < header.scan_line <= max_period:
        raise ValueError(f"scan_period must be in 1..{max_period}, got {header.scan_line}")


def _validate_sizes(name: str, sizes: Sequence[object]) -> None:
    if not all(type(size) is int and 0 <= size < 1 << 31 for size in sizes):
        raise ValueError(f"{name} must consist of integers in 0..{(1 << 31) - 1}, got {sizes}")


def _is_homogeneous(dtype: np.dtype) -> bool:
    """Return whether `dtype` consists of packed scalar fields of one type."""
    names = get_field_names(dtype)
    return bool(names) and dtype == np.dtype([(name, dtype[0].base) for name in names])


def serialise_reference_header(header: ReferenceHeader) -> Section:
    """Return the section that stores `header`."""
    translation, rotation = header.pose[:3], header.pose[3:]
    payload = _REFERENCE_SYNTAX.serialise(
        frame_hash=header.frame_hash,
        translation_x=translation[0],
        translation_y=translation[1],
        translation_z=translation[2],
        rotation_x=rotation[0],
        rotation_y=rotation[1],
        rotation_z=rotation[2],
    )
    return Section(SectionType.REFERENCE, payload)


def parse_reference_header(payloads: SectionPayloads) -> ReferenceHeader | None:
    """Return the reference header among `payloads`, or None for a keyframe."""
    if not payloads.get_all(SectionType.REFERENCE):
        return None
    entries = _REFERENCE_SYNTAX.parse(payloads.get_single(SectionType.REFERENCE))
    translation = entries.translation_x, entries.translation_y, entries.translation_z
    rotation = entries.rotation_x, entries.rotation_y, entries.rotation_z
    return ReferenceHeader(entries.frame_hash, (*translation, *rotation))
