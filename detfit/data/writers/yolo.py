"""YOLO as Ultralytics lays it out: data.yaml, and a text file for each image with a box or one polygon a line."""

import math
from pathlib import Path

import numpy as np
import yaml

from detfit.data.masks import polygon_rle
from detfit.data.problems import Problems
from detfit.data.writers.outlines import Ring, join, shared_area
from detfit.data.writers.records import Categories, LabelledImage, Splits
from detfit.data.writers.shapes import outlined_objects, rings_of

IMAGES = "images/{split}"

_PARTS = "objects have several parts, and YOLO has one polygon for each. The parts are joined by lines of no width"
_MIXED = "images have both boxes and polygons, which detfit reads and some other tools do not"
_DIGITS = 8
_OVERHANG_PIXELS = 1  # up to this, moving a corner to the edge hardly changes the shape


def write(root: Path, splits: Splits, categories: Categories, changes: Problems) -> None:
    for split, images in splits.items():
        folder = root / "labels" / split
        folder.mkdir(parents=True)
        for image in images:
            (folder / image.file).with_suffix(".txt").write_text(_labels(image, changes))
    content = {split: IMAGES.format(split=split) for split in splits} | {"names": categories.names}
    # Everything is quoted, because parsers disagree on what `no`, `y` and `1e3` are.
    (root / "data.yaml").write_text(
        yaml.safe_dump(content, default_style='"', sort_keys=False, allow_unicode=True), "utf-8"
    )


def _labels(image: LabelledImage, changes: Problems) -> str:
    sides, lines = np.array(image.size[::-1]), []
    objects = list(outlined_objects(image, changes))
    for row, rings in objects:
        if parts := _fit_to_join(rings, image, changes):
            numbers = join(parts).clip(0, sides)
        else:
            x, y, width, height = row["bbox"]
            corners = np.clip([(x, y), (x + width, y + height)], 0, sides)
            numbers = np.array([corners.mean(axis=0), corners[1] - corners[0]])
        if len(parts) > 1:
            changes.add(_PARTS, image.file)
        lines.append(f"{row['category_id']} {_fractions(numbers / sides)}\n")
    if len({bool(rings) for _, rings in objects}) > 1:
        changes.add(_MIXED, image.file)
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
