"""Paces a recorded source in real time, under a client's play, pause, speed and seek commands."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from octattention_ros.bags.records import Message
from octattention_ros.viewer.events import Event, Source, Sweep

# A wait without a timeout misses a signal that arrives just before it, or at another thread.
SIGNAL_POLL_SECONDS = 0.5
_MAX_LAG_SECONDS = 0.5  # beyond which playback slows down instead of catching up
_SEEK_DELAY_SECONDS = 0.05  # lets the reply to a seek, which clears the client, precede the data


class PlaybackPosition(NamedTuple):
    time: int  # nanoseconds
    speed: float = 1.0
    is_playing: bool = False
    has_ended: bool = False


class Playback:
    """Starts paused. One thread reads; any thread may call `apply_command`."""

    def __init__(self, source: Source, times: range, on_end: Callable[[], None]) -> None:
        self._source, self._times, self._on_end = source, times, on_end
        self._condition = threading.Condition()
        self.position = PlaybackPosition(times.start)
        self._is_seeking = False
        self._reference = time.monotonic(), times.start  # a wall time and the position at it

    def apply_command(self, is_playing: bool, speed: float, seek_time: int | None) -> bool:
        """Return whether the position jumps. Playing after the end restarts."""
        with self._condition:
            if seek_time is None and is_playing and self.position.has_ended:
                seek_time = self._times.start
            position = self.position._replace(is_playing=is_playing)
            if speed > 0:
                position = position._replace(speed=speed)
            if seek_time is not None:
                seek_time = min(max(seek_time, self._times.start), self._times.stop - 1)
                position = position._replace(time=seek_time, has_ended=False)
                self._is_seeking = True
            self.position, self._reference = position, (time.monotonic(), position.time)
            self._condition.notify()
            return seek_time is not None

    def read_events(self) -> Iterator[Event]:
        """Yield the events from the position on, each when it is due. Return at the next seek."""
        with self._condition:
            # A paused client still gets the first sweep after its seek.
            needs_sweep, self._is_seeking = self._is_seeking, False
            start_time = self.position.time
        time.sleep(_SEEK_DELAY_SECONDS)
        for event in self._source.read_events(range(start_time, self._times.stop)):
            event_time = event.log_time if isinstance(event, Message) else event.time
            if not self._wait_until_due(event_time, needs_sweep):
                return
            needs_sweep &= not isinstance(event, Sweep)
            yield event
        with self._condition:
            if not self._is_seeking:
                self.position = self.position._replace(is_playing=False, has_ended=True)
                self._on_end()
            while not self._is_seeking:
                self._condition.wait(SIGNAL_POLL_SECONDS)

    def _wait_until_due(self, event_time: int, is_due_if_paused: bool) -> bool:
        """Advance the position to `event_time`. Return False if a seek interrupts that."""
        with self._condition:
            while not self._is_seeking:
                position, (wall_time, reference_time) = self.position, self._reference
                due_time = wall_time + (event_time - reference_time) / 1e9 / position.speed
                delay = due_time - time.monotonic()
                if delay <= 0 if position.is_playing else is_due_if_paused:
                    self.position = position._replace(time=max(position.time, event_time))
                    if delay < -_MAX_LAG_SECONDS:
                        self._reference = time.monotonic(), self.position.time
                    return True
                self._condition.wait(
                    min(delay if position.is_playing else math.inf, SIGNAL_POLL_SECONDS)
                )
            return False
