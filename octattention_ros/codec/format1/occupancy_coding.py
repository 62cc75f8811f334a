"""Entropy coding of octree occupancy. Encoder and decoder share one loop."""

from functools import partial

import numpy as np

from octattention_ros.backends.interface import ContextNetwork
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoders,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.codec.format1.octree_inter_contexts import (
    LevelPredictionPair,
    OctreeInterPredictor,
    extract_octree_features,
)
from octattention_ros.codec.format1.octree_intra_contexts import (
    MIRRORED_OCCUPANCY,
    NODE_GROUP_COUNT,
    OCCUPANCY_BITS,
    UNMIRRORED_OCCUPANCY,
    OctreeLevel,
)
from octattention_ros.codec.format1.octree_traversal import split_into_spans, traverse_levels
from octattention_ros.codec.format1.output_layer import AdaptiveOutputLayer, code_decision
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.jit import jit_loop
from octattention_ros.models.architecture import ContextFeatures
from octattention_ros.stage_timers import time_stage

# An occupancy byte is coded bit by bit. A decision's index is a leading 1 followed by the bits
# already coded, so 1 is the first decision and 128..255 are the last.
_IMPLIED_DECISION = 128  # after seven empty children the eighth is occupied
_DECISION_INDICES = (256 + np.arange(256)[:, None]) >> np.arange(8, 0, -1)
# (256, 8) training targets: each byte's decision indices, negated where the bit is 0.
OCCUPANCY_BINARISATION = (
    np.where(OCCUPANCY_BITS, _DECISION_INDICES, -_DECISION_INDICES)
    * (_DECISION_INDICES != _IMPLIED_DECISION)
).astype(np.int16)


def encode_occupancy(
    occupancy: list[np.ndarray],
    parameters: OctreeParameters,
    inter_predictor: OctreeInterPredictor | None,
    network: ContextNetwork,
    thread_pool: ThreadPool,
) -> list[list[bytes]]:
    """Encode the `occupancy` bytes of each level, root first. Return each level's tile streams."""
    level_streams, output_layers = [], [AdaptiveOutputLayer.from_network(network)]

    def encode_level(level: OctreeLevel) -> None:
        """Append the streams of `level` to `level_streams`."""
        level.occupancy[:] = occupancy[-level.height]
        coders = [create_range_encoder(8 * level.tile_size) for _ in range(_count_tiles(level))]
        _code_level(level, inter_predictor, coders, output_layers, network, thread_pool)
        level_streams.append([finish_stream(coder) for coder in coders])

    traverse_levels(parameters, 8 * len(occupancy[-1]), encode_level, thread_pool)
    return level_streams


def decode_occupancy(
    levels: list[list[bytes]],
    parameters: OctreeParameters,
    max_leaf_count: int,
    inter_predictor: OctreeInterPredictor | None,
    network: ContextNetwork,
    thread_pool: ThreadPool,
) -> np.ndarray:
    """Decode the streams of `levels`, root first. Return the (3, n) cells below the last level."""
    output_layers = [AdaptiveOutputLayer.from_network(network)]

    def decode_level(level: OctreeLevel) -> None:
        """Decode `level.occupancy`."""
        coders = create_range_decoders(levels[parameters.depth - level.height], _count_tiles(level))
        _code_level(level, inter_predictor, coders, output_layers, network, thread_pool)

    return traverse_levels(
        parameters, max_leaf_count, decode_level, thread_pool, parameters.depth - len(levels)
    )


def _count_tiles(level: OctreeLevel) -> int:
    """Return the number of tiles of `level`."""
    return -(-len(level.cells) // level.tile_size)


def _code_level(
    level: OctreeLevel,
    inter_predictor: OctreeInterPredictor | None,
    coders: list[RangeCoder],
    output_layers: list[AdaptiveOutputLayer],
    network: ContextNetwork,
    thread_pool: ThreadPool,
) -> None:
    """Encode or decode `level.occupancy`, with one of `coders` for each tile.

    Each tile inherits the adapted output layer of the tile at the same relative position in the
    previous level. `output_layers` is updated in place.
    """
    output_layers[:] = [
        output_layers[index * len(output_layers) // len(coders)].clone()
        for index in range(len(coders))
    ]
    tiles = list(zip(coders, output_layers, strict=True))
    batch_size = level.tile_size * max(network.batch_size // level.tile_size, 1)
    code_tiles = partial(
        _code_tiles,
        level,
        inter_predictor.predict_level(level) if inter_predictor else None,
        tiles,
        network,
    )
    thread_pool.map(code_tiles, split_into_spans(len(level.cells), batch_size))


def _code_tiles(
    level: OctreeLevel,
    predictions: LevelPredictionPair | None,
    tiles: list[tuple[RangeCoder, AdaptiveOutputLayer]],
    network: ContextNetwork,
    span: tuple[int, int],
) -> None:
    """Encode or decode the tiles in the node range `span`, with one network pass for each group."""
    (start, stop), tile_size = span, level.tile_size
    for group in range(NODE_GROUP_COUNT):
        nodes = np.arange(start + (group - start) % NODE_GROUP_COUNT, stop, NODE_GROUP_COUNT)
        if not len(nodes):
            continue
        with time_stage("contexts"):
            node_features, neighbour_features, mirrors = extract_octree_features(
                level, predictions, nodes
            )
        with time_stage("network"):
            hidden = network(ContextFeatures(node_features, neighbour_features))
        for tile_start in range(start, stop, tile_size):
            tile_slice = slice(*nodes.searchsorted((tile_start, tile_start + tile_size)))
            symbol_arguments = level.occupancy, nodes[tile_slice], mirrors[tile_slice]
            with time_stage("coder"):
                _code_symbols(
                    *tiles[tile_start // tile_size], hidden[tile_slice], *symbol_arguments
                )


@jit_loop
def _code_symbols(
    coder: RangeCoder,
    output_layer: AdaptiveOutputLayer,
    hidden: np.ndarray,
    occupancy: np.ndarray,
    nodes: np.ndarray,
    mirrors: np.ndarray,
) -> None:
    """Encode or decode in place the `occupancy` of `nodes`, given their `hidden` states."""
    for row, node in enumerate(nodes):
        symbol, decision = MIRRORED_OCCUPANCY[mirrors[row], occupancy[node]], 1
        for bit_index in range(7, -1, -1):
            bit = symbol >> bit_index & 1 != 0
            bit = decision == _IMPLIED_DECISION or code_decision(
                coder, output_layer, hidden, row, decision, bit
            )
            decision = 2 * decision + bit
        occupancy[node] = UNMIRRORED_OCCUPANCY[mirrors[row], decision - 256]
