"""Measures the error and time of each registration method under three protocols."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from octattention_ros.evaluation.registration_pairs import (
    MAX_PAIR_DISTANCE,
    RegistrationDataset,
    RegistrationPair,
)
from octattention_ros.registration import LEARNED_METHODS, TRUSTED, Registration, register
from octattention_ros.registration.poses import create_transform, transform_points
from octattention_ros.simulate.objects import sample_object_surface

RegistrationRow = dict[str, object]
_SUCCESS_DEGREES, _SUCCESS_METRES = 0.5, 0.1  # a success is below both
_FAILURE_DEGREES, _FAILURE_METRES = 2.0, 0.5  # a failure is above either
_SHAPE_POINT_COUNT = 1024
_LOCAL_CAPTION = "From a guess off by up to 1 m and 1° on each axis (l3net: x, y and yaw only)."
_GLOBAL_CAPTION = f"With no guess, at any yaw and up to {MAX_PAIR_DISTANCE:g} m of translation."
_SHAPE_CAPTION = "Shapes rotated by up to 45° and translated by up to 0.5 on each axis."


@dataclass(frozen=True)
class RegistrationBenchmark:
    """Runs each of `methods` on `trial_count` pairs of each dataset."""

    methods: Sequence[str]
    trial_count: int
    seed: int = 0
    weights_directory: Path | None = None  # holds METHOD.safetensors; None for the shipped weights

    def build_tables(
        self, datasets: Sequence[RegistrationDataset]
    ) -> Iterator[tuple[str, list[RegistrationRow]]]:
        """Yield the caption and rows of each protocol that applies to one of `methods`."""
        local_methods = [method for method in self.methods if method not in ("dcp", "hybrid")]
        global_methods = [method for method in self.methods if method in ("icp", "dcp", "hybrid")]
        for caption, methods, has_initial_transform in (
            (_LOCAL_CAPTION, local_methods, True),
            (_GLOBAL_CAPTION, global_methods, False),
        ):
            if methods:
                rows = [
                    self.evaluate_scans(method, dataset, has_initial_transform)
                    for method in methods
                    for dataset in datasets
                ]
                yield caption, rows
        if global_methods:
            rows = [
                self.evaluate_shapes(method, is_resampled)
                for method in global_methods
                for is_resampled in (False, True)
            ]
            yield _SHAPE_CAPTION, rows

    def evaluate_scans(
        self, method: str, dataset: RegistrationDataset, has_initial_transform: bool
    ) -> RegistrationRow:
        """Measure `method` on `dataset`, from a perturbed reference or at a random yaw."""
        rng, trials, is_planar = np.random.default_rng(self.seed), [], method == "l3net"
        for index in np.resize(rng.permutation(len(dataset.pairs)), self.trial_count).tolist():
            pair, initial_transform = dataset.pairs[index], None
            if has_initial_transform:
                initial_transform = _perturb_transform(pair.reference_transform, is_planar, rng)
            else:
                pair = _randomise_target_pose(pair, rng)
            start_time = time.perf_counter()
            result = self._register_pair(pair.source, pair.target, method, initial_transform)
            seconds = time.perf_counter() - start_time
            errors = compute_pose_errors(result.transform, pair.reference_transform, is_planar)
            trials.append((*errors, seconds, result.fitness))
        degrees, metres, durations, fitness = np.transpose(trials)
        is_success = (degrees < _SUCCESS_DEGREES) & (metres < _SUCCESS_METRES)
        is_failure = (degrees > _FAILURE_DEGREES) | (metres > _FAILURE_METRES)
        return {
            "method": method,
            "set": dataset.name,
            "mean °": degrees.mean(),
            "worst °": degrees.max(),
            "mean m": metres.mean(),
            "worst m": metres.max(),
            "right %": round(100 * np.mean(is_success)),
            "trusted %": round(100 * np.mean(fitness >= TRUSTED)),
            "misled": int(np.sum(is_failure & (fitness >= TRUSTED))),
            "ms": round(1000 * np.median(durations)),
        }

    def evaluate_shapes(self, method: str, is_resampled: bool) -> RegistrationRow:
        """Measure `method` under Deep Closest Point's protocol, on procedural shapes.

        The target has the source's points, as in that paper, or new samples if `is_resampled`.
        """
        rng, angle_errors, translation_errors = np.random.default_rng([self.seed, 2]), [], []
        for _ in range(self.trial_count):
            source, resampled_points = np.split(
                sample_object_surface(rng, 2 * _SHAPE_POINT_COUNT), 2
            )
            angles, translation = rng.uniform(0, 45, 3), rng.uniform(-0.5, 0.5, 3)
            rotation_vector = Rotation.from_euler("zyx", angles, degrees=True).as_rotvec()
            true_transform = create_transform(rotation_vector, translation)
            target = rng.permutation(
                transform_points(resampled_points if is_resampled else source, true_transform)
            )
            estimate = self._register_pair(source, target, method, None).transform
            estimated_angles = Rotation.from_matrix(estimate[:3, :3]).as_euler("zyx", degrees=True)
            angle_errors.append(estimated_angles - angles)
            translation_errors.append(estimate[:3, 3] - translation)
        return {
            "method": method,
            "samples": "others" if is_resampled else "the same",
            "RMSE °": np.sqrt(np.mean(np.square(angle_errors))),
            "MAE °": np.mean(np.abs(angle_errors)),
            "RMSE of shift": np.sqrt(np.mean(np.square(translation_errors))),
        }

    def _register_pair(
        self,
        source: np.ndarray,
        target: np.ndarray,
        method: str,
        initial_transform: np.ndarray | None,
    ) -> Registration:
        directory = self.weights_directory if method in LEARNED_METHODS else None
        weights_path = directory and directory / f"{method}.safetensors"
        return register(source, target, method, initial_transform, weights_path)


def compute_pose_errors(
    estimate: np.ndarray, reference: np.ndarray, is_planar: bool = False
) -> tuple[float, float]:
    """Return the error between two (4, 4) transforms in degrees, and in metres at the origin.

    With `is_planar`, only yaw, x and y count.
    """
    rotation = Rotation.from_matrix(estimate[:3, :3] @ reference[:3, :3].T).as_rotvec(degrees=True)
    translation = (estimate - reference)[:3, 3]
    if is_planar:
        rotation, translation = rotation[2:], translation[:2]
    return float(np.linalg.norm(rotation)), float(np.linalg.norm(translation))


def _perturb_transform(
    reference: np.ndarray, is_planar: bool, rng: np.random.Generator
) -> np.ndarray:
    """Add up to 1° and 1 m on each axis to the (4, 4) `reference`; yaw, x, y if `is_planar`."""
    degrees, translation = rng.uniform(-1, 1, (2, 3)) * ([[0, 0, 1], [1, 1, 0]] if is_planar else 1)
    transform = create_transform(np.radians(degrees)) @ reference
    transform[:3, 3] = reference[:3, 3] + translation
    return transform


def _randomise_target_pose(pair: RegistrationPair, rng: np.random.Generator) -> RegistrationPair:
    """Give the target of `pair` a random yaw and offset. The source stays in its sensor's frame."""
    yaw, bearing = rng.uniform(-np.pi, np.pi, 2)
    offset = rng.uniform(0, MAX_PAIR_DISTANCE) * np.array([np.cos(bearing), np.sin(bearing), 0])
    centring = create_transform(translation=-pair.reference_transform[:3, 3])
    motion = create_transform((0, 0, yaw), offset) @ centring
    return RegistrationPair(
        pair.source, transform_points(pair.target, motion), motion @ pair.reference_transform
    )
