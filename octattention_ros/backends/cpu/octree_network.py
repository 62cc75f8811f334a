"""The octree networks on the CPU: `models.octree_features` and `octree_network`, in traced code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.backends.cpu.dense_layers import (
    SCRATCH_SIZE,
    PackedLayers,
    pack_layers,
    run_layers,
)
from octattention_ros.backends.cpu.octree_operations import OctreeOperations
from octattention_ros.jit import jit_inline
from octattention_ros.lanes import LANE_COUNT, Buffer, Lanes
from octattention_ros.models.octree_features import (
    HISTOGRAM_SIZE,
    HISTOGRAM_WINDOW,
    Reflection,
    extract_node_context,
    quantise_feature,
    update_statistics,
)
from octattention_ros.models.octree_level import RECORD_SIZE, STATE_WORDS, OctreeLevel
from octattention_ros.models.octree_network import (
    HEIGHT_CLASS_COUNT,
    OCTREE_ARCHITECTURES,
    SLOT_BITS,
    SYMBOL_COUNT,
    OctreeArchitecture,
    compute_interval_ends,
    compute_upper_inputs,
)
from octattention_ros.simd import allocate_aligned

_CANDIDATE_ROW_SIZE = 144  # holds the children of 16 neighbours, and any padding
_MAX_LIST_SIZE = max(sum(architecture.list_sizes) for architecture in OCTREE_ARCHITECTURES)


class CpuOctreeNetwork(NamedTuple):
    # Its length less one is the index in OCTREE_ARCHITECTURES. That is part of its numba type, so
    # kernels compile once for each architecture.
    architecture_tag: tuple[int, ...]
    layers: PackedLayers
    upper_table: np.ndarray
    upper_layer: PackedLayers

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> "CpuOctreeNetwork":
        upper_layer = {
            "layer0_weight": tensors["upper_weight"],
            "layer0_bias": tensors["upper_bias"][None],
        }
        return cls(
            (0,) * (int(tensors["architecture"][0]) + 1),
            pack_layers(tensors),
            np.array(tensors["upper_table"], np.int32, order="C"),
            pack_layers(upper_layer),
        )


def get_octree_architecture(architecture_tag: Any) -> OctreeArchitecture:
    return OCTREE_ARCHITECTURES[len(architecture_tag) - 1]


class OctreeWorkspace(NamedTuple):
    """The int32 buffers of one slice."""

    candidates: np.ndarray  # (LANE_COUNT, _CANDIDATE_ROW_SIZE) node indices
    neighbours: np.ndarray  # (list size, LANE_COUNT) node indices
    histogram: np.ndarray
    state_words: np.ndarray  # STATE_WORDS
    scratch: np.ndarray  # (SCRATCH_SIZE,)


@jit_inline
def create_octree_workspace() -> OctreeWorkspace:
    return OctreeWorkspace(
        allocate_aligned(LANE_COUNT * _CANDIDATE_ROW_SIZE, np.int32),
        allocate_aligned(LANE_COUNT * _MAX_LIST_SIZE, np.int32),
        np.zeros(HISTOGRAM_SIZE + HISTOGRAM_WINDOW, np.int32),
        STATE_WORDS.copy(),
        allocate_aligned(SCRATCH_SIZE, np.int32),
    )


class Tile(NamedTuple):
    step: Lanes
    lane_count: Lanes  # the later lanes repeat the slice's last node, and are not coded
    node_indices: Lanes
    features: list[Lanes]
    reflection: Reflection


class _LaneContext:
    """A `TileContext` in traced code."""

    def __init__(
        self,
        ops: OctreeOperations,
        architecture: OctreeArchitecture,
        level: Any,
        slice_index: Lanes,
        workspace: Any,
    ) -> None:
        self._ops, self._architecture, self._level, self._workspace = (
            ops,
            architecture,
            level,
            workspace,
        )
        self._node_sets = [level.nodes, *level.references]
        sizes = architecture.list_sizes
        self._first_ranks = [sum(sizes[:index]) for index in range(len(sizes))]
        node_count, slice_count = level.parents.shape[0], level.statistics.shape[0]
        slice_size = ops.divide_scalar(node_count + slice_count - 1, slice_count)
        self._start = slice_index * slice_size
        self._stop = ops.minimum(self._start + slice_size, node_count)
        self.step_count = (self._stop - self._start + LANE_COUNT - 1) >> 4
        self.sensor_cell = [ops.broadcast(level.sensor_cell[axis]) for axis in range(3)]
        self.height, self.leaf_size = ops.broadcast(level.height), ops.broadcast(level.leaf_size)
        parent_count = level.parent_neighbours.shape[0]
        self.branching = ops.broadcast(ops.divide_scalar(16 * node_count, parent_count))
        self.statistics: dict[str, Any] = {}

    def locate_node(self, step: Lanes, lane: Any) -> Lanes:
        return self._ops.minimum(self._start + step + self.step_count * lane, self._stop - 1)

    def count_lanes(self, step: Lanes) -> Lanes:
        remaining_count = self._stop - self._start - step
        return self._ops.divide_scalar(remaining_count + self.step_count - 1, self.step_count)

    def select_tile(self, step: Lanes) -> None:
        """Load the nodes of `step`, and find and store their neighbours."""
        ops, level, workspace = self._ops, self._level, self._workspace
        indices = [self.locate_node(step, lane) * RECORD_SIZE for lane in range(LANE_COUNT)]
        self.position = ops.gather_records(level.nodes.records, indices)[:3]
        for set_index in range(len(self._node_sets)):
            self._list_candidates(step, set_index)
            self._select_nearest(set_index)
        list_size = sum(self._architecture.list_sizes)

        def store_neighbours(lane: Lanes) -> list[Lanes]:
            row = self.locate_node(step, lane) * list_size
            for rank in range(list_size):
                level.neighbours[row + rank] = workspace.neighbours[lane + rank * LANE_COUNT]
            return []

        ops.run_loop(ops.minimum(level.neighbours.shape[0], LANE_COUNT), [], store_neighbours)

    def _list_candidates(self, step: Lanes, set_index: int) -> None:
        """List the children of each parent's neighbours, padded with the sentinel."""
        ops, level, candidates = self._ops, self._level, self._workspace.candidates
        records, child_offsets = self._node_sets[set_index]
        list_size, candidate_count = self._architecture.searches[set_index]

        def list_lane(lane: Lanes) -> list[Lanes]:
            parent = level.parents[self.locate_node(step, lane)]
            first_rank = parent * sum(self._architecture.list_sizes) + self._first_ranks[set_index]
            end = row = lane * _CANDIDATE_ROW_SIZE
            for rank in range(list_size):
                neighbour = level.parent_neighbours[first_rank + rank]
                first_child = child_offsets[neighbour]
                child_count = child_offsets[neighbour + 1] - first_child
                ops.store_sequence(candidates, end, first_child)
                end = end + child_count
            end = ops.minimum(end, row + candidate_count)
            for offset in range(0, candidate_count + 1, LANE_COUNT):
                candidates.store(end + offset, records.shape[0] - 1)
            return []

        ops.run_loop(LANE_COUNT, [], list_lane)

    def _select_nearest(self, set_index: int) -> None:
        ops, candidates = self._ops, self._workspace.candidates
        list_size, candidate_count = self._architecture.searches[set_index]

        def insert_candidate(slot: Lanes, *keys: Lanes) -> list[Lanes]:
            nodes = [candidates[slot + lane * _CANDIDATE_ROW_SIZE] for lane in range(LANE_COUNT)]
            record = ops.gather_records(
                self._node_sets[set_index].records, [n * RECORD_SIZE for n in nodes]
            )
            x, y, z = (ops.to_float(a - b) for a, b in zip(record, self.position, strict=False))
            key = ops.view_as_int(x * x + y * y + z * z) & -(1 << SLOT_BITS) | slot
            inserted = []
            for other in keys:
                inserted.append(ops.minimum(other, key))
                key = ops.maximum(other, key)
            return inserted

        initial = [ops.broadcast((1 << 31) - 1)] * list_size
        row_starts = ops.broadcast(range(0, LANE_COUNT * _CANDIDATE_ROW_SIZE, _CANDIDATE_ROW_SIZE))
        neighbours, first_rank = self._workspace.neighbours, self._first_ranks[set_index]
        for rank, key in enumerate(ops.run_loop(candidate_count, initial, insert_candidate)):
            neighbours.store_row(first_rank + rank, (key & (1 << SLOT_BITS) - 1) + row_starts)

        def resolve_slots(rank: Lanes) -> list[Lanes]:
            for lane in range(LANE_COUNT):
                index = (rank + first_rank) * LANE_COUNT + lane
                neighbours[index] = candidates[neighbours[index]]
            return []

        ops.run_loop(list_size, [], resolve_slots)

    def load_neighbour(self, set_index: int, rank: Any) -> Sequence[Lanes]:
        ops, neighbours = self._ops, self._workspace.neighbours
        row = (rank + self._first_ranks[set_index]) * LANE_COUNT
        indices = [neighbours[row + lane] * RECORD_SIZE for lane in range(LANE_COUNT)]
        *position, state_word = ops.gather_records(self._node_sets[set_index].records, indices)
        if set_index == 0:  # another thread may be writing the state words of other slices
            nodes = neighbours.load(row)
            state_word = ops.where((nodes >= self._start) & (nodes < self._stop), state_word, 0)
        return [*position, state_word]

    def load_histogram(self, indices: Lanes) -> Sequence[Lanes]:
        return self._ops.gather_rows(self._workspace.histogram, indices, HISTOGRAM_WINDOW)


def traverse_slice(
    ops: OctreeOperations,
    architecture: OctreeArchitecture,
    level: OctreeLevel,
    slice_index: Lanes,
    workspace: Any,
    code_tile: Callable[[Tile], Lanes],
) -> None:
    """Set the state words of a slice, from the occupancy that `code_tile` returns for each tile."""
    context = _LaneContext(ops, architecture, level, slice_index, workspace)
    names, lanes = architecture.statistic_names, ops.broadcast(range(LANE_COUNT))
    means: Any = level.statistics
    rows = {name: slice_index * len(names) + index for index, name in enumerate(names)}

    def run_step(step: Lanes) -> list[Lanes]:
        context.select_tile(step)
        context.statistics = {name: means.load_row(row) for name, row in rows.items()}
        node = extract_node_context(ops, context, architecture.list_sizes)
        features = [quantise_feature(ops, node.values[name]) for name in architecture.feature_names]
        lane_count, node_indices = context.count_lanes(step), context.locate_node(step, lanes)
        occupancy = code_tile(Tile(step, lane_count, node_indices, features, node.beam.reflection))
        state_words = workspace.state_words.gather(occupancy)
        updated, bins = update_statistics(ops, node, context.statistics, state_words)
        for name, row in rows.items():
            means.store_row(
                row, ops.where(lanes < lane_count, updated[name], context.statistics[name])
            )
        scratch: Buffer = workspace.scratch
        scratch.store_row(0, state_words)
        scratch.store_row(1, bins)

        def store_node(lane: Lanes) -> list[Lanes]:
            level.nodes.records[(context.locate_node(step, lane) + 1) * RECORD_SIZE - 1] = scratch[
                lane
            ]
            index = scratch[lane + LANE_COUNT]
            workspace.histogram[index] = ops.narrow_scalar(workspace.histogram[index] + 1)
            return []

        return ops.run_loop(lane_count, [], store_node)

    ops.run_loop(context.step_count, [], run_step)


def predict_lower_symbol(
    ops: OctreeOperations, network: CpuOctreeNetwork, height: Any, tile: Tile, scratch: Any
) -> tuple[list[Lanes], list[Lanes]]:
    """Return the ends of the lower symbol's intervals, and the perceptron's outputs."""
    output_count = SYMBOL_COUNT + get_octree_architecture(network.architecture_tag).upper_width
    height_class = ops.minimum(height, HEIGHT_CLASS_COUNT) - 1
    outputs = run_layers(ops, network.layers, height_class, tile.features, output_count, scratch)
    return compute_interval_ends(ops, outputs[:SYMBOL_COUNT]), outputs


def predict_upper_symbol(
    ops: OctreeOperations, network: Any, outputs: Sequence[Lanes], lower: Lanes, scratch: Any
) -> list[Lanes]:
    """Return the ends of the upper symbol's intervals."""
    width = len(outputs) - SYMBOL_COUNT
    inputs = compute_upper_inputs(
        ops, outputs, ops.gather_rows(network.upper_table, lower * width, width)
    )
    first_class = network.upper_table.shape[0] * 0
    logits = run_layers(ops, network.upper_layer, first_class, inputs, SYMBOL_COUNT, scratch)
    return compute_interval_ends(ops, logits, lower)
