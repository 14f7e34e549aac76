"""Pascal VOC: an XML file for each image, split by ImageSets/Main or by folder."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from xml.etree.ElementTree import Element

from detfit.datasets.formats import split_files
from detfit.datasets.formats.documents import number_in, read_lines, read_xml
from detfit.datasets.formats.names import (
    folded,
    image_stem,
    path_parts,
    shared_folders,
    split_named_in,
    stem_of,
    without_credentials,
)
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.shapes import Labelled, Shape, box_around, collect, rotated_box
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_OTHER_SHAPES = ("point", "points", "keypoints", "line", "polyline", "cubic_bezier")


def recognise(files: Sequence[str], tree: Tree, problems: Problems) -> list[split_files.Reading]:
    """Each split's annotations are a list from ImageSets/Main, or a folder of XML files."""
    lists: dict[Path, split_files.Reading] = {}
    for file in tree.with_suffix(".txt") if files else ():
        # The lists of one class, such as cat_train.txt, have two words.
        match = re.search(r"(?:^|/)imagesets/(?:main/)?([a-z]+)\.txt$", file.lower())
        if match and (split := "trainval" if match[1] == "trainval" else split_named_in(match[1])):
            lists.setdefault((tree.root / file).parent, {}).setdefault(split, tree.root / file)
    for reading in lists.values():
        if (both := reading.pop("trainval", None)) and not {"train", "val"} <= reading.keys():
            reading.pop("val", None)
            reading["train"] = both
    # Lists without one for training only set some images apart.
    readings = list(lists.values())
    if problems.repairs("split_by_folder"):
        readings = split_files.joined(readings, tree, problems)
    whole = [reading for reading in readings if "train" in reading or len(reading) > 1]
    return whole or split_files.by_folder(files, tree)


def read(path: Path, split: str, tree: Tree, problems: Problems) -> RawSplit:
    """Corners are taken as written, with width = xmax - xmin, as labelling tools mean them."""
    is_list = not path.is_dir() and path.suffix.lower() != ".xml"
    files = _listed(path, tree, problems) if is_list else split_files.in_folder(path, split, ".xml")
    pairs = zip(files, split_files.subfolders(files), strict=True)
    raw_split = collect(path, (_image(file, subfolder, tree, problems) for file, subfolder in pairs), problems)
    return replace(raw_split, minimal=False, from_cvat=bool(tree.with_suffix("labelmap.txt")))


def _listed(list_file: Path, tree: Tree, problems: Problems) -> list[Path]:
    by_stem: dict[str, list[str]] = {}
    for file in tree.with_suffix(".xml"):
        by_stem.setdefault(image_stem(file), []).append(file)

    def nearness(file: str, name: str) -> tuple[int, int, int]:
        named = len(set(path_parts(folded(name))[:-1]).intersection(path_parts(folded(file))))
        return shared_folders(file, name), named, len(os.path.commonpath([tree.root / file, list_file]))

    files = []
    for name in map(without_credentials, read_lines(list_file, problems)):
        if candidates := by_stem.get(stem_of("/".join(path_parts(name)))):
            files.append(tree.root / max(candidates, key=partial(nearness, name=name)))
        else:
            problems.add("missing_image", f"{name} (listed in {list_file.name}, but it has no XML file)")
    return list(dict.fromkeys(files))


def _image(file: Path, subfolder: str, tree: Tree, problems: Problems) -> Labelled:
    root = read_xml(file, problems)
    name, path = tree.described_image(file, without_credentials((root.findtext("filename") or "").strip()))
    height, width = (number_in(root.findtext(f"size/{side}"), f"{file}: {side}") for side in ("height", "width"))
    shapes = [_shape(element, f"object {n}", file) for n, element in enumerate(root.findall("object"), 1)]
    return Labelled(name, shapes, height, width, path, subfolder, tree.relative(file))


def _shape(element: Element, record: str, file: Path) -> Shape:
    def numbers(*paths: str) -> list[float]:
        found = [number_in(element.findtext(path), f"{file}, {record}: {path}") for path in paths]
        return [number for number in found if number is not None]

    box, degrees = None, sum(numbers("attributes/attribute[name='rotation']/value"))  # as CVAT writes it
    if len(corners := numbers("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")) == 4:
        box = box_around(corners[::2], corners[1::2])
    elif len(turned := numbers(*(f"robndbox/{tag}" for tag in ("cx", "cy", "w", "h", "angle")))) == 5:  # roLabelImg
        x, y, width, height, radians = turned
        box, degrees = (x - width / 2, y - height / 2, width, height), math.degrees(radians)
    name, polygon = (element.findtext("name") or "").strip(), _polygon(element, f"{file}, {record}: polygon")
    if not (box or polygon) and (kind := next((tag.tag for tag in element if tag.tag in _OTHER_SHAPES), None)):
        return Shape(record, name, kind=kind)
    if not name or not (box or polygon):
        raise UserError(f"{file}, {record}: it needs a <name> and a <bndbox> with four corners. Complete or remove it.")
    return Shape(record, name, box and rotated_box(box, degrees), polygon or None, rotated=bool(box and degrees))


def _polygon(element: Element, where: str) -> list[float]:
    """Roboflow writes <x1>, <y1>, <x2>, and other tools a <pt> with <x> and <y> for each point."""
    tags = element.findall("polygon//*")
    xs, ys = ([number_in(tag.text, where) for tag in tags if re.fullmatch(rf"{axis}\d*", tag.tag)] for axis in "xy")
    # Of any other form nothing is left, which the repairs count.
    unknown = [math.nan] if any(text.strip() for tag in element.findall("polygon") for text in tag.itertext()) else []
    return [math.nan if number is None else number for point in zip_longest(xs, ys) for number in point] or unknown
