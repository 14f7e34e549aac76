"""Reading one source of a dataset: recognise its format, read it, locate its images, repair its objects."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detfit.config.data import Data, MaskFormat, Source
from detfit.config.fields import Target
from detfit.datasets.cache import LEAST_BYTES, IndexCache, Indexed
from detfit.datasets.class_masks import reading as class_masks
from detfit.datasets.class_masks.pairs import find_pairs
from detfit.datasets.class_names import renamed, respellings, without_numbers
from detfit.datasets.coverage import leave_out_unlabelled, merge_records
from detfit.datasets.formats import coco
from detfit.datasets.formats.archive import unpacked
from detfit.datasets.formats.coordinates import settle_coordinates
from detfit.datasets.formats.holes import cut_holes
from detfit.datasets.formats.layout import SplitFiles, find_layout
from detfit.datasets.formats.layout_errors import NothingFoundError
from detfit.datasets.formats.names import SPLITS, folder_of
from detfit.datasets.formats.raw import RawOwnSplit, RawSplit
from detfit.datasets.formats.tree import Tree
from detfit.datasets.index import Images, Objects, SourceInfo
from detfit.datasets.locate import (
    find_images,
    images_as_declared,
    measure_images,
    name_unannotated_images,
    name_untrainable_images,
)
from detfit.datasets.problems import Problems
from detfit.datasets.repair import objects_as_given, repair_objects
from detfit.datasets.splits.dividing import divided
from detfit.errors import UserError
from detfit.garbage import collector_paused

_USUAL_CROWD_SHARE = 0.05  # COCO's own is 0.012
_MOST_CROWD_SHARE, _FEW_CROWDS = 0.2, 2
_NAMING_CLASS_MASKS = (
    "Give each the name of its image, in a folder such as `masks` or with `_mask` at its end, or name the folders with "
    "data.train.annotations and data.train.images."
)

OwnReader = Callable[[Target, str], RawOwnSplit]
"""Reads a split from a user's own dataset. That needs torch, so it is given from above."""


class ReadSource(NamedTuple):
    info: SourceInfo
    parts: dict[str, Indexed]  # by split
    holdout_refusal: str | None = None


def read_sources(
    sources: Sequence[Source], config: Data, problems: Problems, read_own: OwnReader | None, mask_format: MaskFormat
) -> list[ReadSource]:
    """With one spelling for each class in all of them. A user's own dataset keeps its names."""
    read = [_read_source(source, config, problems, read_own, mask_format) for source in sources]
    from_files = [(parts, name) for info, parts, _ in read for name in parts if name not in info.datasets]
    for find_names in (respellings, without_numbers):
        names = find_names([parts[name] for parts, name in from_files], problems)
        for parts, name in from_files:
            parts[name] = renamed(parts[name], names)
        # In class masks, `tissue 1` and `tissue 2` cannot be two objects.
        from_files = [(parts, name) for parts, name in from_files if not parts[name].every_pixel_labelled]
    return read


def _read_source(
    source: Source, config: Data, problems: Problems, read_own: OwnReader | None, mask_format: MaskFormat
) -> ReadSource:
    root, datasets = Path(source.root or ""), source.datasets
    if root.suffix.lower() == ".zip" and root.is_file():
        root = unpacked(root)
    parts = _read_files(root, source, config, problems, mask_format) if source.root else {}
    if len(parts) == 1 and ("train" in parts or "no_training_split" in config.ignore_problems):
        parts = {"val" if "train" in datasets else "train": parts.popitem()[1]}
    if parts and "train" not in parts and "train" not in datasets:
        problems.add("no_training_split", f"{source.name or root.name} ({', '.join(parts)})")
    parts = {name: part for name, part in parts.items() if len(part.images.sizes)}
    fingerprints: dict[str, bytes] = {}
    holdout_refusal = None
    for name, target in datasets.items():
        if read_own is None:
            raise UserError(
                f"The {name} split comes from a dataset object, and this command needs image files. Set data.root to "
                "a folder of images and annotations."
            )
        raw_split, found = read_own(target, name), Problems.of(config)
        holdout_refusal = holdout_refusal or raw_split.holdout_refusal
        fingerprints |= raw_split.fingerprints
        parts[name] = _repaired(raw_split, *images_as_declared(raw_split), config, found)
        problems.extend(found)
    info = SourceInfo(source.name or root.name, root, source.weight, (), datasets, fingerprints)
    if masks := next((part for part in parts.values() if part.every_pixel_labelled), None):
        colours = {own.id: own.colour.to_bytes(3) for own in masks.categories if own.colour is not None}
        palette = {value: (red, green, blue) for value, (red, green, blue) in colours.items() if isinstance(value, int)}
        info = replace(info, every_pixel_labelled=True, palette=palette)
    return ReadSource(info, {name: parts[name] for name in SPLITS if name in parts}, holdout_refusal)


def read_annotations(path: Path, config: Data, problems: Problems) -> ReadSource:
    """One COCO file without its images, as the split `val`. Its objects stay as given, as pycocotools takes them."""
    with collector_paused():
        raw_split = coco.read(path, problems)
        images, positions = images_as_declared(raw_split)
        objects = objects_as_given(raw_split, positions, images.sizes, problems)
    if config.crowd_as_objects:
        objects = replace(objects, crowd=np.zeros_like(objects.crowd))
    indexed = Indexed(images, objects, raw_split.categories, problems)
    return ReadSource(SourceInfo(path.stem, path.parent, 1.0, ()), {"val": indexed})


def refuse_too_many_unreadable(
    skipped: int, total: int, budget: int, examples: Sequence[str], split: str = "train"
) -> None:
    if skipped > budget or 2 * skipped > total:
        raise UserError(
            f"{skipped} of {total} images are missing or unreadable: {'; '.join(examples[:5])}. Up to "
            f"data.max_unreadable={budget} may be skipped, and never more than half. Restore the files, point "
            f"data.{split}.images at their folder, or raise that setting."
        )


def _read_files(
    root: Path, source: Source, config: Data, problems: Problems, mask_format: MaskFormat
) -> dict[str, Indexed]:
    if not root.is_dir():
        cause = "is a file, and no .zip" if root.exists() else "does not exist"
        raise UserError(f"The dataset {root} {cause}. Set data.root to the folder that holds images and annotations.")
    tree = Tree(root)
    skipped_before = problems.skipped_images
    of_classes = _read_class_masks(source, tree, config, problems, mask_format)
    parts = of_classes or _read_objects(source, tree, config, problems, mask_format)
    problems.add_many("output_folder", len(tree.outputs_with_images), tree.outputs_with_images)
    used = {file for part in parts.values() for file in (*part.files, *part.other_files)}
    # No other split may take the place of an empty training split.
    parts = {name: part for name, part in parts.items() if len(part.images.sizes) or name == "train"}
    skipped = problems.skipped_images - skipped_before
    examples = problems.examples.get("missing_image", []) + problems.examples.get("unreadable_image", [])
    outputs = [f"{folder} was written by detfit, and is not searched" for folder in tree.outputs_with_images[:2]]
    total = skipped + sum(len(part.images.sizes) for part in parts.values())
    refuse_too_many_unreadable(skipped, total, config.max_unreadable, outputs + examples)
    if not total:
        raise UserError(f"The annotations under {root} list no images. Export the dataset again, with its images.")
    if not source.train.annotations:
        name_unannotated_images(used, tree, problems)
        if not of_classes and (train := parts.pop("train", None)):
            parts |= divided(train, tree, ["train", *parts], problems)
    if "train" in parts:
        name_untrainable_images({name: part.files for name, part in parts.items()}, problems)
    return parts


def _read_class_masks(
    source: Source, tree: Tree, config: Data, problems: Problems, mask_format: MaskFormat
) -> dict[str, Indexed]:
    """Nothing if the source has none, or they are not asked for."""
    if (source.format or mask_format) != "class_masks":
        return {}
    if pairs := find_pairs(source, tree, found := problems.emptied()):
        problems.extend(found)
        return class_masks.read(pairs, tree, config, problems)
    if source.format:
        raise UserError(f"No class masks were found under {tree.root}. {_NAMING_CLASS_MASKS}")
    return {}


def _read_objects(
    source: Source, tree: Tree, config: Data, problems: Problems, mask_format: MaskFormat
) -> dict[str, Indexed]:
    try:
        layout = find_layout(source, tree, problems)
    except NothingFoundError as error:
        if not source.format and mask_format == "class_masks":
            raise UserError(f"{error}\n  It has no class masks either. {_NAMING_CLASS_MASKS}") from None
        if not source.format and (pairs := next(iter(find_pairs(source, tree, Problems()).values()), None)):
            raise UserError(
                f"{error}\n  It has masks such as {pairs[0].mask}. To train on them as a class for each pixel, add "
                "+experiment=semantic."
            ) from None
        raise
    parts = {}
    for name, files in layout.items():
        with collector_paused():
            parts[name] = _read_split(files, name, list(layout), tree, config)
        problems.extend(parts[name].problems)
    return parts


def _read_split(files: SplitFiles, name: str, annotated: list[str], tree: Tree, config: Data) -> Indexed:
    images_tree = Tree(files.images) if files.images else tree
    cache = None
    if files.format == "coco" and files.annotations.stat().st_size >= LEAST_BYTES:
        context = [name, annotated, str(tree.root), str(images_tree.root), images_tree.files]
        settings = [config.crowd_as_objects, config.repair, config.ignore_problems]
        cache = IndexCache(files.annotations, [context, settings])
        if cached := cache.load():
            return cached
    problems = Problems.of(config)
    raw_split = files.read(name, tree, problems, config.class_field)
    settle_coordinates(raw_split, problems)
    found = find_images(raw_split, name, annotated, images_tree, problems)
    paths = leave_out_unlabelled(raw_split, merge_records(raw_split, found, problems), str(tree.root), name, problems)
    images, positions = measure_images(raw_split, paths, tree.root, config.exif == "apply", problems)
    cut_holes(raw_split, positions, images.sizes, problems)
    left_out = [tree.relative(Path(path)) for path, at in zip(found, positions, strict=True) if path and at < 0]
    masks = (
        [file for file in tree.images if folder_of(file) in raw_split.mask_folders] if raw_split.mask_folders else []
    )
    indexed = _repaired(raw_split, images, positions, config, problems)._replace(other_files=left_out + masks)
    # The cache sees the images' names and not their content.
    if cache and not problems.counts.keys() & {"derived_size", "unreadable_image"}:
        cache.save(indexed)
    return indexed


def _repaired(raw_split: RawSplit, images: Images, positions: np.ndarray, config: Data, problems: Problems) -> Indexed:
    objects = repair_objects(raw_split, positions, images.sizes, problems)
    if config.crowd_as_objects:
        objects = replace(objects, crowd=np.zeros_like(objects.crowd))
    _count_crowds(objects, raw_split, problems)
    seen: set[str] = set()
    for category in raw_split.categories:
        if category.name in seen:
            problems.add("merged_category", f"{category.name} (id {category.id}) in {raw_split.origin.name}")
        seen.add(category.name)
    return Indexed(images, objects, raw_split.categories, problems)


def _count_crowds(objects: Objects, raw_split: RawSplit, problems: Problems) -> None:
    """CVAT, and converters that follow COCO to the letter, mark every RLE mask as a crowd."""
    total, crowds = len(objects.crowd), int(objects.crowd.sum())
    masks = int((objects.crowd & (objects.rles.lengths > 0)).sum())
    allowed = 0 if raw_split.from_cvat else max(_FEW_CROWDS, _MOST_CROWD_SHARE * total)
    if masks > allowed:
        problems.add_many("mostly_crowd", masks, [str(raw_split.origin)])
    elif crowds > _USUAL_CROWD_SHARE * total:
        problems.add_many("crowd", crowds, [str(raw_split.origin)])
