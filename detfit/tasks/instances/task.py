"""The task's parts, in the form that the trainer and the commands ask for."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detfit.config.schema import Engine
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.messages import counted
from detfit.planning.rules import RULES
from detfit.report.drawing import draw
from detfit.structures.rows import Row
from detfit.structures.thresholds import Thresholds
from detfit.tasks.card import ModelCard
from detfit.tasks.evaluation import Evaluation
from detfit.tasks.instances.evaluation import LABEL_ISSUES, score_split
from detfit.tasks.instances.failures import FAILURES
from detfit.tasks.instances.findings import sections
from detfit.tasks.instances.metric_inputs import metric_inputs
from detfit.tasks.instances.metrics.scoring import METRIC_NAMES
from detfit.tasks.instances.tables import COUNTS, OBJECTS, write_counts, write_objects
from detfit.tasks.own_metrics import MetricInputs
from detfit.tasks.task import PredictedImage, Task

_COCO_AREA_BOUNDS = (32**2, 96**2)


class InstanceTask(Task):
    rules = RULES
    evaluation_files = (LABEL_ISSUES, FAILURES)
    prediction_files = (OBJECTS, COUNTS)
    sections = staticmethod(sections)
    draw = staticmethod(draw)

    def statistics(self, split: Split, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
        real = ~split.objects.crowd
        counts = np.bincount(split.objects.labels[real], minlength=len(classes)).tolist()
        sizes = np.bincount(np.digitize(split.objects.areas[real], _COCO_AREA_BOUNDS), minlength=3).tolist()
        return {
            "class_counts": dict(zip(classes, counts, strict=True)),
            "object_sizes": dict(zip(("small", "medium", "large"), sizes, strict=True)),
        }

    @property
    def headlines(self) -> list[str]:
        return [f"{kind}_ap" for kind in self._kinds]

    @property
    def metric_names(self) -> list[str]:
        return [f"{kind}_{name}" for kind in self._kinds for name in METRIC_NAMES] + ["best_f1", "best_f1_threshold"]

    @property
    def class_metric_names(self) -> list[str]:
        return self.headlines

    def evaluate(
        self, dataset: Dataset, split: str, rows: list[Row], images: list[int], engine: Engine, threshold: float | None
    ) -> Evaluation:
        return score_split(dataset, split, rows, images, self._kinds, engine, threshold)

    def metric_inputs(self, split: Split, rows: list[Row], images: list[int]) -> MetricInputs:
        return metric_inputs(split, rows, images, self.masks)

    def uncertainty(self, rows: list[Row], thresholds: Thresholds) -> float:
        """How near the most doubtful detection is to its threshold: 1 on it, and 0 at a half of it or at 1."""
        pairs = ((row["score"], thresholds.of(row)) for row in rows)
        nearness = [
            2 * score / least - 1 if score < least else (1 - score) / (1 - least or 1) for score, least in pairs
        ]
        return max([0.0, *nearness])

    def write_predictions(self, folder: Path, images: Iterable[PredictedImage], card: ModelCard) -> str:
        write_objects(folder / OBJECTS, images, card.classes, self.masks)
        return counted(write_counts(folder / COUNTS, images, card.reported_classes), "detection")

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("bbox", "segm") if self.masks else ("bbox",)


TASK = InstanceTask
