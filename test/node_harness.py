"""Runs the installed nodes as processes, with a probe node that communicates with them."""

import contextlib
import itertools
import time

import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from forked_nodes import ForkedNode
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile
from sensor_msgs.msg import PointCloud2, PointField

from octattention_ros import pointcloud2
from octattention_ros.cloud import Cloud
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.nodes.processes import (
    create_node_command,
    isolate_ros_domain,
    run_node_process,
)
from octattention_ros.nodes.topic_pipeline import get_status_values

_DEFAULT_QOS = {"depth": 50}
_stamps = itertools.count(10**9, -1)  # decreasing, since nothing may order by stamp


def create_cloud_message(points, **cloud_attributes):
    message = pointcloud2.to_message(Cloud(points, **cloud_attributes), PointCloud2, PointField)
    message.header.frame_id, message.header.stamp.sec = "lidar", next(_stamps)
    return message


def assert_same_cloud(sent, received, max_error=0.02):
    for name in set(PointCloud2.get_fields_and_field_types()) - {"data"}:
        assert getattr(received, name) == getattr(sent, name)
    return verify_reconstruction(
        *(pointcloud2.from_message(message).points for message in (sent, received)), max_error
    )


class NodeHarness(contextlib.ExitStack):
    forks_nodes = True  # False starts each node in a new interpreter, with its own warm-up

    def __init__(self, directory):
        super().__init__()
        isolate_ros_domain()
        rclpy.init()
        self.callback(rclpy.shutdown)
        self.node, self.directory, self.statuses = rclpy.create_node("probe"), directory, {}
        self.roles = set()
        self.callback(self.node.destroy_node)
        self.node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)

    def _on_diagnostics(self, report):
        self.statuses |= {status.name: status for status in report.status}

    def start_node(self, role, options=(), **parameters):
        self.roles.add(role)
        log = self.enter_context((log_path := self.directory / f"{role}.log").open("w"))
        if self.forks_nodes:
            command = [*create_node_command(f"{role}_node", parameters), *options]
            process = self.enter_context(ForkedNode(command, log_path))
        else:
            process = self.enter_context(run_node_process(f"{role}_node", parameters, options, log))
        self.wait_until(lambda: "ready" in self.read_log(role) or process.poll() is not None, 300)
        assert "Traceback" not in self.read_log(role), self.read_log(role)
        return process

    def read_log(self, role):
        return (self.directory / f"{role}.log").read_text()

    def wait_until(self, condition, timeout_seconds=60):
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            if time.monotonic() > deadline:
                logs = "\n".join(path.read_text() for path in self.directory.glob("*.log"))
                pytest.fail(
                    f"condition not met within {timeout_seconds} s\n{logs}\n{self.statuses}"
                )
            rclpy.spin_once(self.node, timeout_sec=0.02)
        return result

    def wait_for_discovery(self):
        """Wait 0.7 s, since the two ends of a match discover it at different times."""
        deadline = time.monotonic() + 0.7
        self.wait_until(lambda: time.monotonic() > deadline)

    def collect_messages(self, topic, message_type=PointCloud2, **qos):
        received = []
        self.node.create_subscription(
            message_type, topic, received.append, QoSProfile(**_DEFAULT_QOS | qos)
        )
        return received

    def create_publisher(self, topic, message_type=PointCloud2, **qos):
        publisher = self.node.create_publisher(
            message_type, topic, QoSProfile(**_DEFAULT_QOS | qos)
        )
        self.wait_until(publisher.get_subscription_count)
        self.wait_until(
            lambda: self._has_discovered_subscribers(topic.removesuffix("/octattention"))
        )
        self.wait_for_discovery()
        return publisher

    def _has_discovered_subscribers(self, topic):
        """Whether each node that carries `topic` has a subscriber on its output."""
        names = {"encoder": topic, "decoder": f"{topic}/octattention"}
        statuses = [self.statuses.get(f"{role}_node: {names[role]}") for role in self.roles]
        return all(
            status and get_status_values(status)["subscribers"] != "0" for status in statuses
        )

    def publish_and_receive(self, publisher, message, received):
        publisher.publish(message)
        self.wait_until(lambda: received)
        return received.pop(0)

    def wait_for_status(self, name, predicate):
        """Return (status, values) of status `name` once `predicate(message, values)` is true."""

        def get_matching_status():
            status = self.statuses.get(name)
            values = status and get_status_values(status)
            return status and predicate(status.message, values) and (status, values)

        return self.wait_until(get_matching_status)

    def set_parameter(self, role, name, value):
        client = self.node.create_client(SetParameters, f"/{role}_node/set_parameters")
        self.wait_until(client.service_is_ready)
        parameter = Parameter(name, value=value).to_parameter_msg()
        response = client.call_async(SetParameters.Request(parameters=[parameter]))
        self.wait_until(response.done)
        return response.result().results[0]
