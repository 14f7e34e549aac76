"""Stored polygons and RLE, as COCO segmentations and as pixels."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.index import Objects
from detfit.structures.geometry import Size

Rle = dict[str, Any]


def checked_rle(counts: str | Sequence[int], size: Size) -> Rle | None:
    """Either form of COCO counts in the compressed form, or None unless the runs cover `size` exactly.

    pycocotools trusts its input, and can write past its buffer or loop for ever on damaged counts.
    """
    try:
        runs = _decompress(counts)[0] if isinstance(counts, str) else np.asarray(counts, np.int64)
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


def rle_edges(rles: Sequence[Rle]) -> list[np.ndarray]:
    """As in `run_lengths`, from sound RLE. All at once, because NumPy's calls cost more than their work."""
    counts = [own if isinstance(own := rle["counts"], str) else own.decode() for rle in rles]
    all_runs = _decompress(*counts) if rles else []
    return [runs.cumsum()[: len(runs) // 2 * 2] for runs in all_runs]


def segmentation(objects: Objects, row: int, size: Size) -> Rle | list[list[float]] | None:
    """An object's mask as COCO JSON has it."""
    if counts := objects.rles.string(row):
        return {"size": list(size), "counts": counts}
    return [part.tolist() for part in objects.polygon_parts(row)] or None


def _decompress(*counts: str) -> list[np.ndarray]:
    """COCO's string form: signed numbers in 5-bit digits, each from the fourth on relative to the one two before."""
    digits = np.frombuffer("".join(counts).encode("ascii"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(digits & 0x20 == 0)
    if not len(ends) or ends[-1] != len(digits) - 1 or ((digits < 0) | (digits > 63)).any():
        raise ValueError("not COCO's alphabet")
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > 7:
        raise ValueError("a run is too long")
    starts = ends - lengths + 1
    runs = np.add.reduceat((digits & 0x1F) << 5 * (np.arange(len(digits)) - np.repeat(starts, lengths)), starts)
    runs -= (digits[ends] & 0x10 != 0) * (1 << 5 * lengths)
    by_mask = np.split(runs, ends.searchsorted(np.cumsum([len(own) for own in counts[:-1]])))
    for own in by_mask:
        own[1::2], own[2::2] = own[1::2].cumsum(), own[2::2].cumsum()
    return by_mask
