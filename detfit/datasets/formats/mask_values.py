"""What the values of a mask mean: which is the background, which are objects, and of which class."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from detfit.datasets.formats.documents import read_lines
from detfit.datasets.formats.mask_files import BLACK, GREY, TRANSPARENT, WHITE, Mask, regions
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.structures.run_lengths import area_of

_VOID, _VOID_COLOUR = 255, 0xE0E0C0  # in a palette, Pascal VOC's outline around objects
_BORDER_SHARE, _AGREEING_MASKS = 0.75, 0.75
_MANY_VALUES, _THIN_PIXELS = 8, 2.5
_MOST_CLASS_VALUES = 64
_SPECK_SHARE, _SPECK_PIXELS = 0.05, 9  # a region that is this small, or this share of the largest, is no object
_LABEL_MAP_ROW = re.compile(r'"?([^#:][^:]*):' + r'[\s",;]*(\d{1,3})(?:\.0*)?(?![\d.e])' * 3)


class ClassList(NamedTuple):
    """The names of a class mask's values: CVAT's labelmap.txt has colours, and LabelMe's class_names.txt indices."""

    by_colour: dict[int, str]
    by_index: list[str]

    @classmethod
    def find(cls, tree: Tree, near: str, problems: Problems) -> "ClassList | None":
        """The list in the folder `near`, or in the closest above it."""
        for file in sorted(tree.with_suffix("labelmap.txt", "class_names.txt"), key=len, reverse=True):
            if f"{near}/".startswith(file[: file.rfind("/") + 1]):
                lines = read_lines(tree.root / file, problems)
                rows = filter(None, map(_LABEL_MAP_ROW.match, lines))
                by_colour = {int(row[2]) << 16 | int(row[3]) << 8 | int(row[4]): row[1] for row in rows}
                return cls(by_colour, [] if file.lower().endswith("labelmap.txt") else lines)
        return None

    def name_under(self, edges: np.ndarray, classes: Mask) -> str:
        """The class that most of an object's runs begin on, or "" if the list does not have it."""
        runs, lengths = classes.runs_at(edges[::2]), edges[1::2] - edges[::2]
        if self.by_colour:
            return self.by_colour.get(_commonest(classes.colours[runs], lengths)[0], "")
        index = _commonest(classes.values[runs], lengths)[0]
        if classes.palette is None and index % GREY == 0:
            index //= GREY
        return self.by_index[index] if 0 <= index < len(self.by_index) else ""


def common_background(masks: Iterable[Mask]) -> int | None:
    """The colour that nearly all masks have along their border and over most of their area, if there is one.

    One mask cannot say it: an object may fill a picture.
    """
    votes: Counter[int | None] = Counter()
    for mask in masks:
        colours = mask.colours
        if (colours == colours[0]).all():
            continue
        border = colours[mask.runs_along_border()]
        colour, share = _commonest(border, np.ones(len(border)))
        is_ground = share >= _BORDER_SHARE and colour == _commonest(colours, np.diff(mask.edges))[0]
        votes[colour if is_ground else None] += 1
    agreed = [colour for colour, count in votes.items() if count >= _AGREEING_MASKS * votes.total()]
    return agreed[0] if agreed else None


def without_background(mask: Mask, background: int | None, file: str, problems: Problems) -> Mask:
    """The mask with 0 for all that is no object. `background` is the colour that the dataset's masks agree on."""
    values = mask.values
    if mask.palette is not None:
        is_ground = values == 0
    elif (values == TRANSPARENT).any():
        is_ground = values == TRANSPARENT
    elif (values == BLACK).any() or len(values) == 1:
        is_ground = values == BLACK
    else:
        is_ground = values == WHITE
    agreed = mask.colours == background
    if mask.palette is not None and agreed[is_ground].any():
        agreed = is_ground  # indices can be so dark that they share the background's colour
    if agreed.any() and (agreed != is_ground).any() and problems.repairs("mask_background"):
        problems.add("mask_background", file)
        is_ground = agreed
    if mask.palette is not None and (at_255 := (values == _VOID) & ~is_ground).any():
        others = np.unique(values[~is_ground & ~at_255])
        is_void = mask.palette[_VOID] == _VOID_COLOUR or (len(others) > 0 and others[-1] == len(others))
        if is_void or not problems.repairs("palette_255"):
            is_ground = is_ground | at_255
        else:
            problems.add("palette_255", file)
    return mask.with_values(np.where(is_ground, 0, values + 1))


def is_smoothed(objects: Sequence[np.ndarray]) -> bool:
    """The values of a smoothed edge are each a thin line, or specks."""
    if len(objects) <= _MANY_VALUES:
        return False
    return bool(np.median([np.median(edges[1::2] - edges[::2]) for edges in objects]) < _THIN_PIXELS)


def thresholded(mask: Mask) -> Mask:
    """Of a mask as it was read: 1 for each pixel that is nearer to the object's grey than to the border's."""
    colours = mask.colours.clip(min=0)
    grey = (colours >> 16) + (colours >> 8 & 0xFF) + (colours & 0xFF)
    distance = np.abs(grey - np.median(grey[mask.runs_along_border()]))
    return mask.with_values((distance > distance.max() / 2).astype(np.int32))


def separate_objects(edges: np.ndarray, height: int) -> list[np.ndarray]:
    """The regions of one value, less the specks."""
    parts = regions(edges, height)
    return [part for part in parts if area_of(part) > _SPECK_PIXELS] or [edges]


def count_scattered(objects: Sequence[np.ndarray], height: int) -> int:
    """How many values have several large regions. A mask with very many values has one for each object."""
    scattered = 0
    for edges in objects if len(objects) <= _MOST_CLASS_VALUES else ():
        areas = sorted(map(area_of, separate_objects(edges, height)))
        scattered += len(areas) > 1 and areas[-2] > _SPECK_SHARE * areas[-1]
    return scattered


def _commonest(values: np.ndarray, weights: np.ndarray) -> tuple[int, float]:
    """With its share of the weight."""
    distinct, positions = np.unique(values, return_inverse=True)
    totals = np.bincount(positions, weights)
    return int(distinct[totals.argmax()]), totals.max() / totals.sum()
