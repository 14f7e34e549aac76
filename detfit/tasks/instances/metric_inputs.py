"""What a user's own metric gets: a dict of tensors for each image, as in torchvision and torchmetrics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from pycocotools import mask as coco_mask
from torch import Tensor

from detfit.datasets.coco_json import truth_rows
from detfit.datasets.index import Split
from detfit.structures.geometry import Size
from detfit.structures.rows import Row, by_image
from detfit.tasks.own_metrics import MetricInputs

_FORM = "a dict for each image: boxes as x1 y1 x2 y2, labels, scores or iscrowd, and masks where the model has them"


def metric_inputs(split: Split, predictions: list[Row], images: list[int], masks: bool) -> MetricInputs:
    found, true = (
        [_Objects(rows[position], split.size(position), extra, masks) for position in images]
        for rows, extra in ((by_image(predictions), "scores"), (by_image(truth_rows(split, masks)), "iscrowd"))
    )
    return MetricInputs(found, true, _FORM, lambda objects: [dict(objects)])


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
