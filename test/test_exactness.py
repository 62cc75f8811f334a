"""Frames and decoded clouds do not depend on the back end, thread count or batch size."""

import itertools

import numpy as np
import pytest
import torch
from support import FORMAT2_MODELS
from torch_devices import TORCH_DEVICES, requires_cuda

from octattention_ros import codec, simulate
from octattention_ros.backends.cpu.network import CpuNetwork
from octattention_ros.backends.pytorch.network import TorchNetwork
from octattention_ros.backends.selection import create_cpu_model, create_torch_model
from octattention_ros.codec.device_measurement import verify_backend
from octattention_ros.models.architecture import (
    FEATURES,
    INTRA_NETWORK_NAMES,
    NEIGHBOUR_COUNT,
    ContextFeatures,
    NetworkSize,
    compute_table_offsets,
)
from octattention_ros.models.weights import SHIPPED_MODELS, get_tensor_format, load_weights


def generate_context(network_name, node_count):
    rng = np.random.default_rng(0)

    def generate_table_rows(features, *shape):
        values = rng.integers(list(features.values()), size=(*shape, len(features)))
        return (values + compute_table_offsets(features.values())).astype(np.uint16)

    node_features, neighbour_features = FEATURES[network_name]
    return ContextFeatures(
        generate_table_rows(node_features, node_count),
        generate_table_rows(neighbour_features, node_count, NEIGHBOUR_COUNT),
    )


def evaluate_in_int64(arrays, node, neighbours):
    """Evaluate the network in int64, as the reference for both back ends."""
    weights = {name: values.astype(np.int64) for name, values in arrays.items()}

    def apply_layer(name, inputs):
        return (inputs @ weights[f"{name}_weight"].T + weights[f"{name}_bias"]) >> 7

    tokens = weights["sibling_table"][neighbours].sum(2).clip(0, 255)
    pooled = (tokens.sum(1) >> 3).clip(0, 255)
    state = (weights["node_table"][node].sum(1) + apply_layer("pool", pooled)).clip(0, 255)
    query = apply_layer("query", state).clip(-255, 255)
    attended = np.empty_like(state)
    for head in range(8):
        keys = tokens[:, :, head::8]
        scores = np.einsum("nkc,nc->nk", keys, query[:, head::8])
        similarities = (255 - ((scores.max(1, keepdims=True) - scores) >> 4)).clip(0)
        attention = (similarities**2 >> 8) ** 2 >> 8
        total = attention.sum(1, keepdims=True)
        attended[:, head::8] = np.einsum("nk,nkc->nc", attention, keys) // total
    state = apply_layer("mix", np.hstack([state, attended])).clip(0, 255)
    for name in NetworkSize.from_weights(arrays).output_layer_names:
        state = apply_layer(name, state).clip(0, 255)
    return state


@pytest.fixture(scope="module", params=INTRA_NETWORK_NAMES)
def geometry_mode(request):
    return request.param


FORMAT1_MODELS = ("fast_format1", "best_format1")
NETWORKS = [
    *((model, name) for model in FORMAT1_MODELS for name in load_weights(model).networks),
    *((source, name) for source in ("random", "at the limits") for name in FEATURES),
]


@pytest.fixture
def arrays(source, name):
    if source in SHIPPED_MODELS:
        return load_weights(source).networks[name]
    rng, arrays = np.random.default_rng(0), {}
    for tensor, shape in NetworkSize(96, 2).get_tensor_shapes(name).items():
        dtype, min_value, max_value = get_tensor_format(tensor)
        is_extreme = source != "random" and not tensor.endswith("_bias")
        choices = [min_value, max_value, max_value] if is_extreme else np.arange(-60, 61)
        arrays[tensor] = rng.choice(np.array(choices, dtype), shape)
    return arrays


@pytest.mark.parametrize(("source", "name"), NETWORKS)
def test_cpu_network_matches_int64_reference(arrays, name):
    context = generate_context(name, 1001)
    assert np.array_equal(CpuNetwork(arrays)(context), evaluate_in_int64(arrays, *context))


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize(("source", "name"), NETWORKS)
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_torch_network_matches_int64_reference_at_any_matmul_precision(
    arrays, name, device, precision
):
    context = generate_context(name, 1001)
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device):
            hidden = TorchNetwork(arrays, device)(context)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert np.array_equal(hidden, evaluate_in_int64(arrays, *context))


@pytest.fixture(scope="module")
def reference(large_sweep, geometry_mode):
    data = codec.encode(
        large_sweep, model="fast_format1", lattice=geometry_mode, threads=1, device="cpu"
    )
    return data, codec.decode(data, threads=1, device="cpu").tobytes()


def assert_matches_reference(encoder, decoder, points, reference):
    assert encoder.encode(points) == reference[0]
    assert decoder.decode(reference[0]).tobytes() == reference[1]


@pytest.mark.parametrize(("threads", "batch_size"), [(2, 1), (7, 1), (1, 40_000), (3, 10**6)])
def test_format1_output_is_independent_of_threads_and_batch_size(
    large_sweep, geometry_mode, reference, threads, batch_size, monkeypatch
):
    monkeypatch.setattr(CpuNetwork, "batch_size", batch_size)
    encoder, decoder = (
        codec.Encoder(model="fast_format1", lattice=geometry_mode, threads=threads),
        codec.Decoder(threads=threads),
    )
    assert_matches_reference(encoder, decoder, large_sweep, reference)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_backend_gives_identical_frames(large_sweep, geometry_mode, reference, device):
    encoder, decoder = codec.Encoder(model="fast_format1", lattice=geometry_mode), codec.Decoder()
    networks = {
        geometry_mode: TorchNetwork(load_weights("fast_format1").networks[geometry_mode], device)
    }
    encoder.model = decoder.model = encoder.model._replace(networks=networks)
    assert_matches_reference(encoder, decoder, large_sweep, reference)


def test_decoder_with_different_arithmetic_rejects_frame(geometry_mode, reference):
    decoder = codec.Decoder(model="fast_format1", device="cpu")
    decoder.model.networks[geometry_mode].arrays["sigmoid"][300] += 1
    with pytest.raises(codec.DecodeError):
        decoder.decode(reference[0])


# `paper` takes half a minute in torch on a CPU, so test_paper.py verifies a small model instead.
@pytest.mark.parametrize(
    ("model_name", "device"),
    [
        *((name, "cpu") for name in FORMAT1_MODELS),
        *(pytest.param(name, "cuda", marks=requires_cuda) for name in (*FORMAT1_MODELS, "paper")),
    ],
)
def test_backend_verification_accepts_torch_backend(model_name, device):
    weights = load_weights(model_name)
    verify_backend(create_cpu_model(weights), create_torch_model(weights, device))


@pytest.mark.parametrize("network_name", ["beam", "beam_inter", "cartesian", "cartesian_inter"])
def test_backend_verification_rejects_different_arithmetic(network_name):
    candidate_weights = load_weights("fast_format1")
    candidate_weights.networks[network_name]["mix_bias"][:] += 128
    with pytest.raises(codec.DecodeError):
        verify_backend(
            create_cpu_model(load_weights("fast_format1")), create_cpu_model(candidate_weights)
        )


@pytest.fixture(scope="module")
def sliced_sweeps():
    """Two sweeps with attributes, whose planes and last octree levels have several slices."""
    return list(itertools.islice(simulate.drive("velodyne_flat", 48, 1024), 2))


@pytest.mark.parametrize("model", FORMAT2_MODELS)
def test_format2_output_is_independent_of_threads(sliced_sweeps, geometry_mode, model):
    def code_sweeps(threads):
        encoder = codec.Encoder(
            model=model, lattice=geometry_mode, keyframe_interval=2, threads=threads
        )
        decoder, frames = codec.Decoder(threads=threads), list(map(encoder.encode, sliced_sweeps))
        assert codec.info(frames[1]).reference is not None
        return frames, [decoder.decode(data).tobytes() for data in frames]

    assert code_sweeps(1) == code_sweeps(2) == code_sweeps(7)


@pytest.mark.parametrize("model", FORMAT2_MODELS)
def test_format2_decoder_with_different_arithmetic_rejects_frame(
    sliced_sweeps, geometry_mode, model
):
    data = codec.encode(sliced_sweeps[0], model=model, lattice=geometry_mode)
    weights, decoder = load_weights(model), codec.Decoder(device="cpu")
    weights.networks[geometry_mode]["layer0_bias"][:] += 256
    decoder.model = create_cpu_model(weights)
    with pytest.raises(codec.DecodeError):
        decoder.decode(data)
