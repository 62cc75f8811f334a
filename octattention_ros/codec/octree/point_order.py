"""Coding of the point order in an octree partition: the leaf index of each point.

The decoder has the leaves, so each index is coded as a path in a binary tree over them. In a scan,
a point lies near the ray extrapolated from the previous points, and rarely in a leaf that is
already used. A shuffled cloud has only the second property, and costs about log₂(n) bits per point.
"""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    code_flag,
    create_probability_table,
    get_probability,
    update_probability,
)
from octattention_ros.codec.entropy.context_quantisation import (
    apply_quantiser,
    count_bits,
    create_signed_quantiser,
    quantise_log_magnitude,
)
from octattention_ros.codec.entropy.logistic_mixing import (
    code_mixed_bit,
    compute_logit,
    create_mixer_weights,
)
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.codec.octree.construction import compute_morton_keys
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.jit import jit_helper, jit_kernel, jit_loop

_HASH_BITS, _HASH_CONTEXT_LENGTH = 18, 6
_MIN_LONG_MATCH_LENGTH = 12
_PLANE_OFFSET_QUANTISER = create_signed_quantiser(
    [1, 3, 6, 12, 24, 64]
)  # quarters of the mean error
_RAY_DISTANCE_QUANTISER = create_signed_quantiser([1, 2, 4, 8, 20])
_CONTEXT_COUNT = 1 << 13
_MIXING_THRESHOLD = 300  # of 65,536; a probability this close to 0 or 1 is used without mixing

_Direction = tuple[float, float, float]


class _LeafTree(NamedTuple):
    """A binary radix tree over the leaves in Morton order.

    Branch b splits between leaves b and b + 1. A negative child c is the leaf ~c.
    """

    root: int
    children: np.ndarray  # (branches, 2) int32
    unused_counts: np.ndarray  # (branches, 2) int32 leaves of each child that have no point yet
    planes: np.ndarray  # (branches, 2) float32: the axis and the position of the split
    spheres: np.ndarray  # (branches, 2, 4) float32: centre and radius of each child
    leaves: np.ndarray  # (leaves, 4) float32: direction from the sensor, and distance


class _OrderModels(NamedTuple):
    """The adaptive state of the point order coder."""

    probabilities: np.ndarray  # (4, _CONTEXT_COUNT): by plane, leaves and ray; long match flags
    mixer_weights: np.ndarray  # (16, 4)
    hash_table: np.ndarray  # the point index that followed each hash of recent leaves


class _LeafPrediction(NamedTuple):
    """The context of one point's leaf index."""

    ray: _Direction
    distance: float  # along `ray`, in cells
    mean_angle_error: float  # radians
    mean_position_error: float  # cells
    previous_leaf: int
    above_leaf: int
    match_leaf: int  # the match model's prediction, or -1
    match_length: int


def encode_point_order(
    leaf_indices: np.ndarray,
    leaves: np.ndarray,
    parameters: OctreeParameters,
    above_indices: np.ndarray,
) -> bytes:
    """Encode the (n,) `leaf_indices` of the points into the (3, m) cells `leaves`.

    `above_indices` is the index of each point's counterpart in the previous scan line.
    """
    coder = create_range_encoder(len(above_indices) * (3 * parameters.depth + 1))
    _code_point_order(coder, leaves, parameters, above_indices, leaf_indices.copy())
    return finish_stream(coder)


def decode_point_order(
    data: bytes, leaves: np.ndarray, parameters: OctreeParameters, above_indices: np.ndarray
) -> np.ndarray:
    """Decode the (n,) int32 leaf indices that `encode_point_order` wrote to `data`."""
    leaf_indices = np.zeros(len(above_indices), np.int32)
    _code_point_order(create_range_decoder(data), leaves, parameters, above_indices, leaf_indices)
    return leaf_indices


def _code_point_order(
    coder: RangeCoder,
    leaves: np.ndarray,
    parameters: OctreeParameters,
    above_indices: np.ndarray,
    leaf_indices: np.ndarray,
) -> None:
    """Encode or decode `leaf_indices` in place."""
    leaves = np.ascontiguousarray(leaves)
    tree = _build_leaf_tree(leaves, compute_morton_keys(leaves), parameters.sensor_cell)
    hash_table = np.zeros(1 << min(len(above_indices).bit_length() + 1, _HASH_BITS), np.int32)
    models = _OrderModels(
        create_probability_table(4, _CONTEXT_COUNT), create_mixer_weights(16, 4), hash_table
    )
    _code_leaf_indices(coder, tree, models, above_indices, leaf_indices)


@jit_kernel
def _build_leaf_tree(cells: np.ndarray, keys: np.ndarray, sensor_cell: np.ndarray) -> _LeafTree:
    """Build the tree over (3, m) `cells` with the ascending Morton `keys`."""
    branch_count = len(keys) - 1
    children = np.empty((branch_count, 2), np.int32)
    unused_counts = np.empty((branch_count, 2), np.int32)
    planes = np.empty((branch_count, 2), np.float32)
    spheres = np.empty((branch_count, 2, 4), np.float32)
    leaves = np.empty((branch_count + 1, 4), np.float32)
    # Complete left subtrees are stacked until their right sibling is complete. `box` bounds the
    # most recent subtree.
    stack, stack_boxes, stack_size = np.empty((65, 2), np.int64), np.empty((65, 2, 3)), 0
    box, node = np.empty((2, 3)), 0
    for leaf in range(branch_count + 1):
        for axis in range(3):
            box[0, axis] = box[1, axis] = cells[axis, leaf] - sensor_cell[axis]
        distance = math.sqrt(
            box[0, 0] * box[0, 0] + box[0, 1] * box[0, 1] + box[0, 2] * box[0, 2] + 1
        )
        for axis in range(3):
            leaves[leaf, axis] = box[0, axis] / distance
        leaves[leaf, 3], node, leaf_count = distance, ~leaf, 1
        split_bit = count_bits(keys[leaf] ^ keys[leaf + 1]) - 1 if leaf < branch_count else 64
        while stack_size and stack[stack_size - 1, 1] < split_bit:
            stack_size -= 1
            branch = stack[stack_size, 0]
            children[branch, 1], unused_counts[branch, 1] = node, leaf_count
            _set_bounding_sphere(spheres[branch, 1], box)
            for axis in range(3):
                box[0, axis] = min(box[0, axis], stack_boxes[stack_size, 0, axis])
                box[1, axis] = max(box[1, axis], stack_boxes[stack_size, 1, axis])
            node, leaf_count = branch, leaf_count + unused_counts[branch, 0]
        if leaf < branch_count:
            children[leaf, 0], unused_counts[leaf, 0], axis = node, leaf_count, 2 - split_bit % 3
            _set_bounding_sphere(spheres[leaf, 0], box)
            split = cells[axis, leaf + 1] >> split_bit // 3 << split_bit // 3
            planes[leaf, 0], planes[leaf, 1] = axis, split - 0.5 - sensor_cell[axis]
            for axis in range(3):
                stack_boxes[stack_size, 0, axis] = box[0, axis]
                stack_boxes[stack_size, 1, axis] = box[1, axis]
            stack[stack_size, 0], stack[stack_size, 1] = leaf, split_bit
            stack_size += 1
    return _LeafTree(node, children, unused_counts, planes, spheres, leaves)


@jit_helper
def _set_bounding_sphere(sphere: np.ndarray, box: np.ndarray) -> None:
    """Set (4,) `sphere` to the centre of the (2, 3) `box` and 0.4 of its diagonal."""
    squared_diagonal = 0.0
    for axis in range(3):
        sphere[axis], extent = (box[0, axis] + box[1, axis]) / 2, box[1, axis] - box[0, axis]
        squared_diagonal += extent * extent
    sphere[3] = 0.4 * math.sqrt(squared_diagonal)


@jit_helper
def _compute_ray_distance(x: float, y: float, z: float, ray: _Direction) -> float:
    """Return the distance of (`x`, `y`, `z`) from the half-line with the unit direction `ray`."""
    radial = max(x * ray[0] + y * ray[1] + z * ray[2], 0.0)
    return math.sqrt(max(x * x + y * y + z * z - radial * radial, 0.0))


@jit_helper
def _quantise_ray_distance(sphere: np.ndarray, ray: _Direction, mean_angle_error: float) -> int:
    """Return 0..5: the distance of `ray` from `sphere`, relative to the expected error there."""
    x, y, z = np.float64(sphere[0]), np.float64(sphere[1]), np.float64(sphere[2])
    expected_error = 0.4 + mean_angle_error * (abs(x) + abs(y) + abs(z))
    return (
        apply_quantiser(
            _RAY_DISTANCE_QUANTISER,
            int(max(_compute_ray_distance(x, y, z, ray) - sphere[3], 0.0) * 2 / expected_error),
        )
        - 5
    )


@jit_helper
def _predict_ray(
    leaves: np.ndarray, previous_leaf: int, above_leaf: int, above_previous_leaf: int
) -> _Direction:
    """Return the next point's unit direction, by parallelogram prediction from three leaves."""
    x = (
        np.float64(leaves[above_leaf, 0])
        + leaves[previous_leaf, 0]
        - leaves[above_previous_leaf, 0]
    )
    y = (
        np.float64(leaves[above_leaf, 1])
        + leaves[previous_leaf, 1]
        - leaves[above_previous_leaf, 1]
    )
    z = (
        np.float64(leaves[above_leaf, 2])
        + leaves[previous_leaf, 2]
        - leaves[above_previous_leaf, 2]
    )
    scale = 1 / math.sqrt(x * x + y * y + z * z + 1e-9)
    return x * scale, y * scale, z * scale


@jit_helper
def _code_leaf(
    coder: RangeCoder, tree: _LeafTree, models: _OrderModels, prediction: _LeafPrediction, leaf: int
) -> int:
    """Encode or decode `leaf` as one bit for each branch from the root of `tree`, and return it."""
    probabilities, weights, _ = models
    (
        ray,
        distance,
        mean_angle_error,
        mean_position_error,
        previous_leaf,
        above_leaf,
        match_leaf,
        match_length,
    ) = prediction
    node = tree.root
    first_leaf = 0
    last_leaf = len(tree.leaves) - 1
    error_scale = 4 / mean_position_error
    while node >= 0:
        branch, bit = np.uint32(node), leaf > node
        left_unused, right_unused = tree.unused_counts[branch, 0], tree.unused_counts[branch, 1]
        used_context = 2 * (left_unused == 0) + (right_unused == 0)
        plane_offset = ray[int(tree.planes[branch, 0])] * distance - tree.planes[branch, 1]
        plane_class = apply_quantiser(_PLANE_OFFSET_QUANTISER, int(plane_offset * error_scale))
        size_class = min(count_bits(last_leaf - first_leaf), 15)
        previous_side = (first_leaf <= previous_leaf <= last_leaf) * (1 + (previous_leaf > node))
        plane_context = ((plane_class * 4 + used_context) * 3 + previous_side) * 16 + size_class
        probability = get_probability(probabilities[0], plane_context)
        if min(probability, 65536 - probability) < _MIXING_THRESHOLD:
            bit = code_flag(coder, probabilities[0], plane_context, bit)
        else:
            above_side = (first_leaf <= above_leaf <= last_leaf) * (1 + (above_leaf > node))
            match_side = (first_leaf <= match_leaf <= last_leaf) * (1 + (match_leaf > node))
            leaf_context = (
                ((previous_side * 3 + above_side) * 3 + match_side) * 4 + used_context
            ) * 4 + min(match_length, 3)
            leaf_context = leaf_context * 8 + size_class // 2
            ray_context = _quantise_ray_distance(tree.spheres[branch, 0], ray, mean_angle_error)
            ray_context = ray_context * 6 + _quantise_ray_distance(
                tree.spheres[branch, 1], ray, mean_angle_error
            )
            ray_context = (ray_context * 4 + used_context) * 8 + size_class // 2
            logits = (
                compute_logit(probability),
                compute_logit(get_probability(probabilities[1], leaf_context)),
                compute_logit(get_probability(probabilities[2], ray_context)),
                compute_logit(
                    ((16 * right_unused + 1) << 16) // (16 * (left_unused + right_unused) + 2)
                ),
            )
            bit = code_mixed_bit(
                coder, weights[4 * min(size_class // 2, 3) + used_context], logits, bit
            )
            update_probability(probabilities[0], plane_context, bit)
            update_probability(probabilities[1], leaf_context, bit)
            update_probability(probabilities[2], ray_context, bit)
        first_leaf, last_leaf = (node + 1, last_leaf) if bit else (first_leaf, node)
        node = tree.children[branch, np.uint8(bit)]
    return ~node


@jit_helper
def _mark_leaf_used(tree: _LeafTree, leaf: int) -> None:
    """If `leaf` is unused, decrement `tree.unused_counts` on the path to it."""
    parent = np.uint32(
        leaf if leaf < len(tree.unused_counts) and tree.children[leaf, 0] == ~leaf else leaf - 1
    )
    node = (
        tree.root if tree.root >= 0 and tree.unused_counts[parent, np.uint8(leaf > parent)] else -1
    )
    while node >= 0:
        side = np.uint8(leaf > node)
        tree.unused_counts[np.uint32(node), side] -= 1
        node = tree.children[np.uint32(node), side]


@jit_loop
def _code_leaf_indices(
    coder: RangeCoder,
    tree: _LeafTree,
    models: _OrderModels,
    above_indices: np.ndarray,
    leaf_indices: np.ndarray,
) -> None:
    """Encode or decode `leaf_indices` in place, updating `tree` and `models`."""
    probabilities, _, hash_table = models
    leaves, mean_angle_error, mean_position_error = tree.leaves, 0.01, 4.0
    # The match model predicts that the points from `match_index` on repeat.
    match_index = match_length = context_hash = 0
    for point_index in range(len(above_indices)):
        previous_leaf = above_leaf = above_previous_leaf = 0
        if point_index:
            previous_leaf = leaf_indices[point_index - 1]
            above_leaf = leaf_indices[above_indices[point_index]]
            above_previous_leaf = leaf_indices[above_indices[point_index - 1]]
        match_leaf = leaf_indices[match_index] if match_index else -1
        leaf = leaf_indices[point_index]
        context = quantise_log_magnitude(match_length)
        if match_length >= _MIN_LONG_MATCH_LENGTH and code_flag(
            coder, probabilities[3], context, leaf == match_leaf
        ):
            leaf = match_leaf
        else:
            ray = _predict_ray(leaves, previous_leaf, above_leaf, above_previous_leaf)
            distance = np.float64(leaves[above_leaf, 3])
            prediction = _LeafPrediction(
                ray,
                distance,
                mean_angle_error,
                mean_position_error,
                previous_leaf,
                above_leaf,
                match_leaf,
                match_length * (match_length < _MIN_LONG_MATCH_LENGTH),
            )
            leaf = _code_leaf(coder, tree, models, prediction, leaf)
            _mark_leaf_used(tree, leaf)
            x, y, z = np.float64(leaves[leaf, 0]), np.float64(leaves[leaf, 1]), leaves[leaf, 2]
            angle_error = _compute_ray_distance(x, y, np.float64(z), ray)
            mean_angle_error += (
                min(angle_error, 4 * mean_angle_error + 1e-4) - mean_angle_error
            ) / 8
            position_error = angle_error * distance + abs(leaves[leaf, 3] - distance)
            mean_position_error += (
                min(position_error, 4 * mean_position_error) + 0.3 - mean_position_error
            ) / 4
        leaf_indices[point_index] = leaf

        context_hash = (context_hash << 60 // _HASH_CONTEXT_LENGTH ^ leaf * 0x2545F491) & (
            1 << 60
        ) - 1
        hash_index = np.uint32((context_hash * 0x2545F4914F6CDD1D >> 40) & len(hash_table) - 1)
        match_length, match_index = (
            (match_length + 1, match_index + 1)
            if leaf == match_leaf
            else (0, hash_table[hash_index])
        )
        hash_table[hash_index] = point_index + 1
