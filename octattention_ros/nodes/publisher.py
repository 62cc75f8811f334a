"""A publisher whose QoS can change while other threads publish."""

import math
import threading
import time
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile

_RETRANSMISSION_SECONDS = 2.0  # for which a replaced publisher outlives its last message


class OutputPublisher:
    """Thread-safe. After `close`, it does nothing."""

    def __init__(self, node: Node, message_type: type, topic: str, qos: QoSProfile) -> None:
        self._node, self._message_type, self._topic, self._qos = node, message_type, topic, qos
        self._lock = threading.Lock()
        self._current: Any = node.create_publisher(message_type, topic, qos)
        self._last_publish_time = -math.inf
        self._replaced: list[tuple[float, Any]] = []  # with the time of each one's last message

    def set_qos(self, qos: QoSProfile) -> None:
        with self._lock:
            if self._current and qos != self._qos:
                self._replaced.append((self._last_publish_time, self._current))
                self._current = self._node.create_publisher(self._message_type, self._topic, qos)
                self._qos, self._last_publish_time = qos, -math.inf
        self.destroy_replaced()

    def destroy_replaced(self, min_idle_seconds: float = _RETRANSMISSION_SECONDS) -> None:
        """Call this periodically."""
        if self._replaced:
            with self._lock:
                cutoff = time.monotonic() - min_idle_seconds
                for entry in [entry for entry in self._replaced if entry[0] <= cutoff]:
                    self._replaced.remove(entry)
                    self._node.destroy_publisher(entry[1])

    def publish(self, message: Any) -> None:
        with self._lock:
            if self._current:
                self._current.publish(message)
                self._last_publish_time = time.monotonic()

    def count_subscribers(self) -> int:
        with self._lock:
            return self._current.get_subscription_count() if self._current else 0

    def count_other_publishers(self) -> int:
        """Return how many publishers on the topic are not this one."""
        with self._lock:
            topic = self._node.resolve_topic_name(self._topic)
            return max(self._node.count_publishers(topic) - 1 - len(self._replaced), 0)

    def close(self) -> None:
        with self._lock:
            self._node.destroy_publisher(self._current)
            self._current = None
        self.destroy_replaced(0.0)
