"""The decoder: the steps from a frame to a cloud, and the state between frames."""

from typing import Any

import numpy as np

from octattention_ros.backends.selection import LoadedModel
from octattention_ros.cloud import Cloud
from octattention_ros.codec.container import (
    MissingReference,
    SectionType,
    UnknownModel,
    translate_decode_errors,
)
from octattention_ros.codec.entropy_models import create_entropy_model
from octattention_ros.codec.frame_decoding import decode_frame, parse_frame, validate_format_version
from octattention_ros.codec.header import FrameHeader, ReferenceHeader
from octattention_ros.codec.model_loading import load_model
from octattention_ros.codec.partial_decoding import decode_partial_frame
from octattention_ros.codec.partition import (
    DecodingContext,
    InterReference,
    ReferenceFrame,
    compute_frame_hash,
)
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.codec.tiles import decode_tiled_frame
from octattention_ros.models.weights import ModelWeights, get_shipped_name, load_weights
from octattention_ros.settings import DecoderSettings

_MAX_EXTRA_MODEL_COUNT = 8


class Decoder:
    """Decodes a stream of frames. `settings` are the fields of `DecoderSettings`."""

    def __init__(self, **settings: Any) -> None:
        self.settings = DecoderSettings.from_mapping(settings)
        self.model = load_model(load_weights(self.settings.model), self.settings.device)
        self._extra_models: dict[bytes, LoadedModel] = {}  # by model ID, oldest first
        self._reference_frame: ReferenceFrame | None = None

    def decode(self, data: bytes, partial: bool = False) -> np.ndarray:
        """Decode the frame `data` to an array with the type and shape that was encoded.

        With `partial`, a truncated or corrupt frame gives the coarse, unordered x, y and z of its
        valid prefix. `info(data)` reports whether that is the case, and the error bound.
        """
        return self.decode_cloud(data, partial).to_array()

    def decode_cloud(self, data: bytes, partial: bool = False) -> Cloud:
        """Like `decode`, but include the layout and metadata that a PointCloud2 or a file needs."""
        with translate_decode_errors(), ThreadPool(self.settings.threads) as thread_pool:
            frame = parse_frame(data, allow_prefix=partial)
            reference = self._resolve_reference(frame.reference_header)
            entropy_model = create_entropy_model(self._select_model(frame.header))
            validate_format_version(frame.header, entropy_model)
            if frame.payloads.get_all(SectionType.TILE):
                return decode_tiled_frame(frame, entropy_model, self.settings.threads)
            context = DecodingContext(frame.payloads, frame.header, thread_pool)
            if not frame.is_complete:
                return decode_partial_frame(context, entropy_model, reference)
            cloud, partitions = decode_frame(context, entropy_model, reference)
        self._reference_frame = ReferenceFrame(compute_frame_hash(data), partitions)
        return cloud

    def add_model(self, weights: ModelWeights) -> None:
        """Enable decoding of the frames of `weights`. Only the last 8 added models are kept."""
        if weights.id != self.model.id and weights.id not in self._extra_models:
            recent_models = list(self._extra_models.items())[1 - _MAX_EXTRA_MODEL_COUNT :]
            new_model = load_model(weights, self.settings.device)
            self._extra_models = dict([*recent_models, (weights.id, new_model)])

    def _resolve_reference(self, header: ReferenceHeader | None) -> InterReference | None:
        """Return the reference that `header` identifies, or None for a keyframe."""
        if header is None:
            return None
        if not self._reference_frame or self._reference_frame.frame_hash != header.frame_hash:
            raise MissingReference(
                f"the frame requires reference frame {header.frame_hash.hex()}, which is not the"
                " last decoded frame; decode the frames in order from a keyframe, with one decoder"
            )
        return InterReference(self._reference_frame, header.pose)

    def _select_model(self, header: FrameHeader) -> LoadedModel:
        """Return the model that `header` identifies, and load it if it is a shipped model."""
        if (model_id := header.model_id) == self.model.id or not header.needs_model:
            return self.model
        if model_id not in self._extra_models:
            if (name := get_shipped_name(model_id)) is None:
                raise UnknownModel(
                    f"the frame needs the model {model_id.hex()}, which is neither shipped nor"
                    f" {str(self.settings.model)!r}; give its weights file as `model`"
                )
            self.add_model(load_weights(name))
        return self._extra_models[model_id]
