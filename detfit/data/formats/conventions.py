"""Coordinates that do not mean what their format says: fractions for pixels, corners for sides, parts for holes."""

from array import array
from collections.abc import Sequence
from itertools import permutations

import numpy as np
from pycocotools import mask as coco_mask

from detfit.data.formats.draft import Draft, DraftObject
from detfit.data.formats.shapes import encoded
from detfit.data.masks import polygon_rle, rle_pixels
from detfit.data.problems import Problems
from detfit.structures import Size

_LARGEST_FRACTION = 1.05
_ENOUGH_BOXES = 20  # with fewer, they can all be valid corners by chance
_SMALLEST_HOLE = 16  # in pixels; a smaller one is lost in the error of the area


def settle_coordinates(draft: Draft, problems: Problems) -> None:
    """Rewrites the draft's objects where the file as a whole shows what it means, and names a doubt."""
    if draft.normalised or not draft.objects:
        return
    if _in_fractions(draft.objects):
        draft.normalised = True
        for item in draft.objects:
            item.area = None
        problems.add_many("fractional_box", len(draft.objects), [draft.origin.name])
    plain = [item for item in draft.objects if not item.polygons and not item.rle]  # a mask corrects its own box
    if plain and draft.sides_as_written:
        with np.errstate(all="ignore"):
            _settle_boxes(plain, draft, problems)


def cut_holes(draft: Draft, positions: np.ndarray, sizes: np.ndarray, problems: Problems) -> None:
    """COCO fills every part of a polygon. A part inside another is cut out where the object's `area` leaves it out."""
    for item in draft.objects:
        if len(item.polygons) < 2 or draft.normalised or positions[item.image] < 0:
            continue
        size: Size = tuple(sizes[positions[item.image]].tolist())
        parts = [part for part in (array("d", part) for part in item.polygons) if len(part) >= 6 and len(part) % 2 == 0]
        bounds = [(min(part[::2]), min(part[1::2]), -max(part[::2]), -max(part[1::2])) for part in parts]
        nested = [(a, b) for a, b in permutations(range(len(parts)), 2) if all(map(float.__lt__, bounds[a], bounds[b]))]
        if not nested or not all(np.abs(part).max() <= 2 * max(size) for part in parts):
            continue
        rles = [polygon_rle([part.tolist()], size) for part in parts]
        areas = [coco_mask.area(rle) for rle in rles]
        shared = [(areas[b], coco_mask.area(coco_mask.merge([rles[a], rles[b]], intersect=True))) for a, b in nested]
        if not any(_SMALLEST_HOLE <= 0.99 * inner <= covered for inner, covered in shared):
            continue
        pixels = np.bitwise_xor.reduce([rle_pixels(rle) for rle in rles])
        left, filled = int(pixels.sum()), int(coco_mask.area(coco_mask.merge(rles)))
        where = f"{draft.images[item.image].file}, {item.record}"
        if item.area and abs(item.area - left) < (filled - left) / 2:
            item.polygons, item.rle = (), encoded(pixels)
            problems.add("cut_hole", where)
        else:
            problems.add("filled_hole", where)


def _in_fractions(items: Sequence[DraftObject]) -> bool:
    has_fraction = False
    for item in items:
        numbers = [*item.box, *(number for part in item.polygons for number in array("d", part))]
        if any(abs(number) > _LARGEST_FRACTION for number in numbers):
            return False
        has_fraction |= any(0 < number < 1 for number in numbers)
    return has_fraction


def _settle_boxes(items: list[DraftObject], draft: Draft, problems: Problems) -> None:
    boxes, areas = np.array([item.box for item in items], float), np.array([item.area for item in items], float)
    sides = np.array([(image.width or np.inf, image.height or np.inf) for image in draft.images], float)
    frames = np.ones(2) if draft.normalised else sides[[item.image for item in items]]
    first, second = boxes[:, :2], boxes[:, 2:]

    def fit(low: np.ndarray, high: np.ndarray) -> bool:
        return bool(((low >= -0.01 * frames) & (low < high) & (high <= 1.01 * frames)).all())

    def have_area(box_sides: np.ndarray) -> bool:
        return np.allclose(box_sides.prod(axis=1), areas, rtol=0.01)

    as_corners, as_centres = fit(first, second), fit(first - second / 2, first + second / 2)
    overhang = (first + second > 1.05 * frames).any(axis=1).sum()
    if as_corners and have_area(second - first) and not have_area(second):
        for item, (x1, y1, x2, y2) in zip(items, boxes.tolist(), strict=True):
            item.box = x1, y1, x2 - x1, y2 - y1
        problems.add_many("corner_box", len(items), [draft.origin.name])
    elif as_corners and (overhang > 1 or (len(items) >= _ENOUGH_BOXES and not have_area(second))):
        problems.add_many("corners_or_sides", len(items), [draft.origin.name])
    elif as_centres and overhang > max(1, len(items) / 20):
        problems.add_many("centres_or_corners", len(items), [draft.origin.name])
