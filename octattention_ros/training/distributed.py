"""Data-parallel training under `torchrun`. Without it, the process is rank 0 of a group of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import distributed, nn

T = TypeVar("T")


@contextmanager
def join_process_group(device: str) -> Iterator[str]:
    """Join the process group, and yield the torch device for `device`: auto, cpu or cuda."""
    use_gpu = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not use_gpu:
        raise ValueError("device 'cuda' cannot be used: torch finds no GPU")
    if use_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.set_float32_matmul_precision("high")
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if use_gpu else "gloo")
    try:
        yield "cuda" if use_gpu else "cpu"
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def get_rank() -> int:
    """Return the index of this process in the process group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_rank_zero() -> bool:
    """Return whether this is the process that prints progress and writes files."""
    return get_rank() == 0


def broadcast_value(value: T) -> T:
    """Return rank 0's `value` on every rank. All ranks must make the call."""
    values = [value]
    if distributed.is_initialized():
        distributed.broadcast_object_list(values)
    return values[0]


def wrap_data_parallel(model: nn.Module) -> nn.Module:
    """Wrap `model` so that its gradients are averaged over the process group."""
    if not distributed.is_initialized():
        return model
    return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
