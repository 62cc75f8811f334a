"""The encoder: the steps from a cloud to a frame, and the state between frames."""

import copy
import functools
import importlib.util
from dataclasses import replace
from typing import Any

import numpy as np

from octattention_ros.backends.selection import LoadedModel
from octattention_ros.cloud import Cloud
from octattention_ros.codec.container import serialise_container
from octattention_ros.codec.encoder.frame_encoding import EncodedFrame, EncodingContext
from octattention_ros.codec.encoder.geometry_mode_decision import DeferredReference
from octattention_ros.codec.encoder.gop_control import GopController
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.rate_control import encode_within_budget, initialise_rate_model
from octattention_ros.codec.encoder.state_cache import SensorState, StateCache
from octattention_ros.codec.encoder.tile_encoding import (
    TileEncoder,
    count_tiles,
    encode_tiled_frame,
)
from octattention_ros.codec.entropy_models import create_entropy_model
from octattention_ros.codec.model_loading import load_model
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.codec.size_limits import pad_frame
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.weights import load_weights
from octattention_ros.settings import EncoderSettings
from octattention_ros.stage_timers import time_stage


class Encoder:
    """Encodes the sweeps of one sensor. `settings` are the fields of `EncoderSettings`."""

    is_live = False  # if True, global registration runs in the background and delays no sweep
    _allows_sensors = True

    def __init__(self, **settings: Any) -> None:
        self.settings = EncoderSettings.from_mapping(settings)
        self.model = load_model(load_weights(self.settings.model), self.settings.device)
        self._validate_settings()
        self._gop_controller, self._state_cache = GopController(self.settings), StateCache()

    def __copy__(self) -> "Encoder":
        """Return an encoder for another sensor, which shares the model but no stream state."""
        return self._create_encoder(self.settings, StateCache())

    def encode(self, points: np.ndarray | Cloud, max_bytes: int | None = None) -> bytes:
        """Encode the next sweep. `max_bytes` limits this frame, in addition to the setting."""
        cloud = points if isinstance(points, Cloud) else Cloud.from_array(points)
        byte_budget = self._compute_byte_budget(max_bytes)
        entropy_model = create_entropy_model(self.model, self.settings.window_step)
        allows_tiles = not (byte_budget or self.settings.progressive)
        if allows_tiles and entropy_model.format_version > 1 and count_tiles(cloud.points) > 1:
            self.end_run()
            return encode_tiled_frame(cloud, self.settings, copy.copy(self)._fork_tile_encoder)
        with time_stage("view"):
            sweep = SourceSweep.preprocess(cloud, self.settings)
        state = self._start_frame(sweep)
        with ThreadPool(self.settings.threads) as thread_pool:
            context = EncodingContext(entropy_model, thread_pool, self._allows_sensors)
            get_reference = self._start_motion_estimation(sweep, thread_pool)
            frame = self._encode_sweep(sweep, state, get_reference, byte_budget, context)
            frame = self._gop_controller.select_frame_type(frame, context)
        sections = pad_frame(frame.header, frame.sections, byte_budget)
        data = serialise_container(sections, entropy_model.format_version)
        self._gop_controller.commit_frame(frame, data)
        return data

    def end_run(self) -> None:
        """End the GOP, so that the next frame is a keyframe. Call it if a decoder lost a frame."""
        self._gop_controller.end_gop()

    def set_model(self, model: LoadedModel) -> None:
        """Use `model`, from another encoder with these settings. A change of model ends the GOP.

        The cached sensor calibrations are kept.
        """
        if model.id != self.model.id:
            self.model = model
            self._state_cache.discard_costs()
            self.end_run()

    def _validate_settings(self) -> None:
        """Raise ValueError if the model or the installation cannot meet the settings."""
        settings, entropy_model = self.settings, create_entropy_model(self.model)
        coders, format_version = entropy_model.geometry_coders, entropy_model.format_version
        model_name = str(settings.model)
        if settings.lattice == "beam" and RangeImagePartition not in coders:
            raise ValueError(
                f"lattice must be 'auto' or 'cartesian' for the model {model_name!r}, which codes"
                " octrees only, got 'beam'"
            )
        if settings.lattice == "beam" and settings.progressive and format_version == 1:
            raise ValueError(
                f"lattice must be 'auto' or 'cartesian' with progressive=true for the model"
                f" {model_name!r}, whose range images have no coarse layer, got 'beam'"
            )
        supports_inter_coding = all(coder.supports_inter_coding for coder in coders.values())
        if settings.keyframe_interval > 1 and not supports_inter_coding:
            raise ValueError(
                f"keyframe_interval must be 1 for the model {model_name!r}, which lacks inter"
                f" networks, got {settings.keyframe_interval}"
            )
        if settings.global_registration and not importlib.util.find_spec("torch"):
            raise ValueError("global_registration=true requires torch; run pip install torch")

    def _create_encoder(self, settings: EncoderSettings, state_cache: StateCache) -> "Encoder":
        """Return an encoder that shares the model, and starts with a keyframe."""
        encoder = object.__new__(type(self))
        encoder.settings, encoder.model = settings, self.model
        encoder._gop_controller, encoder._state_cache = GopController(settings), state_cache
        return encoder

    def _fork_tile_encoder(self, settings: EncoderSettings, allows_sensors: bool) -> TileEncoder:
        encoder = self._create_encoder(settings, copy.deepcopy(self._state_cache))
        encoder._allows_sensors = allows_sensors
        return TileEncoder(encoder.encode, encoder._fork_tile_encoder)

    def _compute_byte_budget(self, max_bytes: int | None) -> int:
        """Return the smaller nonzero value of `max_bytes` and `settings.max_bytes`, or else 0."""
        validated_max_bytes = max_bytes and replace(self.settings, max_bytes=max_bytes).max_bytes
        return min(filter(None, (validated_max_bytes, self.settings.max_bytes)), default=0)

    def _start_frame(self, sweep: SourceSweep) -> SensorState:
        """Return the cached decisions that apply to `sweep`, and advance the frame counters."""
        state, is_similar = self._state_cache.select_state(sweep)
        state.mode_selector.start_frame()
        self._gop_controller.start_frame(sweep.valid_count, is_similar)
        return state

    def _start_motion_estimation(
        self, sweep: SourceSweep, thread_pool: ThreadPool
    ) -> DeferredReference:
        """Select the reference and estimate its pose on another thread, during the sensor fit."""
        if self.settings.keyframe_interval == 1:
            return lambda: None
        task = thread_pool.submit(self._gop_controller.select_reference, sweep, self.is_live)
        return functools.cache(task)

    def _encode_sweep(
        self,
        sweep: SourceSweep,
        state: SensorState,
        get_reference: DeferredReference,
        byte_budget: int,
        context: EncodingContext,
    ) -> EncodedFrame:
        """Encode `sweep` in the selected geometry mode, under rate control if `byte_budget` > 0."""
        if not byte_budget:
            return state.mode_selector.encode_sweep(sweep, get_reference, context)

        def encode_pass(max_error: float, point_fraction: float) -> EncodedFrame:
            pass_sweep = sweep._replace(settings=replace(self.settings, max_error=max_error))
            pass_sweep = pass_sweep.keep_nearest_points(point_fraction)
            return state.mode_selector.encode_sweep(pass_sweep, get_reference, context)

        is_inter, rate_models = not self._gop_controller.is_keyframe_due, state.rate_models
        rate_model = (
            rate_models.get(is_inter)
            or rate_models.get(not is_inter)
            or initialise_rate_model(sweep, byte_budget)
        )
        frame, rate_models[is_inter] = encode_within_budget(
            encode_pass, self.settings, byte_budget, rate_model
        )
        return frame
