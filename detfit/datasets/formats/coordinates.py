"""Coordinates that do not mean what their format says: fractions for pixels, corners or centres for sides."""

from array import array
from collections.abc import Sequence

import numpy as np

from detfit.datasets.formats.raw import RawObject, RawSplit
from detfit.datasets.problems import Problems

_LARGEST_FRACTION = 1.05
_ENOUGH_BOXES = 20  # with fewer, they can all be valid corners by chance
_NEARLY_ALL = 0.98  # a few slips do not hide what a file means


def settle_coordinates(raw_split: RawSplit, problems: Problems) -> None:
    """Rewrites the raw objects where the file as a whole shows what it means, or the user has said it."""
    if raw_split.normalised or not raw_split.objects:
        return
    if _in_fractions(raw_split.objects):
        raw_split.normalised = True
        for item in raw_split.objects:
            item.area = None
        problems.add_many("fractional_box", len(raw_split.objects), [raw_split.origin.name])
    plain = [item for item in raw_split.objects if not item.polygons and not item.rle]  # a mask corrects its own box
    if plain and raw_split.sides_as_written:
        with np.errstate(all="ignore"):
            _settle_boxes(plain, raw_split, problems)


def _in_fractions(items: Sequence[RawObject]) -> bool:
    has_fraction = False
    for item in items:
        numbers = [*item.box, *(number for part in item.polygons for number in array("d", part))]
        if any(abs(number) > _LARGEST_FRACTION for number in numbers):
            return False
        has_fraction |= any(0 < number < 1 for number in numbers)
    return has_fraction


def _settle_boxes(items: list[RawObject], raw_split: RawSplit, problems: Problems) -> None:
    boxes, areas = np.array([item.box for item in items], float), np.array([item.area for item in items], float)
    sides = np.array([(image.width or np.inf, image.height or np.inf) for image in raw_split.images], float)
    frames = np.ones(2) if raw_split.normalised else sides[[item.image for item in items]]
    first, second = boxes[:, :2], boxes[:, 2:]

    def share_inside(low: np.ndarray, high: np.ndarray) -> float:
        return float(((low >= -0.01 * frames) & (low < high) & (high <= 1.01 * frames)).all(axis=1).mean())

    def have_area(box_sides: np.ndarray) -> bool:
        return np.allclose(box_sides.prod(axis=1), areas, rtol=0.01)

    as_corners = share_inside(first, second) >= _NEARLY_ALL
    as_centres = share_inside(first - second / 2, first + second / 2) >= _NEARLY_ALL
    overhang = (first + second > 1.05 * frames).any(axis=1).sum() > max(1, len(items) / 20)
    corner_boxes, centred_boxes = np.c_[first, second - first], np.c_[first - second / 2, second]
    # Without the images' sizes nothing overhangs, and only the number of boxes that fit can tell.
    is_unsized = not np.isfinite(frames).all() and not have_area(second)
    look_like_corners = overhang or (is_unsized and len(np.unique(boxes, axis=0)) >= _ENOUGH_BOXES)
    if share_inside(first, second) == 1 and have_area(second - first) and not have_area(second):
        kind, meant = "corner_box", corner_boxes
    # The user's word also holds for a split that is too small to raise the doubt.
    elif as_centres and problems.repairs("centres_or_corners"):
        kind, meant = "centres_or_corners", centred_boxes
    elif as_corners and (look_like_corners or problems.repairs("corners_or_sides")):
        kind, meant = "corners_or_sides", corner_boxes
    elif as_centres and overhang:
        kind, meant = "centres_or_corners", centred_boxes
    else:
        return
    problems.add_many(kind, len(items), [raw_split.origin.name])
    if problems.repairs(kind):
        for item, box in zip(items, meant.tolist(), strict=True):
            item.box, item.area = box, item.area if kind == "corner_box" else None
