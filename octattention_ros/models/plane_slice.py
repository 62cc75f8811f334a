"""The input of a plane network: some rows of a plane, which are coded independently of the rest."""

from typing import NamedTuple

import numpy as np

from octattention_ros.lanes import KernelArray, KernelInteger


class PlaneSlice(NamedTuple):
    # One (plane rows, width) int32 image for each of the network's NETWORK_PLANES. In a decoder the
    # first holds 0 in each cell that exists, and receives the decoded values.
    planes: tuple[np.ndarray, ...]
    rows: np.ndarray  # (r,) int64 rows of the planes, in coding order
    groups: np.ndarray  # (r,) int64, ascending: a row's context is in rows of earlier groups
    # (r, ROW_ROLE_COUNT) int64 index into `rows` of the row in each role; r for none
    context_rows: np.ndarray
    row_parameters: np.ndarray  # (r, 5) float32 `RowParameters`, at the spacing of adjacent columns
    max_value: KernelInteger
    bin_edges: KernelArray  # (max_value + 2,) float32 lower edges; empty for `value - 0.5`
