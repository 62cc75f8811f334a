"""Loads a model on a device. A GPU must be exact, and for `auto` also faster than the CPU."""

import contextlib
import importlib.metadata
import json
import logging
import os
import platform
import zlib
from pathlib import Path

from octattention_ros.backends.selection import (
    LoadedModel,
    create_cpu_model,
    create_torch_model,
    diagnose_cuda,
    diagnose_driver,
)
from octattention_ros.codec.device_measurement import (
    DeviceTimes,
    measure_device_times,
    verify_backend,
)
from octattention_ros.models.weights import ModelWeights

_LOG = logging.getLogger(__name__)
_MIN_SPEEDUP = 1.1  # a smaller one is within the noise of the measurement


def load_model(weights: ModelWeights, device: str) -> LoadedModel:
    """Instantiate `weights` on `device`: "cpu", "cuda", or "auto" for the faster of the two.

    If CUDA is unavailable or inexact, "cuda" raises ValueError. `state.reason` explains the choice.
    """
    model = create_cpu_model(weights)
    reason = "device is 'cpu'" if device == "cpu" else diagnose_driver()
    if not reason:
        try:
            model, reason = select_faster_model(model, "cuda", is_forced=device == "cuda")
        except (RuntimeError, ValueError) as error:
            reason = str(error)
            _LOG.warning("CUDA cannot be used: %s", reason)
    if device == "cuda" and model.device != "cuda":
        raise ValueError(f"device 'cuda' cannot be used: {reason}")
    model.state.reason = reason
    _LOG.info("running on %s: %s", model.device, reason)
    return model


def select_faster_model(
    cpu_model: LoadedModel, device: str, is_forced: bool
) -> tuple[LoadedModel, str]:
    """Return `cpu_model` or its counterpart on the torch `device`, and the reason.

    Raise ValueError if the device is inexact. The times are measured once for each machine and
    model, and stored, so that a model that is faster on the CPU need not import torch again.
    """
    path, times = _get_times_path(cpu_model, device), None
    with contextlib.suppress(OSError, ValueError, TypeError):
        times = DeviceTimes(*map(float, json.loads(path.read_bytes())))
    if times and not (is_forced or _is_device_faster(times)):
        return cpu_model, _format_times(times, device)
    if device == "cuda" and (reason := diagnose_cuda()):
        return cpu_model, reason
    device_model = create_torch_model(cpu_model.weights, device, is_hybrid=True)
    verify_backend(cpu_model, create_torch_model(cpu_model.weights, device))
    if not times:
        times = measure_device_times(cpu_model, device_model)
        if device_model.state.has_failed:
            raise ValueError(device_model.state.reason)
        with contextlib.suppress(OSError):  # a read-only home measures at each start
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(times))
    is_selected = is_forced or _is_device_faster(times)
    return device_model if is_selected else cpu_model, _format_times(times, device)


def _is_device_faster(times: DeviceTimes) -> bool:
    return times.device_ms * _MIN_SPEEDUP < times.cpu_ms


def _format_times(times: DeviceTimes, device: str) -> str:
    return f"samples take {times.cpu_ms:.0f} ms on the CPU and {times.device_ms:.0f} ms on {device}"


def _get_times_path(model: LoadedModel, device: str) -> Path:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    machine = platform.uname()[:3], importlib.metadata.version("torch"), device, visible_devices
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    file_name = f"{model.id.hex()}-{zlib.crc32(repr(machine).encode()):08x}.json"
    return cache_directory / "octattention_ros" / "device_times" / file_name
