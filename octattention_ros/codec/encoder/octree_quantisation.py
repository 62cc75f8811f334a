"""Selects the grid of an octree, and quantises points to its cells."""

import decimal
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.companding import ErrorBound, apply_companding, compand_radially
from octattention_ros.codec.float_quantisation import detect_unit
from octattention_ros.codec.octree.construction import MAX_OCTREE_DEPTH, build_octree
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.reconstruction import (
    ERROR_BOUND_MARGIN,
    MAX_COORDINATE,
    check_error_bound,
)
from octattention_ros.jit import jit_kernel
from octattention_ros.settings import AXES

# Steps of four decimal digits keep decoded coordinates on a decimal grid, which LAS can store.
_STEP_DIGITS = decimal.Context(prec=4, rounding=decimal.ROUND_DOWN)
_MIN_GRID_DETECTION_POINTS = 32
_FLOAT_TYPES = np.dtype(np.float32), np.dtype(np.float64)
# A voxelised surface has about 4 leaves per parent node, and the far rings of a LiDAR have 1.
_MIN_SURFACE_LEAVES_PER_PARENT = 2.5


class QuantisedPoints(NamedTuple):
    parameters: OctreeParameters
    is_quantised: np.ndarray  # (n,) bool: which of the input points have a cell
    cells: np.ndarray  # (3, m) int32 cells of those points
    reconstructed_xyz: list[np.ndarray]  # (m,) x, y and z as they will be decoded; [] if m is 0


def build_octree_partition(
    points: np.ndarray, xyz: np.ndarray, candidate_mask: np.ndarray, bound: ErrorBound
) -> OctreePartition | None:
    """Return the octree of the points of `candidate_mask` that it can hold within `bound`.

    `points` is the (n,) structured array, and `xyz` its (3, n) float64 coordinates. Return None
    if the octree would be empty.
    """
    parameters, is_quantised, cells, reconstructed_xyz = quantise_points(
        xyz, candidate_mask, points.dtype, bound
    )
    if not reconstructed_xyz:
        return None
    octree, point_indices = build_octree(cells, parameters.depth), np.flatnonzero(is_quantised)
    if not bound.max_error:  # the residuals section restores the original values
        reconstructed_xyz = [points[axis][point_indices] for axis in AXES]
    return OctreePartition(
        sensor_model=None,
        point_indices=point_indices,
        reconstructed_xyz=reconstructed_xyz,
        parameters=parameters,
        occupancy=octree.occupancy,
        leaf_cells=cells.take(octree.first_point_indices, axis=1),
        leaf_indices=octree.leaf_indices,
    )


def create_surface_candidate(partition: OctreePartition) -> OctreePartition | None:
    """Return `partition` marked for the surface network, or None if it is too sparse for that."""
    leaf_count, parent_count = partition.leaf_cells.shape[1], len(partition.occupancy[-1])
    if leaf_count < _MIN_SURFACE_LEAVES_PER_PARENT * parent_count:
        return None
    return replace(partition, parameters=partition.parameters._replace(is_surface=True))


def select_grid_step(xyz: np.ndarray, dtype: np.dtype, max_error: float) -> float:
    """Return the largest step in metres for `max_error`, or the cloud's grid step if larger."""
    cell_diagonal = 2 * min(max_error, MAX_COORDINATE)
    step = float(_STEP_DIGITS.create_decimal(cell_diagonal / math.sqrt(3)))
    if xyz.shape[1] < _MIN_GRID_DETECTION_POINTS:
        return step
    float_dtype = dtype[AXES[0]] if dtype[AXES[0]].kind == "f" else np.dtype(float)
    with np.errstate(over="ignore"):
        sample = xyz[:, :: xyz.shape[1] // 256 | 1].ravel().astype(float_dtype.newbyteorder("="))
    return detect_unit(sample, step) or step


def quantise_points(
    xyz: np.ndarray, candidate_mask: np.ndarray, dtype: np.dtype, bound: ErrorBound
) -> QuantisedPoints:
    """Quantise those points of `candidate_mask` whose reconstruction is within `bound`.

    `xyz` is (3, n) float64, and `dtype` is the point type that the decoder casts to. With a
    `max_error` of 0 the reconstruction is only within one step, and needs residuals.
    """
    return _quantise_all_points(xyz, candidate_mask, dtype, bound) or _quantise_and_filter_points(
        xyz, candidate_mask, dtype, bound
    )


def _quantise_all_points(
    xyz: np.ndarray, candidate_mask: np.ndarray, dtype: np.dtype, bound: ErrorBound
) -> QuantisedPoints | None:
    """Handle the usual case in few passes: one float type, a constant bound, and no outlier."""
    if bound.sharp_within or not candidate_mask.any():  # an empty cloud may have no fields
        return None
    axis_type = dtype[AXES[0]]
    if axis_type in _FLOAT_TYPES and all(dtype[axis] == axis_type for axis in AXES):
        points = (
            np.ascontiguousarray(xyz)
            if candidate_mask.all()
            else xyz.compress(candidate_mask, axis=1)
        )
        step = select_grid_step(points, dtype, bound.max_error)
        extremes = np.array([points.min(axis=1), points.max(axis=1)])
        if np.abs(extremes).max() < MAX_COORDINATE * min(step, 1):
            corner, opposite = np.rint(extremes / step)
            depth = max(int((opposite - corner).max()).bit_length(), 1)
            cells, decoded = np.empty(points.shape, np.int32), np.empty(points.shape, axis_type)
            max_error = bound.max_error or step
            if depth <= MAX_OCTREE_DEPTH and _quantise_and_verify(
                points, step, corner, max_error, cells, decoded
            ):
                x, y, z = map(int, corner)
                return QuantisedPoints(
                    OctreeParameters(step, (x, y, z), depth),
                    candidate_mask.copy(),
                    cells,
                    list(decoded),
                )
    return None


@jit_kernel
def _quantise_and_verify(
    xyz: np.ndarray,
    step: float,
    corner: np.ndarray,
    max_error: float,
    cells: np.ndarray,
    decoded: np.ndarray,
) -> bool:
    """Fill (3, n) `cells` and `decoded`. Return whether all points are valid and in bounds."""
    for axis in range(3):
        for point in range(xyz.shape[1]):
            cell = np.rint(xyz[axis, point] / step) - corner[axis]
            cells[axis, point], decoded[axis, point] = cell, (cell + corner[axis]) * step + 0.0
    failure_count, scale = 0, 1 / max_error
    for point in range(xyz.shape[1]):
        if (decoded[0, point] == 0) & (decoded[1, point] == 0) & (decoded[2, point] == 0):
            is_origin = True
            for axis in range(3):
                is_origin &= cells[axis, point] == -corner[axis]
            decoded[0, point] = step / 1024 * is_origin  # 0/0/0 would read as a missing return
            failure_count += decoded[0, point] == 0
    for point in range(xyz.shape[1]):
        squared_error = 0.0
        for axis in range(3):
            error = (decoded[axis, point] - xyz[axis, point]) * scale
            squared_error += error * error
        failure_count += not squared_error < ERROR_BOUND_MARGIN * ERROR_BOUND_MARGIN
    return failure_count == 0


def _quantise_and_filter_points(
    xyz: np.ndarray, candidate_mask: np.ndarray, dtype: np.dtype, bound: ErrorBound
) -> QuantisedPoints:
    xyz, is_quantised = xyz.compress(candidate_mask, axis=1), candidate_mask.copy()
    step, threshold = (
        select_grid_step(xyz, dtype, bound.max_error),
        bound.compute_companding_threshold(),
    )
    empty_result = QuantisedPoints(
        OctreeParameters(step, (0, 0, 0), 1), candidate_mask & False, np.empty((3, 0), np.int32), []
    )

    def filter_points(keep_mask: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        """Apply `keep_mask` to `is_quantised` and to the last axis of each of `arrays`."""
        if keep_mask.all():
            return list(arrays)
        is_quantised[np.flatnonzero(is_quantised)[~keep_mask]] = False
        return [values.compress(keep_mask, axis=-1) for values in arrays]

    (xyz,) = filter_points((np.abs(xyz) < MAX_COORDINATE * min(step, 1)).all(axis=0), xyz)
    if not xyz.size:
        return empty_result
    cells = np.rint(compand_radially(apply_companding, xyz, threshold) / step)
    if np.ptp(cells, axis=1).max() >= 1 << MAX_OCTREE_DEPTH:  # the extent exceeds one octree
        median_index = np.abs(cells - np.median(cells, axis=1, keepdims=True)).max(axis=0).argmin()
        offsets = np.abs(cells - cells[:, [median_index]])
        xyz, cells = filter_points((offsets < 1 << (MAX_OCTREE_DEPTH - 1)).all(axis=0), xyz, cells)
    x, y, z = corner = cells.min(axis=1)
    cells = (cells - corner[:, None]).astype(np.int32, order="C")
    depth = max(int(cells.max()).bit_length(), 1)
    parameters = OctreeParameters(step, (int(x), int(y), int(z)), depth, threshold)

    # The reconstruction guarantee rests on this check of the decoder's own computation.
    reconstructed_xyz = parameters.reconstruct_points(cells, dtype)
    effective_bound = bound if bound.max_error else ErrorBound(step)
    is_within_bound = check_error_bound(reconstructed_xyz, xyz, effective_bound)
    cells, *reconstructed_xyz = filter_points(is_within_bound, cells, *reconstructed_xyz)
    if not cells.size:
        return empty_result
    return QuantisedPoints(parameters, is_quantised, cells, reconstructed_xyz)
