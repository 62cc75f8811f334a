"""Chooses a frame's packet count, and the parity of each of its two layers."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.transport.adapter import LinkProperties
from octattention_ros.transport.packets import (
    MAX_PAYLOAD_BYTES,
    MAX_SHARD_COUNT,
    FecLayer,
    FecLayout,
    compute_packet_overhead,
)

_COARSE_ERROR_METRES = 0.5  # the target error bound of the coarse layer
# Target probabilities that a layer is unrecoverable.
_FINE_FAILURE_RATE, _COARSE_FAILURE_RATE = 0.003, 0.0005  # under independent losses
_COARSE_BURST_FAILURE_RATE = 0.02  # under burst losses
_MAX_COARSE_EXPANSION = 3  # shards per data shard
# A small frame is split into smaller packets, so that it has enough of them for parity.
_TARGET_MIN_PACKET_COUNT, _MIN_PACKET_WIRE_BYTES = 8, 600
_MAX_EXACT_PACKET_COUNT = 128  # above this, the loss model's result is scaled linearly
_NEARLY_FULL_FRACTION = 0.8


class LossModel(NamedTuple):
    loss_rate: float
    mean_burst_length: float  # consecutive lost packets
    max_parity: float  # fraction of the fine layer's shards

    def compute_data_shard_counts(self, shard_count: int) -> tuple[int, int]:
        """Return how many of `shard_count` shards may hold data, for the (coarse, fine) layer."""
        loss_rate = math.ceil(200 * min(self.loss_rate, 0.75)) / 200  # quantised for the cache
        burst_length = round(self.mean_burst_length, 1)
        compute_quantile = functools.partial(_compute_arrival_quantile, shard_count, loss_rate)
        fine_count = max(
            compute_quantile(0, _FINE_FAILURE_RATE), math.ceil(shard_count * (1 - self.max_parity))
        )
        coarse_count = min(
            compute_quantile(0, _COARSE_FAILURE_RATE),
            compute_quantile(burst_length, _COARSE_BURST_FAILURE_RATE),
        )
        min_coarse_count = -(-shard_count // _MAX_COARSE_EXPANSION)
        return min(max(coarse_count, min_coarse_count), fine_count), fine_count


@functools.lru_cache(4096)
def _compute_arrival_quantile(
    packet_count: int, loss_rate: float, burst_length: float, quantile: float
) -> int:
    """Return the `quantile` of how many of `packet_count` packets arrive, in Gilbert's model."""
    if packet_count > _MAX_EXACT_PACKET_COUNT:
        count = _compute_arrival_quantile(
            _MAX_EXACT_PACKET_COUNT, loss_rate, burst_length, quantile
        )
        return count * packet_count // _MAX_EXACT_PACKET_COUNT
    bad_to_good = 1 / max(burst_length, 1 / (1 - loss_rate))  # transition probabilities
    good_to_bad = bad_to_good * loss_rate / (1 - loss_rate)
    good, bad = np.zeros((2, packet_count + 1))  # state probabilities, by number of arrivals
    good[0], bad[0] = 1 - loss_rate, loss_rate
    for _ in range(packet_count):
        good, bad = (
            np.roll(good * (1 - good_to_bad) + bad * bad_to_good, 1),
            good * good_to_bad + bad * (1 - bad_to_good),
        )
    return int(np.searchsorted(np.cumsum(good + bad), quantile))


def compute_coarse_layer_size(prefixes: Sequence[tuple[int, float]]) -> int:
    """Return the coarse layer's bytes, from each section's (end offset, error bound in metres)."""
    frame_size, frame_error = prefixes[-1]
    is_frame_coarse = frame_error > _COARSE_ERROR_METRES
    target_error = 2.5 * frame_error if is_frame_coarse else _COARSE_ERROR_METRES
    # A range image has no error bound until all columns are decoded, so use a quarter of it.
    has_no_bound = all(error == frame_error or math.isinf(error) for _, error in prefixes)
    coarse_size = next(
        end
        for end, error in prefixes
        if error <= target_error or (has_no_bound and 4 * end > frame_size)
    )
    # Extra parity for nearly all of a frame that is already coarse would cost too many bytes.
    if is_frame_coarse and coarse_size > _NEARLY_FULL_FRACTION * frame_size:
        return 0
    return coarse_size


def _divide_budget(wire_bytes: int, losses: LossModel, link: LinkProperties) -> tuple[int, int]:
    """Return the packet count and the payload bytes per packet that fill `wire_bytes`."""
    overhead_bytes = compute_packet_overhead(link)
    max_packet_bytes = min(link.mtu_bytes, MAX_PAYLOAD_BYTES + overhead_bytes)
    # With this many packets, most of them survive one burst.
    target_count = max(_TARGET_MIN_PACKET_COUNT, round(2.5 * losses.mean_burst_length))
    packet_count = max(
        -(-wire_bytes // max_packet_bytes), min(target_count, wire_bytes // _MIN_PACKET_WIRE_BYTES)
    )
    payload_size = (wire_bytes // packet_count - overhead_bytes) // 2 * 2
    return min(packet_count, MAX_SHARD_COUNT), payload_size


def compute_frame_capacity(
    wire_bytes: int, coarse_fraction: float, losses: LossModel, link: LinkProperties
) -> int:
    """Return the size of a frame that fills `wire_bytes` with its parity and headers.

    `coarse_fraction` is the expected fraction of the frame's bytes in the coarse layer.
    """
    packet_count, payload_size = _divide_budget(wire_bytes, losses, link)
    coarse_count, fine_count = losses.compute_data_shard_counts(packet_count)
    payload_per_frame_byte = coarse_fraction / coarse_count + (1 - coarse_fraction) / fine_count
    return int((payload_size - 4) / payload_per_frame_byte)


def allocate_fec(
    frame_size: int, coarse_size: int, wire_bytes: int, losses: LossModel, link: LinkProperties
) -> FecLayout:
    """Return the smallest layout that meets the failure rates, or the best within `wire_bytes`."""
    max_count, max_payload_size = _divide_budget(wire_bytes, losses, link)

    def create_layout(coarse_count: int, fine_count: int) -> FecLayout:
        fine_layer = FecLayer(frame_size - coarse_size, fine_count)
        return FecLayout(shard_count, FecLayer(coarse_size, coarse_count), fine_layer)

    def exceeds_payload(coarse_count: int, fine_count: int) -> bool:
        return create_layout(coarse_count, fine_count).payload_size > max_payload_size

    shard_count = min(max(frame_size // max_payload_size, _TARGET_MIN_PACKET_COUNT // 2), max_count)
    while shard_count < max_count and exceeds_payload(
        *losses.compute_data_shard_counts(shard_count)
    ):
        shard_count = min(shard_count + 1 + shard_count // 32, max_count)
    if shard_count > _NEARLY_FULL_FRACTION * max_count:
        shard_count = max_count
    coarse_count, fine_count = losses.compute_data_shard_counts(shard_count)
    # Spend the unused budget on parity.
    min_fine_count = max(coarse_count, math.ceil(shard_count * (1 - losses.max_parity)))
    while shard_count == max_count and fine_count > min_fine_count:
        if exceeds_payload(coarse_count, fine_count - 1):
            break
        fine_count -= 1
    # Reduce the parity of a frame that exceeds the budget, and then add packets.
    while exceeds_payload(coarse_count, fine_count):
        coarse_count += 1
        fine_count = max(coarse_count, fine_count)
        shard_count = max(shard_count, fine_count)
    return create_layout(coarse_count, fine_count)
