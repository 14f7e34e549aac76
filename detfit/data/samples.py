"""From a position in a split to pixels and targets."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from torchvision.transforms.v2 import functional as F

from detfit.data.augment import TransformParams, fit_boxes_to_masks
from detfit.data.blocks import read_window
from detfit.data.images import decode
from detfit.data.index import Split
from detfit.data.masks import polygon_rle, rle_edges, segmentation
from detfit.structures import ImageTruth, Sample

_CUT_PIXELS = 1.0  # a box that loses more than this to a crop is fitted to its mask again
_LEAST_PIXELS_UNDER_TILES = 2


@dataclass(frozen=True)
class SampleReader:
    """Reads a split's images and truth. Raises `UnreadableImageError` for a missing or damaged file."""

    split: Split
    apply_exif: bool
    masks: bool = False
    flipped_labels: np.ndarray | None = None
    tiled: bool = False

    def image(self, position: int, longest: int = 0) -> Image.Image:
        """Inference decodes in full, so that a file and its pixels in memory give the same result."""
        return decode(self.split.path(position), self.split.size(position), self.apply_exif, longest)

    def sample(self, position: int, transform: TransformParams, seed: int = 0) -> Sample:
        if self.tiled:
            path, size = self.split.path(position), self.split.size(position)
            window = read_window(path, size, self.apply_exif, transform.window(size).tolist(), transform.size)
            image = transform.finish(F.pil_to_tensor(window))
        else:
            image = transform.image(self.image(position, max(transform.resized)))
        return Sample(image, position, self.target(position, transform), seed)

    def target(self, position: int, transform: TransformParams) -> ImageTruth:
        objects, rows = self.split.objects, self.split.object_rows(position)
        origins, extents = objects.boxes[rows, :2], objects.boxes[rows, 2:]
        points = transform.points(np.stack([origins, origins + extents], axis=1), self.split.size(position))
        whole = np.hstack([points.min(axis=1), points.max(axis=1)])
        boxes = whole.clip(0, transform.size[::-1] * 2).astype(np.float32)
        visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        if self.tiled:  # a step on the whole image shrinks small objects to nothing, and they are the tiles' to find
            visible &= (whole[:, 2:] - whole[:, :2]).max(axis=1) >= _LEAST_PIXELS_UNDER_TILES
        rows, boxes, whole = rows[visible], boxes[visible], whole[visible]

        labels = objects.labels[rows]
        if transform.flip and self.flipped_labels is not None:
            labels = self.flipped_labels[labels]
        if not self.masks:
            return ImageTruth(boxes, labels, None, transform.size)
        masks = self._masks(rows, position, transform)
        cut = np.array([mask is not None for mask in masks], bool) & (np.abs(whole - boxes) > _CUT_PIXELS).any(axis=1)
        edges = [np.zeros(0, np.int64) if mask is None else mask for mask in masks]
        return fit_boxes_to_masks(ImageTruth(boxes, labels, edges, transform.size), cut)

    def _masks(self, rows: np.ndarray, position: int, transform: TransformParams) -> list[np.ndarray | None]:
        """Each object's edges, or None if it has only a box."""
        original, masks, outlines = self.split.size(position), {}, {}
        for row in rows:
            stored = segmentation(self.split.objects, row, original)
            if isinstance(stored, dict):
                masks[row] = transform.mask(rle_edges([stored])[0], original)
            elif stored is not None:
                # Moving the corners and tracing the outline once is both sharper and cheaper than resizing pixels.
                parts = [transform.points(np.array(part).reshape(-1, 2), original).ravel().tolist() for part in stored]
                outlines[row] = polygon_rle(parts, transform.size)
        masks |= zip(outlines, rle_edges(list(outlines.values())), strict=True)
        return [masks.get(row) for row in rows]
