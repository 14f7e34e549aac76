"""Which boxes overlap, without a table of every pair, which on a crowded image would take gigabytes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely
from pycocotools import mask as coco_mask

from detfit.structures.rows import Row

_PAIRS_WITHOUT_A_TREE = 2**14


class Overlaps(NamedTuple):
    """The pairs of a first and a second box that share some area, in the order of the first and then the second."""

    first: np.ndarray
    second: np.ndarray
    shared: np.ndarray  # area
    iou: np.ndarray
    inside: np.ndarray  # the share of the first that lies in the second

    def by_first(self, count: int) -> Iterator[slice]:
        """The pairs of each of `count` first boxes."""
        return (slice(*ends) for ends in pairwise(self.first.searchsorted(np.arange(count + 1)).tolist()))


def box_of(row: Row) -> list[float]:
    return row.get("bbox") or coco_mask.toBbox(row["segmentation"]).tolist()


def boxes_of(rows: Sequence[Row]) -> np.ndarray:
    return np.array([box_of(row) for row in rows], float).reshape(-1, 4)


def find_overlaps(boxes: np.ndarray, others: np.ndarray) -> Overlaps:
    """Of (N, 4) and (M, 4) x, y, width, height. The arithmetic is pycocotools', to the last bit."""
    ours, theirs = (np.hstack([some[:, :2], some[:, :2] + some[:, 2:]]) for some in (boxes, others))
    if len(boxes) * len(others) <= _PAIRS_WITHOUT_A_TREE:
        first, second = np.indices((len(boxes), len(others))).reshape(2, -1)
    else:
        pairs = shapely.STRtree(shapely.box(*theirs.T)).query(shapely.box(*ours.T))
        first, second = pairs[:, np.lexsort(pairs[::-1])]
    sides = np.minimum(ours[first, 2:], theirs[second, 2:]) - np.maximum(ours[first, :2], theirs[second, :2])
    real = (sides > 0).all(axis=1)
    first, second, shared = first[real], second[real], sides[real].prod(axis=1)
    areas, other_areas = boxes[first, 2:].prod(axis=1), others[second, 2:].prod(axis=1)
    return Overlaps(first, second, shared, shared / (areas + other_areas - shared), shared / areas)
