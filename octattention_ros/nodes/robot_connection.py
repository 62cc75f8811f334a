"""The decoder's exchange of messages with one robot: forwarded topics and remote settings."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.node import Node

from octattention_ros.nodes.forwarded_topics import ForwardingPublishers
from octattention_ros.transport.channel import DatagramChannel
from octattention_ros.transport.forwarding import (
    DIAGNOSTICS_TOPIC,
    ForwardedMessage,
    MessageReceiver,
)

_MAX_QUEUED_COUNT = 1024


class RobotConnection:
    """Call the methods on the thread of the node's executor."""

    def __init__(
        self,
        node: Node,
        robot_id: str,
        channel: DatagramChannel,
        get_stream_id: Callable[[], int | None],
    ) -> None:
        self._node, self._robot_id, self._channel = node, robot_id, channel
        self._queue: deque[ForwardedMessage] = deque(maxlen=_MAX_QUEUED_COUNT)
        self.receiver = MessageReceiver(channel, get_stream_id, self._queue.append, time.monotonic)
        self._publishers = ForwardingPublishers(node, f"/{robot_id}" if robot_id else "")
        self._logged_refusal = ""

    def describe_refusal(self) -> str:
        reason = self.receiver.refusal
        return reason and f"{self._robot_id or 'the robot'} refuses remote_settings: {reason}"

    def poll(self, settings: Any) -> None:
        self.receiver.poll()
        messages = [self._queue.popleft() for _ in range(len(self._queue))]
        if messages and not self._would_loop():
            for message in messages:
                self._publishers.publish(message, settings.forward_topics)
        if (refusal := self.describe_refusal()) != self._logged_refusal:
            self._logged_refusal = refusal
            if refusal:
                self._node.get_logger().error(refusal)

    def close(self) -> None:
        self._channel.close()
        self._publishers.close()

    def _would_loop(self) -> bool:
        """Whether the encoder is in this node's ROS domain, and so would forward the copies."""
        return not self._robot_id and any(
            bytes(publisher.endpoint_gid) == self.receiver.status.publisher_id
            for publisher in self._node.get_publishers_info_by_topic(DIAGNOSTICS_TOPIC)
        )
