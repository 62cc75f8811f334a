"""The tasks that encode or decode one GOP batch in a worker process."""

import copy
import functools
import threading
from dataclasses import asdict
from typing import NamedTuple

from octattention_ros import codec
from octattention_ros.bags.gop_batching import GopBatch
from octattention_ros.bags.livox_messages import LivoxLayout, get_cloud_layout
from octattention_ros.bags.messages import (
    CLOUD_TYPE,
    FRAME_TYPE,
    OFFLINE_STREAM_ID,
    deserialise_cloud,
    deserialise_message,
    serialise_cloud,
    serialise_message,
)
from octattention_ros.bags.process_pool import call_capturing_error
from octattention_ros.bags.records import Message
from octattention_ros.cloud import Cloud, get_field_names
from octattention_ros.codec.verification import verify_frame
from octattention_ros.models.weights import ModelWeights
from octattention_ros.settings import DecoderSettings, EncoderSettings, find_closest_name
from octattention_ros.topic_settings import omit_missing_fields

_CODEC_CACHE_SIZE = 64
_MIN_TYPO_SIMILARITY = 0.75  # of two field names; "rign" and "ring" have exactly this
MISSING_REFERENCE_MESSAGE = "its reference frame is missing or corrupt"


class TranscodedMessage(NamedTuple):
    data: bytes
    error_bound: float = 0.0  # metres
    measured_error: float = 0.0  # metres; 0 without verification
    is_live: bool = False  # whether an encoder node, rather than `compress`, produced the frame
    message_type: str | LivoxLayout = FRAME_TYPE  # of `data`
    note: str = ""  # for the report, such as a field that the cloud lacks


TranscodeOutcome = TranscodedMessage | ValueError  # after an error, the message is copied unchanged


class CompressionTask(NamedTuple):
    settings_by_topic: dict[str, EncoderSettings]
    verify: bool

    def __call__(self, batch: GopBatch) -> list[TranscodeOutcome]:
        name = batch.messages[0][0].topic.name
        encoder, outcomes = _get_topic_encoder(settings := self.settings_by_topic[name], name), []
        if settings.keyframe_interval > 1:  # the frames must not depend on a worker's state
            encoder = copy.copy(encoder)
        for message, sequence in batch.messages:
            outcomes.append(
                call_capturing_error(self._compress_message, encoder, message, sequence)
            )
            if isinstance(outcomes[-1], ValueError):
                encoder.end_run()
        return outcomes

    def _compress_message(
        self, encoder: codec.Encoder, message: Message, sequence: int
    ) -> TranscodedMessage:
        header, cloud = deserialise_cloud(message)
        settings, note = _adapt_settings(self.settings_by_topic[message.topic.name], cloud)
        encoder.settings = settings
        frame, measured_error = encoder.encode(cloud), 0.0
        stream_fields = {"stream_id": OFFLINE_STREAM_ID, "sequence": sequence % (1 << 32)}
        data = serialise_message(
            message.topic.encoding, FRAME_TYPE, header=header, frame=frame, **stream_fields
        )
        if self.verify:
            decoder_settings = DecoderSettings(settings.model, settings.device, 1)
            decoder = _get_thread_decoder(threading.get_ident(), decoder_settings)
            measured_error = verify_frame(cloud, frame, decoder.decode(frame), settings)
        return TranscodedMessage(data, codec.info(frame).error_reached, measured_error, note=note)


def _adapt_settings(settings: EncoderSettings, cloud: Cloud) -> tuple[EncoderSettings, str]:
    """Return `settings` without the fields that `cloud` lacks, and a note on those.

    Raise ValueError if one resembles a field that would be dropped, since a typo would lose data.
    """
    field_names = get_field_names(cloud.points.dtype)
    cloud_settings, missing_names = omit_missing_fields(settings, field_names)
    if not (missing_names and cloud.points.size):
        return cloud_settings, ""
    kept_names = cloud_settings.kept_fields or field_names
    dropped_names = {name.lower(): name for name in field_names if name not in kept_names}
    for name in set(missing_names).intersection(settings.kept_fields or ()):
        if similar_name := find_closest_name(name, dropped_names, _MIN_TYPO_SIMILARITY):
            raise ValueError(
                f"fields names {name!r}, but the cloud has {dropped_names[similar_name]!r}; correct"
                " the name, or set this topic's fields in topic_settings"
            )
    dropped_text = f"; {', '.join(dropped_names.values())} dropped" * bool(dropped_names)
    return cloud_settings, f"it has no field {', '.join(missing_names)}{dropped_text}"


class DecompressionTask(NamedTuple):
    settings: DecoderSettings
    weights_files: tuple[bytes, ...]  # the weights files that the bag holds

    def __call__(self, batch: GopBatch) -> list[TranscodeOutcome]:
        decoder = _get_thread_decoder(threading.get_ident(), *self)
        return [
            call_capturing_error(_decompress_message, decoder, message)
            for message, _ in batch.messages
        ]


class SequentialFallbackDecoder:
    """Decodes inter frames that are in no batch, as after a split or a full batching buffer."""

    def __init__(self, task: DecompressionTask) -> None:
        self._get_decoder = functools.cache(lambda _topic: create_decoder(*task))
        self._last_batches: dict[str, GopBatch] = {}

    def record_batch(self, batch: GopBatch) -> None:
        """Remember `batch`, which a worker decoded, as the most recent one of its topic."""
        self._last_batches[batch.messages[0][0].topic.name] = batch

    def decompress_message(self, message: Message) -> TranscodeOutcome:
        """Decode `message`. Its topic's last batch is decoded first, to restore the reference."""
        decoder = self._get_decoder(name := message.topic.name)
        for previous_message, _ in self._last_batches.pop(name, GopBatch()).messages:
            call_capturing_error(_decompress_message, decoder, previous_message)
        return call_capturing_error(_decompress_message, decoder, message)


def _decompress_message(decoder: codec.Decoder, message: Message) -> TranscodedMessage:
    frame_message = deserialise_message(message)
    try:
        cloud = decoder.decode_cloud(frame_message.frame)
    except codec.MissingReference as error:  # omit the frame hash, to count these as one cause
        raise ValueError(MISSING_REFERENCE_MESSAGE) from error
    data = serialise_cloud(message.topic.encoding, frame_message.header, cloud)
    error_bound = codec.info(frame_message.frame).error_reached
    is_live = frame_message.stream_id != OFFLINE_STREAM_ID
    message_type = get_cloud_layout(cloud) or CLOUD_TYPE
    return TranscodedMessage(data, error_bound, is_live=is_live, message_type=message_type)


def create_decoder(
    settings: DecoderSettings, weights_files: tuple[bytes, ...] = ()
) -> codec.Decoder:
    """Return a decoder with `settings` that also knows the models in `weights_files`."""
    decoder = codec.Decoder(**asdict(settings))
    for file_bytes in weights_files:
        decoder.add_model(ModelWeights.from_bytes(file_bytes))
    return decoder


@functools.lru_cache(_CODEC_CACHE_SIZE)
def _get_topic_encoder(settings: EncoderSettings, _topic: str) -> codec.Encoder:
    """Return this process's encoder for `_topic`, which caches the sensor calibration."""
    return codec.Encoder(**asdict(settings))


@functools.lru_cache(_CODEC_CACHE_SIZE)
def _get_thread_decoder(
    _thread_id: int, settings: DecoderSettings, weights_files: tuple[bytes, ...] = ()
) -> codec.Decoder:
    """Return a decoder for each thread, as a Dask worker converts one bag on each."""
    return create_decoder(settings, weights_files)
