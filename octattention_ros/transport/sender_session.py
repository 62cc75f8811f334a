"""The sending end of one topic: encodes sweeps, decides keyframes and delivers weights."""

import abc
import math
from collections.abc import Callable
from typing import Any

from octattention_ros.cloud import Cloud
from octattention_ros.codec import Encoder
from octattention_ros.models.weights import get_shipped_name
from octattention_ros.transport.adapter import Delivery, FrameMessage, MessageHeader, SenderAdapter
from octattention_ros.transport.sender import PacedSender
from octattention_ros.transport.sequence_numbers import SequenceGenerator
from octattention_ros.transport.topic_statistics import SessionObserver

_DISCOVERY_SECONDS = 1.0  # until a new receiver has also discovered the sender
_SUBSCRIBER_TIMEOUT_SECONDS = 2.0  # spans the time for which a replaced publisher has no match


class SenderSession(abc.ABC):
    """The topics of a link share `sender`, and a session is its topic's key there.

    The owner of `sender` passes each item that it dequeues to that session's `transmit`.
    """

    encoder: Encoder

    def __init__(
        self,
        adapter: SenderAdapter,
        sender: PacedSender,
        observer: SessionObserver,
        clock: Callable[[], float],
    ) -> None:
        self._adapter, self._sender, self.observer, self._clock = adapter, sender, observer, clock
        self._sequence_generator = SequenceGenerator()
        self._model_id = b""
        self._subscriber_count, self._last_subscriber_time = 0, -math.inf
        self._latched_sweep: Any = None
        self._receiver_count, self._resend_time = 0, math.inf
        adapter.set_receive_callback(self._on_report)

    @property
    def _is_paced(self) -> bool:
        return self._sender.settings.max_bitrate > 0

    def set_encoder(self, encoder: Encoder) -> None:
        """Use `encoder` from now on, and send its weights if they are new and not shipped."""
        encoder.is_live = True
        self.encoder, weights = encoder, encoder.model.weights
        if weights.id != self._model_id and not get_shipped_name(weights.id):
            self._adapter.send_weights(weights.file_bytes)
        self._model_id = weights.id

    def poll_subscribers(self, subscriber_count: int) -> bool:
        """Return whether the output has, or recently had, a subscriber. Call this periodically.

        After any call with a `subscriber_count` of 0, the next subscriber gets a keyframe.
        """
        now = self._clock()
        if subscriber_count:
            self._last_subscriber_time = now
        else:
            self._subscriber_count = 0
        return now - self._last_subscriber_time < _SUBSCRIBER_TIMEOUT_SECONDS

    def record_sweep_arrival(self, sweep: Any, is_latched: bool) -> None:
        """Call this for each input `sweep`, in any representation, even if it is later skipped."""
        self._latched_sweep = sweep if is_latched and not self._adapter.is_reliable else None
        self._sender.record_sweep_arrival(self)

    def poll_resend(self) -> Any:
        """Return the latched sweep if it must be sent again now, else None. Call periodically.

        An unreliable transport stores nothing for a receiver that connects later.
        """
        now, receiver_count = self._clock(), self._adapter.count_receivers()
        if receiver_count > self._receiver_count and self._latched_sweep is not None:
            self._resend_time = now + _DISCOVERY_SECONDS
        self._receiver_count = receiver_count
        if now < self._resend_time:
            return None
        self._resend_time = math.inf
        if (sweep := self._latched_sweep) is not None:
            self._sender.record_sweep_arrival(self)
        return sweep

    def send_sweep(
        self, cloud: Cloud, header: MessageHeader, subscriber_count: int, is_latched: bool
    ) -> FrameMessage | None:
        """Encode and send `cloud`. Return its frame, or None if the link is too far behind.

        `subscriber_count` includes consumers beside the link, such as a recorder.
        """
        is_paced = self._is_paced
        max_bytes = self._sender.allocate_frame_budget(self) if is_paced else 0
        self.observer.report_fault("skipped", self._sender.take_dropped_count(self))
        if max_bytes is None:
            return None
        has_new_subscriber = subscriber_count > self._subscriber_count
        self._subscriber_count = subscriber_count
        # A late subscriber of a latched topic gets only the last frame, so that is a keyframe.
        if has_new_subscriber or is_latched or self._sender.needs_keyframe(self):
            self.encoder.end_run()
        frame = self.encoder.encode(cloud, max_bytes)
        message = FrameMessage(header, *self._sequence_generator.generate_next(), frame)
        self._submit_frame(message, is_paced)
        return message

    def get_diagnostic_values(self) -> dict[str, str]:
        return self._sender.get_diagnostic_values(self) if self._is_paced else {}

    def close(self) -> None:
        self._sender.remove_topic(self)

    @abc.abstractmethod
    def transmit(self, item: Any) -> None:
        """Pass `item`, from `PacedSender.dequeue_next`, to the transport."""

    @abc.abstractmethod
    def _submit_frame(self, message: FrameMessage, is_paced: bool) -> None:
        """Enqueue `message` for pacing, or transmit it immediately."""

    def _on_report(self, delivery: Delivery) -> None:
        assert not isinstance(delivery.message, FrameMessage)
        self._sender.handle_report(self, delivery.message)


class FrameSenderSession(SenderSession):
    """Sends complete frames over a reliable transport."""

    def transmit(self, item: FrameMessage) -> None:
        self._adapter.send_frame(item)

    def _submit_frame(self, message: FrameMessage, is_paced: bool) -> None:
        if is_paced:
            self._sender.enqueue_message(self, message, len(message.frame))
        else:
            self.transmit(message)


class PacketSenderSession(SenderSession):
    """Sends paced packets with parity over an unreliable transport."""

    def transmit(self, item: bytes) -> None:
        self._adapter.send_datagram(item)

    def _submit_frame(self, message: FrameMessage, is_paced: bool) -> None:
        header = message.header
        wire_header = [header.seconds, header.nanoseconds, header.frame_id]
        self._sender.enqueue_packets(self, wire_header, message.frame)


def create_sender_session(
    adapter: SenderAdapter,
    sender: PacedSender,
    observer: SessionObserver,
    clock: Callable[[], float],
) -> SenderSession:
    """Return the kind of session that the reliability of `adapter` requires."""
    if adapter.is_reliable:
        return FrameSenderSession(adapter, sender, observer, clock)
    return PacketSenderSession(adapter, sender, observer, clock)
