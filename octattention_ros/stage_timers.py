"""Timers for the named stages of encoding and decoding. They are off outside `record_stages`."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal, get_args

# `bench --json` prints these names as keys. In order: preprocessing, sensor fit, quantisation and
# reconstruction, context extraction, inference, range coding, point order, attributes.
Stage = Literal["view", "fit", "tree", "contexts", "network", "coder", "order", "fields"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_DISABLED_TIMER = nullcontext()
_stage_seconds: ContextVar[dict[Stage, float] | None] = ContextVar("stage_seconds", default=None)


def time_stage(stage: Stage) -> AbstractContextManager[None]:
    """Return a context manager that adds its duration to `stage`, or a no-op if not recording."""
    stage_seconds = _stage_seconds.get()
    return _DISABLED_TIMER if stage_seconds is None else _measure_stage(stage, stage_seconds)


@contextmanager
def record_stages() -> Iterator[dict[Stage, float]]:
    """Yield the seconds that the calling thread spends in each stage, without its nested stages."""
    stage_seconds = dict.fromkeys(STAGES, 0.0)
    token = _stage_seconds.set(stage_seconds)
    try:
        yield stage_seconds
    finally:
        _stage_seconds.reset(token)


@contextmanager
def _measure_stage(stage: Stage, stage_seconds: dict[Stage, float]) -> Iterator[None]:
    start_time, initial_total = time.perf_counter(), sum(stage_seconds.values())
    yield
    nested_seconds = sum(stage_seconds.values()) - initial_total
    stage_seconds[stage] += time.perf_counter() - start_time - nested_seconds
