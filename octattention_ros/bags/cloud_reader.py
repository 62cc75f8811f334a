"""Iterates over the clouds of a compressed or uncompressed bag, as arrays."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from octattention_ros.bags.bag_index import ALL_TIMES, BagIndex, TimeRange, open_file_indexes
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.messages import FRAME_TYPE, get_message_type
from octattention_ros.bags.records import Corruption, Message
from octattention_ros.bags.sweep_decoding import (
    RecordedSweep,
    SeekingDecoder,
    SweepDecoder,
    has_keyframe,
    is_needed_for_decoding,
)
from octattention_ros.bags.topic_selection import SweepStreams, TopicNames
from octattention_ros.codec.container import UnknownModel
from octattention_ros.settings import DecoderSettings


def clouds(
    path: str | os.PathLike,
    topics: TopicNames = None,
    start: float | None = None,
    end: float | None = None,
    **settings: Any,
) -> Iterator[RecordedSweep]:
    """Yield the clouds on `topics` (default: all) of the bag at `path`, in recording order.

    `start` (inclusive) and `end` (exclusive) are seconds from the bag's first message. `settings`
    are fields of `DecoderSettings`. Corrupt content is skipped with a warning.
    """
    bag, time_range = BagReader(Path(path)), TimeRange(start, end)
    for item in iterate_sweeps(bag, topics, time_range, DecoderSettings.from_mapping(settings)):
        if isinstance(item, Corruption):
            warnings.warn(f"{path}: {item.description}", stacklevel=2)
        else:
            yield item


def iterate_sweeps(
    bag: BagReader, topics: TopicNames, time_range: TimeRange, settings: DecoderSettings
) -> Iterator[RecordedSweep | Corruption]:
    """Like `clouds`, but yield a `Corruption` in place of each warning."""
    if time_range.validate() == TimeRange():  # a scan recovers more from a corrupt file
        return _scan_sweeps(bag, topics, None, settings)
    if any(file_indexes := open_file_indexes(bag)):
        index = BagIndex(bag, is_needed_for_decoding, file_indexes)
        return _seek_sweeps(bag, index, topics, time_range, settings)
    return _scan_sweeps(bag, topics, time_range, settings)


def _seek_sweeps(
    bag: BagReader,
    index: BagIndex,
    topics: TopicNames,
    time_range: TimeRange,
    settings: DecoderSettings,
) -> Iterator[RecordedSweep | Corruption]:
    streams = SweepStreams(bag, index.topics, topics)
    decoder = SeekingDecoder(index, streams, settings)
    log_times = time_range.to_log_times(index.start_time)
    for entry in index.iterate_entries(streams.is_selected, log_times):
        if isinstance(entry, Corruption):
            yield entry
        else:
            name = streams.get_name(index.get_topic(entry))
            yield _capture_error(partial(decoder.decode_entry, entry), name)


def _scan_sweeps(
    bag: BagReader, topics: TopicNames, time_range: TimeRange | None, settings: DecoderSettings
) -> Iterator[RecordedSweep | Corruption]:
    """Read all records. Of the frames outside `time_range`, decode only the references."""
    streams, log_times = SweepStreams(bag, bag.read_topics(), topics), ALL_TIMES
    if time_range:
        times = (record.log_time for record in bag.read_records() if isinstance(record, Message))
        log_times = time_range.to_log_times(min(times, default=0))
    decoder = SweepDecoder(streams, settings, bag.read_records)
    skipped_frames = defaultdict[str, list[Message]](list)  # since each topic's last keyframe
    for record in bag.read_records():
        if isinstance(record, Corruption):
            yield record
        if not (isinstance(record, Message) and streams.is_selected(record.topic)):
            continue
        name, is_frame = record.topic.name, get_message_type(record.topic) == FRAME_TYPE
        if name in skipped_frames and has_keyframe(record):
            del skipped_frames[name]
        if record.log_time in log_times:
            decoder.restore_reference(skipped_frames.pop(name, ()))
            yield _capture_error(
                partial(decoder.decode_message, record), streams.get_name(record.topic)
            )
        elif is_frame:
            skipped_frames[name].append(record)


def _capture_error(
    decode: Callable[[], RecordedSweep], stream_name: str
) -> RecordedSweep | Corruption:
    try:
        return decode()
    except UnknownModel:  # not corruption: every frame of that model would be skipped
        raise
    except ValueError as error:
        return Corruption(f"a message on {stream_name} is skipped: {error}")
