"""The OctAttention paper's model in floating point, and its `TrainingTask`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn import functional

from octattention_ros.backends.pytorch.paper_network import embed_nodes, split_heads
from octattention_ros.cloud import extract_valid_xyz
from octattention_ros.codec.format1.window_coding import AncestorFeatures
from octattention_ros.codec.octree.construction import build_octree
from octattention_ros.models import paper
from octattention_ros.models.paper import ACTIVATION_BITS, EMBEDDING_ROW_COUNTS, WEIGHT_BITS
from octattention_ros.models.weights import get_tensor_format
from octattention_ros.training.sources import TrainingDataset

_ACTIVATION_LIMIT = paper.ACTIVATION_LIMIT / 2**ACTIVATION_BITS
_KEY_LIMIT = paper.KEY_LIMIT / 2**paper.KEY_BITS
_FIXED_POINT_SCALES = {  # by the suffix of a tensor's stored name
    "embedding": 2**ACTIVATION_BITS,
    "matrix": 2**WEIGHT_BITS,
    "offset": 2 ** (WEIGHT_BITS + ACTIVATION_BITS),
    "gain": 2**WEIGHT_BITS,
    "centre": 2**ACTIVATION_BITS,
}
# Added on export, so that the right shifts of integer inference round to nearest.
_ROUNDING_OFFSETS = {"offset": 2 ** (WEIGHT_BITS - 1), "centre": 0.5}
_NODES_PER_CLOUD = 250_000


@dataclass(frozen=True)
class PaperTask:
    """Trains the paper's model. The last three fields select ablations."""

    dataset: TrainingDataset = TrainingDataset()
    size: paper.PaperNetworkSize = paper.PaperNetworkSize()
    window_size: int = paper.WINDOW_SIZE
    use_sibling_occupancy: bool = True  # the siblings' ancestors are in the context either way
    use_attention: bool = True  # if False, the window is averaged, which leaves an MLP
    name = "paper"
    loss_unit = "bits per node"

    @property
    def batch_size(self) -> int:
        """The number of windows in a batch. The node count is independent of `window_size`."""
        return 4 * paper.WINDOW_SIZE // self.window_size

    @property
    def buffer_size(self) -> int:
        """The number of windows in the shuffle buffer."""
        return 1000 * self.batch_size

    def create_model(self) -> "TrainablePaperModel":
        """Create a randomly initialised model."""
        return TrainablePaperModel(self)

    def sample_examples(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Sample n >= `count` windows.

        Return (n, window_size, GENERATION_COUNT, 3) embedding row indices, and (n, window_size)
        occupancy symbols, which are 0 past the end of a level.
        """
        chunks: list[tuple[np.ndarray, np.ndarray]] = []
        while sum(len(symbols) for _, symbols in chunks) < count:
            levels = _build_augmented_octree(extract_valid_xyz(self.dataset.sample_cloud(rng)), rng)
            ancestors, slots = AncestorFeatures(), np.arange(self.window_size)
            sample_fraction = _NODES_PER_CLOUD / sum(map(len, levels))
            for depth, occupancy in enumerate(levels, 1):
                starts = np.arange(0, len(occupancy), self.window_size)
                starts = starts[rng.random(len(starts)) < sample_fraction]
                padded_occupancy = np.append(occupancy, np.uint8(0))
                symbols = padded_occupancy.take(starts[:, None] + slots, mode="clip")
                chunks.append((ancestors.gather_windows(occupancy, starts, slots), symbols))
                if depth < len(levels):
                    ancestors.advance_level(occupancy)
        return list(map(np.concatenate, zip(*chunks, strict=True)))


def _build_augmented_octree(points: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return each level's occupancy of a randomly rotated and mirrored (n, 3) `points`.

    The depth is the paper's 12 in 65% of calls, and otherwise 13 to 16 with a larger root.
    """
    yaw = rng.normal(0, 0.05) + np.pi * rng.integers(2) if rng.random() < 0.7 else rng.uniform(0, 7)
    rotation = Rotation.from_euler("xyz", [*rng.normal(0, 0.004, 2), yaw]).as_matrix()
    xyz = (rotation * (1, rng.choice([-1, 1]), 1)) @ points.T
    xyz -= xyz.mean(axis=1, keepdims=True)
    root_size, depth = 2 * np.abs(xyz).max() * rng.uniform(1, 1.08) + 1e-6, 12
    if rng.random() < 0.35:
        root_size, depth = root_size * 2 ** rng.random(), int(rng.integers(13, 17))
    xyz -= xyz.min(axis=1, keepdims=True)
    xyz[2] += rng.uniform(0, root_size / 64)  # simulates an outlier below the ground
    cells = (xyz * ((2**depth - 1) / root_size)).astype(np.int32)
    return build_octree(cells, max(int(cells.max()).bit_length(), 1)).occupancy


def _widen_weights(
    weights: dict[str, np.ndarray],
    old_size: paper.PaperNetworkSize,
    new_size: paper.PaperNetworkSize,
) -> dict[str, np.ndarray]:
    """Widen the float `weights` from `old_size` to `new_size` by duplicating channels.

    A channel's outgoing weights are split at random among its copies, which breaks their symmetry.
    The function is preserved except in layer normalisation, which counts each copy as a channel.
    """
    generation_width = old_size.width // paper.GENERATION_COUNT
    occupancy_sources = np.arange(new_size.occupancy) % old_size.occupancy
    generation_sources = np.append(
        occupancy_sources, np.arange(old_size.occupancy, generation_width)
    )
    sources = (generation_sources + np.arange(0, old_size.width, generation_width)[:, None]).ravel()
    are_copies, rng, new_weights = sources[:, None] == sources, np.random.default_rng(0), {}
    for name, values in weights.items():
        shape = new_size.tensor_shapes[name]
        if name == "occupancy_embedding":
            values = values[:, occupancy_sources]
        if len(values) != shape[0]:
            values = values[sources]
        if values.shape != shape:
            proportions = rng.uniform(0.5, 1.5, shape)
            values = values[:, sources] * proportions / (proportions @ are_copies)
        new_weights[name] = (values.T / are_copies.sum(axis=0)).T if "query" in name else values
    return new_weights


class TrainablePaperModel(nn.Module):
    """The float arithmetic for `paper.compute_logits`.

    It clamps activations to the limits of integer inference, and ignores that inference's rounding.
    """

    def __init__(self, task: PaperTask) -> None:
        super().__init__()
        self.task, size = task, task.size
        self.embeddings = nn.ParameterDict(
            {
                f"{name}_table": nn.Parameter(0.7 * torch.randn(row_count, getattr(size, name)))
                for name, row_count in EMBEDDING_ROW_COUNTS.items()
            }
        )
        self.layers = nn.ModuleDict(
            {
                name: nn.Linear(input_count, output_count)
                for name, (output_count, input_count) in size.matrix_shapes.items()
            }
        )
        self.norms = nn.ModuleDict(
            {name: nn.LayerNorm(size.width) for name in paper.NORM_LAYER_NAMES}
        )

    def forward(self, nodes: Tensor, symbols: Tensor, progress: float) -> Tensor:
        """Return the mean bits per node of a batch from `PaperTask.sample_examples`."""
        with torch.autocast(nodes.device.type, torch.bfloat16, enabled=nodes.is_cuda):
            logits = paper.compute_logits(self, nodes)[..., 1:].flatten(0, 1)
        targets = symbols.flatten().long() - 1
        return functional.cross_entropy(logits.float(), targets, ignore_index=-1) / math.log(2)

    def _get_embedding_tables(self) -> list[Tensor]:
        """Return the tables, with the sibling occupancy rows zeroed under that ablation."""
        occupancy, *other_tables = (
            self.embeddings[f"{name}_table"] for name in EMBEDDING_ROW_COUNTS
        )
        if not self.task.use_sibling_occupancy:
            occupancy = functional.pad(occupancy[:256], (0, 0, 0, 256))
        return [occupancy, *other_tables]

    def embed(self, nodes: Tensor) -> Tensor:
        """Map the row indices `nodes` to (batch, window, width) embeddings."""
        dtype = torch.bfloat16 if nodes.is_cuda else torch.float32
        return embed_nodes([table.to(dtype) for table in self._get_embedding_tables()], nodes)

    def linear(self, name: str, inputs: Tensor) -> Tensor:
        """Apply the linear layer `name` to the last axis of `inputs`."""
        return self.layers[name](inputs)

    def relu(self, inputs: Tensor) -> Tensor:
        """Clamp `inputs` between 0 and the activation limit."""
        return functional.hardtanh(inputs, 0, _ACTIVATION_LIMIT)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Apply causal multi-head attention to (batch, window, width) tensors."""
        keys, values = (functional.hardtanh(x, -_KEY_LIMIT, _KEY_LIMIT) for x in (keys, values))
        queries, keys, values = map(split_heads, (queries * self.task.use_attention, keys, values))
        outputs = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=2.0**-paper.SCORE_BITS
        )
        return outputs.transpose(1, 2).flatten(2)

    def add_and_normalise(self, name: str, shortcut: Tensor, residual: Tensor) -> Tensor:
        """Apply the layer normalisation `name` to `shortcut + residual`, and clamp the result."""
        gain, bias = (values.to(residual.dtype) for values in self.norms[name].parameters())
        with torch.autocast(residual.device.type, enabled=False):  # it would cast to float32
            outputs = functional.layer_norm(shortcut + residual, gain.shape, gain, bias)
        return functional.hardtanh(outputs, -_ACTIVATION_LIMIT, _ACTIVATION_LIMIT)

    def _get_parameters_by_stored_name(self) -> dict[str, Tensor]:
        parameters = {
            f"{name}_embedding": self.embeddings[f"{name}_table"] for name in EMBEDDING_ROW_COUNTS
        }
        for modules, suffixes in (
            (self.layers, ("matrix", "offset")),
            (self.norms, ("gain", "centre")),
        ):
            for name, module in modules.items():
                stored_names = (f"{name}_{suffix}" for suffix in suffixes)
                parameters |= zip(stored_names, module.parameters(), strict=True)
        return parameters

    @torch.no_grad()
    def initialise_from_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load the integer weights `arrays`, whose occupancy embedding may be narrower."""
        parameters, weights = self._get_parameters_by_stored_name(), {}
        for name in parameters:
            suffix = name.rpartition("_")[2]
            rounding_offset = _ROUNDING_OFFSETS.get(suffix, 0)
            weights[name] = (arrays[name] - rounding_offset) / _FIXED_POINT_SCALES[suffix]
        weights = _widen_weights(
            weights, paper.PaperNetworkSize.from_weights(arrays), self.task.size
        )
        for name, values in parameters.items():
            values.copy_(values.new_tensor(weights[name]))

    @torch.no_grad()
    def export_weights(self) -> dict[str, np.ndarray]:
        """Return the integer arrays of a weights file, with the task's ablations applied."""
        parameters = self._get_parameters_by_stored_name()
        parameters["occupancy_embedding"] = self._get_embedding_tables()[0]
        exponents = np.arange(paper.EXP_TABLE_SIZE) / 2**paper.EXP_STEP_BITS
        arrays = {
            "exp": 2**paper.EXP_BITS * np.exp(-exponents),
            "window": np.array([self.task.window_size]),
        }
        for name, values in parameters.items():
            suffix, is_used = (
                name.rpartition("_")[2],
                self.task.use_attention or "query" not in name,
            )
            scaled_values = values.cpu().numpy() * is_used * _FIXED_POINT_SCALES[suffix]
            arrays[name] = scaled_values + _ROUNDING_OFFSETS.get(suffix, 0)
        return {
            name: np.rint(values)
            .clip(*get_tensor_format(name)[1:])
            .astype(get_tensor_format(name)[0])
            for name, values in arrays.items()
        }
