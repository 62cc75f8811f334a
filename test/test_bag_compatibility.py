"""Compatibility with the bags that rosbag2, rosbag, zstd and rclpy read and write."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mcap.reader
import pytest
import yaml
import zstandard
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from support import create_sweep
from test_bags import (
    CLOUD_TYPE,
    ROS1_TYPESTORE,
    ROS2_TYPESTORE,
    STRING_TYPE,
    create_bag,
    list_directory,
    read_bag_contents,
    run_command,
    serialise_cloud_message,
    write_bare_mcap,
    write_splits,
)

from octattention_ros import bags
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.layout import is_bag
from octattention_ros.bags.records import Message


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_metadata(directory, loader=yaml.SafeLoader):
    text = Path(directory, "metadata.yaml").read_text()
    return yaml.load(text, loader)["rosbag2_bagfile_information"]


def replace_in_metadata(directory, pattern, replacement):
    path = Path(directory, "metadata.yaml")
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count
    path.write_text(text)


def decompress_zstd(path):
    with zstandard.open(path) as file:
        return file.read()


@pytest.mark.parametrize("suffix", ["mcap.zstd", "db3.zstd", "mcap.zst", "bag.zst"])
def test_zstd_output_is_compressed_and_restores(suffix):
    storage = {"mcap": "mcap", "db3": "sqlite3", "bag": "ros1"}[suffix.split(".")[0]]
    path = create_bag("in", storage, 1)
    path = path if storage == "ros1" else next(path.glob("in.*"))
    Path(f"run.{suffix}").write_bytes(zstandard.compress(path.read_bytes()))
    assert run_command(f"bag compress run.{suffix} small.{suffix}") == 0
    assert decompress_zstd(f"small.{suffix}")[:8] == path.read_bytes()[:8]
    assert run_command(f"bag decompress small.{suffix} {Path(f'back.{suffix}').stem}") == 0
    assert len(list(bags.clouds(Path(f"back.{suffix}").stem))) == 1


def test_rosbags_reads_a_split_of_several_zstd_frames(monkeypatch):
    monkeypatch.setattr("octattention_ros.bags.zstd_file._FRAME_CONTENT_BYTES", 1000)
    bags.compress(create_bag("in", "sqlite3", 1, compression_mode="FILE"), "out")
    assert len(read_bag_contents("out")[0]["/points/octattention"]) == 1


def test_unquoted_custom_data_stays_text():
    values = ["1.10", "0012", "12:30:45", "NO", "1e3", "2024-13-45", "true", "=", "7", "null"]
    expected = {str(index): value for index, value in enumerate(values)}
    lines = "\n    ".join(f"{key}: {value}" for key, value in expected.items())
    replace_in_metadata(create_bag("in", count=1), "driver: .*", lines)
    assert run_command("bag compress in out.mcap") == 0
    assert run_command("bag decompress out.mcap back --container rosbag2-sqlite3") == 0
    assert load_metadata("back")["custom_data"] == expected
    with rosbag2.Reader("back") as reader:  # YAML 1.2
        assert len(list(reader.messages())) == 2
    assert "'1e3'" in Path("back/metadata.yaml").read_text()


@pytest.mark.parametrize("content", [b"", b"\x89MCAP0\r\n", bytes(4096)])
def test_unwritten_last_split_keeps_the_other_splits(content):
    write_splits("in", [[("/a", index, b"\0\1\0\0")] for index in range(2)], STRING_TYPE)
    Path("in/a_2.mcap").write_bytes(content)
    assert run_command("bag compress in out") == 3
    assert list_directory("out") == ["a_0.mcap", "a_1.mcap", "metadata.yaml"]


@pytest.mark.parametrize("indexes", [(0, 1, 2), (9, 10, 11)])
def test_crashed_lyrical_recording_is_one_bag_in_index_order(indexes):
    write_splits("in", [[("/a", index, b"\0\1\0\0")] for index in indexes], STRING_TYPE)
    times = "10_00_58", "10_01_08", "10_01_18"
    names = [f"{i}_my_run_2026_07_01-{time}.mcap" for i, time in zip(indexes, times, strict=True)]
    for index, name in enumerate(names):
        Path(f"in/a_{index}.mcap").rename(f"in/{name}")
    assert run_command("bag compress in out") == 3
    assert load_metadata("out")["relative_file_paths"] == names
    shutil.copy(f"in/{names[0]}", f"in/{indexes[0]}_my_run_2026_07_02-09_00_00.mcap")
    assert not is_bag(Path("in"))


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("truncated_name", [None, "a_0.mcap", "a_0.mcap.zstd"])
def test_uncompressed_copy_of_a_split_belongs_to_the_bag(truncated_name, has_metadata):
    create_bag("in", count=1, compression_mode="FILE")
    Path("in/in.mcap.zstd").rename("in/a_0.mcap.zstd")
    replace_in_metadata("in", r"in\.mcap", "a_0.mcap")
    Path("in/a_0.mcap").write_bytes(decompress_zstd("in/a_0.mcap.zstd"))
    if truncated_name:
        Path("in", truncated_name).write_bytes(Path("in", truncated_name).read_bytes()[:900])
    if not has_metadata:
        Path("in/metadata.yaml").unlink()
    assert run_command("bag compress in out") == (0 if has_metadata else 3)
    assert list_directory("out") == ["a_0.mcap.zstd", "metadata.yaml"]
    assert len(read_bag_contents("out")[0]["/points/octattention"]) == 1


@pytest.mark.parametrize("version", [None, 3, 9])
def test_metadata_has_every_key_that_rosbag2_requires(version):
    if version:
        replace_in_metadata(create_bag("in", count=1), "version: 9", f"version: {version}")
        replace_in_metadata("in", r"  ros_distro: .*\n|  custom_data:\n.*\n", "")
    bags.compress("in" if version else write_bare_mcap("in.mcap"), "out", container="rosbag2-mcap")
    metadata = load_metadata("out")
    assert metadata["version"] >= 4  # or rosbag2 resolves paths against the parent directory
    assert metadata["custom_data"] == {} or version
    for key in ("ros_distro", "compression_format", "compression_mode", "storage_identifier"):
        assert isinstance(metadata[key], str)
    assert isinstance(metadata["custom_data"], dict)
    assert metadata["files"][0]["path"] == metadata["relative_file_paths"][0] == "in.mcap"


@pytest.mark.parametrize(("storage", "suffix"), [("mcap", "mcap"), ("sqlite3", "db3")])
def test_message_compression_is_detected_without_metadata(storage, suffix):
    create_bag("in", storage, 2, compression_mode="MESSAGE")
    Path("in/metadata.yaml").unlink()
    Path(f"in/in.{suffix}").rename(f"in/in_0.{suffix}")
    assert run_command("bag compress in out") == 3
    assert load_metadata("out")["compression_mode"].lower() == "message"
    assert len(read_bag_contents("out")[0]["/points/octattention"]) == 2
    assert run_command(f"bag compress in/in_0.{suffix} out.{suffix}") == 0
    assert len(list(bags.clouds(f"out.{suffix}"))) == 2


def test_ros1_connection_header_is_copied_without_decoding():
    with rosbag1.Writer("in.bag") as writer:
        options = {"msgdef": "string data # @@", "md5sum": "*", "callerid": "/@@"}
        writer.write(writer.add_connection("/a", STRING_TYPE, **options), 1, bytes(4))
        connection = writer.add_connection("/points", CLOUD_TYPE, typestore=ROS1_TYPESTORE)
        writer.write(
            connection,
            2,
            ROS1_TYPESTORE.serialize_ros1(
                serialise_cloud_message(ROS1_TYPESTORE, create_sweep(), 0), CLOUD_TYPE
            ),
        )
    data = Path("in.bag").read_bytes()
    Path("in.bag").write_bytes(data.replace(b"# @@", b"# \xa1\xe3").replace(b"=/@@", b"=/\xa1\xe3"))
    assert bags.compress("in.bag", "out.bag").topics["/points"].converted == 1
    data = Path("out.bag").read_bytes()
    assert b"message_definition=string data # \xa1\xe3" in data
    assert b"callerid=/\xa1\xe3" in data


def test_bag_without_clouds_does_not_grow(capsys):
    writer = rosbag1.Writer("in.bag")
    writer.set_compression(rosbag1.Writer.CompressionFormat.BZ2)
    with writer:
        connection = writer.add_connection("/a", STRING_TYPE, typestore=ROS1_TYPESTORE)
        for index in range(200):
            writer.write(
                connection,
                index,
                ROS1_TYPESTORE.serialize_ros1(
                    ROS1_TYPESTORE.types[STRING_TYPE]("x" * 99), STRING_TYPE
                ),
            )
    assert run_command("bag compress in.bag out.bag") == 0
    assert "No PointCloud2 or Livox CustomMsg topic was found" in capsys.readouterr().out
    assert Path("out.bag").stat().st_size <= Path("in.bag").stat().st_size
    assert b"compression=bz2" in Path("out.bag").read_bytes()


@pytest.mark.parametrize("compression", ["", "lz4", "zstd"])
def test_mcap_chunk_compression_is_kept(compression):
    algorithm = mcap.writer.CompressionType[compression.upper() or "NONE"]
    bags.compress(write_bare_mcap("in.mcap", compression=algorithm), "out.mcap")
    with Path("out.mcap").open("rb") as file:
        chunks = mcap.reader.make_reader(file).get_summary().chunk_indexes
    assert {chunk.compression for chunk in chunks} == {compression}


@pytest.mark.parametrize("version", [4, None])
@pytest.mark.parametrize("distribution", ["FOXY", "HUMBLE"])
def test_missing_definition_is_that_of_the_recording_distribution(distribution, version):
    type_name, store = (
        "shape_msgs/msg/SolidPrimitive",
        get_typestore(Stores[f"ROS2_{distribution}"]),
    )
    data = b"\0\1\0\0\1" + bytes(7 + 4 * (distribution == "HUMBLE"))  # Humble adds a polygon
    with rosbag2.Writer("in", version=8) as writer:
        writer.write(writer.add_connection("/shape", type_name, typestore=store), 1, data)
    with closing(sqlite3.connect("in/in.db3")) as database:
        database.executescript(
            "DROP TABLE message_definitions; DROP TABLE metadata; DROP TABLE schema;"
            " ALTER TABLE topics DROP COLUMN type_description_hash"
        )
    replace_in_metadata("in", "version: 8", "version: 4")
    bags.compress("in" if version else "in/in.db3", "out.mcap")
    (message,) = (
        record for record in BagReader(Path("out.mcap")).read_records() if type(record) is Message
    )
    assert message.topic.definition.decode() == store.generate_msgdef(type_name, 2)[0]


def test_cloud_with_trailing_cdr_padding_is_converted():
    data = bytes(
        ROS2_TYPESTORE.serialize_cdr(
            serialise_cloud_message(ROS2_TYPESTORE, create_sweep(), 0), CLOUD_TYPE
        )
    )
    write_splits("in", [[("/points", 0, data + bytes(64)), ("/points", 1, data[:-9])]])
    report = bags.compress("in", "out").topics["/points"]
    assert (report.converted, report.copied.total()) == (1, 1)
