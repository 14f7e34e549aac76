"""A feature pyramid for any backbone."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

Norm = Callable[[int], nn.Module]


class TopDownPyramid(FeaturePyramidNetwork):
    """torchvision's FPN, over a backbone with several maps. One coarser level is added, for proposals only."""

    def __init__(self, in_channels: Sequence[int], strides: Sequence[int], channels: int, norm: Norm) -> None:
        super().__init__(list(in_channels), channels, LastLevelMaxPool(), norm)
        self.strides = list(strides)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return list(super().forward({str(level): item for level, item in enumerate(maps)}).values())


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
        features = [level(maps[0]) for level in self.levels]
        return [*features, F.max_pool2d(features[-1], kernel_size=1, stride=2)]


def pyramid_for(
    in_channels: Sequence[int], strides: Sequence[int], channels: int, norm: Norm
) -> TopDownPyramid | SimplePyramid:
    if len(strides) == 1:
        return SimplePyramid(in_channels[0], strides[0], channels, norm)
    return TopDownPyramid(in_channels, strides, channels, norm)
