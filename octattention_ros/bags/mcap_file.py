"""MCAP files. They are read sequentially, because a crash leaves no index."""

import bisect
import io
import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import lz4.frame
import mcap.writer
import zstandard
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.summary import Summary

from octattention_ros.bags.metadata import (
    METADATA_RECORD_KEY,
    METADATA_RECORD_NAME,
    format_metadata,
)
from octattention_ros.bags.records import Corruption, Message, Record, Topic
from octattention_ros.bags.scanning import (
    find_offsets,
    get_file_size,
    is_overwritten,
    read_byte_range,
)

MAGIC, SUFFIX = b"\x89MCAP0\r\n", ".mcap"
RECORD_HEADER, MESSAGE_HEADER = struct.Struct("<BQ"), struct.Struct("<HIQQ")
_CHUNK_HEADER, _FOOTER = struct.Struct("<16xQII"), struct.Struct("<QQI")
_RECORD_TYPES: dict[int, Any] = {
    Opcode.SCHEMA: records.Schema,
    Opcode.CHANNEL: records.Channel,
    Opcode.ATTACHMENT: records.Attachment,
    Opcode.METADATA: records.Metadata,
}
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "": bytes,
    "zstd": lambda data: zstandard.ZstdDecompressor().decompressobj().decompress(data),
    "lz4": lambda data: lz4.frame.LZ4FrameDecompressor().decompress(data),
}
PARSE_ERRORS = (
    *(McapError, struct.error, zstandard.ZstdError),
    *(KeyError, ValueError, RuntimeError, OverflowError),
)
_CHUNK_START = re.compile(rb"\x06(?=.{5}\0{3}.{28}(\0{4}|\x03\0{3}lz4|\x04\0{3}zstd))", re.DOTALL)
_RECORD_START = re.compile(rb"[\x03-\x05](?=.{4}\0{4})", re.DOTALL)
_MAX_CHUNK_HEADER_BYTES = 256
_RESYNC_RECORD_COUNT = 3  # consecutive valid record headers that confirm an offset
_BLOCK_BYTES = 1 << 20


class _ChunkHeader(NamedTuple):
    compression: str = ""
    uncompressed_size: int = 0
    crc: int = 0
    header_size: int = 0


def _create_topic(channel: records.Channel, schemas: dict[int, records.Schema]) -> Topic:
    schema = schemas[channel.schema_id] if channel.schema_id else records.Schema(0, b"", "", "")
    metadata = tuple(channel.metadata.items())
    return Topic(
        channel.topic, schema.name, channel.message_encoding, schema.data, schema.encoding, metadata
    )


def _is_summary_intact(file: BinaryIO) -> bool:
    crc_offset = get_file_size(file) - len(MAGIC) - 4
    offset, _, expected_crc = _FOOTER.unpack(read_byte_range(file, crc_offset - 16, _FOOTER.size))
    crc = 0
    for start in range(offset, crc_offset, _BLOCK_BYTES) if offset and expected_crc else ():
        crc = zlib.crc32(read_byte_range(file, start, min(_BLOCK_BYTES, crc_offset - start)), crc)
    return crc == expected_crc


def read_summary(path: Path) -> tuple[Summary, dict[int, Topic]]:
    """Return the summary and its topics by channel ID. Both are empty if it is unreadable."""
    with path.open("rb") as file, suppress(*PARSE_ERRORS, OSError, MemoryError):
        file_size = get_file_size(file)
        trailing_magic = read_byte_range(file, file_size - len(MAGIC), len(MAGIC))
        if trailing_magic == MAGIC and _is_summary_intact(file):
            stream = _MagicRepairingReader(file)
            stream.seek(0)
            if summary := SeekingReader(stream).get_summary():
                channels = summary.channels.items()
                return summary, {
                    key: _create_topic(value, summary.schemas) for key, value in channels
                }
    return Summary(), {}


class _MagicRepairingReader(io.BufferedReader):
    """Returns the magic number at offset 0, so that a corrupt first sector keeps the summary."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(io.FileIO(file.fileno(), closefd=False))

    def read(self, size: int | None = -1) -> bytes:
        is_magic = self.tell() == 0 and size == len(MAGIC)
        data = super().read(size)
        return MAGIC if is_magic else data


def read_topics(path: Path) -> list[Topic]:
    """Return the topics of the summary section, or none if there is no summary."""
    return list(read_summary(path)[1].values())


def _read_chunk_header(file: BinaryIO, offset: int) -> _ChunkHeader | None:
    """Return the header of the chunk at `offset`, or None if its sizes are inconsistent."""
    header = read_byte_range(file, offset, _MAX_CHUNK_HEADER_BYTES)
    with suppress(*PARSE_ERRORS):
        _, record_size = RECORD_HEADER.unpack_from(header)
        body = header[RECORD_HEADER.size :]
        size, crc, name_size = _CHUNK_HEADER.unpack_from(body)
        name_end = _CHUNK_HEADER.size + name_size
        if struct.unpack_from("<Q", body, name_end)[0] == record_size - name_end - 8:
            compression = body[_CHUNK_HEADER.size : name_end].decode()
            return _ChunkHeader(compression, size, crc, name_end + 8)
    return None


def _find_chunk(file: BinaryIO, start: int) -> int | None:
    offsets = find_offsets(file, _CHUNK_START, start)
    return next((offset for offset in offsets if _read_chunk_header(file, offset)), None)


def detect_chunk_compression(path: Path) -> str | None:
    with path.open("rb") as file:
        offset = _find_chunk(file, 0)
        header = None if offset is None else _read_chunk_header(file, offset)
    return header.compression if header else None


def read_record_header(file: BinaryIO, offset: int) -> tuple[int, int]:
    """Return the opcode, which is 0 if the header is incomplete, and the record's end offset."""
    header = read_byte_range(file, offset, RECORD_HEADER.size)
    opcode, size = RECORD_HEADER.unpack(header) if len(header) == RECORD_HEADER.size else (0, 0)
    return opcode, offset + RECORD_HEADER.size + size


def _find_record(file: BinaryIO, start: int, end: int) -> int:
    """Return the next offset of a schema, channel or message record, or `end`."""
    for candidate in find_offsets(file, _RECORD_START, start):
        offset = candidate
        for _ in range(_RESYNC_RECORD_COUNT):
            opcode, record_end = read_record_header(file, offset)
            min_size = MESSAGE_HEADER.size if opcode == Opcode.MESSAGE else 4
            body_size = record_end - offset - RECORD_HEADER.size
            if not 0 < opcode <= Opcode.DATA_END or record_end > end or body_size < min_size:
                break
            if (offset := record_end) == end:
                return candidate
        else:
            return candidate
    return end


def decompress_chunk(file: BinaryIO, offset: int, body: bytes, is_complete: bool = True) -> bytes:
    """Return the records in `body`, of the chunk at `offset`. Raise one of PARSE_ERRORS."""
    compression, size, crc, header_size = _read_chunk_header(file, offset) or _ChunkHeader()
    if compression not in _DECOMPRESSORS:
        raise ValueError(f"its compression must be zstd, lz4 or empty, got {compression!r}")
    data = _DECOMPRESSORS[compression](body[header_size:])
    if is_complete and (len(data) != size or crc not in (0, zlib.crc32(data))):
        raise ValueError("it fails its checksum")
    return data


def _read_chunk(file: BinaryIO, offset: int, body: bytes, is_complete: bool) -> Iterator[Any]:
    """Yield (opcode, body) for each record in the chunk at `offset`, or a `Corruption`."""
    try:
        data = decompress_chunk(file, offset, body, is_complete)
    except PARSE_ERRORS as error:
        yield Corruption(f"the chunk at byte {offset:,} is unreadable: {error}")
        return
    stream, position = io.BytesIO(data), 0
    while position < len(data):
        opcode, end = read_record_header(stream, position)
        if opcode and end <= len(data):
            if not is_overwritten(stream, end):
                yield opcode, data[position + RECORD_HEADER.size : end]
            position = end
        elif is_complete:  # rosbag2 can write chunks without a CRC
            yield Corruption(f"the chunk at byte {offset:,} has a corrupt record")
            position = _find_record(stream, position + 1, len(data))
        else:
            return


def _read_records(file: BinaryIO, summary: Summary) -> Iterator[tuple[int, bytes] | Corruption]:
    """Yield (opcode, body) of each record. After corrupt bytes, resume at the next valid one."""
    file_size, offset = get_file_size(file), len(MAGIC)
    chunk_offsets = {index.chunk_start_offset for index in summary.chunk_indexes}
    auxiliary_indexes: list[Any] = [*summary.attachment_indexes, *summary.metadata_indexes]
    boundaries = sorted({*chunk_offsets, *(index.offset for index in auxiliary_indexes), file_size})
    has_chunks, may_find_chunk, previous_offset = bool(chunk_offsets), True, 0
    if read_byte_range(file, 0, len(MAGIC)) != MAGIC:
        yield Corruption("its magic number is corrupt")
    while offset < file_size:
        opcode, end = read_record_header(file, offset)
        boundary = boundaries[bisect.bisect_right(boundaries, offset)]
        if opcode == Opcode.FOOTER and end == offset + RECORD_HEADER.size + _FOOTER.size:
            if file_size > end + len(MAGIC):
                yield Corruption(f"{file_size - end - len(MAGIC):,} bytes follow its footer")
            return
        if opcode == Opcode.CHUNK or offset in chunk_offsets:
            if _read_chunk_header(file, offset) and min(end, file_size) <= boundary:
                start, has_chunks = offset + RECORD_HEADER.size, True
                body = read_byte_range(file, start, min(end, file_size) - start)
                yield from _read_chunk(file, offset, body, end <= file_size)
                previous_offset, offset = offset, end
                continue
        elif opcode and end <= boundary:
            body = file.read(end - offset - RECORD_HEADER.size)
            if opcode != Opcode.MESSAGE or not is_overwritten(file, end):
                yield opcode, body
            previous_offset, offset = offset, end
            continue
        yield Corruption(f"it is truncated or corrupt at byte {offset:,}")
        # The previous record's length may be the corrupt value, so search from its start.
        search_start = offset + 1 if chunk_offsets else previous_offset + 1
        next_chunk = _find_chunk(file, search_start) if may_find_chunk else None
        may_find_chunk = next_chunk is not None
        if next_chunk is None and not has_chunks:
            next_chunk = _find_record(file, offset + 1, file_size)
        previous_offset = offset = min(next_chunk or file_size, boundary)
        if offset == file_size:
            return
    yield Corruption(f"it is truncated at byte {file_size:,}")


def read_records(path: Path) -> Iterator[Record]:
    """Yield the topics of the summary, then the records in file order and any `Corruption`."""
    summary, known_topics = read_summary(path)
    schemas, message_count, undefined_counts = dict(summary.schemas), 0, Counter[int]()
    yield from known_topics.values()
    is_corrupt = False
    with path.open("rb") as file:
        for entry in _read_records(file, summary):
            if isinstance(entry, Corruption):
                is_corrupt = True
                yield entry
                continue
            opcode, body = entry
            try:
                if opcode == Opcode.MESSAGE:
                    channel_id, sequence, *times = MESSAGE_HEADER.unpack_from(body)
                    message_count += 1
                    if topic := known_topics.get(channel_id):
                        data = body[MESSAGE_HEADER.size :]
                        yield Message(topic, times[0], times[1], sequence, data)
                    else:
                        undefined_counts[channel_id] += 1
                elif opcode in _RECORD_TYPES:
                    record = _RECORD_TYPES[opcode].read(ReadDataStream(io.BytesIO(body)))
                    if opcode == Opcode.SCHEMA:
                        schemas[record.id] = record
                    elif opcode != Opcode.CHANNEL:
                        yield record
                    elif record.id not in known_topics:
                        yield known_topics.setdefault(record.id, _create_topic(record, schemas))
                    if opcode == Opcode.ATTACHMENT and not _is_attachment_intact(body):
                        yield Corruption(f"the attachment {record.name!r} fails its checksum")
                elif opcode > Opcode.DATA_END:
                    yield Corruption(
                        f"a record with the unknown opcode {opcode:#x} is not readable"
                    )
            except PARSE_ERRORS as error:
                yield Corruption(f"a record before byte {file.tell():,} is unreadable: {error!r}")
    for channel_id, count in undefined_counts.items():
        yield Corruption(
            f"{count:,} messages are on channel {channel_id}, whose definition is lost"
        )
    expected_count = summary.statistics.message_count if summary.statistics else 0
    if message_count < expected_count and not is_corrupt:
        yield Corruption(
            f"its index lists {expected_count:,} messages, but it has {message_count:,}"
        )


def _is_attachment_intact(body: bytes) -> bool:
    return int.from_bytes(body[-4:], "little") in (0, zlib.crc32(body[:-4]))


class McapWriter:
    def __init__(self, path: Path, encodings: set[str], compression: str | None) -> None:
        self._file = path.open("xb")
        algorithm = {"": "NONE", "lz4": "LZ4"}.get("zstd" if compression is None else compression)
        compression_type = mcap.writer.CompressionType[algorithm or "ZSTD"]
        self._writer = mcap.writer.Writer(self._file, compression=compression_type)
        profiles = {frozenset({"cdr"}): "ros2", frozenset({"ros1"}): "ros1"}
        self._writer.start(profiles.get(frozenset(encodings), ""))
        self._schemas: dict[tuple[str, str, bytes], int] = {("", "", b""): 0}
        self._channels: dict[Topic, int] = {}

    def add_topic(self, topic: Topic) -> None:
        schema = topic.type, topic.definition_encoding, topic.definition
        if schema not in self._schemas:
            self._schemas[schema] = self._writer.register_schema(*schema)
        channel = topic.name, topic.encoding, self._schemas[schema], dict(topic.metadata)
        self._channels[topic] = self._writer.register_channel(*channel)

    def add_message(self, message: Message) -> None:
        topic, log_time, publish_time, sequence, data = message
        self._writer.add_message(self._channels[topic], log_time, data, publish_time, sequence)

    def add_auxiliary_record(self, record: records.Attachment | records.Metadata) -> None:
        if isinstance(record, records.Metadata):
            self._writer.add_metadata(record.name, record.metadata)
        else:
            self._writer.add_attachment(**vars(record))

    def finish(self, bag_metadata: dict | None) -> None:
        if bag_metadata:
            self._writer.add_metadata(
                METADATA_RECORD_NAME, {METADATA_RECORD_KEY: format_metadata(bag_metadata)}
            )
        self._writer.finish()

    def close(self) -> None:
        self._file.close()
