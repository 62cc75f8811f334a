"""Integer weights in safetensors files, validated on loading so that inference is exact."""

import enum
import functools
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from octattention_ros.models import paper
from octattention_ros.models.architecture import (
    CHANNEL_BLOCK_SIZE,
    FEATURES,
    FLOAT32_EXACT_LIMIT,
    INTRA_NETWORK_NAMES,
    PROBABILITY_BITS,
    SURFACE_NETWORK_NAME,
    TABLE_LIMIT,
    VALUE_LIMIT,
    NetworkSize,
)
from octattention_ros.models.dense_weights import DENSE_NETWORK_NAMES, validate_dense_network

_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
_SHIPPED_FILES = {
    "realtime": "format2/realtime",
    "fast": "format2/fast",
    "best": "format2/best",
    "paper": "non_commercial/paper",  # a build may leave this one out
    "fast_format1": "fast",
    "best_format1": "best",
}
SHIPPED_MODELS = {
    name: path
    for name, stem in _SHIPPED_FILES.items()
    if (path := _WEIGHTS_DIRECTORY / f"{stem}.safetensors").is_file()
}
PAPER_MODEL_NAME = "paper"  # of the model, and of the only network in its file
ID_BYTES = 6
_MAX_FILE_BYTES = 1 << 26
_MAX_WIDTH, _MAX_DEPTH = 512, 32

# The dtype, minimum and maximum of a tensor, by the last word of its name.
_TENSOR_FORMATS = {
    "table": (np.int8, -TABLE_LIMIT, TABLE_LIMIT),
    "weight": (np.int16, -VALUE_LIMIT, VALUE_LIMIT),
    "bias": (np.int32, -FLOAT32_EXACT_LIMIT, FLOAT32_EXACT_LIMIT),
    "rate": (np.int32, 0, 255),
    "sigmoid": (np.int32, 1, (1 << PROBABILITY_BITS) - 1),  # neither bit value has probability 0
    # The paper's model.
    "embedding": (np.int16, -paper.ACTIVATION_LIMIT, paper.ACTIVATION_LIMIT),
    "matrix": (np.int16, -32767, 32767),
    "offset": (np.int32, -(1 << 26), 1 << 26),
    "gain": (np.int16, -32767, 32767),
    "centre": (np.int16, -paper.ACTIVATION_LIMIT, paper.ACTIVATION_LIMIT),
    "exp": (np.int32, 1, 1 << paper.EXP_BITS),
    "window": (np.int32, 1, paper.WINDOW_SIZE),
}


def get_tensor_format(name: str) -> tuple[type, int, int]:
    """Return the dtype, minimum and maximum of the tensor `name`."""
    return _TENSOR_FORMATS[name.rpartition("_")[2]]


class ModelFamily(enum.Enum):
    """The kind of a model's networks, which selects its entropy coders and its format version."""

    CONTEXT = enum.auto()  # format 1: attention over embedded contexts
    PAPER = enum.auto()  # format 1: the OctAttention paper's transformer
    DENSE = enum.auto()  # format 2: perceptrons on tiles of dense features


@dataclass(frozen=True)
class ModelWeights:
    """The validated contents of a weights file."""

    family: ModelFamily
    networks: Mapping[str, Mapping[str, np.ndarray]]  # network name → tensor name → values
    id: bytes  # prefix of the file's SHA-256; the `model_id` of frames
    file_bytes: bytes

    @classmethod
    def from_bytes(cls, data: bytes) -> "ModelWeights":
        """Parse the safetensors file `data`. Raise ValueError if it is not a valid model."""
        try:
            arrays = safetensors.numpy.load(data)
        except (KeyError, safetensors.SafetensorError) as error:
            raise ValueError(str(error)) from error
        family, names = _identify_networks(arrays)
        networks: dict[str, dict[str, np.ndarray]] = {name: {} for name in names}
        for key, values in arrays.items():
            network_name, _, name = key.partition(".")
            if network_name not in networks:
                raise ValueError(
                    f"tensor {key!r} is unexpected: its network must be one of {names}"
                )
            networks[network_name][name] = values.copy()  # numba types read-only arrays apart
        for network_name, network in networks.items():
            _NETWORK_VALIDATORS[family](network, network_name)
        return cls(family, networks, _compute_model_id(data), data)


def _identify_networks(arrays: Mapping[str, np.ndarray]) -> tuple[ModelFamily, list[str]]:
    """Return the family of a file with the tensors `arrays`, and the networks that it must have."""
    if f"{PAPER_MODEL_NAME}.window" in arrays:
        return ModelFamily.PAPER, [PAPER_MODEL_NAME]
    if "beam.architecture" in arrays:
        has_surface = f"{SURFACE_NETWORK_NAME}.architecture" in arrays
        names = [
            name for name in DENSE_NETWORK_NAMES if has_surface or name != SURFACE_NETWORK_NAME
        ]
        return ModelFamily.DENSE, names
    present_names = {*INTRA_NETWORK_NAMES, *(key.partition(".")[0] for key in arrays)}
    return ModelFamily.CONTEXT, [name for name in FEATURES if name in present_names]


def _compute_model_id(file_bytes: bytes) -> bytes:
    """Return the first ID_BYTES of the SHA-256 of `file_bytes`."""
    return hashlib.sha256(file_bytes).digest()[:ID_BYTES]


def serialise_weights(networks: Mapping[str, Mapping[str, np.ndarray]]) -> bytes:
    """Return the validated safetensors file of `networks`."""
    arrays = {
        f"{network_name}.{name}": values
        for network_name, network in networks.items()
        for name, values in network.items()
    }
    data = safetensors.numpy.save(arrays)
    ModelWeights.from_bytes(data)  # raises ValueError for weights that would not load
    return data


def load_weights(model: str | os.PathLike) -> ModelWeights:
    """Load `model`: the name of a shipped model, or the path of a weights file."""
    path = SHIPPED_MODELS.get(str(model), Path(model))
    if str(model) == PAPER_MODEL_NAME and PAPER_MODEL_NAME not in SHIPPED_MODELS:
        raise ValueError("model 'paper' is for non-commercial use, and this install leaves it out")
    if not path.is_file():
        raise ValueError(
            f"model {str(model)!r} is neither a file nor one of {sorted(SHIPPED_MODELS)}"
        )
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(
                f"file size {path.stat().st_size:,} is past the limit of {_MAX_FILE_BYTES:,} bytes"
            )
        return ModelWeights.from_bytes(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"model {path} is not a usable weights file: {error}") from error


@functools.cache
def _index_shipped_models() -> dict[bytes, str]:
    """Return the name of each shipped model by its identifier."""
    return {_compute_model_id(path.read_bytes()): name for name, path in SHIPPED_MODELS.items()}


def get_shipped_name(model_id: bytes) -> str | None:
    """Return the name of the shipped model `model_id`, or None."""
    return _index_shipped_models().get(model_id)


def validate_network_size(size: NetworkSize) -> None:
    """Raise ValueError if the format does not allow a context network of `size`."""
    if size.width not in range(CHANNEL_BLOCK_SIZE, _MAX_WIDTH + 1, CHANNEL_BLOCK_SIZE):
        raise ValueError(
            f"width must be a multiple of {CHANNEL_BLOCK_SIZE} up to {_MAX_WIDTH}, got {size.width}"
        )
    if not 1 <= size.depth <= _MAX_DEPTH:
        raise ValueError(f"depth must be in 1..{_MAX_DEPTH}, got {size.depth}")


def _validate_context_network(arrays: Mapping[str, np.ndarray], network_name: str) -> None:
    """Raise ValueError unless `arrays` is a network `network_name` with exact float32 sums."""
    size = (
        NetworkSize.from_weights(arrays)
        if np.ndim(arrays.get("mix_bias", 0)) == 1
        else NetworkSize(CHANNEL_BLOCK_SIZE, 1)
    )
    validate_network_size(size)
    _validate_tensors(arrays, size.get_tensor_shapes(network_name), network_name)
    for name in (name for name in arrays if name.endswith("_weight")):
        bias = arrays[name.replace("_weight", "_bias")]
        max_sum = (VALUE_LIMIT * np.abs(arrays[name]).sum(axis=1) + np.abs(bias)).max()
        if max_sum >= FLOAT32_EXACT_LIMIT:
            raise ValueError(
                f"sums with {name} can reach 2^24, where float32 is inexact: got {max_sum}"
            )


def validate_paper_size(size: paper.PaperNetworkSize) -> None:
    """Raise ValueError if the format does not allow a paper model of `size`."""
    for name, channel_count in size._asdict().items():
        if channel_count not in range(2, _MAX_WIDTH + 1, 2):
            raise ValueError(
                f"{name} width must be even and in 2..{_MAX_WIDTH}, got {channel_count}"
            )
    if size.width > 2 * _MAX_WIDTH:
        raise ValueError(
            f"total embedding width must be at most {2 * _MAX_WIDTH}, got {size.width}"
        )


def _validate_paper_network(arrays: Mapping[str, np.ndarray], network_name: str) -> None:
    """Raise ValueError unless `arrays` is a paper model whose sums fit in int32."""
    try:
        size = paper.PaperNetworkSize.from_weights(arrays)
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"a {PAPER_MODEL_NAME} tensor is missing or has no size: {error}"
        ) from error
    validate_paper_size(size)
    _validate_tensors(arrays, size.tensor_shapes, network_name)
    if arrays["exp"][0] != 1 << paper.EXP_BITS:
        raise ValueError(
            f"exp must start at 1, stored as {1 << paper.EXP_BITS}, got {arrays['exp'][0]}"
        )
    for name in size.matrix_shapes:
        max_sum = paper.ACTIVATION_LIMIT * np.abs(arrays[f"{name}_matrix"]).sum(axis=1).max()
        if max_sum >= 1 << 31:
            raise ValueError(f"sums with {name}_matrix can overflow int32: they reach {max_sum}")


def _validate_tensors(
    arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]], network_name: str
) -> None:
    """Raise ValueError unless `arrays` has exactly `shapes`, and valid dtypes and values."""
    if mismatched_names := set(shapes).symmetric_difference(arrays):
        raise ValueError(
            f"the {network_name} tensors {sorted(mismatched_names)} are missing or unexpected"
        )
    for name, values in arrays.items():
        dtype, min_value, max_value = get_tensor_format(name)
        if values.shape != shapes[name] or values.dtype != dtype:
            raise ValueError(
                f"{name} must be {np.dtype(dtype)} of shape {shapes[name]},"
                f" got {values.dtype} of shape {values.shape}"
            )
        if values.min() < min_value or values.max() > max_value:
            raise ValueError(
                f"{name} must lie from {min_value} to {max_value},"
                f" got {values.min()} to {values.max()}"
            )


_NETWORK_VALIDATORS = {
    ModelFamily.CONTEXT: _validate_context_network,
    ModelFamily.PAPER: _validate_paper_network,
    ModelFamily.DENSE: validate_dense_network,
}
