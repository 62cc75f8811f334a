"""Intra context features of an octree node, in integers that the decoder can derive.

Each node's context is mirrored to an azimuth of 0° to 45° from the sensor, so that the network
models one eighth of a revolution and serves all eight.
"""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.context_quantisation import (
    apply_quantiser,
    create_signed_quantiser,
)
from octattention_ros.jit import jit_inline, jit_kernel
from octattention_ros.models.architecture import (
    FEATURES,
    NEIGHBOUR_COUNT,
    OFFSET_BIN_COUNT,
    compute_table_offsets,
)

NODE_GROUP_COUNT = 8  # node i of a level is in group i % NODE_GROUP_COUNT
SUBNODE_SCALE = 16  # positions are in 1/16 of a node
_TRIG_FRACTION_BITS = 10
_FLIP_X, _FLIP_Y, _SWAP_XY = 1, 2, 4

_NODE_TABLE_OFFSETS = compute_table_offsets(FEATURES["cartesian"].node.values())
_NEIGHBOUR_TABLE_OFFSETS = compute_table_offsets(FEATURES["cartesian"].neighbour.values())


def _mirror_octant(mirror: int, octant: int) -> int:
    """Return `octant` under `mirror`, a combination of _FLIP_X, _FLIP_Y and _SWAP_XY."""
    x, y = (octant >> 2) ^ bool(mirror & _FLIP_X), (octant >> 1 & 1) ^ bool(mirror & _FLIP_Y)
    return (4 * y + 2 * x if mirror & _SWAP_XY else 4 * x + 2 * y) + (octant & 1)


# (256, 8): whether each occupancy byte has each octant.
OCCUPANCY_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(int)
_OCTANT_CENTRES = (OCCUPANCY_BITS[:8, 5:] * 2 - 1) * SUBNODE_SCALE // 4  # (8, 3)
_CENTROIDS = (
    OCCUPANCY_BITS @ _OCTANT_CENTRES / OCCUPANCY_BITS.sum(1, keepdims=True).clip(1)
).astype(np.int8)
_MIRRORED_OCTANT = np.array(
    [[_mirror_octant(mirror, octant) for octant in range(8)] for mirror in range(8)]
)
# (8, 256): each occupancy byte under each mirror, and the inverse mapping.
MIRRORED_OCCUPANCY = np.ascontiguousarray((128 >> _MIRRORED_OCTANT) @ OCCUPANCY_BITS.T, np.uint8)
UNMIRRORED_OCCUPANCY = np.argsort(MIRRORED_OCCUPANCY, axis=1).astype(np.uint8)
OFFSET_THRESHOLDS = [1, 2, 3, 4, 6, 10]  # nodes
_OFFSET_QUANTISER = create_signed_quantiser(OFFSET_THRESHOLDS)
BEAM_OFFSET_QUANTISER = create_signed_quantiser(
    [1, 3, 5, 7, 9, 11, 13, 16, 20, 25, 32, 44, 64, 100, 160]
)  # 1/16 of a node


class OctreeLevel(NamedTuple):
    """The n nodes of one octree level, and their occupancy as far as it is coded."""

    cells: np.ndarray  # (n, 3) int32
    ancestor_occupancy: np.ndarray  # (n,) uint16: grandparent << 8 | parent
    radii: np.ndarray  # (n,) int32 distance from the sensor's vertical axis, in 1/16 node
    neighbours: np.ndarray  # (n, NEIGHBOUR_COUNT) int32
    occupancy: np.ndarray  # (n,) uint8, filled group by group
    sensor_position: np.ndarray  # (3,) int64, in 1/16 node from the centre of cell 0
    height: int  # 1 where the children are leaves
    cell_size: int  # floor(2·log₂ of the node size in metres)
    branching: int  # floor(8·log₂ of the nodes per parent)
    tile_size: int  # nodes; only occupancy within the same tile is context


def compute_sensor_position(sensor_cell: np.ndarray, height: int) -> np.ndarray:
    """Return the position of the leaf `sensor_cell` in 1/16 of a node at `height`."""
    return ((2 * sensor_cell + 1) * (SUBNODE_SCALE // 2) >> height) - SUBNODE_SCALE // 2


@jit_inline
def _compute_hypotenuse(a: int, b: int) -> int:
    """Return floor(sqrt(a² + b²))."""
    # Exact, since IEEE 754 square roots are correctly rounded and a² + b² < 2⁵².
    return int(math.sqrt(a * a + b * b))


@jit_kernel
def compute_node_radii(cells: np.ndarray, sensor_position: np.ndarray) -> np.ndarray:
    """Return the (n,) horizontal distances of (n, 3) `cells` from the sensor, in 1/16 node."""
    radii = np.empty(len(cells), np.int32)
    for node in range(len(cells)):
        x = SUBNODE_SCALE * cells[node, 0] - sensor_position[0]
        y = SUBNODE_SCALE * cells[node, 1] - sensor_position[1]
        radii[node] = _compute_hypotenuse(x, y)
    return radii


@jit_kernel
def extract_octree_intra_features(
    level: OctreeLevel, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two arrays of `ContextFeatures` for (n,) `nodes`, and their (n,) uint8 mirrors.

    The features are in the order of FEATURES["cartesian"].
    """
    node_features = np.empty((len(nodes), len(_NODE_TABLE_OFFSETS)), np.uint16)
    neighbour_features = np.empty(
        (len(nodes), NEIGHBOUR_COUNT, len(_NEIGHBOUR_TABLE_OFFSETS)), np.uint16
    )
    mirrors = np.empty(len(nodes), np.uint8)
    cells, sensor_position, tile_size = level.cells, level.sensor_position, level.tile_size
    for row, node in enumerate(nodes):
        x, y, z = cells[node, 0], cells[node, 1], cells[node, 2]
        sensor_x = SUBNODE_SCALE * x - sensor_position[0]
        sensor_y = SUBNODE_SCALE * y - sensor_position[1]
        sensor_z = SUBNODE_SCALE * z - sensor_position[2]
        is_swapped = abs(sensor_y) > abs(sensor_x)
        mirror = mirrors[row] = (
            _FLIP_X * (sensor_x < 0) + _FLIP_Y * (sensor_y < 0) + _SWAP_XY * is_swapped
        )

        radius = level.radii[node]
        distance = _compute_hypotenuse(radius, sensor_z) + 1
        major, minor = max(abs(sensor_x), abs(sensor_y)), min(abs(sensor_x), abs(sensor_y))
        azimuth_cos = (major << _TRIG_FRACTION_BITS) // (radius + 1)
        azimuth_sin = (minor << _TRIG_FRACTION_BITS) // (radius + 1)
        elevation_cos = (radius << _TRIG_FRACTION_BITS) // distance
        elevation_sin = (sensor_z << _TRIG_FRACTION_BITS) // distance

        octant = _MIRRORED_OCTANT[mirror, (x & 1) << 2 | (y & 1) << 1 | z & 1]
        parent_octant = _MIRRORED_OCTANT[mirror, (x & 2) << 1 | y & 2 | (z & 2) >> 1]
        features = (
            np.int64(MIRRORED_OCCUPANCY[mirror, level.ancestor_occupancy[node] & 255]),
            np.int64(MIRRORED_OCCUPANCY[mirror, level.ancestor_occupancy[node] >> 8]),
            8 * octant + parent_octant,
            NODE_GROUP_COUNT * min(level.height - 1, 7) + node % NODE_GROUP_COUNT,
            8 * minor // (major + 1),
            (elevation_sin + (1 << _TRIG_FRACTION_BITS)) >> (_TRIG_FRACTION_BITS - 5),
            min(max(math.frexp(distance * distance)[1] - 7, 0), 31),
            min(max(level.cell_size + 16, 0), 23),
            min(level.branching, 23),
        )
        for feature_index in range(len(_NODE_TABLE_OFFSETS)):
            node_features[row, feature_index] = (
                _NODE_TABLE_OFFSETS[feature_index] + features[feature_index]
            )

        tile_start = node - node % tile_size
        x_sign, y_sign = -1 if sensor_x < 0 else 1, -1 if sensor_y < 0 else 1
        x_stride = OFFSET_BIN_COUNT if is_swapped else OFFSET_BIN_COUNT**2
        y_stride = OFFSET_BIN_COUNT**2 + OFFSET_BIN_COUNT - x_stride
        for neighbour_index in range(NEIGHBOUR_COUNT):
            neighbour = np.uint32(level.neighbours[node, neighbour_index])
            is_in_tile = np.uint64(neighbour - tile_start) < np.uint64(tile_size)
            is_coded = is_in_tile & (neighbour % NODE_GROUP_COUNT < node % NODE_GROUP_COUNT)
            occupancy = MIRRORED_OCCUPANCY[
                np.uint8(mirror), np.uint8(level.occupancy[neighbour] * is_coded)
            ]
            dz = cells[neighbour, 2] - z
            offset = (
                x_stride * apply_quantiser(_OFFSET_QUANTISER, x_sign * (cells[neighbour, 0] - x))
                + y_stride * apply_quantiser(_OFFSET_QUANTISER, y_sign * (cells[neighbour, 1] - y))
                + apply_quantiser(_OFFSET_QUANTISER, dz)
            )
            # The returns of one laser lie on a cone, so a neighbour's offset from this node's cone
            # locates that laser within the node. The centroid of its coded children refines the
            # neighbour's position.
            centroid_offset = (
                _CENTROIDS[occupancy, 0] * azimuth_cos + _CENTROIDS[occupancy, 1] * azimuth_sin
            )
            horizontal_offset = (
                level.radii[neighbour] - radius + (centroid_offset >> _TRIG_FRACTION_BITS)
            )
            z_offset = SUBNODE_SCALE * dz + _CENTROIDS[occupancy, 2]
            vertical = (
                z_offset * elevation_cos - horizontal_offset * elevation_sin
            ) >> _TRIG_FRACTION_BITS
            radial = (
                horizontal_offset * elevation_cos + z_offset * elevation_sin
            ) >> _TRIG_FRACTION_BITS
            neighbour_features[row, neighbour_index, 0] = _NEIGHBOUR_TABLE_OFFSETS[0] + occupancy
            neighbour_features[row, neighbour_index, 1] = _NEIGHBOUR_TABLE_OFFSETS[1] + offset
            neighbour_features[row, neighbour_index, 2] = _NEIGHBOUR_TABLE_OFFSETS[
                2
            ] + apply_quantiser(BEAM_OFFSET_QUANTISER, vertical)
            neighbour_features[row, neighbour_index, 3] = _NEIGHBOUR_TABLE_OFFSETS[
                3
            ] + apply_quantiser(BEAM_OFFSET_QUANTISER, radial)
    return node_features, neighbour_features, mirrors
