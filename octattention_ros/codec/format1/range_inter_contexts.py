"""Inter context features of a range image node: the intra features and the inter predictions.

Inter predictions have systematic errors, from the pose and from per-laser range bias, so the
context includes the prediction residual of each decoded neighbour. Predictions and residuals are in
quarter bins.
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
from octattention_ros.codec.format1.range_intra_contexts import (
    FINE_THRESHOLDS,
    LINE_COUNT,
    NEIGHBOUR_CLASSES,
    NEIGHBOUR_OFFSETS,
    PREFIX_SUM_COUNT,
    ROW_PADDING,
    STATISTICS_RADIUS,
    IntraScratch,
    NodePrediction,
    RangeFeatureBuffers,
    RowGroup,
    extract_neighbour_features,
    extract_node_features,
    predict_from_neighbours,
    quantise_range_difference,
    quantise_signed_vector,
    sample_to_column,
    set_range_candidates,
)
from octattention_ros.codec.range_image.image import (
    COLUMN_LEVEL_COUNT,
    MAX_RANGE_BIN,
    UNKNOWN_RANGE,
    RangeImage,
)
from octattention_ros.codec.range_image.inter_prediction import (
    COLOCATED,
    MOTION_COMPENSATED,
    PREVIOUS_MEAN,
    RING_PROXIMITY,
    SECOND_CANDIDATE,
    TEMPORAL_MEAN,
)
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.models.architecture import (
    COARSE_BIN_COUNT,
    FEATURES,
    FINE_BIN_COUNT,
    NEIGHBOUR_COUNT,
    compute_table_offsets,
)

_NODE_TABLE_OFFSETS = compute_table_offsets(FEATURES["beam_inter"].node.values())
_NEIGHBOUR_TABLE_OFFSETS = compute_table_offsets(FEATURES["beam_inter"].neighbour.values())
_INTRA_FEATURE_COUNT = len(FEATURES["beam"].node)
_INTER_BASE_INDICES = np.add.outer(
    FINE_BIN_COUNT * np.array(NEIGHBOUR_CLASSES), _NEIGHBOUR_TABLE_OFFSETS[-2:]
).astype(np.int16)
_INTER_LANE_COUNT = _INTER_BASE_INDICES.size
_RESIDUAL_QUANTISER = create_signed_quantiser([2, 5, 9, 16, 40, 120])
# Residuals are clamped to this. The two values above it mark a sample that has no residual.
_MAX_RESIDUAL = 1 << 14
_NO_PREDICTION, _NO_RANGE = 1 << 15, (1 << 15) + 1
_SURFACE_THRESHOLD = 48  # residuals that differ by more belong to different surfaces
_MAX_EXPECTED_ERROR = 1 << 26
# Columns of the prefix sums: four statistics for each of the layers MOTION_COMPENSATED and
# TEMPORAL_MEAN, then the count of samples whose return flag differs from the co-located one.
_SAMPLE_COUNT, _MAGNITUDE, _VARIATION, _BIAS, _STATISTIC_COUNT = range(5)
_RETURN_MISMATCHES = 2 * _STATISTIC_COUNT
RETURN_CONTEXT_COUNT = 4


class _InterScratch(NamedTuple):
    """Work arrays for the current row."""

    residuals: np.ndarray  # (2 layers, samples, LINE_COUNT) int32
    prefix_sums: np.ndarray  # (samples, _RETURN_MISMATCHES + 1) int32


@jit_helper
def _compute_row_residuals(
    range_image: RangeImage,
    inter_prediction: np.ndarray,
    row_group: RowGroup,
    row_index: int,
    scratch: _InterScratch,
) -> None:
    """Fill `scratch.residuals` with decoded minus predicted range, on each line of a row."""
    row = row_group.row_indices[row_index]
    lines = row_group.neighbour_ranges[row_index]
    shift = COLUMN_LEVEL_COUNT - 1 - row_group.level
    for layer in (MOTION_COMPENSATED, TEMPORAL_MEAN):
        residuals = scratch.residuals[layer]
        for line in range(LINE_COUNT):
            source = inter_prediction[
                layer, range_image.neighbour_rows[row, line - 1] if line else row
            ]
            for sample in range(len(lines) - 2 * ROW_PADDING):
                residuals[np.uint64(ROW_PADDING + sample), line] = source[
                    np.uint64(sample << shift)
                ]
        for index in range(LINE_COUNT * len(lines)):  # a flat loop vectorises
            range_bin, predicted_range = lines.flat[index], residuals.flat[index]
            residual = min(max(4 * range_bin - predicted_range, -_MAX_RESIDUAL), _MAX_RESIDUAL)
            residuals.flat[index] = (
                (residual if predicted_range else _NO_PREDICTION) if range_bin > 0 else _NO_RANGE
            )


@jit_helper
def _accumulate_residual_statistics(
    inter_prediction: np.ndarray, row_group: RowGroup, row_index: int, scratch: _InterScratch
) -> None:
    """Fill `scratch.prefix_sums` from `scratch.residuals`, over the even samples of a row."""
    residuals, prefix_sums = scratch
    lines = row_group.neighbour_ranges[row_index]
    colocated = inter_prediction[COLOCATED, row_group.row_indices[row_index]]
    for layer in (MOTION_COMPENSATED, TEMPORAL_MEAN):
        layer_residuals, sample_count, magnitude, variation, bias = residuals[layer], 0, 0, 0, 0
        for sample in range(np.uint64(2), np.uint64(len(lines) - 2), np.uint64(2)):
            residual = layer_residuals[sample, 0]
            previous_residual = layer_residuals[sample - np.uint64(2), 0]
            is_valid = max(residual, previous_residual) < _NO_PREDICTION
            sample_count = sample_count + is_valid
            bias = bias + min(max(residual, -8), 8) * is_valid
            magnitude += quantise_log_magnitude(min(abs(residual), 255)) * is_valid
            variation += (
                quantise_log_magnitude(min(abs(residual - previous_residual), 255)) * is_valid
            )
            for statistic, value in enumerate((sample_count, magnitude, variation, bias)):
                prefix_sums[sample, np.uint8(_STATISTIC_COUNT * layer + statistic)] = value
    for sample in range(2, len(lines) - 2, 2):
        value = lines[sample, 0]
        has_colocated_return = (
            value != UNKNOWN_RANGE and colocated[sample_to_column(row_group.level, sample)] > 0
        )
        prefix_sums[sample, _RETURN_MISMATCHES] = prefix_sums[sample - 2, _RETURN_MISMATCHES] + (
            has_colocated_return != (value > 0)
        )


@jit_helper
def _sum_window(prefix_sums: np.ndarray, sample: int, statistic: int) -> int:
    """Return the sum of `statistic` over STATISTICS_RADIUS samples on each side of `sample`."""
    return (
        prefix_sums[np.uint32(sample + STATISTICS_RADIUS) & ~1, statistic]
        - prefix_sums[np.uint32(sample - STATISTICS_RADIUS) & ~1, statistic]
    )


@jit_helper
def _correct_prediction(
    predicted_range: int, residuals: np.ndarray, sample: int, interpolation_weight: int
) -> tuple[int, int]:
    """Correct `predicted_range` by the `residuals` to the left and right of `sample`.

    Return the corrected prediction, or 0 if there is none, and its expected error.
    """
    left, right = to_int64(residuals[sample - 1, 0]), to_int64(residuals[sample + 1, 0])
    smaller_residual = left if abs(left) < abs(right) else right
    if predicted_range == 0:
        return 0, _MAX_EXPECTED_ERROR
    if max(left, right) < _NO_PREDICTION and abs(left - right) <= _SURFACE_THRESHOLD:
        correction = (left * (16 - interpolation_weight) + right * interpolation_weight + 8) >> 4
        return min(max(predicted_range + correction, 4), 4 * MAX_RANGE_BIN), abs(left - right) + (
            abs(correction) >> 2
        )
    if abs(smaller_residual) <= _SURFACE_THRESHOLD:
        return min(max(predicted_range + smaller_residual, 4), 4 * MAX_RANGE_BIN), 8 + abs(
            smaller_residual
        )
    return max(predicted_range, 4), _SURFACE_THRESHOLD + abs(
        smaller_residual
    ) if smaller_residual < _NO_PREDICTION else _SURFACE_THRESHOLD


@jit_helper
def _quantise_residual_pair(first_residual: int, second_residual: int) -> int:
    """Return the joint index of two quantised residuals. An absent one takes the last bin."""
    first_index = apply_quantiser(_RESIDUAL_QUANTISER, first_residual) + (
        first_residual >= _NO_PREDICTION
    )
    return (
        COARSE_BIN_COUNT * first_index
        + apply_quantiser(_RESIDUAL_QUANTISER, second_residual)
        + (second_residual >= _NO_PREDICTION)
    )


@jit_helper
def _find_nearest_candidate(candidates: np.ndarray, predicted_range: int) -> tuple[int, int]:
    """Return the index of the candidate nearest to `predicted_range`, and the quantised offset.

    The index is CANDIDATE_COUNT if `predicted_range` is 0.
    """
    min_key = 8 * abs(predicted_range - 4 * candidates[0])  # the low 3 bits hold the index
    for candidate_index in range(1, CANDIDATE_COUNT):
        min_key = min(
            min_key,
            8 * abs(predicted_range - 4 * candidates[candidate_index])
            + candidate_index
            + ((candidates[candidate_index] <= 0) << 40),
        )
    return min_key & 7 if predicted_range else CANDIDATE_COUNT, quantise_range_difference(
        predicted_range, predicted_range - 4 * candidates[min_key & 7]
    )


@jit_helper
def _quantise_corrected_predictions(
    residuals: np.ndarray, sample: int, prediction_offset: int
) -> Any:
    """Return for each neighbour the quantised sum of its residual and `prediction_offset`.

    That is the node's offset from its first candidate if it has the neighbour's residual.
    """
    residual = simd.gather_lanes(residuals, LINE_COUNT * sample, NEIGHBOUR_OFFSETS)
    validity = simd.broadcast_scalar(NEIGHBOUR_COUNT, _NO_PREDICTION) - residual
    return quantise_signed_vector(
        validity, residual + prediction_offset, FINE_THRESHOLDS, validity + (FINE_BIN_COUNT - 1)
    )


@jit_kernel
def extract_range_inter_features(
    range_image: RangeImage, inter_prediction: np.ndarray, row_group: RowGroup, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays of `RangeFeatureBuffers` for the (n, 3) `nodes` of `row_group`.

    `inter_prediction` is from `compute_inter_prediction`.
    """
    node_features = np.empty((len(nodes), len(_NODE_TABLE_OFFSETS)), np.uint16)
    neighbour_features = np.empty(
        (len(nodes), NEIGHBOUR_COUNT, len(_NEIGHBOUR_TABLE_OFFSETS)), np.uint16
    )
    candidates = np.empty((len(nodes), CANDIDATE_COUNT), np.int32)
    sample_count = row_group.neighbour_ranges.shape[1]
    intra_scratch = IntraScratch(
        np.zeros((sample_count, PREFIX_SUM_COUNT), np.int32), np.empty(NEIGHBOUR_COUNT, np.int32)
    )
    scratch = _InterScratch(
        np.empty((2, sample_count, LINE_COUNT), np.int32),
        np.zeros((sample_count, _RETURN_MISMATCHES + 1), np.int32),
    )
    output = RangeFeatureBuffers(node_features, neighbour_features, candidates)
    _fill_inter_features(
        range_image, inter_prediction, row_group, nodes, output, intra_scratch, scratch
    )
    return node_features, neighbour_features, candidates


@jit_helper
def _fill_inter_features(
    range_image: RangeImage,
    inter_prediction: np.ndarray,
    row_group: RowGroup,
    nodes: np.ndarray,
    output: RangeFeatureBuffers,
    intra_scratch: IntraScratch,
    scratch: _InterScratch,
) -> None:
    """Fill `output` for `nodes`, sorted by row, in the order of FEATURES["beam_inter"].

    `motion_*` names belong to the layer MOTION_COMPENSATED, and `mean_*` names to TEMPORAL_MEAN.
    """
    node_features, neighbour_features, candidates = output
    residuals, prefix_sums = scratch
    neighbour_bins = intra_scratch.neighbour_bins
    for node in range(len(nodes)):
        row_index, sample = np.uint32(nodes[node, 0]), nodes[node, 1]
        is_row_start = node == 0 or nodes[node - 1, 0] != row_index
        if is_row_start:
            _compute_row_residuals(range_image, inter_prediction, row_group, row_index, scratch)
            _accumulate_residual_statistics(inter_prediction, row_group, row_index, scratch)
        interpolation_weight, azimuth_span, intra_prediction = predict_from_neighbours(
            range_image, row_group, row_index, sample, is_row_start, intra_scratch
        )
        row_predictions = inter_prediction[:, np.uint32(row_group.row_indices[row_index])]
        column = np.uint32(sample_to_column(row_group.level, sample))
        motion_range = to_int64(row_predictions[MOTION_COMPENSATED, column])
        mean_range = to_int64(row_predictions[TEMPORAL_MEAN, column])
        motion_corrected, motion_error = _correct_prediction(
            motion_range, residuals[MOTION_COMPENSATED], sample, interpolation_weight
        )
        mean_corrected, mean_error = _correct_prediction(
            mean_range, residuals[TEMPORAL_MEAN], sample, interpolation_weight
        )
        motion_count = _sum_window(prefix_sums, sample, _SAMPLE_COUNT) + 1
        mean_count = _sum_window(prefix_sums, sample, _STATISTIC_COUNT + _SAMPLE_COUNT) + 1
        motion_variation = (4 * _sum_window(prefix_sums, sample, _VARIATION) + 32) // motion_count
        mean_variation = (
            4 * _sum_window(prefix_sums, sample, _STATISTIC_COUNT + _VARIATION) + 32
        ) // mean_count
        mean_magnitude = (
            4 * _sum_window(prefix_sums, sample, _STATISTIC_COUNT + _MAGNITUDE) + 32
        ) // mean_count

        # For a stationary sensor the neighbours' residuals are noise, so no correction is applied.
        is_stationary = mean_magnitude < mean_variation and mean_magnitude < 24
        if is_stationary and mean_range:
            mean_corrected, mean_error = max(mean_range, 4), mean_magnitude >> 2
        uses_mean = mean_error + mean_variation <= motion_error + motion_variation
        best_inter, second_inter = (
            (mean_corrected, motion_corrected) if uses_mean else (motion_corrected, mean_corrected)
        )
        expected_error = mean_error if uses_mean else motion_error
        lacks_neighbours = max(neighbour_bins[0], neighbour_bins[1]) <= 0
        uses_inter = best_inter > 0 and (
            lacks_neighbours or abs(best_inter - intra_prediction) > expected_error + 2
        )
        prediction, alternative = (
            (best_inter, intra_prediction) if uses_inter else (intra_prediction, best_inter)
        )
        if abs(second_inter - prediction) <= 4 * MIN_CANDIDATE_SEPARATION or not second_inter:
            second_inter = to_int64(row_predictions[SECOND_CANDIDATE, column])
        extra_candidates = (alternative + 2) >> 2, (second_inter + 2) >> 2
        candidate_mask = set_range_candidates(
            candidates[node], prediction, neighbour_bins, extra_candidates
        )
        node_prediction = NodePrediction(
            interpolation_weight, azimuth_span, prediction, candidate_mask
        )
        extract_node_features(
            range_image,
            row_group,
            row_index,
            sample,
            node_prediction,
            intra_scratch,
            node_features[node],
        )

        base_range = 4 * candidates[node, 0]
        colocated = row_predictions[COLOCATED, column]
        previous_mean = row_predictions[PREVIOUS_MEAN, column]
        motion_candidate, motion_offset = _find_nearest_candidate(
            candidates[node], motion_corrected
        )
        mean_candidate, mean_offset = _find_nearest_candidate(candidates[node], mean_corrected)
        left_column = max(to_int64(column) - 1, 0)
        right_column = min(column + 1, row_predictions.shape[1] - 1)
        layer, centre_range = (
            (TEMPORAL_MEAN, mean_range) if uses_mean else (MOTION_COMPENSATED, motion_range)
        )
        left_range = row_predictions[layer, np.uint32(left_column)]
        right_range = row_predictions[layer, np.uint32(right_column)]
        bias = 4 * _sum_window(prefix_sums, sample, _BIAS) // motion_count
        features = (
            quantise_range_difference(1, intra_prediction - base_range),
            quantise_range_difference(motion_range, motion_range + (bias + 2 >> 2) - base_range),
            quantise_range_difference(mean_range, mean_range - base_range),
            quantise_range_difference(colocated, colocated - base_range),
            quantise_range_difference(previous_mean, previous_mean - base_range),
            quantise_range_difference(
                row_predictions[SECOND_CANDIDATE, column],
                row_predictions[SECOND_CANDIDATE, column] - base_range,
            ),
            motion_offset,
            mean_offset,
            quantise_range_difference(
                min(left_range, right_range), ((left_range + right_range) >> 1) - base_range
            ),
            (CANDIDATE_COUNT + 1) * motion_candidate + mean_candidate,
            _quantise_residual_pair(
                residuals[MOTION_COMPENSATED, sample - 1, 0],
                residuals[MOTION_COMPENSATED, sample + 1, 0],
            ),
            _quantise_residual_pair(
                residuals[TEMPORAL_MEAN, sample - 1, 0], residuals[TEMPORAL_MEAN, sample + 1, 0]
            ),
            _quantise_residual_pair(
                left_range - centre_range if left_range else _NO_PREDICTION,
                right_range - centre_range if right_range else _NO_PREDICTION,
            ),
            min(motion_variation >> 1, 31),
            min(mean_variation >> 1, 31),
            min(mean_magnitude >> 1, 31),
            16 * (2 * (colocated > 0) + (previous_mean > 0))
            + min(_sum_window(prefix_sums, sample, _RETURN_MISMATCHES), 15),
            16 * (2 * uses_inter + uses_mean) + min(quantise_log_magnitude(expected_error), 15),
            to_int64(row_predictions[RING_PROXIMITY, column]),
        )
        for feature_index in range(len(features)):
            node_features[node, _INTRA_FEATURE_COUNT + feature_index] = (
                _NODE_TABLE_OFFSETS[_INTRA_FEATURE_COUNT + feature_index] + features[feature_index]
            )

        inter_features = simd.interleave_lanes(
            _quantise_corrected_predictions(
                residuals[MOTION_COMPENSATED],
                sample,
                motion_range - base_range if motion_range else 0,
            ),
            _quantise_corrected_predictions(
                residuals[TEMPORAL_MEAN], sample, mean_range - base_range if mean_range else 0
            ),
        )
        intra_features = extract_neighbour_features(
            row_group.neighbour_ranges[row_index], sample, prediction
        )
        inter_features = inter_features + simd.load_vector(
            _INTER_BASE_INDICES, 0, _INTER_LANE_COUNT
        )
        simd.store_vector(
            neighbour_features,
            node,
            simd.concatenate_columns(intra_features, inter_features, NEIGHBOUR_COUNT),
        )


@jit_helper
def compute_return_context(inter_prediction: np.ndarray, row: int, column: int) -> int:
    """Return a context below RETURN_CONTEXT_COUNT: which predictions of a cell have a return."""
    has_other_prediction = (
        inter_prediction[MOTION_COMPENSATED, row, column]
        | inter_prediction[PREVIOUS_MEAN, row, column]
    ) > 0
    return 2 * (inter_prediction[COLOCATED, row, column] > 0) + has_other_prediction
