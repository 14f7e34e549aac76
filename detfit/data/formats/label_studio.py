"""Label Studio's own JSON and JSON-MIN: a list of tasks, with coordinates in percent of the image's sides."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detfit.data.formats.documents import convert, read_json
from detfit.data.formats.draft import Draft
from detfit.data.formats.shapes import Labelled, Shape, collect, ellipse, rotated_box
from detfit.data.formats.tree import Tree
from detfit.data.images import SUFFIXES
from detfit.data.problems import Problems
from detfit.errors import UserError

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")


class _Result(msgspec.Struct):
    value: dict[str, Any] = {}
    id: str | int | None = None
    type: str = ""
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = None
    ground_truth: bool | None = None


class _Region(msgspec.Struct):
    """A result's value, with the fields of the result itself."""

    type: str = "region"
    original_width: float | None = None
    original_height: float | None = None
    x: float = math.nan
    y: float = math.nan
    width: float | None = None
    height: float = math.nan
    radius_x: float | None = msgspec.field(name="radiusX", default=None)
    radius_y: float = msgspec.field(name="radiusY", default=math.nan)
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None


def read(path: Path, split: str, tree: Tree, problems: Problems) -> Draft:
    content = read_json(path, list[dict[str, Any]] | dict[str, Any], problems)  # type: ignore[arg-type]
    images = _images(content if isinstance(content, list) else [content], path, problems)
    return replace(collect(path, images, problems), normalised=True)


def _images(tasks: list[dict[str, Any]], path: Path, problems: Problems) -> Iterator[Labelled]:
    for number, task in enumerate(tasks, 1):
        file = _file(convert(task.get("data", task), dict[str, Any], path))
        if file is None:
            raise UserError(f"{path}: task {task.get('id', number)} names no image. Remove it, or add data.image.")
        values = _values(task, file, path, problems) if "data" in task else _minimal_values(task)
        if values is None:
            problems.add("unfinished_task", file)
            continue
        regions = convert(values, list[_Region], path)
        pairs = enumerate(zip(regions, values, strict=True), 1)
        shapes = [_shape(region, f"region {count}", _label(value)) for count, (region, value) in pairs]
        sized = next((region for region in regions if region.original_width), _Region())
        yield Labelled(file, shapes, sized.original_height, sized.original_width)


def _file(data: dict[str, Any]) -> str | None:
    """A project names its fields for itself."""
    texts = [value for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    return next((text for text in texts if any(suffix in text.lower() for suffix in SUFFIXES)), None)


def _values(task: dict[str, Any], file: str, path: Path, problems: Problems) -> list[dict[str, Any]] | None:
    """The regions of the annotation marked as ground truth, or else of the last. None if there is no annotation."""
    annotations = convert(task.get("annotations") or task.get("completions") or [], list[_Annotation], path)
    done = sorted((own for own in annotations if not own.was_cancelled), key=lambda own: bool(own.ground_truth))
    if not done:
        return None
    problems.add_many("several_annotations", int(len(done) > 1), [file])
    regions: dict[object, dict[str, Any]] = {}
    for number, result in enumerate(done[-1].result):  # a region's shape and its label can be two results with one id
        sizes = {"original_width": result.original_width, "original_height": result.original_height}
        regions.setdefault(result.id or (number,), {"type": result.type, **sizes}).update(result.value)
    return list(regions.values())


def _minimal_values(task: dict[str, Any]) -> list[dict[str, Any]]:
    return [item for field in task.values() if isinstance(field, list) for item in field if isinstance(item, dict)]


def _label(value: dict[str, Any]) -> str:
    return next((" ".join(map(str, value[key])) for key in _LABEL_KEYS if isinstance(value.get(key), list)), "")


def _shape(region: _Region, record: str, label: str) -> Shape:
    """In fractions of the image's sides."""
    if region.points is not None:
        return Shape(record, label, polygon=[number / 100 for point in region.points for number in point])
    # A turn is about x, y, and keeps right angles only in pixels.
    sides = np.array([region.original_width or 1, region.original_height or 1])
    (x, y), degrees = sides * (region.x, region.y), region.rotation or 0
    if region.radius_x is not None:
        outline = ellipse((x, y), tuple(sides * (region.radius_x, region.radius_y)), degrees)
        return Shape(record, label, polygon=(np.reshape(outline, (-1, 2)) / sides / 100).ravel().tolist())
    if region.width is not None and not math.isnan(region.height):  # a keypoint has only a width
        box = rotated_box((x, y, *sides * (region.width, region.height)), degrees, (x, y))
        return Shape(record, label, (box / np.tile(sides, 2) / 100).tolist(), rotated=bool(degrees))
    return Shape(record, label, kind=region.type)
