"""The point-sequence partition, and its conversion to and from its section."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.container import Section, SectionType
from octattention_ros.codec.entropy.generic_compression import compress_array, decompress_array
from octattention_ros.codec.float_quantisation import apply_float_residual, encode_float_residual
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.octree.partition import compute_point_distances
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    Partition,
    ReferenceFrame,
)
from octattention_ros.codec.point_sequence.cell_coding import decode_cells, encode_cells
from octattention_ros.codec.reconstruction import MAX_COORDINATE, cast_coordinates
from octattention_ros.codec.scan_orders import ScanOrder, create_sequential_scan_order
from octattention_ros.codec.thread_pool import ThreadPool

_SYNTAX = ListSyntax("point sequence", grid=bytes, cells=bytes, x=bytes, y=bytes, z=bytes)


class SequenceGrid(NamedTuple):
    """(3, 1) float64 arrays, for x, y and z. They repeat the arithmetic of a LAS reader exactly."""

    strides: np.ndarray  # stored integers per cell
    phases: np.ndarray  # the stored integer at the centre of cell 0
    scales: np.ndarray
    offsets: np.ndarray
    metres_per_unit: np.ndarray

    def is_valid(self) -> bool:
        return bool((np.abs(np.array(self)) <= MAX_COORDINATE).all())

    def reconstruct_points(self, cells: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
        """Return x, y and z of the (3, n) `cells`, each cast to its field type in `dtype`."""
        xyz = (cells * self.strides + self.phases) * self.scales + self.offsets
        return cast_coordinates(xyz * self.metres_per_unit, dtype, self.scales[0, 0])


@dataclass(frozen=True, eq=False)
class PointSequencePartition(Partition):
    """Points in the cells of a Cartesian grid, in the cloud's order. It replaces the octree."""

    geometry_section_type = SectionType.POINT_SEQUENCE
    needs_coder = False

    grid: SequenceGrid
    cells: np.ndarray  # (3, n) int64
    is_lossless: bool
    dtype: np.dtype  # the point type

    @classmethod
    def accepts_reference(cls, frame: ReferenceFrame) -> bool:
        return False

    def encode_geometry(
        self, coder: None, reference: InterReference | None, thread_pool: ThreadPool
    ) -> tuple[list[Section], "PointSequencePartition"]:
        x = y = z = b""
        if self.is_lossless:
            cell_centres = self.grid.reconstruct_points(self.cells, self.dtype)
            x, y, z = map(encode_float_residual, self.reconstructed_xyz, cell_centres)
        payload = _SYNTAX.serialise(
            grid=compress_array(np.ravel(self.grid)),
            cells=encode_cells(self.cells),
            x=x,
            y=y,
            z=z,
        )
        return [Section(SectionType.POINT_SEQUENCE, payload)], self

    def encode_side_information(self, header: FrameHeader) -> list[Section]:
        return []

    @classmethod
    def decode(
        cls, context: DecodingContext, point_indices: np.ndarray
    ) -> "PointSequencePartition":
        """Decode the partition that holds the points at the ascending `point_indices`."""
        entries = _SYNTAX.parse(context.payloads.get_single(SectionType.POINT_SEQUENCE))
        values = decompress_array(entries.grid, np.dtype(float), 3 * len(SequenceGrid._fields))
        if not (grid := SequenceGrid(*values.reshape(-1, 3, 1))).is_valid():
            raise ValueError(f"grid must be within ±{MAX_COORDINATE:g}, got {values.tolist()}")
        header, cells = context.header, decode_cells(entries.cells, len(point_indices))
        cell_centres = grid.reconstruct_points(cells, header.dtype)
        xyz = list(map(apply_float_residual, cell_centres, (entries.x, entries.y, entries.z)))
        return cls(None, point_indices, xyz, grid, cells, not header.max_error, header.dtype)

    @classmethod
    def decode_coarse(
        cls, context: DecodingContext, coder: None, reference: InterReference | None
    ) -> list[np.ndarray]:
        return cls.decode(context, np.arange(context.header.cartesian_points)).reconstructed_xyz

    def create_scan_order(self, scan_type: int, header: FrameHeader) -> ScanOrder:
        distances = compute_point_distances(self, header.points)
        return create_sequential_scan_order(header)._replace(distances=distances)

    def reorder_points(self) -> tuple["PointSequencePartition", np.ndarray]:
        """The points keep their order, which is what predicts them."""
        new_indices = np.arange(len(self.point_indices))
        return replace(self, point_indices=new_indices), self.point_indices
