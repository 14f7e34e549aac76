"""From the complete journal of `predict` to the files that it leaves, one image at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from detfit.datasets.coco_json import JsonList
from detfit.datasets.writers.dataset import write_dataset
from detfit.datasets.writers.records import Categories, LabelledImage
from detfit.inference.bulk import PICTURES, PredictJob
from detfit.inference.video import write_video
from detfit.messages import listing, logger, progress_bar
from detfit.report.spreadsheet import write_csv
from detfit.runs.journal import Journal, Record
from detfit.runtime.runner import CAPPED, CAPPED_REMEDY
from detfit.storage import atomic_write, with_ending
from detfit.tasks.task import PredictedImage, task_of

T = TypeVar("T")

PREDICTIONS, IMAGES, UNCERTAIN, PRELABELS = "predictions.json", "images.json", "uncertain.csv", "prelabels"


class Totals(NamedTuple):
    found: str  # in the task's words
    readable: int
    images: int  # with the frames of videos, and about as many as these have lost


@dataclass(frozen=True)
class _PredictedImages:
    journal: Journal

    def __iter__(self) -> Iterator[PredictedImage]:
        for record in self.journal:
            image, note = record["image"], record.get("unreadable", CAPPED if record.get("capped") else "")
            size = (image["height"], image["width"]) if "rows" in record else None
            yield PredictedImage(
                image["file_name"], image.get("frame"), image.get("seconds"), size, record.get("rows"), note
            )


def write_results(job: PredictJob, folder: Path) -> Totals:
    """With no readable image, the files are of no use."""
    model, videos = job.model, job.source.videos
    uncertainties = _write_coco_results(job, folder)
    found = task_of(job.config).write_predictions(folder, _PredictedImages(job.journal), model.card)
    # NaN, for an unreadable image, sorts last.
    order = np.argsort(-uncertainties, kind="stable")[: np.isfinite(uncertainties).sum()]

    def least_sure_first() -> Iterator[Record]:
        return (job.journal[position] for position in order)

    where = ["file_name", "frame", "seconds"] if videos else ["file_name"]
    lines = ([*map(own["image"].get, where), own["uncertainty"], len(own["rows"])] for own in least_sure_first())
    write_csv(folder / UNCERTAIN, [*where, "uncertainty", "detections"], lines)
    if job.pictures and videos:
        _write_videos(job, job.folder / PICTURES)  # beside the images' pictures, so it cannot be staged
    if job.prelabels:
        images = chain(_files(job, least_sure_first()), _stills(job))
        splits = {"train": _with_progress(images, "pre-labels", len(order))}
        (folder / PRELABELS).mkdir()
        card, categories = model.card, Categories(model.classes, model.spec.category_ids)
        # Simplifying drops a mask's small parts, which in a class's mask are whole things.
        simplify = task_of(model.config).finds_objects
        write_dataset(
            folder / PRELABELS, job.prelabels, splits, categories, card.apply_exif, card.scaling, simplify=simplify
        )
    return Totals(found, len(order), len(order) + _name_problems(job))


def _name_problems(job: PredictJob) -> int:
    """Returns how many images were lost."""
    lost = 0
    capped: list[str] = []
    for record in job.journal:
        file = record["image"]["file_name"]
        if "unreadable" in record:
            lost += record.get("lost", 1)
            part = "a part of " if record["image"].get("frame") else ""
            logger.warning(f"Skipped {part}{job.source.root / file}, which cannot be read: {record['unreadable']}")
        elif record.get("capped") and file not in capped[-1:]:  # a video is named once
            capped.append(file)
    if capped:
        logger.warning(f"Each of these {CAPPED}: {listing(capped)}. {CAPPED_REMEDY}")
    return lost


def _write_coco_results(job: PredictJob, folder: Path) -> np.ndarray:
    """Returns each image's uncertainty."""
    spec, uncertainties = job.model.spec, []
    with (folder / PREDICTIONS).open("wb") as results_file, (folder / IMAGES).open("wb") as images_file:
        images_file.write(b'{"images": ')
        with JsonList(results_file) as results, JsonList(images_file) as images:
            for record in job.journal:
                image = record["image"]
                uncertainties.append(record.get("uncertainty", np.nan))
                if "unreadable" in record:
                    continue
                images.add(image)
                for row in record["rows"]:
                    results.add(row | {"image_id": image["id"], "category_id": spec.category_ids[row["category_id"]]})
        images_file.write(b', "categories": ')
        with JsonList(images_file) as categories:
            for category_id, name in zip(spec.category_ids, spec.classes, strict=True):
                categories.add({"id": category_id, "name": name})
        images_file.write(b"}\n")
        results_file.write(b"\n")
    return np.array(uncertainties)


def _frames(job: PredictJob) -> Iterator[tuple[Record, Image.Image]]:
    """The videos are decoded once more, since no rank has seen all their frames."""
    pairs = zip(job.journal, job.source, strict=True)
    return ((record, item.read()) for record, item in pairs if "rows" in record and "frame" in item.entry)


def _write_videos(job: PredictJob, folder: Path) -> None:
    classes, frames = job.model.spec.classes, _with_progress(_frames(job), "video", job.source.count())
    draw = task_of(job.config).draw_rows
    for file, own in groupby(frames, lambda frame: frame[0]["image"]["file_name"]):
        path = folder / file if file.lower().endswith(".mp4") else with_ending(folder / file, ".mp4")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as video:
            write_video(video, ((r["image"]["seconds"], draw(image, r["rows"], classes)) for r, image in own))


def _files(job: PredictJob, records: Iterable[Record]) -> Iterator[LabelledImage]:
    for record in records:
        file = record["image"]["file_name"]
        if "frame" not in record["image"]:
            yield _labelled(record, file, job.source.root / file)


def _stills(job: PredictJob) -> Iterator[LabelledImage]:
    for record, image in _frames(job):
        video = Path(record["image"]["file_name"]).with_suffix("")
        yield _labelled(record, str(with_ending(video, f"_{record['image']['frame']:06}.jpg")), image)


def _labelled(record: Record, file: str, pixels: Path | Image.Image) -> LabelledImage:
    image = record["image"]
    return LabelledImage(image["id"], file, pixels, (image["height"], image["width"]), record["rows"])


def _with_progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    with progress_bar(description, total, "image") as bar:
        for item in items:
            yield item
            bar.update()
