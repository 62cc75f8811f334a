"""Runs warm-up tasks in parallel processes, which fill the kernel cache, and shows the progress."""

import contextlib
import os
import pickle
import select
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from octattention_ros.subprocesses import start_module

WarmupTask = Callable[[], None]  # must be picklable
COLLECTION_THRESHOLD = 200_000  # allocations; with the default, a tenth of the time is collection
_MAX_DEFAULT_PROCESS_COUNT = 4  # more would mostly wait for each other's kernels


def compile_in_processes(tasks: Sequence[WarmupTask], process_count: int = 0) -> bool:
    """Start `tasks` in order, and return whether all succeeded. Progress is written to stderr.

    A `process_count` of 0 starts one process for each core, up to 4.
    """
    process_count = process_count or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_PROCESS_COUNT)
    pending_tasks, start_time = list(reversed(tasks)), time.monotonic()
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker()) for _ in range(min(process_count, len(tasks)))
        ]
        idle_workers = list(workers)
        for finished_count in range(len(tasks)):
            _print_progress(finished_count, len(tasks), start_time)
            while idle_workers and pending_tasks:
                with contextlib.suppress(BrokenPipeError):  # its stdout has ended too
                    idle_workers.pop().stdin.write(pickle.dumps(pending_tasks.pop()))
            workers_by_output = {worker.stdout: worker for worker in workers}
            output = select.select(list(workers_by_output), [], [])[0][0]
            if not output.read(1):
                return False
            idle_workers.append(workers_by_output[output])
    _print_progress(len(tasks), len(tasks), start_time)
    return True


def start_worker() -> Any:
    """The worker has its own session, so that Ctrl-C reaches only this process."""
    pipe = subprocess.PIPE
    return start_module(__package__, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)


def _print_progress(finished_count: int, task_count: int, start_time: float) -> None:
    """Rewrite one line on a terminal; add a line elsewhere."""
    print(
        f"compiling the codec's kernels, once for this installation: {finished_count} of"
        f" {task_count} steps, {time.monotonic() - start_time:.0f} s",
        end="\r" if sys.stderr.isatty() and finished_count < task_count else "\n",
        file=sys.stderr,
        flush=True,
    )
