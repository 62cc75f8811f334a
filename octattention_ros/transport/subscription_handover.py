"""Merges an old subscription and its replacement, so that a QoS change loses no message."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

_OVERLAP_SECONDS = 1.0  # for publishers to discover the replacement
_MAX_KEY_COUNT = 1000


class ReceivedSample(NamedTuple):
    """A message with the middleware's metadata. None stands for what it does not supply."""

    message: Any
    key: Hashable  # equal for the copies that two subscriptions receive
    publisher_id: bytes | None = None
    sequence: int | None = None
    source_time: float | None = None  # seconds on the publisher's clock


class SubscriptionHandover:
    """Each method returns the samples to deliver, in order and without duplicates."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._deadline = clock, 0.0
        self._recent_keys: deque[Hashable] = deque(maxlen=_MAX_KEY_COUNT)
        self._expected_duplicates: Counter[Hashable] = Counter()
        self._held: list[ReceivedSample] = []
        self.is_holding = False

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._deadline

    def begin(self, is_old_connected: bool, replays_history: bool) -> None:
        """While the old subscription is connected, it delivers and the new one is held back."""
        self._deadline, self.is_holding = self._clock() + _OVERLAP_SECONDS, is_old_connected
        self._expected_duplicates = Counter(self._recent_keys if replays_history else ())

    def add_from_old(self, sample: ReceivedSample) -> list[ReceivedSample]:
        self._recent_keys.append(sample.key)
        self._expected_duplicates[sample.key] += 1
        return [sample]

    def add_from_new(self, sample: ReceivedSample) -> list[ReceivedSample]:
        if self.is_holding:
            self._held.append(sample)
            return []
        samples = self._remove_duplicates([sample])
        if samples and self.is_due:  # the new subscription has passed the old one
            self._expected_duplicates.clear()
        return samples

    def finish(self) -> list[ReceivedSample]:
        """Call this once the old subscription is destroyed."""
        held, self._held, self.is_holding = self._held, [], False
        return self._remove_duplicates(held)

    def _remove_duplicates(self, samples: list[ReceivedSample]) -> list[ReceivedSample]:
        remaining: list[ReceivedSample] = []
        for sample in samples:
            if self._expected_duplicates[sample.key] > 0:
                self._expected_duplicates[sample.key] -= 1
                # Its predecessors are superseded: an older map must not follow a newer one.
                remaining = [s for s in remaining if s.publisher_id != sample.publisher_id]
            else:
                remaining.append(sample)
        self._recent_keys.extend(sample.key for sample in remaining)
        return remaining
