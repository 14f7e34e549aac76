"""COCO JSON, which holds all that detfit knows of an object."""

import json
import shutil
import tempfile
from itertools import count
from pathlib import Path

from pycocotools import mask as coco_mask

from detfit.data.coco_json import JsonList
from detfit.data.masks import polygon_rle
from detfit.data.problems import Problems
from detfit.data.writers.records import Categories, Splits
from detfit.structures import Row, Size

IMAGES = "images/{split}"


def write(root: Path, splits: Splits, categories: Categories, changes: Problems) -> None:
    ids = categories.ids
    if not all(isinstance(category_id, int) for category_id in ids):
        changes.add_many("category ids were replaced, because COCO's are numbers", len(ids), map(str, ids))
        ids = list(range(1, len(ids) + 1))
    listed = json.dumps([{"id": own, "name": name} for own, name in zip(ids, categories.names, strict=True)])
    (root / "annotations").mkdir()
    for split, images in splits.items():
        path, numbers = root / f"annotations/instances_{split}.json", count(1)
        # Images and annotations arrive together and are two lists in the file, so the second waits on disk.
        with path.open("wb") as file, tempfile.TemporaryFile(dir=root) as waiting:
            file.write(f'{{"info": {{}}, "licenses": [], "categories": {listed}, "images": '.encode())
            with JsonList(file) as entries, JsonList(waiting) as annotations:
                for image in images:
                    height, width = image.size
                    entries.add({"id": image.id, "file_name": image.file, "width": width, "height": height})
                    for row in image.rows:
                        own_ids = {"id": next(numbers), "image_id": image.id, "category_id": ids[row["category_id"]]}
                        annotations.add(_annotation(row, image.size) | own_ids)
            file.write(b', "annotations": ')
            waiting.seek(0)
            shutil.copyfileobj(waiting, file)
            file.write(b"}\n")


def _annotation(row: Row, size: Size) -> Row:
    """With the fields that a detection lacks, and that other tools insist on."""
    mask, area = row.get("segmentation") or [], row.get("area")
    if area is None:
        area = float(coco_mask.area(polygon_rle(mask, size))) if mask else round(row["bbox"][2] * row["bbox"][3], 3)
    return row | {"segmentation": mask, "area": area, "iscrowd": row.get("iscrowd", 0)}
