"""The layers and the intervals of an octree network on a torch device.

An encoder knows every node, so it needs one round trip for each slice. A decoder would need one for
each tile, and stays on the CPU.
"""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octattention_ros.backends.pytorch.tensor_operations import run_layers
from octattention_ros.backends.pytorch.tensor_program import (
    Symbol,
    SymbolicOperations,
    TensorProgram,
)
from octattention_ros.models.octree_network import (
    SYMBOL_COUNT,
    TILE_LABEL_COUNT,
    compute_interval_ends,
    compute_upper_inputs,
)

_BATCH_SIZE = 2048  # tiles


@functools.cache
def _get_lower_program(upper_width: int, device: str) -> TensorProgram:
    """Return a program from the outputs and table rows to the lower ends and the upper inputs."""
    ops = SymbolicOperations()
    outputs = [Symbol(ops, torch.float32) for _ in range(SYMBOL_COUNT + upper_width)]
    table_row = [Symbol(ops, torch.int32) for _ in range(upper_width)]
    ends = compute_interval_ends(ops, outputs[:SYMBOL_COUNT])
    upper_inputs = compute_upper_inputs(ops, outputs, table_row)
    return TensorProgram([*outputs, *table_row], [ends, upper_inputs], device)


@functools.cache
def _get_upper_program(device: str) -> TensorProgram:
    """Return a program from the upper logits and the lower symbol to the upper ends."""
    ops = SymbolicOperations()
    logits = [Symbol(ops, torch.float32) for _ in range(SYMBOL_COUNT)]
    lower = Symbol(ops, torch.int32)
    return TensorProgram([*logits, lower], [compute_interval_ends(ops, logits, lower)], device)


class TensorOctreeNetwork:
    """The `OctreePredictor` of the tensors `arrays` on `device`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str) -> None:
        self._device = device
        self._tensors = {name: torch.tensor(x, device=device).float() for name, x in arrays.items()}
        self._upper_table = torch.tensor(arrays["upper_table"].T.copy(), device=device)
        self._upper_layer = {
            "layer0_weight": self._tensors["upper_weight"],
            "layer0_bias": self._tensors["upper_bias"][None],
        }
        self._lower_program = _get_lower_program(len(self._upper_table), device)
        self._upper_program = _get_upper_program(device)

    def compute_ends(self, features: Tensor, classes: Tensor, lower: Tensor) -> Tensor:
        """Return the (2, SYMBOL_COUNT, tiles, lanes) ends of the intervals of both symbols.

        `features` is (inputs, tiles, lanes), `classes` (tiles,) and `lower` (tiles, lanes) int32.
        """
        outputs = run_layers(self._tensors, features, classes)
        table_rows = self._upper_table.index_select(1, lower.flatten()).unflatten(1, lower.shape)
        lower_ends, upper_inputs = self._lower_program([outputs, table_rows], {})
        logits = run_layers(self._upper_layer, upper_inputs, torch.zeros_like(classes))
        return torch.stack([lower_ends, *self._upper_program([logits, lower[None]], {})])

    def _predict_batch(self, tiles: Tensor) -> Tensor:
        columns = (
            tiles.to(self._device)[..., None].view(torch.int8).permute(1, 3, 0, 2).flatten(0, 1)
        )
        symbols, classes = columns[:2].int(), columns[2, :, 0].int()
        ends = self.compute_ends(columns[TILE_LABEL_COUNT:], classes, symbols[0])
        indices = symbols[:, None] + torch.arange(2, device=self._device)[:, None, None]
        return functional.pad(ends, (0, 0, 0, 0, 1, 0)).gather(1, indices).permute(2, 0, 1, 3)

    def predict_intervals(self, tiles: np.ndarray) -> np.ndarray:
        with torch.autocast(torch.device(self._device).type, enabled=False):
            batches = map(self._predict_batch, torch.from_numpy(tiles).split(_BATCH_SIZE))
            return torch.cat(list(batches)).contiguous().cpu().numpy()
