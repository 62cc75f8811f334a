"""The `check-gpu` subcommand. Its imports are local, so that other subcommands load no torch."""

import itertools
import os
import platform
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from octattention_ros.cli.formatting import format_table
from octattention_ros.cli.options import add_command


def add_commands(commands: Any) -> None:
    """Add `check-gpu` to the subparsers `commands`."""
    parser = add_command(
        commands,
        run_gpu_check,
        name="check-gpu",
        summary="Check that a GPU gives the CPU's bytes, time it, and train on it briefly.",
    )
    add = parser.add_argument
    add("clouds", nargs="*", type=Path, help="files of consecutive sweeps (default: simulated)")
    add("--device", default="cuda", help="cpu runs the torch back end on the CPU")
    add("--models", nargs="+", default=["realtime", "fast", "best"], help="(default: %(default)s)")
    add("--beams", type=int, default=64, help="64 gives 120,000 points")
    add("--steps", type=int, default=200, help="number of training steps")
    add("--threads", type=int, default=2, help="(default: %(default)s)")


def run_gpu_check(args: Namespace) -> None:
    """Compare the back ends for each model, and then for weights trained on `args.device`."""
    from octattention_ros.backends.selection import diagnose_cuda

    if args.device != "cpu" and (reason := diagnose_cuda()):
        raise ValueError(f"there is no GPU to check: {reason}")
    import torch

    from octattention_ros import files, simulate
    from octattention_ros.evaluation.gpu_check import compare_backends

    device_name = "the CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(
        f"torch {torch.__version__} on {device_name}; Python {platform.python_version()};"
        f" {args.threads} of {os.cpu_count()} {platform.machine()} threads",
        flush=True,
    )
    sweeps = [files.read_cloud(path).points for path in args.clouds] or list(
        itertools.islice(simulate.drive("velodyne_flat", args.beams, 2270 * args.beams // 64), 2)
    )
    rows = [compare_backends(name, sweeps, args.device, args.threads) for name in args.models]
    print(f"\n{format_table(rows)}\n", flush=True)
    _check_training(args)
    print(
        f"The bytes are also equal for a network trained on {args.device} for {args.steps} steps."
    )


def _check_training(args: Namespace) -> None:
    """Train a new range network for `fast` on `args.device`, and verify the back end with it."""
    from octattention_ros.backends.selection import create_cpu_model, create_torch_model
    from octattention_ros.codec.device_measurement import verify_backend
    from octattention_ros.models.dense_weights import get_hidden_widths
    from octattention_ros.models.weights import ModelWeights, load_weights, serialise_weights
    from octattention_ros.training.loop import TrainingConfig, TrainingJob
    from octattention_ros.training.planes import PlaneTask

    networks = load_weights("fast").networks
    task = PlaneTask(int(networks["beam"]["architecture"][0]), get_hidden_widths(networks["beam"]))
    job = TrainingJob(TrainingConfig(task, args.steps), args.device)
    with tempfile.TemporaryDirectory() as directory:
        job.train(Path(directory) / "checkpoint")
    data = serialise_weights({**networks, "beam": job.model.export_weights()})
    weights = ModelWeights.from_bytes(data)
    verify_backend(create_cpu_model(weights), create_torch_model(weights, args.device))
