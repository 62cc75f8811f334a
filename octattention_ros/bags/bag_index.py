"""Random access to the messages of a bag, across its splits."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from octattention_ros.bags import mcap_index, ros1_index, sqlite_index, zstd_file
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.file_index import FileIndex, IndexEntry
from octattention_ros.bags.records import Corruption, Message, Topic
from octattention_ros.bags.spooled_index import SpooledIndex
from octattention_ros.bags.topic_selection import TopicFilter
from octattention_ros.settings import is_number, require_value

ALL_TIMES = range(-(1 << 63), 1 << 64)  # nanoseconds; sqlite3's are signed, and MCAP's unsigned
_INDEX_OPENERS: dict[str, Callable[..., FileIndex | None]] = {
    "mcap": mcap_index.open_index,
    "sqlite3": sqlite_index.open_index,
    "ros1": ros1_index.open_index,
}


class TimeRange(NamedTuple):
    """Seconds from a bag's first message. `start` is inclusive, and `end` is exclusive."""

    start: float | None = None
    end: float | None = None

    def validate(self) -> "TimeRange":
        for name, value in self._asdict().items():
            is_valid = value is None or (is_number(value) and value >= 0)
            require_value(is_valid, name, "a number of seconds, 0 or more", value)
        is_ordered = self.end is None or self.end >= (self.start or 0)
        require_value(is_ordered, "end", f"start ({self.start}) or more", self.end)
        return self

    def to_log_times(self, start_time: int) -> range:
        """Return the range in nanoseconds, for a bag whose least log time is `start_time`."""
        start, stop = (
            start_time + round(min(float(seconds) * 1e9, ALL_TIMES.stop))
            for seconds in (self.start or 0, math.inf if self.end is None else self.end)
        )
        return range(start, stop)


def open_file_indexes(bag: BagReader) -> list[FileIndex | None]:
    """Return the index of each file of `bag`, or None where it must be read sequentially."""
    return [
        None if zstd_file.is_compressed(path) else _INDEX_OPENERS[bag.storage](path)
        for path in bag.files
    ]


class BagIndex:
    """Locates and reads the messages of `bag`. It can be pickled, and used by forked processes.

    Of a file without an index, the messages that `is_needed` selects are copied into `TMPDIR`, and
    no others can be read. `file_indexes` is the result of `open_file_indexes`, if already known.
    """

    def __init__(
        self,
        bag: BagReader,
        is_needed: TopicFilter = lambda _topic: True,
        file_indexes: list[FileIndex | None] | None = None,
    ) -> None:
        self._bag = bag
        self._files = [
            index or SpooledIndex(bag.read_file(path), is_needed)
            for path, index in zip(bag.files, file_indexes or open_file_indexes(bag), strict=True)
        ]
        topics = (topic for file in self._files for topic in file.topics.values())
        self.topics = list(dict.fromkeys(topics))
        times = [time for file in self._files for time in file.time_span or ()] or [0]
        self.start_time, self.end_time = min(times), max(times)  # log times in nanoseconds

    def get_topic(self, entry: IndexEntry) -> Topic:
        return self._files[entry.file_index].topics[entry.channel_id]

    def iterate_entries(
        self, is_selected: TopicFilter, log_times: range = ALL_TIMES
    ) -> Iterator[IndexEntry | Corruption]:
        """Yield the entries on the selected topics within `log_times`, and any `Corruption`."""
        yield from map(Corruption, self._bag.read_errors)
        for file_index, file in enumerate(self._files):
            for entry in file.iterate_entries(_select_channels(file, is_selected), log_times):
                if isinstance(entry, IndexEntry):
                    entry = entry._replace(file_index=file_index)
                yield entry

    def iterate_previous_entries(self, entry: IndexEntry) -> Iterator[IndexEntry]:
        """Yield the intact entries recorded before `entry` with its topic's name and type."""
        key = self.get_topic(entry)[:2]
        for file_index in reversed(range(entry.file_index + 1)):
            file = self._files[file_index]
            channel_ids = _select_channels(file, lambda topic: topic[:2] == key)
            limit = entry if file_index == entry.file_index else None
            for previous_entry in file.iterate_previous_entries(channel_ids, limit):
                if isinstance(previous_entry, IndexEntry):
                    yield previous_entry._replace(file_index=file_index)

    def read_message(self, entry: IndexEntry) -> Message:
        """Raise ValueError if the message at `entry` is corrupt."""
        file = self._files[entry.file_index]
        message = file.read_message(entry)
        if isinstance(file, SpooledIndex):
            return message
        if isinstance(result := self._bag.decompress_message(message), Corruption):
            raise ValueError(result.description)
        return result

    def iterate_messages(
        self, is_selected: TopicFilter, log_times: range = ALL_TIMES
    ) -> Iterator[Message | Corruption]:
        """Yield the messages on the selected topics within `log_times`, and any `Corruption`."""
        for entry in self.iterate_entries(is_selected, log_times):
            try:
                record = entry if isinstance(entry, Corruption) else self.read_message(entry)
            except ValueError as error:
                record = Corruption(str(error))
            yield record


def _select_channels(file: FileIndex, is_selected: TopicFilter) -> set[int]:
    return {channel_id for channel_id, topic in file.topics.items() if is_selected(topic)}
