"""The coarse points of a progressive frame: an octree of what the preceding sections miss."""

import math
from typing import NamedTuple

import msgpack
import numpy as np

from octattention_ros.codec.container import Section, SectionPayloads, SectionType
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.octree.coders import OctreeCoder
from octattention_ros.codec.octree.parameters import serialise_octree_parameters
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partition import DecodingContext
from octattention_ros.codec.thread_pool import ThreadPool

_COARSE_POINTS_SYNTAX = ListSyntax(
    "coarse points",
    error_bound=float,
    point_count=int,  # leaves of the octree
    parameters=bytes,
    levels=bytes,
)


class CoarsePoints(NamedTuple):
    error_bound: float  # metres; of these points together with those of the preceding sections
    point_count: int
    parameters: bytes  # as in an octree's parameters section
    levels: bytes  # as in an octree's geometry section


def encode_coarse_points(
    octree: OctreePartition | None, error_bound: float, coder: OctreeCoder, thread_pool: ThreadPool
) -> Section:
    """Return the section that stores `octree`, which is None if no point is missed."""
    entries = CoarsePoints(error_bound, 0, b"", b"")
    if octree:
        levels = coder.encode(octree.occupancy, octree.parameters, None, thread_pool)
        parameters = serialise_octree_parameters(octree.parameters)
        point_count = octree.leaf_cells.shape[1]
        entries = CoarsePoints(error_bound, point_count, parameters, msgpack.packb(levels))
    return Section(SectionType.COARSE_POINTS, _COARSE_POINTS_SYNTAX.serialise(**entries._asdict()))


def parse_coarse_points(payload: bytes, max_point_count: int) -> CoarsePoints:
    """Return the entries of `payload`. Raise ValueError if they are invalid."""
    entries = CoarsePoints(**vars(_COARSE_POINTS_SYNTAX.parse(payload)))
    if not 0 < entries.error_bound < math.inf:
        raise ValueError(
            f"coarse points: error_bound must be positive and finite, got {entries.error_bound}"
        )
    if not 0 <= entries.point_count <= max_point_count:
        raise ValueError(
            f"coarse points: point_count must be in 0..{max_point_count}, got {entries.point_count}"
        )
    return entries


def decode_coarse_points(
    entries: CoarsePoints, context: DecodingContext, coder: OctreeCoder
) -> list[np.ndarray]:
    """Return x, y and z of `entries`, whose `point_count` must be above 0."""
    sections = [
        Section(SectionType.OCTREE_PARAMETERS, entries.parameters),
        Section(SectionType.OCTREE_GEOMETRY, entries.levels),
    ]
    header = context.header._replace(shape=(entries.point_count,), beam_points=0, exact_points=0)
    context = context._replace(payloads=SectionPayloads(sections), header=header)
    return OctreePartition.decode_coarse(context, coder, None)
