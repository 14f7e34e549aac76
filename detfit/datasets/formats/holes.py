"""Holes, which polygons cannot have. People draw them as a part inside another, or as a shape called background."""

from array import array
from collections import defaultdict
from itertools import permutations

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.formats.raw import NO_BOX, RawObject, RawSplit
from detfit.datasets.formats.shapes import encoded
from detfit.datasets.masks import Rle, checked_rle, polygon_rle, rle_pixels
from detfit.datasets.problems import Problems
from detfit.structures.geometry import Size

_SMALLEST_HOLE = 16  # in pixels; a smaller one is lost in the error of the area
_COVERED = 0.9  # a shape that hides this much of an object is no hole in it


def cut_holes(raw_split: RawSplit, positions: np.ndarray, sizes: np.ndarray, problems: Problems) -> None:
    """`positions` maps the raw images into `sizes`."""
    for item in raw_split.objects:
        if len(item.polygons) > 1 and not raw_split.normalised and positions[item.image] >= 0:
            _cut_inner_parts(item, tuple(sizes[positions[item.image]].tolist()), raw_split, problems)
    if problems.repairs("background_shape"):
        _cut_backgrounds(raw_split, positions, sizes, problems)


def _cut_inner_parts(item: RawObject, size: Size, raw_split: RawSplit, problems: Problems) -> None:
    """COCO fills every part. One inside another adds nothing then, so it is a hole unless `area` counts it in."""
    parts = _parts(item)
    bounds = [(min(part[::2]), min(part[1::2]), -max(part[::2]), -max(part[1::2])) for part in parts]
    nested = [(a, b) for a, b in permutations(range(len(parts)), 2) if all(map(float.__lt__, bounds[a], bounds[b]))]
    if not nested or not all(np.abs(part).max() <= 2 * max(size) for part in parts):
        return
    rles = [polygon_rle([part.tolist()], size) for part in parts]
    areas = [coco_mask.area(rle) for rle in rles]
    if not any(_SMALLEST_HOLE <= 0.99 * areas[b] <= _shared(rles[a], rles[b]) for a, b in nested):
        return
    pixels = np.zeros(size, np.uint8)
    for rle in rles:
        pixels ^= rle_pixels(rle)
    left, filled = int(pixels.sum()), int(coco_mask.area(coco_mask.merge(rles)))
    where, margin = raw_split.place_of(item), (filled - left) / 2
    if item.area and abs(item.area - left) < margin:
        item.polygons, item.rle = (), encoded(pixels)
        problems.add("cut_hole", where)
    elif item.area and abs(item.area - filled) <= margin:
        problems.add("filled_hole", where)
    elif problems.repairs("inner_part"):
        item.polygons, item.rle, item.area = (), encoded(pixels), None
        problems.add("inner_part", where)


def _cut_backgrounds(raw_split: RawSplit, positions: np.ndarray, sizes: np.ndarray, problems: Problems) -> None:
    """As CVAT's and LabelMe's mask exports do. Where most such shapes lie on no object, they are a class."""
    labels = {label for label, own in enumerate(raw_split.categories) if own.name.lower().strip("_") == "background"}
    backgrounds = [item for item in raw_split.objects if item.category in labels] if labels else []
    by_image: dict[int, list[RawObject]] = {item.image: [] for item in backgrounds if positions[item.image] >= 0}
    for item in raw_split.objects if by_image else ():
        if item.image in by_image and item.category not in labels and (item.polygons or item.rle):
            by_image[item.image].append(item)
    cuts: dict[int, list[Rle]] = defaultdict(list)  # by the object's identity
    holes = 0
    for shape in (shape for shape in backgrounds if shape.image in by_image):
        size: Size = tuple(sizes[positions[shape.image]].tolist())
        hole = _mask(shape, size, raw_split.normalised)
        masks = ((item, _mask(item, size, raw_split.normalised)) for item in by_image[shape.image])
        under = [item for item, mask in masks if _lies_on(shape, hole, item, mask)]
        holes += bool(under)
        for item in under:
            cuts[id(item)].append(hole)
    if not holes or 2 * holes < len(backgrounds):
        return
    problems.add_many("background_shape", len(backgrounds), (raw_split.images[own.image].file for own in backgrounds))
    raw_split.objects = [item for item in raw_split.objects if item.category not in labels]
    for item in (item for item in raw_split.objects if id(item) in cuts):
        size = tuple(sizes[positions[item.image]].tolist())
        pixels = rle_pixels(_mask(item, size, raw_split.normalised)) > rle_pixels(coco_mask.merge(cuts[id(item)]))
        item.polygons, item.rle, item.box, item.area = (), encoded(pixels), NO_BOX, None


def _lies_on(shape: RawObject, hole: Rle, item: RawObject, mask: Rle) -> bool:
    """In one layer, which is all that most formats have, a shape lies on an object that holds most of it."""
    shared = _shared(hole, mask)
    is_above = shape.layer > item.layer or (shape.layer == item.layer and 2 * shared >= coco_mask.area(hole))
    return bool(is_above and 0 < shared < _COVERED * coco_mask.area(mask))


def _mask(item: RawObject, size: Size, normalised: bool) -> Rle:
    """Of its box, if it has no mask. One that is damaged is empty."""
    x, y, width, height = item.box
    outlines = _parts(item) or [array("d", [x, y, x + width, y, x + width, y + height, x, y + height])]
    with np.errstate(all="ignore"):
        points = [np.reshape(part, (-1, 2)) * (size[::-1] if normalised else 1) for part in outlines]
    # The rasteriser walks along every edge, so a wild point is brought near.
    parts = [np.nan_to_num(part).clip(-max(size), 2 * max(size)).ravel().tolist() for part in points]
    return (checked_rle(item.rle.counts, size) if item.rle else None) or polygon_rle(parts, size)


def _parts(item: RawObject) -> list[array]:
    return [part for part in (array("d", part) for part in item.polygons) if len(part) >= 6 and len(part) % 2 == 0]


def _shared(first: Rle, second: Rle) -> int:
    return int(coco_mask.area(coco_mask.merge([first, second], intersect=True)))
