"""A sender and a receiver of clouds for any datagram channel, with their threads. Without ROS."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from octattention_ros import codec
from octattention_ros.cloud import Cloud
from octattention_ros.codec.frame_info import is_keyframe
from octattention_ros.models.weights import load_weights
from octattention_ros.transport.adapter import MessageHeader
from octattention_ros.transport.channel import (
    DESK_CLOUD_CHANNEL,
    DESK_MESSAGE_CHANNEL,
    DatagramChannel,
)
from octattention_ros.transport.forwarding import (
    FORWARDING_INTERVAL_SECONDS,
    ForwardedMessage,
    MessageReceiver,
)
from octattention_ros.transport.message_queue import MessageQueue, QueuedMessage
from octattention_ros.transport.model_selection import FALLBACK_MODEL_NAME
from octattention_ros.transport.pacer import PacerThread
from octattention_ros.transport.receiver import ReceivedFrame
from octattention_ros.transport.receiver_session import (
    DecodedSweep,
    PacketReceiverSession,
    PeriodicTask,
)
from octattention_ros.transport.reed_solomon import warm_up_reed_solomon
from octattention_ros.transport.sender import PacedSender
from octattention_ros.transport.sender_session import PacketSenderSession
from octattention_ros.transport.settings import SenderSettings
from octattention_ros.transport.topic_statistics import (
    FrameStatistics,
    SessionObserver,
    TopicStatistics,
)

if TYPE_CHECKING:
    from octattention_ros.transport.zenoh_link import ZenohLink

_LOGGER = logging.getLogger("octattention")
_LINK_SETTING_NAMES = "min_bitrate", "assumed_loss", "max_parity"
_MAX_QUEUE_BYTES = 1 << 24
_FLUSH_TIMEOUT_SECONDS, _ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 5.0, 2.0


def _wait_until(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_met


class _StreamEnd(SessionObserver, AbstractContextManager):
    """The observer of a session: counts and logs its faults."""

    def __init__(self, channel: DatagramChannel) -> None:
        self.channel, self._statistics = channel, TopicStatistics(time.monotonic)
        channel.report_errors = self.report_errors
        warm_up_reed_solomon()

    def record_arrival(self) -> None:
        self._statistics.record_received_message()

    def report_fault(self, fault: str, count: int = 1, cause: str = "") -> None:
        if count and (line := self._statistics.record_fault(fault, count, cause)):
            _LOGGER.warning(line)

    def close(self) -> None:
        self.channel.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class CloudSender(_StreamEnd):
    """Sends sweeps over `channel` as paced packets, within `max_bitrate` bits per second.

    `settings` are fields of `EncoderSettings`, or `min_bitrate`, `assumed_loss` or `max_parity`.
    """

    def __init__(self, channel: DatagramChannel, max_bitrate: float, **settings: Any) -> None:
        super().__init__(channel)
        link_values = {name: settings.pop(name) for name in _LINK_SETTING_NAMES if name in settings}
        link_settings = SenderSettings(transport="packets", max_bitrate=max_bitrate, **link_values)
        self._sender = PacedSender(link_settings, time.monotonic, channel.properties)
        self._session = PacketSenderSession(channel, self._sender, self, time.monotonic)
        self._session.set_encoder(codec.Encoder(**settings))
        self._pacer, self._has_sent = PacerThread(self._sender), False
        self._pacer.start()

    def send_sweep(
        self, points: np.ndarray | Cloud, frame_id: str = "", stamp_ns: int | None = None
    ) -> bool:
        """Encode and queue a sweep. Return False if the link is behind, or has no receiver."""
        start_time = time.monotonic()
        cloud = points if isinstance(points, Cloud) else Cloud.from_array(points)
        seconds, nanoseconds = divmod(time.time_ns() if stamp_ns is None else stamp_ns, 10**9)
        header = MessageHeader(int(seconds), int(nanoseconds), frame_id)
        self.record_arrival()
        self._sender.set_copy_count(self.channel.count_copies())
        self._session.record_sweep_arrival(cloud, is_latched=False)
        self._session.poll_subscribers(receiver_count := self.channel.count_receivers())
        if not receiver_count:
            self.report_fault("skipped", cause="no receiver is connected")
            return False
        message = self._session.send_sweep(cloud, header, receiver_count, False)
        if message is None:
            self.report_fault("skipped")
            return False
        self._has_sent = True
        self._pacer.wake()
        statistics = FrameStatistics.from_header(
            codec.info(message.frame).layout, cloud.points.nbytes, len(message.frame)
        )
        self._statistics.record_published_frame(statistics, start_time)
        return True

    def get_diagnostic_values(self) -> dict[str, str]:
        return self._statistics.get_diagnostic_values() | self._session.get_diagnostic_values()

    def close(self) -> None:
        """Transmit the queued packets, and stop. Log a warning if some may not have arrived."""
        is_flushed = _wait_until(
            lambda: not self._sender.has_queued_items(), _FLUSH_TIMEOUT_SECONDS
        )
        self._pacer.stop()
        if not is_flushed:
            self.report_fault("skipped", cause="the sender closed with packets in its queue")
        # Such a transport discards its queue when it closes, so wait for the receivers' reports.
        elif (
            self.channel.properties.buffers_in_outage
            and self._has_sent
            and not _wait_until(self._is_acknowledged, _ACKNOWLEDGEMENT_TIMEOUT_SECONDS)
        ):
            _LOGGER.warning("closing, although a receiver has not reported the last packet")
        super().close()

    def _is_acknowledged(self) -> bool:
        receiver_count = max(self.channel.count_receivers(), 1)
        return self._sender.count_acknowledgements(self._session) >= receiver_count


class CloudReceiver(_StreamEnd):
    """Calls `on_sweep`, on a separate thread, with the newest sweep that `channel` has delivered.

    `settings` are fields of `DecoderSettings`.
    """

    def __init__(
        self, channel: DatagramChannel, on_sweep: Callable[[DecodedSweep], object], **settings: Any
    ) -> None:
        super().__init__(channel)
        decoder = codec.Decoder(**settings)
        decoder.add_model(load_weights(FALLBACK_MODEL_NAME))  # an encoder node may switch to it
        self._on_sweep, self._queue, self._stop_event = on_sweep, MessageQueue(), threading.Event()
        self._session = PacketReceiverSession(channel, self, self._on_frame, time.monotonic)
        self._session.set_decoder(decoder)
        self._threads: list[threading.Thread] = []
        self._start_thread(self._run_decoder)
        for task in self._session.list_periodic_tasks():
            self._start_thread(self._run_task, task)

    def get_diagnostic_values(self) -> dict[str, str]:
        return self._statistics.get_diagnostic_values() | self._session.get_diagnostic_values()

    def close(self) -> None:
        self._stop_event.set()
        self.report_fault("skipped", len(self._queue.close()), "the receiver closed")
        for thread in self._threads:
            thread.join()
        super().close()

    def _start_thread(self, target: Callable[..., None], *args: object) -> None:
        self._threads.append(threading.Thread(target=target, args=args, daemon=True))
        self._threads[-1].start()

    def _on_frame(self, received: ReceivedFrame, transit_delay: float) -> None:
        queued = QueuedMessage(self, received, len(received.frame), time.monotonic())
        skipped = self._queue.put(queued, is_keyframe(received.frame), _MAX_QUEUE_BYTES)
        self.report_fault("skipped", len(skipped))

    def _run_decoder(self) -> None:
        while queued := self._queue.get():
            with self.report_errors():
                sweep = self._session.decode_frame(queued.message, prefers_newest=True)
                statistics = sweep.compute_statistics(sweep.cloud.points.nbytes, queued.size)
                self._statistics.record_published_frame(statistics, queued.arrival_time)
                self._on_sweep(sweep)

    def _run_task(self, task: PeriodicTask) -> None:
        while not self._stop_event.wait(task.interval_seconds):
            with self.report_errors():
                task.callback()


class RobotReceiver(CloudReceiver):
    """Receives one cloud topic of an encoder node over Zenoh, and the messages that it forwards."""

    def __init__(
        self,
        link: "ZenohLink",
        robot_id: str,
        topic: str,
        on_sweep: Callable[[DecodedSweep], object],
        on_message: Callable[[ForwardedMessage], None],
        **settings: Any,
    ) -> None:
        super().__init__(
            link.open_channel(robot_id, topic, DESK_CLOUD_CHANNEL), on_sweep, **settings
        )
        self._message_channel = link.open_channel(robot_id, topic, DESK_MESSAGE_CHANNEL)
        self._message_channel.report_errors = self.report_errors
        self.messages = MessageReceiver(
            self._message_channel, self._session.get_stream_id, on_message, time.monotonic
        )
        self._start_thread(
            self._run_task, PeriodicTask(FORWARDING_INTERVAL_SECONDS, self.messages.poll)
        )

    def close(self) -> None:
        super().close()
        self._message_channel.close()
