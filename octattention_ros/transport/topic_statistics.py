"""One topic's counters and recent rates."""

import re
import statistics
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from octattention_ros.codec import MissingReference
from octattention_ros.codec.header import FrameHeader

WINDOW_SECONDS = 5.0
MAX_DELAY_SECONDS = 1.0  # in transit and in the queue, before a message counts as delayed
_MIN_PERIODIC_COUNT = 5  # messages in one window
_FRAME_HASH_PATTERN = re.compile("[0-9a-f]{16}")
# The reasons why a message is not published, or is incomplete or delayed, by diagnostics key.
FAULTS = {
    "refused": "messages were refused",
    "orphaned": "frames were refused until the next keyframe",
    "skipped": "messages were skipped because the codec or the link is behind",
    "lost": "messages were lost in transit",
    "coarse": "sweeps arrived incomplete",
    "late": "frames arrived late or twice",
    "ignored": "sweeps of a second source were ignored",
    "delayed": f"messages waited for more than {MAX_DELAY_SECONDS:g} s",
    "mixed": "clouds of several publishers are interleaved",
}


def classify_error(error: Exception) -> tuple[str, str]:
    """Return the fault and the cause to report for `error`."""
    if isinstance(error, MissingReference):
        return "orphaned", str(error)
    return "refused", str(error) if isinstance(error, ValueError) else repr(error)


class SessionObserver(Protocol):
    """Receives the events of a sender or receiver session, for statistics and logging."""

    def record_arrival(self) -> None:
        """Count one received sweep."""

    def report_fault(self, fault: str, count: int = 1, cause: str = "") -> None:
        """Count `count` occurrences of `fault`, which is a key of `FAULTS`."""

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Report an exception as a fault and suppress it, so that later messages are processed."""
        try:
            yield
        except Exception as error:
            fault, cause = classify_error(error)
            self.report_fault(fault, cause=cause)


class FrameStatistics(NamedTuple):
    cloud_bytes: int
    frame_bytes: int
    valid_point_count: int
    error_bound: float = 0.0  # metres
    dropped_point_count: int = 0

    @classmethod
    def from_header(
        cls, header: FrameHeader, cloud_bytes: int, frame_bytes: int
    ) -> "FrameStatistics":
        """Return the statistics of a complete frame, without a pass over its points."""
        valid_point_count = header.points - header.exact_points + header.stray_points
        return cls(cloud_bytes, frame_bytes, valid_point_count, header.max_error, header.given_up)


class TopicStatistics:
    """Thread-safe. Rates and faults cover the last `WINDOW_SECONDS`; counts never reset."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._start_time = self._last_arrival = self._last_publish_time = clock()
        self._last_frame = FrameStatistics(0, 0, 0)
        self._counts: Counter[str] = Counter()
        self._last_fault_times: dict[str, float] = {}
        self._last_error, self._causes = "", dict[str, str]()
        self._recent_frames: deque[tuple[float, float, FrameStatistics]] = deque()
        self._arrivals: deque[float] = deque(maxlen=_MIN_PERIODIC_COUNT)
        self.is_periodic = False  # whether the input has ever been a stream, unlike a map

    def record_received_message(self) -> None:
        with self._lock:
            self._counts["received"] += 1
            self._last_arrival = now = self._clock()
            self._arrivals.append(now)
            if len(self._arrivals) == _MIN_PERIODIC_COUNT:
                self.is_periodic |= now - self._arrivals[0] <= WINDOW_SECONDS

    def record_published_frame(
        self, frame_statistics: FrameStatistics, arrival_time: float
    ) -> None:
        with self._lock:
            now = self._clock()
            self._counts["published"] += 1
            self._last_publish_time, self._last_frame = now, frame_statistics
            self._recent_frames.append((now, now - arrival_time, frame_statistics))
            self._expire_records(now)

    def record_delay(self, seconds: float) -> str | None:
        """Count a delay above `MAX_DELAY_SECONDS`. Return a log line, as `record_fault` does."""
        if seconds <= MAX_DELAY_SECONDS:
            return None
        return self.record_fault("delayed", cause=f"the last for {seconds:.1f} s")

    def record_fault(self, fault: str, count: int = 1, cause: str = "") -> str | None:
        """Count `fault`. Return a log line at most once per window for each fault and cause."""
        with self._lock:
            now = self._clock()
            self._counts[fault] += count
            self._last_fault_times[fault] = now
            self._causes[fault] = cause
            if fault in ("refused", "orphaned"):
                self._last_error = cause or self._last_error
            # Causes that differ only in numbers or frame hashes share one rate limit.
            letters = "".join(filter(str.isalpha, _FRAME_HASH_PATTERN.sub("", cause)))
            key = f"logged {fault} {letters[:40]}"
            self._expire_records(now)
            if key in self._last_fault_times:
                return None
            self._last_fault_times[key] = now
            return f"{self._describe_fault(fault)} ({self._counts[fault]} so far)"

    @property
    def has_received(self) -> bool:
        return self._counts["received"] > 0

    @property
    def is_idle(self) -> bool:
        return self._clock() - self._last_arrival > WINDOW_SECONDS

    @property
    def seconds_since_publish(self) -> float:
        """Seconds since the last sweep was published, or since construction."""
        return self._clock() - self._last_publish_time

    def get_recent_faults(self) -> dict[str, str]:
        """Return a description of each fault that occurred within the window."""
        with self._lock:
            self._expire_records(self._clock())
            faults = {
                fault: self._describe_fault(fault)
                for fault in FAULTS
                if fault in self._last_fault_times
            }
            has_dropped_points = any(
                frame_statistics.dropped_point_count
                for _, _, frame_statistics in self._recent_frames
            )
            return faults | (
                {"trimmed": "far points are dropped to meet the size limit"}
                if has_dropped_points
                else {}
            )

    def get_diagnostic_values(self) -> dict[str, str]:
        with self._lock:
            now = self._clock()
            self._expire_records(now)
            seconds = max(min(now - self._start_time, WINDOW_SECONDS), 1e-3)
            latencies = [1000 * latency for _, latency, _ in self._recent_frames] or [0.0]
            frames = [frame_statistics for _, _, frame_statistics in self._recent_frames]
            cloud_bytes = sum(frame_statistics.cloud_bytes for frame_statistics in frames)
            frame_bytes = sum(frame_statistics.frame_bytes for frame_statistics in frames)
            point_count = sum(frame_statistics.valid_point_count for frame_statistics in frames)
            return {
                "rate_hz": f"{len(self._recent_frames) / seconds:.2f}",
                "cloud_bytes_per_second": f"{cloud_bytes / seconds:.0f}",
                "frame_bytes_per_second": f"{frame_bytes / seconds:.0f}",
                "bits_per_point": f"{8 * frame_bytes / point_count if point_count else 0:.2f}",
                "latency_ms": f"{statistics.median(latencies):.1f}",
                "worst_latency_ms": f"{max(latencies):.1f}",
                "error_reached": f"{self._last_frame.error_bound:.3f}",
                "points_given_up": str(self._last_frame.dropped_point_count),
                "last_sweep_age": f"{self.seconds_since_publish:.2f}",
                **{name: str(self._counts[name]) for name in ("received", "published", *FAULTS)},
                "last_error": self._last_error,
            }

    def _describe_fault(self, fault: str) -> str:
        return ": ".join(filter(None, (FAULTS[fault], self._causes[fault])))

    def _expire_records(self, now: float) -> None:
        window_start = now - WINDOW_SECONDS
        while self._recent_frames and self._recent_frames[0][0] < window_start:
            self._recent_frames.popleft()
        self._last_fault_times = {
            key: time for key, time in self._last_fault_times.items() if time >= window_start
        }
