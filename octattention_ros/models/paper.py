"""OctAttention as published (Fu, Li, Song, Gao and Liu, AAAI 2022).

The architecture is written against the protocol `Arithmetic`. It has three implementations:
floating point for training, and bit-identical integers in `backends.cpu` and `backends.pytorch`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

WINDOW_SIZE = 1024  # N: nodes in breadth-first order
GENERATION_COUNT = 4  # K: a node and its three ancestors
HEAD_COUNT, LAYER_COUNT = 4, 2
MAX_LEVEL = 16  # deeper levels are clamped to this

# Fractional bits of an activation, of a weight, and of a cached key or value.
ACTIVATION_BITS, WEIGHT_BITS, KEY_BITS = 8, 11, 5
ACTIVATION_LIMIT, KEY_LIMIT = 4095, 127
SCORE_BITS = 4  # scores are divided by 16, about the square root of a head's width
# exp(-x) is a stored table: 2²⁴ at 0, in steps of 2⁻⁶. Attention keeps the top 14 bits of it.
EXP_BITS, EXP_STEP_BITS, EXP_TABLE_SIZE, ATTENTION_BITS = 24, 6, 1024, 14

T = TypeVar("T")


class Arithmetic(Protocol[T]):
    """Operations on (windows, nodes, channels) values. `name` is a tensor name prefix."""

    def embed(self, nodes: Any) -> T:
        """Concatenate the occupancy, level and octant embeddings of each generation of `nodes`."""

    def linear(self, name: str, inputs: T) -> T:
        """Apply the linear layer `name` to `inputs`."""

    def relu(self, inputs: T) -> T:
        """Clamp `inputs` to the non-negative activations."""

    def attend(self, layer: int, queries: T, keys: T, values: T) -> T:
        """Apply causal multi-head attention within each window."""

    def add_and_normalise(self, name: str, shortcut: T, branch_output: T) -> T:
        """Apply the layer normalisation `name` to `shortcut + branch_output`."""


def compute_logits(arithmetic: Arithmetic[T], nodes: Any) -> T:
    """Return the (windows, nodes, 256) occupancy logits, of which entry 0 is unused.

    `nodes` is (windows, nodes, GENERATION_COUNT, 3) embedding indices.
    """
    state = arithmetic.embed(nodes)
    for layer in range(LAYER_COUNT):
        projections = (
            arithmetic.linear(f"{projection}{layer}", state)
            for projection in ("query", "key", "value")
        )
        state = arithmetic.add_and_normalise(
            f"attended{layer}", state, arithmetic.attend(layer, *projections)
        )
        branch_output = arithmetic.linear(
            f"back{layer}", arithmetic.relu(arithmetic.linear(f"feed{layer}", state))
        )
        state = arithmetic.add_and_normalise(f"fed{layer}", state, branch_output)
    return arithmetic.linear("symbol", arithmetic.relu(arithmetic.linear("head", state)))


# A node's own occupancy is unknown, so the previous node's is used, as row 256 + byte. Row 0 of
# each table is padding: above the root, and before a window's first node.
EMBEDDING_ROW_COUNTS = {"occupancy": 512, "level": MAX_LEVEL + 1, "octant": 9}
NORM_LAYER_NAMES = [
    f"{name}{layer}" for layer in range(LAYER_COUNT) for name in ("attended", "fed")
]


class PaperNetworkSize(NamedTuple):
    """The channel counts of the model. The defaults are the paper's."""

    occupancy: int = 128  # channels of each embedding
    level: int = 6
    octant: int = 4
    feed: int = 320  # hidden channels of each layer's MLP
    head: int = 256  # hidden channels of the output MLP

    @classmethod
    def from_weights(cls, weights: Mapping[str, np.ndarray]) -> "PaperNetworkSize":
        """Derive the channel counts from the tensors `weights`."""
        widths = {name: weights[f"{name}_embedding"].shape[-1] for name in EMBEDDING_ROW_COUNTS}
        return cls(**widths, feed=len(weights["feed0_offset"]), head=len(weights["head_offset"]))

    @property
    def width(self) -> int:
        return GENERATION_COUNT * (self.occupancy + self.level + self.octant)

    @property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) shape of each linear layer."""
        layer_shapes = dict.fromkeys(("query", "key", "value"), (self.width, self.width))
        layer_shapes |= {"feed": (self.feed, self.width), "back": (self.width, self.feed)}
        layers = {
            f"{name}{layer}": shape
            for layer in range(LAYER_COUNT)
            for name, shape in layer_shapes.items()
        }
        return layers | {"head": (self.head, self.width), "symbol": (256, self.head)}

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            **{
                f"{name}_embedding": (row_count, getattr(self, name))
                for name, row_count in EMBEDDING_ROW_COUNTS.items()
            },
            **{f"{name}_matrix": shape for name, shape in self.matrix_shapes.items()},
            **{f"{name}_offset": shape[:1] for name, shape in self.matrix_shapes.items()},
            **{
                f"{name}_{suffix}": (self.width,)
                for name in NORM_LAYER_NAMES
                for suffix in ("gain", "centre")
            },
            "exp": (EXP_TABLE_SIZE,),
            "window": (1,),
        }


class PaperNetwork(NamedTuple):
    """The model on one device."""

    arrays: Mapping[str, np.ndarray]
    # Takes a window count. Returns a function from the windows' next nodes to their int16 logits,
    # which caches keys and values, so that a decoder evaluates each node once.
    start_windows: Callable[[int], Callable[[np.ndarray], np.ndarray]]
    batch_size: int  # preferred windows per call; does not affect the result

    @property
    def window_size(self) -> int:
        return int(self.arrays["window"][0])
