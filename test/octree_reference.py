"""Compares the kernels of format 2's octree networks with their torch reference."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from octattention_ros.backends.cpu.octree_network import CpuOctreeNetwork
from octattention_ros.backends.pytorch.octree_network import TilePrediction, predict_octree_level
from octattention_ros.codec.octree.level_coding import encode_octree_levels
from octattention_ros.codec.octree.node_sets import (
    ReferenceTrees,
    create_child_level,
    create_root_level,
)
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.octree_network import FREQUENCY_BITS, OCTREE_ARCHITECTURES


def _encode_as_specified(tiles: Iterable[TilePrediction]) -> bytes:
    """Return the stream of docs/format/octree-coding.md, computed with unbounded integers."""
    low, width, byte_count = 0, 1 << 32, 1
    for tile in tiles:
        symbols, interval_ends = tile.symbols.flatten(), tile.interval_ends.flatten(0, 1)
        for symbol, ends in zip(symbols.tolist(), interval_ends.tolist(), strict=True):
            start, end = [0, *ends][symbol : symbol + 2]
            unit = width >> FREQUENCY_BITS
            low, width = low + unit * start, unit * (end - start)
            while width < 1 << 24:
                low, width, byte_count = low << 8, width << 8, byte_count + 1
    return (-(-low >> 24)).to_bytes(byte_count, "big").rstrip(b"\0")


def encode_octree_twice(
    tensors: Mapping[str, np.ndarray],
    occupancy: Sequence[np.ndarray],
    parameters: OctreeParameters,
    references: ReferenceTrees | None,
    device: str,
) -> tuple[list[bytes], list[bytes]]:
    """Return the streams of the kernels and of torch: the shared one, and then one per slice."""
    network = CpuOctreeNetwork.from_tensors(tensors)
    with ThreadPool(1) as thread_pool:
        streams = encode_octree_levels(occupancy, parameters, references, network, thread_pool)
    architecture = OCTREE_ARCHITECTURES[tensors["architecture"][0]]
    level, levels = create_root_level(parameters, architecture, references or ()), []
    for level_occupancy in occupancy:
        levels.append(predict_octree_level(tensors, level, level_occupancy, device))
        level = create_child_level(level)
    shared_count = sum(len(slices) == 1 for slices in levels)
    actual = [b"".join(part for parts in streams[:shared_count] for part in parts)]
    actual += [stream for level_streams in streams[shared_count:] for stream in level_streams]
    tile_lists = [[tile for (tiles,) in levels[:shared_count] for tile in tiles]]
    tile_lists += [tiles for slices in levels[shared_count:] for tiles in slices]
    return actual, list(map(_encode_as_specified, tile_lists))
