"""COCO JSON: the 2017 layout, a folder for each split, or one file beside the images."""

import re
from pathlib import Path
from typing import Any

import msgspec

from detfit.data.formats.documents import read_head, read_json
from detfit.data.formats.draft import (
    NO_BOX,
    Draft,
    DraftCategory,
    DraftImage,
    DraftObject,
    DraftRle,
    class_name,
    id_order,
    packed,
    same_id,
)
from detfit.data.formats.tree import Tree, split_named_in
from detfit.data.index import UserId
from detfit.data.problems import Problems
from detfit.errors import UserError

_OTHER_TASKS = re.compile(r"(^|/)(captions|person_keypoints|image_info|stuff|panoptic)_[^/]*$")

WrittenId = int | float | str


class Rle(msgspec.Struct, gc=False):
    counts: str | list[int]
    size: list[float] | None = None


Segmentation = list[list[float] | float] | Rle | None


class _Image(msgspec.Struct, gc=False):
    id: WrittenId
    file_name: str = ""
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

    def __post_init__(self) -> None:
        """Packs the polygons in place. Doing so record by record spares most of the memory, and much of the time."""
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


def recognise(tree: Tree, problems: Problems) -> list[dict[str, Path]]:
    """Every plausible assignment of the tree's COCO files to splits."""
    by_split: dict[str | None, list[Path]] = {}
    for file in tree.with_suffix(".json"):
        if not _OTHER_TASKS.search(file) and _is_coco(tree.root / file):
            by_split.setdefault(split_named_in(file), []).append(tree.root / file)
    unnamed = by_split.pop(None, [])
    if "train" in by_split:
        problems.add_many("unused_file", len(unnamed), map(str, unnamed))
    elif unnamed:
        by_split["train"] = unnamed
    most = max(map(len, by_split.values()), default=0)
    return [{str(split): files[min(i, len(files) - 1)] for split, files in by_split.items()} for i in range(most)]


def read(path: Path, problems: Problems) -> Draft:
    file = read_json(path, _File, problems)
    draft = Draft(path)
    image_positions = _add_images(draft, file.images, problems)
    category_positions = _add_categories(draft, file, problems)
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
        box, crowd = annotation.bbox or NO_BOX, bool(annotation.iscrowd)
        draft.objects.append(DraftObject(record, image, category, box, polygons, rle, annotation.area, crowd))
    return draft


def unpack(segmentation: Segmentation) -> tuple[list[list[float]], DraftRle | None]:
    """The polygons or the RLE of a segmentation. Some tools write a single polygon without its outer list."""
    if isinstance(segmentation, Rle):
        return [], DraftRle(segmentation.counts, segmentation.size)
    parts = [part for part in segmentation or () if isinstance(part, list)]
    if segmentation and len(parts) < len(segmentation):
        parts.append([number for number in segmentation if isinstance(number, float)])
    return [part for part in parts if part], None


def _is_coco(path: Path) -> bool:
    head = read_head(path).lstrip()
    return head.startswith("{") and re.search(r'"(images|annotations|categories)"\s*:\s*\[', head) is not None


def _user_id(written: WrittenId) -> UserId:
    return same_id(written) if isinstance(written, float) else written


def _add_images(draft: Draft, images: list[_Image], problems: Problems) -> dict[UserId, int]:
    positions: dict[UserId, int] = {}
    for image in images:
        position = positions.setdefault(same_id(image.id), len(draft.images))
        if position == len(draft.images):
            draft.images.append(DraftImage(_user_id(image.id), image.file_name, image.height, image.width))
        elif draft.images[position].file == image.file_name:
            problems.add("repeated_image", image.file_name)
        else:
            raise UserError(
                f"{draft.origin}: {draft.images[position].file} and {image.file_name} both have the image id "
                f"{image.id!r}, so their annotations cannot be told apart. Give each image its own id."
            )
    return positions


def _add_categories(draft: Draft, file: _File, problems: Problems) -> dict[UserId, int]:
    positions: dict[UserId, int] = {}
    for category in sorted(file.categories, key=lambda category: id_order(_user_id(category.id))):
        name = class_name(category.id if category.name in (None, "") else category.name)
        if _is_unused_parent(category, file):
            problems.add("parent_category", f"{name} in {draft.origin.parent.name}/{draft.origin.name}")
            continue
        position = positions.setdefault(same_id(category.id), len(draft.categories))
        if position == len(draft.categories):
            draft.categories.append(DraftCategory(_user_id(category.id), name))
        elif draft.categories[position].name != name:
            raise UserError(
                f"{draft.origin}: the categories {draft.categories[position].name!r} and {name!r} both have the id "
                f"{category.id!r}. Give each category its own id."
            )
    return positions


def _is_unused_parent(category: _Category, file: _File) -> bool:
    """Roboflow lists the project itself as category 0, and makes it the supercategory of the real ones."""
    if same_id(category.id) != 0:
        return False
    is_parent = any(other is not category and other.supercategory == category.name for other in file.categories)
    return is_parent and all(same_id(annotation.category_id) != 0 for annotation in file.annotations)
