"""From a rank's forward passes to the step's gradient, equal on all ranks.

Both backward functions take `passes`, each of which runs one micro-batch forward and returns its part of the step's
loss. Both leave a gradient on all `parameters`, and make the same collectives however many passes the rank has.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from detfit.distributed import collectives
from detfit.lightning.gradients import touch
from detfit.runs.state import RunState

ForwardPass = Callable[[], Tensor]

_STEPS_BEFORE_SCALE_GROWTH = 2000


def synchronised_backward(
    module: LightningModule, passes: Sequence[ForwardPass], parameters: Sequence[nn.Parameter]
) -> None:
    """Accumulate locally, then let DDP reduce during the last backward pass, which an idle rank makes too."""
    ranks = collectives.ranks()  # DDP divides by this
    for forward in passes[:-1]:
        _local_backward(module, forward() * ranks)
    loss = passes[-1]() * ranks if passes else 0
    with collectives.counted("backward pass"):
        module.manual_backward(loss + touch(parameters))


def exact_backward(module: LightningModule, passes: Sequence[ForwardPass], parameters: Sequence[nn.Parameter]) -> None:
    """Add the micro-batches' gradients in float64 and round once, so that the order of the sum does not show."""
    sizes = [parameter.numel() for parameter in parameters]
    total = torch.zeros(sum(sizes), dtype=torch.float64, device=parameters[0].device)
    sums = [part.view(parameter.shape) for part, parameter in zip(total.split(sizes), parameters, strict=True)]
    for forward in passes:
        _local_backward(module, forward())
        for part, parameter in zip(sums, parameters, strict=True):
            if parameter.grad is not None:
                part += parameter.grad
                parameter.grad = None
    collectives.sum_in_place(total)
    for part, parameter in zip(sums, parameters, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(part)


def adjust_loss_scale(state: RunState, overflowed: bool) -> None:
    """`GradScaler`'s rule for fp16: halve on an overflow, double after a long time without one."""
    state.steps_at_loss_scale += 1
    if overflowed or state.steps_at_loss_scale == _STEPS_BEFORE_SCALE_GROWTH:
        state.loss_scale *= 0.5 if overflowed else 2.0
        state.steps_at_loss_scale = 0


def _local_backward(module: LightningModule, loss: Tensor) -> None:
    if loss.requires_grad:
        with cast(DDPStrategy, module.trainer.strategy).block_backward_sync():
            module.manual_backward(loss)
