"""Finding the image that a name in the annotations means."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

from detfit.datasets.formats.names import (
    SPLITS,
    folded,
    folder_of,
    is_image,
    path_parts,
    shared_folders,
    split_named_in,
    stem_of,
    words,
)
from detfit.datasets.formats.tree import Tree

Found = tuple[str | None, str]  # the file and how it was found, or None and the reason

_IMAGE_WORDS = {"images", "image", "imgs", "img"}
_UPLOAD_PREFIX = re.compile(r"(^|/)[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio puts it before a file's name
_CODE_PAGES = ("gbk", "cp932", "cp949", "cp950", "cp866", "cp850", "utf-8")  # Windows' in East Asia, Russia and Europe
_TAKEN_FOR = ("cp437", "cp1252", "gb18030", "utf-8")
_FEW_FOLDERS = 16
_LONGEST_TAIL = 32


class ImageSearch:
    """Looks for one split's images.

    `near` is the folder of its annotations, `annotated` the splits that have any, and `masks` the folders that do.
    A name is taken as written wherever that leads to a file. Failing that, any unique file with the same stem will do,
    unless it belongs to another record or another split, or is a mask or a preview.
    """

    def __init__(
        self, tree: Tree, split: str, near: str = "", annotated: Collection[str] = SPLITS, masks: Collection[str] = ()
    ) -> None:
        self._tree, self._near, self._files = tree, near, set(tree.files)
        folders = tree.stems_by_folder.keys() - masks
        self._files -= {file for file in tree.images if folder_of(file) in masks} if masks else set()
        self._folder_names = {name for folder in folders for name in folded(folder).split("/")}
        self._copies = self._sharing_names(tree.derived_folders, folders - tree.derived_folders)
        self._own = own = {folder for folder in folders - self._copies if split_named_in(folder) == split}
        others = {folder for folder in folders if own and split_named_in(folder) not in (None, split)}
        # One file may describe the folders of several splits, but not if their numbering starts again in each.
        self._foreign = {f for f in others if split_named_in(f) in annotated} | self._sharing_names(others, own)
        homes = [home for home in dict.fromkeys([near, f"{near}/images".lstrip("/")]) if home not in self._foreign]
        bases = [*homes, *sorted(own), "images", ""] if near else [*sorted(own), *homes]
        self._prefixes = [f"{base}/" if base else "" for base in dict.fromkeys(bases)]
        # Several folders of one split (train/a, train/b) may hold the same name, which must not be settled by order.
        self._rivals = {f"{folder}/" for folder in own} if len(own) > 1 and not own & set(homes) else set()
        self._namesakes_by: dict[tuple[str, Callable], dict[Any, list[str]]] = {}

    def find(self, names: Sequence[str], subfolders: Sequence[str] = ()) -> list[Found]:
        """`subfolders` has the place of each name's annotation file, where those lie in several folders."""
        pairs = zip(names, subfolders or [""] * len(names), strict=True)
        exact = [self._mirrored(name, subfolder) or self._as_written(name) for name, subfolder in pairs]
        taken = set(exact)
        known: dict[object, list[str]] = {}
        return [
            (file, "exact") if file else self._similar(name, taken, known)
            for name, file in zip(names, exact, strict=True)
        ]

    def _sharing_names(self, folders: set[str], others: set[str]) -> set[str]:
        stems = self._tree.stems_by_folder
        names = {stem for other in others for stem in stems[other]} if folders else set()
        return {folder for folder in folders if not names.isdisjoint(stems[folder])}

    def _as_written(self, name: str) -> str | None:
        if len(self._prefixes) > _FEW_FOLDERS:
            prefixes = self._prefixes_by_name.get(name, [])
        else:
            prefixes = [prefix for prefix in self._prefixes if prefix + name in self._files]
        is_ambiguous = len(prefixes) > 1 and len(self._rivals.intersection(prefixes[:_FEW_FOLDERS])) > 1
        return prefixes[0] + name if prefixes and not is_ambiguous else None

    @cached_property
    def _prefixes_by_name(self) -> dict[str, list[str]]:
        """For a folder for each case, where trying each name in every folder would take quadratic time."""
        ranks = {prefix: rank for rank, prefix in enumerate(self._prefixes)}
        by_name = defaultdict(list)
        for file in self._files:
            for end in (0, *(slash.end() for slash in re.finditer("/", file))):
                if file[:end] in ranks:
                    by_name[file[end:]].append(file[:end])
        return {name: sorted(prefixes, key=ranks.__getitem__) for name, prefixes in by_name.items()}

    def _mirrored(self, name: str, subfolder: str) -> str | None:
        """`Annotations/x/0.xml` describes `JPEGImages/x/0.jpg`, and not `JPEGImages/y/0.jpg`."""
        if not subfolder or not (wanted := self._folder_names.intersection(folded(subfolder).split("/"))):
            return None
        by_folder = self._namesakes(_stem(name), _folder_names)
        fewest = min((by_folder.get(folder, []) for folder in wanted), key=len)
        twins = [file for file in fewest if wanted.issubset(folded(file).split("/")) and self._may_be(file, name)]
        return twins[0] if len(twins) == 1 else None

    def _namesakes(self, stem: str, keys_of: Callable[[str], Iterable[Any]]) -> dict[Any, list[str]]:
        """The images with this stem, each under all of its keys."""
        if (stem, keys_of) not in self._namesakes_by:
            by_key = self._namesakes_by[stem, keys_of] = defaultdict(list)
            for file in self._tree.images_by_stem.get(stem, []):
                if file in self._files and folder_of(file) not in self._foreign:
                    for key in keys_of(file):
                        by_key[key].append(file)
        return self._namesakes_by[stem, keys_of]

    def _may_be(self, file: str, name: str) -> bool:
        return folder_of(file) not in self._copies or shared_folders(file, name) > 0

    def _similar(self, written: str, taken: set[str | None], known: dict[object, list[str]]) -> Found:
        """`known` keeps the choice among the files of each tail, which can be thousands that many names ask for."""
        for name, how in _spellings(written):
            by_tail = self._namesakes(stem, _tails) if (stem := _stem(name)) in self._tree.images_by_stem else {}
            for tail in (tail for tail in _tails(name) if tail in by_tail):
                if (key := (tail, folded(path_parts(name)[-1]))) not in known:
                    files = [file for file in by_tail[tail] if file not in taken and self._may_be(file, name)]
                    ranked = sorted((self._likeness(file, name), file) for file in files)
                    known[key] = [file for likeness, file in ranked if likeness == ranked[-1][0]]
                if len(best := known[key]) > 1:
                    return None, f"could be {best[0]} or {best[1]}"
                if best:
                    return best[0], "exact" if f"/{best[0]}".endswith(f"/{written}") else how
            # The second byte of a Japanese or Chinese character can be a backslash, which is then no separator.
            if how == "garbled" and (file := self._as_written(name)):
                return file, how
        file = self._as_written("/".join(path_parts(written)))  # another record has it, in another spelling
        return file, "shared" if file else "not found"

    def _likeness(self, file: str, name: str) -> tuple[int, ...]:
        folder = folder_of(file)
        return (
            folder in self._own,
            folded(path_parts(file)[-1]) == folded(path_parts(name)[-1]),
            not _IMAGE_WORDS.isdisjoint(words(folder)),
            len(os.path.commonpath([folder, self._near])),
        )


def _stem(name: str) -> str:
    return stem_of("/".join(path_parts(name)))


def _folder_names(file: str) -> set[str]:
    return set(folded(file).split("/")[:-1])


def _tails(path: str) -> list[tuple[str, ...]]:
    """Its folders, then all but the outermost, and so on down to none."""
    folders = tuple(path_parts(folded(path))[:-1])[-_LONGEST_TAIL:]
    return [folders[start:] for start in range(len(folders) + 1)]


def _spellings(written: str) -> Iterator[tuple[str, str]]:
    """Each with how its file was found. Web tools write a name as a URL, or in one as `/local-files/?d=name`."""
    path, _, query = written.partition("?")
    if is_image(query) and "=" in query:
        path = query.partition("=")[2]
    else:
        yield written, "relocated"
    for name in (path, unquote(path), unquote_plus(path), quote(path, errors="replace")):
        yield name, "relocated"
        yield _UPLOAD_PREFIX.sub(r"\1", name), "relocated"
    yield " ".join(path.split()), "garbled"
    yield path.replace(" ", "\N{NO-BREAK SPACE}"), "garbled"
    # A zip file does not say which code page its names are in, so whatever unpacks it may take another.
    for packed, unpacked in product(_CODE_PAGES, _TAKEN_FOR) if not path.isascii() else ():
        with suppress(UnicodeError):
            yield path.encode(packed).decode(unpacked, "surrogateescape"), "garbled"
