"""COCO JSON, which holds all that detfit knows of an object."""

import json
import shutil
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.coco_json import JsonList
from detfit.datasets.masks import polygon_rle
from detfit.datasets.problems import Problems
from detfit.datasets.writers.outlines import as_ring, trace
from detfit.datasets.writers.records import Categories, LabelledImage, Splits
from detfit.structures.rle import Rle, rle_edges
from detfit.structures.rows import Row

IMAGES = "images/{split}"

_NEW_IDS = "category ids were replaced, because COCO's are numbers from 1, and CVAT takes 0 for no class"
_RLE = "masks are too intricate for polygons and stay RLE, which Label Studio does not import"
_MOST_RINGS = 256  # joining holes takes quadratic time


def write(root: Path, splits: Splits, categories: Categories, changes: Problems) -> None:
    ids = categories.ids
    if not all(isinstance(category_id, int) and category_id > 0 for category_id in ids):
        changes.add_many(_NEW_IDS, len(ids), map(str, ids))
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
                        annotations.add(_annotation(row, image, changes) | own_ids)
            file.write(b', "annotations": ')
            waiting.seek(0)
            shutil.copyfileobj(waiting, file)
            file.write(b"}\n")


def _annotation(row: Row, image: LabelledImage, changes: Problems) -> Row:
    """With the fields that a detection lacks, and that other tools insist on."""
    mask, area = row.get("segmentation") or [], row.get("area")
    if area is None and mask:
        area = float(coco_mask.area(mask if isinstance(mask, dict) else polygon_rle(mask, image.size)))
    elif area is None:
        area = round(row["bbox"][2] * row["bbox"][3], 3)
    if isinstance(mask, dict):
        mask = _as_polygons(mask) or mask
        changes.add_many(_RLE, int(isinstance(mask, dict)), [image.file])
    return row | {"segmentation": mask, "area": area, "iscrowd": row.get("iscrowd", 0)}


def _as_polygons(rle: Rle) -> list[list[float]] | None:
    """If they give the very same pixels. Label Studio's importer fails on a file with any RLE."""
    parts = trace(rle)
    if not 0 < sum(1 + len(part.interiors) for part in parts) <= _MOST_RINGS:
        return None
    polygons = [as_ring(part).ravel().tolist() for part in parts]
    redrawn, original = rle_edges([polygon_rle(polygons, tuple(rle["size"])), rle])
    return polygons if np.array_equal(redrawn, original) else None
