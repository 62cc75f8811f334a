"""Lets a command compile only the kernels that its input needs, and shows the progress."""

import contextlib
import gc
import os
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any

from numba.core import event

from octattention_ros.codec.kernel_warmup.processes import (
    COLLECTION_THRESHOLD,
    WarmupTask,
    start_worker,
)
from octattention_ros.jit.cache import on_first_cache_miss

_MESSAGE = "compiling the kernels that this input needs, once for this installation"


class _ProgressListener(event.Listener):
    """Rewrites one line on a terminal. Elsewhere, it prints only the first and the last line."""

    def __init__(self) -> None:
        self._function_count, self._start_time = 0, time.monotonic()

    def on_start(self, _event: Any) -> None:
        """Do nothing: a function counts when it is compiled."""

    def on_end(self, _event: Any) -> None:
        self._function_count += 1
        if sys.stderr.isatty():
            self.print_progress("\r")

    def print_progress(self, end: str = "\n") -> None:
        seconds = time.monotonic() - self._start_time
        text = f"{_MESSAGE}: {self._function_count} functions, {seconds:.0f} s"
        print(text, end=end, file=sys.stderr, flush=True)


@contextlib.contextmanager
def compile_on_demand(background_task: WarmupTask | None = None) -> Iterator[None]:
    """From the first cache miss on, show the progress, and run `background_task` on another core.

    That task should call kernels that the caller needs later. It is stopped at exit.
    """

    def start_compilation() -> None:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(COLLECTION_THRESHOLD)
        listener = _ProgressListener()
        listener.print_progress("\r" if sys.stderr.isatty() else "\n")
        stack.callback(listener.print_progress)
        stack.enter_context(event.install_listener("numba:compile", listener))
        if background_task and len(os.sched_getaffinity(0)) > 1:
            with contextlib.suppress(BrokenPipeError):
                stack.enter_context(start_worker()).stdin.write(pickle.dumps(background_task))

    with contextlib.ExitStack() as stack, on_first_cache_miss(start_compilation):
        yield
