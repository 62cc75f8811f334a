"""Header and text row parsing for PCD and PLY, for any line ending and Unicode encoding."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from octattention_ros.cloud import Cloud, get_field_names, pack_columns
from octattention_ros.settings import AXES

_AXIS_NAMES_KEY = "axis_names"
PADDING_NAME = "_"  # PCL's name for the bytes between fields


def split_header(data: bytes, last_keyword: str) -> tuple[list[bytes], bytes]:
    """Return the nonblank lines through the one that starts with `last_keyword`, and the body."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # the body is then text too
        data = data.decode(json.detect_encoding(data), errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    pattern = rb"(\r?\n|\r)[ \t]*%b\b[^\r\n]*" % last_keyword.encode()
    if not (match := re.search(pattern, data, re.IGNORECASE)):
        raise ValueError(f"it has no header that ends in a line with {last_keyword}")
    # After a lone CR, an LF is the first byte of binary data.
    end = match.end() + 1 + (match[1] != b"\r" and data.startswith(b"\r\n", match.end()))
    return split_rows(data[: match.end()]), data[end:]


def split_rows(text: bytes) -> list[bytes]:
    return [row for row in map(bytes.strip, text.splitlines()) if row]


def split_words(line: bytes) -> list[str]:
    try:
        return [word.decode() for word in line.split()]
    except UnicodeDecodeError as error:
        raise ValueError(f"the header line {line[:200]!r} is not UTF-8") from error


def parse_count(word: str, label: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}", word):
        raise ValueError(f"{label} must be an integer of 0 or more, got {word!r}")
    return int(word)


def check_unique_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1 and name != PADDING_NAME:
            raise ValueError(f"the field name {name!r} occurs {count} times")


def pack_file_columns(columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, bytes]]:
    """Return the points and their metadata. X, Y and Z, as PDAL writes them, become x, y and z."""
    axis_names = {
        axis.upper(): axis for axis in AXES if axis not in columns and axis.upper() in columns
    }
    points = pack_columns({axis_names.get(name, name): values for name, values in columns.items()})
    return points, {_AXIS_NAMES_KEY: "".join(axis_names).encode()} if axis_names else {}


def pack_for_writing(cloud: Cloud) -> np.ndarray:
    """Return the packed points, with the axis names of the source file."""
    points = cloud.pack_points()
    axis_names = {name.lower(): name for name in cloud.metadata.get(_AXIS_NAMES_KEY, b"").decode()}
    points.dtype.names = tuple(axis_names.get(name, name) for name in get_field_names(points.dtype))
    return points


def is_writable_name(name: str) -> bool:
    return name != PADDING_NAME and name.encode().split() == [name.encode()]


def parse_rows(rows: Sequence[bytes], dtype: np.dtype, names: Sequence[str]) -> np.ndarray:
    """Parse one record of `dtype` from each row. `names` labels its fields in error messages."""
    if not rows:
        return np.empty(0, dtype)
    try:
        return np.loadtxt(rows, dtype, comments=None, ndmin=1)
    except (ValueError, OverflowError):
        pass  # Parse each value, to accept 255.0 as an integer or to name the invalid value.
    types = [dtype[index] for index in range(len(names))]
    columns = [
        (name, field_type.base)
        for name, field_type in zip(names, types, strict=True)
        for _ in range(field_type.itemsize // field_type.base.itemsize)
    ]
    records = bytearray()
    for row_number, row in enumerate(rows, 1):
        words = row.partition(b"#")[0].split()
        for separator in (b",", b";"):
            if row.count(separator) == len(columns) - 1:
                words = [word.strip() for word in row.split(separator)]
        if len(words) != len(columns):
            raise ValueError(
                f"data row {row_number} has {len(words)} values, but the header declares"
                f" {len(columns)}: {row[:80].decode(errors='replace')!r}"
            )
        for word, (name, value_type) in zip(words, columns, strict=True):
            records += parse_value(word, value_type, f"data row {row_number}, field {name!r}")
    return np.frombuffer(records, dtype)


def parse_value(word: bytes, value_type: np.dtype, label: str) -> bytes:
    try:
        if value_type.kind == "f":
            return np.array(float(word), value_type).tobytes()
        value = int(re.sub(rb"\.0*$", b"", word))
        return value.to_bytes(value_type.itemsize, "little", signed=value_type.kind == "i")
    except (ValueError, OverflowError) as error:
        text = word[:80].decode(errors="replace")
        raise ValueError(f"{label}: {text!r} is not a valid {value_type.name}") from error
