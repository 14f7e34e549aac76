"""A dataset after intake: one class list, and each source's splits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detfit.datasets.index import SourceInfo, Split, UserId
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.images.scaling import Scaling
from detfit.messages import listing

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

    @property
    def unlabelled_classes(self) -> dict[str, list[str]]:
        """By source, the classes that it does not label. Sources that label them all are left out."""
        sources = [source for split in self.splits.values() for source in split.sources if source.unlabelled]
        return {source.name: [self.classes[label] for label in sorted(source.unlabelled)] for source in sources}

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

        def narrowed(source: SourceInfo) -> SourceInfo:
            unlabelled = frozenset(new for new, old in enumerate(old_labels) if old in source.unlabelled)
            ids = tuple(source.category_ids[old] for old in old_labels)
            return replace(source, category_ids=ids, unlabelled=unlabelled)

        splits = {name: s.relabel(new_labels, list(map(narrowed, s.sources))) for name, s in self.splits.items()}
        return replace(self, classes=tuple(names), splits=splits)

    def require_trainable(self, masks: bool) -> None:
        """The verdict of both `train` and `check`, for a dataset with its validation split held out."""
        self.problems.raise_refusals()
        if "train" not in self.splits:
            raise UserError(
                "The dataset has no training split. Name its annotations with data.train.annotations. To train on a "
                "set that is named val or test, set data.ignore_problems=[no_training_split]."
            )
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
