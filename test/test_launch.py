"""Launch arguments, recording, the DDS profile and stop signals."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from ament_index_python.packages import get_package_prefix
from node_harness import assert_same_cloud, create_cloud_message
from octattention_ros.msg import CompressedCloud
from rcl_interfaces.srv import GetParameters
from rclpy.parameter import parameter_value_to_python
from rclpy.qos import ReliabilityPolicy
from support import create_sweep

from octattention_ros.nodes import dds_profile
from octattention_ros.nodes.dds_profile import (
    PROFILE_VARIABLES,
    TRANSPORTS_VARIABLE,
    _read_receive_buffer_limit,
    apply_profile,
    get_config_path,
    get_profile_variable,
    override_environment,
)
from octattention_ros.nodes.demo import verify_message
from octattention_ros.nodes.launch_arguments import (
    choose_node_name,
    collect_parameters,
    list_launch_arguments,
)
from octattention_ros.nodes.processes import run_node_process
from octattention_ros.nodes.recording import create_record_command, resolve_configuration
from octattention_ros.nodes.ros_arguments import configures_link
from octattention_ros.settings import DecoderSettings
from octattention_ros.transport.settings import (
    NodeEncoderSettings,
    ReceiverSettings,
    SenderSettings,
)

SETTINGS_TYPES = {
    "encoder": (SenderSettings, NodeEncoderSettings),
    "decoder": (ReceiverSettings, DecoderSettings),
}
LARGE_CLOUDS_PROFILE = str(get_config_path("large_clouds.xml"))


@pytest.mark.parametrize("role", SETTINGS_TYPES)
def test_displayed_defaults_parse_to_the_default_settings(role):
    arguments = list_launch_arguments(role, SETTINGS_TYPES[role])
    defaults = {name: argument.default for name, argument in arguments.items()}
    (values,) = collect_parameters(role, defaults, f"/{role}_node")
    assert values["use_sim_time"] is False
    for settings_type in SETTINGS_TYPES[role]:
        parsed = settings_type(**{name: values[name] for name in settings_type.get_field_names()})
        assert parsed == settings_type()


def test_absent_arguments_override_nothing():
    assert collect_parameters("encoder", {}, "/encoder_node") == []


def test_default_node_names_are_unique_in_each_namespace():
    used_names = {"/a/encoder_node", "/a/encoder_node_2"}
    assert choose_node_name("encoder", "/a", used_names) == "encoder_node_3"
    assert choose_node_name("encoder", "", used_names) == "encoder_node"


def test_section_for_the_default_name_applies_to_a_renamed_node(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "encoder_node: {ros__parameters: {max_range: 5}}\n"
        "robot: {rear: {ros__parameters: {max_range: 9}}}"
    )
    values = {"encoder_config": str(path)}
    front_sources = collect_parameters("encoder", values, "/robot/front")
    assert front_sources == [str(path), {"max_range": 5}]
    assert collect_parameters("encoder", values, "/robot/rear") == [str(path)]


def test_recorder_excludes_only_raw_clouds_and_link_traffic(tmp_path):
    (path := tmp_path / "a.yaml").write_text("/**/front: {ros__parameters: {topics: [a, b, /c]}}")
    remappings = ["-r", "__node:=front", "-r", "__ns:=/robot", "-r", "b:=/lidar"]
    arguments = ["--ros-args", *remappings, "-p", "use_sim_time:=true", "--params-file", str(path)]
    topics, use_sim_time = resolve_configuration(arguments)
    assert topics == ["/robot/a", "/lidar", "/c"]
    assert resolve_configuration([]) == (["/points"], False)

    *_, regex_option, clock_option = create_record_command(tmp_path, topics, use_sim_time)
    assert clock_option == "--use-sim-time"
    recorded = ["/tf", "/tf_static", "/lidar/imu", "/lidar2", "/x/c", "/c/octattention/weights"]
    recorded += ["/lidar/octattention", "/lidar/decoded/quality"]
    excluded = [*topics, "/c/decoded", "/c/octattention/packets", "/c/octattention/reports"]
    excluded += ["/c/octattention/messages", "/c/octattention/requests"]
    pattern = re.compile(regex_option.removeprefix("--regex="))
    assert list(filter(pattern.search, recorded + excluded)) == recorded


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-p", "link_domain:=0"], True),
        (["-p", "link_domain:=0", "-p", "zenoh_connect:=localhost"], False),
        (["--param", 'encoder_node:transport:="packets"'], True),
        (["--params-file", str(get_config_path("teleop.yaml"))], True),
        (["--params-file", str(get_config_path("encoder.yaml"))], False),
        (["-p", "link_domain:=-1"], False),
    ],
)
def test_link_is_detected_from_the_command_line(arguments, expected):
    assert configures_link(arguments) == expected


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """A private `os.environ` without DDS settings, on a host that allows large socket buffers."""
    variables = {"AMENT_PREFIX_PATH": os.environ["AMENT_PREFIX_PATH"]}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(dds_profile, "_link_environment", {})
    monkeypatch.setattr(dds_profile, "_read_receive_buffer_limit", lambda: 4 << 20)
    monkeypatch.chdir(tmp_path)
    return variables


def generate_profile(directory, uses_link=True):
    apply_profile(directory, publishes_clouds=False, uses_link=uses_link)
    return ElementTree.parse(os.environ[get_profile_variable()])


@pytest.mark.parametrize("selector", [*PROFILE_VARIABLES, "working directory"])
def test_user_profile_is_never_replaced(environment, tmp_path, selector):
    is_implicit = selector == "working directory"
    path = tmp_path / ("DEFAULT_FASTDDS_PROFILES.xml" if is_implicit else "large_clouds.xml")
    path.write_text("<profiles/>")
    environment |= {} if is_implicit else {selector: str(path)}
    expected = dict(environment)
    apply_profile(tmp_path, publishes_clouds=True, uses_link=True)
    assert environment == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"FASTDDS_BUILTIN_TRANSPORTS": "SHM"},
        {"ROS_DISCOVERY_SERVER": "127.0.0.1:11811"},
        {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": "127.0.0.1"},
    ],
)
def test_user_transport_settings_are_kept(environment, tmp_path, variables):
    environment |= variables
    assert generate_profile(tmp_path).find(".//{*}userTransports") is None
    assert variables.items() <= environment.items()


def test_profiles_add_no_network_interface_under_localhost_only(environment, tmp_path):
    environment["ROS_LOCALHOST_ONLY"] = "1"
    (transport,) = generate_profile(tmp_path).findall(".//{*}transport_descriptor")
    assert [address.text for address in transport.findall(".//{*}address")] == ["127.0.0.1"]
    shipped_types = ElementTree.parse(LARGE_CLOUDS_PROFILE).findall(".//{*}type")
    assert [element.text for element in shipped_types] == ["SHM"]


@pytest.mark.parametrize(
    ("rclpy_version", "prefix"), [(3, "FASTRTPS"), (7, "FASTRTPS"), (9, "FASTDDS"), (10, "FASTDDS")]
)
def test_large_clouds_profile_keeps_link_settings_in_each_distribution(
    environment, tmp_path, monkeypatch, rclpy_version, prefix
):
    monkeypatch.setattr(dds_profile, "get_rclpy_major_version", lambda: rclpy_version)
    environment["FASTRTPS_DEFAULT_PROFILES_FILE"] = LARGE_CLOUDS_PROFILE
    profile = generate_profile(tmp_path)
    assert environment.keys() & PROFILE_VARIABLES == {f"{prefix}_DEFAULT_PROFILES_FILE"}
    assert profile.findtext(".//{*}leaseDuration/{*}sec") == "120"
    assert profile.findtext(".//{*}property/{*}value") == "1200"
    assert profile.find(".//{*}defaultUnicastLocatorList") is None


@pytest.mark.parametrize(
    ("rclpy_version", "expected"), [(3, ["127.0.0.2", "127.0.0.3", "239.255.0.1"]), (7, [])]
)
def test_static_peers_are_added_only_on_humble(
    environment, tmp_path, monkeypatch, rclpy_version, expected
):
    monkeypatch.setattr(dds_profile, "get_rclpy_major_version", lambda: rclpy_version)
    environment["ROS_STATIC_PEERS"] = "127.0.0.2; 127.0.0.3;"
    addresses = generate_profile(tmp_path).findall(".//{*}initialPeersList//{*}address")
    assert [address.text for address in addresses] == expected


def test_large_best_effort_clouds_arrive_from_an_unchanged_driver(harness):
    if _read_receive_buffer_limit() < 4 << 20:
        pytest.skip("needs net.core.rmem_max of 4 MiB")
    harness.start_node("encoder", fields="x,y,z")
    frames = harness.collect_messages("/points/octattention", CompressedCloud)
    publisher = harness.create_publisher("/points", reliability=ReliabilityPolicy.BEST_EFFORT)
    points = np.zeros(1000, [*((axis, "f4") for axis in "xyz"), ("padding", "u1", 2000)])
    for _ in range(10):
        sent = create_cloud_message(points)
        assert harness.publish_and_receive(publisher, sent, frames).header == sent.header


def test_frames_cross_a_link_domain_whatever_the_encoder_profile(tmp_path):
    """Runs `check_link` in a network namespace, where the SUBNET range reaches nothing."""
    setup = "ip link set lo up multicast on && ip route add 224.0.0.0/4 dev lo"
    if subprocess.run(["sh", "-c", f"unshare -rn sh -c '{setup}'"], capture_output=True).returncode:
        pytest.skip("needs network namespaces and iproute2")
    command = [sys.executable, "-c", "import sys, test_launch; test_launch.check_link(sys.argv[1])"]
    python_path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    subprocess.run(
        ["unshare", "-rn", "sh", "-c", f'{setup} && exec "$@"', "sh", *command, tmp_path],
        env=os.environ | {"PYTHONPATH": python_path},
        cwd=tmp_path,
        check=True,
        timeout=600,
    )


def check_link(directory):
    from node_harness import NodeHarness

    with NodeHarness(Path(directory)) as harness:
        clouds = harness.collect_messages("/points/decoded")
        subnet = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"}
        with override_environment(subnet):
            harness.start_node("decoder", link_domain=42)
        large_clouds = {get_profile_variable(): LARGE_CLOUDS_PROFILE}
        large_datagrams = {TRANSPORTS_VARIABLE: "UDPv4"}
        (user_profile := Path(directory, "user.xml")).write_text("<profiles/>")
        large_datagrams[get_profile_variable()] = str(user_profile)
        for variables in (large_clouds, large_datagrams):
            with override_environment(subnet | variables):
                encoder = harness.start_node("encoder", link_domain=42)
            harness.statuses.clear()
            publisher, sent = (
                harness.create_publisher("/points"),
                create_cloud_message(create_sweep("velodyne_flat", 32, 512)),
            )
            assert_same_cloud(sent, harness.publish_and_receive(publisher, sent, clouds))
            encoder.terminate(), encoder.wait()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_does_not_wait_for_kernel_compilation(
    harness, tmp_path, monkeypatch, stop_signal
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache_directory := tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_CACHE_LOCATOR_CLASSES", raising=False)
    with run_node_process("encoder_node", {}, log=subprocess.PIPE) as process:
        harness.wait_until(lambda: any(cache_directory.rglob("*.nbc")), 300)
        process.send_signal(stop_signal)
        _, log = process.communicate(timeout=60)
    assert (process.returncode, log) == (0, b"stopping during startup or kernel compilation\n")


def test_demo_rejects_a_wrong_cloud():
    points = create_sweep("velodyne_flat")
    sent, other_sweep = create_cloud_message(points), create_cloud_message(points)
    assert verify_message(sent, sent, 0.02) == 0
    with pytest.raises(ValueError, match="header is"):
        verify_message(sent, other_sweep, 0.02)
    (moved_points := points.copy())["x"][-1] += 0.03
    (moved := create_cloud_message(moved_points)).header = sent.header
    with pytest.raises(ValueError, match="moved"):
        verify_message(sent, moved, 0.02)


def test_sensor_node_publishes_sweeps(harness):
    clouds = harness.collect_messages("/points")
    with run_node_process("sensor_node", {"driver": "velodyne_flat"}) as process:
        assert harness.wait_until(lambda: clouds)[0].width > 0
    assert process.returncode == 0


@pytest.fixture
def start_launch(harness):
    pytest.importorskip("ros2launch", reason="it comes with ROS")

    def stop_process(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
        process.wait(60)

    def launch_process(*arguments):
        log = harness.enter_context((harness.directory / "launch.log").open("w"))
        command = ["ros2", "launch", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        harness.callback(stop_process, process)
        return process

    return launch_process


def get_parameters(harness, node_name, *names):
    harness.wait_until(
        lambda: any(s.hardware_id == node_name for s in harness.statuses.values()), 300
    )
    client = harness.node.create_client(GetParameters, f"{node_name}/get_parameters")
    harness.wait_until(client.service_is_ready)
    harness.wait_for_discovery()
    response = client.call_async(GetParameters.Request(names=names))
    harness.wait_until(response.done)
    return [parameter_value_to_python(value) for value in response.result().values]


def test_each_include_gets_only_the_arguments_passed_to_it(harness, start_launch, tmp_path):
    path = Path(get_package_prefix("octattention_ros"), "share/octattention_ros/launch")
    (tmp_path / "parent.launch.xml").write_text(f"""<launch>
      <arg name="model" default="robot.urdf"/>
      <arg name="name" default="not a node name"/>
      <include file="{path}/encoder.launch.py">
        <arg name="max_range" value="5"/><arg name="fields" value="x,y,z"/>
      </include>
      <include file="{path}/encoder.launch.py"><arg name="topics" value="/rear"/></include>
      <arg name="threads" default="many"/>
      <log message="threads are $(var threads), model is $(var model)"/>
    </launch>""")
    start_launch(tmp_path / "parent.launch.xml")
    names = "max_range", "fields", "model", "topics"
    assert get_parameters(harness, "/encoder_node", *names) == [5, "x,y,z", "auto", ["/points"]]
    assert get_parameters(harness, "/encoder_node_2", *names) == [0, "all", "auto", "/rear"]
    assert "threads are many, model is robot.urdf" in harness.read_log("launch")


def test_namespace_name_and_sim_time_apply_above_the_parameter_file(
    harness, start_launch, tmp_path
):
    (path := tmp_path / "a.yaml").write_text(
        "decoder_node: {ros__parameters: {stale_after: 9, threads: 3}}"
    )
    arguments = "namespace:=desk", "name:=front", "use_sim_time:=True", "threads:=1", "thread:=4"
    start_launch("octattention_ros", "decoder.launch.py", f"decoder_config:={path}", *arguments)
    names = "use_sim_time", "stale_after", "threads"
    assert get_parameters(harness, "/desk/front", *names) == [True, 9, 1]
    assert "'thread'; the nearest is 'threads'" in harness.read_log("launch")


def test_show_args_lists_the_real_defaults(harness, start_launch):
    assert start_launch("octattention_ros", "encoder.launch.py", "--show-args").wait(60) == 0
    defaults = dict(re.findall(r"'(\w+)':\n.*\n +\(default: '(.*)'\)", harness.read_log("launch")))
    expected = {"max_error": "0.02", "topics": "/points", "keep_order": "true", "model": "auto"}
    assert expected.items() <= defaults.items()


def test_dead_recorder_fails_the_launch(harness, start_launch, tmp_path):
    (tmp_path / "file").touch()
    process = start_launch("octattention_ros", "encoder.launch.py", f"record:={tmp_path}/file/bag")
    assert process.wait(120) == 1
    assert re.search(
        r"recording to .*/file/bag failed: recorder-\d exited", harness.read_log("launch")
    )
