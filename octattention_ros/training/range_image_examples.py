"""Training examples of the range image networks, from the codec's own feature extraction."""

import numpy as np

from octattention_ros import simulate
from octattention_ros.codec.entropy.adaptive_models import create_probability_table
from octattention_ros.codec.entropy.range_coder import create_range_encoder
from octattention_ros.codec.format1.range_binarisation import binarise_ranges
from octattention_ros.codec.format1.range_coding import (
    SKIP_FLAG_CONTEXT_COUNT,
    code_skip_flags,
    extract_range_features,
    list_row_groups,
)
from octattention_ros.codec.format1.range_intra_contexts import gather_row_group, sample_to_column
from octattention_ros.codec.motion_compensation import quantise_pose
from octattention_ros.codec.range_image.image import (
    COLUMN_LEVEL_COUNT,
    MAX_RANGE_BIN,
    RangeImage,
    assign_row_parities,
    create_range_image,
)
from octattention_ros.codec.range_image.inter_prediction import (
    TEMPORAL_MEAN,
    RangeInterPrediction,
    compute_inter_prediction,
)
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.training.augmentation import (
    AugmentationConfig,
    augment_calibrated_ranges,
    augment_sweep_sequence,
    schedule_sweep_errors,
)
from octattention_ros.training.calibration_cache import calibrate_cloud, calibrate_file
from octattention_ros.training.context_examples import Examples
from octattention_ros.training.sources import TrainingDataset
from octattention_ros.training.sweep_sequences import (
    create_reference_range_image,
    sample_sweep_sequence,
)

_MAX_DECISIONS_PER_RAY = 24


def sample_range_intra_examples(
    dataset: TrainingDataset,
    augmentation: AugmentationConfig,
    node_count: int,
    rng: np.random.Generator,
) -> list[Examples]:
    """Sample about `node_count` examples from a cloud of `dataset`.

    Return an empty list if no spinning sensor model fits that cloud.
    """
    path = dataset.sample_path(rng)
    calibrated_ranges = (
        calibrate_file(path) if path else calibrate_cloud(simulate.generate_random_cloud(rng))
    )
    if not calibrated_ranges:
        return []
    if augmentation.use_augmentation:
        calibrated_ranges = augment_calibrated_ranges(calibrated_ranges, rng)
    sensor_model, ranges = calibrated_ranges
    range_step = 2 * augmentation.sample_max_error(rng)
    range_bins = np.nan_to_num(ranges / range_step + rng.random())
    range_bins = range_bins.clip(0, MAX_RANGE_BIN).astype(np.int32)
    parities = assign_row_parities(has_return := range_bins > 0)
    range_image = create_range_image(sensor_model, range_step, parities, range_bins * has_return)
    sample_fraction = node_count / (np.count_nonzero(range_bins) + 1)
    return extract_range_image_examples(range_image, None, sample_fraction, rng)


def sample_range_inter_examples(
    dataset: TrainingDataset,
    augmentation: AugmentationConfig,
    node_count: int,
    rng: np.random.Generator,
) -> list[Examples]:
    """Sample about `node_count` inter-coded examples from a sweep sequence of `dataset`."""
    sweeps = sample_sweep_sequence(dataset, True, augmentation.use_augmentation, rng)
    if augmentation.use_augmentation:
        sweeps = augment_sweep_sequence(sweeps, rng)
    chunks, reference = [], None
    for sweep, max_error, sample_count in schedule_sweep_errors(
        sweeps, augmentation, node_count, rng
    ):
        assert sweep.calibrated_ranges
        current = create_reference_range_image(sweep.calibrated_ranges, 2 * max_error)
        if reference:
            prediction = compute_inter_prediction(
                reference, quantise_pose(sweep.motion), current.calibrated_image, ThreadPool(1)
            )
            current = current._replace(temporal_mean=prediction[TEMPORAL_MEAN])
            if sample_count:
                sample_fraction = sample_count / (current.cells.shape[1] + 1)
                range_image = current.calibrated_image.range_image
                chunks += extract_range_image_examples(
                    range_image, prediction, sample_fraction, rng
                )
        reference = current
    return chunks


def extract_range_image_examples(
    range_image: RangeImage,
    prediction: RangeInterPrediction,
    sample_fraction: float,
    rng: np.random.Generator,
) -> list[Examples]:
    """Sample `sample_fraction` of the nodes of `range_image` that skip flags do not code.

    Return one chunk for each row group of each level. `prediction` is None for intra coding.
    """
    coder = create_range_encoder(range_image.ranges.size)
    skip_probabilities = create_probability_table(SKIP_FLAG_CONTEXT_COUNT)
    chunks = []
    for level in range(COLUMN_LEVEL_COUNT):
        for row_indices in list_row_groups(range_image):
            row_group, nodes = gather_row_group(range_image, level, row_indices)
            unskipped_count = code_skip_flags(
                coder, skip_probabilities, range_image.ranges, prediction, row_group, nodes
            )
            nodes = nodes[:unskipped_count]
            nodes = nodes[rng.random(len(nodes)) < sample_fraction]
            node_features, neighbour_features, range_candidates = extract_range_features(
                range_image, prediction, row_group, nodes
            )
            columns = sample_to_column.py_func(level, nodes[:, 1])
            range_bins = range_image.ranges[row_indices[nodes[:, 0]], columns]
            decisions = binarise_ranges(
                range_candidates, nodes[:, 2] != 0, range_bins, _MAX_DECISIONS_PER_RAY
            )
            chunks.append(Examples(node_features, neighbour_features, decisions))
    return chunks
