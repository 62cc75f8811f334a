"""The `TrainingTask` of the learned registration methods."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from octattention_ros.registration.learned.dcp import DCP_POINT_COUNT
from octattention_ros.training.registration_losses import (
    SEQUENCE_LENGTH,
    TrainableDcp,
    TrainableDeepVcp,
    TrainableHybrid,
    TrainableL3Net,
)
from octattention_ros.training.registration_pairs import sample_scan_pairs, sample_shape_pairs
from octattention_ros.training.sources import TrainingDataset

_MAX_EMPTY_SAMPLES = 200  # consecutive scenes without a pair


class _MethodConfig(NamedTuple):
    model_class: type[nn.Module]
    point_count: int  # of each cloud
    max_crop_ratio: float  # points before cropping, divided by `point_count`
    shape_fraction: float = 0.0  # of the scenes that are procedural objects


_METHOD_CONFIGS = {
    "deepvcp": _MethodConfig(TrainableDeepVcp, 1024, 8.0),
    "l3net": _MethodConfig(TrainableL3Net, 1024, 8.0),
    "dcp": _MethodConfig(TrainableDcp, DCP_POINT_COUNT, 1.4, shape_fraction=0.85),
    "hybrid": _MethodConfig(TrainableHybrid, 1792, 1.8),
}


@dataclass(frozen=True)
class RegistrationTask:
    """Trains the registration method `name` on pairs of views from `dataset`."""

    name: str
    dataset: TrainingDataset = TrainingDataset()
    buffer_size: int = 192
    batch_size = SEQUENCE_LENGTH
    loss_unit = "loss"

    def create_model(self) -> nn.Module:
        """Create the randomly initialised network, wrapped with its loss."""
        return _METHOD_CONFIGS[self.name].model_class()

    def sample_examples(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return one (n, 2, point_count, 6) array of n >= `count` pairs: positions and normals."""
        _, point_count, max_crop_ratio, shape_fraction = _METHOD_CONFIGS[self.name]
        pairs, empty_sample_count = list[np.ndarray](), 0
        while len(pairs) < count:
            if rng.random() < shape_fraction:
                new_pairs = list(sample_shape_pairs(point_count, rng))
            else:
                new_pairs = list(sample_scan_pairs(self.dataset, point_count, max_crop_ratio, rng))
            pairs += new_pairs
            empty_sample_count = 0 if new_pairs else empty_sample_count + 1
            if empty_sample_count == _MAX_EMPTY_SAMPLES:
                raise ValueError(
                    f"{self.name} needs clouds of over {8 * point_count:,} valid points"
                )
        return [np.stack(pairs)]
