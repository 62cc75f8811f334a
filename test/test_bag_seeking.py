"""Time ranges and random access give the sweeps of a sequential read, and read little else."""

import functools
import pickle
import warnings
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import mcap.reader
import mcap.writer
import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from support import create_cloud, create_stationary_sweeps, write_weights_file
from test_bags import ROS1_TYPESTORE, ROS2_TYPESTORE, STRING_TYPE, create_bag, write_splits

from octattention_ros import bags, codec
from octattention_ros.bags.mcap_file import McapWriter
from octattention_ros.bags.messages import (
    CLOUD_TYPE,
    FRAME_TYPE,
    derive_topic,
    serialise_cloud,
    serialise_message,
)
from octattention_ros.bags.records import Message, Topic
from octattention_ros.cloud import Cloud

GOP_LENGTH, SWEEP_COUNT, PERIOD, START_TIME = 4, 12, 10**8, 1_700_000_000 * 10**9
TOPIC = "/points/octattention"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def encode_stream():
    """Return the frames of SWEEP_COUNT sweeps, and the bytes of their decoded points."""
    encoder, decoder = codec.Encoder(keyframe_interval=GOP_LENGTH), codec.Decoder()
    sweeps = create_stationary_sweeps(SWEEP_COUNT, 16, 256)
    frames = [encoder.encode(sweep) for sweep in sweeps]
    assert [codec.info(frame).reference is None for frame in frames] == [1, 0, 0, 0] * 3
    return frames, [decoder.decode(frame).tobytes() for frame in frames]


def create_rows(encoding="cdr", indices=range(SWEEP_COUNT)):
    """Return (topic, log time, data) of frames. Frame i is (i + 1) / 10 s after START_TIME."""
    rows = []
    for index in indices:
        header = SimpleNamespace(seq=0, stamp=SimpleNamespace(sec=index, nanosec=0), frame_id="a")
        fields = {"header": header, "stream_id": 7, "sequence": index}
        data = serialise_message(encoding, FRAME_TYPE, frame=encode_stream()[0][index], **fields)
        rows.append((TOPIC, START_TIME + (index + 1) * PERIOD, data))
    return rows


def write_mcap(path, rows, **options):
    with Path(path).open("wb") as file:
        writer = mcap.writer.Writer(file, chunk_size=3000, **options)
        writer.start("ros2")
        frame_channel, note_channel = (
            writer.register_channel(name, "cdr", writer.register_schema(type_name, "ros2msg", b""))
            for name, type_name in ((TOPIC, FRAME_TYPE), ("/notes", STRING_TYPE))
        )
        writer.add_message(note_channel, START_TIME, b"note", 0)
        for _, log_time, data in rows:
            writer.add_message(frame_channel, log_time, data, log_time)
        writer.finish()
    return Path(path)


def write_with_rosbags(path, writer, store, encoding):
    definition = derive_topic(Topic("", "", encoding), "", FRAME_TYPE).definition.decode()
    hashes = {"md5sum": "0" * 32} if encoding == "ros1" else {"rihs01": "RIHS01_" + "0" * 64}
    with writer:
        frame_connection = writer.add_connection(TOPIC, FRAME_TYPE, msgdef=definition, **hashes)
        note_connection = writer.add_connection("/notes", STRING_TYPE, typestore=store)
        for _, log_time, data in create_rows(encoding):
            writer.write(note_connection, log_time - PERIOD, b"note")
            writer.write(frame_connection, log_time, data)
    return Path(path)


def write_stream(variant):
    """Write all frames, after a message on another topic at START_TIME."""
    if variant.startswith("ros1"):
        writer = rosbag1.Writer("in.bag")
        writer.chunk_threshold = 3000
        writer.set_compression(rosbag1.Writer.CompressionFormat.LZ4)
        path = write_with_rosbags("in.bag", writer, ROS1_TYPESTORE, "ros1")
    elif variant.startswith("sqlite3"):
        writer = rosbag2.Writer("in", version=9)
        if mode := variant.partition(" ")[2]:
            writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
        return write_with_rosbags("in", writer, ROS2_TYPESTORE, "cdr")
    else:
        options = {
            "mcap without message indexes": {"index_types": mcap.writer.IndexType.CHUNK},
            "mcap without chunks": {"use_chunking": False},
        }
        path = write_mcap("in.mcap", create_rows(), **options.get(variant, {}))
    if variant.endswith("truncated"):
        path.write_bytes(path.read_bytes()[:-20])
    return path


def identify_sweeps(sweeps):
    """Return the index of each of `sweeps` in the stream, and assert that its points match."""
    indices = []
    for sweep in sweeps:
        indices.append(index := sweep.stamp // 10**9)
        assert (sweep.topic, sweep.points.tobytes()) == ("/points", encode_stream()[1][index])
    return indices


def test_recorded_encoder_input_and_output_are_separate_streams():
    with closing(McapWriter(Path("in.mcap"), {"cdr"}, "")) as writer:
        frame_topic, cloud_topic = (
            derive_topic(Topic("", "", "cdr"), name, type_name)
            for name, type_name in ((TOPIC, FRAME_TYPE), ("/points", CLOUD_TYPE))
        )
        writer.add_topic(frame_topic)
        writer.add_topic(cloud_topic)
        header = SimpleNamespace(stamp=SimpleNamespace(sec=0, nanosec=0), frame_id="a")
        cloud_data = serialise_cloud("cdr", header, Cloud(create_cloud([[1, 2, 3]])))
        for _, log_time, data in create_rows(indices=range(2)):
            writer.add_message(Message(cloud_topic, log_time - 1, 0, 0, cloud_data))
            writer.add_message(Message(frame_topic, log_time, 0, 0, data))
        writer.finish(None)
    for read_sweeps in (bags.clouds, functools.partial(bags.clouds, start=0), bags.SweepSequence):
        assert [sweep.topic for sweep in read_sweeps("in.mcap")] == ["/points", TOPIC] * 2
        assert [sweep.points.size for sweep in read_sweeps("in.mcap", "points")] == [1, 1]
        assert [sweep.topic for sweep in read_sweeps("in.mcap", TOPIC)] == [TOPIC] * 2
    assert bags.export_clouds("in.mcap", "out").file_counts == {"/points": 2, TOPIC: 2}


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize(
    "variant",
    [
        *("mcap", "mcap without message indexes", "mcap without chunks", "mcap truncated"),
        *("sqlite3", "sqlite3 MESSAGE", "sqlite3 FILE", "ros1", "ros1 truncated"),
    ],
)
def test_time_range_and_random_access_match_a_sequential_read(variant):
    path = write_stream(variant)
    assert identify_sweeps(bags.clouds(path, start=0.7, end=1.1)) == [6, 7, 8, 9]
    assert identify_sweeps(bags.clouds(path, "points", end=0.2)) == [0]
    assert identify_sweeps(bags.clouds(path, start=1.2)) == [11]
    assert not list(bags.clouds(path, start=1e30))
    sweeps = bags.SweepSequence(path)
    order = [7, 7, 6, 11, 1, 3, 4, 0]
    assert (len(sweeps), identify_sweeps(sweeps[index] for index in order)) == (SWEEP_COUNT, order)
    assert identify_sweeps(pickle.loads(pickle.dumps(sweeps))[-2:]) == [10, 11]
    assert [sweeps.find_index(seconds) for seconds in (0, 0.299, 0.3, 99)] == [0, 1, 2, 11]
    assert identify_sweeps(bags.SweepSequence(path, start=0.4, end=0.6)) == [3, 4]


@pytest.mark.parametrize("variant", ["mcap", "sqlite3", "ros1"])
def test_seek_decodes_one_gop_and_iteration_decodes_each_frame_once(variant, monkeypatch):
    path, decoded_frames, decode_cloud = write_stream(variant), [], codec.Decoder.decode_cloud

    def record_frame(decoder, frame):
        cloud = decode_cloud(decoder, frame)
        decoded_frames.append(encode_stream()[0].index(bytes(frame)))
        return cloud

    monkeypatch.setattr(codec.Decoder, "decode_cloud", record_frame)
    assert identify_sweeps(bags.clouds(path, start=0.7)) == [6, 7, 8, 9, 10, 11]
    assert decoded_frames == list(range(4, 12))


def test_seek_does_not_read_other_chunks_and_skips_a_corrupt_one():
    path = write_mcap("in.mcap", create_rows(), compression=mcap.writer.CompressionType.NONE)
    content, frames = path.read_bytes(), encode_stream()[0]
    path.write_bytes(content.replace(frames[2], bytes(len(frames[2]))))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert identify_sweeps(bags.clouds(path, start=0.9)) == [8, 9, 10, 11]
    with pytest.warns(match="is skipped: .*(fails its checksum|reference frame is missing)"):
        indices = identify_sweeps(bags.clouds(path, start=0))
    assert {2, 3}.isdisjoint(indices)
    assert indices[-4:] == [8, 9, 10, 11]


def test_corrupt_message_index_falls_back_to_its_chunk():
    path = write_mcap("in.mcap", create_rows())
    with path.open("r+b") as file:
        for chunk_index in mcap.reader.make_reader(file).get_summary().chunk_indexes:
            for offset in chunk_index.message_index_offsets.values():
                file.seek(offset + 15)
                file.write(bytes(8))  # the first log time
    assert identify_sweeps(bags.SweepSequence(path)) == list(range(SWEEP_COUNT))


@pytest.mark.filterwarnings("ignore:.*(metadata.yaml|truncated)")
def test_reference_is_found_in_an_earlier_split_and_after_a_clock_jump():
    rows = create_rows()
    rows[4] = (TOPIC, START_TIME + 50 * PERIOD, rows[4][2])
    write_splits("in", [rows[:6], rows[6:10], rows[10:]], FRAME_TYPE)
    last_split = Path("in/a_2.mcap")
    last_split.write_bytes(last_split.read_bytes()[:-20])
    assert identify_sweeps(bags.clouds("in", start=0.7, end=2)) == [7, 8, 9, 10, 11]
    assert identify_sweeps(bags.SweepSequence("in", start=1)) == [10, 11, 4]


def test_sequence_omits_frames_that_cannot_be_decoded():
    path = write_mcap("in.mcap", create_rows(indices=[2, 3, 4, 5, 7, 8, 9]))
    with pytest.warns(match="2 messages are corrupt or lack their reference frame"):
        sweeps = bags.SweepSequence(path)
    assert identify_sweeps(sweeps[:2] + sweeps[3:]) == [4, 5, 8, 9]
    with pytest.raises(codec.MissingReference, match="its reference frame is missing"):
        sweeps[2]
    with pytest.raises(IndexError, match="index 5 is out of range for 5 sweeps"):
        sweeps[5]
    with pytest.warns(match="3 messages"):
        assert identify_sweeps(bags.SweepSequence(path, skip_corrupt=True)) == [4, 5, 8, 9]


def test_seek_loads_the_custom_weights_of_the_bag(tmp_path):
    model = write_weights_file(tmp_path / "custom", decision_rate=np.array([9], np.int32))
    bags.compress(create_bag("in", "sqlite3", 2), "small", model=model)
    (sweep,) = bags.clouds("small", start=0.1)
    assert sweep.points.tobytes() == bags.SweepSequence("small")[1].points.tobytes()


@pytest.mark.parametrize(
    ("time_range", "message"),
    [
        ({"start": -1}, "start must be a number of seconds, 0 or more, not -1"),
        ({"end": float("nan")}, "end must be a number of seconds, 0 or more, not nan"),
        ({"start": 2, "end": 1}, r"end must be start \(2\) or more, not 1"),
    ],
)
def test_invalid_time_range_is_rejected(time_range, message):
    with pytest.raises(ValueError, match=message):
        next(bags.clouds(write_stream("mcap"), **time_range))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("variant", ["sqlite3", "sqlite3 FILE"])
def test_data_loader_with_workers_returns_each_sweep_once(variant):
    data = pytest.importorskip("torch.utils.data")
    dataset = bags.SweepDataset(write_stream(variant))
    expected_x = [np.frombuffer(points, "f4")[::3] for points in encode_stream()[1]]
    assert np.array_equal(dataset[5]["points"]["x"], expected_x[5])  # workers inherit this state
    for _ in range(2):  # the first epoch's workers must not remove the temporary copy
        loader = data.DataLoader(dataset, 2, True, num_workers=2, multiprocessing_context="fork")
        indices = []
        for batch in loader:
            for stamp, x in zip(batch["stamp"].tolist(), batch["points"]["x"], strict=True):
                indices.append(stamp // 10**9)
                assert np.array_equal(x, expected_x[indices[-1]])
        assert sorted(indices) == list(range(SWEEP_COUNT))
