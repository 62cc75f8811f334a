"""Selects the range step of a range image, and quantises points to range bins and residuals."""

import math
from dataclasses import replace

import numpy as np

from octattention_ros.cloud import compute_valid_mask, gather_coordinates
from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.encoder.lossless_range_quantisation import quantise_losslessly
from octattention_ros.codec.encoder.row_quantisation import QuantisedRows, quantise_rows
from octattention_ros.codec.encoder.sensor_model_quantisation import quantise_sensor_model
from octattention_ros.codec.range_image.cell_states import (
    CELL_OFF_RAY,
    CELL_RETURN,
    CELL_ZERO_RANGE,
    find_occupied_cells,
    gather_cells,
)
from octattention_ros.codec.range_image.image import (
    NO_RETURN,
    assign_row_parities,
    create_empty_range_image,
)
from octattention_ros.codec.range_image.parameters import (
    MAX_ERROR_BOUND,
    MIN_ERROR_BOUND,
    diagnose_sensor_model,
)
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.codec.range_image.projection import (
    compute_ray_coordinates,
    create_reconstruction,
    finish_reconstruction,
)
from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.codec.reconstruction import (
    ERROR_BOUND_MARGIN,
    check_error_bound,
    get_coordinate_type,
)
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.grid_assignment import SensorFit
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile, subsample_indices

_SAMPLE_CELL_COUNT = 2000
_MAX_RAY_OFFSET = 0.25  # metres between a ray and the sensor's origin
_MAX_STEP_DEVIATION = 0.03  # relative; within it, the reference frame's range step is reused
_STEP_FRACTIONS = 1 - np.geomspace(2e-4, 0.3, 24)  # candidate range steps, over twice the bound


def build_range_image_partition(
    fit: SensorFit,
    xyz: np.ndarray,
    valid_mask: np.ndarray,
    dtype: np.dtype,
    bound: ErrorBound,
    reference_step: float = 0.0,
) -> RangeImagePartition | None:
    """Return the range image of the valid points that the rays of `fit` hold within `bound`.

    `xyz` is (3, n) float64, and `dtype` is the point type that the decoder casts to.
    `reference_step` is the reference frame's range step in metres, or 0. Return None if the
    range image would be empty.
    """
    max_error = bound.max_error
    if not MIN_ERROR_BOUND < max_error < MAX_ERROR_BOUND or diagnose_sensor_model(fit.sensor_model):
        return None

    cell_point_indices = fit.grid.point_indices
    cell_states, row_parities = _assign_cell_states(cell_point_indices, valid_mask)
    if not (sample_cells := _sample_returns(cell_states)).size:
        return None
    sample_xyz = gather_coordinates(xyz, gather_cells(cell_point_indices, sample_cells))

    # Quantise the sensor model, and project a sample onto its decoded rays.
    rms_range, magnitude = _measure_returns(fit.sensor_model, sample_xyz)
    rounding_margin = compute_rounding_margin(magnitude, dtype["x"])
    target_error = max(max_error * ERROR_BOUND_MARGIN - rounding_margin, max_error / 2)
    parameters, calibration = quantise_sensor_model(
        fit, row_parities, target_error, rms_range + max_error
    )
    sensor_model, threshold = calibration.sensor_model, 0.0
    if bound.sharp_within:
        max_ray_offset = np.linalg.norm(sensor_model.pose[:, :3], axis=1).sum() + _MAX_RAY_OFFSET
        threshold = float(bound.compute_companding_threshold(max_ray_offset))

    # Select the range step. With the reference's step, a static point keeps its range bin.
    ray_coordinates = compute_ray_coordinates(sensor_model, sample_cells, sample_xyz)
    step = select_range_step(ray_coordinates, target_error)
    is_similar_step = abs(reference_step - step) < _MAX_STEP_DEVIATION * step
    if is_similar_step and reference_step < 2 * target_error:
        step = reference_step
    parameters = parameters._replace(range_step=step, companding_threshold=threshold)

    # Quantise the points, and keep those whose reconstruction is within the bound.
    image = create_empty_range_image(sensor_model, step, row_parities)
    capacity = min(cell_states.size, len(valid_mask))
    rows = QuantisedRows(
        cell_states,
        image.ranges,
        image.column_shifts,
        np.empty(capacity, np.int32),
        np.empty(capacity, np.int32),
        np.empty((capacity, 3), np.int16),
    )
    reconstruction = create_reconstruction(sensor_model, parameters, dtype, capacity)
    bound = ErrorBound(float(max_error), float(bound.sharp_within))
    count = quantise_rows(
        reconstruction, cell_point_indices, np.ascontiguousarray(xyz), target_error, bound, rows
    )
    partition = RangeImagePartition(
        sensor_model=sensor_model,
        point_indices=rows.point_indices[:count],
        reconstructed_xyz=finish_reconstruction(reconstruction, dtype, count),
        parameters=parameters,
        start_columns=calibration.start_columns,
        range_image=image,
        cell_states=cell_states,
        cell_point_indices=cell_point_indices,
        range_bins=rows.range_bins[:count],
        position_residuals=rows.residuals[:count],
    )
    if get_coordinate_type(dtype) not in (np.float32, np.float64):  # rounded only after the check
        original_xyz = gather_coordinates(xyz, partition.point_indices)
        is_within_bound = check_error_bound(partition.reconstructed_xyz, original_xyz, bound)
        partition = _keep_points(partition, is_within_bound)
    return partition if len(partition.point_indices) else None


def build_lossless_partition(
    fit: SensorFit, xyz: np.ndarray, valid_mask: np.ndarray
) -> RangeImagePartition | None:
    """Return the range image that best predicts the valid points, or None if it would be empty.

    Its `reconstructed_xyz` is empty, and its last bits are the only source of coordinates.
    """
    if diagnose_sensor_model(fit.sensor_model):
        return None
    cell_states, row_parities = _assign_cell_states(fit.grid.point_indices, valid_mask)
    if not (cells := find_occupied_cells(cell_states)).size:
        return None
    point_indices = gather_cells(fit.grid.point_indices, cells)
    parameters, calibration, range_bins, azimuth_steps = quantise_losslessly(
        fit, row_parities, cells, gather_coordinates(xyz, point_indices)
    )
    image = create_empty_range_image(calibration.sensor_model, parameters.range_step, row_parities)
    image.ranges[cells[0], cells[1] + image.column_shifts[cells[0]]] = range_bins
    cell_states[tuple(cells[:, range_bins == 0])] = CELL_ZERO_RANGE
    is_on_ray = range_bins >= 0
    partition = RangeImagePartition(
        sensor_model=calibration.sensor_model,
        point_indices=point_indices,
        reconstructed_xyz=[],
        parameters=parameters,
        start_columns=calibration.start_columns,
        range_image=image,
        cell_states=cell_states,
        cell_point_indices=fit.grid.point_indices,
        range_bins=range_bins,
        position_residuals=np.zeros((len(range_bins), 3), np.int16),
        azimuth_steps=azimuth_steps[is_on_ray],
    )
    return _keep_points(partition, is_on_ray) if is_on_ray.any() else None


def _keep_points(partition: RangeImagePartition, keep_mask: np.ndarray) -> RangeImagePartition:
    """Return `partition` without the points outside the (n,) `keep_mask`; its cells are shared."""
    if keep_mask.all():
        return partition
    rows, columns = find_occupied_cells(partition.cell_states)[:, ~keep_mask]
    image = partition.range_image
    image.ranges[rows, columns + image.column_shifts[rows]] = NO_RETURN
    partition.cell_states[rows, columns] = CELL_OFF_RAY
    return replace(
        partition,
        point_indices=partition.point_indices[keep_mask],
        reconstructed_xyz=[values[keep_mask] for values in partition.reconstructed_xyz],
        range_bins=partition.range_bins[keep_mask],
        position_residuals=partition.position_residuals[keep_mask],
    )


def _assign_cell_states(
    cell_point_indices: np.ndarray, valid_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, columns) cell states before quantisation, and the (rows,) parities."""
    is_return = cell_point_indices >= 0
    cell_states = is_return.astype(np.uint8)
    if np.count_nonzero(valid_mask) < len(valid_mask):
        is_return = _look_up_validity(valid_mask, cell_point_indices)
    row_parities = assign_row_parities(is_return)
    cell_states += is_return.view(np.uint8) * np.uint8(CELL_RETURN - CELL_OFF_RAY)
    return cell_states, row_parities


@jit_kernel
def _look_up_validity(valid_mask: np.ndarray, cell_point_indices: np.ndarray) -> np.ndarray:
    """Return the (rows, columns) mask of the cells that hold a valid point."""
    is_return = np.empty(cell_point_indices.shape, np.bool_)
    for row in range(len(is_return)):
        for column in range(is_return.shape[1]):
            point_index = cell_point_indices[row, column]
            is_return[row, column] = (point_index >= 0) & valid_mask[np.uint32(max(point_index, 0))]
    return is_return


def _sample_returns(cell_states: np.ndarray) -> np.ndarray:
    """Return the (2, m) int32 cells of a sample of the returns, row by row."""
    flat_states = cell_states.reshape(-1)
    indices = subsample_indices(len(flat_states), _SAMPLE_CELL_COUNT)
    if len(indices := indices[flat_states[indices] == CELL_RETURN]) < _SAMPLE_CELL_COUNT // 4:
        indices = np.flatnonzero(flat_states == CELL_RETURN)
        indices = indices[subsample_indices(len(indices), _SAMPLE_CELL_COUNT // 2)]
    return np.array(np.divmod(indices, cell_states.shape[1]), np.int32)


def compute_cell_ranges(fit: SensorFit, xyz: np.ndarray) -> np.ndarray:
    """Return the (rows, columns) unquantised ranges of `xyz` in metres; NaN for no return."""
    point_indices = fit.grid.point_indices
    cells = np.array(np.nonzero(point_indices >= 0), np.int32)
    cell_xyz = xyz.take(point_indices[cells[0], cells[1]], axis=1)
    point_ranges = compute_ray_coordinates(fit.sensor_model, cells, cell_xyz)[0]
    cell_ranges = np.full(point_indices.shape, np.nan)
    cell_ranges[cells[0], cells[1]] = np.where(compute_valid_mask(cell_xyz), point_ranges, np.nan)
    return cell_ranges


def _measure_returns(sensor_model: SpinningSensorModel, xyz: np.ndarray) -> tuple[float, float]:
    """Return the RMS range and the 90th percentile of the coordinate magnitude, in metres."""
    offsets = xyz - sensor_model.pose[0, :3, None]
    squared_ranges = np.einsum("an,an->n", offsets, offsets)
    mean_square = np.minimum(squared_ranges, estimate_quantile(squared_ranges, 0.99)).mean()
    return math.sqrt(mean_square), estimate_quantile(np.abs(xyz).max(0), 0.9)


def compute_rounding_margin(magnitude: float, dtype: np.dtype) -> float:
    """Return one ULP of a float `dtype` at `magnitude`, or 0 for an integer `dtype`."""
    if dtype.kind != "f":
        return 0.0
    return float(np.spacing(np.array(min(magnitude, float(np.finfo(dtype).max) / 2), dtype)))


def select_range_step(ray_coordinates: np.ndarray, max_error: float) -> float:
    """Return the step in metres that minimises the estimated bits of ranges and residuals.

    A larger step makes ranges cheaper, but leaves less of `max_error` for the transverse error,
    so that more points need a position residual.
    """
    transverse_sample = ray_coordinates[1:, :: ray_coordinates.shape[1] // 2048 | 1]
    squared_errors = np.square(transverse_sample / max_error).sum(axis=0)
    radial_margins = np.sort(np.sqrt(1 - squared_errors[squared_errors < 1]))
    # A point needs a residual with the probability 1 - margin / fraction, if that is positive.
    point_counts = np.searchsorted(radial_margins, _STEP_FRACTIONS)
    margin_sums = np.append(0, radial_margins.cumsum())[point_counts]
    residual_counts = point_counts - margin_sums / _STEP_FRACTIONS
    residual_rates = residual_counts / len(squared_errors) + 1e-9
    residual_bits = residual_rates * (1 + math.log2(math.e) - np.log2(residual_rates))
    total_bits = residual_bits - 0.7 * np.log2(_STEP_FRACTIONS)
    return 2 * max_error * float(_STEP_FRACTIONS[total_bits.argmin()])
