"""Random access to the sweeps of a bag, by index."""

import bisect
import operator
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from octattention_ros import codec
from octattention_ros.bags.bag_index import BagIndex, TimeRange
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.file_index import IndexEntry
from octattention_ros.bags.messages import (
    FRAME_TYPE,
    deserialise_cloud,
    deserialise_message,
    get_message_type,
)
from octattention_ros.bags.records import Corruption, Message
from octattention_ros.bags.sweep_decoding import (
    RecordedSweep,
    SeekingDecoder,
    is_needed_for_decoding,
    read_gop_prefix,
)
from octattention_ros.bags.topic_selection import SweepStreams
from octattention_ros.cloud import get_field_names
from octattention_ros.codec.partition import compute_frame_hash
from octattention_ros.settings import DecoderSettings


class SweepSequence(Sequence[RecordedSweep]):
    """The sweeps of the bag at `path`, sorted by log time, and decoded on access.

    The parameters are those of `clouds`. Frames before a topic's first keyframe are omitted. Access
    to any other sweep that cannot be decoded raises ValueError; `skip_corrupt` reads every message
    once, to omit those too. Each thread and process has its own decoders.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        topics: str | Iterable[str] | None = None,
        start: float | None = None,
        end: float | None = None,
        *,
        skip_corrupt: bool = False,
        **settings: Any,
    ) -> None:
        time_range = TimeRange(start, end).validate()
        self._settings = DecoderSettings.from_mapping(settings)
        bag = BagReader(Path(path).absolute())
        self.bag_index = index = BagIndex(bag, is_needed_for_decoding)
        self._streams = SweepStreams(bag, index.topics, topics)
        entries, log_times = [], time_range.to_log_times(index.start_time)
        for entry in index.iterate_entries(self._streams.is_selected, log_times):
            if isinstance(entry, Corruption):
                warnings.warn(f"{path}: {entry.description}", stacklevel=2)
            else:
                entries.append(entry)
        entries.sort(key=lambda entry: (entry.file_index, entry.block, entry.offset))
        self._entries = list(_filter_decodable(index, entries, skip_corrupt))
        if omitted_count := len(entries) - len(self._entries):
            cause = "are corrupt or lack their reference frame"
            warnings.warn(f"{path}: {omitted_count:,} messages {cause}", stacklevel=2)
        self._entries.sort(key=lambda entry: entry.log_time)
        self.log_times = [entry.log_time for entry in self._entries]  # nanoseconds
        self._thread_state = threading.local()

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> RecordedSweep: ...
    @overload
    def __getitem__(self, index: slice) -> list[RecordedSweep]: ...
    def __getitem__(self, index: int | slice) -> RecordedSweep | list[RecordedSweep]:
        if isinstance(index, slice):
            return [self[item_index] for item_index in range(len(self))[index]]
        if not hasattr(state := self._thread_state, "decoder"):
            state.decoder = SeekingDecoder(self.bag_index, self._streams, self._settings)
        return state.decoder.decode_entry(self._get_entry(index))

    def find_index(self, seconds: float) -> int:
        """Return the index of the last sweep at or before `seconds` from the bag's start, or 0."""
        log_time = TimeRange(seconds).validate().to_log_times(self.bag_index.start_time).start
        return max(bisect.bisect_right(self.log_times, log_time) - 1, 0)

    def read_message(self, index: int) -> Message:
        """Return the stored cloud or frame message of sweep `index`, without decoding it."""
        return self.bag_index.read_message(self._get_entry(index))

    def _get_entry(self, index: int) -> IndexEntry:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self):,} sweeps")
        return self._entries[index]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread_state"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread_state=threading.local())


class SweepDataset:
    """A `SweepSequence` as a map-style torch dataset. `device` defaults to cpu.

    An item is a dict of the attributes of `RecordedSweep`. Its `points` is a dict of one array for
    each field, because torch cannot collate a structured array.
    """

    def __init__(self, path: str | os.PathLike, *args: Any, **options: Any) -> None:
        # CUDA cannot be initialised in a worker that was forked after the parent used it.
        self.sweeps = SweepSequence(path, *args, **{"device": "cpu", **options})

    def __len__(self) -> int:
        return len(self.sweeps)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sweep = self.sweeps[index]
        columns = {name: sweep.points[name] for name in get_field_names(sweep.points.dtype)}
        points = {
            name: np.array(column, column.dtype.newbyteorder("="), order="C")
            for name, column in columns.items()
        }
        return sweep._asdict() | {"points": points}


def _filter_decodable(
    index: BagIndex, entries: list[IndexEntry], checks_all: bool
) -> Iterator[IndexEntry]:
    """Yield the `entries`, in recording order, that are intact and follow their reference.

    Unless `checks_all`, only the frames up to the first such entry of each topic are checked.
    """
    checkers: dict[tuple[str, str], _ReferenceChecker] = {}
    accepted_keys = set()
    for entry in entries:
        key = (topic := index.get_topic(entry))[:2]
        if checks_all or (get_message_type(topic) == FRAME_TYPE and key not in accepted_keys):
            if key not in checkers:
                checkers[key] = _ReferenceChecker(index, entry)
            if not checkers[key].check_entry(entry):
                continue
            accepted_keys.add(key)
        yield entry


class _ReferenceChecker:
    """Follows a topic's checksums and reference hashes from `first_entry`, without decoding."""

    def __init__(self, index: BagIndex, first_entry: IndexEntry) -> None:
        self._index, self._frame_hash = index, ""
        if get_message_type(index.get_topic(first_entry)) == FRAME_TYPE:
            for message in read_gop_prefix(index, first_entry):
                self._check_message(message)

    def check_entry(self, entry: IndexEntry) -> bool:
        try:
            return self._check_message(self._index.read_message(entry))
        except ValueError:
            return False

    def _check_message(self, message: Message) -> bool:
        try:
            if get_message_type(message.topic) != FRAME_TYPE:
                deserialise_cloud(message)
                return True
            frame_info = codec.info(frame := deserialise_message(message).frame)
        except ValueError:
            return False
        is_decodable = frame_info.complete and frame_info.reference in (None, self._frame_hash)
        if is_decodable:
            self._frame_hash = compute_frame_hash(frame).hex()
        return is_decodable
