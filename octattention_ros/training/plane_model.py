"""A plane network in floats, for training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from octattention_ros.backends.pytorch.tensor_operations import TensorOperations
from octattention_ros.models.plane_features import FEATURE_LIMIT
from octattention_ros.models.plane_network import (
    ACTIVATION_BITS,
    ACTIVATION_LIMIT,
    ARCHITECTURES,
    ATTENTION_GAIN,
    GROUP_COUNT,
    LEVEL_COUNT,
    MAX_SUM,
    WEIGHT_BITS,
    WEIGHT_LIMIT,
    compute_mixture,
    compute_tail_divisor,
)

_ACTIVATION_UNIT, _WEIGHT_UNIT = 2**ACTIVATION_BITS, 2**WEIGHT_BITS
_MIN_PROBABILITY = 2.0**-17  # of a value next to the base; the coder's floor falls with distance


def _compute_exp2(_: Any, exponents: Tensor) -> Tensor:
    return torch.exp2(exponents)


def _apply_attention(_: Any, logits: Tensor, candidates: Tensor) -> Tensor:
    return (torch.softmax(logits * (ATTENTION_GAIN * math.log(2)), 0) * candidates).sum(0)


class TrainablePlaneModel(nn.Module):
    def __init__(self, architecture_index: int, hidden_widths: Sequence[int]) -> None:
        super().__init__()
        self._architecture_index = architecture_index
        self._architecture = architecture = ARCHITECTURES[architecture_index]
        widths = [architecture.input_count, *hidden_widths]
        self.layers = nn.ModuleList(map(nn.Linear, widths[:-1], widths[1:]))
        self.class_table = nn.Parameter(torch.zeros(LEVEL_COUNT * GROUP_COUNT, hidden_widths[0]))
        self.output = nn.Linear(widths[-1], architecture.output_count)
        component_count = len(architecture.heads)
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias.zero_()[0] = -4
            log_scales = self.output.bias[1 + component_count : 1 + 2 * component_count]
            log_scales.copy_(torch.linspace(0, 3, component_count))

    def _list_layers(self) -> list[Any]:
        return [*self.layers, self.output]

    def forward(
        self, features: Tensor, classes: Tensor, candidates: Tensor, edges: Tensor, progress: float
    ) -> Tensor:
        """Return the mean bits a cell of a batch of `PlaneExamples`."""
        architecture, ops = self._architecture, TensorOperations()
        hidden = self.class_table.index_select(0, classes.long())
        for index, layer in enumerate(self.layers):
            sums = layer(hidden) if index else hidden + layer(features / _ACTIVATION_UNIT)
            hidden = functional.hardtanh(sums, 0, ACTIVATION_LIMIT / _ACTIVATION_UNIT)
        outputs = torch.addmm(self.output.bias[:, None], self.output.weight, hidden.T)
        sizes = architecture.output_sizes
        parts = outputs.split([*sizes, len(outputs) - sum(sizes)])[:-1]
        heads = candidates.T.contiguous().split([len(head) for head in architecture.heads])
        zero_probability, *components = compute_mixture(
            ops, parts, heads, 0.0, _compute_exp2, _apply_attention
        )
        weights, means, inverse_scales = map(torch.stack, components)  # (components, batch)

        lower, upper = edges = edges.T.contiguous()
        distances = (edges[:, None] - means) * inverse_scales  # (2, components, batch)
        # The cumulative mass is split into a step and a signed tail, for precise differences.
        is_above = distances >= 0
        lower_tail, upper_tail = (0.5 - is_above.float()) / compute_tail_divisor(ops, distances)
        masses = upper_tail - lower_tail + (is_above[1] ^ is_above[0])
        floor = _MIN_PROBABILITY / (1 + torch.minimum(lower.abs(), upper.abs()))
        positive_probability = (weights * masses).sum(0) + floor
        return (
            -torch.where(lower == upper, zero_probability + 1e-5, positive_probability)
            .log2()
            .mean()
        )

    @torch.no_grad()
    def initialise_from_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Start from a network that is no larger. Inputs and outputs are matched by name."""
        source = ARCHITECTURES[int(arrays["architecture"][0])]
        layers, source_count = self._list_layers(), sum(name.endswith("_weight") for name in arrays)
        for index, layer in enumerate(layers):
            is_last = index == len(layers) - 1
            if index >= source_count - 1 and not is_last:  # a new layer passes its inputs through
                nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
                continue
            source_index = source_count - 1 if is_last else index
            weight, bias = (
                layer.weight.new_tensor(arrays[f"layer{source_index}_{kind}"]) / _WEIGHT_UNIT
                for kind in ("weight", "bias")
            )
            bias = (bias - 0.5 * (not is_last)) / _ACTIVATION_UNIT
            columns, rows = list(range(weight.shape[1])), list(range(len(weight)))
            if index == 0:
                columns = [self._architecture.feature_names.index(n) for n in source.feature_names]
                self.class_table[:, rows], bias = bias, bias[0] * 0
            if is_last:
                rows = [self._architecture.output_names.index(n) for n in source.output_names]
                layer.weight.zero_(), layer.bias.fill_(-1)
            layer.weight[rows], layer.bias[rows] = 0, bias[: len(rows)]
            layer.weight[torch.tensor(rows)[:, None], columns] = weight[: len(rows), : len(columns)]

    @torch.no_grad()
    def export_weights(self) -> dict[str, np.ndarray]:
        arrays = {"architecture": np.array([self._architecture_index], np.int32)}
        for index, layer in enumerate(self._list_layers()):
            bias = (layer.bias if index else layer.bias + self.class_table) * _ACTIVATION_UNIT
            # Half a unit makes the shift that follows a hidden layer round to nearest.
            bias = ((bias + 0.5 * (layer is not self.output)) * _WEIGHT_UNIT).round()
            weight = (layer.weight * _WEIGHT_UNIT).round().clamp(-WEIGHT_LIMIT, WEIGHT_LIMIT)
            max_norm = (MAX_SUM - bias.abs().max()) / (ACTIVATION_LIMIT if index else FEATURE_LIMIT)
            weight = (weight * (max_norm / weight.abs().sum(1, keepdim=True)).clamp(max=1)).trunc()
            arrays[f"layer{index}_weight"] = weight.cpu().numpy().astype(np.int16)
            arrays[f"layer{index}_bias"] = bias.cpu().numpy().astype(np.int32)
        return arrays
