"""Whole validation: every image is predicted once on some rank, gathered once, and scored on rank 0."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

import torch

from detfit.config.schema import Config
from detfit.data.batches import Share
from detfit.data.coco_json import truth_rows
from detfit.data.dataset import Dataset
from detfit.data.intake import refuse_too_many_unreadable
from detfit.distributed import collectives
from detfit.distributed.activity import activity
from detfit.evaluation.errors import find_errors
from detfit.evaluation.result import Evaluation
from detfit.evaluation.rows import detection_rows
from detfit.evaluation.scoring import Engine, Scores, Truth, score
from detfit.messages import listing, logger
from detfit.models.build import Blueprint
from detfit.models.detector import Detector
from detfit.models.pretrained import matching_classes
from detfit.structures import Row
from detfit.training.precision import autocast

T = TypeVar("T")


def score_split(
    dataset: Dataset, name: str, predictions: list[Row], images: list[int], kinds: Sequence[str], engine: Engine
) -> Evaluation:
    split = dataset.splits[name]
    sizes = [split.size(position) for position in range(len(split))]
    truth = Truth(dataset.classes, sizes, truth_rows(split, "segm" in kinds), dataset.max_detections)

    def scores(chosen: list[int]) -> dict[str, Scores]:
        return {kind: score(truth, predictions, kind, chosen, engine) for kind in kinds}

    sources = split.sources if len(split.sources) > 1 else ()
    by_source = {source.name: scores([p for p in images if split.source(p) is source]) for source in sources}
    return Evaluation(
        truth, predictions, images, scores(images), by_source, find_errors(truth.rows, predictions, images)
    )


class ValidationResult(NamedTuple):
    figures: dict[str, float] | None  # on every rank; None if the validation was abandoned
    abandoned_by: int  # a signal's number, or 0
    evaluation: Evaluation | None  # on rank 0


class Validation:
    """One rank's part of one validation. `add` never communicates, so the shards may be uneven or empty."""

    def __init__(self, dataset: Dataset, name: str, config: Config, blueprint: Blueprint, precision: str) -> None:
        self._dataset, self._name, self._config, self._precision = dataset, name, config, precision
        self._labels = {own: label for label, own in matching_classes(dataset.classes, blueprint.classes).items()}
        self._rows: dict[int, list[Row]] = {}
        self._unreadable: dict[int, str] = {}

    @torch.no_grad()
    def add(self, model: Detector, share: Share, device: torch.device) -> None:
        activity.enter("validation")
        self._unreadable |= share.unreadable
        for batch in share.batches:
            with autocast(self._precision, device):
                found = model.predict(batch.to(device))
            for position, size, instances in zip(batch.positions, batch.sizes, found, strict=True):
                rows = detection_rows(instances, position, size, self._dataset.splits[self._name].size(position))
                known = [row for row in rows if row["category_id"] in self._labels]
                self._rows[position] = [row | {"category_id": self._labels[row["category_id"]]} for row in known]

    def finish(self) -> ValidationResult:
        parts = collectives.gather((self._rows, self._unreadable, activity.stop_signal))
        evaluation = None
        activity.stop_signal = activity.stop_signal or max((stop for _, _, stop in parts), default=0)
        if parts and not activity.stop_signal:
            rows = {position: found for part, _, _ in parts for position, found in part.items()}
            self._report_unreadable({position: why for _, part, _ in parts for position, why in part.items()})
            images = sorted(rows)
            predictions = [row for position in images for row in rows[position]]
            kinds = ("bbox", "segm") if self._config.model.masks else ("bbox",)
            with activity.during("scoring the validation", patient=True):
                evaluation = _unless_stopped(
                    lambda: score_split(self._dataset, self._name, predictions, images, kinds, self._config.val.engine)
                )
        figures, stop = collectives.broadcast((evaluation.as_metrics() if evaluation else None, activity.stop_signal))
        return ValidationResult(figures, stop if figures is None else 0, evaluation)

    def _report_unreadable(self, reasons: dict[int, str]) -> None:
        split = self._dataset.splits[self._name]
        names = [f"{split.name(position)} ({why})" for position, why in sorted(reasons.items())]
        refuse_too_many_unreadable(len(names), len(split), self._config.data.max_unreadable, names)
        if names:
            logger.warning(f"{len(names)} images cannot be read, and are not scored: {listing(names)}")


def _unless_stopped(work: Callable[[], T]) -> T | None:
    """Run `work` in a thread that is left behind if a signal comes."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not future.done() and not activity.stop_signal:
        wait([future], timeout=0.1)
    return future.result() if future.done() else None
