"""Format 1 networks on a device, which continue on the CPU if the device fails."""

from functools import partial

import numpy as np

from octattention_ros.backends.interface import ContextNetwork, DeviceState
from octattention_ros.models.architecture import ContextFeatures
from octattention_ros.models.paper import PaperNetwork


class HybridContextNetwork:
    """Dispatches each batch of a context network to the CPU or the device by its node count."""

    def __init__(
        self,
        cpu_network: ContextNetwork,
        device_network: ContextNetwork,
        state: DeviceState,
        min_node_count: int,
    ) -> None:
        self.arrays, self.batch_size = device_network.arrays, device_network.batch_size
        self._cpu_network, self._device_network = cpu_network, device_network
        self._state, self._min_node_count = state, min_node_count

    def __call__(self, context: ContextFeatures) -> np.ndarray:
        if len(context.node) >= self._min_node_count and not self._state.has_failed:
            try:
                return self._device_network(context)
            except RuntimeError as error:
                self._state.report_failure(error)
        return self._cpu_network(context)


class _FallbackWindows:
    """The result of `PaperNetwork.start_windows`. It keeps its inputs for a replay on the CPU."""

    def __init__(
        self,
        cpu_network: PaperNetwork,
        device_network: PaperNetwork,
        state: DeviceState,
        window_count: int,
    ) -> None:
        self._cpu_network, self._state, self._window_count = cpu_network, state, window_count
        self._compute_logits = device_network.start_windows(window_count)
        self._device_inputs: list[np.ndarray] | None = []  # None once the CPU has taken over

    def __call__(self, nodes: np.ndarray) -> np.ndarray:
        if self._device_inputs is not None:
            if not self._state.has_failed:
                try:
                    logits = self._compute_logits(nodes)
                    self._device_inputs.append(nodes)
                    return logits
                except RuntimeError as error:
                    self._state.report_failure(error)
            self._compute_logits = self._cpu_network.start_windows(self._window_count)
            for earlier_nodes in self._device_inputs:
                self._compute_logits(earlier_nodes)
            self._device_inputs = None
        return self._compute_logits(nodes)


def create_fallback_paper_network(
    cpu_network: PaperNetwork, device_network: PaperNetwork, state: DeviceState
) -> PaperNetwork:
    """Return `device_network`, which moves to `cpu_network` once `state` has failed."""
    return device_network._replace(
        start_windows=partial(_FallbackWindows, cpu_network, device_network, state)
    )
