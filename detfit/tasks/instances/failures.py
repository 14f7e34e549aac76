"""The failure browser's content: each image's objects, and its detections with their verdicts."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from detfit.datasets.dataset import Dataset
from detfit.datasets.masks import Rle, polygon_rle
from detfit.report.browser import PAGE, Entry, write_browser
from detfit.report.sections import Listing, figure
from detfit.structures.geometry import Size
from detfit.structures.rows import Row, by_image
from detfit.tasks.instances.metrics.overlaps import box_of
from detfit.tasks.instances.metrics.verdicts import Verdict, judge

FAILURES = "failures"

_KINDS = {
    "missed": "Missed",
    "false": "False",
    "class": "Wrong class",
    "poor": "Poor box or mask",
    "label": "Likely label mistake",
}
_LEAST_SCORE = 0.05  # most detections lie below it, and no one would set a threshold there
_USUAL_THRESHOLD = 0.5
_MOST_IMAGES = 20_000  # their pictures take a gigabyte or two


def write_failures(
    folder: Path,
    dataset: Dataset,
    split: str,
    images: Sequence[int],
    truth: Sequence[Row],
    predictions: Sequence[Row],
    doubts: Collection[Row],
    threshold: float | None,
) -> Listing:
    """`doubts` are the predictions that point to a mistake in the labels. Returns the counts at `threshold`."""
    threshold = _USUAL_THRESHOLD if threshold is None else threshold
    least, doubted = min(_LEAST_SCORE, threshold), {id(row) for row in doubts}
    truths, found = by_image(truth), by_image(row for row in predictions if row["score"] >= least)
    entries, counts = [], {}
    for position in images:
        objects = truths[position]
        masks = [_rle(row.get("segmentation"), dataset.splits[split].size(position)) for row in objects]
        verdicts = judge(objects, found[position], masks)
        entries.append(_entry(position, objects, masks, verdicts, doubted))
        counts[position] = _count(objects, [own for own in verdicts if own.detection["score"] >= threshold], doubted)
    entries.sort(key=lambda entry: -counts[entry.position].total())
    scope = f"{len(images)} images of the {split} split"
    if len(images) > _MOST_IMAGES:
        scope = f"The {_MOST_IMAGES} with most errors among {scope}"
    write_browser(folder / FAILURES, dataset, split, entries[:_MOST_IMAGES], _KINDS, scope, least, round(threshold, 6))
    rows = [(title, str(sum(own[kind] for own in counts.values()))) for kind, title in _KINDS.items()]
    return Listing("Failures", ("Kind", "Count"), rows, f"At a threshold of {figure(threshold)}.", f"{FAILURES}/{PAGE}")


def _entry(
    position: int, objects: list[Row], masks: list[Rle | None], verdicts: list[Verdict], doubted: Collection[int]
) -> Entry:
    truth = [[row["category_id"], _box(row), row["iscrowd"]] for row in objects]
    found = [
        [row["category_id"], _box(row), round(row["score"], 6), kind, number, int(is_hit), int(id(row) in doubted)]
        for row, kind, number, is_hit in verdicts
    ]
    all_masks = [*masks, *(verdict.detection.get("segmentation") for verdict in verdicts)]
    return Entry(position, truth, found, [_text(mask["counts"]) if mask else None for mask in all_masks])


def _count(objects: list[Row], sure: list[Verdict], doubted: Collection[int]) -> Counter[str]:
    """An object is missed if no detection was meant for it, so that each mistake counts once."""
    counts: Counter[str] = Counter(verdict.kind for verdict in sure if verdict.kind != "right")
    seen = {verdict.object for verdict in sure}
    counts["missed"] = sum(number not in seen and not row["iscrowd"] for number, row in enumerate(objects))
    counts["label"] = sum(id(verdict.detection) in doubted for verdict in sure)
    return counts


def _box(row: Row) -> list[float]:
    return [round(value, 1) for value in box_of(row)]


def _rle(segmentation: Any, size: Size) -> Rle | None:
    return polygon_rle(segmentation, size) if isinstance(segmentation, list) else segmentation


def _text(counts: str | bytes) -> str:
    return counts if isinstance(counts, str) else counts.decode()
