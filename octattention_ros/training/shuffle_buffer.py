"""Streams a task's examples: fills a buffer, shuffles it and splits it into batches."""

import math
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

_CHUNKS_PER_BUFFER = 4  # at the default batch size; worker processes sample chunks in parallel


class TrainingTask(Protocol):
    """A network and its training data. Its `repr` identifies it in checkpoints."""

    @property
    def name(self) -> str:
        """The network's name, used in the progress bar and the checkpoint's file name."""

    @property
    def loss_unit(self) -> str:
        """The unit that the progress bar prints after the loss."""

    @property
    def batch_size(self) -> int:
        """The default number of examples in a batch."""

    @property
    def buffer_size(self) -> int:
        """The number of examples in the shuffle buffer at the default `batch_size`."""

    def create_model(self) -> nn.Module:
        """Create a module that maps a batch's tensors and `progress` (0 to 1) to the loss."""

    def sample_examples(self, count: int, rng: np.random.Generator) -> Sequence[np.ndarray]:
        """Sample at least `count` examples, along the first axis of each array.

        If the task has a method `extract_examples(sample, device)`, return its `sample` instead.
        """


def _load_examples(task: TrainingTask, sample: Sequence[np.ndarray], device: str) -> list[Tensor]:
    """Copy `sample` to `device`, where a task that has `extract_examples` makes its examples."""
    if extract_examples := getattr(task, "extract_examples", None):
        return list(extract_examples(sample, device))
    return [torch.from_numpy(values).to(device) for values in sample]


@contextmanager
def open_sampling_pool(worker_count: int) -> Iterator[Executor | None]:
    """Yield `worker_count` processes, or None for 0. They keep their sensor fits between tasks."""
    if not worker_count:
        yield None
        return
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        yield pool


class ShuffleBuffer:
    """Supplies batches up to `last_step` (0 for no limit), prefetched by `pool` if there is one."""

    def __init__(
        self,
        task: TrainingTask,
        batch_size: int,
        last_step: int,
        seed: Sequence[int],
        pool: Executor | None,
    ) -> None:
        self._task, self._batch_size, self._pool = task, batch_size, pool
        self._last_step, self._seed = last_step, seed
        buffer_scale = math.sqrt(batch_size / task.batch_size)
        self._steps_per_buffer = math.ceil(task.buffer_size * buffer_scale / batch_size)
        self._chunks_per_buffer = _CHUNKS_PER_BUFFER * max(buffer_scale, 1)
        self._prefetched_chunks: list[Future] = []

    def close(self) -> None:
        """Cancel the prefetch."""
        for future in self._prefetched_chunks:
            future.cancel()

    def iterate_batches(self, step: int, device: str, may_repeat: bool) -> Iterator[list[Tensor]]:
        """Yield, on `device`, the batches of the buffer that starts at `step`.

        With `may_repeat`, reshuffle and repeat the buffer until the next one is prefetched.
        """
        step_count = self._count_steps(step)
        self._prefetched_chunks = self._prefetched_chunks or self._submit_chunks(step)
        chunks = [future.result() for future in self._prefetched_chunks] or [
            self._task.sample_examples(count, rng) for count, rng in self._list_chunk_requests(step)
        ]
        self._prefetched_chunks = self._submit_chunks(step + step_count)
        examples = [_load_examples(self._task, chunk, device) for chunk in chunks]
        tensors = [torch.cat(parts) for parts in zip(*examples, strict=True)]
        del chunks, examples
        generator = torch.Generator(device).manual_seed(step)
        while True:
            permutation = torch.randperm(len(tensors[0]), generator=generator, device=device)
            for indices in permutation[: step_count * self._batch_size].view(step_count, -1):
                yield [values.index_select(0, indices) for values in tensors]
            if not may_repeat or all(future.done() for future in self._prefetched_chunks):
                return

    def _submit_chunks(self, step: int) -> list[Future]:
        """Start to sample the buffer at `step` in the workers. Without any, return no futures."""
        if not self._pool:
            return []
        requests = self._list_chunk_requests(step)
        return [self._pool.submit(self._task.sample_examples, *request) for request in requests]

    def _count_steps(self, step: int) -> int:
        """Return the number of batches in the buffer that starts at `step`."""
        if not self._last_step:
            return self._steps_per_buffer
        return max(min(self._steps_per_buffer, self._last_step - step), 0)

    def _list_chunk_requests(self, step: int) -> list[tuple[int, np.random.Generator]]:
        """Return the example count and generator of each chunk of the buffer at `step`.

        The seeds include `step`, so a resumed job samples the examples of an uninterrupted one.
        """
        step_count = self._count_steps(step)
        chunk_count = math.ceil(self._chunks_per_buffer * step_count / self._steps_per_buffer)
        return [
            (
                math.ceil(step_count * self._batch_size / chunk_count),
                np.random.default_rng([*self._seed, step, chunk_index]),
            )
            for chunk_index in range(chunk_count)
        ]
