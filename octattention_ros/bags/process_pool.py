"""Runs tasks in worker processes and yields their results in order, in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from octattention_ros.codec.kernel_warmup import compile_on_demand

T = TypeVar("T")
MAX_PENDING_ITEMS = 50_000  # regardless of their size
_MAX_TASKS_PER_JOB = 3
_MAX_PENDING_BYTES_PER_JOB = 1 << 27
_MAX_CRASH_COUNT = 3  # of the pool, while waiting for one task


@dataclass(slots=True)
class PoolItem(Generic[T]):
    value: T
    size: int  # bytes that the item occupies while it is pending
    argument: Any  # of its task, or None if it has no task


def _initialise_worker() -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent does."""

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def call_capturing_error(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or its exception converted to a ValueError."""
    try:
        return function(*arguments)
    except Exception as error:  # a failure in one message must not abort the conversion
        return ValueError(str(error) if isinstance(error, ValueError) else repr(error))


def _run_worker_task(function: Callable[[Any], Any], argument: Any) -> Any:
    with compile_on_demand():  # the kernel cache's locks let only one worker compile each kernel
        return call_capturing_error(function, argument)


class OrderedProcessPool:
    """A pool of `job_count` processes. With one job, tasks run in the calling thread."""

    def __init__(self, job_count: int) -> None:
        self._job_count = job_count
        self._executor: ProcessPoolExecutor | None = None

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
        self._executor = None

    def map(
        self, function: Callable[[Any], Any], items: Iterable[PoolItem[T]]
    ) -> Iterator[tuple[T, Any]]:
        """Yield each item's value with `function(item.argument)`, in the order of `items`.

        The result is None for an item without a task, and a ValueError for a failed task. If a
        worker crashes, the pool is restarted and all pending tasks are submitted again.
        """
        pending_items: deque[PoolItem[T]] = deque()
        futures: deque[Future] = deque()
        pending_bytes = 0

        def pop_result() -> tuple[T, Any]:
            nonlocal pending_bytes, futures
            item, crash_count = pending_items[0], 0
            while item.argument is not None and isinstance(futures[0].exception(), BrokenExecutor):
                if (crash_count := crash_count + 1) == _MAX_CRASH_COUNT:
                    raise OSError(
                        f"worker processes crashed {crash_count} times with jobs={self._job_count};"
                        " if they ran out of memory, use fewer jobs"
                    )
                self.close()
                futures = deque(
                    self._submit_task(function, pending_item.argument)
                    for pending_item in pending_items
                    if pending_item.argument is not None
                )
            pending_bytes -= pending_items.popleft().size
            return item.value, None if item.argument is None else futures.popleft().result()

        for item in items:
            pending_items.append(item)
            pending_bytes += item.size
            if item.argument is not None:
                futures.append(self._submit_task(function, item.argument))
            while pending_items and (
                pending_items[0].argument is None
                or futures[0].done()
                or len(futures) >= _MAX_TASKS_PER_JOB * self._job_count
                or len(pending_items) > MAX_PENDING_ITEMS
                or pending_bytes > _MAX_PENDING_BYTES_PER_JOB * self._job_count
            ):
                yield pop_result()
        while pending_items:
            yield pop_result()

    def _submit_task(self, function: Callable[[Any], Any], argument: Any) -> Future:
        future: Future = Future()
        if self._job_count == 1:
            future.set_result(call_capturing_error(function, argument))
            return future
        if not self._executor:
            self._executor = ProcessPoolExecutor(
                self._job_count, multiprocessing.get_context("spawn"), _initialise_worker
            )
        try:
            return self._executor.submit(_run_worker_task, function, argument)
        except BrokenExecutor as error:
            future.set_exception(error)
            return future
