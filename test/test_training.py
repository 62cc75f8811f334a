import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import count_section_bits, create_cloud, create_sweep
from test_bags import create_bag

from octattention_ros import codec, files, simulate
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud, extract_coordinates
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.models.architecture import INTRA_NETWORK_NAMES, NetworkSize
from octattention_ros.models.dense_weights import get_hidden_widths
from octattention_ros.models.weights import SHIPPED_MODELS, load_weights, serialise_weights
from octattention_ros.training import loop
from octattention_ros.training.loop import TrainingConfig, TrainingJob
from octattention_ros.training.octree_examples import extract_octree_examples
from octattention_ros.training.octree_task import OctreeNetworkTask
from octattention_ros.training.planes import PlaneTask
from octattention_ros.training.shuffle_buffer import open_sampling_pool
from octattention_ros.training.tasks import ContextNetworkTask


def measure_geometry_bytes(points, model, geometry_mode):
    data = codec.encode(points, model=model, lattice=geometry_mode)
    verify_reconstruction(points, codec.decode(data, model=model), 0.02)
    return count_section_bits(data, f"{geometry_mode} geometry") / 8


def serialise_job_weights(job):
    return serialise_weights(
        {**load_weights("fast_format1").networks, job.config.task.name: job.model.export_weights()}
    )


def test_network_option_leaves_other_networks_unchanged(tmp_path):
    options = "--like fast_format1 --steps 1 --network beam"
    assert main(["train", "-o", str(tmp_path / "m"), *options.split()]) == 0
    trained, shipped = (load_weights(model).networks for model in (tmp_path / "m", "fast_format1"))
    is_unchanged = {
        name: np.array_equal(trained[name]["out_weight"], shipped[name]["out_weight"])
        for name in trained
    }
    assert is_unchanged == {name: name != "beam" for name in shipped}


def test_training_reduces_encoded_size_towards_shipped_model(tmp_path):
    files.write_cloud(tmp_path / "a.pcd", Cloud(create_sweep("hesai", 32, 1024, seed=1)))
    models = [tmp_path / f"{steps}.safetensors" for steps in (1, 150)]
    for model in models:
        options = [
            "-o",
            str(model),
            "--like",
            "fast_format1",
            "--steps",
            model.stem,
            "--threads",
            "1",
        ]
        assert main(["train", str(tmp_path), *options]) == 0
    for geometry_mode in INTRA_NETWORK_NAMES:
        untrained_bytes, trained_bytes, shipped_bytes = (
            measure_geometry_bytes(create_sweep(), model, geometry_mode)
            for model in (*models, "fast_format1")
        )
        assert shipped_bytes < trained_bytes < 0.8 * untrained_bytes
    assert not list(tmp_path.glob("*.checkpoint"))
    assert SHIPPED_MODELS["fast_format1"].stat().st_size < 1_000_000


def test_loss_matches_encoded_size(tmp_path):
    job = TrainingJob(
        TrainingConfig(ContextNetworkTask("cartesian", NetworkSize(32, 1)), 30), "cpu"
    )
    job.train(tmp_path / "checkpoint")
    (tmp_path / "model").write_bytes(serialise_job_weights(job))
    points = create_sweep("velodyne_flat")
    chunks = extract_octree_examples(
        extract_coordinates(points).T, 0.02, 10**6, np.random.default_rng(0)
    )
    tensors = [
        torch.from_numpy(np.concatenate(arrays).astype(int)) for arrays in zip(*chunks, strict=True)
    ]
    loss = job.model(*tensors, progress=1).item() * len(tensors[0])
    assert measure_geometry_bytes(points, tmp_path / "model", "cartesian") == pytest.approx(
        loss / 8, rel=0.015
    )


@pytest.mark.parametrize(
    "task",
    [
        ContextNetworkTask("beam", NetworkSize(32, 2), buffer_size=2048),
        PlaneTask(0, (8, 8), buffer_size=8192),
        OctreeNetworkTask(0, (8, 8), buffer_size=8192),
    ],
    ids=lambda task: type(task).__name__,
)
def test_resumed_job_matches_uninterrupted_weights(task, tmp_path, monkeypatch):
    config, checkpoint_path = TrainingConfig(task, 6), tmp_path / "checkpoint"
    uninterrupted_job = TrainingJob(config, "cpu")
    uninterrupted_job.train(checkpoint_path)
    interrupted_job = TrainingJob(config, "cpu")
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)

    def raise_interrupt(*_):
        if interrupted_job.step == 5:
            raise KeyboardInterrupt

    interrupted_job.model.register_forward_hook(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        interrupted_job.train(checkpoint_path)
    resumed_job = TrainingJob(config, "cpu")
    resumed_job.restore_checkpoint(checkpoint_path)
    assert resumed_job.step == 4
    resumed_job.train(checkpoint_path)
    np.testing.assert_equal(
        resumed_job.model.export_weights(), uninterrupted_job.model.export_weights()
    )
    with pytest.raises(ValueError, match="other clouds or options"):
        TrainingJob(TrainingConfig(task, 7), "cpu").restore_checkpoint(checkpoint_path)


def test_sampling_pool_serves_successive_jobs_the_same_examples(tmp_path):
    config = TrainingConfig(OctreeNetworkTask(0, (8,), buffer_size=4096), 2, batch_size=8192)
    with open_sampling_pool(1) as pool:
        jobs = [TrainingJob(config, "cpu", each) for each in (None, pool, pool)]
        for job in jobs:
            job.train(tmp_path / "checkpoint")
    expected, *actual = (job.model.export_weights() for job in jobs)
    np.testing.assert_equal(actual, [expected] * 2)


def test_existing_checkpoint_requires_resume_or_force(tmp_path, capsys):
    (tmp_path / "m.beam.checkpoint").write_text("hours of work")
    assert main(["train", "-o", str(tmp_path / "m"), "--steps", "1"]) == 1
    assert "--resume" in capsys.readouterr().err


@pytest.mark.parametrize("geometry_mode", INTRA_NETWORK_NAMES)
def test_grown_network_matches_initial_network_rate(tmp_path, geometry_mode):
    options = (
        f"--from fast_format1 --width 96 --depth 3 --steps 1 --network {geometry_mode} --threads 1"
    )
    assert main(["train", "-o", str(tmp_path / "m"), *options.split()]) == 0
    assert NetworkSize.from_weights(load_weights(tmp_path / "m").networks[geometry_mode]) == (96, 3)
    grown_bytes, initial_bytes = (
        measure_geometry_bytes(create_sweep(), model, geometry_mode)
        for model in (tmp_path / "m", "fast_format1")
    )
    assert grown_bytes == pytest.approx(initial_bytes, rel=0.01)


def train_model(path, options):
    assert main(["train", "-o", str(path), "--threads", "1", *options.split()]) == 0
    return load_weights(path).networks


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ("--like realtime", {"beam", "cartesian", "attribute"}),
        ("--from realtime --network attribute", {"attribute"}),
        (
            "--from realtime --network attribute_inter cartesian_inter",
            {"attribute_inter", "cartesian_inter"},
        ),
    ],
)
def test_format2_training_changes_only_selected_networks(options, expected_names, tmp_path):
    # Attribute networks train only on recorded clouds.
    (directory := tmp_path / "drive").mkdir()
    for index, points in zip(range(4), simulate.drive("velodyne_flat", 16, 600), strict=False):
        files.write_cloud(directory / f"{index}.pcd", Cloud(points))
    trained = train_model(tmp_path / "m", f"{directory} {options} --steps 3 --batch 64")
    shipped = load_weights("realtime").networks
    assert expected_names == {
        name
        for name, tensors in shipped.items()
        if not all(np.array_equal(trained[name][key], values) for key, values in tensors.items())
    }
    for name, tensors in shipped.items():
        assert get_hidden_widths(trained[name]) == get_hidden_widths(tensors)
        assert trained[name]["architecture"] == tensors["architecture"]
    for geometry_mode in INTRA_NETWORK_NAMES:
        assert measure_geometry_bytes(create_sweep(), tmp_path / "m", geometry_mode) > 0


@pytest.mark.parametrize("geometry_mode", INTRA_NETWORK_NAMES)
def test_grown_format2_network_matches_initial_network_rate(tmp_path, geometry_mode):
    options = (
        f"--from realtime --width 96 --depth 4 --steps 1 --pace 0.01 --network {geometry_mode}"
    )
    assert get_hidden_widths(train_model(tmp_path / "m", options)[geometry_mode]) == (96,) * 4
    grown_bytes, initial_bytes = (
        measure_geometry_bytes(create_sweep(), model, geometry_mode)
        for model in (tmp_path / "m", "realtime")
    )
    assert grown_bytes == pytest.approx(initial_bytes, rel=0.01)


# The options of the examples in the first release's manual, with one step each.
@pytest.mark.parametrize(
    "options",
    [
        "--network beam --width 32 --depth 2",
        "--network cartesian --from fast --simulated 0.3 --width 128 --depth 3 --seed 1",
        "--network beam_inter --from best --simulated 0.35 --pace 0.6",
        "--network cartesian_surface --from best --objects 1 --pace 0.6",
    ],
)
def test_released_training_example_writes_its_network(options, tmp_path):
    assert options.split()[1] in train_model(tmp_path / "m", f"{options} --steps 1 --batch 64")


@pytest.fixture(scope="module")
def custom_sensor_bag(tmp_path_factory):
    """A bag and its cloud, with ranges in multiples of 12 cm, unlike the training data."""
    xyz = extract_coordinates(create_sweep("velodyne_flat", 16, 600))
    ranges = np.linalg.norm(xyz, axis=0)
    points = create_cloud((xyz * np.rint(ranges / 0.12) * 0.12 / ranges).T)
    return create_bag(tmp_path_factory.mktemp("custom") / "bag", points=points), points


@pytest.mark.parametrize("initial_model", ["realtime", "fast_format1"])
def test_fine_tuning_reports_encoded_holdout_size(
    custom_sensor_bag, initial_model, tmp_path, capsys
):
    (bag, points), model = custom_sensor_bag, tmp_path / "mine"
    options = f"--from {initial_model} --steps 300 --batch 256 --threads 1"
    assert main(["train", str(bag), "-o", str(model), *options.split()]) == 0
    report = capsys.readouterr().out
    assert "Training on 2 clouds" in report
    row = re.search(r"whole frames\D+([\d,]+)\D+([\d,]+)", report).groups()
    bytes_before, bytes_after = (int(size.replace(",", "")) for size in row)
    assert [bytes_before, bytes_after] == [
        len(codec.encode(points, model=weights)) for weights in (initial_model, model)
    ]
    assert bytes_after < 0.95 * bytes_before
    assert "beam_inter" not in report
    encoder, decoder = codec.Encoder(model=model, keyframe_interval=2), codec.Decoder(model=model)
    frames = [encoder.encode(points) for _ in range(2)]
    for data in frames:
        verify_reconstruction(points, decoder.decode(data), 0.02)
    assert len(frames[1]) < 0.8 * bytes_after


def test_inter_network_is_evaluated_on_inter_frames(custom_sensor_bag, tmp_path, capsys):
    options = "--from fast --network beam_inter --steps 1 --batch 64 --threads 1"
    assert (
        main(["train", str(custom_sensor_bag[0]), "-o", str(tmp_path / "m"), *options.split()]) == 0
    )
    bytes_before = re.search(r"whole frames\D+([\d,]+)", capsys.readouterr().out)[1]
    _, inter_frame = map(codec.Encoder(keyframe_interval=2).encode, [custom_sensor_bag[1]] * 2)
    assert bytes_before == f"{len(inter_frame):,}"


def test_fine_tuning_reports_absence_of_gain(custom_sensor_bag, tmp_path, capsys):
    options = "--from fast --steps 3 --pace 3000 --threads 1"
    assert (
        main(["train", str(custom_sensor_bag[0]), "-o", str(tmp_path / "m"), *options.split()]) == 0
    )
    assert "Nothing was gained" in capsys.readouterr().out


# torchrun's store would listen on every interface, unless a multi-tenant store has its port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run
server = socket.create_server(("127.0.0.1", 0))
host, port = server.getsockname()
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=server.detach())
run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""


def test_torchrun_processes_average_gradients(tmp_path):
    options = ["--network", "cartesian", "--steps", "60", "--device", "cpu", "--threads", "1"]
    command = ["--nproc-per-node=2", "-m", "octattention_ros.cli", "train", "-o", "two", *options]
    report = subprocess.check_output(
        [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, *command],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        text=True,
    )
    assert report.count("Encode and decode with") == 1
    assert main(["train", "-o", str(tmp_path / "one"), *options]) == 0
    single_process_bytes, two_process_bytes = (
        measure_geometry_bytes(create_sweep(), tmp_path / name, "cartesian")
        for name in ("one", "two")
    )
    assert two_process_bytes != single_process_bytes
    assert two_process_bytes < 1.03 * single_process_bytes
