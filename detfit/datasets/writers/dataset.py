"""The one way out: copy the images, have a format's writer label them, and say what the format could not hold."""

from pathlib import Path

from detfit.datasets.problems import Problems
from detfit.datasets.writers import coco, labelme, yolo
from detfit.datasets.writers.copies import copy_images
from detfit.datasets.writers.records import Categories, Splits
from detfit.datasets.writers.shapes import with_simple_polygons
from detfit.images.scaling import Scaling
from detfit.messages import logger

WRITERS = {"coco": coco, "yolo": yolo, "labelme": labelme}
"""Each has `write`, and `IMAGES`, the folder of a split's images."""


def write_dataset(
    root: Path,
    to: str,
    splits: Splits,
    categories: Categories,
    apply_exif: bool,
    scaling: Scaling,
    simplify: bool = False,
) -> None:
    """Fill the empty folder `root`. With `simplify`, masks become polygons that a person can correct."""
    writer, changes, copied = WRITERS[to], Problems(), {}
    for split, images in splits.items():
        outlined = (with_simple_polygons(image, changes) for image in images) if simplify else images
        copied[split] = copy_images(outlined, root / writer.IMAGES.format(split=split), apply_exif, scaling, changes)
    writer.write(root, copied, categories, changes)
    for change, count in changes.counts.items():
        logger.warning(f"{count} {change}: {'; '.join(changes.examples[change])}")
