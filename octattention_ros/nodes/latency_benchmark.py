"""Measures a cloud's latency through both nodes, for `octattention bench`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import rclpy
from sensor_msgs.msg import PointCloud2, PointField

from octattention_ros import files, pointcloud2
from octattention_ros.nodes.demo import SweepCollector
from octattention_ros.nodes.processes import initialise_interruptible_ros, isolate_ros_domain

_REPETITION_COUNT = 20


def main() -> None:
    """Print a JSON list of seconds. The arguments are a cloud file and JSON encoder parameters."""
    message = pointcloud2.to_message(files.read_cloud(Path(sys.argv[1])), PointCloud2, PointField)
    isolate_ros_domain()
    initialise_interruptible_ros()
    with contextlib.ExitStack() as stack:
        stack.callback(rclpy.shutdown)
        collector = SweepCollector(stack, ["/points/decoded"], subprocess.DEVNULL)
        publisher = collector.node.create_publisher(PointCloud2, "/points", 10)
        collector.start_nodes(json.loads(sys.argv[2]))
        collector.wait_until(publisher.get_subscription_count)
        latencies = []
        for _ in range(1 + _REPETITION_COUNT):
            message.header.stamp = collector.node.get_clock().now().to_msg()
            publisher.publish(message)
            ((_, latency_ms),) = collector.wait_until(collector.pop_complete_sweep)
            latencies.append(latency_ms / 1000)
    print(json.dumps(latencies[1:]))


if __name__ == "__main__":
    main()
