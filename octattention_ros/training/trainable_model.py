"""Float parameterisations of the context networks' integer weights, and their loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from octattention_ros.backends.pytorch.network import compute_hidden_states
from octattention_ros.codec.format1.octree_intra_contexts import OCCUPANCY_BITS, OFFSET_THRESHOLDS
from octattention_ros.models.architecture import (
    ACTIVATION_BITS,
    COARSE_BIN_COUNT,
    DECISION_COUNT,
    FEATURES,
    FINE_BIN_COUNT,
    LOGIT_LIMIT,
    PROBABILITY_BITS,
    WEIGHT_BITS,
    NetworkSize,
)
from octattention_ros.models.weights import get_tensor_format

_ACTIVATION_SCALE = 2**ACTIVATION_BITS
_WEIGHT_SCALE = 2**WEIGHT_BITS
_SCALES_BY_SUFFIX = {
    "table": _ACTIVATION_SCALE,
    "weight": _WEIGHT_SCALE,
    "bias": _WEIGHT_SCALE * _ACTIVATION_SCALE,
}
_INITIALISATION_STEPS = 600
_EXACT_FRACTION = 0.05  # the final part of a job that uses the rounding of integer inference


def _get_fixed_point_scale(name: str) -> int:
    """Return the integer that represents 1.0 in the tensor `name`."""
    return _SCALES_BY_SUFFIX[name.rpartition("_")[2]]


class TrainableModel(nn.Module):
    """The parameters that all context networks have. Subclasses add weight sharing."""

    def __init__(self, network_name: str, size: NetworkSize) -> None:
        super().__init__()
        shapes, width, self.size = size.get_tensor_shapes(network_name), size.width, size
        self.node_table = nn.Parameter(0.05 * torch.randn(shapes["node_table"]))
        self.neighbour_table = nn.Parameter(0.05 * torch.randn(shapes["sibling_table"]))
        self.layers = nn.ModuleDict(
            {name: nn.Linear(input_count, width) for name, input_count in size.layer_inputs.items()}
        )
        self.decision_layer = nn.Linear(width, DECISION_COUNT)

    def compute_tables(self) -> tuple[Tensor, Tensor]:
        """Return the (rows, width) embedding tables of node and of neighbour features."""
        raise NotImplementedError

    def compute_output_layer(self) -> tuple[Tensor, Tensor]:
        """Return the output layer's (DECISION_COUNT, width) weight and its bias."""
        return self.decision_layer.weight, self.decision_layer.bias

    def _compute_scaled_weights(self) -> dict[str, Tensor]:
        """Return the tensors by stored name, in fixed-point units, unclamped and unrounded."""
        weights: dict[str, Any] = dict(
            zip(("node_table", "sibling_table"), self.compute_tables(), strict=True)
        )
        layers = {name: (layer.weight, layer.bias) for name, layer in self.layers.items()}
        for name, (weight, bias) in {**layers, "decision": self.compute_output_layer()}.items():
            weights |= {f"{name}_weight": weight, f"{name}_bias": bias}
        # Residual connections are folded into the matrices, so they cost nothing at inference.
        for name in self.size.output_layer_names[1:]:
            matrix = weights[f"{name}_weight"]
            weights[f"{name}_weight"] = matrix / 2 + torch.eye(len(matrix), device=matrix.device)
        return {name: _get_fixed_point_scale(name) * values for name, values in weights.items()}

    def compute_integer_weights(self, exact: bool) -> dict[str, Tensor]:
        """Return the tensors in fixed-point units, clamped to their ranges; rounded if `exact`."""
        weights = {
            name: values.clamp(*get_tensor_format(name)[1:])
            for name, values in self._compute_scaled_weights().items()
        }
        if exact:
            return {
                name: _apply_straight_through(torch.round, values)
                for name, values in weights.items()
            }
        return weights

    def forward(
        self, node_features: Tensor, neighbour_features: Tensor, decisions: Tensor, progress: float
    ) -> Tensor:
        """Return the mean bits per node of a batch of `Examples`.

        Before the last `_EXACT_FRACTION` of `progress`, each floor is replaced by its mean, -0.5.
        """
        exact, decisions = progress >= 1 - _EXACT_FRACTION, decisions.long()

        def apply_floor(values: Tensor) -> Tensor:
            return _apply_straight_through(torch.floor, values) if exact else values - 0.5

        weights = self.compute_integer_weights(exact)
        hidden = compute_hidden_states(
            weights, node_features.long(), neighbour_features.long(), apply_floor
        )
        sums = functional.linear(hidden, weights["decision_weight"], weights["decision_bias"])
        logits = sums.gather(1, decisions.abs()) / (_WEIGHT_SCALE * _ACTIVATION_SCALE)
        nats = functional.binary_cross_entropy_with_logits(
            logits, (decisions > 0).float(), (decisions != 0).float(), reduction="sum"
        )
        return nats / (len(decisions) * math.log(2))

    def initialise_from_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Fit the parameters to the integer weights `arrays` of a network of equal or less size."""
        targets = {name: values.detach() for name, values in self._compute_scaled_weights().items()}
        _copy_weights(arrays, targets)
        optimiser = torch.optim.Adam(self.parameters(), betas=(0.9, 0.95))
        for step in range(_INITIALISATION_STEPS):
            optimiser.param_groups[0]["lr"] = 0.2 * (1 - step / _INITIALISATION_STEPS) ** 3
            optimiser.zero_grad()
            residuals = [
                (values - targets[name]) / _get_fixed_point_scale(name)
                for name, values in self._compute_scaled_weights().items()
            ]
            torch.stack([residual.square().sum() for residual in residuals]).sum().backward()
            optimiser.step()

    def export_weights(self, adaptation_rate: int = 0) -> dict[str, np.ndarray]:
        """Return the arrays of a weights file. An `adaptation_rate` of 0 disables adaptation."""
        with torch.no_grad():
            weights = self.compute_integer_weights(exact=True)
        logits = (torch.arange(-LOGIT_LIMIT, LOGIT_LIMIT).double() + 0.5) / _ACTIVATION_SCALE
        probabilities = torch.round(torch.sigmoid(logits) * 2**PROBABILITY_BITS)
        weights["decision_rate"] = torch.tensor([adaptation_rate])
        weights["sigmoid"] = probabilities.clamp(*get_tensor_format("sigmoid")[1:])
        return {
            name: values.cpu().numpy().astype(get_tensor_format(name)[0])
            for name, values in weights.items()
        }


class TrainableOctreeModel(TrainableModel):
    """An octree network whose table rows are a shared projection plus a residual for each row.

    The projection takes the occupancy or offset that a row stands for, so rare rows generalise from
    frequent ones. Export sums the two terms, so inference costs the same.
    """

    occupancy_features: Tensor
    offset_features: Tensor
    decision_child_indices: Tensor

    def __init__(self, network_name: str, size: NetworkSize) -> None:
        super().__init__(network_name, size)
        width, occupancy_bits = size.width, torch.tensor(OCCUPANCY_BITS).float()
        normalised_bits = occupancy_bits / occupancy_bits.sum(1, keepdim=True).clamp(min=1)
        occupancy_features = torch.cat([occupancy_bits, normalised_bits], 1)
        self.register_buffer("occupancy_features", occupancy_features, persistent=False)
        self.register_buffer("offset_features", _compute_offset_features(), persistent=False)
        self.parent_projection = nn.Linear(16, width)
        self.occupancy_projection = nn.Linear(16, width)
        self.offset_projection = nn.Sequential(
            nn.Linear(self.offset_features.shape[1], 64), nn.ReLU(), nn.Linear(64, width)
        )
        self.child_layer = nn.Linear(width, 8)
        child_indices = [max(decision.bit_length() - 1, 0) for decision in range(DECISION_COUNT)]
        self.register_buffer(
            "decision_child_indices", torch.tensor(child_indices), persistent=False
        )

    def compute_tables(self) -> tuple[Tensor, Tensor]:
        """Add the shared projections to the node and neighbour tables."""
        neighbour_rows = [
            self.occupancy_projection(self.occupancy_features),
            self.offset_projection(self.offset_features),
        ]
        node_table = _add_shared_rows(
            self.node_table, [self.parent_projection(self.occupancy_features)]
        )
        return node_table, _add_shared_rows(self.neighbour_table, neighbour_rows)

    def compute_output_layer(self) -> tuple[Tensor, Tensor]:
        """Add to each decision's row the row that all decisions on the same child share."""
        child_indices = self.decision_child_indices
        return (
            self.decision_layer.weight / 2 + self.child_layer.weight[child_indices],
            self.decision_layer.bias / 2 + self.child_layer.bias[child_indices],
        )


class TrainableRangeImageModel(TrainableModel):
    """A range image network whose tables are a piecewise linear term plus a residual for each row.

    Most features are quantised scalars, so adjacent rows should have similar embeddings.
    """

    def __init__(self, network_name: str, size: NetworkSize) -> None:
        super().__init__(network_name, size)
        self.node_spline, self.neighbour_spline = (
            _InterpolatedTable(
                torch.block_diag(*map(_create_feature_basis, row_counts.values())), size.width
            )
            for row_counts in FEATURES[network_name]
        )

    def compute_tables(self) -> tuple[Tensor, Tensor]:
        """Add the piecewise linear terms to the node and neighbour tables."""
        node_rows, neighbour_rows = self.node_spline(), self.neighbour_spline()
        return node_rows + self.node_table / 2, neighbour_rows + self.neighbour_table / 2


class _InterpolatedTable(nn.Module):
    """A table whose rows each interpolate up to four learned knots, by a (rows, knots) basis."""

    knot_weights: Tensor
    knot_indices: Tensor

    def __init__(self, basis: Tensor, width: int) -> None:
        super().__init__()
        self.knot_table = nn.Parameter(0.05 * torch.randn(basis.shape[1], width))
        for name, values in zip(("knot_weights", "knot_indices"), basis.topk(4), strict=True):
            self.register_buffer(name, values, persistent=False)

    def forward(self) -> Tensor:
        """Return the (rows, width) table."""
        return functional.embedding_bag(
            self.knot_indices, self.knot_table, mode="sum", per_sample_weights=self.knot_weights
        )


def create_trainable_model(network_name: str, size: NetworkSize) -> TrainableModel:
    """Create the randomly initialised network `network_name`, a key of `FEATURES`."""
    if network_name.startswith("cartesian"):
        return TrainableOctreeModel(network_name, size)
    return TrainableRangeImageModel(network_name, size)


def _copy_weights(source: Mapping[str, np.ndarray], target: Mapping[str, Tensor]) -> None:
    """Overwrite the first channels of `target`, so that they compute the network `source`.

    Their weights for the channels and features that `source` lacks are set to 0.
    """
    source_width = NetworkSize.from_weights(source).width
    target_width = NetworkSize.from_weights(target).width
    for name, values in target.items():
        if name not in source:  # an added layer starts as the identity
            identity = _WEIGHT_SCALE * torch.eye(source_width, target_width)
            values[:source_width] = identity if values.ndim == 2 else _WEIGHT_SCALE // 2
            continue
        source_values = values.new_tensor(source[name])
        row_count = len(source_values)
        if name.endswith("_table"):
            values[:, :source_width] = functional.pad(
                source_values, (0, 0, 0, len(values) - row_count)
            )
        elif name.endswith("_bias"):
            values[:row_count] = source_values
        else:
            blocks = source_values.unflatten(1, (-1, source_width))
            values[:row_count] = functional.pad(blocks, (0, target_width - source_width)).flatten(1)


def _create_linear_basis(row_count: int) -> Tensor:
    """Return (row_count, knots) linear interpolation weights, with knots about 4 rows apart."""
    knot_count = row_count // 4 + 2
    positions = torch.linspace(0, knot_count - 1, row_count)
    return (1 - (positions[:, None] - torch.arange(knot_count)).abs()).relu()


def _create_feature_basis(row_count: int) -> Tensor:
    """Return the (row_count, knots) basis of a feature, whose layout `row_count` identifies."""
    if row_count == COARSE_BIN_COUNT**2:  # a pair of coarse bins
        coarse_basis = _create_linear_basis(COARSE_BIN_COUNT)
        return torch.kron(coarse_basis, coarse_basis)
    if row_count > FINE_BIN_COUNT and row_count % FINE_BIN_COUNT == 0:
        # A fine bin in one of several classes: one set of knots for each, and a shared set.
        class_count = row_count // FINE_BIN_COUNT
        class_basis = torch.cat([torch.eye(class_count), torch.ones(class_count, 1)], 1)
        return torch.kron(class_basis, _create_linear_basis(FINE_BIN_COUNT))
    return _create_linear_basis(row_count)


def _apply_straight_through(rounding: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Apply `rounding` to `values` with the gradient of the identity function."""
    return rounding(values.detach()) + (values - values.detach())


def _add_shared_rows(table: Tensor, row_blocks: list[Tensor]) -> Tensor:
    """Replace the first rows of `table` by `row_blocks` plus a quarter of those rows."""
    shared_rows = torch.cat(row_blocks)
    return torch.cat([shared_rows + table[: len(shared_rows)] / 4, table[len(shared_rows) :]])


def _compute_offset_features() -> Tensor:
    """Return (offset rows, 19) features of each neighbour offset: direction, distance and signs."""
    negative_thresholds = [-threshold for threshold in OFFSET_THRESHOLDS[::-1]]
    axis_offsets = torch.tensor([*negative_thresholds, 0, *OFFSET_THRESHOLDS]).float()
    offsets = torch.cartesian_prod(axis_offsets, axis_offsets, axis_offsets)
    inverse_distance = 1 / offsets.norm(dim=1, keepdim=True).clamp(min=1)
    direction, signs = offsets * inverse_distance, offsets.sign()
    moments = [direction.square(), direction * direction.roll(1, dims=1)]
    return torch.cat(
        [direction, direction * inverse_distance, inverse_distance, signs, signs.abs(), *moments], 1
    )
