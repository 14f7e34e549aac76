"""YOLO as Ultralytics lays it out: data.yaml, and a text file for each image with a box or one polygon a line."""

import math
from pathlib import Path

import numpy as np
import yaml

from detfit.datasets.masks import polygon_rle
from detfit.datasets.problems import Problems
from detfit.datasets.writers.outlines import Ring, join, shared_area
from detfit.datasets.writers.records import Categories, LabelledImage, Splits
from detfit.datasets.writers.shapes import outlined_objects, rings_of

IMAGES = "images/{split}"

_PARTS = "objects have several parts, and YOLO has one polygon for each. The parts are joined by lines of no width"
_MIXED = "objects have only a box and became rectangles, since Ultralytics and CVAT take no boxes among polygons"
_NO_VAL = "split is given as `val` too, since Ultralytics needs one. Its scores will be too high"
_DIGITS = 8
_OVERHANG_PIXELS = 1  # up to this, moving a corner to the edge hardly changes the shape


def write(root: Path, splits: Splits, categories: Categories, changes: Problems) -> None:
    has_polygons = False
    for split, images in splits.items():
        folder = root / "labels" / split
        folder.mkdir(parents=True)
        for image in images:
            (folder / image.file).with_suffix(".txt").write_text(text := _labels(image, changes))
            has_polygons |= any(len(line.split()) > 5 for line in text.splitlines())
    for file in root.glob("labels/*/*.txt") if has_polygons else ():
        _boxes_to_rectangles(file, changes)
    # Ultralytics insists on both keys, and CVAT on a path or a list for each.
    folders: dict[str, object] = {"train": [], "val": []}
    folders |= {split: IMAGES.format(split=split) for split in splits}
    if not folders["val"] and folders["train"]:
        folders["val"] = folders["train"]
        changes.add(_NO_VAL, "images/train")
    # Everything is quoted, because parsers disagree on what `no`, `y` and `1e3` are.
    content = folders | {"names": categories.names}
    text = yaml.safe_dump(content, default_style='"', sort_keys=False, allow_unicode=True)
    (root / "data.yaml").write_text(text, "utf-8")


def _boxes_to_rectangles(file: Path, changes: Problems) -> None:
    lines = file.read_text().splitlines(keepends=True)
    boxes = {number: line.split() for number, line in enumerate(lines) if len(line.split()) == 5}
    for number, (label, *box) in boxes.items():
        centre, sides = np.array(box, float).reshape(2, 2)
        corners = centre + sides / 2 * [(-1, -1), (1, -1), (1, 1), (-1, 1)]
        lines[number] = f"{label} {_fractions(corners.clip(0, 1))}\n"
        changes.add(_MIXED, file.name)
    if boxes:
        file.write_text("".join(lines))


def _labels(image: LabelledImage, changes: Problems) -> str:
    sides, lines = np.array(image.size[::-1]), []
    for row, rings in outlined_objects(image, changes):
        if parts := _fit_to_join(rings, image, changes):
            numbers = join(parts).clip(0, sides)
        else:
            x, y, width, height = row["bbox"]
            corners = np.clip([(x, y), (x + width, y + height)], 0, sides)
            numbers = np.array([corners.mean(axis=0), corners[1] - corners[0]])
        if len(parts) > 1:
            changes.add(_PARTS, image.file)
        lines.append(f"{row['category_id']} {_fractions(numbers / sides)}\n")
    return "".join(lines)


def _fractions(values: np.ndarray) -> str:
    """Rounded up, as pycocotools rounds a corner that is on the edge between two of its steps. So no pixel changes."""
    return " ".join(f"{math.ceil(value * 10**_DIGITS) / 10**_DIGITS:.{_DIGITS}f}" for value in values.flat)


def _fit_to_join(rings: list[Ring], image: LabelledImage, changes: Problems) -> list[Ring]:
    """Trace anew what leaves the image, which YOLO forbids, or overlaps, which in one polygon would cancel out."""
    outside = any(np.abs(ring - ring.clip(0, image.size[::-1])).max() > _OVERHANG_PIXELS for ring in rings)
    if outside or (len(rings) > 1 and shared_area(rings) >= 1):
        return rings_of(polygon_rle([ring.ravel().tolist() for ring in rings], image.size), image, changes)
    return rings
