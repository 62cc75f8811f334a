"""Conversions and geometric operations for clouds and poses as tensors."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from octattention_ros.registration.surface import Surface


def compute_mean_spacing(source: Surface, target: Surface) -> float:
    """Return the length unit of the tensors of `source` and `target`."""
    return (source.spacing + target.spacing) / 2


def surface_to_tensor(surface: Surface, spacing: float) -> Tensor:
    """Return the (1, n, 6) positions, in units of `spacing`, and normals of `surface`."""
    return torch.from_numpy(np.hstack([surface.points / spacing, surface.normals])).float()[None]


def pose_to_tensor(transform: np.ndarray, spacing: float) -> Tensor:
    """Convert a (4, 4) `transform` to a (1, 3, 4) pose in units of `spacing`."""
    return torch.from_numpy(transform[:3] / [1, 1, 1, spacing]).float()[None]


def pose_to_array(pose: Tensor, spacing: float) -> np.ndarray:
    """Convert a (1, 3, 4) `pose` in units of `spacing` to a (4, 4) transform."""
    return np.vstack([pose[0].double().numpy() * [1, 1, 1, spacing], [0, 0, 0, 1]])


def transform_cloud(cloud: Tensor, pose: Tensor) -> Tensor:
    """Apply the (batch, 3, 4) `pose` to a (batch, n, 6) cloud or to (batch, n, 3) positions."""
    rotated = (cloud.unflatten(-1, (-1, 3)).flatten(1, 2) @ pose[..., :3].mT).view_as(cloud)
    return torch.cat([rotated[..., :3] + pose[:, None, :, 3], rotated[..., 3:]], -1)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return the rows `index` (batch, ...) of `values` (batch, n, c), as (batch, ..., c)."""
    batch_size, row_count, _ = values.shape
    flat_index = (
        index.flatten(1) + row_count * torch.arange(batch_size, device=index.device)[:, None]
    )
    return values.flatten(0, 1).index_select(0, flat_index.flatten()).view(*index.shape, -1)


def compute_pairwise_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the (batch, n, m) distances between the points of two clouds."""
    return torch.cdist(first[..., :3], second[..., :3])


@torch.no_grad()
def find_nearest_neighbours(queries: Tensor, cloud: Tensor, neighbour_count: int) -> Tensor:
    """Return (batch, queries, neighbour_count) indices into `cloud`, nearest first.

    The indices repeat cyclically if `cloud` has fewer points.
    """
    if neighbour_count > (point_count := cloud.shape[1]):
        return find_nearest_neighbours(queries, cloud, point_count)[
            ..., torch.arange(neighbour_count, device=cloud.device) % point_count
        ]
    if not cloud.is_cpu:
        return (
            compute_pairwise_distances(queries, cloud).topk(neighbour_count, largest=False).indices
        )
    pairs = zip(queries[..., :3].numpy(), cloud[..., :3].numpy(), strict=True)
    indices = np.stack(
        [KDTree(points).query(query_points, neighbour_count)[1] for query_points, points in pairs]
    )
    return torch.from_numpy(indices).view(*queries.shape[:2], neighbour_count)
