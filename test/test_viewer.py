"""`octattention view` on recorded sources, through Rerun's files and Foxglove's protocol."""

import http.client
import ipaddress
import re
import socket
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from support import create_cloud, create_stationary_sweeps, create_sweep
from viewer_support import (
    AGE,
    PERIOD,
    START_TIME,
    connect_foxglove,
    extract_points,
    read_recording,
    run_with_client,
    serialise_transform,
    stack_coordinates,
    wait_for_url,
    write_bag,
)
from websockets.exceptions import InvalidStatus

from octattention_ros import bags, cli, codec, files
from octattention_ros.bags.records import Message, Topic
from octattention_ros.cloud import Cloud, extract_valid_xyz
from octattention_ros.viewer import colours
from octattention_ros.viewer.rerun_layout import get_cloud_path, get_frame_path, get_metric_path
from octattention_ros.viewer.transforms import parse_transforms

MAX_ERROR, SWEEP_COUNT = 0.05, 4
BLUE, RED = 0x465AFFFF, 0xFA3228FF
POSITIONS = get_cloud_path("/points"), "Points3D:positions"
TRIANGLE = [[1, 0, 0], [0, 2, 1], [0, 0, 3]]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def sweeps():
    return create_stationary_sweeps(SWEEP_COUNT, beams=16, firings=128)


@pytest.fixture(scope="module")
def original_bag(tmp_path_factory, sweeps):
    return write_bag(tmp_path_factory.mktemp("viewer") / "drive", sweeps)


@pytest.fixture(scope="module")
def compressed_bag(original_bag):
    path = original_bag.with_name("small")
    settings = {"model": "realtime", "max_error": MAX_ERROR, "keyframe_interval": SWEEP_COUNT}
    bags.compress(original_bag, path, verify=False, **settings)
    return path


def save_recording(*arguments):
    assert cli.main(["view", *map(str, arguments), "--save", "out.rrd", "--force"]) == 0
    return read_recording("out.rrd")


def get_metric(rows, name):
    return [values[0] for _, values in rows[get_metric_path("/points", name), "Scalars:scalars"]]


def get_statuses(rows):
    return [values[0] for _, values in rows["/status", "TextDocument:text"]]


def list_blueprint_values(component):
    rows = read_recording("out.rrd", is_blueprint=True)
    return [row[1][0] for key, values in rows.items() if key[1] == component for row in values]


def test_recording_has_the_decoded_sweeps_their_errors_plots_and_tf(
    compressed_bag, original_bag, sweeps
):
    rows = save_recording(compressed_bag, "--compare", original_bag, "--frame", "odom")
    decoded = [stack_coordinates(sweep.points) for sweep in bags.clouds(compressed_bag)]
    errors = [
        np.linalg.norm(xyz - stack_coordinates(points), axis=1)
        for xyz, points in zip(decoded, sweeps, strict=True)
    ]
    assert [time for time, _ in rows[POSITIONS]] == [PERIOD * i for i in range(SWEEP_COUNT)]
    for index, xyz in enumerate(decoded):
        np.testing.assert_array_equal(rows[POSITIONS][index][1], xyz)
        assert rows[POSITIONS[0], "Points3D:colors"][index][1][errors[index].argmax()] == RED
        assert rows[POSITIONS[0], "colors1"][index][1][xyz[:, 2].argmin()] == BLUE
    assert get_metric(rows, "max_error") == pytest.approx([e.max() for e in errors], rel=1e-4)
    assert get_metric(rows, "error_bound") == [MAX_ERROR] * SWEEP_COUNT
    assert get_metric(rows, "age") == [AGE / 1e9] * SWEEP_COUNT
    bit_counts = np.array(get_metric(rows, "bits_per_point")) * len(sweeps[0])
    assert bit_counts.sum() / 8 < sweeps[0].nbytes
    assert get_metric(rows, "megabits_per_second")[-1] == pytest.approx(bit_counts[1:].mean() / 1e5)
    translations = rows[get_frame_path("base"), "Transform3D:translation"]
    assert [values[0, 0] for _, values in translations] == list(range(SWEEP_COUNT))
    assert rows[get_frame_path("lidar"), "Transform3D:parent_frame"] == [(-1, ["base"])]
    assert set(list_blueprint_values("SpatialInformation:target_frame")) == {"odom"}


def test_time_range_decodes_from_the_keyframe_and_keeps_static_tf(compressed_bag):
    rows = save_recording(compressed_bag, "--start", 0.2, "--end", 0.3, "--frame", "map")
    ((time, xyz),) = rows[POSITIONS]
    assert time == 2 * PERIOD
    np.testing.assert_array_equal(
        xyz, stack_coordinates(bags.SweepSequence(compressed_bag)[2].points)
    )
    assert (get_frame_path("lidar"), "Transform3D:translation") in rows
    assert "no transform from lidar to map" in get_statuses(rows)[-1]
    rows = save_recording(compressed_bag, "--interval", 0.2)
    assert [time for time, _ in rows[POSITIONS]] == [0, 2 * PERIOD]


def test_original_is_matched_by_stamp_and_a_missing_one_is_reported(compressed_bag, sweeps, capsys):
    write_bag(Path("later"), sweeps[:3], log_time_offset=PERIOD)
    rows = save_recording(compressed_bag, "--compare", "later", "--start", 0.1)
    assert len(rows[POSITIONS]) == 3
    assert len(errors := get_metric(rows, "max_error")) == 2
    assert max(errors) <= MAX_ERROR
    assert "no cloud with its stamp" in capsys.readouterr().out


def test_corrupt_and_empty_clouds_do_not_end_the_view(sweeps, capsys):
    write_bag(Path("drive"), [sweeps[0][:0], b"\0\1\0\0corrupt", sweeps[0]])
    rows = save_recording("drive")
    assert [len(xyz) for _, xyz in rows[POSITIONS]] == [0, len(sweeps[0])]
    assert "a message on /points is skipped" in capsys.readouterr().out


@pytest.mark.parametrize("type_name", ["tf2_msgs/TFMessage", "tf/tfMessage"])
def test_ros1_transforms_are_parsed(type_name):
    data = serialise_transform(0, "/odom", "/base", 2.0, "ros1")
    transforms = parse_transforms(Message(Topic("/tf", type_name, "ros1"), 0, 0, 0, data))
    assert transforms == [("odom", "base", (2, 0, 0), (0, 0, 0, 1))]


def test_names_stay_text():
    topic, field = "/a b/**/$origin\n- ![x](http://localhost/x)", "<b>**f**</b>"
    write_bag(Path("drive"), [create_cloud(TRIANGLE, **{field: np.arange(3.0)})], topic)
    rows = save_recording("drive", "--colour", field)
    (path,) = [path for path, component in rows if component == "Points3D:colors"]
    assert re.fullmatch(r"/clouds/(\\.|[\w.{}-])+", path)
    assert get_statuses(rows)[0].startswith(f"{topic}: 3 points")
    assert rows["/status", "TextDocument:media_type"][0][1] == ["text/plain"]
    assert field in list_blueprint_values("ViewBlueprint:display_name")


def test_directory_of_frames_is_compared_with_files_of_the_same_name(sweeps):
    encoder = codec.Encoder(model="realtime", max_error=MAX_ERROR, keyframe_interval=4)
    Path("scans").mkdir(), Path("frames").mkdir()
    for index, points in enumerate(sweeps[:2]):
        files.write_cloud(Path(f"scans/{index}.pcd"), Cloud(points))
        Path(f"frames/{index}.pcd.oct").write_bytes(encoder.encode(points))
    rows = save_recording("frames", "--compare", "scans", "--start", 0.1)
    assert [len(xyz) for _, xyz in rows[POSITIONS]] == [len(sweeps[1])]
    assert 0 < get_metric(rows, "max_error")[0] <= MAX_ERROR


def test_file_shows_valid_points_and_is_compared_in_any_order():
    points = create_sweep(beams=8, firings=64)
    files.write_cloud(Path("sweep.pcd"), Cloud(points))
    files.write_cloud(Path("reversed.pcd"), Cloud(points.reshape(-1)[::-1]))
    rows = save_recording("sweep.pcd", "--compare", "reversed.pcd", "--colour", "all")
    np.testing.assert_array_equal(rows[POSITIONS][0][1], extract_valid_xyz(points))
    assert get_metric(rows, "max_error") == [0]
    assert set(points.dtype.names) < set(list_blueprint_values("ViewBlueprint:display_name"))


def test_map_coordinates_keep_their_precision():
    xyz = np.array(TRIANGLE) * 0.001 + [500_000, 5_400_000, 0]
    files.write_cloud(Path("utm.ply"), Cloud(create_cloud(xyz, "f8")))
    rows = save_recording("utm.ply")
    (offset,) = [rows[key][0][1] for key in rows if key[1] == "Transform3D:translation"]
    np.testing.assert_allclose(rows[POSITIONS][0][1] + offset.astype(float), xyz, 0, 3e-4)


@pytest.mark.parametrize(
    "columns",
    [
        {"rgb": np.array([0xFF0000, 0xFF00, 0xFF], "u4").view("f4")},
        {"rgba": np.array([0xFFFF0000, 0xFF00, 0xFF], "u4")},
        *(
            dict(zip(("red", "green", "blue"), np.eye(3, dtype=dtype) * maximum, strict=True))
            for dtype, maximum in [("u1", 255), ("u2", 65535), ("u2", 255), ("f4", 1)]
        ),
    ],
)
def test_colour_fields_are_the_default_and_are_shown_as_they_are(columns):
    points = create_cloud(TRIANGLE, intensity=np.arange(3.0), **columns)
    assert colours.select_default_fields(points) == ["rgb", "z"]
    for byte_order in "<>":
        colouring = colours.compute_colouring(
            points.astype(points.dtype.newbyteorder(byte_order)), "rgb"
        )
        assert colouring.colours.tolist() == [0xFF0000FF, 0x00FF00FF, 0x0000FFFF]


def test_constant_intensity_is_not_the_default_and_non_finite_values_are_grey():
    points = create_cloud(TRIANGLE, intensity=np.zeros(3), reflectivity=np.array([1, np.nan, 2]))
    assert colours.select_default_fields(points) == ["reflectivity", "z"]
    colouring = colours.compute_colouring(points, "reflectivity")
    assert colouring.colours.tolist() == [BLUE, 0x808080FF, RED]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("/points", "does not exist; a live source is ros:TOPIC"),
        (".", "is not a bag, a cloud file"),
        ("BAG --colour ring", "--colour must name fields of /points, ['x', 'y', 'z']"),
        ("BAG --topics /other", "topics must be among"),
        ("BAG --start 5", "select nothing of the 0.3 s"),
        ("BAG --start 0.11 --end 0.12", "no readable sweep"),
        ("BAG --interval -1", "--interval must be 0 or more"),
        ("BAG --compare missing", "missing does not exist"),
        ("ros:/points --compare BAG", "--compare does not apply to a live source"),
        ("zenoh:", "requires an address"),
    ],
)
def test_invalid_input_gives_one_line_and_no_file(
    arguments, expected_message, original_bag, capsys
):
    arguments = [str(original_bag) if item == "BAG" else item for item in arguments.split()]
    assert cli.main(["view", *arguments, "--save", "out.rrd"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("module", "option"), [("rerun", "--web"), ("foxglove", "--foxglove")])
def test_missing_extra_names_the_install_command(module, option, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert cli.main(["view", "sweep.pcd", option]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("pip install 'rerun-sdk==0.47.*' foxglove-sdk")


def test_port_in_use_is_reported(original_bag, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        assert cli.main(["view", str(original_bag), "--foxglove", "--port", port]) == 1
    assert f"cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err


def list_listening_addresses():
    connections = psutil.Process().net_connections()
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


def assert_only_the_gateway_is_public(url, earlier_addresses):
    addresses = list_listening_addresses() - earlier_addresses
    assert all(ipaddress.ip_address(host).is_loopback for host, _ in addresses)
    assert [port for host, port in addresses if host == "127.0.0.1"] == [urlsplit(url).port]


def test_foxglove_client_plays_and_seeks_a_bag_with_its_other_topics(compressed_bag, original_bag):
    expected_sweeps, earlier_addresses = (
        list(bags.clouds(compressed_bag)),
        list_listening_addresses(),
    )
    topics = "/points", "/notes", "/points/octattention/metrics"

    def check_server(lines):
        assert_only_the_gateway_is_public(url := wait_for_url(lines), earlier_addresses)
        with connect_foxglove(url) as client:
            assert {"time", "playbackControl"} <= set(client.server_info["capabilities"])
            client.control_playback(is_playing=False)
            client.subscribe(*topics)
            client.control_playback(is_playing=True)
            for index, sweep in enumerate(expected_sweeps):
                assert client.receive("/notes")[1].data == str(index)
                log_time, message = client.receive("/points")
                assert (log_time, message.header.frame_id) == (sweep.log_time, "lidar")
                points = extract_points(message)
                np.testing.assert_array_equal(
                    stack_coordinates(points), stack_coordinates(sweep.points)
                )
                metrics = client.receive(topics[2])[1]
                assert metrics["max_error"] == points["position_error"].max() <= MAX_ERROR
            assert client.receive("playback")[0] == "ended"
            client.subscribe("/tf_static")
            assert client.receive("/tf_static")[1].transforms[0].child_frame_id == "lidar"
            client.control_playback(is_playing=False, seek_time=START_TIME + 2 * PERIOD)
            assert client.receive("playback") == ("paused", START_TIME + 2 * PERIOD, True)
            assert client.receive("/points")[0] == expected_sweeps[2].log_time

    run_with_client(
        [compressed_bag, "--compare", original_bag, "--foxglove", "--port=0"], check_server
    )


def test_foxglove_serves_a_file_to_each_allowed_origin_and_no_other():
    points = create_cloud(TRIANGLE, time=np.arange(3, dtype="u8"))
    files.write_cloud(Path("sweep.pcd"), Cloud(points))

    def check_server(lines):
        url = wait_for_url(lines)
        for origin in ("https://other.example", "null", "http://localhost:1"):
            with pytest.raises(InvalidStatus, match="403"), connect_foxglove(url, origin):
                pass
        for origin in (None, "https://own.example"):
            with connect_foxglove(url, origin) as client:
                client.subscribe("/points")
                received = extract_points(client.receive("/points")[1])
                assert received.tolist() == points.tolist()
                assert received.dtype["time"] == "f8"

    options = "--foxglove", "--port=0", "--allow-origin=https://own.example/"
    run_with_client(["sweep.pcd", *options], check_server)


def test_web_viewer_is_private_and_a_long_bag_stops_at_the_memory_limit(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    write_bag(Path("drive"), [create_cloud(np.ones((40_000, 3)))] * 4)
    earlier_addresses = list_listening_addresses()
    stream_path = "/rerun.sdk_comms.v1alpha1.MessageProxyService/ReadMessages"

    def check_server(lines):
        assert_only_the_gateway_is_public(url := wait_for_url(lines), earlier_addresses)
        assert "continue with --start 0.2," in lines.get()
        host = urlsplit(url).netloc

        def send_request(path, body=None, size=None, **headers):
            with closing(http.client.HTTPConnection(host)) as connection:
                headers["Content-Type"] = "application/grpc-web+proto"
                connection.request("POST" if body else "GET", path, body, headers)
                with connection.getresponse() as response:
                    return response, response.read(size)

        response, page = send_request(send_request("/")[0].getheader("Location"))
        assert response.getheader("Content-Security-Policy").startswith("default-src 'self'")
        assert b'name="rerun-analytics" content="off"' in page
        assert not re.search(rb"<(link|script|img)[^>]*https?://", page)
        assert send_request("/re_viewer_bg.wasm", size=4)[1] == b"\0asm"
        empty_request = bytes(5)
        assert b"octattention" in send_request(stream_path, empty_request, 300, Origin=url[:-1])[1]
        # The last is a page whose DNS name has been rebound to this machine.
        for headers in (
            {"Origin": "https://app.rerun.io"},
            {"Origin": "http://other.example:1", "Host": "other.example:1"},
        ):
            assert send_request(stream_path, **headers)[0].status == 403

    run_with_client(["drive", "--port=0", "--memory-limit=1"], check_server)
