"""Pictures of images with their boxes, masks and names."""

import colorsys
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detfit.structures.geometry import Size
from detfit.structures.rle import Rle, rle_edges
from detfit.structures.rows import Row
from detfit.structures.run_lengths import bounds_of, window_of

_GOLDEN_RATIO = 0.618033988749895
_MASK_OPACITY = 110
_LONGEST_CAPTION = 40


class Shape(NamedTuple):
    box: Sequence[float]  # x1 y1 x2 y2
    label: int
    score: float | None = None
    mask: np.ndarray | None = None  # zeros and ones
    mask_corner: tuple[int, int] = (0, 0)  # x, y of its first pixel


Draw = Callable[[Image.Image, Iterable[Shape], Sequence[str]], Image.Image]


def shapes_of_rows(rows: Iterable[Row], size: Size, scale: float = 1.0) -> Iterable[Shape]:
    """For rows with labels for ids, and RLE for masks. Lazily, so that one mask exists at a time."""
    for row in rows:
        x, y, width, height = (value * scale for value in row.get("bbox", (0, 0, 0, 0)))
        box, mask = (x, y, x + width, y + height), _scaled_mask(row.get("segmentation"), size, scale)
        yield Shape(box, row["category_id"], row.get("score"), *mask)


def _scaled_mask(rle: Rle | None, size: Size, scale: float) -> tuple[np.ndarray | None, tuple[int, int]]:
    """Only the pixels within its bounds, and their corner."""
    edges = rle_edges([rle])[0] if rle else np.zeros(0)
    if not len(edges):
        return None, (0, 0)
    bounds = np.array(bounds_of(edges, size[0]))
    x1, y1, x2, y2 = np.rint(bounds * scale).astype(int).tolist()
    pixels = Image.fromarray(window_of(edges, size[0], bounds))
    return np.asarray(pixels.resize((max(1, x2 - x1), max(1, y2 - y1)), Image.Resampling.NEAREST)), (x1, y1)


def tinted(image: Image.Image, shapes: Iterable[Shape]) -> tuple[Image.Image, list[Shape]]:
    """A copy of the image with the masks on it, and the shapes without their masks."""
    picture, drawn = image.convert("RGB"), []
    for shape in shapes:
        if shape.mask is not None:
            alpha = Image.fromarray(np.ascontiguousarray(shape.mask) * np.uint8(_MASK_OPACITY))
            picture.paste(colour_of(shape.label), shape.mask_corner, alpha)
        drawn.append(shape._replace(mask=None))
    return picture, drawn


def draw(image: Image.Image, shapes: Iterable[Shape], classes: Sequence[str]) -> Image.Image:
    picture, drawn = tinted(image, shapes)
    # Captions follow the picture's size, unless they would bury its small objects.
    side = min(max(picture.size), int(20 * np.median([shape.box[2] - shape.box[0] for shape in drawn] or [0])))
    canvas, font, thickness = ImageDraw.Draw(picture), font_of(max(10, side // 55)), max(1, side // 400)
    for (x1, y1, x2, y2), label, score, *_ in reversed(drawn):  # the first, which is the surest, ends up on top
        canvas.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour_of(label), width=thickness)
        caption = caption_of(classes[label]) + ("" if score is None else f" {score:.2f}")
        corner = (x1 + 1, max(0, y1 - font.size - 2))
        canvas.rectangle(canvas.textbbox(corner, caption, font), fill=colour_of(label))
        canvas.text(corner, caption, "black", font)
    return picture


def contact_sheet(pictures: Sequence[Image.Image], columns: int = 4, gap: int = 6) -> Image.Image:
    width, height = (max(sides) + gap for sides in zip(*(picture.size for picture in pictures), strict=True))
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (min(columns, len(pictures)) * width, rows * height), "white")
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (number % columns * width + gap // 2, number // columns * height + gap // 2))
    return sheet


def caption_of(name: str) -> str:
    return " ".join(name.split())[:_LONGEST_CAPTION]


def colour_of(label: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((0.3 + label * _GOLDEN_RATIO) % 1, 0.65, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def font_of(size: int) -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's own font has no accents or other scripts
    except OSError:
        return ImageFont.load_default(size)
