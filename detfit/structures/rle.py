"""COCO's compressed RLE to and from a mask's edges (`run_lengths`), without pycocotools.

Its string holds signed numbers in 5-bit digits. Each from the fourth on is relative to the one two before.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detfit.structures.geometry import Size

Rle = dict[str, Any]

_MOST_DIGITS = 7


def rle_of(edges: np.ndarray, size: Size) -> Rle:
    pixels = size[0] * size[1]
    runs = np.diff(edges[edges < pixels], prepend=0, append=pixels).astype(np.int64)
    runs[3:] = runs[3:] - runs[1:-2]
    rests = runs[:, None] >> 5 * np.arange(_MOST_DIGITS)
    goes_on = (rests < -16) | (rests > 15)
    used = np.ones_like(goes_on)
    used[:, 1:] = goes_on[:, :-1]
    digits = np.where(goes_on, 0x20, 0) | (rests & 0x1F)
    return {"size": list(size), "counts": (digits[used] + 48).astype(np.uint8).tobytes().decode()}


def rle_edges(rles: Sequence[Rle]) -> list[np.ndarray]:
    """From sound RLE. All at once, because NumPy's calls cost more than their work."""
    counts = [own if isinstance(own := rle["counts"], str) else own.decode() for rle in rles]
    all_runs = decompress(*counts) if rles else []
    return [runs.cumsum()[: len(runs) // 2 * 2] for runs in all_runs]


def decompress(*counts: str) -> list[np.ndarray]:
    """Each string's run lengths. Raises `ValueError` for one that is not of COCO's form."""
    digits = np.frombuffer("".join(counts).encode("ascii"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(digits & 0x20 == 0)
    if not len(ends) or ends[-1] != len(digits) - 1 or ((digits < 0) | (digits > 63)).any():
        raise ValueError("not COCO's alphabet")
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > _MOST_DIGITS:
        raise ValueError("a run is too long")
    starts = ends - lengths + 1
    runs = np.add.reduceat((digits & 0x1F) << 5 * (np.arange(len(digits)) - np.repeat(starts, lengths)), starts)
    runs -= np.where(digits[ends] & 0x10, 1 << 5 * lengths, 0)
    by_mask = np.split(runs, ends.searchsorted(np.cumsum([len(own) for own in counts[:-1]])))
    for own in by_mask:
        own[1::2], own[2::2] = own[1::2].cumsum(), own[2::2].cumsum()
    return by_mask
