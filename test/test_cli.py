import json
from pathlib import Path

import laspy
import numpy as np
import pytest
from support import create_cloud, create_stationary_sweeps, create_sweep, find_keyframe_indices

from octattention_ros import codec, files
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud, extract_coordinates
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.evaluation.timing import profile_stages
from octattention_ros.stage_timers import STAGES


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scan_path(tmp_path):
    files.write_cloud(tmp_path / "scan.pcd", Cloud(create_sweep()))
    return tmp_path / "scan.pcd"


def run_command(command):
    return main(command.split())


def transcode_file(source, suffix=None, options=""):
    target = source.with_name("out" + (suffix or "".join(source.suffixes)))
    assert run_command(f"encode {source.name} frame.oct {options}") == 0
    assert run_command(f"decode frame.oct {target.name}") == 0
    return target


@pytest.mark.parametrize(
    ("name", "driver", "fields"),
    [
        ("a.pcd", "ouster", None),
        ("a.PCD", "zed", None),
        ("a.ply", "hesai", None),
        ("a.bin", "velodyne_flat", ["x", "y", "z", "intensity"]),
        ("a.pcd.bin", "velodyne_flat", ["x", "y", "z", "intensity", "ring"]),
        ("a.las", "velodyne_flat", None),
        ("a.laz", "nebula", None),
    ],
)
def test_each_format_meets_the_reconstruction_guarantee(tmp_path, name, driver, fields):
    points = create_sweep(driver)
    points = points[fields or list(points.dtype.names)]
    files.write_cloud(tmp_path / name, Cloud(points))
    source_points = files.read_cloud(tmp_path / name).points
    for field in points.dtype.names:
        np.testing.assert_allclose(source_points[field], points[field], rtol=0, atol=1e-6)
    assert (
        verify_reconstruction(
            source_points, files.read_cloud(transcode_file(tmp_path / name)).points, 0.02
        )
        > 0
    )


@pytest.mark.parametrize("suffix", [".pcd", ".ply", ".laz"])
def test_empty_cloud_round_trips(tmp_path, suffix):
    files.write_cloud(tmp_path / f"a{suffix}", Cloud(create_cloud([])))
    assert files.read_cloud(transcode_file(tmp_path / f"a{suffix}")).points.shape == (0,)


@pytest.mark.parametrize("max_error", [0, 0.02])
def test_laz_keeps_its_coordinate_system_and_precision(tmp_path, max_error):
    las = laspy.create(point_format=3)
    las.header.scales, las.header.offsets = np.full(3, 0.001), np.array([5e5, 5.4e6, 0])
    las.vlrs.append(laspy.VLR("surveyor", 7, record_data=b"EPSG:25832"))
    las.xyz = np.random.default_rng(0).uniform(0, 900, (5000, 3)) + las.header.offsets
    las.classification = np.arange(5000) % 20
    las.write(tmp_path / "a.laz")
    las = laspy.read(tmp_path / "a.laz")
    decoded = laspy.read(transcode_file(tmp_path / "a.laz", options=f"--max-error {max_error}"))
    assert np.linalg.norm(decoded.xyz - las.xyz, axis=1).max() <= max_error
    assert np.array_equal(decoded.classification, las.classification)
    assert (decoded.point_format.id, decoded.vlrs[0].record_data) == (3, b"EPSG:25832")


PCD = """# .PCD v0.7
VERSION 0.7
FIELDS x y z normal
SIZE 4 4 4 2
TYPE F F F I
COUNT 1 1 1 2
WIDTH 2
HEIGHT 1
VIEWPOINT 1 2 3 1 0 0 0
POINTS 2
DATA ascii
1.5 2 3 4 5
nan 7 8 9 10
"""
PLY = """ply
format ascii 1.0
comment example
element vertex 2
property float x
property float y
property float z
property uchar red
end_header
1.5 2 3 4
nan 7 8 9
"""
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "tabs and spaces": lambda text: text.replace("1.5 2 3", " 1.5\t2  3").replace("4\n", "4 \n"),
    "empty rows": lambda text: text.replace("nan", "\nnan") + "\n\n",
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize(
    ("name", "text", "last_column"), [("a.pcd", PCD, [[4, 5], [9, 10]]), ("a.ply", PLY, [4, 9])]
)
def test_text_variants_parse_identically(tmp_path, variant, name, text, last_column):
    (tmp_path / name).write_bytes(TEXT_VARIANTS[variant](text).encode())
    points = files.read_cloud(tmp_path / name).points
    np.testing.assert_array_equal(extract_coordinates(points).T, [[1.5, 2, 3], [np.nan, 7, 8]])
    assert points[points.dtype.names[-1]].tolist() == last_column


def test_pcd_keeps_viewpoint_and_array_fields(tmp_path):
    (tmp_path / "a.pcd").write_text(PCD)
    lines = transcode_file(tmp_path / "a.pcd").read_bytes().splitlines()
    assert {b"VIEWPOINT 1.0 2.0 3.0 1.0 0.0 0.0 0.0", b"COUNT 1 1 1 2"} <= set(lines)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pcd", PCD.replace("nan 7 8 9 10\n", ""), "holds 1 points"),
        ("a.pcd", "not a cloud", "no header"),
        ("a.ply", PLY.replace("nan 7 8 9\n", ""), "holds 1 vertices"),
        ("a.ply", PLY + "1 1 1 1\n", "holds 3 vertices"),
        ("a.ply", PLY.replace("1.5", "1,5"), "1,5"),
        ("a.bin", "12345", "5 bytes is not a multiple of the record size 16"),
        ("a.laz", "LASF", "cannot read"),
        ("a.xyz", "1 2 3", "not a cloud file"),
    ],
)
def test_encode_rejects_invalid_file_without_output(tmp_path, capsys, name, content, cause):
    (tmp_path / name).write_text(content)
    assert run_command(f"encode {name} frame.oct") == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("b.bin", "layout of b.bin is x,y,z,intensity"),
        ("b.las", "NaN"),
        ("no/b.pcd", "directory no does not exist"),
    ],
)
def test_decode_rejects_format_that_would_lose_data(scan_path, capsys, target, cause):
    assert (run_command("encode scan.pcd a.oct"), run_command(f"decode a.oct {target}")) == (0, 1)
    assert cause in capsys.readouterr().err
    assert sorted(path.name for path in scan_path.parent.iterdir()) == ["a.oct", "scan.pcd"]


def test_las_rejects_values_that_standard_dimensions_would_round(tmp_path):
    with pytest.raises(ValueError, match="values of 'intensity'"):
        files.write_cloud(
            tmp_path / "a.las", Cloud(create_cloud([1, 2, 3], intensity=np.float32([0.5])))
        )


def test_overwrite_requires_force_and_excludes_the_input(scan_path, capsys):
    (target := scan_path.with_name("a.oct")).write_text("existing")
    assert run_command("encode scan.pcd a.oct") == 1
    assert "--force" in capsys.readouterr().err
    assert target.read_text() == "existing"
    assert run_command("encode scan.pcd ./scan.pcd --force") == 1
    assert (
        run_command("encode scan.pcd a.oct --force --no-keep-order --fields x,y,z --threads 1") == 0
    )
    assert target.read_bytes() == codec.encode(create_sweep(), keep_order=False, fields="x,y,z")


def test_interrupted_write_keeps_the_existing_file(scan_path):
    def write_and_interrupt():
        with files.open_atomic_output(scan_path, overwrite=True) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    expected = scan_path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert (list(scan_path.parent.iterdir()), scan_path.read_bytes()) == ([scan_path], expected)


def test_info_describes_complete_and_truncated_frames(tmp_path, capsys):
    data = codec.encode(create_sweep())
    for content, status_text in [(data, "yes"), (data[:-20], "no: the frame is truncated")]:
        (tmp_path / "a.oct").write_bytes(content)
        assert run_command("info a.oct") == 0
        output = capsys.readouterr().out
        for expected_text in (
            status_text,
            "16 x 256",
            "ring:u2@26",
            "beam geometry",
            "exact     ",
            f"{len(content):,}",
        ):
            assert expected_text in output


@pytest.mark.parametrize("separator", [",", ";"])
def test_bench_reports_real_bytes(scan_path, capsys, separator):
    size = len(codec.encode(create_sweep(), fields="x,y,z", keep_order=False))
    rows = f"file,max_error,gpcc_bytes\n{scan_path.parent.name}/scan.pcd,0.02,{2 * size}\n"
    scan_path.with_name("peers.csv").write_text(rows.replace(",", separator))
    assert run_command("bench . --peers peers.csv --json --tables codecs sizes") == 0
    tables = json.loads(capsys.readouterr().out)
    assert tables["sizes"][0]["set / G-PCC"] == pytest.approx(0.5)
    rows = {(row["codec"], row["keeps"]): row for row in tables["codecs"]}
    assert rows["octattention", "x, y, z as a set"]["Mbit/s"] == pytest.approx(size * 8e-5)
    for (name, _), row in rows.items():
        assert (row["error m"] == 0) if name == "zstd" else (0.015 < row["error m"] < 0.02001)


def test_html_report_is_self_contained_and_escapes_names(scan_path, capsys):
    scan_path.rename(name := "<script>a.pcd")
    assert main(["bench", name, "--report", "a.html", "--picture", "a.png"]) == 0
    assert "decode p99" in capsys.readouterr().out
    page = scan_path.with_name("a.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 3
    assert "<script" not in page
    assert "&lt;script&gt;a.pcd" in page
    assert scan_path.with_name("a.png").read_bytes().startswith(b"\x89PNG")


def test_directories_round_trip(tmp_path, capsys):
    for name in ("in [1]/a.PCD", "in [1]/b c/a.ply"):
        (tmp_path / name).parent.mkdir()
        files.write_cloud(tmp_path / name, Cloud(create_sweep("hesai")))
    assert main(["encode", "in [1]", "small"]) == run_command("decode small back") == 0
    for name in ("a.PCD", "b c/a.ply"):
        verify_reconstruction(
            *(
                files.read_cloud(tmp_path / directory / name).points
                for directory in ("in [1]", "back")
            ),
            0.02,
        )
    assert run_command("decode small back") == 1


def test_truncated_frame_decodes_only_with_partial(scan_path, capsys):
    scan_path.with_name("a.oct").write_bytes(
        codec.encode(create_sweep(), lattice="cartesian")[:2000]
    )
    assert (run_command("decode a.oct b.pcd"), run_command("decode a.oct b.pcd --partial")) == (
        1,
        0,
    )
    assert "incomplete, within" in capsys.readouterr().out


def test_unknown_setting_error_suggests_the_closest_name(capsys):
    with pytest.raises(SystemExit):
        run_command("encode a b --max-eror 1")
    assert "nearest option is --max-error" in capsys.readouterr().err
    with pytest.raises(ValueError, match="'keepOrder'; the nearest is 'keep_order'"):
        codec.Encoder(keepOrder=False)


@pytest.mark.parametrize(("byte_order", "type_code"), [("big", ">f8"), ("little", "<f4")])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_binary_ply_data_may_start_with_a_line_feed(tmp_path, byte_order, type_code, line_end):
    xyz = np.frombuffer(b"\n" * 3 * int(type_code[-1]), type_code)
    properties = [
        f"property {'double' if byte_order == 'big' else 'float'} {axis}" for axis in "xyz"
    ]
    lines = [
        "ply",
        f"format binary_{byte_order}_endian 1.0",
        "element vertex 1",
        *properties,
        "end_header",
        "",
    ]
    (tmp_path / "a.ply").write_bytes(line_end.join(lines).encode() + xyz.tobytes())
    assert (
        extract_coordinates(files.read_cloud(tmp_path / "a.ply").points).ravel().tolist()
        == xyz.tolist()
    )


@pytest.mark.parametrize(
    ("model", "lattice", "fused_stages"),
    [
        ("fast_format1", "auto", set()),
        ("fast_format1", "cartesian", set()),
        ("fast", "auto", {"contexts"}),  # format 2 extracts them in the kernel of "network"
        ("fast", "cartesian", {"contexts"}),
    ],
)
def test_profile_measures_every_stage(model, lattice, fused_stages):
    points = create_sweep("ouster" if lattice == "auto" else "hesai")
    encode_times, _ = profile_stages(Cloud(points), {"model": model, "lattice": lattice})
    stage_times = zip([*STAGES, "rest"], encode_times, strict=True)
    assert {stage for stage, seconds in stage_times if seconds <= 0} == fused_stages


def test_gops_are_per_directory_and_a_missing_file_affects_only_its_gop(tmp_path, capsys):
    names = ["a", "a.pcd.b", "c/0", "c/1", "d", "e", "f"]  # the second sorts first as a frame
    sweeps = dict(zip(names, create_stationary_sweeps(len(names), 16, 256), strict=True))
    (tmp_path / "in/c").mkdir(parents=True)
    for name, points in sweeps.items():
        files.write_cloud(tmp_path / f"in/{name}.pcd", Cloud(points))
    source, frame_directory, output_directory = (
        str(tmp_path / name) for name in ("in", "small", "back")
    )
    assert main(["encode", source, frame_directory, "--keyframe-interval", "4"]) == 0
    frames = [tmp_path / f"small/{name}.pcd.oct" for name in names]
    assert find_keyframe_indices(path.read_bytes() for path in frames) == [1, 2, 6]
    assert main(["info", str(frames[4])]) == 0
    name = codec.info(frames[5].read_bytes()).reference
    assert f"name        {name}" in capsys.readouterr().out
    frames[4].unlink()
    assert main(["decode", frame_directory, output_directory]) == 1
    assert f"e.pcd.oct requires reference frame {name}" in capsys.readouterr().err
    for name in set(names) - {"d", "e"}:
        verify_reconstruction(
            sweeps[name], files.read_cloud(tmp_path / f"back/{name}.pcd").points.ravel(), 0.02
        )


def test_bench_reports_inter_gain_and_uses_keyframes_in_other_tables(capsys):
    sweeps = create_stationary_sweeps(3, 16, 256)
    for index, points in enumerate(sweeps):
        files.write_cloud(Path(f"{index}.pcd"), Cloud(points))
    assert run_command("bench . --json --keyframe-interval 10 --tables codecs") == 0
    tables = json.loads(capsys.readouterr().out)
    intra_sizes, inter_sizes = (
        [len(data) for data in map(codec.Encoder(keyframe_interval=interval).encode, sweeps)]
        for interval in (1, 10)
    )
    (row,) = tables["runs"]
    assert row["all saved %"] == pytest.approx(
        100 * (1 - sum(inter_sizes[1:]) / sum(intra_sizes[1:]))
    )
    assert row["in a run"] < 0.8 * row["alone"]
    frame_sizes = [
        entry["bytes a sweep"] for entry in tables["codecs"] if entry["codec"] == "octattention"
    ]
    assert max(frame_sizes) == pytest.approx(np.mean(intra_sizes), rel=0.01)


def test_decode_reports_each_corrupt_frame_of_a_directory_and_continues(capsys):
    frame = codec.encode(create_sweep(beams=2, firings=16))
    Path("frames").mkdir()
    for name, data in {"a": frame[:-5], "b": frame, "c": b"", "d": frame}.items():
        Path(f"frames/{name}.oct").write_bytes(data)
    assert run_command("decode frames clouds") == 1
    assert sorted(path.name for path in Path("clouds").iterdir()) == ["b.pcd", "d.pcd"]
    reported_paths = [line.split(": ")[1] for line in capsys.readouterr().err.splitlines()]
    assert reported_paths == ["frames/a.oct", "frames/c.oct"]
