"""The torch back end of format 2: its work for each sweep, its failures, and its selection."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_devices import TORCH_DEVICES, requires_cuda

from octattention_ros import codec, simulate
from octattention_ros.backends.pytorch import plane_network
from octattention_ros.backends.pytorch.network import TorchNetwork
from octattention_ros.backends.pytorch.octree_device import TensorOctreeNetwork
from octattention_ros.backends.pytorch.paper_network import TorchIntegerArithmetic
from octattention_ros.backends.pytorch.plane_device import SliceWorker
from octattention_ros.backends.selection import create_cpu_model, create_torch_model
from octattention_ros.cli import main
from octattention_ros.codec import device_measurement, model_loading
from octattention_ros.models.weights import load_weights

# Operations that make the host wait for a device, because their result's value or shape is data.
SYNCHRONISING_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}


class OperationCounter(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts["operations"] += not function.is_view
        self.counts["synchronisations"] += function._opname in SYNCHRONISING_OPERATIONS
        return function(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def use_small_samples(monkeypatch, tmp_path):
    monkeypatch.setattr(device_measurement, "_SAMPLE_ROW_COUNT", 4)
    monkeypatch.setattr(device_measurement, "_SAMPLE_WIDTH", 4)
    monkeypatch.setattr(device_measurement, "_SAMPLE_CELL_COUNT", 20)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def sweeps():
    return list(itertools.islice(simulate.drive("velodyne_flat", 16, 256), 2))


def create_ends(model, **settings):
    encoder = codec.Encoder(device="cpu", lattice="beam", **settings)
    decoder = codec.Decoder(device="cpu", threads=encoder.settings.threads)
    encoder.model = decoder.model = model
    return encoder, decoder


def code_stream(model, sweeps):
    encoder, decoder = create_ends(model, keyframe_interval=2)
    frames = list(map(encoder.encode, sweeps))
    return frames, [decoder.decode(data).tobytes() for data in frames]


def test_operations_synchronisations_and_transfers_of_a_sweep_are_bounded(monkeypatch):
    counts, transfer_tensor = Counter(), SliceWorker.transfer_tensor

    def count_transfer(self, target, source):
        counts["bytes"] += source.nbytes
        transfer_tensor(self, target, source)

    monkeypatch.setattr(SliceWorker, "transfer_tensor", count_transfer)
    monkeypatch.setattr(
        SliceWorker, "wait_for_device", lambda _: counts.update(["synchronisations"])
    )
    points = next(simulate.drive("ouster_xyz", 64, 2048))
    encoder, decoder = create_ends(create_torch_model(load_weights("fast"), "cpu"), threads=1)
    with OperationCounter(counts):
        data = encoder.encode(points)
    assert counts["synchronisations"] == 2  # one for each slice
    assert counts["operations"] <= 2000
    assert counts["bytes"] <= 60 * points.size
    counts.clear()
    with OperationCounter(counts):
        decoder.decode(data)
    assert 0 < counts["synchronisations"] <= 48
    assert counts["operations"] <= 48 * 300
    assert counts["bytes"] <= 64 * points.size


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_backend_gives_the_cpu_bytes_and_changes_no_global_setting(sweeps, device):
    def get_settings():
        return (
            torch.get_float32_matmul_precision(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
        )

    weights, settings = load_weights("fast"), get_settings()
    model = create_torch_model(weights, device)
    with torch.autocast(device, torch.bfloat16):  # as a program that uses the codec might have
        assert code_stream(model, sweeps) == code_stream(create_cpu_model(weights), sweeps)
    assert (model.device, get_settings()) == (device, settings)


@pytest.mark.parametrize(
    ("model_name", "owner", "method", "call_count"),
    [
        ("realtime", SliceWorker, "predict_lines", 1),  # while encoding
        ("realtime", SliceWorker, "update_cells", 14),  # with a plane partly decoded
        ("fast_format1", TorchNetwork, "__call__", 5),
    ],
)
def test_device_error_moves_to_the_cpu_without_losing_a_cloud(
    sweeps, model_name, owner, method, call_count, monkeypatch, caplog
):
    original, calls = getattr(owner, method), itertools.count()

    def fail_once(*arguments):
        if next(calls) == call_count:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*arguments)

    monkeypatch.setattr(owner, method, fail_once)
    model = create_torch_model(weights := load_weights(model_name), "cpu")
    assert code_stream(model, sweeps) == code_stream(create_cpu_model(weights), sweeps)
    assert model.state.has_failed
    assert "out of memory" in model.state.reason
    assert "continuing on the CPU" in caplog.text


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_octree_encoder_gives_the_cpu_bytes_before_and_after_a_device_error(device, monkeypatch):
    points = np.random.default_rng(0).uniform(0, 3, (6000, 3)).astype(np.float32)
    predict_intervals, tile_counts = TensorOctreeNetwork.predict_intervals, []

    def encode_points(model):
        encoder = codec.Encoder(device="cpu", lattice="cartesian", threads=1)
        encoder.model = model
        return encoder.encode(points)

    def fail_in_sixth_slice(self, tiles):
        tile_counts.append(len(tiles))
        if len(tile_counts) == 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return predict_intervals(self, tiles)

    monkeypatch.setattr(TensorOctreeNetwork, "predict_intervals", fail_in_sixth_slice)
    model = create_torch_model(weights := load_weights("realtime"), device)
    expected = encode_points(create_cpu_model(weights))
    assert encode_points(model) == expected
    assert (len(tile_counts), model.state.has_failed) == (4, False)
    assert encode_points(model) == expected
    assert model.state.has_failed


def test_paper_model_moves_to_the_cpu_within_a_window(monkeypatch):
    attend, calls = TorchIntegerArithmetic.attend, itertools.count()

    def fail_in_third_pass(*arguments):
        if next(calls) == 5:  # in the second layer, after the first has cached its keys
            raise torch.OutOfMemoryError("CUDA out of memory")
        return attend(*arguments)

    monkeypatch.setattr(TorchIntegerArithmetic, "attend", fail_in_third_pass)
    model = create_torch_model(weights := load_weights("paper"), "cpu")
    passes = np.random.default_rng(0).integers(9, size=(4, 2, 3, 4, 3)).astype(np.int16)
    actual, expected = (
        list(map(each.networks["cartesian"].start_windows(2), passes))
        for each in (model, create_cpu_model(weights))
    )
    np.testing.assert_array_equal(actual, expected)
    assert model.state.has_failed


@requires_cuda
def test_real_memory_exhaustion_moves_to_the_cpu(sweeps):
    model = create_torch_model(weights := load_weights("fast"), "cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        assert code_stream(model, sweeps) == code_stream(create_cpu_model(weights), sweeps)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert model.device == "cpu"


def test_selection_follows_the_measured_times_and_stores_them(tmp_path):
    cpu_model = create_cpu_model(load_weights("realtime"))
    _, reason = model_loading.select_faster_model(cpu_model, "cpu", is_forced=False)
    assert "ms on the CPU and" in reason
    (path,) = tmp_path.rglob("*.json")
    for times, is_forced, expects_cpu in (
        ("[10, 20]", False, True),
        ("[10, 20]", True, False),
        ("[20, 10]", False, False),
    ):
        path.write_text(times)
        model, reason = model_loading.select_faster_model(cpu_model, "cpu", is_forced)
        assert (model is cpu_model) == expects_cpu
        assert f"take {times[1:3]} ms on the CPU" in reason
    path.write_text("[1")
    model_loading.select_faster_model(cpu_model, "cpu", is_forced=False)
    assert len(json.loads(path.read_text())) == 2


def test_check_gpu_runs_on_the_cpu(capsys):
    arguments = "check-gpu --device cpu --models realtime fast_format1 --beams 8 --steps 3"
    assert main(arguments.split()) == 0
    report = capsys.readouterr().out
    assert report.count("identical") == 2
    assert "also equal for a network trained on cpu" in report


def test_inexact_device_is_reported_and_never_selected(monkeypatch, capsys):
    run_layers = plane_network.run_layers
    monkeypatch.setattr(plane_network, "run_layers", lambda *x: run_layers(*x) * 1.05)
    assert main(["check-gpu", "--device", "cpu", "--models", "realtime", "--beams", "8"]) == 1
    assert "code a sample differently" in capsys.readouterr().err
    with pytest.raises(ValueError, match="code a sample differently"):
        model_loading.select_faster_model(create_cpu_model(load_weights("realtime")), "cpu", True)
