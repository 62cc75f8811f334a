"""Nodes with a robot_id over Zenoh, forwarded TF, remote settings and per-topic settings."""

import dataclasses

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import TransformStamped
from link_support import find_free_address
from node_harness import create_cloud_message
from octattention_ros.msg import CompressedCloud
from rclpy.qos import DurabilityPolicy, QoSProfile
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import PointCloud2
from support import create_sweep

from octattention_ros import codec, pointcloud2
from octattention_ros.cloud import extract_coordinates
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.nodes.parameter_descriptors import create_descriptor
from octattention_ros.nodes.parameters import parse_parameter_value
from octattention_ros.transport.certificates import create_certificates
from octattention_ros.transport.channel import ROBOT_CLOUD_CHANNEL
from octattention_ros.transport.settings import (
    NodeEncoderSettings,
    ReceiverSettings,
    SenderSettings,
)
from octattention_ros.transport.streaming import CloudSender
from octattention_ros.transport.zenoh_link import ZenohLink
from octattention_ros.transport.zenoh_settings import ZenohSettings

LATCHED = {"durability": DurabilityPolicy.TRANSIENT_LOCAL}


def create_transform(parent, child, x, yaw):
    """The ROS wheels lack tf2_msgs, so test_forwarding.py covers TFMessage."""
    message = TransformStamped(child_frame_id=child)
    message.header.frame_id, message.transform.translation.x = parent, x
    rotation = message.transform.rotation
    rotation.z, rotation.w = float(np.sin(yaw / 2)), float(np.cos(yaw / 2))
    return message


def transform_to_odom(cloud, transforms):
    xyz = extract_coordinates(pointcloud2.from_message(cloud).points.reshape(-1)).T
    frame_id, by_child = (
        cloud.header.frame_id,
        {entry.child_frame_id: entry for entry in transforms},
    )
    while frame_id != "odom":
        transform, frame_id = by_child[frame_id].transform, by_child[frame_id].header.frame_id
        rotation = Rotation.from_quat([getattr(transform.rotation, axis) for axis in "xyzw"])
        xyz = rotation.apply(xyz) + [getattr(transform.translation, axis) for axis in "xyz"]
    return xyz


def test_desk_receives_a_fleet_with_transforms_and_requests_settings(harness, tmp_path):
    robot_keys, desk_keys = create_certificates(tmp_path, {"robot": [], "desk": ["127.0.0.1"]})
    address = find_free_address()
    robot_link = {"zenoh_connect": address, "zenoh_certificates": str(robot_keys)}
    mount = create_transform("base", "lidar", 1.0, 0.0)
    qos = QoSProfile(depth=1, **LATCHED)
    harness.node.create_publisher(TransformStamped, "/tf_static", qos).publish(mount)
    harness.start_node(
        "encoder",
        transport="packets",
        max_bitrate=8e6,
        robot_id="a",
        topics="/points,/rear",
        fields="x,y,z,reflectivity,tag",
        topic_settings="/rear:max_error=0.1",
        remote_limits="max_error=0.01..0.3",
        forward_topics="/tf,/tf_static,/unlisted",
        **robot_link,
    )
    harness.start_node(
        "decoder",
        transport="packets",
        robot_id="a,b",
        zenoh_listen=address,
        zenoh_certificates=str(desk_keys),
    )
    clouds = {name: harness.collect_messages(f"/{name}/points/decoded") for name in "ab"}
    poses = harness.collect_messages("/a/tf", TransformStamped)
    diagnostics = harness.collect_messages("/a/diagnostics", DiagnosticArray)
    frames = {
        topic: harness.collect_messages(f"{topic}/octattention", CompressedCloud)
        for topic in ("/points", "/rear")
    }
    publishers = {topic: harness.node.create_publisher(PointCloud2, topic, 10) for topic in frames}
    pose_publishers = [
        harness.node.create_publisher(TransformStamped, topic, 10) for topic in ("/tf", "/unlisted")
    ]
    pose = create_transform("odom", "base", 5.0, np.pi / 2)
    harness.node.create_timer(0.1, lambda: [entry.publish(pose) for entry in pose_publishers])
    harness.wait_until(lambda: diagnostics)
    assert diagnostics[0].status[0].name == "encoder_node: /points"
    harness.wait_for_discovery()

    sent = create_cloud_message(create_sweep("ouster"))
    received = harness.publish_and_receive(publishers["/points"], sent, clouds["a"])
    with ZenohLink(ZenohSettings(**robot_link), "robot") as link:
        channel = link.open_channel("b", "/points", ROBOT_CLOUD_CHANNEL)
        harness.wait_until(channel.count_receivers)
        points = create_sweep("velodyne_flat", seed=5)
        with CloudSender(channel, 8e6) as sender:
            assert sender.send_sweep(points)
    (cloud,) = map(pointcloud2.from_message, harness.wait_until(lambda: clouds["b"]))
    verify_reconstruction(points.reshape(-1), cloud.points.reshape(-1), 0.02)
    assert not clouds["a"]

    mounts = harness.collect_messages("/a/tf_static", TransformStamped, **LATCHED)
    harness.wait_until(lambda: mounts and poses)
    x, y, z = extract_coordinates(pointcloud2.from_message(sent).points.reshape(-1))
    errors = transform_to_odom(received, mounts + poses) - np.column_stack([5 - y, x + 1, z])
    assert np.nanmax(np.linalg.norm(errors, axis=1)) <= 0.02001
    harness.wait_until(lambda: "'/unlisted' is not forwarded" in harness.read_log("decoder"))

    def encode_sweep(topic):
        frames[topic].clear()
        message = harness.publish_and_receive(publishers[topic], sent, frames[topic])
        return codec.info(message.frame).layout

    assert [encode_sweep(topic).max_error for topic in frames] == [0.02, 0.1]
    assert encode_sweep("/rear").dtype.names == ("x", "y", "z", "reflectivity")
    harness.wait_for_status("encoder_node: /rear", lambda text, _: "has the fields tag" in text)

    assert harness.set_parameter("decoder", "remote_settings", "a:max_error=0.2").successful
    harness.wait_until(lambda: "remote_settings: max_error=0.2" in harness.read_log("encoder"))
    assert harness.set_parameter("decoder", "remote_settings", "a:max_error=0.4").successful
    harness.wait_for_status(
        "decoder_node: /a/points/octattention/packets",
        lambda text, _: "max_error must be in the robot's limits, 0.01..0.3" in text,
    )
    assert [encode_sweep(topic).max_error for topic in frames] == [0.2, 0.2]


@pytest.mark.parametrize("settings_type", [SenderSettings, ReceiverSettings, NodeEncoderSettings])
def test_described_ranges_match_the_validation(settings_type):
    for field in dataclasses.fields(settings_type):
        descriptor = create_descriptor(field)
        ranges = [*descriptor.integer_range, *descriptor.floating_point_range]
        assert len(ranges) == (type(field.default) in (int, float))
        for bounds in ranges:
            settings_type(**{field.name: bounds.from_value})
            values = [bounds.from_value - 1]
            if bounds.to_value < 1e9:
                settings_type(**{field.name: bounds.to_value})
                values.append(bounds.to_value + 1)
            for value in values:
                with pytest.raises(ValueError, match=field.name):
                    settings_type(**{field.name: value})


def test_mappings_in_a_parameter_file_become_items():
    topic_settings = {"/a": {"max_error": "0.1", "fields": ["x", "y", "z"]}}
    expected = "/a:max_error=0.1;/a:fields=x,y,z"
    assert parse_parameter_value("topic_settings", topic_settings) == expected
    limits = {"max_range": "10..99", "max_error": "0..1"}
    assert parse_parameter_value("remote_limits", limits) == "max_range=10..99;max_error=0..1"
