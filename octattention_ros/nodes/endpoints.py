"""The ROS topics that derive from one cloud topic, with their publishers and subscriptions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import PointCloud2

from octattention_ros.msg import CompressedCloud, Datagram, SweepQuality, Weights
from octattention_ros.nodes.publisher import OutputPublisher
from octattention_ros.transport.channel import ROBOT_CLOUD_CHANNEL


class TopicEndpoint(NamedTuple):
    message_type: type
    suffix: str  # appended to the name of the cloud topic
    qos: QoSProfile = QoSProfile(depth=20)  # messages that DDS keeps for a slow reader


def create_datagram_endpoint(name: str) -> TopicEndpoint:
    qos = QoSProfile(depth=500, reliability=ReliabilityPolicy.BEST_EFFORT)
    return TopicEndpoint(Datagram, f"/octattention/{name}", qos)


_LATCHED_QOS = QoSProfile(depth=8, durability=DurabilityPolicy.TRANSIENT_LOCAL)
CLOUD_ENDPOINT = TopicEndpoint(PointCloud2, "")
FRAME_ENDPOINT = TopicEndpoint(CompressedCloud, "/octattention")
PACKET_ENDPOINT, REPORT_ENDPOINT = map(create_datagram_endpoint, ROBOT_CLOUD_CHANNEL)
WEIGHTS_ENDPOINT = TopicEndpoint(Weights, "/octattention/weights", _LATCHED_QOS)
DECODED_ENDPOINT = TopicEndpoint(PointCloud2, "/decoded")
QUALITY_ENDPOINT = TopicEndpoint(SweepQuality, "/decoded/quality")


class EndpointRegistry:
    """The publishers and fixed-QoS subscriptions of one cloud topic, by node and endpoint.

    `link_prefix` is the namespace of the endpoints that carry datagrams.
    Subscription callbacks run inside the context that `report_errors` returns.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        report_errors: Callable[[], AbstractContextManager[None]],
        link_prefix: str = "",
    ) -> None:
        # Remapped before a suffix is added, so that remapping a cloud topic moves them all.
        self._topic, self._remapped_topic = topic, node.resolve_topic_name(topic)
        self._report_errors, self._link_prefix = report_errors, link_prefix
        self._publishers: dict[tuple[Node, str], OutputPublisher] = {}
        self._subscriptions: dict[tuple[Node, str], Any] = {}

    def get_topic_name(self, endpoint: TopicEndpoint) -> str:
        """Return the name to pass to rclpy, which then resolves it."""
        prefix = self._link_prefix if endpoint.message_type is Datagram else ""
        return prefix + self._remapped_topic + endpoint.suffix if endpoint.suffix else self._topic

    def resolve_topic_name(self, node: Node, endpoint: TopicEndpoint) -> str:
        return node.resolve_topic_name(self.get_topic_name(endpoint))

    def advertise(self, node: Node, endpoint: TopicEndpoint) -> None:
        """Create the publisher, or replace it if `endpoint.qos` has changed."""
        if publisher := self._publishers.get((node, endpoint.suffix)):
            publisher.set_qos(endpoint.qos)
        else:
            topic = self.get_topic_name(endpoint)
            publisher = OutputPublisher(node, endpoint.message_type, topic, endpoint.qos)
            # A new dictionary, since another thread may be iterating over the old one.
            self._publishers = self._publishers | {(node, endpoint.suffix): publisher}

    def publish(self, node: Node, endpoint: TopicEndpoint, message: Any) -> None:
        if publisher := self._publishers.get((node, endpoint.suffix)):
            publisher.publish(message)

    def get_publisher(self, node: Node, endpoint: TopicEndpoint) -> OutputPublisher:
        return self._publishers[node, endpoint.suffix]

    def count_subscribers(self) -> int:
        """Return the total over all publishers."""
        return sum(publisher.count_subscribers() for publisher in self._publishers.values())

    def subscribe(
        self, node: Node, endpoint: TopicEndpoint, callback: Callable[[Any], None]
    ) -> None:
        """Create a subscription, replacing any earlier one of `node` to `endpoint`."""

        def on_message(message: Any) -> None:
            with self._report_errors():
                callback(message)

        if previous := self._subscriptions.get((node, endpoint.suffix)):
            node.destroy_subscription(previous)
        self._subscriptions[node, endpoint.suffix] = node.create_subscription(
            endpoint.message_type, self.get_topic_name(endpoint), on_message, endpoint.qos
        )

    def destroy_replaced_publishers(self) -> None:
        for publisher in self._publishers.values():
            publisher.destroy_replaced()

    def close(self) -> None:
        for (node, _), subscription in self._subscriptions.items():
            node.destroy_subscription(subscription)
        for publisher in self._publishers.values():
            publisher.close()
