"""Format 2's octree coder: kernels against the definition, streams, construction, training."""

import math

import numpy as np
import pytest
from octree_reference import encode_octree_twice
from support import create_sweep
from torch_devices import TORCH_DEVICES

from octattention_ros.cloud import compute_valid_mask, extract_valid_xyz
from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.encoder.octree_quantisation import (
    _quantise_and_filter_points,
    quantise_points,
)
from octattention_ros.codec.octree.construction import build_octree, compute_morton_keys
from octattention_ros.codec.octree.level_coding import (
    CpuOctreeNetwork,
    decode_octree_levels,
    encode_octree_levels,
)
from octattention_ros.codec.octree.node_sets import (
    build_reference_trees,
)
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.dense_weights import validate_dense_network
from octattention_ros.models.octree_network import OCTREE_ARCHITECTURES, get_octree_tensor_shapes
from octattention_ros.models.plane_network import MAX_SUM

REALTIME, FAST, REALTIME_INTER, FAST_INTER = range(4)
POSE = (300, -200, 50, 100, -50, 400)
THREAD_POOL = ThreadPool(1)


def create_tensors(architecture_index, weight_limit=100):
    rng, tensors = np.random.default_rng(architecture_index), {}
    for name, shape in get_octree_tensor_shapes(architecture_index, (24, 16)).items():
        is_weight = name.endswith("_weight")
        limit = weight_limit * (64 if name.endswith("_bias") else 1)
        tensors[name] = rng.integers(-limit, limit, shape).astype("i2" if is_weight else "i4")
    return tensors | {"architecture": np.array([architecture_index], np.int32)}


def create_network(architecture_index):
    return CpuOctreeNetwork.from_tensors(create_tensors(architecture_index, 30))


def create_sweep_tree(max_error=0.02, **sweep_options):
    xyz = extract_valid_xyz(create_sweep(**sweep_options)).T.astype(float)
    dtype = np.dtype([(axis, "f4") for axis in "xyz"])
    quantised = quantise_points(xyz, compute_valid_mask(xyz), dtype, ErrorBound(max_error))
    return quantised.cells, quantised.parameters


def create_references(architecture_index, cells, parameters):
    if OCTREE_ARCHITECTURES[architecture_index].network_name == "octree":
        return None
    noise = np.random.default_rng(1).normal(0, 0.4, cells.shape)
    xyz = (cells + noise + np.array(parameters.corner)[:, None]) * parameters.step
    return build_reference_trees(xyz, POSE, parameters)


def encode_cells(cells, parameters, network, references=None, thread_pool=THREAD_POOL):
    occupancy = build_octree(cells, parameters.depth).occupancy
    return encode_octree_levels(occupancy, parameters, references, network, thread_pool)


def assert_same_cells(decoded, cells):
    assert np.array_equal(compute_morton_keys(decoded), np.unique(compute_morton_keys(cells)))


def assert_kernels_match_definition(tensors, cells, parameters, references, device="cpu"):
    occupancy = build_octree(cells, parameters.depth).occupancy
    actual, expected = encode_octree_twice(tensors, occupancy, parameters, references, device)
    assert actual == expected
    network = CpuOctreeNetwork.from_tensors(tensors)
    levels = encode_cells(cells, parameters, network, references)
    decoded = decode_octree_levels(
        levels, parameters, cells.shape[1], references, network, THREAD_POOL
    )
    assert_same_cells(decoded, cells)


@pytest.mark.parametrize("architecture_index", range(len(OCTREE_ARCHITECTURES)))
@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_kernels_match_definition_on_a_sweep(architecture_index, device):
    cells, parameters = create_sweep_tree(0.1)
    cells = cells[:, np.argsort(compute_morton_keys(cells))[1000:1200]]
    references = create_references(architecture_index, cells, parameters)
    assert_kernels_match_definition(
        create_tensors(architecture_index), cells, parameters, references, device
    )


@pytest.mark.parametrize(
    ("corner", "step", "weight_limit"), [((0, 0, 0), 1e-30, 100), ((2**60, -(2**60), 0), 1e30, 600)]
)
def test_kernels_match_definition_on_extreme_inputs(corner, step, weight_limit):
    last = 2**21 - 1
    cells = np.array(
        [(0, 0, 0), (0, 0, 1), (0, 0, last), (last, last, last), (last, 0, 0)], np.int32
    ).T.copy()
    parameters = OctreeParameters(step, corner, 21)
    assert_kernels_match_definition(create_tensors(FAST, weight_limit), cells, parameters, None)


def test_kernels_match_definition_with_largest_upper_table_entries_and_sums():
    tensors, rng = create_tensors(REALTIME), np.random.default_rng(0)
    tensors["layer2_weight"][:] = 0
    tensors["layer2_bias"][:] = rng.choice([-MAX_SUM, MAX_SUM], tensors["layer2_bias"].shape)
    entries = [-MAX_SUM, MAX_SUM, 500 - (MAX_SUM >> 8), 500 + (MAX_SUM >> 8)]
    tensors["upper_table"][:] = rng.choice(entries, tensors["upper_table"].shape)
    validate_dense_network(tensors, "cartesian")
    cells = rng.integers(16, size=(3, 100), dtype=np.int32)
    assert_kernels_match_definition(tensors, cells, OctreeParameters(0.05, (0, 0, 0), 4), None)


def test_kernels_match_definition_on_a_dense_split_level():
    cells = np.indices((17, 17, 15), np.int32).reshape(3, -1) * 2
    cells += np.random.default_rng(0).integers(2, size=cells.shape, dtype=np.int32)
    parameters = OctreeParameters(0.05, (-9, -20, -3), 6)
    assert_kernels_match_definition(create_tensors(REALTIME), cells, parameters, None)


@pytest.mark.parametrize("architecture_index", [REALTIME, FAST_INTER])
def test_every_prefix_decodes_with_any_thread_count(architecture_index):
    cells, parameters = create_sweep_tree(beams=32, firings=512)
    network = create_network(architecture_index)
    references = create_references(architecture_index, cells, parameters)
    levels = encode_cells(cells, parameters, network, references)
    assert len(levels) == parameters.depth
    assert len(levels[-1]) == 2
    with ThreadPool(2) as thread_pool:
        assert encode_cells(cells, parameters, network, references, thread_pool) == levels
        for count in range(parameters.depth + 1):
            decoded = decode_octree_levels(
                levels[:count], parameters, cells.shape[1], references, network, thread_pool
            )
            assert_same_cells(decoded, cells >> parameters.depth - count)


@pytest.mark.parametrize("depth", [1, 12])
@pytest.mark.parametrize("reference_xyz", [np.empty((3, 0)), np.array([[np.nan, 1e300, 0.0]] * 3)])
def test_single_point_takes_one_stream_with_a_degenerate_reference(depth, reference_xyz):
    cells, parameters = np.ones((3, 1), np.int32), OctreeParameters(0.02, (0, 0, 0), depth)
    network, references = (
        create_network(FAST_INTER),
        build_reference_trees(reference_xyz, POSE, parameters),
    )
    levels = encode_cells(cells, parameters, network, references)
    assert len(levels[0]) <= 1  # a stream of zeros is omitted
    assert levels[1:] == [[]] * (depth - 1)
    assert_same_cells(
        decode_octree_levels(levels, parameters, 1, references, network, THREAD_POOL), cells
    )


def test_corrupt_streams_give_a_bounded_tree_or_an_error():
    cells, parameters = create_sweep_tree(beams=32, firings=512)
    network, rng, outcomes = create_network(REALTIME), np.random.default_rng(0), set()
    levels = encode_cells(cells, parameters, network)
    for index in range(parameters.depth):
        for replacement in (b"", b"\xff" * 300, rng.bytes(300)):
            corrupt = [
                *levels[:index],
                [replacement] * max(len(levels[index]), 1),
                *levels[index + 1 :],
            ]
            try:
                decoded = decode_octree_levels(
                    corrupt, parameters, 50_000, None, network, THREAD_POOL
                )
            except ValueError as error:
                outcomes.add(str(error).split()[-1])
            else:
                outcomes.add("decoded")
                assert 0 < decoded.shape[1] <= 50_000
                assert 0 <= decoded.min() <= decoded.max() < 1 << parameters.depth
    assert outcomes == {"decoded", "points", "streams"}


def test_decoder_rejects_invalid_structure():
    cells, parameters = create_sweep_tree(beams=32, firings=512)
    levels = encode_cells(cells, parameters, create_network(REALTIME))
    for streams, max_leaf_count, architecture_index, message in [
        ([*levels, []], 10**6, REALTIME, "has streams for"),
        ([*levels[:-1], levels[-1][:1]], 10**6, REALTIME, "2 slices, got 1 streams"),
        ([[b"", b""]], 10**6, REALTIME, "1 slices, got 2 streams"),
        (levels, 100, REALTIME, "more than its 100 points"),
        (levels, 10**6, FAST_INTER, "needs 2 reference trees, got 0"),
    ]:
        network = create_network(architecture_index)
        with pytest.raises(ValueError, match=message):
            decode_octree_levels(streams, parameters, max_leaf_count, None, network, THREAD_POOL)


def test_reference_tree_holds_each_level_and_its_centroids():
    cells, parameters = create_sweep_tree()
    xyz = (cells + np.array(parameters.corner)[:, None]) * parameters.step
    (records, child_offsets), _ = build_reference_trees(xyz, (0,) * 6, parameters)
    occupancy = build_octree(cells, parameters.depth).occupancy
    assert np.array_equal(records[1:-1, 3] & 255, np.concatenate(occupancy))
    leaf_parents = records[-1 - len(occupancy[-1]) : -1]
    assert_same_cells(leaf_parents[:, :3].T >> 6, cells >> 1)
    positions = records[:, :3] + (records[:, 3:] << np.array([14, 8, 2], np.int32) >> 26)
    for node in range(1, len(records) - 1 - len(leaf_parents), 37):
        children = positions[child_offsets[node] : child_offsets[node + 1]]
        assert np.abs(children.mean(axis=0) / 2 - positions[node]).max() < 1.5


@pytest.mark.parametrize("kind", ["f4", "f8", "f2", "i4"])
@pytest.mark.parametrize(
    ("scale", "offset", "bound"),
    [
        (5, 0, ErrorBound(0.02)),
        (0.05, 0, ErrorBound(0.02)),
        (5, 0, ErrorBound(0.02, 3)),
        (5, 5e4, ErrorBound(0.002)),
        (3000, 0, ErrorBound(0.01)),
        (3000, 0, ErrorBound(0.001)),
    ],
)
def test_fast_quantisation_equals_general_quantisation(kind, scale, offset, bound):
    rng = np.random.default_rng(0)
    xyz = rng.normal(offset, scale, (3, 2000)).astype(kind).astype(float)
    arguments = (
        xyz,
        compute_valid_mask(xyz) & (rng.random(2000) < 0.9),
        np.dtype([(a, kind) for a in "xyz"]),
        bound,
    )
    expected, actual = _quantise_and_filter_points(*arguments), quantise_points(*arguments)
    assert actual.parameters == expected.parameters
    np.testing.assert_equal(actual[1:3], expected[1:3])
    assert [a.tobytes() for a in actual.reconstructed_xyz] == [
        a.tobytes() for a in expected.reconstructed_xyz
    ]
    tree = build_octree(expected.cells, expected.parameters.depth)
    _, *expected_indices = np.unique(compute_morton_keys(expected.cells), True, True)
    np.testing.assert_equal([tree.first_point_indices, tree.leaf_indices], expected_indices)


def test_trained_weights_code_at_their_training_loss_and_initialise_a_larger_network(tmp_path):
    torch = pytest.importorskip("torch")
    from octattention_ros.training.loop import TrainingConfig, TrainingJob
    from octattention_ros.training.octree_task import OctreeNetworkTask
    from octattention_ros.training.octree_tile_examples import extract_level_examples

    task = OctreeNetworkTask(REALTIME, (16, 16))
    job = TrainingJob(TrainingConfig(task, 60, 0, 256, 10), "cpu")
    job.train(tmp_path / "checkpoint")
    tensors = job.model.export_weights()
    assert {name: array.shape for name, array in tensors.items()} == get_octree_tensor_shapes(
        REALTIME, (16, 16)
    )

    cells, parameters = create_sweep_tree()
    occupancy = build_octree(cells, parameters.depth).occupancy
    examples = extract_level_examples(
        REALTIME, occupancy, parameters, None, 1, np.random.default_rng(0)
    )
    features, labels = (torch.tensor(array) for array in examples)
    assert len(labels) == sum(map(len, occupancy))
    loss = job.model(features, labels, 1).item()
    levels = encode_cells(cells, parameters, CpuOctreeNetwork.from_tensors(tensors))
    bit_count = 8 * sum(len(stream) for streams in levels for stream in streams)
    assert loss < 6
    assert math.isclose(bit_count / len(labels), loss, rel_tol=0.02)

    larger = OctreeNetworkTask(REALTIME_INTER, (24, 16)).create_model()
    larger.initialise_from_weights(tensors)
    extra_count = OCTREE_ARCHITECTURES[REALTIME_INTER].input_count - features.shape[1]
    extended = torch.nn.functional.pad(features, (0, extra_count), value=50)
    assert math.isclose(larger(extended, labels, 0).item(), loss, rel_tol=0.005)
