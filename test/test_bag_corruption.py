"""Corruption is reported, and loses only the chunk, page or frame that contains it."""

import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import mcap.reader
import mcap.writer
import numpy as np
import pytest
import zstandard
from rosbags import rosbag1, rosbag2
from test_bags import ROS1_TYPESTORE, ROS2_TYPESTORE, STRING_TYPE, run_command

from octattention_ros.bags import zstd_file
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.records import Corruption, Message

SECTOR_BYTES, MESSAGE_COUNT, MESSAGES_PER_CHUNK = 512, 60, 5
RANDOM = np.random.default_rng(0)
PAYLOADS = [b"\0\1\0\0" + RANDOM.bytes(396) for _ in range(MESSAGE_COUNT)]
CHUNK_BYTES = 420 * MESSAGES_PER_CHUNK
COMPRESSION = mcap.writer.CompressionType


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_mcap(**options):
    with Path("in.mcap").open("wb") as file:
        writer = mcap.writer.Writer(file, chunk_size=CHUNK_BYTES, **options)
        writer.start("ros2")
        channel = writer.register_channel(
            "/a", "cdr", writer.register_schema(STRING_TYPE, "ros2msg", b"x")
        )
        for index, payload in enumerate(PAYLOADS):
            writer.add_message(channel, index, payload, index)
        writer.finish()
    return Path("in.mcap")


def write_ros1(compression=None):
    writer = rosbag1.Writer("in.bag")
    writer.chunk_threshold = CHUNK_BYTES
    if compression:
        writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    with writer:
        connection = writer.add_connection("/a", STRING_TYPE, typestore=ROS1_TYPESTORE)
        for index, payload in enumerate(PAYLOADS):
            writer.write(connection, index, payload)
    return Path("in.bag")


def write_sqlite(repeat_count=1):
    with rosbag2.Writer("in", version=9) as writer:
        connection = writer.add_connection("/a", STRING_TYPE, typestore=ROS2_TYPESTORE)
        for index, payload in enumerate(PAYLOADS):
            writer.write(connection, index, payload * repeat_count)
    return Path("in/in.db3")


def overwrite_sector(path, data, offset, value=0):
    corrupt_data = data[:offset] + bytes([value]) * SECTOR_BYTES + data[offset + SECTOR_BYTES :]
    path.write_bytes(corrupt_data[: len(data)])


def read_messages(path):
    """Return the messages, and whether corruption was reported."""
    records = list(BagReader(path).read_records())
    messages = [record for record in records if isinstance(record, Message)]
    return messages, any(isinstance(record, Corruption) for record in records)


def assert_loss_is_bounded(path, offsets, max_lost_count):
    data = path.read_bytes()
    for offset in offsets:
        for value in (0, 0xFF):
            overwrite_sector(path, data, offset, value)
            messages, is_corrupt = read_messages(path)
            times = [message.log_time for message in messages]
            assert len(set(times)) >= MESSAGE_COUNT - max_lost_count, offset
            assert len({message.data for message in messages}) == len(messages), offset
            # A corrupt zstd block can decode to arbitrary bytes, including a log time.
            assert len(set(times)) == len(times) or path.suffix == ".zstd", offset
            assert is_corrupt or len(times) == MESSAGE_COUNT, offset


@pytest.mark.parametrize(
    "options",
    [
        {"compression": COMPRESSION.ZSTD},
        {"compression": COMPRESSION.LZ4},
        {"compression": COMPRESSION.NONE},
        {"compression": COMPRESSION.NONE, "enable_crcs": False},
        {"use_chunking": False},
    ],
    ids=str,
)
def test_corrupt_mcap_sector_loses_at_most_two_chunks(options):
    path = write_mcap(**options)
    assert_loss_is_bounded(path, range(0, path.stat().st_size, 331), 2 * MESSAGES_PER_CHUNK)


def test_mcap_without_index_resumes_after_corrupt_sector():
    path = write_mcap()
    path.write_bytes(path.read_bytes()[:-100])
    offsets = range(2 * CHUNK_BYTES, path.stat().st_size, 331)  # the first chunk has the channel
    assert_loss_is_bounded(path, offsets, 2 * MESSAGES_PER_CHUNK)


def test_zeroed_chunk_header_keeps_every_other_indexed_chunk():
    path = write_mcap()
    with path.open("rb") as file:
        chunk = mcap.reader.make_reader(file).get_summary().chunk_indexes[1]
    overwrite_sector(path, path.read_bytes(), chunk.chunk_start_offset)
    assert run_command("bag compress in.mcap out.mcap") == 3
    lost_times = range(chunk.message_start_time, chunk.message_end_time + 1)
    expected = [data for time, data in enumerate(PAYLOADS) if time not in lost_times]
    assert [message.data for message in read_messages(Path("out.mcap"))[0]] == expected


@pytest.mark.parametrize("compression", [None, "BZ2", "LZ4"])
def test_corrupt_ros1_sector_loses_at_most_two_chunks(compression):
    path = write_ros1(compression)
    assert_loss_is_bounded(path, range(0, path.stat().st_size, 331), 2 * MESSAGES_PER_CHUNK)


@pytest.mark.parametrize(("repeat_count", "max_lost_count"), [(1, 10), (12, 6)])
def test_corrupt_sqlite_page_loses_only_its_rows(repeat_count, max_lost_count):
    path = write_sqlite(repeat_count)
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'topics'"
        topics_offset = 4096 * (database.execute(query).fetchone()[0] - 1)
    offsets = [offset for offset in range(0, path.stat().st_size, 4096) if offset != topics_offset]
    assert_loss_is_bounded(path, offsets[:30], max_lost_count)


def test_sqlite_rows_are_recovered_exactly_without_their_root_page():
    path = write_sqlite(12)
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'messages'"
        (page_number,) = database.execute(query).fetchone()
    overwrite_sector(path, path.read_bytes(), 4096 * (page_number - 1))
    messages, is_corrupt = read_messages(path)
    assert is_corrupt
    assert [(message.log_time, message.data) for message in messages] == [
        (index, payload * 12) for index, payload in enumerate(PAYLOADS)
    ]


@pytest.mark.parametrize("write_bag", [write_mcap, write_sqlite])
def test_corrupt_zstd_frame_loses_only_that_frame(write_bag, monkeypatch):
    monkeypatch.setattr(zstd_file, "_FRAME_CONTENT_BYTES", 4096)
    source = write_bag()
    zstd_file.compress_file(source, path := Path(f"{source.name}.zstd"))
    assert_loss_is_bounded(path, range(6000, path.stat().st_size - 1000, 997), 22)


def test_wrong_zstd_checksum_is_reported_and_loses_no_message():
    data = zstandard.ZstdCompressor(write_checksum=True).compress(write_sqlite().read_bytes())
    Path("in.db3.zstd").write_bytes(data[:-4] + bytes(4))
    messages, is_corrupt = read_messages(Path("in.db3.zstd"))
    assert (len(messages), is_corrupt) == (MESSAGE_COUNT, True)


def test_zstd_skippable_frames_and_long_windows_are_read():
    parameters = zstandard.ZstdCompressionParameters(window_log=29)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    frame = compressor.compress(write_mcap().read_bytes()) + compressor.flush()
    Path("in.mcap.zst").write_bytes(struct.pack("<3I", 0x184D2A50, 4, len(frame)) + frame)
    messages, is_corrupt = read_messages(Path("in.mcap.zst"))
    assert ([message.data for message in messages], is_corrupt) == (PAYLOADS, False)


def test_custom_sqlite_table_is_reported(capsys):
    with closing(sqlite3.connect(write_sqlite())) as database:
        database.execute("CREATE TABLE labels (text)")
    assert run_command("bag compress in out") == 3
    assert "'labels'" in capsys.readouterr().err
