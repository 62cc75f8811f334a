"""The octree networks of format 2 as tasks for the training loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import compute_valid_mask, extract_valid_xyz
from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.encoder.octree_quantisation import QuantisedPoints, quantise_points
from octattention_ros.codec.motion_compensation import quantise_pose
from octattention_ros.codec.octree.construction import build_octree
from octattention_ros.codec.octree.node_sets import ReferenceTrees, build_reference_trees
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.models.architecture import INTER_SUFFIX, SURFACE_NETWORK_NAME
from octattention_ros.models.dense_weights import get_stored_name
from octattention_ros.models.octree_network import OCTREE_ARCHITECTURES
from octattention_ros.registration.poses import create_transform
from octattention_ros.training.augmentation import (
    AugmentationConfig,
    augment_points,
    sample_object_variants,
)
from octattention_ros.training.octree_model import TrainableOctreeNetwork
from octattention_ros.training.octree_tile_examples import OctreeExamples, extract_level_examples
from octattention_ros.training.sources import TrainingDataset
from octattention_ros.training.sweep_sequences import sample_sweep_sequence

_XYZ_DTYPE = np.dtype([("x", "f8"), ("y", "f8"), ("z", "f8")])
_MAX_EMPTY_SAMPLES = 50  # in a row
_COARSE_FRACTION = 0.15  # of augmented clouds, whose error bound is several times the usual one


class _SampledTree(NamedTuple):
    occupancy: list[np.ndarray]
    parameters: OctreeParameters
    references: ReferenceTrees | None


def _quantise_cloud(xyz: np.ndarray, max_error: float) -> QuantisedPoints:
    return quantise_points(xyz, compute_valid_mask(xyz), _XYZ_DTYPE, ErrorBound(max_error))


def _build_intra_tree(points: np.ndarray, max_error: float) -> Iterator[_SampledTree]:
    """Yield the tree of the (n, 3) `points`, unless it is empty."""
    quantised = _quantise_cloud(points.T, max_error)
    if quantised.reconstructed_xyz:
        tree = build_octree(quantised.cells, quantised.parameters.depth)
        yield _SampledTree(tree.occupancy, quantised.parameters, None)


@dataclass(frozen=True)
class OctreeNetworkTask:
    architecture_index: int
    hidden_widths: tuple[int, ...]
    dataset: TrainingDataset = TrainingDataset()
    augmentation: AugmentationConfig = AugmentationConfig()
    map_fraction: float = 0.0  # of intra clouds: rescaled and far from the origin, as maps are
    is_surface: bool = False  # whether to train on voxelised objects alone
    nodes_per_cloud: int = 100_000
    buffer_size: int = 4_096_000
    batch_size = 4096
    loss_unit = "bits a node"

    @property
    def name(self) -> str:
        network_name = OCTREE_ARCHITECTURES[self.architecture_index].network_name
        return SURFACE_NETWORK_NAME if self.is_surface else get_stored_name(network_name)

    def create_model(self) -> TrainableOctreeNetwork:
        return TrainableOctreeNetwork(self.architecture_index, self.hidden_widths)

    def sample_examples(self, count: int, rng: np.random.Generator) -> OctreeExamples:
        sample_trees = (
            self._sample_inter_trees
            if self.name.endswith(INTER_SUFFIX)
            else self._sample_intra_trees
        )
        parts, empty_count = [], 0
        while count > 0:
            empty_count += 1
            for tree in sample_trees(rng):
                fraction = self.nodes_per_cloud / sum(map(len, tree.occupancy))
                parts.append(extract_level_examples(self.architecture_index, *tree, fraction, rng))
                count, empty_count = count - len(parts[-1].labels), 0
            if empty_count == _MAX_EMPTY_SAMPLES:
                raise ValueError(
                    f"{empty_count} clouds in a row gave the {self.name} network no examples"
                )
        return OctreeExamples(*map(np.concatenate, zip(*parts, strict=True)))

    def _sample_max_error(self, rng: np.random.Generator) -> float:
        is_coarse = self.augmentation.use_augmentation and rng.random() < _COARSE_FRACTION
        return self.augmentation.sample_max_error(rng) * (4 if is_coarse else 1)

    def _sample_intra_trees(self, rng: np.random.Generator) -> Iterator[_SampledTree]:
        if self.is_surface or rng.random() < self.augmentation.object_fraction:
            for points, max_error in sample_object_variants(self.nodes_per_cloud, rng):
                yield from _build_intra_tree(points, max_error)
            return
        points, max_error = (
            extract_valid_xyz(self.dataset.sample_cloud(rng)),
            self._sample_max_error(rng),
        )
        points = augment_points(points, rng) if self.augmentation.use_augmentation else points
        if self.map_fraction and rng.random() < self.map_fraction:
            scale, offset = 2 ** rng.uniform(-1, 6), rng.normal(0, 10 ** rng.uniform(1, 6), 3)
            points, max_error = scale * points + offset * (1, 1, 0.01), scale * max_error
        yield from _build_intra_tree(points, max_error)

    def _sample_inter_trees(self, rng: np.random.Generator) -> Iterator[_SampledTree]:
        use_augmentation, max_error = (
            self.augmentation.use_augmentation,
            self._sample_max_error(rng),
        )
        sweeps = sample_sweep_sequence(self.dataset, False, use_augmentation, rng)
        rotation = create_transform((0, 0, rng.uniform(0, 2 * np.pi) * use_augmentation))
        decoded: list[np.ndarray] = []
        for index, sweep in enumerate(sweeps):
            if not any(later.is_training_target for later in sweeps[max(index, 1) : index + 2]):
                continue
            quantised = _quantise_cloud(rotation[:3, :3] @ sweep.xyz, max_error)
            if decoded and sweep.is_training_target and quantised.reconstructed_xyz:
                pose = quantise_pose(rotation @ sweep.motion @ rotation.T)
                references = build_reference_trees(np.array(decoded), pose, quantised.parameters)
                tree = build_octree(quantised.cells, quantised.parameters.depth)
                yield _SampledTree(tree.occupancy, quantised.parameters, references)
            decoded = quantised.reconstructed_xyz
