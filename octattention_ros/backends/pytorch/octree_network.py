"""The octree networks in torch: the reference for the CPU kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octattention_ros.backends.pytorch.octree_device import TensorOctreeNetwork
from octattention_ros.backends.pytorch.tensor_operations import TensorOperations
from octattention_ros.models.octree_features import (
    HISTOGRAM_SIZE,
    HISTOGRAM_WINDOW,
    extract_node_context,
    quantise_feature,
    update_statistics,
)
from octattention_ros.models.octree_level import STATE_WORDS, NodeSet, OctreeLevel
from octattention_ros.models.octree_network import (
    HEIGHT_CLASS_COUNT,
    OCTREE_ARCHITECTURES,
    SLOT_BITS,
    NeighbourSearch,
    split_occupancy,
)
from octattention_ros.models.plane_network import TILE_SIZE


class TilePrediction(NamedTuple):
    features: Tensor  # (nodes, inputs)
    symbols: Tensor  # (2, nodes): lower, then upper
    interval_ends: Tensor  # (2, nodes, SYMBOL_COUNT)


class _OctreeTensorOperations(TensorOperations):
    @staticmethod
    def sqrt(values: Tensor) -> Tensor:
        return (
            values.double().sqrt().float()
        )  # some libraries' float32 roots are not rounded exactly

    @staticmethod
    def run_loop(
        count: int, values: Sequence[Any], step: Callable[..., Sequence[Any]]
    ) -> Sequence[Any]:
        for index in range(count):
            values = step(index, *values)
        return values


def find_nearest_nodes(
    positions: Tensor, parent_neighbours: Tensor, node_set: NodeSet, search: NeighbourSearch
) -> Tensor:
    """Return (n, list size) indices into `node_set`, among the children of `parent_neighbours`."""
    records, child_offsets = map(torch.from_numpy, node_set)
    children = child_offsets[parent_neighbours, None] + torch.arange(8)
    is_padding = (children >= child_offsets[parent_neighbours + 1, None]).flatten(1)
    candidates = children.flatten(1).masked_fill(is_padding, len(records) - 1)
    candidates = candidates.gather(1, is_padding.int().argsort(stable=True))[
        :, : search.candidate_count
    ]
    x, y, z = (records[candidates, :3] - positions[:, None]).float().unbind(-1)
    keys = (x * x + y * y + z * z).view(torch.int32) >> SLOT_BITS
    return candidates.gather(1, keys.argsort(stable=True)[:, : search.list_size]).int()


class _TensorContext:
    """A `TileContext` for one slice. `select_tile` moves it to the next tile."""

    def __init__(self, level: OctreeLevel, neighbours: list[Tensor], nodes: range) -> None:
        self._records = [
            torch.from_numpy(node_set.records) for node_set in (level.nodes, *level.references)
        ]
        self._neighbours, self._slice_nodes = neighbours, nodes
        branching = 16 * len(level.parents) // len(level.parent_neighbours)
        scalars = [level.height, level.leaf_size, branching, *level.sensor_cell.tolist()]
        self.height, self.leaf_size, self.branching, *self.sensor_cell = torch.tensor(
            scalars
        ).int()[:, None]
        self.histogram = torch.zeros(HISTOGRAM_SIZE + HISTOGRAM_WINDOW, dtype=torch.int32)

    def select_tile(self, nodes: Tensor, statistics: dict[str, Tensor]) -> None:
        self._nodes, self.statistics = nodes, statistics
        self.position = self._records[0][nodes, :3].unbind(-1)

    def load_neighbour(self, set_index: int, rank: int) -> Sequence[Tensor]:
        indices = self._neighbours[set_index][self._nodes, rank]
        *position, state_word = self._records[set_index][indices].unbind(-1)
        is_visible = (indices >= self._slice_nodes.start) & (indices < self._slice_nodes.stop)
        return [*position, state_word if set_index else state_word * is_visible]

    def load_histogram(self, indices: Tensor) -> Sequence[Tensor]:
        return [self.histogram[indices + offset] for offset in range(HISTOGRAM_WINDOW)]


def predict_octree_level(
    arrays: Mapping[str, np.ndarray], level: OctreeLevel, occupancy: np.ndarray, device: str = "cpu"
) -> list[list[TilePrediction]]:
    """Return the tiles of each slice, and update `level` as coding its `occupancy` does.

    The layers and the intervals are computed on `device`, and the features on the CPU.
    """
    ops, architecture = (
        _OctreeTensorOperations(),
        OCTREE_ARCHITECTURES[int(arrays["architecture"][0])],
    )
    network = TensorOctreeNetwork(arrays, device)
    classes = torch.tensor([min(level.height, HEIGHT_CLASS_COUNT) - 1], device=device)
    records, node_count = torch.from_numpy(level.nodes.records), len(occupancy)
    parent_lists = torch.from_numpy(level.parent_neighbours[level.parents]).split(
        architecture.list_sizes, 1
    )
    neighbours = [
        find_nearest_nodes(records[:-1, :3], *arguments)
        for arguments in zip(
            parent_lists, (level.nodes, *level.references), architecture.searches, strict=True
        )
    ]
    level.neighbours[:] = torch.cat(neighbours, 1)[: len(level.neighbours)].numpy()
    state_words = torch.from_numpy(STATE_WORDS[occupancy])

    def predict_tile(context: _TensorContext, nodes: Tensor, means: Tensor) -> TilePrediction:
        means = means[:, : len(nodes)]
        context.select_tile(nodes, dict(zip(architecture.statistic_names, means, strict=True)))
        node = extract_node_context(ops, context, architecture.list_sizes)
        columns = [
            quantise_feature(ops, node.values[name]).expand_as(nodes)
            for name in architecture.feature_names
        ]
        features = functional.pad(
            torch.stack(columns, -1), (0, architecture.input_count - len(columns))
        )
        symbols = split_occupancy(
            node.beam.reflection.transform_occupancy(ops, state_words[nodes] & 255)
        )
        updated, bins = update_statistics(ops, node, context.statistics, state_words[nodes])
        means[:], records[nodes, 3] = torch.stack(list(updated.values())), state_words[nodes]
        context.histogram.index_add_(0, bins, torch.ones_like(bins))
        ends = network.compute_ends(
            features.T[:, None].to(device), classes, symbols[0][None].to(device)
        )
        return TilePrediction(features, torch.stack(symbols), ends[:, :, 0].mT.cpu())

    slices, slice_size = [], -(-node_count // len(level.statistics))
    for index, means in enumerate(torch.from_numpy(level.statistics)):
        nodes = range(node_count)[index * slice_size :][:slice_size]
        context, step_count = _TensorContext(level, neighbours, nodes), -(-len(nodes) // TILE_SIZE)
        tiles = (torch.tensor(nodes[step::step_count]) for step in range(step_count))
        slices.append([predict_tile(context, tile, means) for tile in tiles])
    return slices
