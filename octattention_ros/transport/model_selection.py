"""Selects between the primary model and a faster fallback model, from the encoder's load."""

import math
import statistics
from collections import deque
from collections.abc import Callable

from octattention_ros.transport.message_queue import QueueState
from octattention_ros.transport.settings import NodeSettings

PRIMARY_MODEL_NAME, FALLBACK_MODEL_NAME = "fast", "realtime"
_MIN_BACKLOG_SECONDS = 0.25  # a shorter wait is jitter, or the clouds of synchronised sensors
_MAX_BACKLOG_GROWTH_SECONDS = 0.25
_MAX_QUEUE_FRACTION = 0.5  # of `queue_bytes` and of `max_queue_age`
_LOAD_WINDOW_SECONDS = 5.0
_MAX_PREDICTED_LOAD = 0.8  # the fraction of time for which the primary model would be encoding
_MIN_HOLD_SECONDS, _MAX_HOLD_SECONDS = 5.0, 320.0
_STABLE_SECONDS = 60.0  # with the primary model, after which the hold time is reset
_DURATION_SAMPLE_COUNT = 9
# The primary model's time over the fallback's. A measured ratio is clamped to this range, since
# other processes may have started or stopped between the two measurements.
_MIN_TIME_RATIO, _MAX_TIME_RATIO = 1.5, 3.0


class ModelSelector:
    """Falls back before the queue skips a cloud, and returns when the primary model would keep up.

    A return needs a low load throughout a hold time, which doubles after each return that fails.
    The topics of a node share one selector, as they share the worker thread that calls it.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.is_fallback_active = False
        self._skipped_count, self._min_backlog_age = 0, math.inf
        self._primary_durations: deque[float] = deque(maxlen=_DURATION_SAMPLE_COUNT)  # the last
        self._fallback_durations: list[float] = []  # the first after the switch
        self._hold_seconds, self._return_time = _MIN_HOLD_SECONDS, -math.inf
        self._hold_start = self._window_start = clock()
        self._busy_seconds = 0.0  # since `_window_start`

    @property
    def model_name(self) -> str:
        return FALLBACK_MODEL_NAME if self.is_fallback_active else PRIMARY_MODEL_NAME

    def record_encoding(self, duration: float, queue: QueueState, settings: NodeSettings) -> bool:
        """Record a cloud's `duration` in seconds, and the `queue` after it.

        Return whether `model_name` has changed.
        """
        now, was_fallback_active = self._clock(), self.is_fallback_active
        is_skipping = queue.skipped_count > self._skipped_count or _is_near_limit(queue, settings)
        self._skipped_count = queue.skipped_count
        if self.is_fallback_active:
            if len(self._fallback_durations) < _DURATION_SAMPLE_COUNT:
                self._fallback_durations.append(duration)
            self._busy_seconds += duration
            if is_skipping or queue.oldest_age >= _MIN_BACKLOG_SECONDS:
                self._restart_hold(now)
            elif now - self._window_start >= _LOAD_WINDOW_SECONDS:
                self._evaluate_window(now)
        else:
            self._primary_durations.append(duration)
            if self._track_backlog_growth(queue.oldest_age) or is_skipping:
                self._activate_fallback(now)
        return self.is_fallback_active != was_fallback_active

    def _track_backlog_growth(self, age: float) -> bool:
        """Return whether the backlog grows. After one slow sweep, such as the first, it shrinks."""
        has_backlog = age >= _MIN_BACKLOG_SECONDS
        self._min_backlog_age = min(age, self._min_backlog_age) if has_backlog else math.inf
        return age > self._min_backlog_age + _MAX_BACKLOG_GROWTH_SECONDS

    def _activate_fallback(self, now: float) -> None:
        was_stable = now - self._return_time >= _STABLE_SECONDS
        self._hold_seconds = (
            _MIN_HOLD_SECONDS if was_stable else min(2 * self._hold_seconds, _MAX_HOLD_SECONDS)
        )
        self.is_fallback_active, self._min_backlog_age = True, math.inf
        self._fallback_durations.clear()
        self._restart_hold(now)

    def _restart_hold(self, now: float) -> None:
        self._hold_start, self._window_start, self._busy_seconds = now, now, 0.0

    def _evaluate_window(self, now: float) -> None:
        load = self._busy_seconds / (now - self._window_start)
        self._window_start, self._busy_seconds = now, 0.0
        if load * self._estimate_time_ratio() > _MAX_PREDICTED_LOAD:
            self._hold_start = now
        elif now - self._hold_start >= self._hold_seconds:
            self.is_fallback_active, self._return_time = False, now
            self._primary_durations.clear()

    def _estimate_time_ratio(self) -> float:
        fallback_duration = max(statistics.median(self._fallback_durations), 1e-6)
        ratio = statistics.median(self._primary_durations) / fallback_duration
        return min(max(ratio, _MIN_TIME_RATIO), _MAX_TIME_RATIO)


def _is_near_limit(queue: QueueState, settings: NodeSettings) -> bool:
    """Return whether the encoder is behind, and `settings` will soon make `queue` skip a cloud."""
    return queue.is_overrun and (
        settings.when_behind == "newest"
        or queue.total_bytes > _MAX_QUEUE_FRACTION * settings.queue_bytes
        or 0 < _MAX_QUEUE_FRACTION * settings.max_queue_age < queue.oldest_age
    )
