"""Reads the metadata of a frame without decoding it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from octattention_ros.codec.container import (
    PREAMBLE_SIZE,
    SECTION_LABELS,
    DecodeError,
    Section,
    SectionPayloads,
    SectionType,
    parse_container,
    read_format_version,
    translate_decode_errors,
)
from octattention_ros.codec.header import (
    FrameHeader,
    get_attribute_names,
    parse_header,
    parse_reference_header,
)
from octattention_ros.codec.partial_decoding import compute_prefix_errors
from octattention_ros.models.weights import get_shipped_name


@dataclass(frozen=True)
class FrameInfo:
    """The result of `info`. Its attributes are public."""

    layout: FrameHeader
    sections: list[tuple[str, int]]  # label and size in bytes of each valid section
    prefixes: list[tuple[int, float]]  # end offset of each, and that prefix's error bound in metres
    fault: str | None  # the reason why the frame is incomplete; None if it is complete
    reference: str | None  # hexadecimal hash of the reference frame; None for a keyframe

    @property
    def model(self) -> str:
        """The name of a shipped model, or else the hexadecimal model ID."""
        return get_shipped_name(self.layout.model_id) or self.layout.model_id.hex()

    @property
    def complete(self) -> bool:
        return self.fault is None

    @property
    def error_reached(self) -> float:
        """The error bound of the valid sections in metres; infinite if they guarantee none."""
        return self.prefixes[-1][1]


def list_section_sizes(sections: Sequence[Section], header: FrameHeader) -> list[tuple[str, int]]:
    """Return the label and bytes of each section. An attribute's label ends with its name."""
    attribute_names = iter(get_attribute_names(header.dtype) * max(len(header.segments), 1))
    sizes = []
    for section in sections:
        label = SECTION_LABELS[section.section_type]
        if section.section_type == SectionType.ATTRIBUTE:
            label += f" {next(attribute_names, '?')}"
        sizes.append((label, section.size))
    return sizes


def info(data: bytes) -> FrameInfo:
    """Return the metadata of `data`: a frame, or a prefix that includes its header."""
    sections, error_message = parse_container(data)
    if not sections or sections[0].section_type != SectionType.HEADER:
        raise DecodeError(error_message or "the frame does not start with a header section")
    with translate_decode_errors():
        header = parse_header(sections[0].payload, read_format_version(data))
        section_sizes = (section.size for section in sections)
        _, *end_offsets = itertools.accumulate(section_sizes, initial=PREAMBLE_SIZE)
        reference_header = parse_reference_header(SectionPayloads(sections))
        return FrameInfo(
            layout=header,
            sections=list_section_sizes(sections, header),
            prefixes=list(zip(end_offsets, compute_prefix_errors(sections, header), strict=True)),
            fault=error_message,
            reference=reference_header.frame_hash.hex() if reference_header else None,
        )


def is_keyframe(data: bytes) -> bool:
    """Return whether `data` has a header and no reference. Invalid data gives False."""
    try:
        section_types = {section.section_type for section in parse_container(data)[0]}
    except DecodeError:
        return False
    return SectionType.HEADER in section_types and SectionType.REFERENCE not in section_types
