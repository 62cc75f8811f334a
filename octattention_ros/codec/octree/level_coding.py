"""Entropy-codes an octree in format 2. One kernel serves both ends: it writes or reads symbols.

The levels that have one slice share a stream, which is cut where a prefix can decode them. Each
slice of a larger level has its own stream, so that threads can share the level.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from octattention_ros.backends.cpu.octree_network import (
    CpuOctreeNetwork,
    Tile,
    create_octree_workspace,
    get_octree_architecture,
    predict_lower_symbol,
    predict_upper_symbol,
    traverse_slice,
)
from octattention_ros.backends.cpu.octree_operations import OctreeOperations
from octattention_ros.backends.cpu.octree_tiles import extract_slice_tiles, get_coded_mask
from octattention_ros.backends.interface import AcceleratedOctreeNetwork, OctreeNetwork
from octattention_ros.codec.octree.node_sets import (
    ReferenceTrees,
    create_child_level,
    create_root_level,
)
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.octree.symbol_coding import (
    POSITION,
    WINDOW_BYTES,
    SymbolCoder,
    code_symbols,
    create_symbol_decoder,
    create_symbol_encoder,
    encode_intervals,
    finish_symbol_stream,
    is_symbol_encoder,
)
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.jit import jit_kernel
from octattention_ros.lanes import LaneOperations, Lanes, trace_lanes
from octattention_ros.models.octree_level import POSITION_BITS, OctreeLevel, count_slices
from octattention_ros.models.octree_network import join_symbols, split_occupancy

_SYMBOLS_PER_NODE = 2
_MIN_PART_BYTES = 64  # of the shared stream; a level within an earlier part needs no framing


@trace_lanes
def _code_tiles(
    lane_ops: LaneOperations,
    network: Any,
    level: Any,
    slice_index: Lanes,
    occupancy: Any,
    coder: SymbolCoder,
    workspace: Any,
) -> None:
    ops, scratch = OctreeOperations(lane_ops.builder), workspace.scratch

    def code_tile(tile: Tile) -> Lanes:
        (known,) = ops.branch(
            is_symbol_encoder(coder),
            lambda: [occupancy.gather(tile.node_indices)],
            lambda: [ops.broadcast(0)],
        )
        lower, upper = split_occupancy(tile.reflection.transform_occupancy(ops, known))
        ends, outputs = predict_lower_symbol(ops, network, level.height, tile, scratch)
        lower = code_symbols(ops, coder, ends, lower, tile.lane_count, scratch)
        ends = predict_upper_symbol(ops, network, outputs, lower, scratch)
        upper = code_symbols(ops, coder, ends, upper, tile.lane_count, scratch)
        return tile.reflection.transform_occupancy(ops, join_symbols(lower, upper), is_inverse=True)

    architecture = get_octree_architecture(network.architecture_tag)
    traverse_slice(ops, architecture, level, slice_index, workspace, code_tile)


@jit_kernel
def _code_levels(
    network: CpuOctreeNetwork,
    level: OctreeLevel,
    slice_index: int,
    occupancy: np.ndarray,
    coder: SymbolCoder,
    positions: np.ndarray,
) -> OctreeLevel:
    """Code a slice of `level`. If that is its only slice, go on with the levels below it.

    `occupancy` holds an encoder's bytes from `level` on. `positions` receives the coder's position
    after each whole level, and its length limits their number. Returns the first incomplete level.
    """
    workspace, first_node = create_octree_workspace(), 0
    for index in range(len(positions)):
        _code_tiles(network, level, slice_index, occupancy[first_node:], coder, workspace)
        if len(level.statistics) > 1:
            break
        positions[index] = coder.state[POSITION]
        first_node += len(level.parents)
        level = create_child_level(level)
        if len(level.statistics) > 1:
            break
        workspace.histogram.fill(0)
    return level


def _code_split_level(
    network: CpuOctreeNetwork,
    level: OctreeLevel,
    occupancy: np.ndarray,
    coders: Sequence[SymbolCoder],
    thread_pool: ThreadPool,
) -> None:
    def code_slice(index: int) -> None:
        _code_levels(network, level, index, occupancy, coders[index], np.empty(1, np.int64))

    thread_pool.map(code_slice, range(len(coders)))


def _get_cpu_network(network: OctreeNetwork) -> CpuOctreeNetwork:
    return network if isinstance(network, CpuOctreeNetwork) else network.cpu_network


def _encode_split_level(
    network: OctreeNetwork, level: OctreeLevel, occupancy: np.ndarray, thread_pool: ThreadPool
) -> list[bytes]:
    """Return the stream of each slice of `level`."""
    slice_count, cpu_network = len(level.statistics), _get_cpu_network(network)
    node_count = -(-len(occupancy) // slice_count)
    coders = [create_symbol_encoder(_SYMBOLS_PER_NODE * node_count) for _ in range(slice_count)]
    if isinstance(network, AcceleratedOctreeNetwork) and node_count >= network.min_node_count:
        architecture_index = len(cpu_network.architecture_tag) - 1

        def encode_slice(index: int) -> None:
            tiles = extract_slice_tiles(architecture_index, level, index, occupancy)
            intervals = network.predictor.predict_intervals(tiles)
            encode_intervals(coders[index], intervals, get_coded_mask(tiles).sum(1))

        thread_pool.map(encode_slice, range(slice_count))
    else:
        _code_split_level(cpu_network, level, occupancy, coders, thread_pool)
    return [finish_symbol_stream(coder) for coder in coders]


def _cut_shared_stream(stream: bytes, positions: list[int]) -> list[list[bytes]]:
    """Return each level's part of `stream`. It is empty if an earlier part includes it."""
    ends = [min(position + WINDOW_BYTES, len(stream)) for position in positions]
    levels, start = [], 0
    for end in ends:
        if end > start:
            end = next(
                (later for later in ends if later >= max(end, start + _MIN_PART_BYTES)), ends[-1]
            )
        levels.append([stream[start:end]] if end > start else [])
        start = max(start, end)
    return levels


def encode_octree_levels(
    occupancy: Sequence[np.ndarray],
    parameters: OctreeParameters,
    references: ReferenceTrees | None,
    network: OctreeNetwork,
    thread_pool: ThreadPool,
) -> list[list[bytes]]:
    """Return the streams of each level, for its uint8 `occupancy`. The root's comes first.

    If a device fails, the tree starts again on the CPU.
    """
    if isinstance(network, AcceleratedOctreeNetwork) and not network.state.has_failed:
        try:
            return _encode_levels(occupancy, parameters, references, network, thread_pool)
        except RuntimeError as error:
            network.state.report_failure(error)
    return _encode_levels(occupancy, parameters, references, _get_cpu_network(network), thread_pool)


def _encode_levels(
    occupancy: Sequence[np.ndarray],
    parameters: OctreeParameters,
    references: ReferenceTrees | None,
    network: OctreeNetwork,
    thread_pool: ThreadPool,
) -> list[list[bytes]]:
    cpu_network = _get_cpu_network(network)
    architecture = get_octree_architecture(cpu_network.architecture_tag)
    level = create_root_level(parameters, architecture, references or ())
    shared_count = sum(count_slices(len(level_bytes)) == 1 for level_bytes in occupancy)
    shared_bytes, positions = (
        np.concatenate(occupancy[:shared_count]),
        np.empty(shared_count, np.int64),
    )
    coder = create_symbol_encoder(_SYMBOLS_PER_NODE * len(shared_bytes))
    level = _code_levels(cpu_network, level, 0, shared_bytes, coder, positions)
    levels = _cut_shared_stream(finish_symbol_stream(coder), positions.tolist())
    for level_bytes in occupancy[shared_count:]:
        levels.append(_encode_split_level(network, level, level_bytes, thread_pool))
        level = create_child_level(level) if level.height > 1 else level
    return levels


def decode_octree_levels(
    levels: Sequence[Sequence[bytes]],
    parameters: OctreeParameters,
    max_leaf_count: int,
    references: ReferenceTrees | None,
    network: OctreeNetwork,
    thread_pool: ThreadPool,
) -> np.ndarray:
    """Return the (3, n) int32 cells below the last of `levels`, which may be a prefix."""
    if len(levels) > parameters.depth:
        raise ValueError(
            f"an octree of depth {parameters.depth} has streams for {len(levels)} levels"
        )
    network = _get_cpu_network(network)
    architecture = get_octree_architecture(network.architecture_tag)
    level = create_root_level(parameters, architecture, references or ())
    shared_levels = list(itertools.takewhile(lambda streams: len(streams) < 2, levels))
    coder = create_symbol_decoder(b"".join(itertools.chain(*shared_levels)))
    no_bytes = np.empty(0, np.uint8)
    level = _code_levels(network, level, 0, no_bytes, coder, np.empty(len(shared_levels), np.int64))
    for streams in levels[parameters.depth - level.height :]:
        _validate_node_count(level, max_leaf_count)
        if not 1 < len(streams) == len(level.statistics):
            raise ValueError(
                f"an octree level of {len(level.parents)} nodes has {len(level.statistics)} "
                f"slices, got {len(streams)} streams"
            )
        _code_split_level(
            network, level, no_bytes, list(map(create_symbol_decoder, streams)), thread_pool
        )
        level = create_child_level(level)
    _validate_node_count(level, max_leaf_count)
    return np.right_shift(level.nodes.records[:-1, :3].T, POSITION_BITS, order="C")


def _validate_node_count(level: OctreeLevel, max_leaf_count: int) -> None:
    if len(level.parents) > max_leaf_count:
        raise ValueError(
            f"an octree level has {len(level.parents)} nodes, more than its {max_leaf_count} points"
        )
