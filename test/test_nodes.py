"""Encoder and decoder as separate processes, over real DDS on loopback."""

import dataclasses
import signal
import subprocess
import sys

import pytest
import yaml
from diagnostic_msgs.msg import DiagnosticStatus
from node_harness import assert_same_cloud, create_cloud_message
from octattention_ros.msg import CompressedCloud
from rclpy.qos import ReliabilityPolicy
from sensor_msgs.msg import PointCloud2
from support import ROOT, create_stationary_sweeps, create_sweep, find_keyframe_indices

from octattention_ros import codec, simulate
from octattention_ros.settings import DecoderSettings
from octattention_ros.transport.settings import (
    NodeEncoderSettings,
    ReceiverSettings,
    SenderSettings,
)

ENCODER, DECODER = "encoder_node: /points", "decoder_node: /points/octattention"


def test_nodes_carry_every_layout_on_two_topics_and_stop_cleanly(harness):
    harness.forks_nodes, topics = False, ["/front", "/rear"]
    encoder, decoder = (
        harness.start_node("encoder", topics=topics),
        harness.start_node("decoder", topics=topics),
    )
    received = [harness.collect_messages(f"{topic}/decoded") for topic in topics]
    publishers = [harness.create_publisher(topic) for topic in topics]
    for index, driver in enumerate(simulate.DRIVERS):
        sent = create_cloud_message(
            create_sweep(driver), is_dense=index % 3 == 0, row_padding=index % 5
        )
        assert_same_cloud(
            sent, harness.publish_and_receive(publishers[index % 2], sent, received[index % 2])
        )
    assert harness.publish_and_receive(publishers[0], PointCloud2(), received[0]) == PointCloud2()

    status, values = harness.wait_for_status(
        "encoder_node: /rear", lambda _, values: values["published"] == "10"
    )
    assert status.level == DiagnosticStatus.OK
    for name in ("rate_hz", "frame_bytes_per_second", "bits_per_point", "latency_ms"):
        assert float(values[name]) > 0
    encoder.send_signal(signal.SIGINT)
    decoder.send_signal(signal.SIGTERM)
    assert (encoder.wait(30), decoder.wait(30)) == (0, 0)
    assert "Traceback" not in harness.read_log("encoder") + harness.read_log("decoder")


def test_encoder_follows_best_effort_publisher_and_keeps_output_reliable(harness):
    harness.start_node("encoder")
    received = harness.collect_messages("/points/octattention", CompressedCloud)
    publisher = harness.create_publisher("/points", reliability=ReliabilityPolicy.BEST_EFFORT)
    sent = create_cloud_message(create_sweep(beams=4, firings=32))
    assert harness.publish_and_receive(publisher, sent, received).header == sent.header
    status, _ = harness.wait_for_status(ENCODER, lambda text, _: "nothing received" in text)
    assert status.level == DiagnosticStatus.WARN
    assert "best effort loses large messages" in status.message
    assert "make /probe reliable" in harness.read_log("encoder")

    harness.node.destroy_publisher(publisher)
    harness.create_publisher("/points")
    harness.wait_for_status(ENCODER, lambda _, values: values["input_reliability"] == "reliable")


def test_encoder_reports_malformed_cloud_once_and_continues(harness):
    harness.start_node("encoder")
    received, publisher = (
        harness.collect_messages("/points/octattention", CompressedCloud),
        harness.create_publisher("/points"),
    )
    malformed_cloud, valid_input = (
        create_cloud_message(create_sweep()),
        create_cloud_message(create_sweep()),
    )
    malformed_cloud.width += 1
    for _ in range(5):
        publisher.publish(malformed_cloud)
    assert (
        harness.publish_and_receive(publisher, valid_input, received).header == valid_input.header
    )
    status, values = harness.wait_for_status(ENCODER, lambda _, values: values["refused"] == "5")
    assert status.level == DiagnosticStatus.ERROR
    assert "width 257" in values["last_error"]
    assert harness.read_log("encoder").count("does not fit") == 1


def test_decoder_rejects_corrupt_frames_and_orders_by_sequence_number(harness):
    harness.start_node("decoder")
    received = harness.collect_messages("/points/decoded")
    publisher = harness.create_publisher("/points/octattention", CompressedCloud)
    valid_input = codec.encode(create_sweep())
    corrupt_frame = valid_input[:500] + bytes([valid_input[500] ^ 1]) + valid_input[501:]
    looped = [
        (0, valid_input),
        (1, corrupt_frame),
        (2, corrupt_frame),
        (4, valid_input),
        (3, valid_input),
        (0, valid_input),
        (1, valid_input),
    ]
    for sequence, frame in looped:
        message = CompressedCloud(stream_id=9, sequence=sequence, frame=frame)
        message.header.frame_id = str(sequence)
        publisher.publish(message)
    harness.wait_until(lambda: len(received) == 4)
    assert [cloud.header.frame_id for cloud in received] == ["0", "4", "0", "1"]
    _, values = harness.wait_for_status(DECODER, lambda _, values: values["published"] == "4")
    assert (values["refused"], values["lost"], values["late"]) == ("2", "1", "1")
    assert harness.read_log("decoder").count("fails its checksum") == 1


def test_keyframes_follow_new_subscribers_and_encoder_parameter_changes(harness):
    topics, sweeps = (
        ["/front", "/rear"],
        list(map(create_cloud_message, create_stationary_sweeps(6))),
    )
    harness.start_node("encoder", topics=topics, keyframe_interval=10)
    harness.start_node("decoder", topics=topics)
    frames = harness.collect_messages("/front/octattention", CompressedCloud)
    endpoints = [
        (harness.collect_messages(f"{topic}/decoded"), harness.create_publisher(topic))
        for topic in topics
    ]
    for index, sent in enumerate(sweeps):
        if index == 2:
            assert harness.set_parameter("decoder", "stale_after", 9).successful
        if index == 3:
            harness.collect_messages("/front/octattention", CompressedCloud)
            harness.wait_for_discovery()
        if index == 5:
            assert harness.set_parameter("encoder", "max_error", 0.01).successful
        for received, publisher in endpoints:
            assert_same_cloud(sent, harness.publish_and_receive(publisher, sent, received))
    harness.wait_until(lambda: len(frames) == 6)
    assert find_keyframe_indices(message.frame for message in frames) == [0, 3, 5]


@pytest.mark.parametrize("when_behind", ["queue", "newest"])
def test_decoder_waits_for_keyframe_after_lost_frame(harness, when_behind):
    harness.start_node("decoder", when_behind=when_behind)
    received = harness.collect_messages("/points/decoded")
    publisher = harness.create_publisher("/points/octattention", CompressedCloud)
    frames = list(map(codec.Encoder(keyframe_interval=4).encode, create_stationary_sweeps(8)))

    def publish_frames(*sequences):
        for sequence in sequences:
            message = CompressedCloud(stream_id=9, sequence=sequence, frame=frames[sequence])
            message.header.frame_id = str(sequence)
            publisher.publish(message)

    publish_frames(0, 2, 3)
    status, values = harness.wait_for_status(DECODER, lambda _, values: values["orphaned"] == "2")
    assert (status.level, values["lost"], values["refused"]) == (DiagnosticStatus.WARN, "1", "0")
    assert codec.info(frames[3]).reference in values["last_error"]
    assert harness.read_log("decoder").count("until the next keyframe") == 1
    publish_frames(4, 5, 6, 7)
    harness.wait_until(lambda: len(received) == 5)
    publish_frames(0, 1)  # the bag restarts
    harness.wait_until(lambda: len(received) == 7)
    assert "".join(cloud.header.frame_id for cloud in received) == "0456701"


def test_parameters_are_validated_and_applied_at_runtime(harness):
    harness.start_node("encoder")
    received, publisher = (
        harness.collect_messages("/points/octattention", CompressedCloud),
        harness.create_publisher("/points"),
    )
    for name, value in [
        ("max_error", -1.0),
        ("fields", ["x"]),
        ("model", "/no/such/file"),
        ("when_behind", "panic"),
        ("topics", ["not a name"]),
        ("threads", "two"),
    ]:
        result = harness.set_parameter("encoder", name, value)
        assert not result.successful
        assert name in result.reason
    first = harness.publish_and_receive(publisher, create_cloud_message(create_sweep()), received)
    assert codec.info(first.frame).error_reached == 0.02

    for name, value in [("max_error", 1), ("fields", "x,y,z"), ("topics", ["/points", "/more"])]:
        assert harness.set_parameter("encoder", name, value).successful
    second = harness.publish_and_receive(publisher, create_cloud_message(create_sweep()), received)
    info = codec.info(second.frame)
    assert (info.error_reached, info.layout.dtype.names) == (1, ("x", "y", "z"))
    assert (second.stream_id, second.sequence) == (first.stream_id, first.sequence + 1)
    extra = harness.collect_messages("/more/octattention", CompressedCloud)
    assert (
        harness.publish_and_receive(
            harness.create_publisher("/more"), create_cloud_message(create_sweep()), extra
        ).sequence
        == 0
    )

    assert harness.set_parameter("encoder", "topics", "/more").successful
    harness.wait_until(lambda: not publisher.get_subscription_count())


@pytest.mark.parametrize(
    ("parameters", "expects_skips"),
    [({}, False), ({"when_behind": "newest"}, True), ({"queue_bytes": 1}, True)],
)
def test_burst_is_queued_or_counted_as_skipped(harness, large_sweep, parameters, expects_skips):
    # A fine bound makes a deep tree, so that the encoder cannot keep up with the burst.
    harness.start_node("encoder", max_error=0.0002, threads=1, max_queue_age=0, **parameters)
    received, publisher = (
        harness.collect_messages("/points/octattention", CompressedCloud),
        harness.create_publisher("/points"),
    )
    burst = [create_cloud_message(large_sweep[:20_000]) for _ in range(12)]
    for message in burst:
        publisher.publish(message)
    harness.wait_until(lambda: received and received[-1].header == burst[-1].header)
    _, values = harness.wait_for_status(
        ENCODER, lambda _, values: values["published"] == str(len(received))
    )
    assert int(values["skipped"]) == len(burst) - len(received)
    assert (
        (len(received) < len(burst)) == ("skipped" in harness.read_log("encoder")) == expects_skips
    )


def test_overloaded_encoder_falls_back_to_realtime_unless_a_model_is_named(harness):
    burst = [create_cloud_message(create_sweep()) for _ in range(12)]
    harness.start_node("encoder", when_behind="newest")
    frames = harness.collect_messages("/points/octattention", CompressedCloud)
    publisher = harness.create_publisher("/points")

    def list_burst_models():
        frames.clear()
        for message in burst:
            publisher.publish(message)
        harness.wait_until(lambda: frames and frames[-1].header == burst[-1].header)
        last_message = create_cloud_message(create_sweep())
        publisher.publish(last_message)
        harness.wait_until(lambda: frames[-1].header == last_message.header)
        return [codec.info(message.frame).model for message in frames]

    assert list_burst_models()[-1] == "realtime"
    status, _ = harness.wait_for_status(ENCODER, lambda _, values: values["model"] == "realtime")
    assert status.level == DiagnosticStatus.WARN
    assert "because fast fell behind" in status.message
    assert harness.read_log("encoder").count("with the model realtime") == 1

    def is_next_frame_fast():
        harness.wait_for_discovery()
        frames.clear()
        frame = harness.publish_and_receive(publisher, burst[0], frames).frame
        return codec.info(frame).model == "fast"

    harness.wait_until(is_next_frame_fast)
    assert "with the model fast again" in harness.read_log("encoder")
    assert list_burst_models()[-1] == "realtime"
    assert harness.set_parameter("encoder", "model", "fast").successful
    assert set(list_burst_models()) == {"fast"}


@pytest.mark.parametrize("transport", ["frames", "packets"])
def test_encoder_pauses_without_subscribers_and_resumes_with_a_keyframe(harness, transport):
    harness.start_node(
        "encoder", keyframe_interval=99, transport=transport, max_bitrate=2e7, fields="x,y,z"
    )
    publisher, frames = harness.node.create_publisher(PointCloud2, "/points", 10), []
    harness.wait_until(publisher.get_subscription_count), harness.wait_for_discovery()
    sent = create_cloud_message(create_sweep())
    for round_index in range(2):
        publisher.publish(sent)
        status, values = harness.wait_for_status(
            ENCODER, lambda _, values, count=round_index + 1: values["unsubscribed"] == str(count)
        )
        assert values["published"] == str(2 * round_index)
        assert values["lost"] == values["skipped"] == "0"
        assert ("no subscriber" in status.message) == (transport == "packets")
        recorder = harness.node.create_subscription(
            CompressedCloud, "/points/octattention", frames.append, 10
        )
        harness.wait_until(
            lambda count=round_index: harness.read_log("encoder").count("resumes") > count
        )
        harness.wait_for_discovery()
        publisher.publish(sent), publisher.publish(sent)
        harness.wait_until(lambda count=round_index + 1: len(frames) == 2 * count)
        harness.node.destroy_subscription(recorder)
        if round_index == 0:
            harness.wait_until(lambda: harness.read_log("encoder").count("no subscriber") == 2)
    assert [message.sequence for message in frames] == [0, 1, 2, 3]
    assert find_keyframe_indices(message.frame for message in frames) == [0, 2]


def test_timers_run_with_500_hz_input(harness):
    harness.start_node("encoder", when_behind="newest")
    harness.collect_messages("/points/octattention", CompressedCloud)
    publisher, message = (
        harness.create_publisher("/points"),
        create_cloud_message(create_sweep(beams=4, firings=32)),
    )
    harness.node.create_timer(0.002, lambda: publisher.publish(message))
    _, values = harness.wait_for_status(
        ENCODER, lambda _, values: int(values["published"]) + int(values["skipped"]) > 1000
    )
    assert int(values["published"]) > 0


def test_remapping_cloud_topic_moves_derived_topics(harness):
    for role in ("encoder", "decoder"):
        harness.start_node(role, options=["-r", "/points:=/lidar"])
    received, sent = (
        harness.collect_messages("/lidar/decoded"),
        create_cloud_message(create_sweep()),
    )
    assert_same_cloud(
        sent, harness.publish_and_receive(harness.create_publisher("/lidar"), sent, received)
    )
    assert "-> /lidar/octattention" in harness.read_log("encoder")


def test_invalid_parameter_fails_startup_with_its_name(harness):
    assert harness.start_node("encoder", max_error=-1.0).wait(30) == 1
    assert "cannot start: max_error must be" in harness.read_log("encoder")


@pytest.mark.parametrize(
    ("role", "settings_types"),
    [
        ("encoder", (SenderSettings, NodeEncoderSettings)),
        ("decoder", (ReceiverSettings, DecoderSettings)),
    ],
)
def test_config_file_lists_each_parameter_at_its_default(role, settings_types):
    listed_defaults = yaml.safe_load((ROOT / "config" / f"{role}.yaml").read_text())["/**"][
        "ros__parameters"
    ]
    defaults = {
        field.name: field.default
        for settings_type in settings_types
        for field in dataclasses.fields(settings_type)
    }
    lists = {name: tuple(listed_defaults[name]) for name in ("topics", "forward_topics")}
    assert listed_defaults | lists == defaults


def test_launch_files_start_both_nodes(harness):
    pytest.importorskip("ros2launch", reason="it comes with ROS")
    launches = []
    for role, *extra in (["encoder", "max_error:=1e-1", "fields:=[x, y, z]"], ["decoder"]):
        command = ["ros2", "launch", "octattention_ros", f"{role}.launch.py", "topics:=[/scan]"]
        launches.append(subprocess.Popen([*command, *extra]))
        harness.callback(launches[-1].wait, 30)
        harness.callback(launches[-1].send_signal, signal.SIGINT)
    received, sent = (
        harness.collect_messages("/scan/decoded"),
        create_cloud_message(create_sweep("ouster_xyz")),
    )
    harness.wait_until(lambda: len(harness.statuses) == 2, 300)  # a first start compiles
    harness.roles = {"encoder", "decoder"}
    assert (
        assert_same_cloud(
            sent,
            harness.publish_and_receive(harness.create_publisher("/scan"), sent, received),
            0.1,
        )
        > 0.05
    )


def test_demo_verifies_clouds_and_writes_plot(tmp_path):
    command = [sys.executable, "-m", "octattention_ros.nodes.demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.split()[0].isdigit()]
    assert len(rows) == 10
    assert all(int(row[3]) < int(row[2]) / 5 and float(row[5]) <= 20 for row in rows)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
