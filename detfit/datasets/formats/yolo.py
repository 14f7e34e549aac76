"""YOLO boxes and polygons: a text file for each image, with the classes in data.yaml or classes.txt."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detfit.datasets.formats import split_files
from detfit.datasets.formats.documents import read_head, read_lines, read_yaml
from detfit.datasets.formats.names import (
    folded,
    folder_of,
    image_stem,
    is_derived,
    is_image,
    is_split_name,
    path_parts,
    split_named_in,
    stem_of,
    without_credentials,
)
from detfit.datasets.formats.raw import RawCategory, RawImage, RawSplit, class_name, ids_from_files
from detfit.datasets.formats.search import ImageSearch
from detfit.datasets.formats.tree import Tree
from detfit.datasets.formats.yolo_labels import NAME_FILES, LabelFiles
from detfit.datasets.formats.yolo_rows import Row, read_rows, to_objects
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_YAML = (".yaml", ".yml")
_YAML_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_KEY = re.compile(r"""(?:^|[\r{,])[ \t]*["']?(\w+)["']?\s*:""", re.MULTILINE)
_MOST_CLASSES = 100_000


def is_class_list(name: str) -> bool:
    return name.lower() in NAME_FILES or name.lower().endswith((*_YAML, ".names"))


def find_class_lists(tree: Tree, problems: Problems) -> list[str]:
    """Each YAML file with `names`, or else each with `nc` and a split, as a model's has not, or else one plain list."""
    keys = {file: set(_KEY.findall(read_head(tree.root / file))) for file in tree.with_suffix(*_YAML)}
    files = [file for file in keys if "names" in keys[file]]
    if not files and problems.repairs("count_without_names"):
        files = [file for file, own in keys.items() if "nc" in own and any(key.lower() in _YAML_KEYS for key in own)]
    files = [file for file in files if not is_derived(folder_of(file))] or files  # a training run keeps a copy
    return files or _plain_lists(tree)[:1]


def has_labels(tree: Tree) -> bool:
    return any(image_stem(file) in tree.images_by_stem for file in tree.with_suffix(".txt"))


def recognise(class_lists: Sequence[str], tree: Tree, problems: Problems) -> list[split_files.Reading]:
    """One reading for each class list. Every split of a reading has that file as its annotations."""
    paths = [tree.root / file for file in class_lists]
    if paths and paths[0].suffix.lower() not in _YAML:
        lists = {file: read_lines(tree.root / file, Problems()) for file in _plain_lists(tree)}
        differing = [file for file, names in lists.items() if names != lists[class_lists[0]][: len(names)]]
        problems.add_many(
            "other_class_list", len(differing), (f"{file}, unlike {class_lists[0]}" for file in differing)
        )
    readings = []
    for path in paths:
        by_split = _images_by_split(path, tree, problems)
        if problems.repairs("val_is_train") and set(by_split.get("val", [None])) == set(by_split.get("train", ())):
            problems.add("val_is_train", tree.relative(path))
            del by_split["val"]
        readings.append(dict.fromkeys(by_split or ["train"], path))
    return split_files.joined(readings, tree, problems)


def read(path: Path, split: str, tree: Tree, problems: Problems, images_folder: Path | None = None) -> RawSplit:
    """Read the split whose classes `path` lists."""
    document = _document(path, problems)
    if "nc" in document and not document.get("names"):
        problems.add("count_without_names", path.name)
        document["names"] = _names_for_count(path, document["nc"], tree, problems)
    names = _class_names(path, document)
    raw_split = RawSplit(path, categories=[RawCategory(*pair) for pair in names.items()], normalised=True, minimal=True)
    categories = {number: position for position, number in enumerate(names)}
    by_split = {split: _images_in(images_folder)} if images_folder else _images_by_split(path, tree, problems.emptied())
    # An export of one split may be given for another, by its folder or by the user.
    images = by_split.get(split, next(iter(by_split.values())) if len(by_split) == 1 else [])
    files = [tree.relative(image) for image in images]
    raw_split.from_cvat = bool(files) and re.search(r"(^|/)obj_\w+_data/", files[0]) is not None
    labels, unlabelled = LabelFiles(tree), set()
    rows: list[Row] = []
    for position, (image_id, file, image) in enumerate(zip(ids_from_files(files), files, images, strict=True)):
        raw_split.images.append(RawImage(image_id, file, path=image))
        if label_file := labels.of_image(image):
            rows += read_rows(label_file, position, categories, problems)
        elif os.path.exists(image):  # noqa: PTH110 (a list can name anything)
            raw_split.maybe_unopened.append(position)
            unlabelled.add(stem_of(file))
    raw_split.objects = to_objects(rows, "kpt_shape" in document, problems)
    for orphan in labels.without_images():
        problems.add("missing_image", f"{tree.relative(orphan)} (labels without an image)")
    for folder, own_images in labels.misnamed.items():
        problems.add("misnamed_labels", f"{folder} for {own_images}")
    for folder, stems in labels.strays.items() if unlabelled else ():
        if folder not in labels.misnamed and stems & unlabelled and not is_derived(folder):  # as a model's output is
            problems.add("unused_labels", folder)
    return raw_split


def _plain_lists(tree: Tree) -> list[str]:
    return [file for file in tree.files if file.rpartition("/")[2].lower() in NAME_FILES] or tree.with_suffix(".names")


def _document(path: Path, problems: Problems) -> dict[str, Any]:
    if path.suffix.lower() not in _YAML:
        return {"names": read_lines(path, problems)}
    document = read_yaml(path, problems)
    return document if isinstance(document, dict) else {}


def _names_for_count(path: Path, count: object, tree: Tree, problems: Problems) -> list[str]:
    if not (isinstance(count, str) and re.fullmatch("[0-9]{1,9}", count) and 0 < int(count) <= _MOST_CLASSES):
        raise UserError(f"{path} has no names, and nc is no number from 1 to {_MOST_CLASSES:,}. Add `names: [cat]`.")
    for file in _plain_lists(tree):
        if len(names := read_lines(tree.root / file, problems)) == int(count):
            return names
    return [str(number) for number in range(int(count))]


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
    # CVAT writes the key as the subset is spelt: `Train`, `Validation`.
    declared = [(split, value) for key, value in document.items() if value and (split := _YAML_KEYS.get(key.lower()))]
    for split, entries in declared:
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise UserError(
                    f"{path}: {split} is not a path. Give a folder of images or a text file that lists them."
                )
            entry = without_credentials(entry)
            place = _locate(entry, document.get("path"), path.parent, tree.root)
            if place is None and split == "train":
                raise UserError(f"{path}: train is {entry}, which is not under {tree.root}. Correct that line.")
            if place is not None:
                images = _images_in(place) if place.is_dir() else _listed(place, split, tree, tree.place_of(path))
                by_split.setdefault(split, []).extend(images)
            elif entry not in ("null", "~"):
                problems.add("absent_split", f"{split}: {entry}")
    if not declared:
        by_split = _by_darknet_lists(tree, problems) or _by_folders(tree)
        if path.suffix.lower() in _YAML and is_split_name(tree.place_of(path)):  # one of an export for each split
            own = {split: [i for i in images if i.is_relative_to(path.parent)] for split, images in by_split.items()}
            by_split = {split: images for split, images in own.items() if images} or by_split
    # An empty training split stays, so that no other takes its place.
    return {split: list(dict.fromkeys(images)) for split, images in by_split.items() if images or split == "train"}


def _by_darknet_lists(tree: Tree, problems: Problems) -> dict[str, list[Path]]:
    """The lists of images that obj.data names, and those that are named after a split."""
    lists: dict[Path, str] = {}
    for settings in (tree.root / file for file in tree.with_suffix(".data")):
        entries = re.findall(r"(?m)^\s*(\w+)\s*=\s*(.*\S)", read_head(settings).replace("\r", "\n"))
        for key, entry in sorted(entries, key=lambda pair: split_named_in(pair[0]) != "train"):
            if not (split := split_named_in(key)):
                continue
            if (place := _locate(entry, None, settings.parent, tree.root)) and place.is_file():
                lists.setdefault(place, split)  # one list for both is only for training
            else:
                problems.add("absent_split", f"{split}: {entry}")
    for file in tree.with_suffix(".txt"):
        split = split_named_in(file.rpartition("/")[2])
        if split and image_stem(file) not in tree.images_by_stem and _lists_images(tree.root / file):
            lists.setdefault(tree.root / file, split)
    by_split: dict[str, list[Path]] = {}
    for reading in split_files.joined([{split: path} for path, split in lists.items()], tree, problems):
        for split, path in reading.items():
            by_split.setdefault(split, []).extend(_listed(path, split, tree, tree.place_of(path)))
    return by_split if "train" in by_split else {}


def _lists_images(path: Path) -> bool:
    return any(is_image(without_credentials(line.strip())) for line in read_head(path).strip().splitlines()[:1])


def _by_folders(tree: Tree) -> dict[str, list[Path]]:
    """A folder without labels holds negatives, unless it has previews, copies or loose pictures."""
    labels = LabelFiles(tree)
    labelled = {folder_of(image) for image in tree.images if labels.of_image(tree.root / image)}
    stems = {stem for folder in labelled for stem in tree.stems_by_folder[folder]}
    copies = {folder for folder, own in tree.stems_by_folder.items() if own <= stems and not split_named_in(folder)}
    others = (tree.derived_folders | copies | {""}) - labelled if labelled else set()
    by_split: dict[str, list[Path]] = {}
    for image in tree.images:
        if folder_of(image) not in others:
            by_split.setdefault(split_named_in(folder_of(image)) or "train", []).append(tree.root / image)
    return by_split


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


def _listed(list_file: Path, split: str, tree: Tree, near: str = "") -> list[Path]:
    names = [without_credentials(line) for line in read_lines(list_file, Problems())]
    found = ImageSearch(tree, split, near).find(names)
    return [tree.root / (file or name) for name, (file, _) in zip(names, found, strict=True)]
