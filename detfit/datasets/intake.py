"""The one way in for `train`, `eval` and `check`: read each source, merge classes by name, and hold out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from detfit.config.data import Data, MaskFormat, Source
from detfit.datasets.cache import Indexed
from detfit.datasets.dataset import COCO_MAX_DETECTIONS, Dataset
from detfit.datasets.demo import demo_root
from detfit.datasets.formats.names import SPLITS
from detfit.datasets.formats.raw import class_name, same_id
from detfit.datasets.index import Split, UserId
from detfit.datasets.numbering import kept_ids, listed_first
from detfit.datasets.problems import Problems
from detfit.datasets.sources import OwnReader, ReadSource, read_annotations, read_sources
from detfit.datasets.splits.folds import take_fold
from detfit.datasets.splits.holdout import hold_out
from detfit.datasets.splits.leaks import drop_leaked_images, training_fingerprints
from detfit.errors import UserError
from detfit.images.scaling import Scaling
from detfit.messages import listing, logger

_PLACEHOLDER_CLASSES = ("background", "_background_", "__background__", "__ignore__")


def load_dataset(
    config: Data, with_validation: bool = True, read_own: OwnReader | None = None, mask_format: MaskFormat = "masks"
) -> Dataset:
    """Read every source.

    `with_validation` divides the images as training does: a fold validates, or a split is held out of each source that
    has none, and training images that have a copy in another split are dropped. With `class_masks` as `mask_format`,
    pictures of masks have a class for each pixel, and are read in preference to any other annotations.
    """
    problems = Problems.of(config)
    sources = read_sources(_sources(config), config, problems, read_own, mask_format)
    return _merge(sources, config, problems, with_validation)


def load_annotations(path: Path, config: Data) -> Dataset:
    """One COCO file without its images, as the split `val`."""
    problems = Problems.of(config)
    return _merge([read_annotations(path, config, problems)], config, problems, with_validation=False)


def recall_training_images(stored: dict[str, Any], counts: dict[str, Any]) -> list[str] | None:
    """`training_fingerprints` for a checkpoint that has none, from the dataset that its config names.

    `stored` is that config's `data`, and `counts` the checkpoint's dataset fingerprint. None if the dataset is gone, or
    if reading it would run the checkpoint's code.
    """
    config = Data.model_validate(stored)
    try:
        dataset = load_dataset(config)
    except UserError:
        return None
    if "train" not in dataset.splits or not set(counts["classes"]) & set(dataset.classes):
        return None
    return training_fingerprints(dataset)


def announce(dataset: Dataset) -> None:
    """Say what was read, and refuse a dataset that would probably give a wrong result."""
    for name, split in dataset.splits.items():
        counts = split.counts()
        labelled = f"{counts['instances']} objects, {counts['negatives']} negatives"
        if all(source.every_pixel_labelled for source in split.sources):
            labelled = f"{len(np.unique(split.objects.labels))} classes, {counts['negatives']} images all ignored"
        logger.info(f"{name}: {counts['images']} images, {labelled}")
    for line in dataset.problems.lines(refused=False):
        logger.warning(line)
    dataset.problems.raise_refusals()
    for source, names in dataset.unlabelled_classes.items():
        logger.info(
            f"{source} does not label {listing(names)}, so on its images they are neither penalised nor scored. If it "
            "shows none of them, set data.undeclared_classes=background."
        )
    if dataset.max_detections > COCO_MAX_DETECTIONS:
        logger.info(
            f"Some images have more than {COCO_MAX_DETECTIONS} objects, so up to {dataset.max_detections} detections "
            "an image are predicted and scored."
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


def _merge(sources: list[ReadSource], config: Data, problems: Problems, with_validation: bool) -> Dataset:
    classes = list(dict.fromkeys(name for source in sources for name in _class_names(source.parts)))
    unused = _unused_placeholders(classes, sources, config)
    problems.add_many("placeholder_class", len(unused), unused)
    labels = {name: label for label, name in enumerate(classes)}
    by_split: dict[str, list[Split]] = {name: [] for name in SPLITS}
    for info, parts, holdout_refusal in sources:
        splits, declared = {}, _class_names(parts)
        # A source without any class is a set of negatives.
        if declared and config.undeclared_classes == "ignore":
            info = replace(info, unlabelled=frozenset(labels[name] for name in classes if name not in declared))
        for name, part in parts.items():
            ids = _category_ids(classes, [part, *parts.values()])
            if all(category.id is None for category in part.categories):
                ids = tuple(kept_ids(classes, ids, config.class_ids))
            new_labels = [labels[category.name] for category in part.categories]
            splits[name] = Split(part.images, part.objects, ()).relabel(new_labels, [replace(info, category_ids=ids)])
        if with_validation and any("train" in source.parts for source in sources):
            splits = _with_validation(splits, classes, config, holdout_refusal)
        for name, split in splits.items():
            by_split[name].append(split)
    merged = {name: Split.concatenate(splits) for name, splits in by_split.items() if splits}
    if with_validation and "train" in merged and config.leaked_images == "drop":
        merged, leaked = drop_leaked_images(merged)
        problems.add_many("leaked_image", len(leaked), leaked)
    dataset = Dataset(tuple(classes), merged, problems, config.exif == "apply").with_scaling(Scaling.of(config))
    kept = [class_name(name) for name in config.classes] if config.classes else [n for n in classes if n not in unused]
    kept = listed_first(kept, config.class_ids)
    return dataset.keep_classes(kept) if config.classes or kept != classes else dataset


def _with_validation(
    splits: dict[str, Split], classes: list[str], config: Data, refusal: str | None
) -> dict[str, Split]:
    """One source's splits. A fold takes the place of its own validation split, which is never trained on."""
    if config.fold_count and "val" in splits:
        own = splits.pop("val")
        logger.info(
            f"The folds divide the training images, so the {len(own)} validation images of {own.sources[0].name} are "
            "not used."
        )
    if "train" not in splits or "val" in splits:
        return splits
    if refusal:
        raise UserError(refusal)
    if config.fold_count:
        train, val = take_fold(splits["train"], classes, config.fold or 0, config.fold_count, config.group_by)
    else:
        train, val = hold_out(splits["train"], classes, config.holdout, config.group_by)
    return splits | {"train": train, "val": val}


def _unused_placeholders(classes: list[str], sources: list[ReadSource], config: Data) -> list[str]:
    """LabelMe's and CVAT's converters list the background as a class. Naming it in `data.classes` keeps it."""
    placeholders = [name for name in classes if name.lower() in _PLACEHOLDER_CLASSES and not config.classes]
    parts = [part for source in sources for part in source.parts.values()] if placeholders else []
    if any(part.every_pixel_labelled for part in parts):
        return []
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
