"""Builds the tables of `bench` as lists of rows. The row keys are public, through `--json`."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.codec import Encoder
from octattention_ros.evaluation.baselines import (
    ALL_FIELDS,
    ORDERED_GEOMETRY,
    UNORDERED_GEOMETRY,
    CodecKey,
)
from octattention_ros.evaluation.comparison import CODEC_NAME, CodecMeasurement, compare_codecs
from octattention_ros.evaluation.inter_coding_gain import measure_inter_coding_gain
from octattention_ros.evaluation.timing import (
    CodecTimings,
    compute_mean_percentile,
    measure_node_latency,
    measure_peak_bytes,
    profile_stages,
    time_codecs,
    time_cold_starts,
)
from octattention_ros.stage_timers import STAGES

Row = dict[str, Any]
_TIMED_CLOUD_COUNT = 2
_REPETITION_COUNT = 3


class BenchmarkDataset(NamedTuple):
    """A named sequence of sweeps, with the encoder settings to measure them at."""

    name: str
    readers: Mapping[str, Callable[[], Cloud]]  # by file name
    settings: dict[str, Any]  # with a keyframe_interval of 1
    rate_hz: float

    def read_clouds(self, max_count: int | None = None) -> Iterator[Cloud]:
        """Yield the first `max_count` clouds, or all. Each must have a valid point."""
        for file_name, read_cloud in list(self.readers.items())[:max_count]:
            if not count_valid_points((cloud := read_cloud()).points):
                raise ValueError(f"{self.name}/{file_name} has no valid points to measure")
            yield cloud


def build_codec_table(dataset: BenchmarkDataset) -> list[Row]:
    """Return the `codecs` table of `dataset`, coded as one stream. The first cloud is timed."""
    measurements_by_codec: defaultdict[CodecKey, list[CodecMeasurement]] = defaultdict(list)
    point_count = 0
    stream_encoders: dict[str, Encoder] = {}
    for index, cloud in enumerate(dataset.read_clouds()):
        point_count += count_valid_points(cloud.points)
        repetition_count = _REPETITION_COUNT if index == 0 else 0
        results = compare_codecs(cloud, dataset.settings, repetition_count, stream_encoders)
        for key, measurement in results.items():
            measurements_by_codec[key].append(measurement)
    rows = []
    for key in sorted(measurements_by_codec, key=lambda key: key.scope):
        measurements = measurements_by_codec[key]
        total_bytes = sum(measurement.size for measurement in measurements)
        rows.append(
            {
                "set": dataset.name,
                "codec": key.name,
                "keeps": key.scope,
                "bytes a sweep": round(total_bytes / len(measurements)),
                "bits a point": 8 * total_bytes / point_count,
                "error m": max(measurement.error for measurement in measurements),
                "encode ms": measurements[0].encode_ms,
                "decode ms": measurements[0].decode_ms,
                "Hz": dataset.rate_hz,
                "Mbit/s": 8e-6 * dataset.rate_hz * total_bytes / len(measurements),
            }
        )
    return rows


def build_size_table(
    datasets: list[BenchmarkDataset], codec_rows: list[Row], gpcc_sizes: Mapping[str, int]
) -> list[Row]:
    """Return the `sizes` table: a row for each of `datasets`, from their `codec_rows`.

    If `gpcc_sizes` lists every file of a dataset, it takes precedence over a measured G-PCC size.
    """
    table: list[Row] = []
    for dataset in datasets:
        rates = defaultdict(
            lambda: math.nan,
            {
                (row["codec"], row["keeps"]): row["bits a point"]
                for row in codec_rows
                if row["set"] == dataset.name
            },
        )
        point_count = sum(count_valid_points(cloud.points) for cloud in dataset.read_clouds())
        listed_bytes = sum(
            gpcc_sizes.get(f"{dataset.name}/{name}", math.nan) for name in dataset.readers
        )
        gpcc_rate = 8 * listed_bytes / point_count
        if math.isnan(gpcc_rate):
            gpcc_rate = rates["G-PCC", UNORDERED_GEOMETRY]
        row = {
            "set": dataset.name,
            "points": point_count // len(dataset.readers),
            "G-PCC": gpcc_rate,
            "Draco": rates["Draco", UNORDERED_GEOMETRY],
            "as a set": rates[CODEC_NAME, UNORDERED_GEOMETRY],
            "set / G-PCC": rates[CODEC_NAME, UNORDERED_GEOMETRY] / gpcc_rate,
            "in order": rates[CODEC_NAME, ORDERED_GEOMETRY],
            "order / G-PCC": rates[CODEC_NAME, ORDERED_GEOMETRY] / gpcc_rate,
            "Cloudini": rates["Cloudini", ALL_FIELDS],
            "all": rates[CODEC_NAME, ALL_FIELDS],
            "all / Cloudini": rates[CODEC_NAME, ALL_FIELDS] / rates["Cloudini", ALL_FIELDS],
        }
        # JSON has no NaN, the only value that differs from itself.
        table.append({column: value if value == value else None for column, value in row.items()})
    ratio_columns = [
        column for column in table[0] if "/" in column and all(row[column] for row in table)
    ]
    means = {
        column: statistics.geometric_mean(row[column] for row in table) for column in ratio_columns
    }
    return [*table, {"set": "geometric mean", **means}] if table[1:] else table


def build_timing_table(dataset: BenchmarkDataset, cli_arguments: list[list[str]]) -> list[Row]:
    """Return the `times` row of `dataset`, in ms. `cli_arguments` are for encode and decode."""
    timings_by_cloud = (
        time_codecs(cloud, dataset.settings) for cloud in dataset.read_clouds(_TIMED_CLOUD_COUNT)
    )
    timings = CodecTimings._make(zip(*timings_by_cloud, strict=True))
    first_ms, encode_ms, decode_ms, draco_ms, cloudini_ms = (
        1000 * compute_mean_percentile(samples, 50) for samples in timings
    )
    row: Row = {"set": dataset.name, "first": first_ms}
    for operation, median_ms, samples in (
        ("encode", encode_ms, timings.encode),
        ("decode", decode_ms, timings.decode),
    ):
        row |= {
            operation: median_ms,
            f"{operation} p99": 1000 * compute_mean_percentile(samples, 99),
            f"{operation} units": median_ms / draco_ms,
        }
    (cloud,) = dataset.read_clouds(1)
    cold_start_ms = [1000 * seconds for seconds in time_cold_starts(cloud, *cli_arguments)]
    row |= {"Draco": draco_ms, "Cloudini": cloudini_ms}
    row |= {"CLI encode": cold_start_ms[0], "CLI decode": cold_start_ms[1]}
    return [row | {"peak MB": measure_peak_bytes(cloud, dataset.settings) / 1e6}]


def build_stage_table(dataset: BenchmarkDataset) -> list[Row]:
    """Return the `stages` rows of `dataset`: the mean ms in each stage, to encode and to decode."""
    clouds = dataset.read_clouds(_TIMED_CLOUD_COUNT)
    mean_seconds = np.mean([profile_stages(cloud, dataset.settings) for cloud in clouds], axis=0)
    return [
        {
            "set": dataset.name,
            "way": operation,
            **dict(zip([*STAGES, "other"], (1000 * stage_seconds).tolist(), strict=True)),
        }
        for operation, stage_seconds in zip(("encode", "decode"), mean_seconds, strict=True)
    ]


def build_inter_coding_table(dataset: BenchmarkDataset, keyframe_interval: int) -> list[Row]:
    """Return the `runs` row of `dataset`: inter coding at `keyframe_interval` against intra."""
    gain = measure_inter_coding_gain(
        list(dataset.read_clouds()), dataset.settings, keyframe_interval
    )
    return [{"set": dataset.name, **gain}]


def build_node_latency_table(dataset: BenchmarkDataset) -> list[Row]:
    """Return the `nodes` row of `dataset`: its first cloud's latency through both nodes, in ms."""
    latencies_ms = 1000 * np.array(
        measure_node_latency(next(dataset.read_clouds()), dataset.settings)
    )
    median, p99 = np.percentile(latencies_ms, [50, 99]).tolist()
    return [{"set": dataset.name, "median": median, "p99": p99}]
