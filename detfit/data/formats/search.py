"""Finding the image that a name in the annotations means."""

import re
from collections.abc import Collection, Iterator, Sequence
from urllib.parse import quote, unquote, unquote_plus

from detfit.data.formats.names import (
    SPLITS,
    folded,
    folder_of,
    path_parts,
    shared_folders,
    split_named_in,
    stem_of,
    words,
)
from detfit.data.formats.tree import Tree

Found = tuple[str | None, str]  # the file and how it was found, or None and the reason

_IMAGE_WORDS = {"images", "image", "imgs", "img"}
_UPLOAD_PREFIX = re.compile(r"(^|/)[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio puts it before a file's name


class ImageSearch:
    """Looks for one split's images.

    `near` is the folder of its annotations, `annotated` the splits that have any, and `masks` the folders that do.
    A name is taken as written wherever that leads to a file. Failing that, any unique file with the same stem will do,
    unless it belongs to another record or another split, or is a mask or a preview.
    """

    def __init__(
        self, tree: Tree, split: str, near: str = "", annotated: Collection[str] = SPLITS, masks: Collection[str] = ()
    ) -> None:
        self._tree, self._files = tree, set(tree.files)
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
        self._rivals = [f"{folder}/" for folder in own] if len(own) > 1 and not own & set(homes) else []

    def find(self, names: Sequence[str], subfolders: Sequence[str] = ()) -> list[Found]:
        """`subfolders` has the place of each name's annotation file, where those lie in several folders."""
        pairs = zip(names, subfolders or [""] * len(names), strict=True)
        exact = [self._mirrored(name, subfolder) or self._as_written(name) for name, subfolder in pairs]
        taken = set(exact)
        return [
            (file, "exact") if file else self._similar(name, taken) for name, file in zip(names, exact, strict=True)
        ]

    def _sharing_names(self, folders: set[str], others: set[str]) -> set[str]:
        stems = self._tree.stems_by_folder
        names = {stem for other in others for stem in stems[other]} if folders else set()
        return {folder for folder in folders if not names.isdisjoint(stems[folder])}

    def _as_written(self, name: str) -> str | None:
        if self._rivals and sum(prefix + name in self._files for prefix in self._rivals) > 1:
            return None
        return next((prefix + name for prefix in self._prefixes if prefix + name in self._files), None)

    def _mirrored(self, name: str, subfolder: str) -> str | None:
        """`Annotations/x/0.xml` describes `JPEGImages/x/0.jpg`, and not `JPEGImages/y/0.jpg`."""
        if not subfolder or not (wanted := self._folder_names.intersection(folded(subfolder).split("/"))):
            return None
        twins = [file for file in self._namesakes(name) if wanted.issubset(folded(file).split("/"))]
        return twins[0] if len(twins) == 1 else None

    def _namesakes(self, name: str) -> list[str]:
        files = self._tree.images_by_stem.get(stem_of("/".join(path_parts(name))), [])
        files = [file for file in files if file in self._files and folder_of(file) not in self._foreign]
        return [file for file in files if folder_of(file) not in self._copies or shared_folders(file, name)]

    def _similar(self, written: str, taken: set[str | None]) -> Found:
        for name in _spellings(written):
            ranked = sorted((self._likeness(file, name), file) for file in self._namesakes(name) if file not in taken)
            if best := [file for likeness, file in ranked if likeness == ranked[-1][0]]:
                if len(best) > 1:
                    return None, f"could be {best[0]} or {best[1]}"
                return best[0], "exact" if f"/{best[0]}".endswith(f"/{written}") else "relocated"
        return None, "not found"

    def _likeness(self, file: str, name: str) -> tuple[int, bool, bool, bool]:
        folder, same_name = folder_of(file), folded(path_parts(file)[-1]) == folded(path_parts(name)[-1])
        return shared_folders(file, name), folder in self._own, same_name, not _IMAGE_WORDS.isdisjoint(words(folder))


def _spellings(written: str) -> Iterator[str]:
    """Web tools write a name as a URL, and Label Studio's local files as `/data/local-files/?d=name`."""
    yield written
    path = written.rpartition("?d=")[2].partition("?")[0]
    for name in (unquote(path), unquote_plus(path), quote(path, errors="replace")):
        yield name
        yield _UPLOAD_PREFIX.sub(r"\1", name)
