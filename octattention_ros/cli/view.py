"""The `view` subcommand."""

import importlib
import math
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octattention_ros.cli.formatting import escape_unprintable
from octattention_ros.cli.options import (
    add_command,
    add_force_option,
    add_setting_options,
    extract_settings,
)
from octattention_ros.settings import DecoderSettings, parse_name_list, require_value
from octattention_ros.transport.zenoh_settings import ZenohSettings

if TYPE_CHECKING:
    from octattention_ros.viewer.events import Source

_ROS_PREFIX, _ZENOH_PREFIX = "ros:", "zenoh:"
_LOOPBACK_HOST, _WEB_PORT, _FOXGLOVE_PORT = "127.0.0.1", 9090, 8765
_INSTALL_COMMAND = "pip install 'rerun-sdk==0.47.*' foxglove-sdk"
_MAX_MEMORY_LIMIT = 1 << 30  # MiB


def add_commands(commands: Any) -> None:
    summary = "Show a cloud file, a frame, a bag or a live stream in Rerun or Foxglove."
    parser = add_command(commands, run_view, name="view", summary=summary)
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a cloud file, a .oct frame, a directory of them, a bag, ros:TOPIC[,TOPIC],"
        " or zenoh:[HOST[:PORT]]",
    )
    _add_selection_options(parser)
    _add_display_options(parser)
    _add_output_options(parser)
    add_setting_options(parser, DecoderSettings)
    add_setting_options(parser, ZenohSettings)


def _add_selection_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("selection").add_argument
    add("--topics", help="the cloud topics of a bag or a Zenoh link (default: all)")
    add("--start", type=float, help="seconds from the start of the recording")
    add("--end", type=float, help="seconds from the start of the recording, exclusive")
    add("--interval", type=float, help="show one sweep of a bag in each period of these seconds")
    add("--robot-id", help="the robot to show, if a Zenoh link has several")
    add("--bin-layout", metavar="FIELDS", help="the record of a .bin file, as for encode")


def _add_display_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("display").add_argument
    add("--compare", metavar="ORIGINAL", type=Path, help="colour by the error from this original")
    add("--colour", "--color", metavar="FIELDS", help="the fields to colour by, or all")
    add("--frame", help="the TF frame that stays fixed (default: the cloud's)")
    add(
        "--stale-after",
        metavar="SECONDS",
        type=float,
        default=2.0,
        help="time without a sweep that marks a live topic as stale; 0 for never (default: 2)",
    )
    add(
        "--memory-limit",
        metavar="MIB",
        type=int,
        default=1024,
        help="the amount of a recording to load into Rerun (default: %(default)s)",
    )


def _add_output_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("output (default: a window, or --web without a display)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--web", action="store_true", help="serve Rerun's viewer to a browser")
    add("--foxglove", action="store_true", help="serve a Foxglove WebSocket")
    add("--save", metavar="OUT", type=Path, help="write a Rerun recording, a .rrd file")
    group.add_argument("--host", default=_LOOPBACK_HOST, help="to listen on (default: %(default)s)")
    group.add_argument(
        "--port", type=int, help=f"0 for any (default: {_WEB_PORT}; Foxglove: {_FOXGLOVE_PORT})"
    )
    group.add_argument(
        "--allow-origin",
        metavar="ORIGIN",
        action="append",
        default=[],
        help="another web origin that may read the stream, such as https://example.com",
    )
    add_force_option(parser)


def run_view(args: Namespace) -> None:
    _validate_arguments(args)
    _import_library("foxglove" if args.foxglove else "rerun")
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _open_source(args) as source:
            _show_source(source, args)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _validate_arguments(args: Namespace) -> None:
    for option, seconds in (("--stale-after", args.stale_after), ("--interval", args.interval)):
        require_value(0 <= (seconds or 0) < math.inf, option, "0 or more seconds", seconds)
    is_valid_limit = 0 < args.memory_limit <= _MAX_MEMORY_LIMIT
    require_value(is_valid_limit, "--memory-limit", "a number of MiB above 0", args.memory_limit)
    require_value(0 <= (args.port or 0) < 1 << 16, "--port", "from 0 to 65535", args.port)
    require_value(bool(args.host), "--host", "an address", args.host)
    if args.save:
        require_value(args.save.suffix.lower() == ".rrd", "--save", "a .rrd file", str(args.save))
    if args.foxglove:
        _reject_options(args, "--foxglove, whose panels have that setting", "colour", "frame")


def _reject_options(args: Namespace, context: str, *names: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {context}")


def _import_library(name: str) -> None:
    os.environ.setdefault("RUST_LOG", "error")  # Rerun would print its private addresses
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        message = f"view needs the extra `view`; run {_INSTALL_COMMAND}"
        raise ModuleNotFoundError(message, name=error.name) from error


def _open_source(args: Namespace) -> AbstractContextManager["Source"]:
    settings = DecoderSettings(**extract_settings(args, DecoderSettings))
    topics = None if args.topics is None else parse_name_list("--topics", args.topics)
    if args.source.startswith((_ROS_PREFIX, _ZENOH_PREFIX)):
        _reject_options(args, "a live source", "start", "end", "interval", "compare")
    if args.source.startswith(_ZENOH_PREFIX):
        return _open_zenoh_source(args, settings, topics or ())
    _reject_options(args, "a source other than zenoh:", "robot_id")
    if args.source.startswith(_ROS_PREFIX):
        _reject_options(args, "ros:, which lists its topics", "topics")
        return _open_ros_source(args.source.removeprefix(_ROS_PREFIX), settings)
    return nullcontext(_open_recording(args, settings, topics))


def _open_zenoh_source(
    args: Namespace, settings: DecoderSettings, topics: tuple[str, ...]
) -> AbstractContextManager["Source"]:
    from octattention_ros.viewer.zenoh_source import open_zenoh_source

    values = extract_settings(args, ZenohSettings)
    if address := args.source.removeprefix(_ZENOH_PREFIX).removeprefix("//"):
        values["zenoh_connect"] = address
    if not (zenoh_settings := ZenohSettings(**values)).uses_zenoh:
        raise ValueError("zenoh: requires an address, as in zenoh:HOST:PORT, or --zenoh-listen")
    return open_zenoh_source(zenoh_settings, settings, args.robot_id, topics)


def _open_ros_source(names: str, settings: DecoderSettings) -> AbstractContextManager["Source"]:
    topics = parse_name_list("the text after ros:", names)
    try:
        from octattention_ros.nodes.viewer_source import open_ros_source
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"ros: needs {error.name}; source ROS 2 and a workspace with this package",
            name=error.name,
        ) from error
    return open_ros_source(topics, settings)


def _open_recording(
    args: Namespace, settings: DecoderSettings, topics: tuple[str, ...] | None
) -> "Source":
    from octattention_ros.bags.layout import is_bag
    from octattention_ros.bags.metadata import METADATA_FILE_NAME
    from octattention_ros.viewer.bag_source import BagSource
    from octattention_ros.viewer.file_source import FileSource
    from octattention_ros.viewer.transforms import is_transform_topic

    if not (path := Path(args.source)).exists():
        raise ValueError(f"{path} does not exist; a live source is ros:TOPIC or zenoh:HOST")
    if args.compare and not args.compare.exists():
        raise ValueError(f"--compare {args.compare} does not exist")
    if is_bag(path) or path.name == METADATA_FILE_NAME:
        is_shown = (lambda _topic: True) if args.foxglove else is_transform_topic
        return BagSource(path, settings, topics, is_shown, args.compare, args.interval or 0.0)
    _reject_options(args, "cloud files and frames", "topics", "interval")
    return FileSource(path, settings, args.compare, args.bin_layout)


def _select_times(source: "Source", args: Namespace) -> range:
    """Return the times of the recording between `--start` and `--end`, in nanoseconds."""
    from octattention_ros.bags.bag_index import TimeRange

    first_time, last_time = source.time_span or (0, 0)
    times = TimeRange(args.start, args.end).validate().to_log_times(first_time)
    if not (times := range(times.start, min(times.stop, last_time + 1))):
        raise ValueError(
            f"--start and --end select nothing of the {(last_time - first_time) / 1e9:g} s"
            f" of {args.source}"
        )
    return times


def _show_source(source: "Source", args: Namespace) -> None:
    from octattention_ros.viewer.gateway import Address, ServerOptions

    times = _select_times(source, args)
    default_port = _FOXGLOVE_PORT if args.foxglove else _WEB_PORT
    address = Address(args.host.strip("[]"), default_port if args.port is None else args.port)
    origins = [origin.lower().rstrip("/") for origin in args.allow_origin]
    server_options = ServerOptions(address, origins)
    if args.foxglove:
        from octattention_ros.viewer.foxglove_server import serve_foxglove

        serve_foxglove(source, times, server_options, args.stale_after, _print_line)
        return
    from octattention_ros.viewer.rerun_session import DisplayOptions, RerunSession

    fields = () if args.colour is None else parse_name_list("--colour", args.colour)
    options = DisplayOptions(
        fields,
        args.frame or "",
        args.stale_after,
        args.memory_limit << 20,
        escape_unprintable(args.source),
    )
    session = RerunSession(source, times, options, _print_line)
    has_display = sys.platform == "darwin" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY")))
    if args.save:
        session.save_file(args.save, args.force)
    elif args.web or not has_display or address != (_LOOPBACK_HOST, _WEB_PORT):
        session.show_in_browser(server_options, opens_browser=has_display)
    else:
        session.show_on_desktop()


def _print_line(text: str) -> None:
    print(escape_unprintable(text), flush=True)
