import json
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT, create_cloud

from octattention_ros import files
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud
from octattention_ros.evaluation.registration import RegistrationBenchmark, compute_pose_errors
from octattention_ros.evaluation.registration_pairs import load_recorded_pairs
from octattention_ros.registration import (
    COARSE_POINT_COUNT,
    LEARNED_METHODS,
    TRUSTED,
    Tracker,
    prepare,
    register,
)
from octattention_ros.registration.learned.networks import (
    WEIGHTS_DIRECTORY,
    load_network,
    serialise_network,
)
from octattention_ros.registration.poses import create_transform, read_transform, transform_points
from octattention_ros.registration.simulated_views import simulate_views
from octattention_ros.simulate.scene import generate_room
from octattention_ros.simulate.sensors import create_spinning_sensor, simulate_sweep
from octattention_ros.training.registration import RegistrationTask

SMALL_TRANSFORM = create_transform(np.radians([0.6, -0.7, 0.9]), (0.9, -0.7, 0.5))
PLANAR_TRANSFORM = create_transform(np.radians([0, 0, 0.9]), (0.9, -0.7, 0))
LARGE_TRANSFORM = create_transform((0, 0, 2.5), (-3, 2, 0))
MAIN_METHODS = "icp", *LEARNED_METHODS


@cache
def simulate_street_pair(seed=0):
    """Return a source cloud, a target cloud and the true (4, 4) transform between them."""
    (source, source_pose), (target, target_pose) = simulate_views(
        np.random.default_rng(seed), 2, 3, create_spinning_sensor(48, 700)
    )
    return source, target, np.linalg.solve(target_pose, source_pose)


def simulate_room_sweep(seed, position=(0, 0, 1)):
    rng = np.random.default_rng(seed)
    return simulate_sweep(
        generate_room(rng), create_spinning_sensor(32, 400), rng, position
    ).xyz.reshape(-1, 3)


def sample_box_walls(seed, wall_axes, half_size=(6, 3, 1.5)):
    """Return 2,000 noisy points on the box walls perpendicular to `wall_axes`."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (2000, 3))
    points[np.arange(2000), rng.choice(wall_axes, 2000)] = rng.choice([-1, 1], 2000)
    return points * half_size + rng.normal(0, 0.005, points.shape)


def assert_registration(result, true_transform, max_degrees=0.2, max_metres=0.1):
    assert np.less(
        compute_pose_errors(result.transform, true_transform), (max_degrees, max_metres)
    ).all()
    assert result.fitness >= TRUSTED


@pytest.mark.parametrize("method", ["icp", "icp-plane", "deepvcp", "l3net"])
def test_local_methods_correct_initial_transform(method):
    source, target, true_transform = simulate_street_pair()
    guess = (PLANAR_TRANSFORM if method == "l3net" else SMALL_TRANSFORM) @ true_transform
    assert_registration(register(source, target, method, guess), true_transform)


def test_point_to_point_icp_registers_transformed_copy():
    source = simulate_street_pair()[0]
    assert_registration(
        register(source, transform_points(source, SMALL_TRANSFORM), "icp-point"), SMALL_TRANSFORM
    )


@pytest.mark.parametrize("method", ["deepvcp", "l3net"])
def test_learned_methods_correct_one_metre_error_indoors(method):
    result = register(
        simulate_room_sweep(1), simulate_room_sweep(1, (0.3, 0, 1)), method, PLANAR_TRANSFORM
    )
    assert_registration(result, create_transform(translation=(-0.3, 0, 0)), max_degrees=0.5)


@pytest.mark.parametrize(
    "motion",
    [
        LARGE_TRANSFORM,
        create_transform((2, -1, 0.5)),
        create_transform((0, 0, -1), (5e5, 4e6, 100)),
    ],
    ids=["yaw", "tilt", "map coordinates"],
)
def test_hybrid_registers_without_initial_transform(motion):
    source, target, true_transform = simulate_street_pair()
    assert_registration(register(source, transform_points(target, motion)), motion @ true_transform)


def test_dcp_rotation_error_is_low_on_shape_protocol():
    benchmark = RegistrationBenchmark(["dcp"], trial_count=3)
    assert benchmark.evaluate_shapes("dcp", is_resampled=False)["RMSE °"] < 5


def test_tracker_registers_sweep_sequence():
    views = simulate_views(np.random.default_rng(3), 4, 3, create_spinning_sensor(32, 400))
    tracker = Tracker()
    target = prepare(transform_points(*views[0]))
    for points, true_transform in views[1:]:
        assert_registration(
            tracker.register(points, target, PLANAR_TRANSFORM @ true_transform), true_transform
        )


def test_hybrid_registers_real_sweeps_without_initial_transform(real_data):
    [pair] = load_recorded_pairs(files.find_cloud_files(real_data / "eval/velodyne_pair")[0]).pairs
    result = register(pair.source, transform_points(pair.target, LARGE_TRANSFORM))
    assert_registration(result, LARGE_TRANSFORM @ pair.reference_transform, max_degrees=0.5)


@pytest.mark.parametrize("method", MAIN_METHODS)
def test_degenerate_geometry_has_low_fitness(method):
    rng = np.random.default_rng(0)
    ball = rng.normal(size=(600, 3))
    for cloud in (
        rng.uniform(-9, 9, (600, 3)) * (1, 1, 0),
        np.linspace((1, 2, 3), (9, 5, 4), 40),
        5 * ball / np.linalg.norm(ball, axis=1, keepdims=True),
        sample_box_walls(0, [1, 2])[:600],  # a corridor
    ):
        result = register(cloud, transform_points(cloud, PLANAR_TRANSFORM), method)
        assert result.fitness < TRUSTED
        assert np.isfinite(result.transform).all()


@pytest.mark.parametrize("method", MAIN_METHODS)
def test_different_streets_have_low_fitness(method):
    source, target = (prepare(simulate_street_pair(seed)[0], COARSE_POINT_COUNT) for seed in (0, 1))
    assert register(source, target, method).fitness < TRUSTED


def test_noise_has_low_fitness():
    assert register(*np.random.default_rng(0).random((2, 20_000, 3)), "icp").fitness < TRUSTED


def test_hybrid_registers_to_cropped_target():
    source, target, true_transform = simulate_street_pair()
    ahead = target[target[:, 0] > np.abs(target[:, 1])]
    assert_registration(
        register(source, transform_points(ahead, LARGE_TRANSFORM)),
        LARGE_TRANSFORM @ true_transform,
        max_degrees=0.5,
    )


def test_icp_preserves_correct_transform_at_low_overlap():
    source, target, true_transform = simulate_street_pair()
    behind = source[transform_points(source, true_transform)[:, 0] < 5]
    ahead = target[target[:, 0] > -5]
    assert np.less(
        compute_pose_errors(
            register(behind, ahead, "icp", true_transform).transform, true_transform
        ),
        (0.5, 0.1),
    ).all()


def test_rooms_with_one_common_corner_have_low_fitness():
    small = sample_box_walls(0, [0, 1, 2], (3, 2, 1.5))
    large = sample_box_walls(1, [0, 1, 2], (5, 3.5, 1.5))
    assert (
        register(small, large, "icp", create_transform(translation=(2, 1.5, 0))).fitness < TRUSTED
    )


def test_hybrid_reports_low_fitness_for_symmetric_room():
    source, target = sample_box_walls(0, [0, 1, 2]), sample_box_walls(1, [0, 1, 2])
    assert register(source, target, "icp").fitness >= TRUSTED
    assert register(source, transform_points(target, LARGE_TRANSFORM)).fitness < TRUSTED


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"source": np.empty((0, 3))}, "source: it has 0 valid points"),
        ({"target": np.full((99, 3), np.nan)}, "target: it has 0 valid points"),
        ({"source": np.ones((99, 3))}, "99 points coincide"),
        ({"method": "ndt"}, "method must be one of"),
        ({"guess": np.eye(3)}, "4×4"),
        ({"guess": np.diag([2, 2, 2, 1])}, "not rigid: it scales"),
        ({"guess": np.diag([1, 1, -1, 1])}, "not rigid: it mirrors"),
        ({"guess": np.full((4, 4), np.nan)}, "NaN"),
        ({"weights": WEIGHTS_DIRECTORY / "dcp.safetensors"}, "another network"),
        ({"weights": __file__}, "cannot use"),
        ({"method": "icp", "weights": __file__}, "takes no weights"),
    ],
)
def test_register_rejects_invalid_input(overrides, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        register(
            **{"source": sample_box_walls(0, [0]), "target": sample_box_walls(0, [0]), **overrides}
        )


def test_registration_and_torch_are_imported_lazily():
    program = """
import sys, numpy, octattention_ros.cli, octattention_ros.codec
assert not {"octattention_ros.registration", "small_gicp"} & set(sys.modules)
from octattention_ros.registration import register
register(*[numpy.random.default_rng(0).random((99, 3))] * 2, "icp")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def cloud_paths(tmp_path):
    paths = [tmp_path / "source.pcd", tmp_path / "target.ply"]
    for path, points in zip(paths, simulate_street_pair(), strict=False):
        files.write_cloud(path, Cloud(create_cloud(points)))
    return list(map(str, paths))


def test_cli_output_is_valid_initial_transform(cloud_paths, tmp_path, capsys):
    guess, plot_path = tmp_path / "guess.txt", tmp_path / "overlay.png"
    assert main(["register", *cloud_paths, "--picture", str(plot_path)]) == 0
    guess.write_text(capsys.readouterr().out)
    assert compute_pose_errors(read_transform(guess), simulate_street_pair()[2])[1] < 0.1
    assert plot_path.read_bytes().startswith(b"\x89PNG")
    assert main(["register", *cloud_paths, "--method", "ICP", "--guess", str(guess), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["trusted"]
    assert main(["register", *cloud_paths, "--picture", str(plot_path)]) == 1
    assert "--force" in capsys.readouterr().err


@pytest.mark.parametrize(("separator", "encoding"), [(", ", "utf-8-sig"), ("\t", "utf-16")])
def test_read_transform_accepts_common_separators_and_encodings(tmp_path, separator, encoding):
    rows = [separator.join(f"{value:.6f}" for value in row) for row in LARGE_TRANSFORM[:3]]
    path = tmp_path / "guess.csv"
    path.write_bytes("\r\n\r\n".join(["pose 1", *rows]).encode(encoding))
    assert np.allclose(read_transform(path), LARGE_TRANSFORM, atol=1e-5)
    path.write_text("\n".join(rows).replace(".", ","))
    with pytest.raises(ValueError, match="decimal points"):
        read_transform(path)


def test_cli_benchmarks_directory(cloud_paths, tmp_path, capsys):
    assert (
        main(["bench-registration", str(tmp_path), "--methods", "icp-plane", "--trials", "1"]) == 0
    )
    [row] = [line for line in capsys.readouterr().out.splitlines() if tmp_path.name in line]
    assert float(row.split("|")[5]) < 0.1


@pytest.mark.parametrize("method", LEARNED_METHODS)
def test_training_reduces_loss_without_device_synchronisation(method):
    torch.manual_seed(0)
    task = RegistrationTask(method)
    pairs = torch.from_numpy(task.sample_examples(4, np.random.default_rng(0))[0][:4])
    pairs = pairs[:1] if method in ("dcp", "hybrid") else pairs
    model, losses = task.create_model(), []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        losses.append(model(pairs, 0.0))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), 0.01).step()
    assert losses[1] < losses[0]
    # Reading a meta tensor's values, or combining it with a CPU tensor, raises an error.
    assert model.to("meta")(pairs.to("meta"), 0.0).is_meta


@pytest.mark.parametrize("method", LEARNED_METHODS)
def test_weights_files_and_checkpoints_use_stored_tensor_names(method):
    expected = safetensors.torch.load_file(WEIGHTS_DIRECTORY / f"{method}.safetensors")
    saved = safetensors.torch.load(serialise_network(load_network(method)))
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)

    model = RegistrationTask(method).create_model()
    checkpoint = model.state_dict()
    assert {f"layers.{name}" for name in expected} <= set(checkpoint)
    model.load_state_dict(checkpoint)


def test_cli_fine_tunes_on_directory(cloud_paths, tmp_path):
    output, start = tmp_path / "mine.safetensors", WEIGHTS_DIRECTORY / "l3net.safetensors"
    options = ["--method", "l3net", "--from", str(start), "--simulated", "0", "--pace", "20"]
    arguments = [str(tmp_path), *options, "--steps", "2", "--threads", "1", "-o", str(output)]
    assert main(["train-registration", *arguments]) == 0
    assert output.read_bytes() != start.read_bytes()
    source, target, true_transform = simulate_street_pair()
    assert_registration(
        register(source, target, "l3net", PLANAR_TRANSFORM @ true_transform, output), true_transform
    )


def test_inter_coding_works_and_registration_names_install_step_without_small_gicp():
    program = """
import sys
sys.modules["small_gicp"] = None  # makes its import fail
import pytest, support
from octattention_ros import codec, registration
from octattention_ros.codec.verification import verify_reconstruction
clouds, decoder = support.create_stationary_sweeps(3), codec.Decoder(device="cpu")
frames = list(map(codec.Encoder(keyframe_interval=10, device="cpu").encode, clouds))
assert support.find_keyframe_indices(frames) == [0]
for points, frame in zip(clouds, frames):
    verify_reconstruction(points, decoder.decode(frame), 0.02)
with pytest.raises(ModuleNotFoundError, match="pip install small_gicp"):
    registration.register(*clouds[:2], "icp")
"""
    command = [sys.executable, "-c", program]
    process = subprocess.run(command, cwd=ROOT / "test", capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("pip install small_gicp") == 1
