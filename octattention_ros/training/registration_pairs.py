"""Training pairs: two views of a scene in one coordinate frame, so their true pose is identity."""

import itertools
from collections.abc import Iterator

import numpy as np

from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.registration.learned.layers.cloud_tensors import compute_mean_spacing
from octattention_ros.registration.poses import create_transform, transform_points
from octattention_ros.registration.simulated_views import simulate_views
from octattention_ros.registration.surface import Surface, prepare
from octattention_ros.simulate.objects import sample_object_surface
from octattention_ros.training.sources import TrainingDataset, read_training_cloud

_VIEW_COUNT = 4  # of each scene; any two form a pair
_MAX_RAY_COUNT = 40_000  # limits the time to simulate a view


def sample_scan_pairs(
    dataset: TrainingDataset, point_count: int, max_crop_ratio: float, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield (2, point_count, 6) pairs of one scene of `dataset`.

    Each cloud is cropped from one of up to `max_crop_ratio * point_count` points.
    """
    path = dataset.sample_path(rng)
    if path:
        views = _synthesise_views(read_training_cloud(path), rng)
    else:
        posed_views = simulate_views(
            rng, _VIEW_COUNT, rng.uniform(1, 9), max_ray_count=_MAX_RAY_COUNT
        )
        views = [transform_points(points, pose) for points, pose in posed_views]
    crop_ratio = np.exp(rng.uniform(np.log(1.3), np.log(max_crop_ratio)))
    surfaces = [
        surface
        for view in views
        if (surface := _downsample_view(view, point_count, crop_ratio, rng))
    ]
    for first, second in itertools.combinations(surfaces, 2):
        spacing = compute_mean_spacing(first, second)
        centre = rng.choice(first.points) / 2 + first.centre
        yield np.stack(
            [
                _crop_surface(surface, centre, spacing, point_count, rng)
                for surface in (first, second)
            ]
        )


def sample_shape_pairs(point_count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield three (2, point_count, 6) pairs of one object: identical, noisy and resampled."""
    points = sample_object_surface(rng, 2 * point_count) * rng.uniform(0.5, 1, 3)
    noisy_points = points[:point_count] + rng.normal(0, rng.uniform(0, 0.01), (point_count, 3))
    centre = np.zeros(3)
    source, *targets = (
        Surface.from_points(variant, centre)
        for variant in (points[:point_count], noisy_points, points[point_count:])
    )
    for target in (source, *targets):
        spacing = compute_mean_spacing(source, target)
        yield np.stack(
            [
                _crop_surface(surface, centre, spacing, point_count, rng)
                for surface in (source, target)
            ]
        )


def _synthesise_views(cloud: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return (n, 3) noisy subsets of the structured array `cloud`, each with an occluded sector."""
    xyz = extract_coordinates(cloud)
    points = xyz[:, compute_valid_mask(xyz)].T
    elevation = np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1]))
    azimuth = np.arctan2(points[:, 1], points[:, 0])
    views = []
    for _ in range(_VIEW_COUNT):
        # Elevation bands that vary with azimuth cross the rings, as a displaced sensor's rings do.
        bands = elevation / rng.uniform(0.01, 0.04) + rng.uniform(0, 3) * np.sin(azimuth)
        is_visible = (bands + rng.random()) % 1 < rng.uniform(0.4, 1)
        is_visible &= (azimuth + rng.uniform(0, 2 * np.pi)) % (2 * np.pi) > rng.uniform(0, 1.2)
        view = points[is_visible & (rng.random(len(points)) < 0.6)]
        views.append(view + rng.normal(0, rng.uniform(0, 0.015), view.shape))
    return views


def _downsample_view(
    view: np.ndarray, point_count: int, crop_ratio: float, rng: np.random.Generator
) -> Surface | None:
    """Downsample (n, 3) `view` to about `point_count * crop_ratio` points on a rotated voxel grid.

    Return None if it has too few points for a crop of `point_count`.
    """
    if len(view) < 2 * point_count:
        return None
    rotation = create_transform((0, 0, rng.uniform(0, 2 * np.pi)))
    surface = prepare(transform_points(view, rotation), int(point_count * crop_ratio))
    if len(surface.points) < point_count:
        return None
    return Surface.from_points(surface.points @ rotation[:3, :3], surface.centre @ rotation[:3, :3])


def _crop_surface(
    surface: Surface, centre: np.ndarray, spacing: float, point_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (point_count, 6) positions and normals around a random point near `centre`.

    Positions are relative to `centre`, in units of `spacing`, and in random order.
    """
    points = (surface.points + surface.centre - centre) / spacing
    indices = np.argsort(np.linalg.norm(points - rng.normal(0, 4, 3), axis=1))[:point_count]
    return np.hstack([points, surface.normals])[rng.permutation(indices)].astype(np.float32)
