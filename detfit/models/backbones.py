"""The backbone contract."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detfit.errors import UserError
from detfit.messages import listing


class Backbone(nn.Module):
    """Maps (B, 3, H, W) normalised images to a list of (B, channels[i], H / strides[i], W / strides[i]), finest first.

    Any module with these attributes will do; subclassing is optional.

    Attributes:
        mean, std: The normalisation that it expects, for RGB in 0..1.
        stages: Its parts in order, the stem first. Needed only to freeze by number and for layer-wise decay.
    """

    channels: Sequence[int]
    strides: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    stages: Sequence[nn.Module]


def channels_last(module: Any) -> Any:
    """The layout in which convolutions are fastest, on CPUs and on tensor cores."""
    return module.to(memory_format=torch.channels_last)


def feature_maps(backbone: nn.Module, pixels: Tensor) -> list[Tensor]:
    maps = backbone(pixels)
    return [maps] if isinstance(maps, Tensor) else list(maps.values() if isinstance(maps, Mapping) else maps)


def check_backbone(backbone: Any) -> None:
    """Run a backbone once, and raise `UserError` unless it returns what it declares."""
    name = type(backbone).__name__
    required = ("channels", "strides", "mean", "std")
    missing = [key for key in required if not isinstance(getattr(backbone, key, None), Sequence)]
    if not isinstance(backbone, nn.Module) or missing:
        raise UserError(
            f"The backbone {name} must be an nn.Module that declares {listing(missing) or 'its maps'}, as lists."
        )
    declared: Any = backbone
    channels, strides = list(declared.channels), list(declared.strides)
    if not strides or len(channels) != len(strides) or strides != sorted(set(strides)) or strides[0] < 1:
        raise UserError(
            f"The backbone {name} declares channels={channels} and strides={strides}. Give one of each for every map, "
            "the finest map first."
        )
    if len(declared.mean) != 3 or len(declared.std) != 3:
        raise UserError(
            f"The backbone {name} declares mean={declared.mean} and std={declared.std}. Give three values each."
        )

    height, width = 2 * max(64, strides[-1]), 3 * max(64, strides[-1])
    was_training = backbone.training
    with torch.no_grad():
        maps = feature_maps(backbone.eval(), torch.zeros(1, 3, height, width))
    backbone.train(was_training)
    levels = zip(channels, strides, strict=True)
    expected = [(1, count, -(-height // stride), -(-width // stride)) for count, stride in levels]
    returned = [tuple(item.shape) if isinstance(item, Tensor) else type(item).__name__ for item in maps]
    if returned != expected:
        raise UserError(
            f"The backbone {name} declares channels={channels} and strides={strides}, so for an input of "
            f"{(1, 3, height, width)} it should return {expected}. It returned {returned}. Correct the declaration, "
            "or return (batch, channels, height, width) maps, the finest first."
        )
