"""The one loop from images to detections."""

import torch

from detfit.data.batches import RankBatch
from detfit.evaluation.rows import detection_rows
from detfit.models.detector import Detector
from detfit.models.precision import autocast
from detfit.structures import Row


@torch.no_grad()
def detect(
    model: Detector, item: RankBatch, precision: str, device: torch.device, least_score: float | None = None
) -> dict[int, list[Row]]:
    """Each image's detections by its position, as COCO rows in its own pixels and with the model's labels."""
    rows = {}
    for batch in item.batches:
        with autocast(precision, device):
            results = model.predict(batch.to(device))
        for position, size, found in zip(batch.positions, batch.sizes, results, strict=True):
            kept = found if least_score is None or found.scores is None else found[found.scores >= least_score]
            rows[position] = detection_rows(kept, position, size, item.original_sizes[position])
    return rows
