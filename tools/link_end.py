"""One end of `measure_link.py`: the robot's sensor, or the operator, which logs each arrival."""

import argparse
import array
import itertools
import json
import math
import time
from pathlib import Path
from typing import Any

import rclpy
from link_report import TRANSPORTS
from link_transforms import TransformListener, publish_transforms
from octattention_ros.msg import CompressedCloud, SweepQuality
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.time import Time
from sensor_msgs.msg import PointCloud2, PointField

from octattention_ros import files, pointcloud2, simulate
from octattention_ros.cloud import Cloud
from octattention_ros.evaluation import baselines
from octattention_ros.settings import AXES


def _create_baseline_messages(
    clouds: list[Cloud], args: argparse.Namespace
) -> list[CompressedCloud]:
    """Encode `clouds` at the smallest error that fits the bit rate; `frame_id` holds that error."""
    create_codec = getattr(baselines, f"create_{args.system.split()[0].lower()}_codec")
    for error in (0.02 * 1.1**step for step in range(60)):
        frames = [create_codec(cloud.select_fields(AXES), error).encode() for cloud in clouds]
        if 8 * args.rate * max(map(len, frames)) < 0.85 * args.bitrate:
            break
    messages = [CompressedCloud(frame=array.array("B", frame)) for frame in frames]
    for message in messages:
        message.header.frame_id = str(error)
    return messages


def _start_sensor(node: Any, qos: QoSProfile, args: argparse.Namespace) -> None:
    clouds = map(Cloud, simulate.drive("velodyne_flat", 64, 2270))
    if args.clouds:
        clouds = map(files.read_cloud, files.find_cloud_files(args.clouds)[0])
    first_clouds = list(itertools.islice(clouds, 8))
    if args.system in TRANSPORTS:
        publish_transforms(node)
        messages = [
            pointcloud2.to_message(cloud, PointCloud2, PointField) for cloud in first_clouds
        ]
    else:
        messages = _create_baseline_messages(first_clouds, args)
    publisher = node.create_publisher(type(messages[0]), "/points", qos)
    message_cycle = itertools.cycle(messages + messages[-2:0:-1])

    def publish_next() -> None:
        (message := next(message_cycle)).header.stamp = node.get_clock().now().to_msg()
        publisher.publish(message)

    node.create_timer(1 / args.rate, publish_next)


def _start_operator(node: Any, qos: QoSProfile, args: argparse.Namespace) -> None:
    def log_arrival(message: Any, **values: Any) -> None:
        stamp = Time.from_msg(message.header.stamp).nanoseconds / 1e9
        print(json.dumps({"stamp": stamp, "arrival_time": time.time(), **values}), flush=True)

    def on_baseline_frame(message: CompressedCloud) -> None:
        log_arrival(message, complete=True, error=float(message.header.frame_id))

    if args.system not in TRANSPORTS:
        node.create_subscription(CompressedCloud, "/points", on_baseline_frame, qos)
        return
    listener = TransformListener(node)

    def on_cloud(message: PointCloud2) -> None:
        stamp = Time.from_msg(message.header.stamp).nanoseconds / 1e9
        log_arrival(message, points=message.width, is_in_odom=listener.can_locate_sensor(stamp))

    node.create_subscription(PointCloud2, "/points/decoded", on_cloud, qos)
    node.create_subscription(
        SweepQuality,
        "/points/decoded/quality",
        lambda message: (
            None
            if message.stale
            else log_arrival(
                message,
                complete=message.complete,
                error=math.inf if message.points_given_up else message.error,
            )
        ),
        qos,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["robot", "operator"])
    parser.add_argument("system")
    parser.add_argument("rate", type=float)
    parser.add_argument("bitrate", type=float)
    parser.add_argument("clouds", nargs="?", type=Path)
    args = parser.parse_args()
    rclpy.init()
    node = rclpy.create_node(args.side)
    reliability = ReliabilityPolicy["BEST_EFFORT" if "best effort" in args.system else "RELIABLE"]
    (_start_sensor if args.side == "robot" else _start_operator)(
        node, QoSProfile(depth=5, reliability=reliability), args
    )
    rclpy.spin(node)


if __name__ == "__main__":
    main()
