"""Bag conversion tests. Bags are written and read back with rosbags and mcap only."""

import os
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import mcap.reader
import mcap.writer
import numpy as np
import pytest
import yaml
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.rosbag2.metadata import parse_qos
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from support import (
    ROOT,
    create_stationary_sweeps,
    create_sweep,
    find_keyframe_indices,
    write_weights_file,
)

from octattention_ros import bags, codec, pointcloud2
from octattention_ros.bags import gop_batching
from octattention_ros.bags.gop_transcoding import MISSING_REFERENCE_MESSAGE
from octattention_ros.bags.messages import FRAME_TYPE, WEIGHTS_TYPE, derive_topic, serialise_message
from octattention_ros.bags.records import TYPE_HASH_KEY, Topic
from octattention_ros.bags.transcoders import LATCHED_QOS
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud
from octattention_ros.codec.verification import verify_reconstruction

ROS1_TYPESTORE, ROS2_TYPESTORE = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_JAZZY)
CLOUD_TYPE, STRING_TYPE = "sensor_msgs/msg/PointCloud2", "std_msgs/msg/String"
QOS = parse_qos(LATCHED_QOS)
COMPRESS_COMMAND = ["octattention", "bag", "compress"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def serialise_cloud_message(store, points, index, is_malformed=False):
    stamp = store.types["builtin_interfaces/msg/Time"](index, 7)
    header = SimpleNamespace(seq=index, stamp=stamp, frame_id="lidar")
    fields = vars(pointcloud2.to_message(Cloud(points), SimpleNamespace, SimpleNamespace))
    fields |= {
        "data": np.frombuffer(fields["data"], np.uint8),
        "width": fields["width"] + is_malformed,
    }
    return store.types[CLOUD_TYPE](header, **fields)


def create_bag(
    path, storage="mcap", count=3, malformed=(), compression_mode=None, points=None, version=9
):
    if storage == "ros1":
        store, writer, serialise, qos = (
            ROS1_TYPESTORE,
            rosbag1.Writer(path),
            ROS1_TYPESTORE.serialize_ros1,
            {"latching": 1},
        )
        writer.chunk_threshold = 1000
    else:
        writer = rosbag2.Writer(
            path, version=version, storage_plugin=rosbag2.StoragePlugin[storage.upper()]
        )
        store, serialise, qos = (
            ROS2_TYPESTORE,
            ROS2_TYPESTORE.serialize_cdr,
            {"offered_qos_profiles": QOS},
        )
        writer.set_custom_data("driver", "Zoë")
        if compression_mode:
            writer.set_compression(
                rosbag2.CompressionMode[compression_mode], rosbag2.CompressionFormat.ZSTD
            )
    points = create_sweep() if points is None else points
    with writer:
        cloud_connection, _, note_connection = (
            writer.add_connection(name, type_name, typestore=store, **qos)
            for name, type_name in (
                ("/points", CLOUD_TYPE),
                ("/silent", CLOUD_TYPE),
                ("/notes", STRING_TYPE),
            )
        )
        for index in range(count):
            message = serialise_cloud_message(store, points, index, index in malformed)
            writer.write(cloud_connection, 10**8 * index + 5, serialise(message, CLOUD_TYPE))
            writer.write(
                note_connection,
                10**8 * index + 6,
                serialise(store.types[STRING_TYPE](str(index)), STRING_TYPE),
            )
    return Path(path)


def read_bag_contents(path):
    """Return the messages and the type and QoS of each topic, using the embedded definitions."""
    with AnyReader([Path(path)]) as reader:
        messages = {connection.topic: [] for connection in reader.connections}
        for connection, stamp, data in reader.messages():
            messages[connection.topic].append(
                (stamp, bytes(data), reader.deserialize(data, connection.msgtype))
            )
        return messages, {
            connection.topic: (connection.msgtype, connection.ext)
            for connection in reader.connections
        }


def assert_restored(original_path, restored_path):
    (expected_messages, expected_topics), (actual_messages, actual_topics) = (
        read_bag_contents(original_path),
        read_bag_contents(restored_path),
    )
    assert actual_topics == expected_topics
    for topic, messages in expected_messages.items():
        for (stamp, expected_data, expected), (actual_stamp, actual_data, actual) in zip(
            messages, actual_messages[topic], strict=True
        ):
            assert actual_stamp == stamp
            if expected_data != actual_data:
                for name in ("header", "fields", "is_dense", "row_step"):
                    assert repr(getattr(actual, name)) == repr(getattr(expected, name))
                verify_reconstruction(
                    *(pointcloud2.from_message(message).points for message in (expected, actual)),
                    0.02,
                )


def run_command(command):
    return main([*command.split(), *["--jobs", "1"] * command.startswith("bag")])


def list_directory(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


def snapshot_directory(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("storage", "options"),
    [
        ("mcap", {}),
        ("sqlite3", {"version": 8}),
        ("ros1", {}),
        ("sqlite3", {"compression_mode": "FILE"}),
        ("mcap", {"compression_mode": "MESSAGE"}),
        ("mcap", {"compression_mode": "STORAGE"}),
    ],
)
def test_round_trip_preserves_all_messages_including_malformed_clouds(storage, options, capsys):
    suffix = ".bag" * (storage == "ros1")
    source = create_bag(f"in{suffix}", storage, malformed=[1], **options).rename(
        f"in?#%20ü{suffix}"
    )
    snapshot = snapshot_directory()
    assert (
        run_command(f"bag compress {source} small{suffix}")
        == run_command(f"bag decompress small{suffix} back{suffix}")
        == 0
    )
    assert snapshot.items() <= snapshot_directory().items()
    assert_restored(Path(source).rename(f"in{suffix}"), f"back{suffix}")
    messages, _ = read_bag_contents(f"small{suffix}")
    assert [message.sequence for _, _, message in messages["/points/octattention"]] == [0, 2]
    assert (len(messages["/points"]), messages["/silent/octattention"]) == (1, [])
    output = capsys.readouterr().out
    assert "1 copied unchanged: data has" in output
    assert "bound is 0.02 m" in output
    if not suffix:
        assert "Zo" in str(yaml.safe_load(Path("back/metadata.yaml").read_text()))


def test_compress_keeps_splits_and_extra_files_and_adds_definitions():
    Path("in").mkdir()
    for index in range(2):
        create_bag(f"part{index}", "sqlite3", version=8)
        path = Path(f"part{index}/part{index}.db3").rename(f"in/in_{index}.db3")
        with closing(sqlite3.connect(path)) as database:
            database.executescript("DROP TABLE message_definitions; DROP TABLE metadata")
    Path("in/notes.txt").write_text("rainy")
    report = bags.compress("in", "small")
    assert "metadata.yaml is missing" in report.damage[0]
    assert list_directory("small") == ["in_0.db3", "in_1.db3", "metadata.yaml", "notes.txt"]
    assert [message.data for _, _, message in read_bag_contents("small")[0]["/notes"]] == list(
        "012012"
    )
    with pytest.raises(ValueError, match=r"cannot hold in/notes\.txt"):
        bags.compress("in", "small.mcap")


def write_bare_mcap(path, **options):
    with Path(path).open("wb") as file:
        writer = mcap.writer.Writer(file, **options)
        writer.start("ros2")
        schema = writer.register_schema(
            CLOUD_TYPE, "ros2msg", ROS2_TYPESTORE.generate_msgdef(CLOUD_TYPE, 2)[0].encode()
        )
        clouds = writer.register_channel("/points", "cdr", schema, {"mount": "roof"})
        notes = writer.register_channel("notes", "json", 0)
        writer.add_attachment(1, 2, "calibration.yaml", "text/yaml", b"k: 1")
        writer.add_metadata("drive", {"weather": "rain"})
        for index in range(6):
            data = bytes(
                ROS2_TYPESTORE.serialize_cdr(
                    serialise_cloud_message(ROS2_TYPESTORE, create_sweep(), index), CLOUD_TYPE
                )
            )
            writer.add_message(clouds, 10 + index, data, 5 + index, 40 + index)
            writer.add_message(notes, 10 + index, b"{}", 3)
        writer.finish()
    return Path(path)


def read_mcap_contents(path):
    with Path(path).open("rb") as file:
        reader = mcap.reader.make_reader(file, validate_crcs=True)
        messages = [
            (
                schema and schema.name,
                channel.topic,
                channel.metadata,
                message.log_time,
                message.publish_time,
                message.sequence,
                len(message.data),
            )
            for schema, channel, message in reader.iter_messages()
        ]
        return messages, list(reader.iter_attachments()), list(reader.iter_metadata())


def test_bare_mcap_keeps_attachments_metadata_and_publish_times(capsys):
    write_bare_mcap("in.MCAP")
    assert (
        run_command("bag compress in.MCAP small.mcap")
        == run_command("bag decompress small.mcap back.mcap")
        == 0
    )
    assert read_mcap_contents("back.mcap") == read_mcap_contents("in.MCAP")
    assert run_command("bag compress in.MCAP other --container rosbag2-sqlite3") == 1
    assert "cannot hold the MCAP record 'calibration.yaml'" in capsys.readouterr().err
    assert run_command("info small.mcap") == 0
    assert "octattention_ros/msg/CompressedCloud" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("storage", "compressed_path", "container"),
    [("sqlite3", "small.mcap", "rosbag2-mcap"), ("ros1", "small.mcap", "ros1")],
)
def test_round_trip_through_another_container(storage, compressed_path, container):
    suffix = ".bag" * (storage == "ros1")
    bags.compress(create_bag(f"in{suffix}", storage), compressed_path)
    bags.decompress(compressed_path, f"back{suffix}", container=container)
    assert_restored(f"in{suffix}", f"back{suffix}")
    with pytest.raises(ValueError, match="container must be one of mcap"):
        bags.decompress(compressed_path, "other", container="zip")


def test_bag_embeds_custom_weights_for_decompress_and_clouds(tmp_path):
    model = write_weights_file(tmp_path / "custom", decision_rate=np.array([9], np.int32))
    bags.compress(create_bag("in"), "small", model=model)
    model.unlink()
    assert (
        read_bag_contents("small")[1]["/points/octattention/weights"][1].offered_qos_profiles == QOS
    )
    bags.decompress("small", "back")
    assert_restored("in", "back")
    sweeps = list(bags.clouds("small", "/points"))
    assert [sweep[:4] for sweep in sweeps][1] == ("/points", 10**8 + 5, 10**9 + 7, "lidar")
    assert verify_reconstruction(create_sweep(), sweeps[1].points, 0.02) > 0
    with pytest.raises(ValueError, match=r"must be among the cloud topics of small, \['/points'"):
        next(bags.clouds("small", "/other"))


def test_weights_are_stored_in_each_split_and_kept_for_undecoded_frames(tmp_path):
    model = write_weights_file(tmp_path / "custom", decision_rate=np.array([9], np.int32))
    Path("in").mkdir()
    for index in range(2):
        create_bag(f"part{index}", "sqlite3", 1)
        Path(f"part{index}/part{index}.db3").rename(f"in/in_{index}.db3")
    bags.compress("in", "small", model=model)
    assert len(list(bags.clouds("small/in_1.db3"))) == 1
    bags.decompress("small", "back")
    assert "/points/octattention/weights" not in read_bag_contents("back")[0]

    # A recorder stores latched weights in its first split only. Corrupt the second's frame.
    format_topic_filter = (
        "topic_id = (SELECT id FROM topics WHERE name = '/points/octattention{}')".format
    )
    with closing(sqlite3.connect("small/in_1.db3")) as database, database:
        database.execute(f"DELETE FROM messages WHERE {format_topic_filter('/weights')}")
        database.execute("UPDATE messages SET timestamp = timestamp + 1000")
        (data,) = database.execute(
            f"SELECT data FROM messages WHERE {format_topic_filter('')}"
        ).fetchone()
        corrupt_data = data[:-100] + bytes(8) + data[-92:]
        database.execute(
            f"UPDATE messages SET data = ? WHERE {format_topic_filter('')}", [corrupt_data]
        )
    assert run_command("bag decompress small partial") == 3
    messages, _ = read_bag_contents("partial")
    ((frame_time, *_),) = messages["/points/octattention"]
    ((weights_time, _, weights_message),) = messages["/points/octattention/weights"]
    assert (weights_time, bytes(weights_message.safetensors)) == (frame_time, model.read_bytes())


def write_splits(directory, splits, type_name=CLOUD_TYPE):
    """Write a bag without metadata. Each split is a list of (topic, log time, data)."""
    Path(directory).mkdir()
    for index, split in enumerate(splits):
        with Path(directory, f"a_{index}.mcap").open("wb") as file:
            writer = mcap.writer.Writer(file)
            writer.start("ros2")
            schema = writer.register_schema(type_name, "ros2msg", b"")
            names = dict.fromkeys(name for name, _, _ in split)
            channels = {name: writer.register_channel(name, "cdr", schema) for name in names}
            for name, stamp, data in split:
                writer.add_message(channels[name], stamp, data, stamp)
            writer.finish()


def create_two_sensor_messages(count, malformed=()):
    """Return the sweeps by topic, and (topic, log time, data) of their interleaved messages."""
    sweeps = {
        "/front": create_stationary_sweeps(count, 16, 256),
        "/rear": create_stationary_sweeps(count, 24, 300),
    }
    rows = []
    for index in range(count):
        for name in sweeps:
            is_malformed = (name, index) in malformed
            message = serialise_cloud_message(
                ROS2_TYPESTORE, sweeps[name][index], index, is_malformed
            )
            rows.append((name, index, bytes(ROS2_TYPESTORE.serialize_cdr(message, CLOUD_TYPE))))
    return sweeps, rows


def read_keyframe_times(path, topic):
    entries = read_bag_contents(path)[0][f"{topic}/octattention"]
    return [
        entries[index][0]
        for index in find_keyframe_indices(message.frame for _, _, message in entries)
    ]


def verify_clouds(path, sweeps):
    """Assert that each cloud reconstructs its entry in `sweeps`; return the log times by topic."""
    log_times = {name: [] for name in sweeps}
    for sweep in bags.clouds(path):
        verify_reconstruction(sweeps[sweep.topic][sweep.log_time], sweep.points.ravel(), 0.02)
        log_times[sweep.topic].append(sweep.log_time)
    return log_times


def test_gops_end_at_splits_and_copied_clouds_for_any_job_count():
    sweeps, rows = create_two_sensor_messages(7, malformed=[("/front", 1)])
    write_splits("in", [rows[:8], rows[8:]])
    for jobs in (1, 2):
        bags.compress("in", f"small{jobs}", keyframe_interval=3, jobs=jobs)
    assert [read_keyframe_times("small2", name) for name in sweeps] == [[0, 2, 3, 4], [0, 3, 4]]
    serial_entries, parallel_entries = (
        read_bag_contents(f"small{jobs}")[0]["/rear/octattention"] for jobs in (1, 2)
    )
    assert [entry[:2] for entry in serial_entries] == [entry[:2] for entry in parallel_entries]
    assert verify_clouds("small2/a_1.mcap", sweeps) == {name: [4, 5, 6] for name in sweeps}
    report = bags.decompress("small2", "back")
    assert [report.topics[f"{name}/octattention"].converted for name in sweeps] == [6, 7]
    assert verify_clouds("back/a_1.mcap", sweeps) == {name: [4, 5, 6] for name in sweeps}


def test_gop_ends_when_the_batching_buffer_is_full(monkeypatch):
    sweeps, rows = create_two_sensor_messages(6)
    write_splits("in", [rows])
    monkeypatch.setattr(gop_batching, "MAX_PENDING_ITEMS", 4)
    bags.compress("in", "small", keyframe_interval=100)
    assert [read_keyframe_times("small", name) for name in sweeps] == [[0, 3], [0, 3]]


@pytest.mark.parametrize("max_pending_items", [3, 100])
def test_decompress_handles_start_split_and_truncation_inside_a_gop(monkeypatch, max_pending_items):
    sweeps, rows = create_two_sensor_messages(10)
    encoders, frame_rows = {name: codec.Encoder(keyframe_interval=4) for name in sweeps}, []
    for name, index, _ in rows:
        frame = encoders[name].encode(sweeps[name][index])
        frame = frame[:-9] if (name, index) == ("/rear", 5) else frame
        header = serialise_cloud_message(ROS2_TYPESTORE, sweeps[name][index], index).header
        fields = {"header": header, "frame": frame, "stream_id": 7, "sequence": index}
        data = serialise_message("cdr", FRAME_TYPE, **fields)
        frame_rows.append((f"{name}/octattention", index, data))
    write_splits("in", [frame_rows[1:12], frame_rows[12:]], FRAME_TYPE)
    monkeypatch.setattr(gop_batching, "MAX_PENDING_ITEMS", max_pending_items)
    report = bags.decompress("in", "back")
    front, rear = (report.topics[f"{name}/octattention"] for name in sweeps)
    assert front.copied == {MISSING_REFERENCE_MESSAGE: 3}
    assert (rear.converted, rear.copied[MISSING_REFERENCE_MESSAGE]) == (7, 2)
    messages = read_bag_contents("back")[0]
    for name, times in {"/front": [4, 5, 6, 7, 8, 9], "/rear": [0, 1, 2, 3, 4, 8, 9]}.items():
        assert [index for index, _, _ in messages[name]] == times
        for index, _, message in messages[name]:
            verify_reconstruction(
                sweeps[name][index], pointcloud2.from_message(message).points.ravel(), 0.02
            )
    with pytest.warns(UserWarning, match="metadata.yaml"), pytest.warns(match="/front is skipped"):
        assert [sweep.log_time for sweep in bags.clouds("in", "/front")] == [4, 5, 6, 7, 8, 9]
    with pytest.warns(match="skipped|metadata.yaml") as warnings:
        assert [sweep.log_time for sweep in bags.clouds("in", "/rear")] == [0, 1, 2, 3, 4, 8, 9]
    assert (
        sum(
            "/rear is skipped: the frame is truncated" in str(warning.message)
            for warning in warnings
        )
        == 1
    )


@pytest.mark.parametrize("storage", ["mcap", "zstd", "sqlite3", "ros1"])
def test_truncated_bag_yields_its_readable_messages(storage, capsys):
    if storage in ("mcap", "zstd"):
        compression = (
            mcap.writer.CompressionType.NONE
            if storage == "mcap"
            else mcap.writer.CompressionType.ZSTD
        )
        source = path = write_bare_mcap(
            "in.mcap", compression=compression, chunk_size=1 << 20 if storage == "mcap" else 1
        )
    else:
        source = create_bag("in.bag" if storage == "ros1" else "in", storage, 6)
        path = source if storage == "ros1" else source / "in.db3"
    os.truncate(path, path.stat().st_size * 3 // 4)
    assert run_command(f"bag compress {source} small{source.suffix}") == 3
    assert "truncated" in capsys.readouterr().err
    assert [sweep.stamp // 10**9 for sweep in bags.clouds(f"small{source.suffix}")] == [0, 1, 2, 3]


def test_chunks_after_a_corrupt_chunk_are_read():
    data = bytearray(write_bare_mcap("in.mcap", chunk_size=1).read_bytes())
    data[len(data) // 4] ^= 1
    Path("in.mcap").write_bytes(data)
    report = bags.compress("in.mcap", "small.mcap")
    assert (report.topics["/points"].converted, len(report.damage)) == (5, 1)


def test_write_ahead_log_of_a_crashed_recording_is_read():
    create_bag("live", "sqlite3")
    with closing(sqlite3.connect("live/live.db3")) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL;"
            " INSERT INTO messages SELECT id + 10, topic_id, timestamp, data FROM messages"
        )
        for path, data in snapshot_directory("live").items():
            Path("in").mkdir(exist_ok=True)
            Path("in", path.name).write_bytes(data)
    snapshot = snapshot_directory("in")
    assert bags.compress("in", "small").topics["/points"].converted == 6
    assert snapshot_directory("in") == snapshot


def test_only_a_bag_is_replaced_and_only_with_force(capsys):
    create_bag("in"), create_bag("old", count=1)
    Path("photos").mkdir()
    snapshot = snapshot_directory()
    for target in ("old", "photos --force", "in --force", "in/small", ". --force"):
        assert run_command(f"bag compress in {target}") == 1
    assert snapshot_directory() == snapshot
    assert run_command("bag compress in old --force") == 0
    assert len(list(bags.clouds("old"))) == 3


def test_cloud_that_fails_verification_is_copied(monkeypatch):
    decode = codec.Decoder.decode
    monkeypatch.setattr(codec.Decoder, "decode", lambda *args: decode(*args)[::-1])
    assert bags.compress(create_bag("in"), "small").topics["/points"].converted == 0
    assert (
        read_bag_contents("small")[0]["/points"][0][1]
        == read_bag_contents("in")[0]["/points"][0][1]
    )


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_full_disk_leaves_no_partial_output(storage):
    create_bag("in", storage)
    result = subprocess.run(
        ["prlimit", "--fsize=5000", *COMPRESS_COMMAND, "in", "small", "--jobs=1"],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, list_directory()) == (1, ["in"])
    assert "Traceback" not in result.stderr


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def list_worker_pids(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [
        int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]


def test_killed_command_leaves_no_output_and_killed_worker_is_replaced():
    create_bag("in", count=12)
    for signal_number in (signal.SIGKILL, signal.SIGINT, None):
        with subprocess.Popen(
            [*COMPRESS_COMMAND, "in", "small", "--jobs=2"],
            stdout=subprocess.DEVNULL,
            # A shell's background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            worker, *_ = wait_until(lambda: list_worker_pids(process))
            os.kill(process.pid if signal_number else worker, signal_number or signal.SIGKILL)
        assert Path("small").exists() == (signal_number is None)
    assert (process.returncode, list_directory()) == (0, ["in", "small"])
    bags.decompress("small", "back")
    assert_restored("in", "back")


def test_cluster_skips_converted_bags_and_recovers_from_killed_workers(capsys):
    from distributed import LocalCluster

    Path("fleet/van 1").mkdir(parents=True)
    names = ["van 1/monday", "van 1/tuesday", "old.bag"]
    for name in names:
        create_bag(f"fleet/{name}", "ros1" if name.endswith(".bag") else "mcap", 10)
    Path("fleet/README").write_text("ours")
    Path("small").mkdir()
    Path("fleet/van 1").rename("van 1")
    assert run_command("bag compress fleet small") == 0
    Path("van 1").rename("fleet/van 1")
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        **loopback_options,
    ) as cluster:
        command = [*COMPRESS_COMMAND, "fleet", "small", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            wait_until(lambda: list(Path("small").glob("van 1/.octattention*/lock")))
            for nanny in cluster.workers.values():
                os.kill(nanny.pid, signal.SIGKILL)
            assert "old.bag: skipped" in process.stdout.read()
    assert process.returncode == 0
    assert list_directory("small/van 1") == ["monday", "tuesday"]
    assert run_command("bag decompress small back") == 0
    assert Path("back/README").read_text() == "ours"
    for name in names:
        assert_restored(f"fleet/{name}", f"back/{name}")


@pytest.mark.parametrize("type_name", [FRAME_TYPE, WEIGHTS_TYPE])
def test_embedded_definitions_match_the_msg_files(type_name):
    store = get_typestore(Stores.ROS2_JAZZY)
    store.register(
        get_types_from_msg((ROOT / "msg" / f"{Path(type_name).name}.msg").read_text(), type_name)
    )
    topic = derive_topic(Topic("", "", "cdr", metadata=((TYPE_HASH_KEY, "old"),)), "", type_name)
    assert topic.get_metadata(TYPE_HASH_KEY) == store.hash_rihs01(type_name)


def test_real_bags_round_trip(real_data):
    for directory in sorted((real_data / "bags").iterdir()):
        source = directory if (directory / "metadata.yaml").exists() else next(directory.iterdir())
        compressed_path, restored_path = (
            f"{directory.name}-{step}{source.suffix}" for step in ("small", "back")
        )
        assert (
            run_command(f"bag compress {source} {compressed_path}")
            == run_command(f"bag decompress {compressed_path} {restored_path}")
            == 0
        )
        if source.suffix != ".mcap":
            assert_restored(source, restored_path)
            assert any(
                name.endswith("/octattention") for name in read_bag_contents(compressed_path)[0]
            )
            continue
        assert sorted(read_mcap_contents(restored_path)[0], key=str) == sorted(
            read_mcap_contents(source)[0], key=str
        )
        for expected, actual in zip(bags.clouds(source), bags.clouds(restored_path), strict=True):
            assert verify_reconstruction(expected.points, actual.points, 0.02) > 0
