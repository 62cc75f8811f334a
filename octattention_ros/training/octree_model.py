"""An octree network in floats, for training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from octattention_ros.models.octree_features import FEATURE_LIMIT, FEATURE_UNIT
from octattention_ros.models.octree_network import (
    HEIGHT_CLASS_COUNT,
    MAX_LOGIT,
    OCTREE_ARCHITECTURES,
    SYMBOL_COUNT,
)
from octattention_ros.models.plane_network import (
    ACTIVATION_BITS,
    ACTIVATION_LIMIT,
    MAX_SUM,
    WEIGHT_BITS,
    WEIGHT_LIMIT,
)

_ACTIVATION_UNIT, _WEIGHT_UNIT = 2**ACTIVATION_BITS, 2**WEIGHT_BITS
_INPUT_GAIN = (
    _ACTIVATION_UNIT / FEATURE_UNIT
)  # the first layer's stored weights are this much larger
_MAX_ACTIVATION = ACTIVATION_LIMIT / _ACTIVATION_UNIT


class TrainableOctreeNetwork(nn.Module):
    def __init__(self, architecture_index: int, hidden_widths: Sequence[int]) -> None:
        super().__init__()
        self._architecture_index = architecture_index
        self._architecture = architecture = OCTREE_ARCHITECTURES[architecture_index]
        widths = [architecture.input_count, *hidden_widths, SYMBOL_COUNT + architecture.upper_width]
        self.layers = nn.ModuleList(map(nn.Linear, widths[:-1], widths[1:]))
        self.class_table = nn.Parameter(torch.zeros(HEIGHT_CLASS_COUNT, hidden_widths[0]))
        self.upper_table = nn.Parameter(0.3 * torch.randn(SYMBOL_COUNT, architecture.upper_width))
        self.upper = nn.Linear(architecture.upper_width, SYMBOL_COUNT)

    def _list_layers(self) -> dict[str, Any]:
        return {f"layer{index}": layer for index, layer in enumerate(self.layers)} | {
            "upper": self.upper
        }

    def forward(self, features: Tensor, labels: Tensor, progress: float) -> Tensor:
        """Return the mean bits a node of a batch of `OctreeExamples`."""
        # For speed, activations are (channels, batch), and one-hot products read the tables.
        lower, upper, classes = labels.T.long()
        symbols = torch.arange(SYMBOL_COUNT, device=labels.device)[:, None]
        first, *others, last = list(self._list_layers().values())
        is_class = (classes == symbols[:HEIGHT_CLASS_COUNT]).float()
        sums = (self.class_table + first.bias).T @ is_class
        sums = sums.addmm_(first.weight / FEATURE_UNIT, features.float().T)
        for layer in others:
            sums = torch.addmm(
                layer.bias[:, None], layer.weight, functional.hardtanh(sums, 0, _MAX_ACTIVATION)
            )
        lower_logits, upper_sums = sums.split([SYMBOL_COUNT, len(sums) - SYMBOL_COUNT])
        is_lower = (lower == symbols).float()
        hidden = functional.hardtanh(
            torch.addmm(upper_sums, self.upper_table.T, is_lower), 0, _MAX_ACTIVATION
        )
        # No node is empty, so the upper symbol 0 cannot follow the lower symbol 0.
        exclusion = torch.outer((symbols[:, 0] == 0) * -2 * MAX_LOGIT, is_lower[0])
        upper_logits = torch.addmm(last.bias[:, None] + exclusion, last.weight, hidden)
        nats = [
            -(logits * math.log(2)).log_softmax(0).gather(0, symbol[None]).mean()
            for logits, symbol in ((lower_logits, lower), (upper_logits, upper))
        ]
        return (nats[0] + nats[1]) / math.log(2)

    @torch.no_grad()
    def initialise_from_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Start from a network that is no larger. Inputs are matched by name."""
        source = OCTREE_ARCHITECTURES[int(arrays["architecture"][0])]
        source_last = sum(name.startswith("layer") for name in arrays) // 2 - 1
        source_names = {f"layer{index}": f"layer{index}" for index in range(source_last)}
        source_names |= {f"layer{len(self.layers) - 1}": f"layer{source_last}", "upper": "upper"}
        for name, layer in self._list_layers().items():
            if name not in source_names:  # a new layer passes its inputs through
                nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
                continue
            weight, bias = (
                layer.weight.new_tensor(arrays[f"{source_names[name]}_{kind}"]) / _WEIGHT_UNIT
                for kind in ("weight", "bias")
            )
            bias = (bias - self._get_rounding_offsets(name)[: len(weight)]) / _ACTIVATION_UNIT
            layer.weight[: len(weight)] = 0
            if name == "layer0":
                columns = [self._architecture.feature_names.index(n) for n in source.feature_names]
                layer.weight[: len(weight), columns] = weight[:, : len(columns)] / _INPUT_GAIN
                layer.bias[: len(weight)], self.class_table[:, : len(weight)] = 0, bias
            else:
                layer.weight[: len(weight), : weight.shape[1]], layer.bias[: len(weight)] = (
                    weight,
                    bias,
                )
        table = self.upper_table.new_tensor(arrays["upper_table"]) / _ACTIVATION_UNIT
        self.upper_table[:, : table.shape[1]] = table

    def _get_rounding_offsets(self, name: str) -> Tensor:
        """Return half a unit for each output that a shift follows, so that it rounds to nearest."""
        is_hidden = name not in ("upper", f"layer{len(self.layers) - 1}")
        return torch.full_like(self._list_layers()[name].bias, 0.5 * is_hidden)

    @torch.no_grad()
    def export_weights(self) -> dict[str, np.ndarray]:
        table = (self.upper_table * _ACTIVATION_UNIT).round()
        arrays = {"architecture": np.array([self._architecture_index], np.int32)}
        arrays["upper_table"] = table.cpu().numpy().astype(np.int32)
        for name, layer in self._list_layers().items():
            is_first = name == "layer0"
            bias = (layer.bias + self.class_table if is_first else layer.bias) * _ACTIVATION_UNIT
            bias = ((bias + self._get_rounding_offsets(name)) * _WEIGHT_UNIT).round()
            weight = layer.weight * _WEIGHT_UNIT * (_INPUT_GAIN if is_first else 1)
            weight = weight.round().clamp(-WEIGHT_LIMIT, WEIGHT_LIMIT)
            max_norm = (MAX_SUM - bias.abs().max()) / (
                FEATURE_LIMIT if is_first else ACTIVATION_LIMIT
            )
            weight = (weight * (max_norm / weight.abs().sum(1, keepdim=True)).clamp(max=1)).trunc()
            arrays[f"{name}_weight"] = weight.cpu().numpy().astype(np.int16)
            arrays[f"{name}_bias"] = bias.cpu().numpy().astype(np.int32)
        return arrays
