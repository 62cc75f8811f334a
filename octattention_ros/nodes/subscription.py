"""The input of one topic: a subscription whose QoS follows what the publishers offer."""

import re
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, HistoryPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription, SubscriptionEventCallbacks

from octattention_ros.msg import CompressedCloud, Datagram
from octattention_ros.nodes.dds_profile import get_config_path, get_profile_variable
from octattention_ros.transport.subscription_handover import ReceivedSample, SubscriptionHandover

RELIABLE, BEST_EFFORT = ReliabilityPolicy.RELIABLE, ReliabilityPolicy.BEST_EFFORT
TRANSIENT_LOCAL, VOLATILE = DurabilityPolicy.TRANSIENT_LOCAL, DurabilityPolicy.VOLATILE
_HAS_MESSAGE_INFO = hasattr(Subscription, "CallbackType")  # Humble passes only the message
_OUSTER_NODE = re.compile(r"ouster|/os_(driver|cloud)")


class InputSubscription:
    """Thread-safe. Calls back with its lock held, so samples are delivered one at a time.

    `fixed_qos` disables following the publishers. `on_publishers` runs after each graph query,
    and so before the first sample of a new publisher.
    """

    def __init__(
        self,
        node: Node,
        message_type: type,
        topic: str,
        fixed_qos: QoSProfile | None,
        on_sample: Callable[[ReceivedSample], None],
        on_lost: Callable[[int], None],
        on_publishers: Callable[[list], None],
    ) -> None:
        self._node, self._message_type, self._topic = node, message_type, topic
        self._on_sample, self._on_lost, self._on_publishers = on_sample, on_lost, on_publishers
        self._fixed_qos, self._lock = fixed_qos, threading.RLock()
        self._handover = SubscriptionHandover(time.monotonic)
        self._current: Any = None
        self._previous: Any = None
        self._generation = 0  # of `_current`
        self._is_closed = False
        self.qos = fixed_qos or _create_qos(RELIABLE, VOLATILE)
        self.publishers: list = []  # of TopicEndpointInfo

    def update(self, reliability_setting: str) -> None:
        """Query the graph, and replace the subscription if its QoS should change."""
        with self._lock:
            self._query_publishers()
            qos = self._fixed_qos or self._select_qos(reliability_setting)
            must_replace = self._current is None or qos != self.qos
            if self._previous:
                is_connected = self._is_connected(self._previous.qos_profile)
                if not (self._handover.is_due or (must_replace and not is_connected)):
                    return
                self._node.destroy_subscription(self._previous)
                self._previous = None
                self._deliver(self._handover.finish())
            if must_replace:
                self._subscribe(qos)

    def get_publisher_name(self, publisher_id: Any) -> str:
        """Return the name of the publisher's node, or "" if it is unknown."""
        names = (
            _get_node_name(publisher)
            for publisher in self.publishers
            if _get_id(publisher) == publisher_id
        )
        return next(names, "")

    def list_publisher_names(self) -> str:
        return ", ".join(sorted(map(_get_node_name, self.publishers)))

    def list_incompatible_publishers(self) -> str:
        """Name the best-effort publishers that a reliable subscription cannot receive."""
        if self.qos.reliability != RELIABLE or not self._handover.is_due:
            return ""
        publishers = [
            publisher
            for publisher in self.publishers
            if publisher.qos_profile.reliability == BEST_EFFORT
        ]
        return ", ".join(map(_get_node_name, publishers))

    def describe_remedy(self) -> str:
        """Return one line on how to stop best-effort losses, or "" if the input is reliable."""
        if self._fixed_qos or self.qos.reliability != BEST_EFFORT or not self.publishers:
            return ""
        names = [
            _get_node_name(publisher) for publisher in self.publishers if not is_reliable(publisher)
        ]
        if not names:
            remedy = "set input_reliability to auto"
        elif self._message_type is CompressedCloud:
            remedy = "set the encoder's output_reliability to reliable"
        else:
            remedy = describe_driver_remedy(names[0])
        return f"best effort loses large messages: {remedy}"

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for subscription in filter(None, (self._previous, self._current)):
                self._node.destroy_subscription(subscription)

    def _query_publishers(self) -> None:
        resolved_topic = self._node.resolve_topic_name(self._topic)
        self.publishers = self._node.get_publishers_info_by_topic(resolved_topic)
        self._on_publishers(self.publishers)

    def _select_qos(self, reliability_setting: str) -> QoSProfile:
        """Request the most that all publishers offer: a stricter reader receives nothing."""
        reliability, durability = self.qos.reliability, self.qos.durability
        if self.publishers:
            reliability = RELIABLE if all(map(is_reliable, self.publishers)) else BEST_EFFORT
            durability = TRANSIENT_LOCAL if all(map(is_latched, self.publishers)) else VOLATILE
        if reliability_setting != "auto":
            reliability = ReliabilityPolicy[reliability_setting.upper()]
        return _create_qos(reliability, durability)

    def _is_connected(self, qos: QoSProfile) -> bool:
        return any(
            (qos.reliability == BEST_EFFORT or is_reliable(publisher))
            and (qos.durability == VOLATILE or is_latched(publisher))
            for publisher in self.publishers
        )

    def _subscribe(self, qos: QoSProfile) -> None:
        if self._current:
            self._handover.begin(self._is_connected(self.qos), qos.durability == TRANSIENT_LOCAL)
        generation = self._generation = self._generation + 1

        def on_message_with_info(message: Any, info: dict) -> None:
            self._receive(generation, message, info)

        def on_message(message: Any) -> None:
            self._receive(generation, message, {})

        def on_lost(event: Any) -> None:
            with self._lock:  # during a handover, only the subscription that delivers counts
                if generation == self._generation - self._handover.is_holding:
                    self._on_lost(event.total_count_change)

        self._previous, self.qos = self._current, qos
        self._current = self._node.create_subscription(
            self._message_type,
            self._topic,
            on_message_with_info if _HAS_MESSAGE_INFO else on_message,
            qos,
            event_callbacks=SubscriptionEventCallbacks(
                message_lost=None if self._fixed_qos else on_lost, use_default_callbacks=False
            ),
        )

    def _receive(self, generation: int, message: Any, info: dict) -> None:
        with self._lock:
            if self._is_closed:
                return
            sample = self._create_sample(message, info)
            if generation == self._generation:
                self._deliver(self._handover.add_from_new(sample))
            elif self._previous:
                self._deliver(self._handover.add_from_old(sample))

    def _create_sample(self, message: Any, info: dict) -> ReceivedSample:
        # Jazzy supplies no GID, so there a message is attributed only to a sole publisher.
        gid = info.get("publisher_gid")
        publisher_id = bytes(gid["data"]) if gid else None
        if not self._fixed_qos and publisher_id not in set(map(_get_id, self.publishers)):
            self._query_publishers()
        if publisher_id is None and len(self.publishers) == 1:
            publisher_id = _get_id(self.publishers[0])
        sequence = info.get("publication_sequence_number")
        if timestamp := info.get("source_timestamp"):
            return ReceivedSample(
                message, (timestamp, sequence), publisher_id, sequence, timestamp / 1e9
            )
        return ReceivedSample(message, _compute_content_key(message), publisher_id, sequence)

    def _deliver(self, samples: list[ReceivedSample]) -> None:
        for sample in samples:
            self._on_sample(sample)


class ChannelInput:
    """Takes the place of an `InputSubscription` if the input is not a ROS topic."""

    def __init__(self, count_senders: Callable[[], int]) -> None:
        self._count_senders = count_senders
        self.qos = _create_qos(BEST_EFFORT, VOLATILE)

    @property
    def publishers(self) -> range:
        return range(self._count_senders())

    def list_publisher_names(self) -> str:
        return f"{self._count_senders()} over Zenoh"

    def list_incompatible_publishers(self) -> str:
        return ""

    def describe_remedy(self) -> str:
        return ""

    def update(self, reliability_setting: str) -> None:
        """Do nothing: a channel has no QoS to adapt."""

    def close(self) -> None:
        """Do nothing: the pipeline closes the channel."""


def describe_driver_remedy(node_name: str) -> str:
    """Return the one change that lets the large clouds of a best-effort driver arrive."""
    if _OUSTER_NODE.search(node_name):
        return f"start {node_name} with use_system_default_qos:=true"
    # Nebula, for one, has no parameter for its QoS.
    return (
        f"make {node_name} reliable, or start both it and this node with"
        f" {get_profile_variable()}={get_config_path('large_clouds.xml')}"
    )


def is_latched(publisher: Any) -> bool:
    return publisher.qos_profile.durability == TRANSIENT_LOCAL


def is_reliable(publisher: Any) -> bool:
    return publisher.qos_profile.reliability == RELIABLE


def _get_id(publisher: Any) -> bytes:
    return bytes(publisher.endpoint_gid)


def _get_node_name(publisher: Any) -> str:
    return f"{publisher.node_namespace.rstrip('/')}/{publisher.node_name}"


def _create_qos(reliability: ReliabilityPolicy, durability: DurabilityPolicy) -> QoSProfile:
    # After a stall DDS delivers the publisher's whole history at once, and a KEEP_LAST reader
    # would overwrite part of it without any event. The node's own queue sets the bounds.
    return QoSProfile(
        history=HistoryPolicy.KEEP_ALL, reliability=reliability, durability=durability
    )


def _compute_content_key(message: Any) -> tuple[int, ...]:
    if isinstance(message, Datagram):
        return ()  # its subscription is never replaced
    stamp = message.header.stamp
    if isinstance(message, CompressedCloud):
        return stamp.sec, stamp.nanosec, message.stream_id, message.sequence
    return stamp.sec, stamp.nanosec, zlib.crc32(message.data)
