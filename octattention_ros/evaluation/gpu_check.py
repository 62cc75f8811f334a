"""Checks that a torch device codes exactly as the CPU kernels do, and times both."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from octattention_ros import codec
from octattention_ros.backends.selection import LoadedModel, create_cpu_model, create_torch_model
from octattention_ros.codec.device_measurement import verify_backend
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.evaluation.timing import measure_median_ms
from octattention_ros.models.weights import ModelFamily, load_weights


def _code_stream(
    model: LoadedModel, sweeps: Sequence[np.ndarray], **settings: Any
) -> tuple[list[bytes], codec.Encoder, codec.Decoder]:
    """Return the frames and the verified clouds of `sweeps`, and the two ends."""
    encoder = codec.Encoder(device="cpu", **settings)
    decoder = codec.Decoder(device="cpu", threads=encoder.settings.threads)
    encoder.model = decoder.model = model
    results = []
    for points in sweeps:
        decoded = decoder.decode(data := encoder.encode(points))
        verify_reconstruction(points, decoded, encoder.settings.max_error)
        results += [data, decoded.tobytes()]
    return results, encoder, decoder


def compare_backends(
    model_name: str, sweeps: Sequence[np.ndarray], device: str, thread_count: int
) -> dict[str, object]:
    """Code `sweeps` on the CPU and on the torch `device`, and return a row of keyframe times.

    Raise ValueError if the device fails, or if a frame or a decoded cloud differs.
    """
    weights = load_weights(model_name)
    cpu_model, device_model = create_cpu_model(weights), create_torch_model(weights, device, True)
    verify_backend(cpu_model, create_torch_model(weights, device))
    row: dict[str, object] = {"model": model_name, "points": sweeps[0].size}
    is_paper, results = weights.family == ModelFamily.PAPER, []
    settings = {"threads": thread_count, "max_error": 0.2 if is_paper else 0.02}
    for label, model in {"CPU": cpu_model, "GPU": device_model}.items():
        keyframes, encoder, decoder = _code_stream(model, sweeps[:1], **settings)
        gop = [] if is_paper else _code_stream(model, sweeps, keyframe_interval=8, **settings)[0]
        results.append(keyframes + gop)
        clouds = itertools.cycle(sweeps)
        row[f"{label} encode ms"] = measure_median_ms(lambda: encoder.encode(next(clouds)))  # noqa: B023
        row[f"{label} decode ms"] = measure_median_ms(partial(decoder.decode, keyframes[0]))
    if device_model.state.has_failed:
        raise ValueError(device_model.state.reason)
    if results[0] != results[1]:
        raise ValueError(f"model {model_name!r} gives different bytes on {device!r} and the CPU")
    return row | {"bytes": "identical"}
