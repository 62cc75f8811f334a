"""The octree partition, and its conversion to and from sections."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from octattention_ros.codec.container import Section, SectionType
from octattention_ros.codec.float_quantisation import apply_float_residual, encode_float_residual
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.octree.coders import OctreeCoder, OctreeReference
from octattention_ros.codec.octree.construction import build_octree
from octattention_ros.codec.octree.parameters import (
    OctreeParameters,
    parse_octree_parameters,
    serialise_octree_parameters,
)
from octattention_ros.codec.octree.point_order import decode_point_order, encode_point_order
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    Partition,
    ReferenceFrame,
)
from octattention_ros.codec.scan_orders import (
    MORTON_SCAN,
    ScanOrder,
    create_periodic_scan_order,
    create_sequential_scan_order,
)
from octattention_ros.codec.syntax import parse_levels, serialise_levels
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.stage_timers import time_stage

_RESIDUALS_SYNTAX = ListSyntax("octree residuals", x=bytes, y=bytes, z=bytes)


@dataclass(frozen=True, eq=False)
class OctreePartition(Partition):
    """Points in the cells of a Cartesian grid. `point_indices` is ascending."""

    geometry_section_type = SectionType.OCTREE_GEOMETRY

    parameters: OctreeParameters
    occupancy: list[np.ndarray]  # uint8 symbols of each level, root first; [] after decoding
    leaf_cells: np.ndarray  # (3, leaf_count), in Morton order
    leaf_indices: np.ndarray  # (n,) the leaf of each point

    @classmethod
    def accepts_reference(cls, frame: ReferenceFrame) -> bool:
        return True

    def encode_geometry(
        self, coder: OctreeCoder, reference: InterReference | None, thread_pool: ThreadPool
    ) -> tuple[list[Section], "OctreePartition"]:
        parameters = self.parameters
        occupancy = self.occupancy or build_octree(self.leaf_cells, parameters.depth).occupancy
        reference_points = _get_reference_points(reference)
        levels = coder.encode(occupancy, parameters, reference_points, thread_pool)
        sections = [
            Section(SectionType.OCTREE_PARAMETERS, serialise_octree_parameters(parameters)),
            *serialise_levels(SectionType.OCTREE_GEOMETRY, levels),
        ]
        return sections, self

    def encode_side_information(self, header: FrameHeader) -> list[Section]:
        sections = []
        if header.keep_order:
            above_indices = _find_above_indices(self.point_indices, header.scan_line)
            payload = encode_point_order(
                self.leaf_indices, self.leaf_cells, self.parameters, above_indices
            )
            sections.append(Section(SectionType.OCTREE_ORDER, payload))
        if not header.max_error:
            cell_centres = self.parameters.reconstruct_points(
                self.leaf_cells.take(self.leaf_indices, axis=1), header.dtype
            )
            x, y, z = map(encode_float_residual, self.reconstructed_xyz, cell_centres)
            payload = _RESIDUALS_SYNTAX.serialise(x=x, y=y, z=z)
            sections.append(Section(SectionType.OCTREE_RESIDUALS, payload))
        return sections

    @classmethod
    def decode(
        cls,
        context: DecodingContext,
        coder: OctreeCoder,
        reference: InterReference | None,
        point_indices: np.ndarray,
    ) -> "OctreePartition":
        """Decode the partition that holds the points at the ascending `point_indices`."""
        payloads, header = context.payloads, context.header
        parameters, leaf_cells, height = _decode_cells(context, coder, reference)
        if height:
            raise ValueError(
                f"the octree must have {parameters.depth} levels, got {parameters.depth - height}"
            )
        if header.keep_order:
            with time_stage("order"):
                leaf_indices = decode_point_order(
                    payloads.get_single(SectionType.OCTREE_ORDER),
                    leaf_cells,
                    parameters,
                    _find_above_indices(point_indices, header.scan_line),
                )
        elif (leaf_count := leaf_cells.shape[1]) == len(point_indices):
            leaf_indices = np.arange(leaf_count, dtype=np.int32)
        else:
            raise ValueError(f"the octree has {leaf_count} leaves for {len(point_indices)} points")
        with time_stage("tree"):
            leaf_xyz = parameters.reconstruct_points(leaf_cells, header.dtype)
            xyz = [values.take(leaf_indices) for values in leaf_xyz]
        if not header.max_error:
            residuals = _RESIDUALS_SYNTAX.parse(payloads.get_single(SectionType.OCTREE_RESIDUALS))
            xyz = list(map(apply_float_residual, xyz, (residuals.x, residuals.y, residuals.z)))
        return cls(
            sensor_model=None,
            point_indices=point_indices,
            reconstructed_xyz=xyz,
            parameters=parameters,
            occupancy=[],
            leaf_cells=leaf_cells,
            leaf_indices=leaf_indices,
        )

    @classmethod
    def decode_coarse(
        cls, context: DecodingContext, coder: OctreeCoder, reference: InterReference | None
    ) -> list[np.ndarray]:
        parameters, cells, height = _decode_cells(context, coder, reference)
        node_centres = (cells + 0.5) * (1 << height) - 0.5
        return parameters.reconstruct_points(node_centres, context.header.dtype)

    @classmethod
    def compute_prefix_errors(
        cls, sections: Sequence[Section], header: FrameHeader
    ) -> Iterator[float]:
        error, parameters, level_count = math.inf if header.cartesian_points else 0.0, None, 0
        for section_type, payload in sections:
            if section_type == SectionType.OCTREE_PARAMETERS:
                parameters = parse_octree_parameters(payload)
            elif section_type == SectionType.OCTREE_GEOMETRY and parameters and header.points:
                level_count += len(parse_levels([payload]))
                height = max(parameters.depth - level_count, 0)
                error = parameters.compute_error_bound(height, header.max_error, header.dtype)
            elif section_type == SectionType.POINT_SEQUENCE:  # which replaces the octree
                error = 0.0
            yield error

    def create_scan_order(self, scan_type: int, header: FrameHeader) -> ScanOrder:
        distances = compute_point_distances(self, header.points)
        if scan_type != MORTON_SCAN:
            return create_sequential_scan_order(header)._replace(distances=distances)
        sort_keys = np.full(header.points, header.points)  # points outside the octree come last
        sort_keys[self.point_indices] = self.leaf_indices
        point_indices = np.argsort(sort_keys, kind="stable").astype(np.int32)
        return create_periodic_scan_order(point_indices, 1, distances[point_indices])

    def reorder_points(self) -> tuple["OctreePartition", np.ndarray]:
        """Keep the first point of each leaf, in Morton order."""
        first_occurrences = np.empty(self.leaf_cells.shape[1], np.int64)
        # Of repeated indices the last is assigned, so the points go in reverse.
        first_occurrences[self.leaf_indices[::-1]] = np.arange(len(self.leaf_indices))[::-1]
        leaf_indices = np.arange(len(first_occurrences), dtype=np.int32)
        partition = replace(
            self,
            point_indices=leaf_indices,
            leaf_indices=leaf_indices,
            reconstructed_xyz=[values[first_occurrences] for values in self.reconstructed_xyz],
        )
        return partition, self.point_indices[first_occurrences]


def compute_point_distances(partition: Partition, point_count: int) -> np.ndarray:
    """Return the (point_count,) float32 distances from the origin; 0 outside `partition`."""
    distances = np.zeros(point_count, np.float32)
    with np.errstate(all="ignore"):
        x, y, z = (values.astype(np.float32) for values in partition.reconstructed_xyz)
        distances[partition.point_indices] = np.sqrt(x * x + y * y + z * z).clip(max=1e30)
    return distances


def _get_reference_points(reference: InterReference | None) -> OctreeReference | None:
    return reference and OctreeReference(reference.frame.xyz, reference.pose)


def _decode_cells(
    context: DecodingContext, coder: OctreeCoder, reference: InterReference | None
) -> tuple[OctreeParameters, np.ndarray, int]:
    """Return the parameters, the finest available (3, n) cells, and their height in levels."""
    payloads, header, thread_pool = context
    parameters = parse_octree_parameters(payloads.get_single(SectionType.OCTREE_PARAMETERS))
    levels = parse_levels(payloads.get_all(SectionType.OCTREE_GEOMETRY))
    if len(levels) > parameters.depth:
        raise ValueError(
            f"the octree must have at most {parameters.depth} levels, got {len(levels)}"
        )
    reference_points = _get_reference_points(reference)
    cells = coder.decode(levels, parameters, header.cartesian_points, reference_points, thread_pool)
    return parameters, cells, parameters.depth - len(levels)


def _find_above_indices(point_indices: np.ndarray, scan_period: int) -> np.ndarray:
    """For each of `point_indices`, return the position of the last one `scan_period` or more lower.

    Where there is none, return the previous position.
    """
    positions = np.searchsorted(point_indices, point_indices - scan_period, side="right") - 1
    previous_positions = np.arange(len(point_indices)) - 1
    return np.where(positions < 0, previous_positions, positions).clip(0).astype(np.int32)
