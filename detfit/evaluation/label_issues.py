"""Where a sure detection disagrees with the labels in a way that is more often the labels' fault than the model's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detfit.evaluation.errors import box_of, by_image
from detfit.structures import Row

_LEAST_SCORE = 0.5
_SAME_OBJECT_IOU = 0.5
_NEARBY_IOU = 0.3  # a box this near to a label is a poor box of that object
_INSIDE_SHARE = 0.5


class LabelIssue(NamedTuple):
    detection: Row
    truth: Row | None  # the label of another class, or None where there is no label


def find_label_issues(truth: Sequence[Row], predictions: Sequence[Row], threshold: float | None) -> list[LabelIssue]:
    """The surest first. `threshold` is the best-F1 one; a model that has none matches nothing, and is not believed."""
    if threshold is None:
        return []
    truths, found = by_image(truth), by_image(row for row in predictions if row["score"] >= threshold)
    issues = [issue for image, rows in found.items() for issue in _in_image(truths[image], rows)]
    return sorted(issues, key=lambda issue: -issue.detection["score"])


def _in_image(truth: list[Row], found: list[Row]) -> Iterator[LabelIssue]:
    ious, inside = _overlaps(found, truth), _overlaps(found, truth, as_share=True)
    same_class = np.equal.outer([row["category_id"] for row in found], [row["category_id"] for row in truth])
    crowd = np.array([row["iscrowd"] for row in truth], bool)
    confirmed = ((ious >= _SAME_OBJECT_IOU) & same_class).any(axis=0)
    # A detection in a crowd, or on a part of an object of its own class, is accounted for.
    explained = ((inside >= _INSIDE_SHARE) & (same_class | crowd)) | ((ious >= _NEARBY_IOU) & same_class)
    reported: list[Row] = []
    for row, own, is_explained in zip(found, ious, explained.any(axis=1), strict=True):
        if row["score"] < _LEAST_SCORE or is_explained or (_overlaps([row], reported) >= _SAME_OBJECT_IOU).any():
            continue
        disputed = own * ~confirmed * ~crowd
        if (disputed >= _SAME_OBJECT_IOU).any():
            yield LabelIssue(row, truth[disputed.argmax()])
        elif not (own >= _NEARBY_IOU).any():
            yield LabelIssue(row, None)
        else:
            continue
        reported.append(row)


def _overlaps(found: list[Row], others: list[Row], as_share: bool = False) -> np.ndarray:
    """(found, others): the boxes' IoU, or the share of the first that lies in the second."""
    if not others:
        return np.zeros((len(found), 0))
    boxes = (np.array([box_of(row) for row in rows], float) for rows in (found, others))
    return coco_mask.iou(*boxes, [as_share] * len(others))
