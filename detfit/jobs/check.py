"""`detfit check`: what a dataset holds, and what is wrong with it."""

import os
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from detfit.config.compose import Request
from detfit.datasets.dataset import Dataset
from detfit.datasets.scaling_choice import settle_scaling
from detfit.datasets.sources import refuse_too_many_unreadable
from detfit.distributed.topology import find_topology
from detfit.errors import UserError
from detfit.images.decoding import MAX_PIXELS
from detfit.images.scaling import Scaling
from detfit.loading.flip_pairs import flipped_labels, require_safe_flips
from detfit.messages import logger, printable, progress_bar
from detfit.models.build import ModelSpec, resize_for
from detfit.planning.plan import Plan
from detfit.report.inspection import augmented_sheet, decode_everything
from detfit.runs.folder import new_folder
from detfit.runs.outputs import output_folder, require_new_file
from detfit.storage import atomic_write, make_folder, with_ending, write_json
from detfit.tables import table
from detfit.tasks.task import task_of
from detfit.training.setup.new_run import plan_run
from detfit.training.setup.own_parts import try_transforms

_MOST_THREADS = 16
_REPORT_KEYS = {"classes", "splits", "problems", "has_masks"}
_SAMPLES_COMMENT = b"detfit check"


def run(request: Request, output: str | None) -> dict[str, Any]:
    """Returns what it writes as JSON. A dataset that `train` would refuse is reported first, and then raises."""
    with ExitStack() as held:
        return _check(request, output, held)


def _check(request: Request, given_output: str | None, held: ExitStack) -> dict[str, Any]:
    config, task = request.config, task_of(request.config)
    listed = settle_scaling(task.load_dataset(config.data, with_validation=False), request.auto_keys)
    output, sheet = _output_paths(given_output, config.run_dir, held)
    largest = max(int(split.images.sizes.prod(axis=1).max()) for split in listed.splits.values())
    threads = max(1, min(_MOST_THREADS, os.cpu_count() or 1, MAX_PIXELS // largest))
    with progress_bar("decoding", sum(map(len, listed.splits.values())), "image") as bar:
        dataset = decode_everything(listed, threads, bar.update)
    plan, refusal = None, None
    try:
        is_for_scoring = list(listed.splits) in (["val"], ["test"])
        if not is_for_scoring or {"experiment", "model"} & set(request.typed_keys):
            plan, advice = _try_for_training(request, listed, dataset)
        else:
            dataset.problems.raise_refusals()
            advice = "It has no training split: eval scores it, and in data.sources it only validates or tests."
    except UserError as error:
        refusal, advice = error, "train would refuse this dataset."
    splits = dataset.splits.items()
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, split in splits:
        for key, values in ({"splits": split.counts()} | task.statistics(split, dataset.classes)).items():
            tables[key][name] = values
    report = {
        "classes": list(dataset.classes),
        **tables,
        "problems": dataset.problems.rows(),
        "has_masks": any(bool(split.objects.has_mask.any()) for _, split in splits),
        "max_detections": dataset.max_detections,
        "plan": plan and plan.values,
    }
    write_json(output, report)
    print(_summary(tables, dataset, refusal is not None, task.finds_objects), printable(advice), sep="\n", flush=True)
    if refusal is not None:
        raise refusal
    config = plan.config if plan else config
    samples = augmented_sheet(dataset.with_scaling(Scaling.of(config.data)), config, task.draw)
    with atomic_write(sheet) as file:
        samples.save(file, "JPEG", quality=90, comment=_SAMPLES_COMMENT)
    logger.info(f"Report: {output}\nAugmented samples with their labels: {sheet}")
    return report


def _try_for_training(request: Request, listed: Dataset, readable: Dataset) -> tuple[Plan, str]:
    """Raise what `train` would, at its start or as it meets the damaged images. Returns how it would train."""
    config, problems = request.config, readable.problems
    examples = problems.examples.get("missing_image", []) + problems.examples.get("unreadable_image", [])
    damaged = {name: len(split) - len(readable.splits[name]) for name, split in listed.splits.items()}
    for name, at_intake in (("train", problems.skipped_images - sum(damaged.values())), ("val", 0)):
        total = at_intake + len(listed.splits.get(name, ()))
        refuse_too_many_unreadable(at_intake + damaged.get(name, 0), total, config.data.max_unreadable, examples, name)
    is_divided = "val" in listed.splits and not config.data.sources
    divided = listed if is_divided else settle_scaling(task_of(config).load_dataset(config.data), request.auto_keys)
    on_gpu = bool(find_topology(config.trainer).gpus)
    plan = plan_run(request, divided, on_gpu)
    divided.require_trainable(plan.config.model.masks)
    flipped_labels(divided.classes, plan.config.augment)  # for its errors
    require_safe_flips(divided.classes, plan.config)
    try_transforms(plan.config, divided, resize_for(plan.config, ModelSpec([], [], 0, network=plan.network)))
    return plan, str(plan) if plan.choices else "train would take this dataset."


def _output_paths(output: str | None, run_dir: str | None, held: ExitStack) -> tuple[Path, Path]:
    """Of the report and of the samples. Each may replace only what an earlier `check` wrote."""
    if output is None:
        folder = Path(run_dir) if run_dir else new_folder("check")
        report = folder / "check.json"
    else:
        report = Path(output)
    samples = with_ending(report.with_suffix(""), "_samples.jpg")
    if not _is_report(report):
        require_new_file(report)
    if not _is_samples(samples):
        require_new_file(samples)
    if output is None:
        held.enter_context(output_folder(str(folder), "check", ()))
    make_folder(report.parent, "output")
    return report, samples


def _is_report(path: Path) -> bool:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw]).keys() >= _REPORT_KEYS
    return False


def _is_samples(path: Path) -> bool:
    with suppress(OSError), Image.open(path, formats=["JPEG"]) as image:
        return image.info.get("comment") == _SAMPLES_COMMENT
    return False


def _summary(tables: dict[str, Any], dataset: Dataset, refused: bool, finds_objects: bool) -> str:
    names = list(dataset.splits)

    def section(title: str, by_split: dict[str, dict[str, int]]) -> list[list[object]]:
        body = [[key, *(by_split[name][key] for name in names)] for key in by_split[names[0]]]
        return [[title, *names], *body, [""] * (len(names) + 1)]

    rows = [row for key, by_split in tables.items() for row in section(key.replace("_", " "), by_split)]
    problems = zip(dataset.problems.rows(), dataset.problems.lines(), strict=True)
    notes = [f"{row['severity']}: {line}" for row, line in problems]
    if not notes and not refused:
        notes.append("No problems.")
    if "train" in names and "val" not in names:
        notes.append("There is no validation split, so train holds one out (data.holdout, data.folds).")
    if finds_objects:
        notes.append(f"Up to {dataset.max_detections} detections an image are scored.")
    return "\n".join([table(rows), *map(printable, notes)])
