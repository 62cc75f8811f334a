"""The robot's TF in `measure_link.py`, and the operator's check of what is forwarded."""

import math
from collections import deque
from typing import Any

import numpy as np
from geometry_msgs.msg import TransformStamped
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.time import Time

try:
    from tf2_msgs.msg import TFMessage
except ModuleNotFoundError:  # the ROS wheels lack it, so a message is then a single transform
    TFMessage = None

_MESSAGE_TYPE = TFMessage or TransformStamped
_LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_ODOMETRY_RATE, _MOUNT_OFFSET_METRES, _TOLERANCE_METRES = 50, 0.8, 0.02


def _compute_position(seconds: float) -> float:
    """Return the robot's true x in `odom`. Its speed is up to 2 m/s."""
    return 10 * math.sin(seconds / 5)


def _create_message(parent: str, child: str, x: float, stamp: Time) -> Any:
    transform = TransformStamped(child_frame_id=child)
    transform.header.frame_id, transform.header.stamp = parent, stamp.to_msg()
    transform.transform.translation.x = x
    return TFMessage(transforms=[transform]) if TFMessage else transform


def publish_transforms(node: Any) -> None:
    mount = _create_message("base_link", "lidar", _MOUNT_OFFSET_METRES, Time())
    node.create_publisher(_MESSAGE_TYPE, "/tf_static", _LATCHED_QOS).publish(mount)
    publisher = node.create_publisher(_MESSAGE_TYPE, "/tf", 100)

    def publish_odometry() -> None:
        now = node.get_clock().now()
        x = _compute_position(now.nanoseconds / 1e9)
        publisher.publish(_create_message("odom", "base_link", x, now))

    node.create_timer(1 / _ODOMETRY_RATE, publish_odometry)


class TransformListener:
    """Interpolates between the received transforms and never extrapolates, as tf2 does."""

    def __init__(self, node: Any) -> None:
        self._mount_offset = math.nan
        self._positions: deque[tuple[float, float]] = deque(maxlen=100)  # (stamp, x)
        node.create_subscription(_MESSAGE_TYPE, "/tf_static", self._on_message, _LATCHED_QOS)
        node.create_subscription(_MESSAGE_TYPE, "/tf", self._on_message, 100)

    def can_locate_sensor(self, stamp: float) -> bool:
        """Whether the transforms received so far give the sensor's true position in `odom`."""
        if not self._positions:
            return False
        stamps, positions = np.transpose(self._positions)
        x = np.interp(stamp, stamps, positions, math.nan, math.nan) + self._mount_offset
        return bool(abs(x - _compute_position(stamp) - _MOUNT_OFFSET_METRES) < _TOLERANCE_METRES)

    def _on_message(self, message: Any) -> None:
        for transform in message.transforms if TFMessage else [message]:
            x = transform.transform.translation.x
            if transform.child_frame_id == "lidar":
                self._mount_offset = x
            else:
                self._positions.append((Time.from_msg(transform.header.stamp).nanoseconds / 1e9, x))
