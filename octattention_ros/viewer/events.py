"""The interface between a source and an output. Times are in nanoseconds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from octattention_ros.bags.records import Message, Topic
from octattention_ros.codec import FrameInfo


class Sweep(NamedTuple):
    topic: str
    time: int  # on the timeline: the log time, or the wall time of a live source
    stamp: int | None  # of the message header; None for a file
    frame_id: str
    points: np.ndarray  # structured, (n,) or (height, width)
    byte_count: int  # of the frame or file, or of the message if that is uncompressed
    frame_info: FrameInfo | None = None  # None if the source is uncompressed
    skipped_byte_count: int = 0  # of the topic's messages that were not shown since the last sweep


class Notice(NamedTuple):
    """Text for the user about content that is not shown."""

    time: int
    text: str


class Heartbeat(NamedTuple):
    """Advances the time of a live source, whether or not sweeps arrive."""

    time: int


Event = Sweep | Message | Notice | Heartbeat  # a Message is of any type but a cloud


class Source(Protocol):
    @property
    def cloud_topics(self) -> Sequence[str]: ...

    @property
    def other_topics(self) -> Sequence[Topic]:
        """Those known in advance, like `cloud_topics`. A live source may yield more."""

    @property
    def time_span(self) -> tuple[int, int] | None:
        """The first and last time of the complete recording; None for a live source."""

    def read_events(self, times: range) -> Iterator[Event]:
        """Yield the events within `times`, which a live source ignores."""
