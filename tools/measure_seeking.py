"""Measures the time to open a large bag and decode the sweep at a given time.

Each bag repeats one encoded GOP at 10 Hz, between 200 small messages a second. The times are in
one process, with its kernels loaded and the bag in the page cache.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from octattention_ros import bags, codec, files, simulate
from octattention_ros.bags.mcap_file import McapWriter
from octattention_ros.bags.messages import FRAME_TYPE, derive_topic, serialise_message
from octattention_ros.bags.records import Message, Topic
from octattention_ros.bags.ros1_file import Ros1BagWriter
from octattention_ros.bags.sqlite_file import SqliteWriter
from octattention_ros.cli.formatting import format_table

_PERIOD_NS, _IMU_MESSAGES_PER_SWEEP, _IMU_BYTES = 10**8, 20, 320
_GOP_LENGTH, _SEEK_COUNT = 10, 5
_WRITER_CLASSES: dict[str, Any] = {".mcap": McapWriter, ".db3": SqliteWriter, ".bag": Ros1BagWriter}


def write_bag(path: Path, frames: list[bytes], byte_count: float) -> int:
    """Repeat `frames` until they have `byte_count` bytes. Return the number of repetitions."""
    encoding = "ros1" if path.suffix == ".bag" else "cdr"
    frame_topic, imu_topic = (
        derive_topic(Topic("", "", encoding), name, type_name)
        for name, type_name in (
            ("/points/octattention", FRAME_TYPE),
            ("/imu", "sensor_msgs/msg/Imu"),
        )
    )
    header = SimpleNamespace(seq=0, stamp=SimpleNamespace(sec=0, nanosec=0), frame_id="lidar")
    payloads = [
        serialise_message(encoding, FRAME_TYPE, header=header, stream_id=0, sequence=0, frame=frame)
        for frame in frames
    ]
    gop_count = int(byte_count // sum(map(len, frames))) + 1
    with closing(_WRITER_CLASSES[path.suffix](path, {encoding}, "")) as writer:
        writer.add_topic(frame_topic)
        writer.add_topic(imu_topic)
        for index, payload in enumerate(payloads * gop_count):
            writer.add_message(Message(frame_topic, index * _PERIOD_NS, 0, 0, payload))
            for offset in range(0, _PERIOD_NS, _PERIOD_NS // _IMU_MESSAGES_PER_SWEEP):
                log_time = index * _PERIOD_NS + offset
                writer.add_message(Message(imu_topic, log_time, 0, 0, bytes(_IMU_BYTES)))
        writer.finish(None)
    return gop_count


def measure_seeks(
    path: Path, sweep_indices: np.ndarray, expected: np.ndarray, read_clock: Callable[[], float]
) -> list[float]:
    """Return the milliseconds that a new `bags.clouds` takes for each of `sweep_indices`."""
    durations = []
    for index in sweep_indices.tolist():
        start_time = read_clock()
        sweep = next(bags.clouds(path, start=index * _PERIOD_NS / 1e9))
        durations.append(1000 * (read_clock() - start_time))
        if (sweep.log_time, sweep.points.tobytes()) != (index * _PERIOD_NS, expected.tobytes()):
            raise ValueError(f"sweep {index} of {path.name} differs from a sequential decode")
    return durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "clouds", nargs="?", type=Path, help="consecutive sweeps (default: simulated)"
    )
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[0.01, 1])
    parser.add_argument("--cpu-time", action="store_true", help="instead of wall-clock time")
    args = parser.parse_args()
    read_clock = time.process_time if args.cpu_time else time.perf_counter
    sweeps: Any = simulate.drive("velodyne_flat", 64, 2270)
    if args.clouds:
        sweeps = map(files.read_cloud, files.find_cloud_files(args.clouds)[0])
    encoder, decoder = codec.Encoder(keyframe_interval=_GOP_LENGTH), codec.Decoder()
    frames = [encoder.encode(sweep) for sweep in itertools.islice(sweeps, _GOP_LENGTH)]
    decoded_sweeps = [decoder.decode(frame) for frame in frames]
    keyframe_count = sum(codec.info(frame).reference is None for frame in frames)
    print(
        f"{len(frames)} frames, {keyframe_count} keyframe(s), {decoded_sweeps[0].size:,} points\n"
    )
    rows = []
    for suffix, gigabytes in itertools.product(_WRITER_CLASSES, args.gigabytes):
        with tempfile.TemporaryDirectory() as directory:
            gop_count = write_bag(path := Path(directory, f"a{suffix}"), frames, gigabytes * 1e9)
            gop_starts = len(frames) * np.linspace(0, gop_count - 1, _SEEK_COUNT).astype(int)
            row: dict[str, Any] = {"bag": suffix, "GB": path.stat().st_size / 1e9}
            for name, offset in (("keyframe", 0), ("end of GOP", len(frames) - 1)):
                durations = measure_seeks(
                    path, gop_starts + offset, decoded_sweeps[offset], read_clock
                )
                row |= {f"{name} ms": statistics.median(durations), f"{name} max": max(durations)}
            start_time = read_clock()
            row["sweeps"] = len(bags.SweepSequence(path))
            rows.append(row | {"SweepSequence() ms": 1000 * (read_clock() - start_time)})
    print(format_table(rows))


if __name__ == "__main__":
    main()
