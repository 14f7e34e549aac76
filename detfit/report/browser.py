"""The failure browser's files. A page that is opened from a disk cannot fetch, so its data comes as scripts."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from detfit.datasets.dataset import Dataset
from detfit.images.decoding import MAX_PIXELS, UnreadableImageError
from detfit.loading.samples import SampleReader
from detfit.messages import progress_bar
from detfit.redaction import redact
from detfit.report.page import TEMPLATES
from detfit.storage import write_file

PAGE = "index.html"

_USUAL_SIDE, _LONGEST_SIDE = 1024, 4096
_LEAST_OBJECT_PIXELS = 24
_MOST_THREADS = 16


class Entry(NamedTuple):
    """One image, as browser.js reads it. Boxes are x, y, width, height in its own pixels."""

    position: int
    truth: list[list[Any]]  # label, box, whether it is a crowd region
    found: list[list[Any]]  # label, box, score, kind, its object, whether it is a hit, whether it doubts the labels
    masks: list[str | None]  # COCO's run lengths, for `truth` and then `found`


def write_browser(
    folder: Path,
    dataset: Dataset,
    split: str,
    entries: Sequence[Entry],
    kinds: Mapping[str, str],
    scope: str,
    least_score: float,
    threshold: float,
) -> None:
    """Pictures are copied, so that the folder can be taken to another machine. The page is written last."""
    (folder / "images").mkdir(parents=True)
    images = dataset.splits[split]
    write = partial(_write_image, folder / "images", SampleReader(images, dataset.apply_exif))
    threads = min(_MOST_THREADS, os.cpu_count() or 1, MAX_PIXELS // int(images.images.sizes.prod(axis=1).max()))
    if any(source.datasets for source in images.sources):
        threads = 1  # a user's dataset need not be safe in threads
    listed = []
    with ThreadPoolExecutor(max(1, threads)) as pool, progress_bar("pictures", len(entries), "image") as bar:
        for entry, has_picture in zip(entries, pool.map(write, entries), strict=True):
            height, width = images.size(entry.position)
            about = {"id": entry.position, "name": redact(images.name(entry.position)), "size": [width, height]}
            listed.append(about | {"picture": has_picture, "masks": any(entry.masks)})
            listed[-1] |= {"truth": entry.truth, "found": entry.found}
            bar.update()
    data = {"id": uuid.uuid4().hex, "classes": dataset.classes, "least": least_score, "threshold": threshold}
    write_file(folder / "data.js", f"const DATA = {_json(data | {'images': listed})};".encode())
    write_file(folder / "browser.js", resources.files("detfit.report").joinpath("browser.js").read_bytes())
    page = TEMPLATES.get_template("browser.html").render(name=folder.parent.name, scope=scope, kinds=kinds)
    write_file(folder / PAGE, page.encode())


def _write_image(folder: Path, reader: SampleReader, entry: Entry) -> bool:
    """Its masks and its picture. False if the image cannot be read, as when a results file is scored without it."""
    if any(entry.masks):
        (folder / f"{entry.position}.js").write_text(f"addMasks({entry.position}, {_json(entry.masks)});")
    side = _picture_side(max(reader.split.size(entry.position)), [max(box[2:]) for _, box, _ in entry.truth])
    try:
        image = reader.image(entry.position, side)
    except UnreadableImageError:
        return False
    image.thumbnail((side, side))
    image.save(folder / f"{entry.position}.jpg", quality=80)
    return True


def _picture_side(longest: int, object_sides: list[float]) -> int:
    """Larger than usual where the objects would otherwise be too small to zoom in on."""
    needed = longest * _LEAST_OBJECT_PIXELS / max(1, median(object_sides or [longest]))
    return round(min(longest, _LONGEST_SIDE, max(_USUAL_SIDE, needed)))


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
