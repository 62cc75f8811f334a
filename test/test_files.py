"""Cloud files as other programs write them: all content is kept, or the error names the cause."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from support import create_sweep

from octattention_ros import files
from octattention_ros.cli import main
from octattention_ros.cloud import Cloud, extract_coordinates, pack_columns

US_FOOT = 1200 / 3937
XYZ = np.float32([[1, 2, 3], [4, 5, 6]])
PLY_AXES = "element vertex 2\nproperty float x\nproperty float y\nproperty float z\n"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def transcode_file(name, *options):
    assert main(["encode", name, "frame.oct", *options]) == 0
    assert main(["decode", "frame.oct", f"decoded_{name}"]) == 0
    return Path(f"decoded_{name}")


def read_content(name, content):
    Path(name).write_bytes(content)
    return files.read_cloud(Path(name))


def rewrite_content(name, content):
    files.write_cloud(Path(f"copy_{name}"), read_content(name, content))
    return Path(f"copy_{name}").read_bytes()


def create_pcd(body, fields="x y z", count=2, encoding="binary", layout=""):
    header = f"FIELDS {fields}\n{layout}WIDTH {count}\nHEIGHT 1\nPOINTS {count}\nDATA {encoding}\n"
    return header.encode() + body


def create_ply(body, elements=PLY_AXES, encoding="binary_little_endian"):
    return f"ply\nformat {encoding} 1.0\n{elements}end_header\n".encode() + body


def create_las(origin=(0, 0, 0), extent=(50, 50, 50), scales=(0.01,) * 3, **header):
    las = laspy.create(**{"point_format": 1, **header})
    las.header.scales, las.header.offsets = np.array(scales), np.array(origin, float)
    las.xyz = np.random.default_rng(0).uniform(0, 1, (300, 3)) * extent + origin
    return las


def get_las_bytes(las, name="source.las"):
    las.write(name)
    return bytearray(Path(name).read_bytes())


def create_crs_record(crs):
    if isinstance(crs, str):
        return laspy.VLR("LASF_Projection", 2112, "", pyproj.CRS(crs).to_wkt("WKT1_GDAL").encode())
    entries = [(1, 1, 0, len(crs)), *((key, 0, 1, value) for key, value in crs.items())]
    return laspy.VLR("LASF_Projection", 34735, "", np.array(entries, "<u2").tobytes())


@pytest.mark.parametrize("crs", ["EPSG:4326", {1024: 2, 2048: 4269}, {2054: 9102}, {}])
def test_bound_is_in_metres_for_degrees(capsys, crs):
    las = create_las((11, 50, 0), (0.01, 0.01, 30), (1e-7, 1e-7, 0.001))
    las.vlrs.append(create_crs_record(crs))
    las.write("a.laz")
    source, decoded = laspy.read("a.laz").xyz, laspy.read(transcode_file("a.laz")).xyz
    distances = pyproj.Geod(ellps="WGS84").inv(*source.T[:2], *decoded.T[:2])[2]
    assert 0.01 < np.hypot(distances, source[:, 2] - decoded[:, 2]).max() <= 0.02
    assert "within 0.02 m" in capsys.readouterr().out
    assert main(["decode", "frame.oct", "a.pcd"]) == 0
    assert (
        pytest.approx(decoded, abs=1e-6)
        == extract_coordinates(files.read_cloud(Path("a.pcd")).points).T
    )


@pytest.mark.parametrize(
    ("crs", "metres_per_unit"),
    [
        ("EPSG:2263+5703", (US_FOOT, US_FOOT, 1)),
        ("EPSG:26918+6360", (1, 1, US_FOOT)),
        ({1024: 1, 3072: 2263, 4096: 5703, 4099: 9003}, (US_FOOT,) * 3),
        ({1024: 1, 3072: 32767, 3076: 9036, 4099: 9001}, (1000, 1000, 1)),
    ],
)
def test_bound_is_in_metres_for_linear_units(crs, metres_per_unit):
    las = create_las()
    las.vlrs.append(create_crs_record(crs))
    las.write("a.las")
    assert (
        pytest.approx(las.xyz * metres_per_unit)
        == extract_coordinates(files.read_cloud(Path("a.las")).points).T
    )
    errors = (laspy.read(transcode_file("a.las")).xyz - las.xyz) * metres_per_unit
    assert np.linalg.norm(errors, axis=1).max() <= 0.02


@pytest.mark.parametrize("width", [45e3, 2e7])
@pytest.mark.parametrize("max_error", [0, 0.001, 0.02])
def test_wide_laz_decodes_to_laz_within_the_bound(width, max_error):
    las = create_las(extent=(width, 900, 50))
    las.write("a.laz")
    decoded = laspy.read(transcode_file("a.laz", f"--max-error={max_error}"))
    assert np.linalg.norm(decoded.xyz - las.xyz, axis=1).max() <= max_error


def test_frame_without_grid_metadata_keeps_source_units():
    las = create_las((11, 50, 0), (0.01, 0.01, 30), (1e-7, 1e-7, 0.001))
    las.vlrs.append(create_crs_record("EPSG:4326"))
    expected, las.points = las.xyz, las.points[:0]
    metadata = {"las_header": bytes(get_las_bytes(las))}
    points = pack_columns(dict(zip("xyz", expected.T, strict=True)))
    files.write_cloud(Path("a.laz"), Cloud(points, metadata=metadata))
    assert np.array_equal(laspy.read("a.laz").xyz, expected)


def test_las_1_0_is_rewritten_byte_for_byte():
    content = get_las_bytes(create_las(file_version="1.1"))
    content[25], content[26:31] = 0, b"M\xfcller"[:5]
    assert rewrite_content("a.las", content) == content


def test_waveform_record_survives_compression():
    content = get_las_bytes(create_las(point_format=4, file_version="1.3"))
    struct.pack_into("<Q", content, 227, len(content))
    content += struct.pack("<H16sHQ32s", 0, b"LASF_Spec", 65535, 200, b"") + bytes(range(200))
    files.write_cloud(Path("a.laz"), read_content("a.las", content))
    files.write_cloud(Path("b.las"), files.read_cloud(Path("a.laz")))
    assert Path("b.las").read_bytes() == content


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_bytes_after_the_points_are_kept(name):
    files.write_cloud(
        Path("b.las"), read_content(name, get_las_bytes(create_las(), name) + b"notes")
    )
    assert Path("b.las").read_bytes() == get_las_bytes(create_las()) + b"notes"


@pytest.mark.parametrize("has_evlr", [False, True])
def test_laz_with_a_record_of_trailing_bytes_round_trips_through_las(has_evlr):
    las, trailing_bytes = create_las(point_format=6), bytes(range(1, 100))
    content = get_las_bytes(las, "a.laz") + trailing_bytes
    if has_evlr:
        struct.pack_into("<QI", content, 235, len(content), 1)
        content += struct.pack("<H16sHQ32s", 0, b"survey", 1, 5, b"") + b"notes"
    Path("a.laz").write_bytes(content)
    decoded_laz = transcode_file("a.laz", "--max-error=0").read_bytes()
    assert decoded_laz.endswith(content[content.index(trailing_bytes) :])
    assert main(["decode", "frame.oct", "b.las"]) == 0
    Path("frame.oct").unlink()
    decoded_las = transcode_file("b.las", "--max-error=0").read_bytes()
    assert decoded_las == Path("b.las").read_bytes()
    assert trailing_bytes in decoded_las
    decoded = laspy.read("b.las")
    assert np.array_equal(decoded.xyz, las.xyz)
    assert [record.record_data for record in decoded.evlrs] == [b"notes"] * has_evlr


def test_copc_index_is_removed_and_other_records_are_kept():
    las = create_las(point_format=6)
    las.vlrs.append(laspy.VLR("COPC", 1, "", bytes(160)))
    records = [laspy.VLR("COPC", 1000, "", bytes(32)), laspy.VLR("survey", 1, "", b"notes")]
    las.evlrs = laspy.vlrs.vlrlist.VLRList(records)
    rewrite_content("a.laz", get_las_bytes(las, "source.laz").replace(b"COPC", b"copc"))
    copy = laspy.read("copy_a.laz")
    assert [record.record_data for record in [*copy.vlrs, *copy.evlrs]] == [b"notes"]
    assert np.array_equal(copy.xyz, las.xyz)


def test_scaled_extra_dimensions_are_exact():
    las = create_las()
    for name, type_code in (("amplitude", "i2"), ("time", "u8")):
        las.add_extra_dim(laspy.ExtraBytesParams(name, type_code, scales=[0.01], offsets=[5.0]))
    las.points.array["amplitude"] = np.arange(300)
    las.points.array["time"] = 2**60 + np.arange(300)
    content = get_las_bytes(las)
    assert rewrite_content("a.las", content) == content
    assert files.read_cloud(Path("a.las")).points["amplitude"][100] == 6


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize(("point_format", "count_offset"), [(1, 107), (6, 247)])
@pytest.mark.parametrize("count", [0, 290, 400])
def test_wrong_las_point_count_is_rejected(name, point_format, count_offset, count):
    content = get_las_bytes(create_las(point_format=point_format), name)
    struct.pack_into("<I", content, count_offset, count)
    with pytest.raises(ValueError, match=rf"{name}: .*\b{count}\b"):
        read_content(name, content)


@pytest.mark.parametrize("fields", ["x y z Roughness_(0.05) gps-time", "X Y Z höhe a#b"])
def test_pcd_field_names_and_comments_are_kept(fields):
    Path("a.pcd").write_bytes(b"# site 7\n" + create_pcd(np.ones(10, "<f4").tobytes(), fields))
    lines = transcode_file("a.pcd").read_bytes().splitlines()
    assert {f"FIELDS {fields}".encode(), b"# site 7"} <= set(lines)


PADDED_LAYOUT = "SIZE 4 1 4 4 1\nTYPE F U F F U\nCOUNT 1 0 1 1 4\n"
PADDED_ROWS = np.pad(XYZ, [(0, 0), (0, 1)]).tobytes()
LZF_BODY = struct.pack("<II", 25, 24) + b"\x17" + XYZ.T.tobytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pcd", create_pcd(PADDED_ROWS, "x _ y z _", layout=PADDED_LAYOUT)),
        ("a.pcd", create_pcd(LZF_BODY, "x _ y z _", 2, "binary_compressed", PADDED_LAYOUT)),
        ("a.pcd", create_pcd(b"").ljust(4096 + 24, b"\0").replace(bytes(24), XYZ.tobytes(), 1)),
        ("a.pcd", create_pcd(b"1,2,3\n4, 5, 6\n", encoding="ascii")),
        ("a.ply", create_ply(PADDED_ROWS, PLY_AXES + "property list uint uchar _\n")),
        (
            "a.ply",
            create_ply(b"1 2 3 1 0\n4 5 6 1 0", PLY_AXES + "property list uint uchar _\n", "ascii"),
        ),
    ],
)
def test_padding_is_skipped(name, content):
    points = read_content(name, content).points
    assert (points.dtype.names, points.tobytes()) == (("x", "y", "z"), XYZ.tobytes())


def test_lzf_back_reference_overlaps_its_output():
    body = struct.pack("<II", 8, 24) + b"\x03" + struct.pack("<f", 7) + b"\xe0\x0b\x03"
    cloud = read_content("a.pcd", create_pcd(body, encoding="binary_compressed"))
    assert cloud.points.tolist() == [(7, 7, 7)] * 2


def test_ply_lists_comments_and_other_elements_are_kept():
    elements = (
        f"comment site 7\n{PLY_AXES}property list uint short normal\nproperty int64 time\n"
        "element range_grid 2\nproperty list uchar int vertex_indices\n"
    )
    Path("a.ply").write_bytes(
        create_ply(b"1 2 3 2 7 8 9\n4 5 6 2 1 2 3\n0\n1 1", elements, "ascii")
    )
    body = struct.pack("<3fI2hq3fI2hqBBi", 1, 2, 3, 2, 7, 8, 9, 4, 5, 6, 2, 1, 2, 3, 0, 1, 1)
    assert transcode_file("a.ply", "--max-error=0").read_bytes() == create_ply(body, elements)
    assert main(["encode", "a.ply", "unordered.oct", "--no-keep-order"]) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pcd", create_pcd(b"1 2 3\n", count=0, encoding="ascii"), "1 points.*POINTS 0"),
        ("a.pcd", create_pcd(XYZ.tobytes(), count=0), "2 points.*POINTS 0"),
        ("a.pcd", create_pcd(XYZ.tobytes(), count=1), "2 points.*POINTS 1"),
        ("a.pcd", create_pcd(bytes(24), count=1), "2 points.*POINTS 1"),
        ("a.pcd", create_pcd(LZF_BODY, count=1, encoding="binary_compressed"), "2 points"),
        ("a.pcd", create_pcd(b"", "x y z y"), "'y' occurs 2 times"),
        ("a.pcd", create_pcd(b"1 2 3\n4 a 6", encoding="ascii"), "row 2, field 'y': 'a'"),
        ("a.ply", create_ply(b"", PLY_AXES + "element tristrips 1\n"), "'tristrips'"),
        ("a.ply", create_ply(XYZ.tobytes() * 2, PLY_AXES + "element face 0\n"), "4 vertices"),
        ("a.ply", create_ply(XYZ.tobytes() + b"abc"), "3 surplus bytes"),
        (
            "a.ply",
            create_ply(bytes(25) + b"\1a", PLY_AXES + "property list uchar uchar views\n"),
            "'views' varies in length",
        ),
    ],
)
def test_content_that_would_be_lost_is_rejected(name, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(name, content)


def create_columns(column_count):
    points = create_sweep("velodyne_flat")[:2400]
    columns = [points[name] for name in ("x", "y", "z", "intensity", "ring", "time")]
    return np.stack([*columns, points["ring"] % 2, points["ring"] * 9][:column_count], axis=1)


@pytest.mark.parametrize(
    ("column_count", "type_code"),
    [(3, "f4"), (5, "f4"), (6, "f4"), (7, "f4"), (8, "f4"), (4, "f8")],
)
def test_other_bin_layout_is_detected_and_can_be_given(capsys, column_count, type_code):
    expected = create_columns(column_count).astype(type_code)
    expected.tofile("a.bin")
    assert main(["encode", "a.bin", "frame.oct"]) == 1
    assert "--bin-layout" in capsys.readouterr().err
    layout = ",".join(f"{name}:{type_code}" for name in "xyzabcde"[:column_count])
    decoded = np.fromfile(transcode_file("a.bin", "--bin-layout", layout), type_code)
    decoded = decoded.reshape(expected.shape)
    assert np.array_equal(decoded[:, 3:], expected[:, 3:])
    assert np.linalg.norm(decoded - expected, axis=1).max() <= 0.02


@pytest.mark.parametrize("point_count", [0, 1, 3, 15, 60, 2400])
@pytest.mark.parametrize(("name", "column_count"), [("a.bin", 4), ("a.pcd.bin", 5)])
def test_default_bin_layout_is_accepted(name, column_count, point_count):
    content = create_columns(column_count)[:point_count].astype("<f4").tobytes()
    assert read_content(name, content).points.tobytes() == content


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    for name in ("input", "other"):
        Path(name).mkdir()
    Path("other/a.pcd").write_bytes(create_pcd(XYZ.tobytes()))
    Path("input/link").symlink_to(tmp_path / "other")
    Path("other/cycle").symlink_to(tmp_path / "input")
    assert main(["encode", "input", "output"]) == 0
    assert list(Path("output").rglob("*.oct")) == [Path("output/link/a.pcd.oct")]
    assert files.find_cloud_files(Path("input")) == [[Path("input/link/a.pcd")]]


def test_out_of_memory_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(files, "read_cloud", lambda *_: np.empty(2**60, np.uint8))
    Path("a.pcd").touch()
    assert main(["encode", "a.pcd", "a.oct"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line


def test_closed_pipe_prints_nothing():
    frame = min(Path(__file__).with_name("golden").glob("*.oct"))
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as pipe:
        command = [sys.executable, "-m", "octattention_ros.cli", "info", frame]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (141, b"")
