"""Training examples for the plane networks. Their features are extracted on the training device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octattention_ros.backends.pytorch import tile_table
from octattention_ros.backends.pytorch.plane_network import get_feature_extractor
from octattention_ros.models.plane_network import (
    LEVEL_COUNT,
    PlaneArchitecture,
    get_level_columns,
)
from octattention_ros.models.plane_slice import PlaneSlice

_UNBOUNDED = 1e9
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 1024, 32768  # tiles


class SampledTiles(NamedTuple):
    """Whole lines of several slices. Addresses index the concatenated cells."""

    cells: np.ndarray  # (planes, n) int32
    entries: np.ndarray  # (tiles, columns) of a `TileTable`
    # (tiles, 3) int32: the slice's `max_value`, and the start and the length of its `bin_edges`
    alphabets: np.ndarray
    bin_edges: np.ndarray  # float32


class PlaneExamples(NamedTuple):
    features: Tensor  # (n, inputs) int16
    classes: Tensor  # (n,) uint8: level and group
    candidates: Tensor  # (n, candidates of all heads) float32, relative to the base
    edges: Tensor  # (n, 2) float32: the value's bin, relative to the base; equal for the value 0


def sample_tiles(
    plane_slice: PlaneSlice, fraction: float, rng: np.random.Generator
) -> tuple[SampledTiles, int]:
    """Return a random `fraction` of the slice's lines, and a lower bound on their examples."""
    cells, row_count = tile_table.gather_slice_cells(plane_slice), len(plane_slice.rows)
    entries, line_starts = tile_table.create_tile_table(plane_slice)
    is_sampled = rng.random((LEVEL_COUNT, row_count)) < fraction
    entries = entries[is_sampled.ravel().repeat(np.diff(line_starts))]
    is_positive, positive_count = cells[0].reshape(row_count, -1) > 0, 0
    for level, rows in enumerate(is_sampled):
        first_column, stride = get_level_columns(level)
        positive_count += int(np.count_nonzero(is_positive[rows, first_column::stride]))
    alphabet = np.array([plane_slice.max_value, 0, len(plane_slice.bin_edges)], np.int32)
    alphabets = np.tile(alphabet, (len(entries), 1))
    return SampledTiles(cells, entries, alphabets, plane_slice.bin_edges), positive_count


def concatenate_tiles(parts: Sequence[SampledTiles]) -> SampledTiles:
    """Join `parts`, and shift their addresses in place."""
    cell_count = edge_count = 0
    for cells, entries, alphabets, bin_edges in parts:
        row_starts = entries[:, tile_table.ROW_STARTS]
        row_starts[row_starts >= 0] += cell_count
        alphabets[:, 1] += edge_count
        cell_count, edge_count = cell_count + cells.shape[1], edge_count + len(bin_edges)
    cell_parts, *other_parts = zip(*parts, strict=True)
    return SampledTiles(np.hstack(cell_parts), *map(np.concatenate, other_parts))


def extract_plane_examples(
    architecture: PlaneArchitecture, sample: SampledTiles, device: str
) -> PlaneExamples:
    """Return the cells of the tiles that the codec would not skip."""
    cells, entries, alphabets, bin_edges = (torch.from_numpy(x).to(device) for x in sample)
    extract_features, bin_edges = (
        get_feature_extractor(architecture, device),
        functional.pad(bin_edges, (0, 1)),
    )
    batch_size, parts = _CPU_BATCH_SIZE if device == "cpu" else _GPU_BATCH_SIZE, []
    for batch in tile_table.split_whole_lines(sample.entries, batch_size):
        features, candidates, neighbours = extract_features(cells, entries[batch])
        is_coded = neighbours.amax((0, 2)) > 0
        tiles, lanes = ((neighbours[0] >= 0) & is_coded[:, None]).nonzero(as_tuple=True)
        candidates = candidates.permute(1, 2, 0)[tiles, lanes]
        max_values, edge_starts, edge_counts = alphabets[batch][tiles].T[..., None]
        bounds = neighbours[0, tiles, lanes, None].int() + torch.arange(2, device=device)
        has_table = edge_counts > 0
        edges = torch.where(has_table, bin_edges[(edge_starts + bounds) * has_table], bounds - 0.5)
        edges = torch.where(bounds <= 1, -_UNBOUNDED, edges - candidates[:, :1])
        padding = architecture.input_count - len(features)
        parts.append(
            PlaneExamples(
                functional.pad(features.short().permute(1, 2, 0)[tiles, lanes], (0, padding)),
                entries[batch][tiles, tile_table.CLASS].byte(),
                candidates[:, 1:],
                edges.masked_fill(bounds > max_values, _UNBOUNDED),
            )
        )
    return PlaneExamples(*map(torch.cat, zip(*parts, strict=True)))
