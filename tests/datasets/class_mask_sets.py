"""Writing small datasets of class masks, and reading them back as pixels."""

import numpy as np
from PIL import Image

from detfit.datasets.intake import load_dataset
from detfit.datasets.masks import rle_pixels, segmentation
from tests.helpers import _composed, write_image

RED, GREEN, BLACK, WHITE = (255, 0, 0), (0, 128, 0), (0, 0, 0), (255, 255, 255)


def scene(ground=0, box=1, disc=2, dtype=np.uint8):
    """100x80. Each argument is a value or a colour."""
    rows, columns = np.mgrid[:80, :100]
    numbers = 2 * (np.hypot(rows - 45, columns - 70) < 20)
    numbers[20:60, 10:40] = 1
    return np.array([ground, box, disc], dtype)[numbers]


def paletted(values, colours):
    image = Image.fromarray(values).convert("P")
    image.putpalette([channel for index in range(256) for channel in colours.get(index, BLACK)])
    return image


def write(root, image, mask, pixels=None, **options):
    if image:
        write_image(root / image, seed=list(image.encode()))
    pixels = scene() if pixels is None else pixels
    (root / mask).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(root / mask, **options)


def write_plain(root, *masks, suffix="png", **options):
    for number, pixels in enumerate(masks):
        write(root, f"images/{number}.jpg", f"masks/{number}.{suffix}", pixels, **options)
    return root


def load(root, *overrides, with_validation=False):
    data = _composed(*overrides).data.model_copy(update={"root": str(root)})
    return load_dataset(data, with_validation, mask_format="class_masks")


def classes(dataset):
    return dict(zip(dataset.category_ids, dataset.classes, strict=True))


def labels(dataset, position=0, name="train"):
    """-1 where a pixel is ignored."""
    split = dataset.splits[name]
    size, rows = split.size(position), split.object_rows(position)
    assert len(set(split.objects.labels[rows])) == len(rows)
    painted = np.full(size, -1)
    for row in rows:
        inside = rle_pixels(segmentation(split.objects, row, size)) > 0
        assert (painted[inside] == -1).all() and split.objects.areas[row] == inside.sum()
        painted[inside] = split.objects.labels[row]
    return painted


def files(dataset):
    return {name: split.images.files.strings() for name, split in dataset.splits.items()}
