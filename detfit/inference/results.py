"""From the complete journal of `predict` to the files that it leaves, one image at a time."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from detfit.datasets.coco_json import JsonList
from detfit.datasets.writers.dataset import write_dataset
from detfit.datasets.writers.records import Categories, LabelledImage
from detfit.images.scaling import Scaling
from detfit.inference.bulk import PICTURES, PredictJob
from detfit.inference.sources import ImageFiles, VideoFiles
from detfit.inference.video import write_video
from detfit.messages import logger, progress_bar
from detfit.report.spreadsheet import write_csv
from detfit.runs.journal import Record
from detfit.storage import with_ending
from detfit.tasks.task import task_of

T = TypeVar("T")

PREDICTIONS, IMAGES, UNCERTAIN, PRELABELS = "predictions.json", "images.json", "uncertain.csv", "prelabels"


class Totals(NamedTuple):
    detections: int
    readable: int
    images: int


def write_results(job: PredictJob, folder: Path) -> Totals:
    """With no readable image, the files are of no use."""
    config, spec = job.model.config, job.model.spec
    detections, uncertainties = _write_coco_results(job, folder)
    # NaN, for an unreadable image, sorts last.
    order = np.argsort(-uncertainties, kind="stable")[: np.isfinite(uncertainties).sum()]

    def least_sure_first() -> Iterator[Record]:
        return (job.journal[position] for position in order)

    where = ["file_name", "frame", "seconds"] if isinstance(job.source, VideoFiles) else ["file_name"]
    lines = ([*map(own["image"].get, where), own["uncertainty"], len(own["rows"])] for own in least_sure_first())
    write_csv(folder / UNCERTAIN, [*where, "uncertainty", "detections"], lines)
    if job.pictures and isinstance(job.source, VideoFiles):
        _write_videos(job, folder / PICTURES)
    if job.prelabels:
        images = _files(job, least_sure_first()) if isinstance(job.source, ImageFiles) else _stills(job)
        splits = {"train": _with_progress(images, "pre-labels", len(order))}
        (folder / PRELABELS).mkdir()
        categories = Categories(spec.classes, spec.category_ids)
        apply_exif, scaling = config.data.exif == "apply", Scaling.of(config.data)
        write_dataset(folder / PRELABELS, job.prelabels, splits, categories, apply_exif, scaling, simplify=True)
    return Totals(detections, len(order), len(uncertainties))


def _write_coco_results(job: PredictJob, folder: Path) -> tuple[int, np.ndarray]:
    """Returns the number of detections, and each image's uncertainty."""
    spec, detections, uncertainties = job.model.spec, 0, []
    with (folder / PREDICTIONS).open("wb") as results_file, (folder / IMAGES).open("wb") as images_file:
        images_file.write(b'{"images": ')
        with JsonList(results_file) as results, JsonList(images_file) as images:
            for record in job.journal:
                image = record["image"]
                uncertainties.append(record.get("uncertainty", np.nan))
                if "unreadable" in record:
                    path = job.source.root / image["file_name"]
                    logger.warning(f"Skipped {path}, which cannot be read: {record['unreadable']}")
                    continue
                images.add(image)
                for row in record["rows"]:
                    results.add(row | {"image_id": image["id"], "category_id": spec.category_ids[row["category_id"]]})
                detections += len(record["rows"])
        images_file.write(b', "categories": ')
        with JsonList(images_file) as categories:
            for category_id, name in zip(spec.category_ids, spec.classes, strict=True):
                categories.add({"id": category_id, "name": name})
        images_file.write(b"}\n")
        results_file.write(b"\n")
    return detections, np.array(uncertainties)


def _frames(job: PredictJob) -> Iterator[tuple[Record, Image.Image]]:
    """The videos are decoded once more, since no rank has seen all their frames."""
    pairs = zip(job.journal, job.source, strict=True)
    return ((record, item.read()) for record, item in pairs if "rows" in record)


def _write_videos(job: PredictJob, folder: Path) -> None:
    classes, frames = job.model.spec.classes, _with_progress(_frames(job), "video", job.source.count())
    draw = task_of(job.config).draw_rows
    for file, own in groupby(frames, lambda frame: frame[0]["image"]["file_name"]):
        path = folder / file if file.lower().endswith(".mp4") else with_ending(folder / file, ".mp4")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_video(path, ((r["image"]["seconds"], draw(image, r["rows"], classes)) for r, image in own))


def _files(job: PredictJob, records: Iterable[Record]) -> Iterator[LabelledImage]:
    for record in records:
        file = record["image"]["file_name"]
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
