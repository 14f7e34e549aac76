"""The one image decoder, for training and prediction alike."""

import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from detfit.errors import first_line, is_short_of_memory
from detfit.images import tiffs
from detfit.images.scaling import AS_VIEWED, Raster, Scaling, range_of_type, to_bytes
from detfit.structures.geometry import Size

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm"}
)
DEEP_SUFFIXES = (".png", ".pgm", *tiffs.SUFFIXES)  # these can have more bits or bands than a picture
MAX_PIXELS = 500_000_000  # 2 GB once decoded
_DRAFT_MARGIN = 2  # a reduced JPEG is rounded up to whole pixels; this keeps the shift under half a final pixel
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000")
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")

# Pillow has one limit for the whole process, which large scans and maps exceed.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableImageError(Exception):
    """The message is the reason, without the file's name."""


def read_size(path: Path, apply_exif: bool = True) -> Size:
    """The size that `decode` gives when none is declared, from the header alone."""
    with _reasons():
        if raster := _tiff(path):
            return raster.size
    with _opened(path) as image:
        return _size(image, turned=apply_exif and _exif_swaps_sides(image))


def is_animated(path: Path) -> bool:
    with suppress(UnreadableImageError), _opened(path) as image:
        return getattr(image, "is_animated", False)
    return False


def has_orientation(path: Path) -> bool:
    """Whether it has an EXIF rotation that can be ignored, as a TIFF's cannot."""
    if path.suffix.lower() in tiffs.SUFFIXES:
        return False
    with _opened(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1) != 1


@contextmanager
def stored(path: Path) -> Iterator[Raster]:
    """The values as the file has them. Only the header is read before they are asked for."""
    with _reasons():
        if raster := _tiff(path):
            yield raster
        else:
            with _opened(path) as image:
                yield _raster(image, path)


def decode(
    path: Path, declared: Size | None = None, apply_exif: bool = True, longest: int = 0, scaling: Scaling = AS_VIEWED
) -> Image.Image:
    """Read a whole image as RGB, in the frame in which it was annotated.

    A declared size that fits only one orientation settles whether EXIF rotation applies. Otherwise `apply_exif` does.
    The result can differ from the declared size in scale, but not in shape. `longest` is the long side that the
    caller will shrink it to: a JPEG far larger than that is decoded at a fraction of its size, which is much faster.
    """
    with _reasons():
        tiff = _tiff(path)
        if tiff and (scaling.applies_to(tiff.deep) or not (tiff.for_pillow and _opens(path))):
            return _fitting(scaling.picture(tiff), declared)
    with _opened(path) as image:
        if longest:
            scale = _DRAFT_MARGIN * longest / max(image.size)
            image.draft(None, (math.ceil(scale * image.width), math.ceil(scale * image.height)))
        raster = _raster(image, path)
        image.load()  # Only a full decode notices a truncated JPEG.
        if declared is not None and _exif_swaps_sides(image):
            turned_fits, stored_fits = (same_shape(_size(image, turned), declared) for turned in (True, False))
            apply_exif = turned_fits if turned_fits != stored_fits else apply_exif
        if scaling.applies_to(raster.deep):
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            image = scaling.picture(raster)
            image.getexif()[ExifTags.Base.Orientation] = orientation
        if apply_exif:
            ImageOps.exif_transpose(image, in_place=True)
        return _fitting(to_rgb(image), declared)


def to_rgb(image: Image.Image, scaling: Scaling = AS_VIEWED) -> Image.Image:
    """8-bit RGB. Deep images are scaled, where Pillow would clip them; transparency shows white."""
    if scaling.applies_to((raster := _raster(image)).deep):
        return scaling.picture(raster)
    if raster.deep:
        values = np.asarray(image)
        image = Image.fromarray(to_bytes(values, *range_of_type(values)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _fitting(picture: Image.Image, declared: Size | None) -> Image.Image:
    if declared is not None and not same_shape(_size(picture), declared):
        raise UnreadableImageError(
            f"it is {picture.width}x{picture.height}, but declared as {declared[1]}x{declared[0]}"
        )
    return picture


def _tiff(path: Path) -> Raster | None:
    raster = tiffs.tiff_raster(path) if path.suffix.lower() in tiffs.SUFFIXES else None
    if raster and math.prod(raster.size) > MAX_PIXELS:
        raise Image.DecompressionBombError
    return raster


def _raster(image: Image.Image, path: Path | None = None) -> Raster:
    """`path` is that of an image that is not loaded yet. Pillow would cut a colour PNG of 16 bits to 8."""
    is_cut = path and image.format == "PNG" and ";16" in str(getattr(image, "tile", "")) and image.mode[0] != "I"
    as_stored = image.mode.startswith("I") or image.mode in ("F", "L", "LA", "RGB", "RGBA")

    def read(bands: Sequence[int]) -> np.ndarray:
        if path and is_cut:
            from imagecodecs import PngError, png_decode

            try:
                values = png_decode(path.read_bytes())
            except PngError as error:
                raise ValueError(f"it is damaged: {error}") from error
            # Pillow takes grey with alpha for RGBA.
            return (values[..., [0, 0, 0, 1]] if values.shape[2] == 2 else values)[..., bands]
        return np.atleast_3d(np.asarray(image if as_stored else to_rgb(image)))[..., bands]

    return Raster(_size(image), len(image.getbands()) if as_stored else 3, bool(is_cut) or image.mode[0] in "IF", read)


def _opens(path: Path) -> bool:
    with suppress(UnreadableImageError), _opened(path):
        return True
    return False


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with _reasons(), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
        with Image.open(path, formats=_formats_for(path)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image


def _formats_for(path: Path) -> tuple[str, ...]:
    if path.suffix.lower() not in _HEIF_SUFFIXES:
        return _FORMATS
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return (*_FORMATS, "HEIF")


@contextmanager
def _reasons() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"it has more than {MAX_PIXELS:,} pixels; cut it into parts") from None
    except ModuleNotFoundError as error:  # HEIC's is an extra, and so are TIFF's beside an exported model
        raise UnreadableImageError(f"its format needs: pip install {str(error.name).replace('_', '-')}") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("it is not an image in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        if is_short_of_memory(error):  # the file is sound, and must not be skipped
            raise MemoryError(first_line(error)) from error
        raise UnreadableImageError(getattr(error, "strerror", None) or first_line(error)) from error


def _exif_swaps_sides(image: Image.Image) -> bool:
    # Pillow turns a TIFF by itself, and reports its turned size.
    return image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _size(image: Image.Image, turned: bool = False) -> Size:
    return (image.width, image.height) if turned else (image.height, image.width)


def same_shape(actual: Size, declared: Size) -> bool:
    """Equal aspect ratios, allowing each side to have been rounded by a pixel."""
    return abs(actual[0] * declared[1] - actual[1] * declared[0]) <= max(sum(actual), sum(declared))
