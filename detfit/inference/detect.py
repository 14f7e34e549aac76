"""The one loop from images to detections."""

import torch

from detfit.images.views import View
from detfit.loading.batches import RankBatch
from detfit.models.detector import Detector
from detfit.models.precision import autocast
from detfit.structures.batches import Instances
from detfit.structures.detections import Detections
from detfit.structures.geometry import Size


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


def by_view(item: RankBatch, detections: list[Instances]) -> list[tuple[View, Detections, Size]]:
    """What `detect` has found, for a `RowCollector`."""
    sizes = [size for batch in item.batches for size in batch.sizes]
    return list(zip(item.views, map(as_arrays, detections), sizes, strict=True))


def as_arrays(found: Instances) -> Detections:
    tensors = {name: tensor for name, tensor in vars(found).items() if tensor is not None}
    return Detections(**{name: (t.float() if t.is_floating_point() else t).numpy() for name, t in tensors.items()})
