"""Training examples of the octree networks, from the codec's own feature extraction."""

from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import compute_valid_mask, extract_valid_xyz
from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.encoder.octree_quantisation import quantise_points
from octattention_ros.codec.format1.occupancy_coding import OCCUPANCY_BINARISATION
from octattention_ros.codec.format1.octree_inter_contexts import (
    OctreeInterPredictor,
    extract_octree_features,
)
from octattention_ros.codec.format1.octree_intra_contexts import MIRRORED_OCCUPANCY, OctreeLevel
from octattention_ros.codec.format1.octree_traversal import traverse_levels
from octattention_ros.codec.motion_compensation import QuantisedPose, quantise_pose
from octattention_ros.codec.octree.construction import build_octree
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.registration.poses import create_transform
from octattention_ros.training.augmentation import (
    AugmentationConfig,
    augment_points,
    sample_object_variants,
    schedule_sweep_errors,
)
from octattention_ros.training.context_examples import Examples
from octattention_ros.training.sources import TrainingDataset
from octattention_ros.training.sweep_sequences import (
    sample_sweep_sequence,
)

_XYZ_DTYPE = np.dtype([("x", "f8"), ("y", "f8"), ("z", "f8")])


class ReferencePoints(NamedTuple):
    """The reference frame of an inter-coded octree."""

    xyz: np.ndarray  # (3, m) decoded points of the previous sweep
    motion: QuantisedPose  # from the previous sweep to the current one


def sample_octree_intra_examples(
    dataset: TrainingDataset,
    augmentation: AugmentationConfig,
    node_count: int,
    rng: np.random.Generator,
) -> list[Examples]:
    """Sample about `node_count` examples from a cloud of `dataset` or a voxelised object."""
    if rng.random() < augmentation.object_fraction:
        return _sample_object_examples(node_count, rng)
    points = extract_valid_xyz(dataset.sample_cloud(rng))
    if augmentation.use_augmentation:
        points = augment_points(points, rng)
    return extract_octree_examples(points, augmentation.sample_max_error(rng), node_count, rng)


def sample_octree_inter_examples(
    dataset: TrainingDataset,
    augmentation: AugmentationConfig,
    node_count: int,
    rng: np.random.Generator,
) -> list[Examples]:
    """Sample about `node_count` inter-coded examples from a sweep sequence of `dataset`."""
    use_augmentation = augmentation.use_augmentation
    sweeps = sample_sweep_sequence(dataset, False, use_augmentation, rng)[-3:]
    rotation = create_transform((0, 0, rng.uniform(0, 2 * np.pi) * use_augmentation))
    chunks, reference_xyz = [], np.empty((3, 0))
    for sweep, max_error, sample_count in schedule_sweep_errors(
        sweeps, augmentation, node_count, rng
    ):
        xyz = rotation[:3, :3] @ sweep.xyz
        if sample_count:
            motion = quantise_pose(rotation @ sweep.motion @ rotation.T)
            reference = ReferencePoints(reference_xyz, motion)
            chunks += extract_octree_examples(xyz.T, max_error, sample_count, rng, reference)
        quantised = quantise_points(xyz, compute_valid_mask(xyz), _XYZ_DTYPE, ErrorBound(max_error))
        reference_xyz = np.array(quantised.reconstructed_xyz).reshape(3, -1)
    return chunks


def extract_octree_examples(
    points: np.ndarray,
    max_error: float,
    node_count: int,
    rng: np.random.Generator,
    reference: ReferencePoints | None = None,
) -> list[Examples]:
    """Sample about `node_count` nodes of the octree of (n, 3) `points` at `max_error` metres.

    Return one chunk for each level. With a `reference`, the features include inter prediction.
    """
    xyz = points.T
    quantised = quantise_points(xyz, compute_valid_mask(xyz), _XYZ_DTYPE, ErrorBound(max_error))
    if not quantised.reconstructed_xyz:
        return []
    occupancy_by_level = build_octree(quantised.cells, quantised.parameters.depth).occupancy
    sample_fraction = node_count / sum(map(len, occupancy_by_level))
    predictor = None
    if reference:
        predictor = OctreeInterPredictor(reference.xyz, reference.motion, quantised.parameters)
    chunks = []

    def sample_level(level: OctreeLevel) -> None:
        level.occupancy[:] = occupancy_by_level[-level.height]
        nodes = np.flatnonzero(rng.random(len(level.cells)) < sample_fraction)
        node_features, neighbour_features, mirrors = extract_octree_features(
            level, predictor.predict_level(level) if predictor else None, nodes
        )
        symbols = MIRRORED_OCCUPANCY[mirrors, level.occupancy[nodes]]
        chunks.append(Examples(node_features, neighbour_features, OCCUPANCY_BINARISATION[symbols]))

    traverse_levels(quantised.parameters, xyz.shape[1], sample_level, ThreadPool(1))
    return chunks


def _sample_object_examples(node_count: int, rng: np.random.Generator) -> list[Examples]:
    """Sample up to about `node_count` examples from each variant of one object."""
    return [
        chunk
        for points, max_error in sample_object_variants(node_count, rng)
        for chunk in extract_octree_examples(points, max_error, node_count, rng)
    ]
