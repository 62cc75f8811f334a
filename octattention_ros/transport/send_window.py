"""Counts the bytes that were sent in the last second."""

from collections import deque

_MAX_EXPIRED_COUNT = 4096


class SendWindow:
    def __init__(self) -> None:
        self._entries: deque[tuple[float, int]] = deque()  # (time, bytes), oldest first
        self._expired_entries: deque[tuple[float, int]] = deque(maxlen=_MAX_EXPIRED_COUNT)
        self._total_bytes = 0

    def add(self, size: int, now: float) -> None:
        self._entries.append((now, size))
        self._total_bytes += size
        self.count_bytes(now)

    def count_bytes(self, now: float) -> int:
        while self._entries and self._entries[0][0] + 1 <= now:
            self._expired_entries.append(entry := self._entries.popleft())
            self._total_bytes -= entry[1]
        return self._total_bytes

    def compute_delay(self, size: int, max_bytes: float, now: float) -> float:
        """Return 0 if `size` more bytes fit, and else the seconds until an entry expires."""
        is_full = self.count_bytes(now) + size > max_bytes
        return self._entries[0][0] + 1 - now if is_full and self._entries else 0.0

    def postpone_entries(self, start_time: float, end_time: float) -> int:
        """Count what was added between the two times as sent at `end_time`. Return its bytes."""
        while self._expired_entries and self._expired_entries[-1][0] >= start_time:
            self._entries.appendleft(entry := self._expired_entries.pop())
            self._total_bytes += entry[1]
        moved_bytes = sum(size for time, size in self._entries if start_time <= time < end_time)
        self._entries = deque(
            (end_time if start_time <= time < end_time else time, size)
            for time, size in self._entries
        )
        return moved_bytes
