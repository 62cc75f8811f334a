"""The base of the partition types that have a sensor model: one ray for each cell of an image."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octattention_ros.codec.container import Section, SectionPayloads, SectionType
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.lossless.coordinate_residuals import (
    RayPrediction,
    decode_coordinate_residuals,
    encode_coordinate_residuals,
)
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    Partition,
    ReferenceFrame,
)
from octattention_ros.codec.range_image.coders import RangeImageCoder
from octattention_ros.codec.range_image.image import COLUMN_LEVEL_COUNT, RangeImage
from octattention_ros.codec.range_image.scan_order import create_range_image_scan_order
from octattention_ros.codec.scan_orders import (
    SENSOR_SCAN,
    ScanOrder,
    create_sequential_scan_order,
)
from octattention_ros.codec.syntax import LevelStreams, parse_levels, serialise_levels
from octattention_ros.codec.thread_pool import ThreadPool


def parse_geometry_levels(payloads: SectionPayloads) -> LevelStreams:
    """Return the available levels of a sensor partition's range image."""
    levels = parse_levels(payloads.get_all(SectionType.RANGE_IMAGE_GEOMETRY))
    if len(levels) > COLUMN_LEVEL_COUNT:
        raise ValueError(
            f"a range image must have at most {COLUMN_LEVEL_COUNT} levels, got {len(levels)}"
        )
    return levels


@dataclass(frozen=True, eq=False)
class SensorPartition(Partition):
    """Point indices, headers and payloads all refer to the partition's segment alone.

    Its sections are one of parameters, those of the geometry, any residuals, and one of order.
    At a `max_error` of 0 one of last bits follows, which makes `reconstructed_xyz` exact.
    """

    geometry_section_type = SectionType.RANGE_IMAGE_GEOMETRY

    range_image: RangeImage
    cell_point_indices: np.ndarray  # (rows, columns) int32; -1 for a cell without a point
    # The `AttributePlane`s that the next frame may reference, by field name and channel index.
    attribute_planes: Mapping[tuple[str, int], Any] = field(default_factory=dict, kw_only=True)

    @property
    @abc.abstractmethod
    def range_step(self) -> float:
        """Metres per range bin."""

    @abc.abstractmethod
    def fits_point_count(self, point_count: int) -> bool:
        """Return whether a decoder accepts the image size for a segment of `point_count` points."""

    @abc.abstractmethod
    def serialise_parameters(self) -> bytes:
        """Return the payload of the parameters section."""

    @classmethod
    @abc.abstractmethod
    def decode(
        cls, context: DecodingContext, coder: RangeImageCoder, reference: InterReference | None
    ) -> "SensorPartition":
        """Decode the partition, including the indices of its points."""

    @classmethod
    def accepts_reference(cls, frame: ReferenceFrame) -> bool:
        return False

    def encode_geometry(
        self, coder: RangeImageCoder, reference: InterReference | None, thread_pool: ThreadPool
    ) -> tuple[list[Section], "SensorPartition"]:
        return self._list_geometry_sections(coder.encode(self.range_image, None, thread_pool)), self

    def _list_geometry_sections(self, levels: LevelStreams) -> list[Section]:
        return [
            Section(SectionType.RANGE_IMAGE_PARAMETERS, self.serialise_parameters()),
            *serialise_levels(SectionType.RANGE_IMAGE_GEOMETRY, levels),
        ]

    def project_cells(self, reference: "SensorPartition", cells: np.ndarray) -> np.ndarray:
        """Return the values of the plane `cells` of `reference` on this partition's rays, or 0."""
        plane = np.zeros_like(self.range_image.ranges)
        row_count, width = np.minimum(plane.shape, cells.shape)
        plane[:row_count, :width] = cells[:row_count, :width].clip(0)
        return plane

    def encode_last_bits(self, xyz: list[np.ndarray]) -> bytes:
        """Return the payload that turns `reconstructed_xyz` into the original `xyz`."""
        return encode_coordinate_residuals(self.predict_rays(), xyz)

    def decode_last_bits(self, payload: bytes, dtype: np.dtype) -> list[np.ndarray]:
        """Return the original x, y and z, in the types of `dtype`."""
        return decode_coordinate_residuals(payload, self.predict_rays(), dtype)

    @np.errstate(all="ignore")
    def predict_rays(self) -> RayPrediction:
        """Return `reconstructed_xyz` on rays from the origin. A subclass may know them better."""
        x, y, z = xyz = np.array(self.reconstructed_xyz, float)
        ranges = np.sqrt(x * x + y * y + z * z)
        cell_point_indices = self.cell_point_indices
        point_rows = np.zeros(max(cell_point_indices.max(), self.point_indices.max()) + 2, np.int32)
        point_rows[cell_point_indices] = np.arange(len(cell_point_indices))[:, None]
        rows = point_rows[self.point_indices]
        return RayPrediction(xyz, xyz / ranges, ranges, rows, np.array([0.0, 0.0, 1.0]))

    def create_scan_order(self, scan_type: int, header: FrameHeader) -> ScanOrder:
        if scan_type != SENSOR_SCAN:
            return create_sequential_scan_order(header)
        return create_range_image_scan_order(
            self.range_image, self.cell_point_indices, self.range_step, header.points
        )
