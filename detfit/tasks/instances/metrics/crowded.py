"""Dividing crowded images for the COCO engines, which compare each detection with every object of its image.

A detection can only match an object that it overlaps by half. So an image falls into small parts that are matched
independently, and scoring each part as an image of its own gives the same numbers in linear time.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from scipy.sparse import coo_array  # type: ignore[import-untyped]
from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]

from detfit.structures.geometry import Size
from detfit.structures.rows import Row
from detfit.tasks.instances.metrics.overlaps import boxes_of, find_overlaps

_MOST_PAIRS = 250_000  # of a detection and an object, in an image that stays whole
_ROWS_OF_A_PART = 200
_LEAST_SHARED = 0.49  # the lowest IoU threshold, less a margin for rounding


class Parts(NamedTuple):
    """Rows whose `image_id` is a part. Each score has become a rank, so that ties fall as they did in whole images."""

    truth: list[Row]
    predictions: list[Row]
    images: list[int]  # the image of each part


def is_crowded(truth: Sequence[Row], predictions: Sequence[Row]) -> bool:
    objects, detections = (Counter(row["image_id"] for row in rows) for rows in (truth, predictions))
    return any(count * objects[image] > _MOST_PAIRS for image, count in detections.items())


def surest(predictions: Sequence[Row], most: int) -> list[Row]:
    """What COCO scores under a cap of `most` for each image and class, in the order in which it ranks them."""
    seen: Counter[tuple[int, int]] = Counter()
    kept = []
    for row in sorted(predictions, key=lambda row: (-row["score"], row["image_id"])):
        key = row["image_id"], row["category_id"]
        seen[key] += 1
        if seen[key] <= most:
            kept.append(row)
    return kept


def divide(truth: Sequence[Row], ranked: Sequence[Row], kind: str, sizes: Sequence[Size]) -> Parts:
    """`ranked` is from `surest`. For `segm`, each of them has a mask."""
    by_image: dict[int, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for row in truth:
        by_image[row["image_id"]][0].append(row)
    for rank, row in enumerate(ranked):
        by_image[row["image_id"]][1].append(row | {"score": float(len(ranked) - rank)})
    parts = Parts([], [], [])
    for image, (rows, found) in by_image.items():
        # A region to ignore takes any number of detections, so each part gets its own copy.
        is_region = [row["iscrowd"] or (kind == "segm" and not row["segmentation"]) for row in rows]
        regions = [row for row, flag in zip(rows, is_region, strict=True) if flag]
        objects = [row for row, flag in zip(rows, is_region, strict=True) if not flag]
        numbers = len(parts.images) + _part_numbers(objects, found, kind, sizes[image])
        placed = [row | {"image_id": part} for row, part in zip(objects + found, numbers.tolist(), strict=True)]
        parts.truth.extend(placed[: len(objects)])
        parts.predictions.extend(placed[len(objects) :])
        if regions and found:
            near = find_overlaps(_extents(regions, kind, sizes[image])[0], _extents(found, kind, sizes[image])[0])
            needed = set(zip(near.first.tolist(), numbers[len(objects) + near.second].tolist(), strict=True))
            parts.truth.extend(regions[region] | {"image_id": part} for region, part in sorted(needed))
        parts.images.extend([image] * len(np.unique(numbers)))
    return parts


def _part_numbers(objects: list[Row], found: list[Row], kind: str, size: Size) -> np.ndarray:
    """For the objects and then the detections, from 0 without gaps."""
    count = len(objects) + len(found)
    if len(objects) * len(found) <= _MOST_PAIRS:
        return np.zeros(count, np.int64)
    (boxes, areas), (found_boxes, found_areas) = _extents(objects, kind, size), _extents(found, kind, size)
    near = find_overlaps(boxes, found_boxes)
    may_match = near.shared >= _LEAST_SHARED * np.maximum(areas[near.first], found_areas[near.second])
    ends = near.first[may_match], len(objects) + near.second[may_match]
    linked = connected_components(coo_array((np.ones(len(ends[0]), bool), ends), (count, count)), directed=False)[1]
    return np.unique(np.bincount(linked).cumsum() // _ROWS_OF_A_PART, return_inverse=True)[1][linked]


def _extents(rows: list[Row], kind: str, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """The box around what `kind` compares of each row, and the area of that."""
    boxes = boxes_of(rows)
    areas = boxes[:, 2] * boxes[:, 3]
    if kind != "segm":
        return boxes, areas
    for number, row in enumerate(rows):
        if mask := row["segmentation"]:
            rle = mask if isinstance(mask, dict) else coco_mask.merge(coco_mask.frPyObjects(mask, *size))
            boxes[number], areas[number] = coco_mask.toBbox(rle), coco_mask.area(rle)
        else:
            boxes[number] += (-1, -1, 2, 2)  # it is drawn as a polygon, on whole pixels
    return boxes, areas
