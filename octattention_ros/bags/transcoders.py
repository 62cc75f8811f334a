"""Maps a bag's records to those of its compressed or decompressed form."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from octattention_ros import codec
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.gop_batching import GopBatch, GopRole, batch_into_gops, get_record_size
from octattention_ros.bags.gop_transcoding import (
    CompressionTask,
    DecompressionTask,
    SequentialFallbackDecoder,
    TranscodedMessage,
    TranscodeOutcome,
)
from octattention_ros.bags.layout import is_split
from octattention_ros.bags.messages import (
    CLOUD_TYPE,
    FRAME_TOPIC_SUFFIX,
    FRAME_TYPE,
    WEIGHTS_TYPE,
    derive_topic,
    deserialise_message,
    get_message_type,
    is_cloud_topic,
    serialise_message,
)
from octattention_ros.bags.process_pool import OrderedProcessPool, PoolItem
from octattention_ros.bags.records import QOS_KEY, Message, Record, Topic
from octattention_ros.bags.sweep_decoding import iterate_weights
from octattention_ros.bags.topic_selection import TopicFilter
from octattention_ros.cloud import compute_byte_count
from octattention_ros.models.weights import get_shipped_name, load_weights
from octattention_ros.settings import DecoderSettings, EncoderSettings

_MAX_CAUSE_COUNT = 8  # distinct keys of `TopicReport.copied`
# Keep last, reliable, transient local, as numeric policies, which every rosbag2 version reads.
_INFINITE_DURATION = "{sec: 9223372036, nsec: 854775807}"
LATCHED_QOS = (
    f"- {{history: 1, depth: 8, reliability: 1, durability: 1,"
    f" deadline: {_INFINITE_DURATION}, lifespan: {_INFINITE_DURATION}, liveliness: 1,"
    f" liveliness_lease_duration: {_INFINITE_DURATION},"
    " avoid_ros_namespace_conventions: false}"
)


@dataclass
class TopicReport:
    """Message counts, sizes and errors of one input topic."""

    messages: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    converted: int = 0
    bound: float = 0.0  # the largest error bound of a frame, in metres
    worst: float = 0.0  # the largest error that verification measured, in metres
    copied: Counter[str] = field(default_factory=Counter)  # unconverted messages, by cause


class _ProcessedRecord(NamedTuple):
    record: Record
    batch: GopBatch | None = None  # the batch that starts with this record
    outcome: TranscodeOutcome | None = None  # None unless the record is in a batch


class Transcoder(ABC):
    """Converts the messages of the selected topics by running `task` on each GOP."""

    input_description: str  # of the message types that it converts

    def __init__(
        self,
        topics: list[Topic],
        task: Any,  # a CompressionTask or DecompressionTask; mypy rejects them as Callable
    ) -> None:
        self.input_topics = topics
        self.topic_reports = defaultdict[str, TopicReport](TopicReport)
        self.notes: list[str] = []
        self.message_count_delta = 0  # weights messages added, minus those removed
        self._task = task
        self._message_counts = Counter[tuple[str, str]]()  # by topic name and type

    @abstractmethod
    def has_input_type(self, topic: Topic) -> bool:
        """Return whether `topic` has a message type that can be converted."""

    @abstractmethod
    def converts_topic(self, topic: Topic) -> bool:
        """Return whether the messages of `topic` are converted rather than copied."""

    @abstractmethod
    def transcode_records(
        self, records: Iterable[Record], pool: OrderedProcessPool
    ) -> Iterator[Record]:
        """Yield the output records for the input `records` of one output file, in order."""

    @abstractmethod
    def _get_gop_role(self, message: Message, sequence: int) -> GopRole:
        """Return the role of `message`, whose index on its topic is `sequence`."""

    @abstractmethod
    def _get_output_topic(self, topic: Topic, message: TranscodedMessage | None = None) -> Topic:
        """Return the topic of the converted `message`, or that of a `topic` without messages."""

    def _assign_gop_role(self, record: Record) -> GopRole | None:
        if not (isinstance(record, Message) and self.converts_topic(record.topic)):
            return None
        self._message_counts[record.topic[:2]] += 1
        return self._get_gop_role(record, self._message_counts[record.topic[:2]] - 1)

    def _process_batches(
        self, records: Iterable[Record], pool: OrderedProcessPool
    ) -> Iterator[_ProcessedRecord]:
        """Run the task on each batch of `records`, and yield each record with its outcome.

        The writer declares a converted topic with its first message, so its `Topic` record is
        omitted. Converted topics without messages are declared last.
        """
        pending_outcomes = defaultdict[str, deque[TranscodeOutcome]](deque)
        empty_topics: dict[Topic, None] = {}  # an ordered set
        items = (
            PoolItem((record, batch), batch.size if batch else get_record_size(record), batch)
            for record, batch in batch_into_gops(records, self._assign_gop_role)
        )
        for (record, batch), result in pool.map(self._task, items):
            if isinstance(record, Topic) and self.converts_topic(record):
                empty_topics[record] = None
            elif isinstance(record, Message) and self.converts_topic(record.topic):
                empty_topics.pop(record.topic, None)
                outcomes = pending_outcomes[record.topic.name]
                if batch:
                    has_failed = isinstance(result, ValueError)
                    outcomes += [result] * len(batch.messages) if has_failed else result
                yield _ProcessedRecord(record, batch, outcomes.popleft() if outcomes else None)
            else:
                yield _ProcessedRecord(record)
        yield from (_ProcessedRecord(self._get_output_topic(topic)) for topic in empty_topics)

    def _apply_outcome(self, message: Message, outcome: TranscodeOutcome | None) -> Message:
        """Return the output message for `message`, and count it in `topic_reports`."""
        report = self.topic_reports[message.topic.name]
        report.messages += 1
        report.bytes_before += len(message.data)
        if isinstance(outcome, TranscodedMessage):
            report.converted += 1
            report.bound = max(report.bound, outcome.error_bound)
            report.worst = max(report.worst, outcome.measured_error)
            topic = self._get_output_topic(message.topic, outcome)
            if outcome.note and (note := f"{message.topic.name}: {outcome.note}") not in self.notes:
                self.notes.append(note)
            message = message._replace(topic=topic, data=outcome.data)
        elif outcome:
            cause = str(outcome) if len(report.copied) < _MAX_CAUSE_COUNT else "other causes"
            report.copied[cause] += 1
        report.bytes_after += len(message.data)
        return message


class CompressionTranscoder(Transcoder):
    """Encodes clouds. Each output file gets the custom weights, so it decodes independently."""

    input_description = "PointCloud2 or Livox CustomMsg"

    def __init__(
        self,
        topics: list[Topic],
        settings_by_topic: dict[str, EncoderSettings],  # of the selected topics
        model: str | os.PathLike,
        verify: bool,
    ) -> None:
        super().__init__(topics, CompressionTask(settings_by_topic, verify))
        self._settings_by_topic, self._weights = settings_by_topic, load_weights(model)
        names = {topic.name for topic in topics}
        self._conflicting_names = {
            name for name in settings_by_topic if {name, name + FRAME_TOPIC_SUFFIX} <= names
        }
        self.notes = [
            f"{name} is copied unchanged: {name}{FRAME_TOPIC_SUFFIX} exists"
            for name in sorted(self._conflicting_names)
        ]

    def has_input_type(self, topic: Topic) -> bool:
        return is_cloud_topic(topic)

    def converts_topic(self, topic: Topic) -> bool:
        return (
            topic.name in self._settings_by_topic
            and topic.name not in self._conflicting_names
            and is_cloud_topic(topic)
        )

    def transcode_records(
        self, records: Iterable[Record], pool: OrderedProcessPool
    ) -> Iterator[Record]:
        started_names: set[str] = set()
        for record, _, outcome in self._process_batches(records, pool):
            if not isinstance(record, Message):
                yield record
                continue
            if isinstance(outcome, TranscodedMessage) and record.topic.name not in started_names:
                started_names.add(record.topic.name)
                if not get_shipped_name(self._weights.id):
                    self.message_count_delta += 1
                    yield self._create_weights_message(record)
            yield self._apply_outcome(record, outcome)

    def _get_gop_role(self, message: Message, sequence: int) -> GopRole:
        max_gop_length = self._settings_by_topic[message.topic.name].keyframe_interval
        return GopRole(len(message.data), sequence, max_gop_length=max_gop_length)

    def _get_output_topic(self, topic: Topic, message: TranscodedMessage | None = None) -> Topic:
        if not message and get_message_type(topic) != CLOUD_TYPE:
            return topic  # only a frame could record its type
        return derive_topic(topic, topic.name + FRAME_TOPIC_SUFFIX, FRAME_TYPE)

    def _create_weights_message(self, first_cloud: Message) -> Message:
        """Return the latched weights message for the topic and times of `first_cloud`."""
        topic = first_cloud.topic
        qos_entry = ("latching", "1") if topic.encoding == "ros1" else (QOS_KEY, LATCHED_QOS)
        name = f"{topic.name}{FRAME_TOPIC_SUFFIX}/weights"
        topic = derive_topic(topic._replace(metadata=(qos_entry,)), name, WEIGHTS_TYPE)
        data = serialise_message(topic.encoding, WEIGHTS_TYPE, safetensors=self._weights.file_bytes)
        return first_cloud._replace(topic=topic, data=data)


class DecompressionTranscoder(Transcoder):
    """Decodes frames. Weights messages are removed unless an undecoded frame may need them."""

    input_description = "CompressedCloud"

    def __init__(
        self,
        source: BagReader,
        topics: list[Topic],
        is_selected: TopicFilter,
        settings: DecoderSettings,
    ) -> None:
        load_weights(settings.model)  # rejects an invalid model before the bag is read
        records = source.read_records() if WEIGHTS_TYPE in map(get_message_type, topics) else ()
        weights_files = {weights.id: weights.file_bytes for weights in iterate_weights(records)}
        task = DecompressionTask(settings, tuple(weights_files.values()))
        super().__init__(topics, task)
        self._is_selected = is_selected
        self._topic_names = {topic.name for topic in topics}
        self._fallback_decoder = SequentialFallbackDecoder(task)
        # A recorder stores weights in the first split only, and the other splits depend on them.
        self._keeps_weights = is_split(source.path) or not all(
            map(is_selected, filter(self.has_input_type, topics))
        )
        self._removed_weights: dict[tuple[Topic, bytes], Message] = {}  # of all splits so far

    def has_input_type(self, topic: Topic) -> bool:
        return get_message_type(topic) == FRAME_TYPE

    def converts_topic(self, topic: Topic) -> bool:
        return self.has_input_type(topic) and self._is_selected(topic)

    def transcode_records(
        self, records: Iterable[Record], pool: OrderedProcessPool
    ) -> Iterator[Record]:
        for record, batch, outcome in self._process_batches(records, pool):
            if not isinstance(record, Message):
                if not (isinstance(record, Topic) and self._is_removable(record)):
                    yield record
            elif self._is_removable(record.topic):
                yield from self._filter_weights(record)
            else:
                if batch:
                    self._fallback_decoder.record_batch(batch)
                if outcome is None and self.converts_topic(record.topic):
                    outcome = self._fallback_decoder.decompress_message(record)
                if isinstance(outcome, ValueError):
                    yield from self._restore_weights(record.log_time)
                yield self._apply_outcome(record, outcome)

    def _get_gop_role(self, message: Message, sequence: int) -> GopRole:
        try:
            frame_info = codec.info(deserialise_message(message).frame)
        except ValueError:
            return GopRole(len(message.data), sequence, can_start=False)
        layout, is_keyframe = frame_info.layout, not frame_info.reference
        size = compute_byte_count(layout.shape, layout.dtype.itemsize, layout.row_padding)
        return GopRole(max(size, len(message.data)), sequence, is_keyframe, not is_keyframe)

    def _get_output_topic(self, topic: Topic, message: TranscodedMessage | None = None) -> Topic:
        name, is_live = topic.name.removesuffix(FRAME_TOPIC_SUFFIX), message and message.is_live
        while is_live and name in self._topic_names - {topic.name}:  # the source was recorded too
            name += "/decoded"
        return derive_topic(topic, name, message.message_type if message else CLOUD_TYPE)

    def _is_removable(self, topic: Topic) -> bool:
        return get_message_type(topic) == WEIGHTS_TYPE and not self._keeps_weights

    def _filter_weights(self, message: Message) -> list[Message]:
        """Return the weights `message` if a frame has failed to decode; otherwise remove it."""
        if any(report.copied for report in self.topic_reports.values()):
            return [message]
        self._removed_weights[message.topic, bytes(message.data)] = message
        self.message_count_delta -= 1
        return []

    def _restore_weights(self, log_time: int) -> list[Message]:
        """Return the removed weights at `log_time`, so that splits do not overlap in time."""
        messages, self._removed_weights = self._removed_weights.values(), {}
        self.message_count_delta += len(messages)
        return [message._replace(log_time=log_time) for message in messages]
