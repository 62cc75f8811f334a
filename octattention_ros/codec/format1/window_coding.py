"""Occupancy coding with the OctAttention paper's model. Encoder and decoder share one loop.

A level is split into independent context windows that are decoded in parallel: the first node of
each, then the second of each. With a `window_step` below the window size they overlap instead.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    code_bit,
    create_range_decoders,
    create_range_encoder,
    finish_stream,
    is_encoding,
)
from octattention_ros.codec.format1.octree_intra_contexts import OCCUPANCY_BITS, OctreeLevel
from octattention_ros.codec.format1.octree_traversal import split_into_spans, traverse_levels
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.jit import jit_kernel
from octattention_ros.models import paper
from octattention_ros.models.architecture import PROBABILITY_BITS
from octattention_ros.models.paper import EXP_STEP_BITS, EXP_TABLE_SIZE, GENERATION_COUNT, MAX_LEVEL
from octattention_ros.settings import MIN_WINDOW_STEP
from octattention_ros.stage_timers import time_stage

_WINDOWS_PER_STREAM = 8
_NODES_PER_PASS = 32  # per window, for nodes whose occupancy is already known
_LOGIT_SHIFT = paper.ACTIVATION_BITS - EXP_STEP_BITS

_WindowStream = tuple[RangeCoder, np.ndarray]  # a coder and the first node of each of its windows


class AncestorFeatures:
    """The embedding indices of each node of the current level and of its ancestors."""

    def __init__(self) -> None:
        self._indices = np.zeros((1, GENERATION_COUNT, 3), np.int16)  # occupancy, level, octant
        self._indices[0, -1, 1:] = 1

    def advance_level(self, occupancy: np.ndarray) -> None:
        """Move to the next level, given the (n,) `occupancy` of the current one."""
        parents, octants = OCCUPANCY_BITS[occupancy].nonzero()
        self._indices[:, -1, 0] = occupancy
        self._indices = np.roll(self._indices, -1, axis=1)[parents]
        self._indices[:, -1, 1] = np.minimum(self._indices[:, -2, 1] + 1, MAX_LEVEL)
        self._indices[:, -1, 2] = octants + 1

    def gather_windows(
        self, occupancy: np.ndarray, window_starts: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """Return (windows, positions, GENERATION_COUNT, 3) int16 embedding indices.

        Positions past the end of the level repeat its last node.
        """
        nodes = window_starts[:, None] + positions
        indices = self._indices.take(nodes, axis=0, mode="clip")
        previous_occupancy = occupancy.take(nodes - 1, mode="clip").astype(np.int16)
        indices[:, :, -1, 0] = (256 + previous_occupancy) * (positions > 0)
        return indices


def encode_occupancy_windows(
    occupancy: list[np.ndarray],
    parameters: OctreeParameters,
    network: paper.PaperNetwork,
    window_step: int,
    thread_pool: ThreadPool,
) -> list[list[bytes]]:
    """Encode the `occupancy` bytes of each level, root first, and return each level's streams.

    The root's list starts with `window_step` as a u16. A `window_step` of 0 selects the window
    size.
    """
    level_streams = []
    ancestor_features = AncestorFeatures()
    window_step = min(window_step or network.window_size, network.window_size)

    def encode_level(level: OctreeLevel) -> None:
        """Append the streams of `level` to `level_streams`."""
        level.occupancy[:] = occupancy[-level.height]
        stream_spans = _list_stream_spans(len(level.cells), network.window_size, window_step)
        coders = [create_range_encoder(8 * (stop - start)) for start, stop in stream_spans]
        _code_level(level.occupancy, ancestor_features, coders, network, window_step, thread_pool)
        level_streams.append([finish_stream(coder) for coder in coders])

    traverse_levels(parameters, 8 * len(occupancy[-1]), encode_level, thread_pool)
    level_streams[0].insert(0, window_step.to_bytes(2, "little"))
    return level_streams


def decode_occupancy_windows(
    levels: list[list[bytes]],
    parameters: OctreeParameters,
    max_leaf_count: int,
    network: paper.PaperNetwork,
    thread_pool: ThreadPool,
) -> np.ndarray:
    """Decode the streams of `levels`, root first. Return the (3, n) cells below the last level."""
    (packed_step, *root_streams), ancestor_features = levels[0], AncestorFeatures()
    window_step = int.from_bytes(packed_step, "little")
    if not min(MIN_WINDOW_STEP, network.window_size) <= window_step <= network.window_size:
        raise ValueError(
            f"window_step must be in {min(MIN_WINDOW_STEP, network.window_size)}"
            f"..{network.window_size}, got {window_step}"
        )

    def decode_level(level: OctreeLevel) -> None:
        """Decode `level.occupancy`."""
        streams = [root_streams, *levels[1:]][parameters.depth - level.height]
        coders = create_range_decoders(
            streams, len(_list_stream_spans(len(level.cells), network.window_size, window_step))
        )
        _code_level(level.occupancy, ancestor_features, coders, network, window_step, thread_pool)

    return traverse_levels(
        parameters, max_leaf_count, decode_level, thread_pool, parameters.depth - len(levels)
    )


def _list_stream_spans(
    node_count: int, window_size: int, window_step: int
) -> list[tuple[int, int]]:
    """Return the node range of each stream. Overlapping windows are sequential and share one."""
    nodes_per_stream = _WINDOWS_PER_STREAM * paper.WINDOW_SIZE // window_size * window_size
    return split_into_spans(
        node_count, nodes_per_stream if window_step == window_size else node_count
    )


def _code_level(
    occupancy: np.ndarray,
    ancestor_features: AncestorFeatures,
    coders: list[RangeCoder],
    network: paper.PaperNetwork,
    window_step: int,
    thread_pool: ThreadPool,
) -> None:
    """Encode or decode one level's `occupancy` in place, and advance `ancestor_features`."""
    code_windows = partial(_code_windows, occupancy, ancestor_features, network)
    window_size = network.window_size
    if window_step < window_size:
        for start in range(0, max(len(occupancy) - window_size + window_step, 1), window_step):
            code_windows(
                [(coders[0], np.array([start]))], window_size - window_step if start else 0
            )
    else:
        window_starts = (
            np.arange(*span, window_size)
            for span in _list_stream_spans(len(occupancy), window_size, window_step)
        )
        streams = list(zip(coders, window_starts, strict=True))
        thread_pool.map(
            code_windows, _iterate_batches(streams, network.batch_size // _WINDOWS_PER_STREAM or 1)
        )
    ancestor_features.advance_level(occupancy)


def _iterate_batches(
    streams: list[_WindowStream], batch_size: int
) -> Iterator[list[_WindowStream]]:
    """Yield `streams` in lists of at most `batch_size`."""
    return (streams[start:stop] for start, stop in split_into_spans(len(streams), batch_size))


def _code_windows(
    occupancy: np.ndarray,
    ancestor_features: AncestorFeatures,
    network: paper.PaperNetwork,
    streams: list[_WindowStream],
    context_count: int = 0,
) -> None:
    """Encode or decode the windows of `streams`, except for their first `context_count` nodes."""
    window_starts = np.concatenate([stream_starts for _, stream_starts in streams])
    compute_next_logits = network.start_windows(len(window_starts))
    window_length = min(network.window_size, len(occupancy) - window_starts[0])
    known_count = window_length if is_encoding.py_func(streams[0][0]) else context_count
    position = 0
    while position < window_length:
        # A node's input is the previous node's occupancy, so a decoder can evaluate one node past
        # the known ones.
        stop = min(max(known_count, position) + 1, position + _NODES_PER_PASS, window_length)
        with time_stage("network"):
            logits = compute_next_logits(
                ancestor_features.gather_windows(
                    occupancy, window_starts, np.arange(position, stop)
                )
            )
        for coder, stream_starts in streams:
            first_position = max(context_count - position, 0)
            with time_stage("coder"):
                _code_symbols(
                    coder,
                    network.arrays["exp"],
                    logits,
                    first_position,
                    stream_starts + position,
                    occupancy,
                )
            logits = logits[len(stream_starts) :]
        position = stop


@jit_kernel
def _code_symbols(
    coder: RangeCoder,
    exp_table: np.ndarray,
    logits: np.ndarray,  # (windows, positions, 256)
    first_position: int,
    window_starts: np.ndarray,
    occupancy: np.ndarray,
) -> None:
    """Code `occupancy` with the softmax of `logits`, as eight binary decisions per node."""
    mass = np.zeros(512, np.int64)  # binary tree of probability mass; symbol s is at 256 + s
    for position in range(first_position, logits.shape[1]):
        for window_index, start in enumerate(window_starts):
            if start + position >= len(occupancy):
                break
            node_logits = logits[window_index, position]
            max_logit = node_logits[1:].max()
            for symbol in range(1, 256):
                mass[256 + symbol] = exp_table[
                    min(max_logit - node_logits[symbol] >> _LOGIT_SHIFT, EXP_TABLE_SIZE - 1)
                ]
            for branch in range(255, 0, -1):
                mass[branch] = mass[2 * branch] + mass[2 * branch + 1]
            branch = 1
            for bit_index in range(7, -1, -1):
                probability = (mass[2 * branch + 1] << PROBABILITY_BITS) // mass[branch]
                probability = min(max(probability, 1), (1 << PROBABILITY_BITS) - 1)
                bit = occupancy[start + position] >> bit_index & 1 != 0
                branch = 2 * branch + (branch == 128 or code_bit(coder, probability, bit))
            occupancy[start + position] = branch - 256
