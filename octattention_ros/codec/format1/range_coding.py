"""Entropy coding of the range bins of a range image. Encoder and decoder share one loop."""

from functools import partial
from typing import NamedTuple

import numpy as np

from octattention_ros.backends.interface import ContextNetwork
from octattention_ros.codec.entropy.adaptive_models import code_flag, create_probability_table
from octattention_ros.codec.entropy.range_coder import (
    HALF_PROBABILITY,
    RangeCoder,
    code_bit,
    create_range_decoders,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.codec.format1.output_layer import AdaptiveOutputLayer, code_decision
from octattention_ros.codec.format1.range_binarisation import (
    BYPASS,
    MAX_RANGE_DECISIONS,
    code_range,
)
from octattention_ros.codec.format1.range_inter_contexts import (
    RETURN_CONTEXT_COUNT,
    compute_return_context,
    extract_range_inter_features,
)
from octattention_ros.codec.format1.range_intra_contexts import (
    EMPTY_REGION_CONTEXT_COUNT,
    RowGroup,
    compute_empty_region_context,
    extract_range_intra_features,
    gather_row_group,
    is_in_empty_region,
    sample_to_column,
)
from octattention_ros.codec.range_image.image import (
    COLUMN_LEVEL_COUNT,
    NO_RETURN,
    ROW_GROUP_COUNT,
    RangeImage,
)
from octattention_ros.codec.range_image.inter_prediction import RangeInterPrediction
from octattention_ros.codec.thread_pool import ThreadPool, gather_results
from octattention_ros.jit import jit_helper, jit_loop
from octattention_ros.models.architecture import ContextFeatures
from octattention_ros.stage_timers import time_stage

# A level with at least this many nodes has two streams, which take alternate rows of each group, so
# that two threads can decode it.
_MIN_SPLIT_NODE_COUNT = 2048
SKIP_FLAG_CONTEXT_COUNT = EMPTY_REGION_CONTEXT_COUNT * RETURN_CONTEXT_COUNT


class _DecisionState(NamedTuple):
    """The arguments of `code_decision` that are the same for all decisions of one node."""

    coder: RangeCoder
    output_layer: AdaptiveOutputLayer
    hidden: np.ndarray  # (n, width) int16
    node: int


class _RangeStream(NamedTuple):
    """A range coder and the adaptive state of its stream."""

    stream_index: int  # within the level
    coder: RangeCoder
    skip_probabilities: np.ndarray
    output_layer: AdaptiveOutputLayer

    @classmethod
    def from_coder(
        cls, stream_index: int, coder: RangeCoder, network: ContextNetwork
    ) -> "_RangeStream":
        """Create a stream with an initial skip flag table and the output layer of `network`."""
        return cls(
            stream_index,
            coder,
            create_probability_table(SKIP_FLAG_CONTEXT_COUNT),
            AdaptiveOutputLayer.from_network(network),
        )


def encode_ranges(
    range_image: RangeImage,
    inter_prediction: RangeInterPrediction,
    network: ContextNetwork,
    thread_pool: ThreadPool,
) -> list[list[bytes]]:
    """Encode `range_image.ranges`. Return the streams of each level, coarsest level first."""

    def encode_stream(level: int, index: int) -> bytes:
        """Encode stream `index` of `level`."""
        coder = create_range_encoder(
            MAX_RANGE_DECISIONS * _compute_max_node_count(range_image, level)
        )
        stream = _RangeStream.from_coder(index, coder, network)
        for row_indices in list_row_groups(range_image):
            _code_row_group(range_image, inter_prediction, level, network, row_indices, [stream])
        return finish_stream(coder)

    # The encoder has all ranges, so the streams are independent tasks. The largest are at both ends
    # of the list, where the threads start.
    stream_counts = [_count_streams(range_image, level) for level in range(COLUMN_LEVEL_COUNT)]
    tasks = [(level, 0) for level in reversed(range(COLUMN_LEVEL_COUNT))]
    tasks += [(level, 1) for level, stream_count in enumerate(stream_counts) if stream_count > 1]
    streams = dict(
        zip(
            tasks,
            gather_results([thread_pool.submit(encode_stream, *task) for task in tasks]),
            strict=True,
        )
    )
    return [
        [streams[level, index] for index in range(stream_count)]
        for level, stream_count in enumerate(stream_counts)
    ]


def decode_ranges(
    range_image: RangeImage,
    inter_prediction: RangeInterPrediction,
    levels: list[list[bytes]],
    network: ContextNetwork,
    thread_pool: ThreadPool,
) -> None:
    """Decode the streams of `levels`, which may omit the finest, into an empty `range_image`."""
    for level, streams in enumerate(levels):
        coders = create_range_decoders(streams, _count_streams(range_image, level))
        level_streams = [
            _RangeStream.from_coder(index, coder, network) for index, coder in enumerate(coders)
        ]
        # A GPU processes all streams of a level in one batch; each CPU thread takes one stream.
        batches = (
            [level_streams] if network.batch_size > 1 else [[stream] for stream in level_streams]
        )
        for row_indices in list_row_groups(range_image):
            thread_pool.map(
                partial(
                    _code_row_group, range_image, inter_prediction, level, network, row_indices
                ),
                batches,
            )


def _compute_max_node_count(range_image: RangeImage, level: int) -> int:
    """Return the upper bound on the node count of `level` that the format defines."""
    return len(range_image.column_shifts) * (
        (len(range_image.azimuths) >> (COLUMN_LEVEL_COUNT - max(level, 1))) + 1
    )


def _count_streams(range_image: RangeImage, level: int) -> int:
    """Return the number of streams of `level`: 1 or 2."""
    return 1 if _compute_max_node_count(range_image, level) < _MIN_SPLIT_NODE_COUNT else 2


def list_row_groups(range_image: RangeImage) -> list[np.ndarray]:
    """Return the row indices of each non-empty row group, in coding order."""
    groups = (
        np.flatnonzero(range_image.row_groups[:-1] == group) for group in range(ROW_GROUP_COUNT)
    )
    return [row_indices for row_indices in groups if len(row_indices)]


def _code_row_group(
    range_image: RangeImage,
    inter_prediction: RangeInterPrediction,
    level: int,
    network: ContextNetwork,
    row_indices: np.ndarray,
    streams: list[_RangeStream],
) -> None:
    """Encode or decode, at `level`, those of a group's `row_indices` that belong to `streams`."""
    stream_arguments, stream_features = [], []
    for stream_index, coder, skip_probabilities, _ in streams:
        stream_rows = row_indices[stream_index :: _count_streams(range_image, level)].copy()
        with time_stage("contexts"):
            row_group, nodes = gather_row_group(range_image, level, stream_rows)
        with time_stage("coder"):
            nodes = nodes[
                : code_skip_flags(
                    coder,
                    skip_probabilities,
                    range_image.ranges,
                    inter_prediction,
                    row_group,
                    nodes,
                )
            ]
        with time_stage("contexts"):
            *features, candidates = extract_range_features(
                range_image, inter_prediction, row_group, nodes
            )
        stream_arguments.append((candidates, range_image.ranges, row_group, nodes))
        stream_features.append(ContextFeatures(*features))
    with time_stage("network"):
        hidden = network(ContextFeatures.concatenate(stream_features))
    for stream, arguments in zip(streams, stream_arguments, strict=True):
        with time_stage("coder"):
            _code_ranges(stream.coder, stream.output_layer, hidden, *arguments)
        hidden = hidden[len(arguments[0]) :]


def extract_range_features(
    range_image: RangeImage,
    inter_prediction: RangeInterPrediction,
    row_group: RowGroup,
    nodes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the node features, neighbour features and range candidates of `nodes`.

    They are the intra features if `inter_prediction` is None, and otherwise the inter features.
    """
    if inter_prediction is None:
        return extract_range_intra_features(range_image, row_group, nodes)
    return extract_range_inter_features(range_image, inter_prediction, row_group, nodes)


@jit_loop
def code_skip_flags(
    coder: RangeCoder,
    probabilities: np.ndarray,
    ranges: np.ndarray,
    inter_prediction: RangeInterPrediction,
    row_group: RowGroup,
    nodes: np.ndarray,
) -> int:
    """Code a skip flag for each of the (n, 3) `nodes` in an empty region, without the network.

    Compact the unskipped nodes to the start of `nodes`, set their third column to whether the flag
    signalled a return, and return their count.
    """
    unskipped_count = 0
    for node in range(len(nodes)):
        row_index, sample = nodes[node, 0], nodes[node, 1]
        has_skip_flag = is_in_empty_region(row_group, row_index, sample)
        if has_skip_flag:
            row = row_group.row_indices[row_index]
            column = sample_to_column(row_group.level, sample)
            context = compute_empty_region_context(row_group, row_index, sample)
            if inter_prediction is not None:
                context += EMPTY_REGION_CONTEXT_COUNT * compute_return_context(
                    inter_prediction, row, column
                )
            if not code_flag(coder, probabilities, context, ranges[row, column] != NO_RETURN):
                continue
        nodes[unskipped_count, 0] = row_index
        nodes[unskipped_count, 1] = sample
        nodes[unskipped_count, 2] = has_skip_flag
        unskipped_count += 1
    return unskipped_count


@jit_helper
def _code_range_decision(coder_state: _DecisionState, decision: int, bit: bool) -> bool:
    """Encode or decode `bit`, as a bypass bit or with row `decision` of the output layer."""
    coder, output_layer, hidden, node = coder_state
    if decision == BYPASS:
        return code_bit(coder, HALF_PROBABILITY, bit)
    return code_decision(coder, output_layer, hidden, node, decision, bit)


@jit_loop
def _code_ranges(
    coder: RangeCoder,
    output_layer: AdaptiveOutputLayer,
    hidden: np.ndarray,
    candidates: np.ndarray,
    ranges: np.ndarray,
    row_group: RowGroup,
    nodes: np.ndarray,
) -> None:
    """Encode or decode in place the `ranges` of `nodes`, given their (n, width) `hidden` states."""
    for node in range(len(nodes)):
        row = row_group.row_indices[nodes[node, 0]]
        column = sample_to_column(row_group.level, nodes[node, 1])
        coder_state = _DecisionState(coder, output_layer, hidden, node)
        range_bin = np.int64(ranges[row, column])
        ranges[row, column] = code_range(
            _code_range_decision, coder_state, candidates[node], nodes[node, 2] != 0, range_bin
        )
