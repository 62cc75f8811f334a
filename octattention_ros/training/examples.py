"""Collects the training examples of a context network from as many clouds as are needed."""

import numpy as np

from octattention_ros.training.augmentation import AugmentationConfig
from octattention_ros.training.context_examples import Examples
from octattention_ros.training.octree_examples import (
    sample_octree_inter_examples,
    sample_octree_intra_examples,
)
from octattention_ros.training.range_image_examples import (
    sample_range_inter_examples,
    sample_range_intra_examples,
)
from octattention_ros.training.sources import TrainingDataset

_MIN_NODES_PER_CLOUD = 30_000
_MAX_EMPTY_SAMPLES = 50  # consecutive clouds without examples
_SAMPLERS = {
    "cartesian": sample_octree_intra_examples,
    "cartesian_surface": sample_octree_intra_examples,
    "beam": sample_range_intra_examples,
    "cartesian_inter": sample_octree_inter_examples,
    "beam_inter": sample_range_inter_examples,
}


def sample_examples(
    network_name: str,
    dataset: TrainingDataset,
    augmentation: AugmentationConfig,
    count: int,
    rng: np.random.Generator,
) -> Examples:
    """Sample at least `count` examples for the network `network_name` from `dataset`."""
    chunks: list[Examples] = []
    empty_sample_count, nodes_per_cloud = 0, max(_MIN_NODES_PER_CLOUD, count // 16)
    while count > 0:
        new_chunks = _SAMPLERS[network_name](dataset, augmentation, nodes_per_cloud, rng)
        empty_sample_count = 0 if new_chunks else empty_sample_count + 1
        if empty_sample_count == _MAX_EMPTY_SAMPLES:
            raise ValueError(
                f"{_MAX_EMPTY_SAMPLES} consecutive clouds gave no examples for the {network_name}"
                " network: beam networks need a spinning sensor, and inter networks need"
                " consecutive sweeps"
            )
        chunks += new_chunks
        count -= sum(len(chunk.decisions) for chunk in new_chunks)
    node_features, neighbour_features, decisions = map(np.concatenate, zip(*chunks, strict=True))
    # torch has few operations on uint16.
    return Examples(node_features.view(np.int16), neighbour_features.view(np.int16), decisions)
