"""Finding each image's label file in a YOLO dataset."""

from functools import cached_property
from pathlib import Path

from detfit.datasets.formats.documents import read_head
from detfit.datasets.formats.names import folder_of, image_stem, is_derived, split_named_in, stem_of, words
from detfit.datasets.formats.tree import Tree
from detfit.datasets.formats.yolo_rows import looks_like_row

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")

_LABEL_WORDS = {"label", "labels", "annotation", "annotations", "yolo", "txt"}


class LabelFiles:
    """An image's labels are in the `labels` folder that mirrors its `images` folder, or beside it.

    A folder of images that has none there takes those of a misnamed folder, if just one fits.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._by_folder: dict[Path, dict[str, Path]] = {}
        self.misnamed: dict[str, str] = {}  # each such folder that was used, and the images' folder

    def of_image(self, image: Path) -> Path | None:
        if image.parent not in self._by_folder:
            self._by_folder[image.parent] = self._for_images(image.parent)
        return self._by_folder[image.parent].get(stem_of(image.name))

    def without_images(self) -> list[Path]:
        orphans = []
        for folder, labels in self._by_folder.items():
            stems = {stem_of(file.name) for file in folder.glob("*")}
            orphans += [file for stem, file in labels.items() if stem not in stems and file.parent != folder]
        return orphans

    @cached_property
    def strays(self) -> dict[str, set[str]]:
        """The folders of label files that mirror no folder of images, with the stems of the images that they name."""
        tree = self._tree
        files: dict[str, list[str]] = {}
        for file in tree.with_suffix(".txt"):
            if image_stem(file) in tree.images_by_stem:
                files.setdefault(folder_of(file), []).append(file)
        expected = {place for folder in tree.stems_by_folder for place in _label_folders(tree.root / folder)}
        return {
            folder: set(map(image_stem, own))
            for folder, own in files.items()
            if tree.root / folder not in expected and any(looks_like_row(read_head(tree.root / file)) for file in own)
        }

    def _for_images(self, folder: Path) -> dict[str, Path]:
        labels, relative = _labels_in(*_label_folders(folder)), self._tree.relative(folder)
        stems = self._tree.stems_by_folder.get(relative, set())
        if not stems.isdisjoint(labels) or relative in self._tree.derived_folders:
            return labels
        fitting = [
            stray
            for stray, own in self.strays.items()
            if own <= stems and _LABEL_WORDS.intersection(words(stray)) and not is_derived(stray)
            if split_named_in(stray) in (None, split_named_in(relative))
        ]
        if len(fitting) != 1:
            return labels
        self.misnamed[fitting[0]] = relative
        return _labels_in(self._tree.root / fitting[0])


def _label_folders(image_folder: Path) -> list[Path]:
    parts = image_folder.parts
    last = [place for place, part in enumerate(parts) if part.lower() == "images"][-1:]
    return [image_folder, *(Path(*parts[:at], name, *parts[at + 1 :]) for at in last for name in ("Labels", "labels"))]


def _labels_in(*folders: Path) -> dict[str, Path]:
    files = [file for folder in folders for file in sorted(folder.glob("*.[tT][xX][tT]"))]
    usable = [file for file in files if not file.name.startswith(".") and file.name.lower() not in NAME_FILES]
    return {image_stem(file.name): file for file in usable}
