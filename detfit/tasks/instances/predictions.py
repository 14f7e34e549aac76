"""One image's detections, from all its views."""

from detfit.images.views import View
from detfit.structures.detections import Detections
from detfit.structures.geometry import Size
from detfit.structures.rows import Row
from detfit.tasks.instances.rows import detection_rows
from detfit.tasks.instances.seams import merge_views
from detfit.tasks.prediction import Prediction

__all__ = ["Merger", "Prediction"]


class Merger:
    def __init__(self, overlap: float) -> None:
        self._overlap = overlap
        self._found: list[tuple[View, list[Row]]] = []
        self._whole_pixel = 1.0

    def add(self, view: View, found: Detections, size: Size) -> None:
        self._found.append((view, detection_rows(found, view.position, size, view.original, view.region)))
        if not view.is_tile:
            self._whole_pixel = max(view.original) / max(size)

    def rows(self) -> list[Row]:
        return merge_views(self._found, self._overlap, self._whole_pixel)
