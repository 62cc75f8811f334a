"""`Surface`, the input of all methods: a centred, downsampled cloud with normals and a k-d tree."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates
from octattention_ros.registration.gicp_library import import_small_gicp

if TYPE_CHECKING:
    from small_gicp import KdTree, PointCloud

COARSE_POINT_COUNT = 2500
_FINE_POINT_COUNT = 12_000
_MIN_POINT_COUNT = 32
_SAMPLES_PER_POINT = 10  # input points per output point; more would only slow downsampling
_COUNT_TOLERANCE = 1.25  # accepted ratio of the actual to the requested point count
_MIN_POINTS_PER_VOXEL = 6  # smaller voxels preserve scan lines, which ICP would align
_OUTLIER_DISTANCE = 100  # from the centre, in units of the cloud's radius
_NORMAL_NEIGHBOUR_COUNT = 8
_FITNESS_SAMPLE_SIZE, _PATCH_SIZE = 1000, 12
_THICKNESS_SCALE = 0.05  # fraction of a patch's variance along its normal


class SurfaceSample(NamedTuple):
    """The points on which fitness is evaluated."""

    points: np.ndarray  # (n, 3)
    normals: np.ndarray  # (n, 3)
    weights: np.ndarray  # (n,), summing to 1 unless few patches are planar


@dataclass(frozen=True)
class Surface:
    """A cloud prepared for registration. Lengths are in the cloud's units."""

    centre: np.ndarray  # (3,) in the cloud's frame; the origin of `points`
    radius: float  # 90th percentile of the distance from the centre
    spacing: float  # median distance to the third nearest neighbour
    points: np.ndarray  # (n, 3)
    normals: np.ndarray  # (n, 3), of either sign
    cloud: "PointCloud"
    tree: "KdTree"

    @classmethod
    def from_points(cls, points: np.ndarray, centre: np.ndarray) -> "Surface":
        """Create a surface from (n, 3) downsampled `points` that are relative to `centre`."""
        if len(points) < _MIN_POINT_COUNT:
            raise ValueError(
                f"the cloud occupies {len(points)} voxels; at least {_MIN_POINT_COUNT} are required"
            )
        small_gicp = import_small_gicp()
        cloud = small_gicp.PointCloud(points)
        tree = small_gicp.KdTree(cloud)
        small_gicp.estimate_normals_covariances(cloud, tree, _NORMAL_NEIGHBOUR_COUNT)
        _, squared_distances = tree.batch_knn_search(points[:: 1 + len(points) // 256], 4)
        spacing = float(np.sqrt(np.median(np.asarray(squared_distances)[:, -1])))
        return cls(
            centre, _compute_radius(points), spacing, points, cloud.normals()[:, :3], cloud, tree
        )

    def downsample(self, point_count: int) -> "Surface":
        """Return a surface of about `point_count` points, or `self` if it is small enough."""
        if len(self.points) <= point_count * _COUNT_TOLERANCE:
            return self
        return Surface.from_points(_downsample_points(self.points, point_count), self.centre)

    @property
    def coarse(self) -> "Surface":
        """This surface, downsampled to about COARSE_POINT_COUNT points."""
        return self._coarse_level or self

    @cached_property
    def _coarse_level(self) -> "Surface | None":
        """None instead of `self`: a reference cycle would delay freeing the arrays."""
        return None if (coarse := self.downsample(COARSE_POINT_COUNT)) is self else coarse

    @cached_property
    def sample(self) -> SurfaceSample:
        """A sample weighted by planarity, since a single scan line has no meaningful normal."""
        stride = 1 + len(self.points) // _FITNESS_SAMPLE_SIZE
        points, normals = self.points[::stride], self.normals[::stride]
        patches = self.points[self.tree.batch_knn_search(points, _PATCH_SIZE)[0]]  # (n, patch, 3)
        patches -= patches.mean(axis=1, keepdims=True)
        scatter = patches.transpose(0, 2, 1) @ patches
        scatter /= np.trace(scatter, axis1=1, axis2=2)[:, None, None]
        thickness = np.einsum("ni,nij,nj->n", normals, scatter, normals)
        planarity = 2 * (1 - np.sum(scatter**2, axis=(1, 2)))  # 0 on a line, 1 on a disc
        flatness = np.minimum(planarity, 1) ** 2 * np.exp(-thickness / _THICKNESS_SCALE)
        return SurfaceSample(points, normals, flatness / max(flatness.sum(), len(points) / 20))

    @cached_property
    def direction_tree(self) -> "KdTree":
        """A k-d tree of the unit vectors from the centre to the points."""
        small_gicp = import_small_gicp()
        return small_gicp.KdTree(small_gicp.PointCloud(to_ranges_and_directions(self.points)[1]))


def prepare(points: np.ndarray, point_count: int = _FINE_POINT_COUNT) -> Surface:
    """Downsample `points` to about `point_count` points, for reuse in many registrations."""
    if point_count < 2 * _MIN_POINT_COUNT:
        raise ValueError(f"point_count must be at least {2 * _MIN_POINT_COUNT}, not {point_count}")
    xyz = extract_coordinates(Cloud.from_array(points).points)
    point_indices = np.flatnonzero(compute_valid_mask(xyz))
    if len(point_indices) < _MIN_POINT_COUNT:
        raise ValueError(
            f"it has {len(point_indices)} valid points; at least {_MIN_POINT_COUNT} are required"
        )
    point_count = min(
        point_count, max(COARSE_POINT_COUNT, len(point_indices) // _MIN_POINTS_PER_VOXEL)
    )
    if len(point_indices) > (max_sample_count := point_count * _SAMPLES_PER_POINT):
        # Stratified sampling: a fixed stride could select a single laser.
        sample_positions = (
            np.arange(max_sample_count) + np.random.default_rng(0).random(max_sample_count)
        ) * (len(point_indices) / max_sample_count)
        point_indices = point_indices[sample_positions.astype(int)]
    sample = xyz[:, point_indices].T
    centre = np.median(sample[:: 1 + len(sample) // 2048], axis=0)
    sample = sample - centre
    sample = sample[np.abs(sample).max(axis=1) <= _OUTLIER_DISTANCE * _compute_radius(sample)]
    return Surface.from_points(_downsample_points(sample, point_count), centre)


def to_ranges_and_directions(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) norms and the (n, 3) unit vectors of the (n, 3) `points`."""
    ranges = np.linalg.norm(points, axis=1)
    return ranges, points / np.maximum(ranges, 1e-300)[:, None]


def _compute_voxel_means(points: np.ndarray, voxel_size: float) -> np.ndarray:
    """Return the (m, 3) centroids of the occupied voxels."""
    return import_small_gicp().voxelgrid_sampling(points, voxel_size).points()[:, :3]


def _compute_radius(points: np.ndarray) -> float:
    """Return the 90th percentile of the nonzero norms of the (n, 3) `points`."""
    distances = np.hypot.reduce(points[:: 1 + len(points) // 2048], axis=1)
    if not distances.any():
        raise ValueError(f"its {len(points)} points coincide; its radius must be above 0")
    return float(np.percentile(distances[distances > 0], 90))


def _downsample_points(points: np.ndarray, point_count: int) -> np.ndarray:
    """Return about `point_count` voxel centroids of `points`, by a search on the voxel size."""
    if len(points) <= point_count * _COUNT_TOLERANCE:
        return np.unique(points, axis=0)
    # Small_gicp's voxel indices have 21 bits.
    min_voxel_size = np.abs(points).max(initial=1) / 2**19
    voxel_size = max(2 * _compute_radius(points) / np.sqrt(point_count), min_voxel_size)
    for _ in range(6):
        means = _compute_voxel_means(points, voxel_size)
        if 1 / _COUNT_TOLERANCE < len(means) / point_count < _COUNT_TOLERANCE:
            break
        voxel_size = max(voxel_size * (len(means) / point_count) ** 0.7, min_voxel_size)
    return means
