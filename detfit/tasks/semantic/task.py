"""The task's parts, in the form that the trainer and the commands ask for."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from detfit.config.data import Data
from detfit.config.schema import Engine
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.datasets.intake import load_dataset
from detfit.datasets.numbering import background_of, is_background
from detfit.loading.own_datasets import read_own_dataset
from detfit.messages import listing, logger
from detfit.structures.rows import Row
from detfit.structures.thresholds import Thresholds
from detfit.tasks.card import ModelCard
from detfit.tasks.evaluation import Evaluation
from detfit.tasks.semantic.drawing import draw
from detfit.tasks.semantic.evaluation import CLASS_METRICS, METRICS, score_split, sections
from detfit.tasks.semantic.metric_inputs import metric_inputs
from detfit.tasks.semantic.outputs import AREAS, MASKS, write_areas, write_masks
from detfit.tasks.semantic.recipe import RULES
from detfit.tasks.semantic.targets import painted_by_class
from detfit.tasks.task import PredictedImage, Task


class SemanticTask(Task):
    rules = RULES
    sizes = "semantic_sizes.yaml"
    finds_objects = False
    prediction_files = (MASKS, AREAS)
    sections = staticmethod(sections)
    draw = staticmethod(draw)
    metric_inputs = staticmethod(metric_inputs)

    def load_dataset(self, data: Data, with_validation: bool = True) -> Dataset:
        dataset = load_dataset(_with_all_classes(data), with_validation, read_own_dataset, "class_masks")
        return painted_by_class(dataset, data.classes)

    def load_annotations(self, path: Path, data: Data) -> Dataset:
        return painted_by_class(super().load_annotations(path, _with_all_classes(data)), data.classes)

    def for_model(self, dataset: Dataset, known: Sequence[str]) -> Dataset:
        """No pixel is left out, or a model that called everything road would be perfect at roads."""
        if unknown := [name for name in dataset.classes if name not in known and not is_background(name)]:
            logger.warning(f"The model does not know the classes {listing(unknown)}, so all their pixels are wrong.")
        return dataset

    def dataset_labels(self, classes: Sequence[str], model_classes: Sequence[str]) -> dict[int, int]:
        """A class that the dataset does not have is a part of its background."""
        matched, background = super().dataset_labels(classes, model_classes), background_of(classes)
        return matched if background is None else dict.fromkeys(range(len(model_classes)), background) | matched

    def statistics(self, split: Split, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
        pixels = split.images.sizes.prod(axis=1).sum()
        shares = np.bincount(split.objects.labels, split.objects.areas, len(classes)) / pixels
        percent = (100 * np.r_[shares, max(0, 1 - shares.sum())]).round(3).tolist()
        images = np.bincount(split.objects.labels, minlength=len(classes)).tolist()
        return {
            "splits": {"images": len(split), "all ignored": int((split.objects_per_image() == 0).sum())},
            "percent_of_pixels": dict(zip([*classes, "(ignored)"], percent, strict=True)),
            "images_with_class": dict(zip(classes, images, strict=True)),
        }

    @property
    def headlines(self) -> list[str]:
        return ["miou"]

    @property
    def metric_names(self) -> list[str]:
        return list(METRICS)

    @property
    def class_metric_names(self) -> list[str]:
        return list(CLASS_METRICS)

    def evaluate(
        self, dataset: Dataset, split: str, rows: list[Row], images: list[int], engine: Engine, threshold: float | None
    ) -> Evaluation:
        return score_split(dataset, split, rows, images)

    def uncertainty(self, rows: list[Row], thresholds: Thresholds) -> float:
        """Each class counts alike, so that a large and easy one does not hide the others."""
        return 1 - fmean(row["score"] for row in rows) if rows else 0.0

    def write_predictions(self, folder: Path, images: Iterable[PredictedImage], card: ModelCard) -> str:
        write_areas(folder / AREAS, images, card.reported_classes)
        return write_masks(folder, images, card)


def _with_all_classes(data: Data) -> Data:
    """The pixels of a class that is left out have to become background, so they are read too."""
    return data.model_copy(update={"classes": None})


TASK = SemanticTask
