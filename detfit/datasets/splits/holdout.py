"""Dividing a source that has no validation split, so that like stays with like.

Each group goes to the side that a hash of its key gives. The seed plays no part, and a group stays on its side as the
dataset grows.
"""

from collections.abc import Collection

import numpy as np

from detfit.datasets.index import Split
from detfit.datasets.splits.fingerprinting import read_fingerprints
from detfit.datasets.splits.groupings import Groups, as_asked, by_name, guesses
from detfit.errors import UserError
from detfit.messages import logger

_FEW_IMAGES = 4  # a class in no more than these cannot be both learnt and scored anyway


def hold_out(train: Split, classes: Collection[str], share: float, group_by: str) -> tuple[Split, Split]:
    """The training part and the validation part of one source."""
    name, groups = train.sources[0].name, find_groups(train, classes, share, group_by)
    if groups is None:
        logger.warning(f"{name} has too few different labelled images to hold any out for validation.")
        return train, train.keep_images(np.zeros(len(train), bool))
    chosen = _below_share(train, groups, share) if group_by == "name" else _balanced(train, groups, share)
    held = chosen[groups.numbers]
    logger.info(
        f"{name} has no validation split: {held.sum()} of its {len(train)} training images are held out "
        f"(data.holdout={share}), in {chosen.sum()} of {len(chosen)} groups. data.group_by={group_by}: "
        f"{groups.description}."
    )
    return train.keep_images(~held), train.keep_images(held)


def find_groups(
    split: Split, classes: Collection[str], share: float, group_by: str, folds: int | None = None
) -> Groups | None:
    """The groups of one source, or None if its labelled images cannot be divided."""
    files = split.images.files.strings()
    if group_by == "name":
        return next((groups for groups in by_name(files) if len(_labelled(split, groups)) > 1), None)
    fingerprints = read_fingerprints(split, decoded=True)
    if group_by == "auto":
        usable = None
        for groups in guesses(split, files, fingerprints, classes, share, folds):
            if len(_labelled(split, groups)) > 1:
                usable = groups
                if _can_be_divided(split, groups, share):
                    break
        return usable
    groups = as_asked(split, files, fingerprints, group_by)
    if len(_labelled(split, groups)) < 2:
        raise UserError(
            f"data.group_by={group_by} leaves the labelled images of {split.sources[0].name} in one group, so none can "
            "be held out. Choose a finer grouping or auto, or give a validation split."
        )
    return groups


def has_foreground(split: Split) -> np.ndarray:
    """For each image of one source. A class mask that shows only the commonest class is a negative too."""
    objects = split.objects
    if not (split.sources[0].every_pixel_labelled and len(objects.labels)):
        return split.objects_per_image() > 0
    is_foreground = objects.labels != np.bincount(objects.labels, objects.areas).argmax()
    return np.bincount(objects.images[is_foreground], minlength=len(split)) > 0


def _labelled(split: Split, groups: Groups) -> np.ndarray:
    """The groups that have objects, the lowest draw first."""
    labelled = np.unique(groups.numbers[has_foreground(split)])
    if len(labelled) < 2:
        labelled = np.unique(groups.numbers[split.objects_per_image() > 0])
    return labelled[np.argsort(groups.draws[labelled], kind="stable")]


def _below_share(split: Split, groups: Groups, share: float) -> np.ndarray:
    """Which groups are held out. However the draws of a small dataset fall, each side gets one with objects."""
    labelled = groups.draws[_labelled(split, groups)]
    return (groups.draws < min(share, labelled[-1])) | (groups.draws == labelled[0])


def _can_be_divided(split: Split, groups: Groups, share: float) -> bool:
    """Not if one group is nearly everything, or if each has a class to itself, as folders for each class do."""
    if np.bincount(groups.numbers).max() > (1 - share / 2) * len(split):
        return False
    shown = _common_classes(split, groups)
    return not shown[_labelled(split, groups)][:, shown.sum(axis=0) == 1].any(axis=1).all()


def _common_classes(split: Split, groups: Groups) -> np.ndarray:
    """(groups, classes) bool: what each group shows of the classes that are in more than a few images."""
    objects = split.objects
    in_image = np.zeros((len(split), objects.labels.max() + 1), bool)
    in_image[objects.images, objects.labels] = True
    in_group = np.zeros((len(groups.draws), in_image.shape[1]), bool)
    in_group[groups.numbers[objects.images], objects.labels] = True
    return in_group[:, in_image.sum(axis=0) > _FEW_IMAGES]


def _balanced(split: Split, groups: Groups, share: float) -> np.ndarray:
    """As `_below_share`, but a group stays in training if it would take most of the images, or the last of a class."""
    sizes, room = np.bincount(groups.numbers), (1 + share) / 2 * len(split)
    labelled, shown = _labelled(split, groups), _common_classes(split, groups)
    held, left = np.zeros(len(sizes), bool), shown.sum(axis=0)

    def can_be_spared(group: int) -> bool:
        return bool(sizes[group] <= room and (left[shown[group]] > 1).all())

    for group in np.argsort(groups.draws, kind="stable")[: np.count_nonzero(groups.draws < share)].tolist():
        if can_be_spared(group) and group != labelled[-1]:
            held[group], room, left = True, room - sizes[group], left - shown[group]
    if not held[labelled].any():
        held[next(filter(can_be_spared, labelled), labelled[sizes[labelled].argmin()])] = True
    return held
