"""The one loop from images to detections."""

import torch

from detfit.data.batches import RankBatch
from detfit.evaluation.rows import detection_rows
from detfit.models.detector import Detector
from detfit.models.precision import autocast
from detfit.structures import Instances, Row


@torch.inference_mode()
def detect(
    model: Detector, item: RankBatch, precision: str, device: torch.device, least_score: float | None = None
) -> dict[int, Instances]:
    """Each image's detections by its position, on the host, in pixels of the resized image."""
    detections = {}
    for batch in item.batches:
        with autocast(precision, device):
            results = model.predict(batch.to(device))
        for position, found in zip(batch.positions, results, strict=True):
            kept = found if least_score is None or found.scores is None else found[found.scores >= least_score]
            detections[position] = kept.to("cpu")
    return detections


def as_rows(item: RankBatch, detections: dict[int, Instances]) -> dict[int, list[Row]]:
    """What `detect` found, as COCO rows in each image's own pixels and with the model's labels. Needs no device."""
    return {
        position: detection_rows(detections[position], position, size, item.original_sizes[position])
        for batch in item.batches
        for position, size in zip(batch.positions, batch.sizes, strict=True)
    }
