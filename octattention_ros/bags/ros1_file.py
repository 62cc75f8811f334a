"""ROS 1 bags. They are read sequentially, because a crash leaves no index."""

import bz2
import io
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import lz4.frame
from mcap.records import Attachment, Metadata
from rosbags import rosbag1
from rosbags.rosbag1.reader import Header, ReaderError, RecordType, read_uint32
from rosbags.rosbag1.writer import Header as OutputHeader

from octattention_ros.bags.records import MD5_KEY, Corruption, Message, Record, Topic
from octattention_ros.bags.scanning import (
    find_offsets,
    get_file_size,
    is_overwritten,
    read_byte_range,
)

MAGIC, SUFFIX = b"#ROSBAG V2.0\n", ".bag"
DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "none": bytes,
    "bz2": lambda data: bz2.BZ2Decompressor().decompress(data),
    "lz4": lambda data: lz4.frame.LZ4FrameDecompressor().decompress(data),
}
PARSE_ERRORS = ReaderError, KeyError, ValueError, RuntimeError
_REQUIRED_FIELDS = {
    RecordType.MSGDATA: {"conn", "time"},
    RecordType.BAGHEADER: {"index_pos", "conn_count", "chunk_count"},
    RecordType.IDXDATA: {"conn", "count"},
    RecordType.CHUNK: {"compression", "size"},
    RecordType.CHUNK_INFO: {"chunk_pos", "count"},
    RecordType.CONNECTION: {"conn", "topic"},
}
_CHUNK_OPCODE_FIELD = re.compile(rb"\x04\0{3}op=\x05")
_CONTENT_OPCODE_FIELD = re.compile(rb"\x04\0{3}op=[\x02\x07]")
_MAX_OPCODE_FIELD_OFFSET = 64  # within a record; the order of header fields is arbitrary
_MAX_HEADER_BYTES = 1 << 16
_MAX_OPEN_CHUNK_BYTES = 1 << 30
_Entry = tuple[Header, bytes] | Corruption


def read_record_header(file: BinaryIO, offset: int) -> tuple[Header, int] | None:
    """Return the header and the data size, or None if they are invalid. Seeks to the data."""
    with suppress(*PARSE_ERRORS):
        if int.from_bytes(read_byte_range(file, offset, 4), "little") <= _MAX_HEADER_BYTES:
            file.seek(offset)
            header = Header.read(file)
            if header.keys() >= _REQUIRED_FIELDS[RecordType(header.get_uint8("op"))]:
                return header, read_uint32(file)
    return None


def _find_record(file: BinaryIO, opcode_field: re.Pattern[bytes], start: int) -> int | None:
    for field_offset in find_offsets(file, opcode_field, start):
        for offset in range(max(start, field_offset - _MAX_OPCODE_FIELD_OFFSET), field_offset):
            if read_record_header(file, offset) and file.tell() > field_offset:
                return offset
    return None


def _read_chunk(header: Header, body: bytes, offset: int) -> Iterator[_Entry]:
    try:
        data = DECOMPRESSORS[header.get_string("compression")](body)
        is_intact = len(data) == header.get_uint32("size")
    except (*PARSE_ERRORS, OSError) as error:
        yield Corruption(f"the chunk at byte {offset:,} is unreadable: {error}")
        return
    stream = io.BytesIO(data)
    position: int | None = 0
    while position is not None and position < len(data):
        record = read_record_header(stream, position)
        if record and stream.tell() + record[1] <= len(data):
            record_data = stream.read(record[1])
            position = stream.tell()
            if not is_overwritten(stream, position):
                yield record[0], record_data
        else:
            is_intact, position = False, _find_record(stream, _CONTENT_OPCODE_FIELD, position + 1)
    if not is_intact:
        yield Corruption(f"the chunk at byte {offset:,} is truncated or corrupt")


def _read_records(file: BinaryIO) -> Iterator[_Entry]:
    """Yield each record's header and data. After corrupt bytes, resume at the next chunk."""
    file_size, previous_offset = get_file_size(file), 0
    offset: int | None = len(MAGIC)
    while offset is not None and offset < file_size:
        header, size = read_record_header(file, offset) or (None, 0)
        start = file.tell()
        if header and header.get_uint8("op") == RecordType.CHUNK:
            # The size is 0 until the recorder closes the chunk, and excessive if it is corrupt.
            end = start + (size or _MAX_OPEN_CHUNK_BYTES)
            if end != file_size and not read_record_header(file, end):
                end = min(end, _find_record(file, _CHUNK_OPCODE_FIELD, start) or file_size)
            yield from _read_chunk(header, read_byte_range(file, start, end - start), offset)
            previous_offset, offset = offset, end
        elif header and start + size <= file_size:
            yield header, file.read(size)
            previous_offset, offset = offset, start + size
        else:
            yield Corruption(f"it is truncated or corrupt at byte {offset:,}")
            # The previous record's size may be the corrupt value, so search from its start.
            offset = _find_record(file, _CHUNK_OPCODE_FIELD, previous_offset + 1)


def detect_chunk_compression(path: Path) -> str | None:
    with path.open("rb") as file:
        offset = _find_record(file, _CHUNK_OPCODE_FIELD, 0)
        record = None if offset is None else read_record_header(file, offset)
    return _decode_text(record[0]["compression"]).replace("none", "") if record else None


def _decode_text(value: bytes) -> str:
    """ROS 1 strings have no declared encoding, so invalid UTF-8 is preserved."""
    return value.decode(errors="surrogateescape")


def _parse_connection(header: Header, body: bytes) -> Topic:
    fields = Header.read(io.BytesIO(len(body).to_bytes(4, "little") + body))
    type_name, definition = _decode_text(fields.pop("type")), fields.pop("message_definition")
    metadata = tuple((key, _decode_text(value)) for key, value in fields.items() if key != "topic")
    return Topic(_decode_text(header["topic"]), type_name, "ros1", definition, "ros1msg", metadata)


class ChunkInfo(NamedTuple):
    header: Header
    message_counts: dict[int, int]  # by connection ID


def read_index(path: Path) -> tuple[dict[int, Topic], list[ChunkInfo] | None]:
    """Return the topics by connection ID, and the chunk records if the index is intact."""
    connections, chunk_infos = dict[int, Topic](), list[ChunkInfo]()
    with path.open("rb") as file, suppress(*PARSE_ERRORS, OverflowError, OSError, struct.error):
        if not (record := read_record_header(file, len(MAGIC))):
            return connections, None
        bag_header, file_size = record[0], get_file_size(file)
        if bag_header.get("encryptor", b"").removesuffix(b"rosbag/NoEncryptor"):
            return connections, None
        offset = bag_header.get_uint64("index_pos")
        for _ in range(bag_header.get_uint32("conn_count") + bag_header.get_uint32("chunk_count")):
            if not (record := read_record_header(file, offset)):
                return connections, None
            header, body = record[0], file.read(min(record[1], file_size))
            offset = file.tell()
            if header.get_uint8("op") == RecordType.CONNECTION:
                connections[header.get_uint32("conn")] = _parse_connection(header, body)
            else:
                chunk_infos.append(ChunkInfo(header, dict(struct.iter_unpack("<II", body))))
        return connections, chunk_infos if offset else None
    return connections, None


def read_topics(path: Path) -> list[Topic]:
    """Return the topics of the index, or none if it is absent or corrupt."""
    connections, chunk_infos = read_index(path)
    return [] if chunk_infos is None else list(connections.values())


def read_records(path: Path) -> Iterator[Record]:
    """Yield the topics of the index, then the records in file order and any `Corruption`."""
    connections, chunk_infos = read_index(path)
    expected_count = sum(sum(info.message_counts.values()) for info in chunk_infos or ())
    message_count, undefined_counts = 0, Counter[int]()
    yield from connections.values()
    with path.open("rb") as file:
        for entry in _read_records(file):
            if isinstance(entry, Corruption):
                yield entry
                continue
            header, body = entry
            if header.get("encryptor", b"").removesuffix(b"rosbag/NoEncryptor"):
                raise PermissionError(f"{path} is encrypted")
            try:
                opcode = header.get_uint8("op")
                if opcode == RecordType.CONNECTION and header.get_uint32("conn") not in connections:
                    topic = connections[header.get_uint32("conn")] = _parse_connection(header, body)
                    yield topic
                elif opcode == RecordType.MSGDATA:
                    connection_id, time = header.get_uint32("conn"), header.get_time("time")
                    message_count += 1
                    if connection_id in connections:
                        yield Message(connections[connection_id], time, time, 0, body)
                    else:
                        undefined_counts[connection_id] += 1
            except PARSE_ERRORS as error:
                yield Corruption(f"a record before byte {file.tell():,} is unreadable: {error!r}")
    for connection_id, count in undefined_counts.items():
        yield Corruption(
            f"{count:,} messages are on connection {connection_id}, whose header is lost"
        )
    if chunk_infos is None:
        yield Corruption("it is truncated, or its index is corrupt")
    elif message_count < expected_count:
        yield Corruption(
            f"its index lists {expected_count:,} messages, but it has {message_count:,}"
        )


class _VerbatimWriter(rosbag1.Writer):
    """Writes connection headers byte for byte. rosbags requires UTF-8 and drops custom fields."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.topics: list[Topic] = []  # by connection ID

    def write_connection(self, connection: Any, bio: BinaryIO) -> None:  # type: ignore[override]
        topic = self.topics[connection.id]
        texts = {"topic": topic.name, "type": topic.type, MD5_KEY: "*", **dict(topic.metadata)}
        fields = {key: text.encode(errors="surrogateescape") for key, text in texts.items()}
        header = OutputHeader(topic=fields["topic"])
        header.set_uint32("conn", connection.id)
        header.write(bio, RecordType.CONNECTION)
        OutputHeader(fields, message_definition=topic.definition).write(bio)


class Ros1BagWriter:
    def __init__(self, path: Path, _encodings: set[str], compression: str | None) -> None:
        self._writer = _VerbatimWriter(path)
        if compression == "bz2":
            self._writer.set_compression(rosbag1.Writer.CompressionFormat.BZ2)
        elif compression != "":
            self._writer.set_compression(rosbag1.Writer.CompressionFormat.LZ4)
            # rosbag reads LZ4 frames only with these parameters.
            self._writer.compressor = partial(
                lz4.frame.compress, block_linked=False, content_checksum=True, store_size=False
            )
        self._writer.open()
        self._connections: dict[Topic, Any] = {}

    def add_topic(self, topic: Topic) -> None:
        if topic.encoding != "ros1":
            raise ValueError(
                f"a ROS 1 bag cannot hold the {topic.encoding} messages of {topic.name}"
            )
        self._writer.topics.append(topic)
        # These arguments are not written; they only have to be unique for each connection.
        self._connections[topic] = self._writer.add_connection(
            topic.name, topic.type, msgdef="", md5sum=str(len(self._connections))
        )

    def add_message(self, message: Message) -> None:
        self._writer.write(self._connections[message.topic], message.log_time, message.data)

    def add_auxiliary_record(self, record: Attachment | Metadata) -> None:
        raise ValueError(f"a ROS 1 bag cannot hold the MCAP record {record.name!r}")

    def finish(self, _bag_metadata: dict | None) -> None:
        self._writer.close()

    def close(self) -> None:
        self._writer.abort()
