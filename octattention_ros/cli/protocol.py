"""`bench --protocol`: the evaluation protocols of the OctAttention paper."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octattention_ros import files
from octattention_ros.settings import DecoderSettings, EncoderSettings, require_value

if TYPE_CHECKING:
    from octattention_ros.evaluation.tables import Row

PROTOCOL_CAPTIONS = {
    "rates": "Bits per input point, from frames that were decoded again. Times are medians."
    " G-PCC, in octree mode, needs tmc3 on PATH, or --peers.",
    "bd_rates": "BD-rate against G-PCC: the change in bits at equal PSNR.",
}
_VALID_DEPTHS = range(1, 21)
_PROTOCOL_ONLY_OPTIONS = "models", "depths", "plot", "journal"
# The protocol determines all other encoder settings. This order is part of a journal's keys.
_CONFIGURABLE_SETTINGS = (*DecoderSettings.get_field_names(), "lattice", "window_step")


def add_protocol_options(parser: argparse.ArgumentParser) -> None:
    """Add `--protocol` and the options that require it to `parser`."""
    add = parser.add_argument_group("the paper's protocols").add_argument
    add("--protocol", choices=("paper", "high-rate", "objects"), help="replaces the other tables")
    add("--models", nargs="+", metavar="MODEL", help="models to compare (default: --model)")
    add("--depths", nargs="+", type=int, help="(default: 8 to 12, and 11 to 16 for high-rate)")
    add("--plot", type=Path, metavar="OUT.png", help="plot the rate-distortion curves")
    add("--journal", type=Path, metavar="FILE", help="cache rows here, and skip cached ones")


def validate_protocol_options(args: argparse.Namespace) -> None:
    """Raise ValueError for an option in `args` that is invalid or would have no effect."""
    unused_options, condition = list(_PROTOCOL_ONLY_OPTIONS), "without --protocol"
    if args.protocol:
        unused_options = [
            name for name in EncoderSettings.get_field_names() if name not in _CONFIGURABLE_SETTINGS
        ]
        unused_options += ["tables", "report", "picture", "rate"]
        unused_options += ["depths", "plot", "lattice"] * (args.protocol == "objects")
        condition = f"with --protocol {args.protocol}"
        if args.models and args.model != args.parser.get_default("model"):
            raise ValueError("give --model or --models, not both")
        if not args.clouds:
            raise ValueError("--protocol needs cloud files, or directories of them")
    for name in unused_options:
        if getattr(args, name) != args.parser.get_default(name):
            raise ValueError(f"--{name.replace('_', '-')} has no meaning {condition}")
    if args.journal and args.plot and args.journal.resolve() == args.plot.resolve():
        raise ValueError(f"--journal and --plot must be different files, got {args.plot} for both")
    valid_range = f"from {_VALID_DEPTHS[0]} to {_VALID_DEPTHS[-1]}"
    for depth in args.depths or ():
        require_value(depth in _VALID_DEPTHS, "depths", valid_range, depth)


def build_protocol_tables(args: argparse.Namespace) -> dict[str, list["Row"]]:
    """Return the table `clouds` and its aggregates, `rates` and `bd_rates`. Write `args.plot`."""
    from octattention_ros.evaluation.rate_distortion import (
        aggregate_rates,
        compute_bd_rates,
        plot_rate_distortion,
    )

    cloud_rows = list(_measure_clouds(args))
    tables = {"rates": (rate_rows := aggregate_rates(cloud_rows))}
    if bd_rate_rows := compute_bd_rates(rate_rows):
        tables["bd_rates"] = bd_rate_rows
    if args.plot:
        with files.open_atomic_output(args.plot, args.force) as file:
            plot_rate_distortion(file, rate_rows)
    return tables | {"clouds": cloud_rows}


def _prepare_codecs(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Warm up each model, and return encoder settings by curve name.

    Every model has an octree curve. One with a range image network also has one at `args.lattice`.
    """
    from octattention_ros import codec
    from octattention_ros.codec.kernel_warmup import create_warmup_sweep
    from octattention_ros.evaluation.timing import create_matching_decoder
    from octattention_ros.models.weights import load_weights

    settings_by_name = {}
    for model in args.models or [args.model]:
        settings = {name: getattr(args, name) for name in _CONFIGURABLE_SETTINGS} | {"model": model}
        has_both_modes = args.protocol != "objects" and "beam" in load_weights(model).networks
        for geometry_mode in ("cartesian", args.lattice) if has_both_modes else ("cartesian",):
            curve_name = f"{model}, {geometry_mode}" if has_both_modes else model
            settings_by_name[curve_name] = settings | {"lattice": geometry_mode}
        # Load the model's kernels now, so that no measured time includes that.
        encoder = codec.Encoder(**settings | {"lattice": "cartesian"})
        create_matching_decoder(encoder).decode(encoder.encode(create_warmup_sweep()[0]))
    return settings_by_name


def _find_cloud_paths(args: argparse.Namespace) -> dict[tuple[str, str], Path]:
    """Return the test clouds under `args.clouds`, by set name and file name."""
    from octattention_ros.evaluation.datasets import find_test_clouds

    cloud_paths: dict[tuple[str, str], Path] = {}
    for source in args.clouds:
        for set_name, paths in find_test_clouds(source, args.sweeps).items():
            if set_name in args.exclude:
                continue
            for file_name, path in paths.items():
                if (first_path := cloud_paths.setdefault((set_name, file_name), path)) != path:
                    raise ValueError(f"{path} and {first_path} are both {set_name}/{file_name}")
    if not cloud_paths:
        raise ValueError("there are no clouds to measure")
    return cloud_paths


def _read_required_gpcc_sizes(
    csv_path: Path | None, cloud_names: list[str], column: str, value: int
) -> dict[str, int]:
    """Return G-PCC's sizes at `column` == `value` from `csv_path`, or {} without a path.

    Each of `cloud_names` must have a size, so that all codecs are averaged over the same clouds.
    """
    from octattention_ros.evaluation.baselines import read_gpcc_sizes

    if not csv_path:
        return {}
    sizes = read_gpcc_sizes(csv_path, value, column)
    if missing_names := [name for name in cloud_names if sizes.get(name, 0) <= 0]:
        raise ValueError(f"{csv_path} has no size for {missing_names[0]} at {column} {value}")
    return sizes


def _measure_clouds(args: argparse.Namespace) -> Iterator["Row"]:
    """Yield a row for each cloud, depth and codec."""
    from tqdm import tqdm

    from octattention_ros.codec.kernel_warmup import warm_up_kernels
    from octattention_ros.evaluation.datasets import read_test_cloud
    from octattention_ros.evaluation.protocol_runner import CodecComparison
    from octattention_ros.evaluation.protocols import LIDAR_PROTOCOLS
    from octattention_ros.evaluation.result_cache import ResultCache

    paths, lossy_protocol = _find_cloud_paths(args), LIDAR_PROTOCOLS.get(args.protocol)
    cloud_names = ["/".join(key) for key in paths]
    column, values = "max_error", [0]
    if lossy_protocol:
        column, values = "depth", sorted(args.depths or lossy_protocol.depths)
    listed_sizes = {
        value: _read_required_gpcc_sizes(args.peers, cloud_names, column, value) for value in values
    }
    comparison = CodecComparison(_prepare_codecs(args), ResultCache(args.journal))
    warm_up_kernels(include_inter=False, models=args.models or [args.model])
    for (set_name, file_name), path in tqdm(
        paths.items(), unit=" clouds", leave=False, disable=None
    ):
        cloud = read_test_cloud(path)
        gpcc_sizes = {
            value: sizes.get(f"{set_name}/{file_name}") for value, sizes in listed_sizes.items()
        }
        try:
            rows = (
                comparison.evaluate_lossy(cloud, lossy_protocol, gpcc_sizes)
                if lossy_protocol
                else comparison.evaluate_lossless(cloud, gpcc_sizes[0])
            )
            yield from ({"set": set_name, "file": file_name, **row} for row in rows)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
