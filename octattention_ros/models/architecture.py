"""The context networks' features, sizes and number formats, shared by all back ends."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

NEIGHBOUR_COUNT = 16  # neighbours that each node attends to
CHANNEL_BLOCK_SIZE = 32  # a network's width is a multiple of this
HEAD_COUNT = 8  # channel c belongs to head c % HEAD_COUNT

# An activation a represents a / 2⁵, and a weight w represents w / 2⁷. Both are within ±255, which
# TF32 and bfloat16 hold exactly.
ACTIVATION_BITS = 5
WEIGHT_BITS = 7
VALUE_LIMIT = 255
TABLE_LIMIT = 127  # of embeddings, which are most of a weights file
FLOAT32_EXACT_LIMIT = 1 << 24  # float32 sums integers below this exactly, in any order
POOL_SHIFT = 3
SCORE_SHIFT = 4

LOGIT_LIMIT = 11 << ACTIVATION_BITS
PROBABILITY_BITS = 16

OFFSET_BIN_COUNT = 13  # along each axis of the octree
FINE_BIN_COUNT = 65  # quantised range differences; the last two: unknown, no return
COARSE_BIN_COUNT = 14


class FeatureSizes(NamedTuple):
    """The number of values of each feature, in the order of their rows in the embedding table."""

    node: dict[str, int]
    neighbour: dict[str, int]


# A model has one network for each geometry mode; they differ only in their features. The network
# names and the order and sizes of the features are stored in weights files. Feature names are not.
FEATURES = {
    "cartesian": FeatureSizes(
        {
            "parent_occupancy": 256,
            "grandparent_occupancy": 256,
            "octant_and_parent_octant": 64,
            "height_and_group": 64,
            "azimuth": 8,
            "elevation": 64,
            "range": 32,
            "cell_size": 24,
            "branching": 24,
        },
        {
            "occupancy": 256,
            "offset": OFFSET_BIN_COUNT**3,
            "vertical_offset": 31,
            "radial_offset": 31,
        },
    ),
    "beam": FeatureSizes(
        {
            "slope": FINE_BIN_COUNT,
            "curvature": FINE_BIN_COUNT,
            "above": FINE_BIN_COUNT,
            "below": FINE_BIN_COUNT,
            "weight_and_fraction": 68,
            "level_and_group": 54,
            "candidate_mask": 256,
            "range": 32,
            "column_spacing": 28,
            "row_spacing": 24,
            "elevation": 40,
            "cell_size": 18,
            "mean_curvature": 33,
            "smooth_count": 25,
            "gap_count": 25,
        },
        {
            "index_and_range": NEIGHBOUR_COUNT * FINE_BIN_COUNT,
            "curvature": 6 * FINE_BIN_COUNT,
            "slopes": COARSE_BIN_COUNT**2,
            "side_differences": COARSE_BIN_COUNT**2,
        },
    ),
}
INTRA_NETWORK_NAMES = tuple(FEATURES)
# Each may have an inter network, which takes the intra features followed by inter features.
INTER_SUFFIX = "_inter"
INTER_NETWORK_NAMES = {network_name + INTER_SUFFIX for network_name in INTRA_NETWORK_NAMES}
_OCTREE_PREDICTOR_FEATURES = {
    "occupancy": 256,
    "parent_match": 64,
    "ancestor_distance_and_count": 64,
    "nearest_distance": 24,
    **dict.fromkeys(("nearest_vertical", "nearest_radial", "nearest_lateral"), 32),
}
_INTER_FEATURES = {
    "cartesian": FeatureSizes(
        {
            f"{predictor}_{name}": size
            for predictor in ("compensated", "uncompensated")
            for name, size in _OCTREE_PREDICTOR_FEATURES.items()
        },
        {"compensated_match": 64, "uncompensated_match": 64},
    ),
    "beam": FeatureSizes(
        {
            **dict.fromkeys(
                ("intra", "motion", "mean", "colocated", "previous_mean", "second_candidate"),
                FINE_BIN_COUNT,
            ),
            **dict.fromkeys(
                ("motion_corrected", "mean_corrected", "adjacent_predictions"), FINE_BIN_COUNT
            ),
            "nearest_candidates": 64,
            **dict.fromkeys(
                ("motion_residuals", "mean_residuals", "prediction_slopes"), COARSE_BIN_COUNT**2
            ),
            **dict.fromkeys(("motion_variation", "mean_variation", "mean_magnitude"), 32),
            "returns_and_mismatches": 64,
            "mode_and_expected_error": 64,
            "ring_proximity": 33,
        },
        {"motion_corrected": 6 * FINE_BIN_COUNT, "mean_corrected": 6 * FINE_BIN_COUNT},
    ),
}
FEATURES |= {
    network_name + INTER_SUFFIX: FeatureSizes(
        FEATURES[network_name].node | node, FEATURES[network_name].neighbour | neighbour
    )
    for network_name, (node, neighbour) in _INTER_FEATURES.items()
}
# An optional octree network for surfaces that are sampled as densely as the leaf cells.
SURFACE_NETWORK_NAME = "cartesian_surface"
FEATURES[SURFACE_NETWORK_NAME] = FEATURES["cartesian"]
DECISION_COUNT = 256  # binary decision indices, each with one row of the output layer


class NetworkSize(NamedTuple):
    """The dimensions of a context network."""

    width: int
    depth: int  # layers after the "mix" layer

    @classmethod
    def from_weights(cls, weights: Mapping[str, Any]) -> "NetworkSize":
        """Derive the dimensions from the tensors `weights`."""
        depth = sum(name.startswith("out") and name.endswith("_weight") for name in weights)
        return cls(len(weights["mix_bias"]), depth)

    @property
    def output_layer_names(self) -> list[str]:
        """The tensor name prefixes of the layers after "mix"."""
        return [f"out{index or ''}" for index in range(self.depth)]

    @property
    def layer_inputs(self) -> dict[str, int]:
        """The input channel count of each linear layer, in order of evaluation."""
        inputs = dict.fromkeys(("pool", "query", "mix", *self.output_layer_names), self.width)
        return inputs | {"mix": 2 * self.width}

    def get_tensor_shapes(self, network_name: str) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor of the network `network_name`, a key of FEATURES."""
        (node, neighbour), width = FEATURES[network_name], self.width
        return {
            "node_table": (sum(node.values()), width),
            "sibling_table": (sum(neighbour.values()), width),
            **{f"{layer}_weight": (width, inputs) for layer, inputs in self.layer_inputs.items()},
            **{f"{layer}_bias": (width,) for layer in self.layer_inputs},
            "decision_weight": (DECISION_COUNT, width),
            "decision_bias": (DECISION_COUNT,),
            "decision_rate": (1,),
            "sigmoid": (2 * LOGIT_LIMIT,),
        }


def compute_table_offsets(sizes: Iterable[int]) -> tuple[int, ...]:
    """Return the first embedding table row of each feature, given the feature `sizes`."""
    return tuple(itertools.accumulate(sizes, initial=0))[:-1]


class ContextFeatures(NamedTuple):
    """The network's input for n nodes: uint16 row indices into its two embedding tables."""

    node: np.ndarray  # (n, node features)
    neighbours: np.ndarray  # (n, NEIGHBOUR_COUNT, neighbour features)

    @classmethod
    def concatenate(cls, batches: list["ContextFeatures"]) -> "ContextFeatures":
        """Concatenate the nodes of `batches`."""
        return cls(*map(np.concatenate, zip(*batches, strict=True))) if batches[1:] else batches[0]
