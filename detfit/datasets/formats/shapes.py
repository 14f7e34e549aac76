"""The shapes that labelling tools draw, and the `RawSplit` that they add up to."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.formats.names import without_credentials
from detfit.datasets.formats.raw import (
    NO_BOX,
    RawCategory,
    RawImage,
    RawObject,
    RawRle,
    RawSplit,
    class_name,
    ids_from_files,
    packed,
)
from detfit.datasets.masks import polygon_rle, rle_pixels
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.images.decoding import MAX_PIXELS

UNNAMED_CLASS = "object"

_ELLIPSE_POINTS = 64  # the polygon then lacks 0.2% of the area
_IGNORED_LABEL = "__ignore__"
_AREA_KINDS = re.compile("brush|mask|polygon|cuboid")
_MARK_KINDS = re.compile("point|skeleton|tag|region|choices|^line$")  # these say something about an object or an image

Point = tuple[float, float]


class Bitmap(NamedTuple):
    """The part of a mask that lies inside its box."""

    left: int
    top: int
    pixels: np.ndarray


class Shape(NamedTuple):
    """It has a box, a mask or both. With neither it is of a `kind` that cannot be trained on, such as a point."""

    record: str  # where a user finds it: "shape 3"
    label: str
    box: Sequence[float] | None = None  # x, y, width, height
    polygon: Sequence[float] | None = None  # x, y, x, y, ...
    bitmap: Bitmap | None = None
    rle: RawRle | None = None
    kind: str = ""
    group: object = None  # shapes of one image, label and group are the parts of one object
    rotated: bool = False  # `box` encloses a rotated one
    layer: int = 0  # a higher one is drawn over a lower one


class Labelled(NamedTuple):
    """One image with its shapes. The other fields are those of `RawImage`."""

    file: str
    shapes: Sequence[Shape]
    height: float | None = None
    width: float | None = None
    path: Path | None = None
    subfolder: str = ""
    source: str = ""  # the file that gives the image its id, if that is not `file`
    maybe_unopened: bool = False  # the format lists it whether or not anyone has looked at it


def collect(origin: Path, images: Iterable[Labelled], problems: Problems) -> RawSplit:
    """Joins the parts of each object, and counts the shapes that make none."""
    raw_split, sources = RawSplit(origin, minimal=True), []
    categories: dict[str, int] = {}
    dropped: list[tuple[int, Shape]] = []
    for position, written in enumerate(images):
        image = written._replace(file=without_credentials(written.file))
        raw_split.images.append(RawImage(0, image.file, image.height, image.width, image.path, image.subfolder))
        sources.append(image.source or image.file.replace("\\", "/"))
        if image.maybe_unopened:
            raw_split.maybe_unopened.append(position)
        groups, unusable = _grouped(image, problems)
        dropped += [(position, shape) for shape in unusable]
        for parts in groups:
            category = categories.setdefault(parts[0].label, len(categories))
            polygons = [part.polygon for part in parts if part.polygon is not None]
            bitmaps = [part.bitmap for part in parts if part.bitmap]
            rle = _painted(bitmaps, polygons, image) if bitmaps else parts[0].rle
            outlines = [] if rle else [packed(polygon) for polygon in polygons]
            box = _enclosing([part.box for part in parts if part.box])
            layer = max(part.layer for part in parts)
            raw_split.objects.append(RawObject(parts[0].record, position, category, box, outlines, rle, layer=layer))
    raw_split.images = [
        image._replace(id=own) for image, own in zip(raw_split.images, ids_from_files(sources), strict=True)
    ]
    raw_split.categories = [RawCategory(None, name) for name in categories]
    raw_split.lost_objects = [position for position, shape in dropped if _is_object(shape, categories)]
    return raw_split


def shape_kind(written: str) -> str:
    """One spelling for the name of a kind of shape."""
    return unicodedata.normalize("NFKC", written).strip(" .\t").lower()


def box_around(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float, float, float]:
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def rotated_box(box: Sequence[float], degrees: float, pivot: Point | None = None) -> Sequence[float]:
    """The upright box around one that is turned clockwise about `pivot`, or about its centre."""
    if not degrees:
        return box
    x, y, width, height = box
    corners = [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]
    return box_around(*_turned(np.array(corners), degrees, pivot or (x + width / 2, y + height / 2)).T.tolist())


def ellipse(centre: Point, radii: Point, degrees: float = 0) -> list[float]:
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    return _turned(np.c_[np.cos(angles), np.sin(angles)] * radii + centre, degrees, centre).ravel().tolist()


def encoded(pixels: np.ndarray) -> RawRle:
    return RawRle(coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode(), pixels.shape)


def _turned(points: np.ndarray, degrees: float, pivot: Point) -> np.ndarray:
    with np.errstate(all="ignore"):  # the repairs count what is not finite
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        return ((points - pivot) @ [[cos, sin], [-sin, cos]] + pivot).round(9)  # so that a right angle is exact


def _grouped(image: Labelled, problems: Problems) -> tuple[Iterable[list[Shape]], list[Shape]]:
    """The parts of each object, and the shapes that lack a class or a usable form."""
    groups: dict[object, list[Shape]] = {}
    unusable = []
    for number, written in enumerate(image.shapes):
        shape, where = written._replace(label=class_name(written.label)), f"{image.file}, {written.record}"
        if not _has_form(shape):
            problems.add("unsupported_shape", f"{where} ({shape.kind})")
            unusable.append(shape)
        elif not shape.label:
            problems.add("unlabelled_shape", where)
            unusable.append(shape)
        elif shape.label == _IGNORED_LABEL:
            problems.add("ignored_shape", where)
        else:
            problems.add_many("rotated_box", int(shape.rotated), [where])
            groups.setdefault(number if shape.group is None else (shape.label, shape.group), []).append(shape)
    return groups.values(), unusable


def _has_form(shape: Shape) -> bool:
    return any(part is not None for part in (shape.box, shape.polygon, shape.bitmap, shape.rle))


def _is_object(shape: Shape, classes: Collection[str]) -> bool:
    """Whether a shape that was dropped leaves an object in its image without a label."""
    if _has_form(shape) or _AREA_KINDS.search(shape.kind):
        return True
    return shape.label in classes and not _MARK_KINDS.search(shape.kind)  # as with a polyline around an object


def _enclosing(boxes: Sequence[Sequence[float]]) -> Sequence[float]:
    if len(boxes) < 2:
        return boxes[0] if boxes else NO_BOX
    corners = [corner for x, y, width, height in boxes for corner in ((x, y), (x + width, y + height))]
    return box_around(*zip(*corners, strict=True))


def _painted(bitmaps: Sequence[Bitmap], polygons: Sequence[Sequence[float]], image: Labelled) -> RawRle:
    if not (image.height and image.width and min(image.height, image.width) >= 1):
        raise UserError(f"{image.source or image.file} has a mask, but no width and height. Export it again.")
    if not image.height * image.width <= MAX_PIXELS:
        raise UserError(f"{image.source or image.file} is declared as over {MAX_PIXELS:,} pixels. Correct its size.")
    size = round(image.height), round(image.width)
    canvas = np.zeros(size, bool)
    for left, top, pixels in bitmaps:
        inside = pixels[max(0, -top) :, max(0, -left) :]
        window = canvas[max(0, top) :, max(0, left) :][: inside.shape[0], : inside.shape[1]]
        window |= inside[: window.shape[0], : window.shape[1]]
    # The rasteriser walks along every edge, so a wild point is brought near.
    parts = [np.nan_to_num(part).clip(-max(size), 2 * max(size)).tolist() for part in polygons if len(part) >= 6]
    return encoded(canvas | rle_pixels(polygon_rle(parts, size)) if parts else canvas)
