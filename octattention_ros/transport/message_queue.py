"""The queue of messages that are waiting for the codec."""

import threading
from collections import deque
from typing import Any, NamedTuple

# Added to each message's size, so that `max_bytes` also bounds the number of empty messages.
_OVERHEAD_BYTES = 1024


class QueuedMessage(NamedTuple):
    topic: Any
    message: Any
    size: int  # bytes
    arrival_time: float
    transit_delay: float = 0.0  # seconds before `arrival_time`, above the minimum transit time


class QueueState(NamedTuple):
    oldest_age: float  # seconds for which the oldest message of any topic has waited
    total_bytes: int
    skipped_count: int  # messages evicted or expired since the start
    is_overrun: bool  # whether the topic that was just processed has another message waiting


class MessageQueue:
    """A FIFO queue for all topics, between producer threads and one consumer thread."""

    def __init__(self) -> None:
        self._messages: deque[QueuedMessage] = deque()
        self._total_bytes = self._skipped_count = 0
        self._is_closed = False
        self._condition = threading.Condition()

    def put(self, message: QueuedMessage, only_newest: bool, max_bytes: int) -> list[QueuedMessage]:
        """Append `message`, whatever its size, and return the messages that it evicts.

        The oldest are evicted until the total is within `max_bytes`. With `only_newest`, so are all
        others of the same topic.
        """
        with self._condition:
            skipped = []
            if only_newest:
                skipped = [queued for queued in self._messages if queued.topic == message.topic]
                self._messages = deque(
                    queued for queued in self._messages if queued.topic != message.topic
                )
            self._messages.append(message)
            self._total_bytes += _compute_memory_cost(message) - sum(
                map(_compute_memory_cost, skipped)
            )
            while self._total_bytes > max_bytes and len(self._messages) > 1:
                skipped.append(self._pop_oldest())
            self._skipped_count += len(skipped)
            self._condition.notify()
            return skipped

    def get(self) -> QueuedMessage | None:
        """Block until a message is available and return it. Return None after `close`."""
        with self._condition:
            self._condition.wait_for(lambda: self._messages or self._is_closed)
            return None if self._is_closed else self._pop_oldest()

    def expire(self, now: float, max_age: float) -> list[QueuedMessage]:
        """Remove and return the messages older than `max_age` seconds; none if that is 0.

        The newest message of each topic stays, since no other supersedes it.
        """
        with self._condition:
            if not (max_age and self._messages and now - self._messages[0].arrival_time > max_age):
                return []
            newest = {queued.topic: queued for queued in self._messages}
            expired, retained = [], []
            while self._messages and now - self._messages[0].arrival_time > max_age:
                queued = self._messages.popleft()
                if queued is newest[queued.topic]:
                    retained.append(queued)
                else:
                    expired.append(queued)
            self._messages.extendleft(reversed(retained))
            self._total_bytes -= sum(map(_compute_memory_cost, expired))
            self._skipped_count += len(expired)
            return expired

    def get_oldest_age(self, topic: Any, now: float) -> float:
        """Return the seconds for which the oldest message of `topic` has been queued, or 0."""
        with self._condition:
            return next(
                (now - queued.arrival_time for queued in self._messages if queued.topic == topic),
                0.0,
            )

    def get_state(self, processed_topic: Any, now: float) -> QueueState:
        """Return the state at `now`, after a message of `processed_topic` has been processed."""
        with self._condition:
            return QueueState(
                oldest_age=now - self._messages[0].arrival_time if self._messages else 0.0,
                total_bytes=self._total_bytes,
                skipped_count=self._skipped_count,
                is_overrun=any(queued.topic == processed_topic for queued in self._messages),
            )

    def close(self) -> list[QueuedMessage]:
        """Wake the consumer, and return the messages that are still queued."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
            return list(self._messages)

    def _pop_oldest(self) -> QueuedMessage:
        self._total_bytes -= _compute_memory_cost(self._messages[0])
        return self._messages.popleft()


def _compute_memory_cost(queued: QueuedMessage) -> int:
    return queued.size + _OVERHEAD_BYTES
