"""The header and the element records of PLY files, in text and in both byte orders."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from octattention_ros.files.headers import (
    parse_count,
    parse_rows,
    parse_value,
    split_rows,
    split_words,
)

STANDARD_TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
TYPE_NAMES = {**STANDARD_TYPE_NAMES, "i8": "int64", "u8": "uint64", "f2": "float16"}
_TYPE_CODES = {
    name: code for code, alias in TYPE_NAMES.items() for name in (alias, np.dtype(code).name)
}
_BYTE_ORDERS = {"ascii": "<", "binary_little_endian": "<", "binary_big_endian": ">"}


class PlyProperty(NamedTuple):
    name: str
    value_type: np.dtype
    length_type: np.dtype | None  # None unless it is a list


class PlyElement(NamedTuple):
    name: str
    record_count: int
    properties: list[PlyProperty]
    lines: list[bytes]

    @property
    def declaration(self) -> bytes:
        return b"\n".join(self.lines)


def parse_ply_header(lines: list[bytes]) -> tuple[str, list[bytes], list[PlyElement]]:
    """Return the encoding, the comment lines and the elements."""
    if lines[0].lower() != b"ply":
        raise ValueError(f"its first line must be 'ply', got {lines[0][:80]!r}")
    encoding, comments = "", []
    elements: list[PlyElement] = []
    for line in lines[1:-1]:
        if line.lower().startswith((b"comment", b"obj_info")):
            comments.append(line)
            continue
        keyword, *words = split_words(line)
        match keyword.lower(), words:
            case "format", [name, *_] if name.lower() in _BYTE_ORDERS:
                encoding = name.lower()
            case "element", [name, count]:
                row_count = parse_count(count, f"the count of element {name!r}")
                elements.append(PlyElement(name, row_count, [], [line]))
            case "property", [_, _, *_] if elements and encoding:
                elements[-1].properties.append(_parse_property(words, _BYTE_ORDERS[encoding]))
                elements[-1].lines.append(line)
            case _:
                raise ValueError(f"its header has the invalid line {line[:200].decode()!r}")
    if not encoding:
        raise ValueError("its header has no format line")
    return encoding, comments, elements


def _parse_property(words: list[str], byte_order: str) -> PlyProperty:
    is_list = words[0].lower() == "list"
    if len(words) != (4 if is_list else 2):
        raise ValueError(f"its header has the invalid line {' '.join(['property', *words])!r}")
    *type_names, name = words[is_list:]
    for type_name in type_names:
        if type_name.lower() not in _TYPE_CODES:
            raise ValueError(f"property {name!r} has the unknown type {type_name!r}")
    types = [np.dtype(byte_order + _TYPE_CODES[type_name.lower()]) for type_name in type_names]
    if is_list and types[0].kind == "f":
        raise ValueError(f"list property {name!r} has the non-integer length type {types[0]}")
    return PlyProperty(name, types[-1], types[0] if is_list else None)


class ElementReader:
    """Reads the body element by element. `_offset` counts rows of text, or bytes."""

    def __init__(self, body: bytes, encoding: str, elements: list[PlyElement]) -> None:
        self._body, self._offset = body, 0
        self._rows = split_rows(body) if encoding == "ascii" else None
        self._row_counts = {
            entry.name: entry.record_count for entry in elements if entry.properties
        }

    def read_columns(self, element: PlyElement) -> list[np.ndarray]:
        """Return one array for each property. Each list must have one length in all records."""
        if not element.properties:
            return []
        start = self._offset
        self._check_row_count(element)
        lengths = [0] * len(element.properties)
        if element.record_count and any(
            entry.length_type is not None for entry in element.properties
        ):
            lengths = [len(values) for values in self._read_record(element)]
        fields: list[tuple[str, np.dtype]] = []
        names: list[str] = []
        for index, (entry, length) in enumerate(zip(element.properties, lengths, strict=True)):
            if entry.length_type is None:
                fields.append((f"value{index}", entry.value_type))
            else:
                fields.append((f"length{index}", entry.length_type))
                fields.append((f"value{index}", np.dtype((entry.value_type, (length,)))))
            names += [entry.name] * (len(fields) - len(names))
        dtype = np.dtype(fields)
        if self._rows is not None:
            self._offset = start + element.record_count
            records = parse_rows(self._rows[start : self._offset], dtype, names)
            actual_count = len(records)
        else:
            self._offset = start + element.record_count * dtype.itemsize
            actual_count = (len(self._body) - start) // dtype.itemsize
            records = np.frombuffer(
                self._body, dtype, min(actual_count, element.record_count), start
            )
        for index, entry in enumerate(element.properties):
            if entry.length_type is not None and any(records[f"length{index}"] != lengths[index]):
                raise ValueError(f"the list property {entry.name!r} varies in length")
        if actual_count < element.record_count or not any(self._get_other_counts(element)):
            _check_vertex_count(actual_count, element.record_count)
        return [records[f"value{index}"] for index in range(len(element.properties))]

    def read_bytes(self, element: PlyElement) -> bytes:
        """Return the records in the binary little-endian encoding."""
        output = bytearray()
        for _ in range(element.record_count):
            for entry, values in zip(element.properties, self._read_record(element), strict=True):
                if entry.length_type is not None:
                    output += len(values).to_bytes(entry.length_type.itemsize, "little")
                output += values.astype(entry.value_type.newbyteorder("<")).tobytes()
        return bytes(output)

    def check_end(self) -> None:
        if self._rows is None and self._body[self._offset :].strip(b"\r\n"):
            surplus_size = len(self._body) - self._offset
            raise ValueError(f"it holds {surplus_size} surplus bytes after its last element")

    def _get_other_counts(self, element: PlyElement) -> list[int]:
        return [count for name, count in self._row_counts.items() if name != element.name]

    def _check_row_count(self, element: PlyElement) -> None:
        if self._rows is not None:
            row_count = len(self._rows) - sum(self._get_other_counts(element))
            _check_vertex_count(max(row_count, 0), element.record_count)

    def _read_record(self, element: PlyElement) -> list[np.ndarray]:
        words = None
        if self._rows is not None:
            words = iter(b"".join(self._rows[self._offset : self._offset + 1]).split())
            self._offset += 1
        record = []
        for entry in element.properties:
            label, length = f"element {element.name!r}, property {entry.name!r}", 1
            if entry.length_type is not None:
                length = int(self._read_values(words, entry.length_type, 1, label)[0])
            record.append(self._read_values(words, entry.value_type, length, label))
        if words is not None and next(words, None):
            raise ValueError(f"data row {self._offset} has more values than {element.name!r} has")
        return record

    def _read_values(
        self, words: Iterator[bytes] | None, value_type: np.dtype, count: int, label: str
    ) -> np.ndarray:
        size = count * value_type.itemsize
        if words is None:
            data = self._body[self._offset : self._offset + size]
            self._offset += size
        else:
            selected = [word for _, word in zip(range(count), words, strict=False)]
            data = b"".join(parse_value(word, value_type, label) for word in selected)
        if len(data) != size:
            raise ValueError(f"{label}: the data ends before its {count} value(s)")
        return np.frombuffer(data, value_type)


def _check_vertex_count(actual_count: int, declared_count: int) -> None:
    if actual_count != declared_count:
        raise ValueError(f"it holds {actual_count} vertices, but declares {declared_count}")
