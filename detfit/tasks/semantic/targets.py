"""A dataset's truth as one mask for each class of an image. They do not overlap, and what is in none is ignored."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from detfit.datasets.dataset import Dataset
from detfit.datasets.formats.raw import class_name, same_id
from detfit.datasets.index import Objects, Ragged, SourceInfo, Split
from detfit.datasets.masks import polygon_rle, segmentation
from detfit.datasets.numbering import is_background
from detfit.errors import UserError
from detfit.messages import listing
from detfit.structures.rle import rle_edges, rle_of
from detfit.structures.run_lengths import area_of, bounds_of
from detfit.tasks.semantic.label_map import NO_CLASS, LabelMap
from detfit.tasks.semantic.mask_images import is_colour

_BACKGROUND = "background"


def painted_by_class(dataset: Dataset, chosen: Sequence[str] | None) -> Dataset:
    """Class masks stay as they are. The rest around instances, and each class that is not `chosen`, is background."""
    _require_masks(dataset)
    kept = dataset.keep_classes([class_name(name) for name in chosen]) if chosen else dataset
    sources = [source for split in dataset.splits.values() for source in split.sources]
    if set(kept.classes) != set(dataset.classes) or not all(source.every_pixel_labelled for source in sources):
        background = next(filter(is_background, dataset.classes), _BACKGROUND)
        whole = dataset if background in dataset.classes else _with_class(dataset, background, kept.classes)
        ground = whole.classes.index(background)
        labels = [label if name in kept.classes else ground for label, name in enumerate(whole.classes)]
        splits = {name: _painted(split, labels, ground) for name, split in whole.splits.items()}
        kept = replace(whole, splits=splits).keep_classes([background, *kept.classes])
    if len(kept.classes) < 2:
        raise UserError(
            f"Every pixel that counts is {listing(kept.classes)}, so there is nothing to tell apart. If the rest is "
            "background and not to be ignored, set data.ignore_index=null."
        )
    return kept


def truth_of(split: Split, position: int) -> LabelMap:
    rows = split.object_rows(position)
    masks = zip(split.objects.labels[rows].tolist(), _edges(split, position, rows), strict=True)
    return LabelMap.painted(list(masks), split.size(position))


def _require_masks(dataset: Dataset) -> None:
    for name, split in dataset.splits.items():
        if any(source.datasets for source in split.sources):
            raise UserError(
                f"The {name} split comes from a dataset object, and semantic segmentation reads files. Save its images "
                "and masks to images/ and masks/, and set data.root to their folder."
            )
        if len(split.objects.labels) and not split.objects.has_mask.any():
            raise UserError(
                f"Semantic segmentation needs masks, and the {name} split has only boxes. Set data.root to a dataset "
                "with masks, or use +experiment=coco_det."
            )


def _with_class(dataset: Dataset, name: str, kept: Sequence[str]) -> Dataset:
    """In each source it gets the first id, from 0 on, that none of the `kept` classes has."""

    def widened(source: SourceInfo) -> SourceInfo:
        taken = {same_id(own) for own, other in zip(source.category_ids, dataset.classes, strict=True) if other in kept}
        ids = (f"#{number:06x}" for number in count()) if any(map(is_colour, source.category_ids)) else count()
        return replace(source, category_ids=(*source.category_ids, next(own for own in ids if own not in taken)))

    splits = {key: replace(split, sources=tuple(map(widened, split.sources))) for key, split in dataset.splits.items()}
    return replace(dataset, classes=(*dataset.classes, name), splits=splits)


def _painted(split: Split, labels: Sequence[int], ground: int) -> Split:
    """Smaller objects lie on top. What is in the box of an object without a mask is ignored."""
    objects, has_mask = split.objects, split.objects.has_mask
    images, classes, corners, areas, rles = [], [], [], [], []
    for position in range(len(split)):
        size, rows = split.size(position), np.arange(*objects.images.searchsorted([position, position + 1]))
        rows = rows[np.lexsort((-objects.areas[rows], has_mask[rows]))]
        own = [labels[objects.labels[row]] if has_mask[row] else NO_CLASS for row in rows]
        uncovered = NO_CLASS if split.source(position).every_pixel_labelled else ground
        painted = LabelMap.painted(list(zip(own, _edges(split, position, rows), strict=True)), size, uncovered)
        for label, edges in painted.masks():
            images.append(position)
            classes.append(label)
            corners.append(bounds_of(edges, size[0]))
            areas.append(area_of(edges))
            rles.append(rle_of(edges, size)["counts"])
    boxes = np.array(corners, np.float64).reshape(-1, 4)
    boxes[:, 2:] -= boxes[:, :2]
    crowd, polygons = np.zeros(len(rles), bool), Ragged.from_lengths(np.zeros(0), [0] * len(rles))
    columns = np.array(images, np.int64), np.array(classes, np.int64), boxes, np.array(areas, np.float64)
    sources = tuple(
        replace(own, unlabelled=own.unlabelled - {ground}, every_pixel_labelled=True) for own in split.sources
    )
    return replace(split, objects=Objects(*columns, crowd, polygons, Ragged.from_strings(rles)), sources=sources)


def _edges(split: Split, position: int, rows: np.ndarray) -> list[np.ndarray]:
    """Of each object's mask, or else of its box."""
    size, rles = split.size(position), []
    for row in rows:
        x, y, width, height = split.objects.boxes[row]
        box = [[x, y, x + width, y, x + width, y + height, x, y + height]]
        stored = segmentation(split.objects, row, size) or box
        rles.append(stored if isinstance(stored, dict) else polygon_rle(stored, size))
    return rle_edges(rles)
