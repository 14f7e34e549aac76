"""BatchNorm cannot be trained independently of the rank count, so by default it is frozen or replaced."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import GroupNormAct
from torch import Tensor, nn
from torch.nn import functional as F

from detfit.models.detector import BATCH_NORMS, Detector
from detfit.models.precision import takes_gpu_path


class GroupNorm(nn.GroupNorm):
    """On a GPU, this keeps its input's half precision and `channels_last` layout.

    CUDA's autocast would run it in float32, and CUDA's kernel returns NCHW, so the next convolution would convert
    both back. The kernel adds in float32 whatever it is given.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if not takes_gpu_path(maps) or maps.ndim != 4 or maps.element_size() > 2:
            return super().forward(maps)
        weight, bias = self.weight.to(maps.dtype), self.bias.to(maps.dtype)
        with torch.autocast(maps.device.type, enabled=False):
            # Converted here, the input is saved as the backward pass needs it.
            normalised = F.group_norm(maps.contiguous(), self.num_groups, weight, bias, self.eps)
        return normalised.contiguous(memory_format=torch.channels_last)


def group_norm(channels: int) -> nn.GroupNorm:
    """Up to 32 groups, of at least four channels where the count allows."""
    return GroupNorm(math.gcd(channels, 2 ** min(5, max(0, channels.bit_length() - 3))), channels)


def settle_norms(model: Detector, incoming: Mapping[str, Tensor]) -> None:
    """Freeze each BatchNorm that has statistics, and turn the others into GroupNorm.

    `incoming` are weights about to be loaded. Where they cover a layer they decide, so that a resume, which builds
    without pretrained weights, arrives at the same model.
    """
    if model.live_batch_norm:
        return
    for name in untrained_batch_norms(model, incoming):
        model.set_submodule(name, _as_group_norm(model.get_submodule(name)))
    for norm in (module for module in model.modules() if isinstance(module, BATCH_NORMS)):
        norm.requires_grad_(False).eval()


def untrained_batch_norms(model: nn.Module, incoming: Mapping[str, Tensor]) -> list[str]:
    norms = [(name, module) for name, module in model.named_modules() if isinstance(module, BATCH_NORMS)]
    bare = [(name, norm) for name, norm in norms if f"{name}.running_var" not in incoming]
    return [name for name, norm in bare if f"{name}.weight" in incoming or not _has_statistics(norm)]


def statistics_of(model: nn.Module) -> list[Tensor]:
    return [buffer for norm in model.modules() if isinstance(norm, BATCH_NORMS) for buffer in norm.buffers()]


@contextmanager
def training_mode_without_statistics(model: nn.Module) -> Iterator[None]:
    """For a validation's loss, which many models give only in training mode, and which must teach BatchNorm nothing."""
    for norm in (module for module in model.train().modules() if isinstance(module, BATCH_NORMS)):
        norm.eval()
    try:
        yield
    finally:
        model.eval()


def _has_statistics(norm: nn.Module) -> bool:
    return isinstance(norm.running_var, Tensor) and bool((norm.running_var != 1).any())


def _as_group_norm(norm: Any) -> nn.GroupNorm:
    replacement = group_norm(norm.num_features)
    if isinstance(activation := getattr(norm, "act", None), nn.Module):  # timm fuses the activation into the layer
        replacement = GroupNormAct(norm.num_features, replacement.num_groups)
        replacement.act = activation
    if isinstance(norm.weight, Tensor):  # keeps the zero initialisation of residual branches
        replacement.weight.data.copy_(norm.weight.data)
    return replacement
