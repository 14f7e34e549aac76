"""BatchNorm cannot be trained independently of the rank count, so it is frozen or replaced."""

import math
from collections.abc import Mapping

from timm.layers import GroupNormAct
from torch import Tensor, nn

from detfit.models.detector import BATCH_NORMS


def group_norm(channels: int) -> nn.GroupNorm:
    """Up to 32 groups, of at least four channels where the count allows."""
    return nn.GroupNorm(math.gcd(channels, 2 ** min(5, max(0, channels.bit_length() - 3))), channels)


def settle_norms(model: nn.Module, incoming: Mapping[str, Tensor]) -> None:
    """Freeze each BatchNorm that has statistics, and turn the others into GroupNorm.

    `incoming` are weights about to be loaded. Where they cover a layer they decide, so that a resume, which builds
    without pretrained weights, arrives at the same model.
    """
    for name, norm in list(model.named_modules()):
        if not isinstance(norm, BATCH_NORMS):
            continue
        if f"{name}.running_var" in incoming or (f"{name}.weight" not in incoming and _has_statistics(norm)):
            norm.requires_grad_(False).eval()
        else:
            model.set_submodule(name, _as_group_norm(norm, norm.num_features))


def _has_statistics(norm: nn.Module) -> bool:
    return isinstance(norm.running_var, Tensor) and bool((norm.running_var != 1).any())


def _as_group_norm(norm: nn.Module, channels: int) -> nn.GroupNorm:
    replacement = group_norm(channels)
    if isinstance(activation := getattr(norm, "act", None), nn.Module):  # timm fuses the activation into the layer
        replacement = GroupNormAct(channels, replacement.num_groups)
        replacement.act = activation
    if isinstance(norm.weight, Tensor):  # keeps the zero initialisation of residual branches
        replacement.weight.data.copy_(norm.weight.data)
    return replacement
