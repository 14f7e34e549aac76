"""How far AP moves with the luck of which images were chosen: a bootstrap over images.

Detections are matched once. A resample only changes how often each image counts.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from detfit.structures.rows import Row
from detfit.tasks.instances.metrics.scoring import Truth, in_parts, run_engine

_RECALLS = np.linspace(0, 1, 101)
_LONG_CURVE = 500  # from here on it is quicker to look up the recalls in the curve than the curve in the recalls
_VALUES_AT_ONCE = 2**19  # the arrays then stay in the processor's cache


def resampled_ap(
    truth: Truth, predictions: Sequence[Row], kind: str, images: Sequence[int], counts: np.ndarray
) -> np.ndarray:
    """The AP for each row of `counts`, or NaN where it draws no object."""
    one_range = {"areaRng": [[0, 1e10]], "areaRngLbl": ["all"], "maxDets": [truth.max_detections]}
    truth, predictions, owners = in_parts(truth, predictions, kind, images)
    places, by_class = {image: column for column, image in enumerate(images)}, defaultdict(list)
    columns = {part + 1: places[image] for part, image in owners.items()}
    counts, resamples = np.unique(counts, axis=0, return_inverse=True)  # a few images have few different ones
    for found in filter(None, run_engine(truth, predictions, kind, owners, "hotcoco", **one_range).evalImgs):
        by_class[found["category_id"]].append(found)
    total, classes = np.zeros(len(counts)), np.zeros(len(counts))
    for matched in by_class.values():
        own = counts[:, [columns[found["image_id"]] for found in matched]]
        objects = own @ [len(found["gtIgnore"]) - sum(found["gtIgnore"]) for found in matched]
        total += _class_ap(matched, own, objects.clip(min=1))
        classes += objects > 0
    return (total / np.where(classes, classes, np.nan))[resamples.ravel()]


def _class_ap(matched: list[dict[str, Any]], counts: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """`matched` has the engine's record of each image, and `counts` a column for each."""
    scores = np.concatenate([found["dtScores"] for found in matched])
    order = np.argsort(-scores, kind="stable")
    images = np.repeat(np.arange(len(matched)), [len(found["dtScores"]) for found in matched])[order]
    hits, ignored = (
        np.hstack([np.array(found[key], bool) for found in matched])[:, order] for key in ("dtMatches", "dtIgnore")
    )
    total, at_once = np.zeros(len(counts)), max(1, _VALUES_AT_ONCE // max(1, len(scores)))
    for some in (slice(first, first + at_once) for first in range(0, len(counts), at_once)):
        weights = counts[some][:, images]
        drawn = weights.cumsum(axis=1)
        for hit, skipped in zip(hits & ~ignored, ignored, strict=True):  # at each IoU threshold
            right, taken = weights[:, hit].cumsum(axis=1), drawn[:, hit]
            if skipped.any():
                taken -= (weights * skipped).cumsum(axis=1)[:, hit]
            precision = np.maximum.accumulate((right / taken.clip(min=1))[:, ::-1], axis=1)[:, ::-1]
            total[some] += _sum_at_recalls(precision, right / objects[some, None])
    return total / (len(_RECALLS) * len(hits))


def _sum_at_recalls(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    """For each row, the sum of the precisions where it first reaches each of COCO's recalls."""
    if recall.shape[1] <= _LONG_CURVE:
        return (precision * np.diff(_RECALLS.searchsorted(recall, side="right"), axis=1, prepend=0)).sum(axis=1)
    places = (own.searchsorted(_RECALLS) for own in recall)
    return np.array([own[at[at < len(own)]].sum(dtype=float) for own, at in zip(precision, places, strict=True)])
