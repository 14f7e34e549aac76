"""The VGG Image Annotator's JSON: the exports of versions 1 and 2, and the project file."""

import math
from pathlib import Path
from typing import Any

import msgspec

from detfit.datasets.formats.documents import convert, read_json
from detfit.datasets.formats.names import folded, words
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.shapes import UNNAMED_CLASS, Labelled, Shape, collect, ellipse, shape_kind
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems

_SURE_WORDS = ("class", "label", "category")
_CLASS_WORDS = (*_SURE_WORDS, "name", "type", "object")  # the likeliest first


class _Geometry(msgspec.Struct):
    name: str = ""
    all_points_x: list[float] = []
    all_points_y: list[float] = []
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    cx: float = math.nan
    cy: float = math.nan
    r: float | None = None
    rx: float = math.nan
    ry: float = math.nan
    theta: float = 0  # in radians


class _Region(msgspec.Struct):
    shape_attributes: _Geometry
    region_attributes: dict[str, Any] = {}


class _Image(msgspec.Struct):
    filename: str
    regions: list[_Region | None] | dict[str, _Region] = []  # version 1 numbers them in a dict

    @property
    def drawn(self) -> list[_Region]:
        return list(filter(None, self.regions.values() if isinstance(self.regions, dict) else self.regions))


class _Attribute(msgspec.Struct):
    options: dict[str, str] = {}  # descriptions by id


def read(path: Path, split: str, tree: Tree, problems: Problems, class_field: str | None = None) -> RawSplit:
    content = read_json(path, dict[str, Any], problems)
    images = convert(content.get("_via_img_metadata", content), dict[str, _Image], path).values()
    declared = convert(content.get("_via_attributes", {}), dict[str, dict[str, _Attribute]], path).get("region", {})
    attribute = _class_attribute([region for image in images for region in image.drawn], class_field, path, problems)
    options = declared.get(attribute or "", _Attribute()).options

    def shape(number: int, region: _Region) -> Shape:
        label = UNNAMED_CLASS if attribute is None else _text(region.region_attributes.get(attribute))
        return _shape(region.shape_attributes, f"region {number}", (label.isdigit() and options.get(label)) or label)

    labelled = (
        Labelled(image.filename, [shape(*pair) for pair in enumerate(image.drawn, 1)], maybe_unopened=not image.drawn)
        for image in images
    )
    return collect(path, labelled, problems)


def _class_attribute(regions: list[_Region], class_field: str | None, path: Path, problems: Problems) -> str | None:
    """VIA has no classes, only attributes that each project names for itself."""
    used = dict.fromkeys(key for region in regions for key, value in region.region_attributes.items() if _text(value))
    if named := [key for key in used if class_field and folded(key) == folded(class_field)]:
        return named[0]
    likely = list(dict.fromkeys(key for word in _CLASS_WORDS for key in used if word in words(key)))
    chosen = next(iter(likely or used), None)
    sure = [key for key in likely if set(words(key)).intersection(_SURE_WORDS)]
    if len(sure or likely or used) > 1:
        problems.add("guessed_class", f"{path.name} ({chosen} was taken, of {', '.join(used)})")
    elif regions and not used:
        problems.add("unnamed_class", path.name)
    return chosen


def _text(value: object) -> str:
    """A checkbox's value is a dict of the ticked options."""
    if isinstance(value, dict):
        return " ".join(sorted(option for option, ticked in value.items() if ticked))
    return "" if value is None else str(value).strip()


def _shape(drawn: _Geometry, record: str, label: str) -> Shape:
    kind = shape_kind(drawn.name)
    if kind == "polygon" and len(drawn.all_points_x) == len(drawn.all_points_y):
        points = zip(drawn.all_points_x, drawn.all_points_y, strict=True)
        return Shape(record, label, polygon=[number for point in points for number in point])
    if kind == "rect":
        return Shape(record, label, box=(drawn.x, drawn.y, drawn.width, drawn.height))
    if kind in ("circle", "ellipse"):
        radii = (drawn.rx, drawn.ry) if drawn.r is None else (drawn.r, drawn.r)
        return Shape(record, label, polygon=ellipse((drawn.cx, drawn.cy), radii, math.degrees(drawn.theta)))
    return Shape(record, label, kind=kind)
