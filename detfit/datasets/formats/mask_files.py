"""A mask as runs of equal values down its columns, which is how COCO's RLE counts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from detfit.datasets.formats.raw import RawRle
from detfit.errors import UserError, first_line, is_short_of_memory
from detfit.structures.geometry import Size
from detfit.structures.run_lengths import bounds_of, window_of

BLACK, WHITE, TRANSPARENT = 0, 0xFFFFFF, -1
GREY = 0x010101  # times a level
MOST_RUNS = 2**23

_STRIP_PIXELS = 2**18  # converted at once, so that the decoded file is the only large thing in memory


@dataclass(frozen=True)
class Mask:
    """Run i covers the pixels from `edges[i]` up to `edges[i + 1]`, and has `values[i]`.

    A value is a palette index, a 16-bit number, or else a colour as 0xRRGGBB or TRANSPARENT.
    """

    size: Size
    edges: np.ndarray
    values: np.ndarray
    palette: np.ndarray | None = None  # the colour of each index
    is_deep: bool = False  # its values are numbers, and no colours
    is_lossy: bool = False

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        palette = _palette(image) if image.mode == "P" else None
        is_lossy = image.format in ("JPEG", "MPO")
        return cls((image.height, image.width), *_runs(image), palette, image.mode[0] in "IF", is_lossy)

    @classmethod
    def read(cls, path: Path, formats: tuple[str, ...] = ("PNG",), apply_exif: bool = False) -> Self:
        try:
            with Image.open(path, formats=formats) as image:
                if apply_exif:
                    ImageOps.exif_transpose(image, in_place=True)
                return cls.of(image)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            if is_short_of_memory(error):
                raise MemoryError(first_line(error)) from error
            raise UserError(f"Cannot read the mask {path}: {first_line(error)}. Save it again as PNG.") from None

    @property
    def colours(self) -> np.ndarray:
        """Of each run."""
        return self.values if self.palette is None else self.palette[self.values]

    def with_values(self, values: np.ndarray) -> Self:
        """Neighbouring runs that are now equal become one."""
        firsts = _firsts(values)
        return replace(self, edges=np.r_[self.edges[firsts], self.edges[-1]], values=values[firsts], palette=None)

    def runs_at(self, pixels: np.ndarray) -> np.ndarray:
        return self.edges.searchsorted(pixels, "right") - 1

    def runs_along_border(self) -> np.ndarray:
        """The run of each pixel in the first and the last row and column."""
        height, width = self.size
        rows, columns = np.arange(height), np.arange(width) * height
        return self.runs_at(np.r_[rows, rows + columns[-1], columns, columns + height - 1])

    def objects(self) -> list[np.ndarray]:
        """For each value but 0, the start and the end of each of its runs in turn."""
        order = np.argsort(self.values, kind="stable")
        by_value = np.split(order, _firsts(self.values[order])[1:])
        return [np.c_[self.edges[runs], self.edges[runs + 1]].ravel() for runs in by_value if self.values[runs[0]]]


def as_rle(edges: np.ndarray, size: Size) -> RawRle:
    counts = np.diff(edges, prepend=0, append=size[0] * size[1])
    return RawRle(np.trim_zeros(counts, "b").tolist(), size)


def regions(edges: np.ndarray, height: int) -> list[np.ndarray]:
    """The edges of each connected part of an object. Pixels that touch at a corner are connected."""
    from scipy import ndimage  # type: ignore[import-untyped, unused-ignore]

    # A run that goes on into the next column may belong to two regions.
    turns = np.arange(edges[0] // height + 1, edges[-1] // height + 1) * height
    inside = turns[(edges.searchsorted(turns, "right") % 2 == 1) & ~np.isin(turns, edges)]
    runs = np.sort(np.r_[edges, inside, inside]).reshape(-1, 2)
    bounds = np.array(bounds_of(edges, height))
    numbers, _ = ndimage.label(window_of(edges, height, bounds), np.ones((3, 3)))
    of_run = numbers[runs[:, 0] % height - bounds[1], runs[:, 0] // height - bounds[0]]
    order = np.argsort(of_run, kind="stable")
    return [part.ravel() for part in np.split(runs[order], _firsts(of_run[order])[1:])]


def _runs(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    starts, values, count = [], [], 0
    step = max(1, _STRIP_PIXELS // image.height)
    for left in range(0, image.width, step):
        strip = image.crop((left, 0, min(left + step, image.width), image.height)).transpose(Image.Transpose.TRANSPOSE)
        is_grey = image.mode == "L" and not image.has_transparency_data  # the commonest, and far faster so
        pixels = (np.asarray(strip) if is_grey else _values(strip)).ravel()
        firsts = _firsts(pixels)
        starts.append(firsts + left * image.height)
        values.append(pixels[firsts].astype(np.int32) * (GREY if is_grey else 1))
        count += len(firsts)
        if count > MOST_RUNS:
            raise ValueError(f"its value changes over {MOST_RUNS:,} times, as a photograph's does")
    joined = np.concatenate(values)
    firsts = _firsts(joined)
    return np.r_[np.concatenate(starts)[firsts], image.width * image.height], joined[firsts]


def _values(image: Image.Image) -> np.ndarray:
    if image.mode == "P" or image.mode.startswith("I"):
        return np.asarray(image)
    if image.mode == "F":
        return np.nan_to_num(np.rint(np.asarray(image)), nan=-1).clip(-1, 2**24)
    packed = np.asarray(image.convert("RGBA")).view(">u4")[..., 0]
    return np.where(packed & 0xFF, (packed >> 8).astype(np.int32), TRANSPARENT)


def _palette(image: Image.Image) -> np.ndarray:
    swatch = image.crop((0, 0, 256, 1))  # which keeps the palette and its transparency
    swatch.putdata(range(256))
    return _values(swatch.convert("RGBA"))[0]


def _firsts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    return np.r_[0, np.flatnonzero(values[1:] != values[:-1]) + 1]
