"""Scores from one confusion matrix, summed over all images at their masks' own resolution."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from detfit.datasets.coco_json import truth_rows
from detfit.datasets.dataset import Dataset
from detfit.datasets.numbering import background_of
from detfit.report.sections import Confusion, Sections, WorstImage, figure
from detfit.structures.rows import Row, by_image
from detfit.tasks.evaluation import Evaluation, Values, images_by_source
from detfit.tasks.findings import WORST_IMAGES, pictures, scope_notes
from detfit.tasks.semantic.drawing import draw
from detfit.tasks.semantic.label_map import NO_CLASS
from detfit.tasks.semantic.predictions import label_map_of
from detfit.tasks.semantic.targets import truth_of

METRICS = {"miou": "mIoU", "mean_dice": "Mean Dice", "pixel_accuracy": "Pixel accuracy"}
CLASS_METRICS = {"iou": "IoU", "dice": "Dice"}


class PixelCounts(NamedTuple):
    """Each is (..., C). Ignored pixels are in none."""

    right: np.ndarray
    true: np.ndarray
    predicted: np.ndarray

    def total(self, images: Any = slice(None)) -> "PixelCounts":
        return PixelCounts._make(counts[images].sum(axis=0) for counts in self)

    @property
    def iou(self) -> np.ndarray:
        """NaN for a class that is absent from both the truth and the prediction."""
        return _ratio(self.right, self.true + self.predicted - self.right)

    @property
    def dice(self) -> np.ndarray:
        return _ratio(2 * self.right, self.true + self.predicted)

    def metrics(self) -> Values:
        return _named(METRICS, [_mean(self.iou), _mean(self.dice), _ratio(self.right.sum(), self.true.sum())])


@dataclass(frozen=True)
class SemanticEvaluation(Evaluation):
    counts: PixelCounts  # a row for each of `images`
    confusion: np.ndarray  # (C, C + 1), the truth down. The last column is for classes that the dataset does not have

    def resampled(self, headline: str, classes: Collection[str], counts: np.ndarray) -> np.ndarray:
        chosen = [name in classes for name in self.classes]
        return _mean(PixelCounts._make(counts @ own[:, chosen] for own in self.counts).iou)

    def table_rows(self) -> list[Sequence[str]]:
        rows: list[Sequence[str]] = [("", *CLASS_METRICS)]
        rows += [(name, *(figure(own[name]) for own in self.by_class.values())) for name in self.classes]
        for source, values in {"": self.metrics, **self.by_source}.items():
            rows.append(
                (f"mean of {source}" if source else "mean", figure(values["miou"]), figure(values["mean_dice"]))
            )
        bounds = " to ".join(map(figure, self.intervals["miou"] or [None]))
        return [
            *rows,
            ("miou, 95% interval", bounds, ""),
            ("pixel accuracy", figure(self.metrics["pixel_accuracy"]), ""),
        ]

    def findings(self, dataset: Dataset, split: str) -> dict[str, Any]:
        images, found, worst = dataset.splits[split], by_image(self.predictions), []
        # Wrong pixels weigh by what they cost mIoU, so a missed small class is not hidden behind a large one's edge.
        total, mistakes = self.counts.total(), self.counts.true + self.counts.predicted - 2 * self.counts.right
        costs = np.nansum(_ratio(mistakes, total.true + total.predicted - total.right), axis=1)
        for number in np.argsort(-costs, kind="stable")[: min(WORST_IMAGES, np.count_nonzero(costs))].tolist():
            position = self.images[number]
            truth = truth_rows(images, True, slice(*images.objects.images.searchsorted([position, position + 1])))
            drawn = pictures(dataset, split, position, (truth, found[position]), draw)
            wrong = 1 - self.counts.right[number].sum() / self.counts.true[number].sum()
            worst.append(WorstImage(images.name(position), f"{wrong:.1%} of its pixels are wrong", drawn))
        scope = {"task": "semantic", "split": split, "images": len(self.images), "classes": list(self.classes)}
        scores = {"metrics": self.metrics, "by_class": self.by_class, "interval": self.intervals["miou"]}
        return scope | scores | {"confusion": self.confusion.tolist(), "worst": worst}


def score_split(dataset: Dataset, name: str, predictions: list[Row], images: list[int]) -> SemanticEvaluation:
    split, found, classes = dataset.splits[name], by_image(predictions), len(dataset.classes)
    confusion, by_images = np.zeros((classes, classes + 1), np.int64), np.zeros((3, len(images), classes), np.int64)
    for number, position in enumerate(images):
        true, predicted, lengths = truth_of(split, position).overlaid(
            label_map_of(found[position], split.size(position))
        )
        # A class that a source does not label may lie in its background or, without one, anywhere.
        may_be_right = np.isin(predicted, list(split.source(position).unlabelled))
        if (background := background_of(dataset.classes)) is not None:
            may_be_right &= true == background
        scored = (true != NO_CLASS) & ~may_be_right
        own = np.zeros_like(confusion)
        np.add.at(own, (true[scored], predicted[scored]), lengths[scored])
        confusion += own
        by_images[:, number] = own.diagonal(), own.sum(axis=1), own.sum(axis=0)[:-1]
    counts = PixelCounts._make(by_images)
    total, sources = counts.total(), images_by_source(split, images)
    return SemanticEvaluation(
        dataset.classes,
        predictions,
        images,
        total.metrics(),
        {"iou": _named(dataset.classes, total.iou), "dice": _named(dataset.classes, total.dice)},
        {source: counts.total(np.isin(images, own)).metrics() for source, own in sources.items()},
        {"miou": "iou"},
        counts,
        confusion,
    )


def sections(findings: dict[str, Any]) -> Sections:
    counts = np.array(findings["confusion"])
    counts = np.vstack([counts, np.zeros(len(counts) + 1)])
    shown = np.flatnonzero(counts.any(axis=0) | counts.any(axis=1))
    percent = (100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)).round().astype(int)[np.ix_(shown, shown)]
    names = [[*findings["classes"], "(another class)"][label] for label in shown]
    note = "Rows are the truth and columns the prediction, in percent of the row's pixels."
    return Sections(
        {title: findings["metrics"][name] for name, title in METRICS.items()},
        scope_notes(findings, {"mIoU": findings["interval"]}),
        "IoU",
        ["val/miou", "val/pixel_accuracy"],
        {title: findings["by_class"][name] for name, title in CLASS_METRICS.items()},
        {},
        Confusion(note, names, percent.tolist()),
        [WorstImage(*own) for own in findings["worst"]],
    )


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


def _mean(by_class: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(by_class, axis=-1), np.isfinite(by_class).sum(axis=-1))


def _named(names: Collection[str], values: Any) -> Values:
    return {name: None if np.isnan(value) else float(value) for name, value in zip(names, values, strict=True)}
