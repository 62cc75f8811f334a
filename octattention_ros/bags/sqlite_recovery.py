"""Reads rows from the leaf pages of a corrupt SQLite file, without its schema or B-tree links.

The page, cell and record layouts are those of https://www.sqlite.org/fileformat2.html.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from octattention_ros.bags.scanning import get_file_size, read_byte_range

Row = tuple[Any, ...]  # the column values of a table row, as sqlite3 returns them

_TABLE_LEAF_PAGE = 13
_PAGE_SIZES = {1: 65536} | {1 << bits: 1 << bits for bits in range(9, 16)}  # by header value
_DEFAULT_PAGE_SIZE = 4096
_INTEGER_SIZES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, 8: 0, 9: 0}  # by serial type
_FIRST_BLOB_TYPE = 12
_PARSE_ERRORS = IndexError, KeyError, ValueError, struct.error


def decode_text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the value and the offset that follows it."""
    value = 0
    for index in range(offset, offset + 8):
        value = value << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    return value << 8 | data[offset + 8], offset + 9


def _read_serial_types(data: bytes, start: int) -> tuple[list[int], int]:
    """Return the serial types after the INTEGER PRIMARY KEY column, and the header size."""
    header_size, offset = _read_varint(data, start)
    if data[offset]:
        raise ValueError("the first column is not an INTEGER PRIMARY KEY")
    serial_types, offset = [], offset + 1
    while offset < start + header_size:
        serial_type, offset = _read_varint(data, offset)
        serial_types.append(serial_type)
    return serial_types, header_size


def _get_column_type(serial_type: int) -> type:
    return int if serial_type < _FIRST_BLOB_TYPE else str if serial_type % 2 else bytes


def _read_payload(file: BinaryIO, page: bytes, start: int, size: int) -> bytes:
    """Join the part of a payload that is in `page` with its overflow pages."""
    page_size = len(page)
    max_local_size, min_local_size = page_size - 35, (page_size - 12) * 32 // 255 - 23
    if size <= max_local_size:
        return page[start : start + size]
    local_size = min_local_size + (size - min_local_size) % (page_size - 4)
    end = start + (local_size if local_size <= max_local_size else min_local_size)
    payload, (page_number,) = bytearray(page[start:end]), struct.unpack_from(">I", page, end)
    while page_number and len(payload) < size:
        overflow_page = read_byte_range(file, (page_number - 1) * page_size, page_size)
        (page_number,) = struct.unpack_from(">I", overflow_page)
        payload += overflow_page[4:]
    return bytes(payload[:size])


def _parse_values(payload: bytes, expected_size: int) -> list[int | str | bytes]:
    serial_types, offset = _read_serial_types(payload, 0)
    values: list[int | str | bytes] = []
    for serial_type in serial_types:
        column_type = _get_column_type(serial_type)
        size = _INTEGER_SIZES[serial_type] if column_type is int else serial_type // 2 - 6
        data, offset = payload[offset : offset + size], offset + size
        if column_type is int:
            values.append(int.from_bytes(data, "big", signed=True) if size else serial_type - 8)
        else:
            values.append(decode_text(data) if column_type is str else data)
    if not offset == len(payload) == expected_size:
        raise ValueError(f"expected a record of {expected_size} bytes, got {len(payload)}")
    return values


def recover_rows(path: Path, accepts_types: Callable[[list[type]], bool]) -> Iterator[Row]:
    """Yield (rowid, *values) of each intact row whose column types are accepted, by rowid."""
    with path.open("rb") as file:
        file_size = get_file_size(file)
        page_size = _PAGE_SIZES.get(
            int.from_bytes(read_byte_range(file, 16, 2), "big"), _DEFAULT_PAGE_SIZE
        )
        cells = []
        for page_offset in range(page_size, file_size - page_size + 1, page_size):
            if (page := read_byte_range(file, page_offset, page_size))[0] != _TABLE_LEAF_PAGE:
                continue
            cell_count = min(int.from_bytes(page[3:5], "big"), (page_size - 8) // 2)
            for cell_offset in struct.unpack_from(f">{cell_count}H", page, 8):
                with suppress(*_PARSE_ERRORS):
                    size, offset = _read_varint(page, cell_offset)
                    row_id, offset = _read_varint(page, offset)
                    types = list(map(_get_column_type, _read_serial_types(page, offset)[0]))
                    if size < file_size and accepts_types(types):
                        cells.append((row_id, page_offset, offset, size))
        for row_id, page_offset, offset, size in sorted(cells):
            try:
                payload = _read_payload(
                    file, read_byte_range(file, page_offset, page_size), offset, size
                )
                values = _parse_values(payload, size)
            except _PARSE_ERRORS:
                continue
            yield row_id, *values
