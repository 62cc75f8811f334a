"""The `encode`, `decode` and `info` subcommands."""

import gc
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from octattention_ros import files
from octattention_ros.cli.bag import print_bag_info
from octattention_ros.cli.formatting import escape_unprintable
from octattention_ros.cli.options import (
    add_command,
    add_force_option,
    add_setting_options,
    extract_settings,
)
from octattention_ros.cloud import Cloud, count_valid_points, get_field_layouts
from octattention_ros.settings import DecoderSettings, EncoderSettings, Settings

_CLOUD_HELP = "a .pcd, .ply, .las, .laz, .npy, KITTI .bin or nuScenes .pcd.bin file"
_FRAME_HELP = "a .oct file"
_BLOCK_POINT_COUNT = 1 << 18  # bounds the memory of a pass over a map


def add_commands(commands: Any) -> None:
    summary = "Compress a cloud file, or a directory of them."
    parser = add_command(commands, run_encode, name="encode", summary=summary)
    _add_file_options(parser, EncoderSettings, _CLOUD_HELP, _FRAME_HELP)
    summary = "Reconstruct a cloud file, or a directory of them."
    parser = add_command(commands, run_decode, name="decode", summary=summary)
    _add_file_options(parser, DecoderSettings, _FRAME_HELP, _CLOUD_HELP)
    parser.add_argument(
        "--partial", action="store_true", help="decode the intact prefix of a corrupt frame"
    )
    summary = "Describe a frame without decoding it, or a bag."
    parser = add_command(commands, run_info, name="info", summary=summary)
    parser.add_argument("source", metavar="IN", type=Path, help=f"{_FRAME_HELP} or a bag")


def _add_file_options(
    parser: ArgumentParser, settings_class: type[Settings], source_help: str, target_help: str
) -> None:
    parser.add_argument("source", metavar="IN", type=Path, help=source_help)
    parser.add_argument("target", metavar="OUT", type=Path, help=target_help)
    add_setting_options(parser, settings_class)
    add_force_option(parser)
    parser.add_argument(
        "--bin-layout",
        metavar="FIELDS",
        help="the record of a headerless .bin file, such as x,y,z,intensity,ring:u2,time:f8;"
        " the default type is f4, and decode defaults to the layout given to encode",
    )


def _prepare_targets(
    args: Namespace, get_output_name: Callable[[Path], Path | None]
) -> dict[Path, Path]:
    """Return the output path of each input in coding order, and create the output directories.

    In a directory, hidden files and those for which `get_output_name` returns None are skipped.
    """
    files.check_paths_disjoint(args.source, args.target)
    if not args.source.is_dir():
        files.check_writable(args.target, args.force)
        return {args.source: args.target}
    output_names = {
        path: None if path.name.startswith(".") else get_output_name(path.relative_to(args.source))
        for path in files.walk_files(args.source)
    }
    input_paths = [path for path, name in output_names.items() if name]
    if args.command_name == "encode":
        input_paths = files.select_cloud_files(input_paths)
    targets = {path: args.target / str(output_names[path]) for path in input_paths}
    # Sort by directory and frame file name, so that a GOP is decoded in its encoding order.
    frame_paths = targets if args.command_name == "encode" else {path: path for path in targets}
    sorted_paths = sorted(frame_paths, key=lambda path: (path.parent, frame_paths[path].name))
    if not (sorted_targets := {path: targets[path] for path in sorted_paths}):
        raise ValueError(f"{args.source} contains no files to {args.command_name}")
    sources: dict[Path, Path] = {}
    for source, target in sorted_targets.items():
        if not source.is_file():
            raise ValueError(f"{source} is a broken symbolic link or not a regular file")
        if sources.setdefault(target, source) != source:
            raise ValueError(f"{sources[target]} and {source} would both be written to {target}")
        files.check_paths_disjoint(source, target)
    for target in sorted_targets.values():
        target.parent.mkdir(parents=True, exist_ok=True)
        files.check_writable(target, args.force)
    if skipped_count := len(output_names) - len(sorted_targets):
        print(f"{skipped_count} other file(s) in {args.source} are skipped")
    return sorted_targets


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """For imports, whose objects all survive. Later collections skip them too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_encode(args: Namespace) -> None:
    with _pause_garbage_collection():
        from octattention_ros import codec
        from octattention_ros.codec.encoder.pipeline import Encoder
        from octattention_ros.codec.kernel_warmup import compile_encoder_on_demand

    encoder = Encoder(**extract_settings(args, EncoderSettings))
    settings, previous_directory = encoder.settings, None
    for source, target in _prepare_targets(args, _get_frame_path).items():
        if source.parent != previous_directory:
            encoder.end_run()
        previous_directory = source.parent
        cloud = files.read_cloud(source, args.bin_layout)
        # Reserve the output format's rounding error. Its grid contains the source point, so
        # rounding also never more than doubles the codec's error.
        rounding_error = files.get_rounding_error(cloud)
        max_error = max(settings.max_error - rounding_error, settings.max_error / 2)
        encoder.settings = replace(settings, max_error=max_error)
        with compile_encoder_on_demand(settings.model):
            data = encoder.encode(cloud)
        layout = codec.info(data).layout
        _check_vertex_indices(source, cloud, layout)
        with files.open_atomic_output(target, args.force) as file:
            file.write(data)
        blocks = np.array_split(cloud.points.ravel(), cloud.points.size // _BLOCK_POINT_COUNT + 1)
        valid_count = sum(map(count_valid_points, blocks))
        bound_text = _format_error_bound(layout, rounding_error)
        rate_text = f", {8 * len(data) / valid_count:.2f} bits each" if valid_count else ""
        summary = (
            f"{len(data):,} bytes; {valid_count:,} valid points{rate_text}, within {bound_text}"
        )
        print(f"{target}: {summary}; on {encoder.model.device}")


def _check_vertex_indices(source: Path, cloud: Cloud, layout: Any) -> None:
    from octattention_ros.files.ply import has_vertex_indices

    if has_vertex_indices(cloud) and not (layout.keep_order and layout.points == cloud.points.size):
        raise ValueError(
            f"{source} has an element that refers to vertices by index, so it cannot be encoded"
            " with settings that reorder or remove points"
        )


def _format_error_bound(layout: Any, rounding_error: float = 0.0) -> str:
    """Describe the error bound of `layout`, including the file's `rounding_error` in metres."""
    text = f"{layout.max_error + min(rounding_error, layout.max_error):g} m"
    if layout.sharp_within:
        text += f" up to {layout.sharp_within:g} m away, and in proportion beyond"
    if layout.given_up:
        text += f"; {layout.given_up:,} points from {layout.reach:.1f} m on were dropped"
    return text


def _get_frame_path(cloud_path: Path) -> Path | None:
    return Path(f"{cloud_path}.oct") if files.is_cloud_file(cloud_path) else None


def _get_cloud_path(frame_path: Path) -> Path | None:
    if frame_path.suffix.lower() != ".oct":
        return None
    return frame_path.with_suffix("" if files.is_cloud_file(frame_path.with_suffix("")) else ".pcd")


def run_decode(args: Namespace) -> int:
    with _pause_garbage_collection():
        from octattention_ros import codec
        from octattention_ros.codec.kernel_warmup import compile_on_demand

    decoder = codec.Decoder(**extract_settings(args, DecoderSettings))
    reference_errors, exit_status = [], 0
    for source, target in _prepare_targets(args, _get_cloud_path).items():
        try:
            frame_info = codec.info(data := source.read_bytes())
            with compile_on_demand():
                cloud = decoder.decode_cloud(data, args.partial)
        except codec.MissingReference:  # decoding resumes at the next keyframe
            reference_errors.append(f"{source} requires reference frame {frame_info.reference}")
            continue
        except codec.DecodeError as error:
            print(escape_unprintable(f"octattention: {source}: {error}"), file=sys.stderr)
            exit_status = 1
            continue
        files.write_cloud(target, cloud, args.force, args.bin_layout)
        status_text = (
            "" if frame_info.complete else f"; incomplete, within {frame_info.error_reached:g} m"
        )
        print(f"{target}: {cloud.points.size:,} points{status_text}")
    if reference_errors:
        raise ValueError(
            f"{reference_errors[0]}, which was not decoded just before it;"
            f" {len(reference_errors)} file(s) were skipped. Decode a directory that has every"
            " frame from the keyframe on"
        )
    return exit_status


def run_info(args: Namespace) -> None:
    from octattention_ros import codec
    from octattention_ros.codec.partition import compute_frame_hash

    if args.source.suffix.lower() != ".oct":
        from octattention_ros.bags.layout import is_bag

        if args.source.is_dir() or is_bag(args.source):
            print_bag_info(args.source)
            return
    data = args.source.read_bytes()
    frame_info = codec.info(data)
    layout = frame_info.layout
    fields = (
        f"{escape_unprintable(name)}:{type_code.lstrip('<|')}{list(shape) or ''}@{offset}"
        for name, type_code, offset, shape in get_field_layouts(layout.dtype)
    )
    print(f"complete    {'yes' if frame_info.complete else f'no: {frame_info.fault}'}")
    counts = layout.beam_points, layout.cartesian_points, layout.exact_points
    print(f"points      {' x '.join(map(str, layout.shape))}")
    for name, count in zip(("beam", "cartesian", "exact"), counts, strict=True):
        print(f"  {name:<10}{count:,} ({count / max(layout.points, 1):.1%})")
    print(f"order       {'kept' if layout.keep_order else 'not kept'}")
    print(f"fields      {' '.join(fields)}")
    print(f"point_step  {layout.dtype.itemsize}")
    print(f"max_error   {_format_error_bound(layout)}")
    if not frame_info.complete:
        print(f"reached     {frame_info.error_reached:g} m")
    print(f"name        {compute_frame_hash(data).hex()}")
    keyframe_text = (
        f"no: it follows frame {frame_info.reference}" if frame_info.reference else "yes"
    )
    print(f"keyframe    {keyframe_text}")
    print(f"model       {frame_info.model}\n")
    sizes: dict[str, int] = {}
    for name, size in [*frame_info.sections, ("total", len(data))]:
        sizes[name] = sizes.get(name, 0) + size
    print(f"{'section':<28}{'bytes':>12}{'bits/point':>12}")
    for name, size in sizes.items():
        print(f"{escape_unprintable(name):<28}{size:>12,}{8 * size / max(layout.points, 1):>12.2f}")
