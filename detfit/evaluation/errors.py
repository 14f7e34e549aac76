"""Where a model goes wrong, at the score threshold that suits it best. Boxes match from an IoU of a half."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pycocotools import mask as coco_mask

from detfit.structures import Row

_LEAST_IOU = 0.5
NOTHING = -1


@dataclass(frozen=True)
class Errors:
    threshold: float | None  # None if nothing was found at any threshold
    precision: float
    recall: float
    confusion: Counter[tuple[int, int]]  # (true label, predicted label); either can be NOTHING
    by_image: dict[int, tuple[int, int]]  # objects missed, and false alarms

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


def by_image(rows: Iterable[Row]) -> dict[int, list[Row]]:
    """Detections come surest first."""
    grouped = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row.get("score", 0)):
        grouped[row["image_id"]].append(row)
    return grouped


def find_errors(truth: Sequence[Row], predictions: Sequence[Row], images: Sequence[int]) -> Errors:
    truths, found = by_image(truth), by_image(predictions)
    verdicts = {image: _match(truths[image], found[image], same_class=True) for image in images}
    objects = {image: sum(not row["iscrowd"] for row in truths[image]) for image in images}
    judged = [(row["score"], hit is not None) for pairs in verdicts.values() for row, hit in pairs]
    ranked = sorted(judged, reverse=True)
    scores, hits = np.array([score for score, _ in ranked]), np.cumsum([hit for _, hit in ranked])
    threshold, precision, recall = None, 0.0, 0.0
    if hits.any():
        f1 = 2 * hits / (np.arange(1, len(hits) + 1) + sum(objects.values()))
        best = int(np.where(np.diff(scores, append=-np.inf) < 0, f1, 0).argmax())  # equal scores stay together
        threshold, precision = float(scores[best]), float(hits[best] / (best + 1))
        recall = float(hits[best] / sum(objects.values()))

    least = np.inf if threshold is None else threshold
    confusion: Counter[tuple[int, int]] = Counter()
    mistakes = {}
    for image in images:
        sure = [hit is not None for row, hit in verdicts[image] if row["score"] >= least]
        mistakes[image] = objects[image] - sum(sure), len(sure) - sum(sure)
        pairs = _match(truths[image], [row for row in found[image] if row["score"] >= least], same_class=False)
        labels = [row["category_id"] for row in truths[image]]
        confusion.update((NOTHING if hit is None else labels[hit], row["category_id"]) for row, hit in pairs)
        taken = {hit for _, hit in pairs}
        missed = [n for n, row in enumerate(truths[image]) if n not in taken and not row["iscrowd"]]
        confusion.update((labels[n], NOTHING) for n in missed)
    return Errors(threshold, precision, recall, confusion, mistakes)


def box_of(row: Row) -> list[float]:
    return row.get("bbox") or coco_mask.toBbox(row["segmentation"]).tolist()


def _match(truth: list[Row], found: list[Row], same_class: bool) -> list[tuple[Row, int | None]]:
    """Each detection with the object that it takes, or None. One that only lies in a crowd region is left out."""
    if not truth or not found:
        return [(row, None) for row in found]
    crowd = np.array([row["iscrowd"] for row in truth], np.uint8)
    found_boxes = np.array([box_of(row) for row in found], float)
    overlaps = coco_mask.iou(found_boxes, np.array([row["bbox"] for row in truth], float), crowd)
    if same_class:
        overlaps *= np.equal.outer([row["category_id"] for row in found], [row["category_id"] for row in truth])
    pairs: list[tuple[Row, int | None]] = []
    free = crowd == 0
    for row, own in zip(found, overlaps, strict=True):
        nearest = int((own * free).argmax())
        if free[nearest] and own[nearest] >= _LEAST_IOU:
            free[nearest] = False
            pairs.append((row, nearest))
        elif (own * crowd).max() < _LEAST_IOU:
            pairs.append((row, None))
    return pairs
