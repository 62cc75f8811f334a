"""The `bench` subcommand. Evaluation modules are imported on use: they need the `bench` extra."""

import importlib.util
import itertools
import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octattention_ros import files
from octattention_ros.cli.formatting import format_table
from octattention_ros.cli.options import (
    add_command,
    add_force_option,
    add_setting_options,
    extract_settings,
    format_setting_arguments,
)
from octattention_ros.cli.protocol import (
    PROTOCOL_CAPTIONS,
    add_protocol_options,
    build_protocol_tables,
    validate_protocol_options,
)
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.settings import DecoderSettings, EncoderSettings, require_value

if TYPE_CHECKING:
    from octattention_ros.evaluation.tables import BenchmarkDataset, Row

_CAPTIONS = {
    "codecs": "Each codec at one error bound, and the link rate that it needs. Each set is one"
    " stream of keyframes.",
    "sizes": "Bits per valid point: x, y, z against G-PCC's octree mode, then all fields against"
    " Cloudini.",
    "times": "Milliseconds per sweep: an encoder's first sweep; median and p99 of later sweeps, and"
    " the median in Draco encodes; the baselines' encoders; each command from a cold start.",
    "stages": "Milliseconds per sweep in each stage, on one thread.",
    "runs": "The sweeps between keyframes: bits per point of geometry, the percentage of bits"
    " saved, and the time added, in Draco encodes.",
    "nodes": "Milliseconds from publishing a sweep to receiving it decoded, through both nodes.",
    "downstream": "Results on decoded sweeps against those on the originals, beside rounding to the"
    " same bound. Bits are per valid point. Normals: the median and 95th percentile of the angle."
    " Odometry: the RMS change of the motion between sweeps, and the change of the last position.",
}
_DEFAULT_SWEEP_COUNT = 10
_DEFAULT_BOUNDS = 0.001, 0.005, 0.02, 0.05, 0.1  # metres, for the `downstream` table
_DEFAULT_GOP_LENGTH = 10  # for the `runs` table
# Beam count, firing count and setting overrides, by set name.
_SIMULATED_DATASETS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "1k": (8, 160, {}),
    "30k": (32, 1140, {}),
    "120k": (64, 2270, {}),
    "120k, octree": (64, 2270, {"lattice": "cartesian"}),
    "120k, 5 mm": (64, 2270, {"max_error": 0.005}),
    "120k, 0.1 m": (64, 2270, {"max_error": 0.1}),
    "260k": (128, 2460, {}),
    "2.5M": (512, 5900, {}),
}


def add_commands(commands: Any) -> None:
    """Add `bench` to the subparsers `commands`."""
    summary = "Measure size, error, time and link rate, beside Draco, Cloudini, zstd and G-PCC."
    parser = add_command(commands, run_bench, name="bench", summary=summary)
    add = parser.add_argument
    add("clouds", nargs="*", type=Path, help="files, directories or bags (default: simulated)")
    add(
        "--tables",
        nargs="+",
        choices=_CAPTIONS,
        help="(default: all but runs, nodes and downstream)",
    )
    add("--json", action="store_true", help="print the tables as JSON")
    add("--report", type=Path, metavar="OUT.html", help="write the tables and plots as HTML")
    add("--picture", type=Path, metavar="OUT.png", help="plot the first sweep and its decoding")
    sweeps_help = f"per topic or directory (default: {_DEFAULT_SWEEP_COUNT}; protocols: all)"
    add("--sweeps", type=int, help=sweeps_help)
    add("--rate", type=float, default=10.0, help="sweep rate of files in Hz (default: %(default)s)")
    add("--peers", type=Path, help="G-PCC's sizes: CSV of file, max_error or depth, gpcc_bytes")
    add("--exclude", nargs="+", default=[], metavar="SET", help="names of sets to skip")
    bounds_help = (
        f"for downstream (default: {', '.join(map(str, _DEFAULT_BOUNDS))} and --max-error)"
    )
    add("--bounds", nargs="+", type=float, metavar="METRES", help=bounds_help)
    add(
        "--odometry",
        choices=("kiss-icp", "icp", "none"),
        help="for downstream (default: kiss-icp if it is installed, or else icp)",
    )
    add_setting_options(parser, EncoderSettings)
    add_force_option(parser)
    add_protocol_options(parser)


def run_bench(args: Namespace) -> None:
    """Validate all options and output paths, then run a protocol or the codec comparison."""
    EncoderSettings(**extract_settings(args, EncoderSettings))
    validate_protocol_options(args)
    for name, value in (("sweeps", args.sweeps), ("rate", args.rate)):
        require_value(value is None or value > 0, name, "above 0", value)
    for max_error in args.bounds or ():
        require_value(0 <= max_error < math.inf, "bounds", "metres, 0 or more", max_error)
    if (args.bounds or args.odometry) and "downstream" not in (args.tables or ()):
        raise ValueError("--bounds and --odometry need --tables downstream")
    for target in filter(None, (args.report, args.picture, args.plot)):
        for source in args.clouds:
            if source.is_file():
                files.check_paths_disjoint(source, target)
        files.check_writable(target, args.force)
    if args.protocol:
        _print_tables(build_protocol_tables(args).items(), PROTOCOL_CAPTIONS, args.json)
    else:
        _run_comparison(args)


def _format_rows(rows: list["Row"], style: str) -> str:
    """Format `rows` as a table, without the `set` column if it has only one value."""
    hidden_columns = () if len({row["set"] for row in rows}) > 1 else ("set",)
    visible_rows = [
        {column: value for column, value in row.items() if column not in hidden_columns}
        for row in rows
    ]
    return format_table(visible_rows, style)


def _print_tables(
    tables: Iterable[tuple[str, list["Row"]]], captions: dict[str, str], as_json: bool
) -> dict[str, list["Row"]]:
    """Print each of `tables` as it is produced, or all of them as JSON. Return them by name.

    A table without an entry in `captions` appears only in JSON.
    """
    tables_by_name = {}
    for name, rows in tables:
        tables_by_name[name] = rows
        if name in captions and not as_json:
            print(f"{captions[name]}\n\n{_format_rows(rows, 'github')}\n", flush=True)
    if as_json:
        json.dump(tables_by_name, sys.stdout, indent=1)
    return tables_by_name


def _run_comparison(args: Namespace) -> None:
    """Print the requested tables, and write the files of `--report` and `--picture`."""
    from octattention_ros.codec.kernel_warmup import warm_up_kernels

    args.sweeps = args.sweeps or _DEFAULT_SWEEP_COUNT
    datasets = [dataset for dataset in _find_datasets(args) if dataset.name not in args.exclude]
    if not datasets:
        raise ValueError("there are no clouds to measure")
    warm_up_kernels(models=[args.model])
    tables = _print_tables(_build_tables(datasets, args), _CAPTIONS, args.json)
    if not (args.report or args.picture):
        return
    from octattention_ros.evaluation.html_report import render_html_report, render_reconstruction

    first_cloud, settings = next(datasets[0].read_clouds()), datasets[0].settings
    if args.report:
        html_tables = [
            (_CAPTIONS[name], _format_rows(rows, "html")) for name, rows in tables.items()
        ]
        with files.open_atomic_output(args.report, args.force) as file:
            page = render_html_report(datasets[0].name, html_tables, first_cloud, settings)
            file.write(page.encode(errors="replace"))
    if args.picture:
        with files.open_atomic_output(args.picture, args.force) as file:
            file.write(render_reconstruction(first_cloud, settings)[0])


def _build_tables(
    datasets: list["BenchmarkDataset"], args: Namespace
) -> Iterator[tuple[str, list["Row"]]]:
    """Yield the name and rows of each requested table, measuring it on demand."""
    from octattention_ros.evaluation.baselines import read_gpcc_sizes
    from octattention_ros.evaluation.tables import (
        build_codec_table,
        build_inter_coding_table,
        build_node_latency_table,
        build_size_table,
        build_stage_table,
        build_timing_table,
    )

    table_names = set(args.tables or ["codecs", "times", "stages"])
    if not args.tables and (len(datasets) > 1 or args.peers):
        table_names.add("sizes")
    if (gop_length := _get_gop_length(args)) > 1:
        table_names.add("runs")
    gpcc_sizes = read_gpcc_sizes(args.peers, args.max_error) if args.peers else {}

    def build_timing_rows(dataset: "BenchmarkDataset") -> list["Row"]:
        cli_arguments = [
            format_setting_arguments(dataset.settings, settings_class)
            for settings_class in (EncoderSettings, DecoderSettings)
        ]
        return build_timing_table(dataset, cli_arguments)

    if {"codecs", "sizes"} & table_names:
        codec_rows = [row for dataset in datasets for row in build_codec_table(dataset)]
        if "codecs" in table_names:
            yield "codecs", codec_rows
        if "sizes" in table_names:
            yield "sizes", build_size_table(datasets, codec_rows, gpcc_sizes)
    row_builders: dict[str, Any] = {
        "times": build_timing_rows,
        "stages": build_stage_table,
        "runs": partial(build_inter_coding_table, keyframe_interval=gop_length),
        "nodes": build_node_latency_table,
        "downstream": partial(_build_downstream_rows, args=args),
    }
    for name, build_rows in row_builders.items():
        if name in table_names:
            yield name, [row for dataset in datasets for row in build_rows(dataset)]


def _build_downstream_rows(dataset: "BenchmarkDataset", args: Namespace) -> list["Row"]:
    from octattention_ros.evaluation.downstream import build_downstream_table

    bounds = sorted(set(args.bounds or (*_DEFAULT_BOUNDS, args.max_error)))
    default_odometry = "kiss-icp" if importlib.util.find_spec("kiss_icp") else "icp"
    return build_downstream_table(dataset, bounds, args.odometry or default_odometry)


def _get_gop_length(args: Namespace) -> int:
    """Return the keyframe interval of the `runs` table, or 1 if that table is not requested."""
    use_default = args.keyframe_interval == 1 and "runs" in (args.tables or ())
    return _DEFAULT_GOP_LENGTH if use_default else args.keyframe_interval


def _find_datasets(args: Namespace) -> Iterator["BenchmarkDataset"]:
    """Yield a dataset for each directory and bag topic of `args.clouds`, or the simulated ones."""
    from octattention_ros.bags.batch_conversion import find_bags_and_cloud_files
    from octattention_ros.evaluation.tables import BenchmarkDataset

    settings = extract_settings(args, EncoderSettings) | {"keyframe_interval": 1}
    if not args.clouds and "downstream" in (args.tables or ()):
        raise ValueError("--tables downstream needs a bag or a directory of consecutive sweeps")
    if not args.clouds:
        sweep_indices = range(min(_get_gop_length(args), args.sweeps, 3))
        for name, (beam_count, firing_count, overrides) in _SIMULATED_DATASETS.items():
            simulators = {
                str(index): partial(_simulate_cloud, beam_count, firing_count, index)
                for index in sweep_indices
            }
            yield BenchmarkDataset(name, simulators, settings | overrides, args.rate)
    for path in args.clouds:
        bags, sequences = find_bags_and_cloud_files(path)
        for bag in bags:
            yield from _read_bag_datasets(bag, settings, args)
        for paths in sequences:
            name = paths[0].absolute().parent.name if path.is_dir() else path.name
            readers = {file.name: partial(files.read_cloud, file) for file in paths[: args.sweeps]}
            yield BenchmarkDataset(name, readers, settings, args.rate)


def _read_bag_datasets(
    bag: Path, settings: dict[str, Any], args: Namespace
) -> Iterator["BenchmarkDataset"]:
    """Yield the first `args.sweeps` sweeps of each cloud topic of `bag`, at the recorded rate."""
    from octattention_ros.bags.bag_reader import BagReader
    from octattention_ros.bags.cloud_reader import clouds
    from octattention_ros.bags.topic_selection import list_cloud_topics
    from octattention_ros.evaluation.tables import BenchmarkDataset

    for topic in list_cloud_topics(BagReader(bag).read_topics()):
        sweeps = list(itertools.islice(clouds(bag, [topic], model=args.model), args.sweeps))
        duration_ns = sweeps[-1].log_time - sweeps[0].log_time if sweeps else 0
        rate_hz = 1e9 * (len(sweeps) - 1) / duration_ns if duration_ns > 0 else args.rate
        if readers := {
            str(index): partial(Cloud, sweep.points)
            for index, sweep in enumerate(sweeps)
            if count_valid_points(sweep.points)
        }:
            yield BenchmarkDataset(f"{bag.name}:{topic}", readers, settings, rate_hz)


def _simulate_cloud(beam_count: int, firing_count: int, sweep_index: int) -> Cloud:
    """Return sweep `sweep_index` of a simulated drive."""
    from octattention_ros import simulate

    sweeps = simulate.drive("velodyne_flat", beam_count, firing_count)
    return Cloud(next(itertools.islice(sweeps, sweep_index, None)))
