"""The sections that are common to the geometry modes: levels, exact points and the checksum."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import numpy as np

from octattention_ros.codec.container import DecodeError, Section, SectionType
from octattention_ros.codec.entropy.generic_compression import (
    as_native_flat_array,
    compress_array,
    decompress_array,
)
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.partition import Partition
from octattention_ros.settings import AXES

# Coarse levels take a few bytes each, so they share a section until it reaches this size.
_MIN_GEOMETRY_SECTION_BYTES = 256
_CHECKSUM_BLOCK_WORD_COUNT = 1021  # summing blocks is ten times as fast as a CRC-32 of all of them
_EXACT_POINTS_SYNTAX = ListSyntax("exact points", mask=bytes, x=bytes, y=bytes, z=bytes)

LevelStreams = list[list[bytes]]  # the entropy-coded streams of each level, from coarse to fine


class ExactPoints(NamedTuple):
    """The points that are in no partition, and are stored losslessly."""

    mask: np.ndarray  # bool: which of the points outside the range image are exact
    xyz: list[np.ndarray]  # their x, y and z, in the cloud's types; [] if there are none


def serialise_levels(section_type: SectionType, levels: LevelStreams) -> list[Section]:
    """Return sections of `section_type` that each hold one or more complete `levels`."""
    level_groups: list[LevelStreams] = [[]]
    for streams in levels:
        if len(msgpack.packb(level_groups[-1])) >= _MIN_GEOMETRY_SECTION_BYTES:
            level_groups.append([])
        level_groups[-1].append(streams)
    return [Section(section_type, msgpack.packb(group)) for group in level_groups]


def parse_levels(payloads: list[bytes]) -> LevelStreams:
    """Return the levels in the geometry `payloads`. Raise ValueError if there are none."""
    levels = [level for payload in payloads for level in _validate_list(msgpack.unpackb(payload))]
    for level in levels:
        for stream in _validate_list(level):
            if type(stream) is not bytes:
                raise ValueError(f"a geometry stream must be bytes, got {type(stream).__name__}")
    if not levels:
        raise ValueError("the geometry has no levels")
    return levels


def _validate_list(value: object) -> list:
    if not isinstance(value, list):
        raise ValueError(f"a geometry section holds {type(value).__name__} in place of a list")
    return value


def encode_exact_points(exact_points: ExactPoints, format_version: int) -> Section:
    """Return the section that stores `exact_points`."""
    mask, x, y, z = (
        compress_array(values, allows_constant=format_version > 1)
        for values in (exact_points.mask, *exact_points.xyz)
    )
    payload = _EXACT_POINTS_SYNTAX.serialise(mask=mask, x=x, y=y, z=z)
    return Section(SectionType.EXACT_POINTS, payload)


def decode_exact_points(payload: bytes, header: FrameHeader) -> ExactPoints:
    """Return the `header.exact_points` points in `payload`."""
    entries = _EXACT_POINTS_SYNTAX.parse(payload)
    mask_size = header.points - header.beam_points
    mask = decompress_array(entries.mask, np.dtype(np.uint8), mask_size) != 0
    if (point_count := np.count_nonzero(mask)) != header.exact_points:
        raise ValueError(
            f"the exact point mask must select {header.exact_points} points, got {point_count}"
        )
    xyz = [
        decompress_array(data, header.dtype[axis], header.exact_points)
        for data, axis in zip((entries.x, entries.y, entries.z), AXES, strict=True)
    ]
    return ExactPoints(mask, xyz)


def create_checksum_section(
    header: FrameHeader,
    partitions: Sequence[Partition],
    exact_xyz: list[np.ndarray],
    attributes: list[np.ndarray],
) -> Section:
    """Return the CRC-32 of all decoded values, which detects a decoder whose arithmetic differs."""
    arrays = [*exact_xyz, *attributes]
    for partition in partitions:
        arrays += [partition.point_indices.astype(np.int32, copy=False)]
        arrays += partition.reconstructed_xyz
    checksum = 0
    for values in arrays:
        data = as_native_flat_array(values).view(np.uint8)
        checksum = zlib.crc32(
            data.data if header.format_version == 1 else _fold_blocks(data), checksum
        )
    return Section(SectionType.CHECKSUM, checksum.to_bytes(4, "little"))


def _fold_blocks(data: np.ndarray) -> bytes:
    """Return the sum of the complete blocks of the uint8 `data`, followed by its other bytes."""
    end = len(data) - len(data) % (4 * _CHECKSUM_BLOCK_WORD_COUNT)
    blocks = data[:end].view(np.uint32).reshape(-1, _CHECKSUM_BLOCK_WORD_COUNT)
    return blocks.sum(axis=0, dtype=np.uint32).tobytes() + data[end:].tobytes()


def verify_checksum(payload: bytes, expected: Section) -> None:
    """Raise DecodeError unless `payload` is that of `expected`, plus the zeros of `pad_frame`."""
    if payload != expected.payload.ljust(len(payload), b"\0"):
        raise DecodeError("the decoded values fail the frame's checksum")
