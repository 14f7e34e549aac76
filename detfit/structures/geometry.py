"""The sizes of images, and how a model wants them scaled and padded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

Size = tuple[int, int]
"""(height, width) in pixels."""

PAD_MULTIPLE = 32
LONG_SIDE_CAP = 1333 / 800  # the COCO convention, when the short side is scaled


@dataclass(frozen=True)
class Resize:
    """How a model wants its images: which side is scaled to `size`, and the multiple they are padded to.

    With `tile`, the scale is the same for every image: that many of its pixels become `size`.
    """

    rule: Literal["longest", "shortest", "stretch"]
    size: int
    pad_multiple: int = PAD_MULTIPLE
    antialias: bool = True
    tile: int | None = None

    @property
    def whole(self) -> "Resize":
        return replace(self, tile=None)

    def resized(self, original: Size, scale: float = 1.0) -> Size:
        height, width = original
        size = self.size * scale
        if self.rule == "stretch" and not self.tile:
            return max(1, round(size)), max(1, round(size))
        factor = size / (self.tile or max(original))
        if self.rule == "shortest" and not self.tile:
            factor = min(size / min(original), factor * LONG_SIDE_CAP)
        return max(1, round(height * factor)), max(1, round(width * factor))

    def of_view(self, sides: Size, canvas: Size | None = None) -> Size:
        """For inference: what fits a tile gets the tiles' scale, and anything larger is shown whole.

        It is shrunk further if it would not fit the `canvas` of a graph with fixed shapes.
        """
        height, width = (self if max(sides) <= (self.tile or 0) else self.whole).resized(sides)
        factor = min(1, canvas[0] / height, canvas[1] / width) if canvas else 1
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
