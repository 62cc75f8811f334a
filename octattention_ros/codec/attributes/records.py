"""The syntax of an attribute's section: its channel records, or one compressed array."""

import enum
import math
from typing import NamedTuple

import msgpack
import numpy as np

from octattention_ros.codec.attributes.quantisation import QuantisationParameters
from octattention_ros.codec.list_syntax import ListSyntax, TaggedSyntax
from octattention_ros.codec.scan_orders import MORTON_SCAN, SENSOR_SCAN

MAX_CHANNEL_COUNT = 16  # per attribute
_LIST_SYNTAX = ListSyntax(
    "channel record",
    method=int,
    scan_type=int,
    reference_channel_offset=int,
    distance_scale=float,
    unit=float,
    offset=int,
    stride=int,
    residual=bytes,
    palette_size=int,
    palette=bytes,
    stream=bytes,
)
_TAGGED_SYNTAX = TaggedSyntax(
    _LIST_SYNTAX,
    method=0,
    scan_type=SENSOR_SCAN,
    reference_channel_offset=0,
    distance_scale=0.0,
    unit=0.0,
    offset=0,
    stride=1,
    residual=b"",
    palette_size=0,
    palette=b"",
    stream=b"",
)


class PredictionMethod(enum.IntEnum):
    """The stored method numbers. Format 1 has those up to NEIGHBOURS."""

    CONSTANT = 0
    ROW_COLUMN = 1
    DISTANCE = 2
    NEIGHBOURS = 3
    PLANE = 4
    TABLE = 5
    DIFFERENCE = 6
    LINEAR = 7


# The methods that visit the points in a scan order.
SCAN_METHODS = PredictionMethod.ROW_COLUMN, PredictionMethod.DISTANCE, PredictionMethod.NEIGHBOURS


class ChannelMode(NamedTuple):
    method: int  # a `PredictionMethod`
    scan_type: int = SENSOR_SCAN
    reference_channel_offset: int = 0  # channels back, across attributes; 0 for no reference
    distance_scale: float = 0.0  # quantised units per metre, for `PredictionMethod.DISTANCE`

    def accepts_reference(self, reference: "ChannelMode") -> bool:
        """Return whether format 2 lets a channel of this mode reference one of mode `reference`."""
        methods = self.method, reference.method
        is_mixed = methods == (PredictionMethod.NEIGHBOURS, PredictionMethod.PLANE)
        return self.scan_type == reference.scan_type and (is_mixed or methods[0] == methods[1])


class ChannelRecord(NamedTuple):
    """An encoded channel."""

    mode: ChannelMode
    quantisation: QuantisationParameters
    stream: bytes


def serialise_attribute(content: list[ChannelRecord] | bytes, format_version: int) -> bytes:
    """Return the payload that stores channel records or compressed bytes."""
    if isinstance(content, bytes):
        return msgpack.packb(content)
    to_entries = _LIST_SYNTAX.to_list if format_version == 1 else _TAGGED_SYNTAX.to_map
    return msgpack.packb(
        [
            to_entries(**mode._asdict(), **quantisation._asdict(), stream=stream)
            for mode, quantisation, stream in content
        ]
    )


def parse_attribute(
    payload: bytes, dtype: np.dtype, format_version: int
) -> list[ChannelRecord] | bytes:
    """Return the channel records or the compressed bytes of a field of type `dtype`."""
    content = TaggedSyntax.unpack(payload)
    if isinstance(content, bytes):
        return content
    if not isinstance(content, tuple):
        raise ValueError(f"a field must hold a list or bytes, got {type(content).__name__}")
    element_count = math.prod(dtype.shape)
    if len(content) not in (element_count, dtype.itemsize) or len(content) > MAX_CHANNEL_COUNT:
        raise ValueError(
            f"a field of type {dtype} must have {element_count} or {dtype.itemsize} channels, and"
            f" at most {MAX_CHANNEL_COUNT}, got {len(content)} channels"
        )
    return [_parse_record(values, format_version) for values in content]


def _parse_record(values: object, format_version: int) -> ChannelRecord:
    if format_version == 1:
        entries, max_method = _LIST_SYNTAX.from_list(values), PredictionMethod.NEIGHBOURS
    else:
        entries, max_method = _TAGGED_SYNTAX.from_map(values), max(PredictionMethod)
    if not 0 <= entries.method <= max_method:
        raise ValueError(f"channel method must be in 0..{max_method:d}, got {entries.method}")
    if entries.scan_type not in (SENSOR_SCAN, MORTON_SCAN):
        raise ValueError(f"channel scan_type must be in 0..{MORTON_SCAN}, got {entries.scan_type}")
    mode = ChannelMode(*(getattr(entries, name) for name in ChannelMode._fields))
    quantisation = QuantisationParameters(
        *(getattr(entries, name) for name in QuantisationParameters._fields)
    )
    return ChannelRecord(mode, quantisation, entries.stream)
