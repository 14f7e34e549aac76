"""Label Studio's regions, whose coordinates are in percent of the image's sides."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detfit.datasets.formats.documents import convert
from detfit.datasets.formats.label_studio_tasks import FORM_KEYS, LABEL_KEYS, Task, finished_tasks
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.shapes import Labelled, Shape, collect, ellipse, rotated_box
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems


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


def read(path: Path, split: str, tree: Tree, problems: Problems) -> RawSplit:
    tasks = list(finished_tasks(path, problems))
    targets = {region["target"] for task in tasks for region in task.regions if region.keys() & FORM_KEYS}
    images = (
        _image(file, values, path, problems) for task in tasks for file, values in _by_image(task, targets, problems)
    )
    return replace(collect(path, images, problems), normalised=True)


def _by_image(task: Task, targets: Collection[str], problems: Problems) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each image with its regions. A field that no region of the project is on, such as a thumbnail, is left out."""
    first = next(iter(task.images.values()))
    if len(task.images) == 1 or not problems.repairs("several_images"):
        yield first, task.regions
        return
    fields = _fields_of(targets, task.images)
    if any(region["target"] in targets and region["target"] not in fields for region in task.regions):
        # Beside an upload's URL, a project may keep the bare name that the file had.
        if not all(file == first or ("/" not in file and first.endswith(f"-{file}")) for file in task.images.values()):
            problems.add("unmatched_images", first)
        yield first, task.regions
        return
    used = [field for field in task.images if field in fields.values() or field.endswith("]")]  # all of a list
    problems.add_many("several_images", int(len(used) > 1), [first])
    for field in used or list(task.images)[:1]:
        yield task.images[field], [region for region in task.regions if fields.get(region["target"]) == field]


def _fields_of(targets: Collection[str], fields: Collection[str]) -> dict[str, str]:
    """The export does not have the project's settings, so this goes by names: `img2` or `label_2` is on `image2`."""
    found = {}
    for target in targets:
        alike = [target] if target in fields else [f for f in fields if _last_word(f) == _last_word(target)]
        if len(alike) == 1:
            found[target] = alike[0]
    others = [target for target in targets if target not in found]
    if len(others) == 1 and "image" in fields:  # as in Label Studio's templates
        found[others[0]] = "image"
    return found


def _last_word(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"\d+|[A-Z]?[a-z]+|[A-Z]", name)[-1:]]


def _image(file: str, values: list[dict[str, Any]], path: Path, problems: Problems) -> Labelled:
    regions, shapes = convert(values, list[_Region], path), []
    for number, (region, value) in enumerate(zip(regions, values, strict=True), 1):
        labels = next((list(map(str, value[key])) for key in LABEL_KEYS if isinstance(value.get(key), list)), [])
        if len(labels) > 1 and problems.repairs("several_labels"):  # they are in the order of the clicks
            problems.add("several_labels", f"{file}, region {number}")
            labels.sort()
        shapes.append(_shape(region, f"region {number}", " ".join(labels)))
    sized = next((region for region in regions if region.original_width), _Region())
    return Labelled(file, shapes, sized.original_height, sized.original_width)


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
