"""Procedural objects: organic figures that resemble body scans, and CAD-like furniture."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from octattention_ros.simulate.scene import BOX, CYLINDER, ELLIPSOID

_MAX_SAMPLE_COUNT = 2_000_000


class _Primitive(NamedTuple):
    """A box, cylinder or ellipsoid with a pose and a size."""

    shape: int
    centre: np.ndarray  # (3,)
    axes: np.ndarray  # (3, 3) a rotation
    half_size: np.ndarray  # (3,)

    @property
    def face_areas(self) -> np.ndarray:
        """The (3,) area of the bounding box's two faces perpendicular to each axis."""
        return 8 * self.half_size.prod() / self.half_size

    def compute_gauge(self, local_points: np.ndarray) -> np.ndarray:
        """Return the gauge norm of (3, n) points in units of `half_size`: 1 on the surface."""
        curved_axis_count = (1, 2, 3)[self.shape]
        squares = np.square(local_points)
        return np.sqrt(
            np.max([squares[:curved_axis_count].sum(axis=0), *squares[curved_axis_count:]], axis=0)
        )

    def sample_surface(self, sample_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (3, sample_count) random points on the surface."""
        local_points = 2 * rng.random((3, sample_count), np.float32) - 1
        face_boundaries = np.rint(
            np.cumsum([0, *self.face_areas]) * sample_count / self.face_areas.sum()
        ).astype(int)
        for axis in range(3):
            face = local_points[axis, face_boundaries[axis] : face_boundaries[axis + 1]]
            np.copysign(1, face, out=face)
        local_to_world = (self.axes * self.half_size).astype("f4")
        return (
            local_to_world @ (local_points / self.compute_gauge(local_points))
            + self.centre.astype("f4")[:, None]
        )

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return the (n,) mask of the (3, n) `points` that are strictly inside."""
        inverse = (self.axes / self.half_size).T.astype("f4")
        return self.compute_gauge(inverse @ (points - self.centre.astype("f4")[:, None])) < 0.999


def _generate_figure(rng: np.random.Generator) -> list[_Primitive]:
    """Return the ellipsoids of a random trunk with jointed limbs."""
    trunk = np.array([rng.uniform(0.12, 0.3), rng.uniform(0.1, 0.2), rng.uniform(0.3, 0.8)])
    primitives = [_Primitive(ELLIPSOID, np.zeros(3), np.eye(3), trunk)]
    for _ in range(rng.integers(2, 6)):
        joint, limb_radius = trunk * rng.uniform(-0.7, 0.7, 3), rng.uniform(0.04, 0.14)
        axes = Rotation.from_rotvec(rng.normal((np.pi * rng.integers(2), 0, 0), 0.6))
        for _ in range(rng.integers(1, 3)):
            half_size = np.array(
                [limb_radius, limb_radius * rng.uniform(0.5, 1.2), rng.uniform(0.1, 0.35)]
            )
            half_segment = 0.7 * half_size[2] * axes.apply((0, 0, 1))
            primitives.append(
                _Primitive(ELLIPSOID, joint + half_segment, axes.as_matrix(), half_size)
            )
            joint, limb_radius = joint + 2 * half_segment, limb_radius * rng.uniform(0.6, 1)
            axes = axes * Rotation.from_rotvec(rng.normal(0, 0.4, 3))
    return primitives


def _generate_furniture(rng: np.random.Generator) -> list[_Primitive]:
    """Return random plates, rods and ellipsoids, mostly axis-aligned, some in mirrored pairs."""
    primitives = []
    for _ in range(rng.integers(2, 9)):
        half_size = rng.uniform(0.1, 0.55, 3)
        half_size[: rng.integers(3)] *= rng.uniform(0.02, 0.25)
        tilt = Rotation.from_rotvec(rng.normal(0, 0.4, 3) * (rng.random() < 0.25)).as_matrix()
        shape = int(rng.choice([BOX, BOX, CYLINDER, ELLIPSOID]))
        primitive = _Primitive(
            shape, rng.uniform(-0.4, 0.4, 3), tilt[:, rng.permutation(3)], half_size
        )
        mirror = np.array([-1, 1, 1])
        mirrored = primitive._replace(
            centre=primitive.centre * mirror, axes=primitive.axes * mirror[:, None]
        )
        primitives += [primitive, mirrored][: rng.integers(1, 3)]
    return primitives


def _sample_primitives(
    primitives: list[_Primitive], sample_count: int, rng: np.random.Generator, is_hollow: bool
) -> np.ndarray:
    """Return about `sample_count` surface points as (3, n). `is_hollow` removes interior points."""
    areas, point_sets = np.array([primitive.face_areas.sum() for primitive in primitives]), []
    for primitive, area_fraction in zip(primitives, areas / areas.sum(), strict=True):
        points = primitive.sample_surface(int(sample_count * area_fraction) + 1, rng)
        for occluder in primitives if is_hollow else ():
            points = points.compress(~occluder.contains_points(points), axis=1)
        point_sets.append(points)
    return np.hstack(point_sets)


def _displace_by_waves(
    points: np.ndarray,
    max_wavelength: float,
    min_wavelength: float,
    slope: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Displace the (3, n) `points` by 10 random waves, modulated by a longer wave.

    Half of the waves are rectified, which produces creases. `slope` is amplitude times wave number.
    """
    wavelengths = np.append(
        2.5 * max_wavelength, rng.permutation(np.geomspace(max_wavelength, min_wavelength, 10))
    )
    wave_vectors = rng.normal(size=(len(wavelengths), 3)) * rng.uniform(0.3, 1, 3)
    wave_vectors *= (2 * np.pi / wavelengths / np.linalg.norm(wave_vectors, axis=1))[:, None]
    waves = np.sin(wave_vectors.astype("f4") @ points + rng.uniform(0, 7, (11, 1)).astype("f4"))
    np.abs(waves[6:], out=waves[6:])
    amplitudes = rng.normal(0, slope / (2 * np.pi), (3, 10)) * wavelengths[1:]
    return points + amplitudes.astype("f4") @ waves[1:] * (1 + np.float32(rng.random()) * waves[0])


def sample_object_surface(rng: np.random.Generator, sample_count: int) -> np.ndarray:
    """Return (sample_count, 3) points on a random object, scaled to fit the unit ball."""
    primitives = (_generate_figure, _generate_furniture)[rng.integers(2)](rng)
    points = rng.choice(
        _sample_primitives(primitives, 8 * sample_count, rng, is_hollow=True).T,
        sample_count,
        replace=False,
    )
    points = points.astype(float) - points.mean(axis=0)
    return points / np.linalg.norm(points, axis=1).max()


def generate_voxelised_object(rng: np.random.Generator) -> np.ndarray:
    """Return the (n, 3) integer coordinates of the voxels on a random object's surface."""
    is_figure = rng.random() < 0.7
    primitives = _generate_figure(rng) if is_figure else _generate_furniture(rng)
    area = sum(primitive.face_areas.sum() for primitive in primitives)
    # Per voxel face.
    sample_density = 2 ** (rng.uniform(3.5, 6) if is_figure else rng.uniform(2, 6))
    voxel_size = max(2 ** -rng.uniform(5.5, 8), np.sqrt(area * sample_density / _MAX_SAMPLE_COUNT))
    points = _sample_primitives(
        primitives, int(area * sample_density / voxel_size**2), rng, is_figure or rng.random() < 0.4
    )
    if is_figure or rng.random() < 0.3:
        points = _displace_by_waves(points, 1.5, 0.3, rng.uniform(0.02, 0.12), rng)
    if is_figure:
        points = _displace_by_waves(points, 0.3, 0.06, rng.uniform(0.03, 0.24), rng)
        points = _displace_by_waves(points, 0.08, 2.5 * voxel_size, rng.uniform(0, 0.1), rng)
        if rng.random() < 0.5:  # voxelise at a higher resolution, then downsample
            fine_voxel_size = np.float32(voxel_size / 2 ** rng.integers(1, 3))
            points = (np.floor(points / fine_voxel_size) + 0.5) * fine_voxel_size
    elif rng.random() < 0.7:
        points = Rotation.from_quat(rng.normal(size=4)).as_matrix().astype("f4") @ points
    voxels = np.floor(points / np.float32(voxel_size)).astype(np.int32)
    voxels -= voxels.min(axis=1, keepdims=True)
    extent = voxels.max(axis=1) + 1
    keys = np.sort(np.ravel_multi_index(tuple(voxels), extent))
    return np.column_stack(np.unravel_index(keys[np.diff(keys, prepend=-1) > 0], extent))
