"""Scan orders: the sequences in which the attribute predictors visit the points of a cloud."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.header import FrameHeader

# The stored scan types. The Morton scan follows the octree's leaves, and suits a shuffled cloud.
SENSOR_SCAN, MORTON_SCAN = 0, 1


class ScanOrder(NamedTuple):
    """(n,) arrays, indexed by scan position."""

    point_indices: np.ndarray  # int32 indices into the cloud
    above_indices: np.ndarray  # int32 earlier scan position of a nearby point in the previous row
    rows: np.ndarray  # int32 range-image row, or position within the scan period
    columns: np.ndarray  # int32 range-image column, or number of the scan period
    distances: np.ndarray  # float32 metres from the sensor; 0 for no return


class ScanOrderCache:
    """Creates each scan order of one frame on first use, with `create_scan_order(scan_type)`."""

    def __init__(self, create_scan_order: Callable[[int], ScanOrder]) -> None:
        self._create_scan_order = create_scan_order
        self._scan_orders: dict[int, ScanOrder] = {}

    def get(self, scan_type: int) -> ScanOrder:
        """Return the scan order of `scan_type`."""
        if scan_type not in self._scan_orders:
            self._scan_orders[scan_type] = self._create_scan_order(scan_type)
        return self._scan_orders[scan_type]


def create_periodic_scan_order(
    point_indices: np.ndarray, period: int, distances: np.ndarray
) -> ScanOrder:
    """Return the scan over `point_indices` whose direction repeats every `period` points."""
    positions = np.arange(len(point_indices), dtype=np.int32)
    above_offset = 3 if period == 1 else period
    above_indices = np.where(positions < period, positions - 1, positions - above_offset).clip(0)
    return ScanOrder(
        point_indices, above_indices, positions % period, positions // period, distances
    )


def create_sequential_scan_order(header: FrameHeader) -> ScanOrder:
    """Return the scan over the cloud of `header` in index order, with all distances 0."""
    point_indices = np.arange(header.points, dtype=np.int32)
    distances = np.zeros(header.points, np.float32)
    return create_periodic_scan_order(point_indices, header.scan_line, distances)
