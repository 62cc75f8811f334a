"""Random access to a ROS 1 bag, through its chunk info and index data records."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag1.reader import Header, RecordType

from octattention_ros.bags import ros1_file
from octattention_ros.bags.file_index import Chunk, ChunkedFileIndex
from octattention_ros.bags.records import Message
from octattention_ros.bags.scanning import get_file_size


def _seek_to_data(file: BinaryIO, offset: int) -> tuple[Header, int]:
    """Return the header and data size of the record at `offset`, and seek to its data."""
    file_size = get_file_size(file)
    record = ros1_file.read_record_header(file, offset)
    if not record or file.tell() + record[1] > file_size:
        raise ValueError(f"the record at offset {offset:,} is corrupt")
    return record


class Ros1Index(ChunkedFileIndex):
    parse_errors = (*ros1_file.PARSE_ERRORS, struct.error, OSError, OverflowError)

    def _read_message_index(
        self, file: BinaryIO, chunk: Chunk, channel_ids: set[int]
    ) -> Iterator[tuple[int, int, int]]:
        _, size = _seek_to_data(file, chunk.offset)
        offset, remaining_ids = file.tell() + size, set(channel_ids)
        while remaining_ids:
            header, size = _seek_to_data(file, offset)
            offset = file.tell() + size
            if header.get_uint8("op") != RecordType.IDXDATA:
                raise ValueError(f"connections {sorted(remaining_ids)} have no index data")
            if (connection_id := header.get_uint32("conn")) in remaining_ids:
                remaining_ids.remove(connection_id)
                for seconds, nanoseconds, start in struct.iter_unpack("<III", file.read(size)):
                    yield start, seconds * 10**9 + nanoseconds, connection_id

    def _decompress_chunk(self, file: BinaryIO, chunk: Chunk) -> bytes:
        header, size = _seek_to_data(file, chunk.offset)
        return ros1_file.DECOMPRESSORS[header.get_string("compression")](file.read(size))

    def _parse_record(self, data: bytes, offset: int) -> tuple[int, int, Message | None]:
        header, size = _seek_to_data(stream := io.BytesIO(data), offset)
        end = stream.tell() + size
        if header.get_uint8("op") != RecordType.MSGDATA:
            return end, -1, None
        connection_id, time = header.get_uint32("conn"), header.get_time("time")
        topic = self.topics[connection_id]
        return end, connection_id, Message(topic, time, time, 0, stream.read(size))


def open_index(path: Path) -> Ros1Index | None:
    """Return None if the index is absent or corrupt."""
    connections, chunk_infos = ros1_file.read_index(path)
    with suppress(*ros1_file.PARSE_ERRORS):
        chunks = [
            Chunk(
                header.get_uint64("chunk_pos"),
                header.get_time("start_time"),
                header.get_time("end_time"),
                message_counts,
            )
            for header, message_counts in chunk_infos or ()
            if message_counts
        ]
        return None if chunk_infos is None else Ros1Index(path, connections, chunks)
    return None
