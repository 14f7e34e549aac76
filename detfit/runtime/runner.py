"""From images to COCO rows: cut the tiles, raise the model's caps where they are reached, and merge."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from detfit.images.views import View, views_of
from detfit.structures.detections import Detections
from detfit.structures.geometry import Size
from detfit.structures.rows import Row
from detfit.tasks.card import ModelCard
from detfit.tasks.merging import RowCollector

CAPPED = "may have more objects than the model can find in one pass"
CAPPED_REMEDY = (
    "Set tiles.size to smaller tiles, or for an ONNX file export with that or a larger model.max_detections."
)

_GROWTH = 4
_MOST_DETECTIONS = 10_000  # of one pass
_LIKELY_OBJECT = 0.25  # a score. Under it, more proposals would only give more false alarms


class Cap(NamedTuple):
    detections: int  # the most that a pass gives
    capacity: int  # from this many objects on, a pass may lose some


class Pass(NamedTuple):
    view: View
    found: Detections
    size: Size  # at which the model saw the view


class Found(NamedTuple):
    rows: list[Row]  # the surest first, with labels for category ids
    capped: bool


def rising_caps(first: int, capacity: Callable[[int], int]) -> list[Cap]:
    """From `first` detections on, for as long as more of them help."""
    caps, most = [Cap(first, capacity(first))], first * _GROWTH
    while most <= _MOST_DETECTIONS:
        if capacity(most) > caps[-1].capacity:
            caps.append(Cap(most, capacity(most)))
        most *= _GROWTH
    return caps


class Runner(ABC):
    """A subclass has the network."""

    def __init__(self, card: ModelCard, caps: Sequence[Cap]) -> None:
        self.card, self.caps = card, caps

    @abstractmethod
    def passes(self, views: list[View], images: Sequence[Image.Image], most: int, least_score: float) -> Iterator[Pass]:
        """In any order. A view's position is that of its image. Detections under `least_score` may be left out."""

    def find(self, images: Sequence[Image.Image], threshold: float, least_score: float) -> list[Found]:
        """Each image's rows from `least_score` on. A view is run again if a cap may have cut one over `threshold`."""
        tiles, collector = self.card.tiles, RowCollector(self.card.task, self.card.tiles.overlap)
        views = [view for n, image in enumerate(images) for view in views_of(n, (image.height, image.width), tiles)]
        rows: dict[int, list[Row]] = {}
        capped = set()
        for cap in self.caps:
            crowded = []
            # A piece under the threshold can belong to an object that is over it.
            for done in self.passes(views, images, cap.detections, 0 if tiles.size else least_score):
                is_reached = self._is_reached(cap, done, threshold)
                if is_reached and cap != self.caps[-1]:
                    crowded.append(done.view)
                    continue
                if is_reached:
                    capped.add(done.view.position)
                rows |= collector.add([done])
            if not (views := crowded):
                break
        return [Found(self._reported(rows[n], least_score), n in capped) for n in range(len(images))]

    def rows_to_score(self, image: Image.Image, position: int, size: Size, most: int) -> list[Row]:
        """As in validation: at all scores, under a cap that suits the dataset, and in pixels of the declared `size`."""
        passes = self.passes(views_of(0, size, self.card.tiles), [image], most, 0)
        (rows,) = RowCollector(self.card.task, self.card.tiles.overlap).add(passes).values()
        return [row | {"image_id": position} for row in rows]

    def _is_reached(self, cap: Cap, done: Pass, threshold: float) -> bool:
        is_beside_tiles = done.view.views > 1 and not done.view.is_tile  # it only has to find the large objects
        if self.card.thresholds is None or is_beside_tiles:
            return False
        kept, likely = ((done.found.scores >= least).sum() for least in (threshold, max(threshold, _LIKELY_OBJECT)))
        if self.card.max_detections and kept >= self.card.max_detections:
            return False
        # At a threshold of 0, a model with queries always fills its last cap.
        is_full = kept >= cap.detections and (threshold > 0 or cap != self.caps[-1])
        return bool(is_full or likely >= cap.capacity)

    def _reported(self, rows: list[Row], least_score: float) -> list[Row]:
        wanted = self.card.wanted
        rows = [row for row in rows if wanted is None or row["category_id"] in wanted]
        return sorted((row for row in rows if row["score"] >= np.float32(least_score)), key=lambda row: -row["score"])
