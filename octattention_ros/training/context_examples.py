"""The type of the training examples that the octree and range image samplers share."""

from typing import NamedTuple

import numpy as np


class Examples(NamedTuple):
    """The context features and binary decisions of n nodes."""

    node_features: np.ndarray  # (n, features) row indices into `node_table`
    neighbour_features: np.ndarray  # (n, neighbours, features) row indices into `sibling_table`
    decisions: np.ndarray  # (n, max decisions) indices, negated for a 0 bit; 0 is padding
