"""The interface of a storage file's index, and the part that the chunked formats share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from octattention_ros.bags.records import Corruption, Message, Topic


class IndexEntry(NamedTuple):
    """The location of a message. `block` and `offset` increase in recording order."""

    block: int  # the index of its chunk, or its row ID
    offset: int  # bytes into the decompressed chunk; 0 for a row
    log_time: int  # nanoseconds
    channel_id: int
    file_index: int = 0  # in `BagReader.files`


class FileIndex(Protocol):
    """Locates the messages of one storage file. It holds no open file, so it can be pickled."""

    topics: dict[int, Topic]  # by channel ID
    time_span: tuple[int, int] | None  # the least and greatest log time; None without messages

    def iterate_entries(
        self, channel_ids: Collection[int], log_times: range
    ) -> Iterator[IndexEntry | Corruption]:
        """Yield the entries on `channel_ids` within `log_times`, in recording or time order."""

    def iterate_previous_entries(
        self, channel_ids: Collection[int], entry: IndexEntry | None
    ) -> Iterator[IndexEntry | Corruption]:
        """Yield the entries on `channel_ids` before `entry`, or else all, in reverse order."""

    def read_message(self, entry: IndexEntry) -> Message:
        """Raise ValueError if the message at `entry` is corrupt."""


class Chunk(NamedTuple):
    offset: int  # of its record in the file
    start_time: int
    end_time: int  # inclusive
    channel_ids: Collection[int]


class ChunkedFileIndex(ABC):
    """A `FileIndex` of a file with a table of `chunks`, each followed by its message index."""

    parse_errors: tuple[type[Exception], ...]  # which the abstract methods raise for corrupt data

    def __init__(self, path: Path, topics: dict[int, Topic], chunks: list[Chunk]) -> None:
        self.topics, self._path = topics, path
        self._chunks = sorted(chunks, key=lambda chunk: chunk.offset)
        times = [time for chunk in chunks for time in (chunk.start_time, chunk.end_time)]
        self.time_span = (min(times), max(times)) if times else None
        self._cached_chunk = -1, b""  # the block and decompressed records of the last chunk read

    @abstractmethod
    def _read_message_index(
        self, file: BinaryIO, chunk: Chunk, channel_ids: set[int]
    ) -> Iterator[tuple[int, int, int]]:
        """Yield the offset, log time and channel ID of each message on `channel_ids`."""

    @abstractmethod
    def _decompress_chunk(self, file: BinaryIO, chunk: Chunk) -> bytes:
        """Return the records of `chunk`."""

    @abstractmethod
    def _parse_record(self, data: bytes, offset: int) -> tuple[int, int, Message | None]:
        """Return the end offset, channel ID and message, if any, of the record at `offset`."""

    def iterate_entries(
        self, channel_ids: Collection[int], log_times: range
    ) -> Iterator[IndexEntry | Corruption]:
        for block, chunk in enumerate(self._chunks):
            if chunk.start_time < log_times.stop and chunk.end_time >= log_times.start:
                for entry in self._list_chunk_entries(block, channel_ids):
                    if isinstance(entry, Corruption) or entry.log_time in log_times:
                        yield entry

    def iterate_previous_entries(
        self, channel_ids: Collection[int], entry: IndexEntry | None
    ) -> Iterator[IndexEntry | Corruption]:
        for block in reversed(range(entry.block + 1 if entry else len(self._chunks))):
            for candidate in reversed(self._list_chunk_entries(block, channel_ids)):
                if isinstance(candidate, Corruption) or not entry or candidate[:2] < entry[:2]:
                    yield candidate

    def read_message(self, entry: IndexEntry) -> Message:
        try:
            _, channel_id, message = self._parse_record(self._read_chunk(entry.block), entry.offset)
            if not message or (channel_id, message.log_time) != (entry.channel_id, entry.log_time):
                raise ValueError(f"its record at offset {entry.offset:,} differs from the index")
        except self.parse_errors as error:
            raise ValueError(self._describe_error(entry.block, error)) from error
        return message

    def _describe_error(self, block: int, error: Exception) -> str:
        offset = self._chunks[block].offset
        return f"{self._path.name}: the chunk at byte {offset:,} is unreadable: {error}"

    def _read_chunk(self, block: int) -> bytes:
        cached_block, data = self._cached_chunk
        if cached_block != block:
            with self._path.open("rb") as file:
                data = self._decompress_chunk(file, self._chunks[block])
            self._cached_chunk = block, data
        return data

    def _list_chunk_entries(
        self, block: int, channel_ids: Collection[int]
    ) -> Sequence[IndexEntry | Corruption]:
        """Return the entries in a chunk. If its message index is unusable, scan its records."""
        chunk = self._chunks[block]
        if not (present_ids := set(channel_ids).intersection(chunk.channel_ids)):
            return []
        with self._path.open("rb") as file, suppress(*self.parse_errors):
            rows = sorted(self._read_message_index(file, chunk, present_ids))
            # A message index has no checksum.
            if all(chunk.start_time <= log_time <= chunk.end_time for _, log_time, _ in rows):
                return [IndexEntry(block, *row) for row in rows]
        try:
            data, offset, entries = self._read_chunk(block), 0, []
            while offset < len(data):
                end, channel_id, message = self._parse_record(data, offset)
                if message and channel_id in present_ids:
                    entries.append(IndexEntry(block, offset, message.log_time, channel_id))
                offset = end
        except self.parse_errors as error:
            return [Corruption(self._describe_error(block, error))]
        return entries
