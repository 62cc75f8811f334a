"""Selects one stream when several encoders or players publish on the same topic."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from octattention_ros.transport.topic_statistics import WINDOW_SECONDS

Message = TypeVar("Message")

MAX_STREAM_COUNT = 16
_MAX_HELD_COUNT = 4096
# A source is silent after this multiple of its longest recent interval, within these bounds.
_TIMEOUT_INTERVALS, _MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 3, 1.0, 15.0
_MIN_INTERVAL_SECONDS = 0.05  # the packets of one burst count as one arrival
# Two streams that interleave for this long are two senders, and not one that restarted.
_MIN_OVERLAP_SECONDS = 1.0


def describe_stream(stream_id: int, publisher_name: str) -> str:
    return f"stream {stream_id}" + (f" of {publisher_name}" if publisher_name else "")


class SourceSelection(NamedTuple):
    """Messages in arrival order."""

    accepted: list
    ignored: list


@dataclass
class _SourceStream:
    name: str
    last_arrival: float
    interval_start: float
    intervals: deque[float] = field(default_factory=lambda: deque(maxlen=32))
    first_conflict: float = math.inf
    last_conflict: float = -math.inf
    is_concurrent: bool = False

    def record_arrival(self, name: str, now: float) -> None:
        self.name, self.last_arrival = name, now
        if now - self.interval_start >= _MIN_INTERVAL_SECONDS:
            self.intervals.append(now - self.interval_start)
            self.interval_start = now

    @property
    def timeout(self) -> float:
        timeout = _TIMEOUT_INTERVALS * max(self.intervals, default=0.0)
        return min(max(timeout, _MIN_TIMEOUT_SECONDS), _MAX_TIMEOUT_SECONDS)


class SourceSelector(Generic[Message]):
    """Follows the first stream for as long as it is live.

    Messages of a new stream are held until the source either sends again (a conflict: they are
    ignored) or times out (a restart: they are accepted, so none is lost). A stream that has run
    concurrently with the source is another sender. It is followed only after `failover_seconds`,
    and not while the source's publisher still exists, as it does during an outage.

    Only `describe_conflict` may be called from a second thread.
    """

    def __init__(self, clock: Callable[[], float], failover_seconds: float) -> None:
        self._clock, self._failover_seconds = clock, failover_seconds
        self._streams: dict[Hashable, _SourceStream] = {}  # least recently received first
        self._source: _SourceStream | None = None
        self._held: deque[tuple[_SourceStream, Message]] = deque()
        self._failover_description, self._failover_expiry = "", -math.inf
        self.publisher_count = 0  # on the topic; 0 if unknown

    @property
    def source_name(self) -> str:
        return self._source.name if self._source else ""

    def add(self, stream_key: Hashable, stream_name: str, message: Message) -> SourceSelection:
        now = self._clock()
        stream = self._record_arrival(stream_key, stream_name, now)
        self._source = self._source or stream
        if stream is self._source:
            return SourceSelection([message], self._discard_held(now))
        if stream.is_concurrent:
            if self._held or not self._can_fail_over(self._source, now):
                stream.last_conflict = now
                return SourceSelection([], [message])
            self._failover_description = (
                f"switched to {stream.name}, a different sender, after {self._source.name} ended"
            )
            self._failover_expiry = now + max(3 * self._failover_seconds, WINDOW_SECONDS)
            self._select(stream)
            return SourceSelection([message], [])
        self._held.append((stream, message))
        overflow = [self._held.popleft()[1]] if len(self._held) > _MAX_HELD_COUNT else []
        accepted, ignored = self.poll()
        return SourceSelection(accepted, overflow + ignored)

    def poll(self) -> SourceSelection:
        """Release the held messages if the source has timed out. Call this periodically."""
        now, source = self._clock(), self._source
        if not (source and self._held and now - source.last_arrival > source.timeout):
            return SourceSelection([], [])
        successor = self._held[0][0]
        self._select(successor)
        held, self._held = self._held, deque()
        selection = SourceSelection([], [])
        for stream, message in held:
            if stream is successor:
                selection.accepted.append(message)
                selection.ignored.extend(self._discard_held(now))
            else:
                self._held.append((stream, message))
        return selection

    def describe_conflict(self) -> str | None:
        """Name the source and each other stream that was recently ignored, if there is one."""
        now = self._clock()
        ignored_names = [
            stream.name
            for stream in list(self._streams.values())
            if now - stream.last_conflict < max(WINDOW_SECONDS, stream.timeout)
        ]
        if ignored_names:
            return (
                f"several sources on one topic: following {self.source_name}, ignoring"
                f" {', '.join(ignored_names)}; give each its own robot_id, topic or link_domain"
            )
        return self._failover_description if now < self._failover_expiry else None

    def _record_arrival(self, stream_key: Hashable, stream_name: str, now: float) -> _SourceStream:
        stream = self._streams.pop(stream_key, None) or _SourceStream(stream_name, now, now)
        stream.record_arrival(stream_name, now)
        if len(self._streams) >= MAX_STREAM_COUNT:
            del self._streams[
                next(key for key, other in self._streams.items() if other is not self._source)
            ]
        self._streams[stream_key] = stream
        return stream

    def _discard_held(self, now: float) -> list[Message]:
        held, self._held = self._held, deque()
        for stream, _ in held:
            stream.first_conflict, stream.last_conflict = min(stream.first_conflict, now), now
            stream.is_concurrent = now - stream.first_conflict >= _MIN_OVERLAP_SECONDS
        return [message for _, message in held]

    def _can_fail_over(self, source: _SourceStream, now: float) -> bool:
        live_count = sum(
            now - other.last_arrival <= other.timeout for other in self._streams.values()
        )
        is_silent = now - source.last_arrival > max(source.timeout, self._failover_seconds)
        return is_silent and self.publisher_count <= live_count

    def _select(self, stream: _SourceStream) -> None:
        self._source, stream.is_concurrent = stream, False
        stream.first_conflict, stream.last_conflict = math.inf, -math.inf
