"""The record types that all storage formats share, and statistics over a sequence of them."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from mcap.records import Attachment, Metadata

# Keys of `Topic.metadata`.
QOS_KEY = "offered_qos_profiles"
TYPE_HASH_KEY = "topic_type_hash"
MD5_KEY = "md5sum"


class TopicKey(NamedTuple):
    name: str
    type: str
    encoding: str
    metadata: frozenset[tuple[str, str]]


class Topic(NamedTuple):
    name: str
    type: str
    encoding: str  # of its messages: cdr, ros1, or anything that MCAP allows
    definition: bytes = b""
    definition_encoding: str = ""
    metadata: tuple[tuple[str, str], ...] = ()  # as in an MCAP channel's metadata

    @property
    def key(self) -> TopicKey:
        """The topic's identity, without the message definition and its hashes."""
        entries = (entry for entry in self.metadata if entry[0] not in (TYPE_HASH_KEY, MD5_KEY))
        return TopicKey(self.name, self.type, self.encoding, frozenset(entries))

    def get_metadata(self, name: str) -> str:
        return dict(self.metadata).get(name, "")


class Message(NamedTuple):
    topic: Topic
    log_time: int  # nanoseconds
    publish_time: int  # nanoseconds; equals log_time in formats other than MCAP
    sequence: int
    data: bytes


class Corruption(NamedTuple):
    """A placeholder for unreadable content, at its position in the record sequence."""

    description: str


Record = Topic | Message | Attachment | Metadata | Corruption


class StorageWriter(Protocol):
    """Writes one storage file. `close` without `finish` leaves it incomplete."""

    def add_topic(self, topic: Topic) -> None: ...
    def add_message(self, message: Message) -> None: ...
    def add_auxiliary_record(self, record: Attachment | Metadata) -> None: ...
    def finish(self, bag_metadata: dict | None) -> None:
        """Complete the file, and embed rosbag2's `bag_metadata` unless it is None."""

    def close(self) -> None: ...


class BagStatistics:
    """Counts, sizes and times of messages, by topic name and type."""

    def __init__(self) -> None:
        self.topics: dict[tuple[str, str], Topic] = {}
        self.counts: Counter[tuple[str, str]] = Counter()
        self.sizes: Counter[tuple[str, str]] = Counter()
        self.checksums: Counter[tuple[str, str]] = Counter()
        self.spans: dict[tuple[str, str], tuple[int, int]] = {}
        self.read_errors: list[str] = []
        self.message_count = 0
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        """A SHA-256 of the messages added so far: topic names, log times and data checksums."""
        return self._hash.hexdigest()

    def add(self, record: Record) -> None:
        if isinstance(record, Topic):
            self.topics.setdefault(record[:2], record)
        elif isinstance(record, Message):
            key, time = record.topic[:2], record.log_time
            self.counts[key] += 1
            self.sizes[key] += len(record.data)
            self.checksums[key] += (checksum := zlib.crc32(record.data, time % (1 << 32)))
            self.message_count += 1
            self._hash.update(ascii((key, time, len(record.data), checksum)).encode())
            start_time, end_time = self.spans.get(key, (time, time))
            self.spans[key] = min(start_time, time), max(end_time, time)
        elif isinstance(record, Corruption):
            self.read_errors.append(record.description)

    @classmethod
    def from_records(cls, records: Iterator[Record]) -> "BagStatistics":
        statistics = cls()
        for record in records:
            statistics.add(record)
        return statistics

    @property
    def time_span(self) -> tuple[int, int]:
        """The first and last log time in nanoseconds, or (0, 0) without messages."""
        times = [time for span in self.spans.values() for time in span] or [0]
        return min(times), max(times)

    def compute_message_rate(self, key: tuple[str, str]) -> float | None:
        """Return the mean rate in Hz of topic `key`, or None if its duration is 0."""
        start_time, end_time = self.spans.get(key, (0, 0))
        return (
            1e9 * (self.counts[key] - 1) / (end_time - start_time)
            if end_time > start_time
            else None
        )
