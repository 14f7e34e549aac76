"""Whatever a program gives as an image, decoded as in training."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from detfit.errors import UserError
from detfit.images.decoding import UnreadableImageError, decode, to_rgb
from detfit.images.scaling import Raster, Scaling

ImageLike = str | Path | Image.Image | np.ndarray
"""An array is (H, W), (H, W, 3) RGB or (H, W, 4), of uint8, of uint16, or of floats in 0..1.

For a model with a `data.pixel_range` or `data.bands`, it is (H, W) or (H, W, bands) with the values of a training file.
"""

_CHANNEL_AXES = ((), (1,), (3,), (4,))


def picture_of(image: object, apply_exif: bool, scaling: Scaling) -> Image.Image:
    try:
        return _decoded(image, apply_exif, scaling)
    except ValueError as error:
        raise UserError(f"Cannot predict on this image: {error}. Give one like the training images.") from error


def _decoded(image: object, apply_exif: bool, scaling: Scaling) -> Image.Image:
    if isinstance(image, str | Path):
        try:
            return decode(Path(image), apply_exif=apply_exif, scaling=scaling)
        except UnreadableImageError as error:
            raise UserError(f"Cannot read {image}: {error}. Give the path of an image file.") from error
    if isinstance(image, Image.Image):
        return to_rgb(ImageOps.exif_transpose(image) if apply_exif else image.copy(), scaling)
    if isinstance(image, np.ndarray) and image.size and image.ndim in (2, 3) and image.dtype.kind in "uif":
        raster = Raster.of_array(image)
        if scaling.applies_to(raster.deep):
            if raster.size[0] < min(raster.size[1], raster.bands):
                raise ValueError(f"it has the shape {image.shape}, and the bands have to come last")
            return scaling.picture(raster)
    if isinstance(image, np.ndarray) and image.size and image.ndim > 1 and image.shape[2:] in _CHANNEL_AXES:
        white = {"uint8": 255, "uint16": 65535}.get(image.dtype.name, 1)
        if image.min() >= 0 and image.max() <= white:
            pixels = np.rint(image * (255 / white)).astype(np.uint8)
            return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
    what = f"a {image.shape} {image.dtype} array" if isinstance(image, np.ndarray) else f"a {type(image).__name__}"
    raise UserError(
        f"Cannot predict on {what}. Give a path, a PIL image, or (H, W, 3) RGB of uint8 or of floats in 0..1."
    )
