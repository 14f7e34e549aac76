"""Augmentation as data: `TransformParams` are drawn first, without touching pixels, and applied later.

Every rank can therefore work out the size of every image in a step, and pad to the same shape.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from detfit.config.schema import Augment
from detfit.structures.batches import ImageTruth, Sample
from detfit.structures.geometry import Resize, Size
from detfit.structures.run_lengths import bounds_of, edges_of, window_of


@dataclass(frozen=True)
class TransformParams:
    """Resize to `resized`, crop `size` at (`top`, `left`), flip, then jitter the colours."""

    resized: Size
    size: Size
    top: int = 0
    left: int = 0
    flip: bool = False
    colour: tuple[float, float, float] | None = None  # brightness, contrast and saturation factors
    antialias: bool = True

    @classmethod
    def plain(cls, original: Size, resize: Resize) -> "TransformParams":
        return cls(resize.resized(original), resize.resized(original), antialias=resize.antialias)

    @classmethod
    def draw(
        cls,
        original: Size,
        boxes: np.ndarray,
        resize: Resize,
        scale: float,
        config: Augment,
        random: np.random.Generator,
        limit: Size | None = None,
    ) -> "TransformParams":
        """`boxes` are the image's objects, as (N, 4) x, y, width, height in the original's pixels."""
        resized, size = resize.resized(original, scale), window_size(original, resize, scale, config)
        size = (min(size[0], limit[0]), min(size[1], limit[1])) if limit else size
        top, left = (int(random.integers(whole - part + 1)) for whole, part in zip(resized, size, strict=True))
        if config.crop_at_object and len(boxes) and random.random() < config.crop_at_object:
            origin, extent = random.choice(boxes).reshape(2, 2)[:, ::-1] * resized / original
            # The window holds the whole object, or lies within one that is larger.
            corner = origin + random.random(2) * (extent - size)
            top, left = corner.round().clip(0, np.subtract(resized, size)).astype(int).tolist()
        flip = random.random() < config.flip
        brightness, contrast, saturation = random.uniform(1 - config.colour, 1 + config.colour, 3).tolist()
        colour = (brightness, contrast, saturation) if config.colour else None
        return cls(resized, size, top, left, flip, colour, resize.antialias)

    def fitted_to(self, actual: Size, planned: Size) -> "TransformParams":
        """For an image of another size than these were drawn for. It keeps its shape, and takes no more room."""
        if actual == planned:
            return self
        factor = min(self.resized[0] / actual[0], self.resized[1] / actual[1])
        height, width = (max(1, round(side * factor)) for side in actual)
        size = min(self.size[0], height), min(self.size[1], width)
        top, left = min(self.top, height - size[0]), min(self.left, width - size[1])
        return replace(self, resized=(height, width), size=size, top=top, left=left)

    def image(self, original: Image.Image) -> Tensor:
        """(3, H, W) uint8."""
        image = F.resize_image(F.pil_to_tensor(original), list(self.resized), antialias=self.antialias)
        return self.finish(F.crop_image(image, self.top, self.left, *self.size))

    def window(self, original: Size) -> np.ndarray:
        """The crop as x1 y1 x2 y2 in the original's pixels."""
        corners = (self.left, self.top, self.left + self.size[1], self.top + self.size[0])
        return np.multiply(corners, original[::-1] * 2) / (self.resized[::-1] * 2)

    def finish(self, window: Tensor) -> Tensor:
        """What follows the crop."""
        window = F.horizontal_flip_image(window) if self.flip else window
        return window if self.colour is None else jitter_colours(window, *self.colour)

    def mask(self, edges: np.ndarray, original: Size) -> np.ndarray:
        """Apply to a mask's edges. Only the object's own pixels are drawn, however large its image is."""
        scales = np.divide(self.resized[::-1] * 2, original[::-1] * 2)
        corner, outward = np.array([self.left, self.top] * 2), np.array([-1, -1, 1, 1])
        near = outward * np.ceil(outward * (bounds_of(edges, original[0]) * scales) + 1)
        x1, y1, x2, y2 = (near - corner).clip(0, self.size[::-1] * 2).astype(int).tolist()
        inside = np.zeros(self.size, bool)
        if x2 > x1 and y2 > y1:
            box = np.add(corner, (x1, y1, x2, y2)) / scales
            reach = outward * np.ceil(outward * box + np.maximum(1, 1 / scales) + 1)  # of the resampling
            read = reach.clip(0, original[::-1] * 2).astype(int)
            pixels = Image.fromarray(255 * window_of(edges, original[0], read))
            within = (box - np.tile(read[:2], 2)).clip(0, pixels.size * 2)
            coverage = pixels.resize((x2 - x1, y2 - y1), Image.Resampling.BILINEAR, tuple(within))
            inside[y1:y2, x1:x2] = np.asarray(coverage) > 127
        return edges_of(inside[:, ::-1] if self.flip else inside)

    def points(self, points: np.ndarray, original: Size) -> np.ndarray:
        """Apply to (..., 2) x, y. The result may lie outside the crop."""
        moved = points * (self.resized[1] / original[1], self.resized[0] / original[0]) - (self.left, self.top)
        return moved * (-1, 1) + (self.size[1], 0) if self.flip else moved


def jitter_colours(image: Tensor, brightness: float, contrast: float, saturation: float) -> Tensor:
    """The pixels of torchvision's three `adjust_*` in this order, in a quarter of their time.

    It stays in one float buffer with a plane for each channel. NumPy's casts are the faster ones.
    """
    pixels = torch.from_numpy(image.numpy().astype(np.float32, order="C"))

    def grey() -> Tensor:
        return pixels[0].mul(0.2989).add_(pixels[1], alpha=0.587).add_(pixels[2], alpha=0.114).floor_()

    def blend(other: Tensor, factor: float) -> Tensor:
        return pixels.mul_(factor).add_(other, alpha=1 - factor).clamp_(0, 255)

    pixels.mul_(brightness).clamp_(max=255).floor_()
    blend(grey().mean(), contrast).floor_()
    return torch.from_numpy(blend(grey(), saturation).numpy().astype(np.uint8))


def window_size(original: Size, resize: Resize, scale: float, config: Augment) -> Size:
    """What is left of a scaled image after the crop."""
    height, width = resize.resized(original, scale)
    is_square = config.crop is not None or resize.tile
    limit = (math.ceil((config.crop or 1) * resize.size),) * 2 if is_square else resize.resized(original)
    return min(height, limit[0]), min(width, limit[1])


def fit_boxes_to_masks(truth: ImageTruth, cut: np.ndarray) -> ImageTruth:
    """Shrink the boxes of the objects that were `cut` to what is left of their masks; drop those with nothing left."""
    assert truth.masks is not None
    remains, boxes = np.array([len(edges) > 0 for edges in truth.masks], bool), truth.boxes.copy()
    for number in np.flatnonzero(cut & remains):
        boxes[number] = bounds_of(truth.masks[number], truth.size[0])
    return replace(truth, boxes=boxes)[remains | ~cut]


def copy_paste(sample: Sample, donor: Sample, random: np.random.Generator) -> Sample:
    """Paste a random half of the donor's objects onto `sample`, where the two overlap with their corners aligned."""
    target, offered = sample.target, donor.target
    assert isinstance(target, ImageTruth) and isinstance(offered, ImageTruth)
    chosen = random.random(len(offered.labels)) < 0.5
    if not chosen.any():
        return sample
    own, drawn = target.instances().masks, offered.instances().masks
    assert own is not None and drawn is not None
    chosen |= _covered_by(drawn, chosen)
    pasted, added = offered[chosen], F.crop_image(drawn[torch.from_numpy(chosen)], 0, 0, *target.size)
    covered = added.any(dim=0).bool()
    hidden = (own & covered).flatten(1).any(dim=1).bool().numpy()
    masks = [edges_of(mask.numpy()) for mask in (*(own & ~covered), *added)]
    joined = ImageTruth(np.r_[target.boxes, pasted.boxes], np.r_[target.labels, pasted.labels], masks, target.size)
    image = torch.where(covered, F.crop_image(donor.image, 0, 0, *target.size), sample.image)
    return replace(sample, image=image, target=fit_boxes_to_masks(joined, np.r_[hidden, np.ones(len(added), bool)]))


def _covered_by(masks: Tensor, chosen: np.ndarray) -> np.ndarray:
    """Which objects lie mostly on the `chosen` ones. A car's wheel is pasted with it, and so needs its label."""
    pixels = masks.flatten(1).numpy().astype(bool)
    shared = pixels[:, pixels[chosen].any(axis=0)]
    return 2 * shared.sum(axis=1) > pixels.sum(axis=1)
