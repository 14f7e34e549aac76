"""From a position in a split to pixels and targets."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detfit.data.augment import TransformParams, fit_boxes_to_masks
from detfit.data.images import decode
from detfit.data.index import Split
from detfit.data.masks import polygon_rle, rle_pixels, segmentation
from detfit.structures import Instances, Sample

_CUT_PIXELS = 1.0  # a box that loses more than this to a crop is fitted to its mask again


@dataclass(frozen=True)
class SampleReader:
    """Reads a split's images and truth. Raises `UnreadableImageError` for a missing or damaged file."""

    split: Split
    apply_exif: bool
    masks: bool = False
    flipped_labels: np.ndarray | None = None

    def image(self, position: int, longest: int = 0) -> Image.Image:
        """Inference decodes in full, so that a file and its pixels in memory give the same result."""
        return decode(self.split.path(position), self.split.size(position), self.apply_exif, longest)

    def sample(self, position: int, transform: TransformParams, seed: int = 0) -> Sample:
        image = transform.image(self.image(position, max(transform.resized)))
        return Sample(image, position, self.target(position, transform), seed)

    def target(self, position: int, transform: TransformParams) -> Instances:
        objects, rows = self.split.objects, self.split.object_rows(position)
        origins, extents = objects.boxes[rows, :2], objects.boxes[rows, 2:]
        points = transform.points(np.stack([origins, origins + extents], axis=1), self.split.size(position))
        whole = np.hstack([points.min(axis=1), points.max(axis=1)])
        boxes = whole.clip(0, transform.size[::-1] * 2).astype(np.float32)
        visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        rows, boxes, whole = rows[visible], boxes[visible], whole[visible]

        labels = objects.labels[rows]
        if transform.flip and self.flipped_labels is not None:
            labels = self.flipped_labels[labels]
        if not self.masks:
            return Instances(torch.from_numpy(boxes), torch.from_numpy(labels))
        masks = torch.zeros((len(rows), *transform.size), dtype=torch.uint8)
        drawn = [self._draw_mask(mask, row, position, transform) for mask, row in zip(masks, rows, strict=True)]
        cut = np.array(drawn, bool) & (np.abs(whole - boxes) > _CUT_PIXELS).any(axis=1)
        target = Instances(torch.from_numpy(boxes), torch.from_numpy(labels), masks)
        return fit_boxes_to_masks(target, torch.from_numpy(cut))

    def _draw_mask(self, canvas: Tensor, row: int, position: int, transform: TransformParams) -> bool:
        original = self.split.size(position)
        stored = segmentation(self.split.objects, row, original)
        if isinstance(stored, dict):
            canvas.copy_(transform.mask(torch.from_numpy(rle_pixels(stored))))
        elif stored is not None:
            # Moving the corners and drawing once is both sharper and cheaper than resizing pixels.
            parts = [transform.points(np.reshape(part, (-1, 2)), original).ravel().tolist() for part in stored]
            canvas.copy_(torch.from_numpy(rle_pixels(polygon_rle(parts, transform.size))))
        return stored is not None
