"""A compressed or uncompressed bag, read one message at a time through its index."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from octattention_ros import codec
from octattention_ros.bags.bag_index import ALL_TIMES, BagIndex
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.definitions import add_definition
from octattention_ros.bags.file_index import IndexEntry
from octattention_ros.bags.messages import (
    FRAME_TOPIC_SUFFIX,
    FRAME_TYPE,
    deserialise_cloud,
    deserialise_message,
    get_message_type,
)
from octattention_ros.bags.records import Corruption, Message, Topic
from octattention_ros.bags.sweep_decoding import SeekingDecoder, is_needed_for_decoding
from octattention_ros.bags.topic_selection import SweepStreams, is_sweep_topic
from octattention_ros.codec.container import UnknownModel
from octattention_ros.settings import DecoderSettings
from octattention_ros.viewer.comparison import add_error_field
from octattention_ros.viewer.events import Event, Notice, Sweep
from octattention_ros.viewer.transforms import is_static_transform_topic

_MAX_STATIC_MESSAGE_COUNT = 1000  # read before the start; some nodes repeat theirs periodically


class BagSource:
    """Shows the cloud `topics` (default: all), and the other topics that `is_shown` selects.

    `interval` is the least number of seconds between two sweeps of a topic.
    """

    def __init__(
        self,
        path: Path,
        settings: DecoderSettings,
        topics: Iterable[str] | None,
        is_shown: Callable[[Topic], bool],
        original_path: Path | None = None,
        interval: float = 0.0,
    ) -> None:
        bag, self._settings, self._interval = BagReader(path), settings, interval
        self._index = BagIndex(bag, lambda topic: is_needed_for_decoding(topic) or is_shown(topic))
        self._streams = SweepStreams(bag, self._index.topics, topics)
        self.cloud_topics = self._streams.list_names()
        if not self.cloud_topics:
            raise ValueError(f"{path} has no cloud topics")
        self._other_topics = {
            topic: add_definition(topic, bag.metadata, None)
            for topic in self._index.topics
            if is_shown(topic) and not is_needed_for_decoding(topic)
        }
        self.other_topics = list(self._other_topics.values())
        self.time_span = self._index.start_time, self._index.end_time
        self._original = (
            _OriginalBag(original_path, settings, self.cloud_topics) if original_path else None
        )

    def read_events(self, times: range) -> Iterator[Event]:
        yield from self._read_static_transforms(times.start)
        decoder, time = SeekingDecoder(self._index, self._streams, self._settings), times.start
        last_periods: dict[str, float] = {}  # by topic name
        skipped_counts = Counter[str]()
        for entry in self._index.iterate_entries(self._is_read, times):
            if isinstance(entry, Corruption):
                yield Notice(time, entry.description)
                continue
            topic, time = self._index.get_topic(entry), entry.log_time
            if self._interval and topic not in self._other_topics:
                period = (time - times.start) / 1e9 // self._interval
                if last_periods.get(topic.name) == period:
                    skipped_counts[topic.name] += 1
                    continue
                last_periods[topic.name] = period
            try:
                yield from self._read_entry(entry, decoder, skipped_counts.pop(topic.name, 0))
            except UnknownModel:  # not corruption: every frame of that model would be skipped
                raise
            except ValueError as error:
                yield Notice(time, f"a message on {topic.name} is skipped: {error}")

    def _is_read(self, topic: Topic) -> bool:
        return topic in self._other_topics or self._streams.is_selected(topic)

    def _read_static_transforms(self, start_time: int) -> Iterator[Message]:
        records = self._index.iterate_messages(
            lambda topic: topic in self._other_topics and is_static_transform_topic(topic),
            range(ALL_TIMES.start, start_time),
        )
        for record in itertools.islice(records, _MAX_STATIC_MESSAGE_COUNT):
            if isinstance(record, Message):
                yield record._replace(topic=self._other_topics[record.topic], log_time=start_time)

    def _read_entry(
        self, entry: IndexEntry, decoder: SeekingDecoder, skipped_count: int
    ) -> list[Event]:
        message = self._index.read_message(entry)
        if other_topic := self._other_topics.get(message.topic):
            return [message._replace(topic=other_topic)]
        sweep = Sweep(*decoder.decode_entry(entry), byte_count=len(message.data))
        if get_message_type(message.topic) == FRAME_TYPE:
            compressed = deserialise_message(message)
            sweep = sweep._replace(
                byte_count=len(compressed.frame), frame_info=codec.info(compressed.frame)
            )
        # An estimate, because the skipped messages are not read.
        sweep = sweep._replace(skipped_byte_count=skipped_count * sweep.byte_count)
        if not self._original:
            return [sweep]
        try:
            return [add_error_field(sweep, self._original.find_points(sweep))]
        except ValueError as error:
            return [Notice(sweep.time, f"a sweep of {sweep.topic} is not compared: {error}"), sweep]


class _OriginalBag:
    """Finds the original of a sweep by its topic and stamp."""

    def __init__(self, path: Path, settings: DecoderSettings, topic_names: list[str]) -> None:
        self._path, self._index = path, BagIndex(bag := BagReader(path), is_needed_for_decoding)
        streams = SweepStreams(bag, self._index.topics, None)
        self._decoder = SeekingDecoder(self._index, streams, settings)
        self._entries: dict[str, list[IndexEntry]] = {}  # by stored topic name
        for entry in self._index.iterate_entries(is_sweep_topic):
            if isinstance(entry, IndexEntry):
                self._entries.setdefault(self._index.get_topic(entry).name, []).append(entry)
        for entries in self._entries.values():
            entries.sort(key=lambda entry: entry.log_time)
        self._last_indices: dict[str, int] = {}
        if not any(map(self._list_stored_names, topic_names)):
            raise ValueError(
                f"--compare must have clouds on one of {topic_names};"
                f" {path} has {list(self._entries)}"
            )

    def find_points(self, sweep: Sweep) -> np.ndarray:
        """Raise ValueError if the original of `sweep` is missing or corrupt."""
        for name in self._list_stored_names(sweep.topic):
            for index in self._iterate_candidates(name, sweep):
                entries = self._entries[name]
                if index < len(entries) and self._read_stamp(entries[index]) == sweep.stamp:
                    self._last_indices[name] = index
                    return self._decoder.decode_entry(entries[index]).points
        raise ValueError(f"{self._path} has no cloud with its stamp")

    def _list_stored_names(self, topic_name: str) -> list[str]:
        topic_name = topic_name.removesuffix(FRAME_TOPIC_SUFFIX)
        names = topic_name, topic_name.removesuffix("/decoded"), topic_name + FRAME_TOPIC_SUFFIX
        return [name for name in dict.fromkeys(names) if name in self._entries]

    def _iterate_candidates(self, name: str, sweep: Sweep) -> Iterator[int]:
        """Yield the indices that may have the stamp of `sweep`, the cheapest to find first."""
        entries = self._entries[name]
        # Conversion keeps the log time, which tells sweeps with equal stamps apart.
        index = bisect.bisect_left(entries, sweep.time, key=lambda entry: entry.log_time)
        if index < len(entries) and entries[index].log_time == sweep.time:
            yield index
        if sweep.stamp:
            yield self._last_indices.get(name, -1) + 1
            yield bisect.bisect_left(entries, sweep.stamp, key=self._read_stamp)

    def _read_stamp(self, entry: IndexEntry) -> int:
        message = self._index.read_message(entry)
        is_frame = get_message_type(message.topic) == FRAME_TYPE
        header: Any = (
            deserialise_message(message).header if is_frame else deserialise_cloud(message)[0]
        )
        return int(header.stamp.sec) * 10**9 + int(header.stamp.nanosec)
