"""`detfit eval`: a checkpoint on a dataset, or a results file against an annotation file."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detfit.config.data import Data
from detfit.config.schema import Config
from detfit.datasets.coco_json import with_user_ids
from detfit.datasets.dataset import Dataset
from detfit.datasets.intake import announce
from detfit.datasets.numbering import matching_classes
from detfit.datasets.scaling_choice import require_fitting_scaling
from detfit.distributed import collectives
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology
from detfit.errors import StoppedError, UserError
from detfit.images.scaling import Scaling
from detfit.inference.detect import detect
from detfit.inference.results_file import Results, open_results
from detfit.inference.runner import runner_for
from detfit.inference.scored_images import Selection, select_images
from detfit.inference.stored import StoredModel, open_model
from detfit.inference.validation import RunnerValidation, Validation, ValidationResult
from detfit.jobs.evaluation_files import PREDICTIONS, Baseline, outputs_of, write_evaluation
from detfit.jobs.runner import Stages
from detfit.messages import listing, logger, progress_bar
from detfit.models.build import resize_for
from detfit.models.precision import configure_kernels, resolve_precision
from detfit.runs.outputs import output_folder
from detfit.runs.store import file_name
from detfit.storage import write_json, writing_to
from detfit.structures.rows import Row
from detfit.tasks.evaluation import Evaluation
from detfit.tasks.task import task_of
from detfit.training.setup.checks import check_shared_memory


@dataclass(frozen=True)
class EvalJob:
    model: StoredModel
    subject: str  # what the report calls the model
    folder: Path
    dataset: Dataset
    split: str
    left_out: int  # images that the model or the baseline was trained on
    baseline: StoredModel | Results | None
    shared_classes: list[str]  # those that the baseline knows too

    @property
    def config(self) -> Config:
        return self.model.config


@dataclass
class ModelEvaluation(Stages[EvalJob, dict[str, Any]]):
    """Its result is the content of metrics.json."""

    checkpoint: str | None
    split: str
    baseline: str | None

    def prepare(self, topology: Topology, held: ExitStack) -> EvalJob:
        model = open_model(self.request, "eval", self.checkpoint)
        path, other = self.baseline, None
        if path and not _is_results(path):
            other = open_model(self.request, "eval", path)
            if other.config.task != model.config.task:
                raise UserError(f"The baseline is of the task {other.config.task}. Give one of {model.config.task}.")
        selection = select_images(model, other, self.split)
        dataset, split = selection.narrowed(), selection.split
        announce(dataset)
        known = [dataset.classes[label] for label in matching_classes(dataset.classes, model.spec.classes)]
        if not known:
            raise UserError(
                f"The model knows {listing(model.spec.classes)}, and the dataset has {listing(dataset.classes)}. "
                "Classes are matched by name; point data.root at a dataset that shares some."
            )
        dataset = task_of(model.config).for_model(dataset, known)
        dataset.require_objects(split, masks=False)
        if model.config.model.masks and not dataset.splits[split].objects.has_mask.any():
            logger.warning(f"The {split} split has no masks, so the mask metrics are null.")
        images = dataset.splits[split]
        require_fitting_scaling(len(images), images.path, model.config.data)
        baseline = (
            _open_results(path, selection, list(dataset.classes), model.config) if path and other is None else other
        )
        theirs = known if baseline is None else baseline.classes
        shared, left_out = _shared_classes(known, theirs), int((~selection.scored).sum())
        files, subject = (*outputs_of(model.config), PREDICTIONS), self.checkpoint or "a pretrained model"
        folder = held.enter_context(output_folder(model.config.run_dir, "eval", files))
        return EvalJob(model, subject, folder, dataset, split, left_out, baseline, shared)

    def run(self, job: EvalJob, context: RankContext) -> dict[str, Any]:
        return _predict_and_score(job, context)


def evaluate_results(config: Config, annotations: Path, predictions: str, baseline: str | None) -> dict[str, Any]:
    if baseline and not _is_results(baseline):
        raise UserError(
            "Without the images, the baseline has to be a results file (.json). To compare with a checkpoint, give "
            "that as checkpoint=CKPT, and the results as baseline."
        )
    dataset = _with_images(task_of(config).load_annotations(annotations, config.data), config.data)
    announce(dataset)
    dataset.require_objects("val", masks=False)
    everything = np.ones(len(dataset.splits["val"]), bool)
    results = [
        open_results(path, dataset, "val", everything, dataset.classes, bool(config.data.classes))
        for path in (predictions, baseline)
        if path
    ]
    shared = _shared_classes(results[0].classes, results[-1].classes)
    with output_folder(config.run_dir, "eval", outputs_of(config)) as folder:
        own, *others = (_score_results(r.rows, dataset, "val", list(range(len(everything))), config) for r in results)
        compared = Baseline(others[0], shared) if others else None
        return write_evaluation(dataset, "val", folder, predictions, own, compared)


def _with_images(dataset: Dataset, data: Data) -> Dataset:
    """Scoring needs no image, but the pages show them. They are looked for beside the annotations, unless told."""
    if data.val.images is None:
        return dataset
    folder, split = Path(data.root or "", data.val.images).absolute(), dataset.splits["val"]
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Set data.val.images to the folder of the annotated images.")
    return replace(dataset, splits={"val": replace(split, sources=(replace(split.sources[0], root=folder),))})


def _score_results(rows: list[Row], dataset: Dataset, split: str, images: list[int], config: Config) -> Evaluation:
    has_masks = dataset.splits[split].objects.has_mask.any() and (not rows or any("segmentation" in r for r in rows))
    task = replace(task_of(config), masks=bool(has_masks))
    return task.evaluate(dataset, split, rows, images, config.val.engine, None)


def _open_results(path: str, selection: Selection, classes: list[str], config: Config) -> Results:
    dataset, split, scored = selection
    if len(dataset.splits[split].sources) > 1:
        raise UserError(
            "A results file has the ids of one dataset, and this is several. Give a checkpoint as baseline."
        )
    return open_results(path, dataset, split, scored, classes, bool(config.data.classes))


def _shared_classes(classes: list[str], baselines: list[str]) -> list[str]:
    if shared := [classes[label] for label in matching_classes(classes, baselines)]:
        return shared
    raise UserError(
        f"The baseline knows {listing(baselines)}, and none of {listing(classes)}. Classes are matched by name; give "
        "a baseline that shares some."
    )


def _is_results(location: str) -> bool:
    return file_name(location).lower().endswith(".json")


def _predict_and_score(job: EvalJob, context: RankContext) -> dict[str, Any]:
    config, dataset, folder, content = job.config, job.dataset, job.folder, None
    evaluation = validate(job.model, dataset, job.split, context)
    baseline = validate(job.baseline, dataset, job.split, context) if isinstance(job.baseline, StoredModel) else None
    if evaluation is not None:
        with context.activity.during("saving", long_call=True):
            if isinstance(job.baseline, Results):
                baseline = _score_results(job.baseline.rows, dataset, job.split, evaluation.images, config)
            rows = with_user_ids(evaluation.predictions, dataset.splits[job.split])
            with writing_to(folder):
                write_json(folder / PREDICTIONS, rows, indent=None)
            compared = Baseline(baseline, job.shared_classes) if baseline else None
            content = write_evaluation(dataset, job.split, folder, job.subject, evaluation, compared, job.left_out)
    return collectives.broadcast(content)


def validate(stored: StoredModel, dataset: Dataset, split: str, context: RankContext) -> Evaluation | None:
    """All ranks predict, and rank 0 gets the evaluation."""
    config = stored.config
    configure_kernels(config.exact)
    dataset = dataset.with_scaling(Scaling.of(config.data))  # a baseline has its own
    # A threshold is chosen on validation images. One chosen on any others would flatter their F1.
    threshold = None if split == "val" else stored.thresholds.common
    needed = dataset.max_detections_in(config.tiles.size)  # this dataset may be more crowded than the run's
    most = max(stored.spec.max_detections, needed, config.model.max_detections or 0)
    run = _run_graph if stored.graph else _run_network
    _, stop_signal, evaluation = run(stored, dataset, split, context, threshold, most)
    if stop_signal:
        raise StoppedError("Stopped by a signal. Nothing was written.", stop_signal)
    return evaluation


def _run_network(
    stored: StoredModel, dataset: Dataset, split: str, context: RankContext, threshold: float | None, most: int
) -> ValidationResult:
    config = stored.config
    with context.activity.during("set-up", long_call=True):
        model = stored.build(most).to(context.device)
    precision = resolve_precision(config, context.device.type == "cuda")
    resize = resize_for(config, stored.spec, model.pad_multiple)
    check_shared_memory(dataset.splits[split], resize, None, config.pass_size, config.data.workers, context.topology)
    validation = Validation(dataset, split, stored.classes, resize, config, context, threshold=threshold)
    with progress_bar("eval", len(validation), "batch", shown=context.rank == 0) as bar:
        for item in validation:
            validation.add(item, detect(model, item, precision, context.device))
            bar.update()
    return validation.finish()


def _run_graph(
    stored: StoredModel, dataset: Dataset, split: str, context: RankContext, threshold: float | None, most: int
) -> ValidationResult:
    with context.activity.during("set-up", long_call=True):
        runner = runner_for(stored, context.device, batch_size=1, threads=torch.get_num_threads())
    validation = RunnerValidation(dataset, split, stored.classes, stored.config, context, threshold)
    validation.run(runner, most)
    return validation.finish()
