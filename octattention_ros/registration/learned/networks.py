"""The networks of the learned methods, and their weights files. This module imports torch."""

import functools
from pathlib import Path

import safetensors.torch
import torch

from octattention_ros.registration.learned.dcp import Dcp
from octattention_ros.registration.learned.deepvcp import DeepVcp
from octattention_ros.registration.learned.hybrid import Hybrid
from octattention_ros.registration.learned.l3net import L3Net

Network = DeepVcp | L3Net | Dcp | Hybrid
NETWORKS: dict[str, type[Network]] = {
    "deepvcp": DeepVcp,
    "l3net": L3Net,
    "dcp": Dcp,
    "hybrid": Hybrid,
}
WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"


def serialise_network(network: torch.nn.Module) -> bytes:
    """Return the weights of `network` as a float16 safetensors file."""
    return safetensors.torch.save(
        {name: tensor.half().cpu() for name, tensor in network.state_dict().items()}
    )


def load_network(method: str, weights: str | Path | None = None) -> Network:
    """Return the network of `method` with the file `weights`, by default the shipped weights."""
    path = Path(weights or WEIGHTS_DIRECTORY / f"{method}.safetensors")
    try:
        return _deserialise_network(method, path.read_bytes())
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        cause = "it contains another network" if isinstance(error, RuntimeError) else error
        raise ValueError(f"cannot use {path} as weights for {method}: {cause}") from error


@functools.lru_cache(len(NETWORKS))
def _deserialise_network(method: str, data: bytes) -> Network:
    with torch.random.fork_rng(devices=[]):  # preserve the caller's random state
        network = NETWORKS[method]()
    network.load_state_dict(safetensors.torch.load(data))
    return network.eval().requires_grad_(False)
