"""Baseline codecs behind one interface, each configured for a given error bound."""

import csv
import json
import math
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import DracoPy
import numpy as np
import pureini
import zstandard

from octattention_ros import files
from octattention_ros.cloud import (
    Cloud,
    extract_coordinates,
    extract_valid_xyz,
    get_field_layouts,
    pack_columns,
)
from octattention_ros.settings import AXES

# Scopes: what a codec preserves of a cloud. They are the values of `keeps` in `bench --json`.
UNORDERED_GEOMETRY = "x, y, z as a set"
ORDERED_GEOMETRY = "x, y, z in order"
UNORDERED_FIELDS = "all, as a set"
ALL_FIELDS = "all, in order"

_GPCC_OPTIONS = (
    "--mergeDuplicatedPoints=1",
    "--neighbourAvailBoundaryLog2=8",
    "--intra_pred_max_node_size_log2=6",
    "--maxNumQtBtBeforeOt=4",
    "--planarEnabled=1",
    "--partitionMethod=0",
    "--disableAttributeCoding=1",
)
_DIRECT_CODING_OPTIONS = {
    False: ["--inferredDirectCodingMode=0"],
    True: ["--inferredDirectCodingMode=1", "--planarModeIdcmUse=32"],
}


class CodecKey(NamedTuple):
    """Identifies a row of a codec comparison."""

    name: str
    scope: str


class BaselineCodec(NamedTuple):
    """A codec bound to one cloud. Only `encode` and `decode` are timed."""

    encode: Callable[[], bytes]
    decode: Callable[[bytes], Any]
    extract_xyz: Callable[..., np.ndarray]  # maps the result of `decode` to (n, 3) coordinates


def read_gpcc_sizes(path: Path, value: float, column: str = "max_error") -> dict[str, int]:
    """Return G-PCC's bytes by `set/file`, from the rows of CSV `path` with `value` in `column`."""
    data, required_columns = path.read_bytes(), ("file", column, "gpcc_bytes")
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    header_index = next(
        (index for index, line in enumerate(lines) if "gpcc_bytes" in line.lower()), 0
    )
    separator = max(",;\t|", key="".join(lines[header_index : header_index + 1]).count)
    rows = csv.reader(lines[header_index:], delimiter=separator, skipinitialspace=True)
    header = [name.strip().lower() for name in next(rows, [])]
    if not set(required_columns).issubset(header):
        raise ValueError(f"{path} must have the columns {', '.join(required_columns)}")
    sizes: dict[str, int] = {}
    for row in (row for row in rows if "".join(row).strip()):
        try:
            file_name, row_value, size = (
                row[header.index(name)].strip() for name in required_columns
            )
            if float(row_value.replace(",", ".")) == value:
                sizes[file_name] = int(size)
        except (IndexError, ValueError) as error:
            raise ValueError(
                f"{path}: each row must have a file, a numeric {column} and an integer gpcc_bytes,"
                f" got {row}"
            ) from error
    return sizes


def _compute_grid_step(max_error: float) -> float:
    """Return the edge of the cubic cell whose half diagonal is `max_error`."""
    return 2 * max_error / math.sqrt(3)


def create_draco_codec(cloud: Cloud, max_error: float) -> BaselineCodec:
    """Bind Draco, at compression level 7 and `max_error` metres, to the valid points of `cloud`."""
    points = extract_valid_xyz(cloud.points)
    step, origin = _compute_grid_step(max_error), points.min(axis=0)
    step_count = np.ptp(points, axis=0).max() / step if step else math.inf
    bit_depth = math.ceil(min(math.log2(step_count + 2), 30))
    encode = partial(
        DracoPy.encode,
        (points - origin).astype(np.float32),
        quantization_bits=bit_depth,
        quantization_range=step * (2**bit_depth - 1) if bit_depth < 30 else -1,
        quantization_origin=[0, 0, 0],
        compression_level=7,
    )
    return BaselineCodec(encode, DracoPy.decode, lambda decoded: decoded.points + origin)


def create_cloudini_codec(cloud: Cloud, max_error: float) -> BaselineCodec:
    """Bind Cloudini to `cloud`, with x, y, z at `max_error` metres and other fields lossless."""
    points = cloud.pack_points()
    fields = [
        pureini.PointField(
            name,
            offset + index * np.dtype(dtype).itemsize,
            pureini.FieldType[np.dtype(dtype).name.upper().replace("BOOL", "UINT8")],
            _compute_grid_step(max_error) if name in AXES and max_error else None,
        )
        for name, dtype, offset, shape in get_field_layouts(points.dtype)
        for index in range(math.prod(shape))
    ]
    layout = pureini.EncodingInfo(fields, len(points), 1, points.dtype.itemsize)
    return BaselineCodec(
        partial(pureini.PointcloudEncoder(layout).encode, points.tobytes()),
        pureini.PointcloudDecoder().decode,
        lambda decoded: extract_valid_xyz(np.frombuffer(decoded[0], points.dtype)),
    )


def create_zstd_codec(cloud: Cloud, _max_error: float) -> BaselineCodec:
    """Bind lossless zstd to `cloud`, at the default compression level, which bags use."""
    points = cloud.pack_points()
    return BaselineCodec(
        partial(zstandard.compress, points.tobytes()),
        zstandard.decompress,
        lambda decoded: extract_valid_xyz(np.frombuffer(decoded, points.dtype)),
    )


def create_gpcc_codec(cloud: Cloud, max_error: float) -> BaselineCodec:
    """Bind G-PCC, without direct coding, to the valid points of `cloud` at `max_error` metres."""
    return create_gpcc_grid_codec(
        extract_valid_xyz(cloud.points), _compute_grid_step(max_error), direct_coding=False
    )


def create_gpcc_grid_codec(xyz: np.ndarray, step: float, direct_coding: bool) -> BaselineCodec:
    """Bind TMC13 in octree mode to (n, 3) `xyz`, quantised to multiples of `step`.

    Its times include process start-up and file I/O.
    """
    cells, options = np.rint(xyz / step), (*_GPCC_OPTIONS, *_DIRECT_CODING_OPTIONS[direct_coding])
    min_cell = cells.min(axis=0)
    source = Cloud(
        pack_columns(dict(zip(AXES, (cells - min_cell).T.astype(np.float32), strict=True)))
    )

    def encode() -> bytes:
        with tempfile.TemporaryDirectory() as directory:
            files.write_cloud(Path(directory, "a.ply"), source)
            _run_tmc3(directory, "--mode=0", "--uncompressedDataPath=a.ply", *options)
            return Path(directory, "a.bin").read_bytes()

    def decode(data: bytes) -> Cloud:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "a.bin").write_bytes(data)
            _run_tmc3(directory, "--mode=1", "--reconstructedDataPath=a.ply", "--outputBinaryPly=1")
            return files.read_cloud(Path(directory, "a.ply"))

    return BaselineCodec(
        encode, decode, lambda decoded: (extract_coordinates(decoded.points).T + min_cell) * step
    )


def _run_tmc3(directory: str, *options: str) -> None:
    """Run `tmc3` in `directory` on the bitstream file a.bin."""
    command = ["tmc3", "--compressedStreamPath=a.bin", *options]
    process = subprocess.run(command, cwd=directory, capture_output=True)
    if process.returncode:
        output = (process.stdout + process.stderr)[-300:]
        raise ValueError(f"tmc3 failed with exit status {process.returncode}: {output!r}")


def list_baselines(max_error: float) -> dict[CodecKey, Callable[[Cloud, float], BaselineCodec]]:
    """Return the baselines' factories. G-PCC requires `tmc3` on PATH and a nonzero `max_error`."""
    factories: dict[CodecKey, Callable[[Cloud, float], BaselineCodec]] = {
        CodecKey("Cloudini", ALL_FIELDS): create_cloudini_codec,
        CodecKey("zstd", ALL_FIELDS): create_zstd_codec,
        CodecKey("Draco", UNORDERED_GEOMETRY): create_draco_codec,
    }
    if max_error and shutil.which("tmc3"):
        factories[CodecKey("G-PCC", UNORDERED_GEOMETRY)] = create_gpcc_codec
    return factories
