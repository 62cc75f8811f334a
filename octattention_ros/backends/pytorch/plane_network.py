"""The plane networks in torch, on any device. No function here synchronises with the host."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octattention_ros.backends.pytorch import tile_table
from octattention_ros.backends.pytorch.tensor_operations import run_layers
from octattention_ros.backends.pytorch.tensor_program import (
    Symbol,
    SymbolicOperations,
    TensorProgram,
)
from octattention_ros.models.plane_features import CURRENT_ROW, RowParameters, compute_statistics
from octattention_ros.models.plane_network import (
    ARCHITECTURES,
    TILE_SIZE,
    PlaneArchitecture,
    compute_mixture,
    extract_network_context,
    split_sequence,
)


class TileFeatures(NamedTuple):
    """Each tensor is (channels, tiles, TILE_SIZE)."""

    features: Tensor  # int32, without the padding to `input_count`
    candidates: Tensor  # float32: the base, then the candidates of each head
    neighbours: Tensor  # float32: the cell itself, then its left and right neighbours


class _SymbolicContext:
    """A `TileContext` that records its loads."""

    def __init__(self, ops: SymbolicOperations) -> None:
        self._ops = ops
        self.loads: dict[tuple[int, int, int, bool], Symbol] = {}

    def _load(self, *key: Any) -> Symbol:
        if key not in self.loads:
            self.loads[key] = Symbol(self._ops, torch.float32)
        return self.loads[key]

    def load_coarse(self, plane_index: int, row_role: int, offset: int) -> Symbol:
        return self._load(plane_index, row_role, offset, False)

    def load_current(self, plane_index: int, row_role: int, offset: int = 0) -> Symbol:
        return self._load(plane_index, row_role, offset, True)


def _sum_lines(terms: Tensor, line_indices: Any = None) -> Tensor:
    """Return the sums of (n, tiles, TILE_SIZE) `terms` over each line, in each of its lanes."""
    tile_sums = terms.sum(-1, dtype=torch.int32)
    line_sums = torch.zeros_like(tile_sums).index_add_(1, line_indices, tile_sums)
    return line_sums.index_select(1, line_indices)[..., None].expand_as(terms)


class FeatureExtractor:
    """Computes the context of tiles for one architecture."""

    def __init__(self, architecture: PlaneArchitecture, device: str) -> None:
        context = _SymbolicContext(ops := SymbolicOperations())
        *row, cell_count = (
            Symbol(ops, torch.float32) for _ in range(len(RowParameters._fields) + 1)
        )
        neighbours = [context.load_current(0, CURRENT_ROW)]
        neighbours += [context.load_coarse(0, CURRENT_ROW, offset) for offset in (0, 1)]
        statistics = compute_statistics(ops, context, architecture.network_name)
        row_sums = [ops.apply_function(_sum_lines, torch.int32, term) for term in statistics]
        cell = extract_network_context(
            ops, context, architecture, RowParameters(*row), row_sums, cell_count
        )
        outputs = (
            [cell.features[name] for name in architecture.feature_names],
            [cell.base, *(cell.candidates[name] for head in architecture.heads for name in head)],
            neighbours,
        )
        self._program = TensorProgram([*context.loads.values(), *row, cell_count], outputs, device)
        loads = torch.tensor(list(context.loads), dtype=torch.int32, device=device).T[..., None]
        self._plane_indices, self._row_roles, offsets, self._is_current = loads.contiguous()
        lanes = torch.arange(TILE_SIZE, dtype=torch.int32, device=device)
        self._lane_offsets = (offsets + lanes)[:, None]  # (loads, 1, TILE_SIZE)

    def _load_cells(self, cells: Tensor, entries: Tensor) -> Tensor:
        """Return the (loads, tiles, TILE_SIZE) float32 cells that the features read."""
        first_columns, strides = entries[tile_table.FIRST_COLUMN], entries[tile_table.STRIDE]
        row_starts = entries[tile_table.ROW_STARTS].index_select(0, self._row_roles[:, 0])
        # Level 0, whose first column is 0, has no coarse cells.
        has_line = (row_starts >= 0) & (first_columns + self._is_current > 0)
        widths = entries[tile_table.WIDTH] * has_line
        tile_columns = entries[tile_table.TILE_INDEX] * TILE_SIZE * strides
        line_columns = tile_columns + first_columns * self._is_current
        columns = torch.addcmul(line_columns[..., None], self._lane_offsets, strides[:, None])
        is_inside = (columns >= 0) & (columns < widths[..., None])
        starts = row_starts + self._plane_indices * cells.shape[1]
        addresses = (columns + starts[..., None]) * is_inside
        values = cells.view(-1).index_select(0, addresses.view(-1)).view_as(addresses)
        return values.masked_fill_(~is_inside, -1).float()

    def __call__(self, cells: Tensor, tiles: Tensor) -> TileFeatures:
        """`cells` is (planes, n) int32, and `tiles` holds whole lines of `TileTable.entries`."""
        entries = tiles.T.contiguous()
        floats = entries[tile_table.FLOATS].view(torch.float32)[..., None].repeat(1, 1, TILE_SIZE)
        line_indices = (
            torch.arange(len(tiles), device=tiles.device) - entries[tile_table.TILE_INDEX]
        )
        overrides = {_sum_lines: functools.partial(_sum_lines, line_indices=line_indices)}
        return TileFeatures(*self._program([self._load_cells(cells, entries), floats], overrides))


@functools.cache
def get_feature_extractor(architecture: PlaneArchitecture, device: str) -> FeatureExtractor:
    return FeatureExtractor(architecture, device)


@functools.cache
def _get_mixture_program(architecture: PlaneArchitecture, device: str) -> TensorProgram:
    """Return a program from the outputs and `TileFeatures.candidates` to the parameters."""
    ops, head_sizes = SymbolicOperations(), list(map(len, architecture.heads))
    outputs = [Symbol(ops, torch.float32) for _ in range(architecture.output_count)]
    base, *candidates = (Symbol(ops, torch.float32) for _ in range(1 + sum(head_sizes)))
    parts = split_sequence(outputs, architecture.output_sizes)
    mixture = compute_mixture(ops, parts, split_sequence(candidates, head_sizes), base)
    parameters = [base, *mixture.list_parameters()]
    return TensorProgram([*outputs, base, *candidates], [parameters], device)


class TensorPlaneNetwork:
    """Predicts the distributions of tiles on `device`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str) -> None:
        self.architecture = architecture = ARCHITECTURES[int(arrays["architecture"][0])]
        self.parameter_count = 2 + 3 * len(architecture.heads)
        self._extract_features = get_feature_extractor(architecture, device)
        self._compute_parameters = _get_mixture_program(architecture, device)
        self._tensors = {name: torch.tensor(x, device=device).float() for name, x in arrays.items()}
        first_weight = self._tensors["layer0_weight"][:, : len(architecture.feature_names)]
        self._tensors["layer0_weight"] = first_weight.contiguous()

    def __call__(self, cells: Tensor, tiles: Tensor) -> Tensor:
        """Return (tiles, parameters, TILE_SIZE): the base, then `Mixture.list_parameters`."""
        features, candidates, _ = self._extract_features(cells, tiles)
        outputs = run_layers(self._tensors, features, tiles[:, tile_table.CLASS])
        (parameters,) = self._compute_parameters([outputs, candidates], {})
        return parameters.transpose(0, 1).contiguous()
