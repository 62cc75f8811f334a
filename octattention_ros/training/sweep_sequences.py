"""Sequences of consecutive sweeps: recorded, simulated, or synthesised from a single sweep."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from octattention_ros import registration, simulate
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.codec.encoder.motion_estimation import prepare_surface
from octattention_ros.codec.motion_compensation import quantise_pose
from octattention_ros.codec.range_image.image import (
    MAX_RANGE_BIN,
    assign_row_parities,
    create_empty_range_image,
    create_range_image,
)
from octattention_ros.codec.range_image.inter_prediction import (
    MOTION_COMPENSATED,
    CalibratedRangeImage,
    ReferenceRangeImage,
    compute_inter_prediction,
)
from octattention_ros.codec.range_image.projection import unproject_ranges
from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.registration.poses import create_transform
from octattention_ros.simulate.layouts import DRIVERS, apply_driver_layout
from octattention_ros.simulate.scene import generate_room, generate_street
from octattention_ros.simulate.sensors import (
    SWEEP_SECONDS,
    SimulatedSensor,
    generate_random_sensor,
    simulate_sweep,
)
from octattention_ros.training.calibration_cache import (
    CalibratedRanges,
    calibrate_cloud,
    calibrate_file,
)
from octattention_ros.training.sources import CLOUD_CACHE_SIZE, TrainingDataset, read_training_cloud

_REPROJECTION_RANGE_STEP = 0.004  # metres
_RECORDED_PROBABILITY = 0.85  # of using a recorded sequence, where one exists, over a synthetic one


class SequenceSweep(NamedTuple):
    """One sweep of a sequence."""

    xyz: np.ndarray  # (3, n) metres
    calibrated_ranges: CalibratedRanges | None  # may be None unless calibration was requested
    motion: np.ndarray  # (4, 4) transform from the previous sweep's frame to this one's
    is_training_target: bool = True  # if False, the sweep is only a reference frame


def sample_sweep_sequence(
    dataset: TrainingDataset,
    needs_calibration: bool,
    may_synthesise: bool,
    rng: np.random.Generator,
) -> list[SequenceSweep]:
    """Sample 2 to 4 consecutive sweeps, or fewer if the sampled cloud yields no sequence.

    With `needs_calibration`, every sweep has `calibrated_ranges`. With `may_synthesise`, the
    predecessors of a recorded sweep may be synthesised from it.
    """
    length = int(rng.choice([2, 3, 4], p=[0.2, 0.5, 0.3]))
    if not (path := dataset.sample_path(rng)):
        if rng.random() < 0.8:
            return _simulate_sequence(length, needs_calibration, rng)
        calibrated_ranges = calibrate_cloud(simulate.generate_random_cloud(rng))
        return _synthesise_sequence(calibrated_ranges, length, False, rng)
    paths = next(sequence for sequence in dataset.sequences if path in sequence)
    paths = paths[paths.index(path) :: int(rng.choice([1, -1]))][:length]
    sweeps = _read_sequence(list(paths), needs_calibration)
    if not may_synthesise or (sweeps[1:] and rng.random() < _RECORDED_PROBABILITY):
        return sweeps
    return _synthesise_sequence(calibrate_file(path), length, rng.random() < 0.65, rng)


def create_reference_range_image(
    calibrated_ranges: CalibratedRanges, range_step: float
) -> ReferenceRangeImage:
    """Quantise `calibrated_ranges` at `range_step` metres into a reference frame.

    The result has no `temporal_mean`, which only inter prediction supplies.
    """
    sensor_model, ranges = calibrated_ranges
    range_bins = np.nan_to_num(ranges / range_step + 0.5).clip(0, MAX_RANGE_BIN).astype(np.int32)
    parities = assign_row_parities(has_return := range_bins > 0)
    range_image = create_range_image(sensor_model, range_step, parities, range_bins * has_return)
    cells = np.array(has_return.nonzero(), np.int32)
    xyz = unproject_ranges(sensor_model, cells, range_step * range_bins[has_return])
    calibrated_image = CalibratedRangeImage(sensor_model, range_step, 0.0, range_image)
    return ReferenceRangeImage(calibrated_image, cells, xyz, None)


def _extract_valid_coordinates(points: np.ndarray) -> np.ndarray:
    """Return the (3, n) valid coordinates of the structured array `points`."""
    return (xyz := extract_coordinates(points)).compress(compute_valid_mask(xyz), axis=1)


@functools.lru_cache(8 * CLOUD_CACHE_SIZE)
def _estimate_motion(source_path: Path, target_path: Path) -> np.ndarray | None:
    """Return the (4, 4) ICP transform between two files, or None if they are not consecutive."""
    clouds = [
        _extract_valid_coordinates(read_training_cloud(path)) for path in (source_path, target_path)
    ]
    if not 0.5 < clouds[0].size / clouds[1].size < 2:
        return None
    source, target = map(prepare_surface, clouds)
    result = registration.register(source, target, "icp") if source and target else None
    return result.transform if result and result.fitness >= registration.TRUSTED else None


def _read_sequence(paths: list[Path], needs_calibration: bool) -> list[SequenceSweep]:
    """Read `paths` up to the first file whose registration or required calibration fails."""
    sweeps = []
    for index, path in enumerate(paths):
        motion = _estimate_motion(paths[index - 1], path) if index else np.eye(4)
        calibrated_ranges = calibrate_file(path) if needs_calibration else None
        if motion is None or (needs_calibration and not calibrated_ranges):
            break
        xyz = _extract_valid_coordinates(read_training_cloud(path))
        sweeps.append(SequenceSweep(xyz, calibrated_ranges, motion))
    return sweeps


def _perturb_transform(transform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add an error typical of the encoder's motion estimation to the (4, 4) `transform`."""
    scale = rng.lognormal(0, 0.8)
    error = create_transform(rng.normal(0, 2e-4 * scale, 3), rng.normal(0, 4e-3 * scale, 3))
    return error @ transform


def _simulate_sequence(
    length: int, needs_calibration: bool, rng: np.random.Generator
) -> list[SequenceSweep]:
    """Simulate up to `length` sweeps of a random sensor that moves through a random scene."""
    sensor, is_indoors = generate_random_sensor(rng), rng.random() < 0.15
    scene = generate_room(rng) if is_indoors else generate_street(rng)
    height = rng.uniform(0.4, 1.6) if is_indoors else rng.uniform(1.2, 2.3)
    speed = rng.uniform(0, 1.5 if is_indoors else rng.choice([3, 12, 22], p=[0.2, 0.6, 0.2]))
    yaw_per_sweep = rng.normal(0, rng.choice([0.002, 0.03]))
    vibration_sigma = rng.choice([0.0005, 0.003])
    mount_angles = rng.normal(0, 0.01), rng.normal(0, 0.01), rng.uniform(-np.pi, np.pi)
    firing_count, has_phase_jitter = sensor.azimuth.shape[1], rng.random() < 0.6
    # Small solids near the lane are traffic. Those in one 12 m segment have the same velocity.
    centres, half_sizes = scene.solids["centre"], scene.solids["half_size"]
    is_traffic = (half_sizes.max(axis=1) < 3) & (np.abs(centres[:, 1]) < 9) & (not is_indoors)
    segment_displacements = rng.normal(0, 0.7, 16) * (rng.random(16) < rng.uniform(0, 0.4))
    displacements = segment_displacements[(centres[:, 0] // 12).astype(int) % 16] * is_traffic

    sweeps, previous_pose = [], np.eye(4)
    for index in range(length):
        angles = np.add(mount_angles, (*rng.normal(0, vibration_sigma, 2), index * yaw_per_sweep))
        position = (index * speed * SWEEP_SECONDS, 0.0, height + rng.normal(0, 2 * vibration_sigma))
        pose = create_transform(Rotation.from_euler("xyz", angles).as_rotvec(), position)
        phase = has_phase_jitter * rng.random() * 2 * np.pi / firing_count
        local_sensor = replace(sensor, azimuth=sensor.azimuth + phase)
        world_sensor = _rotate_sensor(local_sensor, pose[:3, :3], yaw_per_sweep)
        sweep = simulate_sweep(scene, world_sensor, rng, position, speed)
        local_xyz = local_sensor.origins + local_sensor.directions * sweep.ranges[..., None]
        points = apply_driver_layout(replace(sweep, xyz=local_xyz), DRIVERS["ouster_xyz"])
        calibrated_ranges = calibrate_cloud(points) if needs_calibration else None
        if needs_calibration and not calibrated_ranges:
            break
        motion = _perturb_transform(np.linalg.inv(pose) @ previous_pose, rng)
        sweeps.append(SequenceSweep(_extract_valid_coordinates(points), calibrated_ranges, motion))
        previous_pose = pose
        centres[:, 0] += displacements
    return sweeps


def _rotate_sensor(
    sensor: SimulatedSensor, rotation: np.ndarray, yaw_per_sweep: float
) -> SimulatedSensor:
    """Rotate `sensor` by the (3, 3) `rotation`, and by `yaw_per_sweep` radians during the sweep."""
    x, y, z = np.moveaxis(sensor.directions @ rotation.T, -1, 0)
    azimuth = np.arctan2(y, x) + np.linspace(0, yaw_per_sweep, x.shape[1])
    elevation = np.arcsin(z.clip(-1, 1))
    return replace(
        sensor, elevation=elevation, azimuth=azimuth, origins=sensor.origins @ rotation.T
    )


def _resample_ranges(
    source: CalibratedRanges, sensor_model: SpinningSensorModel, transform: np.ndarray
) -> np.ndarray:
    """Reproject `source` by the (4, 4) `transform` onto the rays of `sensor_model`.

    Return (rows, columns) ranges in metres, with NaN for no return.
    """
    step = _REPROJECTION_RANGE_STEP
    reference = create_reference_range_image(source, step)
    parities = np.zeros(len(sensor_model.azimuth_offset), int)
    empty_image = create_empty_range_image(sensor_model, step, parities)
    target = CalibratedRangeImage(sensor_model, step, 0.0, empty_image)
    prediction = compute_inter_prediction(
        reference, quantise_pose(transform), target, ThreadPool(1)
    )
    predicted_image = empty_image._replace(ranges=prediction[MOTION_COMPENSATED])
    quarter_bins = np.array(predicted_image.get_row_views())
    return np.where(quarter_bins > 0, quarter_bins * (step / 4), np.nan)


def _synthesise_sequence(
    source: CalibratedRanges | None, length: int, is_moving: bool, rng: np.random.Generator
) -> list[SequenceSweep]:
    """Synthesise `length - 1` predecessors of the sweep `source`, and append that sweep.

    Return an empty list if `source` is None or has fewer than 16 columns.
    """
    if not source or source.ranges.shape[1] < 16:
        return []
    sensor_model, ranges = source
    noise_sigma = rng.uniform(0.006, 0.02) if is_moving else 0.003 * 8 ** rng.random()
    # Splitting the columns by parity gives the references and the target independent noise.
    if is_split := rng.random() < (0.6 if is_moving else 0.15):
        source_parity = rng.integers(2)
        source, (sensor_model, ranges) = (
            CalibratedRanges(
                sensor_model._replace(azimuth=sensor_model.azimuth[parity::2]), ranges[:, parity::2]
            )
            for parity in (source_parity, 1 - source_parity)
        )
    phase_jitter = np.median(np.diff(sensor_model.azimuth)) * rng.choice([0, 0.1, 0.5])
    dropout_rate = rng.uniform(0, 0.15) ** 2

    def create_noisy_sweep(
        model: SpinningSensorModel, clean_ranges: np.ndarray, sigma: float, motion: np.ndarray
    ) -> SequenceSweep:
        noisy_ranges = clean_ranges + sigma * rng.normal(0, 1 + np.nan_to_num(clean_ranges) / 60)
        is_edge = np.isnan(np.roll(noisy_ranges, 1, 1) + np.roll(noisy_ranges, -1, 1))
        noisy_ranges[rng.random(noisy_ranges.shape) < dropout_rate * (1 + 12 * is_edge)] = np.nan
        cells = np.array(np.isfinite(noisy_ranges).nonzero(), np.int32)
        xyz = unproject_ranges(model, cells, noisy_ranges[cells[0], cells[1]])
        return SequenceSweep(xyz, CalibratedRanges(model, noisy_ranges), motion)

    true_motion = np.eye(4)
    if is_moving:
        heading = rng.uniform(0, 2 * np.pi)
        distance = np.nanmedian(ranges) * rng.uniform(0.005, 0.12)
        translation = distance * np.cos(heading), distance * np.sin(heading), rng.normal(0, 0.005)
        true_motion = create_transform(rng.normal(0, (0.002, 0.002, 0.015)), translation)
    sweeps, is_resampled = [], is_moving or is_split or phase_jitter
    for age in range(length - 1, 0, -1):
        azimuth = sensor_model.azimuth + phase_jitter * rng.uniform(-1, 1)
        jittered_model, sweep_ranges = sensor_model._replace(azimuth=azimuth), ranges
        if is_resampled:
            transform = np.linalg.matrix_power(true_motion, -age)
            sweep_ranges = _resample_ranges(source, jittered_model, transform)
        motion = _perturb_transform(true_motion, rng) if is_moving else true_motion
        sweep = create_noisy_sweep(jittered_model, sweep_ranges, noise_sigma, motion)
        sweeps.append(sweep._replace(is_training_target=not is_resampled))
    target_sigma = noise_sigma * (not is_split)
    return [*sweeps, create_noisy_sweep(sensor_model, ranges, target_sigma, sweeps[-1].motion)]
