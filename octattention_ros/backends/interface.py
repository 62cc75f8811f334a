"""The interfaces between the entropy coders and the back ends. This module imports no torch."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from octattention_ros.backends.cpu.octree_network import CpuOctreeNetwork
from octattention_ros.backends.cpu.plane_network import CpuPlaneNetwork
from octattention_ros.models.architecture import ContextFeatures
from octattention_ros.models.plane_slice import PlaneSlice

_LOG = logging.getLogger(__name__)
# A larger slice, or one with longer rows, is coded on the CPU.
MAX_DEVICE_CELL_COUNT, MAX_DEVICE_TILE_COUNT, MAX_DEVICE_WIDTH = 1 << 18, 1 << 14, 1 << 16


class ContextNetwork(Protocol):
    """Maps the context features of nodes to hidden states, in exact integer arithmetic."""

    arrays: Mapping[str, np.ndarray]  # the weights, by tensor name
    batch_size: int  # preferred number of nodes per call; the result does not depend on it

    def __call__(self, context: ContextFeatures) -> np.ndarray:
        """Return the (n, width) int16 hidden states of the n nodes of `context`."""


class SlicePredictor(Protocol):
    """A slice on a device. Line `level · rows + row` is the cells of one level in one row."""

    def predict_lines(self, first_line: int, end_line: int) -> np.ndarray:
        """Return `PredictedMixtures.parameters` of these lines, valid until the next call."""

    def update_cells(self, level: int, rows: range) -> None:
        """Copy the newly decoded cells of `level` in `rows` of the slice to the device."""


class PlaneDevice(Protocol):
    def open_slice(
        self, network_name: str, plane_slice: PlaneSlice
    ) -> AbstractContextManager[SlicePredictor]:
        """Copy `plane_slice` to the device. Any fault of the device raises RuntimeError."""


class OctreePredictor(Protocol):
    def predict_intervals(self, tiles: np.ndarray) -> np.ndarray:
        """Map `extract_slice_tiles` to (tiles, 2, 2, lanes) int32: each symbol's start and end.

        Any fault of the device raises RuntimeError.
        """


@dataclass
class DeviceState:
    """Where a model runs, and why. Its networks share this, so one failure moves them all."""

    name: str = "cpu"
    reason: str = ""
    has_failed: bool = False

    def report_failure(self, error: RuntimeError) -> None:
        """Send all further work to the CPU."""
        self.reason = f"{self.name} failed: {str(error).partition(chr(10))[0]}"
        self.name, self.has_failed = "cpu", True
        _LOG.warning("continuing on the CPU, since %s", self.reason)


class AcceleratedPlaneNetwork(NamedTuple):
    """A plane network on a device, with the CPU's for small batches and after a failure."""

    name: str
    cpu_network: CpuPlaneNetwork
    device: PlaneDevice
    state: DeviceState
    min_cell_count: int  # of a batch that repays a round trip to the device


class AcceleratedOctreeNetwork(NamedTuple):
    """An octree network on a device, with the CPU's for small slices, decoding and failures."""

    cpu_network: CpuOctreeNetwork
    predictor: OctreePredictor
    state: DeviceState
    min_node_count: int  # of a slice that repays a round trip to the device


PlaneNetwork = CpuPlaneNetwork | AcceleratedPlaneNetwork
OctreeNetwork = CpuOctreeNetwork | AcceleratedOctreeNetwork
