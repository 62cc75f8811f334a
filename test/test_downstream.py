"""`bench --tables downstream`: its metrics against closed-form values, and the command."""

import itertools
import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from octattention_ros import codec, files, simulate
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.evaluation.downstream import (
    compare_trajectories,
    compute_normal_angles,
    estimate_normals,
    round_coordinates,
)


def test_rounding_reaches_its_bound_and_stays_within_it():
    xyz = np.random.default_rng(0).uniform(-5, 5, (20_000, 3))
    assert 0.019 < np.linalg.norm(round_coordinates(xyz, 0.02) - xyz, axis=1).max() <= 0.02


def test_normal_angle_is_the_tilt_of_a_plane():
    plane = np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [1, 1, 0]
    tilted_plane = Rotation.from_euler("x", 170, degrees=True).apply(plane)
    normals = (estimate_normals(xyz, plane[:5]) for xyz in (plane, tilted_plane))
    assert compute_normal_angles(*normals) == pytest.approx([10] * 5)


def test_trajectory_difference_separates_steps_from_the_end_position():
    reference_poses = np.tile(np.eye(4), (5, 1, 1))
    reference_poses[:, 0, 3] = np.arange(5)
    poses = reference_poses.copy()
    poses[:, 1, 3] = 0.003 * np.arange(5)
    poses[-1, :3, :3] = Rotation.from_euler("z", 1, degrees=True).as_matrix()
    expected = {"path m": 4, "step mm": 3, "step deg": 0.5, "end mm": 12}
    assert compare_trajectories(reference_poses, poses) == pytest.approx(expected)


@pytest.mark.parametrize(("odometry", "module"), [("icp", "small_gicp"), ("kiss-icp", "kiss_icp")])
def test_lossless_changes_nothing_and_a_coarse_bound_does(odometry, module, tmp_path, capsys):
    pytest.importorskip(module)
    sweeps = list(itertools.islice(simulate.drive("velodyne_flat", 16, 256), 3))
    for index, sweep in enumerate(sweeps):
        files.write_cloud(tmp_path / f"{index}.pcd", Cloud(sweep))
    options = f"--tables downstream --bounds 0.2 0 --odometry {odometry} --json"
    assert main(["bench", str(tmp_path), *options.split()]) == 0
    rows = json.loads(capsys.readouterr().out)["downstream"]
    expected_keys = [(name, bound) for bound in (0, 0.2) for name in ("octattention", "rounding")]
    assert [(row["codec"], row["error m"]) for row in rows] == expected_keys
    for row, column in itertools.product(rows, ("normal p95", "step mm", "step deg", "end mm")):
        assert row[column] > 1e-3 if row["error m"] else row[column] < 1e-9
    encoder = codec.Encoder(max_error=0.2)
    byte_count = sum(
        len(encoder.encode(files.read_cloud(path))) for path in sorted(tmp_path.iterdir())
    )
    expected_bits = 8 * byte_count / sum(map(count_valid_points, sweeps))
    assert rows[2]["xyz bits"] + rows[2]["field bits"] == pytest.approx(expected_bits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tables downstream", "needs a bag or a directory"),
        ("--bounds 0.1", "need --tables downstream"),
        ("--tables downstream --bounds nan", "bounds must be metres, 0 or more, not nan"),
    ],
)
def test_invalid_options_are_rejected(options, message, capsys):
    assert main(["bench", *options.split()]) == 1
    assert message in capsys.readouterr().err
