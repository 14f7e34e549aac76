"""Whether onnxruntime finds with an exported graph what the model itself finds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor
from torch.nn import functional as F

from detfit.images.scaling import Scaling
from detfit.models.onnx_graph import Form, serialized
from detfit.models.rcnn.geometry import clip
from detfit.models.synthetic import synthetic_batch
from detfit.structures.batches import Batch, Sample
from detfit.structures.geometry import Resize, Size

# A low threshold forces many detections, and the highest none.
_TRIALS: dict[float, list[Size]] = {0.002: [(151, 333), (410, 290)], 1.0: [(96, 96)]}
_TOLERANCES = (0.5, 2e-3, 0, 0.02)  # boxes in the model's pixels, scores, labels, mask probabilities
_TOLERANCES_IN_FP16 = (2, 0.03, 0, 0.15)
_COMPARED = 30  # the surest detections
_LEAST_AGREEING_SHARE = 0.8  # near a tie, the two runtimes' rounding can make NMS keep different boxes
_ERRORS_ONLY = 3


def require_agreement(graph: ir.Model, model: Any, resize: Resize, scaling: Scaling, form: Form) -> None:
    """Raises `ValueError`. `model` is in float32, and its `score_threshold` is changed."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    for threshold, sizes in _TRIALS.items():
        session = onnxruntime.InferenceSession(serialized(graph, threshold), options, ["CPUExecutionProvider"])
        model.score_threshold = threshold
        for size in sizes:
            image = _image(size)
            seen = resize.of_view(size, form.canvas)
            resized = F.interpolate(image[None].float(), seen, mode="bilinear", antialias=resize.antialias)[0]
            batch = Batch.collate([Sample(resized.round().byte(), 0)], form.canvas or resize.padded([seen]))
            found = _run_batch(session, batch, form) if form.batch else _run_one(session, image, seen, scaling)
            tolerances = _TOLERANCES_IN_FP16 if form.fp16 else _TOLERANCES
            if not _agree(list(map(torch.from_numpy, found)), _expected(model, batch), tolerances):
                raise ValueError(f"onnxruntime and PyTorch differ on an image of {size[1]}x{size[0]}")


def _run_one(session: Any, image: Tensor, seen: Size, scaling: Scaling) -> list[np.ndarray]:
    boxes, *others = session.run(None, {"image": scaling.values_for(image.permute(1, 2, 0).numpy())})
    return [boxes * np.tile(np.divide(seen, image.shape[1:])[::-1], 2).astype(np.float32), *others]


def _run_batch(session: Any, batch: Batch, form: Form) -> list[np.ndarray]:
    """The image comes last, after black ones."""
    count = form.batch if isinstance(form.batch, int) else 3
    images = F.pad(batch.images.permute(0, 2, 3, 1), (0, 0, 0, 0, 0, 0, count - 1, 0)).contiguous()
    outputs = session.run(None, {"images": images.numpy(), "sizes": np.array(batch.sizes * count)})
    return [own[-1][outputs[1][-1] > 0] for own in outputs]


@torch.no_grad()
def _expected(model: Any, batch: Batch) -> list[Tensor]:
    (found,) = model.predict(batch)
    boxes = clip(found.boxes, torch.tensor(batch.sizes[0])) if found.mask_regions is None else found.mask_regions
    return [own for own in (boxes, found.scores, found.labels, found.masks) if own is not None]


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerances: Sequence[float]) -> bool:
    if not len(expected[0]) or not len(found[0]):
        return len(expected[0]) == len(found[0])
    found, expected = [own[:_COMPARED] for own in found], list(expected)
    if found[1][0] < expected[1][0] - tolerances[1]:
        return False
    nearest = (torch.cdist(found[0], expected[0]) + 1000 * (found[2][:, None] != expected[2])).argmin(dim=1)
    close = [
        (own - other[nearest]).abs().reshape(len(own), -1).amax(dim=1) <= tolerance
        for own, other, tolerance in zip(found, expected, tolerances, strict=False)
    ]
    return torch.stack(close).all(dim=0).float().mean().item() >= _LEAST_AGREEING_SHARE


def _image(size: Size) -> Tensor:
    """(3, H, W) uint8."""
    return F.interpolate(synthetic_batch([3], Resize("stretch", 256), class_count=3, masks=False).images, size)[0]
