"""From pairs of an image and a class mask to an index, in which each class that an image shows is one object."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from detfit.config.data import Data
from detfit.datasets.cache import IndexCache, Indexed
from detfit.datasets.class_masks.classes import IGNORED, Classes, find_classes
from detfit.datasets.class_masks.legends import legend_files, read_legends
from detfit.datasets.class_masks.noise import nearest_values
from detfit.datasets.class_masks.pairs import Pair
from detfit.datasets.class_masks.scans import Region, Scan, read_mask, regions_of, scan
from detfit.datasets.formats.mask_files import Mask
from detfit.datasets.formats.names import folder_of
from detfit.datasets.formats.raw import id_order, ids_from_files
from detfit.datasets.formats.tree import Tree
from detfit.datasets.index import Images, Objects, Ragged
from detfit.datasets.problems import Problems
from detfit.datasets.threads import read_all
from detfit.errors import UserError
from detfit.images.decoding import UnreadableImageError, read_size, same_shape
from detfit.storage import stamp_of
from detfit.structures.geometry import Size

_MOST_UNCLEAR_SHARE = 0.25
_WORKING_COPIES = 8  # a mask that is mended takes as much memory as this many pictures


class _Labelled(NamedTuple):
    size: Size
    regions: dict[int, Region]  # by label
    has_strays: bool = False
    unclear_share: float = 0  # of its pixels, which are not near any class's value


def read(pairs: Mapping[str, Sequence[Pair]], tree: Tree, config: Data, problems: Problems) -> dict[str, Indexed]:
    """By split. The result is cached until one of the files or settings changes."""
    legends = legend_files(tree)
    files = [*legends, *(file for own in pairs.values() for pair in own for file in (pair.image, pair.mask))]
    settings = [config.ignore_index, config.exif, config.repair, config.ignore_problems]
    context = [{split: len(own) for split, own in pairs.items()}, [_stamp(tree.root, f) for f in files], settings]
    caches = {split: IndexCache(tree.root, context, split) for split in pairs}
    parts = {split: cached for split, cache in caches.items() if (cached := cache.load())}
    if len(parts) < len(pairs):
        parts = _read(pairs, legends, tree.root, config, found := problems.emptied())
        if "unreadable_image" not in found.counts:  # which may pass
            for split, cache in caches.items():
                cache.save(parts[split])
    problems.extend(next(iter(parts.values())).problems)
    folders = {folder_of(pair.mask) for own in pairs.values() for pair in own}
    folders -= {folder_of(pair.image) for own in pairs.values() for pair in own}
    others = [*files, *(file for file in tree.images if folder_of(file) in folders)]
    return {split: part._replace(other_files=others, every_pixel_labelled=True) for split, part in parts.items()}


def _stamp(root: Path, file: str) -> tuple[object, ...]:
    with suppress(OSError):
        return file, *stamp_of(root / file)
    return (file,)


def _read(
    pairs: Mapping[str, Sequence[Pair]], legends: Sequence[str], root: Path, config: Data, problems: Problems
) -> dict[str, Indexed]:
    """Every mask is decoded once, and only those that need mending a second time."""
    apply_exif, scans, sizes = config.exif == "apply", {}, {}
    every_pair = list(dict.fromkeys(pair for own in pairs.values() for pair in own))
    measured = read_all(partial(_image_sizes, root, apply_exif), every_pair, "measuring images")
    largest = _WORKING_COPIES * max((own[0][0] * own[0][1] for own in measured if not isinstance(own, str)), default=1)
    scanned = read_all(partial(_scan, root, apply_exif), every_pair, "reading masks", largest)
    for pair, image_sizes, own in zip(every_pair, measured, scanned, strict=True):
        if isinstance(image_sizes, str) or isinstance(own, str):
            problems.add("unreadable_image", image_sizes if isinstance(image_sizes, str) else str(own))
        elif size := _frame(pair, own.size, image_sizes, problems):
            scans[pair], sizes[pair] = own, size
    if not scans:
        return {split: _indexed({}, None, problems) for split in pairs}
    by_mask = {pair.mask: own for pair, own in scans.items()}
    classes = find_classes(by_mask, read_legends(legends, root, problems), config, problems)

    def label(pair: Pair) -> _Labelled:
        as_scanned = _as_scanned(scans[pair], classes) if sizes[pair] == scans[pair].size else None
        return as_scanned or _mended(read_mask(root / pair.mask, apply_exif), sizes[pair], classes)

    labelled = dict(zip(scans, read_all(label, list(scans), "labelling masks", largest), strict=True))
    for pair, result in labelled.items():
        if result.unclear_share > _MOST_UNCLEAR_SHARE:
            problems.add("unclear_mask", f"{pair.mask} ({result.unclear_share:.0%})")
        elif result.has_strays:
            problems.add("stray_value", pair.mask)
    return {
        split: _indexed({pair.image: labelled[pair] for pair in own if pair in labelled}, classes, problems)
        for split, own in pairs.items()
    }


def _image_sizes(root: Path, apply_exif: bool, pair: Pair) -> tuple[Size, Size] | str:
    """As `data.exif` has it and the other way, or why the image cannot be read."""
    try:
        return read_size(root / pair.image, apply_exif), read_size(root / pair.image, not apply_exif)
    except UnreadableImageError as error:
        return f"{pair.image} ({error})"


def _scan(root: Path, apply_exif: bool, pair: Pair) -> Scan | str:
    try:
        return scan(read_mask(root / pair.mask, apply_exif))
    except UserError as error:
        return str(error).rstrip(".")


def _frame(pair: Pair, mask: Size, image: tuple[Size, Size], problems: Problems) -> Size | None:
    """The size in which the image is labelled, or None if it is left out. `decode` turns and scales it to that."""
    if mask in image:
        return mask
    described = f"{pair.mask} is {mask[1]}x{mask[0]}, and its image {image[0][1]}x{image[0][0]}"
    if any(same_shape(size, mask) for size in image):
        problems.add("rescaled_mask", described)
        return mask
    problems.add("misshapen_mask", described)
    is_left_out = "misshapen_mask" in problems.to_ignore and not problems.repairs("misshapen_mask")
    return None if is_left_out else image[0]


def _as_scanned(own: Scan, classes: Classes) -> _Labelled | None:
    """None unless each of the mask's values is ignored or a class to itself."""
    values = classes.coding.values(own.tally.values, own).tolist()
    if own.regions is None or not all(value in classes.labels for value in values):
        return None
    labels = [classes.labels[value] for value in values]
    regions = {label: region for label, region in zip(labels, own.regions, strict=True) if label != IGNORED}
    return _Labelled(own.size, regions) if len(regions) == len(labels) - labels.count(IGNORED) else None


def _mended(mask: Mask, size: Size, classes: Classes) -> _Labelled:
    distinct, of_run = np.unique(classes.coding.values(mask.values, mask), return_inverse=True)
    has_strays, unclear = not np.isin(distinct, list(classes.labels)).all(), 0.0
    if has_strays and classes.labels and not classes.census.are_indices:
        nearest, unclear = nearest_values(mask, list(classes.labels), classes.coding, classes.census.is_noisy)
        numbers = (np.array(list(classes.labels.values()), np.int32) + 1)[nearest]
        mask = Mask.of(Image.fromarray(numbers))
    else:
        numbers = np.array([classes.labels.get(value, IGNORED) + 1 for value in distinct.tolist()], np.int32)
        mask = mask.with_values(numbers[of_run])
    if size != mask.size:
        mask = Mask.of(Image.fromarray(_pixels(mask)).resize(size[::-1], Image.Resampling.NEAREST))
    labels = [number - 1 for number in np.unique(mask.values).tolist() if number]
    return _Labelled(size, dict(zip(labels, regions_of(mask), strict=True)), has_strays, unclear)


def _pixels(mask: Mask) -> np.ndarray:
    return np.repeat(mask.values, np.diff(mask.edges)).reshape(mask.size[::-1]).T


def _indexed(by_image: Mapping[str, _Labelled], classes: Classes | None, problems: Problems) -> Indexed:
    ids = dict(zip(by_image, ids_from_files(list(by_image)), strict=True))
    files = sorted(by_image, key=lambda file: id_order(ids[file]))
    images = Images(
        files=Ragged.from_strings(files),
        ids=Ragged.from_strings(json.dumps(ids[file]) for file in files),
        sizes=np.array([by_image[file].size for file in files], np.int64).reshape(-1, 2),
        sources=np.zeros(len(files), np.int64),
    )
    rows = [(at, *item) for at, file in enumerate(files) for item in sorted(by_image[file].regions.items())]
    objects = Objects(
        images=np.array([position for position, _, _ in rows], np.int64),
        labels=np.array([label for _, label, _ in rows], np.int64),
        boxes=np.array([region.box for _, _, region in rows], np.float64).reshape(-1, 4),
        areas=np.array([region.area for _, _, region in rows], np.float64),
        crowd=np.zeros(len(rows), bool),
        polygons=Ragged.from_lengths(np.zeros(0), np.zeros(len(rows), np.int64)),
        rles=Ragged.from_strings(region.counts for _, _, region in rows),
    )
    return Indexed(images, objects, classes.categories if classes else [], problems)
