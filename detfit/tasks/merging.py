"""From what a model finds in an image's views to that image's COCO rows."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any, Protocol

from detfit.images.views import View
from detfit.structures.detections import Detections
from detfit.structures.geometry import Size
from detfit.structures.rows import Row


class Merger(Protocol):
    """One image's. Each task has its own, which is made with the least overlap of the tiles."""

    def add(self, view: View, found: Detections, size: Size) -> None:
        """`size` is that at which the model saw the view."""

    def rows(self) -> list[Row]:
        """In the image's own pixels, with its position and the model's labels for ids."""


def predictions_of(task: str) -> Any:
    """The module with its `Merger` and its `Prediction`. Unlike `Task`, it needs only NumPy and Pillow."""
    return import_module(f"detfit.tasks.{task}.predictions")


class RowCollector:
    """Takes the views of any number of images, and gives each image's rows once its views are all in."""

    def __init__(self, task: str, overlap: float) -> None:
        self._new_merger, self._overlap = predictions_of(task).Merger, overlap
        self._waiting: dict[int, tuple[Merger, int]] = {}

    def add(self, views: Iterable[tuple[View, Detections, Size]]) -> dict[int, list[Row]]:
        done = {}
        for view, found, size in views:
            merger, seen = self._waiting.pop(view.position, None) or (self._new_merger(self._overlap), 0)
            merger.add(view, found, size)
            if seen + 1 == view.views:
                done[view.position] = merger.rows()
            else:
                self._waiting[view.position] = merger, seen + 1
        return done
