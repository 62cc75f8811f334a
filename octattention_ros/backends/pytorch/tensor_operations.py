"""The `ops` of `models` as immediate torch operations, and the integer perceptron."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from octattention_ros.models.plane_network import ACTIVATION_BITS, ACTIVATION_LIMIT, WEIGHT_BITS


class TensorOperations:
    """The `ops` of `models`, for tensors whose last axis is the lanes."""

    @staticmethod
    def where(mask: Tensor, if_true: Any, if_false: Any) -> Tensor:
        result = torch.where(mask, if_true, if_false)
        return result if result.is_floating_point() else result.int()

    @staticmethod
    def minimum(left: Tensor, right: Any) -> Tensor:
        return left.clamp(max=right)

    @staticmethod
    def maximum(left: Tensor, right: Any) -> Tensor:
        return left.clamp(min=right)

    @staticmethod
    def view_as_int(values: Tensor) -> Tensor:
        return values.view(torch.int32)

    @staticmethod
    def view_as_float(values: Tensor) -> Tensor:
        return values.view(torch.float32)

    clamp, reciprocal = staticmethod(torch.clamp), staticmethod(torch.reciprocal)
    to_int, to_float = staticmethod(Tensor.int), staticmethod(Tensor.float)


def run_layers(tensors: Mapping[str, Tensor], features: Tensor, classes: Tensor) -> Tensor:
    """Return the (outputs, tiles, lanes) floats for (inputs, tiles, lanes) integer `features`.

    `tensors` holds float32 integers, and `classes` the (tiles,) rows of the first bias.
    """
    sums = (tensors["layer0_weight"] @ features.flatten(1).float()).view(-1, *features.shape[1:])
    sums += tensors["layer0_bias"].index_select(0, classes).T[..., None]
    sums, index = sums.flatten(1), 1
    while f"layer{index}_weight" in tensors:
        hidden = sums.mul_(2.0**-WEIGHT_BITS).floor_().clamp_(0, ACTIVATION_LIMIT)
        weight, bias = (tensors[f"layer{index}_{kind}"] for kind in ("weight", "bias"))
        sums, index = torch.addmm(bias[:, None], weight, hidden), index + 1
    return sums.mul_(2.0 ** -(WEIGHT_BITS + ACTIVATION_BITS)).view(-1, *features.shape[1:])
