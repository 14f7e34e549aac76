"""The one loop from images to detections."""

from collections import defaultdict

import torch

from detfit.evaluation.rows import detection_rows
from detfit.inference.seams import merge_views
from detfit.loading.batches import RankBatch
from detfit.loading.views import View
from detfit.models.detector import Detector
from detfit.models.precision import autocast
from detfit.structures.batches import Instances
from detfit.structures.rows import Row


@torch.inference_mode()
def detect(
    model: Detector, item: RankBatch, precision: str, device: torch.device, least_score: float | None = None
) -> list[Instances]:
    """The detections of each of `item.views`, on the host, in pixels of the resized view."""
    detections = []
    for batch in item.batches:
        with autocast(precision, device):
            results = model.predict(batch.to(device))
        for found in results:
            kept = found if least_score is None or found.scores is None else found[found.scores >= least_score]
            detections.append(kept.to("cpu"))
    return detections


class RowCollector:
    """Turns what `detect` finds into COCO rows, in each image's own pixels and with the model's labels."""

    def __init__(self, overlap: float) -> None:
        self._overlap = overlap
        self._waiting: dict[int, list[tuple[View, list[Row]]]] = defaultdict(list)

    def add(self, item: RankBatch, detections: list[Instances]) -> dict[int, list[Row]]:
        """By position, the rows of the images whose views are now all in. Needs no device."""
        done, sizes = {}, [size for batch in item.batches for size in batch.sizes]
        for view, found, size in zip(item.views, detections, sizes, strict=True):
            rows = detection_rows(found, view.position, size, view.original, view.region)
            self._waiting[view.position].append((view, rows))
            if len(self._waiting[view.position]) == view.views:
                done[view.position] = merge_views(self._waiting.pop(view.position), self._overlap)
        return done
