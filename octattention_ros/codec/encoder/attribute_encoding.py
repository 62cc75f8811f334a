"""Entropy-codes attribute channels whose modes are decided."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.channels import NO_REFERENCE_VALUES, ChannelCoder
from octattention_ros.codec.attributes.difference_coding import encode_differences
from octattention_ros.codec.attributes.linear_coding import encode_linear
from octattention_ros.codec.attributes.quantisation import (
    AttributePlane,
    ChannelKey,
    QuantisationParameters,
)
from octattention_ros.codec.attributes.records import (
    ChannelMode,
    ChannelRecord,
    PredictionMethod,
    serialise_attribute,
)
from octattention_ros.codec.attributes.table_coding import encode_table
from octattention_ros.codec.encoder.attribute_tables import TableType, fit_table
from octattention_ros.codec.encoder.linear_weights import fit_linear_weights
from octattention_ros.codec.entropy.adaptive_models import MAX_INTEGER_DECISIONS
from octattention_ros.codec.entropy.generic_compression import compress_array
from octattention_ros.codec.entropy.range_coder import create_range_encoder, finish_stream
from octattention_ros.codec.thread_pool import ThreadPool, gather_results


class AttributeChannel(NamedTuple):
    """A channel to encode."""

    key: ChannelKey
    mode: ChannelMode
    quantisation: QuantisationParameters
    quantised_values: np.ndarray  # (n,) int64, in point order
    # The same values as a plane, or in scan order, if the method reads them so.
    arranged_values: np.ndarray
    table_type: TableType | None = None  # for `PredictionMethod.TABLE`
    reference_values: np.ndarray = NO_REFERENCE_VALUES  # in the same arrangement
    stream: bytes | None = None  # set once the channel is encoded
    is_inter: bool = False  # whether `stream` depends on the reference frame
    reference_planes: tuple[np.ndarray, ...] = ()  # for `PredictionMethod.LINEAR`, nearest first

    def to_record(self) -> ChannelRecord:
        return ChannelRecord(self.mode, self.quantisation, self.stream or b"")


class CodedAttribute(NamedTuple):
    values: np.ndarray  # as they will be decoded
    channels: list[AttributeChannel]  # [] for the general-purpose compressor
    payload: bytes = b""  # set once the attribute is encoded


def submit_channel(
    channel: AttributeChannel, coder: ChannelCoder, thread_pool: ThreadPool
) -> Callable[[], AttributeChannel]:
    """Queue the encoding of `channel`, and return a function that gives it with its stream."""
    mode = channel.mode
    if channel.stream is not None or mode.method == PredictionMethod.CONSTANT:
        return lambda: channel
    is_inter = False
    if mode.method == PredictionMethod.PLANE:
        reference_plane = channel.reference_values if mode.reference_channel_offset else None
        context = coder.create_plane_context(channel.key, channel.quantisation, reference_plane)
        plane_coder, is_inter = coder.get_plane_coder(mode.scan_type), bool(context.predict_plane)
        unassigned_values = channel.quantised_values[plane_coder.grid.unassigned_indices]
        get_stream = plane_coder.submit_encoding(
            channel.arranged_values, unassigned_values, context, thread_pool
        )
    else:
        get_stream = thread_pool.submit(_encode_stream, channel, coder)
    return lambda: channel._replace(stream=get_stream(), is_inter=is_inter)


def _encode_stream(channel: AttributeChannel, coder: ChannelCoder) -> bytes:
    values, offset = channel.arranged_values, channel.quantisation.offset
    if channel.mode.method == PredictionMethod.DIFFERENCE:
        return encode_differences(values, channel.reference_values)
    if channel.mode.method == PredictionMethod.LINEAR:
        planes, grid = [values, *channel.reference_planes], coder.get_grid(channel.mode.scan_type)
        unassigned_values = channel.quantised_values[grid.unassigned_indices]
        return encode_linear(planes, fit_linear_weights(planes), unassigned_values)
    if channel.table_type:
        grid = coder.get_grid(channel.mode.scan_type)
        model = fit_table(channel.table_type, grid, values, offset)
        return encode_table(grid, model, values, offset)
    range_coder = create_range_encoder(len(values) * MAX_INTEGER_DECISIONS)
    coder.code_scan(range_coder, channel.mode, values, channel.reference_values)
    return finish_stream(range_coder)


def submit_attribute(
    attribute: CodedAttribute, coder: ChannelCoder, thread_pool: ThreadPool
) -> Callable[[], CodedAttribute]:
    """Queue the encoding of `attribute`, and return a function that gives it with its payload."""
    format_version = coder.header.format_version
    if not attribute.channels:
        if attribute.payload:
            return lambda: attribute
        get_data = thread_pool.submit(compress_array, attribute.values, format_version > 1)
        return lambda: attribute._replace(payload=serialise_attribute(get_data(), format_version))
    tasks = [submit_channel(channel, coder, thread_pool) for channel in attribute.channels]

    def finish_attribute() -> CodedAttribute:
        channels = gather_results(tasks)
        payload = serialise_attribute([item.to_record() for item in channels], format_version)
        return CodedAttribute(attribute.values, channels, payload)

    return finish_attribute


def submit_intra_attributes(
    attributes: Sequence[CodedAttribute], coder: ChannelCoder, thread_pool: ThreadPool
) -> Callable[[], list[bytes]]:
    """Queue the inter-coded channels of `attributes` again, for a `coder` without a reference."""
    tasks = []
    for attribute in attributes:
        channels = [
            channel._replace(stream=None) if channel.is_inter else channel
            for channel in attribute.channels
        ]
        tasks.append(submit_attribute(attribute._replace(channels=channels), coder, thread_pool))
    return lambda: [attribute.payload for attribute in gather_results(tasks)]


def collect_planes(attributes: Sequence[CodedAttribute]) -> dict[ChannelKey, AttributePlane]:
    """Return the channels of `attributes` that are coded as planes."""
    return {
        channel.key: AttributePlane(channel.arranged_values, channel.quantisation)
        for attribute in attributes
        for channel in attribute.channels
        if channel.mode.method == PredictionMethod.PLANE
    }
