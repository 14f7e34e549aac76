"""A step's result, and the one small all-reduce through which the ranks come to every decision together."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from detfit.distributed import collectives


@dataclass(frozen=True)
class StepResult:
    """Equal on all ranks, but for the last two fields."""

    step: int  # finished steps, this one included
    loss: float
    gradient_norm: float
    flags: frozenset[str]  # those that any rank raised
    lr: float
    skipped: bool  # the loss or the gradient was not finite, so no weight changed
    diverged: bool  # skipped, and not because the loss scale was too high
    image_losses: list[tuple[int, Tensor]]  # with their positions
    unreadable: dict[int, str]


def reduce_step(loss: Tensor, gradient_norm: Tensor, flags: Mapping[str, bool]) -> tuple[float, float, frozenset[str]]:
    """The sum of the ranks' losses, rank 0's gradient norm, and the flags that any rank raised.

    This is also the step's one read from the device. All ranks clip by rank 0's norm, so rounding cannot part them.
    """
    norm = gradient_norm if collectives.rank() == 0 else torch.zeros_like(gradient_norm)
    raised = torch.tensor(list(flags.values()), dtype=torch.float32).to(norm.device, non_blocking=True)
    total, first_norm, *counts = collectives.sum_and_read(torch.cat([torch.stack([loss, norm]).float(), raised]))
    return total, first_norm, frozenset(compress(flags, counts))
