"""DETR's auxiliary outputs, without changing what it predicts.

With `auxiliary_loss`, transformers' decoder feeds each layer's normalised output into the next layer. The published
weights were trained on the plain outputs, and lose three quarters of their AP that way.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor


def tap_layers(decoder: Any) -> None:
    """Make `decoder` run as without auxiliary losses, and return its layers' outputs all the same."""
    decoder.config = copy.copy(decoder.config)
    decoder.config.auxiliary_loss = False
    decoder.forward = partial(_tapped, decoder, decoder.forward)


def _tapped(decoder: Any, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in decoder.layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, state: states.append(state)))
        outputs = forward(*arguments, **named)
    outputs.intermediate_hidden_states = decoder.layernorm(torch.stack(states))
    return outputs
