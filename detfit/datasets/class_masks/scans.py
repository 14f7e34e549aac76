"""One look at a mask: which values it has, what shapes they make, and each as RLE."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from detfit.datasets.formats.mask_files import Mask
from detfit.structures.geometry import Size
from detfit.structures.rle import rle_of
from detfit.structures.run_lengths import area_of, bounds_of

NOISE_LEVELS = 16  # how far JPEG moves most values

_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "JPEG", "WEBP", "PPM")
_MOST_VALUES = 512  # of one mask; its rarer ones are noise
_MOST_ENCODED = 64


class Region(NamedTuple):
    """All the pixels of one value in a mask."""

    counts: str  # COCO's compressed RLE
    box: tuple[int, int, int, int]  # x, y, width, height
    area: int


class Tally(NamedTuple):
    """For each of `values`, how many pixels have it, and how many of those are of each kind."""

    values: np.ndarray
    pixels: np.ndarray
    inner: np.ndarray  # their neighbours have the same value
    smooth: np.ndarray  # their neighbours have nearly the same, and they are on no slope
    shaped: np.ndarray  # they are neither a speck nor a blend of their neighbours


class Scan(NamedTuple):
    size: Size
    palette: np.ndarray | None
    is_deep: bool
    is_lossy: bool
    tally: Tally  # its values are those of `Mask`
    regions: list[Region] | None  # one for each value, unless the mask is sure to be read again


def read_mask(path: Path, apply_exif: bool) -> Mask:
    return Mask.read(path, _FORMATS, apply_exif)


def scan(mask: Mask) -> Scan:
    values, of_run = np.unique(mask.values, return_inverse=True)
    lengths, own, neighbours = np.diff(mask.edges), _levels(mask), _neighbours(mask)
    left, right = neighbours[2:]
    is_beside = mask.values[left] == mask.values, mask.values[right] == mask.values
    is_inner = (lengths >= 3) & is_beside[0] & is_beside[1]
    is_near = [np.abs(own[:, runs] - own).max(axis=0) <= NOISE_LEVELS for runs in neighbours]
    is_blend = _are_blends(mask, own, neighbours)
    is_smooth = ((lengths >= 3) | (is_near[0] & is_near[1])) & is_near[2] & is_near[3] & ~is_blend
    is_shaped = ((lengths > 1) | is_beside[0] | is_beside[1]) & ~is_blend
    counts = [np.bincount(of_run, np.where(kind, lengths, 0)) for kind in (True, is_inner, is_smooth, is_shaped)]
    kept = np.sort(np.argsort(-counts[0], kind="stable")[:_MOST_VALUES])
    tally = Tally(values[kept], *(column[kept].astype(np.int32) for column in counts))
    regions = None if mask.is_lossy or len(values) > _MOST_ENCODED else regions_of(mask.with_values(of_run + 1))
    return Scan(mask.size, mask.palette, mask.is_deep, mask.is_lossy, tally, regions)


def regions_of(mask: Mask) -> list[Region]:
    """For each value but 0, in rising order."""
    regions = []
    for edges in mask.objects():
        x1, y1, x2, y2 = map(int, bounds_of(edges, mask.size[0]))
        counts = rle_of(edges, mask.size)["counts"]
        regions.append(Region(counts, (x1, y1, x2 - x1, y2 - y1), area_of(edges)))
    return regions


def blends(mask: Mask) -> np.ndarray:
    """For each run, whether it is a thin step between a darker and a brighter neighbour, as on a smoothed edge."""
    return _are_blends(mask, _levels(mask), _neighbours(mask))


def _are_blends(mask: Mask, levels: np.ndarray, neighbours: list[np.ndarray]) -> np.ndarray:
    grey, (above, below, left, right) = levels.sum(axis=0), neighbours

    def is_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.sign(grey[first] - grey) * np.sign(grey[second] - grey) < 0

    return is_between(left, right) | (is_between(above, below) & (np.diff(mask.edges) == 1))


def channels(colours: np.ndarray) -> np.ndarray:
    """(3, N) red, green and blue of 0xRRGGBB."""
    return colours >> np.array([[16], [8], [0]], np.int32) & 0xFF


def _levels(mask: Mask) -> np.ndarray:
    """(channels, runs)."""
    return mask.values[None] if mask.is_deep else channels(mask.colours.clip(min=0))


def _neighbours(mask: Mask) -> list[np.ndarray]:
    """The runs above and below each run, and left and right of its middle. At the border it is its own neighbour."""
    runs, middles = np.arange(len(mask.values)), (mask.edges[:-1] + mask.edges[1:]) // 2
    beside = [middles - mask.size[0], middles + mask.size[0]]
    sides = [np.where((pixels >= 0) & (pixels < mask.edges[-1]), mask.runs_at(pixels), runs) for pixels in beside]
    return [(runs - 1).clip(min=0), (runs + 1).clip(max=len(runs) - 1), *sides]
