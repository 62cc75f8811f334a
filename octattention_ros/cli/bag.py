"""The `bag compress`, `bag decompress` and `bag export` subcommands, and `info` for bags."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octattention_ros import files
from octattention_ros.cli.formatting import escape_unprintable, format_table
from octattention_ros.cli.options import (
    add_command,
    add_force_option,
    add_setting_options,
    extract_settings,
)
from octattention_ros.files.export_formats import EXPORT_FORMATS
from octattention_ros.settings import DecoderSettings, EncoderSettings, Settings, parse_name_list
from octattention_ros.topic_settings import apply_topic_settings, parse_topic_settings

if TYPE_CHECKING:
    from octattention_ros.bags.conversion import ConversionReport

_EXIT_INCOMPLETE = 3  # an output was written, but it lacks part of the input
_MAX_PRINTED_ERRORS = 20


def add_commands(commands: Any) -> None:
    summary = "Convert or export the clouds of a bag, or of a directory of bags."
    bag_parser = commands.add_parser("bag", help=summary, description=summary)
    subcommands = bag_parser.add_subparsers(required=True)
    summary = "Replace each PointCloud2 or Livox CustomMsg topic by its compressed stream."
    parser = add_command(subcommands, run_compress, name="compress", summary=summary)
    _add_conversion_options(parser, EncoderSettings)
    parser.add_argument(
        "--verify", action=BooleanOptionalAction, default=True, help="decode and check each cloud"
    )
    parser.add_argument(
        "--topic-settings",
        action="append",
        metavar="TOPIC:NAME=VALUE",
        help="a setting for one topic, such as /livox/lidar:max_error=0.05; can be repeated",
    )
    summary = "Restore the cloud topics of a compressed or recorded bag."
    parser = add_command(subcommands, run_decompress, name="decompress", summary=summary)
    _add_conversion_options(parser, DecoderSettings)
    summary = "Write each sweep of a compressed or uncompressed bag as a cloud file."
    _add_export_options(add_command(subcommands, run_export, name="export", summary=summary))


def _add_topics_option(parser: ArgumentParser, help_text: str) -> None:
    parser.add_argument("--topics", nargs="+", action="extend", metavar="TOPIC", help=help_text)


def _get_topic_names(args: Namespace) -> tuple[str, ...] | None:
    """Return the names of `--topics`, which spaces or commas separate, or None for all topics."""
    names = [name for text in args.topics or () for name in text.split(",") if name.strip()]
    return parse_name_list("topics", ",".join(names)) if args.topics else None


def _add_export_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", metavar="IN", type=Path, help="a rosbag2 directory, or a .mcap, .db3 or .bag file"
    )
    add("output_directory", metavar="OUT_DIRECTORY", type=Path)
    _add_topics_option(parser, "the topics to export (default: all cloud topics)")
    add("--start", type=float, metavar="SECONDS", help="from the bag's first message; inclusive")
    add("--end", type=float, metavar="SECONDS", help="from the bag's first message; exclusive")
    add(
        "--format",
        type=lambda text: text.lower().removeprefix("."),
        choices=EXPORT_FORMATS,
        default="pcd",
        help="(default: %(default)s)",
    )
    add_setting_options(parser, DecoderSettings)
    add_force_option(parser)


def _add_conversion_options(parser: ArgumentParser, settings_class: type[Settings]) -> None:
    source_help = "a rosbag2 directory, a .mcap, .db3 or .bag file, or a directory of bags"
    parser.add_argument("source", metavar="IN", type=Path, help=source_help)
    parser.add_argument("target", metavar="OUT", type=Path)
    _add_topics_option(parser, "the topics to convert; the others are copied (default: all)")
    parser.add_argument(
        "--container", help="such as rosbag2-mcap (default: by the suffix of OUT, or that of IN)"
    )
    parser.add_argument(
        "--jobs", type=int, help="worker processes (default: one for each core; on a cluster, 1)"
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="the scheduler of a Dask cluster with IN and OUT"
    )
    add_setting_options(parser, settings_class)
    add_force_option(parser)
    parser.set_defaults(threads=1)


def run_compress(args: Namespace) -> int:
    from octattention_ros import bags

    return _run_conversion(partial(bags.compress, verify=args.verify), EncoderSettings, args)


def run_decompress(args: Namespace) -> int:
    from octattention_ros import bags

    return _run_conversion(bags.decompress, DecoderSettings, args)


def run_export(args: Namespace) -> int:
    from octattention_ros import bags

    report = bags.export_clouds(
        args.source,
        args.output_directory,
        topics=_get_topic_names(args),
        start=args.start,
        end=args.end,
        file_format=args.format,
        overwrite=args.force,
        progress=True,
        **extract_settings(args, DecoderSettings),
    )
    lines = [
        f"{name}: {count:,} .{args.format} file(s)" for name, count in report.file_counts.items()
    ]
    print("\n".join(map(escape_unprintable, lines + report.notes)), flush=True)
    _print_errors("Part of the input could not be read:", report.damage)
    return _EXIT_INCOMPLETE if report.damage else 0


def _require_archive_topics(
    archive: Path, bag_paths: Iterable[Path], topic_options: dict[str, Any]
) -> None:
    """Raise ValueError unless each topic that `topic_options` names is in one of `bag_paths`."""
    from octattention_ros.bags.bag_reader import BagReader
    from octattention_ros.bags.topic_selection import require_cloud_topics

    topics = []
    for path in bag_paths if topic_options else ():
        with suppress(ValueError, OSError):  # its conversion reports the error
            topics += BagReader(path).read_topics()
    for parameter_name, names in topic_options.items():
        require_cloud_topics(archive, topics, names, parameter_name)


def _run_conversion(
    convert_bag: Callable[..., "ConversionReport"], settings_class: type[Settings], args: Namespace
) -> int:
    """Apply `convert_bag` to the bag or directory of bags in `args`; return the exit status."""
    from octattention_ros.bags.bag_reader import BagReader
    from octattention_ros.bags.bag_writer import select_container
    from octattention_ros.bags.batch_conversion import (
        ConversionTask,
        UnconvertedInput,
        convert_bags,
        map_targets,
    )
    from octattention_ros.bags.layout import is_bag
    from octattention_ros.bags.receipts import RECEIPT_DIRECTORY_NAME

    is_decompression = settings_class is DecoderSettings
    settings = extract_settings(args, settings_class)
    if Path(settings["model"]).is_file():
        settings["model"] = str(Path(settings["model"]).absolute())
    validated_settings = settings_class(**settings)  # once, rather than for each bag
    core_count = 1 if args.scheduler else len(os.sched_getaffinity(0))
    job_count = core_count if args.jobs is None else args.jobs
    topic_options: dict[str, Any] = {}
    if topic_names := _get_topic_names(args):
        topic_options["topics"] = sorted(topic_names)
    if topic_settings := parse_topic_settings(getattr(args, "topic_settings", None)):
        apply_topic_settings(EncoderSettings(**settings), topic_settings, topic_settings)
        topic_options["topic_settings"] = topic_settings
    convert = partial(
        convert_bag, progress=not args.scheduler, jobs=job_count, **topic_options, **settings
    )
    is_complete = partial(_is_complete, is_decompression)
    targets, output_directory = {args.source: args.target}, args.target.parent
    container = args.container
    if args.source.is_dir() and not is_bag(args.source):
        files.check_paths_disjoint(args.source, args.target)
        targets = map_targets(args.source, args.target, container)
        output_directory = args.target
        if not any(map(is_bag, targets)):
            raise ValueError(f"{args.source} contains no bags")
        _require_archive_topics(args.source, filter(is_bag, targets), topic_options)
        convert = partial(convert, allow_missing_topics=True)
    elif args.scheduler:
        container = select_container(BagReader(args.source), args.target, container).name
    else:
        report = convert(args.source, args.target, container=container, overwrite=args.force)
        _print_report(report, args.source, args)
        return 0 if is_complete(report) else _EXIT_INCOMPLETE

    content_options = _format_non_default_settings(validated_settings) | {
        "decompress": is_decompression,
        "container": container,
        "verify": getattr(args, "verify", None),
        **topic_options,
    }
    receipt_directory = output_directory.absolute() / RECEIPT_DIRECTORY_NAME
    task = ConversionTask(
        convert, is_complete, content_options, container, args.force, receipt_directory
    )
    exit_statuses = {0}
    for source, outcome in convert_bags(task, targets, args.scheduler):
        if isinstance(outcome, UnconvertedInput):
            print(f"{escape_unprintable(str(source))}: {outcome.reason}", flush=True)
            exit_statuses.add(0 if outcome.is_complete else _EXIT_INCOMPLETE)
        elif isinstance(outcome, Exception):
            print(escape_unprintable(f"octattention: {source} failed: {outcome}"), file=sys.stderr)
            exit_statuses.add(1)
        else:
            _print_report(outcome, source, args)
            exit_statuses.add(0 if is_complete(outcome) else _EXIT_INCOMPLETE)
    return 1 if 1 in exit_statuses else max(exit_statuses)


def _format_non_default_settings(settings: Settings) -> dict[str, str]:
    """Return the `settings` that affect the output and differ from their defaults, as text.

    A receipt has only these, so it remains valid after a release adds a setting.
    """
    defaults = type(settings)()
    return {
        name: str(getattr(settings, name))
        for name in settings.get_field_names()
        if name not in ("threads", "device") and getattr(settings, name) != getattr(defaults, name)
    }


def _is_complete(is_decompression: bool, report: "ConversionReport") -> bool:
    """Return whether the output has all of the input's content, with every frame decoded."""
    has_undecoded_frames = is_decompression and any(
        topic.copied for topic in report.topics.values()
    )
    return not (report.damage or has_undecoded_frames)


def _print_report(report: "ConversionReport", source: Path, args: Namespace) -> None:
    rows = [
        {
            "topic": name,
            "messages": topic.messages,
            "converted": topic.converted,
            "bytes before": topic.bytes_before,
            "bytes after": topic.bytes_after,
            "after / before": topic.bytes_after / max(topic.bytes_before, 1),
        }
        for name, topic in sorted(report.topics.items())
    ]
    print(f"{escape_unprintable(str(source))}\n\n{format_table(rows)}\n")
    lines = list(report.notes)
    if converted_topics := [topic for topic in report.topics.values() if topic.converted]:
        bounds = {name: topic.bound for name, topic in report.topics.items() if topic.converted}
        if len(set(bounds.values())) == 1:
            lines.append(f"The error bound is {converted_topics[0].bound:g} m.")
        else:
            lines += [
                f"The error bound of {name} is {bound:g} m." for name, bound in bounds.items()
            ]
        if getattr(args, "verify", False):
            measured_error = max(topic.worst for topic in converted_topics)
            lines.append(
                f"Each cloud was decoded and checked; the largest error is {measured_error:.6f} m."
            )
    for name, topic in report.topics.items():
        lines += [
            f"{name}: {count} copied unchanged: {cause}" for cause, count in topic.copied.items()
        ]
    print("\n".join(map(escape_unprintable, lines)), flush=True)
    _print_errors("The output may lack part of the input, so keep the input:", report.damage)


def _print_errors(heading: str, errors: list[str]) -> None:
    if errors:
        lines = (f"  {escape_unprintable(error)}" for error in errors[:_MAX_PRINTED_ERRORS])
        print(heading, *lines, sep="\n", file=sys.stderr)


def print_bag_info(path: Path) -> None:
    """Print the storage format, read errors and topic statistics of the bag at `path`."""
    from octattention_ros import codec
    from octattention_ros.bags.bag_reader import BagReader
    from octattention_ros.bags.messages import FRAME_TYPE, deserialise_message, get_message_type
    from octattention_ros.bags.records import BagStatistics, Message

    bag, statistics, frame_columns = BagReader(path), BagStatistics(), dict[str, Any]()
    for record in bag.read_records():
        statistics.add(record)
        if isinstance(record, Message) and get_message_type(record.topic) == FRAME_TYPE:
            try:
                frame_info = codec.info(deserialise_message(record).frame)
            except ValueError as error:
                statistics.read_errors.append(f"a frame on {record.topic.name}: {error}")
                continue
            statistics.read_errors += (
                [f"{record.topic.name}: {frame_info.fault}"] if frame_info.fault else []
            )
            columns = frame_columns.setdefault(
                record.topic.name, {"keyframes": 0, "error m": 0.0, "model": frame_info.model}
            )
            columns["keyframes"] += not frame_info.reference
            columns["error m"] = max(columns["error m"], frame_info.error_reached)
    start_time, end_time = statistics.time_span
    print(f"storage   {bag.storage}, in {len(bag.files)} file(s)")
    print(f"duration  {(end_time - start_time) / 1e9:.1f} s")
    print(f"messages  {statistics.counts.total():,}")
    for description in statistics.read_errors[:_MAX_PRINTED_ERRORS]:
        print(f"damage    {escape_unprintable(description)}")
    rows = [
        {
            "topic": key[0],
            "type": key[1],
            "messages": statistics.counts[key],
            "bytes": statistics.sizes[key],
        }
        | {"Hz": statistics.compute_message_rate(key), **frame_columns.get(key[0], {})}
        for key in sorted(statistics.topics)
    ]
    print(f"\n{format_table(rows)}")
