"""Random variation of training data: points, range images, sweep sequences and error bounds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from octattention_ros.codec.range_image.image import TOP_STRIDE
from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.simulate.objects import generate_voxelised_object
from octattention_ros.training.calibration_cache import CalibratedRanges
from octattention_ros.training.sweep_sequences import SequenceSweep


class AugmentationConfig(NamedTuple):
    """How training clouds are varied before their examples are extracted."""

    max_error: float = 0.02  # median of the sampled error bounds, in metres
    use_augmentation: bool = True  # whether to simulate other sensors and mountings
    object_fraction: float = 0.0  # of the octree's clouds that are voxelised objects

    def sample_max_error(self, rng: np.random.Generator) -> float:
        """Sample a log-normal error bound in metres, within a factor of 10 of `max_error`."""
        sigma = 0.7 if self.use_augmentation else 0.25
        return self.max_error * float(np.clip(rng.lognormal(0, sigma), 0.1, 10))


class ScheduledSweep(NamedTuple):
    """A sweep of a sequence, with the parameters of its example extraction."""

    sweep: SequenceSweep
    max_error: float  # metres
    node_count: int  # examples to extract; 0 if the sweep is only a reference frame


def augment_points(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 3) `points` with random range noise, dropout, scale, rotation and translation."""
    if rng.random() < 0.25:
        ranges = np.linalg.norm(points, axis=1, keepdims=True)
        points = points * (1 + rng.normal(0, rng.uniform(0, 0.015), ranges.shape) / ranges)
    if rng.random() < 0.1 and len(points) > 1000:
        points = points[rng.random(len(points)) < rng.uniform(0.4, 1)]
    tilt = rng.normal(0, rng.choice([0, 0.02, 1.5], p=[0.75, 0.18, 0.07]), 2)
    yaw = rng.choice([rng.uniform(0, 2 * np.pi), rng.integers(4) * np.pi / 2], p=[0.7, 0.3])
    translation = rng.normal(0, rng.choice([0, 1, 100], p=[0.85, 0.1, 0.05]), 3)
    rotation = Rotation.from_euler("xyz", [*tilt, yaw])
    return rotation.apply(points * rng.uniform(0.8, 1.25)) + translation


def sample_object_variants(
    node_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the (n, 3) points and the error bound of up to 8 variants of one voxelised object.

    Generating an object is slow, and each rotation, crop and translation gives a different octree.
    """
    voxels = generate_voxelised_object(rng)
    for _ in range(min(max(3 * node_count // len(voxels), 1), 8)):
        variant = voxels[:, rng.permutation(3)] * rng.choice([-1, 1], 3)
        upper_bound = variant.max(axis=0) - rng.integers(4, size=3)
        lower_bound = variant.min(axis=0) + rng.integers(4, size=3)
        variant = variant[((variant < upper_bound) & (variant >= lower_bound)).all(axis=1)]
        if not len(variant):  # the crop can remove all of a thin object
            continue
        variant = variant - variant.min(axis=0) + rng.integers(1, 200, 3)
        step = rng.choice([1, 2, 4, 2.0 ** -rng.integers(4, 10)], p=[0.5, 0.1, 0.25, 0.15])
        yield variant * step, float(step / 4)


def _add_echoes(calibrated_ranges: CalibratedRanges, rng: np.random.Generator) -> CalibratedRanges:
    """Append a second return of each ray. As from a dual-return sensor, most repeat the first."""
    sensor_model, ranges = calibrated_ranges
    neighbours = np.fmax(np.roll(ranges, 1, 1), np.roll(ranges, -1, 1))
    is_split = (neighbours > 1.1 * ranges) & (rng.random(ranges.shape) < rng.uniform(-0.3, 0.6))
    echoes = np.where(is_split, neighbours, ranges if rng.random() < 0.7 else np.nan)
    rows = np.tile(np.arange(len(ranges)), 2)
    return CalibratedRanges(_select_rows(sensor_model, rows), np.vstack([ranges, echoes]))


def _select_rows(sensor_model: SpinningSensorModel, rows: np.ndarray) -> SpinningSensorModel:
    names = "elevation", "vertical_offset", "horizontal_offset", "azimuth_offset"
    return sensor_model._replace(**{name: getattr(sensor_model, name)[rows] for name in names})


def augment_calibrated_ranges(
    calibrated_ranges: CalibratedRanges, rng: np.random.Generator
) -> CalibratedRanges:
    """Return `calibrated_ranges` randomly subsampled, mirrored and scaled.

    Range noise, row biases, dropout and second returns are each added with some probability.
    """
    sensor_model, ranges = calibrated_ranges
    first_column = rng.integers(min(TOP_STRIDE, ranges.shape[1] // 4 + 1))
    columns = np.arange(first_column, ranges.shape[1], rng.choice([1, 2], p=[0.85, 0.15]))
    columns = columns[:: rng.choice([1, -1])]
    rows = np.argsort(sensor_model.elevation)[rng.integers(2) :: 2]
    rows = rows if len(rows) >= 16 and rng.random() < 0.2 else np.arange(len(ranges))
    ranges = ranges[rows][:, columns] * rng.uniform(0.8, 1.25)
    if rng.random() < 0.35:
        ranges += rng.normal(0, rng.uniform(0, 0.02, (len(rows), 1)) * rng.random(), ranges.shape)
    if rng.random() < 0.3:
        ranges += rng.normal(0, rng.uniform(0, 0.04), (len(rows), 1))
    if rng.random() < 0.1:
        ranges[rng.random(ranges.shape) < rng.uniform(0, 0.3) ** 2] = np.nan
    sensor_model = _select_rows(sensor_model, rows)._replace(azimuth=sensor_model.azimuth[columns])
    augmented = CalibratedRanges(sensor_model, ranges)
    return _add_echoes(augmented, rng) if rng.random() < 0.06 else augmented


def augment_sweep_sequence(
    sweeps: list[SequenceSweep], rng: np.random.Generator
) -> list[SequenceSweep]:
    """Apply one random scale, column order, column crop and set of row biases to all `sweeps`.

    Every sweep must have `calibrated_ranges`. Those and `motion` are replaced; `xyz` is not.
    """
    scale, column_direction = rng.uniform(0.8, 1.25), rng.choice([1, -1])
    crop_fraction = rng.random() / 8
    row_biases = rng.normal(0, rng.choice([0, rng.uniform(0, 0.03)]), 256)
    augmented_sweeps = []
    for sweep in sweeps:
        assert sweep.calibrated_ranges
        sensor_model, ranges = sweep.calibrated_ranges
        motion = sweep.motion.copy()
        motion[:3, 3] *= scale
        column_count = ranges.shape[1]
        columns = np.arange(int(crop_fraction * column_count), column_count)[::column_direction]
        sensor_model = sensor_model._replace(
            vertical_offset=scale * sensor_model.vertical_offset,
            horizontal_offset=scale * sensor_model.horizontal_offset,
            azimuth=sensor_model.azimuth[columns],
            pose=sensor_model.pose * np.repeat([scale, 1], 3),
        )
        ranges = scale * ranges[:, columns] + np.resize(row_biases, (len(ranges), 1))
        augmented_sweeps.append(
            sweep._replace(calibrated_ranges=CalibratedRanges(sensor_model, ranges), motion=motion)
        )
    return augmented_sweeps


def schedule_sweep_errors(
    sweeps: list[SequenceSweep],
    augmentation: AugmentationConfig,
    node_count: int,
    rng: np.random.Generator,
) -> Iterator[ScheduledSweep]:
    """Yield each of `sweeps` with an error bound and its part of `node_count` examples.

    In one sequence in ten, the bound varies between sweeps, as it does under rate control.
    `node_count` is divided equally among the training targets after the first sweep.
    """
    max_error = augmentation.sample_max_error(rng)
    error_sigma = rng.choice([0, 0.1], p=[0.9, 0.1])
    nodes_per_target = node_count // max(sum(sweep.is_training_target for sweep in sweeps[1:]), 1)
    for index, sweep in enumerate(sweeps):
        yield ScheduledSweep(
            sweep,
            max_error * rng.lognormal(0, error_sigma),
            nodes_per_target * (index > 0 and sweep.is_training_target),
        )
