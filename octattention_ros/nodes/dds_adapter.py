"""The transport adapters for DDS: complete frames or datagrams as ROS messages."""

import array
import contextlib
from collections.abc import Callable

from rclpy.node import Node
from std_msgs.msg import Header

from octattention_ros.msg import CompressedCloud, Datagram, Weights
from octattention_ros.nodes.dds_profile import MAX_DATAGRAM_BYTES
from octattention_ros.nodes.endpoints import (
    FRAME_ENDPOINT,
    PACKET_ENDPOINT,
    REPORT_ENDPOINT,
    WEIGHTS_ENDPOINT,
    EndpointRegistry,
    create_datagram_endpoint,
)
from octattention_ros.nodes.subscription import InputSubscription
from octattention_ros.transport.adapter import Delivery, FrameMessage, LinkProperties, MessageHeader
from octattention_ros.transport.channel import ChannelNames, DatagramChannel
from octattention_ros.transport.subscription_handover import ReceivedSample

_RTPS_HEADER_BYTES = 120  # as Fast DDS writes them
_NETWORK_HEADER_BYTES = 42  # UDP, IPv4 and Ethernet
# Fast DDS splits a sample into two datagrams from 48 bytes below its limit. That would exceed
# `max_bitrate` and double the packet's loss probability.
_FRAGMENTATION_MARGIN_BYTES = 64
DDS_LINK_PROPERTIES = LinkProperties(
    mtu_bytes=MAX_DATAGRAM_BYTES - _FRAGMENTATION_MARGIN_BYTES + _NETWORK_HEADER_BYTES,
    overhead_bytes=_RTPS_HEADER_BYTES + _NETWORK_HEADER_BYTES,
    control_bytes_per_second=4000,
    fragmentation_efficiency=0.85,
)
_DATA_ENDPOINTS = {"frames": FRAME_ENDPOINT, "packets": PACKET_ENDPOINT}


def from_ros_header(header: Header) -> MessageHeader:
    return MessageHeader(header.stamp.sec, header.stamp.nanosec, header.frame_id)


def to_ros_header(header: MessageHeader) -> Header:
    ros_header = Header()
    ros_header.stamp.sec, ros_header.stamp.nanosec = header.seconds, header.nanoseconds
    ros_header.frame_id = header.frame_id
    return ros_header


def to_compressed_cloud(message: FrameMessage) -> CompressedCloud:
    compressed = CompressedCloud(
        header=to_ros_header(message.header), stream_id=message.stream_id, sequence=message.sequence
    )
    compressed.frame = array.array("B", message.frame)
    return compressed


class DdsChannel(DatagramChannel):
    """A pair of `Datagram` topics in the domain of `link_node`, below `link_prefix` and `topic`."""

    def __init__(self, link_node: Node, link_prefix: str, topic: str, names: ChannelNames) -> None:
        super().__init__(self._publish, properties=DDS_LINK_PROPERTIES)
        self._link_node = link_node
        self._endpoints = EndpointRegistry(link_node, topic, contextlib.nullcontext, link_prefix)
        self._outgoing, incoming = map(create_datagram_endpoint, names)
        self._endpoints.advertise(link_node, self._outgoing)
        self._endpoints.subscribe(link_node, incoming, lambda message: self.deliver(message.data))

    def close(self) -> None:
        super().close()
        self._endpoints.close()

    def _publish(self, data: bytes) -> None:
        datagram = Datagram(data=array.array("B", data))
        self._endpoints.publish(self._link_node, self._outgoing, datagram)


class _DdsAdapter:
    """Uses the topics in the domain of `link_node` that the `transport` parameter selects."""

    properties = DDS_LINK_PROPERTIES

    def __init__(self, endpoints: EndpointRegistry, link_node: Node, transport: str) -> None:
        self._endpoints, self._link_node = endpoints, link_node
        self.data_endpoint = _DATA_ENDPOINTS[transport]
        self.is_reliable = self.data_endpoint is FRAME_ENDPOINT


class DdsSenderAdapter(_DdsAdapter):
    """Implements `SenderAdapter`. The pipeline advertises `data_endpoint`, since it sets QoS."""

    def __init__(
        self, endpoints: EndpointRegistry, node: Node, link_node: Node, transport: str
    ) -> None:
        super().__init__(endpoints, link_node, transport)
        # Complete frames are always published in the encoder's domain too, for a recorder.
        self.frame_nodes = {node, link_node} if self.is_reliable else {node}

    def send_datagram(self, data: bytes) -> None:
        datagram = Datagram(data=array.array("B", data))
        self._endpoints.publish(self._link_node, PACKET_ENDPOINT, datagram)

    def set_receive_callback(self, callback: Callable[[Delivery], None]) -> None:
        if not self.is_reliable:
            self._endpoints.subscribe(
                self._link_node, REPORT_ENDPOINT, lambda report: callback(Delivery(report.data))
            )

    def send_frame(self, message: FrameMessage) -> None:
        self._endpoints.publish(self._link_node, FRAME_ENDPOINT, to_compressed_cloud(message))

    def send_weights(self, file_bytes: bytes) -> None:
        weights = Weights(safetensors=array.array("B", file_bytes))
        for node in self.frame_nodes:
            self._endpoints.advertise(node, WEIGHTS_ENDPOINT)
            self._endpoints.publish(node, WEIGHTS_ENDPOINT, weights)

    def count_receivers(self) -> int:
        publisher = self._endpoints.get_publisher(self._link_node, self.data_endpoint)
        return publisher.count_subscribers()

    def count_copies(self) -> int:
        """DDS sends a packet to each subscriber. For frames, most subscribers are local."""
        return 1 if self.is_reliable else self.count_receivers()


class DdsReceiverAdapter(_DdsAdapter):
    """Implements `ReceiverAdapter`. The pipeline subscribes, and calls `deliver_sample`."""

    def __init__(self, endpoints: EndpointRegistry, link_node: Node, transport: str) -> None:
        super().__init__(endpoints, link_node, transport)
        if not self.is_reliable:
            endpoints.advertise(link_node, REPORT_ENDPOINT)

    def send_datagram(self, data: bytes) -> None:
        datagram = Datagram(data=array.array("B", data))
        self._endpoints.publish(self._link_node, REPORT_ENDPOINT, datagram)

    def set_receive_callback(self, callback: Callable[[Delivery], None]) -> None:
        self._receive_callback = callback

    def subscribe_weights(self, callback: Callable[[bytes], None]) -> None:
        self._endpoints.subscribe(
            self._link_node, WEIGHTS_ENDPOINT, lambda weights: callback(bytes(weights.safetensors))
        )

    def deliver_sample(
        self, sample: ReceivedSample, subscription: InputSubscription, transit_delay: float
    ) -> None:
        """Pass `sample`, which `subscription` received, to the receive callback."""
        message = sample.message
        if isinstance(message, Datagram):
            content = message.data
        else:
            header = from_ros_header(message.header)
            content = FrameMessage(header, message.stream_id, message.sequence, message.frame)
        delivery = Delivery(
            content,
            publisher_id=sample.publisher_id,
            publisher_name=subscription.get_publisher_name(sample.publisher_id),
            publisher_count=len(subscription.publishers),
            transit_delay=transit_delay,
        )
        self._receive_callback(delivery)
