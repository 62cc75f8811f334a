"""On the real nodes: each cloud is delivered or counted, and diagnostics show which."""

import itertools
import signal
import time

import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticStatus
from node_harness import assert_same_cloud, create_cloud_message
from octattention_ros.msg import CompressedCloud
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import PointCloud2
from support import create_stationary_sweeps, create_sweep

from octattention_ros import codec
from octattention_ros.nodes import dds_profile, subscription
from octattention_ros.nodes.subscription import InputSubscription, describe_driver_remedy

ENCODER, DECODER = "encoder_node: /points", "decoder_node: /points/octattention"
LATCHED = {"durability": DurabilityPolicy.TRANSIENT_LOCAL}
SMALL_SWEEP = create_sweep(beams=2, firings=16)


def create_small_cloud():
    return create_cloud_message(SMALL_SWEEP)


def list_headers(messages):
    return [message.header for message in messages]


def test_latched_map_reaches_late_nodes_and_late_subscribers_once(harness):
    publisher = harness.node.create_publisher(
        PointCloud2, "/points", QoSProfile(depth=1, **LATCHED)
    )
    maps = list(map(create_cloud_message, create_stationary_sweeps(3)))
    publisher.publish(maps[0])
    harness.start_node("encoder", keyframe_interval=10)
    harness.wait_for_status(ENCODER, lambda _, values: values["published"] == "1")
    publisher.publish(maps[1])
    harness.wait_for_status(ENCODER, lambda _, values: values["published"] == "2")

    # Latched, since the decoder may publish before it has discovered this subscriber.
    early_clouds = harness.collect_messages("/points/decoded", **LATCHED)
    harness.start_node("decoder", stale_after=1.0)
    status, _ = harness.wait_for_status(
        DECODER,
        lambda _, values: (
            values["published"] != "0" and float(values["last_sweep_age"]) > 1 and early_clouds
        ),
    )
    assert status.level == DiagnosticStatus.OK
    late_clouds = harness.collect_messages("/points/decoded", **LATCHED)
    assert_same_cloud(maps[1], harness.wait_until(lambda: late_clouds)[0])

    assert harness.set_parameter("encoder", "input_reliability", "best_effort").successful
    assert harness.set_parameter("decoder", "input_reliability", "best_effort").successful
    harness.wait_for_discovery(), harness.wait_for_discovery()
    publisher.publish(maps[2])
    harness.wait_until(
        lambda: all(clouds[-1].header == maps[2].header for clouds in (early_clouds, late_clouds))
    )
    assert list_headers(early_clouds) == list_headers(late_clouds) == list_headers(maps[1:])


@pytest.mark.parametrize("transport", ["frames", "packets"])
def test_outputs_become_latched_when_latched_publisher_appears(harness, transport):
    harness.start_node("encoder", transport=transport, max_bitrate=4e6)
    if transport == "frames":
        harness.start_node("decoder")
    publisher = harness.node.create_publisher(
        PointCloud2, "/points", QoSProfile(depth=1, **LATCHED)
    )
    publisher.publish(sent := create_small_cloud())
    harness.wait_for_status(ENCODER, lambda _, values: values["published"] == "1")
    if transport == "packets":
        harness.start_node("decoder", transport=transport)
    late_clouds = harness.collect_messages("/points/decoded", **LATCHED)
    assert_same_cloud(sent, harness.wait_until(lambda: late_clouds)[0])
    harness.wait_for_discovery()
    assert len(late_clouds) == 1

    if transport == "frames":  # a transient-local driver: both nodes replace their publishers
        volatile, stream = (
            harness.collect_messages("/points/decoded"),
            [create_small_cloud() for _ in range(9)],
        )
        harness.wait_for_discovery()
        for count, message in enumerate(stream, 1):
            publisher.publish(message)
            harness.wait_until(
                lambda count=count: len(volatile) >= count and len(late_clouds) > count
            )
        harness.wait_for_discovery()
        assert list_headers(volatile) == list_headers(late_clouds[1:]) == list_headers(stream)


def test_stall_and_live_qos_changes_lose_no_cloud_uncounted(harness):
    encoder = harness.start_node("encoder", max_queue_age=0)
    received = harness.collect_messages("/points/octattention", CompressedCloud, depth=500)
    publisher, sent = harness.create_publisher("/points", depth=500), []

    def publish_cloud():
        sent.append(create_small_cloud())
        publisher.publish(sent[-1])

    def wait_for_last_cloud():
        return harness.wait_for_status(
            ENCODER, lambda _, values: int(values["published"]) + int(values["lost"]) == len(sent)
        )

    timer = harness.node.create_timer(0.05, publish_cloud)
    for reliability in ("best_effort", "reliable"):
        assert harness.set_parameter("encoder", "input_reliability", reliability).successful
        harness.wait_for_status(
            ENCODER, lambda _, values, expected=reliability: values["input_reliability"] == expected
        )
        harness.wait_for_discovery(), harness.wait_for_discovery()
    harness.node.destroy_timer(timer)
    assert wait_for_last_cloud()[1]["lost"] == "0"
    harness.wait_until(lambda: received[-1].header == sent[-1].header)
    assert list_headers(received) == list_headers(sent)

    encoder.send_signal(signal.SIGSTOP)
    try:
        for _ in range(210):
            publish_cloud()
        time.sleep(1.5)
    finally:
        encoder.send_signal(signal.SIGCONT)
    status, values = wait_for_last_cloud()
    assert (status.level, values["lost"]) == (DiagnosticStatus.WARN, "0")
    assert int(values["delayed"]) >= 210


def test_qos_change_without_message_info_as_on_humble(harness, monkeypatch):
    monkeypatch.setattr(subscription, "_HAS_MESSAGE_INFO", False)
    publisher, samples, sent = harness.node.create_publisher(PointCloud2, "/points", 50), [], []
    cloud_input = InputSubscription(
        harness.node, PointCloud2, "/points", None, samples.append, pytest.fail, lambda _: None
    )
    for reliability in ["reliable"] * 2 + ["best_effort"] * 4:
        cloud_input.update(reliability)
        harness.wait_until(publisher.get_subscription_count)
        sent.append(create_small_cloud())
        publisher.publish(sent[-1])
        harness.wait_for_discovery()
    assert list_headers(sample.message for sample in samples) == list_headers(sent)
    assert {sample.sequence for sample in samples} == {None}
    assert publisher.get_subscription_count() == 1


def test_lost_best_effort_clouds_are_counted_and_first_warning_has_remedy(harness):
    encoder = harness.start_node("encoder", fields="x,y,z")
    driver = rclpy.create_node("os_driver", namespace="ouster")
    harness.callback(driver.destroy_node)
    qos = QoSProfile(depth=5, reliability=ReliabilityPolicy.BEST_EFFORT)
    publisher = driver.create_publisher(PointCloud2, "/points", qos)
    harness.wait_until(publisher.get_subscription_count), harness.wait_for_discovery()
    publisher.publish(create_small_cloud())
    harness.wait_for_status(ENCODER, lambda _, values: values["received"] == "1")
    large_cloud = create_small_cloud()
    large_cloud.data.frombytes(bytes(4 << 20))
    encoder.send_signal(signal.SIGSTOP)
    try:
        for _ in range(30):  # more than any transport's buffer holds
            publisher.publish(large_cloud)
    finally:
        encoder.send_signal(signal.SIGCONT)
    harness.wait_for_discovery()
    publisher.publish(create_small_cloud())
    _, values = harness.wait_for_status(
        ENCODER, lambda _, values: int(values["received"]) + int(values["lost"]) == 32
    )
    assert int(values["lost"]) > 0
    warning = next(line for line in harness.read_log("encoder").splitlines() if "were lost" in line)
    assert "start /ouster/os_driver with use_system_default_qos:=true" in warning


@pytest.mark.parametrize(
    ("rclpy_version", "variable"),
    [(3, "FASTRTPS"), (7, "FASTRTPS"), (10, "FASTDDS")],
)
def test_remedy_for_other_drivers_names_distributions_variable(
    monkeypatch, rclpy_version, variable
):
    monkeypatch.setattr(dds_profile, "get_rclpy_major_version", lambda: rclpy_version)
    remedy = describe_driver_remedy("/hesai_ros_wrapper_node")
    assert f" {variable}_DEFAULT_PROFILES_FILE=/" in remedy
    assert remedy.endswith("config/large_clouds.xml")


def test_decoder_stays_with_one_of_two_encoders_and_counts_losses_of_both(harness):
    harness.start_node("decoder")
    received = harness.collect_messages("/points/decoded")
    publishers = {
        stream_id: harness.create_publisher("/points/octattention", CompressedCloud)
        for stream_id in (7, 8)
    }
    frame, sequences = codec.encode(SMALL_SWEEP), itertools.count()

    def publish_frames():
        sequence = next(sequences)
        for stream_id, publisher in publishers.items():
            if sequence not in range(stream_id, 10) and (stream_id == 7 or sequence > 3):
                message = CompressedCloud(stream_id=stream_id, sequence=sequence, frame=frame)
                message.header.frame_id = str(stream_id)
                publisher.publish(message)

    harness.node.create_timer(0.05, publish_frames)
    status, values = harness.wait_for_status(DECODER, lambda _, values: int(values["ignored"]) > 30)
    assert (status.level, values["lost"]) == (DiagnosticStatus.ERROR, "5")
    assert "following stream 7 of /probe, ignoring stream 8 of /probe" in status.message
    assert {cloud.header.frame_id for cloud in received} == {"7"}
    assert harness.read_log("decoder").count("several sources") == 1
    harness.node.destroy_publisher(publishers.pop(7))
    harness.wait_until(lambda: received[-1].header.frame_id == "8")


def test_slow_decoder_warns_and_bounds_age_of_its_queue(harness, large_sweep):
    harness.start_node("decoder", threads=1, max_queue_age=1.5)
    harness.collect_messages("/points/decoded")
    publisher = harness.create_publisher("/points/octattention", CompressedCloud)
    message = CompressedCloud(stream_id=9, frame=codec.encode(large_sweep[:20_000]))

    def publish_frame():
        message.sequence += 1
        publisher.publish(message)

    timer = harness.node.create_timer(0.002, publish_frame)
    status, _ = harness.wait_for_status(DECODER, lambda _, values: values["skipped"] != "0")
    harness.node.destroy_timer(timer)
    assert status.level == DiagnosticStatus.WARN
    assert "behind its input" in status.message
    _, values = harness.wait_for_status(DECODER, lambda _, values: values["queue_age"] == "0.00")
    assert int(values["published"]) < int(values["received"])


def test_encoder_warns_about_two_drivers_on_one_topic(harness):
    harness.start_node("encoder")
    received = harness.collect_messages("/points/octattention", CompressedCloud)
    for publisher in [harness.create_publisher("/points"), harness.create_publisher("/points")] * 2:
        harness.publish_and_receive(publisher, create_small_cloud(), received)
    status, values = harness.wait_for_status(ENCODER, lambda _, values: values["published"] == "4")
    assert (status.level, values["lost"]) == (DiagnosticStatus.WARN, "0")
    assert "interleaved: /probe, /probe" in status.message
