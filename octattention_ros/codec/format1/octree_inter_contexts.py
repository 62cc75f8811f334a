"""Inter context features of an octree node, from the reference points in the current octree.

There are two predictors. The motion-compensated points locate the surfaces, and the uncompensated
points locate the laser beams.
"""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.companding import apply_companding, compand_radially
from octattention_ros.codec.entropy.context_quantisation import (
    apply_quantiser,
    quantise_log_magnitude,
    to_int64,
)
from octattention_ros.codec.format1.octree_intra_contexts import (
    BEAM_OFFSET_QUANTISER,
    MIRRORED_OCCUPANCY,
    OCCUPANCY_BITS,
    SUBNODE_SCALE,
    OctreeLevel,
    compute_sensor_position,
    extract_octree_intra_features,
)
from octattention_ros.codec.motion_compensation import (
    UNITS_PER_METRE,
    QuantisedPose,
    compensate_points,
    compute_motion_matrix,
)
from octattention_ros.codec.octree.construction import (
    CHILD_COUNT,
    compute_morton_keys,
    decode_morton_keys,
)
from octattention_ros.codec.octree.node_sets import quantise_inside_root
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.models.architecture import FEATURES, NEIGHBOUR_COUNT, compute_table_offsets

_NODE_TABLE_OFFSETS = compute_table_offsets(FEATURES["cartesian_inter"].node.values())
_NEIGHBOUR_TABLE_OFFSETS = compute_table_offsets(FEATURES["cartesian_inter"].neighbour.values())
_INTRA_NODE_FEATURE_COUNT, _INTRA_NEIGHBOUR_FEATURE_COUNT = (
    len(features) for features in FEATURES["cartesian"]
)
_NO_OFFSET_INDEX = 31
_MAX_SEARCH_POINT_COUNT = 8
_compute_leaf_position = jit_helper(compute_sensor_position)


def _build_match_table() -> np.ndarray:
    """Return the (256, 256) match classes of an occupancy (0 if not coded) and its prediction.

    A class packs the counts of true positives, false negatives and false positives, each up to 3.
    """
    true_positives, child_counts = OCCUPANCY_BITS @ OCCUPANCY_BITS.T, OCCUPANCY_BITS.sum(axis=1)
    true_positives, false_negatives, false_positives = np.minimum(
        [true_positives, child_counts[:, None] - true_positives, child_counts - true_positives], 3
    )
    return (16 * true_positives + 4 * false_negatives + false_positives).astype(np.uint8)


_MATCH_TABLE = _build_match_table()


class LevelPrediction(NamedTuple):
    """The prediction of the n nodes of one level from m reference points."""

    keys: np.ndarray  # (m,) ascending Morton keys of the reference points' leaves
    leaves: np.ndarray  # (m, 3) int32
    spans: np.ndarray  # (n, 2) range in `keys`: the node's, or its nearest non-empty ancestor's
    ancestor_distances: np.ndarray  # (n,) uint8 levels up to that ancestor, at most 3
    parent_matches: np.ndarray  # (n,) uint8 _MATCH_TABLE entry of the parent
    occupancy: np.ndarray  # (n,) uint8 predicted occupancy


# From the motion-compensated reference points, then from the uncompensated ones.
LevelPredictionPair = tuple[LevelPrediction, LevelPrediction]


class OctreeInterPredictor:
    """Predicts occupancy from the (3, m) reference points `xyz` and the motion `pose`."""

    def __init__(self, xyz: np.ndarray, pose: QuantisedPose, parameters: OctreeParameters) -> None:
        compensated_xyz = (
            [compensate_points(compute_motion_matrix(pose), xyz) / UNITS_PER_METRE]
            if any(pose)
            else []
        )
        self._predictions = [
            _create_root_prediction(points, parameters) for points in (*compensated_xyz, xyz)
        ]
        self._parent_level: OctreeLevel | None = None

    def predict_level(self, level: OctreeLevel) -> LevelPredictionPair:
        """Return the predictions of `level`. Call it once for each level, from the root down."""
        if parent_level := self._parent_level:
            level_arguments = parent_level.occupancy, parent_level.height, len(level.cells)
            self._predictions = [
                _propagate_to_children(prediction, *level_arguments)
                for prediction in self._predictions
            ]
        for prediction in self._predictions:
            _predict_occupancy(prediction, level.height)
        self._parent_level = level
        return self._predictions[0], self._predictions[-1]


def _create_root_prediction(xyz: np.ndarray, parameters: OctreeParameters) -> LevelPrediction:
    """Quantise (3, m) `xyz`, in metres, with `parameters`, and assign them to the root node."""
    xyz = compand_radially(apply_companding, xyz, parameters.companding_threshold)
    corner = np.array(parameters.corner, float)
    keys = np.sort(
        compute_morton_keys(
            quantise_inside_root(xyz, parameters.step, corner, 1 << parameters.depth)
        )
    )
    spans, zeros = np.array([[0, len(keys)]], np.int32), np.zeros((3, 1), np.uint8)
    return LevelPrediction(keys, decode_morton_keys(keys), spans, *zeros)


@jit_kernel
def _predict_occupancy(prediction: LevelPrediction, height: int) -> None:
    """Fill `prediction.occupancy` for the level at `height`."""
    for node in range(len(prediction.spans)):
        occupancy_byte = 0
        if prediction.ancestor_distances[node] == 0:
            for key in prediction.keys[prediction.spans[node, 0] : prediction.spans[node, 1]]:
                occupancy_byte |= 128 >> (key >> 3 * (height - 1) & 7)
        prediction.occupancy[node] = occupancy_byte


@jit_kernel
def _propagate_to_children(
    prediction: LevelPrediction, occupancy: np.ndarray, height: int, child_count: int
) -> LevelPrediction:
    """Split each span among the children that `occupancy` signals. Leave their occupancy unset."""
    spans = np.empty((child_count, 2), np.int32)
    ancestor_distances = np.empty(child_count, np.uint8)
    parent_matches, child = np.empty(child_count, np.uint8), 0
    for node, occupancy_byte in enumerate(occupancy):
        span_start = prediction.spans[node, 0]
        span_stop = prediction.spans[node, 1]
        ancestor_distance = prediction.ancestor_distances[node]
        stop = span_start if ancestor_distance == 0 else span_stop
        match = _MATCH_TABLE[occupancy_byte, prediction.occupancy[node]]
        for octant in range(8):
            start = stop
            while stop < span_stop and prediction.keys[stop] >> 3 * (height - 1) & 7 == octant:
                stop += 1
            if occupancy_byte & 128 >> octant:
                spans[child, 0], spans[child, 1] = (
                    (start, stop) if stop > start else (span_start, span_stop)
                )
                ancestor_distances[child] = 0 if stop > start else min(ancestor_distance + 1, 3)
                parent_matches[child] = match
                child += 1
    return LevelPrediction(
        prediction.keys,
        prediction.leaves,
        spans,
        ancestor_distances,
        parent_matches,
        np.empty(child_count, np.uint8),
    )


@jit_helper
def _find_nearest_point(
    level: OctreeLevel, prediction: LevelPrediction, node: int
) -> tuple[int, int, int, int]:
    """Return the offset from the centre of `node` to a near reference point, and its square.

    Offsets are in 1/16 of a node. At most _MAX_SEARCH_POINT_COUNT points of the span are tested.
    """
    nearest, (span_start, span_stop) = (0, 0, 0, 1 << 62), prediction.spans[node]
    for point_index in range(
        span_start, span_stop, (span_stop - span_start) // _MAX_SEARCH_POINT_COUNT + 1
    ):
        x = _compute_leaf_position(prediction.leaves[point_index, 0], level.height)
        y = _compute_leaf_position(prediction.leaves[point_index, 1], level.height)
        z = _compute_leaf_position(prediction.leaves[point_index, 2], level.height)
        x, y = x - SUBNODE_SCALE * level.cells[node, 0], y - SUBNODE_SCALE * level.cells[node, 1]
        z -= SUBNODE_SCALE * level.cells[node, 2]
        if x * x + y * y + z * z < nearest[3]:
            nearest = x, y, z, x * x + y * y + z * z
    return nearest


def extract_octree_features(
    level: OctreeLevel, predictions: LevelPredictionPair | None, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `extract_octree_intra_features`, with the inter features of any `predictions`."""
    intra_features = extract_octree_intra_features(level, nodes)
    return (
        intra_features
        if predictions is None
        else _append_inter_features(level, predictions, nodes, *intra_features)
    )


@jit_kernel
def _append_inter_features(
    level: OctreeLevel,
    predictions: LevelPredictionPair,
    nodes: np.ndarray,
    intra_node_features: np.ndarray,
    intra_neighbour_features: np.ndarray,
    mirrors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the intra features of `nodes` and those of both `predictions`, and `mirrors`."""
    node_features = np.empty((len(nodes), len(_NODE_TABLE_OFFSETS)), np.uint16)
    neighbour_features = np.empty(
        (len(nodes), NEIGHBOUR_COUNT, len(_NEIGHBOUR_TABLE_OFFSETS)), np.uint16
    )
    for row in range(len(nodes)):
        for feature_index in range(_INTRA_NODE_FEATURE_COUNT):
            node_features[row, feature_index] = intra_node_features[row, feature_index]
        for neighbour_index in range(NEIGHBOUR_COUNT):
            for feature_index in range(_INTRA_NEIGHBOUR_FEATURE_COUNT):
                neighbour_features[row, neighbour_index, feature_index] = intra_neighbour_features[
                    row, neighbour_index, feature_index
                ]
    for predictor_index in range(2):
        _fill_predictor_features(
            level,
            predictions[predictor_index],
            predictor_index,
            nodes,
            mirrors,
            node_features,
            neighbour_features,
        )
    return node_features, neighbour_features, mirrors


@jit_helper
def _fill_predictor_features(
    level: OctreeLevel,
    prediction: LevelPrediction,
    predictor_index: int,
    nodes: np.ndarray,
    mirrors: np.ndarray,
    node_features: np.ndarray,
    neighbour_features: np.ndarray,
) -> None:
    """Write the features of `prediction` to the columns of predictor `predictor_index`, 0 or 1."""
    for row in range(len(nodes)):
        node = np.uint32(nodes[row])
        sensor_x = SUBNODE_SCALE * level.cells[node, 0] - level.sensor_position[0]
        sensor_y = SUBNODE_SCALE * level.cells[node, 1] - level.sensor_position[1]
        sensor_z = SUBNODE_SCALE * level.cells[node, 2] - level.sensor_position[2]
        radius = level.radii[node] + 1
        x, y, z, squared_distance = _find_nearest_point(level, prediction, node)
        distance = int(math.sqrt(radius * radius + sensor_z * sensor_z))
        horizontal = (x * sensor_x + y * sensor_y) // radius
        lateral = (y * sensor_x - x * sensor_y) // radius
        vertical = (z * radius - horizontal * sensor_z) // distance
        radial = (horizontal * radius + z * sensor_z) // distance
        lateral *= 1 - 2 * (CHILD_COUNT[mirrors[row]] & 1)  # each flip or swap is a reflection
        point_count = prediction.spans[node, 1] - prediction.spans[node, 0]
        ancestor_distance = prediction.ancestor_distances[node]
        features = (
            to_int64(MIRRORED_OCCUPANCY[mirrors[row], prediction.occupancy[node]]),
            to_int64(prediction.parent_matches[node]),
            16 * ancestor_distance + min(quantise_log_magnitude(point_count), 15),
            min(quantise_log_magnitude(squared_distance >> 3), 23),
            to_int64(apply_quantiser(BEAM_OFFSET_QUANTISER, vertical))
            if point_count
            else _NO_OFFSET_INDEX,
            to_int64(apply_quantiser(BEAM_OFFSET_QUANTISER, radial))
            if point_count
            else _NO_OFFSET_INDEX,
            to_int64(apply_quantiser(BEAM_OFFSET_QUANTISER, lateral))
            if point_count
            else _NO_OFFSET_INDEX,
        )
        first_feature = _INTRA_NODE_FEATURE_COUNT + predictor_index * len(features)
        for feature_index in range(len(features)):
            node_features[row, first_feature + feature_index] = (
                _NODE_TABLE_OFFSETS[first_feature + feature_index] + features[feature_index]
            )

        for neighbour_index in range(NEIGHBOUR_COUNT):
            neighbour = np.uint32(level.neighbours[node, neighbour_index])
            predicted_occupancy = prediction.occupancy[neighbour]
            coded_occupancy = level.occupancy[neighbour] * (
                neighbour_features[row, neighbour_index, 0] > 0
            )
            neighbour_features[
                row, neighbour_index, _INTRA_NEIGHBOUR_FEATURE_COUNT + predictor_index
            ] = (
                _NEIGHBOUR_TABLE_OFFSETS[_INTRA_NEIGHBOUR_FEATURE_COUNT + predictor_index]
                + _MATCH_TABLE[np.uint8(coded_occupancy), predicted_occupancy]
            )
