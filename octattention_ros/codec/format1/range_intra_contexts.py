"""Intra context features of a range image node, in integers that the decoder can derive.

A node is one ray. Its 16 neighbours are 8 rays in its row and 8 in the rows above and below.
Offsets along a row are in samples (column strides of the level), so odd offsets belong to earlier
levels. A prediction is in quarter bins.
"""

from typing import Any, NamedTuple

import numpy as np

from octattention_ros import simd
from octattention_ros.codec.entropy.context_quantisation import (
    apply_quantiser,
    create_signed_quantiser,
    quantise_log_magnitude,
    to_int64,
)
from octattention_ros.codec.format1.range_binarisation import (
    CANDIDATE_COUNT,
    MIN_CANDIDATE_SEPARATION,
)
from octattention_ros.codec.range_image.image import (
    ANGLE_BITS,
    COLUMN_LEVEL_COUNT,
    NO_RETURN,
    ROW_GROUP_COUNT,
    TOP_STRIDE,
    UNKNOWN_RANGE,
    RangeImage,
)
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.models.architecture import (
    COARSE_BIN_COUNT,
    FEATURES,
    FINE_BIN_COUNT,
    NEIGHBOUR_COUNT,
    compute_table_offsets,
)

_NODE_TABLE_OFFSETS = compute_table_offsets(FEATURES["beam"].node.values())
_NEIGHBOUR_TABLE_OFFSETS = compute_table_offsets(FEATURES["beam"].neighbour.values())
# Quantiser thresholds, in quarter bins.
_SMALL_THRESHOLDS = *range(1, 9), 10, 12, 14, 17, 20, 24, 29, 35, 42, 52, 64, 80, 100, 128, 170, 230
FINE_THRESHOLDS = *_SMALL_THRESHOLDS, 320, 450, 640, 900, 1400, 2200, 3600
_COARSE_THRESHOLDS = 1, 2, 3, 5, 10, 30  # range bins
_FINE_QUANTISER = create_signed_quantiser(list(FINE_THRESHOLDS))
_DEFAULT_RANGE_BIN = 256  # the prediction if no neighbour has a return
EMPTY_REGION_CONTEXT_COUNT = 14

# A line is one of the rows that a node uses: its own, above, below, two above, two below.
LINE_COUNT = 5
_CURRENT_LINE = 0
# The line, sample offset and class of each neighbour. A class shares embeddings.
_NEIGHBOUR_LINES = (0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 4, 0, 0)
_NEIGHBOUR_SAMPLE_OFFSETS = (-1, 1, -3, 3, -5, 5, 0, -1, 1, 0, -1, 1, 0, 0, -7, 7)
NEIGHBOUR_CLASSES = (0, 0, 1, 1, 1, 1, 2, 3, 3, 2, 3, 3, 4, 4, 5, 5)
# Flat offsets into a (samples, LINE_COUNT) array: of each neighbour, and of the nearest available
# samples before and after it on its line.
NEIGHBOUR_OFFSETS, _PREVIOUS_OFFSETS, _NEXT_OFFSETS = (
    tuple(
        LINE_COUNT * (sample + direction * (1 + sample % 2)) + line
        for line, sample in zip(_NEIGHBOUR_LINES, _NEIGHBOUR_SAMPLE_OFFSETS, strict=True)
    )
    for direction in (0, -1, 1)
)
_NEIGHBOUR_BASE_INDICES = np.array(
    [
        (FINE_BIN_COUNT * neighbour_index, FINE_BIN_COUNT * neighbour_class, 0, 0)
        for neighbour_index, neighbour_class in enumerate(NEIGHBOUR_CLASSES)
    ],
    np.int16,
) + np.array(_NEIGHBOUR_TABLE_OFFSETS, np.int16)
_NEIGHBOUR_LANE_COUNT = _NEIGHBOUR_BASE_INDICES.size
STATISTICS_RADIUS = 24  # samples on each side of a node that its row statistics cover
ROW_PADDING = STATISTICS_RADIUS + 4
_MAX_SMOOTH_CURVATURE = 8  # range bins
PREFIX_SUM_COUNT = 3  # curvature, smooth samples, samples without a return


class RowGroup(NamedTuple):
    """The causal context of r rows of one row group at one level, padded by ROW_PADDING."""

    level: int
    is_later_echo: bool
    row_indices: np.ndarray  # (r,)
    neighbour_ranges: np.ndarray  # (r, samples, LINE_COUNT) int32 range bins
    azimuths: np.ndarray  # (r, samples) int64


class IntraScratch(NamedTuple):
    """Work arrays for the current row and node."""

    prefix_sums: np.ndarray  # (samples, PREFIX_SUM_COUNT) int32
    neighbour_bins: np.ndarray  # (NEIGHBOUR_COUNT,) int32


class NodePrediction(NamedTuple):
    """The range prediction of one node, and its by-products."""

    interpolation_weight: int  # position from the left to the right neighbour, 0..16
    azimuth_span: int  # between those neighbours, in 2⁻²⁰ rad
    prediction: int  # quarter bins
    candidate_mask: int  # from `set_range_candidates`


class RangeFeatureBuffers(NamedTuple):
    """The output arrays of feature extraction for n nodes."""

    node_features: np.ndarray  # (n, node features) uint16
    neighbour_features: np.ndarray  # (n, NEIGHBOUR_COUNT, neighbour features) uint16
    candidates: np.ndarray  # (n, CANDIDATE_COUNT) int32


@jit_helper
def sample_to_column(level: int, sample: int) -> int:
    """Return the column of `RangeImage.ranges` for the padded index `sample` at `level`."""
    return (sample - ROW_PADDING) << (COLUMN_LEVEL_COUNT - 1 - level)


@jit_kernel
def gather_row_group(
    range_image: RangeImage, level: int, row_indices: np.ndarray
) -> tuple[RowGroup, np.ndarray]:
    """Return the context of `row_indices` at `level`, and the (n, 3) int32 nodes to code.

    A node is an index into `row_indices`, a padded sample index, and an uninitialised flag for
    `code_skip_flags`.
    """
    stride, column_count = TOP_STRIDE >> level, len(range_image.azimuths)
    sample_count = (range_image.ranges.shape[1] - 1) // stride + 1
    lines = np.full(
        (len(row_indices), sample_count + 2 * ROW_PADDING, LINE_COUNT), UNKNOWN_RANGE, np.int32
    )
    azimuths = np.zeros((len(row_indices), sample_count + 2 * ROW_PADDING), np.int64)
    nodes, node_count = np.empty((len(row_indices) * sample_count, 3), np.int32), 0
    for row_index, row in enumerate(row_indices):
        for line in range(LINE_COUNT):
            source_row = range_image.neighbour_rows[row, line - 1] if line else row
            is_coded = range_image.row_groups[source_row] < range_image.row_groups[row]
            source, target = range_image.ranges[source_row], lines[row_index, ROW_PADDING:, line]
            for sample in range(0, sample_count if is_coded or level else 0, 1 if is_coded else 2):
                target[sample] = source[np.uint64(sample * stride)]
        for sample in range(ROW_PADDING - 1, ROW_PADDING + sample_count + 1):
            column = sample_to_column(level, sample) - range_image.column_shifts[row]
            azimuths[row_index, sample] = range_image.azimuths[
                np.uint64(min(max(column, 0), column_count - 1))
            ]
            is_in_level = 0 <= column < column_count and (level == 0 or (sample - ROW_PADDING) % 2)
            if (
                is_in_level
                and range_image.ranges[row, column + range_image.column_shifts[row]]
                != UNKNOWN_RANGE
            ):
                nodes[node_count, 0], nodes[node_count, 1] = row_index, sample
                node_count += 1
    is_later_echo = len(row_indices) > 0 and range_image.row_groups[row_indices[0]] >= 4
    return RowGroup(level, is_later_echo, row_indices, lines, azimuths), nodes[:node_count]


@jit_helper
def is_in_empty_region(row_group: RowGroup, row_index: int, sample: int) -> bool:
    """Return whether no adjacent ray has a return. A later echo considers only its own row."""
    lines, max_bin = row_group.neighbour_ranges, NO_RETURN
    for line in range(1 if row_group.is_later_echo else 3):
        for offset in range(-1, 2):
            max_bin = max(max_bin, lines[np.uint32(row_index), np.uint32(sample + offset), line])
    return row_group.level > 0 and max_bin == NO_RETURN


@jit_helper
def compute_empty_region_context(row_group: RowGroup, row_index: int, sample: int) -> int:
    """Return the skip flag context of a node, below EMPTY_REGION_CONTEXT_COUNT.

    It tells whether the empty region continues along the row and, for a later echo, classifies the
    range discontinuity at the first echo.
    """
    row_bins = row_group.neighbour_ranges[np.uint32(row_index), :, _CURRENT_LINE]
    first_echo_bins = row_group.neighbour_ranges[np.uint32(row_index), :, 1]
    is_wide_region = (
        max(row_bins[sample - 5], row_bins[sample - 3], row_bins[sample + 3], row_bins[sample + 5])
        <= NO_RETURN
    )
    if not row_group.is_later_echo:
        return to_int64(is_wide_region)
    edge_height = 0
    for adjacent_bin in (first_echo_bins[sample - 1], first_echo_bins[sample + 1]):
        edge_height = max(
            edge_height, abs(adjacent_bin - first_echo_bins[sample]) if adjacent_bin > 0 else 0
        )
    is_next_to_gap = min(first_echo_bins[sample - 1], first_echo_bins[sample + 1]) <= 0
    edge_class = 4 if edge_height > 12 else 2 * is_next_to_gap + (edge_height > 2)
    return is_wide_region + 2 * (2 + edge_class if first_echo_bins[sample] > 0 else 1)


@jit_helper
def quantise_range_difference(min_operand: int, difference: int) -> int:
    """Quantise `difference`, in quarter bins, to an index below FINE_BIN_COUNT.

    `min_operand` is the smallest range involved. NO_RETURN and UNKNOWN_RANGE there select the two
    reserved indices.
    """
    quantised = to_int64(
        apply_quantiser(_FINE_QUANTISER, difference)
    )  # unconditional, to avoid a branch
    return quantised if min_operand > 0 else FINE_BIN_COUNT - 1 + min_operand


@jit_helper
def _accumulate_row_statistics(row_bins: np.ndarray, prefix_sums: np.ndarray) -> None:
    """Fill (samples, PREFIX_SUM_COUNT) `prefix_sums` from the even samples of `row_bins`."""
    curvature_sum = smooth_count = gap_count = 0
    for sample in range(2, len(row_bins) - 2, 2):
        curvature = abs(2 * row_bins[sample] - row_bins[sample - 2] - row_bins[sample + 2])
        is_smooth = (min(row_bins[sample - 2], row_bins[sample], row_bins[sample + 2]) > 0) & (
            curvature <= _MAX_SMOOTH_CURVATURE
        )
        curvature_sum = curvature_sum + curvature * is_smooth
        smooth_count = smooth_count + is_smooth
        gap_count = gap_count + (row_bins[sample] == 0)
        for offset in range(2):
            prefix_sums[sample + offset, 0] = curvature_sum
            prefix_sums[sample + offset, 1] = smooth_count
            prefix_sums[sample + offset, 2] = gap_count


@jit_helper
def _predict_range(
    neighbour_bins: np.ndarray, interpolation_weight: int, is_later_echo: bool
) -> int:
    """Return the intra prediction in quarter bins, from (NEIGHBOUR_COUNT,) `neighbour_bins`.

    `interpolation_weight` is the ray's position from its left to its right neighbour, 0..16.
    """
    left = to_int64(neighbour_bins[0])
    right = to_int64(neighbour_bins[1])
    above = to_int64(neighbour_bins[6])
    if is_later_echo and above > 0:
        return 4 * above
    if left > 0 and right > 0:  # on a plane, inverse range is linear
        return (
            128
            * left
            * right
            // (interpolation_weight * left + (16 - interpolation_weight) * right)
            + 1
        ) >> 1
    for neighbour_index in (0, 1, 2, 3, 6, 9, 4, 5, 7, 8, 10, 11, 12, 13):
        if neighbour_bins[neighbour_index] > 0:
            return 4 * to_int64(neighbour_bins[neighbour_index])
    return 4 * _DEFAULT_RANGE_BIN


@jit_helper
def set_range_candidates(
    candidates: np.ndarray,
    prediction: int,
    neighbour_bins: np.ndarray,
    extra_candidates: tuple[int, int],
) -> int:
    """Fill (CANDIDATE_COUNT,) `candidates` with range bins; 0 for an absent or duplicate one.

    They are `prediction`, the left, right, upper and lower neighbours, and `extra_candidates`.
    Return a bit mask of the nonzero candidates after the first.
    """
    candidates[0], candidate_mask = (prediction + 2) >> 2, 0
    above = to_int64(neighbour_bins[12 if neighbour_bins[6] == UNKNOWN_RANGE else 6])
    below = to_int64(neighbour_bins[13 if neighbour_bins[9] == UNKNOWN_RANGE else 9])
    for candidate_index, range_bin in enumerate(
        (to_int64(neighbour_bins[0]), to_int64(neighbour_bins[1]), above, below, *extra_candidates),
        1,
    ):
        is_distinct = range_bin > 0
        for earlier_index in range(candidate_index):
            is_distinct &= (
                abs(range_bin - candidates[earlier_index]) > MIN_CANDIDATE_SEPARATION
            ) | (candidates[earlier_index] == 0)
        candidates[candidate_index] = range_bin * is_distinct
        candidate_mask = 2 * candidate_mask + is_distinct
    return candidate_mask


@jit_kernel
def extract_range_intra_features(
    range_image: RangeImage, row_group: RowGroup, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays of `RangeFeatureBuffers` for the (n, 3) `nodes` of `row_group`."""
    node_features = np.empty((len(nodes), len(_NODE_TABLE_OFFSETS)), np.uint16)
    neighbour_features = np.empty(
        (len(nodes), NEIGHBOUR_COUNT, len(_NEIGHBOUR_TABLE_OFFSETS)), np.uint16
    )
    candidates = np.empty((len(nodes), CANDIDATE_COUNT), np.int32)
    scratch = IntraScratch(
        np.zeros((row_group.neighbour_ranges.shape[1], PREFIX_SUM_COUNT), np.int32),
        np.empty(NEIGHBOUR_COUNT, np.int32),
    )
    output = RangeFeatureBuffers(node_features, neighbour_features, candidates)
    _fill_intra_features(range_image, row_group, nodes, output, scratch)
    return node_features, neighbour_features, candidates


@jit_helper
def _fill_intra_features(
    range_image: RangeImage,
    row_group: RowGroup,
    nodes: np.ndarray,
    output: RangeFeatureBuffers,
    scratch: IntraScratch,
) -> None:
    """Fill `output` for `nodes`, which must be sorted by row."""
    (node_features, neighbour_features, candidates), neighbour_bins = output, scratch.neighbour_bins
    for node in range(len(nodes)):
        row_index, sample = np.uint32(nodes[node, 0]), nodes[node, 1]
        is_row_start = node == 0 or nodes[node - 1, 0] != row_index
        interpolation_weight, azimuth_span, prediction = predict_from_neighbours(
            range_image, row_group, row_index, sample, is_row_start, scratch
        )
        candidate_mask = set_range_candidates(
            candidates[node],
            prediction,
            neighbour_bins,
            (to_int64(neighbour_bins[2]), to_int64(neighbour_bins[3])),
        )
        node_prediction = NodePrediction(
            interpolation_weight, azimuth_span, prediction, candidate_mask
        )
        extract_node_features(
            range_image, row_group, row_index, sample, node_prediction, scratch, node_features[node]
        )
        simd.store_vector(
            neighbour_features,
            node,
            extract_neighbour_features(row_group.neighbour_ranges[row_index], sample, prediction),
        )


@jit_helper
def predict_from_neighbours(
    range_image: RangeImage,
    row_group: RowGroup,
    row_index: int,
    sample: int,
    is_row_start: bool,
    scratch: IntraScratch,
) -> tuple[int, int, int]:
    """Load a node's neighbours into `scratch`, and its row's statistics if `is_row_start`.

    Return the interpolation weight, azimuth span and intra prediction, as in `NodePrediction`.
    """
    prefix_sums, neighbour_bins = scratch
    lines = row_group.neighbour_ranges[row_index]
    azimuths = row_group.azimuths[row_index]
    if is_row_start:
        _accumulate_row_statistics(lines[:, _CURRENT_LINE], prefix_sums)
    simd.store_vector(
        neighbour_bins, 0, simd.gather_lanes(lines, LINE_COUNT * sample, NEIGHBOUR_OFFSETS)
    )
    left_span = abs(azimuths[sample] - azimuths[sample - 1])
    azimuth_span = abs(azimuths[sample + 1] - azimuths[sample - 1])
    interpolation_weight = (
        min((32 * left_span + azimuth_span) // (2 * azimuth_span), 16) if azimuth_span else 8
    )
    return (
        interpolation_weight,
        azimuth_span,
        _predict_range(
            neighbour_bins,
            interpolation_weight,
            range_image.row_groups[row_group.row_indices[row_index]] >= 4,
        ),
    )


@jit_helper
def extract_node_features(
    range_image: RangeImage,
    row_group: RowGroup,
    row_index: int,
    sample: int,
    node_prediction: NodePrediction,
    scratch: IntraScratch,
    node_features: np.ndarray,
) -> None:
    """Write one node's embedding indices to `node_features`, in the order of FEATURES["beam"]."""
    interpolation_weight, azimuth_span, prediction, candidate_mask = node_prediction
    prefix_sums, neighbour_bins = scratch
    row = row_group.row_indices[row_index]
    group = range_image.row_groups[row]
    left = neighbour_bins[0]
    right = neighbour_bins[1]
    predicted_bin = (prediction + 2) >> 2
    row_above = min(range_image.neighbour_rows[row, 0], len(range_image.elevations) - 1)
    elevation_step = abs(range_image.elevations[row_above] - range_image.elevations[row])
    curvature_sum = (
        prefix_sums[sample + STATISTICS_RADIUS, 0] - prefix_sums[sample - STATISTICS_RADIUS, 0]
    )
    smooth_count = (
        prefix_sums[sample + STATISTICS_RADIUS, 1] - prefix_sums[sample - STATISTICS_RADIUS, 1]
    )
    curvature = left + right - neighbour_bins[2] - neighbour_bins[3]
    features = (
        quantise_range_difference(min(left, right), 4 * (right - left)),
        quantise_range_difference(
            min(left, right, neighbour_bins[2], neighbour_bins[3]), curvature
        ),
        quantise_range_difference(neighbour_bins[6], 4 * (neighbour_bins[6] - predicted_bin)),
        quantise_range_difference(neighbour_bins[9], 4 * (neighbour_bins[9] - predicted_bin)),
        4 * interpolation_weight + (prediction + 2 & 3),
        ROW_GROUP_COUNT * row_group.level + group,
        4 * candidate_mask + 2 * (left > 0) + (right > 0),
        min(quantise_log_magnitude(predicted_bin), 31),
        min(quantise_log_magnitude(predicted_bin * azimuth_span >> (ANGLE_BITS - 4)), 27),
        min(quantise_log_magnitude(predicted_bin * elevation_step >> (ANGLE_BITS - 2)), 23),
        min(max((range_image.elevations[row] >> (ANGLE_BITS - 5)) + 24, 0), 39),
        min(max(range_image.cell_size + 18, 0), 17),
        min(8 * curvature_sum // smooth_count, 31) if smooth_count > 3 else 32,
        smooth_count,
        prefix_sums[sample + STATISTICS_RADIUS, 2] - prefix_sums[sample - STATISTICS_RADIUS, 2],
    )
    for feature_index in range(len(_NODE_TABLE_OFFSETS)):
        node_features[feature_index] = _NODE_TABLE_OFFSETS[feature_index] + to_int64(
            features[feature_index]
        )


@jit_helper
def _saturate_to_int16(values: Any) -> Any:
    """Clamp the vector `values` to ±2¹⁴ as int16, which doubles the lanes per register."""
    return simd.narrow_to_int16(min(max(values, -(1 << 14)), 1 << 14))


@jit_helper
def quantise_signed_vector(
    validity: Any, values: Any, thresholds: tuple[int, ...], fallback: Any
) -> Any:
    """Quantise the vector `values` as `create_signed_quantiser(thresholds)` does.

    Lanes where `validity` is not positive take `fallback`.
    """
    values = _saturate_to_int16(values)
    validity = _saturate_to_int16(validity)
    fallback = _saturate_to_int16(fallback)
    magnitude = simd.count_thresholds(max(values, values * -1), thresholds)
    quantised = magnitude * min(max(values, -1), 1) + len(thresholds)
    return (quantised - fallback) * min(max(validity, 0), 1) + fallback


@jit_helper
def _quantise_coarse_difference(range_bins: Any, other_bins: Any) -> Any:
    """Quantise `range_bins - other_bins` per lane; the last index if either has no range."""
    return quantise_signed_vector(
        min(range_bins, other_bins),
        range_bins - other_bins,
        _COARSE_THRESHOLDS,
        simd.broadcast_scalar(NEIGHBOUR_COUNT, COARSE_BIN_COUNT - 1),
    )


@jit_helper
def extract_neighbour_features(lines: np.ndarray, sample: int, prediction: int) -> Any:
    """Return the 4 embedding indices of each neighbour of `sample`, as one int16 vector.

    `lines` is (samples, LINE_COUNT) range bins, and `prediction` is in quarter bins.
    """
    neighbour_bins = simd.gather_lanes(lines, LINE_COUNT * sample, NEIGHBOUR_OFFSETS)
    previous_bins = simd.gather_lanes(lines, LINE_COUNT * sample, _PREVIOUS_OFFSETS)
    next_bins = simd.gather_lanes(lines, LINE_COUNT * sample, _NEXT_OFFSETS)
    row_bins = lines[:, _CURRENT_LINE]
    left = simd.broadcast_scalar(NEIGHBOUR_COUNT, row_bins[sample - 1])
    right = simd.broadcast_scalar(NEIGHBOUR_COUNT, row_bins[sample + 1])
    min_bins = min(neighbour_bins, min(previous_bins, next_bins))
    difference = quantise_signed_vector(
        neighbour_bins,
        neighbour_bins * 4 - prediction,
        FINE_THRESHOLDS,
        neighbour_bins + (FINE_BIN_COUNT - 1),
    )
    curvature = quantise_signed_vector(
        min_bins,
        (neighbour_bins * 2 - previous_bins - next_bins) * 2,
        FINE_THRESHOLDS,
        min_bins + (FINE_BIN_COUNT - 1),
    )
    slopes = _quantise_coarse_difference(
        neighbour_bins, previous_bins
    ) * COARSE_BIN_COUNT + _quantise_coarse_difference(neighbour_bins, next_bins)
    side_differences = _quantise_coarse_difference(
        neighbour_bins, left
    ) * COARSE_BIN_COUNT + _quantise_coarse_difference(neighbour_bins, right)
    features = simd.interleave_lanes(
        simd.interleave_lanes(difference, slopes),
        simd.interleave_lanes(curvature, side_differences),
    )
    return features + simd.load_vector(_NEIGHBOUR_BASE_INDICES, 0, _NEIGHBOUR_LANE_COUNT)
