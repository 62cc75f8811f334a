"""Loads the numba kernels, so that no sweep waits for them, and compiles them after an install."""

import itertools
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from octattention_ros import codec
from octattention_ros.cloud import gather_coordinates
from octattention_ros.codec.attributes.linear_coding import (
    encode_linear,
    list_taps,
    prepare_linear_decoding,
)
from octattention_ros.codec.companding import invert_companding
from octattention_ros.codec.frame_info import is_keyframe
from octattention_ros.codec.kernel_warmup.on_demand import compile_on_demand
from octattention_ros.codec.kernel_warmup.processes import WarmupTask, compile_in_processes
from octattention_ros.codec.kernel_warmup.streams import (
    NETWORK_STREAM_NAMES,
    OCTREE_STREAM_NAME,
    SPINNING_STREAM_NAME,
    create_merged_xyz,
    create_warmup_streams,
    create_warmup_sweep,
    encode_warmup_stream,
    encode_warmup_streams,
)
from octattention_ros.codec.octree.node_sets import create_child_level, create_root_level
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.point_masks import find_unassigned_points
from octattention_ros.codec.range_image.cell_states import decode_cell_states
from octattention_ros.codec.sample_streams import SAMPLE_MODEL_NAMES, read_sample_frames
from octattention_ros.jit.cache import on_first_cache_miss
from octattention_ros.models.octree_network import OCTREE_ARCHITECTURES
from octattention_ros.models.weights import load_weights

__all__ = [
    "DEFAULT_MODEL_NAMES",
    "compile_encoder_on_demand",
    "compile_on_demand",
    "create_warmup_sweep",
    "encode_warmup_streams",
    "list_compilation_tasks",
    "warm_up_decoder_kernels",
    "warm_up_kernels",
]

Model = str | os.PathLike
DEFAULT_MODEL_NAMES = ("fast", "realtime")
_GOP_LENGTH = 3


def warm_up_kernels(
    include_inter: bool = True, models: Iterable[Model] = DEFAULT_MODEL_NAMES
) -> None:
    """Load the encoding and decoding kernels of `models`; of inter frames if `include_inter`."""
    models = list(models)
    with on_first_cache_miss(
        lambda: compile_in_processes(list_compilation_tasks(models, include_inter))
    ):
        _warm_up_sensor_fit()
        _warm_up_rare_paths()
        for name, model in _list_streams(models):
            _round_trip_stream(model, name, include_inter)


def warm_up_decoder_kernels(models: Iterable[Model] = DEFAULT_MODEL_NAMES) -> None:
    """Load the decoding kernels of the shipped `models`, with sample frames and no encoder."""
    tasks = [*_list_sample_tasks(list(models), include_inter=True), _warm_up_rare_paths]
    with on_first_cache_miss(partial(compile_in_processes, tasks)):
        for task in tasks:
            task()


def compile_encoder_on_demand(model: Model) -> AbstractContextManager[None]:
    """Like `compile_on_demand`. Entropy coders compile in the background, during the sensor fit."""
    if model not in SAMPLE_MODEL_NAMES:
        return compile_on_demand()
    return compile_on_demand(partial(_decode_spinning_keyframe, str(model)))


def list_compilation_tasks(models: Sequence[Model], include_inter: bool = True) -> list[WarmupTask]:
    """Return the tasks of `warm_up_kernels`, so that those that run at once share few kernels.

    The streams of a sensor wait for the kernels of its fit, so they are last.
    """
    stream_tasks = [
        partial(_round_trip_stream, model, name, include_inter)
        for name, model in _list_streams(models)
    ]
    return [
        _warm_up_sensor_fit,
        *stream_tasks[: len(models)],
        *_list_sample_tasks(models, include_inter),
        *stream_tasks[len(models) :],
        _warm_up_rare_paths,
    ]


def _list_streams(models: Sequence[Model]) -> list[tuple[str, Model]]:
    """Return the name and the model of each stream to code. Each model's octree stream is first."""
    family_models = {load_weights(model).family: model for model in models}.values()
    other_names = [name for name in create_warmup_streams() if name not in NETWORK_STREAM_NAMES]
    return [
        *itertools.product(NETWORK_STREAM_NAMES, models),
        *itertools.product(other_names, family_models),
    ]


def _list_sample_tasks(models: Sequence[Model], include_inter: bool) -> list[WarmupTask]:
    """Return a task for each model's octree samples, and one for its other samples."""
    return [
        partial(_decode_samples, name, is_octree, include_inter)
        for is_octree in (True, False)
        for name in SAMPLE_MODEL_NAMES
        if name in models
    ]


def _decode_samples(model_name: str, is_octree: bool, include_inter: bool) -> None:
    decoder = codec.Decoder(model=model_name, device="cpu", threads=1)
    octree_frames = read_sample_frames(f"{model_name}.{OCTREE_STREAM_NAME}")
    for data in read_sample_frames(model_name):
        if (data in octree_frames) == is_octree and (include_inter or is_keyframe(data)):
            decoder.decode(data)


def _decode_spinning_keyframe(model_name: str) -> None:
    keyframe = read_sample_frames(f"{model_name}.{SPINNING_STREAM_NAME}")[0]
    codec.decode(keyframe, model=model_name, device="cpu", threads=1)


def _round_trip_stream(model: Model, name: str, include_inter: bool) -> None:
    decoder = codec.Decoder(model=model, device="cpu", threads=1)
    for data in encode_warmup_stream(model, name, _GOP_LENGTH if include_inter else 1):
        decoder.decode(data)


def _warm_up_sensor_fit() -> None:
    # Imported here, so that a decoder's warm-up loads no encoder module.
    from octattention_ros.sensors.merged.segmentation import find_sensor_spans
    from octattention_ros.sensors.spinning.ring_major import resolve_column_conflicts
    from octattention_ros.sensors.spinning.tracking_warmup import warm_up_tracking_kernels

    warm_up_tracking_kernels(create_warmup_sweep())
    resolve_column_conflicts(np.zeros(2, np.int32), np.zeros(2, np.int32), np.zeros(2), 2)
    merged_xyz = create_merged_xyz()
    find_sensor_spans(merged_xyz, np.ones(merged_xyz.shape[1], bool))


def _warm_up_rare_paths() -> None:
    """Call the kernels that Python calls only for clouds that are unlike the small streams."""
    plane = np.zeros((1, 1), np.int32)
    weights = np.zeros((4, len(list_taps(0)) - 1), np.int64)
    stream = encode_linear([plane], weights, np.zeros(0, np.int64))
    prepare_linear_decoding(stream, [plane], 0).slice_tasks[0]()
    decode_cell_states(b"", plane)
    invert_companding(np.ones(1), 1.0)
    gather_coordinates(np.zeros((3, 1)), np.zeros(1, np.int64))
    find_unassigned_points(np.zeros(1, np.int32), 2)
    parameters = OctreeParameters(1.0, (0, 0, 0), 2)
    root = create_root_level(parameters, OCTREE_ARCHITECTURES[0], ())
    for architecture in OCTREE_ARCHITECTURES:
        references = [root.nodes] * (len(architecture.searches) - 1)
        create_child_level(create_root_level(parameters, architecture, references))
