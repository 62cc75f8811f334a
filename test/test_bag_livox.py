"""Livox `CustomMsg` topics are converted and restored. rosbags writes and reads the messages."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from test_bags import read_bag_contents, run_command

from octattention_ros import bags
from octattention_ros.bags.messages import FRAME_TYPE
from octattention_ros.codec.verification import verify_reconstruction

MESSAGE_FIELDS = (
    "uint64 timebase  # of the first point\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd"
)
POINT_FIELDS = (
    "offset_time:uint32 x:float32 y:float32 z:float32 reflectivity:uint8 tag:uint8 line:uint8"
)
# The first release of the ROS 1 driver.
EARLY_MESSAGE_FIELDS = MESSAGE_FIELDS.replace("uint32", "uint32 timestep\nuint32")
EARLY_POINT_FIELDS = "x:float32 y:float32 z:float32 reflectivity:uint8 line:uint8"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_points(point_count, point_fields):
    rng = np.random.default_rng(point_count)
    points = np.zeros(point_count, [tuple(field.split(":")) for field in point_fields.split()])
    for name in points.dtype.names:
        points[name] = rng.uniform(1, 5 if name in "xyz" else 200, point_count)
    points[::9] = 0  # no return
    return points


def write_livox_bag(
    storage,
    package="livox_ros_driver2",
    message_fields=MESSAGE_FIELDS,
    point_fields=POINT_FIELDS,
    point_counts=(60, 0, 1, 61),
):
    """Write one message for each of `point_counts`, and a second topic without messages."""
    is_ros1, type_name = storage == "ros1", f"{package}/msg/CustomMsg"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    point_lines = [" ".join(field.split(":")[::-1]) for field in point_fields.split()]
    store.register(get_types_from_msg("\n".join(point_lines), f"{package}/msg/CustomPoint"))
    definition = f"std_msgs/Header header\n{message_fields}\nCustomPoint[] points"
    store.register(get_types_from_msg(definition, type_name))
    types, path = store.types, Path("in.bag" if is_ros1 else "in")
    writer = rosbag1.Writer(path)
    if not is_ros1:
        writer = rosbag2.Writer(
            path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()]
        )
    with writer:
        connection = writer.add_connection("/livox/lidar", type_name, typestore=store)
        writer.add_connection("/silent", type_name, typestore=store)
        for index, point_count in enumerate(point_counts):
            stamp = types["builtin_interfaces/msg/Time"](index, 5)
            # The length of frame_id changes the padding of CDR.
            header = types["std_msgs/msg/Header"](*[index] * is_ros1, stamp, "livox"[: index + 2])
            rows = create_points(point_count, point_fields).tolist()
            message = types[type_name](
                header=header,
                timebase=2**63 + index,
                point_num=point_count + (index == 3),
                lidar_id=192,
                rsvd=np.array([1, 2, index], np.uint8),
                points=[types[f"{package}/msg/CustomPoint"](*row) for row in rows],
                **({"timestep": 10} if "timestep" in message_fields else {}),
            )
            serialise = store.serialize_ros1 if is_ros1 else store.serialize_cdr
            writer.write(connection, index + 1, serialise(message, type_name))
    return path


def read_type_hashes(path):
    with (rosbag1.Reader if path.endswith(".bag") else rosbag2.Reader)(Path(path)) as reader:
        return {connection.topic: connection.digest for connection in reader.connections}


@pytest.mark.parametrize(
    "arguments",
    [
        ("ros1", "livox_ros_driver"),
        ("ros1", "livox_ros_driver", EARLY_MESSAGE_FIELDS, EARLY_POINT_FIELDS),
        ("mcap", "livox_ros_driver2"),
        ("sqlite3", "fork", MESSAGE_FIELDS, "time:float64 x:float32 y:float32 z:float32 a:uint8"),
    ],
)
def test_lossless_round_trip_restores_each_byte_and_the_type_hash(arguments):
    source = write_livox_bag(*arguments)
    compressed, restored = f"small{source.suffix}", f"back{source.suffix}"
    assert bags.compress(source, compressed, max_error=0).topics["/livox/lidar"].converted == 4
    assert read_bag_contents(compressed)[1]["/livox/lidar/octattention"][0] == FRAME_TYPE
    bags.decompress(compressed, restored)
    (expected, expected_topics), (actual, actual_topics) = map(
        read_bag_contents, (source, restored)
    )
    assert actual_topics == expected_topics
    assert [row[:2] for row in actual["/livox/lidar"]] == [
        row[:2] for row in expected["/livox/lidar"]
    ]
    expected_hashes = read_type_hashes(str(source))
    if arguments[0] == "mcap":  # rosbags stores no hash in a channel, so none is derived
        expected_hashes["/livox/lidar"] = ""
    assert read_type_hashes(restored) == expected_hashes


def test_clouds_and_export_read_both_forms():
    source, expected = write_livox_bag("mcap"), create_points(61, POINT_FIELDS)[None]
    assert run_command("bag compress in small") == 0
    sweep = list(bags.clouds(source))[3]
    assert (sweep.stamp, sweep.frame_id) == (3 * 10**9 + 5, "livox")
    assert np.array_equal(sweep.points, expected)
    bags.export_clouds("small", "out", file_format="npy")
    assert verify_reconstruction(expected, np.load(f"out/livox/lidar/{4:019}.npy"), 0.02) > 0


def test_dropped_fields_are_zero_and_point_num_follows_a_crop():
    write_livox_bag("mcap", point_counts=[60])
    bags.compress("in", "small", fields="x,y,z,line", max_range=5)
    bags.decompress("small", "back")
    ((_, _, message),) = read_bag_contents("back")[0]["/livox/lidar"]
    points = create_points(60, POINT_FIELDS)
    kept_points = points[np.linalg.norm(points[["x", "y", "z"]].tolist(), axis=1) <= 5]
    assert message.point_num == len(message.points) == len(kept_points) < 60
    expected_values = [(line, 0) for line in kept_points["line"]]
    assert [(point.line, point.tag) for point in message.points] == expected_values


@pytest.mark.parametrize(
    ("point_fields", "converted_count"), [(POINT_FIELDS, 1), (f"{POINT_FIELDS} a:float32", 0)]
)
def test_bag_without_definitions_is_converted_only_if_the_standard_one_fits(
    point_fields, converted_count
):
    write_livox_bag("sqlite3", point_fields=point_fields, point_counts=[60])
    with closing(sqlite3.connect("in/in.db3")) as database, database:
        database.execute("DELETE FROM message_definitions")
        database.execute("UPDATE topics SET type_description_hash = ''")
    report = bags.compress("in", "small").topics["/livox/lidar"]
    assert (report.converted, report.copied.total()) == (converted_count, 1 - converted_count)


def test_unrelated_type_with_the_same_name_is_copied():
    write_livox_bag("mcap", "other", point_fields="u:float32 v:float32", point_counts=[5])
    assert bags.compress("in", "small").notes[0].startswith("No PointCloud2 or Livox CustomMsg")
    assert (
        read_bag_contents("small")[0]["/livox/lidar"][0][:2]
        == read_bag_contents("in")[0]["/livox/lidar"][0][:2]
    )
