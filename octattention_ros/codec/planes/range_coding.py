"""Entropy-codes the ranges of a range image as a plane."""

from typing import NamedTuple

import numpy as np

from octattention_ros.backends.interface import PlaneNetwork
from octattention_ros.codec.planes.layout import lay_out_range_image
from octattention_ros.codec.planes.slice_coding import decode_slice, encode_slice
from octattention_ros.codec.range_image.image import RangeImage
from octattention_ros.codec.range_image.inter_prediction import (
    COLOCATED,
    MOTION_COMPENSATED,
    SECOND_CANDIDATE,
    TEMPORAL_MEAN,
)
from octattention_ros.codec.syntax import LevelStreams
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.plane_slice import PlaneSlice

_PREDICTION_LAYERS = MOTION_COMPENSATED, TEMPORAL_MEAN, COLOCATED, SECOND_CANDIDATE


def bind_range_planes(range_image: RangeImage, prediction: np.ndarray | None) -> list[PlaneSlice]:
    """Return the slices. `prediction` is from `compute_inter_prediction`; None for a keyframe."""
    layers = [] if prediction is None else [prediction[layer] for layer in _PREDICTION_LAYERS]
    return lay_out_range_image(range_image).bind_planes([range_image.ranges, *layers])


class PlaneRangeImageCoder(NamedTuple):
    """The `RangeImageCoder` of format 2. Each level holds its part of each slice's stream."""

    intra_network: PlaneNetwork
    inter_network: PlaneNetwork

    @property
    def supports_inter_coding(self) -> bool:
        return True

    def encode(
        self, range_image: RangeImage, prediction: np.ndarray | None, thread_pool: ThreadPool
    ) -> LevelStreams:
        network = self.intra_network if prediction is None else self.inter_network
        slices = bind_range_planes(range_image, prediction)
        streams = thread_pool.map(lambda plane_slice: encode_slice(network, plane_slice), slices)
        return list(map(list, zip(*streams, strict=True)))

    def decode(
        self,
        range_image: RangeImage,
        prediction: np.ndarray | None,
        levels: LevelStreams,
        thread_pool: ThreadPool,
    ) -> None:
        network = self.intra_network if prediction is None else self.inter_network
        slices = bind_range_planes(range_image, prediction)
        for parts in levels:
            if len(parts) != len(slices):
                raise ValueError(f"a level must have {len(slices)} streams, got {len(parts)}")

        def decode_stream(index: int) -> None:
            stream = b"".join(parts[index] for parts in levels)
            decode_slice(network, slices[index], stream, len(levels))

        thread_pool.map(decode_stream, range(len(slices)))
