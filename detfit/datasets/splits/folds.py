"""Cross-validation: dealing a source's groups of images into folds of like size and like classes."""

from collections.abc import Collection

import numpy as np

from detfit.datasets.index import Split
from detfit.datasets.splits.groupings import Groups, by_name
from detfit.datasets.splits.holdout import find_groups, has_foreground
from detfit.errors import UserError
from detfit.messages import counted, logger


def take_fold(train: Split, classes: Collection[str], fold: int, folds: int, group_by: str) -> tuple[Split, Split]:
    """The training part and the validation part of one source. The seed plays no part."""
    name, is_labelled = train.sources[0].name, has_foreground(train)
    groups = find_groups(train, classes, 1 / folds, group_by, folds) if is_labelled.any() else None
    labelled = len(np.unique(groups.numbers[is_labelled])) if groups else 1
    if is_labelled.any() and labelled < folds:
        raise UserError(
            f"The labelled images of {name} make {counted(labelled, 'group')}, which is too few for {folds} folds "
            f"(data.group_by={group_by}{f': {groups.description}' if groups else ''}). Lower data.folds, or choose a "
            "finer data.group_by."
        )
    groups = groups or next(by_name(train.images.files.strings()))  # a set of negatives
    chosen = deal(train, groups, folds) == fold
    held = chosen[groups.numbers]
    logger.info(
        f"{name}: {held.sum()} of its {len(train)} training images validate (data.fold={fold}, of {folds}), in "
        f"{chosen.sum()} of {len(chosen)} groups. data.group_by={group_by}: {groups.description}."
    )
    return train.keep_images(~held), train.keep_images(held)


def deal(split: Split, groups: Groups, folds: int) -> np.ndarray:
    """Each group's fold. Those with the rarest classes are dealt first, each to the fold that it leaves most even."""
    objects, sizes = split.objects, np.bincount(groups.numbers)
    images, labels = np.unique(np.c_[objects.images, objects.labels][~objects.crowd], axis=0).T
    # Each group's share of each class's images. The last column is its share of all images.
    shares = np.zeros((len(sizes), labels.max(initial=0) + 2), np.float32)
    np.add.at(shares, (groups.numbers[images], labels), 1)
    shares[:, -1] = sizes
    groups_of_class = np.count_nonzero(shares, axis=0)
    shares /= shares.sum(axis=0).clip(min=1)
    rarities = np.where(shares[:, :-1] > 0, groups_of_class[:-1], len(sizes) + 1)
    filled, fold_of = np.zeros((folds, shares.shape[1])), np.zeros(len(sizes), np.int64)
    for group in np.lexsort((groups.draws, -sizes, rarities.min(axis=1))).tolist():
        has_rarest = filled[:, rarities[group].argmin()] > 0 if shares[group, :-1].any() else np.zeros(folds, bool)
        # Rounded, so that a tie is broken in the same way on every machine.
        overlap = (filled * shares[group]).sum(axis=1).round(12)
        fold_of[group] = np.lexsort((overlap, has_rarest))[0]
        filled[fold_of[group]] += shares[group]
    return fold_of
