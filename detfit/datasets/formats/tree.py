"""The files under a dataset's root, listed once."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from detfit.datasets.formats.names import folder_of, image_stem, is_derived, is_image, path_parts, stem_of
from detfit.images.decoding import SUFFIXES
from detfit.storage import OUTPUT_MARKER


class Tree:
    """Paths here are strings relative to `root`, with forward slashes: there can be a million of them."""

    def __init__(self, root: Path, files: Sequence[str] | None = None) -> None:
        self.root = root
        self.files: list[str] = list(files or ())
        self.outputs: list[str] = []  # detfit's own folders, whose pictures are copies or drawings and not data
        if files is None:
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
            elif Path(entry.path, OUTPUT_MARKER).exists():
                self.outputs.append(prefix + entry.name)
            else:
                self._list(entry.path, f"{prefix}{entry.name}/", ancestors | {real})

    @cached_property
    def outputs_with_images(self) -> list[str]:
        return [folder for folder in self.outputs if any(is_image(f.name) for f in (self.root / folder).rglob("*"))]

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

    @cached_property
    def stems_by_folder(self) -> dict[str, set[str]]:
        """The folders that hold images."""
        by_folder = defaultdict(set)
        for stem, images in self.images_by_stem.items():
            for image in images:
                by_folder[folder_of(image)].add(stem)
        return dict(by_folder)

    @cached_property
    def common_folder(self) -> str:
        """What the paths of all images share. It says nothing about any of them, even if it is `face_masks`."""
        return os.path.commonpath(list(self.stems_by_folder) or [""])

    @cached_property
    def derived_folders(self) -> set[str]:
        """Those that are named like masks, previews or plots."""
        return {folder for folder in self.stems_by_folder if is_derived(folder[len(self.common_folder) :])}

    def relative(self, path: Path) -> str:
        """The root itself is the empty string."""
        return "" if path == self.root else os.path.relpath(path, self.root)

    def place_of(self, annotations: Path) -> str:
        """The folder that is or holds them, or the root if they lie outside."""
        folder = annotations if annotations.is_dir() else annotations.parent
        return self.relative(folder) if folder.is_relative_to(self.root) else ""

    def described_image(self, file: Path, written: str) -> tuple[str, Path | None]:
        """The name of the image that a file of its own describes as `written`, and its path if it lies beside it."""
        stem = image_stem(file.name)
        # Files get renamed in pairs, and the name inside goes stale.
        if not path_parts(written) or (stem in self.images_by_stem and stem_of(path_parts(written)[-1]) != stem):
            twins = [self.root / image for image in self.images_by_stem.get(stem, [])]
            beside = [twin for twin in twins if twin.parent == file.parent]
            return (beside[0].name, beside[0]) if len(beside) == 1 else (file.stem, None)
        path = file.with_name(path_parts(written)[-1])
        return written, path if os.path.isfile(path) else None  # noqa: PTH113 (no raise on odd names)
