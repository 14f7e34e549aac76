"""Dividing one annotation set where lists of images, or the images' folders, give their splits."""

import os
from collections.abc import Collection

import numpy as np

from detfit.datasets.cache import Indexed
from detfit.datasets.formats.lists import listed_splits
from detfit.datasets.formats.names import SPLITS, folder_of, path_parts, split_named_in
from detfit.datasets.formats.tree import Tree
from detfit.datasets.index import Split
from detfit.datasets.problems import Problems


def divided(train: Indexed, tree: Tree, annotated: Collection[str], problems: Problems) -> dict[str, Indexed]:
    """The splits that take the place of `train`. Those in `annotated` have annotations of their own, and get none."""
    files = train.files
    split_of = listed_splits(tree, annotated) or _by_folders(files, annotated, problems)
    names = np.array([split_of.get(file, "train") for file in files], str)
    if (names == "train").all() or ((names == names[0]).all() and "no_training_split" in problems.to_ignore):
        return {"train": train}
    whole = Split(train.images, train.objects, ())
    splits = {name: whole.keep_images(names == name) for name in SPLITS if name in names}
    return {name: train._replace(images=split.images, objects=split.objects) for name, split in splits.items()}


def _by_folders(files: list[str], annotated: Collection[str], problems: Problems) -> dict[str, str]:
    """Only beside a folder for training, and by the outermost name: `train/test_tubes` is for training."""
    folders = set(map(folder_of, files))
    shared = len(os.path.commonpath(list(folders) or [""]))
    places = {folder: next(filter(None, map(split_named_in, path_parts(folder[shared:]))), None) for folder in folders}
    if "train" not in places.values() or not problems.repairs("split_by_folder"):
        return {}
    split_of = {file: place for file in files if (place := places[folder_of(file)]) and place not in annotated}
    problems.add_many("split_by_folder", len(split_of), split_of)
    return split_of
