"""The subcommands `register`, `train-registration` and `bench-registration`."""

import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from octattention_ros import files
from octattention_ros.cli.formatting import format_table
from octattention_ros.cli.options import add_command, add_force_option
from octattention_ros.cli.training_session import add_training_options, open_training_session
from octattention_ros.settings import require_value

_LEARNED_METHOD_NAMES = "deepvcp, l3net, dcp or hybrid"
_METHOD_NAMES = f"icp, icp-plane, icp-point, {_LEARNED_METHOD_NAMES}"
_LOW_FITNESS_WARNING = (
    "the fitness is low: the clouds may not overlap, or may fit in more than one way"
)


def add_commands(commands: Any) -> None:
    """Add the registration subcommands to the subparsers `commands`."""
    parser = add_command(
        commands,
        run_register,
        name="register",
        summary="Print the transform that aligns one cloud with another, and its fitness.",
    )
    add_argument = parser.add_argument
    add_argument("source", type=Path, help="a cloud file")
    add_argument("target", type=Path, help="the cloud file to align the source with")
    add_argument(
        "--method", type=str.lower, default="hybrid", help=f"{_METHOD_NAMES} (the default)"
    )
    add_argument(
        "--guess", type=Path, metavar="FILE", help="the initial transform: a 4×4 or 3×4 matrix"
    )
    add_argument("--weights", type=Path, help="a weights file (default: the shipped weights)")
    add_argument(
        "--picture", type=Path, metavar="OUT.png", help="plot both clouds, before and after"
    )
    add_argument("--json", action="store_true", help="print the result as JSON")
    add_force_option(parser)

    parser = add_command(
        commands,
        run_train_registration,
        name="train-registration",
        summary="Train one of the learned registration methods.",
    )
    add_training_options(parser, steps=10_000)
    add_argument = parser.add_argument
    add_argument("--method", type=str.lower, required=True, help=_LEARNED_METHOD_NAMES)
    add_argument("--from", dest="start", type=Path, metavar="WEIGHTS", help="the initial weights")
    add_argument(
        "--simulated",
        type=float,
        default=0.6,
        help="fraction of simulated scenes (default: %(default)s)",
    )

    parser = add_command(
        commands,
        run_bench_registration,
        name="bench-registration",
        summary="Measure the error and time of the registration methods.",
    )
    add_argument = parser.add_argument
    add_argument(
        "runs",
        nargs="*",
        type=Path,
        help="directories of successive sweeps, in addition to simulated ones",
    )
    add_argument(
        "--methods", nargs="+", type=str.lower, help=f"any of {_METHOD_NAMES} (default: all)"
    )
    add_argument(
        "--trials",
        type=int,
        default=40,
        help="trials per data set and method (default: %(default)s)",
    )
    add_argument(
        "--weights", type=Path, metavar="DIRECTORY", help="contains files named METHOD.safetensors"
    )
    add_argument("--seed", type=int, default=0)


def run_register(args: Namespace) -> None:
    """Register `args.source` to `args.target`, and print the transform and its fitness."""
    from octattention_ros import registration
    from octattention_ros.registration.poses import read_transform

    if args.picture:
        from octattention_ros.evaluation.registration_plot import plot_registration

        require_value(
            args.picture.suffix.lower() == ".png", "picture", "a .png file", str(args.picture)
        )
        files.check_writable(args.picture, args.force)
    guess = read_transform(args.guess) if args.guess else None
    source, target = files.read_cloud(args.source).points, files.read_cloud(args.target).points
    result = registration.register(source, target, args.method, guess, args.weights)
    is_reliable = result.fitness >= registration.TRUSTED
    if args.json:
        values = {"transform": result.transform.tolist(), "fitness": result.fitness}
        print(json.dumps({**values, "trusted": is_reliable}))
    else:
        for row in result.transform.round(12) + 0.0:  # enough digits for map coordinates
            print(" ".join(f"{value:15.12f}" for value in row))
        print(f"fitness {result.fitness:.3f}")
    if not is_reliable:
        print(f"octattention: {_LOW_FITNESS_WARNING}", file=sys.stderr)
    if args.picture:
        with files.open_atomic_output(args.picture, args.force) as file:
            plot_registration(file, source, target, guess, result)


def run_train_registration(args: Namespace) -> None:
    """Train the network of `args.method` and write its weights to `args.output`."""
    from octattention_ros.registration import LEARNED_METHODS

    require_value(args.method in LEARNED_METHODS, "method", _LEARNED_METHOD_NAMES, args.method)
    require_value(0 <= args.simulated <= 1, "simulated", "from 0 to 1", args.simulated)
    with open_training_session(args) as session:
        import torch

        from octattention_ros.registration.learned.networks import load_network, serialise_network
        from octattention_ros.training.registration import RegistrationTask
        from octattention_ros.training.sources import TrainingDataset

        def load_initial_weights(model: Any) -> None:
            model.layers.load_state_dict(load_network(args.method, args.start).state_dict())

        torch.set_float32_matmul_precision("highest")  # coordinates need full precision
        task = RegistrationTask(args.method, TrainingDataset(session.sequences, args.simulated))
        model = session.train_network(task, prepare=load_initial_weights if args.start else None)
        session.write_weights(serialise_network(model.layers))
        if session.is_rank_zero:
            print(f"Register with --method {args.method} --weights {shlex.quote(str(args.output))}")


def run_bench_registration(args: Namespace) -> None:
    """Print tables of the error and time of `args.methods`."""
    from octattention_ros.evaluation.registration import RegistrationBenchmark
    from octattention_ros.evaluation.registration_pairs import load_recorded_pairs, simulate_pairs
    from octattention_ros.registration import METHODS

    for method in args.methods or ():
        require_value(method in METHODS, "each of methods", _METHOD_NAMES, method)
    require_value(args.trials > 0, "trials", "above 0", args.trials)
    require_value(args.seed >= 0, "seed", "0 or more", args.seed)
    sequences = [paths for directory in args.runs for paths in files.find_cloud_files(directory)]
    benchmark = RegistrationBenchmark(args.methods or METHODS, args.trials, args.seed, args.weights)
    pair_sets = [*map(load_recorded_pairs, sequences), *simulate_pairs(args.trials, args.seed)]
    for caption, rows in benchmark.build_tables(pair_sets):
        print(f"{caption}\n\n{format_table(rows)}\n", flush=True)
