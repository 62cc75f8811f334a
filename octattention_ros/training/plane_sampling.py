"""Samples augmented planes from the training clouds, as the codec would present them."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octattention_ros import simulate
from octattention_ros.cloud import compute_valid_mask, extract_coordinates, get_field_names
from octattention_ros.codec.attributes.channels import split_channels
from octattention_ros.codec.attributes.grids import (
    create_range_image_grid,
    create_sequence_grid,
    shift_rows,
)
from octattention_ros.codec.encoder.attribute_quantisation import apply_palette, quantise_channel
from octattention_ros.codec.encoder.range_image_quantisation import compute_cell_ranges
from octattention_ros.codec.motion_compensation import quantise_pose
from octattention_ros.codec.planes.attribute_coding import compute_default_value
from octattention_ros.codec.planes.bin_edges import expand_edge_codes, select_edge_codes
from octattention_ros.codec.planes.layout import lay_out_range_image
from octattention_ros.codec.planes.range_coding import bind_range_planes
from octattention_ros.codec.range_image.image import (
    TOP_STRIDE,
    RangeImage,
    assign_row_parities,
    create_range_image,
)
from octattention_ros.codec.range_image.inter_prediction import (
    TEMPORAL_MEAN,
    compute_inter_prediction,
    project_colocated,
)
from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.plane_features import MAX_VALUE
from octattention_ros.models.plane_slice import PlaneSlice
from octattention_ros.sensors.spinning.estimator import (
    FIT_TOLERANCE,
    estimate_scan_period,
    fit_sensor_model,
)
from octattention_ros.settings import EncoderSettings
from octattention_ros.simulate import cameras
from octattention_ros.training import sweep_sequences
from octattention_ros.training.augmentation import (
    AugmentationConfig,
    augment_calibrated_ranges,
    augment_sweep_sequence,
    schedule_sweep_errors,
)
from octattention_ros.training.calibration_cache import calibrate_cloud, calibrate_file
from octattention_ros.training.sensor_partitions import build_file_partition, build_sensor_partition
from octattention_ros.training.sources import CLOUD_CACHE_SIZE, TrainingDataset, read_training_cloud

_CAMERA_FRACTION = 0.2  # of simulated clouds
_MEASURED_FIELD = re.compile(
    "intens|reflect|remission|ambient|signal|near_ir|noise|rgb|^(red|green|blue|i|column3)$", re.I
)


class _AttributeImages(NamedTuple):
    """A cloud's measured channels. Images are (rows, columns), with -1 for an empty cell."""

    sensor_model: SpinningSensorModel | None
    ranges: np.ndarray  # metres; without a sensor model, one for each point, as are the channels
    channels: list[np.ndarray]
    scan_period: int = 1


@functools.lru_cache(2 * CLOUD_CACHE_SIZE)
def _load_attribute_images(path: Path) -> _AttributeImages | None:
    points, channels = read_training_cloud(path), []
    for name in filter(_MEASURED_FIELD.search, get_field_names(points.dtype)):
        values = points.reshape(-1)[name]
        for channel in split_channels(values, name.startswith("rgb")):
            if quantised := quantise_channel(channel, 0.0):
                numbers = apply_palette(quantised).quantised_values
                if 2 < numbers.max() <= MAX_VALUE:
                    channels.append(numbers.astype(np.int32))
    if not channels:
        return None
    is_valid = compute_valid_mask(xyz := extract_coordinates(points))
    is_spinning = calibrate_file(path) or not build_file_partition(path, EncoderSettings.max_error)
    if is_spinning and (fit := fit_sensor_model(points, xyz, is_valid, FIT_TOLERANCE, None)):
        images = [np.append(channel, np.int32(-1))[fit.grid.point_indices] for channel in channels]
        return _AttributeImages(
            fit.sensor_model, compute_cell_ranges(fit, xyz).astype("f4"), images
        )
    is_organised = points.ndim == 2 and len(points) > 1
    period = points.shape[1] if is_organised else estimate_scan_period(xyz, is_valid)
    distances = np.where(is_valid, np.linalg.norm(xyz, axis=0), 0).astype("f4")
    return _AttributeImages(None, distances, channels, period)


def has_attributes(dataset: TrainingDataset) -> bool:
    """Return whether the first cloud of any sequence has a channel for the attribute networks."""
    has_recordings = dataset.simulated_fraction < 1
    return has_recordings and any(_load_attribute_images(paths[0]) for paths in dataset.sequences)


def _quantise_ranges(
    sensor_model: SpinningSensorModel, ranges: np.ndarray, max_error: float, offset: float
) -> RangeImage:
    bins = np.nan_to_num(ranges / (2 * max_error) + offset).clip(0, MAX_VALUE).astype(np.int32)
    parities = assign_row_parities(has_return := bins > 0)
    return create_range_image(sensor_model, 2 * max_error, parities, bins * has_return)


def _simulate_cloud(rng: np.random.Generator) -> np.ndarray:
    if rng.random() >= _CAMERA_FRACTION:
        return simulate.generate_random_cloud(rng)
    if rng.random() < 0.25:
        return cameras.simulate_elevation_grid(rng)
    return cameras.simulate_depth_cloud(cameras.generate_random_camera(rng), rng)


def sample_range_slices(
    dataset: TrainingDataset, augmentation: AugmentationConfig, rng: np.random.Generator
) -> list[PlaneSlice]:
    """Return the slices of one range image; none if the sampled cloud has no sensor model."""
    path, max_error = dataset.sample_path(rng), augmentation.sample_max_error(rng)
    points = read_training_cloud(path) if path else _simulate_cloud(rng)
    if not (calibrated := calibrate_file(path) if path else calibrate_cloud(points)):
        partition = (
            build_file_partition(path, max_error)
            if path
            else build_sensor_partition(points, max_error)
        )
        return bind_range_planes(partition.range_image, None) if partition else []
    if augmentation.use_augmentation:
        calibrated = augment_calibrated_ranges(calibrated, rng)
    range_image = _quantise_ranges(*calibrated, max_error, rng.random())
    return bind_range_planes(range_image, None)


def sample_inter_range_slices(
    dataset: TrainingDataset, augmentation: AugmentationConfig, rng: np.random.Generator
) -> list[PlaneSlice]:
    """Return the slices of the inter frames of one short sequence."""
    sweeps = sweep_sequences.sample_sweep_sequence(
        dataset, True, augmentation.use_augmentation, rng
    )
    sweeps = augment_sweep_sequence(sweeps, rng) if augmentation.use_augmentation else sweeps
    slices, reference = [], None
    for sweep, max_error, is_target in schedule_sweep_errors(
        sweeps, augmentation, len(sweeps), rng
    ):
        assert sweep.calibrated_ranges
        current = sweep_sequences.create_reference_range_image(
            sweep.calibrated_ranges, 2 * max_error
        )
        if reference:
            pose, image = quantise_pose(sweep.motion), current.calibrated_image
            prediction = compute_inter_prediction(reference, pose, image, ThreadPool(1))
            current = current._replace(temporal_mean=prediction[TEMPORAL_MEAN])
            slices += bind_range_planes(image.range_image, prediction) if is_target else []
        reference = current
    return slices


def _augment_channels(images: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Return one channel of successive sweeps, as one sensor of another make might report it."""
    max_value, exponent = max(images[0].max(), 1), rng.lognormal(-0.15, 0.25)
    gain = rng.lognormal(-0.4, 0.5) * max_value ** (1 - exponent)
    row_shape = len(images[0]), 1
    has_row_errors, has_noise, has_dropouts = rng.random(3) < (0.5, 0.4, 0.3)
    row_gains = rng.lognormal(0, rng.uniform(0, 0.25) * has_row_errors, row_shape)
    row_offsets = rng.normal(0, rng.uniform(0, 0.1) * has_row_errors, row_shape)
    row_noise = rng.uniform(0, 0.15) * rng.lognormal(0, 0.3, row_shape) * has_noise
    dropout_fraction, augmented = rng.uniform(0, 0.25) * has_dropouts, []
    for image in images:
        noise = rng.standard_normal((2, *image.shape), np.float32)
        values = gain * (image + rng.random(image.shape, np.float32) - 0.5).clip(0) ** exponent
        mean = values.mean()
        gains, offsets, deviations = (
            np.resize(rows, (len(image), 1)) for rows in (row_gains, row_offsets, row_noise)
        )
        values = values * gains + mean * (offsets + deviations * noise[0])
        if has_dropouts and (image > 0).any():
            threshold = np.quantile(values[image > 0][::16], dropout_fraction)
            values[values + 0.1 * mean * noise[1] < threshold] = 0
        augmented.append(np.where(image > 0, values.round().clip(0, MAX_VALUE), image).astype("i4"))
    return augmented


def sample_attribute_slices(
    dataset: TrainingDataset,
    augmentation: AugmentationConfig,
    rng: np.random.Generator,
    is_inter: bool = False,
) -> list[PlaneSlice]:
    """Return the slices of one channel of a recorded cloud; none if the sampled cloud has none."""
    if not (path := dataset.sample_path(rng)) or not (source := _load_attribute_images(path)):
        return []
    sources = [source]
    if is_inter:  # an adjacent file, which may or may not be an adjacent sweep
        paths = next(sequence for sequence in dataset.sequences if path in sequence)
        other_path = paths[(paths.index(path) + int(rng.choice([1, -1]))) % len(paths)]
        other = _load_attribute_images(other_path) if other_path != path else None
        if not (source.sensor_model and other and other.sensor_model):
            return []
        if len(other.channels) != len(source.channels):
            return []
        sources.append(other)
    index, is_augmented = int(rng.integers(len(source.channels))), augmentation.use_augmentation
    targets = [np.atleast_2d(each.channels[index]) for each in sources]
    if is_augmented and rng.random() < 0.5:
        targets = _augment_channels(targets, rng)
    reference = np.full_like(source.channels[0], -1)
    if index and rng.random() < 0.9:
        reference = source.channels[index - 1 if rng.random() < 0.8 else rng.integers(index)]

    if source.sensor_model:
        max_error, direction = (
            augmentation.sample_max_error(rng),
            rng.choice([1, -1]) if is_augmented else 1,
        )
        first_column = rng.integers(min(TOP_STRIDE, source.ranges.shape[1] // 4 + 1))

        def select_columns(values: np.ndarray) -> np.ndarray:
            return values[..., first_column:][..., ::direction]

        images, planes = [], []
        for each, target in zip(sources, targets, strict=True):
            assert each.sensor_model
            model = each.sensor_model._replace(azimuth=select_columns(each.sensor_model.azimuth))
            images.append(_quantise_ranges(model, select_columns(each.ranges), max_error, 0.5))
            planes.append(shift_rows(images[-1], select_columns(target)))
        planes[1:] = [project_colocated(images[0], images[1], planes[1])] if is_inter else []
        planes[1:1] = images[0].ranges, shift_rows(images[0], select_columns(reference))
        layout = lay_out_range_image(images[0])
    else:
        point_count = reference.size
        if partition := build_file_partition(path, augmentation.sample_max_error(rng)):
            cells = partition.range_image, partition.cell_point_indices
            grid = create_range_image_grid(*cells, point_count)
        else:
            grid = create_sequence_grid(np.arange(point_count), source.ranges, source.scan_period)
        target, reference = (
            grid.gather_plane(values.ravel().astype(np.int64)) for values in (targets[0], reference)
        )
        planes, layout = [target, grid.ranges, reference], grid.layout
    if is_augmented and rng.random() < 0.3:  # as if the driver removed the missing returns
        planes[0:3:2] = (np.where(planes[1] > 0, plane, np.int32(-1)) for plane in planes[0:3:2])
    max_value = max(int(planes[0].max()), 1)
    bin_edges = expand_edge_codes(select_edge_codes(planes[0], max_value), max_value)
    return layout.bind_planes(planes, compute_default_value(planes[0]), max_value, bin_edges)
