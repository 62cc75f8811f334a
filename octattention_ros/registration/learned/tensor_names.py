"""The mapping between the networks' attribute names and the tensor names stored in files."""

from collections.abc import Mapping
from typing import Any

from torch import nn

# Attribute name to stored name. Weights files and checkpoints contain the stored names, so these
# must never change. An attribute that is not listed is stored under its Python name.
_STORED_NAMES = {
    "attention": "exchange",
    "cost_volume": "volumes",
    "cross_attention": "across",
    "edge_convolutions": "others",
    "edge_projection": "edge",
    "endpoint_projection": "ends",
    "gaussian_head": "shape",
    "input_mlp": "first",
    "log_scale": "log_sharpness",
    "output_mlp": "mix",
    "point_weight_head": "say",
    "position_encoder": "place",
    "projection": "project",
    "self_attention": "within",
    "similarity_head": "likeness",
    "source_projection": "own",
    "target_projection": "other",
}
_ATTRIBUTE_NAMES = {stored: attribute for attribute, stored in _STORED_NAMES.items()}


class RegistrationNetwork(nn.Module):
    """A module whose state dict uses the stored names, also when it is a submodule."""

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        tensors = super().state_dict(*args, prefix=prefix, **kwargs)
        _rename_tensors(tensors, prefix, _STORED_NAMES)
        return tensors

    def _load_from_state_dict(self, tensors: dict[str, Any], prefix: str, *args: Any) -> None:
        _rename_tensors(tensors, prefix, _ATTRIBUTE_NAMES)
        super()._load_from_state_dict(tensors, prefix, *args)


def _rename_tensors(tensors: dict[str, Any], prefix: str, names: Mapping[str, str]) -> None:
    """Map the dot-separated components after `prefix` of each key through `names`, in place."""
    for key in [key for key in tensors if key.startswith(prefix)]:
        components = key.removeprefix(prefix).split(".")
        tensors[prefix + ".".join(names.get(name, name) for name in components)] = tensors.pop(key)
