"""The files under a dataset's root, listed once."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from detfit.data.images import SUFFIXES
from detfit.storage import OUTPUT_MARKER

_SPLIT_WORDS = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


@lru_cache(maxsize=4096)
def split_named_in(relative_path: str) -> str | None:
    """The split that the innermost part of a path speaks of: `annotations/instances_val2017.json` gives val."""
    for part in reversed(path_parts(relative_path)):
        splits = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", part.lower()) if word in _SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
    return None


def path_parts(written: str) -> list[str]:
    """The names in a path from any operating system."""
    return [part for part in written.strip().replace("\\", "/").split("/") if part not in ("", ".", "..")]


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def stem_of(file: str) -> str:
    """A file's name without its folder and its image extension, ignoring letter case."""
    name = folded(file.rpartition("/")[2])
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in SUFFIXES else name


class Tree:
    """Paths here are strings relative to `root`, with forward slashes: there can be a million of them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[str] = []
        self._list(str(root), "", frozenset())

    def _list(self, folder: str, prefix: str, ancestors: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors or not os.access(folder, os.R_OK | os.X_OK):
            return
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if not entry.is_dir():
                self.files.append(prefix + entry.name)
            elif not Path(entry.path, OUTPUT_MARKER).exists():  # pictures in an output folder are not data
                self._list(entry.path, f"{prefix}{entry.name}/", ancestors | {real})

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [file for file in self.files if file.lower().endswith(suffixes)]

    @cached_property
    def images(self) -> list[str]:
        return self.with_suffix(*SUFFIXES)

    @cached_property
    def images_by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for image in self.images:
            by_stem[stem_of(image)].append(image)
        return dict(by_stem)

    def find_images(self, written: Sequence[str], split: str, near: str) -> list[tuple[str | None, str]]:
        """For each name in a split's annotations, the file and how it was found, or None and the reason.

        `near` is the folder of the annotations. A name is taken as written wherever that leads to a file. Failing
        that, any unique file with the same stem will do, unless it belongs to another record or another split.
        """
        files = set(self.files)
        folders = {image.rpartition("/")[0] for image in self.images}
        own = {folder for folder in folders if split_named_in(folder) == split}
        foreign = {folder for folder in folders if own and split_named_in(folder) not in (None, split)}
        homes = [home for home in dict.fromkeys([near, f"{near}/images".lstrip("/")]) if home not in foreign]
        bases = [*homes, *sorted(own), "images", ""] if near else [*sorted(own), *homes]
        prefixes = [f"{base}/" if base else "" for base in dict.fromkeys(bases)]
        # Several folders of one split (train/a, train/b) may hold the same name, which must not be settled by order.
        rivals = [f"{folder}/" for folder in own] if len(own) > 1 and not own & set(homes) else []

        found: list[tuple[str | None, str]] = []
        for name in written:
            exact = next((prefix + name for prefix in prefixes if prefix + name in files), None)
            if sum(prefix + name in files for prefix in rivals) > 1:
                exact = None
            found.append((exact, "exact"))
        taken = {file for file, _ in found}
        for position, name in enumerate(written):
            if found[position][0] is None:
                similar = self.images_by_stem.get(stem_of("/".join(path_parts(name))), [])
                free = [file for file in similar if file not in taken and file.rpartition("/")[0] not in foreign]
                found[position] = _closest(name, free, own)
        return found


def _closest(written: str, candidates: Iterable[str], own_folders: set[str]) -> tuple[str | None, str]:
    wanted = [folded(part) for part in reversed(path_parts(written))]

    def likeness(file: str) -> tuple[int, bool, bool]:
        parts = [folded(part) for part in reversed(file.split("/"))]
        shared_folders = sum(takewhile(bool, map(str.__eq__, parts[1:], wanted[1:])))
        return shared_folders, file.rpartition("/")[0] in own_folders, parts[0] == wanted[0]

    ranked = sorted(candidates, key=likeness, reverse=True)
    if not ranked:
        return None, "not found"
    if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
        return None, f"could be {ranked[0]} or {ranked[1]}"
    return ranked[0], "exact" if f"/{ranked[0]}".endswith(f"/{written}") else "relocated"
