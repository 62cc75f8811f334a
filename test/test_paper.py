"""Tests of the paper's model: its three arithmetic implementations agree, and its frames decode."""

import numpy as np
import pytest
import torch
from conformance import create_octree_cloud
from support import assert_round_trip, create_sweep
from torch_devices import TORCH_DEVICES

from octattention_ros import codec, files
from octattention_ros.backends.cpu.paper_network import create_cpu_paper_network
from octattention_ros.backends.pytorch.paper_network import create_torch_paper_network
from octattention_ros.backends.selection import create_cpu_model, create_torch_model
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud
from octattention_ros.codec.container import SectionPayloads, SectionType, parse_container
from octattention_ros.codec.device_measurement import verify_backend
from octattention_ros.codec.syntax import parse_levels
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.evaluation.attention_map import compute_attention_map
from octattention_ros.models import paper
from octattention_ros.models.weights import (
    SHIPPED_MODELS,
    get_tensor_format,
    load_weights,
    serialise_weights,
)
from octattention_ros.training.paper import PaperTask

SMALL_SIZE = paper.PaperNetworkSize(6, 2, 2, 24, 16)


def generate_random_nodes(window_count=3, node_count=70):
    """Return seeded (window_count, node_count, 4, 3) embedding indices."""
    row_counts = list(paper.EMBEDDING_ROW_COUNTS.values())
    return (
        np.random.default_rng(0)
        .integers(row_counts, size=(window_count, node_count, 4, 3))
        .astype(np.int16)
    )


@pytest.fixture(scope="module")
def shipped_arrays():
    return load_weights("paper").networks["paper"]


@pytest.fixture(params=["shipped", "extreme_values"])
def arrays(request, shipped_arrays):
    if request.param == "shipped":
        return shipped_arrays
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in SMALL_SIZE.tensor_shapes.items():
        dtype, min_value, max_value = get_tensor_format(name)
        if name.endswith("_matrix"):
            max_value = min(max_value, (2**31 - 1) // paper.ACTIVATION_LIMIT // shape[1])
        arrays[name] = rng.choice(
            np.array([max(min_value, -max_value), max_value, 1], dtype), shape
        )
    arrays |= {name: shipped_arrays[name] for name in ("exp", "window")}
    serialise_weights({"paper": arrays})
    return arrays


def test_shipped_model_has_published_size_and_licence_file(shipped_arrays):
    assert paper.PaperNetworkSize.from_weights(shipped_arrays).width == 552
    assert sum(values.size for values in shipped_arrays.values()) == pytest.approx(2.67e6, rel=0.1)
    path = SHIPPED_MODELS["paper"]
    assert path.stat().st_size < 6_000_000
    assert "CC BY-NC-SA 3.0" in path.with_name("LICENSE").read_text()


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_incremental_cpu_logits_equal_batched_torch_logits(arrays, device):
    nodes = generate_random_nodes()
    compute_next_logits = create_cpu_paper_network(arrays).start_windows(len(nodes))
    incremental_logits = [
        compute_next_logits(chunk) for chunk in np.split(nodes, [1, 2, 3, 20, 37], axis=1)
    ]
    assert np.array_equal(
        np.hstack(incremental_logits),
        create_torch_paper_network(arrays, device).start_windows(3)(nodes),
    )


def test_integer_inference_loss_matches_float_training_loss(shipped_arrays):
    model = PaperTask().create_model()
    model.initialise_from_weights(shipped_arrays)
    nodes, symbols = (
        examples[-2:]
        for examples in PaperTask(window_size=128).sample_examples(8, np.random.default_rng(0))
    )
    logits = (
        torch.from_numpy(create_cpu_paper_network(shipped_arrays).start_windows(2)(nodes))
        / 2**paper.ACTIVATION_BITS
    )
    targets = torch.from_numpy(symbols).flatten().long() - 1
    nats = torch.nn.functional.cross_entropy(logits.flatten(0, 1)[:, 1:], targets, ignore_index=-1)
    loss = model(torch.from_numpy(nodes), torch.from_numpy(symbols), progress=0).item()
    assert nats.item() / np.log(2) == pytest.approx(loss, rel=0.005)


def test_disjoint_and_overlapping_windows_round_trip():
    points = create_sweep("velodyne_flat", 8, 200)
    disjoint, overlapping = (
        assert_round_trip(points, model="paper", window_step=step) for step in (0, 256)
    )
    assert codec.info(disjoint).model == "paper"
    assert overlapping != disjoint
    assert len(overlapping) == pytest.approx(len(disjoint), rel=0.02)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_and_single_threaded_cpu_encode_identical_frames(device):
    points = create_sweep("velodyne_flat", 4, 40)
    encoder, decoder = codec.Encoder(model="paper", device="cpu"), codec.Decoder(device="cpu")
    encoder.model = decoder.model = create_torch_model(encoder.model.weights, device)
    data = encoder.encode(points)
    assert data == codec.encode(points, model="paper", device="cpu", threads=1)
    verify_reconstruction(points, decoder.decode(data), 0.02)


def test_encoder_rejects_range_image_mode():
    with pytest.raises(ValueError, match="octrees only"):
        codec.Encoder(model="paper", lattice="beam")


def test_missing_paper_weights_error_names_licence(monkeypatch):
    monkeypatch.delitem(SHIPPED_MODELS, "paper")
    with pytest.raises(ValueError, match="non-commercial"):
        codec.Encoder(model="paper")


def test_ablation_trains_and_codes_multiple_streams(tmp_path):
    options = "--network paper --embedding 8 --window 32 --without siblings attention --pace 15"
    options += " --batch 16"
    sizes, points = [], create_sweep("velodyne_flat", 8, 250)
    for step_count in ("1", "40"):
        model = tmp_path / step_count
        assert main(["train", "-o", str(model), "--steps", step_count, *options.split()]) == 0
        data = codec.encode(points, model=model, fields="x,y,z", keep_order=False)
        sizes.append(len(data))
    (wide_cloud,) = create_octree_cloud([2, 9, 40, 200, 1100, 8200, 8300])
    data = codec.encode(wide_cloud, model=model, max_error=0, keep_order=False)
    payloads = SectionPayloads(parse_container(data)[0])
    assert len(parse_levels(payloads.get_all(SectionType.OCTREE_GEOMETRY))[-1]) == 2
    assert np.array_equal(np.sort(codec.decode(data, model=model)), np.sort(wide_cloud))
    assert sizes[1] < 0.9 * sizes[0]
    weights = load_weights(model)
    verify_backend(create_cpu_model(weights), create_cpu_model(weights))
    arrays = weights.networks["paper"]
    assert not arrays["query0_matrix"].any()
    assert not arrays["occupancy_embedding"][256:].any()

    wider_options = [
        "--from",
        str(model),
        "--embedding",
        "20",
        "--steps",
        "1",
        "-o",
        str(tmp_path / "w"),
    ]
    assert main(["train", *options.split(), *wider_options]) == 0
    assert (
        paper.PaperNetworkSize.from_weights(
            load_weights(tmp_path / "w").networks["paper"]
        ).occupancy
        == 20
    )
    data = codec.encode(points, model=tmp_path / "w", fields="x,y,z", keep_order=False)
    assert len(data) == pytest.approx(sizes[1], rel=0.02)


def test_attention_map_is_normalised_and_favours_nearby_nodes(shipped_arrays, tmp_path):
    points = create_sweep("velodyne_flat")
    query_point = points[len(points) // 2][["x", "y", "z"]].tolist()
    attention_map = compute_attention_map(shipped_arrays, points, query_point, 0.2)
    assert np.linalg.norm(attention_map.centres[-1] - query_point) <= 0.1 * 3**0.5
    assert attention_map.attention_weights.sum(axis=2) == pytest.approx(np.ones((2, 4)))
    distances = np.linalg.norm(attention_map.centres - query_point, axis=1)
    assert (attention_map.attention_weights @ distances).mean() < distances.mean()

    files.write_cloud(tmp_path / "a.pcd", Cloud(points))
    paths = [str(tmp_path / name) for name in ("a.pcd", "a.png")]
    assert main(["attention", *paths, "--at", *map(str, query_point)]) == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
