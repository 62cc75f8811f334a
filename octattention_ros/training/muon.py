"""The Muon optimiser (Jordan et al., 2024) in float32.

`torch.optim.Muon` orthogonalises in bfloat16, which is slower on CPUs without such instructions.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """Updates each matrix with its orthogonalised Nesterov momentum."""

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Apply decoupled weight decay and one update to every matrix."""
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(_orthogonalise_matrix(update), alpha=group["lr"])


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Approximate the semi-orthogonal matrix nearest to `matrix` by Newton-Schulz iteration."""
    matrix, (a, b, c) = matrix / matrix.norm().clamp(min=1e-7), _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
