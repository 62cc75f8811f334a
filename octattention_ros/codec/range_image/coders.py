"""The interface of an entropy coder for a complete range image."""

from typing import Protocol

from octattention_ros.codec.range_image.image import RangeImage
from octattention_ros.codec.range_image.inter_prediction import RangeInterPrediction
from octattention_ros.codec.syntax import LevelStreams
from octattention_ros.codec.thread_pool import ThreadPool


class RangeImageCoder(Protocol):
    """`prediction` holds the layers of `compute_inter_prediction`, or is None in a keyframe."""

    @property
    def supports_inter_coding(self) -> bool: ...

    def encode(
        self, range_image: RangeImage, prediction: RangeInterPrediction, thread_pool: ThreadPool
    ) -> LevelStreams:
        """Return the streams that code the ranges of `range_image`."""

    def decode(
        self,
        range_image: RangeImage,
        prediction: RangeInterPrediction,
        levels: LevelStreams,
        thread_pool: ThreadPool,
    ) -> None:
        """Write the ranges of `levels`, which may lack the finest, to the empty `range_image`."""
