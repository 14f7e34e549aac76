"""All that the trainer and the commands know of a task. Its losses are its models' own (`Detector.losses`)."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from PIL import Image

from detfit.config.data import Data
from detfit.config.schema import Config, Engine
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.datasets.intake import load_annotations, load_dataset
from detfit.datasets.numbering import matching_classes
from detfit.loading.own_datasets import read_own_dataset
from detfit.messages import listing, logger
from detfit.planning.rules import Rule
from detfit.report.drawing import Shape, shapes_of_rows
from detfit.report.sections import Sections
from detfit.structures.geometry import Size
from detfit.structures.rows import Row
from detfit.structures.thresholds import Thresholds
from detfit.tasks.card import ModelCard
from detfit.tasks.evaluation import Evaluation
from detfit.tasks.own_metrics import MetricInputs

PLACE_COLUMNS = ("file", "frame", "seconds")


class PredictedImage(NamedTuple):
    """An image or a frame of a video, with what `predict` has found in it."""

    file: str  # relative to the source
    frame: int | None
    seconds: float | None
    size: Size | None  # None if it cannot be read, as are its `rows`
    rows: list[Row] | None  # with labels for category ids
    note: str  # why it cannot be read, or why objects may be missing

    @property
    def place(self) -> tuple[object, ...]:
        """For `PLACE_COLUMNS`."""
        return self.file, self.frame, self.seconds


@dataclass(frozen=True)
class Task(ABC):
    """Truth and predictions are COCO rows in every task: a class, a box and perhaps a mask."""

    masks: bool  # whether the model predicts them

    rules: ClassVar[Sequence[Rule]]  # that plan its recipe
    sizes: ClassVar[str] = "sizes.yaml"  # the file in configs/ with its budgets
    finds_objects: ClassVar[bool] = True  # else there are no boxes to compare, no thresholds and no caps
    prediction_files: ClassVar[Sequence[str]] = ()  # what `write_predictions` writes
    evaluation_files: ClassVar[Sequence[str]] = ()  # what `Evaluation.write_files` writes

    def load_dataset(self, data: Data, with_validation: bool = True) -> Dataset:
        """The images with this task's targets."""
        return load_dataset(data, with_validation, read_own_dataset)

    def load_annotations(self, path: Path, data: Data) -> Dataset:
        """The same for one annotation file, without its images."""
        return load_annotations(path, data)

    def for_model(self, dataset: Dataset, known: Sequence[str]) -> Dataset:
        """What a model is scored on that has only the `known` ones of the dataset's classes."""
        if unknown := [name for name in dataset.classes if name not in known]:
            logger.warning(f"The model does not know the classes {listing(unknown)}, so they are not scored.")
            return dataset.keep_classes(known)
        return dataset

    def dataset_labels(self, classes: Sequence[str], model_classes: Sequence[str]) -> dict[int, int]:
        """By the model's label, the one among `classes` that its predictions count for."""
        return {own: label for label, own in matching_classes(classes, model_classes).items()}

    @abstractmethod
    def statistics(self, split: Split, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
        """The tables of `check`, by their keys in its JSON. One called `splits` replaces the count of objects."""

    @property
    @abstractmethod
    def headlines(self) -> list[str]:
        """The main scores, which training prints."""

    @property
    @abstractmethod
    def metric_names(self) -> list[str]:
        """All scores of a split, each the better the higher."""

    @property
    @abstractmethod
    def class_metric_names(self) -> list[str]:
        """Those that each class has."""

    @abstractmethod
    def evaluate(
        self, dataset: Dataset, split: str, rows: list[Row], images: list[int], engine: Engine, threshold: float | None
    ) -> Evaluation:
        """Score the predicted `rows` on these images. Without a `threshold`, the best one for them is found."""

    @abstractmethod
    def metric_inputs(self, split: Split, rows: list[Row], images: list[int]) -> MetricInputs:
        """What a user's own metric gets."""

    @abstractmethod
    def uncertainty(self, rows: list[Row], thresholds: Thresholds) -> float:
        """0..1: how much labelling this image would teach. `rows` go down to half the thresholds."""

    @abstractmethod
    def write_predictions(self, folder: Path, images: Iterable[PredictedImage], card: ModelCard) -> str:
        """Returns what was found, in a few words. `images` can be read repeatedly."""

    @staticmethod
    @abstractmethod
    def sections(findings: dict[str, Any]) -> Sections:
        """What the report shows of `Evaluation.findings`."""

    @staticmethod
    @abstractmethod
    def draw(image: Image.Image, shapes: Iterable[Shape], classes: Sequence[str]) -> Image.Image:
        """A copy of the image with true or predicted objects on it."""

    def draw_rows(self, image: Image.Image, rows: Iterable[Row], classes: Sequence[str]) -> Image.Image:
        return self.draw(image, shapes_of_rows(rows, (image.height, image.width)), classes)


def task_of(config: Config) -> Task:
    return _task_class(config.task)(config.model.masks)


def sections_of(findings: dict[str, Any]) -> Sections:
    """Findings of format 1 name no task."""
    return _task_class(findings.get("task", "instances")).sections(findings)


def _task_class(name: str) -> type[Task]:
    return import_module(f"detfit.tasks.{name}.task").TASK
