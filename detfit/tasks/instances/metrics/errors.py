"""Where a model goes wrong, at one score threshold. Boxes match from an IoU of a half."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from detfit.structures.rows import Row, by_image
from detfit.tasks.instances.metrics.overlaps import boxes_of, find_overlaps

LEAST_IOU = 0.5
_LEAST_OBJECTS = 30  # of a class, for a threshold of its own
NOTHING = -1


@dataclass(frozen=True)
class Errors:
    threshold: float | None  # None if nothing was found at any threshold
    precision: float
    recall: float
    confusion: Counter[tuple[int, int]]  # (true label, predicted label); either can be NOTHING
    by_image: dict[int, tuple[int, int]]  # objects missed, and false alarms
    threshold_is_given: bool = False
    class_thresholds: dict[int, float] = field(default_factory=dict)  # the best ones for these images, by label

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


def find_errors(
    truth: Sequence[Row], predictions: Sequence[Row], images: Sequence[int], threshold: float | None = None
) -> Errors:
    """Without a `threshold`, at the one that gives these images the best F1."""
    truths, found = by_image(truth), by_image(predictions)
    verdicts = {image: match(truths[image], found[image], same_class=True) for image in images}
    objects = {image: sum(not row["iscrowd"] for row in truths[image]) for image in images}
    judged = [(row["score"], hit is not None) for pairs in verdicts.values() for row, hit in pairs]
    is_given, total = threshold is not None, sum(objects.values())
    if threshold is None:
        threshold = _best_threshold(judged, total)
    least = np.inf if threshold is None else threshold
    hits = [hit for score, hit in judged if score >= least]
    precision, recall = sum(hits) / max(1, len(hits)), sum(hits) / max(1, total)

    confusion: Counter[tuple[int, int]] = Counter()
    mistakes = {}
    for image in images:
        sure = [hit is not None for row, hit in verdicts[image] if row["score"] >= least]
        mistakes[image] = objects[image] - sum(sure), len(sure) - sum(sure)
        pairs = match(truths[image], [row for row in found[image] if row["score"] >= least], same_class=False)
        labels = [row["category_id"] for row in truths[image]]
        confusion.update((NOTHING if hit is None else labels[hit], row["category_id"]) for row, hit in pairs)
        taken = {hit for _, hit in pairs}
        missed = [n for n, row in enumerate(truths[image]) if n not in taken and not row["iscrowd"]]
        confusion.update((labels[n], NOTHING) for n in missed)
    counts = Counter(row["category_id"] for image in images for row in truths[image] if not row["iscrowd"])
    own = {} if is_given else _class_thresholds(verdicts.values(), counts)
    return Errors(threshold, precision, recall, confusion, mistakes, is_given, own)


def _class_thresholds(verdicts: Iterable[list[tuple[Row, int | None]]], objects: Counter[int]) -> dict[int, float]:
    """Each lies halfway to the next lower score, which gives the same F1 here and leaves room on other images."""
    judged, thresholds = defaultdict(list), {}
    for pairs in verdicts:
        for row, hit in pairs:
            judged[row["category_id"]].append((row["score"], hit is not None))
    for label, count in sorted(objects.items()):
        if count >= _LEAST_OBJECTS and (best := _best_threshold(judged[label], count)) is not None:
            thresholds[label] = (best + max((score for score, _ in judged[label] if score < best), default=0)) / 2
    return thresholds


def _best_threshold(judged: list[tuple[float, bool]], objects: int) -> float | None:
    """`judged` has each detection's score, and whether it found an object."""
    ranked = sorted(judged, reverse=True)
    scores, hits = np.array([score for score, _ in ranked]), np.cumsum([hit for _, hit in ranked])
    if not hits.any():
        return None
    f1 = 2 * hits / (np.arange(1, len(hits) + 1) + objects)
    return float(scores[np.where(np.diff(scores, append=-np.inf) < 0, f1, 0).argmax()])  # equal scores stay together


def match(truth: list[Row], found: list[Row], same_class: bool) -> list[tuple[Row, int | None]]:
    """Each detection with the object that it takes, or None. One that only lies in a crowd region is left out."""
    if not truth or not found:
        return [(row, None) for row in found]
    near = find_overlaps(boxes_of(found), boxes_of(truth))
    crowd = np.array([row["iscrowd"] for row in truth], bool)[near.second]
    overlaps = np.where(crowd, near.inside, near.iou)
    enough = overlaps >= LEAST_IOU
    if same_class:
        labels, true_labels = (np.array([row["category_id"] for row in rows]) for rows in (found, truth))
        enough &= labels[near.first] == true_labels[near.second]
    nearest_first = np.lexsort((-overlaps, near.first))
    usable = nearest_first[(enough & ~crowd)[nearest_first]]
    hits: dict[int, int] = {}
    taken = set()
    for detection, candidate in zip(near.first[usable].tolist(), near.second[usable].tolist(), strict=True):
        if detection not in hits and candidate not in taken:
            hits[detection] = candidate
            taken.add(candidate)
    in_crowd = set(near.first[enough & crowd].tolist())
    return [(row, hits.get(number)) for number, row in enumerate(found) if number in hits or number not in in_crowd]
