"""detfit's own segmenter: a light top-down decoder on any backbone."""

from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from detfit.models.backbones import Backbone, channels_last, feature_maps
from detfit.models.detector import ClassRows
from detfit.models.segmenter.model import Segmenter

_STRIDE = 4  # of the last level
_SUBPIXELS = 2  # each of its cells has logits for this many by this many places, so that thin lines survive


class LightSegmenter(Segmenter):
    def __init__(self, backbone: Backbone, class_count: int, channels: int) -> None:
        super().__init__(backbone.mean, backbone.std)
        self.backbone = backbone
        self.decoder = channels_last(Decoder(list(backbone.channels), channels))
        self.classifier = channels_last(nn.Conv2d(channels, class_count * _SUBPIXELS**2, 1))
        for tensor in self.classifier.parameters():  # random values would start as a chequerboard
            tensor.data.copy_(tensor[:: _SUBPIXELS**2].repeat_interleave(_SUBPIXELS**2, dim=0))
        self.pad_multiple = max(self.pad_multiple, backbone.strides[-1])

    def logits(self, pixels: Tensor) -> Tensor:
        features = self.decoder(pixels, feature_maps(self.backbone, pixels))
        return F.pixel_shuffle(self.classifier(features), _SUBPIXELS)

    def class_rows(self) -> dict[str, ClassRows]:
        return dict.fromkeys(("classifier.weight", "classifier.bias"), ClassRows(each=_SUBPIXELS**2))

    def parts(self) -> list[nn.Module]:
        return [self.backbone, self.decoder]

    def layers_to_compile(self) -> tuple[list[nn.Module], list[nn.Module]]:
        return [self.backbone, self.decoder], []


class Decoder(nn.Module):
    """From the coarsest map to the finest, and last the pixels themselves, for detail that the backbone has lost.

    Each pixel is normalised by itself. Statistics over the image would differ between a training window, a tile and
    the whole picture.
    """

    def __init__(self, in_channels: list[int], channels: int) -> None:
        super().__init__()
        laterals = [nn.Conv2d(count, channels, 1) for count in reversed(in_channels)]
        laterals.append(nn.Conv2d(3, channels, 2 * _STRIDE, _STRIDE, padding=_STRIDE // 2))
        self.laterals = nn.ModuleList(nn.Sequential(conv, LayerNorm2d(channels)) for conv in laterals)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), LayerNorm2d(channels), nn.ReLU())
            for _ in laterals
        )

    def forward(self, pixels: Tensor, maps: list[Tensor]) -> Tensor:
        coarsest, *finer = (lateral(own) for lateral, own in zip(self.laterals, [*maps[::-1], pixels], strict=True))
        features = self.blocks[0](coarsest)
        for block, own in zip(self.blocks[1:], finer, strict=True):
            features = block(own + F.interpolate(features, own.shape[2:], mode="bilinear"))
        return features
