"""Known faults of other point-cloud compressors that no other test covers."""

import gc
import struct
import subprocess
import sys

import msgpack
import numpy as np
import pytest
from support import create_cloud

from octattention_ros import codec, simulate
from octattention_ros.codec.container import PREAMBLE_SIZE, parse_container, serialise_container

GAUSSIAN_XYZ = np.random.default_rng(0).normal(0, 3, (500, 3))


def test_packed_float_colour_is_lossless():
    colours = np.random.default_rng(0).integers(1 << 32, size=500).astype("u4")
    colours[:3] = 0x000000FF, 0xFF800000, 0xFFC00001  # as floats: denormal, infinite and NaN
    decoded = codec.decode(codec.encode(create_cloud(GAUSSIAN_XYZ, rgb=colours.view("f4"))))
    assert np.array_equal(decoded["rgb"].copy().view("u4"), colours)


def test_non_finite_points_are_exact_and_do_not_affect_others():
    points = GAUSSIAN_XYZ.copy()
    points[[3, 70, 400], [0, 1, 2]] = -np.inf, np.inf, np.nan
    decoded, is_finite = codec.decode(codec.encode(points)), np.isfinite(points).all(axis=1)
    assert decoded[~is_finite].tobytes() == points[~is_finite].tobytes()
    assert np.linalg.norm(decoded[is_finite] - points[is_finite], axis=1).max() <= 0.02


@pytest.mark.parametrize(("keep_order", "count"), [(True, 5), (False, 4)])
def test_duplicate_points_merge_only_without_keep_order(keep_order, count):
    assert (
        len(codec.decode(codec.encode(GAUSSIAN_XYZ[[0, 1, 2, 3, 1]], keep_order=keep_order)))
        == count
    )


@pytest.mark.parametrize("keyframe_interval", [1, 10])
def test_long_stream_leaks_no_objects_without_garbage_collection(keyframe_interval):
    encoder, decoder = codec.Encoder(keyframe_interval=keyframe_interval), codec.Decoder()
    drive, object_counts = simulate.drive("velodyne_flat", 16, 160), []
    gc.disable()
    try:
        for _ in range(3):
            for _ in range(10):
                decoder.decode(encoder.encode(next(drive)))
            modules = (type(instance).__module__ for instance in gc.get_objects())
            object_counts.append(sum(str(name).startswith("octattention_ros") for name in modules))
    finally:
        gc.enable()
    assert object_counts[2] < object_counts[0] + 10


MEMORY_LIMITED_DECODER = """
import pathlib, resource, sys
from octattention_ros import codec
decoder = codec.Decoder(device="cpu")
used_bytes = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 30_000_000,) * 2)
for path in sys.argv[1:]:
    for partial in (False, True):
        try:
            decoder.decode(pathlib.Path(path).read_bytes(), partial)
        except codec.DecodeError as error:
            print(error)
"""


def test_decoder_rejects_oversized_header_within_memory_limit(tmp_path):
    (header, *remaining_sections), _ = parse_container(
        codec.encode(create_cloud(GAUSSIAN_XYZ[:168]), model="fast_format1")
    )
    values, fields = msgpack.unpackb(header.payload), [[f"f{n}", "|u1", n, []] for n in range(2000)]
    invalid_header_values = [
        {2: [3_900_000_000]},
        {2: [2**26]},
        {1: 2**24},
        {2: [1, 168], 3: 2**31},
        {0: fields},
    ]
    for case_index, replacements in enumerate(invalid_header_values):
        payload = msgpack.packb(
            [replacements.get(index, value) for index, value in enumerate(values)]
        )
        (tmp_path / str(case_index)).write_bytes(
            serialise_container(
                [header._replace(payload=payload), *remaining_sections], format_version=1
            )
        )
    command = [sys.executable, "-c", MEMORY_LIMITED_DECODER, *sorted(tmp_path.iterdir())]
    error_messages = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    expected_causes = ["shape must consist of integers in"] * 2 + ["past the limit"] * 8
    for message, cause in zip(error_messages, expected_causes, strict=True):
        assert cause in message


def test_decoder_reports_oversized_section_as_truncation():
    with pytest.raises(codec.DecodeError, match="truncated"):
        codec.decode(b"OCTA\x01" + struct.pack("<BI", 1, 2**32 - 1) + bytes(100))


def test_large_empty_cloud_is_padded_and_decodes():
    points = np.zeros(500_000, [(axis, "f4") for axis in "xyz"])
    data = codec.encode(points)
    assert len(data) == PREAMBLE_SIZE + (500_000 - 2**18) // 256 + 1
    assert codec.decode(data).tobytes() == points.tobytes()
    with pytest.raises(ValueError, match="max_bytes"):
        codec.encode(points, max_bytes=500)
