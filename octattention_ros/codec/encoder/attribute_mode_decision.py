"""Selects how each attribute is coded, by a mode trial or from the previous sweep's mode."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.channels import (
    ChannelCoder,
    copy_fields,
    join_channels,
    split_channels,
)
from octattention_ros.codec.attributes.records import (
    MAX_CHANNEL_COUNT,
    ChannelMode,
    PredictionMethod,
    serialise_attribute,
)
from octattention_ros.codec.encoder.attribute_encoding import (
    AttributeChannel,
    CodedAttribute,
    submit_attribute,
)
from octattention_ros.codec.encoder.attribute_quantisation import quantise_channel
from octattention_ros.codec.encoder.channel_mode_decision import (
    MIN_GRID_POINT_COUNT,
    NEGLIGIBLE_COST,
    PLANAR_METHODS,
    SAMPLE_SIZE,
    ChannelDecision,
    ChannelModeSelector,
)
from octattention_ros.codec.entropy.generic_compression import compress_array
from octattention_ros.codec.header import get_attribute_names
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partition import Partition
from octattention_ros.codec.scan_orders import MORTON_SCAN, SENSOR_SCAN
from octattention_ros.codec.thread_pool import ThreadPool, gather_results
from octattention_ros.sensors.spinning.robust_statistics import subsample_indices
from octattention_ros.settings import Tolerance

_MIN_POINT_COUNT = 256  # for fewer points, adaptive models gain nothing
_PACKED_COLOUR_NAMES = ("rgb", "rgba")
_COLOUR_BAND_NAMES, _MAX_BAND_SIZE_RATIO = ("red", "green", "blue", "nir"), 1.02
_MIN_BYTE_SPLIT_COST = 12 / 8  # bytes per point, above which a 4-byte field is also tried as bytes
# These methods adapt to data that no network was trained on, such as JPEG colour. They have no
# inter prediction, so they replace planes only if they save both of these.
_ADAPTIVE_METHODS = PredictionMethod.LINEAR, PredictionMethod.NEIGHBOURS
_MIN_ADAPTIVE_GAIN, _MIN_ADAPTIVE_GAIN_BYTES = 0.05, 256
# Format 2 compresses a whole field only if a few runs of it cost at most this times its channels.
_MAX_SAMPLE_COST_RATIO = 1.15
_SAMPLE_RUN_COUNT, _SAMPLE_RUN_LENGTH = 4, 2048
# A cached mode is valid while the field's statistics stay this close to those of its mode trial.
_MAX_SMOOTHNESS_CHANGE = 0.12
_MAX_COST_RATIO, _MAX_PLANAR_COST_RATIO = 1.2, 2.0
_COST_SLACK = 0.05 / 8  # bytes per point


class AttributeMode(NamedTuple):
    as_bytes: bool  # whether the channels are the field's bytes, not its elements
    channel_decisions: tuple[ChannelDecision, ...]  # empty for the general-purpose compressor
    smoothness: float  # of the values in the mode trial
    costs: Mapping[bool, float]  # bytes per point in the first intra (False) and inter encodings


class EncodedAttributes(NamedTuple):
    attributes: list[CodedAttribute]  # in field order, with their payloads
    modes: dict[str, AttributeMode]  # by field name, to cache for the next sweep


def list_candidate_scan_types(partitions: Sequence[Partition], scan_period: int) -> list[int]:
    """Return the scan types for a mode trial. The Morton scan is one for a shuffled cloud."""
    if not partitions or not isinstance(octree := partitions[0], OctreePartition):
        return [SENSOR_SCAN]
    leaf_indices = octree.leaf_indices
    leaf_distances = np.abs(leaf_indices[scan_period::61] - leaf_indices[:-scan_period:61])
    is_shuffled = 2 * np.sum(leaf_distances > leaf_indices.max() / 32) > len(leaf_distances)
    return [SENSOR_SCAN, MORTON_SCAN] if is_shuffled else [SENSOR_SCAN]


class AttributeEncoder:
    """Encodes the fields of the (n,) `points` of one frame, other than x, y and z."""

    def __init__(
        self,
        coder: ChannelCoder,
        scan_types: list[int],
        thread_pool: ThreadPool,
        points: np.ndarray,
        tolerances: Mapping[str, Tolerance],
    ) -> None:
        self._coder, self._thread_pool, self._tolerances = coder, thread_pool, tolerances
        self._selector = ChannelModeSelector(coder, scan_types, thread_pool)
        self._point_count, self._format_version = len(points), coder.header.format_version
        names = get_attribute_names(points.dtype)
        self._fields = {name: np.empty(len(points), points.dtype[name]) for name in names}
        copy_fields([points[name] for name in names], list(self._fields.values()))

    def submit(self, cached_modes: Mapping[str, AttributeMode]) -> Callable[[], EncodedAttributes]:
        """Queue the entropy coding, and return a function that gives the result.

        A field gets a mode trial if its smoothness or cost differs from that of its cached mode.
        """
        if self._point_count < _MIN_POINT_COUNT or not self._fields:
            tasks = [self._submit(CodedAttribute(values, [])) for values in self._fields.values()]
            return lambda: EncodedAttributes(gather_results(tasks), {})
        smoothness = self._measure_smoothness()
        valid_modes = {
            name: mode
            for name, mode in cached_modes.items()
            if _is_negligible(mode)
            or abs(smoothness[name] - mode.smoothness) <= _MAX_SMOOTHNESS_CHANGE
        }
        valid_modes = self._drop_dependent_modes(cached_modes, valid_modes)
        tasks = self._submit_fields(valid_modes, {})
        return lambda: self._finish_fields(tasks, valid_modes, smoothness)

    def _finish_fields(
        self,
        tasks: list[Callable[[], CodedAttribute]],
        cached_modes: Mapping[str, AttributeMode],
        smoothness: Mapping[str, float],
    ) -> EncodedAttributes:
        """Run a mode trial for each field whose cost differs from that of its cached mode."""
        attributes = dict(zip(self._fields, gather_results(tasks), strict=True))
        modes, valid_modes = {}, {}
        for name, attribute in attributes.items():
            cost = len(attribute.payload) / self._point_count
            is_inter = any(channel.is_inter for channel in attribute.channels)
            mode = cached_modes.get(name) or AttributeMode(False, (), smoothness[name], {})
            modes[name] = mode._replace(
                as_bytes=_is_byte_split(attribute),
                channel_decisions=tuple(map(self._create_decision, attribute.channels)),
                costs={is_inter: cost, **mode.costs},
            )
            follows_scene = any(item.mode.method in PLANAR_METHODS for item in attribute.channels)
            max_ratio = _MAX_PLANAR_COST_RATIO if follows_scene else _MAX_COST_RATIO
            low_cost, high_cost = sorted((cost, modes[name].costs[is_inter]))
            if high_cost <= max_ratio * low_cost + _COST_SLACK:
                valid_modes[name] = modes[name]
        if len(valid_modes) < len(attributes):
            valid_modes = self._drop_dependent_modes(modes, valid_modes)
            tasks = self._submit_fields(valid_modes, attributes)
            return self._finish_fields(tasks, valid_modes, smoothness)
        return EncodedAttributes(list(attributes.values()), modes)

    def _drop_dependent_modes(
        self, modes: Mapping[str, AttributeMode], valid_modes: dict[str, AttributeMode]
    ) -> dict[str, AttributeMode]:
        """Return `valid_modes` without those that could reference a field with an invalid mode.

        In format 2, the best method of a measured channel depends on its reference channel.
        """
        if self._format_version == 1:
            return valid_modes
        remaining_modes, has_changed = {}, False
        for name in filter(modes.__contains__, self._fields):
            methods = {decision.mode.method for decision in modes[name].channel_decisions}
            is_measured = methods.isdisjoint((PredictionMethod.TABLE, PredictionMethod.DIFFERENCE))
            has_changed |= is_measured and name not in valid_modes
            if name in valid_modes and not (is_measured and has_changed):
                remaining_modes[name] = valid_modes[name]
        return remaining_modes

    def _create_decision(self, channel: AttributeChannel) -> ChannelDecision:
        is_constant = channel.mode.method == PredictionMethod.CONSTANT
        unit = None if self._format_version == 1 or is_constant else channel.quantisation.unit
        return ChannelDecision(channel.mode, channel.table_type, unit)

    def _submit(self, attribute: CodedAttribute) -> Callable[[], CodedAttribute]:
        return submit_attribute(attribute, self._coder, self._thread_pool)

    def _submit_fields(
        self, cached_modes: Mapping[str, AttributeMode], encoded: Mapping[str, CodedAttribute]
    ) -> list[Callable[[], CodedAttribute]]:
        """Queue each field. One with a cached mode reuses its `encoded` result, if it still can."""
        tasks, preceding_channels = [], list[AttributeChannel]()
        for name in self._fields:
            attribute = encoded.get(name) if name in cached_modes else None
            if not (attribute and _has_valid_references(attribute, preceding_channels)):
                attribute = self._select_mode(name, cached_modes.get(name), preceding_channels)
                self._select_missing_references(attribute, preceding_channels)
            preceding_channels += attribute.channels
            tasks.append(self._submit(attribute))
        return tasks

    def _select_missing_references(
        self,
        attribute: CodedAttribute,
        preceding_channels: list[AttributeChannel],
        method: PredictionMethod = PredictionMethod.NEIGHBOURS,
    ) -> None:
        """Give a reference to each channel of `method` that has none and can use one."""
        for index, channel in enumerate(attribute.channels):
            mode = channel.mode
            if mode.method == method and not mode.reference_channel_offset:
                attribute.channels[index] = self._selector.select_reference(
                    channel, preceding_channels + attribute.channels[:index]
                )

    def _select_mode(
        self,
        name: str,
        cached_mode: AttributeMode | None,
        preceding_channels: list[AttributeChannel],
    ) -> CodedAttribute:
        """Select between element channels, byte channels and the general-purpose compressor."""
        values, tolerance = self._fields[name], self._tolerances.get(name, 0.0)
        dtype = np.dtype((values.dtype, values.shape[1:]))
        if math.prod(dtype.shape) > MAX_CHANNEL_COUNT:
            return CodedAttribute(values, [])
        if cached_mode and cached_mode.channel_decisions:
            return self._create_channels(
                name, cached_mode.as_bytes, preceding_channels, cached_mode.channel_decisions
            )
        if cached_mode and not tolerance:
            return CodedAttribute(values, [])

        is_four_byte_scalar = dtype.itemsize == 4 and not dtype.shape
        is_colour = is_four_byte_scalar and name in _PACKED_COLOUR_NAMES
        best = self._submit(self._create_channels(name, is_colour, preceding_channels))()
        allows_byte_split = is_four_byte_scalar and not (is_colour or tolerance)
        if allows_byte_split and len(best.payload) > _MIN_BYTE_SPLIT_COST * len(values):
            candidate = self._submit(self._create_channels(name, True, preceding_channels))()
            best = min(best, candidate, key=lambda attribute: len(attribute.payload))
        if _has_plane(best):
            best = self._select_adaptive_method(name, best, preceding_channels)
        if best.channels and self._is_compressor_competitive(best):
            data = compress_array(best.values, self._format_version > 1)
            if len(data) < len(best.payload):
                payload = serialise_attribute(data, self._format_version)
                best = CodedAttribute(best.values, [], payload)
        if name in _COLOUR_BAND_NAMES and dtype.itemsize <= 2 and self._format_version > 1:
            return self._select_band_differences(name, best, preceding_channels)
        return best

    def _select_band_differences(
        self, name: str, attribute: CodedAttribute, preceding_channels: list[AttributeChannel]
    ) -> CodedAttribute:
        """Return `attribute`, or its differences, which the next colour band can reference."""
        if self._fields[name].ndim > 1 or not attribute.payload:
            return attribute
        mode = ChannelMode(PredictionMethod.DIFFERENCE, reference_channel_offset=1)
        has_band = preceding_channels and preceding_channels[-1].key[0] in _COLOUR_BAND_NAMES
        decision = ChannelDecision(mode if has_band else ChannelMode(mode.method))
        candidate = self._submit(
            self._create_channels(name, False, preceding_channels, [decision])
        )()
        is_smaller = len(candidate.payload) < _MAX_BAND_SIZE_RATIO * len(attribute.payload)
        return candidate if is_smaller else attribute

    def _select_adaptive_method(
        self, name: str, attribute: CodedAttribute, preceding_channels: list[AttributeChannel]
    ) -> CodedAttribute:
        """Return `attribute`, which has planes, or a clearly smaller encoding without them."""
        best, plane_size = attribute, len(attribute.payload)
        max_size = plane_size - max(_MIN_ADAPTIVE_GAIN * plane_size, _MIN_ADAPTIVE_GAIN_BYTES)
        for method in _ADAPTIVE_METHODS:
            candidate = self._replace_planes(name, attribute, method, preceding_channels)
            if len(candidate.payload) < min(max_size, len(best.payload)):
                best = candidate
                if name in _PACKED_COLOUR_NAMES:  # the neighbour model is larger, and much slower
                    break
        return best

    def _replace_planes(
        self,
        name: str,
        attribute: CodedAttribute,
        method: PredictionMethod,
        preceding_channels: list[AttributeChannel],
    ) -> CodedAttribute:
        """Encode the field `name` as in `attribute`, with `method` for each plane."""
        decisions = [
            decision._replace(mode=ChannelMode(method, decision.mode.scan_type))
            if decision.mode.method == PredictionMethod.PLANE
            else decision
            for decision in map(self._create_decision, attribute.channels)
        ]
        candidate = self._create_channels(
            name, _is_byte_split(attribute), preceding_channels, decisions
        )
        self._select_missing_references(candidate, preceding_channels, method)
        return self._submit(candidate)()

    def _is_compressor_competitive(self, attribute: CodedAttribute) -> bool:
        values, cost = attribute.values, len(attribute.payload) / self._point_count
        if cost <= NEGLIGIBLE_COST:
            return False
        if self._format_version == 1 or len(values) <= 2 * _SAMPLE_RUN_COUNT * _SAMPLE_RUN_LENGTH:
            return True
        runs = np.array_split(values, _SAMPLE_RUN_COUNT)
        sample = np.concatenate([run[:_SAMPLE_RUN_LENGTH] for run in runs])
        return len(compress_array(sample)) < _MAX_SAMPLE_COST_RATIO * cost * len(sample)

    def _create_channels(
        self,
        name: str,
        as_bytes: bool,
        preceding_channels: list[AttributeChannel],
        decisions: Sequence[ChannelDecision] = (),
    ) -> CodedAttribute:
        """Quantise the channels of field `name`. The result has none if one cannot be quantised."""
        values, tolerance = self._fields[name], self._tolerances.get(name, 0.0)
        channels, decoded_values = list[AttributeChannel](), []
        for index, channel_values in enumerate(split_channels(values, as_bytes)):
            decision = decisions[index] if decisions else None
            channel = quantise_channel(channel_values, tolerance, decision and decision.unit)
            if not channel:
                return CodedAttribute(values, [])
            channels.append(
                self._selector.select_mode(
                    (name, index), channel, decision, preceding_channels + channels
                )
            )
            decoded_values.append(channel.decoded_values)
        dtype = np.dtype((values.dtype, values.shape[1:]))
        return CodedAttribute(join_channels(decoded_values, dtype), channels)

    @np.errstate(all="ignore")
    def _measure_smoothness(self) -> dict[str, float]:
        """Return each field's fraction of values that are closer to the previous than to a far one.

        Format 2 needs no scan order for most clouds, so it samples in point order.
        """
        current = subsample_indices(self._point_count - 1, SAMPLE_SIZE) + 1
        indices = np.array([current, current - 1, np.roll(current, len(current) * 3 // 8)])
        if self._format_version == 1 or self._point_count < MIN_GRID_POINT_COUNT:
            indices = self._coder.scan_orders.get(SENSOR_SCAN).point_indices[indices]
        smoothness = {}
        for name, values in self._fields.items():
            sample, previous, distant = values[indices].astype(float)
            is_smooth = np.abs(sample - previous) < np.abs(sample - distant)
            smoothness[name] = np.count_nonzero(is_smooth) / is_smooth.size
        return smoothness


def _is_negligible(mode: AttributeMode) -> bool:
    """Return whether `mode` costs so little that only a change of its cost can invalidate it."""
    return max(mode.costs.values(), default=math.inf) <= NEGLIGIBLE_COST


def _is_byte_split(attribute: CodedAttribute) -> bool:
    return len(attribute.channels) > attribute.values[0].size


def _has_plane(attribute: CodedAttribute) -> bool:
    return any(channel.mode.method == PredictionMethod.PLANE for channel in attribute.channels)


def _has_valid_references(
    attribute: CodedAttribute, preceding_channels: list[AttributeChannel]
) -> bool:
    """Return whether each channel of `attribute` still finds its reference at its offset."""
    channels = list(preceding_channels)
    for channel in attribute.channels:
        offset = channel.mode.reference_channel_offset
        if offset > len(channels) or (
            offset and channels[-offset].arranged_values is not channel.reference_values
        ):
            return False
        channels.append(channel)
    return True
