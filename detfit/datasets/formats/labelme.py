"""LabelMe: a JSON file for each image."""

import base64
import hashlib
import io
import math
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from detfit.datasets.formats import split_files
from detfit.datasets.formats.documents import read_json
from detfit.datasets.formats.names import image_stem, path_parts, stem_of, without_credentials
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.shapes import Bitmap, Labelled, Shape, box_around, collect, ellipse, shape_kind
from detfit.datasets.formats.signatures import format_of
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.storage import atomic_write, cache_folder, make_folder


class _Shape(msgspec.Struct):
    points: list[tuple[float, float]]
    label: str | int | None = None
    shape_type: str | None = None  # the first versions had only polygons
    group_id: int | str | None = None
    mask: str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: str | None = None
    image_height: float | None = None
    image_width: float | None = None


def read(path: Path, split: str, tree: Tree, problems: Problems) -> RawSplit:
    candidates = split_files.in_folder(path, split, ".json")
    # A file with an image's name is read whatever it holds, so that a damaged one is named.
    files = [f for f in candidates if image_stem(f.name) in tree.images_by_stem or format_of(f) == "labelme"]
    pairs = zip(files, split_files.subfolders(files), strict=True)
    return collect(path, (_image(file, subfolder, tree, problems) for file, subfolder in pairs), problems)


def _image(file: Path, subfolder: str, tree: Tree, problems: Problems) -> Labelled:
    content = read_json(file, _File, problems)
    name, path = tree.described_image(file, "".join(path_parts(without_credentials(content.image_path or ""))[-1:]))
    try:
        shapes = [_shape(shape, f"shape {number}") for number, shape in enumerate(content.shapes, 1)]
        if content.image_data and path is None and stem_of(name) not in tree.images_by_stem:
            path = _saved(base64.b64decode(content.image_data), name)
    except (ValueError, OSError, OverflowError) as error:
        raise UserError(f"{file} holds a damaged mask or image: {error}. Save it again in LabelMe.") from None
    return Labelled(name, shapes, content.image_height, content.image_width, path, subfolder, tree.relative(file))


def _shape(drawn: _Shape, record: str) -> Shape:
    kind, points = shape_kind(drawn.shape_type or "polygon"), drawn.points
    shape = Shape(record, "" if drawn.label is None else str(drawn.label), kind=kind, group=drawn.group_id)
    if kind == "polygon":
        return shape._replace(polygon=[number for point in points for number in point])
    if kind in ("rectangle", "oriented_rectangle", "rotation") and points:
        return shape._replace(box=box_around(*zip(*points, strict=True)), rotated=kind != "rectangle")
    if kind == "circle" and len(points) == 2:  # the centre, and a point on the rim
        return shape._replace(polygon=ellipse(points[0], (math.dist(*points), math.dist(*points))))
    if kind == "mask" and drawn.mask and points:
        with Image.open(io.BytesIO(base64.b64decode(drawn.mask)), formats=["PNG"]) as image:
            pixels = np.asarray(image.convert("L")) > 0
        return shape._replace(bitmap=Bitmap(int(points[0][0]), int(points[0][1]), pixels))
    return shape


def _saved(image: bytes, name: str) -> Path:
    """An image that exists only inside its JSON file is written to the cache, where the loaders can open it."""
    path = cache_folder().absolute() / "images" / hashlib.sha256(image).hexdigest()[:32] / name
    if not path.exists():
        make_folder(path.parent, "DETFIT_CACHE")
        with atomic_write(path) as file:
            file.write(image)
    return path
