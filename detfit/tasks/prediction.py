"""What a model has found in one image, for Python programs. A task's `predictions.py` may subclass it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from detfit.errors import UserError
from detfit.report.drawing import draw, shapes_of_rows
from detfit.structures.rle import rle_edges
from detfit.structures.rows import Row, corners_of
from detfit.structures.run_lengths import area_of, bounds_of, window_of

_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Prediction:
    """One image's detections, the surest first, in its own pixels. Masks are held as run lengths."""

    image: Image.Image
    _rows: list[Row]
    _classes: Sequence[str]
    _category_ids: Sequence[int | str]
    _has_masks: bool
    capped: bool = False  # the image may have more objects than the model can find in one pass
    _palette: Sequence[Sequence[int]] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        found = ", ".join(f"{name} {score:.2f}" for name, score in zip(self.names[:_SHOWN], self.scores, strict=False))
        more = f" and {len(self) - _SHOWN} more" if len(self) > _SHOWN else ""
        return f"Prediction({found}{more})"

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) x1 y1 x2 y2."""
        return corners_of(self._rows)

    @property
    def scores(self) -> np.ndarray:
        return np.array([row["score"] for row in self._rows])

    @property
    def names(self) -> list[str]:
        return [self._classes[row["category_id"]] for row in self._rows]

    @property
    def category_ids(self) -> list[int | str]:
        """As in the training set."""
        return [self._category_ids[row["category_id"]] for row in self._rows]

    @property
    def areas(self) -> np.ndarray | None:
        """(N,) pixels of each mask, or None from a model without masks."""
        return np.array([area_of(edges) for edges in self._edges], np.int64) if self._has_masks else None

    def mask(self, number: int) -> np.ndarray | None:
        """One detection's, (H, W) bool."""
        return self._drawn([self._edges[number]])[0] if self._has_masks else None

    @cached_property
    def masks(self) -> np.ndarray | None:
        """(N, H, W) bool, or None from a model without masks. For many objects in a large image, prefer `mask`."""
        return self._drawn(self._edges) if self._has_masks else None

    def to_coco(self, image_id: int | str) -> list[Row]:
        rows = zip(self._rows, self.category_ids, strict=True)
        return [row | {"image_id": image_id, "category_id": own} for row, own in rows]

    def to_supervision(self) -> Any:
        """As `supervision.Detections`, whose masks are compact too. `class_id` is a position in the model's classes."""
        try:
            import supervision
        except ImportError as error:
            raise UserError("to_supervision needs that library: pip install supervision") from error
        height, masks = self.image.height, None
        if self._has_masks and self._rows:
            bounds = np.array([bounds_of(edges, height) if len(edges) else (0, 0, 1, 1) for edges in self._edges])
            rles = [row["segmentation"] for row in self._rows]
            masks = supervision.CompactMask.from_coco_rle(rles, bounds - (0, 0, 1, 1), (height, self.image.width))
        labels, names = np.array([row["category_id"] for row in self._rows], int), np.array(self.names, str)
        return supervision.Detections(self.boxes, masks, self.scores, labels, data={"class_name": names})

    def draw(self) -> Image.Image:
        return draw(self.image, shapes_of_rows(self._rows, (self.image.height, self.image.width)), self._classes)

    @cached_property
    def _edges(self) -> list[np.ndarray]:
        return rle_edges([row["segmentation"] for row in self._rows])

    def _drawn(self, masks: list[np.ndarray]) -> np.ndarray:
        pixels = np.zeros((len(masks), self.image.height, self.image.width), bool)
        for canvas, edges in zip(pixels, masks, strict=True):
            if len(edges):
                x1, y1, x2, y2 = bounds = np.array(bounds_of(edges, self.image.height))
                canvas[y1:y2, x1:x2] = window_of(edges, self.image.height, bounds)
        return pixels
