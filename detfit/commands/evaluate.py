"""`detfit eval`: a checkpoint on a dataset, or a results file against an annotation file."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detfit.config.compose import Request
from detfit.config.schema import Config
from detfit.datasets.coco_json import with_user_ids
from detfit.datasets.dataset import Dataset
from detfit.datasets.intake import announce, load_annotations
from detfit.datasets.scaling_choice import require_fitting_scaling
from detfit.distributed import collectives
from detfit.distributed.external import run_as_rank
from detfit.distributed.launch import launch
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import find_topology
from detfit.errors import StoppedError, UserError
from detfit.evaluation.label_issues import find_label_issues
from detfit.evaluation.overlaps import box_of
from detfit.evaluation.result import Difference, Evaluation
from detfit.evaluation.scoring import METRIC_NAMES
from detfit.garbage import collector_paused
from detfit.images.scaling import Scaling
from detfit.inference.detect import detect
from detfit.inference.results_file import Results, open_results
from detfit.inference.scored_images import Selection, select_images
from detfit.inference.stored import StoredModel, open_model
from detfit.inference.validation import Validation, score_split
from detfit.messages import listing, logger, progress_bar, table
from detfit.models.build import resize_for
from detfit.models.precision import configure_kernels, resolve_precision
from detfit.models.pretrained import matching_classes
from detfit.report.findings import findings
from detfit.report.page import write_page
from detfit.report.spreadsheet import write_csv
from detfit.runs.outputs import output_folder
from detfit.storage import write_json, writing_to
from detfit.structures.rows import Row
from detfit.training.setup.checks import check_shared_memory
from detfit.training.setup.joining import require_same_request

_LABEL_ISSUES = "label_issues.csv"
_ISSUE_COLUMNS = ("image", "image_id", "issue", "labelled", "predicted", "score", "x", "y", "width", "height")
_METRICS, _PREDICTIONS, _REPORT = "metrics.json", "predictions.json", "report.html"
_OUTPUTS = (_METRICS, _LABEL_ISSUES, _REPORT)


@dataclass(frozen=True)
class _Task:
    model: StoredModel
    dataset: Dataset
    split: str
    left_out: int  # images that the model or the baseline was trained on
    baseline: StoredModel | Results | None
    shared_classes: list[str]  # those that the baseline knows too


class _Baseline(NamedTuple):
    evaluation: Evaluation
    classes: list[str]


def run(request: Request) -> dict[str, Any]:
    """Returns the content of metrics.json."""
    config = request.config
    names_model = config.checkpoint or {"model", "experiment"} & set(request.typed_keys)
    if names_model and not (config.annotations or config.predictions):
        return _evaluate_model(request)
    if config.annotations and config.predictions and not config.checkpoint:
        with collector_paused():
            return _evaluate_results(config, Path(config.annotations), config.predictions)
    raise UserError(
        "eval needs either checkpoint=CKPT, a pretrained model=NAME, "
        "or both annotations=GT.json and predictions=RESULTS.json."
    )


def _evaluate_results(config: Config, annotations: Path, predictions: str) -> dict[str, Any]:
    if config.baseline and not _is_results(config.baseline):
        raise UserError(
            "Without the images, the baseline has to be a results file (.json). To compare with a checkpoint, give "
            "that as checkpoint=CKPT, and the results as baseline."
        )
    dataset = load_annotations(annotations, config.data)
    announce(dataset)
    dataset.require_objects("val", masks=False)
    everything = np.ones(len(dataset.splits["val"]), bool)
    results = [
        open_results(path, dataset, "val", everything, dataset.classes, bool(config.data.classes))
        for path in (predictions, config.baseline)
        if path
    ]
    shared = _shared_classes(results[0].classes, results[-1].classes)
    with output_folder(config.run_dir, "eval", _OUTPUTS) as folder:
        own, *others = (_score_results(r.rows, dataset, "val", list(range(len(everything))), config) for r in results)
        return _write(dataset, "val", folder, predictions, own, _Baseline(others[0], shared) if others else None)


def _score_results(rows: list[Row], dataset: Dataset, split: str, images: list[int], config: Config) -> Evaluation:
    has_masks = dataset.splits[split].objects.has_mask.any() and (not rows or any("segmentation" in r for r in rows))
    return score_split(dataset, split, rows, images, ("bbox", "segm") if has_masks else ("bbox",), config.val.engine)


def _evaluate_model(request: Request) -> dict[str, Any]:
    config = request.config
    topology = find_topology(config.trainer)
    if topology.launcher is not None:
        return run_as_rank(partial(_join_and_score, request), topology, config.guards.hang_seconds)
    task = _plan(request)
    with output_folder(config.run_dir, "eval", (*_OUTPUTS, _PREDICTIONS)) as folder:
        return launch(partial(_predict_and_score, task, folder), topology, task.model.config.guards.hang_seconds)


def _join_and_score(request: Request, context: RankContext, _: object) -> dict[str, Any]:
    require_same_request(request)
    with context.activity.during("set-up", long_call=True):
        task = _plan(request)
    outputs = (*_OUTPUTS, _PREDICTIONS)
    with output_folder(request.config.run_dir, "eval", outputs) if context.rank == 0 else nullcontext() as folder:
        return _predict_and_score(task, folder, context)


def _plan(request: Request) -> _Task:
    model = open_model(request, "eval")
    path, other = request.config.baseline, None
    if path and not _is_results(path):
        other = open_model(replace(request, config=request.config.model_copy(update={"checkpoint": path})), "eval")
    selection = select_images(model, other)
    dataset, split = selection.narrowed(), selection.split
    announce(dataset)
    known = [dataset.classes[label] for label in matching_classes(dataset.classes, model.spec.classes)]
    if not known:
        raise UserError(
            f"The model knows {listing(model.spec.classes)}, and the dataset has {listing(dataset.classes)}. "
            "Classes are matched by name; point data.root at a dataset that shares some."
        )
    if unknown := [name for name in dataset.classes if name not in known]:
        logger.warning(f"The model does not know the classes {listing(unknown)}, so they are not scored.")
        dataset = dataset.keep_classes(known)
    dataset.require_objects(split, masks=False)
    if model.config.model.masks and not dataset.splits[split].objects.has_mask.any():
        logger.warning(f"The {split} split has no masks, so the mask metrics are null.")
    images = dataset.splits[split]
    require_fitting_scaling(len(images), images.path, model.config.data)
    baseline = _open_results(path, selection, known, model.config) if path and other is None else other
    theirs = known if baseline is None else baseline.classes
    return _Task(model, dataset, split, int((~selection.scored).sum()), baseline, _shared_classes(known, theirs))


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


def _is_results(path: str) -> bool:
    return path.lower().endswith(".json")


def _predict_and_score(task: _Task, folder: Path | None, context: RankContext) -> dict[str, Any]:
    config, dataset, content = task.model.config, task.dataset, None
    evaluation = _validate(task.model, dataset, task.split, context)
    baseline = (
        _validate(task.baseline, dataset, task.split, context) if isinstance(task.baseline, StoredModel) else None
    )
    if evaluation is not None and folder is not None:
        with context.activity.during("saving", long_call=True):
            if isinstance(task.baseline, Results):
                baseline = _score_results(task.baseline.rows, dataset, task.split, evaluation.images, config)
            rows = with_user_ids(evaluation.predictions, dataset.splits[task.split])
            with writing_to(folder):
                write_json(folder / _PREDICTIONS, rows, indent=None)
            subject = config.checkpoint or "a pretrained model"
            compared = _Baseline(baseline, task.shared_classes) if baseline else None
            content = _write(dataset, task.split, folder, subject, evaluation, compared, task.left_out)
    return collectives.broadcast(content)


def _validate(stored: StoredModel, dataset: Dataset, split: str, context: RankContext) -> Evaluation | None:
    """All ranks predict, and rank 0 gets the evaluation."""
    config, spec = stored.config, stored.spec
    configure_kernels(config.exact)
    with context.activity.during("set-up", long_call=True):
        model = stored.build().to(context.device)
    precision = resolve_precision(config, context.device.type == "cuda")
    resize = resize_for(config, spec, model.pad_multiple)
    dataset = dataset.with_scaling(Scaling.of(config.data))  # a baseline has its own
    images = dataset.splits[split]
    check_shared_memory(images, resize, None, config.pass_size, config.data.workers, context.topology)
    # A threshold is chosen on validation images. One chosen on any others would flatter their F1.
    threshold = None if split == "val" else stored.threshold
    validation = Validation(dataset, split, spec.classes, resize, config, context, threshold=threshold)
    with progress_bar("eval", len(validation), "batch", shown=context.rank == 0) as bar:
        for item in validation:
            validation.add(item, detect(model, item, precision, context.device))
            bar.update()
    _, stop_signal, evaluation = validation.finish()
    if stop_signal:
        raise StoppedError("Stopped by a signal. Nothing was written.", stop_signal)
    return evaluation


def _write(
    dataset: Dataset,
    split: str,
    folder: Path,
    subject: str,
    evaluation: Evaluation,
    baseline: _Baseline | None,
    left_out: int = 0,
) -> dict[str, Any]:
    content, verdicts = evaluation.as_json(), []
    content["images_left_out"] = left_out
    if left_out:
        verdicts.append(f"{left_out} images are left out, since they or their like were trained on.")
    if baseline is not None:
        if baseline.evaluation.images != evaluation.images:
            raise UserError("Some images could be read for one model only. Check the dataset's disk, and run again.")
        differences = evaluation.against(*baseline)
        content["baseline"] = {f"{kind}_ap": found._asdict() for kind, found in differences.items()}
        content["baseline_classes"] = baseline.classes
        if len(baseline.classes) < len(dataset.classes):
            verdicts.append(f"The comparison is on the classes that both sides know: {listing(baseline.classes)}.")
        verdicts += [_verdict(kind, found) for kind, found in differences.items()]
        if not differences:
            verdicts.append("There are too few images to compare with the baseline.")
    issues = _label_issues(evaluation, dataset, split)
    status, found = " ".join([f"Evaluation of {subject}.", *verdicts]), findings(evaluation, dataset, split)
    with writing_to(folder):
        write_json(folder / _METRICS, content)
        write_csv(folder / _LABEL_ISSUES, _ISSUE_COLUMNS, (list(issue.values()) for issue in issues))
        write_page(folder, status, found, dataset.problems.rows(), label_issues=issues)
    print("\n".join([_table(evaluation), *verdicts]), flush=True)
    if issues:
        missing = sum(issue["issue"] == "no label" for issue in issues)
        logger.info(
            f"Likely labelling mistakes: {missing} sure detections have no label, and {len(issues) - missing} have "
            f"one of another class. See {folder / _LABEL_ISSUES}"
        )
    logger.info(f"Scored {len(evaluation.images)} images. Report: {folder / _REPORT}")
    return content


def _label_issues(evaluation: Evaluation, dataset: Dataset, split: str) -> list[dict[str, Any]]:
    images, rows = dataset.splits[split], []
    threshold = evaluation.errors.threshold if evaluation.errors.recall else None
    for found, truth in find_label_issues(evaluation.truth.rows, evaluation.predictions, threshold):
        image = images.name(found["image_id"]), images.image_id(found["image_id"])
        issue = ("other class", dataset.classes[truth["category_id"]]) if truth else ("no label", "")
        detection = dataset.classes[found["category_id"]], round(found["score"], 4), *box_of(found)
        rows.append(dict(zip(_ISSUE_COLUMNS, (*image, *issue, *detection), strict=True)))
    return rows


def _table(evaluation: Evaluation) -> str:
    rows = [("", *evaluation.scores)]
    rows += [(name, *(_cell(scores.metrics[name]) for scores in evaluation.scores.values())) for name in METRIC_NAMES]
    for source, by_kind in evaluation.by_source.items():
        rows.append((f"ap of {source}", *(_cell(scores.metrics["ap"]) for scores in by_kind.values())))
    bounds = (" to ".join(map(_cell, both)) if both else "-" for both in evaluation.intervals().values())
    return table([*rows, ("ap, 95% interval", *bounds)])


def _verdict(kind: str, found: Difference) -> str:
    low, high = found.interval
    return (
        f"{kind}_ap differs from the baseline's {found.baseline:.3f} by {found.difference:+.3f} (95% interval "
        f"{low:+.3f} to {high:+.3f}): {'more than' if found.beyond_luck else 'within'} the luck of these images."
    )


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
