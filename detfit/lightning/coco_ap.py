"""COCO's metrics as a torchmetrics `Metric` that survives any sharing of the images among ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import Tensor
from torchvision.ops import box_convert

from detfit.evaluation.scoring import Engine, Truth, run_engine, summarise, valid_mean
from detfit.lightning.private_metrics import GatheredMetric
from detfit.structures import Row

Kind = Literal["bbox", "segm"]
_INPUTS = {"bbox": "boxes", "segm": "masks"}


class CocoAP(GatheredMetric):
    """Takes the arguments and inputs of torchmetrics' `MeanAveragePrecision`, and gives its keys.

    Masks become RLE at once. They may also be probabilities of (N, 1, H, W), as torchvision's models give them.
    `backend` is accepted and has no effect.
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    images: list[Tensor]  # each image's rows as bytes, because torchmetrics takes a state for tensors

    def __init__(
        self,
        box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
        iou_type: Kind | Sequence[Kind] = "bbox",
        iou_thresholds: list[float] | None = None,
        rec_thresholds: list[float] | None = None,
        max_detection_thresholds: list[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: Literal["macro", "micro"] = "macro",
        backend: str = "pycocotools",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.iou_type = (iou_type,) if isinstance(iou_type, str) else tuple(iou_type)
        self.max_detection_thresholds = sorted(max_detection_thresholds or [1, 10, 100])
        wrong = {
            "box_format is xyxy, xywh or cxcywh": box_format not in ("xyxy", "xywh", "cxcywh"),
            "iou_type is bbox, segm or a tuple of both": not self.iou_type or not set(self.iou_type) <= _INPUTS.keys(),
            "max_detection_thresholds is a list of three": len(self.max_detection_thresholds) != 3,
            "average is macro or micro": average not in ("macro", "micro"),
        }
        if rules := [rule for rule, is_broken in wrong.items() if is_broken]:
            raise ValueError(f"CocoAP's {rules[0]}.")
        self.box_format, self.iou_thresholds, self.rec_thresholds = box_format, iou_thresholds, rec_thresholds
        self.class_metrics, self.extended_summary, self.average = class_metrics, extended_summary, average
        self.add_state("images", default=[], dist_reduce_fx=None)

    def update(self, preds: Sequence[Mapping[str, Tensor]], target: Sequence[Mapping[str, Tensor]]) -> None:
        """A dict for each image, with `labels`, and `boxes` or `masks`. Predictions have `scores` too."""
        if len(preds) != len(target):
            raise ValueError(f"There are {len(preds)} predictions for {len(target)} images. Give one dict for each.")
        for found, true in zip(preds, target, strict=True):
            rows = self._rows(found, {"scores": "score"}, {}), self._rows(true, {}, {"iscrowd": 0, "area": 0})
            self.images.append(torch.frombuffer(bytearray(msgspec.msgpack.encode(rows)), dtype=torch.uint8))

    def compute(self) -> dict[str, Any]:
        images = [msgspec.msgpack.decode(image.cpu().numpy().tobytes()) for image in self.images]
        classes = sorted({row["category_id"] for image in images for rows in image for row in rows})
        result: dict[str, Any] = {}
        for kind in self.iou_type:
            prefix = f"{kind}_" if len(self.iou_type) > 1 else ""
            result |= {prefix + key: value for key, value in self._scores(images, classes, kind).items()}
        return result | {"classes": torch.tensor(classes, dtype=torch.int32)}

    def _rows(self, item: Mapping[str, Tensor], required: dict[str, str], optional: dict[str, int]) -> list[Row]:
        wanted = ["labels", *required, *(_INPUTS[kind] for kind in self.iou_type)]
        if absent := [key for key in wanted if key not in item]:
            raise ValueError(f"An image's dict has no {absent[0]!r}. Each needs {wanted}.")
        columns: dict[str, Any] = {"category_id": item["labels"].flatten().long().tolist()}
        columns |= {name: item[key].flatten().tolist() for key, name in required.items()}
        count = len(columns["category_id"])
        columns |= {key: item[key].flatten().tolist() if key in item else [v] * count for key, v in optional.items()}
        if "bbox" in self.iou_type:
            boxes = item["boxes"].detach().cpu().double().reshape(-1, 4)
            columns["bbox"] = box_convert(boxes, self.box_format, "xywh").tolist()
        if "segm" in self.iou_type:
            columns["segmentation"] = [_rle(mask) for mask in item["masks"]] if item["masks"].numel() else []
        if len(lengths := {len(column) for column in columns.values()}) > 1:
            raise ValueError(f"An image's {wanted} have the lengths {sorted(lengths)}. Give one of each per object.")
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def _scores(self, images: list[Any], classes: list[int], kind: str) -> dict[str, Any]:
        caps, labels = self.max_detection_thresholds, {own: label for label, own in enumerate(classes)}
        run = self._run(images, labels if self.average == "macro" else dict.fromkeys(classes, 0), kind)
        sizes = ("small", "medium", "large")
        keys = ["map", "map_50", "map_75", *(f"map_{size}" for size in sizes), *(f"mar_{x}" for x in (*caps, *sizes))]
        scores: dict[str, Any] = dict(zip(keys, summarise(run, ()).metrics.values(), strict=True))
        if self.extended_summary:
            ids = classes if self.average == "macro" else [0]
            ious = {(image - 1, ids[label - 1]): iou for (image, label), iou in run.ious.items() if label <= len(ids)}
            scores["ious"] = {key: _tensor(iou) if len(iou) else [] for key, iou in ious.items()}
            scores |= {name: torch.tensor(run.eval[name]) for name in ("precision", "recall", "scores")}
        by_class: list[list[float | None]] = [[None], [None]]
        if self.class_metrics and classes:
            run = run if self.average == "macro" else self._run(images, labels, kind)
            tables = [np.asarray(run.eval[name]) for name in ("precision", "recall")]
            by_class = [[valid_mean(table[..., n, 0, -1]) for n in labels.values()] for table in tables]
        scores["map_per_class"], scores[f"mar_{caps[-1]}_per_class"] = by_class
        return {key: value if isinstance(value, Tensor | dict) else _tensor(value) for key, value in scores.items()}

    def _run(self, images: list[Any], labels: dict[int, int], kind: str) -> Any:
        predictions, true_rows, sizes = [], [], []
        for position, (found, true) in enumerate(images):
            masks = [row["segmentation"] for row in (*true, *found) if "segmentation" in row]
            sizes.append(tuple(masks[0]["size"]) if masks else (1, 1))
            for row in found:  # as in torchmetrics, a mask falls into a size range by its own area
                shape = {key: row[key] for key in ("score", "bbox" if kind == "bbox" else "segmentation")}
                predictions.append(shape | {"image_id": position, "category_id": labels[row["category_id"]]})
            for row in true:
                box = row.get("bbox") or coco_mask.toBbox(row["segmentation"]).tolist()
                area = float(coco_mask.area(row["segmentation"])) if masks else box[2] * box[3]
                completed = {"bbox": box, "area": row["area"] or area, "iscrowd": int(row["iscrowd"])}
                true_rows.append(row | completed | {"image_id": position, "category_id": labels[row["category_id"]]})
        names = [str(label) for label in range(max(labels.values(), default=0) + 1)]
        truth = Truth(names, sizes, true_rows, self.max_detection_thresholds[-1])
        given = {"iouThrs": self.iou_thresholds, "recThrs": self.rec_thresholds}
        params = {name: np.array(values) for name, values in given.items() if values}
        engine: Engine = "pycocotools" if self.extended_summary else "hotcoco"  # only that one keeps its IoUs
        return run_engine(
            truth, predictions, kind, range(len(images)), engine, maxDets=self.max_detection_thresholds, **params
        )


def _rle(mask: Tensor) -> dict[str, Any]:
    pixels = (mask > 0.5).reshape(mask.shape[-2:]).T.contiguous().cpu().numpy().T.view(np.uint8)
    rle = coco_mask.encode(pixels)
    return {"size": list(pixels.shape), "counts": rle["counts"].decode()}


def _tensor(values: Any) -> Tensor:
    """With -1 where there is no truth to score against."""
    return torch.tensor(np.array(values, np.float32, ndmin=1)).nan_to_num(-1)
