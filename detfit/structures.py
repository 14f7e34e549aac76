"""The records that pass between data, models and evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

Size = tuple[int, int]
"""(height, width) in pixels."""

Row = dict[str, Any]
"""A COCO annotation or result. Until it is written out, its ids are an image's position and a class's label."""

PAD_MULTIPLE = 32
LONG_SIDE_CAP = 1333 / 800  # the COCO convention, when the short side is scaled


def even_share(count: int, rank: int, ranks: int) -> range:
    """A rank's part of `range(count)`. The parts follow each other, and the first ones are the larger."""
    each, extra = divmod(count, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


@dataclass(frozen=True)
class Instances:
    """The objects of one image, true or predicted. With no objects, every tensor keeps its dtype and trailing shape.

    Attributes:
        boxes: (N, 4) float32, x1 y1 x2 y2 in pixels of the resized image.
        labels: (N,) int64, 0..C-1.
        masks: In the truth, (N, height, width) uint8 over the resized image; all zero for an object that has only a
            box. In a prediction, (N, h, w) probabilities at any resolution.
        scores: (N,) float32, predictions only.
        mask_regions: (N, 4), the rectangle that each predicted mask spans. None means the whole resized image.
    """

    boxes: Tensor
    labels: Tensor
    masks: Tensor | None = None
    scores: Tensor | None = None
    mask_regions: Tensor | None = None

    def __len__(self) -> int:
        return self.boxes.shape[0]

    def __getitem__(self, selection: Tensor | slice) -> Self:
        return self._map(lambda tensor: tensor[selection])

    def to(self, device: torch.device | str) -> Self:
        # An asynchronous copy to the host could be read before it has arrived.
        return self._map(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in vars(self).items() if tensor is not None})


@dataclass(frozen=True)
class Sample:
    """One resized image: (3, height, width) uint8 RGB, with its truth and seed when it is trained on."""

    image: Tensor
    position: int
    target: Instances | None = None
    seed: int = 0


@dataclass(frozen=True)
class Batch:
    """The images of one forward pass.

    Attributes:
        images: (B, 3, H, W) uint8 RGB, padded with zeros at the right and the bottom.
        sizes: Each image's size before padding.
        targets: Each image's truth; empty at inference.
        seeds: A seed for each image's random draws, which does not depend on the rank or on the other images.
        positions: Each image's position in its split.
    """

    images: Tensor
    sizes: list[Size]
    targets: list[Instances]
    seeds: list[int]
    positions: list[int]

    @classmethod
    def collate(cls, samples: Sequence[Sample], padded: Size) -> Self:
        images = torch.zeros((len(samples), 3, *padded), dtype=torch.uint8)
        sizes = [(sample.image.shape[1], sample.image.shape[2]) for sample in samples]
        for canvas, sample, (height, width) in zip(images, samples, sizes, strict=True):
            canvas[:, :height, :width] = sample.image
        targets = [sample.target for sample in samples if sample.target is not None]
        return cls(images, sizes, targets, [s.seed for s in samples], [s.position for s in samples])

    def __len__(self) -> int:
        return len(self.sizes)

    def to(self, device: torch.device | str) -> Self:
        images = self.images.to(device, non_blocking=self.images.is_cpu)
        return replace(self, images=images, targets=[target.to(device) for target in self.targets])

    def pin_memory(self) -> Self:
        return replace(self, images=self.images.pin_memory(), targets=[target.pin_memory() for target in self.targets])


@dataclass(frozen=True)
class Resize:
    """How a model wants its images: which side is scaled to `size`, and the multiple they are padded to."""

    rule: Literal["longest", "shortest", "stretch"]
    size: int
    pad_multiple: int = PAD_MULTIPLE
    antialias: bool = True

    def resized(self, original: Size, scale: float = 1.0) -> Size:
        height, width = original
        size = self.size * scale
        if self.rule == "stretch":
            return max(1, round(size)), max(1, round(size))
        factor = size / max(original)
        if self.rule == "shortest":
            factor = min(size / min(original), factor * LONG_SIDE_CAP)
        return max(1, round(height * factor)), max(1, round(width * factor))

    def batches(self, sizes: Sequence[Size], most: int) -> list[tuple[Size, list[int]]]:
        """For inference: positions in `sizes`, grouped so that a batch pads no image more than it would be alone."""
        by_shape: dict[Size, list[int]] = {}
        for position, size in enumerate(sizes):
            by_shape.setdefault(self.padded([size]), []).append(position)
        return [(shape, same[i : i + most]) for shape, same in by_shape.items() for i in range(0, len(same), most)]

    def padded(self, sizes: Sequence[Size]) -> Size:
        height, width = (-(-max(sides) // self.pad_multiple) * self.pad_multiple for sides in zip(*sizes, strict=True))
        return height, width
