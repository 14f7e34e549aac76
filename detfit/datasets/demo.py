"""The demo set: overlapping shapes, drawn from a seed and written as an ordinary COCO dataset."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from detfit.storage import cache_folder

_CATEGORIES = {2: "disc", 5: "square", 9: "triangle"}
_CORNERS = {"disc": 32, "square": 4, "triangle": 3}
_TINTS = {"disc": (160, 50, 50), "square": (50, 160, 50), "triangle": (50, 50, 160)}
_SIZES = ((128, 160), (160, 128), (160, 160))
_EMPTY_EVERY = 8


def demo_root() -> Path:
    """The demo set's folder in the user's cache, written on first use."""
    root = cache_folder() / "demo-1"
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=root.parent))
        write_shapes(partial, train=56, val=24)
        try:
            partial.rename(root)
        except OSError:  # another process was first
            shutil.rmtree(partial)
    return root


def write_shapes(root: Path, train: int, val: int, seed: int = 0, most_objects: int = 4) -> None:
    """Write `train/`, `val/` and `annotations/`. Ids have gaps, and every eighth image is empty."""
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for number, (split, image_count) in enumerate({"train": train, "val": val}.items()):
        (root / split).mkdir()
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for position in range(image_count):
            random = np.random.default_rng([seed, number, position])
            empty = position % _EMPTY_EVERY == _EMPTY_EVERY - 1
            picture, objects = _draw(random, 0 if empty else int(random.integers(1, most_objects + 1)))
            image_id, file = 10 + 3 * position, f"{split}_{position:04}.png"
            picture.save(root / split / file)
            images.append({"id": image_id, "file_name": file, "width": picture.width, "height": picture.height})
            annotations += [
                item | {"image_id": image_id, "id": i} for i, item in enumerate(objects, len(annotations) + 1)
            ]
        categories = [{"id": category_id, "name": name} for category_id, name in _CATEGORIES.items()]
        content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))


def _draw(random: np.random.Generator, object_count: int) -> tuple[Image.Image, list[dict[str, Any]]]:
    height, width = _SIZES[random.integers(len(_SIZES))]
    owners = Image.new("L", (width, height))
    category_ids = random.choice(list(_CATEGORIES), object_count).tolist()
    for number, category_id in enumerate(category_ids, 1):
        radius = random.uniform(18, 38)
        centre = (random.uniform(radius, width - radius), random.uniform(radius, height - radius), radius)
        corners = _CORNERS[_CATEGORIES[category_id]]
        ImageDraw.Draw(owners).regular_polygon(centre, corners, rotation=random.uniform(-20, 20), fill=number)
    owner = np.asarray(owners)
    tints = np.array([(0, 0, 0), *(_TINTS[_CATEGORIES[category_id]] for category_id in category_ids)])
    colours = tints + random.uniform(10, 90, tints.shape)
    pixels = colours[owner] + random.normal(0, 6, (height, width, 3))

    objects = []
    for number, category_id in enumerate(category_ids, 1):
        rle = coco_mask.encode(np.asfortranarray(owner == number, np.uint8))
        if area := int(coco_mask.area(rle)):
            segmentation = {"size": [height, width], "counts": rle["counts"].decode()}
            box = coco_mask.toBbox(rle).tolist()
            objects.append(
                {"category_id": category_id, "bbox": box, "area": area, "iscrowd": 0, "segmentation": segmentation}
            )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), objects
