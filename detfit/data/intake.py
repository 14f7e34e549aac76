"""The one way in for `train`, `eval` and `check`: recognise, read, locate, repair, and merge classes by name."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detfit.config.schema import Data, Source
from detfit.data import own
from detfit.data.cache import LEAST_BYTES, IndexCache, Indexed
from detfit.data.dataset import COCO_MAX_DETECTIONS, Dataset, hold_out
from detfit.data.demo import demo_root
from detfit.data.formats import coco
from detfit.data.formats.archive import unpacked
from detfit.data.formats.conventions import cut_holes, settle_coordinates
from detfit.data.formats.draft import Draft, class_name, same_id
from detfit.data.formats.layout import SplitFiles, find_layout
from detfit.data.formats.lists import listed_splits
from detfit.data.formats.names import SPLITS, folder_of
from detfit.data.formats.tree import Tree
from detfit.data.index import Images, SourceInfo, Split, UserId
from detfit.data.locate import (
    find_images,
    images_as_declared,
    measure_images,
    name_unannotated_images,
    name_untrainable_images,
)
from detfit.data.problems import Problems
from detfit.data.repair import repair_objects
from detfit.data.scaling import Scaling
from detfit.errors import UserError
from detfit.garbage import collector_paused
from detfit.messages import logger

_SUSPICIOUS_CROWD_SHARE = 0.05  # COCO's own is 0.012
_PLACEHOLDER_CLASSES = ("background", "_background_", "__background__", "__ignore__")


class _ReadSource(NamedTuple):
    info: SourceInfo
    parts: dict[str, Indexed]  # by split


def load_dataset(config: Data, with_validation: bool = True) -> Dataset:
    """Read every source. `with_validation` holds a validation split out of each source that has none."""
    problems = Problems()
    sources = [_read_source(source, config, problems) for source in _sources(config)]
    return _merge(sources, config, problems, with_validation)


def load_annotations(path: Path, config: Data) -> Dataset:
    """One COCO file without its images, as the split `val`."""
    problems = Problems()
    with collector_paused():
        draft = coco.read(path, problems)
        indexed = _repaired(draft, *images_as_declared(draft), config, problems)
    return _merge([_ReadSource(SourceInfo(path.stem, path.parent, 1.0, ()), {"val": indexed})], config, problems, False)


def announce(dataset: Dataset) -> None:
    for name, split in dataset.splits.items():
        counts = split.counts()
        logger.info(
            f"{name}: {counts['images']} images, {counts['instances']} objects, {counts['negatives']} negatives"
        )
    for line in dataset.problems.lines():
        logger.warning(line)
    if dataset.max_detections > COCO_MAX_DETECTIONS:
        logger.info(
            f"Some images have more than {COCO_MAX_DETECTIONS} objects, so up to {dataset.max_detections} detections "
            "an image are predicted and scored."
        )


def refuse_too_many_unreadable(
    skipped: int, total: int, budget: int, examples: Sequence[str], split: str = "train"
) -> None:
    if skipped > budget or 2 * skipped > total:
        raise UserError(
            f"{skipped} of {total} images are missing or unreadable: {'; '.join(examples[:5])}. Up to "
            f"data.max_unreadable={budget} may be skipped, and never more than half. Restore the files, point "
            f"data.{split}.images at their folder, or raise that setting."
        )


def _sources(config: Data) -> list[Source]:
    if config.sources:
        names = [source.name or Path(source.root or "dataset").name for source in config.sources]
        unique = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
        return [source.model_copy(update={"name": name}) for source, name in zip(config.sources, unique, strict=True)]
    root, paths = config.root, {split: getattr(config, split) for split in SPLITS}
    if root is None and config.train.annotations:
        raise UserError("data.train.annotations is set without data.root. Set data.root to the folder of the dataset.")
    if root is None and not any(split.dataset for split in paths.values()):
        root = str(demo_root())
        logger.info("data.root is not set, so this is the built-in demo set. Add data.root=DIR to use your own data.")
    return [Source(root=root, name=Path(root or "dataset").name, format=config.format, **paths)]


def _read_source(source: Source, config: Data, problems: Problems) -> _ReadSource:
    root, datasets = Path(source.root or ""), source.datasets
    if root.suffix.lower() == ".zip" and root.is_file():
        root = unpacked(root)
    parts = _read_files(root, source, config, problems) if source.root else {}
    if len(parts) == 1:  # whatever it is called, it is the one split that there is
        parts = {"val" if "train" in datasets else "train": parts.popitem()[1]}
    parts = {name: part for name, part in parts.items() if len(part.images.sizes)}
    for name, target in datasets.items():
        draft, found = own.read(target, name), Problems()
        parts[name] = _repaired(draft, *images_as_declared(draft), config, found)
        problems.extend(found)
    info = SourceInfo(source.name or root.name, root, source.weight, (), datasets)
    return _ReadSource(info, {name: parts[name] for name in SPLITS if name in parts})


def _read_files(root: Path, source: Source, config: Data, problems: Problems) -> dict[str, Indexed]:
    if not root.is_dir():
        cause = "is a file, and no .zip" if root.exists() else "does not exist"
        raise UserError(f"The dataset {root} {cause}. Set data.root to the folder that holds images and annotations.")
    tree = Tree(root)
    skipped_before, parts = problems.skipped_images, {}
    layout = find_layout(source, tree, problems)
    for name, files in layout.items():
        with collector_paused():
            indexed = _read_split(files, name, list(layout), tree, config)
        problems.extend(indexed.problems)
        if len(indexed.images.sizes) or name == "train":  # no other split may take the place of an empty one
            parts[name] = indexed
    skipped = problems.skipped_images - skipped_before
    examples = problems.examples.get("missing_image", []) + problems.examples.get("unreadable_image", [])
    total = skipped + sum(len(part.images.sizes) for part in parts.values())
    refuse_too_many_unreadable(skipped, total, config.max_unreadable, examples)
    if not total:
        raise UserError(f"The annotations under {root} list no images. Export the dataset again, with its images.")
    if not source.train.annotations:
        used = {file for part in parts.values() for file in (*_files(part), *part.other_files)}
        name_unannotated_images(used, tree, problems)
        if "train" in parts:
            parts |= _divided(parts["train"], listed_splits(tree, list(parts)))
    if "train" in parts:
        name_untrainable_images({name: _files(part) for name, part in parts.items()}, problems)
    return parts


def _files(part: Indexed) -> list[str]:
    return [part.images.files.string(row) for row in range(len(part.images.sizes))]


def _divided(train: Indexed, split_of: dict[str, str]) -> dict[str, Indexed]:
    names = np.array([split_of.get(file, "train") for file in _files(train)], str)
    if (names == names[:1]).all():  # whatever it is called, it is one set
        return {}
    whole = Split(train.images, train.objects, ())
    splits = {name: whole.keep_images(names == name) for name in SPLITS if name == "train" or name in names}
    return {name: train._replace(images=split.images, objects=split.objects) for name, split in splits.items()}


def _read_split(files: SplitFiles, name: str, annotated: list[str], tree: Tree, config: Data) -> Indexed:
    images_tree = Tree(files.images) if files.images else tree
    cache = None
    if files.format == "coco" and files.annotations.stat().st_size >= LEAST_BYTES:
        context = [name, annotated, str(tree.root), str(images_tree.root), images_tree.files, config.crowd_as_objects]
        cache = IndexCache(files.annotations, context)
        if cached := cache.load():
            return cached
    problems = Problems()
    draft = files.read(name, tree, problems)
    settle_coordinates(draft, problems)
    paths = find_images(draft, name, annotated, images_tree, problems)
    images, positions = measure_images(draft, paths, tree.root, config.exif == "apply", problems)
    cut_holes(draft, positions, images.sizes, problems)
    indexed = _repaired(draft, images, positions, config, problems)
    # The cache sees the images' names and not their content.
    if cache and not problems.counts.keys() & {"derived_size", "unreadable_image"}:
        cache.save(indexed)
    unreadable = [tree.relative(Path(path)) for path, at in zip(paths, positions, strict=True) if path and at < 0]
    masks = [file for file in tree.images if folder_of(file) in draft.mask_folders] if draft.mask_folders else []
    return indexed._replace(other_files=unreadable + masks)


def _repaired(draft: Draft, images: Images, positions: np.ndarray, config: Data, problems: Problems) -> Indexed:
    objects = repair_objects(draft, positions, images.sizes, problems)
    if config.crowd_as_objects:
        objects = replace(objects, crowd=np.zeros_like(objects.crowd))
    elif objects.crowd.sum() > _SUSPICIOUS_CROWD_SHARE * len(objects.crowd):
        problems.add_many("mostly_crowd", int(objects.crowd.sum()), [str(draft.origin)])
    seen: set[str] = set()
    for category in draft.categories:
        if category.name in seen:
            problems.add("merged_category", f"{category.name} (id {category.id}) in {draft.origin.name}")
        seen.add(category.name)
    return Indexed(images, objects, draft.categories, problems)


def _merge(sources: list[_ReadSource], config: Data, problems: Problems, with_validation: bool) -> Dataset:
    classes = list(dict.fromkeys(name for source in sources for name in _class_names(source.parts)))
    unused = _unused_placeholders(classes, sources, config)
    problems.add_many("placeholder_class", len(unused), unused)
    labels = {name: label for label, name in enumerate(classes)}
    by_split: dict[str, list[Split]] = {name: [] for name in SPLITS}
    for info, parts in sources:
        splits = {}
        for name, part in parts.items():
            ids = _category_ids(classes, [part, *parts.values()])
            new_labels = [labels[category.name] for category in part.categories]
            splits[name] = Split(part.images, part.objects, ()).relabel(new_labels, [replace(info, category_ids=ids)])
        if with_validation and "train" in splits and "val" not in splits:
            splits["train"], splits["val"] = hold_out(splits["train"], config.holdout)
        for name, split in splits.items():
            by_split[name].append(split)
    merged = {name: Split.concatenate(splits) for name, splits in by_split.items() if splits}
    dataset = Dataset(tuple(classes), merged, problems, config.exif == "apply").with_scaling(Scaling.of(config))
    kept = [class_name(name) for name in config.classes or classes if name not in unused]
    return dataset.keep_classes(kept) if config.classes or unused else dataset


def _unused_placeholders(classes: list[str], sources: list[_ReadSource], config: Data) -> list[str]:
    """LabelMe's and CVAT's converters list the background as a class. Naming it in `data.classes` keeps it."""
    placeholders = [name for name in classes if name.lower() in _PLACEHOLDER_CLASSES and not config.classes]
    parts = [part for source in sources for part in source.parts.values()] if placeholders else []
    used = {part.categories[label].name for part in parts for label in np.unique(part.objects.labels)}
    return [name for name in placeholders if used and name not in used]


def _class_names(parts: dict[str, Indexed]) -> list[str]:
    """A source's classes, in the order of their ids, or by name in a format that has no ids."""
    categories = [category for part in parts.values() for category in part.categories]
    names = list(dict.fromkeys(category.name for category in categories))
    return sorted(names) if all(category.id is None for category in categories) else names


def _category_ids(classes: list[str], parts: Sequence[Indexed]) -> tuple[UserId, ...]:
    """Each class's id in the first part that has it, or an unused number where there is none or it is taken."""
    ids: dict[str, UserId] = {}
    taken: set[UserId] = set()
    for part in parts:
        for category in part.categories:
            if category.id is not None and same_id(category.id) not in taken:
                ids.setdefault(category.name, category.id)
                taken.add(same_id(category.id))
    unused = count(max((number for number in taken if isinstance(number, int)), default=0) + 1)
    return tuple(ids[name] if name in ids else next(unused) for name in classes)
