"""YOLO boxes and polygons: a text file for each image, with the classes in data.yaml or classes.txt."""

import math
import os
import re
from pathlib import Path
from typing import Any

from detfit.data.formats.documents import read_head, read_lines, read_text, read_yaml
from detfit.data.formats.draft import (
    NO_BOX,
    Draft,
    DraftCategory,
    DraftImage,
    DraftObject,
    class_name,
    ids_from_files,
    packed,
)
from detfit.data.formats.tree import Tree, folded, path_parts, split_named_in, stem_of
from detfit.data.problems import Problems
from detfit.errors import UserError

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_YAML_KEYS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}
_LARGEST_FRACTION = 2.0  # beyond this a coordinate is in pixels, not a box that overhangs the edge


def recognise(tree: Tree, problems: Problems) -> list[dict[str, Path]]:
    """One reading for each class list in the tree. Every split of a reading has that file as its annotations."""
    files = [tree.root / file for file in tree.with_suffix(".yaml", ".yml")]
    names_key = re.compile(r"""(^|[\r{,])\s*["']?names["']?\s*:""", re.MULTILINE)
    files = [file for file in files if names_key.search(read_head(file))]
    files = files or [tree.root / file for file in tree.files if file.rpartition("/")[2] in _NAME_FILES][:1]
    return [dict.fromkeys(_images_by_split(file, tree, problems) or ["train"], file) for file in files]


def read(path: Path, split: str, tree: Tree, problems: Problems, images_folder: Path | None = None) -> Draft:
    """Read the split whose classes `path` lists."""
    document = _document(path, problems)
    names = _class_names(path, document)
    draft = Draft(path, categories=[DraftCategory(*pair) for pair in names.items()], normalised=True)
    categories = {number: position for position, number in enumerate(names)}
    images = _images_in(images_folder) if images_folder else _images_by_split(path, tree, Problems()).get(split, [])
    files = [os.path.relpath(image, tree.root) for image in images]
    labels = _LabelFiles()
    for position, (image_id, file, image) in enumerate(zip(ids_from_files(files), files, images, strict=True)):
        draft.images.append(DraftImage(image_id, file, path=image))
        label_file = labels.claim(image)
        if label_file is None:
            problems.add("missing_labels", file)
            continue
        for number, line in enumerate(read_text(label_file, problems).splitlines(), 1):
            if fields := _fields(line):
                fields = fields[:5] if "kpt_shape" in document else fields
                draft.objects.append(_parse(fields, label_file, number, position, categories))
    for orphan in labels.without_images():
        problems.add("missing_image", f"{os.path.relpath(orphan, tree.root)} (labels without an image)")
    return draft


class _LabelFiles:
    """Finds an image's labels in the `labels` folder that mirrors its `images` folder, or beside it."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[str, Path]] = {}

    def claim(self, image: Path) -> Path | None:
        if image.parent not in self._by_folder:
            self._by_folder[image.parent] = self._list(image.parent)
        return self._by_folder[image.parent].get(stem_of(image.name))

    def without_images(self) -> list[Path]:
        orphans = []
        for folder, labels in self._by_folder.items():
            stems = {stem_of(file.name) for file in folder.glob("*")}
            apart = [file for stem, file in labels.items() if stem not in stems and file.parent != folder]
            orphans += [file for file in apart if file.name not in _NAME_FILES]
        return orphans

    @staticmethod
    def _list(image_folder: Path) -> dict[str, Path]:
        folders = [image_folder]
        parts = image_folder.parts
        if places := [place for place, part in enumerate(parts) if part.lower() == "images"]:
            folders += [Path(*parts[: places[-1]], name, *parts[places[-1] + 1 :]) for name in ("Labels", "labels")]
        files = [file for folder in folders for file in sorted(folder.glob("*.[tT][xX][tT]"))]
        return {folded(file.stem): file for file in files if not file.name.startswith(".")}


def _fields(line: str) -> list[str]:
    """Split at spaces or semicolons, where a comma is a decimal mark, or else at commas."""
    line = line.partition("#")[0].strip(" \t,;\x1a\ufeff")
    fields = line.replace(";", " ").replace(", ", " ").split()
    return line.split(",") if len(fields) == 1 else [field.replace(",", ".") for field in fields]


def _parse(fields: list[str], file: Path, line: int, image: int, categories: dict[int, int]) -> DraftObject:
    def refuse(cause: str) -> UserError:
        form = "`class x_centre y_centre width height` or `class x1 y1 x2 y2 x3 y3 ...`, as fractions of the image"
        return UserError(f"{file}, line {line}: {cause}. Write {form}.")

    try:
        number, *values = map(float, fields)
    except ValueError:
        raise refuse(f"{' '.join(fields)[:60]!r} is not a row of numbers") from None
    if number not in categories:
        raise UserError(f"{file}, line {line}: class {fields[0]} is not in the class list. Add it or remove the line.")
    if len(values) < 4 or len(values) % 2:
        raise refuse(f"it has {len(fields)} numbers")
    if any(math.isfinite(value) and abs(value) > _LARGEST_FRACTION for value in values):
        raise refuse("its coordinates look like pixels")
    record, category = f"line {line}", categories[int(number)]
    if len(values) > 4:
        return DraftObject(record, image, category, NO_BOX, [packed(values)])
    x, y, width, height = values
    return DraftObject(record, image, category, (x - width / 2, y - height / 2, width, height))


def _document(path: Path, problems: Problems) -> dict[str, Any]:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return {"names": read_lines(path, problems)}
    document = read_yaml(path, problems)
    return document if isinstance(document, dict) else {}


def _class_names(path: Path, document: dict[str, Any]) -> dict[int, str]:
    names = document.get("names")
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ())
    if not pairs or not all(
        re.fullmatch("[0-9]{1,9}", str(number)) and isinstance(name, str) for number, name in pairs
    ):
        raise UserError(f"{path} has no usable class names. Write `names: [cat, dog]` or `names: {{0: cat, 1: dog}}`.")
    return dict(sorted((int(number), class_name(name) or str(number)) for number, name in pairs))


def _images_by_split(path: Path, tree: Tree, problems: Problems) -> dict[str, list[Path]]:
    document = _document(path, Problems())
    by_split: dict[str, list[Path]] = {}
    declared = [(split, document[key]) for split, keys in _YAML_KEYS.items() for key in keys if document.get(key)]
    for split, entries in declared:
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise UserError(
                    f"{path}: {split} is not a path. Give a folder of images or a text file that lists them."
                )
            place = _locate(entry, document.get("path"), path.parent, tree.root)
            if place is None and split == "train":
                raise UserError(f"{path}: train is {entry}, which is not under {tree.root}. Correct that line.")
            if place is not None:
                images = _images_in(place) if place.is_dir() else _listed(place, split, tree)
                by_split.setdefault(split, []).extend(images)
            elif entry not in ("null", "~"):
                problems.add("absent_split", f"{split}: {entry}")
    if not declared:
        for image in tree.images:
            by_split.setdefault(split_named_in(image.rpartition("/")[0]) or "train", []).append(tree.root / image)
    return {split: list(dict.fromkeys(images)) for split, images in by_split.items() if images}


def _locate(entry: str, base: object, folder: Path, root: Path) -> Path | None:
    """Prefer the longest tail of the path that exists here: exports keep `../` and other machines' folders."""
    written = Path(base if isinstance(base, str) else "", entry)
    parts = path_parts(str(written))
    here = [top.joinpath(*parts[start:]) for start in range(len(parts)) for top in (folder, root)] or [folder]
    recased = [_as_on_disk(root, parts[start:]) for start in range(len(parts))]
    return next((place for place in [*here, folder / written, *recased] if os.path.exists(place)), None)  # noqa: PTH110


def _as_on_disk(top: Path, parts: list[str]) -> Path:
    """A path written where letter case does not matter."""
    for part in parts:
        top = next((entry for entry in top.glob("*") if folded(entry.name) == folded(part)), top / "-")
    return top


def _images_in(folder: Path) -> list[Path]:
    return [folder / image for image in Tree(folder).images]


def _listed(list_file: Path, split: str, tree: Tree) -> list[Path]:
    names = read_lines(list_file, Problems())
    found = tree.find_images(names, split, near="")
    return [tree.root / (file or name) for name, (file, _) in zip(names, found, strict=True)]
