"""The runs that `compare` is given: finding them, naming them, and grouping those that differ only by seed or fold."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detfit.config.auto import STAND_INS
from detfit.config.checking import check, flatten
from detfit.config.fields import Kind
from detfit.config.secrets import hide_secrets
from detfit.errors import UserError
from detfit.inference.stored import StoredModel
from detfit.messages import logger
from detfit.redaction import redact_url
from detfit.runs.checkpoints import CheckpointFolder
from detfit.runs.folder import run_in
from detfit.runs.settings import read_settings
from detfit.runs.store import is_url

_REPEATS = ("seed", "data.fold")
_NO_BEARING_ON_SCORES = ("save.", "guards.", "logger.", "config_dir")


@dataclass(frozen=True)
class ComparedRun:
    name: str
    location: str
    settings: dict[str, Any]  # by dotted key, without secrets
    data: dict[str, Any]  # what it was trained on, as the report shows it
    recipe: Any  # equal for runs that differ only by seed or fold
    seed: int | None
    fold: int | None
    classes: list[str]  # those of the compared dataset that it knows
    unseen: np.ndarray  # for each of the compared images, whether it may be scored on it

    @property
    def folder(self) -> Path:
        """Where its records are, if it has any."""
        path = Path(self.location)
        return path.parent.parent if path.parent.name == "checkpoints" else path


def find_runs(given: Sequence[str]) -> dict[str, str]:
    """Their locations by name. A folder of runs, such as a sweep's, stands for them all."""
    locations = list(dict.fromkeys(found for location in given for found in _runs_at(location)))
    if len(locations) < 2:
        raise UserError("compare needs two runs or more: runs=[A,B], or runs=SWEEP_DIR. eval scores a single one.")
    local = [location for location in locations if not is_url(location)]
    parent = Path(os.path.commonpath([Path(location).parent for location in local]) if local else "")
    if all(Path(location).name.isdigit() for location in local):  # a trial's number alone says little
        parent = parent.parent
    return {redact_url(own) if is_url(own) else str(Path(own).relative_to(parent)): own for own in locations}


def describe_run(name: str, location: str, model: StoredModel, classes: list[str], unseen: np.ndarray) -> ComparedRun:
    """`model.config` has the command's settings on top, so the run's own are read again."""
    if model.graph:  # an ONNX file does not say how it was trained
        return ComparedRun(name, location, {}, {}, location, None, None, classes, unseen)
    stored = read_settings(location)
    config, counts = check(stored.config), model.fingerprint["train"]
    settings = {
        key: value
        for key, value in flatten(hide_secrets(stored.config, {})).items()
        if config.kind_of(key) is not Kind.PLACEMENT and not key.startswith(_NO_BEARING_ON_SCORES)
    }
    recipe = {key: value for key, value in settings.items() if key not in _REPEATS}
    fold = (config.data.fold or 0) if config.data.fold_count else None
    if fold is None:
        recipe["training data"] = counts["digest"]
    else:  # each fold trains on other images, from which the plan may draw other values
        recipe = {key: value for key, value in recipe.items() if key not in STAND_INS or key in stored.typed_keys}
        recipe |= {"data.folds": config.data.fold_count, "options": {key for key in stored.typed_keys if "=" in key}}
        recipe |= {"size": config.size, "classes": model.classes}
    data = {
        "training images": counts["images"],
        "training objects": counts["instances"],
        "checksum of the training labels": counts["digest"][:8],
        "classes": ", ".join(model.classes),
    }
    return ComparedRun(name, location, settings, data, recipe, config.seed, fold, classes, unseen)


def group_runs(runs: Sequence[ComparedRun]) -> list[list[ComparedRun]]:
    """In their order. Two runs with the same seed and fold, such as two checkpoints of one, stay apart."""
    groups: list[list[ComparedRun]] = []
    for run in runs:
        for group in groups:
            if group[0].recipe == run.recipe and all((run.seed, run.fold) != (own.seed, own.fold) for own in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def by_seed(group: Sequence[ComparedRun]) -> list[list[ComparedRun]]:
    """Each seed's folds, or its one run."""
    return [[run for run in group if run.seed == seed] for seed in dict.fromkeys(run.seed for run in group)]


def _runs_at(location: str) -> list[str]:
    folder = Path(location)
    if not is_url(location) and not folder.exists():
        raise UserError(
            f"{location} does not exist. Write runs=[A,B] with run folders, checkpoints or a sweep's folder."
        )
    if is_url(location) or not folder.is_dir() or CheckpointFolder(folder).files():
        return [location]
    found = []
    for inner in sorted(folder.iterdir(), key=lambda path: (int(path.name) if path.name.isdecimal() else -1, path)):
        if CheckpointFolder(inner).files():
            found.append(str(inner))
        elif inner.is_dir() and run_in(inner):
            logger.warning(f"{inner} has no checkpoint, and is left out.")
    if not found:
        raise UserError(f"{location} holds no checkpoint, nor runs that have one. Give a run's or a sweep's folder.")
    return found
