"""Small datasets whose pictures differ as photographs do."""

import json

import numpy as np
from PIL import Image

from tests.helpers import coco, write_text

SIZE = (100, 80)


def picture(seed):
    cells = np.random.default_rng(seed).integers(30, 220, (12, 15, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(SIZE, Image.Resampling.BICUBIC)


def frame(clip, number):
    """A camera that pans slowly over a scene."""
    cells = np.random.default_rng([99, clip]).integers(30, 220, (4, 30, 3), dtype=np.uint8)
    return (
        Image.fromarray(cells)
        .resize((1200, SIZE[1]), Image.Resampling.BICUBIC)
        .crop((9 * number, 0, 9 * number + SIZE[0], SIZE[1]))
    )


def write_set(root, pictures, file="annotations.json", boxes=None):
    """`pictures` maps paths to pictures or to the bytes of files. Each gets one object."""
    images, annotations = [], []
    for number, (name, content) in enumerate(pictures.items(), 1):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (root / name).write_bytes(content)
        else:
            content.save(root / name)
        with Image.open(root / name) as saved:
            images.append({"file_name": name, "width": saved.width, "height": saved.height})
            box = np.multiply((boxes or {}).get(name, [10, 20, 30, 40]), saved.width / SIZE[0]).tolist()
        annotations.append({"image_id": number, "bbox": box, "area": box[2] * box[3]})
    write_text(root / file, json.dumps(coco(annotations, images)))
    return root


def names(dataset, split):
    return set(dataset.splits[split].images.files.strings())
