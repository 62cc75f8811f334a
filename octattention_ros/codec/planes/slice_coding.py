"""Entropy-codes one slice of a plane, with its network on the CPU or on a device.

The entropy coder always runs on the CPU. An encoder knows every cell, so a device predicts its
slice at once. A decoder alternates with the device, one group of rows of one level at a time.
"""

import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from octattention_ros.backends.cpu.plane_network import CpuPlaneNetwork, PredictedMixtures
from octattention_ros.backends.interface import (
    MAX_DEVICE_CELL_COUNT,
    MAX_DEVICE_TILE_COUNT,
    MAX_DEVICE_WIDTH,
    AcceleratedPlaneNetwork,
    PlaneNetwork,
)
from octattention_ros.codec.entropy import rans
from octattention_ros.codec.entropy.mixture_coding import MAX_ROUND_COUNT
from octattention_ros.codec.planes.tile_coding import code_levels, create_skip_state
from octattention_ros.models.plane_network import LEVEL_COUNT, TILE_SIZE, get_level_columns
from octattention_ros.models.plane_slice import PlaneSlice
from octattention_ros.stage_timers import time_stage

MAX_ROUND_TRIP_COUNT = 48  # to a device, over all slices of a plane
T = TypeVar("T")


def encode_slice(network: PlaneNetwork, plane_slice: PlaneSlice) -> list[bytes]:
    """Return the part of the stream that each of the LEVEL_COUNT levels needs."""

    def encode_levels(
        source: CpuPlaneNetwork | PredictedMixtures, source_slice: PlaneSlice = plane_slice
    ) -> tuple[rans.RansCoder, np.ndarray]:
        coder = rans.create_rans_encoder((MAX_ROUND_COUNT + 1) * _bound_tile_count(plane_slice))
        return coder, code_levels(source, source_slice, 0, LEVEL_COUNT, coder, create_skip_state())

    def encode_on_device(network: AcceleratedPlaneNetwork) -> tuple[rans.RansCoder, np.ndarray]:
        rows = range(len(plane_slice.rows))
        with network.device.open_slice(network.name, plane_slice) as predictor:
            mixtures = _wrap_parameters(predictor.predict_lines(0, LEVEL_COUNT * len(rows)))
            return encode_levels(mixtures, _select_target_rows(plane_slice, rows))

    with time_stage("network"):
        coder, level_ends = _run_on_backend(network, plane_slice, encode_levels, encode_on_device)
    with time_stage("coder"):
        return rans.finish_encoding(coder, level_ends)


def decode_slice(
    network: PlaneNetwork, plane_slice: PlaneSlice, stream: bytes, level_count: int = LEVEL_COUNT
) -> None:
    """Write the cells of the first `level_count` levels into the slice's first plane."""

    def decode_on_cpu(network: CpuPlaneNetwork) -> None:
        coder = rans.create_rans_decoder(stream)
        code_levels(network, plane_slice, 0, level_count, coder, create_skip_state())

    with time_stage("network"):
        _run_on_backend(
            network,
            plane_slice,
            decode_on_cpu,
            lambda network: _decode_on_device(network, plane_slice, stream, level_count),
        )


def _bound_tile_count(plane_slice: PlaneSlice) -> int:
    """Return an upper bound on the number of tiles in all levels."""
    return (plane_slice.planes[0].shape[1] // TILE_SIZE + LEVEL_COUNT + 1) * len(plane_slice.rows)


def _run_on_backend(
    network: PlaneNetwork,
    plane_slice: PlaneSlice,
    run_on_cpu: Callable[[CpuPlaneNetwork], T],
    run_on_device: Callable[[AcceleratedPlaneNetwork], T],
) -> T:
    """If the device fails, start the slice again on the CPU. No context reads a later cell."""
    if isinstance(network, CpuPlaneNetwork):
        return run_on_cpu(network)
    width = plane_slice.planes[0].shape[1]
    if (
        network.min_cell_count <= width * len(plane_slice.rows) <= MAX_DEVICE_CELL_COUNT
        and width <= MAX_DEVICE_WIDTH
        and _bound_tile_count(plane_slice) <= MAX_DEVICE_TILE_COUNT
        and not network.state.has_failed
    ):
        try:
            return run_on_device(network)
        except RuntimeError as error:
            network.state.report_failure(error)
    return run_on_cpu(network.cpu_network)


def _wrap_parameters(parameters: np.ndarray) -> PredictedMixtures:
    return PredictedMixtures((0,) * (parameters.shape[1] // 3), parameters)


def _select_target_rows(plane_slice: PlaneSlice, rows: range) -> PlaneSlice:
    """Return what the coder needs of `rows` once their distributions are known."""
    return plane_slice._replace(
        planes=plane_slice.planes[:1], rows=plane_slice.rows[rows.start : rows.stop]
    )


def _decode_on_device(
    network: AcceleratedPlaneNetwork, plane_slice: PlaneSlice, stream: bytes, level_count: int
) -> None:
    """Decode the coarse levels, whose groups are small, on the CPU, and the rest on the device."""
    row_count, (plane_row_count, width) = len(plane_slice.rows), plane_slice.planes[0].shape
    group_starts = np.unique(plane_slice.groups, return_index=True)[1].tolist()
    groups = list(itertools.starmap(range, itertools.pairwise([*group_starts, row_count])))
    round_trip_count = MAX_ROUND_TRIP_COUNT * row_count // max(plane_row_count - 1, row_count)
    device_levels = []
    for level in range(max(LEVEL_COUNT - round_trip_count // len(groups), 0), level_count):
        first_column, stride = get_level_columns(level)
        cell_count = len(range(first_column, width, stride)) * row_count
        if cell_count >= max(network.min_cell_count * len(groups), 1):
            device_levels.append(level)
    coder, skip_state = rans.create_rans_decoder(stream), create_skip_state()
    first_level = min(device_levels, default=level_count)
    code_levels(network.cpu_network, plane_slice, 0, first_level, coder, skip_state)
    if not device_levels:
        return
    with network.device.open_slice(network.name, plane_slice) as predictor:
        for level, rows in itertools.product(range(first_level, level_count), groups):
            lines = level * row_count + rows.start, level * row_count + rows.stop
            mixtures = _wrap_parameters(predictor.predict_lines(*lines))
            target = _select_target_rows(plane_slice, rows)
            code_levels(mixtures, target, level, level + 1, coder, skip_state)
            predictor.update_cells(level, rows)
