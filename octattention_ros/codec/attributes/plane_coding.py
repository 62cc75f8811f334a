"""Entropy-codes one attribute channel as a plane."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from octattention_ros.backends.interface import PlaneNetwork
from octattention_ros.codec.attributes.grids import AttributeGrid
from octattention_ros.codec.entropy.delta_coding import decode_deltas, encode_deltas
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.planes.attribute_coding import compute_default_value
from octattention_ros.codec.planes.bin_edges import expand_edge_codes, select_edge_codes
from octattention_ros.codec.planes.slice_coding import decode_slice, encode_slice
from octattention_ros.codec.thread_pool import ThreadPool, gather_results
from octattention_ros.models.plane_features import MAX_VALUE
from octattention_ros.models.plane_slice import PlaneSlice

_PLANE_SYNTAX = ListSyntax(
    "plane stream",
    is_inter=bool,
    default_value=int,
    max_value=int,
    edge_codes=bytes,
    unassigned_values=bytes,
    slices=tuple,
)


class PlaneContext(NamedTuple):
    """What the network reads besides the channel and the ranges. Planes have the grid's shape."""

    reference_plane: np.ndarray | None  # of the reference channel
    # Returns the reference frame's channel, for a `max_value`; None if there is no such channel.
    predict_plane: Callable[[int], np.ndarray] | None


class PlaneDecoding(NamedTuple):
    """A channel whose slices are still to be decoded."""

    plane: np.ndarray
    unassigned_values: np.ndarray
    slice_tasks: list[Callable[[], None]]  # each reads only its slice of the reference channel


class AttributePlaneCoder(NamedTuple):
    """Codes the channels of one grid."""

    grid: AttributeGrid
    networks: Mapping[str, PlaneNetwork]

    def submit_encoding(
        self,
        plane: np.ndarray,
        unassigned_values: np.ndarray,
        context: PlaneContext,
        thread_pool: ThreadPool,
    ) -> Callable[[], bytes]:
        """Queue the slices of `plane`, and return a function that gives the channel's stream."""
        default_value, max_value = compute_default_value(plane), max(int(plane.max()), 1)
        edge_codes = select_edge_codes(plane, max_value)
        tasks = [
            thread_pool.submit(encode_slice, *arguments)
            for arguments in self._bind_slices(plane, context, default_value, max_value, edge_codes)
        ]
        return lambda: _PLANE_SYNTAX.serialise(
            is_inter=context.predict_plane is not None,
            default_value=default_value,
            max_value=max_value,
            edge_codes=edge_codes,
            unassigned_values=encode_deltas(unassigned_values) if len(unassigned_values) else b"",
            slices=[b"".join(levels) for levels in gather_results(tasks)],
        )

    def prepare_decoding(self, stream: bytes, context: PlaneContext) -> PlaneDecoding:
        """Parse `stream`. Raise ValueError if it is invalid."""
        entries, grid = _PLANE_SYNTAX.parse(stream), self.grid
        max_value, default_value = entries.max_value, entries.default_value
        if not 1 <= max_value <= MAX_VALUE:
            raise ValueError(f"plane: max_value must be in 1..{MAX_VALUE}, got {max_value}")
        if not 1 <= default_value <= max_value:
            raise ValueError(f"plane: default_value must be in 1..{max_value}, got {default_value}")
        if [type(item) for item in entries.slices] != [bytes] * len(grid.layout.slices):
            raise ValueError(
                f"plane: slices must be {len(grid.layout.slices)} byte strings,"
                f" got {len(entries.slices)} entries"
            )
        if not entries.is_inter:
            context = context._replace(predict_plane=None)
        elif not context.predict_plane:
            raise ValueError("plane: is_inter is set, but no reference frame has this channel")
        plane = grid.create_zero_plane()
        slices = self._bind_slices(plane, context, default_value, max_value, entries.edge_codes)
        tasks: list[Callable[[], None]] = [
            functools.partial(decode_slice, *arguments, slice_stream)
            for arguments, slice_stream in zip(slices, entries.slices, strict=True)
        ]
        (unassigned_values,) = decode_deltas(
            entries.unassigned_values, len(grid.unassigned_indices)
        )
        return PlaneDecoding(plane, unassigned_values, tasks)

    def _bind_slices(
        self,
        plane: np.ndarray,
        context: PlaneContext,
        default_value: int,
        max_value: int,
        edge_codes: bytes,
    ) -> list[tuple[PlaneNetwork, PlaneSlice]]:
        reference_plane, predict_plane = context
        reference_plane = self.grid.absent_plane if reference_plane is None else reference_plane
        planes = [plane, self.grid.ranges, reference_plane]
        planes += [predict_plane(max_value)] if predict_plane else []
        network = self.networks["attribute_inter" if predict_plane else "attribute"]
        bin_edges = expand_edge_codes(edge_codes, max_value)
        slices = self.grid.layout.bind_planes(planes, default_value, max_value, bin_edges)
        return [(network, plane_slice) for plane_slice in slices]
