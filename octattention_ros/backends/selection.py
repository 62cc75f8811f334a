"""Instantiates a model's networks on a back end."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.backends.cpu.network import CpuNetwork
from octattention_ros.backends.cpu.octree_network import CpuOctreeNetwork
from octattention_ros.backends.cpu.paper_network import create_cpu_paper_network
from octattention_ros.backends.cpu.plane_network import CpuPlaneNetwork
from octattention_ros.backends.fallback import HybridContextNetwork, create_fallback_paper_network
from octattention_ros.backends.interface import (
    AcceleratedOctreeNetwork,
    AcceleratedPlaneNetwork,
    DeviceState,
)
from octattention_ros.models.weights import PAPER_MODEL_NAME, ModelFamily, ModelWeights

# Multiply-adds that one CPU core executes in about the time of a round trip to a GPU.
_MIN_CONTEXT_OPERATION_COUNT, _MIN_DENSE_OPERATION_COUNT = 1 << 23, 1 << 25


class LoadedModel(NamedTuple):
    """The networks of a weights file, instantiated on a device."""

    weights: ModelWeights
    networks: Mapping[str, Any]  # by network name: the back end's type for the model's family
    state: DeviceState

    @property
    def id(self) -> bytes:
        return self.weights.id

    @property
    def device(self) -> str:
        return self.state.name


def _create_networks(weights: ModelWeights, create_network: Callable[..., Any]) -> dict[str, Any]:
    return {
        "cartesian" if name == PAPER_MODEL_NAME else name: create_network(name, arrays)
        for name, arrays in weights.networks.items()
    }


def _create_cpu_dense_network(name: str, arrays: Mapping[str, np.ndarray]) -> Any:
    network_type = CpuOctreeNetwork if name.startswith("cartesian") else CpuPlaneNetwork
    return network_type.from_tensors(arrays)


def create_cpu_model(weights: ModelWeights) -> LoadedModel:
    """Instantiate `weights` as numba kernels."""
    factories: dict[ModelFamily, Callable[..., Any]] = {
        ModelFamily.CONTEXT: lambda _, arrays: CpuNetwork(arrays),
        ModelFamily.PAPER: lambda _, arrays: create_cpu_paper_network(arrays),
        ModelFamily.DENSE: _create_cpu_dense_network,
    }
    networks = _create_networks(weights, factories[weights.family])
    return LoadedModel(weights, networks, DeviceState())


def _count_operations(arrays: Mapping[str, np.ndarray]) -> int:
    """Return a network's multiply-adds for one cell or node."""
    return sum(values.size for name, values in arrays.items() if name.endswith("_weight"))


def create_torch_model(weights: ModelWeights, device: str, is_hybrid: bool = False) -> LoadedModel:
    """Instantiate `weights` on the torch device `device`. This imports torch.

    If `is_hybrid`, the CPU kernels take the batches that are too small to repay a round trip.
    They always decode the octrees of format 2, whose tiles each depend on the tile before.
    """
    from octattention_ros.backends.pytorch.network import TorchNetwork
    from octattention_ros.backends.pytorch.octree_device import TensorOctreeNetwork
    from octattention_ros.backends.pytorch.paper_network import create_torch_paper_network
    from octattention_ros.backends.pytorch.plane_device import TorchPlaneDevice

    state, networks = DeviceState(device), dict(create_cpu_model(weights).networks)
    if weights.family == ModelFamily.PAPER:
        device_network = create_torch_paper_network(weights.networks[PAPER_MODEL_NAME], device)
        network = create_fallback_paper_network(networks["cartesian"], device_network, state)
        return LoadedModel(weights, {"cartesian": network}, state)
    if weights.family == ModelFamily.CONTEXT:
        for name, arrays in weights.networks.items():
            min_count = is_hybrid * _MIN_CONTEXT_OPERATION_COUNT // _count_operations(arrays)
            networks[name] = HybridContextNetwork(
                networks[name], TorchNetwork(arrays, device), state, min_count
            )
        return LoadedModel(weights, networks, state)
    planes = {
        name: arrays
        for name, arrays in weights.networks.items()
        if isinstance(networks[name], CpuPlaneNetwork)
    }
    plane_device = TorchPlaneDevice(planes, device)
    for name, arrays in weights.networks.items():
        min_count = is_hybrid * _MIN_DENSE_OPERATION_COUNT // _count_operations(arrays)
        networks[name] = (
            AcceleratedPlaneNetwork(name, networks[name], plane_device, state, min_count)
            if name in planes
            else AcceleratedOctreeNetwork(
                networks[name], TensorOctreeNetwork(arrays, device), state, min_count
            )
        )
    return LoadedModel(weights, networks, state)


@functools.cache
def diagnose_driver() -> str | None:
    """Return the reason why CUDA is unavailable, if that is known without importing torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    return None if importlib.util.find_spec("torch") else "torch is not installed"


def diagnose_cuda() -> str | None:
    """Return the reason why CUDA is unavailable, or None if it is available."""
    if reason := diagnose_driver():  # checked first, because importing torch takes seconds
        return reason
    import torch

    return None if torch.cuda.is_available() else "torch finds no GPU"
