"""The nodes with a bit rate limit, in packet mode, from a recording, and with parameter files."""

import json
import subprocess
import sys

import numpy as np
import pytest
import rclpy
import yaml
from diagnostic_msgs.msg import DiagnosticStatus
from node_harness import assert_same_cloud, create_cloud_message
from octattention_ros.msg import CompressedCloud, SweepQuality, Weights
from rclpy.serialization import deserialize_message, serialize_message
from rosbags import rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from sensor_msgs.msg import PointCloud2
from support import ROOT, create_stationary_sweeps, create_sweep, write_weights_file

from octattention_ros import bags, codec, files, pointcloud2
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud
from octattention_ros.codec.verification import verify_unordered_reconstruction
from octattention_ros.nodes.endpoints import FRAME_ENDPOINT, WEIGHTS_ENDPOINT
from octattention_ros.nodes.parameters import normalise_parameter_file

TELEOP = yaml.safe_load((ROOT / "config" / "teleop.yaml").read_text())["/**"]["ros__parameters"]


def test_packets_use_link_domain_and_stale_output_is_cleared(harness):
    settings = TELEOP | {
        "link_domain": rclpy.get_default_context().get_domain_id() - 45,
        "max_bitrate": 4e5,
    }
    harness.start_node("encoder", **settings), harness.start_node("decoder", **settings)
    clouds, qualities = (
        harness.collect_messages("/points/decoded"),
        harness.collect_messages("/points/decoded/quality", SweepQuality),
    )
    publisher = harness.node.create_publisher(PointCloud2, "/points", 10)
    for name in ("encoder_node: /points", "decoder_node: /points/octattention/packets"):
        harness.wait_for_status(name, lambda _, values: values["subscribers"] != "0")
    harness.wait_for_discovery()
    points = create_sweep("velodyne_flat", 32, 512)
    received = harness.publish_and_receive(publisher, sent := create_cloud_message(points), clouds)
    quality = harness.wait_until(lambda: qualities)[0]
    assert (received.header, quality.header, quality.complete) == (sent.header, sent.header, True)
    assert (
        verify_unordered_reconstruction(
            points, pointcloud2.from_message(received).points, quality.error
        )
        > 0.02
    )
    assert "/points/octattention/packets" not in dict(harness.node.get_topic_names_and_types())

    assert harness.wait_until(lambda: clouds)[0].width == 0
    assert harness.wait_until(lambda: qualities[1:])[0].stale
    status, values = harness.wait_for_status(
        "decoder_node: /points/octattention/packets",
        lambda text, values: "no sweep" in text and values["published"] == "1",
    )
    assert status.level == DiagnosticStatus.ERROR
    assert float(values["error_reached"]) == pytest.approx(quality.error, abs=1e-3)
    harness.wait_for_status("encoder_node: /points", lambda _, values: "packet_loss" in values)
    assert not harness.set_parameter("encoder", "transport", "frames").successful


def test_decoder_requests_keyframe_after_losing_its_reference(harness):
    settings = {"transport": "packets", "max_bitrate": 4e6, "keyframe_interval": 1000}
    harness.start_node("encoder", **settings), harness.start_node("decoder", transport="packets")
    clouds = harness.collect_messages("/points/decoded")
    publisher = harness.node.create_publisher(PointCloud2, "/points", 10)
    for name in ("encoder_node: /points", "decoder_node: /points/octattention/packets"):
        harness.wait_for_status(name, lambda _, values: values["subscribers"] == "1")
    harness.wait_for_discovery()
    sweeps = list(map(create_cloud_message, create_stationary_sweeps(7)))
    assert_same_cloud(sweeps[0], harness.publish_and_receive(publisher, sweeps[0], clouds))
    assert harness.set_parameter("decoder", "threads", 1).successful  # replaces the codec
    for message in sweeps[1:]:
        publisher.publish(message), harness.wait_for_discovery()
    harness.wait_until(lambda: clouds and clouds[-1].header == sweeps[-1].header)
    assert_same_cloud(sweeps[-1], clouds[-1])
    assert "until the next keyframe" in harness.read_log("decoder")


def test_frames_respect_max_bitrate_and_its_runtime_change(harness):
    harness.start_node("encoder", max_bitrate=2e5, fields="x,y,z", keep_order=False)
    received, publisher = (
        harness.collect_messages("/points/octattention", CompressedCloud),
        harness.create_publisher("/points"),
    )
    sent = create_cloud_message(create_sweep("velodyne_flat", 32, 512))
    assert 1500 < len(harness.publish_and_receive(publisher, sent, received).frame) < 2e5 / 8 / 10
    assert harness.set_parameter("encoder", "max_bitrate", 0).successful
    assert (
        codec.info(harness.publish_and_receive(publisher, sent, received).frame).error_reached
        == 0.02
    )


def test_recorded_stream_decodes_without_the_weights_file(harness, tmp_path):
    model = write_weights_file(tmp_path / "custom_weights", decision_rate=np.array([9], np.int32))
    encoder = harness.start_node("encoder", model=str(model))
    frames, weights_messages = harness.collect_messages("/points/octattention", CompressedCloud), []
    harness.node.create_subscription(
        Weights, f"/points{WEIGHTS_ENDPOINT.suffix}", weights_messages.append, WEIGHTS_ENDPOINT.qos
    )
    publisher, sent = (
        harness.create_publisher("/points"),
        [create_cloud_message(create_sweep(seed=seed)) for seed in range(3)],
    )
    recorded = [
        (FRAME_ENDPOINT, harness.publish_and_receive(publisher, message, frames))
        for message in sent
    ]
    recorded.insert(1, (WEIGHTS_ENDPOINT, harness.wait_until(lambda: weights_messages)[0]))
    encoder.terminate(), encoder.wait(), model.unlink(), harness.roles.clear()

    store = get_typestore(Stores.ROS2_JAZZY)
    with rosbag2.Writer(
        tmp_path / "bag", version=9, storage_plugin=rosbag2.StoragePlugin.MCAP
    ) as bag:
        topics = {}
        for endpoint in (FRAME_ENDPOINT, WEIGHTS_ENDPOINT):
            message_type = f"octattention_ros/msg/{(name := endpoint.message_type.__name__)}"
            store.register(
                get_types_from_msg((ROOT / "msg" / f"{name}.msg").read_text(), message_type)
            )
            topics[endpoint.suffix] = bag.add_connection(
                f"/points{endpoint.suffix}", message_type, typestore=store
            )
        for index, (endpoint, message) in enumerate(recorded):
            bag.write(topics[endpoint.suffix], index, serialize_message(message))
    assert (
        bags.decompress(tmp_path / "bag", tmp_path / "back")
        .topics["/points/octattention"]
        .converted
        == 3
    )

    harness.start_node("decoder")
    clouds, endpoints = (
        harness.collect_messages("/points/decoded"),
        {f"/points{endpoint.suffix}": endpoint for endpoint in (FRAME_ENDPOINT, WEIGHTS_ENDPOINT)},
    )
    players = {
        "/points/octattention": harness.create_publisher("/points/octattention", CompressedCloud)
    }
    with AnyReader([tmp_path / "bag"]) as bag:
        for connection, _, raw in bag.messages():
            message_type, _, qos = endpoints[connection.topic]
            if connection.topic not in players:
                players[connection.topic] = harness.node.create_publisher(
                    message_type, connection.topic, qos
                )
            players[connection.topic].publish(deserialize_message(bytes(raw), message_type))
    harness.wait_until(lambda: len(clouds) == 3)
    for original, decoded in zip(sent, clouds, strict=True):
        assert_same_cloud(original, decoded)


SETTINGS = """/**:
  ros__parameters:
    max_error: 1
    threads: 1.0
    fields: [x, y, z]
    remove_box: [-1, -1, -1, 1.5, 1, 1]
    max_bitrate: 2e6
"""


@pytest.mark.parametrize(
    "file_bytes",
    [
        SETTINGS.encode(),
        SETTINGS.replace("\n", "\r\n").encode("utf-8-sig"),
        SETTINGS.replace("  ", "\t").replace(": ", ":\t").encode("utf-16"),
        SETTINGS.partition("parameters:\n")[2].encode(),
    ],
    ids=["clean", "windows", "tabs", "no heading"],
)
def test_parameter_file_variants_normalise_to_same_values(tmp_path, file_bytes):
    (tmp_path / "a.yaml").write_bytes(file_bytes)
    assert yaml.safe_load(normalise_parameter_file(tmp_path / "a.yaml"))["/**"][
        "ros__parameters"
    ] == {
        "max_error": 1,
        "threads": 1,
        "fields": "x,y,z",
        "remove_box": "-1,-1,-1,1.5,1,1",
        "max_bitrate": 2e6,
    }


def test_node_accepts_tab_indented_file_and_rejects_misspelled_parameter(harness, tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        SETTINGS.replace("  ", "\t") + "\t\twheel_base: 2", "utf-8-sig"
    )
    harness.start_node("encoder", options=["--params-file", path])
    received, publisher = (
        harness.collect_messages("/points/octattention", CompressedCloud),
        harness.create_publisher("/points"),
    )
    layout = codec.info(
        harness.publish_and_receive(publisher, create_cloud_message(create_sweep()), received).frame
    ).layout
    assert (layout.max_error, layout.dtype.names) == (1, ("x", "y", "z"))
    assert harness.start_node("decoder", stale_afer=1).wait(30) == 1
    assert "'stale_afer'; the nearest is 'stale_after'" in harness.read_log("decoder")


def test_bench_reports_node_latency(tmp_path, capsys):
    files.write_cloud(tmp_path / "a.pcd", Cloud(create_sweep()))
    assert main(["bench", str(tmp_path), "--tables", "nodes", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["nodes"]
    assert 0 < row["median"] <= row["p99"]


def test_nodes_deliver_sweeps_across_impaired_network_namespaces(tmp_path):
    capability_check = (
        "ip link add one type veth peer name two && nft add table netdev t"
        " && tc qdisc add dev one root tbf rate 8000 burst 2000 limit 2000"
    )
    if subprocess.run(
        ["sh", "-c", f"unshare -rnm sh -c '{capability_check}'"], capture_output=True
    ).returncode:
        pytest.skip("needs network namespaces, iproute2 and nftables")
    files.write_cloud(tmp_path / "a.pcd", Cloud(create_sweep("velodyne_flat", 32, 768)))
    lossy_phases = ["5% loss", "20% loss", "bursts of ten"]
    options = [
        *["--systems", "DDS", "--rate", "5", "--bitrate", "7.5e5", "--json", "--clouds", tmp_path],
        *["--set", "max_error:=0.002", "model:=realtime", "lattice:=cartesian"],
        *["min_bitrate:=2e5", "--phases", "clean=3"],  # a busy host looks like congestion
        *[f"{phase}=3" for phase in lossy_phases],
        *["outage=2", "after outage=3", "quarter capacity=6"],
    ]
    command = ["unshare", "-rn", sys.executable, ROOT / "tools" / "measure_link.py", *options]
    rows = {row["phase"]: row for row in json.loads(subprocess.check_output(command, timeout=600))}
    # Loose bounds, since the machine may be busy. test_packets.py has the tight ones.
    percentages = [rows[phase]["within 0.5 m %"] for phase in (*lossy_phases, "after outage")]
    percentages.append(rows["quarter capacity"]["whole %"])  # most of these lack far points
    assert min(percentages) > 25, rows
    assert np.mean(percentages) > 50, rows
    assert (rows["outage"]["whole %"], rows["outage"]["view cleared"]) == (0, 1)
    assert max(row["largest packet"] for row in rows.values()) <= 1200 + 42
    assert rows["clean"]["largest packet"] < 1210  # the size of a first DDS fragment
    assert rows["clean"]["in odom %"] > 50
    assert 50 < rows["clean"]["mean % of cap"] <= 100
