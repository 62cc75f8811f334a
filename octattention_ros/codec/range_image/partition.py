"""The range-image partition, and its conversion to and from sections."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.container import Section, SectionType
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    ReferenceFrame,
    find_partition,
)
from octattention_ros.codec.range_image.cell_order import (
    CellOrder,
    CellScan,
    decode_cell_order,
    encode_cell_order,
    reorder_cells,
)
from octattention_ros.codec.range_image.cell_states import (
    find_occupied_cells,
    gather_cells,
)
from octattention_ros.codec.range_image.coders import RangeImageCoder
from octattention_ros.codec.range_image.image import (
    RangeImage,
    create_empty_range_image,
    extract_range_bins,
)
from octattention_ros.codec.range_image.inter_prediction import (
    TEMPORAL_MEAN,
    CalibratedRangeImage,
    RangeInterPrediction,
    ReferenceRangeImage,
    compute_inter_prediction,
    project_colocated,
)
from octattention_ros.codec.range_image.last_bits import (
    QuantisedReturns,
    decode_last_bits,
    encode_last_bits,
)
from octattention_ros.codec.range_image.parameters import (
    DecodedCalibration,
    RangeImageParameters,
    parse_range_image_parameters,
    serialise_range_image_parameters,
)
from octattention_ros.codec.range_image.position_residuals import (
    decode_position_residuals,
    encode_position_residuals,
)
from octattention_ros.codec.range_image.projection import (
    create_reconstruction,
    finish_reconstruction,
    reconstruct_points,
)
from octattention_ros.codec.range_image.sensor_model import SpinningSensorModel
from octattention_ros.codec.range_image.sensor_partition import (
    SensorPartition,
    parse_geometry_levels,
)
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.stage_timers import time_stage


class _DecodedRanges(NamedTuple):
    parameters: RangeImageParameters
    calibration: DecodedCalibration
    range_image: RangeImage
    cell_range_bins: np.ndarray  # (rows, columns); 0 for no return
    prediction: RangeInterPrediction


@dataclass(frozen=True, eq=False)
class RangeImagePartition(SensorPartition):
    """Points on the rays of a spinning sensor. The (n,) arrays list them row by row."""

    sensor_model: SpinningSensorModel  # as decoded from `parameters`
    parameters: RangeImageParameters
    start_columns: np.ndarray  # (rows,) as decoded from `parameters`
    cell_states: np.ndarray  # (rows, columns) CELL_* values
    range_bins: np.ndarray  # (n,)
    position_residuals: np.ndarray  # (n, 3) radial, lateral and vertical
    temporal_mean: np.ndarray | None = None  # that inter prediction layer; None in a keyframe
    azimuth_steps: np.ndarray | None = None  # (n,) int32; only in a lossless encoder

    @property
    def range_step(self) -> float:
        return self.parameters.range_step

    @property
    def cell_scan(self) -> CellScan:
        return CellScan(self.parameters.ring_major, self.start_columns)

    @cached_property
    def reference_image(self) -> ReferenceRangeImage:
        """This partition as the input of the next frame's inter prediction."""
        cells, xyz = find_occupied_cells(self.cell_states), np.array(self.reconstructed_xyz, float)
        if not (has_range := self.range_bins > 0).all():
            cells, xyz = cells.compress(has_range, axis=1), xyz.compress(has_range, axis=1)
        calibrated_image = _attach_calibration(self.range_image, self.sensor_model, self.parameters)
        return ReferenceRangeImage(calibrated_image, cells, xyz, self.temporal_mean)

    @classmethod
    def accepts_reference(cls, frame: ReferenceFrame) -> bool:
        return find_partition(frame.partitions, cls) is not None

    def fits_point_count(self, point_count: int) -> bool:
        return self.parameters.is_valid_for_point_count(point_count)

    def project_cells(self, reference: SensorPartition, cells: np.ndarray) -> np.ndarray:
        return project_colocated(self.range_image, reference.range_image, cells)

    def serialise_parameters(self) -> bytes:
        return serialise_range_image_parameters(self.parameters)

    def encode_geometry(
        self, coder: RangeImageCoder, reference: InterReference | None, thread_pool: ThreadPool
    ) -> tuple[list[Section], "RangeImagePartition"]:
        calibrated_image = _attach_calibration(self.range_image, self.sensor_model, self.parameters)
        prediction = _predict_ranges(reference, calibrated_image, thread_pool)
        levels = coder.encode(self.range_image, prediction, thread_pool)
        sections = self._list_geometry_sections(levels)
        return sections, replace(self, temporal_mean=_get_temporal_mean(prediction))

    def encode_side_information(self, header: FrameHeader) -> list[Section]:
        order = CellOrder(self.cell_states, self.cell_point_indices)
        order_payload = encode_cell_order(
            order, self.cell_scan, header.points, header.format_version
        )
        residuals_payload = encode_position_residuals(
            self.position_residuals, self.range_bins, header.format_version
        )
        return [
            Section(SectionType.RANGE_IMAGE_RESIDUALS, residuals_payload),
            Section(SectionType.RANGE_IMAGE_ORDER, order_payload),
        ]

    def encode_last_bits(self, xyz: list[np.ndarray]) -> bytes:
        return encode_last_bits(self._list_returns(), self.azimuth_steps, xyz)

    def decode_last_bits(self, payload: bytes, dtype: np.dtype) -> list[np.ndarray]:
        return decode_last_bits(payload, self._list_returns(), dtype)

    def _list_returns(self) -> QuantisedReturns:
        cells = find_occupied_cells(self.cell_states)
        return QuantisedReturns(self.sensor_model, self.range_step, cells, self.range_bins)

    @classmethod
    def decode(
        cls, context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
    ) -> "RangeImagePartition":
        ranges = _decode_ranges(context, coder, reference)
        with time_stage("order"):
            cell_states, cell_point_indices = decode_cell_order(
                context.payloads.get_single(SectionType.RANGE_IMAGE_ORDER),
                ranges.cell_range_bins,
                CellScan(ranges.parameters.ring_major, ranges.calibration.start_columns),
                context.header.points,
            )
            cells = find_occupied_cells(cell_states)
            range_bins = gather_cells(ranges.cell_range_bins, cells)
            if len(range_bins) != context.header.beam_points:
                raise ValueError(
                    f"the range image must hold {context.header.beam_points} points,"
                    f" got {len(range_bins)}"
                )
            residuals = decode_position_residuals(
                context.payloads.get_single(SectionType.RANGE_IMAGE_RESIDUALS),
                range_bins,
                context.header.format_version,
            )
        xyz = _reconstruct_xyz(ranges, cells, range_bins, residuals, context.header.dtype)
        return cls(
            sensor_model=ranges.calibration.sensor_model,
            point_indices=gather_cells(cell_point_indices, cells),
            reconstructed_xyz=xyz,
            parameters=ranges.parameters,
            start_columns=ranges.calibration.start_columns,
            range_image=ranges.range_image,
            cell_states=cell_states,
            cell_point_indices=cell_point_indices,
            range_bins=range_bins,
            position_residuals=residuals,
            temporal_mean=_get_temporal_mean(ranges.prediction),
        )

    @classmethod
    def decode_coarse(
        cls, context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
    ) -> list[np.ndarray]:
        if context.payloads.get_all(SectionType.RANGE_IMAGE_ORDER):
            return cls.decode(context, coder, reference).reconstructed_xyz
        ranges = _decode_ranges(context, coder, reference)
        cells = np.array(ranges.cell_range_bins.nonzero(), np.int32)
        range_bins = ranges.cell_range_bins[ranges.cell_range_bins > 0]
        zero_residuals = np.zeros((len(range_bins), 3), np.int16)
        return _reconstruct_xyz(ranges, cells, range_bins, zero_residuals, context.header.dtype)

    def reorder_points(self) -> tuple["RangeImagePartition", np.ndarray]:
        """List the points in cell order, and empty the cells of points that are off their ray."""
        order, point_indices, source_indices = reorder_cells(
            self.cell_states, self.cell_scan, self.point_indices
        )
        return replace(self, **order._asdict(), point_indices=point_indices), source_indices


def _attach_calibration(
    range_image: RangeImage, sensor_model: SpinningSensorModel, parameters: RangeImageParameters
) -> CalibratedRangeImage:
    return CalibratedRangeImage(
        sensor_model, parameters.range_step, parameters.companding_threshold, range_image
    )


def _predict_ranges(
    reference: InterReference | None, image: CalibratedRangeImage, thread_pool: ThreadPool
) -> RangeInterPrediction:
    """Return the inter prediction layers for the rays of `image`, or None without `reference`."""
    if reference is None:
        return None
    if not (partition := find_partition(reference.frame.partitions, RangeImagePartition)):
        raise ValueError(f"reference frame {reference.frame.frame_hash.hex()} has no range image")
    return compute_inter_prediction(partition.reference_image, reference.pose, image, thread_pool)


def _get_temporal_mean(prediction: RangeInterPrediction) -> np.ndarray | None:
    return None if prediction is None else prediction[TEMPORAL_MEAN]


def _decode_ranges(
    context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
) -> _DecodedRanges:
    """Decode the parameters and the available geometry levels."""
    payloads, header, thread_pool = context
    parameters = parse_range_image_parameters(
        payloads.get_single(SectionType.RANGE_IMAGE_PARAMETERS), header.points
    )
    calibration = parameters.decode_sensor_model()
    range_image = create_empty_range_image(
        calibration.sensor_model, parameters.range_step, calibration.row_parities
    )
    levels = parse_geometry_levels(payloads)
    calibrated_image = _attach_calibration(range_image, calibration.sensor_model, parameters)
    prediction = _predict_ranges(reference, calibrated_image, thread_pool)
    coder.decode(range_image, prediction, levels, thread_pool)
    cell_range_bins = extract_range_bins(
        range_image.ranges, range_image.column_shifts, parameters.column_count
    )
    return _DecodedRanges(parameters, calibration, range_image, cell_range_bins, prediction)


def _reconstruct_xyz(
    ranges: _DecodedRanges,
    cells: np.ndarray,
    range_bins: np.ndarray,
    residuals: np.ndarray,
    dtype: np.dtype,
) -> list[np.ndarray]:
    """Return x, y and z, in the types of `dtype`, of the points in the (2, n) `cells`."""
    with time_stage("tree"):
        sensor_model, point_count = ranges.calibration.sensor_model, len(range_bins)
        reconstruction = create_reconstruction(sensor_model, ranges.parameters, dtype, point_count)
        reconstruct_points(reconstruction, cells, range_bins, residuals)
        return finish_reconstruction(reconstruction, dtype, point_count)
