"""Decodes a bag's cloud and frame messages to sweeps, in sequence or after a seek."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from octattention_ros import codec
from octattention_ros.bags.bag_index import BagIndex
from octattention_ros.bags.file_index import IndexEntry
from octattention_ros.bags.gop_transcoding import MISSING_REFERENCE_MESSAGE, create_decoder
from octattention_ros.bags.messages import (
    FRAME_TYPE,
    WEIGHTS_TYPE,
    deserialise_cloud,
    deserialise_message,
    get_message_type,
)
from octattention_ros.bags.records import Message, Record, Topic
from octattention_ros.bags.topic_selection import SweepStreams, is_sweep_topic
from octattention_ros.cloud import Cloud
from octattention_ros.codec.container import MissingReference, UnknownModel
from octattention_ros.codec.frame_info import is_keyframe
from octattention_ros.models.weights import ModelWeights
from octattention_ros.settings import DecoderSettings


class RecordedSweep(NamedTuple):
    topic: str  # the name of its stream in `SweepStreams`
    log_time: int  # nanoseconds
    stamp: int  # of the message header, in nanoseconds
    frame_id: str
    points: np.ndarray  # structured, (height, width)


def is_weights_topic(topic: Topic) -> bool:
    return get_message_type(topic) == WEIGHTS_TYPE


def is_needed_for_decoding(topic: Topic) -> bool:
    return is_sweep_topic(topic) or is_weights_topic(topic)


def iterate_weights(records: Iterable[Record]) -> Iterator[ModelWeights]:
    """Yield the valid weights in `records`. Decoding a frame reports those that are missing."""
    for record in records:
        if isinstance(record, Message) and is_weights_topic(record.topic):
            with suppress(ValueError):
                yield ModelWeights.from_bytes(bytes(deserialise_message(record).safetensors))


def has_keyframe(message: Message) -> bool:
    """Return whether the frame `message` is valid and has no reference."""
    try:
        return is_keyframe(deserialise_message(message).frame)
    except ValueError:
        return False


class SweepDecoder:
    """Has one decoder for each topic.

    `read_weights_records` is called when a frame needs custom weights, which a recorder may have
    stored after that frame.
    """

    def __init__(
        self,
        streams: SweepStreams,
        settings: DecoderSettings,
        read_weights_records: Callable[[], Iterable[Record]],
    ) -> None:
        self._streams = streams
        self._get_decoder = functools.cache(lambda _topic_name: create_decoder(settings))
        self._read_weights_records = read_weights_records

    def decode_message(self, message: Message) -> RecordedSweep:
        """Raise ValueError if `message` is corrupt, or MissingReference or UnknownModel."""
        if get_message_type(message.topic) == FRAME_TYPE:
            frame_message = deserialise_message(message)
            header = frame_message.header
            cloud = self._decode_frame(self._get_decoder(message.topic.name), frame_message.frame)
        else:
            header, cloud = deserialise_cloud(message)
        name = self._streams.get_name(message.topic)
        stamp = header.stamp.sec * 10**9 + header.stamp.nanosec
        return RecordedSweep(name, message.log_time, stamp, header.frame_id, cloud.points)

    def restore_reference(self, messages: Iterable[Message]) -> None:
        """Decode the frame `messages` that precede a requested frame, and discard the clouds."""
        for message in messages:
            try:
                self.decode_message(message)
            except UnknownModel:
                raise
            except ValueError:
                continue  # the requested frame reports its missing reference

    def _decode_frame(self, decoder: codec.Decoder, frame: bytes) -> Cloud:
        try:
            return decoder.decode_cloud(frame)
        except MissingReference as error:  # omit the advice for callers of the codec
            raise MissingReference(MISSING_REFERENCE_MESSAGE) from error
        except UnknownModel:
            model_id = codec.info(frame).layout.model_id
            for weights in iterate_weights(self._read_weights_records()):
                if weights.id == model_id:
                    decoder.add_model(weights)
                    return decoder.decode_cloud(frame)
            raise


class SeekingDecoder:
    """Decodes any entry of `index`, from its keyframe or from the last entry of its GOP decoded."""

    def __init__(self, index: BagIndex, streams: SweepStreams, settings: DecoderSettings) -> None:
        self._index = index
        self._decoder = SweepDecoder(
            streams, settings, lambda: index.iterate_messages(is_weights_topic)
        )
        self._last_entries: dict[str, IndexEntry] = {}  # by topic name

    def decode_entry(self, entry: IndexEntry) -> RecordedSweep:
        """Raise as `SweepDecoder.decode_message` does."""
        message = self._index.read_message(entry)
        last_entry = self._last_entries.get(message.topic.name)
        self._last_entries[message.topic.name] = entry
        with suppress(MissingReference):
            return self._decoder.decode_message(message)
        self._decoder.restore_reference(read_gop_prefix(self._index, entry, last_entry))
        return self._decoder.decode_message(message)


def read_gop_prefix(
    index: BagIndex, entry: IndexEntry, last_entry: IndexEntry | None = None
) -> list[Message]:
    """Return the readable frames before `entry`, from a keyframe or from after `last_entry`."""
    messages = []
    for previous_entry in index.iterate_previous_entries(entry):
        if previous_entry == last_entry:
            break
        with suppress(ValueError):
            messages.append(index.read_message(previous_entry))
            if has_keyframe(messages[-1]):
                break
    return messages[::-1]
