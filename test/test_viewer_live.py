"""`octattention view` on a Zenoh link and on ROS topics."""

import itertools
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.spatial import KDTree
from support import create_stationary_sweeps
from viewer_support import (
    TIMEOUT_SECONDS,
    connect_foxglove,
    extract_points,
    read_recording,
    run_with_client,
    serialise_transform,
    stack_coordinates,
    wait_for_line,
)

from octattention_ros import codec
from octattention_ros.settings import DecoderSettings
from octattention_ros.transport.channel import ROBOT_CLOUD_CHANNEL, ROBOT_MESSAGE_CHANNEL
from octattention_ros.transport.forwarding import ForwardedMessage, MessageSender
from octattention_ros.transport.message_merging import TF_TYPE
from octattention_ros.transport.streaming import CloudSender
from octattention_ros.transport.zenoh_link import ZenohLink
from octattention_ros.transport.zenoh_settings import ZenohSettings
from octattention_ros.viewer.events import Sweep
from octattention_ros.viewer.live_source import LiveSource
from octattention_ros.viewer.rerun_layout import (
    get_cloud_path,
    get_frame_path,
    get_label_path,
    get_metric_path,
)

MAX_ERROR = 0.05


@pytest.fixture(scope="module")
def points():
    return create_stationary_sweeps(1, beams=16, firings=128)[0]


@contextmanager
def run_robot(points):
    """Yield a robot's address, and a function that waits for a desk and sends TF and a sweep."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ZenohLink(ZenohSettings(zenoh_listen=address), "robot") as link:
        channel = link.open_channel("rover", "/points", ROBOT_CLOUD_CHANNEL)
        with CloudSender(channel, 1e7, model="realtime", max_error=MAX_ERROR) as sender:
            message_channel = link.open_channel("rover", "/points", ROBOT_MESSAGE_CHANNEL)
            stream_id = sender._sender.get_stream_id(sender._session)
            forwarder = MessageSender(message_channel, stream_id, lambda _: True, time.monotonic)

            def send_sweep():
                deadline = time.monotonic() + TIMEOUT_SECONDS
                while not (channel.count_receivers() and forwarder.get_requested_settings()):
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
                transform = serialise_transform(0, "base", "lidar", 0.5)
                forwarder.add_message(ForwardedMessage("/tf_static", TF_TYPE, True, transform))
                forwarder.poll(max_rate=10)
                assert sender.send_sweep(points, "lidar")

            yield address, send_sweep


def assert_within_bound(xyz, points):
    assert np.linalg.norm(xyz - stack_coordinates(points), axis=1).max() <= MAX_ERROR


def test_zenoh_link_is_recorded_and_marked_while_it_is_stale(points, tmp_path):
    def drive_robot(lines):
        for expected_lines in (["is stale"], ["is live again", "is stale"]):
            send_sweep()
            for text in expected_lines:
                wait_for_line(lines, text)
        time.sleep(0.3)  # the line is printed before the status is logged

    with run_robot(points) as (address, send_sweep):
        options = "--save", tmp_path / "live.rrd", "--stale-after", 0.2
        run_with_client([f"zenoh:{address}", *options], drive_robot)
    rows, path = read_recording(tmp_path / "live.rrd"), get_cloud_path("/points")
    clouds = [xyz for _, xyz in rows[path, "Points3D:positions"]]
    bounds = rows[get_metric_path("/points", "error_bound"), "Scalars:scalars"]
    for xyz, (_, (bound,)) in zip(clouds, bounds, strict=True):  # coarse, if a packet was late
        assert KDTree(xyz).query(stack_coordinates(points))[0].max() <= bound
    colour_counts = [len(values) for _, values in rows[path, "Points3D:colors"]]
    assert colour_counts == [len(clouds[0]), 1, len(clouds[1]), 1]  # 1 for a stale cloud's grey
    assert rows[get_label_path("/points"), "Points3D:labels"][0][1] == ["STALE: /points"]
    assert rows[get_frame_path("lidar"), "Transform3D:parent_frame"] == [(-1, ["base"])]
    statuses = ["STALE" in values[0] for _, values in rows["/status", "TextDocument:text"]]
    assert [is_stale for is_stale, _ in itertools.groupby(statuses)] == [False, True, False, True]
    assert rows[get_metric_path("/points", "age"), "Scalars:scalars"][-1][1] > 0.2


def test_source_that_is_behind_shows_the_newest_sweep_and_counts_the_others(points):
    with LiveSource(DecoderSettings()) as source:
        for stamp in (1, 2, 3):
            source.add_sweep(Sweep("/points", 0, stamp, "lidar", points, 100))
        sweep = next(event for event in source.read_events() if isinstance(event, Sweep))
    assert (sweep.stamp, sweep.byte_count, sweep.skipped_byte_count) == (3, 100, 200)


def test_ros_clouds_and_frames_reach_foxglove_and_are_cleared_when_stale(points, harness):
    from node_harness import create_cloud_message
    from octattention_ros.msg import CompressedCloud
    from rclpy.qos import DurabilityPolicy, QoSProfile

    message, qos = create_cloud_message(points), QoSProfile(depth=1)
    qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
    frame = codec.encode(points, model="realtime", max_error=MAX_ERROR)
    messages = {
        "/plain": message,
        "/small/octattention": CompressedCloud(header=message.header, frame=frame),
    }
    arguments = [f"ros:{','.join(messages)}", "--foxglove", "--port=0", "--stale-after=0.2"]
    command = [sys.executable, "-m", "octattention_ros.cli", "view", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with connect_foxglove(process.stdout.readline().split()[-1]) as client:
                client.subscribe("/plain", "/small")
                for name, content in messages.items():
                    harness.node.create_publisher(type(content), name, qos).publish(content)
                    topic = name.removesuffix("/octattention")
                    _, received = client.receive(topic)
                    assert received.header.stamp.sec == message.header.stamp.sec
                    assert_within_bound(stack_coordinates(extract_points(received)), points)
                    assert client.receive(topic)[1].width == 0
                    while not any(f"{topic} is STALE" in text for text in client.statuses):
                        client.receive("status")
        finally:
            process.terminate()
    assert process.returncode == 130
