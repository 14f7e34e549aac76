"""The COCO metrics, from hotcoco or pycocotools."""

import contextlib
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hotcoco
import numpy as np
from pycocotools import coco, cocoeval
from pycocotools import mask as coco_mask

from detfit.config.schema import Engine
from detfit.structures.geometry import Size
from detfit.structures.rows import Row
from detfit.tasks.instances.metrics.crowded import divide, is_crowded, surest

METRIC_NAMES = (
    "ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large",
    "ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large",
)  # fmt: skip


@dataclass(frozen=True)
class Truth:
    """What predictions are scored against. An image's id is its position in `sizes`, and a class's id is its label."""

    classes: Sequence[str]
    sizes: Sequence[Size]
    rows: Sequence[Row]
    max_detections: int


@dataclass(frozen=True)
class Scores:
    """One kind's metrics, each 0..1, or None where there is no truth to score against."""

    metrics: dict[str, float | None]
    ap_by_class: dict[str, float | None]
    precision_at_iou50: dict[str, list[float]]  # by class, at 101 recalls from 0 to 1


def score(truth: Truth, predictions: Sequence[Row], kind: str, images: Collection[int], engine: Engine) -> Scores:
    """Score `kind` (bbox or segm) on the given images."""
    parts, found, owners = in_parts(truth, predictions, kind, images)
    scores = summarise(run_engine(parts, found, kind, owners, engine), truth.classes)
    if parts is truth:
        return scores
    # These two cap the detections of a whole image, and so few are quick to match there.
    few = surest(_of_kind(predictions, kind), 10)
    capped = summarise(run_engine(truth, few, kind, images, engine), truth.classes).metrics
    return replace(scores, metrics=scores.metrics | {name: capped[name] for name in ("ar1", "ar10")})


def in_parts(
    truth: Truth, predictions: Sequence[Row], kind: str, images: Collection[int]
) -> tuple[Truth, Sequence[Row], dict[int, int]]:
    """The rows for an engine, and for each of their images the real one. Only crowded images are divided."""
    if not is_crowded(truth.rows, predictions):
        return truth, predictions, {image: image for image in images}
    wanted = set(images)
    rows, found = ([row for row in some if row["image_id"] in wanted] for some in (truth.rows, predictions))
    parts = divide(rows, surest(_of_kind(found, kind), truth.max_detections), kind, truth.sizes)
    sizes = [truth.sizes[image] for image in parts.images]
    return replace(truth, sizes=sizes, rows=parts.truth), parts.predictions, dict(enumerate(parts.images))


def _of_kind(predictions: Sequence[Row], kind: str) -> list[Row]:
    return [row for row in predictions if kind != "segm" or "segmentation" in row]


def summarise(run: Any, classes: Sequence[str]) -> Scores:
    # precision: IoU threshold, recall, class, area range, detection cap. recall lacks the second axis.
    precision, recall = np.asarray(run.eval["precision"]), np.asarray(run.eval["recall"])
    at_50, at_75 = (np.isclose(run.params.iouThrs, threshold) for threshold in (0.5, 0.75))
    values = [
        *(precision[thresholds][..., 0, -1] for thresholds in (slice(None), at_50, at_75)),
        *(precision[..., area, -1] for area in (1, 2, 3)),
        *(recall[..., 0, cap] for cap in (0, 1, 2)),
        *(recall[..., area, -1] for area in (1, 2, 3)),
    ]
    by_class = {name: precision[:, :, label, 0, -1] for label, name in enumerate(classes)}
    return Scores(
        metrics=dict(zip(METRIC_NAMES, map(valid_mean, values), strict=True)),
        ap_by_class={name: valid_mean(curves) for name, curves in by_class.items()},
        precision_at_iou50={name: curves[0].tolist() for name, curves in by_class.items() if curves[0, 0] >= 0},
    )


def valid_mean(values: np.ndarray) -> float | None:
    """The engines put -1 where there is no truth."""
    return float(values[values >= 0].mean()) if (values >= 0).any() else None


def _annotation(row: Row, kind: str) -> Row:
    annotation = {key: value for key, value in row.items() if key != "segmentation"}
    if kind == "segm":
        # An object with only a box becomes a region to ignore: a mask there is neither right nor wrong.
        x, y, width, height = row["bbox"]
        annotation["segmentation"] = row["segmentation"] or [[x, y, x + width, y, x + width, y + height, x, y + height]]
        annotation["iscrowd"] = int(row["iscrowd"] or not row["segmentation"])
    return annotation


def _result(row: Row, kind: str) -> Row:
    """As pycocotools' `loadRes` completes it: the area is the box's where the row has one, else the mask's."""
    if "bbox" in row:
        box, area = row["bbox"], row["bbox"][2] * row["bbox"][3]
    else:
        box, area = coco_mask.toBbox(row["segmentation"]).tolist(), float(coco_mask.area(row["segmentation"]))
    result = {key: row[key] for key in ("image_id", "category_id", "score")} | {"bbox": box, "area": area, "iscrowd": 0}
    return result | ({"segmentation": row["segmentation"]} if kind == "segm" else {})


def run_engine(
    truth: Truth, predictions: Sequence[Row], kind: str, images: Collection[int], engine: Engine, **params: Any
) -> Any:
    """An accumulated `COCOeval`, with any further `params`. It gets fresh ids from 1, as pycocotools needs."""
    wanted = set(images)
    annotations = [_annotation(row, kind) for row in truth.rows if row["image_id"] in wanted]
    results = [_result(row, kind) for row in _of_kind(predictions, kind) if row["image_id"] in wanted]

    def index(rows: list[Row]) -> Any:
        content = {
            "images": [{"id": i + 1, "height": truth.sizes[i][0], "width": truth.sizes[i][1]} for i in sorted(wanted)],
            "categories": [{"id": label + 1, "name": str(label)} for label in range(len(truth.classes))],
            "annotations": [
                row | {"id": number, "image_id": row["image_id"] + 1, "category_id": row["category_id"] + 1}
                for number, row in enumerate(rows, 1)
            ],
        }
        if engine == "hotcoco":
            return hotcoco.COCO(content)
        dataset = coco.COCO()
        dataset.dataset = content
        dataset.createIndex()
        return dataset

    with contextlib.redirect_stdout(io.StringIO()):
        run = (hotcoco.COCOeval if engine == "hotcoco" else cocoeval.COCOeval)(index(annotations), index(results), kind)
        for name, value in ({"maxDets": [1, 10, truth.max_detections]} | params).items():
            setattr(run.params, name, value)
        run.evaluate()
        run.accumulate()
    return run
