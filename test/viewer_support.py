"""Bags for the viewer's tests, a reader of Rerun recordings, and a Foxglove client."""

import json
import queue
import signal
import struct
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
from rerun.chunk import RrdReader
from rosbags import rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from websockets.sync.client import connect

from octattention_ros import cli, pointcloud2
from octattention_ros.bags.messages import CLOUD_TYPE, serialise_cloud, serialise_message
from octattention_ros.cli import view
from octattention_ros.cloud import Cloud
from octattention_ros.transport.message_merging import TF_TYPE

START_TIME, PERIOD, AGE = 1_700_000_000 * 10**9, 10**8, 3 * 10**7  # nanoseconds
TIMEOUT_SECONDS = 300  # allows for compiling the decoder
STRING_TYPE = "std_msgs/msg/String"


def create_header(time, frame_id):
    seconds, nanoseconds = divmod(time, 10**9)
    stamp = SimpleNamespace(sec=seconds, nanosec=nanoseconds)
    return SimpleNamespace(seq=0, stamp=stamp, frame_id=frame_id)


def serialise_transform(time, parent, child, x, encoding="cdr"):
    transform = SimpleNamespace(
        translation=SimpleNamespace(x=x, y=0.0, z=0.0),
        rotation=SimpleNamespace(x=0.0, y=0.0, z=0.0, w=1.0),
    )
    stamped = SimpleNamespace(
        header=create_header(time, parent), child_frame_id=child, transform=transform
    )
    return serialise_message(encoding, TF_TYPE, transforms=[stamped])


def write_bag(path, sweeps, topic="/points", log_time_offset=0):
    """Write `sweeps` at 10 Hz, with TF and a text topic. A sweep of bytes is stored as it is."""
    store = get_typestore(Stores.ROS2_HUMBLE)
    topics = {topic: CLOUD_TYPE, "/notes": STRING_TYPE}
    topics |= dict.fromkeys(["/tf", "/tf_static"], TF_TYPE)
    with rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin.MCAP) as writer:
        connections = {
            name: writer.add_connection(name, topics[name], typestore=store) for name in topics
        }

        def write_message(name, time, data):
            writer.write(connections[name], time + log_time_offset, data)

        write_message("/tf_static", START_TIME, serialise_transform(0, "/base", "lidar", 0.5))
        for index, data in enumerate(sweeps):
            time = START_TIME + index * PERIOD
            if not isinstance(data, bytes):
                data = serialise_cloud("cdr", create_header(time - AGE, "lidar"), Cloud(data))
            write_message("/tf", time, serialise_transform(time, "odom", "base", float(index)))
            write_message(
                "/notes",
                time,
                bytes(store.serialize_cdr(store.types[STRING_TYPE](str(index)), STRING_TYPE)),
            )
            write_message(topic, time, data)
    return path


def read_recording(path, is_blueprint=False):
    """Return the (time, value) rows of each (entity path, component), in time order."""
    reader, rows = RrdReader(path), defaultdict(list)
    store = (reader.blueprints() if is_blueprint else reader.recordings())[-1]
    for chunk in reader.stream(store=store):
        batch = chunk.to_record_batch()
        has_time = "time" in batch.schema.names
        times = batch["time"].cast("int64").to_pylist() if has_time else [-1] * len(batch)
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if component := field.metadata.get(b"rerun:component"):
                rows[chunk.entity_path, component.decode()] += [
                    (time, _to_array(value.values))
                    for time, value in zip(times, column, strict=True)
                    if value.is_valid
                ]
    return {key: sorted(values, key=lambda row: row[0]) for key, values in rows.items()}


def _to_array(values):
    if size := getattr(values.type, "list_size", 0):
        return values.flatten().to_numpy().reshape(-1, size)
    return values.to_numpy(zero_copy_only=False)


def run_with_client(arguments, client):
    """Run `octattention view` in this thread, and stop it once `client(lines)` has returned.

    `lines` is a queue of the lines that the command prints.
    """
    lines, has_exited = queue.Queue(), threading.Event()

    def run_client():
        try:
            return client(lines)
        finally:
            while not has_exited.is_set():  # Python ignores an interrupt inside a finaliser
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
                has_exited.wait(30)

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
        stack.enter_context(mock.patch.object(view, "_print_line", lines.put))
        executor = stack.enter_context(ThreadPoolExecutor(1))
        result = executor.submit(run_client)
        try:
            cli.main(["view", *map(str, arguments)])
        finally:
            has_exited.set()
            lines.put("")
        return result.result()


def wait_for_line(lines, text):
    while text not in (line := lines.get(timeout=TIMEOUT_SECONDS)):
        assert line, f"the command exited before it printed {text!r}"
    return line


class FoxgloveClient:
    """Speaks the Foxglove WebSocket protocol, and parses messages with the advertised schemas."""

    def __init__(self, connection):
        self.statuses = []
        self._connection, self.channels = connection, {}
        self.server_info = self.receive("serverInfo")

    def subscribe(self, *topics):
        while not set(topics) <= {channel["topic"] for channel in self.channels.values()}:
            self.receive("advertise")
        subscriptions = [
            {"id": channel_id, "channelId": channel_id}
            for channel_id, channel in self.channels.items()
            if channel["topic"] in topics
        ]
        self._connection.send(json.dumps({"op": "subscribe", "subscriptions": subscriptions}))

    def control_playback(self, is_playing, seek_time=None):
        fields = 3, not is_playing, 1.0, seek_time is not None, seek_time or 0, 1
        self._connection.send(struct.pack("<BBfBQI", *fields) + b"1")

    def receive(self, kind):
        """Skip to the next item of `kind`: a topic, a JSON operation or "playback"."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (item := self.receive_any())[0] != kind:
            assert time.monotonic() < deadline, f"no {kind} within {TIMEOUT_SECONDS} s"
        return item[1]

    def receive_any(self):
        data = self._connection.recv(TIMEOUT_SECONDS)
        if isinstance(data, str):
            content = json.loads(data)
            self.channels |= {channel["id"]: channel for channel in content.get("channels", [])}
            if content["op"] == "status":  # these may overtake messages
                self.statuses.append(content["message"])
            return content["op"], content
        if data[0] == 1:
            channel_id, log_time = struct.unpack_from("<IQ", data, 1)
            channel = self.channels[channel_id]
            return channel["topic"], (log_time, _parse_message(channel, data[13:]))
        if data[0] == 2:
            return "time", struct.unpack_from("<Q", data, 1)[0]
        status, time, _, has_jumped = struct.unpack_from("<BQfB", data, 1)
        return "playback", (("playing", "paused", "buffering", "ended")[status], time, has_jumped)


def _parse_message(channel, data):
    if channel["encoding"] == "json":
        return json.loads(data)
    if "store" not in channel:
        assert (channel["encoding"], channel["schemaEncoding"]) == ("cdr", "ros2msg")
        channel["store"] = get_typestore(Stores.EMPTY)
        channel["store"].register(get_types_from_msg(channel["schema"], channel["schemaName"]))
    return channel["store"].deserialize_cdr(data, channel["schemaName"])


@contextmanager
def connect_foxglove(url, origin="https://app.foxglove.dev"):
    options = {"max_size": None, "max_queue": None, "proxy": None}
    with connect(url, origin=origin, subprotocols=["foxglove.sdk.v1"], **options) as connection:
        yield FoxgloveClient(connection)


def wait_for_url(lines):
    return wait_for_line(lines, "://").split()[-1]


def extract_points(message):
    return pointcloud2.from_message(message).points.reshape(-1)


def stack_coordinates(points):
    return np.column_stack([points[axis].reshape(-1) for axis in "xyz"])
