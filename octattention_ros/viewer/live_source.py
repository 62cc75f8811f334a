"""The transport-independent part of a live source: queueing, decoding and heartbeats."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any

from octattention_ros import codec
from octattention_ros.bags.definitions import add_definition
from octattention_ros.bags.records import Message, Topic
from octattention_ros.codec.frame_info import is_keyframe
from octattention_ros.settings import DecoderSettings
from octattention_ros.transport.adapter import ReceiverAdapter
from octattention_ros.transport.channel import DatagramChannel
from octattention_ros.transport.forwarding import (
    FORWARDING_INTERVAL_SECONDS,
    MAX_TOPIC_COUNT,
    ForwardedMessage,
    MessageReceiver,
)
from octattention_ros.transport.message_queue import MessageQueue, QueuedMessage
from octattention_ros.transport.receiver import ReceivedFrame
from octattention_ros.transport.receiver_session import (
    PacketReceiverSession,
    ReceiverSession,
    create_receiver_session,
)
from octattention_ros.transport.reed_solomon import warm_up_reed_solomon
from octattention_ros.transport.topic_statistics import FAULTS
from octattention_ros.viewer.events import Event, Heartbeat, Notice, Sweep

_HEARTBEAT_SECONDS = 0.25
_MAX_QUEUE_BYTES = 1 << 28
# A sweep that waited longer is not shown as live. Its topic's newest sweep is always kept.
_MAX_QUEUE_SECONDS = 1.0
_HEARTBEAT_KEY, _NOTICE_KEY, _MESSAGE_KEY = range(3)  # queue keys beside the topic names


@functools.lru_cache(MAX_TOPIC_COUNT)
def define_topic(name: str, type_name: str) -> Topic:
    """Return a CDR topic, with its message definition if the type is a standard one."""
    return add_definition(Topic(name, type_name, "cdr"), {"ros_distro": "jazzy"}, None)


class LiveSource(AbstractContextManager):
    """Implements `Source` and `SessionObserver`. Any thread may call the `add_` methods.

    `read_events` decodes in the caller's thread. If that falls behind, old sweeps are skipped.
    """

    time_span = None

    def __init__(self, settings: DecoderSettings) -> None:
        self.cloud_topics: Sequence[str] = ()
        self.other_topics: Sequence[Topic] = ()
        self._settings, self._queue = settings, MessageQueue()
        self._sessions: dict[str, ReceiverSession] = {}
        self._lock, self._skipped_bytes = threading.Lock(), Counter[str]()
        self._static_messages: list[Message] = []
        self._is_closed, self._threads = threading.Event(), list[threading.Thread]()
        self.start_periodic_task(_HEARTBEAT_SECONDS, self._add_heartbeat)

    def start_periodic_task(self, interval_seconds: float, callback: Callable[[], object]) -> None:
        """Call `callback` in a new thread until the source is closed."""

        def run_task() -> None:
            while not self._is_closed.wait(interval_seconds):
                with self.report_errors():
                    callback()

        self._threads.append(thread := threading.Thread(target=run_task, daemon=True))
        thread.start()

    def add_stream(self, topic: str, adapter: ReceiverAdapter) -> None:
        """Show the frames or packets that `adapter` delivers as the cloud topic `topic`."""

        def on_frame(received: ReceivedFrame, _transit_delay: float) -> None:
            self._enqueue(topic, received, len(received.frame), is_keyframe(received.frame))

        if not adapter.is_reliable:
            warm_up_reed_solomon()  # or loading it would delay the packets of a frame
        decoder = codec.Decoder(**asdict(self._settings))
        with self._lock:  # a frame may be delivered as soon as the session exists
            session = create_receiver_session(adapter, self, on_frame, time.monotonic)
            session.set_decoder(decoder)
            self._sessions[topic] = session
        for task in session.list_periodic_tasks():
            self.start_periodic_task(*task)

    def add_forwarded_messages(self, topic: str, channel: DatagramChannel) -> None:
        """Show the messages, such as TF, that the robot forwards beside the packets of `topic`."""
        session = self._sessions[topic]
        assert isinstance(session, PacketReceiverSession)
        receiver = MessageReceiver(channel, session.get_stream_id, self._on_message, time.monotonic)
        channel.report_errors = self.report_errors
        self.start_periodic_task(FORWARDING_INTERVAL_SECONDS, receiver.poll)

    def add_sweep(self, sweep: Sweep) -> None:
        self._enqueue(sweep.topic, sweep, sweep.byte_count, supersedes=True)

    def add_message(self, topic: Topic, data: bytes, is_latched: bool = False) -> None:
        """Add a message that is not a cloud. One that `is_latched` is never skipped."""
        message = Message(topic, now := time.time_ns(), now, 0, data)
        if not is_latched:
            self._enqueue(_MESSAGE_KEY, message, len(data), supersedes=False)
            return
        with self._lock:
            self._static_messages.append(message)

    def add_notice(self, text: str) -> None:
        self._enqueue(_NOTICE_KEY, Notice(0, text), len(text), supersedes=True)

    def read_events(self, times: range = range(0)) -> Iterator[Event]:
        while queued := self._queue.get():
            with self._lock:
                static_messages, self._static_messages = self._static_messages, []
            yield from static_messages
            yield self._create_event(queued)
            self._count_skipped(self._queue.expire(time.monotonic(), _MAX_QUEUE_SECONDS))

    def record_arrival(self) -> None:
        """Do nothing: the presenter derives rates from the sweeps."""

    def report_fault(self, fault: str, count: int = 1, cause: str = "") -> None:
        if count:
            self.add_notice(FAULTS[fault])

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.add_notice(f"a message is skipped: {error}")

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._queue.close()
        for thread in self._threads:
            thread.join()

    def _on_message(self, message: ForwardedMessage) -> None:
        topic = define_topic(message.topic, message.type_name)
        self.add_message(topic, message.data, message.is_latched)

    def _add_heartbeat(self) -> None:
        self._enqueue(_HEARTBEAT_KEY, Heartbeat(0), 0, supersedes=True)

    def _enqueue(self, key: Any, content: Any, byte_count: int, supersedes: bool) -> None:
        queued = QueuedMessage(key, content, byte_count, time.monotonic())
        self._count_skipped(self._queue.put(queued, supersedes, _MAX_QUEUE_BYTES))

    def _count_skipped(self, skipped_messages: list[QueuedMessage]) -> None:
        with self._lock:
            for queued in skipped_messages:
                if isinstance(queued.topic, str):
                    self._skipped_bytes[queued.topic] += queued.size

    def _create_event(self, queued: QueuedMessage) -> Event:
        """Return the event for `queued` at the current time, which is when it is shown."""
        event = queued.message
        if isinstance(event, Message):
            return event
        if isinstance(event, ReceivedFrame):
            event = self._decode_frame(queued.topic, event)
        if isinstance(event, Sweep):
            with self._lock:
                event = event._replace(skipped_byte_count=self._skipped_bytes.pop(event.topic, 0))
        return event._replace(time=time.time_ns())

    def _decode_frame(self, topic: str, received: ReceivedFrame) -> Sweep | Notice:
        try:
            decoded = self._sessions[topic].decode_frame(received, prefers_newest=True)
        except codec.MissingReference:
            return Notice(0, f"{topic} is waiting for a keyframe")
        except ValueError as error:
            return Notice(0, f"a frame on {topic} is skipped: {error}")
        seconds, nanoseconds, frame_id = decoded.message_header
        stamp, points, frame = seconds * 10**9 + nanoseconds, decoded.cloud.points, received.frame
        return Sweep(topic, 0, stamp, frame_id, points, len(frame), codec.info(frame))
