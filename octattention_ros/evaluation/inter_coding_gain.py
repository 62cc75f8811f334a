"""The bits that inter coding saves and the time that it adds, relative to intra coding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octattention_ros import codec
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.codec.verification import verify_frame
from octattention_ros.evaluation.baselines import create_draco_codec
from octattention_ros.evaluation.timing import (
    create_matching_decoder,
    measure_median_ms,
    time_round_trip,
)

_MIN_TIMED_SWEEPS = 18
# For each scope, the sections that it excludes, by a word of their labels.
_EXCLUDED_WORDS_BY_SCOPE = {"geometry": ("field", "order"), "in order": ("field",), "all": ()}


class _CodecSession:
    """An encoder and a decoder of one stream."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._encoder = codec.Encoder(**settings)
        self._decoder = create_matching_decoder(self._encoder)

    def encode_and_verify(self, cloud: Cloud) -> bytes:
        """Return the stream's next frame, after checking that it decodes to `cloud`."""
        data = self._encoder.encode(cloud)
        verify_frame(cloud, data, self._decoder.decode(data), self._encoder.settings)
        return data

    def measure_round_trip(self, cloud: Cloud, starts_gop: bool) -> tuple[float, float]:
        """Return the milliseconds to encode `cloud` and to decode it."""
        if starts_gop:
            self._encoder.end_run()
        return time_round_trip(lambda: self._encoder.encode(cloud), self._decoder.decode)[2:]


def _count_bits(frames: Sequence[bytes], excluded_words: Sequence[str]) -> int:
    """Return the bits of `frames`, less the sections whose label has one of `excluded_words`."""
    sections = (section for data in frames for section in codec.info(data).sections)
    excluded_bytes = sum(
        size for label, size in sections if set(label.split()) & set(excluded_words)
    )
    return 8 * (sum(map(len, frames)) - excluded_bytes)


def measure_inter_coding_gain(
    clouds: Sequence[Cloud], settings: Mapping[str, Any], keyframe_interval: int
) -> dict[str, Any]:
    """Return a row of the `runs` table, over the `clouds` that are not scheduled keyframes."""
    inter_indices = [index for index in range(len(clouds)) if index % keyframe_interval]
    row: dict[str, Any] = {"sweeps": len(inter_indices)}
    if not inter_indices:
        return row
    sessions = [
        _CodecSession({**settings, "keyframe_interval": interval})
        for interval in (1, keyframe_interval)
    ]
    streams = [list(map(session.encode_and_verify, clouds)) for session in sessions]
    point_count = sum(count_valid_points(clouds[index].points) for index in inter_indices)
    for scope, excluded_words in _EXCLUDED_WORDS_BY_SCOPE.items():
        intra_bits, inter_bits = (
            _count_bits([frames[index] for index in inter_indices], excluded_words)
            for frames in streams
        )
        if scope == "geometry":
            row |= {"alone": intra_bits / point_count, "in a run": inter_bits / point_count}
        row[f"{scope} saved %"] = 100 * (1 - inter_bits / intra_bits)

    # Interleave Draco, intra and inter coding, so that machine load affects them equally.
    encode_draco = create_draco_codec(clouds[1], codec.info(streams[0][1]).layout.max_error).encode
    times_ms, draco_times_ms = [], []
    for _ in range(math.ceil(_MIN_TIMED_SWEEPS / len(inter_indices))):
        draco_times_ms.append(measure_median_ms(encode_draco, 3))
        times_ms.append(
            [
                [session.measure_round_trip(cloud, index == 0) for session in sessions]
                for index, cloud in enumerate(clouds)
            ]
        )
    intra_ms, inter_ms = np.array(times_ms)[:, inter_indices].mean(axis=(0, 1))
    row["Draco ms"] = draco_ms = float(np.median(draco_times_ms))
    for operation, added_ms in zip(
        ("encode", "decode"), (inter_ms - intra_ms).tolist(), strict=True
    ):
        row[f"{operation} units added"] = added_ms / draco_ms
    return row
