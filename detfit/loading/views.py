"""A view of an image as the model's input, and as the transform that its truth goes through."""

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from detfit.images.views import View
from detfit.loading.augment import TransformParams
from detfit.structures.geometry import Resize


def view_pixels(view: View, image: Image.Image, resize: Resize) -> Tensor:
    """(3, H, W) uint8, resized as in training: a whole image by torch, and under tiles by Pillow."""
    size = view.size(resize)
    if resize.tile is None:
        return TransformParams(size, size, antialias=resize.antialias).image(image)
    return F.pil_to_tensor(view.pixels(image, size))


def view_transform(view: View, resize: Resize) -> TransformParams:
    """What `view_pixels` does, to the nearest pixel."""
    (x1, y1, _, _), size = view.region, view.size(resize)
    scales = np.divide(size, view.sides)
    height, width, top, left = np.rint([*scales * view.original, *scales * (y1, x1)]).astype(int).tolist()
    return TransformParams((height, width), size, top, left)
