"""The parameters that map the integer cells of an octree to coordinates, with their syntax."""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.companding import compand_radially, invert_companding
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.octree.construction import MAX_OCTREE_DEPTH
from octattention_ros.codec.reconstruction import cast_coordinates
from octattention_ros.settings import AXES

_PARAMETERS_SYNTAX = ListSyntax(
    "octree parameters",
    step=float,
    corner_x=int,
    corner_y=int,
    corner_z=int,
    depth=int,
    companding_threshold=float,
    is_surface=bool,
)


class OctreeParameters(NamedTuple):
    """Cell c has its centre at (corner + c)·step, before inverse companding."""

    step: float  # metres
    corner: tuple[int, int, int]  # in steps
    depth: int  # number of levels
    companding_threshold: float = 0.0  # metres; 0 for no companding
    is_surface: bool = False  # whether the model's surface network codes the occupancy

    @property
    def sensor_cell(self) -> np.ndarray:
        """(3,) cell of the origin, clipped: only the direction of a distant origin matters."""
        return np.clip(
            -np.array(self.corner, np.int64), -(1 << MAX_OCTREE_DEPTH), 1 << MAX_OCTREE_DEPTH
        )

    def reconstruct_points(self, cells: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
        """Return x, y and z of the (3, n) `cells`, each cast to its field type in `dtype`."""
        xyz = np.add(cells, np.array(self.corner, float)[:, None], order="C") * self.step
        return cast_coordinates(
            compand_radially(invert_companding, xyz, self.companding_threshold), dtype, self.step
        )

    def compute_error_bound(self, height: int, max_error: float, dtype: np.dtype) -> float:
        """Return the error bound in metres of the node centres `height` levels above the leaves."""
        leaf_error, threshold = max_error or self.step, self.companding_threshold
        if not height:
            return leaf_error
        max_coordinate = (max(map(abs, self.corner)) + (1 << self.depth)) * self.step
        with np.errstate(all="ignore"):
            max_distance = float(
                invert_companding(np.array(max_coordinate * math.sqrt(3)), threshold)
            )
            rounding_errors: list = [
                np.spacing(np.array(max_distance, dtype[axis])) if dtype[axis].kind == "f" else 1
                for axis in AXES
            ]
            error = leaf_error + ((1 << height) - 1) * self.step * math.sqrt(3) / 2
            if threshold:  # both errors are relative to a bound that grows with distance
                error = threshold * np.expm1(error / threshold)
                rounding_errors = [value * threshold / max_distance for value in rounding_errors]
            total_error = error + math.hypot(*rounding_errors)
            return float(np.nan_to_num(total_error, nan=math.inf, posinf=math.inf))


def serialise_octree_parameters(parameters: OctreeParameters) -> bytes:
    """Return the payload that stores `parameters`."""
    return _PARAMETERS_SYNTAX.serialise(
        step=parameters.step,
        corner_x=parameters.corner[0],
        corner_y=parameters.corner[1],
        corner_z=parameters.corner[2],
        depth=parameters.depth,
        companding_threshold=parameters.companding_threshold,
        is_surface=parameters.is_surface,
    )


def parse_octree_parameters(payload: bytes) -> OctreeParameters:
    """Return the parameters in `payload`. Raise ValueError if they are invalid."""
    entries = _PARAMETERS_SYNTAX.parse(payload)
    corner = entries.corner_x, entries.corner_y, entries.corner_z
    if not 0 < entries.step < math.inf:
        raise ValueError(f"octree step must be positive and finite, got {entries.step}")
    if max(map(abs, corner)) >= 1 << 63:
        raise ValueError(f"octree corner must fit int64, got {corner}")
    if not 1 <= entries.depth <= MAX_OCTREE_DEPTH:
        raise ValueError(f"octree depth must be in 1..{MAX_OCTREE_DEPTH}, got {entries.depth}")
    if not 0 <= (threshold := entries.companding_threshold) < math.inf:
        raise ValueError(f"companding_threshold must be finite and at least 0, got {threshold}")
    return OctreeParameters(
        step=entries.step,
        corner=corner,
        depth=entries.depth,
        companding_threshold=threshold,
        is_surface=entries.is_surface,
    )
