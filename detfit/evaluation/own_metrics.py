"""Users' own metrics, over the predictions and the truth of a whole split."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchmetrics
from pycocotools import mask as coco_mask
from torch import Tensor

from detfit.config.fields import Target
from detfit.config.targets import instantiate_callable, trying
from detfit.errors import UserError
from detfit.evaluation.errors import by_image
from detfit.evaluation.scoring import Truth
from detfit.structures.geometry import Size
from detfit.structures.rows import Row

_EXPECTED = (
    "A metric is a function of (predictions, truth) that returns a number or a dict of numbers. Both are lists with a "
    "dict for each image: boxes as x1 y1 x2 y2, labels, scores or iscrowd, and masks where the model has them."
)


def own_metrics(
    configs: Mapping[str, Target | None], truth: Truth, predictions: list[Row], images: list[int], masks: bool
) -> dict[str, float]:
    """By the metric's name, or `name/key` for one that returns a dict."""
    values: dict[str, float] = {}
    for name, config in ((name, config) for name, config in configs.items() if config):
        found, true = (
            [_Objects(rows[position], truth.sizes[position], extra, masks) for position in images]
            for rows, extra in ((by_image(predictions), "scores"), (by_image(truth.rows), "iscrowd"))
        )
        with trying(part := f"val.metrics.{name} ({config.target})", _EXPECTED):
            metric = instantiate_callable(config, classes=list(truth.classes), num_classes=len(truth.classes))
            result = _computed(metric, found, true) if isinstance(metric, torchmetrics.Metric) else metric(found, true)
        results = {f"{name}/{key}": v for key, v in result.items()} if isinstance(result, Mapping) else {name: result}
        if not (numbers := {key: float(value) for key, value in results.items() if _is_number(value)}):
            raise UserError(f"{part} gave {result!r:.200}. {_EXPECTED}")
        values |= numbers
    return values


def _computed(metric: torchmetrics.Metric, found: Sequence[Any], true: Sequence[Any]) -> Any:
    metric.distributed_available_fn = lambda: False  # rank 0 has it all, and would wait for the others for ever
    for image in zip(found, true, strict=True):
        metric.update(*([dict(side)] for side in image))
    return metric.compute()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (isinstance(value, Tensor | np.ndarray) and not value.shape)


@dataclass(frozen=True)
class _Objects(Mapping[str, Tensor]):
    """One image's, in its own pixels. A value is made when it is asked for, so the split's masks are never all held."""

    rows: list[Row]
    size: Size
    extra: str
    has_masks: bool

    def __iter__(self) -> Iterator[str]:
        yield from ("boxes", "labels", self.extra)
        if self.has_masks:
            yield "masks"

    def __len__(self) -> int:
        return 4 if self.has_masks else 3

    def __getitem__(self, key: str) -> Tensor:
        if key not in list(self):
            raise KeyError(key)
        if key == "masks":
            return self._masks()
        if key == "boxes":
            origins, extents = torch.tensor([row["bbox"] for row in self.rows]).float().reshape(-1, 4).split(2, dim=1)
            return torch.cat([origins, origins + extents], dim=1)
        name = {"labels": "category_id", "scores": "score"}.get(key, key)
        return torch.tensor([row[name] for row in self.rows], dtype=torch.float32 if key == "scores" else torch.int64)

    def _masks(self) -> Tensor:
        masks = torch.zeros((len(self.rows), *self.size), dtype=torch.bool)
        for mask, row in zip(masks, self.rows, strict=True):
            if stored := row.get("segmentation"):
                rle = stored if isinstance(stored, dict) else coco_mask.merge(coco_mask.frPyObjects(stored, *self.size))
                mask.copy_(torch.from_numpy(coco_mask.decode(rle)))
        return masks
