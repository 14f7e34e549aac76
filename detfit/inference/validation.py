"""Whole validation: every image is predicted once on some rank, gathered once, and scored on rank 0."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.datasets.sources import refuse_too_many_unreadable
from detfit.distributed import collectives, workers
from detfit.distributed.activity import Activity
from detfit.distributed.rank import RankContext
from detfit.distributed.retry import RetryPolicy
from detfit.distributed.threads import in_thread
from detfit.errors import OutageError
from detfit.images.decoding import UnreadableImageError
from detfit.inference.detect import by_view
from detfit.loading.batches import InferenceBatches, RankBatch
from detfit.loading.strict_reader import StrictReader
from detfit.messages import listing, logger, progress_bar
from detfit.runtime.runner import Runner
from detfit.structures.batches import Batch, Instances
from detfit.structures.geometry import Resize
from detfit.structures.rows import Row
from detfit.tasks.evaluation import Evaluation
from detfit.tasks.merging import RowCollector
from detfit.tasks.own_metrics import own_metrics
from detfit.tasks.task import task_of

T = TypeVar("T")


class ValidationResult(NamedTuple):
    metrics: dict[str, float]  # on every rank
    stop_signal: int  # of the signal that cut the validation short, which leaves no metrics; or 0
    evaluation: Evaluation | None  # on rank 0


class _Part:
    """One rank's predictions for a split. Nothing communicates before `finish`, so parts may be uneven or empty."""

    def __init__(
        self,
        dataset: Dataset,
        name: str,
        model_classes: list[str],
        config: Config,
        context: RankContext,
        threshold: float | None = None,
    ) -> None:
        self._dataset, self._name, self._config, self._context = dataset, name, config, context
        self._threshold = threshold
        self._reader = StrictReader(
            dataset.splits[name], dataset.apply_exif, config.model.masks, tiled=bool(config.tiles.size)
        )
        self._labels = task_of(config).dataset_labels(dataset.classes, model_classes)
        self._rows: dict[int, list[Row]] = {}
        self._unreadable: dict[int, str] = {}

    def _keep(self, position: int, rows: list[Row]) -> None:
        if (most := self._config.model.max_detections) and task_of(self._config).finds_objects:
            rows = sorted(rows, key=lambda row: -row["score"])[:most]
        known = [row for row in rows if row["category_id"] in self._labels]
        self._rows[position] = [row | {"category_id": self._labels[row["category_id"]]} for row in known]

    def finish(self) -> ValidationResult:
        activity, evaluation = self._context.activity, None
        parts = collectives.gather((self._rows, self._unreadable, activity.stop_signal))
        self._rows, self._unreadable = {}, {}
        activity.stop_signal = activity.stop_signal or max((stop for _, _, stop in parts), default=0)
        if parts and not activity.stop_signal:
            rows = {position: found for part, _, _ in parts for position, found in part.items()}
            self._report_unreadable({position: why for _, part, _ in parts for position, why in part.items()})
            with activity.during("scoring the validation", long_call=True):
                evaluation = _unless_stopped(partial(self._evaluate, rows), activity)
        outcome = (evaluation.as_metrics(), 0) if evaluation else ({}, activity.stop_signal)
        return ValidationResult(*collectives.broadcast(outcome), evaluation)

    def _evaluate(self, rows: dict[int, list[Row]]) -> Evaluation:
        task, settings, images = task_of(self._config), self._config.val, sorted(rows)
        predictions = [row for position in images for row in rows[position]]
        found = task.evaluate(self._dataset, self._name, predictions, images, settings.engine, self._threshold)
        inputs = partial(task.metric_inputs, self._dataset.splits[self._name], found.predictions, images)
        return replace(found, own=own_metrics(settings.metrics, found.classes, inputs))

    def _report_unreadable(self, reasons: dict[int, str]) -> None:
        split = self._dataset.splits[self._name]
        names = [f"{split.name(position)} ({why})" for position, why in sorted(reasons.items())]
        refuse_too_many_unreadable(len(names), len(split), self._config.data.max_unreadable, names, self._name)
        if names:
            logger.warning(f"{len(names)} images cannot be read, and are not scored: {listing(names)}")


class RunnerValidation(_Part):
    """For a `Runner`, which cuts and resizes each image by itself: `run`, and `finish`."""

    def run(self, runner: Runner, most: int) -> None:
        """Ends early after a signal."""
        split, context, activity = self._dataset.splits[self._name], self._context, self._context.activity
        retries = RetryPolicy(self._config.guards.outage_seconds, activity)
        positions = range(context.rank, len(split), context.topology.ranks)
        with progress_bar("eval", len(positions), "image", shown=context.rank == 0) as bar:
            for position in positions:
                if activity.stop_signal:
                    return
                try:
                    activity.enter("loading for validation")
                    image = retries.call(partial(self._reader.image, position))
                except UnreadableImageError as error:
                    self._unreadable[position] = str(error)
                else:
                    activity.enter("validation", long_call=True)
                    self._keep(position, runner.rows_to_score(image, position, split.size(position), most))
                bar.update()


class Validation(_Part):
    """For a model: iterate over the batches, `add` the detections of each, and `finish`."""

    def __init__(
        self,
        dataset: Dataset,
        name: str,
        model_classes: list[str],
        resize: Resize,
        config: Config,
        context: RankContext,
        with_truth: bool = False,
        threshold: float | None = None,
    ) -> None:
        super().__init__(dataset, name, model_classes, config, context, threshold)
        split, ranks, reader = dataset.splits[name], context.topology.ranks, self._reader
        sizes, target = [split.size(p) for p in range(len(split))], reader.target if with_truth else None
        self._batches = InferenceBatches(
            sizes, reader.image, resize, config.pass_size, context.rank, ranks, config.tiles, target
        )
        # Each worker would decode the whole image again for its few tiles.
        self._workers = 0 if resize.tile else config.data.workers
        self._collector = RowCollector(config.task, config.tiles.overlap)
        self._encoding: Future[dict[int, list[Row]]] | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[RankBatch]:
        """Ends early after a signal."""
        retries = RetryPolicy(self._config.guards.outage_seconds, self._context.activity)
        stream = workers.load(self._batches, range(len(self)), self._workers, self._context.topology, retries)
        for count in range(1, len(self) + 1):
            self._context.activity.enter("loading for validation")
            try:
                item = next(stream)
            except OutageError:
                if not self._context.activity.stop_signal:
                    raise
                item = RankBatch()
            if count == len(self):
                stream.close()  # Lightning asks for no more, and the workers would stay until the next validation
            self._context.activity.enter("validation")
            yield replace(item, batches=list(map(self._with_unlabelled, item.batches)))
            if self._context.activity.stop_signal:
                return

    def _with_unlabelled(self, batch: Batch) -> Batch:
        """For the validation's loss."""
        split = self._dataset.splits[self._name]
        return replace(batch, unlabelled=[split.source(position).unlabelled for position in batch.positions])

    def add(self, item: RankBatch, detections: list[Instances]) -> None:
        """Masks are encoded in a thread, while the device works on the next batch."""
        self._collect()
        self._unreadable |= item.unreadable
        self._encoding = in_thread(partial(self._collector.add, by_view(item, detections)))

    def _collect(self) -> None:
        encoding, self._encoding = self._encoding, None
        for position, rows in encoding.result().items() if encoding else ():
            self._keep(position, rows)

    def finish(self) -> ValidationResult:
        self._collect()
        return super().finish()


def _unless_stopped(work: Callable[[], T], activity: Activity) -> T | None:
    """Run `work` in a thread that is left behind if a signal comes."""
    future = in_thread(work)
    while not future.done() and not activity.stop_signal:
        wait([future], timeout=0.1)
    return future.result() if future.done() else None
