"""Numbers the frames of a stream, and distinguishes late frames from a bag that restarts."""

import secrets
from collections.abc import Hashable

from octattention_ros.transport.packets import SEQUENCE_MODULUS, compute_wrapped_difference
from octattention_ros.transport.source_selection import MAX_STREAM_COUNT

# A network reorders only neighbouring frames. A longer step back is a loop or seek in a bag.
_REORDER_WINDOW = 8


class SequenceGenerator:
    def __init__(self) -> None:
        self._stream_id, self._sequence = 1 + secrets.randbelow(SEQUENCE_MODULUS - 1), -1

    def generate_next(self) -> tuple[int, int]:
        """Return the stream id and the next sequence number."""
        self._sequence = (self._sequence + 1) % SEQUENCE_MODULUS
        return self._stream_id, self._sequence


class SequenceTracker:
    """Tracks each stream separately, so that interleaved streams do not hide each other's gaps."""

    def __init__(self) -> None:
        # The last sequence number, and its distance from the first since the stream (re)started.
        self._positions: dict[Hashable, tuple[int, int]] = {}

    def admit(self, stream_key: Hashable, sequence: int) -> int | None:
        """Return how many frames are missing before this one; None if it is late or a repeat."""
        last_sequence, distance = self._positions.get(stream_key, (sequence, 0))
        step = compute_wrapped_difference(sequence, last_sequence, SEQUENCE_MODULUS)
        if 0 <= -step < min(_REORDER_WINDOW, distance):
            return None
        self._positions.pop(stream_key, None)
        if len(self._positions) >= MAX_STREAM_COUNT:
            del self._positions[next(iter(self._positions))]
        self._positions[stream_key] = sequence, distance + step if step > 0 else 0
        return max(step - 1, 0)
