"""A dataset after intake: one class list, and each source's splits."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detfit.data.formats.names import folder_of, stem_of
from detfit.data.index import Split, UserId
from detfit.data.problems import Problems
from detfit.data.scaling import Scaling
from detfit.errors import UserError
from detfit.messages import listing, logger

COCO_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    splits: dict[str, Split]
    problems: Problems
    apply_exif: bool = True

    @property
    def category_ids(self) -> list[UserId]:
        """The ids for outputs that belong to no split: those of the first training source."""
        return list(next(iter(self.splits.values())).sources[0].category_ids)

    @property
    def scaling(self) -> Scaling:
        return next(iter(self.splits.values())).scaling

    def with_scaling(self, scaling: Scaling) -> "Dataset":
        return replace(self, splits={name: replace(split, scaling=scaling) for name, split in self.splits.items()})

    @property
    def max_detections(self) -> int:
        """COCO's cap of 100 detections an image, or the next hundred above the most crowded image."""
        return self.max_detections_in(None)

    def max_detections_in(self, tile: int | None) -> int:
        """The same for one forward pass, which sees a tile of this side if there is one."""
        most = max(_most_objects(split, tile) for split in self.splits.values())
        return max(1, math.ceil(most / COCO_MAX_DETECTIONS)) * COCO_MAX_DETECTIONS

    def fingerprint(self) -> dict[str, Any]:
        """What a resume and the ranks compare: the classes, and the counts and a digest of what a run reads."""
        used = {name: split for name, split in self.splits.items() if name != "test"}
        splits = {name: split.counts() | {"digest": split.digest()} for name, split in used.items()}
        return {"classes": list(self.classes), **splits}

    def keep_classes(self, names: Sequence[str]) -> "Dataset":
        """Only these classes, in this order. Images that lose all their objects stay, as negatives."""
        if unknown := [name for name in names if name not in self.classes]:
            raise UserError(
                f"data.classes names {listing(map(repr, unknown))}, which the dataset does not have. "
                f"Choose from {listing(self.classes, 100)}."
            )
        names = list(dict.fromkeys(names))
        old_labels = [self.classes.index(name) for name in names]
        new_labels = [names.index(name) if name in names else -1 for name in self.classes]
        splits = {}
        for name, split in self.splits.items():
            sources = [replace(s, category_ids=tuple(s.category_ids[old] for old in old_labels)) for s in split.sources]
            splits[name] = split.relabel(new_labels, sources)
        return replace(self, classes=tuple(names), splits=splits)

    def require_trainable(self, masks: bool) -> None:
        """The verdict of both `train` and `check`, for a dataset with its validation split held out."""
        if "train" not in self.splits:
            raise UserError("The dataset has no training split. Name its annotations with data.train.annotations.")
        for name in ("train", "val"):
            self.require_objects(name, masks)

    def require_objects(self, name: str, masks: bool) -> None:
        """Refuse a split on which a run would learn or measure nothing."""
        objects = self.splits[name].objects
        if objects.crowd.all():
            raise UserError(
                f"Every object of the {name} split is marked iscrowd=1, so there is nothing to learn or score. If "
                "these are ordinary masks, as CVAT writes them, set data.crowd_as_objects=true."
                if len(objects.crowd)
                else f"The {name} split has no objects. Check its annotations, data.classes and data.holdout; "
                "`python -m detfit check` shows what was read."
            )
        if masks and not (objects.has_mask & ~objects.crowd).any():
            raise UserError(
                f"The model predicts masks, but the {name} split has only boxes. Set model.masks=false, or use "
                "+experiment=coco_det."
            )


def _most_objects(split: Split, tile: int | None) -> int:
    most, objects = int(split.objects_per_image().max(initial=0)), split.objects
    if not tile or not most:
        return most
    cells = np.c_[objects.images, (objects.boxes[:, :2] + objects.boxes[:, 2:] / 2) // tile]
    # A tile can lie across the grid's lines, and it also sees the objects that reach into it.
    return min(most, 2 * int(np.unique(cells, axis=0, return_counts=True)[1].max()))


def source_image(file: str) -> str:
    """The name that an image shares with its augmented copies, which Roboflow calls `name_jpg.rf.<hash>.jpg`."""
    return stem_of(file).partition(".rf.")[0]


def hold_out(train: Split, share: float) -> tuple[Split, Split]:
    """Divide one source into training and validation by a hash of each source image's name.

    The seed plays no part, and an image stays on its side as the dataset grows.
    """
    files = [train.images.files.string(position) for position in range(len(train))]
    for with_folder in (False, True):  # the folder counts only where it alone tells the images apart
        names = [f"{folder_of(file)}/" * with_folder + source_image(file) for file in files]
        digests = [hashlib.sha256(name.encode(errors="surrogatepass")).digest() for name in names]
        draws = np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])
        if len(labelled := np.unique(draws[train.objects_per_image() > 0])) > 1:
            break
    else:
        logger.warning(f"{train.sources[0].name} has too few labelled images to hold any out for validation.")
        return train, train.keep_images(np.zeros(len(train), bool))
    # However the hashes of a small dataset fall, each side gets an image with objects.
    held = (draws < min(share, labelled[-1])) | (draws == labelled[0])
    logger.info(
        f"{train.sources[0].name} has no validation split: {held.sum()} of its {len(train)} training images are held "
        f"out, by a hash of their names (data.holdout={share})."
    )
    return train.keep_images(~held), train.keep_images(held)
