"""Which images `eval` and `compare` score: those of the split that was asked for, less any that were trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.datasets.splits.holdout import find_groups
from detfit.datasets.splits.leaks import was_trained_on
from detfit.errors import UserError
from detfit.inference.stored import StoredModel
from detfit.messages import listing, logger
from detfit.tasks.task import task_of

_LEAST_SHARE_OF_A_KNOWN_SET = 0.9


class Selection(NamedTuple):
    dataset: Dataset
    split: str
    scored: np.ndarray  # for each of the split's images

    def narrowed(self) -> Dataset:
        """The dataset, with only the scored images in the split."""
        kept = self.dataset.splits[self.split].keep_images(self.scored)
        return replace(self.dataset, splits=self.dataset.splits | {self.split: kept})


def select_images(model: StoredModel, baseline: StoredModel | None, wanted: str) -> Selection:
    dataset, name = _choose_split(model, wanted)
    split = dataset.splits[name]
    if wanted == "train":
        return Selection(dataset, name, np.ones(len(split), bool))
    left_out = _trained_images(model, dataset, name, "model")
    if baseline is not None:
        left_out |= _trained_images(baseline, dataset, name, "baseline")
    if left_out.any() and not split.objects_per_image()[~left_out].any():
        whose = "model" if baseline is None else "model or the baseline"
        raise UserError(
            f"The {whose} was trained on every labelled image of the {name} split, so a score would mean nothing. "
            "Give other images. To score training images on purpose, give them as the dataset and set split=train."
        )
    return Selection(dataset, name, ~left_out)


def images_to_compare(model: StoredModel, wanted: str) -> tuple[Dataset, list[str]]:
    """The dataset, and the splits to try in turn. Of a cross-validation, the first has the images of all folds."""
    if wanted == "val" and model.config.data.fold_count and _has_folds_in(dataset := _undivided(model), model):
        return dataset, [name for name in ("train", "val") if name in dataset.splits]
    dataset, name = _choose_split(model, wanted)
    return dataset, [name]


def unseen_images(model: StoredModel, dataset: Dataset, name: str) -> np.ndarray:
    """For each of a split's images, whether the model may be scored on it."""
    if model.trained_on is None:
        return ~_presumably_trained(model, dataset, name, "run")
    trained = was_trained_on(dataset.splits[name], model.trained_on)
    if name == "train":
        trained = _same_groups(model, dataset.splits[name], dataset.classes, trained)
    return ~trained


def _choose_split(model: StoredModel, wanted: str) -> tuple[Dataset, str]:
    """The dataset of the model's run is divided as in training. Of another, a single set is taken whole."""
    data, task, dataset = model.config.data, task_of(model.config), _undivided(model)
    if not _has_folds_in(dataset, model):
        data = data.model_copy(update={"folds": None, "fold": None})
    if wanted == "val" and "train" in dataset.splits and (data.fold_count or _needs_holdout(dataset, model.same_data)):
        # Validation images that have a copy in training are found by the model's own fingerprints.
        return task.load_dataset(data.model_copy(update={"leaked_images": "keep"})), wanted
    if wanted in dataset.splits:
        return dataset, wanted
    if wanted != "test" and len(dataset.splits) == 1:
        return dataset, next(iter(dataset.splits))
    raise UserError(f"The dataset has no {wanted} split. Set split to one of {listing(dataset.splits)}.")


def _undivided(model: StoredModel) -> Dataset:
    if model.same_data and not model.locates_dataset:
        raise UserError("An export does not say where its dataset is. Add data.root=DIR.")
    return task_of(model.config).load_dataset(model.config.data, with_validation=False)


def _has_folds_in(dataset: Dataset, model: StoredModel) -> bool:
    """Whether the model's run cross-validated on these training images, also if they have moved since."""
    if not model.config.data.fold_count or "train" not in dataset.splits:
        return False
    return model.same_data or bool(was_trained_on(dataset.splits["train"], model.trained_on or ()).any())


def _needs_holdout(dataset: Dataset, same_data: bool) -> bool:
    if "val" not in dataset.splits:
        return same_data or len(dataset.splits) > 1
    train, val = ({source.name for source in dataset.splits[name].sources} for name in ("train", "val"))
    return same_data and bool(train - val)


def _trained_images(model: StoredModel, dataset: Dataset, name: str, role: str) -> np.ndarray:
    split, trained_on = dataset.splits[name], model.trained_on
    if trained_on is None:
        return _presumably_trained(model, dataset, name, role)
    trained = was_trained_on(split, trained_on)
    if not trained.any():
        return trained
    related = _same_groups(model, split, dataset.classes, trained) if name == "train" else trained
    examples = listing((split.name(position) for position in np.flatnonzero(trained).tolist()), 3)
    also = f", and so are {more} more of the same groups" if (more := (related & ~trained).sum()) else ""
    logger.info(
        f"The {role} was trained on {trained.sum()} of the {len(split)} images ({examples}). They are left out{also}; "
        "split=train scores training images on purpose."
    )
    return related


def _same_groups(model: StoredModel, split: Split, classes: Sequence[str], trained: np.ndarray) -> np.ndarray:
    """In an undivided set, a new frame of a clip that was trained on is no fairer a test than the old ones."""
    related, data = trained.copy(), model.config.data
    share = 1 / data.fold_count if data.fold_count else data.holdout
    for number in np.unique(split.images.sources[trained]).tolist():
        own = split.images.sources == number
        if groups := find_groups(split.keep_images(own), classes, share, data.group_by, data.fold_count):
            related[own] = np.isin(groups.numbers, groups.numbers[trained[own]])
    # The run may have had to divide these groups.
    return related if split.objects_per_image()[~related].any() else trained


def _presumably_trained(model: StoredModel, dataset: Dataset, name: str, role: str) -> np.ndarray:
    """For a checkpoint without fingerprints whose dataset is gone. It still has that dataset's classes and counts."""
    split, stored = dataset.splits[name], model.fingerprint
    unknown = f"The {role} does not record its training images, and its dataset is not where it was."
    large_enough = len(split) >= _LEAST_SHARE_OF_A_KNOWN_SET * stored["train"]["images"]
    if name != "train" or not large_enough or not set(stored["classes"]) <= set(dataset.classes):
        logger.info(f"{unknown} These images are taken to be others.")
        return np.zeros(len(split), bool)
    data = model.config.data.model_copy(update={"holdout": model.training_data["holdout"], "group_by": "name"})
    held = task_of(model.config).load_dataset(data.model_copy(update={"leaked_images": "keep"})).splits["val"].paths()
    logger.info(
        f"{unknown} This set has its classes and could hold them, so only the images that the run would have held out "
        "are scored. If it is another set, split=train scores all of it."
    )
    return ~np.isin(split.paths(), held)
