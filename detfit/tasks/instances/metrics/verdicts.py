"""What kind of error each detection is. Only surer ones bear on that, so a verdict holds at every threshold."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.masks import Rle
from detfit.structures.rows import Row
from detfit.tasks.instances.metrics.errors import LEAST_IOU, match
from detfit.tasks.instances.metrics.overlaps import boxes_of, find_overlaps

_LEAST_IOU_OF_A_POOR_BOX = 0.1  # as in TIDE

Kind = Literal["right", "false", "class", "poor"]


class Verdict(NamedTuple):
    detection: Row
    kind: Kind
    object: int | None  # the one that it was meant for, by its place in the image's truth
    is_hit: bool  # for precision and recall, which go by boxes


def judge(truth: list[Row], found: list[Row], true_masks: Sequence[Rle | None]) -> list[Verdict]:
    """Of one image's detections, which come surest first. One that only lies in a crowd region gets none."""
    pairs = match(truth, found, same_class=True)
    near = find_overlaps(boxes_of([row for row, _ in pairs]), boxes_of(truth))
    nearest_first = np.lexsort((-near.iou, near.first))
    overlaps = list(zip(near.second[nearest_first].tolist(), near.iou[nearest_first].tolist(), strict=True))
    verdicts, taken = [], set()
    for (row, hit), own in zip(pairs, near.by_first(len(pairs)), strict=True):
        if hit is not None:
            taken.add(hit)
            is_poor = _mask_iou(row.get("segmentation"), true_masks[hit]) < LEAST_IOU
            verdicts.append(Verdict(row, "poor" if is_poor else "right", hit, is_hit=True))
        else:
            verdicts.append(Verdict(row, *_kind_of_miss(row, overlaps[own], truth, taken), is_hit=False))
    return verdicts


def _kind_of_miss(
    row: Row, overlaps: list[tuple[int, float]], truth: list[Row], taken: set[int]
) -> tuple[Kind, int | None]:
    """A second detection of an object that has been found is false, however well it fits."""
    for number, iou in overlaps:
        if truth[number]["iscrowd"]:
            continue
        if truth[number]["category_id"] != row["category_id"]:
            if iou >= LEAST_IOU:
                return "class", number
        elif number in taken:
            break
        elif iou >= _LEAST_IOU_OF_A_POOR_BOX:
            return "poor", number
    return "false", None


def _mask_iou(found: Rle | None, true: Rle | None) -> float:
    """Without both masks, no mask is at fault."""
    return float(coco_mask.iou([found], [true], [0])[0, 0]) if found and true else math.inf
