"""A thread pool in which the calling thread counts as one of the threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPool:
    """A context manager. With a `thread_count` of 1, each task runs when its result is needed."""

    def __init__(self, thread_count: int) -> None:
        self._executor = (
            ThreadPoolExecutor(thread_count - 1, "octattention") if thread_count > 1 else None
        )

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)

    def submit(self, function: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Queue `function(*args)`, and return a function that gives its result.

        That function runs the task on the calling thread if no other thread has started it.
        """
        if not self._executor:
            return partial(function, *args)
        future = self._executor.submit(function, *args)
        return lambda: function(*args) if future.cancel() else future.result()

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Return `function` of each of `items`, which must not be empty, computed in parallel."""
        *leading_items, last_item = items
        tasks = [self.submit(function, item) for item in leading_items]
        return gather_results([*tasks, partial(function, last_item)])


def gather_results(tasks: list[Callable[[], T]]) -> list[T]:
    """Return the results of `tasks` from `ThreadPool.submit`, in order."""
    # The pool takes tasks from the front of the list, so the caller takes them from the back.
    return [get_result() for get_result in reversed(tasks)][::-1]
