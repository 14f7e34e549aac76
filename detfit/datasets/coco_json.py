"""The edge between positions and labels inside, and COCO JSON with the user's ids outside."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
from pycocotools import mask as coco_mask

from detfit.datasets.formats.coco import Segmentation, WrittenId, unpack
from detfit.datasets.formats.documents import read_json
from detfit.datasets.formats.raw import same_id
from detfit.datasets.index import Split, UserId
from detfit.datasets.masks import Rle, checked_rle, polygon_rle, segmentation
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.messages import listing
from detfit.structures.geometry import Size
from detfit.structures.rows import Row


class _Result(msgspec.Struct):
    image_id: WrittenId
    category_id: WrittenId
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: Segmentation = None


class JsonList:
    """Writes a list item by item, so that it is never in memory. The bytes are those of `json.dumps`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._separator = file, b""

    def __enter__(self) -> Self:
        self._file.write(b"[")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.write(b"]")

    def add(self, item: object) -> None:
        self._file.write(self._separator + json.dumps(item, allow_nan=False).encode())
        self._separator = b", "


def truth_rows(split: Split, masks: bool, part: slice = slice(None)) -> list[Row]:
    """Every object and crowd region, or a `part` of them, with positions and labels for ids."""
    objects = split.objects
    columns = (objects.images, objects.labels, objects.boxes, objects.areas, objects.crowd)
    rows = []
    numbers = range(len(objects.images))[part]
    for row, image, label, box, area, crowd in zip(
        numbers, *(column[part].tolist() for column in columns), strict=True
    ):
        rows.append({"image_id": image, "category_id": label, "bbox": box, "area": area, "iscrowd": int(crowd)})
        if masks:
            rows[-1]["segmentation"] = segmentation(objects, row, split.size(image))
    return rows


def with_user_ids(rows: Iterable[Row], split: Split) -> list[Row]:
    """COCO results. Ids can repeat between the sources of a combined dataset, so there each row names its source."""
    results = []
    for row in rows:
        source = split.source(row["image_id"])
        ids = {"image_id": split.image_id(row["image_id"]), "category_id": source.category_ids[row["category_id"]]}
        results.append(row | ids | ({"source": source.name} if len(split.sources) > 1 else {}))
    return results


def read_results(
    path: Path,
    split: Split,
    positions: Mapping[UserId, int | None],
    labels: Mapping[UserId, int | None],
    skip_other_categories: bool,
) -> list[Row]:
    """A COCO results file, with `positions` and `labels` for its ids. An id that has None there is not scored."""
    rows = []
    for number, result in enumerate(read_json(path, list[_Result], Problems())):
        where, image_id, category_id = f"{path}, result {number}", same_id(result.image_id), same_id(result.category_id)
        if image_id not in positions:
            raise UserError(
                f"{where}: image_id {result.image_id!r} is not in the annotations. Give the matching files. Results of "
                "predict need the images.json that was written beside them."
            )
        if category_id not in labels and not skip_other_categories:
            raise UserError(
                f"{where}: category_id {result.category_id!r} is not in the annotations, which have {listing(labels)}. "
                "If the results number the classes in another way, correct them. If they only have further classes, "
                "name those to score in data.classes."
            )
        position, label = positions[image_id], labels.get(category_id)
        if position is None or label is None:
            continue
        row: Row = {"image_id": position, "category_id": label, "score": result.score}
        if result.bbox is not None:
            row["bbox"] = list(result.bbox)
        if result.segmentation:
            row["segmentation"] = _rle(result.segmentation, split.size(position), where)
        if len(row) == 3 or not all(map(math.isfinite, [result.score, *(result.bbox or ())])):
            raise UserError(f"{where}: it needs a finite score, and a bbox or a segmentation. Correct or remove it.")
        rows.append(row)
    return rows


def _rle(written: Segmentation, size: Size, where: str) -> Rle:
    polygons, given = unpack(written)
    rle = None
    if given is not None and list(given.size or size) == list(size):
        rle = checked_rle(given.counts, size)
    elif given is None and all(abs(value) <= 10 * max(size) for part in polygons for value in part):
        parts = [part for part in polygons if len(part) >= 6 and len(part) % 2 == 0]
        empty: Any = {"size": size, "counts": [size[0] * size[1]]}
        rle = polygon_rle(parts, size) if parts else coco_mask.frPyObjects(empty, *size)
        rle["counts"] = rle["counts"].decode()
    if rle is None:
        raise UserError(
            f"{where}: its mask is damaged or not {size[1]}x{size[0]} like its image. Write it at that size."
        )
    return rle
