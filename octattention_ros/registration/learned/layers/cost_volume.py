"""Cost volumes: the match score of each source point for each displacement of a grid."""

import torch
from torch import Tensor, nn

from octattention_ros.registration.learned.layers.cloud_tensors import find_nearest_neighbours
from octattention_ros.registration.learned.layers.features import FeatureCloud, create_mlp

_NEIGHBOUR_COUNT = 6
_HIDDEN_WIDTH = 16


class CostVolume(nn.Module):
    """Sums one Gaussian per nearby target point, with parameters predicted from both features."""

    def __init__(self, width: int, grid_size: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.source_projection = nn.Linear(width, _HIDDEN_WIDTH)
        self.target_projection = nn.Linear(width, _HIDDEN_WIDTH)
        self.gaussian_head = create_mlp(2 * _HIDDEN_WIDTH + 2, 2 * _HIDDEN_WIDTH, 4)
        self.regulariser = nn.Sequential(
            nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 1, 3, padding=1)
        )
        self.grid: Tensor  # (side³, 3), from -1 to 1
        axis = torch.linspace(-1, 1, grid_size)
        self.register_buffer("grid", torch.cartesian_prod(axis, axis, axis), persistent=False)

    def forward(
        self, source: FeatureCloud, target: FeatureCloud, motions: Tensor, search_radius: Tensor
    ) -> Tensor:
        """Return (batch, n, grid_size³) scores.

        Grid cell g displaces a point by `search_radius`·`motions`·g. `motions` broadcasts to
        (batch, n, 3, 3), and `search_radius` is (batch, 1, 1).
        """
        neighbours = target._replace(features=self.target_projection(target.features))
        indices = find_nearest_neighbours(source.cloud, target.cloud, _NEIGHBOUR_COUNT)
        neighbours = neighbours.select_points(indices)  # (batch, n, j, ...)
        cloud = source.cloud[:, :, None].expand_as(neighbours.cloud)
        search_radius = search_radius[..., None]
        source_features = self.source_projection(source.features)[:, :, None]
        cosine = (cloud[..., 3:] * neighbours.cloud[..., 3:]).sum(-1, keepdim=True).abs()
        pair_features = [
            source_features + neighbours.features,
            source_features * neighbours.features,
            cosine,
            search_radius.log().expand_as(cosine),
        ]
        log_amplitude, precisions = self.gaussian_head(torch.cat(pair_features, -1)).tensor_split(
            [1], -1
        )
        precisions = (3 * (precisions / 3).tanh()).exp()

        # A residual is linear in (g, 1), so its square is a product with the grid's 16 monomials.
        steps = (search_radius * motions)[:, :, None].expand(*cloud.shape[:3], 3, 3)
        # (batch, n, j, 3, 4)
        residuals = torch.cat([steps, (cloud - neighbours.cloud)[..., :3, None]], -1)
        normals = torch.stack([cloud[..., 3:], neighbours.cloud[..., 3:]], -2)
        plane_residuals = (normals[..., None] * residuals[..., None, :, :]).sum(-2) / search_radius[
            ..., None
        ]
        quadratic_forms = torch.cat(
            [
                4 * _compute_outer_products(plane_residuals),
                _compute_outer_products(residuals).sum(-2, keepdim=True) / 2,
            ],
            -2,
        )
        monomials = _compute_outer_products(nn.functional.pad(self.grid, (0, 1), value=1))
        costs = (precisions[..., None] * quadratic_forms).sum(-2) @ monomials.T
        return (log_amplitude + 1 - costs).clamp(-20, 20).exp().sum(2).log1p()

    def regularise(self, volumes: Tensor) -> Tensor:
        """Centre the (..., grid_size³) `volumes` and apply a residual 3D convolution."""
        volumes = volumes - volumes.mean(-1, keepdim=True)
        cubes = volumes.reshape(-1, 1, self.grid_size, self.grid_size, self.grid_size)
        return volumes + self.regulariser(cubes).view_as(volumes)


def _compute_outer_products(vectors: Tensor) -> Tensor:
    """Return the flattened outer product, (..., k²), of each (..., k) vector with itself."""
    return (vectors[..., :, None] * vectors[..., None, :]).flatten(-2)
