"""Random access to a storage file without a usable index, through a temporary copy."""

import os
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from octattention_ros.bags.file_index import IndexEntry
from octattention_ros.bags.records import Corruption, Message, Record, Topic
from octattention_ros.bags.scanning import read_byte_range


def _remove_file(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked process inherits the finaliser
        path.unlink(missing_ok=True)


class SpooledIndex:
    """A `FileIndex` that copies the `records` on selected topics into a file in `TMPDIR`.

    The file is removed with this instance. A pickled copy reads the same file.
    """

    def __init__(self, records: Iterable[Record], is_selected: Callable[[Topic], bool]) -> None:
        self.time_span: tuple[int, int] | None = None
        self._entries: list[IndexEntry] = []  # `block` is the index in this list
        self._attributes: list[tuple[int, int, int]] = []  # size, publish time and sequence
        self._errors: list[Corruption] = []
        channel_ids: dict[Topic, int] = {}
        with tempfile.NamedTemporaryFile(prefix="octattention-", delete=False) as file:
            self._path = Path(file.name)
            weakref.finalize(self, _remove_file, self._path, os.getpid())
            for record in records:
                if isinstance(record, Corruption):
                    self._errors.append(record)
                elif isinstance(record, Topic):
                    channel_ids.setdefault(record, len(channel_ids))
                elif isinstance(record, Message):
                    topic, time, publish_time, sequence, data = record
                    start_time, end_time = self.time_span or (time, time)
                    self.time_span = min(start_time, time), max(end_time, time)
                    if is_selected(topic):
                        channel_id = channel_ids.setdefault(topic, len(channel_ids))
                        entry = IndexEntry(len(self._entries), file.tell(), time, channel_id)
                        self._entries.append(entry)
                        self._attributes.append((file.write(data), publish_time, sequence))
        self.topics = dict(enumerate(channel_ids))

    def iterate_entries(
        self, channel_ids: Collection[int], log_times: range
    ) -> Iterator[IndexEntry | Corruption]:
        yield from self._errors
        for entry in self._entries:
            if entry.channel_id in channel_ids and entry.log_time in log_times:
                yield entry

    def iterate_previous_entries(
        self, channel_ids: Collection[int], entry: IndexEntry | None
    ) -> Iterator[IndexEntry | Corruption]:
        for block in reversed(range(entry.block if entry else len(self._entries))):
            if self._entries[block].channel_id in channel_ids:
                yield self._entries[block]

    def read_message(self, entry: IndexEntry) -> Message:
        size, publish_time, sequence = self._attributes[entry.block]
        with self._path.open("rb") as file:
            data = read_byte_range(file, entry.offset, size)
        return Message(self.topics[entry.channel_id], entry.log_time, publish_time, sequence, data)
