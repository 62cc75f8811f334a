"""Loss, delay and interleaving on a subscription, from the middleware's message metadata."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from octattention_ros.transport.topic_statistics import WINDOW_SECONDS

_MAX_PUBLISHER_COUNT = 64
_EVENT_LAG_SECONDS = 1.0  # between a sequence gap and the lost-message event for the same loss
_BASELINE_SECONDS = 30.0
# From Lyrical on, rmw_fastrtps gives a publisher of uint8[] messages a second writer. Both report
# the same GID, each has its own sequence numbers, and the set of subscribers selects between them.
_WRITERS_PER_PUBLISHER = 2


@dataclass
class _Publisher:
    last_sequences: deque[int] = field(default_factory=lambda: deque(maxlen=_WRITERS_PER_PUBLISHER))
    # (start time, minimum of arrival time - source time) for the last two baseline periods
    min_offsets: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=2))
    last_arrival: float = -math.inf


class InputStatistics:
    """Counts each lost message once, whether a sequence gap shows it, an event, or both.

    Neither is enough alone. There is no event for a reader's overflow, for the time between two
    subscriptions, or for the second reader that Lyrical uses for uint8[] messages. There are no
    sequence numbers on Humble, and no gap is visible before a later message arrives.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._publishers: dict[Hashable, _Publisher] = {}  # least recently received first
        self._unmatched_event_count = self._unmatched_gap_count = 0
        self._last_gap_time = -math.inf

    def count_event_losses(self, event_count: int) -> int:
        """Return how many of the event's messages were not yet counted as a gap."""
        self._expire_gaps()
        matched_count = min(event_count, self._unmatched_gap_count)
        self._unmatched_gap_count -= matched_count
        self._unmatched_event_count += event_count - matched_count
        return event_count - matched_count

    def count_gap_losses(self, publisher_id: Hashable, sequence: int) -> int:
        """Return how many messages before `sequence` are missing and were not yet counted."""
        last_sequences = self._get_publisher(publisher_id).last_sequences
        previous = max((last for last in last_sequences if last < sequence), default=None)
        gap_count = 0
        if previous is not None:
            last_sequences.remove(previous)
            gap_count = sequence - previous - 1
        last_sequences.append(sequence)
        matched_count = min(gap_count, self._unmatched_event_count)
        self._unmatched_event_count -= matched_count
        if gap_count > matched_count:
            self._expire_gaps()
            self._unmatched_gap_count += gap_count - matched_count
            self._last_gap_time = self._clock()
        return gap_count - matched_count

    def estimate_delay(self, publisher_id: Hashable, source_time: float) -> float:
        """Return the transit seconds above the recent minimum. The clocks need not agree."""
        now, min_offsets = self._clock(), self._get_publisher(publisher_id).min_offsets
        offset = now - source_time
        if not min_offsets or now - min_offsets[-1][0] > _BASELINE_SECONDS:
            min_offsets.append((now, offset))
        min_offsets[-1] = min_offsets[-1][0], min(min_offsets[-1][1], offset)
        return offset - min(minimum for _, minimum in min_offsets)

    def find_interleaved_publishers(self, publisher_id: Hashable) -> list[Hashable]:
        """Record an arrival. Return the others that sent since this publisher's last message."""
        now, publisher = self._clock(), self._get_publisher(publisher_id)
        previous_arrival, publisher.last_arrival = publisher.last_arrival, now
        if previous_arrival == -math.inf:
            return []
        since = max(previous_arrival, now - WINDOW_SECONDS)
        return [
            other_id
            for other_id, other in self._publishers.items()
            if other is not publisher and other.last_arrival > since
        ]

    def _get_publisher(self, publisher_id: Hashable) -> _Publisher:
        publisher = self._publishers.pop(publisher_id, None) or _Publisher()
        if len(self._publishers) >= _MAX_PUBLISHER_COUNT:
            del self._publishers[next(iter(self._publishers))]
        self._publishers[publisher_id] = publisher
        return publisher

    def _expire_gaps(self) -> None:
        if self._clock() - self._last_gap_time > _EVENT_LAG_SECONDS:
            self._unmatched_gap_count = 0
