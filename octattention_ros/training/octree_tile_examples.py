"""Training examples for the octree networks, extracted by the codec's own traced code."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.backends.cpu.octree_tiles import extract_slice_tiles, get_coded_mask
from octattention_ros.codec.octree.node_sets import (
    ReferenceTrees,
    create_child_level,
    create_root_level,
)
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.models.octree_network import OCTREE_ARCHITECTURES, TILE_LABEL_COUNT


class OctreeExamples(NamedTuple):
    features: np.ndarray  # (n, inputs) int8
    labels: np.ndarray  # (n, 3) int8: the lower symbol, the upper symbol and the height class


def extract_level_examples(
    architecture_index: int,
    occupancy: Sequence[np.ndarray],
    parameters: OctreeParameters,
    references: ReferenceTrees | None,
    fraction: float,
    rng: np.random.Generator,
) -> OctreeExamples:
    """Return the nodes of a random `fraction` of the tree's tiles, in coding order."""
    architecture = OCTREE_ARCHITECTURES[architecture_index]
    level, parts = create_root_level(parameters, architecture, references or ()), []
    for level_bytes in occupancy:
        for slice_index in range(len(level.statistics)):
            tiles = extract_slice_tiles(
                architecture_index,
                level,
                slice_index,
                level_bytes,
                lambda n: rng.random(n) < fraction,
            )
            parts.append(tiles.transpose(0, 2, 1)[get_coded_mask(tiles)])
        level = create_child_level(level) if level.height > 1 else level
    columns = np.concatenate(parts).view(np.int8)
    return OctreeExamples(columns[:, TILE_LABEL_COUNT:], columns[:, :3])
