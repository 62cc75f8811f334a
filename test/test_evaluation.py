"""Distortion metrics against closed-form values, and `bench --protocol` end to end."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import create_cloud, create_sweep

from octattention_ros import codec, files
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud, extract_valid_xyz
from octattention_ros.evaluation.datasets import find_test_clouds, read_test_cloud
from octattention_ros.evaluation.metrics import DistortionReference, compute_bd_rate, compute_psnr
from octattention_ros.evaluation.protocols import (
    create_high_rate_grid,
    create_normalised_grid,
    detect_voxel_grid,
)
from octattention_ros.models.weights import SHIPPED_MODELS

FLOOR = np.array([(x, y, -5.0) for x in range(20) for y in range(20)])
CUBE = np.argwhere(np.ones((6, 6, 6)))  # with a voxel at the origin


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_cloud_file(name, points):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    files.write_cloud(Path(name), Cloud(points), overwrite=True)


@pytest.fixture
def scan():
    write_cloud_file("drive/a.pcd", points := create_sweep("velodyne_flat"))
    return extract_valid_xyz(points)


@pytest.fixture
def run_bench(capsys):
    def run_command(options):
        assert main(["bench", "--json", *options.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


def test_d1_measures_full_error_and_d2_its_normal_component():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    translated_xyz = FLOOR + np.array([0.2, 0.1, 0.2])
    distortion = DistortionReference(FLOOR @ rotation).measure_distortion(translated_xyz @ rotation)
    assert distortion == pytest.approx((0.09, 0.04, 0.3, 0.3))


def test_distortion_is_maximum_of_both_directions():
    with_outlier = np.vstack([FLOOR, (3, 3, -3)])
    expected = 4 / 401, 4 / 401, 2 / 401, 2
    assert DistortionReference(FLOOR).measure_distortion(with_outlier) == pytest.approx(expected)
    reverse_distortion = DistortionReference(with_outlier).measure_distortion(FLOOR)
    assert (reverse_distortion.point_to_point, reverse_distortion.chamfer) == pytest.approx(
        (4 / 401, 2 / 401)
    )


def test_quantisation_mse_is_step_squared_over_12_per_axis():
    xyz = np.random.default_rng(0).uniform(-50, 50, (5000, 3))
    grid = create_high_rate_grid(xyz, 14)
    distortion = DistortionReference(xyz).measure_distortion(grid.compute_cell_centres(xyz))
    assert distortion[:2] == pytest.approx((grid.step**2 / 4, grid.step**2 / 12), rel=0.04)
    assert distortion.chamfer == pytest.approx(
        0.4803 * grid.step, rel=0.02
    )  # mean over a unit cube


def test_psnr_matches_closed_form():
    assert compute_psnr(0.03, peak=10) == pytest.approx(40)
    assert compute_psnr(0, peak=1) == math.inf


def test_bd_rate_averages_log_rate_difference_over_common_psnr_range():
    def create_curve(psnrs, log_rate):
        return np.array([(math.exp(log_rate(psnr)), psnr) for psnr in psnrs])

    anchor = create_curve([30, 36, 42, 50], lambda db: db / 10)
    assert compute_bd_rate(anchor, anchor[::-1] * (0.75, 1)) == pytest.approx(-0.25)
    steeper_curve = create_curve(
        [40, 47, 60, math.inf], lambda db: db / 8 - 1
    )  # the gap at 45 dB is 1/8
    assert compute_bd_rate(anchor, steeper_curve) == pytest.approx(math.expm1(1 / 8))
    assert compute_bd_rate(anchor, anchor + np.array([0, 20])) is None
    assert compute_bd_rate(anchor, anchor[:1]) is None


@pytest.mark.parametrize(("name", "depth"), [("paper", 8), ("paper", 12), ("high-rate", 16)])
def test_octree_mode_reconstructs_protocol_cells(scan, run_bench, name, depth):
    if name == "paper":
        xyz = scan - scan.mean(axis=0)
        xyz /= np.abs(xyz).max()
        offset, step, peak = xyz.min(axis=0), 2 / (2**depth - 1), 1
    else:
        xyz, offset, step, peak = scan, -200, 400 / (2**depth - 1), 59.7
    centres = np.unique(np.round((xyz - offset) / step), axis=0) * step + offset
    expected = DistortionReference(xyz).measure_distortion(centres)
    row = run_bench(f"drive --protocol {name} --depths {depth} --lattice cartesian")["rates"][-1]
    assert row["codec"] == "fast, cartesian"
    assert row["chamfer"] == pytest.approx(expected.chamfer, rel=1e-6)
    assert row["D1 dB"] == pytest.approx(compute_psnr(expected.point_to_point, peak), abs=1e-5)
    assert row["D2 dB"] == pytest.approx(compute_psnr(expected.point_to_plane, peak), abs=0.01)


def test_kitti_psnr_matches_mpeg_pc_error(real_data):
    xyz = extract_valid_xyz(read_test_cloud(real_data / "eval/semantickitti/11_000000.bin").points)
    grid = create_normalised_grid(xyz, 12)
    centres = grid.compute_cell_centres(xyz)
    assert len(centres) == pytest.approx(105_535, abs=5)
    distortion = DistortionReference(xyz).measure_distortion(centres)
    assert compute_psnr(distortion.point_to_point, grid.peak) == pytest.approx(77.0113, abs=0.002)
    # pc_error was given the normals of DistortionReference.
    assert compute_psnr(distortion.point_to_plane, grid.peak) == pytest.approx(81.6837, abs=0.002)


def test_protocol_tables_and_plot_use_listed_gpcc_sizes(scan, run_bench, capsys):
    rows = run_bench("drive --protocol paper --model best --lattice cartesian")["clouds"]
    sizes = {row["depth"]: row["bytes"] for row in rows if row["codec"] == "best, cartesian"}
    assert list(sizes) == [8, 9, 10, 11, 12]
    lines = [f"drive/a.pcd;{depth};{4 * size}" for depth, size in sizes.items()]
    Path("peers.csv").write_text("\n".join(["File;Depth;gpcc_bytes", *lines]))
    tables = run_bench(
        "drive --protocol paper --models fast best --peers peers.csv --plot curves.png"
    )
    rates = {(row["codec"], row["depth"]): row for row in tables["rates"]}
    assert rates["best, cartesian", 10]["bits a point"] == pytest.approx(8 * sizes[10] / len(scan))
    assert rates["best, cartesian", 10]["/ G-PCC"] == pytest.approx(0.25)
    assert rates["best, auto", 12]["bits a point"] < rates["best, cartesian", 12]["bits a point"]
    bd_rate_row = next(row for row in tables["bd_rates"] if row["codec"] == "best, cartesian")
    assert (bd_rate_row["D1 %"], bd_rate_row["D2 %"]) == pytest.approx((-75, -75), abs=0.01)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert (
        main(
            ["bench", "drive", "--protocol", "paper", "--peers", "peers.csv", "--depths", "8", "9"]
        )
        == 0
    )
    assert "BD-rate" in capsys.readouterr().out


def test_journal_remeasures_only_changed_inputs(scan, run_bench):
    def measure_rows(depths):
        options = f"--model mine --lattice cartesian --journal rows --depths {depths}"
        rows = run_bench(f"drive --protocol paper {options}")["clouds"]
        return [row for row in rows if row["codec"] != "G-PCC"]

    shutil.copy(SHIPPED_MODELS["fast"], "mine")
    first_rows = measure_rows("9")
    assert measure_rows("9 10")[:1] == first_rows  # including the times, so the row is cached
    shutil.copy(SHIPPED_MODELS["best"], "mine")
    assert (retrained_rows := measure_rows("9"))[0]["bytes"] != first_rows[0]["bytes"]
    write_cloud_file("drive/a.pcd", create_sweep("velodyne_flat", seed=1))
    assert measure_rows("9")[0]["bytes"] != retrained_rows[0]["bytes"]


def test_objects_are_coded_losslessly_on_detected_grids(run_bench):
    write_cloud_file("drive/a.ply", create_cloud(CUBE))
    write_cloud_file("drive/b.ply", create_cloud(4 * CUBE + 8))
    assert detect_voxel_grid(4.0 * CUBE + 8).step == 4
    unit_row, scaled_row = (
        row for row in run_bench("drive --protocol objects")["clouds"] if row["codec"] == "fast"
    )
    assert unit_row["points"] == scaled_row["points"] == len(CUBE)
    assert scaled_row["bytes"] == len(
        codec.encode(create_cloud(4 * CUBE + 8, "f8"), max_error=0, keep_order=False)
    )
    assert unit_row["bytes"] == pytest.approx(scaled_row["bytes"], abs=15)


@pytest.mark.skipif(not shutil.which("tmc3"), reason="G-PCC's tmc3 is not on PATH")
def test_tmc3_reproduces_listed_sizes(real_data, run_bench):
    options = f"{real_data}/eval/objects/2851.ply --protocol objects"
    measured_tables, listed_tables = (
        run_bench(options),
        run_bench(f"{options} --peers {real_data.parent}/peers.csv"),
    )
    assert measured_tables["clouds"][0]["bytes"] == pytest.approx(
        listed_tables["clouds"][0]["bytes"], rel=0.01
    )


def test_find_test_clouds_selects_test_split_of_published_layouts():
    names = [f"kitti/dataset/sequences/{n}/velodyne/000000.bin" for n in ("00", "10", "21")]
    names += [f"kitti/dataset/sequences/11/velodyne/00000{n}.bin" for n in range(4)]
    names += ["kitti/dataset/sequences/11/voxels/000000.bin"]
    names += [f"8iVFBv2/{n}/Ply/{n}_vox10_1000.ply" for n in ("loot", "soldier")]
    names += [f"mvub/{n}/ply/frame0000.ply" for n in ("phil9", "sarah9", "ricardo10")]
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()
    assert {name: list(paths) for name, paths in find_test_clouds(Path(), max_count=2).items()} == {
        "semantickitti": ["11_000000.bin", "11_000002.bin", "21_000000.bin"],
        "loot": ["loot_vox10_1000.ply"],
        "phil9": ["frame0000.ply"],
        "ricardo10": ["frame0000.ply"],
    }
    with pytest.raises(ValueError, match="only training data"):
        find_test_clouds(Path("8iVFBv2/soldier"))
    assert list(find_test_clouds(Path("8iVFBv2/soldier/Ply"))) == ["soldier"]


def test_read_test_cloud_rotates_only_mvub():
    for name, expected in (("phil9", [[1, 3, 3], [4, 7, 0]]), ("loot", [[1, 2, 3], [4, 5, 7]])):
        write_cloud_file(path := Path(name, "ply/a.ply"), create_cloud([[1, 2, 3], [4, 5, 7]]))
        assert extract_valid_xyz(read_test_cloud(path).points).tolist() == expected


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--protocol paper", "needs cloud files"),
        ("drive --models best", "--models has no meaning without"),
        ("drive --protocol paper --max-error 0.1", "--max-error has no meaning"),
        ("drive --protocol paper --model best --models fast", "not both"),
        ("drive --protocol paper --models fastest", "'fastest' is neither"),
        ("drive --protocol paper --depths 40", "depths must be from 1 to 20"),
        ("drive --protocol paper --exclude drive", "no clouds"),
        ("drive --protocol paper --plot peers.csv", "--force"),
        ("drive --protocol paper --journal peers.csv", "line 1 of peers.csv"),
        ("drive --protocol paper --journal drive/a.pcd", "line 1 of drive/a.pcd"),
        ("drive --protocol paper --peers peers.csv", "no size for drive/a.pcd at depth 9"),
        ("drive --protocol objects", "a.pcd: the cloud is not voxelised"),
        ("dot.ply --protocol paper", "all of its points coincide"),
        ("none.ply --protocol high-rate", "no valid points"),
    ],
)
def test_bench_rejects_invalid_input_without_modifying_files(
    scan, capsys, options, expected_message
):
    Path("peers.csv").write_text("file,depth,gpcc_bytes\ndrive/a.pcd,8,100\n")
    write_cloud_file("dot.ply", create_cloud([1, 2, 3]))
    write_cloud_file("none.ply", create_cloud([0, 0, 0]))
    original_contents = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert main(["bench", *options.split()]) == 1
    assert expected_message in capsys.readouterr().err
    assert original_contents == {path: path.read_bytes() for path in Path().rglob("*.*")}
