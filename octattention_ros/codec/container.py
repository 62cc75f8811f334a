"""The frame container: a magic number, a format version, and sections with a CRC-32 each."""

import enum
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

MAGIC = b"OCTA"
FORMAT_VERSIONS = (1, 2)
MAX_FRAME_BYTES = (1 << 32) - 1
PREAMBLE_SIZE = len(MAGIC) + 1  # the format version follows the magic number
_SECTION_HEADER = struct.Struct("<BI")  # section type, payload length
_SECTION_CRC = struct.Struct("<I")


class DecodeError(ValueError):
    """The input is not a complete, valid frame that this decoder supports."""


class UnknownModel(DecodeError):
    """The frame was encoded with weights that the decoder does not have."""


class MissingReference(DecodeError):
    """The reference of an inter frame is not the frame that the decoder decoded last."""


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Translate the ValueError of a failed validation of a frame's contents to DecodeError.

    Any other exception is a fault of the decoder, and propagates unchanged.
    """
    try:
        yield
    except DecodeError:
        raise
    except ValueError as error:
        raise DecodeError(f"the frame is malformed: {error}") from error


class SectionType(enum.IntEnum):
    """The stored section numbers. `get_section_rank` gives their order in a frame."""

    HEADER = 1
    REFERENCE = 2  # only in inter frames
    RANGE_IMAGE_PARAMETERS = 3
    RANGE_IMAGE_GEOMETRY = 4  # repeated, from coarse to fine
    RANGE_IMAGE_RESIDUALS = 5
    RANGE_IMAGE_ORDER = 6
    OCTREE_PARAMETERS = 7
    OCTREE_GEOMETRY = 8  # repeated, from coarse to fine
    OCTREE_ORDER = 9
    OCTREE_RESIDUALS = 10
    EXACT_POINTS = 11
    ATTRIBUTE = 12  # one for each field other than x, y and z
    CHECKSUM = 13  # the highest number of format 1
    SENSOR_LAST_BITS = 14  # only with a max_error of 0
    POINT_SEQUENCE = 15  # in place of the octree's sections
    TILE = 16  # repeated, in place of all sections between the header and the checksum
    # From format 2 on: this and all higher numbers, anywhere between the header and the checksum.
    SKIPPABLE = 128
    COARSE_POINTS = 160  # in a progressive frame; only a decoder of prefixes reads it


# The sections of one sensor partition, of any type, in frame order.
SENSOR_SECTION_TYPES = (
    SectionType.RANGE_IMAGE_PARAMETERS,
    SectionType.RANGE_IMAGE_GEOMETRY,
    SectionType.RANGE_IMAGE_RESIDUALS,
    SectionType.RANGE_IMAGE_ORDER,
    SectionType.SENSOR_LAST_BITS,
)
_SECTION_ORDER = (
    SectionType.HEADER,
    SectionType.REFERENCE,
    SectionType.TILE,
    *SENSOR_SECTION_TYPES,
    SectionType.POINT_SEQUENCE,
    *map(SectionType, range(SectionType.OCTREE_PARAMETERS, SectionType.CHECKSUM + 1)),
    SectionType.SKIPPABLE,
)

# Public: `info` and the command line print these.
SECTION_LABELS = {
    SectionType.HEADER: "header",
    SectionType.REFERENCE: "reference",
    SectionType.RANGE_IMAGE_PARAMETERS: "beam lattice",
    SectionType.RANGE_IMAGE_GEOMETRY: "beam geometry",
    SectionType.RANGE_IMAGE_RESIDUALS: "beam nudges",
    SectionType.RANGE_IMAGE_ORDER: "beam order",
    SectionType.SENSOR_LAST_BITS: "beam residue",
    SectionType.OCTREE_PARAMETERS: "cartesian lattice",
    SectionType.OCTREE_GEOMETRY: "cartesian geometry",
    SectionType.OCTREE_ORDER: "cartesian order",
    SectionType.OCTREE_RESIDUALS: "cartesian residue",
    SectionType.POINT_SEQUENCE: "cartesian sequence",
    SectionType.TILE: "tile",
    SectionType.EXACT_POINTS: "exact",
    SectionType.ATTRIBUTE: "field",
    SectionType.CHECKSUM: "check",
    SectionType.SKIPPABLE: "skippable",
    SectionType.COARSE_POINTS: "coarse geometry",
}


class Section(NamedTuple):
    section_type: SectionType
    payload: bytes

    @property
    def size(self) -> int:
        """The bytes that the section occupies in a frame, with its header and CRC."""
        return _SECTION_HEADER.size + len(self.payload) + _SECTION_CRC.size


class SectionPayloads:
    """Looks up the payloads of a frame by section type."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self.sections = sections

    def get_all(self, section_type: SectionType) -> list[bytes]:
        """Return the payloads of `section_type` in frame order."""
        return [
            section.payload for section in self.sections if section.section_type == section_type
        ]

    def get_single(self, section_type: SectionType) -> bytes:
        """Return the payload of `section_type`. Raise ValueError unless there is exactly one."""
        if len(payloads := self.get_all(section_type)) != 1:
            raise ValueError(
                f"expected 1 {SECTION_LABELS[section_type]!r} section, got {len(payloads)}"
            )
        return payloads[0]


def get_section_rank(section_type: SectionType) -> int:
    """Return the sort key of a section. The sections of all sensor partitions have the same."""
    is_sensor_section = section_type in (*SENSOR_SECTION_TYPES, SectionType.COARSE_POINTS)
    return _SECTION_ORDER.index(SENSOR_SECTION_TYPES[0] if is_sensor_section else section_type)


def group_sensor_sections(sections: Iterable[Section]) -> list[list[Section]]:
    """Return the sections of each sensor partition, which start with its parameters."""
    groups: list[list[Section]] = []
    for section in sections:
        if section.section_type == SectionType.RANGE_IMAGE_PARAMETERS:
            groups.append([])
        if groups and section.section_type in SENSOR_SECTION_TYPES:
            groups[-1].append(section)
    return groups


def sum_section_sizes(sections: Iterable[Section]) -> int:
    """Return the bytes that `sections` occupy in a frame."""
    return sum(section.size for section in sections)


def _validate_frame_length(byte_count: int, error_type: type[ValueError]) -> None:
    if byte_count > MAX_FRAME_BYTES:
        raise error_type(
            f"a frame of {byte_count:,} bytes is past the limit of {MAX_FRAME_BYTES:,}"
        )


def serialise_container(sections: Sequence[Section], format_version: int) -> bytes:
    """Return the frame that consists of `sections`, in the given order."""
    _validate_frame_length(PREAMBLE_SIZE + sum_section_sizes(sections), ValueError)
    chunks = [MAGIC, bytes([format_version])]
    for section_type, payload in sections:
        body = _SECTION_HEADER.pack(section_type, len(payload)) + payload
        chunks += [body, _SECTION_CRC.pack(zlib.crc32(body))]
    return b"".join(chunks)


def read_format_version(data: bytes) -> int:
    """Return the format version of the frame `data`. Raise DecodeError for an invalid preamble."""
    preamble = bytes(memoryview(data).cast("B")[:PREAMBLE_SIZE])
    if preamble[:-1] != MAGIC:
        raise DecodeError(f"not an octattention frame: it starts with {preamble!r}")
    if preamble[-1] not in FORMAT_VERSIONS:
        raise DecodeError(
            f"the frame has format version {preamble[-1]}; this release reads"
            f" {FORMAT_VERSIONS[0]} to {FORMAT_VERSIONS[-1]}"
        )
    return preamble[-1]


def _can_follow(section_type: int, previous_type: int, is_format1: bool) -> bool:
    if not is_format1 and section_type == SectionType.RANGE_IMAGE_PARAMETERS:
        # It may follow another sensor partition, or the coarse levels of the octree.
        section_type = SectionType.OCTREE_GEOMETRY
    return _SECTION_ORDER.index(section_type) >= _SECTION_ORDER.index(previous_type)


def parse_container(data: bytes) -> tuple[list[Section], str | None]:
    """Return the valid sections at the start of `data`, and an error message.

    The message is None if the sections form a complete frame. An invalid preamble raises
    DecodeError.
    """
    view = memoryview(data).cast("B")
    _validate_frame_length(len(view), DecodeError)
    is_format1 = read_format_version(data) == 1
    max_type = SectionType.CHECKSUM if is_format1 else max(_SECTION_ORDER[:-1])
    sections: list[Section] = []
    offset, previous_type = PREAMBLE_SIZE, int(SectionType.HEADER)
    while not sections or sections[-1].section_type != SectionType.CHECKSUM:
        section_name = f"section {len(sections) + 1}"
        truncation_message = f"the frame is truncated: {len(view)} bytes end in {section_name}"
        if offset + _SECTION_HEADER.size > len(view):
            return sections, truncation_message
        section_type, length = _SECTION_HEADER.unpack_from(view, offset)
        payload_end = offset + _SECTION_HEADER.size + length
        if payload_end + _SECTION_CRC.size > len(view):
            return sections, truncation_message
        if zlib.crc32(view[offset:payload_end]) != _SECTION_CRC.unpack_from(view, payload_end)[0]:
            return sections, f"the frame is corrupt: {section_name} fails its checksum"
        if not is_format1 and sections and section_type >= SectionType.SKIPPABLE:
            if section_type != SectionType.COARSE_POINTS:
                section_type = SectionType.SKIPPABLE
        elif not SectionType.HEADER <= section_type <= max_type:
            return sections, (
                f"{section_name}: type must be in {SectionType.HEADER:d}..{max_type:d},"
                f" got {section_type}"
            )
        elif not _can_follow(section_type, previous_type, is_format1):
            return sections, (
                f"{section_name} is out of order: type {section_type} follows type {previous_type}"
            )
        else:
            previous_type = section_type
        payload = bytes(view[payload_end - length : payload_end])
        sections.append(Section(SectionType(section_type), payload))
        offset = payload_end + _SECTION_CRC.size
    if offset < len(view):
        return sections, f"{len(view) - offset} trailing bytes follow the frame"
    return sections, None
