"""Random access to an MCAP file, through its chunk indexes and message indexes."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mcap.opcode import Opcode
from mcap.records import ChunkIndex

from octattention_ros.bags import mcap_file
from octattention_ros.bags.file_index import Chunk, ChunkedFileIndex
from octattention_ros.bags.mcap_file import MESSAGE_HEADER, RECORD_HEADER
from octattention_ros.bags.records import Message, Topic
from octattention_ros.bags.scanning import get_file_size, read_byte_range

_MESSAGE_INDEX_HEADER = struct.Struct("<BQHI")  # opcode, record size, channel ID, array size


class McapIndex(ChunkedFileIndex):
    parse_errors = mcap_file.PARSE_ERRORS

    def __init__(self, path: Path, topics: dict[int, Topic], indexes: list[ChunkIndex]) -> None:
        self._chunk_indexes = {index.chunk_start_offset: index for index in indexes}
        chunks = [
            Chunk(
                index.chunk_start_offset,
                index.message_start_time,
                index.message_end_time,
                index.message_index_offsets or topics,  # message indexes are optional
            )
            for index in indexes
            # A chunk with only schemas and channels has the times 0.
            if index.message_index_offsets or index.message_end_time
        ]
        super().__init__(path, topics, chunks)

    def _read_message_index(
        self, file: BinaryIO, chunk: Chunk, channel_ids: set[int]
    ) -> Iterator[tuple[int, int, int]]:
        chunk_index = self._chunk_indexes[chunk.offset]
        for channel_id in channel_ids:
            offset = chunk_index.message_index_offsets[channel_id]
            header = read_byte_range(file, offset, _MESSAGE_INDEX_HEADER.size)
            opcode, record_size, stored_id, array_size = _MESSAGE_INDEX_HEADER.unpack(header)
            is_valid = array_size + 6 == record_size <= chunk_index.message_index_length
            if not is_valid or (opcode, stored_id) != (Opcode.MESSAGE_INDEX, channel_id):
                raise ValueError(f"the message index at byte {offset:,} is corrupt")
            for log_time, message_offset in struct.iter_unpack("<QQ", file.read(array_size)):
                yield message_offset, log_time, channel_id

    def _decompress_chunk(self, file: BinaryIO, chunk: Chunk) -> bytes:
        size = min(self._chunk_indexes[chunk.offset].chunk_length, get_file_size(file))
        body = read_byte_range(file, chunk.offset + RECORD_HEADER.size, size - RECORD_HEADER.size)
        return mcap_file.decompress_chunk(file, chunk.offset, body)

    def _parse_record(self, data: bytes, offset: int) -> tuple[int, int, Message | None]:
        opcode, size = RECORD_HEADER.unpack_from(data, offset)
        start = offset + RECORD_HEADER.size
        if not opcode or (end := start + size) > len(data):
            raise ValueError(f"its record at offset {offset:,} is corrupt")
        if opcode != Opcode.MESSAGE:
            return end, -1, None
        channel_id, sequence, log_time, publish_time = MESSAGE_HEADER.unpack_from(data, start)
        content = data[start + MESSAGE_HEADER.size : end]
        topic = self.topics[channel_id]
        return end, channel_id, Message(topic, log_time, publish_time, sequence, content)


def open_index(path: Path) -> McapIndex | None:
    """Return None if the file has no summary with chunk indexes and channels."""
    summary, topics = mcap_file.read_summary(path)
    if not (topics and summary.chunk_indexes):
        return None
    index = McapIndex(path, topics, summary.chunk_indexes)
    return index if index.time_span else None
