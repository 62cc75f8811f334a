"""Validates the networks of a format 2 weights file, so that inference is exact and in bounds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octattention_ros.models import octree_features, plane_features
from octattention_ros.models.octree_network import OCTREE_ARCHITECTURES, get_octree_tensor_shapes
from octattention_ros.models.plane_network import (
    ACTIVATION_LIMIT,
    ARCHITECTURES,
    CHANNEL_MULTIPLE,
    GROUP_COUNT,
    LEVEL_COUNT,
    MAX_CHANNEL_COUNT,
    MAX_SUM,
    WEIGHT_LIMIT,
)

# The network of each stored name, as its architectures call it.
DENSE_NETWORK_NAMES = {
    "beam": "range",
    "beam_inter": "range_inter",
    "attribute": "attribute",
    "attribute_inter": "attribute_inter",
    "cartesian": "octree",
    "cartesian_inter": "octree_inter",
    "cartesian_surface": "octree",  # optional
}
MAX_HIDDEN_LAYER_COUNT = 32


def get_stored_name(network_name: str) -> str:
    """Return the name in weights files, and in `--network`, of an architecture's `network_name`."""
    return next(stored for stored, name in DENSE_NETWORK_NAMES.items() if name == network_name)


def get_hidden_widths(tensors: Mapping[str, np.ndarray]) -> tuple[int, ...]:
    """Return the output count of each layer but the last."""
    widths: list[int] = []
    while (matrix := tensors.get(f"layer{len(widths)}_weight")) is not None and matrix.ndim == 2:
        widths.append(len(matrix))
    return tuple(widths[:-1])


def validate_hidden_widths(widths: tuple[int, ...]) -> None:
    if not 1 <= len(widths) <= MAX_HIDDEN_LAYER_COUNT:
        raise ValueError(f"depth must be in 1..{MAX_HIDDEN_LAYER_COUNT}, got {len(widths)}")
    for width in widths:
        if width not in range(CHANNEL_MULTIPLE, MAX_CHANNEL_COUNT + 1, CHANNEL_MULTIPLE):
            raise ValueError(
                f"width must be a multiple of {CHANNEL_MULTIPLE} up to {MAX_CHANNEL_COUNT},"
                f" got {width}"
            )


def _get_plane_tensor_shapes(
    index: int, hidden_widths: tuple[int, ...]
) -> dict[str, tuple[int, ...]]:
    architecture = ARCHITECTURES[index]
    widths = [architecture.input_count, *hidden_widths, architecture.output_count]
    shapes: dict[str, tuple[int, ...]] = {"architecture": (1,)}
    for layer, shape in enumerate(zip(widths[1:], widths, strict=False)):
        shapes[f"layer{layer}_weight"], shapes[f"layer{layer}_bias"] = shape, shape[:1]
    return shapes | {"layer0_bias": (LEVEL_COUNT * GROUP_COUNT, widths[1])}


def validate_dense_network(tensors: Mapping[str, np.ndarray], stored_name: str) -> None:
    """Raise ValueError unless `tensors` are a valid network for `stored_name`."""
    is_octree = stored_name.startswith("cartesian")
    architectures: Sequence[Any] = OCTREE_ARCHITECTURES if is_octree else ARCHITECTURES
    get_tensor_shapes = get_octree_tensor_shapes if is_octree else _get_plane_tensor_shapes
    valid_indices = [
        index
        for index, architecture in enumerate(architectures)
        if architecture.network_name == DENSE_NETWORK_NAMES[stored_name]
    ]
    stored_index = tensors.get("architecture", np.empty(0)).ravel()[:2].tolist()
    if stored_index not in [[index] for index in valid_indices]:
        raise ValueError(
            f"{stored_name}.architecture must be in {valid_indices}, got {stored_index}"
        )
    validate_hidden_widths(hidden_widths := get_hidden_widths(tensors))
    shapes = get_tensor_shapes(int(stored_index[0]), hidden_widths)
    if mismatched_names := set(shapes).symmetric_difference(tensors):
        raise ValueError(
            f"the {stored_name} tensors {sorted(mismatched_names)} are missing or unexpected"
        )
    for name, values in tensors.items():
        dtype = np.dtype(np.int16 if name.endswith("_weight") else np.int32)
        if (values.dtype, values.shape) != (dtype, shapes[name]):
            raise ValueError(
                f"{stored_name}.{name} must be {dtype} of shape {shapes[name]},"
                f" got {values.dtype} of shape {values.shape}"
            )
    _validate_magnitudes(
        tensors, stored_name, (octree_features if is_octree else plane_features).FEATURE_LIMIT
    )


def _validate_magnitudes(
    tensors: Mapping[str, np.ndarray], stored_name: str, feature_limit: int
) -> None:
    """Raise ValueError unless every operand and sum is exact in float32 and TF32."""
    if (
        max_entry := np.abs(tensors.get("upper_table", np.zeros(1)).astype(np.int64)).max()
    ) > MAX_SUM:
        raise ValueError(f"{stored_name}.upper_table must lie within ±{MAX_SUM}, got {max_entry}")
    for name in (name for name in tensors if name.endswith("_weight")):
        weights = np.abs(tensors[name].astype(np.int64))
        biases = np.abs(tensors[name.replace("_weight", "_bias")].astype(np.int64))
        if weights.max() > WEIGHT_LIMIT:
            raise ValueError(
                f"{stored_name}.{name} must lie within ±{WEIGHT_LIMIT}, got {weights.max()}"
            )
        input_limit = feature_limit if name == "layer0_weight" else ACTIVATION_LIMIT
        if (max_sum := (input_limit * weights.sum(axis=1) + biases).max()) > MAX_SUM:
            raise ValueError(
                f"sums with {stored_name}.{name} can reach {max_sum};"
                " float32 stops being exact at 2^24"
            )
