"""Recognising a dataset from its folder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from detfit.config.data import Source
from detfit.datasets.formats import (
    box_table,
    coco,
    cvat,
    instance_masks,
    label_studio,
    labelme,
    layout_errors,
    split_files,
    via,
    voc,
    yolo,
)
from detfit.datasets.formats.names import SPLITS, split_named_in
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.search import ImageSearch
from detfit.datasets.formats.signatures import OTHER_COCO_TASK, format_of, survey
from detfit.datasets.formats.split_files import Reading
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_READERS: dict[str, Callable[[Path, str, Tree, Problems], RawSplit]] = {
    "coco": lambda path, split, tree, problems: coco.read(path, problems),
    "yolo": yolo.read,
    "voc": voc.read,
    "labelme": labelme.read,
    "via": via.read,
    "cvat": cvat.read,
    "label_studio": label_studio.read,
    "masks": instance_masks.read,
    "csv": box_table.read,
}
# A dataset often keeps what it was converted from, or a table or masks made from it. The first rank found is read.
_RANKS = (("coco", "yolo", "voc"), ("labelme", "via", "cvat", "label_studio"), ("csv",), ("masks",))
_SUBSETS = {"cvat": cvat.subsets, "csv": box_table.subsets}  # formats in which one file can hold several splits
_KEYPOINTS = f"{OTHER_COCO_TASK} person_keypoints"
_FORMAT_BY_SUFFIX = {".json": "coco", ".csv": "csv", ".tsv": "csv"}


@dataclass(frozen=True)
class SplitFiles:
    format: str
    annotations: Path
    images: Path | None = None

    def read(self, split: str, tree: Tree, problems: Problems, class_field: str | None = None) -> RawSplit:
        if self.format in ("via", "csv"):  # their users name the fields
            reader = via if self.format == "via" else box_table
            return reader.read(self.annotations, split, tree, problems, class_field)
        if self.format == "yolo":  # its labels are found from the images
            return yolo.read(self.annotations, split, tree, problems, self.images)
        return _READERS[self.format](self.annotations, split, tree, problems)


def find_layout(source: Source, tree: Tree, problems: Problems) -> dict[str, SplitFiles]:
    """Each split's files. Naming `train.annotations` turns recognition off; other explicit paths amend its result."""
    layout = {} if source.train.annotations else _recognise(source, tree, problems)
    for split in SPLITS:
        paths = getattr(source, split)
        annotations = split_files.given_path(tree.root, paths.annotations, split, "annotations")
        images = split_files.given_path(tree.root, paths.images, split, "images")
        if annotations:
            layout[split] = SplitFiles(source.format or _format_at(annotations), annotations, images)
        elif images and split in layout:
            layout[split] = replace(layout[split], images=images)
        elif images:
            raise UserError(f"data.{split}.images is set, but that split has no labels. Set data.{split}.annotations.")
    return {split: layout[split] for split in SPLITS if split in layout}


def _recognise(source: Source, tree: Tree, problems: Problems) -> dict[str, SplitFiles]:
    files = survey(tree)
    files |= {"yolo": yolo.find_class_lists(tree, problems), "masks": instance_masks.find_masks(tree)}
    if not any(files.get(name) for name in _READERS) or (source.format == "coco" and "coco" not in files):
        files["coco"] = files.pop(_KEYPOINTS, [])  # it has the boxes too
    unread = {file: name for name, own in files.items() if name not in _READERS for file in own}
    present = [name for name in _READERS if files.get(name)]
    if len(present) > 1 and "yolo" in present and not yolo.has_labels(tree):  # other tools keep a class list too
        present.remove("yolo")
    chosen = next(filter(None, ([name for name in rank if name in present] for rank in _RANKS)), [])
    named = {split for split in SPLITS if getattr(source, split).annotations}
    readings: list[tuple[str, Reading]] = []
    for name in [source.format] if source.format else chosen:
        for reading in _readings(name, files.get(name, []), tree, problems):
            if (pair := (name, {split: reading[split] for split in reading if split not in named})) not in readings:
                readings.append(pair)
    if len(readings) > 1:
        raise layout_errors.ambiguous(readings, _are_parts(readings, tree), tree)
    if not readings:
        if named:
            return {}
        raise layout_errors.nothing_found(source.format, unread, present, tree)
    name, reading = readings[0]
    suspects = [file for file in unread if unread[file] or layout_errors.looks_like_annotations(file, tree)]
    suspects = [file for file in suspects if not str(unread[file]).startswith(OTHER_COCO_TASK)]
    problems.add_many(
        "unread_file", len(suspects), (layout_errors.cause(file, unread[file], tree) for file in suspects)
    )
    for other in present if not source.format else ():
        problems.add_many("other_format", int(other != name), [f"data.format={other} for {files[other][0]}"])
    return {split: SplitFiles(name, path) for split, path in reading.items()}


def _readings(name: str, files: list[str], tree: Tree, problems: Problems) -> list[Reading]:
    if name in ("yolo", "voc"):
        return (yolo if name == "yolo" else voc).recognise(files, tree, problems)
    if name in ("labelme", "masks"):
        return split_files.by_folder(files, tree)
    if name in _SUBSETS and len(files) == 1:
        path = tree.root / files[0]
        declared = {split_named_in(subset) or "train" for subset in _SUBSETS[name](path)}
        if declared - {"train"}:
            return [{split: path for split in SPLITS if split in declared}]
    return split_files.by_file(files, tree, problems)


def _are_parts(readings: list[tuple[str, Reading]], tree: Tree) -> bool:
    """Whether no two readings train on the same image."""
    seen: set[str] = set()
    for name, reading in readings:
        try:
            raw_split = SplitFiles(name, reading["train"]).read("train", tree, Problems())
        except (KeyError, UserError):
            return False
        found = ImageSearch(tree, "train", tree.place_of(raw_split.origin)).find(
            [image.file for image in raw_split.images]
        )
        own = {file for file, _ in found if file}
        if not own or own & seen:
            return False
        seen |= own
    return True


def _format_at(path: Path) -> str:
    """Of a file or folder that the user named. A damaged file gets the likeliest reader, which names the damage."""
    if path.is_dir():
        tree = Tree(path)
        found = survey(tree)
        by_images = "masks" if tree.with_suffix(".png") and not tree.with_suffix(".xml") else "voc"
        return next((name for name in ("voc", "labelme") if name in found), by_images)
    if yolo.is_class_list(path.name):
        return "yolo"
    name = format_of(path)
    if name and name not in _READERS:
        raise UserError(f"{layout_errors.cause(path.name, name, Tree(path.parent))}.")
    return name or _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "voc")
