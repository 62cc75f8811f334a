"""Selects the prediction method and the reference of one attribute channel."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.attributes.channels import ChannelCoder
from octattention_ros.codec.attributes.linear_coding import MAX_LINEAR_VALUE, MAX_REFERENCE_COUNT
from octattention_ros.codec.attributes.quantisation import ChannelKey
from octattention_ros.codec.attributes.records import (
    SCAN_METHODS,
    ChannelMode,
    PredictionMethod,
    serialise_attribute,
)
from octattention_ros.codec.encoder.attribute_encoding import AttributeChannel, submit_channel
from octattention_ros.codec.encoder.attribute_quantisation import QuantisedChannel, apply_palette
from octattention_ros.codec.encoder.attribute_tables import TableType
from octattention_ros.codec.scan_orders import SENSOR_SCAN, ScanOrder
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.plane_features import MAX_VALUE
from octattention_ros.sensors.spinning.robust_statistics import subsample_indices

SAMPLE_SIZE = 768
NEGLIGIBLE_COST = 0.1 / 8  # bytes per point, below which no further mode is tried
MIN_GRID_POINT_COUNT = 1024  # fewer points do not repay the set-up of a plane or a table
_MAX_REFERENCE_OFFSET = 6  # number of preceding channels that are candidate references
_MIN_REFERENCE_CORRELATIONS = {
    PredictionMethod.NEIGHBOURS: 0.2,
    PredictionMethod.PLANE: 0.08,
    PredictionMethod.LINEAR: 0.08,
}
PLANAR_METHODS = PredictionMethod.PLANE, PredictionMethod.LINEAR
_SCAN_METHOD_PENALTY = 0.05 / 8  # bytes per point that a scan method must save to repay its time


class ChannelDecision(NamedTuple):
    """What the next sweep reuses of a channel's mode trial."""

    mode: ChannelMode
    table_type: TableType | None = None
    unit: float | None = None  # None to detect it again


class _SampleStatistics(NamedTuple):
    fits_rows: bool  # values are constant along a row
    fits_rows_and_columns: bool
    is_monotonic: bool  # along a row
    distance_gain: float  # estimated bits that the distance saves over the previous value


class ChannelModeSelector(NamedTuple):
    """Selects the modes of the channels of one frame."""

    coder: ChannelCoder
    scan_types: list[int]  # the candidates of a mode trial
    thread_pool: ThreadPool

    def select_mode(
        self,
        key: ChannelKey,
        channel: QuantisedChannel,
        decision: ChannelDecision | None,
        preceding_channels: Sequence[AttributeChannel],
    ) -> AttributeChannel:
        """Apply the cached `decision`, or else encode the candidates and return the smallest."""
        values = channel.quantised_values
        if not channel.max_value:
            mode = ChannelMode(PredictionMethod.CONSTANT)
            return AttributeChannel(key, mode, channel.parameters, values, values)
        if decision and decision.mode.scan_type != SENSOR_SCAN and self.coder.range_image_partition:
            decision = None  # it was made for an octree
        if decision and decision.mode.method != PredictionMethod.CONSTANT:
            candidate = self._apply_decision(key, channel, decision)
            if candidate.mode.method in (*PLANAR_METHODS, PredictionMethod.DIFFERENCE):
                offset = decision.mode.reference_channel_offset
                return self._set_reference(candidate, preceding_channels, offset)
            return candidate
        trials = []
        for scan_type in self.scan_types:
            for decision in self._list_candidates(channel, scan_type):
                candidate = self._apply_decision(key, channel, decision)
                if candidate.mode.method == PredictionMethod.PLANE:
                    candidate = self.select_reference(candidate, preceding_channels)
                candidate = submit_channel(candidate, self.coder, self.thread_pool)()
                trials.append((self._compute_cost(candidate), candidate))
                if len(candidate.stream or b"") < NEGLIGIBLE_COST * len(values):
                    break
        return min(trials, key=lambda trial: trial[0])[1]

    def select_reference(
        self, channel: AttributeChannel, preceding_channels: Sequence[AttributeChannel]
    ) -> AttributeChannel:
        """Return `channel` with the reference whose deltas correlate best in sign, if any does."""
        mode, best_offset = channel.mode, 0
        candidates = {
            offset: candidate
            for offset, candidate in enumerate(
                preceding_channels[: -_MAX_REFERENCE_OFFSET - 1 : -1], 1
            )
            if mode.accepts_reference(candidate.mode)
        }
        if not candidates:
            return channel
        point_indices = self.coder.scan_orders.get(mode.scan_type).point_indices
        positions = subsample_indices(len(point_indices) - 1, SAMPLE_SIZE) + 1
        current, previous = point_indices[positions], point_indices[positions - 1]

        def compute_signs(values: np.ndarray) -> np.ndarray:
            return np.sign(values[current] - values[previous])

        signs = compute_signs(channel.quantised_values)
        best_correlation = _MIN_REFERENCE_CORRELATIONS[PredictionMethod(mode.method)]
        for offset, candidate in candidates.items():
            candidate_signs = compute_signs(candidate.quantised_values)
            nonzero_count = np.count_nonzero(signs | candidate_signs)
            correlation = abs((signs * candidate_signs).sum()) / (nonzero_count + 8)
            if correlation >= best_correlation:
                best_correlation, best_offset = correlation, offset
        return self._set_reference(channel, preceding_channels, best_offset)

    def _set_reference(
        self, channel: AttributeChannel, preceding_channels: Sequence[AttributeChannel], offset: int
    ) -> AttributeChannel:
        """Return `channel` with the reference `offset` channels back, if it accepts that one."""
        if not 0 < offset <= len(preceding_channels):
            return channel
        mode, reference = channel.mode, preceding_channels[-offset]
        if not mode.accepts_reference(reference.mode):
            return channel
        reference_values = reference.arranged_values
        if reference.mode.method != mode.method:
            point_indices = self.coder.scan_orders.get(mode.scan_type).point_indices
            reference_values = reference.quantised_values.take(point_indices)
        mode = mode._replace(reference_channel_offset=offset)
        if mode.method == PredictionMethod.LINEAR:
            planes = reference_values, *reference.reference_planes
            channel = channel._replace(reference_planes=planes[:MAX_REFERENCE_COUNT])
        return channel._replace(mode=mode, reference_values=reference_values, stream=None)

    def _compute_cost(self, channel: AttributeChannel) -> float:
        """Return the bytes of the encoded `channel`, plus a penalty for a slow method."""
        header = self.coder.header
        is_slow = header.format_version > 1 and channel.mode.method in SCAN_METHODS
        size = len(serialise_attribute([channel.to_record()], header.format_version))
        return size + is_slow * _SCAN_METHOD_PENALTY * header.points

    def _apply_decision(
        self, key: ChannelKey, channel: QuantisedChannel, decision: ChannelDecision
    ) -> AttributeChannel:
        """Return `channel` with the arrangement and the parameters that its method needs."""
        method, scan_type = decision.mode[:2]
        coder, table_type, distance_scale = self.coder, decision.table_type, 0.0
        if method in (PredictionMethod.NEIGHBOURS, *PLANAR_METHODS):
            channel = apply_palette(channel)
            max_value = MAX_LINEAR_VALUE if method == PredictionMethod.LINEAR else MAX_VALUE
            if not (self._allows_grid() and channel.max_value <= max_value):
                method = PredictionMethod.NEIGHBOURS
        values = arranged_values = channel.quantised_values
        if method in PLANAR_METHODS:
            arranged_values = coder.get_grid(scan_type).gather_plane(values)
        elif method == PredictionMethod.TABLE:
            coder.get_grid(scan_type)  # created here, so that no two threads create it
        elif method in SCAN_METHODS:
            scan_order = coder.scan_orders.get(scan_type)
            arranged_values = values.take(scan_order.point_indices)
            if method == PredictionMethod.DISTANCE:
                distance_scale, _ = _fit_distance_model(values, scan_order)
        mode = ChannelMode(method, scan_type, distance_scale=distance_scale)
        return AttributeChannel(key, mode, channel.parameters, values, arranged_values, table_type)

    def _allows_grid(self) -> bool:
        header = self.coder.header
        return header.format_version > 1 and header.points >= MIN_GRID_POINT_COUNT

    def _list_candidates(
        self, channel: QuantisedChannel, scan_type: int
    ) -> Iterator[ChannelDecision]:
        """Yield the modes that may suit a sample of `channel`, the fastest first."""
        sample = _measure_sample(channel.quantised_values, self.coder.scan_orders.get(scan_type))
        allows_grid, is_range_image = self._allows_grid(), bool(self.coder.range_image_partition)
        table_types: list[TableType] = []
        if allows_grid:
            if sample.fits_rows:
                yield ChannelDecision(
                    ChannelMode(PredictionMethod.TABLE, scan_type), TableType.ROWS
                )
            if scan_type == SENSOR_SCAN and _has_fixed_step(channel.quantised_values):
                yield ChannelDecision(ChannelMode(PredictionMethod.DIFFERENCE))
            if sample.fits_rows_and_columns or sample.is_monotonic:
                table_types += [TableType.COLUMNS, TableType.SHIFTED_COLUMNS]
                table_types += [_select_rounded_table(channel)] * sample.fits_rows_and_columns
            table_types += [TableType.RANGE] * (is_range_image and sample.distance_gain > -0.3)
        for table_type in table_types:
            yield ChannelDecision(ChannelMode(PredictionMethod.TABLE, scan_type), table_type)
        if sample.fits_rows_and_columns:
            yield ChannelDecision(ChannelMode(PredictionMethod.ROW_COLUMN, scan_type))
        if sample.distance_gain > -0.3 and TableType.RANGE not in table_types:
            yield ChannelDecision(ChannelMode(PredictionMethod.DISTANCE, scan_type))
        is_explained = sample.distance_gain > 1 or (
            sample.is_monotonic and sample.fits_rows_and_columns
        )
        if not (allows_grid and is_explained):  # `_apply_decision` may select NEIGHBOURS instead
            yield ChannelDecision(ChannelMode(PredictionMethod.PLANE, scan_type))


def _has_fixed_step(values: np.ndarray) -> bool:
    """Return whether most differences between successive `values` are within 1 of their median."""
    indices = subsample_indices(len(values) - 1, SAMPLE_SIZE)
    steps = np.sort(values[indices + 1] - values[indices])
    return bool(np.mean(np.abs(steps - steps[len(steps) // 2]) <= 1) > 0.8)


def _select_rounded_table(channel: QuantisedChannel) -> TableType:
    parameters = channel.parameters
    is_bit_pattern = (parameters.unit, parameters.stride, parameters.palette_size) == (0, 1, 0)
    is_float32 = is_bit_pattern and channel.decoded_values.dtype == np.float32
    return TableType.FLOAT32 if is_float32 else TableType.FIXED_POINT


def _estimate_bits_per_value(residuals: np.ndarray) -> float:
    return float(np.log2(1 + 2 * np.abs(residuals)).mean())


def _measure_sample(values: np.ndarray, scan_order: ScanOrder) -> _SampleStatistics:
    """Return the statistics of a sample of the (n,) `values`, which are in point order."""
    point_indices = scan_order.point_indices
    positions = subsample_indices(len(values) - 2, SAMPLE_SIZE) + 2
    current, left, second_left = (values[point_indices[positions - lag]] for lag in range(3))
    above, above_left = (
        values[point_indices[scan_order.above_indices[positions - lag]]] for lag in range(2)
    )
    deltas = np.abs(current - left)
    row_column_residuals = np.minimum(
        np.abs(current - 2 * left + second_left), np.abs(current - left - above + above_left)
    )
    distance_gain = -math.inf
    if (is_return := scan_order.distances[positions] > 0).any():
        _, distance_bits = _fit_distance_model(values, scan_order)
        distance_gain = _estimate_bits_per_value(deltas[is_return]) - distance_bits
    return _SampleStatistics(
        fits_rows=bool(np.mean((deltas == 0) | (current == above)) > 0.95),
        # If the row-column model fits, nearly all of its residuals are only rounding errors.
        fits_rows_and_columns=bool(
            np.mean(np.minimum(row_column_residuals, deltas) <= deltas // 8) > 0.85
        ),
        is_monotonic=bool(abs(np.sign(current - left).mean()) > 0.85),
        distance_gain=distance_gain,
    )


def _fit_distance_model(values: np.ndarray, scan_order: ScanOrder) -> tuple[float, float]:
    """Return the slope of `values` per metre of distance, and the estimated bits per residual."""
    positions = subsample_indices(len(values), SAMPLE_SIZE)
    positions = positions[scan_order.distances[positions] > 0]
    distances = scan_order.distances[positions].astype(float)
    sample = values[scan_order.point_indices[positions]]
    if len(positions) < 8 or not distances.var() > 0:
        return 0.0, math.inf
    slope = float(((distances - distances.mean()) * sample).mean() / distances.var())
    residuals = sample - slope * distances
    return slope, _estimate_bits_per_value(residuals - np.median(residuals))
