"""The depth-image partition, and its conversion to and from sections."""

from dataclasses import dataclass, replace

import numpy as np

from octattention_ros.codec.companding import compute_distances
from octattention_ros.codec.container import Section, SectionType
from octattention_ros.codec.depth_image.camera_model import CameraModel, is_valid_image_size
from octattention_ros.codec.depth_image.parameters import (
    DepthImageParameters,
    parse_depth_image_parameters,
    serialise_depth_image_parameters,
)
from octattention_ros.codec.depth_image.projection import unproject_depths
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.lossless.coordinate_residuals import RayPrediction
from octattention_ros.codec.partition import DecodingContext, InterReference
from octattention_ros.codec.range_image.cell_order import (
    CellOrder,
    CellScan,
    decode_cell_order,
    encode_cell_order,
    reorder_cells,
)
from octattention_ros.codec.range_image.cell_states import CELL_RETURN, assign_point_indices
from octattention_ros.codec.range_image.coders import RangeImageCoder
from octattention_ros.codec.range_image.image import RangeImage
from octattention_ros.codec.range_image.sensor_partition import (
    SensorPartition,
    parse_geometry_levels,
)
from octattention_ros.codec.reconstruction import cast_coordinates
from octattention_ros.stage_timers import time_stage


@dataclass(frozen=True, eq=False)
class DepthImagePartition(SensorPartition):
    """Points on the rays of a camera, row by row. `range_image` holds their depth bins."""

    sensor_model: CameraModel  # as decoded from `parameters`
    parameters: DepthImageParameters

    @property
    def range_step(self) -> float:
        return self.parameters.range_step

    @property
    def depth_bins(self) -> np.ndarray:
        """(rows, columns) int32; 0 for no return."""
        return self.range_image.ranges[:-1]

    def fits_point_count(self, point_count: int) -> bool:
        row_count, column_count = self.depth_bins.shape
        return is_valid_image_size(row_count, column_count, point_count)

    def serialise_parameters(self) -> bytes:
        return serialise_depth_image_parameters(self.parameters)

    def encode_side_information(self, header: FrameHeader) -> list[Section]:
        bins, indices, payload = self.depth_bins, self.cell_point_indices, b""
        if not np.array_equal(indices, _assign_default_indices(bins, header.points)):
            order = CellOrder(_compute_cell_states(bins) | (indices >= 0), indices)
            payload = encode_cell_order(order, _create_scan(bins), header.points)
        return [Section(SectionType.RANGE_IMAGE_ORDER, payload)]

    @classmethod
    def decode(
        cls, context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
    ) -> "DepthImagePartition":
        payloads, header, _ = context
        parameters, range_image = _decode_depth_bins(context, coder)
        bins = range_image.ranges[:-1]
        if (return_count := np.count_nonzero(bins)) != header.beam_points:
            raise ValueError(
                f"the depth image must hold {header.beam_points} points, got {return_count}"
            )
        with time_stage("order"):
            if payload := payloads.get_single(SectionType.RANGE_IMAGE_ORDER):
                order = decode_cell_order(payload, bins, _create_scan(bins), header.points)
                cell_point_indices = order.cell_point_indices
            else:
                cell_point_indices = _assign_default_indices(bins, header.points)
        return cls.reconstruct(parameters, range_image, cell_point_indices, header.dtype)

    @classmethod
    def reconstruct(
        cls,
        parameters: DepthImageParameters,
        range_image: RangeImage,
        cell_point_indices: np.ndarray,
        dtype: np.dtype,
    ) -> "DepthImagePartition":
        """Return the partition with its points in the coordinate types of `dtype`."""
        with time_stage("tree"):
            model = parameters.decode_camera_model()
            xyz, point_indices = unproject_depths(
                model, parameters.decode_depths(), range_image.ranges[:-1], cell_point_indices
            )
            return cls(
                sensor_model=model,
                point_indices=point_indices,
                reconstructed_xyz=cast_coordinates(xyz, dtype, parameters.range_step),
                range_image=range_image,
                cell_point_indices=cell_point_indices,
                parameters=parameters,
            )

    @classmethod
    def decode_coarse(
        cls, context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
    ) -> list[np.ndarray]:
        parameters, range_image = _decode_depth_bins(context, coder)
        no_indices = np.full_like(range_image.ranges[:-1], -1)
        partition = cls.reconstruct(parameters, range_image, no_indices, context.header.dtype)
        return partition.reconstructed_xyz

    @np.errstate(all="ignore")
    def predict_rays(self) -> RayPrediction:
        model, bins = self.sensor_model, self.depth_bins
        xyz, _ = unproject_depths(model, self.parameters.decode_depths(), bins, bins)
        rays = xyz - model.origin[:, None]
        if model.is_orthographic:
            rays[:] = model.axes[2, :, None]
        ranges, up_axis = compute_distances(rays), model.axes[1]
        rows = np.repeat(np.arange(len(bins), dtype=np.int32), np.count_nonzero(bins, axis=1))
        return RayPrediction(xyz, rays / ranges, ranges, rows, up_axis / compute_distances(up_axis))

    def reorder_points(self) -> tuple["DepthImagePartition", np.ndarray]:
        order, point_indices, source_indices = reorder_cells(
            _compute_cell_states(self.depth_bins), _create_scan(self.depth_bins), self.point_indices
        )
        partition = replace(
            self, cell_point_indices=order.cell_point_indices, point_indices=point_indices
        )
        return partition, source_indices


def _create_scan(depth_bins: np.ndarray) -> CellScan:
    return CellScan(ring_major=True, start_columns=np.zeros(len(depth_bins), np.int64))


def _compute_cell_states(depth_bins: np.ndarray) -> np.ndarray:
    """Return CELL_RETURN or CELL_EMPTY for each pixel."""
    return (depth_bins > 0).view(np.uint8) * np.uint8(CELL_RETURN)


def _assign_default_indices(depth_bins: np.ndarray, point_count: int) -> np.ndarray:
    """Number all pixels if there is one for each point, and else only those with a return."""
    if depth_bins.size == point_count:
        return np.arange(point_count, dtype=np.int32).reshape(depth_bins.shape)
    cell_states = _compute_cell_states(depth_bins)
    return assign_point_indices(cell_states, *_create_scan(depth_bins), np.arange(0))


def _decode_depth_bins(
    context: DecodingContext, coder: RangeImageCoder
) -> tuple[DepthImageParameters, RangeImage]:
    """Decode the parameters and the available geometry levels."""
    payloads, header, thread_pool = context
    parameters = parse_depth_image_parameters(
        payloads.get_single(SectionType.RANGE_IMAGE_PARAMETERS), header.points
    )
    levels = parse_geometry_levels(payloads)
    range_image = parameters.create_empty_range_image()
    coder.decode(range_image, None, levels, thread_pool)
    max_bin = int(range_image.ranges[:-1].view(np.uint32).max())
    if max_bin > (depth_count := len(parameters.depth_table)):
        raise ValueError(f"a depth bin must be in 0..{depth_count}, got {max_bin}")
    return parameters, range_image
