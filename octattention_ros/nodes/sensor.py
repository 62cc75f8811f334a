"""A simulated LiDAR driver: publishes simulated sweeps or a directory of files on `points`."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from sensor_msgs.msg import PointCloud2, PointField

from octattention_ros import files, pointcloud2, simulate
from octattention_ros.cloud import Cloud
from octattention_ros.settings import is_number, require_choice, require_value


class SensorNode(Node):
    def __init__(self) -> None:
        super().__init__("sensor_node")
        descriptor = ParameterDescriptor(read_only=True, dynamic_typing=True)
        defaults = {"folder": "", "driver": "ouster", "rate": 10.0, "listeners": 1}
        values = (self.declare_parameter(*entry, descriptor).value for entry in defaults.items())
        directory, driver, rate, self._min_subscriber_count = values
        require_value(
            is_number(self._min_subscriber_count, int),
            "listeners",
            "an integer",
            self._min_subscriber_count,
        )
        require_choice("driver", tuple(simulate.DRIVERS), driver)
        require_value(
            is_number(rate) and rate > 0, "rate", "a positive number of sweeps per second", rate
        )
        self._clouds: Iterator[Cloud] = map(Cloud, simulate.drive(driver))
        if directory:
            paths = itertools.chain(*files.find_cloud_files(Path(str(directory))))
            self._clouds = map(files.read_cloud, itertools.cycle(paths))
        self._next_cloud = next(self._clouds)
        self._publisher = self.create_publisher(PointCloud2, "points", 10)
        self.create_timer(1 / rate, self._publish_cloud)

    def _publish_cloud(self) -> None:
        # Wait for the subscribers, so that they receive the first sweep.
        if self._publisher.get_subscription_count() >= self._min_subscriber_count:
            message = pointcloud2.to_message(self._next_cloud, PointCloud2, PointField)
            message.header.frame_id = "lidar"
            message.header.stamp = self.get_clock().now().to_msg()
            self._publisher.publish(message)
            self._next_cloud = next(self._clouds)
