"""Pairs of clouds with reference transforms, for the registration benchmark."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octattention_ros import files
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.registration import TRUSTED, Surface, prepare, register
from octattention_ros.registration.icp import refine_alignment
from octattention_ros.registration.poses import create_transform, read_transform
from octattention_ros.registration.simulated_views import simulate_views
from octattention_ros.simulate.sensors import create_spinning_sensor

MAX_PAIR_DISTANCE = 5.0  # metres between a pair's sensors
_MAX_SWEEP_COUNT = 20
_REFERENCE_POINT_COUNT = 30_000  # of each cloud, in the ICP that gives the reference transforms


class RegistrationPair(NamedTuple):
    source: np.ndarray  # (n, 3)
    target: np.ndarray  # (m, 3)
    reference_transform: np.ndarray  # (4, 4), from source to target


class RegistrationDataset(NamedTuple):
    name: str
    pairs: Sequence[RegistrationPair]


def simulate_pairs(count: int, seed: int) -> Iterator[RegistrationDataset]:
    """Yield two datasets of `count` simulated pairs, with their true transforms as references."""
    rng = np.random.default_rng([seed, 1])
    sensors = {"simulated drives": create_spinning_sensor(64, 1024), "random sensors": None}
    for name, sensor in sensors.items():
        views = [
            simulate_views(rng, 2, rng.uniform(0.3, MAX_PAIR_DISTANCE), sensor)
            for _ in range(count)
        ]
        pairs = [
            RegistrationPair(source, target, np.linalg.solve(target_pose, source_pose))
            for (source, source_pose), (target, target_pose) in views
        ]
        yield RegistrationDataset(name, pairs)


def load_recorded_pairs(paths: Sequence[Path]) -> RegistrationDataset:
    """Pair the sweeps in `paths` that are consecutive or within `MAX_PAIR_DISTANCE`.

    The references are from converged ICP. Exactly two files may instead have their reference in
    T_target_source.txt, as small_gicp's data does.
    """
    name, paths = paths[0].absolute().parent.name, paths[:_MAX_SWEEP_COUNT]
    if len(paths) < 2:
        raise ValueError(f"the directory of {paths[0]} must hold at least two clouds, got 1")
    clouds = [
        xyz[:, compute_valid_mask(xyz)].T
        for xyz in (extract_coordinates(files.read_cloud(path).points) for path in paths)
    ]
    if len(paths) == 2 and (transform_path := paths[0].with_name("T_target_source.txt")).exists():
        pair = RegistrationPair(clouds[0], clouds[1], read_transform(transform_path))
        return RegistrationDataset(name, [pair])
    surfaces = [prepare(cloud, _REFERENCE_POINT_COUNT) for cloud in clouds]
    poses = [np.eye(4)]  # of each sweep, in the last sweep's frame
    for index in reversed(range(len(paths) - 1)):
        result = register(surfaces[index], surfaces[index + 1], "icp")
        if result.fitness < TRUSTED:
            result = register(surfaces[index], surfaces[index + 1], "hybrid")
        if result.fitness < TRUSTED:
            raise ValueError(
                f"no reference pose from {paths[index]} to {paths[index + 1]}:"
                f" fitness must be at least {TRUSTED}, got {result.fitness:.3f}"
            )
        poses.insert(0, poses[0] @ result.transform)
    pairs = []
    for first, second in itertools.combinations(range(len(paths)), 2):
        transform = np.linalg.solve(poses[second], poses[first])
        if second == first + 1 or np.linalg.norm(transform[:3, 3]) <= MAX_PAIR_DISTANCE:
            reference = _refine_transform(surfaces[first], surfaces[second], transform)
            pairs.append(RegistrationPair(clouds[first], clouds[second], reference))
    return RegistrationDataset(name, pairs)


def _refine_transform(source: Surface, target: Surface, transform: np.ndarray) -> np.ndarray:
    """Refine the (4, 4) `transform` by ICP, which works relative to each surface's centre."""
    source_origin = create_transform(translation=source.centre)
    target_origin = create_transform(translation=target.centre)
    centred_transform = refine_alignment(
        source, target, np.linalg.solve(target_origin, transform @ source_origin)
    )
    return target_origin @ centred_transform @ np.linalg.inv(source_origin)
