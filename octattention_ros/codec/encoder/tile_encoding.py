"""Cuts a large cloud into tiles, so that coding it takes bounded memory and all threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import Cloud, extract_coordinates
from octattention_ros.codec import tiles
from octattention_ros.codec.container import Section, SectionType, serialise_container
from octattention_ros.codec.frame_info import info
from octattention_ros.codec.header import FrameHeader, serialise_header
from octattention_ros.codec.size_limits import pad_frame
from octattention_ros.settings import EncoderSettings

# In tiles. Below these sizes a cloud may be a sensor's, whose model should span all of it.
_MAX_FLAT_SIZE, _MAX_ORGANISED_SIZE = 12, 32
_TILES_PER_ENCODER = 4  # consecutive tiles that share mode decisions
_SAMPLE_POINTS_PER_TILE = 256

# Returns an encoder with the settings, which searches for sensor partitions if True.
EncoderFactory = Callable[[EncoderSettings, bool], "TileEncoder"]


class TileEncoder(NamedTuple):
    encode: Callable[[Cloud], bytes]
    fork: EncoderFactory  # its results start with a copy of this encoder's cached decisions


def _is_organised(points: np.ndarray) -> bool:
    return points.ndim == 2 and len(points) > 1


def count_tiles(points: np.ndarray) -> int:
    """Return the number of tiles for the structured array `points`; 1 for an ordinary frame."""
    tile_count = math.ceil(points.size / tiles.TILE_POINT_COUNT)
    if _is_organised(points):  # each tile keeps two rows, so that it is organised too
        return min(tile_count, len(points) // 2) if tile_count > _MAX_ORGANISED_SIZE else 1
    return tile_count if tile_count > _MAX_FLAT_SIZE else 1


def encode_tiled_frame(
    cloud: Cloud, settings: EncoderSettings, create_encoder: EncoderFactory
) -> bytes:
    """Return the tiled frame of `cloud`. The bytes do not depend on `settings.threads`."""
    split_points = _split_in_order if settings.keep_order else _split_in_space
    tile_getters, settings = split_points(cloud.points), replace(settings, keyframe_interval=1)

    # A search for a sensor model takes longer than coding a tile, so all start from one's result.
    middle_tile = Cloud(tile_getters[len(tile_getters) // 2]())
    trial_encoder = create_encoder(settings, True)
    layout = info(trial_encoder.encode(middle_tile)).layout
    allows_sensors = layout.beam_points >= layout.cartesian_points or settings.lattice == "beam"

    def encode_group(index: int, thread_count: int) -> list[bytes]:
        encoder = trial_encoder.fork(replace(settings, threads=thread_count), allows_sensors)
        group = tile_getters[index * _TILES_PER_ENCODER :][:_TILES_PER_ENCODER]
        return [encoder.encode(Cloud(get_points())) for get_points in group]

    group_count = math.ceil(len(tile_getters) / _TILES_PER_ENCODER)
    groups = tiles.map_tiles(encode_group, group_count, cloud.points.nbytes, settings.threads)
    payloads = [payload for group in groups for payload in group]
    header = _merge_headers(cloud, [info(payload).layout for payload in payloads])
    sections = [
        serialise_header(header),
        *(Section(SectionType.TILE, payload) for payload in payloads),
        tiles.create_tile_checksum(payloads),
    ]
    return serialise_container(pad_frame(header, sections, 0), header.format_version)


def _split_in_order(points: np.ndarray) -> list[Callable[[], np.ndarray]]:
    """Return a getter for each tile of consecutive points, or of consecutive rows."""
    parts = np.array_split(
        points if _is_organised(points) else points.reshape(-1), count_tiles(points)
    )
    return [part.view for part in parts]


def _split_in_space(points: np.ndarray) -> list[Callable[[], np.ndarray]]:
    """Return a getter for each leaf of a k-d tree, so that an octree keeps its density."""
    points = points.reshape(-1)
    depth = (math.ceil(len(points) / tiles.TILE_POINT_COUNT) - 1).bit_length()
    sample_stride = max(len(points) // (_SAMPLE_POINTS_PER_TILE << depth), 1) | 1
    axes, thresholds = _build_tree(extract_coordinates(points[::sample_stride]), depth)
    leaf_indices, point_counts = np.empty(len(points), np.uint16), np.zeros(1 << depth, np.int64)
    for start in range(0, len(points), tiles.TILE_POINT_COUNT):
        xyz = extract_coordinates(points[start : start + tiles.TILE_POINT_COUNT])
        nodes, positions = np.ones(xyz.shape[1], np.intp), np.arange(xyz.shape[1])
        for _ in range(depth):
            nodes = 2 * nodes + (xyz[axes[nodes], positions] > thresholds[nodes])
        leaf_indices[start : start + len(nodes)] = nodes - (1 << depth)
        point_counts += np.bincount(nodes - (1 << depth), minlength=1 << depth)

    def create_getter(leaf_index: int, part_index: int, part_count: int) -> Callable:
        def get_points() -> np.ndarray:
            indices = np.flatnonzero(leaf_indices == leaf_index)
            return points[np.array_split(indices, part_count)[part_index]]

        return get_points

    # Coincident or invalid points can fill one leaf, which is then cut by index.
    part_counts = -(point_counts // (-3 * tiles.TILE_POINT_COUNT // 2))
    return [
        create_getter(leaf_index, part_index, part_count)
        for leaf_index, part_count in enumerate(part_counts.tolist())
        for part_index in range(part_count)
    ]


def _build_tree(sample: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the split axis and threshold of each node. Node i has the children 2i and 2i + 1."""
    axes, thresholds = np.zeros(1 << depth, np.intp), np.zeros(1 << depth)
    node_points = {1: sample[:, np.isfinite(sample).all(axis=0)]}
    for node in range(1, 1 << depth):
        xyz = node_points.pop(node)
        if count := xyz.shape[1]:
            lower, median, upper = np.sort(xyz)[:, [count // 10, count // 2, count * 9 // 10]].T
            axes[node] = (upper / 2 - lower / 2).argmax()
            thresholds[node] = median[axes[node]]
        is_above = xyz[axes[node]] > thresholds[node]
        node_points[2 * node], node_points[2 * node + 1] = xyz[:, ~is_above], xyz[:, is_above]
    return axes, thresholds


def _merge_headers(cloud: Cloud, headers: Sequence[FrameHeader]) -> FrameHeader:
    """Return the header of the frame of `cloud`, whose tiles have `headers`."""
    first, point_count = headers[0], sum(header.points for header in headers)
    shape = (*cloud.points.shape[:-1], point_count // math.prod(cloud.points.shape[:-1]))
    keeps_layout = first.keep_order and first.dtype == cloud.points.dtype
    return first._replace(
        shape=shape if first.keep_order else (point_count,),
        row_padding=int(cloud.row_padding) if keeps_layout else 0,
        is_dense=bool(cloud.is_dense or not first.keep_order),
        plain=cloud.is_unstructured_array,
        metadata=dict(cloud.metadata),
        scan_line=1,
        beam_points=sum(header.beam_points for header in headers),
        exact_points=sum(header.exact_points for header in headers),
        stray_points=sum(header.stray_points for header in headers),
        segments=(),
    )
