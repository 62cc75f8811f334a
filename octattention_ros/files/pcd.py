"""The Point Cloud Library's PCD files."""

import math
import struct
from typing import BinaryIO

import msgpack
import numpy as np

from octattention_ros.cloud import Cloud, get_field_layouts, validate_cloud_size
from octattention_ros.files.headers import (
    PADDING_NAME,
    check_unique_names,
    is_writable_name,
    pack_file_columns,
    pack_for_writing,
    parse_count,
    parse_rows,
    split_header,
    split_rows,
    split_words,
)

_VIEWPOINT_KEY = "pcd_viewpoint"
_COMMENTS_KEY = "pcd_comments"
_IDENTITY_VIEWPOINT = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_SIGNATURE = b"# .PCD v0.7 - Point Cloud Data file format"
_KEYWORDS = "VERSION FIELDS COLUMNS SIZE TYPE COUNT WIDTH HEIGHT VIEWPOINT POINTS DATA"
_VALUE_TYPES = {"f4", "f8", *(type_code + size for type_code in "iu" for size in "1248")}
_PAGE_SIZE = 4096

PcdHeader = dict[str, list[str]]


def read_cloud(file: BinaryIO, _name: str) -> Cloud:
    lines, body = split_header(file.read(), "DATA")
    header, comments = _parse_header(lines)
    height, width = _parse_shape(header)
    fields = _parse_fields(header)
    names = [name for name, _ in fields]
    validate_cloud_size((height, width), sum(field_type.itemsize for _, field_type in fields))
    dtype = np.dtype([("", field_type) for _, field_type in fields])
    encoding = " ".join(header["DATA"]).lower()
    if encoding == "ascii":
        rows = split_rows(body.rstrip(b"\0"))
        comments += [row for row in rows if row.startswith(b"#")]
        records = parse_rows([row for row in rows if row[:1] != b"#"], dtype, names)
        _check_point_count(len(records), height * width)
    elif encoding == "binary":
        size = height * width * dtype.itemsize
        if len(body) < size or not _is_padding(body[size:], file.tell(), size, dtype.itemsize):
            _check_byte_count(len(body), dtype.itemsize, height * width)
        records = np.frombuffer(body, dtype, height * width)
    elif encoding == "binary_compressed":
        records = _decompress_records(body, dtype, names, height * width)
    else:
        raise ValueError(f"DATA must be ascii, binary or binary_compressed, got {encoding!r}")
    columns = {name: records[f"f{index}"] for index, name in enumerate(names)}
    columns.pop(PADDING_NAME, None)
    points, metadata = pack_file_columns(columns)
    if comments:
        metadata[_COMMENTS_KEY] = b"\n".join(comments)
    if (viewpoint := _parse_viewpoint(header)) != _IDENTITY_VIEWPOINT:
        metadata[_VIEWPOINT_KEY] = msgpack.packb(viewpoint)
    is_flat = height == 1 or height == width == 0
    return Cloud(points if is_flat else points.reshape(height, width), metadata=metadata)


def _parse_header(lines: list[bytes]) -> tuple[PcdHeader, list[bytes]]:
    """Return the values of each keyword, and all other lines as comments."""
    header: PcdHeader = {}
    comments = []
    for line in lines:
        keyword = line.split()[0].decode(errors="replace").upper().replace("COLUMNS", "FIELDS")
        if keyword in header:
            raise ValueError(f"its header has more than one {keyword} line")
        if keyword in _KEYWORDS.split():
            header[keyword] = split_words(line)[1:]
        elif not line.startswith(b"# .PCD v"):
            comments.append(line if line.startswith(b"#") else b"# " + line)
    if "DATA" not in header:
        raise ValueError(f"its header ends in the invalid line {lines[-1][:80]!r}")
    return header, comments


def _parse_shape(header: PcdHeader) -> tuple[int, int]:
    counts = {
        keyword: parse_count(" ".join(header[keyword]), keyword)
        for keyword in ("POINTS", "WIDTH", "HEIGHT")
        if keyword in header
    }
    if "POINTS" not in counts and "WIDTH" not in counts:
        raise ValueError("its header has neither POINTS nor WIDTH")
    height, width = counts.get("HEIGHT", 1), counts.get("WIDTH", counts.get("POINTS", 0))
    if counts.get("POINTS", height * width) != height * width:
        raise ValueError(
            f"POINTS {counts['POINTS']} is not WIDTH {width} x HEIGHT {height} = {height * width}"
        )
    return height, width


def _parse_fields(header: PcdHeader) -> list[tuple[str, np.dtype]]:
    """Return each field's name and type. Fields with COUNT 0 occupy no bytes and are omitted."""
    names = header.get("FIELDS", [])
    defaults = {"SIZE": "4", "TYPE": "F", "COUNT": "1"}
    entries = [header.get(keyword, [value] * len(names)) for keyword, value in defaults.items()]
    for keyword, values in zip(defaults, entries, strict=True):
        if len(values) != len(names):
            raise ValueError(f"{keyword} has {len(values)} entries, but FIELDS has {len(names)}")
    fields = []
    for name, size, type_code, count_text in zip(names, *entries, strict=True):
        if not (count := parse_count(count_text, f"COUNT of field {name!r}")):
            continue
        if (value_type := type_code.lower() + size) not in _VALUE_TYPES:
            raise ValueError(f"field {name!r} has the unknown TYPE {type_code} with SIZE {size}")
        if count * int(size) >= 2**31:
            raise ValueError(f"field {name!r} has COUNT {count}, which exceeds 2 GiB for a point")
        fields.append((name, np.dtype((f"<{value_type}", (count,) if count > 1 else ()))))
    if all(name == PADDING_NAME for name, _ in fields):
        raise ValueError("its header declares no FIELDS")
    check_unique_names(name for name, _ in fields)
    return fields


def _parse_viewpoint(header: PcdHeader) -> tuple[float, ...]:
    words = header.get("VIEWPOINT", _IDENTITY_VIEWPOINT)
    try:
        viewpoint = tuple(map(float, words))
    except ValueError:
        viewpoint = ()
    if len(viewpoint) != len(_IDENTITY_VIEWPOINT):
        raise ValueError(f"VIEWPOINT must be 7 numbers, got {words}")
    return viewpoint


def _is_padding(surplus: bytes, file_size: int, data_size: int, point_step: int) -> bool:
    """PCL's memory-mapped writers append zeros up to a page size, and editors a line end."""
    is_page_aligned = not (file_size % _PAGE_SIZE and (file_size - data_size) % _PAGE_SIZE)
    return not surplus.strip(b"\0\r\n") and (is_page_aligned or len(surplus) < point_step)


def _check_point_count(actual_count: int, declared_count: int) -> None:
    if actual_count != declared_count:
        raise ValueError(f"it holds {actual_count} points, but declares POINTS {declared_count}")


def _check_byte_count(byte_count: int, point_step: int, declared_count: int) -> None:
    _check_point_count(byte_count // point_step, declared_count)
    if surplus_size := byte_count % point_step:
        raise ValueError(f"it holds {surplus_size} surplus bytes after its {declared_count} points")


def _decompress_records(body: bytes, dtype: np.dtype, names: list[str], count: int) -> np.ndarray:
    from octattention_ros.files.lzf import decompress_lzf

    if not count and not body.strip(b"\0\r\n"):
        return np.empty(0, dtype)
    compressed_size, size = struct.unpack("<II", body[:8].ljust(8, b"\0"))
    if len(body) < (end := 8 + compressed_size):
        raise ValueError(f"it is truncated: it holds {len(body)} of {end} bytes of compressed data")
    if body[end:].strip(b"\0\r\n"):
        raise ValueError(f"it holds {len(body) - end} surplus bytes after its compressed data")
    # PCL omits padding fields from the compressed data, and other writers include them.
    keys = [
        f"f{index}"
        for index, name in enumerate(names)
        if name != PADDING_NAME or size == count * dtype.itemsize
    ]
    _check_byte_count(size, sum(dtype[key].itemsize for key in keys), count)
    data, records, offset = decompress_lzf(body[8:end], size), np.zeros(count, dtype), 0
    for key in keys:  # All values of one field precede those of the next.
        records[key] = np.frombuffer(data.data, dtype[key], count, offset)
        offset += count * dtype[key].itemsize
    return records


def write_cloud(file: BinaryIO, _name: str, cloud: Cloud) -> None:
    points = pack_for_writing(cloud)
    fields = get_field_layouts(points.dtype)
    for name, type_code, _, _ in fields:
        if type_code[1:] not in _VALUE_TYPES or not is_writable_name(name):
            raise ValueError(
                f"a PCD file cannot hold the field {name!r} of type {np.dtype(type_code)}"
            )
    height, width = np.atleast_2d(cloud.points).shape
    viewpoint: tuple[float, ...] = _IDENTITY_VIEWPOINT
    if _VIEWPOINT_KEY in cloud.metadata:
        viewpoint = tuple(map(float, msgpack.unpackb(cloud.metadata[_VIEWPOINT_KEY])))
    header = {
        "VERSION": ["0.7"],
        "FIELDS": [field.name for field in fields],
        "SIZE": [field.type[2:] for field in fields],
        "TYPE": [field.type[1].upper() for field in fields],
        "COUNT": [str(math.prod(field.shape)) for field in fields],
        "WIDTH": [str(width)],
        "HEIGHT": [str(height)],
        "VIEWPOINT": [str(value) for value in viewpoint],
        "POINTS": [str(len(points))],
        "DATA": ["binary"],
    }
    lines = [_SIGNATURE, *cloud.metadata.get(_COMMENTS_KEY, b"").splitlines()]
    lines += [" ".join([keyword, *values]).encode() for keyword, values in header.items()]
    file.writelines([b"\n".join([*lines, b""]), points.view(np.uint8).data])
