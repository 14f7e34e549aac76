"""The backbone contract, and timm's pyramid networks under it."""

import difflib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import timm
import torch
from timm.models import load_state_dict
from torch import Tensor, nn

from detfit.errors import UserError, first_line
from detfit.messages import listing
from detfit.models.pretrained import downloading

_FINEST_STRIDE = 4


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
    missing = [
        key for key in ("channels", "strides", "mean", "std") if not isinstance(getattr(backbone, key, None), Sequence)
    ]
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
    expected = [
        (1, count, -(-height // stride), -(-width // stride)) for count, stride in zip(channels, strides, strict=True)
    ]
    returned = [tuple(item.shape) if isinstance(item, Tensor) else type(item).__name__ for item in maps]
    if returned != expected:
        raise UserError(
            f"The backbone {name} declares channels={channels} and strides={strides}, so for an input of "
            f"{(1, 3, height, width)} it should return {expected}. It returned {returned}. Correct the declaration, "
            "or return (batch, channels, height, width) maps, the finest first."
        )


class TimmPyramid(Backbone):
    """A timm network's feature maps from stride 4 on."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = channels_last(body)
        levels = body.feature_info.get_dicts()
        self._first = next(number for number, level in enumerate(levels) if level["reduction"] >= _FINEST_STRIDE)
        self._returns_nhwc = "NHWC" in str(getattr(body, "output_fmt", ""))
        self.channels = [level["num_chs"] for level in levels[self._first :]]
        self.strides = [level["reduction"] for level in levels[self._first :]]
        self.mean, self.std = body.pretrained_cfg["mean"], body.pretrained_cfg["std"]
        self._stage_ends = [level["module"] for level in levels]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.body(pixels)[self._first :]
        return [item.permute(0, 3, 1, 2) for item in maps] if self._returns_nhwc else maps

    @property
    def stages(self) -> list[nn.Module]:  # type: ignore[override]
        """The stem, then the parameters up to each feature map."""
        modules = [(name.removeprefix("model."), module) for name, module in self.body.named_modules()]
        dotted = [f"{name.replace('_', '.')}." for name, _ in modules]  # timm flattens `stages.0` into `stages_0`
        spans = [
            [i for i, name in enumerate(dotted) if name.startswith(f"{end.replace('_', '.')}.")]
            for end in self._stage_ends
        ]
        stem_end = spans[self._first - 1][-1] + 1 if self._first else spans[0][0]
        bounds = [0, stem_end, *(span[-1] + 1 for span in spans[self._first : -1]), len(modules)]
        return [
            nn.ParameterList(p for _, module in modules[start:stop] for p in module.parameters(recurse=False))
            for start, stop in pairwise(bounds)
        ]


def timm_backbone(name: str, pretrained: bool, weights: str | None) -> Backbone:
    """`weights` is a local file, and takes the place of the download."""
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        raise UserError(f"backbone.name={name} is not a timm model. Try {listing(close) or 'timm.list_models()'}.")
    options: dict[str, Any] = {"features_only": True}
    if "swin" in name:
        options |= {"strict_img_size": False, "drop_path_rate": 0.0}
    try:
        body = timm.create_model(name, pretrained=False, **options)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"timm cannot build feature maps from {name}: {first_line(error)}. Choose another backbone.name."
        ) from error
    if weights is not None:
        body = _from_file(name, weights, options)
    elif pretrained:
        with downloading(name, "backbone.weights=FILE with a local copy, or backbone.pretrained=false"):
            body = timm.create_model(name, pretrained=True, **options)
    return TimmPyramid(body)


def _from_file(name: str, weights: str, options: dict[str, Any]) -> nn.Module:
    try:
        state = load_state_dict(weights, weights_only=True)
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"state_dict": state}, **options)
    except Exception as error:  # pickle, zip and safetensors each have errors of their own
        raise UserError(
            f"Cannot load backbone.weights={weights} into {name}: {first_line(error)}. Give that network's state dict, "
            "as .safetensors or .pth."
        ) from error
