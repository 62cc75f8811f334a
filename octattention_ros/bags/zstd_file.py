"""Storage files that are compressed as a whole with zstd."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, BinaryIO

import zstandard

from octattention_ros.bags.scanning import find_offsets, get_file_size, read_byte_range

MAGIC = b"\x28\xb5\x2f\xfd"
SUFFIXES = ".zstd", ".zst"  # rosbag2's, and the zstd command's
_FRAME_START = re.compile(re.escape(MAGIC))
_SKIPPABLE_FRAME_START = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_MAX_WINDOW_BYTES = 1 << 31  # `zstd --long=31`
_MAX_HEADER_BYTES = 18
_RLE_BLOCK = 1
_FRAME_CONTENT_BYTES = 1 << 22  # of written frames; corruption affects at most one frame
_MAX_GAP_BYTES = 1 << 30


def strip_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in SUFFIXES else path


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(len(MAGIC))
    return start == MAGIC or bool(_SKIPPABLE_FRAME_START.match(start))


def compress_file(source: Path, target: Path) -> None:
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    with source.open("rb") as source_file, target.open("xb") as target_file:
        while content := source_file.read(_FRAME_CONTENT_BYTES):
            target_file.write(compressor.compress(content))


def _read_blocks(file: BinaryIO, offset: int) -> Iterator[bytes]:
    """Yield the header, each block and the checksum of the frame at `offset`."""
    header = read_byte_range(file, offset, _MAX_HEADER_BYTES)
    if _SKIPPABLE_FRAME_START.match(header):
        file.seek(offset + 8 + int.from_bytes(header[4:8], "little"))
        return
    has_checksum = zstandard.get_frame_parameters(header).has_checksum
    yield read_byte_range(file, offset, zstandard.frame_header_size(header))
    is_last_block = False
    while not is_last_block:
        bits = int.from_bytes(block_header := file.read(3), "little")
        is_last_block, size = bool(bits & 1), 1 if bits >> 1 & 3 == _RLE_BLOCK else bits >> 3
        block = file.read(size)
        yield block_header + block
        if len(block_header + block) < 3 + size:
            raise zstandard.ZstdError("it is truncated")
    if has_checksum:
        yield (checksum := file.read(4))
        if len(checksum) < 4:
            raise zstandard.ZstdError("it is truncated")


def _decompress_frame(file: BinaryIO, offset: int) -> Iterator[bytes]:
    """Yield one block at a time, so that an error does not discard the preceding blocks."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES).decompressobj()
    return map(decompressor.decompress, _read_blocks(file, offset))


def _is_outer_frame(file: BinaryIO, offset: int) -> bool:
    """Return whether a frame or the end of the file follows, unlike for an MCAP chunk's frame."""
    with suppress(zstandard.ZstdError):
        for _ in _read_blocks(file, offset):
            pass
        next_magic = file.read(len(MAGIC))
        return next_magic in (b"", MAGIC) or bool(_SKIPPABLE_FRAME_START.match(next_magic))
    return False


def read_prefix(path: Path, size: int) -> bytes:
    """Return up to `size` bytes from the start of the decompressed content."""
    prefix = b""
    with path.open("rb") as file, suppress(zstandard.ZstdError):
        while len(prefix) < size:
            for block in _decompress_frame(file, file.tell()):
                if len(prefix := prefix + block) >= size:
                    break
    return prefix[:size]


def decompress_file(source: Path, target_file: IO[bytes]) -> list[str]:
    """Decompress every readable block, and return one error message for each corrupt frame.

    A corrupt frame is padded to its content size, so that later frames keep their offsets.
    """
    errors, offset, content_size = [], 0, 0
    with source.open("rb") as file:
        file_size = get_file_size(file)
        while offset < file_size:
            content_start = target_file.tell()
            try:
                target_file.writelines(_decompress_frame(file, offset))
            except zstandard.ZstdError as error:
                errors.append(f"the zstd frame at byte {offset:,} is unreadable: {error}")
                with suppress(zstandard.ZstdError):  # otherwise assume the previous frame's size
                    size = zstandard.frame_content_size(
                        read_byte_range(file, offset, _MAX_HEADER_BYTES)
                    )
                    content_size = size if 0 < size <= _MAX_GAP_BYTES else content_size
                candidates = find_offsets(file, _FRAME_START, offset + 1)
                frame_offsets = (start for start in candidates if _is_outer_frame(file, start))
                offset = next(frame_offsets, file_size)
                target_file.seek(max(target_file.tell(), content_start + content_size))
            else:
                offset = file.tell()
                content_size = target_file.tell() - content_start or content_size
    target_file.flush()
    return errors
