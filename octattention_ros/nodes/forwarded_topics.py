"""The ROS ends of forwarding: subscriptions on the robot, and publishers at the desk."""

import importlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from ament_index_python import has_resource
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.serialization import deserialize_message

from octattention_ros.nodes.subscription import (
    BEST_EFFORT,
    RELIABLE,
    TRANSIENT_LOCAL,
    VOLATILE,
    is_latched,
    is_reliable,
)
from octattention_ros.transport.forwarding import DIAGNOSTICS_TOPIC, ForwardedMessage

_TYPE_PATTERN = re.compile(r"([a-z][a-z0-9_]*)/msg/([A-Z][A-Za-z0-9]*)")
_QUEUE_DEPTH = 100  # as tf2 uses


def import_message_type(type_name: str) -> type:
    """Return the class of `type_name`. Only interface packages are imported."""
    match = _TYPE_PATTERN.fullmatch(type_name)
    if match and has_resource("rosidl_interfaces", match[1]):
        module = importlib.import_module(f"{match[1]}.msg")
        if message_type := getattr(module, match[2], None):
            return message_type
    raise ValueError(f"the message type {type_name!r} is not installed")


def _log_failure(node: Node, topic: str, error: Exception) -> None:
    node.get_logger().warning(f"{topic} is not forwarded: {error}", throttle_duration_sec=5.0)


class _PolledGroup(ReentrantCallbackGroup):
    """Keeps its subscriptions from the executor, which takes one message for each wake-up.

    TF at hundreds of hertz would otherwise cost much CPU time, and queue up under load.
    """

    def can_execute(self, entity: Any) -> Any:
        return False


class ForwardingSubscriptions:
    """Subscribes with the type and the QoS of each topic's publishers, once there are any."""

    def __init__(self, node: Node, on_message: Callable[[ForwardedMessage], None]) -> None:
        self._node, self._on_message = node, on_message
        self._subscriptions: dict[str, tuple[tuple, Any]] = {}  # with their type and QoS
        self._callback_group = _PolledGroup()

    def update(self, topics: Iterable[str]) -> None:
        """Query the graph. Call this periodically."""
        names = set(map(self._node.resolve_topic_name, topics))
        for name in self._subscriptions.keys() - names:
            self._node.destroy_subscription(self._subscriptions.pop(name)[1])
        for name in names:
            if publishers := self._node.get_publishers_info_by_topic(name):
                try:
                    self._subscribe(name, publishers)
                except ValueError as error:
                    _log_failure(self._node, name, error)

    def poll(self) -> None:
        """Pass on the messages that have arrived. Call this periodically."""
        for _, subscription in self._subscriptions.values():
            for _ in range(_QUEUE_DEPTH):
                with subscription.handle:
                    entry = subscription.handle.take_message(subscription.msg_type, True)
                if not entry:
                    break
                subscription.callback(entry[0])

    def reset(self) -> None:
        """Subscribe again at the next `update`, which repeats the latched messages."""
        self.update(())

    def _subscribe(self, topic: str, publishers: list) -> None:
        type_name = publishers[0].topic_type
        reliability = RELIABLE if all(map(is_reliable, publishers)) else BEST_EFFORT
        durability = TRANSIENT_LOCAL if all(map(is_latched, publishers)) else VOLATILE
        key = type_name, reliability, durability
        old_key, old_subscription = self._subscriptions.get(topic, (None, None))
        if key == old_key:
            return

        def on_data(data: bytes) -> None:
            message = ForwardedMessage(topic, type_name, durability == TRANSIENT_LOCAL, data)
            try:
                self._on_message(message)
            except ValueError as error:
                _log_failure(self._node, topic, error)

        qos = QoSProfile(depth=_QUEUE_DEPTH, reliability=reliability, durability=durability)
        message_type = import_message_type(type_name)
        subscription = self._node.create_subscription(
            message_type, topic, on_data, qos, callback_group=self._callback_group, raw=True
        )
        self._subscriptions[topic] = key, subscription
        if old_subscription:
            self._node.destroy_subscription(old_subscription)


class ForwardingPublishers:
    """Publishes one robot's messages below `prefix`. Not thread-safe."""

    def __init__(self, node: Node, prefix: str) -> None:
        self._node, self._prefix = node, prefix
        self._publishers: dict[str, tuple[tuple, Any]] = {}  # with their type and durability

    def publish(self, message: ForwardedMessage, allowed_topics: Iterable[str]) -> None:
        """Publish `message` if it is diagnostics or in `allowed_topics`: a sender has no say."""
        if message.topic not in {
            DIAGNOSTICS_TOPIC,
            *map(self._node.resolve_topic_name, allowed_topics),
        }:
            reason = ValueError("the decoder's forward_topics does not list it")
            _log_failure(self._node, repr(message.topic), reason)
            return
        try:
            message_type = import_message_type(message.type_name)
            ros_message = deserialize_message(message.data, message_type)
            self._advertise(message, message_type).publish(ros_message)
        except (ValueError, RuntimeError) as error:
            _log_failure(self._node, message.topic, error)

    def close(self) -> None:
        while self._publishers:
            self._node.destroy_publisher(self._publishers.popitem()[1][1])

    def _advertise(self, message: ForwardedMessage, message_type: type) -> Any:
        key, topic = (message.type_name, message.is_latched), message.topic
        if topic in self._publishers and self._publishers[topic][0] != key:
            self._node.destroy_publisher(self._publishers.pop(topic)[1])
        if topic not in self._publishers:
            latched_qos = QoSProfile(depth=1, durability=TRANSIENT_LOCAL)
            qos = latched_qos if message.is_latched else QoSProfile(depth=_QUEUE_DEPTH)
            publisher = self._node.create_publisher(message_type, self._prefix + topic, qos)
            self._publishers[topic] = key, publisher
        return self._publishers[topic][1]
