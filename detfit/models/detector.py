"""The interface between a model and the rest of detfit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from detfit.structures.batches import Batch, Instances, on_device
from detfit.structures.geometry import PAD_MULTIPLE

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
PROPOSALS_PER_OBJECT = 8  # with fewer, the anchors of the clearest objects crowd out the others


class ClassRows(NamedTuple):
    """The first axis of a tensor that depends on the classes: `before` rows, `each` for every class, then `after`.

    A dense head has all that once for each of its `anchors`.
    """

    before: int = 0
    each: int = 1
    after: int = 0
    anchors: int = 1


class Limits(NamedTuple):
    """On the detections of an exported graph."""

    least_score: Tensor
    most: int  # of an image; symbolic unless `fixed_shapes`
    fixed_shapes: bool


class Detector(nn.Module, ABC):
    """A detection or instance-segmentation model. It owns its pixel normalisation, label offsets and box format.

    Both methods are called under autocast; geometry belongs inside `float32(...)`. A model never communicates with
    other ranks. If it has a `backbone` attribute, `backbone.freeze` and `optim.backbone_lr_scale` apply to that.
    """

    pad_multiple: int = PAD_MULTIPLE
    live_batch_norm: bool = False  # set from `batch_norm=live`
    ignores_unlabelled: bool = False  # whether `losses` heeds `batch.unlabelled`
    traceable: bool = False  # whether it has `predict_traced`

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named terms whose sum is minimised: (B,) values, one for each image, or their mean.

        The keys are the same for every batch, also one without objects. Random draws come from `batch.seeds`.
        """

    @abstractmethod
    def predict(self, batch: Batch) -> list[Instances]:
        """Each image's detections, with scores, in pixels of the resized image."""

    def predict_traced(self, images: Tensor, sizes: Tensor, limits: Limits) -> Instances:
        """`predict` for `torch.export`, on (B, 3, H, W) padded images with their (B, 2) sizes.

        Every tensor of the result is (B, K, ...), the surest first. Padding has a score of 0. A mask spans its box.
        """
        raise NotImplementedError

    def capacity(self, max_detections: int) -> int:
        """Built for that many detections, from how many objects in an image on its caps may lose some."""
        return max_detections

    def class_rows(self) -> dict[str, ClassRows]:
        """The entries of the state dict whose rows are classes, so that known classes can be carried over."""
        return {}

    def parts(self) -> list[nn.Module]:
        """The modules that take weights from a file whole or not at all. Every other layer does so by itself."""
        backbone = getattr(self, "backbone", None)
        return [] if backbone is None else [backbone]

    def layers_to_compile(self) -> tuple[Sequence[nn.Module], Sequence[nn.Module]]:
        """For `compile=true`, two lists of layers.

        The first see shapes that follow from the batch's. The second take one tensor, of any number of rows.
        """
        backbone = getattr(self, "backbone", None)
        return [] if backbone is None else [backbone], []

    def train(self, mode: bool = True) -> Self:
        """Batch statistics tie an image's loss to whichever images share its rank, so only a live layer uses them."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, BATCH_NORMS) and not (self.live_batch_norm and is_live(module)):
                module.eval()
        return self


def is_live(norm: nn.Module) -> bool:
    """A layer in a frozen part of the model keeps its statistics too."""
    return all(parameter.requires_grad for parameter in norm.parameters())


def float32(device: torch.device) -> torch.autocast:
    """Suspend autocast. In bf16, coordinates past 1024 snap to multiples of 8 pixels."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def as_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.is_floating_point() else value
    if isinstance(value, dict):
        return {name: as_float32(item) for name, item in value.items()}
    return type(value)(map(as_float32, value)) if isinstance(value, list | tuple) else value


class PixelNorm(nn.Module):
    """uint8 images to normalised floats, with zeros in the padding."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(list(mean)).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(list(std)).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor, sizes: Sequence[tuple[int, int]] | Tensor = ()) -> Tensor:
        pixels = (images - self.mean) / self.std
        return pixels.mul_(unpadded(images, sizes)[:, None]) if isinstance(sizes, Tensor) or sizes else pixels


def unpadded(images: Tensor, sizes: Sequence[tuple[int, int]] | Tensor) -> Tensor:
    """(B, H, W) bool: which pixels are no padding."""
    sides = sizes if isinstance(sizes, Tensor) else on_device(sizes, images.device)
    heights, widths = sides[:, :, None, None].unbind(dim=1)
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[2:])
    return (rows[:, None] < heights) & (columns < widths)
