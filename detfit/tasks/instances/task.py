"""The task's parts, in the form that the trainer and the commands ask for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detfit.config.schema import Engine
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.planning.rules import RULES
from detfit.report.drawing import draw
from detfit.structures.rows import Row
from detfit.tasks.evaluation import Evaluation
from detfit.tasks.instances.evaluation import LABEL_ISSUES, score_split
from detfit.tasks.instances.findings import sections
from detfit.tasks.instances.metric_inputs import metric_inputs
from detfit.tasks.instances.metrics.scoring import METRIC_NAMES
from detfit.tasks.own_metrics import MetricInputs
from detfit.tasks.task import Task

_COCO_AREA_BOUNDS = (32**2, 96**2)


class InstanceTask(Task):
    rules = RULES
    evaluation_files = (LABEL_ISSUES,)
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

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("bbox", "segm") if self.masks else ("bbox",)


TASK = InstanceTask
