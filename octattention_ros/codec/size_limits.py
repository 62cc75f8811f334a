"""Limits a cloud's size by its frame's size, so that a small frame cannot allocate gigabytes."""

import math

from octattention_ros.cloud import compute_byte_count
from octattention_ros.codec.container import PREAMBLE_SIZE, DecodeError, Section, sum_section_sizes
from octattention_ros.codec.header import FrameHeader

_BASE_POINT_COUNT = 1 << 18  # allowed in a frame of any size
_MAX_POINTS_PER_BYTE = 256
_NOMINAL_POINT_BYTES = 64  # a larger point counts as several


def _compute_min_section_bytes(header: FrameHeader) -> int:
    cloud_bytes = compute_byte_count(header.shape, header.dtype.itemsize, header.row_padding)
    point_count = max(header.points, cloud_bytes / _NOMINAL_POINT_BYTES)
    return math.ceil((point_count - _BASE_POINT_COUNT) / _MAX_POINTS_PER_BYTE)


def pad_frame(header: FrameHeader, sections: list[Section], max_bytes: int) -> list[Section]:
    """Append zeros to the checksum section until `sections` pass `validate_frame_size`.

    Raise ValueError if that exceeds `max_bytes`, where 0 means no limit.
    """
    *leading_sections, checksum = sections
    min_bytes = _compute_min_section_bytes(header)
    if 0 < max_bytes < (min_frame_bytes := PREAMBLE_SIZE + min_bytes):
        raise ValueError(
            f"max_bytes must be at least {min_frame_bytes:,} for a cloud of shape {header.shape},"
            f" got {max_bytes:,}"
        )
    padding = bytes(max(min_bytes - sum_section_sizes(sections), 0))
    return [*leading_sections, checksum._replace(payload=checksum.payload + padding)]


def validate_frame_size(header: FrameHeader, sections: list[Section]) -> None:
    """Raise DecodeError if `sections` are too small for the cloud that `header` describes."""
    if (size := sum_section_sizes(sections)) < (min_bytes := _compute_min_section_bytes(header)):
        raise DecodeError(
            f"a cloud of shape {header.shape} is past the limit for {size:,} bytes of sections;"
            f" it requires at least {min_bytes:,}"
        )
