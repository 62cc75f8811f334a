"""The `train` subcommand. Training modules are imported on use: they need torch."""

import itertools
import shlex
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from octattention_ros import files
from octattention_ros.cli.formatting import format_table
from octattention_ros.cli.options import add_command
from octattention_ros.cli.train_networks import get_or_default, select_network_size, train_network
from octattention_ros.cli.training_session import (
    add_training_options,
    open_training_session,
)
from octattention_ros.models.architecture import (
    FEATURES,
    INTER_NETWORK_NAMES,
    INTER_SUFFIX,
    INTRA_NETWORK_NAMES,
)
from octattention_ros.settings import require_value

_MAX_HOLDOUT_COUNT = 10
_MIN_GEOMETRY_FRACTION = 0.2  # of the geometry bytes, for a geometry mode to be fine-tuned


def add_commands(commands: Any) -> None:
    """Add `train` to the subparsers `commands`."""
    summary = "Train a model, or fine-tune one for your own sensor."
    parser = add_command(commands, run_train, name="train", summary=summary)
    add_training_options(parser, steps=160_000)
    add = parser.add_argument
    add("--from", dest="initial_model", metavar="MODEL", help="start from this model's weights")
    network_help = "train only these (default: beam cartesian attribute); paper is a separate model"
    network_names = [*FEATURES, "attribute", "attribute_inter", "all", "paper"]
    add("--network", nargs="+", choices=network_names, help=network_help)
    like_help = "without --from: the model whose sizes and other networks to take (default: fast)"
    add("--like", default="fast", metavar="MODEL", help=like_help)
    add("--max-error", type=float, default=0.02, help="median error bound (default: %(default)s)")
    add("--simulated", type=float, help="fraction of clouds (default: 0.3, or 0 with --from)")
    add("--objects", type=float, default=0.0, help="fraction of voxelised objects, for the octree")
    add("--maps", type=float, default=0.0, help="fraction of map-like clouds, for the octree")
    add("--width", type=int, help="channels of each layer (default: the model's)")
    add("--depth", type=int, help="hidden layers (default: the model's)")
    add("--adaptation", type=int, help="in-frame adaptation rate of a format 1 model")
    add = parser.add_argument_group("ablations of the paper's model").add_argument
    add("--embedding", type=int, help="occupancy channels (default: 128, or as in --from)")
    add("--window", type=int, help="nodes, up to the default of 1,024")
    add("--without", nargs="+", choices=["siblings", "attention"], default=[])


def run_train(args: Namespace) -> None:
    """Train the selected networks, write the weights file, and report the gain of fine-tuning."""
    from octattention_ros.models.weights import serialise_weights

    default_fraction = 0.0 if args.initial_model and args.clouds else 0.3
    simulated_fraction = get_or_default(args.simulated, default_fraction)
    _validate_options(args, simulated_fraction)
    base_model = args.initial_model or args.like
    networks, network_names, has_inter_networks = _load_networks(args, base_model)
    sizes = {name: select_network_size(args, name, networks[name]) for name in network_names}

    with open_training_session(args) as session:
        from octattention_ros.training.augmentation import AugmentationConfig
        from octattention_ros.training.plane_sampling import has_attributes
        from octattention_ros.training.sources import TrainingDataset

        dataset, holdout_paths = (
            TrainingDataset(session.sequences, simulated_fraction),
            list[Path](),
        )
        if is_fine_tuning := bool(args.initial_model and args.clouds and not simulated_fraction):
            dataset, holdout_paths = dataset.split_holdout(_MAX_HOLDOUT_COUNT)
        # An inter network is evaluated on a held-out sweep coded after its predecessor.
        is_inter = any(name.endswith(INTER_SUFFIX) for name in sizes) and has_inter_networks
        predecessors = {
            path: previous_path
            for paths in session.sequences
            for previous_path, path in itertools.pairwise(paths)
        }
        holdout_gops = [
            [predecessors[path], path] if is_inter else [path] for path in holdout_paths
        ]
        bytes_before = _measure_section_bytes(holdout_gops, base_model, args.max_error)
        if not args.network and len(sizes) > 1:
            used_names = _list_used_modes(bytes_before) + ["attribute"] * has_attributes(dataset)
            sizes = {name: sizes[name] for name in used_names if name in sizes}
        if session.is_rank_zero:
            cloud_count = sum(map(len, dataset.sequences))
            print(
                f"Training on {cloud_count} clouds, {simulated_fraction:.0%} simulated,"
                f" on {session.device}."
            )
        augmentation = AugmentationConfig(args.max_error, not is_fine_tuning, args.objects)
        # A network that starts from the intra network of this run takes half as long.
        parents = {
            name: parent
            for name in sizes
            if (parent := name.partition("_")[0]) != name and parent in sizes
        }
        total_share = len(sizes) - len(parents) / 2
        for name in sorted(sizes, key=parents.__contains__):
            networks[name] = train_network(
                session,
                args,
                name,
                sizes[name],
                networks[name],
                dataset,
                augmentation,
                (0.5 if name in parents else 1) / total_share,
                networks[parents[name]] if name in parents else None,
            )
        session.write_weights(serialise_weights(networks))
        if session.is_rank_zero and is_fine_tuning:
            bytes_after = _measure_section_bytes(holdout_gops, args.output, args.max_error)
            print(_format_summary(bytes_before, bytes_after, len(holdout_paths), args))
        elif session.is_rank_zero:
            print(_format_usage(args.output))


def _validate_options(args: Namespace, simulated_fraction: float) -> None:
    """Raise ValueError if a fraction, `max_error` or `adaptation` is out of range."""
    from octattention_ros.models.weights import get_tensor_format

    for name, fraction in (
        ("simulated", simulated_fraction),
        ("objects", args.objects),
        ("maps", args.maps),
    ):
        require_value(0 <= fraction <= 1, name, "from 0 to 1", fraction)
    require_value(0 < args.max_error < 100, "max_error", "from 0 to 100 metres", args.max_error)
    _, min_rate, max_rate = get_tensor_format("rate")
    is_valid_rate = min_rate <= (args.adaptation or 0) <= max_rate
    require_value(is_valid_rate, "adaptation", f"from {min_rate} to {max_rate}", args.adaptation)


def _load_networks(args: Namespace, base_model: str) -> tuple[dict[str, Any], list[str], bool]:
    """Return the initial networks, the names to train, and whether `base_model` can inter-code."""
    from octattention_ros.models.weights import PAPER_MODEL_NAME, load_weights

    is_new_paper_model = args.network == [PAPER_MODEL_NAME] and not args.initial_model
    networks = (
        {PAPER_MODEL_NAME: {}} if is_new_paper_model else dict(load_weights(base_model).networks)
    )
    has_inter_networks = INTER_NETWORK_NAMES.issubset(networks)
    names = list(networks) if args.network == ["all"] else args.network
    names = names or [
        name for name in (*INTRA_NETWORK_NAMES, "attribute", PAPER_MODEL_NAME) if name in networks
    ]
    for name in names:  # a missing network starts from the intra network of its geometry mode
        if "beam" in networks and name in FEATURES:
            networks.setdefault(name, networks[name.partition("_")[0]])
    if missing_names := set(names).difference(networks):
        raise ValueError(
            f"--network must be among {list(networks)} for {base_model}, got {min(missing_names)}"
        )
    return networks, names, has_inter_networks


def _measure_section_bytes(
    gops: list[list[Path]], model: str | Path, max_error: float
) -> Counter[str]:
    """Encode and verify `gops`. Sum their last frames' bytes by section label, and as "frame"."""
    from octattention_ros import codec
    from octattention_ros.codec.verification import verify_frame

    section_bytes = Counter[str]()
    for paths in gops:
        settings = {"model": model, "device": "cpu"}
        encoder = codec.Encoder(**settings, max_error=max_error, keyframe_interval=len(paths))
        decoder = codec.Decoder(**settings)
        for cloud in map(files.read_cloud, paths):
            data = encoder.encode(cloud)
            verify_frame(cloud, data, decoder.decode(data), encoder.settings)
        section_bytes["frame"] += len(data)
        for label, size in codec.info(data).sections:
            section_bytes[label] += size
    return section_bytes


def _get_geometry_bytes(section_bytes: Counter[str]) -> dict[str, int]:
    """Return the bytes of each geometry mode in `section_bytes`."""
    return {mode: section_bytes[f"{mode} geometry"] for mode in ("beam", "cartesian")}


def _list_used_modes(section_bytes: Counter[str]) -> list[str]:
    """Return the geometry modes with at least `_MIN_GEOMETRY_FRACTION` of the geometry bytes."""
    geometry_bytes = _get_geometry_bytes(section_bytes)
    min_size = _MIN_GEOMETRY_FRACTION * sum(geometry_bytes.values())
    return [mode for mode, size in geometry_bytes.items() if size >= min_size]


def _format_usage(output_path: Path) -> str:
    return f"Encode and decode with --model {shlex.quote(str(output_path))}"


def _format_summary(
    bytes_before: Counter[str], bytes_after: Counter[str], holdout_count: int, args: Namespace
) -> str:
    """Return a table of the held-out bytes before and after fine-tuning, and a recommendation."""
    usage = _format_usage(args.output)
    if not holdout_count:
        return f"No gain could be measured: a single sweep cannot be held out.\n{usage}"
    sizes = {
        "geometry": [
            sum(_get_geometry_bytes(counts).values()) for counts in (bytes_before, bytes_after)
        ],
        "whole frames": [bytes_before["frame"], bytes_after["frame"]],
    }
    title = f"bytes of {holdout_count} held-out sweeps"
    rows = [
        {
            title: name,
            "before": before,
            "after": after,
            "saved %": 100 * (1 - after / max(before, 1)),
        }
        for name, (before, after) in sizes.items()
    ]
    no_gain_advice = (
        f"Nothing was gained: keep using {args.initial_model}, or train on more sweeps."
    )
    advice = usage if bytes_after["frame"] < bytes_before["frame"] else no_gain_advice
    return f"{format_table(rows)}\n\n{advice}"
