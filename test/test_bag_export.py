"""`bag export`, and `.npy` files for `encode` and `decode`."""

import json
from pathlib import Path

import laspy
import numpy as np
import pytest
from support import create_cloud, create_sweep
from test_bags import (
    CLOUD_TYPE,
    ROS2_TYPESTORE,
    create_bag,
    list_directory,
    serialise_cloud_message,
    snapshot_directory,
    write_splits,
)

from octattention_ros import bags, files
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud, extract_valid_xyz

FIRST_NAME = f"{5:019}"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command):
    return main(command.split())


@pytest.mark.parametrize("file_format", ["pcd", "ply", "npy"])
def test_export_keeps_every_value(file_format):
    create_bag("in", count=1)
    assert run_command(f"bag export in out --format {file_format}") == 0
    points, expected = (
        files.read_cloud(Path(f"out/points/{FIRST_NAME}.{file_format}")).points,
        create_sweep(),
    )
    assert points.shape == ((expected.size,) if file_format == "ply" else expected.shape)
    assert points.dtype.names == expected.dtype.names
    assert all(points[name].tobytes() == expected[name].tobytes() for name in points.dtype.names)


def test_laz_and_bin_have_the_valid_points_and_report_each_change(capsys):
    points = create_sweep()
    points["intensity"] /= 512
    create_bag("in", count=1, points=points)
    xyz, intensity = extract_valid_xyz(points), points["intensity"][np.isfinite(points["x"])]
    assert (
        run_command("bag export in a --format LAZ")
        == run_command("bag export in b --format bin")
        == 0
    )
    las = laspy.read(f"a/points/{FIRST_NAME}.laz")
    assert np.abs(las.xyz - xyz).max() <= 1e-6
    assert np.array_equal(las["intensity_value"], intensity)
    rows = np.fromfile(f"b/points/{FIRST_NAME}.bin", "<f4").reshape(-1, 4)
    assert np.array_equal(rows, np.column_stack([xyz, intensity]))
    output = capsys.readouterr().out
    for note in ("without a return are omitted", "field intensity_value", "intensity, without t,"):
        assert note in output


def test_export_of_a_time_range_has_a_manifest_and_replaces_only_with_force(capsys):
    bags.compress(create_bag("in", count=4), "small", keyframe_interval=4)
    command = "bag export small out --topics /points --start 0.1 --end 0.3 --format npy"
    assert run_command(command) == 0
    rows = list(map(json.loads, Path("out/points/sweeps.jsonl").read_text().splitlines()))
    assert list_directory("out/points") == [*(row["file"] for row in rows), "sweeps.jsonl"]
    for row, sweep in zip(rows, list(bags.clouds("small"))[1:3], strict=True):
        assert [row[name] for name in sweep._fields] == [*sweep[:4], sweep.points.size]
        assert np.load(f"out/points/{row['file']}")["x"].tobytes() == sweep.points["x"].tobytes()
    snapshot = snapshot_directory()
    assert (run_command(command), run_command(f"{command} --force")) == (1, 0)
    assert (
        run_command("bag export small late --start 9")
        == run_command("bag export small small/a")
        == 1
    )
    assert "small has no readable sweep for start=9" in capsys.readouterr().err
    assert snapshot_directory() == snapshot


def test_export_stays_in_its_directory_and_keeps_sweeps_with_equal_times(capsys):
    messages = [
        serialise_cloud_message(ROS2_TYPESTORE, create_cloud([[index + 1, 2, 3]]), 0, index == 2)
        for index in range(3)
    ]
    write_splits(
        "in",
        [
            [
                ("/../a", 5, bytes(ROS2_TYPESTORE.serialize_cdr(message, CLOUD_TYPE)))
                for message in messages
            ]
        ],
    )
    assert run_command("bag export in/a_0.mcap out") == 3
    assert "a message on /../a is skipped" in capsys.readouterr().err
    (paths,) = files.find_cloud_files(Path("out/%2E%2E/a"))
    assert [files.read_cloud(path).points["x"].item() for path in paths] == [1, 2]


@pytest.mark.parametrize(
    "array",
    [
        create_sweep(beams=4, firings=32),  # structured, with padding
        np.random.default_rng(0).random((50, 4), np.float32),
        np.asfortranarray(np.random.default_rng(0).random((5, 10, 3)).astype(">f8")),
        np.empty((0, 3), np.float32),
    ],
)
def test_npy_round_trip_keeps_type_shape_and_values(array):
    np.save("a.npy", array)
    assert run_command("encode a.npy a.oct --max-error 0") == run_command("decode a.oct b.npy") == 0
    result = np.load("b.npy")
    assert (result.dtype, result.shape) == (array.dtype, array.shape)
    for name in array.dtype.names or [...]:
        assert np.array_equal(result[name], array[name], equal_nan=True)


def test_npy_holds_fields_that_are_not_in_offset_order():
    points = np.ones(3, {"names": ["x", "y", "z"], "formats": ["f4"] * 3, "offsets": [8, 4, 0]})
    points["x"] = 7
    files.write_cloud(Path("a.npy"), Cloud(points))
    assert np.load("a.npy").tolist() == [(7, 1, 1)] * 3


@pytest.mark.parametrize(
    ("array", "edit_bytes", "message"),
    [
        (np.array([{}]), bytes, "without Python objects"),
        (np.ones((9, 3)), lambda data: data[:-1], "one complete array"),
        (
            np.ones((9, 3)),
            lambda data: data.replace(b"(9, 3), }" + b" " * 12, b"(9000000000000, 3), }"),
            "one complete array",
        ),
        (np.ones((9, 3)), lambda data: b"", "one complete array"),
        (np.ones((9, 3)), lambda data: data * 2, "344 bytes follow its array"),
        (np.ones((9, 3), int), bytes, r"not int64 of shape \(9, 3\)"),
        (np.ones((3, 100)), bytes, "transpose it"),
    ],
)
def test_invalid_npy_is_rejected_with_its_cause(array, edit_bytes, message):
    np.save(path := Path("a.npy"), array)
    path.write_bytes(edit_bytes(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        files.read_cloud(path)


def test_directory_skips_npy_files_that_are_not_clouds():
    for name in ("arrays", "scans"):
        Path("in", name).mkdir(parents=True)
    arrays = {
        "arrays/cloud": np.ones((9, 4)),
        "arrays/labels": np.ones(9, int),
        "arrays/poses": np.ones((9, 4, 4)),
        "arrays/pickle": np.array([{}]),
        "scans/poses": np.ones((9, 12)),
    }
    for name, array in arrays.items():
        np.save(f"in/{name}.npy", array)
    files.write_cloud(Path("in/scans/a.pcd"), Cloud(create_cloud([[1, 2, 3]])))
    expected_paths = [[Path("in/arrays/cloud.npy")], [Path("in/scans/a.pcd")]]
    assert files.find_cloud_files(Path("in")) == expected_paths


def test_directory_with_unreadable_metadata_and_no_split_names_that_cause(capsys):
    create_bag("in", "sqlite3", 1)
    Path("in/metadata.yaml").write_text("\tversion: 9")
    assert run_command("bag export in out") == 1
    assert "metadata.yaml is missing or unreadable" in capsys.readouterr().err
