"""From a position in a split to pixels and targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from torchvision.transforms.v2 import functional as F

from detfit.datasets.index import Split
from detfit.datasets.masks import polygon_rle, segmentation
from detfit.images.blocks import read_window
from detfit.images.decoding import decode
from detfit.loading.augment import TransformParams, fit_boxes_to_masks
from detfit.loading.own_datasets import Item, OpenDatasets
from detfit.structures.batches import ImageTruth, Sample
from detfit.structures.geometry import Size
from detfit.structures.rle import rle_edges
from detfit.structures.run_lengths import edges_of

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
    _own: OpenDatasets = field(default_factory=OpenDatasets)

    def image(self, position: int, longest: int = 0) -> Image.Image:
        """Inference decodes in full, so that a file and its pixels in memory give the same result."""
        if item := self._own.item(self.split, position):
            return F.to_pil_image(item.image)
        split = self.split
        return decode(split.path(position), split.size(position), self.apply_exif, longest, split.scaling)

    def sample(self, position: int, transform: TransformParams, seed: int = 0) -> Sample:
        """`seed` is the sample's in its step. A user's dataset draws its own augmentation from it."""
        size, unlabelled = self.split.size(position), self._unlabelled(position)
        if item := self._own.item(self.split, position, seed):
            # The truth comes from the same read as the pixels, and the dataset may have changed their shape.
            transform = transform.fitted_to((item.image.shape[1], item.image.shape[2]), size)
            image = transform.image(F.to_pil_image(item.image))
            return Sample(image, position, self._own_target(item, position, transform), seed, unlabelled)
        if self.tiled:
            path, box = self.split.path(position), transform.window(size).tolist()
            window = read_window(path, size, self.apply_exif, box, transform.size, self.split.scaling)
            image = transform.finish(F.pil_to_tensor(window))
        else:
            image = transform.image(self.image(position, max(transform.resized)))
        return Sample(image, position, self.target(position, transform), seed, unlabelled)

    def _unlabelled(self, position: int) -> frozenset[int]:
        """A mirror turns an unlabelled class into its partner."""
        own = self.split.source(position).unlabelled
        return own if self.flipped_labels is None else own | {int(self.flipped_labels[label]) for label in own}

    def target(self, position: int, transform: TransformParams) -> ImageTruth:
        objects, rows, original = self.split.objects, self.split.object_rows(position), self.split.size(position)
        origins, extents = objects.boxes[rows, :2], objects.boxes[rows, 2:]
        whole, visible = self._moved(np.hstack([origins, origins + extents]), original, transform)
        masks = self._masks(rows[visible], original, transform) if self.masks else None
        return self._truth(whole[visible], objects.labels[rows[visible]], masks, transform)

    def _own_target(self, item: Item, position: int, transform: TransformParams) -> ImageTruth:
        objects, original = item.objects, (item.image.shape[1], item.image.shape[2])
        known = {own: label for label, own in enumerate(self.split.source(position).category_ids)}
        labels = np.array([known.get(own, -1) for own in objects.labels.tolist()], np.int64)
        whole, visible = self._moved(objects.boxes.double().numpy(), original, transform)
        # The index has no crowd regions left under data.crowd_as_objects.
        kept = visible & (labels >= 0) & ~(item.crowd & self.split.objects.crowd.any())
        masks = None
        if self.masks:
            drawn = np.zeros((len(kept), 1, 1)) if objects.masks is None else objects.masks.numpy()
            masks = [transform.mask(edges_of(mask), original) if mask.any() else None for mask in drawn[kept]]
        return self._truth(whole[kept], labels[kept], masks, transform)

    def _moved(self, corners: np.ndarray, original: Size, transform: TransformParams) -> tuple[np.ndarray, np.ndarray]:
        """The boxes, not yet clipped to the crop, and which of them can be seen in it."""
        points = transform.points(corners.reshape(-1, 2, 2), original)
        whole = np.hstack([points.min(axis=1), points.max(axis=1)])
        boxes = _clipped(whole, transform.size)
        visible = np.all(boxes[:, 2:] > boxes[:, :2], axis=1)
        if self.tiled:  # a step on the whole image shrinks small objects to nothing, and they are the tiles' to find
            visible &= (whole[:, 2:] - whole[:, :2]).max(axis=1) >= _LEAST_PIXELS_UNDER_TILES
        return whole, visible

    def _truth(
        self,
        whole: np.ndarray,
        labels: np.ndarray,
        masks: Sequence[np.ndarray | None] | None,
        transform: TransformParams,
    ) -> ImageTruth:
        boxes = _clipped(whole, transform.size)
        if transform.flip and self.flipped_labels is not None:
            labels = self.flipped_labels[labels]
        if masks is None:
            return ImageTruth(boxes, labels, None, transform.size)
        cut = np.array([mask is not None for mask in masks], bool) & (np.abs(whole - boxes) > _CUT_PIXELS).any(axis=1)
        edges = [np.zeros(0, np.int64) if mask is None else mask for mask in masks]
        return fit_boxes_to_masks(ImageTruth(boxes, labels, edges, transform.size), cut)

    def _masks(self, rows: np.ndarray, original: Size, transform: TransformParams) -> list[np.ndarray | None]:
        """Each object's edges, or None if it has only a box."""
        masks, outlines = {}, {}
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


def _clipped(boxes: np.ndarray, size: Size) -> np.ndarray:
    return boxes.clip(0, size[::-1] * 2).astype(np.float32)
