"""The estimate of a Livox or MEMS scanner, and the quantisation of points on its scan curves."""

from dataclasses import dataclass

import numpy as np

from octattention_ros.cloud import gather_coordinates
from octattention_ros.codec.companding import apply_companding
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.range_image_quantisation import (
    compute_rounding_margin,
    select_range_step,
)
from octattention_ros.codec.encoder.row_quantisation import quantise_ray_coordinates
from octattention_ros.codec.encoder.scan_curve_fit import fit_scan_curves
from octattention_ros.codec.encoder.scan_curve_layout import select_image_layout
from octattention_ros.codec.encoder.sensor_estimate import SensorEstimate
from octattention_ros.codec.partition import ReferenceFrame
from octattention_ros.codec.range_image.cell_order import CellOrder
from octattention_ros.codec.range_image.cell_states import (
    CELL_OFF_RAY,
    CELL_ZERO_RANGE,
    find_occupied_cells,
    gather_cells,
)
from octattention_ros.codec.range_image.parameters import MAX_ERROR_BOUND, MIN_ERROR_BOUND
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.codec.reconstruction import (
    ERROR_BOUND_MARGIN,
    cast_coordinates,
    check_error_bound,
)
from octattention_ros.codec.scan_curves.layout import CellMap
from octattention_ros.codec.scan_curves.parameters import ScanCurveParameters
from octattention_ros.codec.scan_curves.partition import ScanCurvePartition
from octattention_ros.codec.scan_curves.projection import (
    compute_rays,
    project_points,
    reconstruct_points,
)
from octattention_ros.sensors.curves.estimator import FiringFit, apply_calibration, fit_firing_grid

_MAX_EXACT_MISMATCH_RATE = 0.02


@dataclass(frozen=True, eq=False)
class ScanCurveEstimate(SensorEstimate):
    firing_fit: FiringFit

    @classmethod
    def fit(
        cls, sweep: SourceSweep, previous: "ScanCurveEstimate | None"
    ) -> "ScanCurveEstimate | None":
        calibration = previous.firing_fit.calibration if previous else None
        fit = fit_firing_grid(sweep.xyz, sweep.valid_mask, calibration)
        return cls(fit, is_cached=fit.is_cached) if fit else None

    @classmethod
    def fit_from_origin(
        cls, sweep: SourceSweep, trajectory: np.ndarray
    ) -> "ScanCurveEstimate | None":
        origin = trajectory[0]
        if not (fit := fit_firing_grid(sweep.xyz - origin[:, None], sweep.valid_mask, None)):
            return None
        calibration = fit.calibration._replace(origin=fit.calibration.origin + origin)
        return cls(fit._replace(calibration=calibration))

    def track(self, sweep: SourceSweep) -> "ScanCurveEstimate | None":
        fit = apply_calibration(sweep.xyz, sweep.valid_mask, self.firing_fit.calibration)
        return ScanCurveEstimate(fit, is_cached=True) if fit else None

    def build_partitions(
        self, sweep: SourceSweep, reference: ReferenceFrame | None
    ) -> list[SensorPartition]:
        is_supported = MIN_ERROR_BOUND < sweep.settings.max_error < MAX_ERROR_BOUND
        partition = _build_partition(self.firing_fit, sweep) if is_supported else None
        return [partition] if partition else []

    @property
    def is_exact(self) -> bool:
        return self.firing_fit.mismatch_rate < _MAX_EXACT_MISMATCH_RATE

    @property
    def is_conclusive(self) -> bool:
        return False  # scan curves also follow spinning sensors


def _build_partition(fit: FiringFit, sweep: SourceSweep) -> ScanCurvePartition | None:
    """Return the partition of the points that the curves hold within the bound, or None."""
    grid, array, origin = fit.grid, fit.calibration.laser_array, fit.calibration.origin
    bound, dtype = sweep.error_bound, sweep.points.dtype
    has_point = grid.point_indices >= 0
    is_valid = has_point & sweep.valid_mask.take(grid.point_indices)
    cell_states = has_point.view(np.uint8) + 2 * is_valid.view(np.uint8)
    cells = find_occupied_cells(cell_states)
    point_indices = gather_cells(grid.point_indices, cells)
    xyz = gather_coordinates(sweep.xyz, point_indices)

    # Quantise the curves, and project the returns onto their decoded rays.
    rounding_margin = compute_rounding_margin(float(np.abs(xyz[:, ::64]).max()), dtype["x"])
    target_error = max(bound.max_error * ERROR_BOUND_MARGIN - rounding_margin, bound.max_error / 2)
    curves = fit_scan_curves(grid, array, target_error)
    rays = compute_rays(curves, tuple(origin.tolist()), cells)
    ray_coordinates = project_points(rays, xyz)
    if threshold := float(bound.compute_companding_threshold(float(np.linalg.norm(origin)))):
        ray_coordinates[0] = apply_companding(ray_coordinates[0], threshold)
    step = select_range_step(ray_coordinates, target_error)
    layout = select_image_layout(curves, array)
    parameters = ScanCurveParameters(curves, layout, rays.origin, step, threshold)

    # Quantise the points, and keep those whose reconstruction is within the bound.
    range_bins, residuals = quantise_ray_coordinates(ray_coordinates, step, target_error)
    decoded_xyz = cast_coordinates(
        reconstruct_points(rays, parameters, range_bins, residuals), dtype, step
    )
    is_on_ray = (range_bins >= 0) & check_error_bound(decoded_xyz, xyz, bound)
    if not is_on_ray.any():
        return None
    if not is_on_ray.all():
        cell_states[tuple(cells[:, ~is_on_ray])] = CELL_OFF_RAY
        point_indices, range_bins = point_indices[is_on_ray], range_bins[is_on_ray]
        residuals = residuals.compress(is_on_ray, axis=0)
        decoded_xyz = [values[is_on_ray] for values in decoded_xyz]
    cell_range_bins = np.zeros(cell_states.shape, np.int32)
    cell_range_bins[cell_states > CELL_OFF_RAY] = range_bins
    if not range_bins.all():
        cell_states[(cell_states > CELL_OFF_RAY) & (cell_range_bins == 0)] = CELL_ZERO_RANGE
    cell_map = CellMap(curves, layout)
    range_image = cell_map.create_range_image(step)
    range_image.ranges[:-1] = cell_map.fold_cells(cell_range_bins)
    return ScanCurvePartition(
        sensor_model=parameters,
        point_indices=point_indices,
        reconstructed_xyz=decoded_xyz,
        range_image=range_image,
        cell_point_indices=cell_map.fold_cells(grid.point_indices),
        cell_map=cell_map,
        firing_order=CellOrder(cell_states, grid.point_indices),
        range_bins=range_bins,
        position_residuals=residuals,
    )
