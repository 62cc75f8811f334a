"""Measures run time, time per stage and peak memory, for this codec and the baselines."""

import importlib.util
import json
import math
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from octattention_ros import codec, files
from octattention_ros.cloud import Cloud
from octattention_ros.evaluation.baselines import create_cloudini_codec, create_draco_codec
from octattention_ros.settings import DecoderSettings
from octattention_ros.stage_timers import record_stages
from octattention_ros.subprocesses import run_module

_REPETITION_COUNT = 33  # enough to include one periodic geometry mode decision
_BASELINE_REPETITION_COUNT = 7
# A slow operation stops early, once it has been repeated this often and for this long.
_MIN_REPETITION_COUNT, _TIME_LIMIT_SECONDS = 3, 2.0


class CodecTimings(NamedTuple):
    """The seconds of each repetition on one cloud."""

    first: list[float]  # an encoder's first sweep, which includes the sensor model search
    encode: list[float]
    decode: list[float]
    draco: list[float]
    cloudini: list[float]


def create_matching_decoder(encoder: codec.Encoder) -> codec.Decoder:
    """Return a decoder with the model, device and thread count of `encoder`."""
    return codec.Decoder(
        **{name: getattr(encoder.settings, name) for name in DecoderSettings.get_field_names()}
    )


def create_steady_encoder(cloud: Cloud, settings: Mapping[str, Any]) -> codec.Encoder:
    """Return an encoder that has made and confirmed its mode decisions for `cloud`."""
    encoder = codec.Encoder(**settings)
    for _ in range(2):
        encoder.encode(cloud)
    return encoder


def time_codecs(cloud: Cloud, settings: Mapping[str, Any]) -> CodecTimings:
    """Time this codec with the encoder `settings`, and the baselines at the same `max_error`."""
    encoder = codec.Encoder(**settings)
    encode, max_error = partial(encoder.encode, cloud), encoder.settings.max_error
    first_seconds = _time_repetitions(encode, 1)
    decode = partial(create_matching_decoder(encoder).decode, encode())
    draco, cloudini = create_draco_codec(cloud, max_error), create_cloudini_codec(cloud, max_error)
    return CodecTimings(
        first_seconds,
        _time_repetitions(encode, _REPETITION_COUNT),
        _time_repetitions(decode, _REPETITION_COUNT),
        _time_repetitions(draco.encode, _BASELINE_REPETITION_COUNT),
        _time_repetitions(cloudini.encode, _BASELINE_REPETITION_COUNT),
    )


def _time_repetitions(operation: Callable[[], Any], repetition_count: int) -> list[float]:
    """Return the seconds of up to `repetition_count` calls of `operation`."""
    durations: list[float] = []
    while len(durations) < repetition_count and (
        len(durations) < _MIN_REPETITION_COUNT or sum(durations) < _TIME_LIMIT_SECONDS
    ):
        start_time = time.perf_counter()
        operation()
        durations.append(time.perf_counter() - start_time)
    return durations


def time_round_trip(
    encode: Callable[[], bytes], decode: Callable[[bytes], Any]
) -> tuple[int, Any, float, float]:
    """Return the encoded bytes, the decoded result, and the milliseconds of each operation."""
    start_time = time.perf_counter()
    data = encode()
    encode_end_time = time.perf_counter()
    decoded = decode(data)
    decode_seconds = time.perf_counter() - encode_end_time
    return len(data), decoded, 1000 * (encode_end_time - start_time), 1000 * decode_seconds


def measure_median_ms(operation: Callable[[], Any], repetition_count: int = 7) -> float:
    """Return the median milliseconds of `operation`, or NaN if `repetition_count` is 0."""
    if not repetition_count:
        return math.nan
    return 1000 * float(np.median(_time_repetitions(operation, repetition_count)))


def _create_steady_operations(cloud: Cloud, settings: Mapping[str, Any]) -> list[Callable[[], Any]]:
    """Return functions that encode and decode `cloud` as a frame within a stream."""
    encoder = create_steady_encoder(cloud, settings)
    data = encoder.encode(cloud)
    return [partial(encoder.encode, cloud), partial(create_matching_decoder(encoder).decode, data)]


def profile_stages(cloud: Cloud, settings: Mapping[str, Any]) -> list[list[float]]:
    """Return, for encoding and decoding on one thread, the seconds of `STAGES` and of the rest."""
    profiles = []
    for operation in _create_steady_operations(cloud, {**settings, "threads": 1}):
        with record_stages() as stage_seconds:
            (total_seconds,) = _time_repetitions(operation, 1)
        profiles.append([*stage_seconds.values(), total_seconds - sum(stage_seconds.values())])
    return profiles


def measure_peak_bytes(cloud: Cloud, settings: Mapping[str, Any]) -> int:
    """Return the peak memory that encoding or decoding `cloud` allocates."""
    operations = _create_steady_operations(cloud, settings)
    tracemalloc.start()
    try:
        for operation in operations:
            operation()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def time_cold_starts(
    cloud: Cloud, encode_options: Sequence[str], decode_options: Sequence[str]
) -> list[float]:
    """Return the seconds of the `encode` and `decode` commands, each in a new process."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, frame_path, output_path = (
            Path(directory, name) for name in ("input.pcd", "frame.oct", "output.pcd")
        )
        files.write_cloud(input_path, Cloud(cloud.points))
        commands = (
            ("encode", input_path, frame_path, *encode_options),
            ("decode", frame_path, output_path, *decode_options),
        )
        run_cli = partial(run_module, "octattention_ros.cli", check=True, stdout=subprocess.DEVNULL)
        return [_time_repetitions(partial(run_cli, *command), 1)[0] for command in commands]


def measure_node_latency(cloud: Cloud, settings: Mapping[str, Any]) -> list[float]:
    """Return the seconds from publishing to receiving through both nodes, for several sweeps."""
    if not importlib.util.find_spec("octattention_ros.msg"):
        raise ValueError("timing the nodes needs ROS, and this package built by colcon")
    with tempfile.TemporaryDirectory() as directory:
        files.write_cloud(path := Path(directory, "input.pcd"), Cloud(cloud.points))
        command = "octattention_ros.nodes.latency_benchmark", str(path), json.dumps(settings)
        return json.loads(run_module(*command, check=True, stdout=subprocess.PIPE).stdout)


def compute_mean_percentile(durations_by_cloud: Sequence[Any], percentile: float) -> float:
    """Return the mean over clouds of the `percentile` (0 to 100) of each cloud's durations."""
    return float(np.mean([np.percentile(values, percentile) for values in durations_by_cloud]))
