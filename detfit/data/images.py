"""The one image decoder, for training and prediction alike."""

import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from detfit.errors import first_line
from detfit.structures import Size

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm"}
)
MAX_PIXELS = 500_000_000  # 2 GB once decoded
_DRAFT_MARGIN = 2  # a reduced JPEG is rounded up to whole pixels; this keeps the shift under half a final pixel
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "PPM")

# Pillow has one limit for the whole process, which large scans and maps exceed.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableImageError(Exception):
    """The message is the reason, without the file's name."""


def read_size(path: Path, apply_exif: bool = True) -> Size:
    """The size that `decode` gives when none is declared, from the header alone."""
    with _opened(path) as image:
        return _size(image, turned=apply_exif and _exif_swaps_sides(image))


def decode(path: Path, declared: Size | None = None, apply_exif: bool = True, longest: int = 0) -> Image.Image:
    """Read a whole image as RGB, in the frame in which it was annotated.

    A declared size that fits only one orientation settles whether EXIF rotation applies. Otherwise `apply_exif` does.
    The result can differ from the declared size in scale, but not in shape. `longest` is the long side that the
    caller will shrink it to: a JPEG far larger than that is decoded at a fraction of its size, which is much faster.
    """
    with _opened(path) as image:
        if longest:
            scale = _DRAFT_MARGIN * longest / max(image.size)
            image.draft(None, (math.ceil(scale * image.width), math.ceil(scale * image.height)))
        image.load()  # Only a full decode notices a truncated JPEG.
        if declared is not None and _exif_swaps_sides(image):
            turned_fits, stored_fits = (_same_shape(_size(image, turned), declared) for turned in (True, False))
            apply_exif = turned_fits if turned_fits != stored_fits else apply_exif
        if apply_exif:
            ImageOps.exif_transpose(image, in_place=True)
        upright = to_rgb(image)
    if declared is not None and not _same_shape(_size(upright), declared):
        raise UnreadableImageError(
            f"it is {upright.width}x{upright.height}, but declared as {declared[1]}x{declared[0]}"
        )
    return upright


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB. Deep images are scaled, where Pillow would clip them; transparency shows white."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else next((top for top in (1, 255) if values.max() <= top), 65535)
        image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"it has more than {MAX_PIXELS:,} pixels; cut it into parts") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("it is not an image in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or first_line(error)) from error


def _exif_swaps_sides(image: Image.Image) -> bool:
    # Pillow turns a TIFF by itself, and reports its turned size.
    return image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _size(image: Image.Image, turned: bool = False) -> Size:
    return (image.width, image.height) if turned else (image.height, image.width)


def _same_shape(actual: Size, declared: Size) -> bool:
    """Equal aspect ratios, allowing each side to have been rounded by a pixel."""
    return abs(actual[0] * declared[1] - actual[1] * declared[0]) <= max(sum(actual), sum(declared))
