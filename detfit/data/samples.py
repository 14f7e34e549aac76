"""From a position in a split to pixels and targets."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from detfit.data.augment import View, fit_boxes_to_masks
from detfit.data.images import decode
from detfit.data.index import Split
from detfit.data.masks import polygon_rle, rle_pixels, segmentation
from detfit.structures import Instances, Sample

_CUT_PIXELS = 1.0  # a box that loses more than this to a crop is fitted to its mask again


def as_tensor(image: Image.Image) -> Tensor:
    """(3, H, W) uint8."""
    return F.pil_to_tensor(image)


@dataclass(frozen=True)
class SampleReader:
    """Reads a split's images through a `View`. Raises `UnreadableImageError` for a missing or damaged file."""

    split: Split
    apply_exif: bool
    masks: bool = False
    flipped_labels: np.ndarray | None = None

    def image(self, position: int, view: View, longest: int = 0) -> Tensor:
        path, declared = self.split.path(position), self.split.size(position)
        return view.image(as_tensor(decode(path, declared, self.apply_exif, longest)))

    def sample(self, position: int, view: View, seed: int = 0) -> Sample:
        """For training. Inference decodes in full, so that a file and its pixels in memory give the same result."""
        return Sample(self.image(position, view, max(view.resized)), position, self.target(position, view), seed)

    def target(self, position: int, view: View) -> Instances:
        objects, rows = self.split.objects, self.split.object_rows(position)
        origins, extents = objects.boxes[rows, :2], objects.boxes[rows, 2:]
        points = view.points(np.stack([origins, origins + extents], axis=1), self.split.size(position))
        whole = np.hstack([points.min(axis=1), points.max(axis=1)])
        boxes = whole.clip(0, view.size[::-1] * 2).astype(np.float32)
        visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        rows, boxes, whole = rows[visible], boxes[visible], whole[visible]

        labels = objects.labels[rows]
        if view.flip and self.flipped_labels is not None:
            labels = self.flipped_labels[labels]
        if not self.masks:
            return Instances(torch.from_numpy(boxes), torch.from_numpy(labels))
        masks = torch.zeros((len(rows), *view.size), dtype=torch.uint8)
        has_mask = np.array(
            [self._draw_mask(mask, row, position, view) for mask, row in zip(masks, rows, strict=True)], bool
        )
        cut = has_mask & (np.abs(whole - boxes) > _CUT_PIXELS).any(axis=1)
        return fit_boxes_to_masks(
            Instances(torch.from_numpy(boxes), torch.from_numpy(labels), masks), torch.from_numpy(cut)
        )

    def _draw_mask(self, canvas: Tensor, row: int, position: int, view: View) -> bool:
        original = self.split.size(position)
        stored = segmentation(self.split.objects, row, original)
        if isinstance(stored, dict):
            canvas.copy_(view.mask(torch.from_numpy(rle_pixels(stored))))
        elif stored is not None:
            # Moving the corners and drawing once is both sharper and cheaper than resizing pixels.
            parts = [view.points(np.reshape(part, (-1, 2)), original).ravel().tolist() for part in stored]
            canvas.copy_(torch.from_numpy(rle_pixels(polygon_rle(parts, view.size))))
        return stored is not None
