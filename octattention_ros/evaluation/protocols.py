"""The quantisation grids of the OctAttention paper's protocols, in the input cloud's units."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_HIGH_RATE_HALF_EXTENT, _HIGH_RATE_PEAK = 200.0, 59.70  # metres


class QuantisationGrid(NamedTuple):
    """A grid of cubic cells, and the normalisation of the metrics that are measured on it."""

    step: float
    origin: np.ndarray  # (3,) centre of one cell
    peak: float = 1.0  # PSNR peak value
    unit: float = 1.0  # divides the chamfer distance

    @property
    def max_error(self) -> float:
        """Half the diagonal of a cell."""
        return self.step * math.sqrt(3) / 2

    @property
    def translation(self) -> np.ndarray:
        """The (3,) cell centre that is nearest to (0, 0, 0)."""
        return self.origin - np.rint(self.origin / self.step) * self.step

    def compute_cell_centres(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (m, 3) centres of the cells that (n, 3) `xyz` occupies."""
        return np.unique(np.rint((xyz - self.origin) / self.step), axis=0) * self.step + self.origin


def create_normalised_grid(xyz: np.ndarray, depth: int) -> QuantisationGrid:
    """Return the `depth`-bit grid of (n, 3) `xyz` centred on its mean and scaled into [-1, 1]³."""
    if not (half_extent := float(np.abs(xyz - xyz.mean(axis=0)).max())):
        raise ValueError("the cloud cannot be normalised: all of its points coincide")
    step = 2 * half_extent / (2**depth - 1)
    return QuantisationGrid(step, xyz.min(axis=0), peak=half_extent, unit=half_extent)


def create_high_rate_grid(_xyz: np.ndarray, depth: int) -> QuantisationGrid:
    """Return the `depth`-bit grid over [-200 m, 200 m]³."""
    step = 2 * _HIGH_RATE_HALF_EXTENT / (2**depth - 1)
    return QuantisationGrid(step, np.full(3, -_HIGH_RATE_HALF_EXTENT), _HIGH_RATE_PEAK)


def detect_voxel_grid(xyz: np.ndarray) -> QuantisationGrid:
    """Return the coarsest grid that contains all of the (n, 3) integer coordinates `xyz`."""
    if not (is_integer := np.isfinite(xyz) & (xyz == np.rint(xyz))).all():
        raise ValueError(
            f"the cloud is not voxelised: coordinates must be integers, got {xyz[~is_integer][0]}"
        )
    origin = xyz.min(axis=0)
    step = float(np.gcd.reduce((xyz - origin).astype(np.int64), axis=None) or 1)
    return QuantisationGrid(step, origin)


class EvaluationProtocol(NamedTuple):
    """A lossy protocol: its grid for a cloud and a depth, and its default depths."""

    create_grid: Callable[[np.ndarray, int], QuantisationGrid]
    depths: range


LIDAR_PROTOCOLS = {
    "paper": EvaluationProtocol(create_normalised_grid, range(8, 13)),
    "high-rate": EvaluationProtocol(create_high_rate_grid, range(11, 17)),
}
