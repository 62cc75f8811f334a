"""Computes and plots the attention weights of the paper's model for one octree node."""

from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from octattention_ros.backends.pytorch.paper_network import TorchIntegerArithmetic, as_tensors
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.codec.companding import ErrorBound
from octattention_ros.codec.encoder.octree_quantisation import quantise_points
from octattention_ros.codec.format1.window_coding import AncestorFeatures
from octattention_ros.codec.octree.construction import build_octree, compute_child_offsets
from octattention_ros.models import paper
from octattention_ros.models.paper import HEAD_COUNT, LAYER_COUNT


class AttentionMap(NamedTuple):
    """The attention of the last node in a window over all nodes of that window."""

    centres: np.ndarray  # (nodes, 3) metres
    attention_weights: np.ndarray  # (LAYER_COUNT, HEAD_COUNT, nodes); sums to 1 over the nodes


class _AttentionRecorder(TorchIntegerArithmetic):
    """Integer inference that records each layer's attention weights for the last node."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(as_tensors(arrays, "cpu"), int(arrays["window"][0]))
        self.attention_by_layer: list[np.ndarray] = []

    def compute_attention(self, scores: Tensor) -> Tensor:
        attention = super().compute_attention(scores)
        last_row = attention[0, :, -1].numpy()
        self.attention_by_layer.append(last_row / last_row.sum(axis=1, keepdims=True))
        return attention


def compute_attention_map(
    arrays: Mapping[str, np.ndarray],
    points: np.ndarray,
    position: Sequence[float],
    node_size: float,
) -> AttentionMap:
    """Run the weights `arrays` on the window that ends at the node nearest to `position`.

    `points` is a structured array. `position` and the node's edge, `node_size`, are in metres.
    """
    xyz = extract_coordinates(points)
    parameters, _, cells, reconstructed_xyz = quantise_points(
        xyz, compute_valid_mask(xyz), points.dtype, ErrorBound(node_size * 3**0.5 / 4)
    )
    if not reconstructed_xyz:
        raise ValueError(f"the cloud has no valid points among its {points.size}")
    octree, ancestors = build_octree(cells, parameters.depth), AncestorFeatures()
    for occupancy in octree.occupancy[:-1]:
        ancestors.advance_level(occupancy)
    occupancy = octree.occupancy[-1]
    point_indices = octree.first_point_indices[compute_child_offsets(occupancy)[:-1]]
    centres = (cells.T[point_indices] // 2 * 2 + 0.5 + parameters.corner) * parameters.step
    stop = int(np.linalg.norm(centres - position, axis=1).argmin()) + 1
    start, recorder = max(stop - int(arrays["window"][0]), 0), _AttentionRecorder(arrays)
    window = ancestors.gather_windows(occupancy, np.array([start]), np.arange(stop - start))
    paper.compute_logits(recorder, torch.from_numpy(window))
    return AttentionMap(centres[start:stop], np.array(recorder.attention_by_layer))


def plot_attention(
    file: BinaryIO, points: np.ndarray, attention_map: AttentionMap, half_width: float
) -> None:
    """Write a PNG top view of `points` within `half_width` metres of the node, for each head."""
    node, xyz = attention_map.centres[-1], extract_coordinates(points)
    is_visible = compute_valid_mask(xyz) & (np.abs(xyz.T - node)[:, :2] < half_width).all(axis=1)
    figure, norm = Figure(figsize=(13, 6.4), layout="constrained"), LogNorm(1e-4, 1, clip=True)
    panels = figure.subplots(LAYER_COUNT, HEAD_COUNT, sharex=True, sharey=True)
    for (layer, head), axes in np.ndenumerate(panels):
        weights = attention_map.attention_weights[layer, head].clip(1e-4)
        order = np.argsort(weights)  # plot the largest weights last
        axes.scatter(*xyz[:2, is_visible], s=1, c="#3a3f4b", lw=0)
        markers = axes.scatter(
            *attention_map.centres[order, :2].T,
            s=16,
            c=weights[order],
            lw=0,
            cmap="plasma",
            norm=norm,
        )
        axes.scatter(*node[:2], s=130, facecolors="none", edgecolors="white")
        axes.set(title=f"layer {layer + 1}, head {head + 1}", aspect="equal", facecolor="#0b0b12")
    axes.set_xlim(node[0] - half_width, node[0] + half_width)
    axes.set_ylim(node[1] - half_width, node[1] + half_width)
    figure.colorbar(markers, ax=panels, label="attention weight of the circled node", shrink=0.7)
    figure.savefig(file, format="png", dpi=90)
