"""A feature pyramid for any backbone."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork

from detfit.models.precision import takes_gpu_path

Norm = Callable[[int], nn.Module]


class TopDownPyramid(FeaturePyramidNetwork):
    """torchvision's FPN, over a backbone with several maps. One coarser level is added, for proposals only."""

    def __init__(self, in_channels: Sequence[int], strides: Sequence[int], channels: int, norm: Norm) -> None:
        super().__init__(list(in_channels), channels, norm_layer=norm)
        self.strides = list(strides)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        merged = self.inner_blocks[-1](maps[-1])
        features = [self.layer_blocks[-1](merged)]
        for level in reversed(range(len(maps) - 1)):
            lateral = self.inner_blocks[level](maps[level])
            merged = lateral + _upsampled(merged, lateral.shape[-2:])
            features.insert(0, self.layer_blocks[level](merged))
        return _with_coarser_level(features)


class SimplePyramid(nn.Module):
    """ViTDet's pyramid: every level is made from a backbone's single map, by deconvolution or pooling."""

    def __init__(self, in_channels: int, stride: int, channels: int, norm: Norm) -> None:
        super().__init__()
        wanted = (stride // 4, stride // 2, stride, 2 * stride)
        self.strides = [s for s in wanted if s and (s >= stride or stride % s == 0)]

        def level(target: int) -> nn.Module:
            if target < stride:
                rescale: nn.Module = nn.ConvTranspose2d(in_channels, channels, stride // target, stride // target)
            else:
                rescale = nn.Conv2d(in_channels, channels, target // stride, target // stride)
            return nn.Sequential(
                rescale,
                norm(channels),
                nn.GELU(),
                nn.Conv2d(channels, channels, 3, padding=1, bias=False),
                norm(channels),
            )

        self.levels = nn.ModuleList(map(level, self.strides))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return _with_coarser_level([level(maps[0]) for level in self.levels])


def pyramid_for(
    in_channels: Sequence[int], strides: Sequence[int], channels: int, norm: Norm
) -> TopDownPyramid | SimplePyramid:
    if len(strides) == 1:
        return SimplePyramid(in_channels[0], strides[0], channels, norm)
    return TopDownPyramid(in_channels, strides, channels, norm)


def _upsampled(maps: Tensor, size: Sequence[int]) -> Tensor:
    """CUDA's autocast would copy the pixels in float32, and every finer level would follow."""
    with torch.autocast(maps.device.type, enabled=False) if takes_gpu_path(maps) else nullcontext():
        return F.interpolate(maps, size=size, mode="nearest")


def _with_coarser_level(features: list[Tensor]) -> list[Tensor]:
    return [*features, F.max_pool2d(features[-1], kernel_size=1, stride=2)]
