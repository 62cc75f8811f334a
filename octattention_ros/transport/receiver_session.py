"""The receiving end of one topic: orders and decodes frames, and requests keyframes."""

import abc
import threading
from collections.abc import Callable
from typing import NamedTuple

from octattention_ros import codec
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.codec.container import UnknownModel, parse_container, read_format_version
from octattention_ros.codec.header import FrameHeader, parse_header
from octattention_ros.models.weights import ModelWeights
from octattention_ros.transport.adapter import (
    Delivery,
    FrameMessage,
    MessageHeader,
    ReceiverAdapter,
)
from octattention_ros.transport.receiver import PacketReceiver, ReceivedFrame
from octattention_ros.transport.sequence_numbers import SequenceTracker
from octattention_ros.transport.source_selection import (
    SourceSelection,
    SourceSelector,
    describe_stream,
)
from octattention_ros.transport.topic_statistics import FrameStatistics, SessionObserver

POLL_INTERVAL_SECONDS, REPORT_INTERVAL_SECONDS = 0.02, 0.08
_WEIGHTS_TIMEOUT_SECONDS = 3.0  # weights travel separately, so they can arrive after a frame
_FRAME_FAILOVER_SECONDS = 2.0
_FRAME_POLL_INTERVAL_SECONDS = 0.25  # serves only the source timeout, which is 1 s or more

FrameCallback = Callable[[ReceivedFrame, float], None]  # takes the transit delay in seconds


class DecodedSweep(NamedTuple):
    message_header: MessageHeader
    cloud: Cloud
    frame_header: FrameHeader
    is_complete: bool
    error_bound: float  # metres

    def compute_statistics(self, cloud_bytes: int, frame_bytes: int) -> FrameStatistics:
        statistics = FrameStatistics.from_header(self.frame_header, cloud_bytes, frame_bytes)
        if self.is_complete:
            return statistics
        return statistics._replace(
            valid_point_count=count_valid_points(self.cloud.points), error_bound=self.error_bound
        )


class PeriodicTask(NamedTuple):
    interval_seconds: float
    callback: Callable[[], None]


class ReceiverSession(abc.ABC):
    """Passes the frames of one source to `on_frame` in order.

    The owner runs `list_periodic_tasks`, and calls `decode_frame` from any one thread.
    """

    decoder: codec.Decoder
    selector: SourceSelector

    def __init__(
        self, adapter: ReceiverAdapter, observer: SessionObserver, on_frame: FrameCallback
    ) -> None:
        self._adapter, self._observer, self._on_frame = adapter, observer, on_frame
        self._lock = threading.Lock()  # guards the ordering and source selection state
        self._newest_frame: ReceivedFrame | None = None
        adapter.set_receive_callback(self._on_delivery)

    def set_decoder(self, decoder: codec.Decoder) -> None:
        self.decoder = decoder

    def decode_frame(self, received: ReceivedFrame, prefers_newest: bool) -> DecodedSweep:
        """Decode `received`. Raise DecodeError if it is invalid or its reference is missing.

        With `prefers_newest`, a backlog requests a keyframe, since only that can replace it.
        """
        if prefers_newest and received is not self._newest_frame:
            self._request_keyframe(received)
        try:
            cloud = self._decode_cloud(received)
        except codec.MissingReference:
            self._request_keyframe(received)
            raise
        if received.completeness < 1:
            info = codec.info(received.frame)
            frame_header, is_complete, error_bound = info.layout, info.complete, info.error_reached
        else:  # decoding has validated all sections, so the header gives the error bound
            sections, _ = parse_container(received.frame)
            frame_header = parse_header(sections[0].payload, read_format_version(received.frame))
            is_complete, error_bound = True, frame_header.max_error
        seconds, nanoseconds, frame_id = received.message_header
        message_header = MessageHeader(seconds, nanoseconds, frame_id)
        return DecodedSweep(message_header, cloud, frame_header, is_complete, error_bound)

    def get_diagnostic_values(self) -> dict[str, str]:
        return {"source": self.selector.source_name}

    @abc.abstractmethod
    def list_periodic_tasks(self) -> list[PeriodicTask]:
        """Return the callbacks that the owner must run, `poll` among them."""

    @abc.abstractmethod
    def poll(self) -> None:
        """Release the frames whose timeouts have expired."""

    @abc.abstractmethod
    def _handle_delivery(self, delivery: Delivery) -> None:
        """Process one message, with the lock held."""

    @abc.abstractmethod
    def _request_keyframe(self, undecodable: ReceivedFrame) -> None:
        """Ask the sender for a keyframe after `undecodable`."""

    def _decode_cloud(self, received: ReceivedFrame) -> Cloud:
        return self.decoder.decode_cloud(received.frame, partial=received.completeness < 1)

    def _on_delivery(self, delivery: Delivery) -> None:
        with self._lock:
            self.selector.publisher_count = delivery.publisher_count
            self._handle_delivery(delivery)

    def _emit_frame(self, received: ReceivedFrame, transit_delay: float) -> None:
        self._observer.record_arrival()
        if received.completeness < 1:
            self._observer.report_fault("coarse")
        self._newest_frame = received
        self._on_frame(received, transit_delay)


class FrameReceiverSession(ReceiverSession):
    """Receives complete frames and weights over a reliable transport."""

    def __init__(
        self,
        adapter: ReceiverAdapter,
        observer: SessionObserver,
        on_frame: FrameCallback,
        clock: Callable[[], float],
    ) -> None:
        self.selector = SourceSelector(clock, _FRAME_FAILOVER_SECONDS)
        self._sequence_tracker = SequenceTracker()
        self._weights_received, self._last_model_error = threading.Event(), ""
        super().__init__(adapter, observer, on_frame)

    def set_decoder(self, decoder: codec.Decoder) -> None:
        """Use `decoder`, and subscribe again so that it receives the weights sent earlier."""
        super().set_decoder(decoder)
        self._adapter.subscribe_weights(self._on_weights)

    def list_periodic_tasks(self) -> list[PeriodicTask]:
        return [PeriodicTask(_FRAME_POLL_INTERVAL_SECONDS, self.poll)]

    def poll(self) -> None:
        with self._lock:
            self._emit_selection(self.selector.poll())

    def _handle_delivery(self, delivery: Delivery) -> None:
        message = delivery.message
        assert isinstance(message, FrameMessage)
        # All converted bags have stream id 0, so only their players distinguish them.
        stream_key = message.stream_id or delivery.publisher_id
        stream_name = describe_stream(message.stream_id, delivery.publisher_name)
        missing_count = self._sequence_tracker.admit(stream_key, message.sequence)
        if missing_count is None:
            self._observer.record_arrival()
            self._observer.report_fault("late")
            return
        self._observer.report_fault("lost", missing_count, stream_name)
        entry = ReceivedFrame(message.header, message.frame, 1.0), delivery.transit_delay
        self._emit_selection(self.selector.add(stream_key, stream_name, entry))

    def _emit_selection(self, selection: SourceSelection) -> None:
        self._observer.report_fault("ignored", len(selection.ignored))
        for received, transit_delay in selection.accepted:
            self._emit_frame(received, transit_delay)

    def _request_keyframe(self, undecodable: ReceivedFrame) -> None:
        """Do nothing: only receiver reports carry requests, and this session sends none."""

    def _decode_cloud(self, received: ReceivedFrame) -> Cloud:
        """Decode `received`, waiting once for the weights of each unknown model."""
        self._weights_received.clear()
        try:
            return super()._decode_cloud(received)
        except UnknownModel as error:
            if self._last_model_error == str(error):
                raise
            self._last_model_error = str(error)
            self._weights_received.wait(_WEIGHTS_TIMEOUT_SECONDS)
            return super()._decode_cloud(received)

    def _on_weights(self, file_bytes: bytes) -> None:
        self.decoder.add_model(ModelWeights.from_bytes(file_bytes))
        self._weights_received.set()


class PacketReceiverSession(ReceiverSession):
    """Receives packets over an unreliable transport, and returns receiver reports."""

    def __init__(
        self,
        adapter: ReceiverAdapter,
        observer: SessionObserver,
        on_frame: FrameCallback,
        clock: Callable[[], float],
    ) -> None:
        self._receiver = PacketReceiver(clock, adapter.properties)
        self.selector = self._receiver.selector
        super().__init__(adapter, observer, on_frame)

    def list_periodic_tasks(self) -> list[PeriodicTask]:
        report_task = PeriodicTask(REPORT_INTERVAL_SECONDS, self.send_report)
        return [PeriodicTask(POLL_INTERVAL_SECONDS, self.poll), report_task]

    def poll(self) -> None:
        with self._lock:
            self._emit_frames(self._receiver.poll(), 0.0)

    def get_stream_id(self) -> int | None:
        """Return the id of the stream that is followed, or None before its first packet."""
        return self._receiver.stream_id

    def send_report(self) -> None:
        """Send a receiver report if a packet has arrived since the last one."""
        with self._lock:
            report = self._receiver.create_report()
        if report:
            self._adapter.send_datagram(report)

    def get_diagnostic_values(self) -> dict[str, str]:
        return super().get_diagnostic_values() | self._receiver.get_diagnostic_values()

    def _handle_delivery(self, delivery: Delivery) -> None:
        assert not isinstance(delivery.message, FrameMessage)
        frames = self._receiver.add_packet(delivery.message, delivery.publisher_name)
        self._emit_frames(frames, delivery.transit_delay)

    def _emit_frames(self, frames: list[ReceivedFrame], transit_delay: float) -> None:
        for fault, count in self._receiver.take_fault_counts().items():
            self._observer.report_fault(fault, count)
        for received in frames:
            self._emit_frame(received, transit_delay)

    def _request_keyframe(self, undecodable: ReceivedFrame) -> None:
        self._receiver.request_keyframe(undecodable)


def create_receiver_session(
    adapter: ReceiverAdapter,
    observer: SessionObserver,
    on_frame: FrameCallback,
    clock: Callable[[], float],
) -> ReceiverSession:
    """Return the kind of session that the reliability of `adapter` requires."""
    if adapter.is_reliable:
        return FrameReceiverSession(adapter, observer, on_frame, clock)
    return PacketReceiverSession(adapter, observer, on_frame, clock)
