"""Images and their objects as tensors: one sample, and the batch of one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from detfit.structures import run_lengths
from detfit.structures.geometry import Size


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
        return self._map(partial(_moved, device))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in vars(self).items() if tensor is not None})


@dataclass(frozen=True)
class ImageTruth:
    """One image's true objects in the loader: as in `Instances`, but each mask is its edges (`run_lengths`)."""

    boxes: np.ndarray
    labels: np.ndarray
    masks: list[np.ndarray] | None
    size: Size

    @classmethod
    def of(cls, target: Instances, size: Size) -> Self:
        target = target.to("cpu")
        masks = None if target.masks is None else [run_lengths.edges_of(mask) for mask in target.masks.numpy()]
        return cls(target.boxes.numpy(), target.labels.numpy(), masks, size)

    def __getitem__(self, kept: np.ndarray) -> Self:
        """`kept` is (N,) bool."""
        masks = None if self.masks is None else list(compress(self.masks, kept))
        return replace(self, boxes=self.boxes[kept], labels=self.labels[kept], masks=masks)

    def instances(self) -> Instances:
        return BatchTruth.of([self])[0]


@dataclass(frozen=True, eq=False)
class BatchTruth(Sequence[Instances]):
    """A batch's true objects in a few tensors, padded to the G objects of its fullest image, or to one.

    As a sequence, it gives each image's `Instances`. Their dense masks are drawn on first use, on the device.

    Attributes:
        boxes: (B, G, 4), zeros in the padding.
        labels: (B, G).
        has_mask: (B, G) bool.
        edges: The edges of all B * G masks, joined with `spacing`. None for a model without masks.
        counts: Each image's objects.
        first_edges: Where each image's edges begin, and then their total.
    """

    boxes: Tensor
    labels: Tensor
    has_mask: Tensor
    edges: Tensor | None
    spacing: int
    counts: list[int]
    first_edges: list[int]
    sizes: list[Size]

    @classmethod
    def of(cls, images: Sequence[ImageTruth]) -> Self:
        counts, sizes = [len(image.labels) for image in images], [image.size for image in images]
        shape, spacing = (len(images), max(1, *counts)), max(height * width for height, width in sizes) + 1
        boxes, labels, masks = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.int64), []
        for number, (image, count) in enumerate(zip(images, counts, strict=True)):
            boxes[number, :count], labels[number, :count] = image.boxes, image.labels
            masks += [*(image.masks or []), *[np.zeros(0, np.int64)] * shape[1]][: shape[1]]
        lengths = np.reshape([len(edges) for edges in masks], shape)
        edges = None if images[0].masks is None else torch.from_numpy(run_lengths.joined(masks, spacing))
        padded = torch.from_numpy(boxes), torch.from_numpy(labels), torch.from_numpy(lengths > 0)
        return cls(*padded, edges, spacing, counts, [0, *lengths.sum(axis=1).cumsum().tolist()], sizes)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, selection: Any) -> Any:
        return self._instances[selection]

    def part(self, images: slice) -> Self:
        """Of some images in a row, padded only to the fullest of those. No mask is drawn."""
        first, stop, _ = images.indices(len(self))
        objects, first_edges = max(1, *self.counts[images]), self.first_edges[first : stop + 1]
        boxes, labels, has_mask = (own[images, :objects] for own in (self.boxes, self.labels, self.has_mask))
        edges = None
        if self.edges is not None:
            own, image_spacing = self.edges[first_edges[0] : first_edges[-1]], self.labels.shape[1] * self.spacing
            edges = (own // image_spacing - first) * objects * self.spacing + own % image_spacing
        starts = [start - first_edges[0] for start in first_edges]
        return type(self)(boxes, labels, has_mask, edges, self.spacing, self.counts[images], starts, self.sizes[images])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(own) for name, own in vars(self).items() if isinstance(own, Tensor)}
        return replace(self, **changed)

    @cached_property
    def _instances(self) -> list[Instances]:
        images = []
        for number, (count, (first, stop)) in enumerate(zip(self.counts, pairwise(self.first_edges), strict=True)):
            masks = None
            if self.edges is not None:
                edges = self.edges[first:stop] - number * self.labels.shape[1] * self.spacing
                masks = _drawn_masks(edges, count, self.spacing, *self.sizes[number])
            images.append(Instances(self.boxes[number, :count], self.labels[number, :count], masks))
        return images


@dataclass(frozen=True)
class Sample:
    """One resized image: (3, height, width) uint8 RGB, with its truth and seed when it is trained on."""

    image: Tensor
    position: int
    target: ImageTruth | Instances | None = None
    seed: int = 0
    unlabelled: frozenset[int] = frozenset()  # classes that it may show without a label


@dataclass(frozen=True)
class Batch:
    """The images of one forward pass.

    Attributes:
        images: (B, 3, H, W) uint8 RGB, padded with zeros at the right and the bottom.
        sizes: Each image's size before padding.
        targets: Each image's truth; empty at inference.
        seeds: A seed for each image's random draws, which does not depend on the rank or on the other images.
        positions: Each image's position in its split.
        unlabelled: For each image, the classes that its source does not label. They are no background there.
    """

    images: Tensor
    sizes: list[Size]
    targets: Sequence[Instances]
    seeds: list[int]
    positions: list[int]
    unlabelled: Sequence[frozenset[int]] = ()

    @classmethod
    def collate(cls, samples: Sequence[Sample], padded: Size) -> Self:
        images = torch.zeros((len(samples), 3, *padded), dtype=torch.uint8)
        sizes = [(sample.image.shape[1], sample.image.shape[2]) for sample in samples]
        for canvas, sample, (height, width) in zip(images, samples, sizes, strict=True):
            canvas[:, :height, :width] = sample.image
        truths = [
            ImageTruth.of(sample.target, size) if isinstance(sample.target, Instances) else sample.target
            for sample, size in zip(samples, sizes, strict=True)
            if sample.target is not None
        ]
        targets = BatchTruth.of(truths) if truths else []
        seeds, positions = [sample.seed for sample in samples], [sample.position for sample in samples]
        return cls(images, sizes, targets, seeds, positions, [sample.unlabelled for sample in samples])

    def __len__(self) -> int:
        return len(self.sizes)

    def parts(self, most: int) -> list[Self]:
        """Batches of at most that many images, with the same padding."""
        if len(self) <= most:
            return [self]
        return [self._part(slice(first, first + most)) for first in range(0, len(self), most)]

    def _part(self, images: slice) -> Self:
        own = self.targets
        targets = own.part(images) if isinstance(own, BatchTruth) else own[images]
        listed = {name: getattr(self, name)[images] for name in ("images", "sizes", "seeds", "positions", "unlabelled")}
        return replace(self, targets=targets, **listed)

    def unlabelled_mask(self, class_count: int) -> Tensor | None:
        """`unlabelled` as (B, C) bool on the images' device, or None if every image has every class labelled."""
        if not any(self.unlabelled):
            return None
        flags = [[label in own for label in range(class_count)] for own in self.unlabelled]
        return on_device(flags, self.images.device)

    @property
    def truth(self) -> BatchTruth:
        """`targets` in padded form, which is how the loader makes them."""
        if isinstance(self.targets, BatchTruth):
            return self.targets
        truth = BatchTruth.of([ImageTruth.of(*image) for image in zip(self.targets, self.sizes, strict=True)])
        return truth.map(partial(_moved, self.images.device))

    def to(self, device: torch.device | str) -> Self:
        return self._map(partial(_moved, device))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        own = self.targets
        targets = own.map(change) if isinstance(own, BatchTruth) else [target._map(change) for target in own]
        return replace(self, images=change(self.images), targets=targets)


def on_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """`torch.tensor(values, device=device)` would wait until the device has done all that it was given."""
    return _moved(device, torch.tensor(values, device="cpu"))


def _moved(device: torch.device | str, tensor: Tensor) -> Tensor:
    # An asynchronous copy to the host could be read before it has arrived.
    return tensor.to(device, non_blocking=tensor.is_cpu)


def _drawn_masks(edges: Tensor, count: int, spacing: int, height: int, width: int) -> Tensor:
    """(count, height, width) uint8, from `run_lengths.joined` edges."""
    switches = edges.new_zeros(count * spacing, dtype=torch.uint8)
    switches.index_add_(0, edges, torch.ones_like(edges, dtype=torch.uint8))
    inside = switches.cumsum(0, dtype=torch.uint8).bitwise_and_(1)
    return inside.view(count, spacing)[:, : height * width].view(count, width, height).mT.contiguous()
