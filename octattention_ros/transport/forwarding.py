"""Carries small messages from a robot to its desks, and the desks' requests back.

A message is compressed and split into datagrams. Only the newest message of a topic is sent. A
latched one is repeated until each desk has acknowledged it; any other is sent once.
"""

import math
import secrets
import threading
import zlib
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack

from octattention_ros.transport.adapter import Delivery, TransportAdapter
from octattention_ros.transport.message_merging import MessageMerger
from octattention_ros.transport.packets import WireSyntax

FORWARDING_INTERVAL_SECONDS = 0.05  # between calls of either end's `poll`
DIAGNOSTICS_TOPIC = "/diagnostics"
MAX_MESSAGE_BYTES = 1 << 18
MAX_TOPIC_COUNT = 32  # a request acknowledges them all in one datagram
_STATUS_TOPIC = ""
_MAX_PACKED_BYTES = MAX_MESSAGE_BYTES + 4096  # with the names of the topic and the type
_REQUEST_INTERVAL_SECONDS, _RETRANSMISSION_SECONDS, _DESK_TIMEOUT_SECONDS = 0.5, 1.0, 5.0
_MAX_DESK_COUNT, _MAX_PARTIAL_COUNT = 16, 64
_FRAGMENT_SYNTAX = WireSyntax(
    "message fragment",
    ("stream_id", "I"),
    ("message_id", "I"),
    ("fragment_index", "H"),
    ("fragment_count", "H"),
)
_REQUEST_SYNTAX = WireSyntax("request", ("desk_id", "I"), ("stream_id", "I"))


class ForwardedMessage(NamedTuple):
    topic: str
    type_name: str  # such as tf2_msgs/msg/TFMessage
    is_latched: bool
    data: bytes  # CDR


class RobotStatus(NamedTuple):
    """What the encoder tells its desks about itself."""

    publisher_id: bytes  # of one of its publishers in the robot's own ROS domain
    latched_depths: dict  # by cloud topic, for those whose input is latched
    refusals: dict  # the reason for each request of settings that is refused


class _Desk(NamedTuple):
    last_arrival: float
    acknowledged_ids: frozenset[int]
    settings: str


@dataclass
class _OutgoingTopic:
    merger: MessageMerger = field(default_factory=MessageMerger)
    pending: ForwardedMessage | None = None
    message_id: int = 0
    latched_fragments: list[bytes] = field(default_factory=list)
    queue: deque[bytes] = field(default_factory=deque)
    start_time: float = -math.inf  # of the last message's first transmission
    send_time: float = -math.inf  # of the last datagram
    served_bytes: int = 0  # the virtual time of fair queueing


def _unpack_values(name: str, data: bytes, value_types: tuple[type, ...]) -> list[Any]:
    """Parse a MessagePack array of `value_types`. Raise ValueError for anything else."""
    values = msgpack.unpackb(data)
    if not isinstance(values, list) or tuple(map(type, values)) != value_types:
        raise ValueError(f"{name} must hold {[kind.__name__ for kind in value_types]}")
    return values


class MessageSender:
    """The robot's end. Thread-safe. It sends nothing while no desk sends requests.

    `stream_id` is that of the cloud packets. `reserve_bytes` returns whether a datagram of that
    size on the wire may be sent now.
    """

    def __init__(
        self,
        adapter: TransportAdapter,
        stream_id: int,
        reserve_bytes: Callable[[int], bool],
        clock: Callable[[], float],
    ) -> None:
        self._adapter, self._stream_id = adapter, stream_id
        self._reserve_bytes, self._clock, self._lock = reserve_bytes, clock, threading.Lock()
        self._topics: dict[str, _OutgoingTopic] = {}
        self._desks: dict[int, _Desk] = {}
        self._last_message_id = self._served_bytes = 0
        self._status: RobotStatus | None = None
        adapter.set_receive_callback(self._on_request)

    def add_message(self, message: ForwardedMessage) -> None:
        """Replace, or merge with, the unsent message of the topic. Raise ValueError if invalid."""
        if (size := len(message.data)) > MAX_MESSAGE_BYTES:
            raise ValueError(f"message size must be at most {MAX_MESSAGE_BYTES} bytes, got {size}")
        with self._lock:
            if message.is_latched or self._desks:
                topic = self._topics.setdefault(message.topic, _OutgoingTopic())
                topic.merger.add(message.type_name, message.data)
                topic.pending = message

    def retain_topics(self, names: Collection[str]) -> None:
        """Discard the stored messages of all other topics."""
        with self._lock:
            for name in self._topics.keys() - {*names, _STATUS_TOPIC, DIAGNOSTICS_TOPIC}:
                del self._topics[name]

    def set_status(self, status: RobotStatus) -> None:
        if status != self._status:
            self._status = status
            self.add_message(ForwardedMessage(_STATUS_TOPIC, "", True, msgpack.packb(status)))

    def get_requested_settings(self) -> dict[int, str]:
        """Return the settings that each connected desk requests, by desk id."""
        with self._lock:
            return {desk_id: desk.settings for desk_id, desk in self._desks.items()}

    def poll(self, max_rate: float) -> None:
        """Send what is due: at most `max_rate` messages per second of each topic."""
        with self._lock:
            now = self._clock()
            self._desks = {
                desk_id: desk
                for desk_id, desk in self._desks.items()
                if now - desk.last_arrival < _DESK_TIMEOUT_SECONDS
            }
            if not self._desks:
                return
            for topic in self._topics.values():
                if not topic.queue:
                    self._fill_queue(topic, now, 1 / max_rate - FORWARDING_INTERVAL_SECONDS / 2)
                    topic.served_bytes = max(topic.served_bytes, self._served_bytes)
            # Fair queueing, so that a large message does not delay the other topics.
            while topics := [topic for topic in self._topics.values() if topic.queue]:
                topic = min(topics, key=lambda topic: topic.served_bytes)
                size = self._adapter.properties.overhead_bytes + len(topic.queue[0])
                if not self._reserve_bytes(size):
                    break
                self._adapter.send_datagram(topic.queue.popleft())
                self._served_bytes, topic.send_time = topic.served_bytes, now
                topic.served_bytes += size

    def _fill_queue(self, topic: _OutgoingTopic, now: float, min_interval: float) -> None:
        if (message := topic.pending) and now - topic.start_time >= min_interval:
            self._last_message_id += 1
            topic.pending, topic.message_id, topic.start_time = None, self._last_message_id, now
            data = topic.merger.take_message(keeps_entries=message.is_latched)
            topic.queue.extend(self._create_fragments(message._replace(data=data)))
            topic.latched_fragments = list(topic.queue) if message.is_latched else []
        elif now - topic.send_time > _RETRANSMISSION_SECONDS and not all(
            topic.message_id in desk.acknowledged_ids for desk in self._desks.values()
        ):
            topic.queue.extend(topic.latched_fragments)

    def _create_fragments(self, message: ForwardedMessage) -> list[bytes]:
        data, link = zlib.compress(msgpack.packb(message)), self._adapter.properties
        size = link.mtu_bytes - link.overhead_bytes - _FRAGMENT_SYNTAX.overhead_bytes
        values = {
            "stream_id": self._stream_id,
            "message_id": self._last_message_id,
            "fragment_count": -(-len(data) // size),
        }
        return [
            _FRAGMENT_SYNTAX.pack(values | {"fragment_index": index}, data[start : start + size])
            for index, start in enumerate(range(0, len(data), size))
        ]

    def _on_request(self, delivery: Delivery) -> None:
        assert not isinstance(delivery.message, tuple)
        values, payload = _REQUEST_SYNTAX.unpack(delivery.message)
        message_ids, settings = _unpack_values("request", payload, (list, str))
        is_current_stream = values["stream_id"] == self._stream_id
        desk = _Desk(self._clock(), frozenset(message_ids if is_current_stream else ()), settings)
        with self._lock:
            if values["desk_id"] in self._desks or len(self._desks) < _MAX_DESK_COUNT:
                self._desks[values["desk_id"]] = desk


class MessageReceiver:
    """The desk's end. Thread-safe. Calls `on_message` in order for each topic.

    `get_stream_id` returns the id of the cloud stream that the desk follows, or None. Only that
    stream's messages are accepted, so that one robot's clouds never get another's transforms.
    Diagnostics and the status are exempt, since they also explain why no cloud arrives.
    """

    def __init__(
        self,
        adapter: TransportAdapter,
        get_stream_id: Callable[[], int | None],
        on_message: Callable[[ForwardedMessage], None],
        clock: Callable[[], float],
    ) -> None:
        self._adapter, self._get_stream_id, self._on_message = adapter, get_stream_id, on_message
        self._clock, self._lock = clock, threading.Lock()
        self._desk_id, self._stream_id = secrets.randbits(32), 0
        self._partial_messages: dict[tuple[int, int], dict[int, bytes]] = {}
        self._last_ids: dict[str, int] = {}  # of the stream's last message on each topic
        self._last_request, self._last_request_time = "", -math.inf
        self.requested_settings = ""  # NAME=VALUE items, with semicolons between them
        self.status = RobotStatus(b"", {}, {})
        adapter.set_receive_callback(self._on_fragment)

    @property
    def refusal(self) -> str:
        """The robot's reason for refusing `requested_settings`, or ""."""
        return str(self.status.refusals.get(self.requested_settings, ""))

    def poll(self) -> None:
        """Send the acknowledgements and `requested_settings` when they are due."""
        now, settings = self._clock(), self.requested_settings
        is_due = now - self._last_request_time >= _REQUEST_INTERVAL_SECONDS
        if is_due or settings != self._last_request:
            self._last_request, self._last_request_time = settings, now
            with self._lock:
                values = {"desk_id": self._desk_id, "stream_id": self._stream_id}
                payload = msgpack.packb([list(self._last_ids.values()), settings])
            self._adapter.send_datagram(_REQUEST_SYNTAX.pack(values, payload))

    def _on_fragment(self, delivery: Delivery) -> None:
        assert not isinstance(delivery.message, tuple)
        values, payload = _FRAGMENT_SYNTAX.unpack(delivery.message)
        with self._lock:
            if not (message := self._reassemble_message(values, payload)):
                return
            stream_id, message_id = values["stream_id"], values["message_id"]
            is_followed = stream_id == self._get_stream_id()
            if not (is_followed or message.topic in (_STATUS_TOPIC, DIAGNOSTICS_TOPIC)):
                return
            if is_followed and stream_id != self._stream_id:
                self._stream_id, self._last_ids = stream_id, {}
            if is_followed:
                if message_id <= self._last_ids.get(message.topic, 0):
                    return
                self._last_ids.pop(message.topic, None)
                self._last_ids[message.topic] = message_id
                if len(self._last_ids) > 2 * MAX_TOPIC_COUNT:
                    del self._last_ids[next(iter(self._last_ids))]
        if message.topic == _STATUS_TOPIC:
            self.status = RobotStatus(*_unpack_values("status", message.data, (bytes, dict, dict)))
        else:
            self._on_message(message)

    def _reassemble_message(self, values: dict, payload: bytes) -> ForwardedMessage | None:
        index, count = values["fragment_index"], values["fragment_count"]
        if index >= count:
            raise ValueError(f"fragment_index must be below fragment_count {count}, got {index}")
        key = values["stream_id"], values["message_id"]
        fragments = self._partial_messages.pop(key, {})
        fragments[index] = payload
        if sum(map(len, fragments.values())) > _MAX_PACKED_BYTES or not payload:
            raise ValueError(f"message size must be in 1..{MAX_MESSAGE_BYTES} bytes")
        if len(fragments) < count:
            self._partial_messages[key] = fragments
            if len(self._partial_messages) > _MAX_PARTIAL_COUNT:
                del self._partial_messages[next(iter(self._partial_messages))]
            return None
        compressed = b"".join(fragment for _, fragment in sorted(fragments.items()))
        try:
            data = zlib.decompressobj().decompress(compressed, _MAX_PACKED_BYTES)
        except zlib.error as error:
            raise ValueError(f"message {key[1]} is corrupt: {error}") from error
        return ForwardedMessage(*_unpack_values("message", data, (str, str, bool, bytes)))
