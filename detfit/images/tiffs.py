"""A TIFF file's values as they are stored. Pillow cuts colour to 8 bits, and opens few kinds with more bands."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from detfit.images.scaling import Raster

SUFFIXES = (".tif", ".tiff")

_MOST_PAGE_BYTES = 8 * 2**30
_MOST_SAMPLES_IN_PILLOW = 6
_MOST_FOLDED_BANDS = 32
_GREY, _RGB = 1, 2  # photometric interpretations
_ORIENTATION = 274


def tiff_raster(path: Path) -> Raster | None:
    """From the header alone. None for what is left to Pillow: a palette, CMYK, one bit, or damage to be named."""
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # the caller names damage, with the file
    try:
        with tifffile.TiffFile(path) as file:
            first: Any = file.pages.first
            # Thumbnails, overviews and masks differ in shape or type.
            pages = [n for n, page in enumerate(file.pages) if (page.shape, page.dtype) == (first.shape, first.dtype)]
            orientation = first.tags.valueof(_ORIENTATION, 1)
    except MemoryError:
        raise
    except Exception:  # damage raises many kinds
        return None
    height, width, samples, deep = first.imagelength, first.imagewidth, first.samplesperpixel, first.dtype != np.uint8
    if first.dtype is None or first.dtype.kind not in "uif" or first.bitspersample < 8:
        return None
    if first.photometric not in (_GREY, _RGB) and not (deep and samples == 1):
        return None
    if first.nbytes > _MOST_PAGE_BYTES:
        raise ValueError(f"it unpacks to more than {_MOST_PAGE_BYTES // 2**30} GiB; cut it into parts")
    # Unless it is told otherwise, tifffile saves an (H, W, bands) array as H pages of W by bands.
    if first.is_shaped and samples == 1 and width <= _MOST_FOLDED_BANDS and width < min(len(pages), height):
        return Raster((len(pages), height), width, deep, partial(_read_folded, path, pages), False, False)
    size = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
    colours = 3 if first.photometric == _RGB else 1
    ordinary = len(pages) == 1 and samples - colours == sum(map(bool, first.extrasamples)) <= 1  # 0 is no alpha
    read = partial(_read, path, pages, samples, orientation)
    return Raster(size, len(pages) * samples, deep, read, ordinary, samples <= _MOST_SAMPLES_IN_PILLOW)


def _read(path: Path, pages: list[int], samples: int, orientation: int, bands: Sequence[int]) -> np.ndarray:
    needed = sorted({band // samples for band in bands})
    planes = dict(zip(needed, _planes(path, [pages[number] for number in needed]), strict=True))
    values = np.dstack([planes[band // samples][band % samples] for band in bands])
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _read_folded(path: Path, pages: list[int], bands: Sequence[int]) -> np.ndarray:
    return np.concatenate(_planes(path, pages))[..., bands]


def _planes(path: Path, pages: list[int]) -> list[np.ndarray]:
    """(samples, height, width) for each page, whether its samples are stored together or apart."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            stored = [file.pages[number].asarray(squeeze=False, maxworkers=1)[:, 0] for number in pages]
    except Exception as error:  # each codec has errors of its own
        raise ValueError(f"it is damaged or truncated: {error}") from error
    return [np.moveaxis(page, -1, 1).reshape(-1, *page.shape[1:3]) for page in stored]
