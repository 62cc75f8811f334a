"""The processing of one topic in a node: its input, queueing, output QoS and diagnostics."""

import abc
import functools
import time
from typing import Any

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from octattention_ros.nodes.endpoints import PACKET_ENDPOINT, EndpointRegistry, TopicEndpoint
from octattention_ros.nodes.subscription import ChannelInput, InputSubscription, is_latched
from octattention_ros.transport.input_statistics import InputStatistics
from octattention_ros.transport.message_queue import MessageQueue, QueuedMessage
from octattention_ros.transport.settings import NodeSettings
from octattention_ros.transport.subscription_handover import ReceivedSample
from octattention_ros.transport.topic_statistics import (
    MAX_DELAY_SECONDS,
    WINDOW_SECONDS,
    FrameStatistics,
    SessionObserver,
    TopicStatistics,
)


def get_status_values(status: DiagnosticStatus) -> dict[str, str]:
    return {pair.key: pair.value for pair in status.values}


class TopicPipeline(SessionObserver, abc.ABC):
    """Converts the messages from `source` for `target`. It is its session's observer."""

    source: tuple[Node, TopicEndpoint]
    target: tuple[Node, TopicEndpoint]

    @abc.abstractmethod
    def on_sample(self, sample: ReceivedSample, transit_delay: float) -> None:
        """On an executor's thread: enqueue the message, or count why it is dropped."""

    @abc.abstractmethod
    def advertise_outputs(self) -> None:
        """Call `advertise_output` for each topic that carries the converted messages."""

    @abc.abstractmethod
    def convert_message(self, message: Any) -> FrameStatistics | None:
        """On the worker thread: convert and publish `message`, or return None to skip it.

        Raise ValueError for an invalid message.
        """

    def __init__(
        self,
        node: Node,
        topic: str,
        settings: NodeSettings,
        queue: MessageQueue,
        link_prefix: str = "",
    ) -> None:
        self.node, self.settings, self._queue = node, settings, queue
        self.endpoints = EndpointRegistry(node, topic, self.report_errors, link_prefix)
        self.statistics = TopicStatistics(time.monotonic)
        self.codec: Any = None
        self.codec_identity: tuple | None = None  # its configured settings and model ID
        self.input_statistics = InputStatistics(time.monotonic)
        self.latched_depth = 0  # of the input's publishers; 0 if all are volatile
        self._logged_reliability: ReliabilityPolicy | None = None
        self._is_remedy_logged = False

    @functools.cached_property
    def input(self) -> Any:
        return self.create_input()

    def create_input(self) -> InputSubscription | ChannelInput:
        node, endpoint = self.source
        return InputSubscription(
            node,
            endpoint.message_type,
            self.endpoints.get_topic_name(endpoint),
            fixed_qos=endpoint.qos if endpoint is PACKET_ENDPOINT else None,
            on_sample=self._on_sample,
            on_lost=self.on_lost,
            on_publishers=self._on_publishers,
        )

    @property
    def is_latched(self) -> bool:
        return self.latched_depth > 0

    @property
    def is_static(self) -> bool:
        """Whether the input is latched and only occasionally updated, like a map."""
        return self.is_latched and not self.statistics.is_periodic

    @property
    def is_silence_expected(self) -> bool:
        return self.is_static and self.statistics.has_received and bool(self.input.publishers)

    @property
    def prefers_newest(self) -> bool:
        return self.settings.when_behind == "newest"

    @property
    def source_name(self) -> str:
        return self.endpoints.resolve_topic_name(*self.source)

    @property
    def target_name(self) -> str:
        return self.endpoints.resolve_topic_name(*self.target)

    @property
    def _queue_age(self) -> float:
        return self._queue.get_oldest_age(self, time.monotonic())

    def configure(self, settings: Any, codec: Any) -> None:
        """Apply `settings` and `codec`, at startup and after each parameter change."""
        self.settings, self.codec = settings, codec
        self.advertise_outputs()

    def enqueue_message(
        self, message: Any, size: int, transit_delay: float = 0.0, can_supersede: bool = True
    ) -> None:
        """Queue `message` of `size` bytes for `convert_message`.

        `can_supersede` tells whether it is independent of the messages that are already queued.
        """
        queued = QueuedMessage(self, message, size, time.monotonic(), transit_delay)
        only_newest = can_supersede and self.prefers_newest
        for skipped in self._queue.put(queued, only_newest, self.settings.queue_bytes):
            skipped.topic.report_fault("skipped")

    def advertise_output(
        self, node: Node, endpoint: TopicEndpoint, reliability: str | None = None
    ) -> None:
        """Advertise with the input's durability. A stream keeps its depth for retransmission."""
        qos = QoSProfile(
            depth=self.latched_depth
            if self.is_static and endpoint is not PACKET_ENDPOINT
            else endpoint.qos.depth,
            reliability=ReliabilityPolicy[(reliability or endpoint.qos.reliability.name).upper()],
            durability=DurabilityPolicy["TRANSIENT_LOCAL" if self.latched_depth else "VOLATILE"],
        )
        self.endpoints.advertise(node, endpoint._replace(qos=qos))

    def update_qos(self) -> None:
        """Adapt the input's and the outputs' QoS to the publishers. Call this periodically."""
        self.input.update(self.settings.input_reliability)
        self.endpoints.destroy_replaced_publishers()
        if (reliability := self.input.qos.reliability) != self._logged_reliability:
            self._logged_reliability, self._is_remedy_logged = reliability, False
            source, target = self.source_name, self.target_name
            self.node.get_logger().info(f"{source} ({reliability.name.lower()}) -> {target}")
        if self._is_silent and not self._is_remedy_logged and self.input.describe_remedy():
            self.log_warning(self._describe_silence(), with_remedy=True)

    def _on_publishers(self, publishers: list) -> None:
        if publishers:
            # A middleware that does not announce history depths reports 0.
            depths = [
                max(publisher.qos_profile.depth, 1)
                for publisher in publishers
                if is_latched(publisher)
            ]
            self.set_latched_depth(max(depths, default=0))

    def set_latched_depth(self, depth: int) -> None:
        if depth != self.latched_depth:
            self.latched_depth = depth
            self.advertise_outputs()

    def _on_sample(self, sample: ReceivedSample) -> None:
        with self.report_errors():
            delay = 0.0
            if sample.publisher_id and sample.source_time:
                statistics = self.input_statistics
                delay = statistics.estimate_delay(sample.publisher_id, sample.source_time)
            self.on_sample(sample, delay)

    def record_arrival(self) -> None:
        was_static = self.is_static
        self.statistics.record_received_message()
        if was_static and not self.is_static:
            self.advertise_outputs()

    @abc.abstractmethod
    def on_lost(self, event_count: int) -> None:
        """Handle the middleware's event for messages that were lost."""

    def report_fault(self, fault: str, count: int = 1, cause: str = "") -> None:
        if count:
            self.log_warning(
                self.statistics.record_fault(fault, count, cause), with_remedy=fault == "lost"
            )

    def log_warning(self, line: str | None, with_remedy: bool = False) -> None:
        if line:
            if with_remedy and (remedy := self.input.describe_remedy()):
                line, self._is_remedy_logged = f"{line}; {remedy}", True
            self.node.get_logger().warning(f"{self.source_name}: {line}")

    def list_errors(self) -> list[str]:
        """Describe the current conditions that are an ERROR, beside rejected messages."""
        return []

    def list_warnings(self) -> list[str]:
        """Describe the current conditions that are a WARN, beside counted faults."""
        warnings = [self._describe_silence()] if self._is_silent else []
        if (age := self._queue_age) > MAX_DELAY_SECONDS:
            warnings.append(f"the codec is {age:.1f} s behind its input")
        is_forced = self.settings.input_reliability == "reliable"
        if is_forced and (names := self.input.list_incompatible_publishers()):
            warnings.append(f"input_reliability is reliable, so nothing arrives from {names}")
        return warnings

    @property
    def _is_silent(self) -> bool:
        return self.statistics.is_idle and not self.is_silence_expected

    def _describe_silence(self) -> str:
        publisher_count = len(self.input.publishers)
        return f"nothing received for {WINDOW_SECONDS:g} s from {publisher_count} publishers"

    def count_target_subscribers(self) -> int:
        return self.endpoints.get_publisher(*self.target).count_subscribers()

    def get_diagnostic_values(self) -> dict[str, str]:
        return {
            "output": self.target_name,
            "subscribers": str(self.count_target_subscribers()),
            "input_reliability": self.input.qos.reliability.name.lower(),
            "durability": "transient_local" if self.latched_depth else "volatile",
            "device": self.codec.model.device,
            "device_reason": self.codec.model.state.reason,
            "queue_age": f"{self._queue_age:.2f}",
            **self.statistics.get_diagnostic_values(),
        }

    def get_status(self) -> DiagnosticStatus:
        errors, faults = self.list_errors(), self.statistics.get_recent_faults()
        problems = [*errors, *faults.values(), *self.list_warnings()]
        if ("lost" in faults or self._is_silent) and (remedy := self.input.describe_remedy()):
            problems.append(remedy)
        level = DiagnosticStatus.WARN if problems else DiagnosticStatus.OK
        return DiagnosticStatus(
            name=f"{self.node.get_name()}: {self.source_name}",
            level=DiagnosticStatus.ERROR if errors or "refused" in faults else level,
            message="; ".join(problems) or "ok",
            hardware_id=self.node.get_fully_qualified_name(),
            values=[
                KeyValue(key=key, value=value)
                for key, value in self.get_diagnostic_values().items()
            ],
        )

    def close(self) -> None:
        self.input.close()
        self.endpoints.close()
