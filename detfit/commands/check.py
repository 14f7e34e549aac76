"""`detfit check`: what a dataset holds, and what is wrong with it."""

import os
from pathlib import Path
from typing import Any

from detfit.config.compose import Request
from detfit.config.schema import Config
from detfit.data.augment import warn_of_sided_classes
from detfit.data.dataset import Dataset
from detfit.data.formats.documents import read_head
from detfit.data.inspection import augmented_sheet, class_counts, decode_everything, object_sizes
from detfit.data.intake import load_dataset, refuse_too_many_unreadable
from detfit.errors import UserError
from detfit.messages import logger, printable, progress_bar, table
from detfit.storage import atomic_write, make_folder, write_json
from detfit.training.run_folder import locked, new_folder

_MOST_THREADS = 16


def run(request: Request) -> dict[str, Any]:
    """Returns what it writes as JSON. A dataset that `train` would refuse is reported first, and then raises."""
    config = request.config
    dataset = load_dataset(config.data, with_validation=False)
    output = _output_path(config)
    listed = sum(map(len, dataset.splits.values())) + dataset.problems.skipped_images
    with progress_bar("decoding", sum(map(len, dataset.splits.values())), "image") as bar:
        dataset = decode_everything(dataset, min(_MOST_THREADS, os.cpu_count() or 1), bar.update)
    splits = dataset.splits.items()
    report = {
        "classes": list(dataset.classes),
        "splits": {name: split.counts() for name, split in splits},
        "problems": dataset.problems.rows(),
        "class_counts": {name: class_counts(split, dataset.classes) for name, split in splits},
        "object_sizes": {name: object_sizes(split) for name, split in splits},
        "has_masks": any(bool(split.objects.has_mask.any()) for _, split in splits),
        "max_detections": dataset.max_detections,
    }
    write_json(output, report)
    print(_summary(report, dataset), flush=True)
    warn_of_sided_classes(dataset.classes, config.augment)

    examples = [
        name for kind in ("missing_image", "unreadable_image") for name in dataset.problems.examples.get(kind, [])
    ]
    refuse_too_many_unreadable(dataset.problems.skipped_images, listed, config.data.max_unreadable, examples)
    dataset.require_objects(next(iter(dataset.splits)), masks=False)
    sheet = output.with_name(f"{output.stem}_samples.jpg")
    with atomic_write(sheet) as file:
        augmented_sheet(dataset, config.augment, config.seed).save(file, "JPEG", quality=90)
    logger.info(f"Report: {output}\nAugmented samples with their labels: {sheet}")
    return report


def _output_path(config: Config) -> Path:
    if config.output is None:
        folder = Path(config.run_dir) if config.run_dir else new_folder("check")
        with locked(folder):  # which marks it as output, not data
            return folder / "check.json"
    output = Path(config.output)
    if output.is_dir() or (output.exists() and not read_head(output).startswith('{\n  "classes"')):
        raise UserError(f"output={output} exists, and is not an earlier report of check. Choose another file name.")
    make_folder(output.parent, "output")
    return output


def _summary(report: dict[str, Any], dataset: Dataset) -> str:
    names = list(report["splits"])

    def section(title: str, by_split: dict[str, dict[str, int]]) -> list[list[object]]:
        return [
            [title, *names],
            *([key, *(by_split[name][key] for name in names)] for key in by_split[names[0]]),
            [""] * (len(names) + 1),
        ]

    rows = (
        section("", report["splits"])
        + section("class", report["class_counts"])
        + section("object size", report["object_sizes"])
    )
    notes = [f"problem: {line}" for line in dataset.problems.lines()] or ["No problems."]
    if "val" not in names:
        notes.append("There is no validation split, so train holds one out (data.holdout).")
    notes.append(f"Up to {dataset.max_detections} detections an image will be predicted and scored.")
    notes.append("Train it with +experiment=" + ("coco_seg." if report["has_masks"] else "coco_det: it has no masks."))
    return "\n".join([table(rows), *map(printable, notes)])
