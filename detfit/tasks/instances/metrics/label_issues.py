"""Where a sure detection disagrees with the labels in a way that is more often the labels' fault than the model's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from detfit.structures.rows import Row, by_image
from detfit.tasks.instances.metrics.overlaps import boxes_of, find_overlaps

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
    boxes = boxes_of(found)
    near, each_other = find_overlaps(boxes, boxes_of(truth)), find_overlaps(boxes, boxes)
    labels, true_labels = (np.array([row["category_id"] for row in rows]) for rows in (found, truth))
    same_class = labels[near.first] == true_labels[near.second]
    crowd = np.array([row["iscrowd"] for row in truth], bool)[near.second]
    confirmed = np.isin(near.second, near.second[(near.iou >= _SAME_OBJECT_IOU) & same_class])
    disputed = np.where(confirmed | crowd, 0, near.iou)
    # A detection in a crowd, or on a part of an object of its own class, is accounted for.
    explained = ((near.inside >= _INSIDE_SHARE) & (same_class | crowd)) | ((near.iou >= _NEARBY_IOU) & same_class)
    reported = np.zeros(len(found), bool)
    pairs = zip(found, near.by_first(len(found)), each_other.by_first(len(found)), strict=True)
    for number, (row, own, others) in enumerate(pairs):
        if row["score"] < _LEAST_SCORE or explained[own].any():
            continue
        if reported[each_other.second[others][each_other.iou[others] >= _SAME_OBJECT_IOU]].any():
            continue
        if (disputed[own] >= _SAME_OBJECT_IOU).any():
            yield LabelIssue(row, truth[near.second[own][disputed[own].argmax()]])
        elif not (near.iou[own] >= _NEARBY_IOU).any():
            yield LabelIssue(row, None)
        else:
            continue
        reported[number] = True
