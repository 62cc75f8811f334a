"""Tests of octree construction, neighbour search, context features and the range coder."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from support import (
    assert_round_trip,
    count_section_bits,
    create_cloud,
    create_sweep,
    write_weights_file,
)

from octattention_ros import codec
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.container import SectionType, parse_container
from octattention_ros.codec.encoder.octree_quantisation import quantise_points
from octattention_ros.codec.entropy.range_coder import (
    code_bit,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.codec.format1.octree_intra_contexts import extract_octree_intra_features
from octattention_ros.codec.format1.octree_traversal import traverse_levels
from octattention_ros.codec.octree.construction import MAX_OCTREE_DEPTH, build_octree
from octattention_ros.codec.octree.parameters import OctreeParameters, parse_octree_parameters
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.architecture import (
    FEATURES,
    INTRA_NETWORK_NAMES,
    compute_table_offsets,
)
from octattention_ros.simulate.objects import generate_voxelised_object


def traverse_octree(cells, parameters):
    """Return the octree of (3, n) `cells`, its traversed levels and its decoded leaves."""
    tree, levels = build_octree(cells, parameters.depth), []

    def fill_occupancy(level):
        level.occupancy[:] = tree.occupancy[-level.height]
        levels.append(level)

    return tree, levels, traverse_levels(parameters, cells.shape[1], fill_occupancy, ThreadPool(1))


def build_levels(points):
    """Return the octree levels of `points` at an error bound of 0.02 m."""
    xyz = extract_coordinates(points)
    quantised = quantise_points(xyz, compute_valid_mask(xyz), points.dtype, ErrorBound(0.02))
    return traverse_octree(quantised.cells, quantised.parameters)[1]


def test_build_octree_returns_expected_occupancy_bytes():
    tree = build_octree(
        np.array([[3, 3, 3], [0, 0, 1], [0, 0, 0], [3, 3, 3]], np.int32).T.copy(), 2
    )
    assert [level.tolist() for level in tree.occupancy] == [[0b10000001], [0b11000000, 0b00000001]]
    assert (tree.leaf_indices.tolist(), tree.first_point_indices.tolist()) == (
        [2, 1, 0, 2],
        [2, 1, 0],
    )


@given(st.integers(1, MAX_OCTREE_DEPTH), st.integers(1, 300), st.integers(0, 2**32))
def test_traversal_returns_input_cells_as_leaves(depth, point_count, seed):
    cells = np.random.default_rng(seed).integers(2**depth, size=(3, point_count), dtype=np.int32)
    tree, _, leaves = traverse_octree(cells, OctreeParameters(1.0, (0, 0, 0), depth))
    assert np.array_equal(leaves[:, tree.leaf_indices], cells)
    assert leaves.shape == np.unique(cells, axis=1).shape


def test_neighbours_are_sorted_and_approximate_nearest_neighbours(large_sweep):
    level = build_levels(large_sweep)[-1]
    actual_distances = np.linalg.norm(level.cells[level.neighbours] - level.cells[:, None], axis=2)
    expected_distances = KDTree(level.cells).query(level.cells, 9)[0][:, 1:]
    assert (np.diff(actual_distances, axis=1) >= 0).all()
    assert np.isclose(actual_distances[:, :8], expected_distances).mean() > 0.975


@pytest.mark.parametrize("z_offset", [0, 3e6])
def test_feature_indices_stay_within_their_table_ranges(z_offset):
    points = create_sweep("velodyne_flat", 32, 512)
    points["z"] -= z_offset
    for level in build_levels(points):
        *context, _ = extract_octree_intra_features(level, np.arange(len(level.cells)))
        for indices, features in zip(context, FEATURES["cartesian"], strict=True):
            values = indices.astype(int) - compute_table_offsets(features.values())
            assert ((values >= 0) & (values < list(features.values()))).all()


def code_bits(coder, probabilities, bits):
    return [code_bit(coder, *pair) for pair in zip(probabilities, bits, strict=True)]


PROBABILITIES = st.sampled_from([1, 32768, 65535]) | st.integers(1, 65535)


@given(st.lists(st.tuples(PROBABILITIES, st.booleans()), max_size=300))
def test_range_coder_round_trips_within_two_bytes_of_entropy(decisions):
    probabilities = [probability for probability, _ in decisions]
    bits = [bit for _, bit in decisions]
    encoder = create_range_encoder(len(bits))
    code_bits(encoder, probabilities, bits)
    stream = finish_stream(encoder)
    assert code_bits(create_range_decoder(stream), probabilities, [False] * len(bits)) == bits
    entropy_bits = -sum(
        np.log2((probability if bit else 65536 - probability) / 65536)
        for probability, bit in decisions
    )
    assert len(stream) <= entropy_bits / 8 + 2


@pytest.mark.parametrize("lattice", INTRA_NETWORK_NAMES)
@pytest.mark.parametrize("bias", [-(2**22), 2**22])
def test_saturated_probabilities_round_trip(tmp_path, bias, lattice):
    model = write_weights_file(
        tmp_path / "m.safetensors", decision_bias=np.full(256, bias, np.int32)
    )
    points = create_sweep()
    decoded = codec.decode(codec.encode(points, model=model, lattice=lattice), model=model)
    assert decoded.tobytes() == codec.decode(assert_round_trip(points, lattice=lattice)).tobytes()


@pytest.mark.parametrize(("unit", "dtype"), [(1, "f4"), (0.001, "f4"), (0.001, "f8"), (4, "i2")])
def test_lossless_octree_uses_the_coordinate_grid(unit, dtype):
    directions = np.random.default_rng(0).normal(size=(20_000, 3))
    sphere = np.unique(
        np.rint(40 * directions / np.linalg.norm(directions, axis=1)[:, None]), axis=0
    )
    points = create_cloud((sphere + 0.0) * unit, dtype)
    data = assert_round_trip(points, max_error=0, lattice="cartesian")
    assert codec.info(data).layout.cartesian_points == len(sphere)
    assert count_section_bits(data, "cartesian geometry", "cartesian residue") < 5 * len(sphere)


def test_point_order_cost_is_bounded_for_scanned_and_shuffled_clouds():
    points = create_sweep("velodyne_flat", 32, 512)
    shuffled = np.random.default_rng(0).permutation(points)
    scanned_frame, shuffled_frame = (
        assert_round_trip(cloud, lattice="cartesian") for cloud in (points, shuffled)
    )
    assert count_section_bits(scanned_frame, "cartesian order") < 4 * len(points)
    assert count_section_bits(shuffled_frame, "cartesian order") < np.log2(len(points)) * len(
        points
    )


def test_best_model_selects_surface_network_only_for_dense_surfaces():
    voxels = create_cloud(generate_voxelised_object(np.random.default_rng(5))[:20_000] + 1)
    frames = [
        codec.encode(
            points, model=model, max_error=max_error, keep_order=False, lattice="cartesian"
        )
        for points, model, max_error in (
            (voxels, "best", 0),
            (voxels, "fast_format1", 0),
            (create_sweep(), "best", 0.02),
        )
    ]
    payloads = (dict(parse_container(data)[0])[SectionType.OCTREE_PARAMETERS] for data in frames)
    assert [parse_octree_parameters(payload).is_surface for payload in payloads] == [
        True,
        False,
        False,
    ]
    assert len(frames[0]) < 0.85 * len(frames[1])
    assert np.array_equal(np.sort(codec.decode(frames[0])), np.sort(voxels))
    assert len(codec.decode(frames[0][:-100], partial=True)) < len(voxels)
