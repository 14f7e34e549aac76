"""Instance masks: PNG files with a value or a colour for each object, in a folder beside the images."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from detfit.datasets.formats import mask_values, split_files
from detfit.datasets.formats.mask_files import Mask, as_rle
from detfit.datasets.formats.mask_values import ClassList
from detfit.datasets.formats.names import folded, folder_of, path_parts, split_named_in, stem_of, words
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.shapes import UNNAMED_CLASS, Labelled, Shape, collect
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.structures.geometry import Size

# What a folder of masks is called, the surest first: beside instance masks there may be masks of whole classes.
_FOLDER_WORDS = ("instances?|inst|object", "masks?", "labels?|annotations?|anns?|gt|truth|seg|segmentations?")
_AFFIX = re.compile(r"^(mask|label|seg|gt)[_-]?|[_.-]?(masks?|labels?|instances?|inst|seg|segmentation|gt)$")
_NO_CLASSES = (
    "each value is taken for an object; folders such as masks/cat/ name classes, and +experiment=semantic takes each "
    "value for a class"
)
_OBJECT_WORD = re.compile("(object|instances?)(?!.*(object|instance))")  # the last in a path
_SAMPLED_MASKS = 16
# An object can be cut in two by another, so instance masks have some values with separate regions.
_MOST_SCATTERED, _MOST_SCATTERED_IF_BINARY = 0.5, 0.2

T = TypeVar("T")


class _File(NamedTuple):
    name: str
    label: str  # by its folder
    alone: bool = True  # the image has no other file for this label


def find_masks(tree: Tree) -> list[str]:
    """The PNG files of the folders that are named like masks, if some have the name of an image elsewhere."""
    for pattern in _FOLDER_WORDS:
        folders = {
            folder for folder in tree.stems_by_folder if _holds_masks(folder[len(tree.common_folder) :], pattern)
        }
        files = [file for file in tree.with_suffix(".png") if folder_of(file) in folders]
        images = _image_names(tree, folders)
        if any(_image_stem(file, images) in images for file in files):
            return files
    return []


def read(path: Path, split: str, tree: Tree, problems: Problems) -> RawSplit:
    """`masks/cat/a.png` holds the class cat, unless the images have a folder `cat` too."""
    everywhere = find_masks(tree)
    files = [tree.relative(file) for file in split_files.in_folder(path, split, ".png")]
    files = sorted(set(files).intersection(everywhere)) or files  # a split's folder may hold its images too
    folders = frozenset(map(folder_of, files + everywhere))
    images = _image_names(tree, folders)
    image_folders = {name for folder in tree.stems_by_folder.keys() - folders for name in path_parts(folded(folder))}
    by_image: dict[tuple[str, str], list[_File]] = {}
    for file in files:
        stem, names = _image_stem(file, images), path_parts(folder_of(file))
        subfolder = "/".join(name for name in names if folded(name) in image_folders)
        last = names[-1] if len(names) > 1 else ""
        is_class = last and folded(last) not in {stem, *image_folders} and not split_named_in(last)
        label = last if is_class and not _holds_masks(last, "|".join(_FOLDER_WORDS)) else UNNAMED_CLASS
        by_image.setdefault((images.get(stem, stem), subfolder), []).append(_File(file, label))
    # The background is the same in every split, so all are sampled.
    background = mask_values.common_background(Mask.read(tree.root / file) for file in _sample(everywhere or files))
    class_masks = _class_masks(files, tree) if problems.repairs("class_masks") else {}
    class_list = ClassList.find(tree, folder_of(files[0]), problems) if class_masks else None
    reader = _Reader(tree.root, background, class_masks, class_list, problems)
    raw_split = collect(path, (reader.image(*place, masks) for place, masks in by_image.items()), problems)
    if any(category.name == UNNAMED_CLASS for category in raw_split.categories):
        problems.add("unnamed_class", f"{path.name} ({_NO_CLASSES})")
    reader.judge_regions(_sample([file for masks in by_image.values() for file in _marked(masks) if file.alone]))
    folders |= {folder_of(file) for file in class_masks.values()}
    return replace(raw_split, mask_folders=folders, from_cvat=bool(class_list and class_list.by_colour))


@dataclass(frozen=True)
class _Reader:
    root: Path
    background: int | None
    class_masks: dict[str, str]  # for each mask that has one
    class_list: ClassList | None
    problems: Problems

    def image(self, name: str, subfolder: str, files: list[_File]) -> Labelled:
        shapes, size = [], (0, 0)
        for file in _marked(files):
            size, objects = self._objects(file.name, self.problems)
            if file.alone and self.problems.repairs("separate_regions"):
                objects = [part for edges in objects for part in mask_values.separate_objects(edges, size[0])]
            for number, (edges, label) in enumerate(zip(objects, self._labels(file, objects, size), strict=True), 1):
                shapes.append(Shape(f"object {number} of {file.name}", label, rle=as_rle(edges, size)))
        return Labelled(name, shapes, *size, subfolder=subfolder, source=f"{subfolder}/{name}".lstrip("/"))

    def judge_regions(self, files: Sequence[_File]) -> None:
        """Whether the values of these masks look like classes, and not like objects."""
        counts, scattered = [], Counter[str]()
        for file in files:
            size, objects = self._objects(file.name, self.problems.emptied())
            if not mask_values.is_smoothed(objects):
                counts.append(len(objects))
                scattered[file.name] = mask_values.count_scattered(objects, size[0])
        most = _MOST_SCATTERED if max(counts, default=0) > 1 else _MOST_SCATTERED_IF_BINARY
        if scattered.total() > most * sum(counts):
            names = [name for name, count in scattered.items() if count]
            self.problems.add_many("separate_regions", len(names), names)

    def _objects(self, file: str, problems: Problems) -> tuple[Size, list[np.ndarray]]:
        """Each object is the starts and ends of its runs."""
        mask = Mask.read(self.root / file)
        objects = mask_values.without_background(mask, self.background, file, problems).objects()
        if mask_values.is_smoothed(objects):
            problems.add("smoothed_mask", file)
            if problems.repairs("smoothed_mask"):
                objects = mask_values.thresholded(mask).objects()
        return mask.size, objects

    def _labels(self, file: _File, objects: list[np.ndarray], size: Size) -> list[str]:
        if self.class_list and file.name in self.class_masks:
            classes = Mask.read(self.root / self.class_masks[file.name])
            if classes.size != size:
                raise UserError(f"{self.class_masks[file.name]} and {file.name} differ in size. Export them again.")
            self.problems.add("class_masks", file.name)
            return [self.class_list.name_under(edges, classes) for edges in objects]
        return [file.label] * len(objects)


def _marked(files: list[_File]) -> list[_File]:
    uses = Counter(file.label for file in files)
    return [file._replace(alone=uses[file.label] == 1) for file in files]


def _sample(items: Sequence[T]) -> Sequence[T]:
    return items[:: math.ceil(len(items) / _SAMPLED_MASKS) or 1]


def _class_masks(files: Sequence[str], tree: Tree) -> dict[str, str]:
    """`SegmentationClass/a.png` for `SegmentationObject/a.png`, and a mask in such a folder for itself."""
    known = {folded(file): file for file in tree.with_suffix(".png")}
    pairs = {}
    for file in files:
        folder = _OBJECT_WORD.sub("class", folded(folder_of(file)))
        if "class" in folder and (twin := known.get(f"{folder}/{folded(file.rpartition('/')[2])}")):
            pairs[file] = twin
    return pairs


def _holds_masks(folder: str, pattern: str) -> bool:
    """The later word counts: `mask_set/images` holds images, and `images/masks` masks."""
    telling = [word for word in words(folder) if re.fullmatch(f"{pattern}|images|imgs", word)]
    return bool(telling) and bool(re.fullmatch(pattern, telling[-1]))


def _image_names(tree: Tree, mask_folders: Collection[str]) -> dict[str, str]:
    """By stem."""
    return {stem_of(file): file.rpartition("/")[2] for file in tree.images if folder_of(file) not in mask_folders}


def _image_stem(mask: str, images: Collection[str]) -> str:
    """Of `a/masks/1.png`, `masks/a/1.png`, `masks/a.png`, `masks/a.jpg.png` or `masks/a_mask.png`."""
    own = stem_of(stem_of(mask))
    stems = (*path_parts(folded(folder_of(mask)))[::-1], own, _AFFIX.sub("", own))
    return next((stem for stem in stems if stem in images), own)
