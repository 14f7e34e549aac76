"""Letting parameters that a step did not use take part in DDP's all-reduce."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def touch(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Zero, as a function of all `parameters`, also frozen ones.

    DDP waits until a backward pass has visited each parameter. This visits them and adds nothing, so a branch that a
    batch did not use takes part in the all-reduce with zeros, and `find_unused_parameters` can stay off.
    """
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    with torch.enable_grad():
        zero = _Touch.apply(*parameters)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return zero


class _Touch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
