"""Keeping the images that a model trains on out of those that it is scored on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree  # type: ignore[import-untyped]

from detfit.config.data import Data
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.datasets.splits.fingerprinting import file_sizes, is_small, read_fingerprints
from detfit.datasets.splits.groups import source_image
from detfit.errors import UserError
from detfit.images.fingerprints import contrast, copies_in, from_text, to_text
from detfit.messages import listing, logger

_BOX_TOLERANCE = 0.003  # of the image's sides; resizing rounds coordinates to whole pixels


def find_leaked_images(splits: dict[str, Split]) -> dict[int, str]:
    """By position, the training images that have a copy in another split, each described as `copy = image`."""
    train, others = splits["train"], [split for name, split in splits.items() if name != "train" and len(split)]
    leaked: dict[int, str] = {}
    small = bool(others) and is_small([train, *others])
    for other in others:
        copies = _roboflow_copies(train, other)
        if small:
            copies |= copies_in(read_fingerprints(train, decoded=True), read_fingerprints(other, decoded=True))
        else:
            copies |= _likely_copies(train, other)
        leaked |= {position: f"{other.name(copy)} = {train.name(position)}" for position, copy in copies.items()}
    return leaked


def drop_leaked_images(splits: dict[str, Split]) -> tuple[dict[str, Split], list[str]]:
    """Without the training images that have a copy in another split. Also describes those."""
    train, found = splits["train"], find_leaked_images(splits)
    leaked, names = np.isin(np.arange(len(train)), list(found)), list(found.values())
    if train.objects_per_image().any() and not train.objects_per_image()[~leaked].any():
        raise UserError(
            f"Every labelled training image has a copy in the validation or test split, such as {names[0]}, so no "
            "score would mean anything. Give other images there, or none, so that some are held out. To train and "
            "score on the same images on purpose, set data.leaked_images=keep."
        )
    return splits | {"train": train.keep_images(~leaked).without_empty_sources()}, names


def training_fingerprints(dataset: Dataset, earlier: Sequence[str] = ()) -> list[str]:
    """What a model remembers of its training images: a short string for each, joined with the `earlier` ones."""
    train = dataset.splits["train"]
    both = np.concatenate([from_text(earlier), read_fingerprints(train, decoded=is_small([train]))])
    both = both[np.lexsort((contrast(both) == 0, both["digest"]))]  # of two records of one file, the fuller
    digests, first = np.unique(both["digest"], return_index=True)
    return to_text(both[first[digests != 0]])


def was_trained_on(split: Split, trained_on: Sequence[str]) -> np.ndarray:
    """For each image, whether it or a copy of it is among a model's `training_fingerprints`."""
    known = from_text(trained_on)
    if not len(known):
        return np.zeros(len(split), bool)
    copies = copies_in(read_fingerprints(split, decoded=bool(contrast(known).any())), known)
    return np.isin(np.arange(len(split)), list(copies))


def without_trained_images(dataset: Dataset, trained_on: Sequence[str], config: Data) -> Dataset:
    """A run's dataset, less the validation images that were training images before, as in the run of `init_from`."""
    if config.leaked_images == "keep":
        return dataset
    val = dataset.splits["val"]
    seen = was_trained_on(val, trained_on)
    if not seen.any():
        return dataset
    if not val.objects_per_image()[~seen].any():
        raise UserError(
            "The model that this run starts from was trained on every labelled validation image, so no score would "
            "mean anything. Give a validation split of other images, or set data.leaked_images=keep."
        )
    names = (val.name(position) for position in np.flatnonzero(seen).tolist())
    logger.info(f"{seen.sum()} validation images were trained on earlier, and are left out: {listing(names, 3)}")
    return replace(dataset, splits=dataset.splits | {"val": val.keep_images(~seen)})


def _likely_copies(train: Split, other: Split) -> dict[int, int]:
    """Reads only the images that could be copies: files of equal size, and pictures whose boxes lie alike."""
    train_sizes, other_sizes = file_sizes(train), file_sizes(other)
    equal_sizes = np.isin(train_sizes, other_sizes), np.isin(other_sizes, train_sizes)
    copies: dict[int, int] = {}
    for (ours, theirs), decoded in ((equal_sizes, False), (_same_layouts(train, other), True)):
        if ours.any():
            copies |= copies_in(read_fingerprints(train, decoded, ours), read_fingerprints(other, decoded, theirs))
    return copies


def _same_layouts(train: Split, other: Split) -> tuple[np.ndarray, np.ndarray]:
    """Which images of each have as many objects as one of the other, with the same mean box."""
    ours, theirs = _layouts(train), _layouts(other)

    def is_near(points: np.ndarray, others: np.ndarray) -> np.ndarray:
        tree = KDTree(np.unique(others[others[:, 0] > 0], axis=0))
        return np.isfinite(tree.query(points, p=np.inf, distance_upper_bound=_BOX_TOLERANCE)[0])

    near = is_near(ours, theirs)
    return near, is_near(theirs, ours[near])


def _layouts(split: Split) -> np.ndarray:
    """(N, 5): each image's number of objects, and their mean box in fractions of its sides."""
    objects = split.objects
    counts = np.bincount(objects.images, minlength=len(split))
    sums = np.column_stack([np.bincount(objects.images, column, len(split)) for column in objects.boxes.T])
    return np.column_stack([counts, sums / counts.clip(min=1)[:, None] / np.tile(split.images.sizes[:, ::-1], 2)])


def _roboflow_copies(train: Split, other: Split) -> dict[int, int]:
    """Augmented copies are flipped and cropped, so only their names show where they came from."""

    def origins(split: Split) -> list[tuple[int, tuple[str, str]]]:
        files = enumerate(split.images.files.strings())
        return [(row, (split.source(row).name, source_image(file))) for row, file in files if ".rf." in file]

    known = {origin: row for row, origin in origins(other)}
    return {row: known[origin] for row, origin in origins(train) if origin in known} if known else {}
