"""Options, input files and checkpoints that `train` and `train-registration` share."""

import glob
import itertools
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octattention_ros import files
from octattention_ros.cli.options import add_force_option
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.settings import DEVICES, require_value

if TYPE_CHECKING:
    from octattention_ros.training.shuffle_buffer import TrainingTask

_MAX_SWEEPS_PER_TOPIC = 512


def add_training_options(parser: ArgumentParser, steps: int) -> None:
    """Add the shared options to `parser`. `steps` is the default number of steps per network."""
    add = parser.add_argument
    add("clouds", nargs="*", type=Path, help="bags or directories (default: simulated clouds)")
    add("-o", "--output", type=Path, default="model.safetensors", help="(default: %(default)s)")
    add("--steps", type=int, help=f"for each network (default: {steps:,}, unless --minutes)")
    add("--minutes", type=float, help="for all networks together")
    add("--batch", type=int, help="examples per step, on each process")
    add("--pace", type=float, default=1.0, help="multiplies the learning rates")
    add("--seed", type=int, default=0)
    add("--resume", action="store_true", help="continue from the checkpoints beside OUTPUT")
    add("--device", choices=DEVICES, default="auto")
    add("--threads", type=int, default=2)
    add_force_option(parser)
    parser.set_defaults(default_steps=steps)


class TrainingSession:
    """Trains the networks of one weights file, and deletes their checkpoints once it is written."""

    def __init__(
        self, args: Namespace, device: str, sequences: list[list[Path]], pool: Executor | None
    ) -> None:
        from octattention_ros.training.distributed import broadcast_value, is_rank_zero

        self._args, self.device, self.sequences, self._pool = args, device, sequences, pool
        self.is_rank_zero = is_rank_zero()
        pattern = f"{glob.escape(args.output.name)}.*.checkpoint"
        self._existing_checkpoints = broadcast_value(sorted(args.output.parent.glob(pattern)))
        self._completed_checkpoints: list[Path] = []
        if self._existing_checkpoints and not (args.resume or args.force):
            raise ValueError(
                f"{self._existing_checkpoints[0]} exists; --resume continues from it,"
                " and --force restarts training"
            )
        if args.resume and not self._existing_checkpoints:
            raise ValueError(f"--resume finds no checkpoint beside {args.output}")

    def train_network(
        self,
        task: "TrainingTask",
        time_fraction: float = 1.0,
        prepare: Callable[[Any], None] | None = None,
    ) -> Any:
        """Train `task` for `--steps`, or `time_fraction` of `--minutes`, and return its model.

        `prepare` initialises the model, unless it is restored from a checkpoint.
        """
        from octattention_ros.training.loop import TrainingConfig, TrainingJob

        args = self._args
        steps = args.steps or (0 if args.minutes else args.default_steps)
        minutes = time_fraction * (args.minutes or 0)
        config = TrainingConfig(task, steps, minutes, args.batch or 0, args.pace, args.seed)
        job = TrainingJob(config, self.device, self._pool)
        checkpoint_path = args.output.with_name(f"{args.output.name}.{task.name}.checkpoint")
        if args.resume and checkpoint_path in self._existing_checkpoints:
            job.restore_checkpoint(checkpoint_path)
        elif prepare:
            prepare(job.model)
        job.train(checkpoint_path)
        self._completed_checkpoints.append(checkpoint_path)
        return job.model

    def write_weights(self, data: bytes) -> None:
        """On rank 0, write `data` to the output file and delete the completed checkpoints."""
        if self.is_rank_zero:
            with files.open_atomic_output(self._args.output, self._args.force) as file:
                file.write(data)
            for checkpoint_path in self._completed_checkpoints:
                checkpoint_path.unlink()


@contextmanager
def open_training_session(args: Namespace) -> Iterator[TrainingSession]:
    """Validate the shared options in `args`, find the clouds, and join the process group."""
    for name in ("steps", "minutes", "batch", "pace", "threads"):
        value = getattr(args, name)
        require_value(value is None or 0 < value < float("inf"), name, "above 0", value)
    require_value(args.seed >= 0, "seed", "0 or more", args.seed)
    files.check_writable(args.output, args.force)
    for source in filter(Path.is_file, args.clouds):
        files.check_paths_disjoint(source, args.output)
    with tempfile.TemporaryDirectory() as spool_directory:
        sequences = [
            paths for path in args.clouds for paths in _find_sequences(path, Path(spool_directory))
        ]

        import torch

        from octattention_ros.training.distributed import join_process_group
        from octattention_ros.training.shuffle_buffer import open_sampling_pool

        torch.set_num_threads(args.threads)
        with (
            join_process_group(args.device) as device,
            open_sampling_pool(0 if device == "cpu" else args.threads - 1) as pool,
        ):
            yield TrainingSession(args, device, sequences, pool)


def _find_sequences(path: Path, spool_directory: Path) -> Iterator[list[Path]]:
    """Yield the cloud files of each directory and bag topic under `path`.

    The sweeps of bags are extracted into `spool_directory`.
    """
    from octattention_ros.bags.batch_conversion import find_bags_and_cloud_files

    bags, sequences = find_bags_and_cloud_files(path)
    yield from sequences
    for bag in bags:
        if not (
            topic_sequences := _extract_sweeps(bag, Path(tempfile.mkdtemp(dir=spool_directory)))
        ):
            raise ValueError(f"{bag} has no clouds to train on")
        yield from topic_sequences


def _extract_sweeps(bag: Path, directory: Path) -> Sequence[list[Path]]:
    """Write a sample of the sweeps of `bag` to `directory`, and return the paths by topic."""
    from octattention_ros.bags.cloud_reader import clouds

    samplers: dict[str, _TopicSampler] = {}
    for sweep in clouds(bag, device="cpu"):
        if count_valid_points(sweep.points):
            sampler = samplers.setdefault(sweep.topic, _TopicSampler(directory, len(samplers)))
            sampler.add_cloud(Cloud(sweep.points))
    return [list(sampler.paths.values()) for sampler in samplers.values()]


class _TopicSampler:
    """Stores evenly spaced pairs of consecutive sweeps, up to `_MAX_SWEEPS_PER_TOPIC` files."""

    def __init__(self, directory: Path, topic_index: int) -> None:
        self._directory, self._topic_index = directory, topic_index
        self._pair_stride, self._sweep_counter = 1, itertools.count()
        self.paths: dict[int, Path] = {}  # by sweep index

    def add_cloud(self, cloud: Cloud) -> None:
        """Write `cloud` if it is on the stride. Past the limit, delete every other pair."""
        if (sweep_index := next(self._sweep_counter)) // 2 % self._pair_stride == 0:
            self.paths[sweep_index] = self._directory / f"{self._topic_index}_{sweep_index:09}.pcd"
            files.write_cloud(self.paths[sweep_index], cloud)
        if len(self.paths) > _MAX_SWEEPS_PER_TOPIC:
            self._pair_stride *= 2
            for dropped_index in [index for index in self.paths if index // 2 % self._pair_stride]:
                self.paths.pop(dropped_index).unlink()
