"""The scan curve partition, and its conversion to and from sections."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.container import Section, SectionType
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.partition import DecodingContext, InterReference
from octattention_ros.codec.range_image.cell_order import (
    CellOrder,
    CellScan,
    decode_cell_order,
    encode_cell_order,
    reorder_cells,
)
from octattention_ros.codec.range_image.cell_states import find_occupied_cells, gather_cells
from octattention_ros.codec.range_image.coders import RangeImageCoder
from octattention_ros.codec.range_image.image import RangeImage
from octattention_ros.codec.range_image.position_residuals import (
    decode_position_residuals,
    encode_position_residuals,
)
from octattention_ros.codec.range_image.sensor_partition import (
    SensorPartition,
    parse_geometry_levels,
)
from octattention_ros.codec.reconstruction import cast_coordinates
from octattention_ros.codec.scan_curves.layout import CellMap
from octattention_ros.codec.scan_curves.parameters import (
    ScanCurveParameters,
    parse_scan_curve_parameters,
    serialise_scan_curve_parameters,
)
from octattention_ros.codec.scan_curves.projection import compute_rays, reconstruct_points
from octattention_ros.stage_timers import time_stage


class _DecodedRanges(NamedTuple):
    parameters: ScanCurveParameters
    cell_map: CellMap
    range_image: RangeImage
    cell_range_bins: np.ndarray  # (lasers, firings); 0 for no return


@dataclass(frozen=True, eq=False)
class ScanCurvePartition(SensorPartition):
    """Points on the rays of a Livox or MEMS scanner. The (n,) arrays list them laser by laser."""

    sensor_model: ScanCurveParameters
    cell_map: CellMap
    firing_order: CellOrder  # (lasers, firings); `cell_point_indices` is its folded image
    range_bins: np.ndarray  # (n,)
    position_residuals: np.ndarray  # (n, 3) radial, lateral and vertical

    @property
    def range_step(self) -> float:
        return self.sensor_model.range_step

    def fits_point_count(self, point_count: int) -> bool:
        return self.sensor_model.diagnose_size(point_count) is None

    def serialise_parameters(self) -> bytes:
        return serialise_scan_curve_parameters(self.sensor_model)

    def encode_side_information(self, header: FrameHeader) -> list[Section]:
        scan = _get_cell_scan(self.sensor_model)
        order_payload = encode_cell_order(self.firing_order, scan, header.points)
        residuals_payload = encode_position_residuals(
            self.position_residuals, self.range_bins, header.format_version
        )
        return [
            Section(SectionType.RANGE_IMAGE_RESIDUALS, residuals_payload),
            Section(SectionType.RANGE_IMAGE_ORDER, order_payload),
        ]

    @classmethod
    def decode(
        cls, context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
    ) -> "ScanCurvePartition":
        ranges, header = _decode_ranges(context, coder), context.header
        with time_stage("order"):
            order = decode_cell_order(
                context.payloads.get_single(SectionType.RANGE_IMAGE_ORDER),
                ranges.cell_range_bins,
                _get_cell_scan(ranges.parameters),
                header.points,
            )
            cells = find_occupied_cells(order.cell_states)
            range_bins = gather_cells(ranges.cell_range_bins, cells)
            if len(range_bins) != header.beam_points:
                raise ValueError(
                    f"the scan curves must hold {header.beam_points} points, got {len(range_bins)}"
                )
            residuals = decode_position_residuals(
                context.payloads.get_single(SectionType.RANGE_IMAGE_RESIDUALS),
                range_bins,
                header.format_version,
            )
        xyz = _reconstruct_xyz(ranges.parameters, cells, range_bins, residuals, header.dtype)
        return cls(
            sensor_model=ranges.parameters,
            point_indices=gather_cells(order.cell_point_indices, cells),
            reconstructed_xyz=xyz,
            range_image=ranges.range_image,
            cell_point_indices=ranges.cell_map.fold_cells(order.cell_point_indices),
            cell_map=ranges.cell_map,
            firing_order=order,
            range_bins=range_bins,
            position_residuals=residuals,
        )

    @classmethod
    def decode_coarse(
        cls, context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
    ) -> list[np.ndarray]:
        if context.payloads.get_all(SectionType.RANGE_IMAGE_ORDER):
            return cls.decode(context, coder, reference).reconstructed_xyz
        parameters, _, _, cell_range_bins = _decode_ranges(context, coder)
        cells = np.array(cell_range_bins.nonzero(), np.int32)
        range_bins = gather_cells(cell_range_bins, cells)
        zero_residuals = np.zeros((len(range_bins), 3), np.int16)
        return _reconstruct_xyz(parameters, cells, range_bins, zero_residuals, context.header.dtype)

    def reorder_points(self) -> tuple["ScanCurvePartition", np.ndarray]:
        """List the points in firing order, and empty the cells of points that are off their ray."""
        order, point_indices, source_indices = reorder_cells(
            self.firing_order.cell_states, _get_cell_scan(self.sensor_model), self.point_indices
        )
        partition = replace(
            self,
            firing_order=order,
            cell_point_indices=self.cell_map.fold_cells(order.cell_point_indices),
            point_indices=point_indices,
        )
        return partition, source_indices


def _get_cell_scan(parameters: ScanCurveParameters) -> CellScan:
    """Return the scan that takes each firing in turn."""
    return CellScan(False, np.zeros(len(parameters.curves.laser_ranks), np.int64))


def _decode_ranges(context: DecodingContext, coder: RangeImageCoder) -> _DecodedRanges:
    """Decode the parameters and the available geometry levels."""
    payloads = context.payloads
    parameters = parse_scan_curve_parameters(
        payloads.get_single(SectionType.RANGE_IMAGE_PARAMETERS), context.header.points
    )
    levels = parse_geometry_levels(payloads)
    cell_map = CellMap(parameters.curves, parameters.layout)
    range_image = cell_map.create_range_image(parameters.range_step)
    coder.decode(range_image, None, levels, context.thread_pool)
    cell_range_bins = np.maximum(cell_map.unfold_cells(range_image.ranges[:-1]), 0)
    return _DecodedRanges(parameters, cell_map, range_image, cell_range_bins)


def _reconstruct_xyz(
    parameters: ScanCurveParameters,
    cells: np.ndarray,
    range_bins: np.ndarray,
    residuals: np.ndarray,
    dtype: np.dtype,
) -> list[np.ndarray]:
    """Return x, y and z, in the types of `dtype`, of the points in the (2, n) `cells`."""
    with time_stage("tree"):
        rays = compute_rays(parameters.curves, parameters.origin, cells)
        xyz = reconstruct_points(rays, parameters, range_bins, residuals)
        return cast_coordinates(xyz, dtype, parameters.range_step)
