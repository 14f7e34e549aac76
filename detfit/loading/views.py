"""What the model is shown of an image at inference: all of it, or overlapping tiles."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from detfit.config.schema import Tiles
from detfit.loading.augment import TransformParams
from detfit.structures.geometry import Resize, Size

Region = tuple[int, int, int, int]
"""x1 y1 x2 y2, in an image's own pixels."""


class View(NamedTuple):
    position: int
    original: Size
    region: Region
    views: int = 1  # of the same image, this one included

    def size(self, resize: Resize) -> Size:
        x1, y1, x2, y2 = self.region
        fits_a_tile = max(x2 - x1, y2 - y1) <= (resize.tile or 0)
        return (resize if fits_a_tile else resize.whole).resized((y2 - y1, x2 - x1))

    def transform(self, resize: Resize) -> TransformParams:
        """What `pixels` does, to the nearest pixel."""
        (x1, y1, x2, y2), size = self.region, self.size(resize)
        scales = np.divide(size, (y2 - y1, x2 - x1))
        height, width, top, left = np.rint([*scales * self.original, *scales * (y1, x1)]).astype(int).tolist()
        return TransformParams((height, width), size, top, left)

    def pixels(self, image: Image.Image, resize: Resize) -> Tensor:
        """(3, H, W) uint8."""
        size = self.size(resize)
        if resize.tile is None:
            return TransformParams(size, size, antialias=resize.antialias).image(image)
        # A file can differ in scale from its declared size. Pillow reads the region without copying the image.
        box = np.multiply(self.region, image.size * 2) / (self.original[::-1] * 2)
        return F.pil_to_tensor(image.resize(size[::-1], Image.Resampling.BILINEAR, tuple(box), reducing_gap=3))


def views_of(position: int, original: Size, tiles: Tiles | None) -> list[View]:
    """The tiles row by row, and then the whole image, which finds the objects that are larger than a tile."""
    height, width = original
    regions = [(0, 0, width, height)]
    if tiles and tiles.size and max(original) > tiles.size:
        spans = product(*(_spans(side, tiles.size, tiles.overlap) for side in original))
        regions = [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in spans]
        if tiles.whole_image:
            regions.append((0, 0, width, height))
    return [View(position, original, region, len(regions)) for region in regions]


def _spans(length: int, tile: int, overlap: float) -> list[tuple[int, int]]:
    """The fewest that overlap enough, spread evenly, so that none hangs over the edge."""
    tile = min(tile, length)
    count = 1 + math.ceil((length - tile) / (tile * (1 - overlap)))
    return [(start, start + tile) for start in np.linspace(0, length - tile, count).round().astype(int).tolist()]
