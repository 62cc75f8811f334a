"""Decodes a tiled frame, whose tiles are complete keyframes of consecutive parts of a cloud."""

import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates, pack_columns
from octattention_ros.codec.container import Section, SectionType
from octattention_ros.codec.entropy_models import EntropyModel
from octattention_ros.codec.frame_decoding import ParsedFrame, decode_frame, parse_frame
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.partition import DecodingContext
from octattention_ros.codec.syntax import verify_checksum
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.settings import AXES

TILE_POINT_COUNT = 1 << 17  # that the encoder aims at
_TILE_WORKSPACE_BYTES = 400 * TILE_POINT_COUNT  # about what coding one tile allocates
_MIN_WORKER_COUNT = 2
T = TypeVar("T")


def map_tiles(
    code_tile: Callable[[int, int], T], tile_count: int, cloud_size: int, thread_count: int
) -> list[T]:
    """Return `code_tile(index, its thread count)` of each tile.

    The tiles in progress need about `cloud_size` bytes at most. Other threads work inside them.
    """
    max_worker_count = max(cloud_size // _TILE_WORKSPACE_BYTES, _MIN_WORKER_COUNT)
    worker_count = max(min(thread_count, tile_count, max_worker_count), 1)
    with ThreadPoolExecutor(worker_count, "octattention") as executor:
        thread_counts = [thread_count // worker_count] * tile_count
        return list(executor.map(code_tile, range(tile_count), thread_counts))


def create_tile_checksum(tiles: Sequence[bytes]) -> Section:
    """Return the checksum section of a tiled frame. Each tile verifies its own values."""
    checksum = 0
    for tile in tiles:
        checksum = zlib.crc32(tile, checksum)
    return Section(SectionType.CHECKSUM, checksum.to_bytes(4, "little"))


def decode_tiled_frame(frame: ParsedFrame, entropy_model: EntropyModel, thread_count: int) -> Cloud:
    """Decode `frame`. A prefix gives the unordered x, y and z of the valid points of its tiles."""
    header, tiles = frame.header, frame.payloads.get_all(SectionType.TILE)
    point_counts = [_parse_tile(tile, header).header.points for tile in tiles]
    if (total := sum(point_counts)) > header.points or (
        frame.is_complete and total < header.points
    ):
        raise ValueError(f"the tiles must have {header.points} points, got {total}")
    if frame.is_complete:
        payload = frame.payloads.get_single(SectionType.CHECKSUM)
        verify_checksum(payload, create_tile_checksum(tiles))
    points, starts = np.zeros(total, header.dtype), np.cumsum([0, *point_counts])

    def decode_tile(index: int, tile_thread_count: int) -> None:
        tile = _parse_tile(tiles[index], header)
        with ThreadPool(tile_thread_count) as thread_pool:
            context = DecodingContext(tile.payloads, tile.header, thread_pool)
            cloud = decode_frame(context, entropy_model, None).cloud
        points[starts[index] : starts[index + 1]] = cloud.points.reshape(-1)

    map_tiles(decode_tile, len(tiles), points.nbytes, thread_count)
    if frame.is_complete:
        return header.to_cloud(points.reshape(header.shape))
    valid_mask = compute_valid_mask(extract_coordinates(points))
    valid_points = pack_columns({axis: points[axis][valid_mask] for axis in AXES})
    return Cloud(valid_points, True, is_unstructured_array=header.plain)


def _parse_tile(data: bytes, header: FrameHeader) -> ParsedFrame:
    """Parse a tile of the frame of `header`. Raise ValueError if it cannot be part of it."""
    tile = parse_frame(data, allow_prefix=False)
    if tile.reference_header or tile.payloads.get_all(SectionType.TILE):
        raise ValueError("a tile must be a keyframe without tiles")
    for name in ("format_version", "model_id", "dtype", "max_error", "sharp_within"):
        if (value := getattr(tile.header, name)) != (expected := getattr(header, name)):
            raise ValueError(f"a tile's {name} must be {expected!r}, got {value!r}")
    return tile
