"""Recognising a dataset from its folder."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from detfit.config.schema import Source
from detfit.data.formats import coco, voc, yolo
from detfit.data.formats.draft import Draft
from detfit.data.formats.tree import Tree
from detfit.data.problems import Problems
from detfit.errors import UserError
from detfit.messages import listing

SPLITS = ("train", "val", "test")
_RECOGNISERS = {"coco": coco.recognise, "yolo": yolo.recognise, "voc": voc.recognise}
_FORMAT_BY_SUFFIX = {".json": "coco", ".yaml": "yolo", ".yml": "yolo", ".names": "yolo"}


@dataclass(frozen=True)
class SplitFiles:
    format: str
    annotations: Path
    images: Path | None = None

    def read(self, split: str, tree: Tree, problems: Problems) -> Draft:
        if self.format == "coco":
            return coco.read(self.annotations, problems)
        if self.format == "yolo":
            return yolo.read(self.annotations, split, tree, problems, self.images)
        return voc.read(self.annotations, split, tree, problems)


def find_layout(source: Source, tree: Tree, problems: Problems) -> dict[str, SplitFiles]:
    """Each split's files. Naming `train.annotations` turns recognition off; other explicit paths amend its result."""
    layout = {} if source.train.annotations else _recognise(source, tree, problems)
    for split in SPLITS:
        paths = getattr(source, split)
        annotations = _existing(tree.root, paths.annotations, split, "annotations")
        images = _existing(tree.root, paths.images, split, "images")
        if annotations:
            by_name = "yolo" if annotations.name == "classes.txt" else _FORMAT_BY_SUFFIX.get(annotations.suffix.lower())
            layout[split] = SplitFiles(source.format or by_name or "voc", annotations, images)
        elif images and split in layout:
            layout[split] = SplitFiles(layout[split].format, layout[split].annotations, images)
        elif images:
            raise UserError(f"data.{split}.images is set, but that split has no labels. Set data.{split}.annotations.")
    if not layout:
        unread = listing(tree.with_suffix(".json", ".yaml", ".yml", ".xml"), 5)
        raise UserError(
            f"No {source.format or 'COCO, YOLO or Pascal VOC'} annotations were found under {tree.root}. Set data.root "
            "to the folder that holds both images and annotations, or name the file with data.train.annotations."
            + (f" These are empty or do not begin as such annotations do: {unread}." if unread else "")
        )
    return {split: layout[split] for split in SPLITS if split in layout}


def _recognise(source: Source, tree: Tree, problems: Problems) -> dict[str, SplitFiles]:
    readings: list[dict[str, SplitFiles]] = []
    for name, recognise in _RECOGNISERS.items():
        for reading in recognise(tree, problems) if source.format in (None, name) else ():
            open_splits = [split for split in reading if not getattr(source, split).annotations]
            files = {split: SplitFiles(name, reading[split]) for split in open_splits}
            if files not in readings:
                readings.append(files)
    if len(readings) > 1:
        options = "\n".join(f"  {_as_settings(reading, tree.root)}" for reading in readings[:10])
        raise UserError(f"{tree.root} can be read in more than one way. Choose by adding one of these:\n{options}")
    return readings[0] if readings else {}


def _as_settings(reading: dict[str, SplitFiles], root: Path) -> str:
    settings = {f"data.format={files.format}": None for files in reading.values()}
    for split, files in reading.items():
        settings[f"data.{split}.annotations={os.path.relpath(files.annotations, root)}"] = None
    return shlex.join(settings)


def _existing(root: Path, written: str | None, split: str, key: str) -> Path | None:
    if written is None:
        return None
    for path in (root / Path(written).expanduser(), Path(written).absolute()):
        if path.exists():
            return path
    raise UserError(f"data.{split}.{key} is {written}, which does not exist. Give a path inside {root}, or a full one.")
