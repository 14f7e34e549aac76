"""From a rank's forward passes to the step's gradient, equal on all ranks.

Both backward functions take `passes`, each of which runs one micro-batch forward and returns its part of the step's
loss. Both leave a gradient on all `parameters`, and make the same collectives however many passes the rank has, and
also when a pass raises. They raise its error afterwards, and the gradient is then worthless on every rank.
"""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from detfit.distributed import collectives
from detfit.distributed.gradients import touch
from detfit.runs.state import RunState

ForwardPass = Callable[[], Tensor]

_STEPS_BEFORE_SCALE_GROWTH = 2000


class SynchronisedBackward:
    """Accumulate locally, then let DDP reduce during the last backward pass, which an idle rank makes too."""

    def __init__(self, module: LightningModule, parameters: Sequence[nn.Parameter]) -> None:
        self._module, self._parameters = module, parameters
        self._reached: set[int] = set()
        # These nodes have DDP's hooks too. A parameter's own hook would miss a visit that brings no gradient.
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        for number, node in enumerate(self._nodes):
            node.register_hook(partial(self._note, number))

    def __call__(self, passes: Sequence[ForwardPass]) -> None:
        module, ranks = self._module, collectives.ranks()  # DDP divides by this
        try:
            for forward in passes[:-1]:
                _local_backward(module, forward() * ranks)
            loss = passes[-1]() * ranks if passes else 0
        except Exception as error:
            _let_go(error)
            self([])
            raise
        self._reached.clear()
        with collectives.counted("backward pass"):
            try:
                module.manual_backward(loss + touch(self._parameters))
            except Exception as error:
                del loss
                _let_go(error)
                # DDP has sent some buckets, and the other ranks wait for the rest. No parameter may come twice.
                if left := [p for number, p in enumerate(self._parameters) if number not in self._reached]:
                    touch(left).backward()
                raise

    def _note(self, number: int, *_: object) -> None:
        self._reached.add(number)


def exact_backward(module: LightningModule, parameters: Sequence[nn.Parameter], passes: Sequence[ForwardPass]) -> None:
    """Add the micro-batches' gradients in float64 and round once, so that the order of the sum does not show."""
    sizes = [parameter.numel() for parameter in parameters]
    total = torch.zeros(sum(sizes), dtype=torch.float64, device=parameters[0].device)
    sums = [part.view(parameter.shape) for part, parameter in zip(total.split(sizes), parameters, strict=True)]
    try:
        for forward in passes:
            _local_backward(module, forward())
            for part, parameter in zip(sums, parameters, strict=True):
                if parameter.grad is not None:
                    part += parameter.grad
                    parameter.grad = None
    finally:
        collectives.sum_in_place(total)
    for part, parameter in zip(sums, parameters, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(part)


def adjust_loss_scale(state: RunState, scale: float, overflowed: bool, diverged: bool) -> None:
    """`GradScaler`'s rule for fp16: halve on an overflow, double after a long time without one.

    `scale` is that of the step's last attempt. A step that `diverged` at any scale says nothing about it.
    """
    if scale < state.loss_scale and not diverged:
        state.loss_scale, state.steps_at_loss_scale = scale, 0
    state.steps_at_loss_scale += 1
    if overflowed or state.steps_at_loss_scale == _STEPS_BEFORE_SCALE_GROWTH:
        state.loss_scale *= 0.5 if overflowed else 2.0
        state.steps_at_loss_scale = 0


def _let_go(error: Exception) -> None:
    """Its frames hold the activations of the pass that failed."""
    traceback.clear_frames(error.__traceback__)


def _local_backward(module: LightningModule, loss: Tensor) -> None:
    if loss.requires_grad:
        with cast(DDPStrategy, module.trainer.strategy).block_backward_sync():
            module.manual_backward(loss)
