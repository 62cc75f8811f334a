"""The `TrainingTask` of the context networks."""

from dataclasses import dataclass

import numpy as np

from octattention_ros.models.architecture import NetworkSize
from octattention_ros.training.augmentation import AugmentationConfig
from octattention_ros.training.context_examples import Examples
from octattention_ros.training.examples import sample_examples
from octattention_ros.training.sources import TrainingDataset
from octattention_ros.training.trainable_model import TrainableModel, create_trainable_model


@dataclass(frozen=True)
class ContextNetworkTask:
    """Trains the network `name` of a model with the context networks of format 1."""

    name: str
    size: NetworkSize
    dataset: TrainingDataset = TrainingDataset()
    augmentation: AugmentationConfig = AugmentationConfig()
    buffer_size: int = 2_048_000
    batch_size = 1024
    loss_unit = "bits per node"

    def create_model(self) -> TrainableModel:
        """Create a randomly initialised network."""
        return create_trainable_model(self.name, self.size)

    def sample_examples(self, count: int, rng: np.random.Generator) -> Examples:
        """Sample at least `count` nodes from `dataset`."""
        return sample_examples(self.name, self.dataset, self.augmentation, count, rng)
