"""COCO's metrics for a split, and the mistakes at one threshold."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detfit.config.schema import Engine
from detfit.datasets.coco_json import truth_rows
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.messages import logger
from detfit.report.drawing import draw
from detfit.report.sections import Listing, figure
from detfit.report.spreadsheet import write_csv
from detfit.structures.rows import Row, by_image
from detfit.tasks.evaluation import Evaluation, images_by_source
from detfit.tasks.findings import WORST_IMAGES, pictures
from detfit.tasks.instances.failures import write_failures
from detfit.tasks.instances.metrics.errors import Errors, find_errors
from detfit.tasks.instances.metrics.label_issues import LabelIssue, find_label_issues
from detfit.tasks.instances.metrics.overlaps import box_of
from detfit.tasks.instances.metrics.resampling import resampled_ap
from detfit.tasks.instances.metrics.scoring import METRIC_NAMES, Scores, Truth, score

LABEL_ISSUES = "label_issues.csv"
_ISSUE_COLUMNS = ("image", "image_id", "issue", "labelled", "predicted", "score", "x", "y", "width", "height")
_LISTED_ISSUES = 20


@dataclass(frozen=True)
class InstanceEvaluation(Evaluation):
    truth: Truth
    scores: dict[str, Scores]  # by kind: bbox, segm
    errors: Errors

    def resampled(self, headline: str, classes: Collection[str], counts: np.ndarray) -> np.ndarray:
        rows = [row for row in self.truth.rows if self.classes[row["category_id"]] in classes]
        kind = headline.removesuffix("_ap")
        return resampled_ap(replace(self.truth, rows=rows), self.predictions, kind, self.images, counts)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"max_detections": self.truth.max_detections}

    def table_rows(self) -> list[Sequence[str]]:
        rows: list[Sequence[str]] = [("", *self.scores)]
        rows += [(name, *(figure(own.metrics[name]) for own in self.scores.values())) for name in METRIC_NAMES]
        for source, values in self.by_source.items():
            rows.append((f"ap of {source}", *(figure(values[name]) for name in self.headlines)))
        bounds = (" to ".join(map(figure, both)) if both else "-" for both in self.intervals.values())
        return [*rows, ("ap, 95% interval", *bounds)]

    def findings(self, dataset: Dataset, split: str) -> dict[str, Any]:
        errors, worst = self.errors, []
        truth, found = by_image(self.truth.rows), by_image(self.predictions)
        for position in sorted(errors.by_image, key=lambda position: -sum(errors.by_image[position]))[:WORST_IMAGES]:
            missed, false_alarms = errors.by_image[position]
            if not missed + false_alarms:
                break
            objects = [row for row in truth[position] if not row["iscrowd"]]
            sure = [row for row in found[position] if errors.threshold is not None and row["score"] >= errors.threshold]
            name = dataset.splits[split].name(position)
            drawn = pictures(dataset, split, position, (objects, sure), draw)
            worst.append({"name": name, "missed": missed, "false_alarms": false_alarms, "pictures": drawn})
        return {
            "task": "instances",
            "split": split,
            "images": len(self.images),
            "classes": list(dataset.classes),
            "scores": {kind: vars(scores) for kind, scores in self.scores.items()},
            "intervals": dict(zip(self.scores, self.intervals.values(), strict=True)),
            "threshold": errors.threshold,
            "threshold_is_given": errors.threshold_is_given,
            "precision": errors.precision,
            "recall": errors.recall,
            "f1": errors.f1,
            "confusion": [[*labels, count] for labels, count in errors.confusion.items()],
            "worst": worst,
        }

    def write_files(self, folder: Path, dataset: Dataset, split: str) -> list[Listing]:
        rows, threshold = (self.truth.rows, self.predictions), self.errors.threshold
        issues = find_label_issues(*rows, threshold if self.errors.recall else None)
        mistakes = self._write_label_issues(folder, dataset.splits[split], issues)
        doubts = [issue.detection for issue in issues]
        failures = write_failures(folder, dataset, split, self.images, *rows, doubts, threshold)
        logger.info(f"Failures: {folder / str(failures.link)}")
        return [failures, *mistakes]

    def _write_label_issues(self, folder: Path, images: Split, issues: list[LabelIssue]) -> list[Listing]:
        lines, listed = [], []
        for found, truth in issues:
            name, image_id, box = images.name(found["image_id"]), images.image_id(found["image_id"]), box_of(found)
            issue, labelled = ("other class", self.classes[truth["category_id"]]) if truth else ("no label", "")
            predicted, place = self.classes[found["category_id"]], ", ".join(f"{value:.0f}" for value in box)
            lines.append((name, image_id, issue, labelled, predicted, round(found["score"], 4), *box))
            listed.append((name, labelled or "(nothing)", predicted, figure(found["score"]), place))
        write_csv(folder / LABEL_ISSUES, _ISSUE_COLUMNS, lines)
        if not issues:
            return []
        missing = sum(issue.truth is None for issue in issues)
        logger.info(
            f"Likely labelling mistakes: {missing} sure detections have no label, and {len(issues) - missing} have "
            f"one of another class. See {folder / LABEL_ISSUES}"
        )
        header = "Image", "Labelled", "Predicted", "Score", "Box: x, y, width, height"
        note = f"The surest first. {LABEL_ISSUES} has all {len(issues)}."
        return [Listing("Likely labelling mistakes", header, listed[:_LISTED_ISSUES], note)]


def score_split(
    dataset: Dataset,
    name: str,
    predictions: list[Row],
    images: list[int],
    kinds: Sequence[str],
    engine: Engine,
    threshold: float | None = None,
) -> InstanceEvaluation:
    """F1 and the mistakes are taken at `threshold`, or without one at the best for these images."""
    split = dataset.splits[name]
    unlabelled = [split.source(position).unlabelled for position in range(len(split))]
    predictions = [row for row in predictions if row["category_id"] not in unlabelled[row["image_id"]]]
    sizes = [split.size(position) for position in range(len(split))]
    truth = Truth(dataset.classes, sizes, truth_rows(split, "segm" in kinds), dataset.max_detections)

    def scores_of(chosen: list[int]) -> dict[str, Scores]:
        return {kind: score(truth, predictions, kind, chosen, engine) for kind in kinds}

    scores, errors = scores_of(images), find_errors(truth.rows, predictions, images, threshold)
    thresholds = {name: errors.class_thresholds.get(label) for label, name in enumerate(dataset.classes)}
    return InstanceEvaluation(
        dataset.classes,
        predictions,
        images,
        _flat(scores) | {"best_f1": errors.f1, "best_f1_threshold": errors.threshold},
        {f"{kind}_ap": own.ap_by_class for kind, own in scores.items()} | {"best_f1_threshold": thresholds},
        {source: _flat(scores_of(own)) for source, own in images_by_source(split, images).items()},
        {f"{kind}_ap": f"{kind}_ap" for kind in kinds},
        truth,
        scores,
        errors,
    )


def _flat(by_kind: dict[str, Scores]) -> dict[str, float | None]:
    return {f"{kind}_{name}": value for kind, scores in by_kind.items() for name, value in scores.metrics.items()}
