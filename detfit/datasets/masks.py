"""Stored polygons and RLE, as COCO segmentations and as pixels."""

import warnings
from collections.abc import Sequence

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.index import Objects
from detfit.structures.geometry import Size
from detfit.structures.rle import Rle, decompress


def checked_rle(counts: str | Sequence[int], size: Size) -> Rle | None:
    """Either form of COCO counts in the compressed form, or None unless the runs cover `size` exactly.

    pycocotools trusts its input, and can write past its buffer or loop for ever on damaged counts.
    """
    try:
        runs = decompress(counts)[0] if isinstance(counts, str) else np.asarray(counts, np.int64)
    except (ValueError, OverflowError):
        return None
    pixels = size[0] * size[1]
    if ((runs < 0) | (runs > pixels)).any() or runs.sum() != pixels:
        return None
    if not isinstance(counts, str):
        counts = coco_mask.frPyObjects({"size": list(size), "counts": runs.tolist()}, *size)["counts"].decode()
    return {"size": list(size), "counts": counts}


def polygon_rle(parts: Sequence[Sequence[float]], size: Size) -> Rle:
    return coco_mask.merge(coco_mask.frPyObjects(list(parts), *size))


def rle_pixels(rle: Rle) -> np.ndarray:
    """(height, width) uint8."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' array wrapper predates NumPy 2
        return coco_mask.decode(rle)


def segmentation(objects: Objects, row: int, size: Size) -> Rle | list[list[float]] | None:
    """An object's mask as COCO JSON has it."""
    if counts := objects.rles.string(row):
        return {"size": list(size), "counts": counts}
    return [part.tolist() for part in objects.polygon_parts(row)] or None
