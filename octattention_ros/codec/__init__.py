"""The public API of the codec. It requires neither ROS nor torch.

`points` is a structured array of shape (n,) or (height, width) with the fields x, y and z, or an
unstructured float array of shape (n, 3+). An invalid setting or cloud raises ValueError, and an
invalid frame raises DecodeError.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from octattention_ros.cloud import Cloud
from octattention_ros.codec.container import DecodeError, MissingReference
from octattention_ros.codec.decoder import Decoder
from octattention_ros.codec.frame_info import FrameInfo, info

__all__ = [
    "DecodeError",
    "Decoder",
    "Encoder",
    "FrameInfo",
    "MissingReference",
    "decode",
    "encode",
    "info",
]

if TYPE_CHECKING:
    from octattention_ros.codec.encoder.pipeline import Encoder
else:

    def __getattr__(name: str) -> Any:
        """Import `Encoder` on first use, so that a process that only decodes loads no encoder."""
        if name != "Encoder":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from octattention_ros.codec.encoder.pipeline import Encoder

        return Encoder


def encode(points: np.ndarray | Cloud, **settings: Any) -> bytes:
    """Encode `points` as one keyframe. `settings` are the fields of `EncoderSettings`."""
    from octattention_ros.codec.encoder.pipeline import Encoder

    return Encoder(**settings).encode(points)


def decode(data: bytes, partial: bool = False, **settings: Any) -> np.ndarray:
    """Decode the keyframe `data`; see `Decoder.decode`. `settings`: model, device, threads."""
    return Decoder(**settings).decode(data, partial)
