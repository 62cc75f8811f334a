"""The estimate of a merged cloud: one estimate of another type for each of its segments."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.sensor_estimate import OCTREE_COST, SensorEstimate
from octattention_ros.codec.encoder.sensor_estimators import SENSOR_ESTIMATE_TYPES
from octattention_ros.codec.encoder.spinning_estimate import SpinningEstimate
from octattention_ros.codec.partition import ReferenceFrame
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.codec.segments import select_reference_frame
from octattention_ros.sensors.merged.boundaries import detect_row_width
from octattention_ros.sensors.merged.segmentation import SensorSpan, find_sensor_spans

_MAX_SENSOR_COUNT = 32
# Segments that one sweep searches, and that it retries. Others wait for later sweeps.
_MAX_INITIAL_SEARCH_COUNT, _MAX_SEARCH_COUNT, _MAX_RETRY_COUNT = 12, 1, 2
_TYPICAL_COST, _POOR_COST = 3.0, 5.0  # of `estimate_cost`
_MAX_REFIT_COUNT = 3
# Over a sensor's cost at its search. Above the second, a fit could corrupt the cached calibration.
_MAX_TRACKING_COST_INCREASE, _MAX_CACHED_COST_INCREASE = 0.4, 1.0
_MIN_SEARCH_GAIN = 0.15  # that a later search must promise, per point of the complete cloud
_MIN_DELAY, _MIN_POOR_DELAY = 8, 256  # sweeps after a search, and after one with a poor result
_MAX_ORIGIN_DISTANCE = 0.6  # metres between two estimates of one sensor's origin
_MIN_ORIGIN_SPREAD = 0.3  # metres from a line, along which one deskewed sensor could move


class _Backoff(NamedTuple):
    """Spaces the repetitions of a search by exponentially growing numbers of sweeps."""

    delay: int = 0
    age: int = 0  # sweeps since the last search

    @property
    def is_due(self) -> bool:
        return self.age >= self.delay

    def advance(self) -> "_Backoff":
        return self._replace(age=self.age + 1)

    def restart(self, min_delay: int = _MIN_DELAY) -> "_Backoff":
        """Count a search. A long run without one resets the delay."""
        return _Backoff(max(4 * self.delay * (self.age < 4 * self.delay + 64), min_delay))


class _Sensor(NamedTuple):
    """What is cached of one sensor, also while it is missing from the cloud."""

    trajectory: np.ndarray  # see `SensorSpan`
    estimate: SensorEstimate | None = None  # the last that fitted well
    search_cost: float = 0.0  # of the best estimate at the last search; 0 before the first
    backoff: _Backoff = _Backoff()
    refit_backoff: _Backoff = _Backoff()  # grows only while refits gain nothing

    def advance(self) -> "_Sensor":
        return self._replace(
            backoff=self.backoff.advance(), refit_backoff=self.refit_backoff.advance()
        )


class _Segment(NamedTuple):
    indices: range  # into the cloud
    shape: tuple[int, ...]  # in which the estimators see those points
    span: SensorSpan  # its label indexes the sensors
    estimate: SensorEstimate | None = None

    def select_points(self, sweep: SourceSweep) -> SourceSweep:
        """Return this segment of `sweep` as a sweep."""
        selection = slice(self.indices.start, self.indices.stop)
        return sweep._replace(
            cloud=replace(sweep.cloud, points=sweep.points[selection].reshape(self.shape)),
            xyz=np.ascontiguousarray(sweep.xyz[:, selection]),
            valid_mask=sweep.valid_mask[selection],
        )


@dataclass(frozen=True, eq=False)
class MergedEstimate(SensorEstimate):
    """`is_cached` refers to the origins of the sensors. Each segment searches on its own."""

    cells_per_leaf = 1.8

    segments: list[_Segment]
    sensors: list[_Sensor]
    backoff: _Backoff  # of the search for origins

    @classmethod
    def fit(cls, sweep: SourceSweep, previous: "MergedEstimate | None") -> "MergedEstimate | None":
        spans, sensors, backoff = [], [], _Backoff()
        if previous:
            sensors = [item.advance() for item in previous.sensors]
            trajectories = np.array([sensor.trajectory for sensor in sensors])
            spans = find_sensor_spans(sweep.xyz, sweep.valid_mask, trajectories)
            backoff = previous.backoff.advance()
        if not (previous and spans) or (backoff.is_due and previous.has_new_sensor(spans)):
            spans = find_sensor_spans(sweep.xyz, sweep.valid_mask)
            sensors = _match_sensors(spans, sensors)
            spans = [span._replace(label=label) for label, span in enumerate(spans)]
            backoff = backoff.restart()
        if not 1 < len(spans) <= _MAX_SENSOR_COUNT:
            return None
        is_cached = any(sensor.search_cost for sensor in sensors)
        fitter = _SegmentFitter(sweep, _cover_cloud(spans, sweep), sensors)
        fitter.refit_segments()
        fitter.search_segments(_MAX_SEARCH_COUNT if is_cached else _MAX_INITIAL_SEARCH_COUNT)
        return cls(fitter.segments, fitter.sensors, backoff, is_cached=is_cached)

    def has_new_sensor(self, spans: list[SensorSpan]) -> bool:
        """Return whether the cached trajectories fail to explain the next sweep's `spans`."""
        unreliable_labels = {item.span.label for item in self.segments if not item.span.is_reliable}
        return len({span.label for span in spans}) < len(spans) or any(
            not span.is_reliable and span.label not in unreliable_labels for span in spans
        )

    def build_partitions(
        self, sweep: SourceSweep, reference: ReferenceFrame | None
    ) -> list[SensorPartition]:
        partitions: list[SensorPartition] = []
        for segment in self.segments:
            if estimate := segment.estimate:
                frame = reference and select_reference_frame(reference, len(partitions))
                partitions += [
                    replace(partition, segment=segment.indices)
                    for partition in estimate.build_partitions(segment.select_points(sweep), frame)
                ]
        return partitions

    @property
    def is_exact(self) -> bool:
        return all(segment.estimate and segment.estimate.is_exact for segment in self.segments)

    @property
    def is_conclusive(self) -> bool:
        """Whether the origins are too far from a horizontal line to be those of a single sensor."""
        spans = [segment.span for segment in self.segments if segment.estimate]
        origins = np.array([span.trajectory[0] for span in spans if span.is_reliable])
        if len(origins) < 2:
            return False
        width = np.linalg.svd(origins[:, :2] - origins[:, :2].mean(axis=0), compute_uv=False)[1]
        return bool(max(width, np.ptp(origins[:, 2])) > _MIN_ORIGIN_SPREAD)

    @property
    def is_optimal(self) -> bool:
        return True  # each segment decides when to search


def _match_sensors(spans: list[SensorSpan], sensors: list[_Sensor]) -> list[_Sensor]:
    """Return for each of `spans` the nearest of `sensors`, or a new one if none is near."""
    matches = []
    for span in spans:
        distances = [math.dist(item.trajectory[0], span.trajectory[0]) for item in sensors]
        is_near = min(distances, default=math.inf) < _MAX_ORIGIN_DISTANCE
        matches.append(sensors[np.argmin(distances)] if is_near else _Sensor(span.trajectory))
    return matches


def _search_span(
    estimate_type: type[SensorEstimate], sweep: SourceSweep, span: SensorSpan
) -> SensorEstimate | None:
    if span.is_reliable:
        return estimate_type.fit_from_origin(sweep, span.trajectory[:2])
    return estimate_type.fit(sweep, None)


class _SegmentFitter:
    """Tracks the cached estimate of each segment, and then searches for a few better ones."""

    def __init__(
        self, sweep: SourceSweep, segments: list[_Segment], sensors: list[_Sensor]
    ) -> None:
        self.segments, self.sensors, self._point_count = segments, sensors, sweep.valid_count
        self._sweeps = [segment.select_points(sweep) for segment in segments]
        self._costs = [OCTREE_COST] * len(segments)
        for index, segment in enumerate(segments):
            label = segment.span.label
            sensors[label] = sensor = sensors[label]._replace(trajectory=segment.span.trajectory)
            self._offer_estimate(
                index, sensor.estimate and sensor.estimate.track(self._sweeps[index])
            )

    def refit_segments(self) -> None:
        """Refit the few segments that have lost the most since their search."""
        losses = {}
        for index, segment in enumerate(self.segments):
            sensor = self.sensors[segment.span.label]
            increase = self._costs[index] - sensor.search_cost
            if (
                sensor.estimate
                and sensor.refit_backoff.is_due
                and increase > _MAX_TRACKING_COST_INCREASE
            ):
                losses[index] = increase * self._sweeps[index].valid_count
        for index in sorted(losses, key=lambda index: -losses[index])[:_MAX_REFIT_COUNT]:
            label, cost = self.segments[index].span.label, self._costs[index]
            estimate = self.sensors[label].estimate
            self._offer_estimate(index, estimate and estimate.refit(self._sweeps[index]))
            if cost - self._costs[index] < _MAX_TRACKING_COST_INCREASE:
                sensor = self.sensors[label]
                self.sensors[label] = sensor._replace(refit_backoff=sensor.refit_backoff.restart())

    def search_segments(self, max_search_count: int) -> None:
        """Search up to `max_search_count` segments: those that promise the largest gain."""
        gains = [self._estimate_gain(index) for index in range(len(self.segments))]
        indices = sorted(np.flatnonzero(gains).tolist(), key=lambda index: -gains[index])
        retry_count = 0
        for index in indices[:max_search_count]:
            sweep, span = self._sweeps[index], self.segments[index].span
            sensor = self.sensors[span.label]
            for estimate_type in SENSOR_ESTIMATE_TYPES:
                if self._costs[index] > _POOR_COST or type(sensor.estimate) is estimate_type:
                    self._offer_estimate(index, _search_span(estimate_type, sweep, span))
            is_poor = span.is_reliable and self._costs[index] > _POOR_COST
            if is_poor and (retry_count := retry_count + 1) <= _MAX_RETRY_COUNT:
                self._offer_estimate(index, SpinningEstimate.fit(sweep, None))  # without the origin
            cost = self._costs[index]
            backoff = sensor.backoff.restart(_MIN_POOR_DELAY if cost > _POOR_COST else _MIN_DELAY)
            self.sensors[span.label] = sensor._replace(
                estimate=self.segments[index].estimate or sensor.estimate,
                search_cost=cost,
                backoff=backoff,
            )

    def _estimate_gain(self, index: int) -> float:
        """Return the cost that a search of the segment `index` may save, or 0 if none is due."""
        sensor = self.sensors[self.segments[index].span.label]
        target_cost = _TYPICAL_COST if sensor.search_cost > _POOR_COST else sensor.search_cost
        gain = (self._costs[index] - target_cost) * self._sweeps[index].valid_count
        min_gain = _MIN_SEARCH_GAIN * self._point_count if sensor.search_cost else 0
        return gain if sensor.backoff.is_due and gain > min_gain else 0.0

    def _offer_estimate(self, index: int, estimate: SensorEstimate | None) -> None:
        """Keep `estimate` for the segment `index` if it has the lowest cost so far."""
        if estimate and (cost := estimate.estimate_cost(self._sweeps[index])) < self._costs[index]:
            segment, self._costs[index] = self.segments[index], cost
            self.segments[index] = segment._replace(estimate=estimate)
            sensor = self.sensors[label := segment.span.label]
            if cost < sensor.search_cost + _MAX_CACHED_COST_INCREASE:
                self.sensors[label] = sensor._replace(estimate=estimate)


def _cover_cloud(spans: list[SensorSpan], sweep: SourceSweep) -> list[_Segment]:
    """Extend `spans` over the invalid points, to complete rows where that is possible."""
    segments, start, shape = [], 0, sweep.cloud.points.shape
    for span, next_span in itertools.zip_longest(spans, spans[1:]):
        selection = slice(span.start, span.stop)
        width = shape[1] if len(shape) == 2 and shape[0] > 1 else 0
        if not width:
            width = detect_row_width(
                sweep.xyz[:, selection], sweep.valid_mask[selection], span.trajectory[0]
            )
        stop = span.stop if next_span else len(sweep.points)
        if width and next_span:
            row_end = stop + (start - stop) % width
            stop = row_end if row_end <= next_span.start else stop
        has_rows = width and (stop - start) % width == 0
        segment_shape = (-1, width) if has_rows else (-1,)
        segments.append(_Segment(range(start, stop), segment_shape, span))
        start = stop
    return segments
