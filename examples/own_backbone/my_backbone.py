from torch import Tensor, nn


class SmallNet(nn.Module):
    strides, mean, std = (4, 8, 16), (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = (width, 2 * width, 4 * width)
        shapes = zip((3, *self.channels), self.channels, (4, 2, 2), strict=False)
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(i, o, s, s), nn.GroupNorm(4, o), nn.GELU()) for i, o, s in shapes
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return [pixels := stage(pixels) for stage in self.stages]
