"""The recorded and simulated clouds of a training job."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from octattention_ros import files, simulate
from octattention_ros.cloud import count_valid_points

CLOUD_CACHE_SIZE = 256  # entries in each cache, so that memory does not grow with the dataset


@dataclass(frozen=True)
class TrainingDataset:
    """Cloud files, as one sequence for each directory or topic, mixed with simulated clouds."""

    sequences: Sequence[Sequence[Path]] = ()
    simulated_fraction: float = 0.3

    def __repr__(self) -> str:
        """Omit the directories, so that a checkpoint resumes on another machine."""
        file_names = [[path.name for path in paths] for paths in self.sequences]
        return f"TrainingDataset({file_names}, {self.simulated_fraction})"

    def sample_path(self, rng: np.random.Generator) -> Path | None:
        """Sample a cloud file, or return None if the caller is to simulate a cloud."""
        if not self.sequences or rng.random() < self.simulated_fraction:
            return None
        # A sequence is typically one sensor. The square root keeps long ones from dominating.
        weights = np.sqrt([len(paths) for paths in self.sequences])
        paths = self.sequences[rng.choice(len(weights), p=weights / weights.sum())]
        return paths[int(rng.integers(len(paths)))]

    def sample_cloud(self, rng: np.random.Generator) -> np.ndarray:
        """Sample a recorded or simulated cloud as a structured array. Do not modify it."""
        path = self.sample_path(rng)
        return read_training_cloud(path) if path else simulate.generate_random_cloud(rng)

    def split_holdout(self, max_count: int) -> tuple["TrainingDataset", list[Path]]:
        """Return the dataset without the last tenth of each sequence, and files of that tenth.

        At most `max_count` files are returned, evenly spaced. The end of a sequence is the part
        whose scenes overlap least with the remainder.
        """
        training_sequences = [paths[: max(9 * len(paths) // 10, 1)] for paths in self.sequences]
        holdout_paths = [
            path
            for paths, training_paths in zip(self.sequences, training_sequences, strict=True)
            for path in paths[len(training_paths) :]
        ]
        stride = len(holdout_paths) // (max_count + 1) + 1
        return TrainingDataset(training_sequences, self.simulated_fraction), holdout_paths[::stride]


@functools.lru_cache(CLOUD_CACHE_SIZE)
def read_training_cloud(path: Path) -> np.ndarray:
    """Return the cached structured array of the file `path`, which must have a valid point."""
    if not count_valid_points(points := files.read_cloud(path).points):
        raise ValueError(f"{path} has no valid points to train on")
    return points
