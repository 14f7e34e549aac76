"""Muon (Jordan et al., 2024): momentum whose singular values are all brought to about one.

torch's and timm's do that in bf16. Its rounding would turn the last bits in which two rank counts differ into
differences in the third digit, and most CPUs are very slow at it. This one stays in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ITERATIONS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


class Muon(torch.optim.AdamW):
    """Muon for the groups that are marked `orthogonal`, and AdamW for the others.

    Muon's update is scaled so that the rate is its root mean square, which lets one rate serve both.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in (group for group in self.param_groups if group["orthogonal"]):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, share = self.state[weight], 1 - group["betas"][0]
                if not state:
                    state |= {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight)}  # as AdamW loads them
                ahead = state["exp_avg"].lerp_(weight.grad, share).lerp(weight.grad, share).flatten(1)  # Nesterov's
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonalised(ahead).view(weight.shape), alpha=group["lr"] * max(ahead.shape) ** 0.5)
                weight.grad = None  # so AdamW passes over it
        super().step()
        return loss


def orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps: an odd polynomial of the matrix keeps its singular vectors and lifts the small values."""
    if matrix.shape[0] > matrix.shape[1]:  # for the smaller Gram matrix
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), matrix, beta=_LINEAR)
    return matrix
