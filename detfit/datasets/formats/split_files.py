"""Which annotation files belong to which split."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from detfit.datasets.formats.names import folder_of, split_named_in
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError

Reading = dict[str, Path]  # one way to read a dataset: each split's annotations


def given_path(root: Path, written: str | None, split: str, key: str) -> Path | None:
    """What `data.SPLIT.KEY` names."""
    if written is None:
        return None
    for path in (root / Path(written).expanduser(), Path(written).absolute()):
        if path.exists():
            return path
    raise UserError(f"data.{split}.{key} is {written}, which does not exist. Give a path inside {root}, or a full one.")


def by_file(files: Sequence[str], tree: Tree, problems: Problems) -> list[Reading]:
    """Every plausible assignment of files that each describe a whole split."""
    by_split: dict[str | None, list[Path]] = {}
    for file in files:
        by_split.setdefault(split_named_in(file), []).append(tree.root / file)
    unnamed = by_split.pop(None, [])
    if "train" in by_split:
        problems.add_many("unused_file", len(unnamed), map(str, unnamed))
    elif unnamed:
        by_split["train"] = unnamed
    most = max(map(len, by_split.values()), default=0)
    return [{str(split): paths[min(i, len(paths) - 1)] for split, paths in by_split.items()} for i in range(most)]


def by_folder(files: Sequence[str], tree: Tree) -> list[Reading]:
    """The folder that holds each split, for formats with a file for each image."""
    by_split: dict[str, list[Path]] = {}
    for folder in dict.fromkeys(map(folder_of, files)):
        by_split.setdefault(split_named_in(folder) or "train", []).append(tree.root / folder)
    return [{split: Path(os.path.commonpath(places)) for split, places in by_split.items()}] if files else []


def joined(readings: Sequence[Reading], tree: Tree, problems: Problems) -> list[Reading]:
    """Exports of one split each are one dataset. A tool may call them all `train`, so their folders count first."""
    if len(readings) < 2 or any(len(reading) > 1 for reading in readings):
        return list(readings)
    declared = [pair for reading in readings for pair in reading.items()]
    folders = [split_named_in(tree.place_of(path)) for _, path in declared]
    if len(set(folders)) == len(declared) and problems.repairs("split_by_folder"):
        by_folder = [(folder or split, path) for folder, (split, path) in zip(folders, declared, strict=True)]
        if len(dict(by_folder)) > len(dict(declared)):
            moved = [tree.relative(path) for split, path in by_folder if (split, path) not in declared]
            problems.add_many("split_by_folder", len(moved), moved)
            declared = by_folder
    return [dict(declared)] if len(dict(declared)) == len(declared) else [dict([pair]) for pair in declared]


def in_folder(folder: Path, split: str, suffix: str) -> list[Path]:
    """The files of a folder that `by_folder` chose, less those in the subfolders of other splits."""
    if not folder.is_dir():
        return [folder]
    files = Tree(folder).with_suffix(suffix)
    named = [split_named_in(folder_of(file)) for file in files]
    # Beside `val_a` and `val_b`, a folder without a split's name is for training.
    is_shared = split != "train" and split in named and split_named_in("/".join(folder.parts[-2:])) != split
    return [folder / file for file, own in zip(files, named, strict=True) if own == split or not (own or is_shared)]


def subfolders(files: Sequence[Path]) -> list[str]:
    """Each file's folder, from the point where their paths part."""
    folders = [str(file.parent) for file in files]
    shared = len(os.path.commonpath(list(set(folders)) or [""]))
    return [folder[shared:].lstrip("/") for folder in folders]


def of_subsets(subsets: Iterable[str]) -> dict[str, str]:
    """The split of each subset that one file names. It is empty if the file does not divide its images."""
    splits = {subset: split_named_in(subset) or "train" for subset in subsets}
    return splits if len(set(splits.values())) > 1 else {}
