"""What `predict` writes: a PNG in the user's own values for each image, and its classes' areas."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from detfit.datasets.numbering import is_background
from detfit.messages import counted
from detfit.report.spreadsheet import write_csv
from detfit.storage import with_ending
from detfit.tasks.card import ModelCard
from detfit.tasks.semantic.label_map import NO_CLASS
from detfit.tasks.semantic.mask_images import mask_image
from detfit.tasks.semantic.predictions import label_map_of
from detfit.tasks.task import PLACE_COLUMNS, PredictedImage

MASKS, AREAS = "masks", "areas.csv"


def write_masks(folder: Path, images: Iterable[PredictedImage], card: ModelCard) -> str:
    """A mask has its image's name. Where two images differ only in their ending, the later keeps that: a.png.png."""
    # The pixels of the classes that data.classes leaves out.
    left_out = [label for label in range(len(card.classes)) if label not in card.reported_classes]
    grounds = [n for n in left_out if is_background(card.classes[n]) or card.category_ids[n] in (0, "#000000")]
    ground, written = grounds[0] if grounds else NO_CLASS, 0
    for image in images:
        if image.rows is None or image.size is None:
            continue
        file, ending = folder / MASKS / image.file, ".png" if image.frame is None else f"_{image.frame:06}.png"
        path = with_ending(file.with_suffix(""), ending)
        while path.exists():
            path = file = with_ending(file, ending)
        path.parent.mkdir(parents=True, exist_ok=True)
        mask_image(label_map_of(image.rows, image.size, ground), card.category_ids, card.palette).save(path, "PNG")
        written += 1
    return counted(written, "mask")


def write_areas(path: Path, images: Iterable[PredictedImage], classes: dict[int, str]) -> None:
    """A row for each image and class, zeros included. An image that could not be read has one row, without an area."""

    def lines() -> Iterator[list[object]]:
        for image in images:
            if image.rows is None or image.size is None:
                yield [*image.place, None, None, None, image.note]
                continue
            areas, pixels = label_map_of(image.rows, image.size).areas(), image.size[0] * image.size[1]
            for label, name in classes.items():
                yield [*image.place, name, areas[label], round(areas[label] / pixels, 6), image.note]

    write_csv(path, [*PLACE_COLUMNS, "class", "pixels", "share", "note"], lines())
