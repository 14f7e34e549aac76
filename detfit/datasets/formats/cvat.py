"""CVAT for images: one XML file for a job, a task or a project."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from detfit.datasets.formats import split_files
from detfit.datasets.formats.documents import number_in, read_xml
from detfit.datasets.formats.names import without_credentials
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.shapes import Bitmap, Labelled, Shape, box_around, collect, ellipse, rotated_box
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.images.decoding import MAX_PIXELS


def subsets(path: Path) -> list[str]:
    """A project's export names the subset of each image."""
    return [image.get("subset", "") for image in read_xml(path, Problems()).findall("image")]


def read(path: Path, split: str, tree: Tree, problems: Problems) -> RawSplit:
    root = read_xml(path, problems)
    if root.find("track") is not None:
        raise UserError(f"{path} is in the format CVAT for video. Export the task as CVAT for images, with its images.")
    images = root.findall("image")
    split_of = split_files.of_subsets(image.get("subset", "") for image in images)
    own = [image for image in images if split_of.get(image.get("subset", ""), split) == split]
    return collect(path, (_image(image, path) for image in own), problems)


def _image(image: Element, path: Path) -> Labelled:
    name = without_credentials(image.get("name", ""))
    height, width = (number_in(image.get(side), f"{path}, {name}: {side}") for side in ("height", "width"))
    shapes = []
    for number, element in enumerate(image, 1):
        try:
            shapes.append(_shape(element, f"shape {number}"))
        except (KeyError, ValueError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}, {name}, shape {number}: {cause}. Correct or remove that shape.") from None
    return Labelled(name, shapes, height, width, subfolder=image.get("subset", ""), maybe_unopened=not shapes)


def _shape(element: Element, record: str) -> Shape:
    def numbers(*keys: str) -> list[float]:
        return [float(number) for key in keys for number in re.findall(r"[^,;\s]+", element.attrib[key])]

    group, degrees = element.get("group_id", "0"), float(element.get("rotation") or 0)
    shape = Shape(record, element.get("label", ""), kind=element.tag, group=None if group in ("", "0") else group)
    shape = shape._replace(layer=int(float(element.get("z_order") or 0)))
    if element.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return shape._replace(box=rotated_box(box_around((x1, x2), (y1, y2)), degrees), rotated=bool(degrees))
    if element.tag == "polygon":
        return shape._replace(polygon=numbers("points"))
    if element.tag == "ellipse":
        cx, cy, rx, ry = numbers("cx", "cy", "rx", "ry")
        return shape._replace(polygon=ellipse((cx, cy), (rx, ry), degrees))
    if element.tag == "mask":  # runs along the rows of its box, background first
        left, top, width, height, *runs = map(int, numbers("left", "top", "width", "height", "rle"))
        if not sum(map(abs, runs)) == width * height <= MAX_PIXELS:
            raise ValueError(f"its rle does not cover {width}x{height} pixels")
        pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        return shape._replace(bitmap=Bitmap(left, top, pixels))
    return shape
