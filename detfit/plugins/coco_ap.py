"""torchmetrics' `MeanAveragePrecision`, for any sharing of the images among ranks."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.detection.mean_ap import MeanAveragePrecision

from detfit.plugins.private_metrics import GathersUnevenStates, with_coco_evaluation

_INTEGERS = ("labels", "iscrowd")
_may_use_hotcoco = find_spec("hotcoco") is not None


class CocoAP(GathersUnevenStates, MeanAveragePrecision):
    """Ranks may be uneven or empty, and empty tensors may have any dtype, shape or device.

    Masks may also be probabilities of (N, 1, H, W), as torchvision's models give them.
    """

    def update(self, preds: Any, target: Any) -> None:
        super().update(self._normalised(preds), self._normalised(target))

    def compute(self) -> dict[str, Any]:
        is_fast = _may_use_hotcoco and not self.extended_summary  # hotcoco does not keep its IoUs
        with with_coco_evaluation(self, partial(_Evaluation, is_fast)):
            return super().compute()

    def _normalised(self, images: Any) -> Any:
        """What is malformed stays as it is, for torchmetrics to refuse."""
        if not isinstance(images, Sequence) or not all(isinstance(image, Mapping) for image in images):
            return images
        return [{key: self._column(key, value) for key, value in image.items()} for image in images]

    def _column(self, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.dim():
            return value
        if not len(value):
            shape, dtype = (0, 4) if key == "boxes" else (0,), torch.long if key in _INTEGERS else torch.float32
            return torch.empty(shape, dtype=dtype)
        if key == "masks" and "segm" in self.iou_type:
            value = value[:, 0] if value.dim() == 4 and value.shape[1] == 1 else value
            return value > 0.5 if value.is_floating_point() else value
        return value.detach().cpu() if key != "masks" else value


class _Evaluation:
    """Stands in for the backend's `COCOeval`, and mends two of the results that torchmetrics gets from it.

    hotcoco, where it is installed, does pycocotools' matching, with the same result in a fraction of the time.
    """

    def __init__(self, is_fast: bool, backend: Any, truth: Any, found: Any, iouType: str) -> None:  # noqa: N803
        # With masks alone, torchmetrics leaves out images without objects, and so the false detections on them.
        truth.dataset["images"] = list((found.imgs | truth.imgs).values())
        truth.createIndex()
        self._run = backend(truth, found, iouType=iouType)
        self._fast_run: Any = None
        if is_fast and backend.__module__.startswith("pycocotools."):
            import hotcoco

            truth, found = (hotcoco.COCO(_as_json(own.dataset)) for own in (truth, found))
            self._fast_run = hotcoco.COCOeval(truth, found, iouType)

    def evaluate(self) -> None:
        if self._fast_run is not None:
            for name in ("iouThrs", "recThrs", "maxDets", "catIds"):
                setattr(self._fast_run.params, name, np.asarray(getattr(self._run.params, name)).tolist())
        (self._fast_run or self._run).evaluate()

    def accumulate(self) -> None:
        run = self._fast_run or self._run
        run.accumulate()
        if run is self._fast_run:
            self._run.eval = {name: np.asarray(run.eval[name]) for name in ("precision", "recall")}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    @property
    def stats(self) -> list[float]:
        """pycocotools gives an AP of -1 unless the largest number of detections is 100."""
        precision = np.asarray(self._run.eval["precision"])[..., 0, -1]
        return [precision[precision >= 0].mean() if (precision >= 0).any() else -1.0, *self._run.stats[1:]]


def _as_json(dataset: dict[str, Any]) -> dict[str, Any]:
    """The areas of masks are NumPy's integers, which hotcoco does not take."""
    rows = [row | {key: float(row[key]) for key in row if key.startswith("area")} for row in dataset["annotations"]]
    return dataset | {"annotations": rows}


def _after_fork() -> None:
    """hotcoco's threads do not survive a fork, and it would wait for them for ever."""
    global _may_use_hotcoco
    _may_use_hotcoco = _may_use_hotcoco and "hotcoco" not in sys.modules


os.register_at_fork(after_in_child=_after_fork)
