"""COCO JSON: the 2017 layout, a folder for each split, or one file beside the images."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from detfit.datasets.formats.documents import read_json
from detfit.datasets.formats.names import without_credentials
from detfit.datasets.formats.raw import (
    NO_BOX,
    RawCategory,
    RawImage,
    RawObject,
    RawRle,
    RawSplit,
    class_name,
    id_order,
    packed,
    same_id,
)
from detfit.datasets.formats.shapes import rotated_box
from detfit.datasets.index import UserId
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_CORNER_MODE = re.compile(r"0|2|.*XYXY.*", re.IGNORECASE)  # Detectron2's BoxMode, by number or by name
_FEW_ORPHANS = 0.1

WrittenId = int | float | str


class Rle(msgspec.Struct, gc=False):
    counts: str | list[int]
    size: list[float] | None = None


Segmentation = list[list[float] | float] | Rle | None


class _Image(msgspec.Struct, gc=False):
    id: WrittenId
    file_name: str = ""
    coco_url: Any = None  # LVIS has only this
    height: float | None = None
    width: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: WrittenId
    category_id: WrittenId
    id: WrittenId | None = None
    bbox: list[float] | None = None
    segmentation: Segmentation = None
    area: float | None = None
    iscrowd: bool | float | None = None
    bbox_mode: int | str | None = None
    attributes: Any = None  # once parsed, only the rotation in degrees: None unless CVAT wrote them

    def __post_init__(self) -> None:
        """Packs the polygons in place. Doing so record by record spares most of the memory, and much of the time."""
        if self.attributes is not None:
            given = self.attributes if isinstance(self.attributes, dict) else {}
            rotation = given.get("rotation", 0 if "occluded" in given else None)
            self.attributes = rotation % 360 if isinstance(rotation, int | float) else None
        written: Any = self.segmentation
        if isinstance(written, list):
            is_plain = len(written) == 1 and written[0] and isinstance(written[0], list)
            parts = written if is_plain else unpack(written)[0]
            written[:] = map(packed, parts)


class _Category(msgspec.Struct):
    id: WrittenId
    name: str | int | None = None
    supercategory: str | int | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read(path: Path, problems: Problems) -> RawSplit:
    file = read_json(path, _File, problems)
    raw_split = RawSplit(path, sides_as_written=True, has_ids=True)
    image_positions = _add_images(raw_split, file.images, problems)
    category_positions = _add_categories(raw_split, file, problems)
    for number, annotation in enumerate(file.annotations):
        record = f"annotations[{number}]" if annotation.id is None else f"annotation {annotation.id}"
        image = image_positions.get(same_id(annotation.image_id))
        category = category_positions.get(same_id(annotation.category_id))
        if image is None:
            problems.add("orphan_annotation", f"{path.name}, {record}: image_id {annotation.image_id!r}")
            continue
        if category is None:
            raise UserError(
                f"{path}, {record}: category_id {annotation.category_id!r} is not among the file's categories. "
                "Add that category or remove the annotation."
            )
        if annotation.bbox and len(annotation.bbox) != 4:
            raise UserError(f"{path}, {record}: bbox has {len(annotation.bbox)} numbers. Write [x, y, width, height].")
        stored: Any = annotation.segmentation
        polygons, rle = (stored, None) if isinstance(stored, list) else ([], unpack(stored)[1])
        box: Sequence[float] = annotation.bbox or NO_BOX
        crowd = bool(annotation.iscrowd)
        if annotation.attributes or annotation.bbox_mode is not None:
            box = _box(annotation, f"{raw_split.images[image].file}, {record}", problems)
        raw_split.objects.append(RawObject(record, image, category, box, polygons, rle, annotation.area, crowd))
    raw_split.from_cvat = any(annotation.attributes is not None for annotation in file.annotations)
    if len(raw_split.objects) < (1 - _FEW_ORPHANS) * len(file.annotations):  # they may be meant for the empty images
        raw_split.maybe_unopened = raw_split.empty_images()
    return raw_split


def unpack(segmentation: Segmentation) -> tuple[list[list[float]], RawRle | None]:
    """The polygons or the RLE of a segmentation. Some tools write a single polygon without its outer list."""
    if isinstance(segmentation, Rle):
        return [], RawRle(segmentation.counts, segmentation.size)
    parts = [part for part in segmentation or () if isinstance(part, list)]
    if segmentation and len(parts) < len(segmentation):
        parts.append([number for number in segmentation if isinstance(number, float)])
    return [part for part in parts if part], None


def _box(annotation: _Annotation, where: str, problems: Problems) -> Sequence[float]:
    """With the two keys that other tools add: Detectron2's `bbox_mode` and CVAT's `rotation`."""
    box: Sequence[float] = annotation.bbox or NO_BOX
    if annotation.bbox_mode is not None and _CORNER_MODE.fullmatch(str(annotation.bbox_mode)):
        problems.add("corner_box", where)
        box = box[0], box[1], box[2] - box[0], box[3] - box[1]
    if annotation.attributes and not annotation.segmentation:
        problems.add("rotated_box", where)
        box, annotation.area = rotated_box(box, annotation.attributes), None
    return box


def _user_id(written: WrittenId) -> UserId:
    return same_id(written) if isinstance(written, float) else written


def _add_images(raw_split: RawSplit, images: list[_Image], problems: Problems) -> dict[UserId, int]:
    positions: dict[UserId, int] = {}
    for image in images:
        if not image.file_name and isinstance(image.coco_url, str):
            image.file_name = image.coco_url
        image.file_name = without_credentials(image.file_name)
        position = positions.setdefault(same_id(image.id), len(raw_split.images))
        if position == len(raw_split.images):
            raw_split.images.append(RawImage(_user_id(image.id), image.file_name, image.height, image.width))
        elif raw_split.images[position].file == image.file_name:
            problems.add("repeated_image", image.file_name)
        else:
            raise UserError(
                f"{raw_split.origin}: {raw_split.images[position].file} and {image.file_name} both have the image id "
                f"{image.id!r}, so their annotations cannot be told apart. Give each image its own id."
            )
    return positions


def _add_categories(raw_split: RawSplit, file: _File, problems: Problems) -> dict[UserId, int]:
    positions: dict[UserId, int] = {}
    for category in sorted(file.categories, key=lambda category: id_order(_user_id(category.id))):
        name = class_name(category.id if category.name in (None, "") else category.name)
        if _is_unused_parent(category, file):
            problems.add("parent_category", f"{name} in {raw_split.origin.parent.name}/{raw_split.origin.name}")
            continue
        position = positions.setdefault(same_id(category.id), len(raw_split.categories))
        if position == len(raw_split.categories):
            raw_split.categories.append(RawCategory(_user_id(category.id), name))
        elif raw_split.categories[position].name != name:
            raise UserError(
                f"{raw_split.origin}: the categories {raw_split.categories[position].name!r} and {name!r} "
                f"both have the id {category.id!r}. Give each category its own id."
            )
    return positions


def _is_unused_parent(category: _Category, file: _File) -> bool:
    """Roboflow lists the project itself as category 0, and makes it the supercategory of the real ones."""
    if same_id(category.id) != 0:
        return False
    is_parent = any(other is not category and other.supercategory == category.name for other in file.categories)
    return is_parent and all(same_id(annotation.category_id) != 0 for annotation in file.annotations)
