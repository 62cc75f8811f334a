"""Derives the plotted metrics and the status text from a source's events."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import count_valid_points, get_field_names
from octattention_ros.viewer.comparison import ERROR_FIELD
from octattention_ros.viewer.events import Sweep

_RATE_WINDOW_NANOSECONDS = 10**9


class Metrics(NamedTuple):
    """The figures of one sweep; None for those that do not apply."""

    megabits_per_second: float | None = None
    bits_per_point: float | None = None
    error_bound: float | None = None  # metres, like the next two
    max_error: float | None = None
    mean_error: float | None = None
    age: float | None = None  # seconds since the header's stamp

    def to_dict(self) -> dict[str, float]:
        """Return the finite values by name."""
        items = self._asdict().items()
        return {name: value for name, value in items if value is not None and math.isfinite(value)}


class TopicMonitor:
    """Follows one topic. It is stale after `stale_after` seconds without a sweep, unless 0."""

    def __init__(self, topic: str, stale_after: float) -> None:
        self.topic, self._stale_after = topic, stale_after
        self._arrivals: deque[tuple[int, int]] = deque()  # time and bytes
        self._last_time: int | None = None
        self._last_stamp: int | None = None
        self._summary = ""

    def add_sweep(self, sweep: Sweep) -> Metrics:
        self._last_time, self._last_stamp = sweep.time, sweep.stamp
        point_count = count_valid_points(sweep.points)
        metrics = Metrics(
            megabits_per_second=None if sweep.stamp is None else self._update_bit_rate(sweep),
            bits_per_point=8 * sweep.byte_count / point_count if point_count else None,
            error_bound=sweep.frame_info.error_reached if sweep.frame_info else None,
            age=self.compute_age(sweep.time),
        )
        if ERROR_FIELD in get_field_names(sweep.points.dtype):
            errors = sweep.points[ERROR_FIELD]
            if len(errors := errors[~np.isnan(errors)]):
                max_error, mean_error = float(errors.max()), float(errors.mean(dtype=float))
                metrics = metrics._replace(max_error=max_error, mean_error=mean_error)
        self._summary = "; ".join(_describe_sweep(sweep, point_count, metrics))
        return metrics

    def compute_age(self, time: int) -> float | None:
        """Return the seconds from the last sweep's stamp to `time`; None if it has no stamp."""
        return (time - self._last_stamp) / 1e9 if self._last_stamp else None

    def is_stale(self, time: int) -> bool:
        return (
            self._last_time is not None and 0 < self._stale_after < (time - self._last_time) / 1e9
        )

    def describe_status(self, time: int) -> str:
        if self._last_time is None:
            return f"{self.topic}: no sweep yet"
        if self.is_stale(time):
            return f"{self.topic}: STALE, no sweep for {(time - self._last_time) / 1e9:.0f} s"
        return f"{self.topic}: {self._summary}"

    def _update_bit_rate(self, sweep: Sweep) -> float | None:
        """Return the Mbit/s over the last second, or since the previous sweep if that is longer."""
        arrivals = self._arrivals
        if arrivals and sweep.time < arrivals[-1][0]:  # the recorder's clock was set back
            arrivals.clear()
        arrivals.append((sweep.time, sweep.byte_count + sweep.skipped_byte_count))
        while len(arrivals) > 2 and sweep.time - arrivals[1][0] >= _RATE_WINDOW_NANOSECONDS:
            arrivals.popleft()
        start_time, start_byte_count = arrivals[0]
        byte_count = sum(size for _, size in arrivals) - start_byte_count
        return 8e3 * byte_count / (sweep.time - start_time) if sweep.time > start_time else None


def _describe_sweep(sweep: Sweep, point_count: int, metrics: Metrics) -> Iterable[str]:
    yield f"{point_count:,} points"
    if metrics.bits_per_point is not None:
        yield f"{metrics.bits_per_point:.1f} bits each"
    if info := sweep.frame_info:
        if not info.complete:
            yield "INCOMPLETE"
        yield f"within {info.error_reached:.3g} m" + (
            f" up to {info.layout.sharp_within:g} m away" if info.layout.sharp_within else ""
        )
        if info.layout.given_up:
            yield f"{info.layout.given_up:,} points from {info.layout.reach:.1f} m on were dropped"
    if metrics.max_error is not None:
        yield f"largest measured error {metrics.max_error:.3g} m"
