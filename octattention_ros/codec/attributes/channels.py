"""Codes an attribute as channels of integers, each with its own method and stream.

A channel is one element of the field, or one of its bytes. An attribute without channels is
stored by a general-purpose compressor.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.difference_coding import decode_differences
from octattention_ros.codec.attributes.grids import (
    AttributeGrid,
    create_range_image_grid,
    create_sequence_grid,
)
from octattention_ros.codec.attributes.inter_prediction import AttributeInterPredictor
from octattention_ros.codec.attributes.linear_coding import (
    MAX_REFERENCE_COUNT,
    prepare_linear_decoding,
)
from octattention_ros.codec.attributes.plane_coding import (
    AttributePlaneCoder,
    PlaneContext,
    PlaneDecoding,
)
from octattention_ros.codec.attributes.predictors import (
    code_with_distance_model,
    code_with_neighbour_model,
    code_with_row_column_model,
)
from octattention_ros.codec.attributes.quantisation import (
    AttributePlane,
    ChannelKey,
    QuantisationParameters,
)
from octattention_ros.codec.attributes.records import (
    SCAN_METHODS,
    ChannelMode,
    ChannelRecord,
    PredictionMethod,
    parse_attribute,
)
from octattention_ros.codec.attributes.table_coding import decode_table
from octattention_ros.codec.entropy.generic_compression import (
    as_native_flat_array,
    decompress_array,
)
from octattention_ros.codec.entropy.range_coder import RangeCoder, create_range_decoder
from octattention_ros.codec.entropy_models import EntropyModel
from octattention_ros.codec.header import NO_PARTITION, FrameHeader, get_attribute_names
from octattention_ros.codec.partition import (
    InterReference,
    Partition,
    create_scan_orders,
)
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.codec.scan_orders import SENSOR_SCAN
from octattention_ros.codec.segments import match_reference, select_sensor_partitions
from octattention_ros.codec.thread_pool import ThreadPool

NO_REFERENCE_VALUES = np.empty(0, np.int64)
_COPY_BLOCK_SIZE = 8192


class DecodedAttributes(NamedTuple):
    values: list[np.ndarray]  # of each attribute, in point order
    planes: dict[ChannelKey, AttributePlane]  # those that an inter frame may reference


class ChannelCoder:
    """What the channels of one segment share. Scan orders and grids are created on first use."""

    def __init__(
        self,
        header: FrameHeader,
        partitions: Sequence[Partition],
        entropy_model: EntropyModel,
        reference: InterReference | None,
    ) -> None:
        self.header, self.scan_orders = header, create_scan_orders(partitions, header)
        self.range_image_partition = next(iter(select_sensor_partitions(partitions)), None)
        self._networks, self._inter_predictor = entropy_model.attribute_networks, None
        self._grids: dict[int, AttributeGrid] = {}
        sources = select_sensor_partitions(reference.frame.partitions) if reference else []
        if sources and self.range_image_partition:
            self._inter_predictor = AttributeInterPredictor(self.range_image_partition, sources[0])

    def get_grid(self, scan_type: int) -> AttributeGrid:
        """Return the grid of the plane and table methods."""
        if scan_type not in self._grids:
            self._grids[scan_type] = self._create_grid(scan_type)
        return self._grids[scan_type]

    def get_plane_coder(self, scan_type: int) -> AttributePlaneCoder:
        return AttributePlaneCoder(self.get_grid(scan_type), self._networks)

    def create_plane_context(
        self,
        key: ChannelKey,
        quantisation: QuantisationParameters,
        reference_plane: np.ndarray | None,
    ) -> PlaneContext:
        predictor = self._inter_predictor
        predict_plane = predictor.bind_channel(key, quantisation) if predictor else None
        return PlaneContext(reference_plane, predict_plane)

    def code_scan(
        self,
        range_coder: RangeCoder,
        mode: ChannelMode,
        values: np.ndarray,
        reference_values: np.ndarray,
    ) -> None:
        """Encode the (n,) int64 `values`, which are in scan order, or decode into their zeros."""
        scan_order = self.scan_orders.get(mode.scan_type)
        if mode.method == PredictionMethod.ROW_COLUMN:
            code_with_row_column_model(range_coder, scan_order, values)
        elif mode.method == PredictionMethod.DISTANCE:
            code_with_distance_model(range_coder, scan_order, values, mode.distance_scale)
        elif mode.method == PredictionMethod.NEIGHBOURS:
            code_with_neighbour_model(range_coder, scan_order, values, reference_values)

    def _create_grid(self, scan_type: int) -> AttributeGrid:
        if partition := self.range_image_partition:
            if scan_type != SENSOR_SCAN:
                raise ValueError(f"scan_type must be 0 on a range image, got {scan_type}")
            return create_range_image_grid(
                partition.range_image, partition.cell_point_indices, self.header.points
            )
        scan_order = self.scan_orders.get(scan_type)
        scan_period = self.header.scan_line if scan_type == SENSOR_SCAN else 1
        return create_sequence_grid(scan_order.point_indices, scan_order.distances, scan_period)


def create_channel_coders(
    header: FrameHeader,
    partitions: Sequence[Partition],
    entropy_model: EntropyModel,
    reference: InterReference | None,
) -> dict[range, ChannelCoder]:
    """Return the coder of each segment, by its point indices. Without segments there is one."""
    if not header.segments:
        return {range(header.points): ChannelCoder(header, partitions, entropy_model, None)}
    coders, sensor_partitions = {}, enumerate(select_sensor_partitions(partitions))
    for segment in header.segments:
        segment_partitions, segment_reference = [], None
        if segment.partition_type != NO_PARTITION:
            index, partition = next(sensor_partitions)
            segment_partitions = [partition]
            segment_reference = match_reference(reference, index, type(partition))
        coders[segment.indices] = ChannelCoder(
            header.select_segment(segment), segment_partitions, entropy_model, segment_reference
        )
    return coders


def attach_attribute_planes(
    partitions: list[Partition],
    header: FrameHeader,
    segment_planes: Sequence[Mapping[ChannelKey, AttributePlane]],
) -> list[Partition]:
    """Return `partitions` with the planes of their segments, for the next frame to reference."""
    planes = (
        planes
        for segment, planes in zip(header.segments, segment_planes, strict=False)
        if segment.partition_type != NO_PARTITION
    )
    return [
        replace(item, attribute_planes=next(planes)) if isinstance(item, SensorPartition) else item
        for item in partitions
    ]


def copy_fields(sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
    """Copy each (n, ...) source to its target, in blocks of points that stay in the cache."""
    for start in range(0, len(sources[0]) if sources else 0, _COPY_BLOCK_SIZE):
        block = slice(start, start + _COPY_BLOCK_SIZE)
        for source, target in zip(sources, targets, strict=True):
            target[block] = source[block]


def split_channels(values: np.ndarray, as_bytes: bool) -> np.ndarray:
    """Return the (channel_count, n) elements of `values`, or their little-endian bytes."""
    elements = as_native_flat_array(values)
    if as_bytes:
        elements = elements.astype(elements.dtype.newbyteorder("<")).view(np.uint8)
    return np.ascontiguousarray(elements.reshape(len(values), -1).T)


def join_channels(channel_values: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Invert `split_channels` for a field of type `dtype`, in native byte order."""
    elements = np.stack(channel_values, 1) if len(channel_values) > 1 else channel_values[0]
    return elements.view(dtype.base.newbyteorder("=")).reshape(-1, *dtype.shape)


def decode_attributes(
    payloads: list[bytes], coder: ChannelCoder, thread_pool: ThreadPool
) -> DecodedAttributes:
    """Decode each attribute of one segment from its payload."""
    header = coder.header
    names = get_attribute_names(header.dtype)
    contents = {
        name: parse_attribute(payload, header.dtype[name], header.format_version)
        for name, payload in zip(names, payloads, strict=True)
    }
    records = {
        (name, index): record
        for name, content in contents.items()
        if isinstance(content, list)
        for index, record in enumerate(content)
    }
    decoder = _ChannelDecoder(coder, records)
    decoder.decode_channels(thread_pool)

    def reconstruct_attribute(name: str) -> np.ndarray:
        dtype, content = header.dtype[name], contents[name]
        if isinstance(content, bytes):
            return decompress_array(content, dtype, header.points)
        as_bytes = len(content) > math.prod(dtype.shape) or dtype.base.kind == "b"
        channel_dtype = np.dtype(np.uint8) if as_bytes else dtype.base.newbyteorder("=")
        channel_values = thread_pool.map(
            lambda index: decoder.dequantise((name, index), channel_dtype), range(len(content))
        )
        return join_channels(channel_values, dtype)

    planes = {
        key: AttributePlane(decoding.plane, records[key].quantisation)
        for key, decoding in decoder.plane_decodings.items()
    }
    return DecodedAttributes(thread_pool.map(reconstruct_attribute, names) if names else [], planes)


def _run_tasks(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


class _ChannelDecoder:
    """Entropy-decodes the channels of one segment.

    Channels that are linked by references form a chain. Chains, and the slices of a chain of
    planes, are decoded in parallel.
    """

    def __init__(self, coder: ChannelCoder, records: Mapping[ChannelKey, ChannelRecord]) -> None:
        if records and not coder.header.points:
            raise ValueError(f"an empty cloud must have 0 channels, got {len(records)}")
        self._coder, self._records = coder, records
        self._values: dict[ChannelKey, np.ndarray] = {}  # in scan order for SCAN_METHODS
        self._linear_planes: dict[ChannelKey, list[np.ndarray]] = {}  # its own, then references
        self._linear_decodings: dict[ChannelKey, PlaneDecoding] = {}
        self.plane_decodings: dict[ChannelKey, PlaneDecoding] = {}

    def decode_channels(self, thread_pool: ThreadPool) -> None:
        keys = list(self._records)
        chains: list[list[list[Callable[[], None]]]] = []  # for each channel, its chain's tasks
        # A chain whose first channel references a plane waits for the second phase.
        phases: tuple[list, list] = [], []
        for index, key in enumerate(keys):
            offset = self._validate_reference(keys, index)
            reference_key = keys[index - offset] if offset else None
            tasks = self._create_tasks(key, reference_key)
            is_mixed = reference_key in self.plane_decodings and key not in self.plane_decodings
            is_first = is_mixed or not offset
            chains.append([] if is_first else chains[index - offset])
            chains[-1].append(tasks)
            if is_first:
                phases[is_mixed].append(chains[-1])
        for phase in filter(None, phases):
            sequences = [tasks for chain in phase for tasks in zip(*chain, strict=True)]
            thread_pool.map(_run_tasks, sequences)

    def dequantise(self, key: ChannelKey, dtype: np.dtype) -> np.ndarray:
        """Return the (n,) values of a decoded channel, in the scalar type `dtype`."""
        mode, quantisation, _ = self._records[key]
        if mode.method == PredictionMethod.CONSTANT and not quantisation.residual:
            (value,) = quantisation.dequantise(np.zeros(1, np.int64), dtype).view(
                f"u{dtype.itemsize}"
            )
            return np.full(self._coder.header.points, value).view(dtype)
        return quantisation.dequantise(self._collect_values(key), dtype)

    def _collect_values(self, key: ChannelKey) -> np.ndarray:
        """Return the (n,) int64 quantised values of a decoded channel, in point order."""
        mode, coder = self._records[key].mode, self._coder
        if decoding := self.plane_decodings.get(key) or self._linear_decodings.get(key):
            plane, unassigned_values, _ = decoding
            return coder.get_grid(mode.scan_type).scatter_plane(plane, unassigned_values)
        if mode.method not in SCAN_METHODS:
            return self._values[key]
        values = np.empty(coder.header.points, np.int64)
        values[coder.scan_orders.get(mode.scan_type).point_indices] = self._values[key]
        return values

    def _validate_reference(self, keys: list[ChannelKey], index: int) -> int:
        """Return the `reference_channel_offset` of channel `index`, or raise ValueError."""
        mode = self._records[keys[index]].mode
        if not 0 <= (offset := mode.reference_channel_offset) <= index:
            raise ValueError(
                f"channel {index}: reference_channel_offset must be in 0..{index}, got {offset}"
            )
        reference_mode = self._records[keys[index - offset]].mode
        if self._coder.header.format_version > 1 and not mode.accepts_reference(reference_mode):
            raise ValueError(
                f"channel {index}: method {mode.method} with scan_type {mode.scan_type} cannot"
                f" reference method {reference_mode.method} with scan_type"
                f" {reference_mode.scan_type}"
            )
        return offset

    def _create_tasks(
        self, key: ChannelKey, reference_key: ChannelKey | None
    ) -> list[Callable[[], None]]:
        """Return one task for each slice of a plane, or else one for the channel."""
        (mode, quantisation, stream), coder = self._records[key], self._coder
        if mode.method == PredictionMethod.PLANE:
            reference_plane = self.plane_decodings[reference_key].plane if reference_key else None
            context = coder.create_plane_context(key, quantisation, reference_plane)
            decoding = coder.get_plane_coder(mode.scan_type).prepare_decoding(stream, context)
            self.plane_decodings[key] = decoding
            return decoding.slice_tasks
        if mode.method == PredictionMethod.TABLE:
            return [functools.partial(self._decode_table, key, coder.get_grid(mode.scan_type))]
        if mode.method == PredictionMethod.DIFFERENCE:
            return [functools.partial(self._decode_differences, key, reference_key)]
        if mode.method == PredictionMethod.LINEAR:
            grid = coder.get_grid(mode.scan_type)
            references = self._linear_planes[reference_key] if reference_key else []
            planes = [grid.create_zero_plane(), *references[:MAX_REFERENCE_COUNT]]
            decoding = prepare_linear_decoding(stream, planes, len(grid.unassigned_indices))
            self._linear_planes[key], self._linear_decodings[key] = planes, decoding
            return decoding.slice_tasks
        if mode.method == PredictionMethod.CONSTANT and coder.header.format_version > 1:
            self._values[key] = np.broadcast_to(np.int64(0), coder.header.points)
            return [lambda: None]
        self._values[key] = np.zeros(coder.header.points, np.int64)
        if mode.method == PredictionMethod.CONSTANT:
            return [lambda: None]
        coder.scan_orders.get(mode.scan_type)  # created here, so that no two threads create it
        return [functools.partial(self._decode_scan, key, reference_key)]

    def _decode_scan(self, key: ChannelKey, reference_key: ChannelKey | None) -> None:
        (mode, _, stream), reference_values = self._records[key], NO_REFERENCE_VALUES
        if reference_key and reference_key in self.plane_decodings:
            point_indices = self._coder.scan_orders.get(mode.scan_type).point_indices
            reference_values = self._collect_values(reference_key).take(point_indices)
        elif reference_key:
            reference_values = self._values[reference_key]
        range_coder = create_range_decoder(stream)
        self._coder.code_scan(range_coder, mode, self._values[key], reference_values)

    def _decode_differences(self, key: ChannelKey, reference_key: ChannelKey | None) -> None:
        reference_values = self._values[reference_key] if reference_key else NO_REFERENCE_VALUES
        stream, point_count = self._records[key].stream, self._coder.header.points
        self._values[key] = decode_differences(stream, point_count, reference_values)

    def _decode_table(self, key: ChannelKey, grid: AttributeGrid) -> None:
        _, quantisation, stream = self._records[key]
        quantisation.validate_integers()
        self._values[key] = decode_table(grid, stream, quantisation.offset)
