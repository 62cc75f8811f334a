"""Inter prediction of a range image from its reference frame.

The prediction has several layers, each of the range image's shape. Ranges are in quarter bins; 0
means no prediction.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.companding import apply_companding
from octattention_ros.codec.motion_compensation import UNITS_PER_METRE, QuantisedPose
from octattention_ros.codec.range_image.image import (
    ANGLE_BITS,
    FULL_ROTATION,
    MAX_RANGE_BIN,
    UNKNOWN_RANGE,
    RangeImage,
    compute_azimuth_step,
)
from octattention_ros.codec.range_image.parameters import RangeImageParameters
from octattention_ros.codec.range_image.reprojection import (
    MAX_FIXED_POINT_RANGE,
    ReferenceReturns,
    reproject_ranges,
)
from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.jit import jit_helper, jit_kernel

# MOTION_COMPENSATED is the ray's intersection with the motion-compensated reference surface, and
# SECOND_CANDIDATE the alternative to it. RING_PROXIMITY classifies the angle to the nearest
# reference ring. The other layers ignore motion: COLOCATED is the same ray's range in the reference
# frame, PREVIOUS_MEAN is that frame's TEMPORAL_MEAN, and TEMPORAL_MEAN averages the two.
MOTION_COMPENSATED, TEMPORAL_MEAN, COLOCATED, PREVIOUS_MEAN, SECOND_CANDIDATE, RING_PROXIMITY = (
    range(6)
)
RangeInterPrediction = np.ndarray | None  # from `compute_inter_prediction`; None if intra-coded
_LAYER_COUNT = 6
_MAX_PREDICTION = 4 * MAX_RANGE_BIN
_NOISE_THRESHOLD = 14  # quarter bins; ranges within this are averaged
_SCALE_BITS = 28
_SECTOR_BITS = 8  # the column lookup has sectors of 2⁻¹² rad


class CalibratedRangeImage(NamedTuple):
    """A range image with the sensor model and the quantisation, in metres, that it was coded in."""

    sensor_model: SpinningSensorModel
    range_step: float
    companding_threshold: float
    range_image: RangeImage

    @classmethod
    def from_parameters(
        cls, parameters: RangeImageParameters, range_image: RangeImage
    ) -> "CalibratedRangeImage":
        """Combine `range_image` with the decoded `parameters`."""
        return cls(
            parameters.decode_sensor_model()[0],
            parameters.range_step,
            parameters.companding_threshold,
            range_image,
        )


class ReferenceRangeImage(NamedTuple):
    """The decoded range image partition of a reference frame."""

    calibrated_image: CalibratedRangeImage
    cells: np.ndarray  # (2, n) row and column of each return, row by row
    xyz: np.ndarray  # (3, n) float64
    temporal_mean: np.ndarray | None  # the TEMPORAL_MEAN layer it was coded with; None if intra


def compute_inter_prediction(
    reference: ReferenceRangeImage,
    pose: QuantisedPose,
    current: CalibratedRangeImage,
    thread_pool: ThreadPool,
) -> np.ndarray:
    """Return the (6, rows + 1, width) int32 prediction layers of `current` from `reference`.

    `pose` is the motion between the frames. Only the layout of `current` is used, not its range
    bins.
    """
    reference_image, range_image = reference.calibrated_image, current.range_image
    inter_prediction = np.zeros((_LAYER_COUNT, *range_image.ranges.shape), np.int32)
    previous_mean = (
        np.zeros_like(reference_image.range_image.ranges)
        if reference.temporal_mean is None
        else reference.temporal_mean
    )
    reference_rows = _match_reference_rows(range_image, reference_image.range_image)
    column_lookup = _build_column_lookup(reference_image.range_image)
    _fill_static_layers(
        range_image,
        reference_image.range_image,
        previous_mean,
        reference_rows,
        column_lookup,
        _to_fixed_point_scale(reference_image.range_step / current.range_step),
        inter_prediction,
    )

    expected_ranges = _scale_image(
        inter_prediction[COLOCATED],
        _to_fixed_point_scale(current.range_step * UNITS_PER_METRE / 4),
        MAX_FIXED_POINT_RANGE,
    )
    fixed_point_ranges, inter_prediction[RING_PROXIMITY] = reproject_ranges(
        ReferenceReturns(
            reference_image.sensor_model,
            reference_image.range_image,
            reference.cells,
            reference.xyz,
        ),
        pose,
        current.sensor_model,
        range_image,
        expected_ranges,
        thread_pool,
    )
    if current.companding_threshold:
        companded_ranges = apply_companding(
            fixed_point_ranges, current.companding_threshold * UNITS_PER_METRE
        )
        fixed_point_ranges = np.fmin(companded_ranges, MAX_FIXED_POINT_RANGE).astype(np.int32)
    quarter_bin_scale = _to_fixed_point_scale(4 / (current.range_step * UNITS_PER_METRE))
    inter_prediction[MOTION_COMPENSATED], inter_prediction[SECOND_CANDIDATE] = (
        _scale_image(layer_ranges, quarter_bin_scale, _MAX_PREDICTION)
        for layer_ranges in fixed_point_ranges
    )
    return inter_prediction


def project_colocated(
    range_image: RangeImage, reference_image: RangeImage, reference_plane: np.ndarray
) -> np.ndarray:
    """Return the cells of `reference_plane` at the rays of `range_image`, or 0 where it has none.

    `reference_plane` has the shape of `reference_image`.
    """
    layers = np.zeros((_LAYER_COUNT, *range_image.ranges.shape), np.int32)
    _fill_static_layers(
        range_image,
        reference_image._replace(ranges=reference_plane),
        np.zeros_like(reference_plane),
        _match_reference_rows(range_image, reference_image),
        _build_column_lookup(reference_image),
        _to_fixed_point_scale(1 / 4),  # from quarter bins
        layers,
    )
    return layers[COLOCATED]


def _to_fixed_point_scale(factor: float) -> int:
    """Return `factor`, limited to 1024, with _SCALE_BITS fractional bits."""
    return round(min(factor, 1024) * (1 << _SCALE_BITS))


@jit_helper
def _scale_value(value: int, scale: int, max_value: int) -> int:
    """Return `value` times the fixed-point `scale`, rounded and limited to `max_value`."""
    return min(value * scale + (1 << _SCALE_BITS - 1) >> _SCALE_BITS, max_value)


@jit_kernel
def _scale_image(image: np.ndarray, scale: int, max_value: int) -> np.ndarray:
    """Apply `_scale_value` to each element of the 2D `image`."""
    scaled_image = np.empty_like(image)
    for row in range(image.shape[0]):
        for column in range(image.shape[1]):
            scaled_image[row, column] = _scale_value(image[row, column], scale, max_value)
    return scaled_image


def _match_reference_rows(range_image: RangeImage, reference_image: RangeImage) -> np.ndarray:
    """Return for each row the reference row of the same laser and echo index, or -1."""
    elevation_differences = np.abs(range_image.elevations[:, None] - reference_image.elevations)
    elevation_differences[range_image.echo_indices[:, None] != reference_image.echo_indices] = (
        FULL_ROTATION
    )
    return np.where(
        elevation_differences.min(axis=1) < 1 << (ANGLE_BITS - 8),
        elevation_differences.argmin(axis=1),
        -1,
    )


def _build_column_lookup(range_image: RangeImage) -> np.ndarray:
    """Return the nearest column for each azimuth sector, or -1 if none is within one step."""
    order = np.argsort(range_image.azimuths % FULL_ROTATION, kind="stable")
    azimuths = np.add.outer(
        (-FULL_ROTATION, 0, FULL_ROTATION), range_image.azimuths[order] % FULL_ROTATION
    ).ravel()
    sector_centres = (2 * np.arange((FULL_ROTATION >> _SECTOR_BITS) + 1) + 1) << (_SECTOR_BITS - 1)
    nearest = np.searchsorted(azimuths[:-1] + azimuths[1:], 2 * sector_centres)
    max_distance = abs(compute_azimuth_step(range_image.azimuths)) + (1 << _SECTOR_BITS)
    return np.where(
        np.abs(azimuths[nearest] - sector_centres) <= max_distance, order[nearest % len(order)], -1
    )


@jit_kernel
def _fill_static_layers(
    range_image: RangeImage,
    reference_image: RangeImage,
    reference_mean: np.ndarray,
    reference_rows: np.ndarray,
    column_lookup: np.ndarray,
    scale: int,
    inter_prediction: np.ndarray,
) -> None:
    """Fill the layers COLOCATED, PREVIOUS_MEAN and TEMPORAL_MEAN of `inter_prediction`.

    `scale` is the reference range step over the current one, in fixed point.
    """
    for row, reference_row in enumerate(reference_rows):
        for column in range(len(range_image.azimuths) if reference_row >= 0 else 0):
            azimuth = (
                range_image.azimuths[column]
                + range_image.azimuth_offsets[row]
                - reference_image.azimuth_offsets[reference_row]
            ) % FULL_ROTATION
            reference_column = column_lookup[azimuth >> _SECTOR_BITS]
            if reference_column < 0:
                continue
            has_no_ray = (
                reference_image.ranges[
                    reference_row, reference_column + reference_image.column_shifts[reference_row]
                ]
                == UNKNOWN_RANGE
            )
            source_index = (
                min(reference_column + has_no_ray, len(reference_image.azimuths) - 1)
                + reference_image.column_shifts[reference_row]
            )
            target_index = column + range_image.column_shifts[row]
            colocated = _scale_value(
                4 * max(reference_image.ranges[reference_row, source_index], 0),
                scale,
                _MAX_PREDICTION,
            )
            previous_mean = _scale_value(
                reference_mean[reference_row, source_index], scale, _MAX_PREDICTION
            )
            is_consistent = (
                min(colocated, previous_mean) > 0
                and abs(colocated - previous_mean) <= _NOISE_THRESHOLD
            )
            temporal_mean = (
                (colocated + previous_mean + (column & 1)) >> 1
                if is_consistent
                else colocated or previous_mean
            )
            inter_prediction[COLOCATED, row, target_index] = colocated
            inter_prediction[PREVIOUS_MEAN, row, target_index] = previous_mean
            inter_prediction[TEMPORAL_MEAN, row, target_index] = temporal_mean
