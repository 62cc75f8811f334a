"""Publishes clouds through the encoder and decoder processes, and verifies every one."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.time import Time
from sensor_msgs.msg import PointCloud2, PointField

from octattention_ros import files, pointcloud2, simulate
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.evaluation.reconstruction_plot import plot_reconstruction
from octattention_ros.msg import CompressedCloud
from octattention_ros.nodes.processes import (
    initialise_interruptible_ros,
    isolate_ros_domain,
    run_node_process,
)
from octattention_ros.nodes.topic_pipeline import get_status_values
from octattention_ros.settings import DecoderSettings, EncoderSettings

_MESSAGE_TYPES = {
    "/points/octattention": CompressedCloud,
    "/points/decoded": PointCloud2,
}
_SIMULATED_SWEEP_COUNT = 10
_STARTUP_TIMEOUT_SECONDS = 600  # the first start compiles the kernels
_CLOUD_TIMEOUT_SECONDS = 60
_ROW_FORMAT = "{:>5}{:>10}{:>12}{:>13}{:>12}{:>16}{:>12}"


class SweepCollector:
    """Collects each sweep's messages on some topics, which share a stamp."""

    def __init__(self, stack: contextlib.ExitStack, topics: list[str], log: Any = None) -> None:
        self._stack, self._topics, self._log = stack, topics, log
        self.node = rclpy.create_node("demo")
        self.processes: list[subprocess.Popen] = []
        self._messages_by_stamp: dict[int, dict[str, Any]] = defaultdict(dict)
        self.subscriber_counts: Counter[str | None] = Counter()  # by output topic
        self.node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)
        for topic in topics:
            self.node.create_subscription(
                _MESSAGE_TYPES[topic], topic, partial(self._on_message, topic), 20
            )

    def _start_node(self, executable: str, parameters: dict[str, Any]) -> None:
        process = run_node_process(executable, parameters, log=self._log)
        self.processes.append(self._stack.enter_context(process))

    def start_nodes(self, encoder_parameters: dict[str, Any]) -> None:
        """Start both nodes, and wait until they have discovered each other and this node."""
        decoder_names = DecoderSettings.get_field_names()
        self._start_node(
            "decoder_node",
            {name: value for name, value in encoder_parameters.items() if name in decoder_names},
        )
        self.wait_until(lambda: self.subscriber_counts["/points/decoded"] >= 1)
        self._start_node("encoder_node", encoder_parameters)
        expected_count = 1 + ("/points/octattention" in self._topics)
        self.wait_until(lambda: self.subscriber_counts["/points/octattention"] >= expected_count)

    def _on_diagnostics(self, report: DiagnosticArray) -> None:
        for values in map(get_status_values, report.status):
            self.subscriber_counts[values.get("output")] = int(values.get("subscribers", 0))

    def _on_message(self, topic: str, message: Any) -> None:
        stamp = Time.from_msg(message.header.stamp).nanoseconds
        self._messages_by_stamp[stamp][topic] = (
            message,
            (self.node.get_clock().now().nanoseconds - stamp) / 1e6,
        )

    def wait_until(
        self, condition: Callable[[], Any], timeout_seconds: float = _STARTUP_TIMEOUT_SECONDS
    ) -> Any:
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            if any(process.poll() is not None for process in self.processes):
                raise ValueError("a node has exited")
            if time.monotonic() > deadline:
                raise ValueError(f"no output from the nodes within {timeout_seconds:g} s")
            rclpy.spin_once(self.node, timeout_sec=0.1)
        return result

    def pop_complete_sweep(self) -> list[tuple[Any, float]] | None:
        """Return (message, latency in ms) per topic for the first sweep that all topics have."""
        for stamp, messages in self._messages_by_stamp.items():
            if len(messages) == len(self._topics):
                del self._messages_by_stamp[stamp]
                return [messages[topic] for topic in self._topics]
        return None


def verify_message(sent: PointCloud2, received: PointCloud2, max_error: float) -> float:
    """Return the largest point error. Raise ValueError if anything else differs."""
    for name in PointCloud2.get_fields_and_field_types():
        if name != "data" and getattr(received, name) != getattr(sent, name):
            raise ValueError(f"{name} is {getattr(received, name)}, expected {getattr(sent, name)}")
    original, decoded = (pointcloud2.from_message(message).points for message in (sent, received))
    return verify_reconstruction(original, decoded, max_error)


def _load_clouds(directory: Path | None) -> Iterator[Cloud]:
    if directory:
        return map(files.read_cloud, itertools.chain(*files.find_cloud_files(directory)))
    return map(Cloud, itertools.islice(simulate.drive("ouster"), _SIMULATED_SWEEP_COUNT))


def _run_demo(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    max_error = EncoderSettings(max_error=args.max_error).max_error
    clouds = _load_clouds(args.directory)
    files.check_writable(args.picture, overwrite=True)
    collector = SweepCollector(stack, list(_MESSAGE_TYPES))
    publisher = collector.node.create_publisher(PointCloud2, "/points", 10)
    print(
        "Starting the nodes. The first start compiles the codec, which takes a while.", flush=True
    )
    collector.start_nodes({"max_error": max_error})
    collector.wait_until(publisher.get_subscription_count)

    titles = "sweep", "points", "raw bytes", "frame bytes", "bits/point", "worst error mm"
    print(_ROW_FORMAT.format(*titles, "latency ms"))
    # One cloud at a time, so a slow machine skips none and a missing one cannot go unnoticed.
    for cloud_number, cloud in enumerate(clouds, 1):
        sent = pointcloud2.to_message(cloud, PointCloud2, PointField)
        sent.header.frame_id, sent.header.stamp = "lidar", collector.node.get_clock().now().to_msg()
        publisher.publish(sent)
        try:
            outputs = collector.wait_until(collector.pop_complete_sweep, _CLOUD_TIMEOUT_SECONDS)
            (compressed, _), (received, latency) = outputs
            error = verify_message(sent, received, max_error)
        except ValueError as failure:
            raise ValueError(f"cloud {cloud_number}: {failure}") from failure
        original, decoded = (
            pointcloud2.from_message(message).points for message in (sent, received)
        )
        frame_size, point_count = len(compressed.frame), count_valid_points(original)
        row = (
            point_count,
            len(sent.data),
            frame_size,
            f"{8 * frame_size / max(point_count, 1):.2f}",
            f"{1e3 * error:.1f}",
        )
        print(_ROW_FORMAT.format(cloud_number, *row, f"{latency:.0f}"), flush=True)
    stack.close()
    with files.open_atomic_output(args.picture, overwrite=True) as file:
        plot_reconstruction(file, original, decoded, len(sent.data), frame_size, max_error)
    print(f"All {cloud_number} clouds were checked.")
    print(f"Every point came back within {max_error:g} m, in order, with all its fields exact.")
    print(f"The last sweep, before and after: {args.picture}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="run demo", description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="cloud files (default: simulated)")
    parser.add_argument("--max-error", type=float, default=EncoderSettings.max_error)
    parser.add_argument(
        "--picture", type=Path, default=Path("demo.png"), help="the plot file to overwrite"
    )
    args = parser.parse_args()
    isolate_ros_domain()
    initialise_interruptible_ros()
    try:
        with contextlib.ExitStack() as stack:
            _run_demo(args, stack)
    except ValueError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
