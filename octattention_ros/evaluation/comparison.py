"""Compares this codec with the baselines on one cloud: size, measured error and time."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from octattention_ros import codec
from octattention_ros.cloud import Cloud, extract_valid_xyz
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.verification import verify_frame
from octattention_ros.evaluation.baselines import (
    ALL_FIELDS,
    ORDERED_GEOMETRY,
    UNORDERED_FIELDS,
    UNORDERED_GEOMETRY,
    BaselineCodec,
    CodecKey,
    list_baselines,
)
from octattention_ros.evaluation.timing import (
    create_matching_decoder,
    create_steady_encoder,
    measure_median_ms,
)
from octattention_ros.settings import AXES, EncoderSettings

CODEC_NAME = "octattention"


class CodecMeasurement(NamedTuple):
    """The result of one codec on one cloud."""

    size: int  # bytes
    error: float  # the largest distance from an input point to its nearest decoded point, in metres
    encode_ms: float
    decode_ms: float


def _get_scope(settings: EncoderSettings) -> str:
    """Return the label of what an encoder with `settings` preserves."""
    if settings.kept_fields and len(settings.kept_fields) == len(AXES):
        return ORDERED_GEOMETRY if settings.keep_order else UNORDERED_GEOMETRY
    return ALL_FIELDS if settings.keep_order else UNORDERED_FIELDS


def _encode_and_verify(
    cloud: Cloud, encoder: codec.Encoder, timed_encoder: codec.Encoder
) -> tuple[BaselineCodec, bytes]:
    """Return `timed_encoder` bound to `cloud`, and the verified frame of `cloud` from `encoder`."""
    decoder, data = create_matching_decoder(encoder), encoder.encode(cloud)
    verify_frame(cloud, data, decoder.decode(data), encoder.settings)
    bound_codec = BaselineCodec(
        partial(timed_encoder.encode, cloud), decoder.decode, extract_valid_xyz
    )
    return bound_codec, data


def compare_codecs(
    cloud: Cloud,
    settings: Mapping[str, Any],
    repetition_count: int,
    stream_encoders: dict[str, codec.Encoder] | None = None,
) -> dict[CodecKey, CodecMeasurement]:
    """Measure every codec on `cloud`. Times are medians of `repetition_count`; 0 skips timing.

    This codec is measured with `settings`, and on x, y, z alone with and without point order.
    To measure a stream, pass the same initially empty `stream_encoders` with each of its clouds.
    """
    max_error = EncoderSettings(**settings).max_error
    geometry_settings = {**settings, "fields": AXES, "field_tolerance": None}
    variants = [
        settings,
        *(geometry_settings | {"keep_order": keep_order} for keep_order in (True, False)),
    ]
    settings_by_scope = {_get_scope(EncoderSettings(**variant)): variant for variant in variants}
    encoders, encodings = {} if stream_encoders is None else stream_encoders, {}
    for scope, variant in settings_by_scope.items():
        if scope not in encoders:
            encoders[scope] = codec.Encoder(**variant)
        # Timing repeats the cloud, which must not change the state of the stream's encoder.
        timed_encoder = (
            create_steady_encoder(cloud, variant) if repetition_count else encoders[scope]
        )
        encodings[CodecKey(CODEC_NAME, scope)] = _encode_and_verify(
            cloud, encoders[scope], timed_encoder
        )
    ordered_settings = EncoderSettings(**{**settings, "keep_order": True})
    preprocessed_cloud = SourceSweep.preprocess(cloud, ordered_settings).cloud
    for key, create_codec in list_baselines(max_error).items():
        baseline = create_codec(preprocessed_cloud, max_error)
        encodings[key] = baseline, baseline.encode()

    input_xyz, measurements = extract_valid_xyz(preprocessed_cloud.points), {}
    for key, ((encode, decode, extract_xyz), data) in encodings.items():
        error = float(np.max(KDTree(extract_xyz(decode(data))).query(input_xyz)[0]))
        encode_ms = measure_median_ms(encode, repetition_count)
        decode_ms = measure_median_ms(partial(decode, data), repetition_count)
        measurements[key] = CodecMeasurement(len(data), error, encode_ms, decode_ms)
    return measurements
