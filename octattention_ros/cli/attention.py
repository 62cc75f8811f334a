"""The `attention` subcommand."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from octattention_ros import files
from octattention_ros.cli.options import add_command, add_force_option
from octattention_ros.settings import require_value


def add_commands(commands: Any) -> None:
    """Add `attention` to the subparsers `commands`."""
    summary = "Plot the attention weights of the paper's model for one octree node."
    parser = add_command(commands, run_attention, name="attention", summary=summary)
    add = parser.add_argument
    add("source", metavar="CLOUD", type=Path)
    add("target", metavar="PNG", type=Path)
    position_help = "selects the nearest node, in metres"
    add("--at", nargs=3, type=float, required=True, metavar=("X", "Y", "Z"), help=position_help)
    add("--node-size", type=float, default=0.15, help="in metres (default: %(default)s)")
    add("--reach", type=float, default=2.0, help="plot half-width in metres (default: %(default)s)")
    add("--model", default="paper", help="paper, or a weights file of that architecture")
    add_force_option(parser)


def run_attention(args: Namespace) -> None:
    """Write the attention plot of the node nearest to `args.at` to `args.target`."""
    require_value(all(map(math.isfinite, args.at)), "at", "three finite numbers", args.at)
    for name in ("node_size", "reach"):
        require_value(0 < getattr(args, name) < math.inf, name, "above 0", getattr(args, name))
    files.check_paths_disjoint(args.source, args.target)
    files.check_writable(args.target, args.force)

    from octattention_ros.evaluation.attention_map import compute_attention_map, plot_attention
    from octattention_ros.models.weights import PAPER_MODEL_NAME, load_weights

    if not (arrays := load_weights(args.model).networks.get(PAPER_MODEL_NAME)):
        raise ValueError(f"model {args.model} does not have the paper's architecture")
    points = files.read_cloud(args.source).points
    attention_map = compute_attention_map(arrays, points, args.at, args.node_size)
    with files.open_atomic_output(args.target, args.force) as file:
        plot_attention(file, points, attention_map, args.reach)
