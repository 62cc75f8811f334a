"""ROS topics as a live source for the viewer: clouds, frames or packets, and TF."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import rclpy
from rclpy.exceptions import InvalidTopicNameException
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from rclpy.validate_topic_name import validate_topic_name

from octattention_ros import pointcloud2
from octattention_ros.bags.records import Topic
from octattention_ros.nodes.dds_adapter import DdsChannel, DdsReceiverAdapter
from octattention_ros.nodes.dds_profile import apply_profile
from octattention_ros.nodes.endpoints import (
    CLOUD_ENDPOINT,
    FRAME_ENDPOINT,
    PACKET_ENDPOINT,
    EndpointRegistry,
)
from octattention_ros.nodes.subscription import InputSubscription
from octattention_ros.settings import DecoderSettings
from octattention_ros.transport.channel import DESK_MESSAGE_CHANNEL
from octattention_ros.transport.message_merging import TF_TYPE
from octattention_ros.transport.subscription_handover import ReceivedSample
from octattention_ros.viewer.events import Sweep
from octattention_ros.viewer.live_source import LiveSource, define_topic

_SPIN_SECONDS, _GRAPH_QUERY_SECONDS = 0.1, 0.25
_TRANSFORM_QOS = {
    "/tf": QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT),
    "/tf_static": QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL),
}


def _subscribe_topic(node: Node, source: LiveSource, name: str) -> None:
    """Subscribe to packets, frames or clouds, according to the suffix of `name`."""
    endpoints = PACKET_ENDPOINT, FRAME_ENDPOINT, CLOUD_ENDPOINT
    endpoint = next(endpoint for endpoint in endpoints if name.endswith(endpoint.suffix))
    cloud_topic = name.removesuffix(endpoint.suffix)
    topic = name if cloud_topic in source.cloud_topics else cloud_topic
    source.cloud_topics = [*source.cloud_topics, topic]
    adapter = None
    if endpoint is not CLOUD_ENDPOINT:
        registry = EndpointRegistry(node, cloud_topic, source.report_errors)
        transport = "packets" if endpoint is PACKET_ENDPOINT else "frames"
        adapter = DdsReceiverAdapter(registry, node, transport)
        source.add_stream(topic, adapter)
    if endpoint is PACKET_ENDPOINT:
        channel = DdsChannel(node, "", cloud_topic, DESK_MESSAGE_CHANNEL)
        source.add_forwarded_messages(topic, channel)

    def on_sample(sample: ReceivedSample) -> None:
        with source.report_errors():
            if adapter:
                adapter.deliver_sample(sample, subscription, 0.0)
            else:
                source.add_sweep(_convert_cloud(topic, sample.message))

    def update_subscription() -> None:
        subscription.update("auto")
        if not subscription.publishers:
            source.add_notice(f"{name} has no publisher in domain {node.context.get_domain_id()}")

    subscription = InputSubscription(
        node,
        endpoint.message_type,
        name,
        endpoint.qos if endpoint is PACKET_ENDPOINT else None,
        on_sample,
        on_lost=lambda count: source.report_fault("lost", count),
        on_publishers=lambda _publishers: None,
    )
    subscription.update("auto")
    node.create_timer(_GRAPH_QUERY_SECONDS, update_subscription)


def _convert_cloud(topic: str, message: Any) -> Sweep:
    stamp = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
    points = pointcloud2.from_message(message).points
    return Sweep(topic, 0, stamp, message.header.frame_id, points, len(message.data))


def _subscribe_transforms(node: Node, source: LiveSource) -> None:
    try:
        from tf2_msgs.msg import TFMessage
    except ModuleNotFoundError:
        source.add_notice("TF is not shown, because the ROS package tf2_msgs is not installed")
        return
    for name, qos in _TRANSFORM_QOS.items():
        topic = define_topic(name, TF_TYPE)
        source.other_topics = [*source.other_topics, topic]
        is_latched = qos.durability == DurabilityPolicy.TRANSIENT_LOCAL
        callback = _create_raw_callback(source, topic, is_latched)
        node.create_subscription(TFMessage, name, callback, qos, raw=True)


def _create_raw_callback(source: LiveSource, topic: Topic, is_latched: bool) -> Any:
    """rclpy passes a second argument to a callback that accepts one, as a `partial` would."""
    return lambda data: source.add_message(topic, data, is_latched)


@contextlib.contextmanager
def open_ros_source(topics: Sequence[str], settings: DecoderSettings) -> Iterator[LiveSource]:
    """Subscribe to `topics` in the domain that ROS_DOMAIN_ID selects."""
    uses_link = any(name.endswith(PACKET_ENDPOINT.suffix) for name in topics)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        apply_profile(directory, False, uses_link)
        context = rclpy.Context()
        rclpy.init(args=[], context=context, signal_handler_options=SignalHandlerOptions.NO)
        stack.callback(context.try_shutdown)
        node = Node("octattention_view", context=context, start_parameter_services=False)
        stack.callback(node.destroy_node)
        executor = SingleThreadedExecutor(context=context)
        stack.callback(executor.shutdown)
        source = stack.enter_context(LiveSource(settings))
        if not uses_link:  # a link forwards TF itself
            _subscribe_transforms(node, source)
        for name in topics:
            try:
                validate_topic_name(name)
            except InvalidTopicNameException as error:
                raise ValueError(f"{name!r} is not a valid ROS topic name") from error
            _subscribe_topic(node, source, node.resolve_topic_name(name))
        executor.add_node(node)
        source.start_periodic_task(0, functools.partial(executor.spin_once, _SPIN_SECONDS))
        yield source
