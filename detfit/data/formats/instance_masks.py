"""Instance masks: PNG files with a value or a colour for each object, in a folder beside the images."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from detfit.data.formats import splits
from detfit.data.formats.draft import Draft, DraftRle
from detfit.data.formats.names import folded, folder_of, path_parts, split_named_in, stem_of, words
from detfit.data.formats.shapes import UNNAMED_CLASS, Labelled, Shape, collect
from detfit.data.formats.tree import Tree
from detfit.data.problems import Problems
from detfit.errors import UserError, first_line

# What a folder of masks is called, the surest first: beside instance masks there may be masks of whole classes.
_FOLDER_WORDS = ("instances?|inst|object", "masks?", "labels?|annotations?|anns?|gt|truth|seg|segmentations?")
_AFFIX = re.compile(r"^(mask|label|seg|gt)[_-]?|[_.-]?(masks?|labels?|instances?|inst|seg|segmentation|gt)$")
_NO_CLASSES = "each value is taken for an object, not for a class; folders such as masks/cat/ name classes"
_MANY_VALUES, _THIN_PIXELS = 8, 2.5
_VOID = 255  # in a palette, Pascal VOC's outline around objects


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


def read(path: Path, split: str, tree: Tree, problems: Problems) -> Draft:
    """`masks/cat/a.png` holds the class cat, unless the images have a folder `cat` too."""
    everywhere = find_masks(tree)
    files = [tree.relative(file) for file in splits.in_folder(path, split, ".png")]
    files = sorted(set(files).intersection(everywhere)) or files  # a split's folder may hold its images too
    folders = frozenset(map(folder_of, files + everywhere))
    images = _image_names(tree, folders)
    image_folders = {name for folder in tree.stems_by_folder.keys() - folders for name in path_parts(folded(folder))}
    by_image: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for file in files:
        stem, names = _image_stem(file, images), path_parts(folder_of(file))
        subfolder = "/".join(name for name in names if folded(name) in image_folders)
        last = names[-1] if len(names) > 1 else ""
        is_class = last and folded(last) not in {stem, *image_folders} and not split_named_in(last)
        label = last if is_class and not _holds_masks(last, "|".join(_FOLDER_WORDS)) else UNNAMED_CLASS
        by_image.setdefault((images.get(stem, stem), subfolder), []).append((file, label))
    draft = collect(path, (_image(*place, masks, tree.root, problems) for place, masks in by_image.items()), problems)
    if any(category.name == UNNAMED_CLASS for category in draft.categories):
        problems.add("unnamed_class", f"{path.name} ({_NO_CLASSES})")
    if len(draft.objects) > 1 and len({(item.image, item.category) for item in draft.objects}) == len(draft.objects):
        problems.add_many("separate_regions", len(draft.objects), files)
    return replace(draft, mask_folders=folders)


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


def _image(name: str, subfolder: str, masks: list[tuple[str, str]], root: Path, problems: Problems) -> Labelled:
    shapes, size = [], (0, 0)
    for file, label in masks:
        values = _values(root / file)
        size = values.shape[0], values.shape[1]
        objects = list(_objects(values))
        shapes += [Shape(f"value {value} of {file}", label, rle=rle) for value, rle in objects]
        # The values of a smoothed edge are each a thin line, or specks.
        runs = [np.median(np.asarray(rle.counts)[1::2]) for _, rle in objects]
        if len(runs) > _MANY_VALUES and np.median(runs) < _THIN_PIXELS:
            problems.add("smoothed_mask", file)
    return Labelled(name, shapes, *size, subfolder=subfolder, source=f"{subfolder}/{name}".lstrip("/"))


def _values(path: Path) -> np.ndarray:
    """(height, width), with 0 for the background: black or transparent, or white in a mask that has neither."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.mode == "P":
                return np.where(np.asarray(image) == _VOID, 0, np.asarray(image))
            if image.mode.startswith("I"):
                return np.asarray(image)
            pixels = np.asarray(image.convert("RGBA"), np.int32)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the mask {path}: {first_line(error)}. Save it again as PNG.") from None
    colours = pixels[..., 0] << 16 | pixels[..., 1] << 8 | pixels[..., 2]
    if (pixels[..., 3] == 0).any():
        return np.where(pixels[..., 3] == 0, 0, colours + 1)  # black can then be an object
    return np.where(colours == 0xFFFFFF, 0, colours) if colours.all() and np.ptp(colours) else colours


def _objects(values: np.ndarray) -> Iterator[tuple[int, DraftRle]]:
    """The runs are found once for all values, as a mask can have thousands."""
    columns = values.ravel("F")
    edges = np.r_[0, np.flatnonzero(columns[1:] != columns[:-1]) + 1, columns.size]
    run_values = columns[edges[:-1]]
    order = np.argsort(run_values, kind="stable")
    distinct, firsts = np.unique(run_values[order], return_index=True)
    for value, runs in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True):
        if value:
            counts = np.diff(np.c_[edges[runs], edges[runs + 1]].ravel(), prepend=0, append=columns.size)
            yield value, DraftRle(np.trim_zeros(counts, "b").tolist(), values.shape)
