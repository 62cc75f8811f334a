"""The plane coder of format 2: round trips, corrupt streams, and the kernels against torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_devices import TORCH_DEVICES

from octattention_ros.backends.cpu.plane_network import (
    CpuPlaneNetwork,
)
from octattention_ros.backends.interface import AcceleratedPlaneNetwork, DeviceState
from octattention_ros.backends.pytorch.plane_device import TorchPlaneDevice
from octattention_ros.backends.pytorch.plane_network import get_feature_extractor
from octattention_ros.backends.pytorch.tile_table import create_tile_table, gather_slice_cells
from octattention_ros.codec.planes.bin_edges import expand_edge_codes, select_edge_codes
from octattention_ros.codec.planes.layout import create_layout
from octattention_ros.codec.planes.slice_coding import decode_slice, encode_slice
from octattention_ros.models.plane_features import FEATURE_LIMIT, MAX_VALUE, NETWORK_PLANES
from octattention_ros.models.plane_network import (
    ARCHITECTURES,
    GROUP_COUNT,
    LEVEL_COUNT,
    MAX_SUM,
    WEIGHT_LIMIT,
)

PLANE_KINDS = ("smooth", "noise", "extremes", "sparse")
RANGE_ARCHITECTURE, ATTRIBUTE_ARCHITECTURE = 0, 4


def create_random_tensors(architecture_index, rng, is_extreme=False):
    architecture = ARCHITECTURES[architecture_index]
    widths = [architecture.input_count, 12, 8, architecture.output_count]
    tensors = {"architecture": np.array([architecture_index], np.int32)}
    for index, shape in enumerate(zip(widths[1:], widths, strict=False)):
        limit = min(MAX_SUM // 2 // FEATURE_LIMIT // shape[1], WEIGHT_LIMIT) if is_extreme else 30
        bias_shape = shape[:1] if index else (LEVEL_COUNT * GROUP_COUNT, shape[0])
        tensors[f"layer{index}_weight"] = rng.integers(-limit, limit + 1, shape, np.int16)
        tensors[f"layer{index}_bias"] = rng.integers(-limit, limit, bias_shape, np.int32) * 256
    return tensors


def create_random_layout(shape, rng):
    """Return a layout of (rows, columns) `shape` with random angles, neighbours and row groups."""
    row_count, width = shape
    return create_layout(
        width,
        rng.integers(-(1 << 29), 1 << 29, row_count) >> rng.integers(0, 20),
        rng.integers(0, row_count + 1, (row_count, 4)),
        rng.integers(0, GROUP_COUNT, row_count + 1),
        int(rng.integers(1 << 30) >> rng.integers(0, 20)),
        int(rng.integers(-60, 30)),
    )


def create_plane(kind, shape, max_value, rng):
    values = {
        "smooth": np.cumsum(rng.normal(0, 2, shape), 1) + max_value / 2,
        "noise": rng.integers(0, max_value + 1, shape),
        "extremes": rng.choice([0, 1, max_value - 1, max_value], shape),
        "sparse": rng.integers(0, max_value + 1, shape) * (rng.random(shape) < 0.02),
    }[kind]
    return np.where(rng.random(shape) < 0.1, -1, values.clip(0, max_value)).astype(np.int32)


def create_slice(architecture_index, kind, shape, max_value, rng):
    network_name = ARCHITECTURES[architecture_index].network_name
    planes = [create_plane(kind, shape, max_value, rng) for _ in NETWORK_PLANES[network_name]]
    layout = create_random_layout(shape, rng)
    has_edges = network_name.startswith("attribute") and 2 <= max_value <= 255
    bin_edges = expand_edge_codes(rng.bytes(max_value // 2) if has_edges else b"", max_value)
    (plane_slice,) = layout.bind_planes(planes, max(max_value // 3, 1), max_value, bin_edges)
    return plane_slice


def clear_values(plane_slice):
    first, *others = plane_slice.planes
    return plane_slice._replace(planes=(np.minimum(first, 0), *others))


@settings(max_examples=60)
@given(
    architecture_index=st.sampled_from([RANGE_ARCHITECTURE, ATTRIBUTE_ARCHITECTURE]),
    kind=st.sampled_from(PLANE_KINDS),
    shape=st.tuples(st.integers(1, 9), st.sampled_from([1, 2, 31, 33, 256, 257, 700])),
    max_value=st.sampled_from([1, 2, 99, 255, 70_000, MAX_VALUE]),
    is_extreme=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_each_prefix_decodes_its_levels_exactly(
    architecture_index, kind, shape, max_value, is_extreme, seed
):
    rng = np.random.default_rng(seed)
    network = CpuPlaneNetwork.from_tensors(
        create_random_tensors(architecture_index, rng, is_extreme)
    )
    plane_slice = create_slice(architecture_index, kind, shape, max_value, rng)
    parts = encode_slice(network, plane_slice)
    for level_count in (int(rng.integers(1, LEVEL_COUNT)), LEVEL_COUNT):
        decoded, stride = clear_values(plane_slice), 1 << (LEVEL_COUNT - level_count)
        decode_slice(network, decoded, b"".join(parts[:level_count]), level_count)
        assert np.array_equal(decoded.planes[0][:, ::stride], plane_slice.planes[0][:, ::stride])


@pytest.mark.parametrize("stream_size", [64, 66, 5000])
def test_random_stream_decodes_to_values_in_range(stream_size):
    rng = np.random.default_rng(stream_size)
    network = CpuPlaneNetwork.from_tensors(create_random_tensors(ATTRIBUTE_ARCHITECTURE, rng, True))
    plane_slice = clear_values(create_slice(ATTRIBUTE_ARCHITECTURE, "noise", (8, 600), 99, rng))
    is_absent = plane_slice.planes[0] < 0
    decode_slice(network, plane_slice, rng.bytes(stream_size))
    assert np.array_equal(plane_slice.planes[0] < 0, is_absent)
    assert 0 < plane_slice.planes[0].max() <= 99


@pytest.mark.parametrize("stream_size", [0, 62, 65])
def test_decoder_rejects_stream_without_whole_states(stream_size):
    rng = np.random.default_rng(0)
    network = CpuPlaneNetwork.from_tensors(create_random_tensors(RANGE_ARCHITECTURE, rng))
    plane_slice = create_slice(RANGE_ARCHITECTURE, "noise", (2, 40), 99, rng)
    with pytest.raises(ValueError, match=f"got {stream_size}"):
        decode_slice(network, plane_slice, bytes(stream_size))


def test_bin_edges_widen_the_bins_of_frequent_values():
    values = np.repeat(np.arange(1, 41), np.tile([300, 100], 20))
    widths = np.diff(expand_edge_codes(select_edge_codes(values, 40), 40))
    assert widths[11] > 1.3 > 0.7 > widths[12] > 0
    assert select_edge_codes(np.repeat(np.arange(1, 41), 300), 40) == b""


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("architecture_index", range(len(ARCHITECTURES)))
def test_kernels_and_torch_give_identical_streams(architecture_index, device):
    rng = np.random.default_rng(architecture_index)
    extract_features = get_feature_extractor(ARCHITECTURES[architecture_index], "cpu")
    for case_index, kind in enumerate(PLANE_KINDS * 2):
        tensors = create_random_tensors(architecture_index, rng, is_extreme=case_index % 3 == 2)
        max_value = MAX_VALUE if case_index >= len(PLANE_KINDS) else 200
        plane_slice = create_slice(architecture_index, kind, (7, 530), max_value, rng)
        cpu_network, state = CpuPlaneNetwork.from_tensors(tensors), DeviceState(device)
        torch_network = AcceleratedPlaneNetwork(
            "plane", cpu_network, TorchPlaneDevice({"plane": tensors}, device), state, 0
        )
        parts = encode_slice(cpu_network, plane_slice)
        assert encode_slice(torch_network, plane_slice) == parts
        if case_index == architecture_index % len(PLANE_KINDS):
            decode_slice(torch_network, decoded := clear_values(plane_slice), b"".join(parts))
            assert np.array_equal(decoded.planes[0], plane_slice.planes[0])
        assert not state.has_failed, state.reason
        arrays = gather_slice_cells(plane_slice), create_tile_table(plane_slice).entries
        features, candidates, _ = extract_features(*map(torch.from_numpy, arrays))
        assert features.abs().max() <= FEATURE_LIMIT
        assert candidates.isfinite().all()
