"""Scatters a COCO dataset's photos at their own size on large canvases, to try tiles on real objects.

python tools/scatter.py DATASET OUT
"""

import json
import sys
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

CANVAS = (3200, 2400)
CELLS = (4, 3)
PHOTOS_ON_A_CANVAS = 6


def scatter(source: Path, target: Path, split: str) -> None:
    content = json.loads((source / f"annotations/instances_{split}.json").read_text())
    random, cell = np.random.default_rng(0), np.floor_divide(CANVAS, CELLS)
    images, annotations = [], []
    (target / split).mkdir(parents=True)
    for number, first in enumerate(range(0, len(content["images"]), PHOTOS_ON_A_CANVAS), 1):
        canvas = Image.new("RGB", CANVAS, "grey")
        cells = random.permutation(list(product(*map(range, CELLS))))
        for image, place in zip(content["images"][first : first + PHOTOS_ON_A_CANVAS], cells, strict=False):
            photo = Image.open(source / split / image["file_name"])
            corner = place * cell + random.integers(cell - photo.size + 1)
            canvas.paste(photo, tuple(corner.tolist()))
            for item in (item for item in content["annotations"] if item["image_id"] == image["id"]):
                parts = [(np.reshape(part, (-1, 2)) + corner).ravel().tolist() for part in item["segmentation"]]
                box = np.add(item["bbox"], [*corner, 0, 0]).tolist()
                annotations.append(item | {"image_id": number, "bbox": box, "segmentation": parts})
        canvas.save(target / split / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": CANVAS[0], "height": CANVAS[1]})
    (target / "annotations").mkdir(exist_ok=True)
    content |= {"images": images, "annotations": annotations}
    (target / f"annotations/instances_{split}.json").write_text(json.dumps(content))


if __name__ == "__main__":
    for name in ("train", "val"):
        scatter(Path(sys.argv[1]), Path(sys.argv[2]), name)
