"""Pattern search in large files, with which readers resynchronise after corrupt bytes."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

_BLOCK_BYTES = 1 << 16
_MAX_PATTERN_BYTES = 64


def get_file_size(file: BinaryIO) -> int:
    return file.seek(0, io.SEEK_END)


def read_byte_range(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def is_overwritten(file: BinaryIO, record_end: int) -> bool:
    """Return whether a run of equal bytes, as in a bad sector, spans the end of a record.

    No valid record header starts with 8 equal bytes. This check serves records without a checksum.
    """
    window = read_byte_range(file, record_end - 8, 16)
    return window == window[:1] * 16


def find_offsets(file: BinaryIO, pattern: re.Pattern[bytes], start: int) -> Iterator[int]:
    """Yield the offset of each match from `start` on. The caller may seek between matches."""
    while block := read_byte_range(file, start, _BLOCK_BYTES + _MAX_PATTERN_BYTES):
        for match in pattern.finditer(block):
            if match.start() < _BLOCK_BYTES:
                yield start + match.start()
        start += _BLOCK_BYTES
