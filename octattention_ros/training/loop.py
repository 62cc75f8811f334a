"""The training loop of every network: optimisers, learning rate schedule and checkpoints."""

import time
from collections import defaultdict
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

from octattention_ros import files
from octattention_ros.training.distributed import (
    broadcast_value,
    get_rank,
    is_rank_zero,
    wrap_data_parallel,
)
from octattention_ros.training.muon import Muon
from octattention_ros.training.shuffle_buffer import ShuffleBuffer, TrainingTask

_WARM_UP_STEPS = 200
_DECAY_FRACTION = 0.7  # the learning rate falls linearly to 0 over this final part of a job
_MAX_GRADIENT_NORM = 5.0
_CHECKPOINT_SECONDS = 30


@dataclass(frozen=True)
class TrainingConfig:
    """Everything that determines a job's result. Checkpoints store its `repr`.

    A job ends at the first of `steps` and `minutes`. A value of 0 disables that limit.
    """

    task: TrainingTask
    steps: int = 0
    minutes: float = 0.0
    batch_size: int = 0  # on each process; 0 selects `task.batch_size`
    learning_rate_scale: float = 1.0
    seed: int = 0


class TrainingJob:
    """One model with its optimisers: Muon for the matrices of `model.layers`, AdamW otherwise."""

    def __init__(self, config: TrainingConfig, device: str, pool: Executor | None = None) -> None:
        """Create the model on `device`. Examples are sampled by `pool`, or else in this process."""
        torch.manual_seed(config.seed)
        self.config, self.device, self.step, self.elapsed_seconds = config, device, 0, 0.0
        self._pool = pool
        self.model: Any = config.task.create_model().to(device)
        layers = getattr(self.model, "layers", nn.Module()).modules()
        matrices = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        # The name suffix `_table` selects the learning rate of embedding tables.
        tables = [
            values for name, values in self.model.named_parameters() if name.endswith("_table")
        ]
        grouped_parameters = {*matrices, *tables}
        remaining_parameters = [
            parameter
            for parameter in self.model.parameters()
            if parameter not in grouped_parameters
        ]
        adam_groups = [
            {"params": tables, "peak_lr": 8e-3},
            {"params": remaining_parameters, "peak_lr": 3e-3},
        ]
        self._optimisers = [
            Muon([{"params": matrices, "peak_lr": 6e-3}], weight_decay=0.02),
            torch.optim.AdamW(adam_groups, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
        ]

    @property
    def progress(self) -> float:
        """The completed fraction of the job. It ends at 1 or more."""
        steps, minutes = self.config.steps, self.config.minutes
        return max(steps and self.step / steps, minutes and self.elapsed_seconds / (60 * minutes))

    def train(self, checkpoint_path: Path) -> None:
        """Train to the end of the job, saving to `checkpoint_path` between shuffle buffers."""
        config, model = self.config, wrap_data_parallel(self.model)
        checkpoint_seconds = self.elapsed_seconds
        start_time = 0.0
        shuffle_buffer = ShuffleBuffer(
            config.task,
            config.batch_size or config.task.batch_size,
            config.steps,
            (config.seed, get_rank()),
            self._pool,
        )
        bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(
            desc=config.task.name, total=1, bar_format=bar_format, disable=not is_rank_zero()
        )
        with closing(shuffle_buffer), bar:
            while self.progress < 1:
                loss_sum = torch.zeros((), device=self.device)
                batches = shuffle_buffer.iterate_batches(
                    self.step, self.device, may_repeat=bool(config.minutes)
                )
                for batch_count, tensors in enumerate(batches, 1):
                    # The clock starts at the first batch, so that compiling uses up no schedule.
                    start_time = start_time or time.monotonic() - self.elapsed_seconds
                    loss_sum += self._update_parameters(model(*tensors, progress=self.progress))
                    if self.step % 16 == 0:  # the broadcast and `item` synchronise with the device
                        self.elapsed_seconds = broadcast_value(time.monotonic() - start_time)
                        mean_loss = f"{loss_sum.item() / batch_count:.4g} {config.task.loss_unit}"
                        bar.set_postfix_str(f"step {self.step:,}: {mean_loss}", refresh=False)
                        bar.update(min(self.progress, 1) - bar.n)
                    if self.progress >= 1:
                        break
                is_checkpoint_due = self.elapsed_seconds - checkpoint_seconds >= _CHECKPOINT_SECONDS
                if self.progress >= 1 or is_checkpoint_due:
                    self.save_checkpoint(checkpoint_path)
                    checkpoint_seconds = self.elapsed_seconds
            bar.update(1 - bar.n)

    def _update_parameters(self, loss: Tensor) -> Tensor:
        """Take one optimiser step on the scalar `loss`, and return it detached."""
        self.model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
        schedule_factor = min(
            (self.step + 1) / _WARM_UP_STEPS, 1, (1 - self.progress) / _DECAY_FRACTION
        )
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = schedule_factor * self.config.learning_rate_scale * group["peak_lr"]
            optimiser.step()
        self.step += 1
        return loss.detach()

    def save_checkpoint(self, path: Path) -> None:
        """Write the parameters, optimiser states, progress and config to `path`, on rank 0."""
        if not is_rank_zero():
            return
        progress = torch.tensor([self.step, self.elapsed_seconds], dtype=torch.float64)
        # "done" and "plan" are stored names.
        tensors = {**self.model.state_dict(), "done": progress}
        tensors["plan"] = torch.tensor(list(repr(self.config).encode()), dtype=torch.uint8)
        for optimiser_index, optimiser in enumerate(self._optimisers):
            for parameter_index, state in optimiser.state_dict()["state"].items():
                prefix = f"{optimiser_index}/{parameter_index}"
                tensors |= {f"{prefix}/{key}": value for key, value in state.items()}
        contiguous_tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        with files.open_atomic_output(path, overwrite=True) as file:
            file.write(safetensors.torch.save(contiguous_tensors))

    def restore_checkpoint(self, path: Path) -> None:
        """Load rank 0's checkpoint `path` on every rank. Its config must equal this job's."""
        try:
            tensors = safetensors.torch.load(
                broadcast_value(path.read_bytes() if is_rank_zero() else b"")
            )
            stored_config = tensors.pop("plan")
            step, self.elapsed_seconds = tensors.pop("done").tolist()
        except (KeyError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is not a checkpoint: {error}") from error
        if bytes(stored_config.tolist()) != repr(self.config).encode():
            raise ValueError(
                f"checkpoint {path} was written with other clouds or options, or by another release"
            )
        self.step = int(step)
        states: list[dict] = [defaultdict(dict) for _ in self._optimisers]
        for name in [name for name in tensors if "/" in name]:
            optimiser_index, parameter_index, key = name.split("/")
            states[int(optimiser_index)][int(parameter_index)][key] = tensors.pop(name)
        self.model.load_state_dict(tensors)
        for optimiser, state in zip(self._optimisers, states, strict=True):
            optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
