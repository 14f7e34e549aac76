"""What the model is shown of an image at inference: all of it, or overlapping tiles."""

import math
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from detfit.structures.geometry import Resize, Size

Region = tuple[int, int, int, int]
"""x1 y1 x2 y2, in an image's own pixels."""


class Tiling(Protocol):
    """The keys of `tiles`."""

    @property
    def size(self) -> int | None: ...
    @property
    def overlap(self) -> float: ...
    @property
    def whole_image(self) -> float: ...


class View(NamedTuple):
    position: int
    original: Size
    region: Region
    views: int = 1  # of the same image, this one included

    @property
    def is_tile(self) -> bool:
        return self.region != (0, 0, *self.original[::-1])

    @property
    def sides(self) -> Size:
        x1, y1, x2, y2 = self.region
        return y2 - y1, x2 - x1

    def size(self, resize: Resize) -> Size:
        """At which the model sees it."""
        return resize.of_view(self.sides)

    def pixels(self, image: Image.Image, size: Size) -> Image.Image:
        # A file can differ in scale from its declared size. Pillow reads the region without copying the image.
        box = np.multiply(self.region, image.size * 2) / (self.original[::-1] * 2)
        return image.resize(size[::-1], Image.Resampling.BILINEAR, tuple(box), reducing_gap=3)


def views_of(position: int, original: Size, tiles: Tiling | None) -> list[View]:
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
