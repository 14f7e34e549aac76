"""A label map as a picture with the values of the training masks."""

import re
from collections.abc import Sequence
from itertools import count

import numpy as np
from PIL import Image

from detfit.tasks.semantic.label_map import LabelMap

_MOST_16_BIT = 65535


def is_colour(category_id: int | str) -> bool:
    return bool(re.fullmatch("#[0-9a-f]{6}", str(category_id)))


def mask_image(
    labels: LabelMap, category_ids: Sequence[int | str], palette: Sequence[Sequence[int]] | None = None
) -> Image.Image:
    """RGB for ids such as #rrggbb, and else the ids in 8 or 16 bits. `palette` has a colour for each label.

    Ids that no PNG can hold give way to the labels. A pixel without a class gets the highest value that is free.
    """
    is_rgb = any(map(is_colour, category_ids))
    if is_rgb:  # a class of another source has a number
        values, most = [int(str(own).removeprefix("#"), 16) for own in category_ids], 0xFFFFFF
    else:
        values = [own for own in category_ids if isinstance(own, int) and 0 <= own <= _MOST_16_BIT]
        values = values if len(values) == len(category_ids) else list(range(len(category_ids)))
        most = 255 if max(values) <= 255 else _MOST_16_BIT
    table = np.array([*values, next(value for value in count(most, -1) if value not in values) % (most + 1)])
    if is_rgb:
        return Image.fromarray(labels.pixels((table[:, None] >> (16, 8, 0)).astype(np.uint8)))
    image = Image.fromarray(labels.pixels(table.astype(np.min_scalar_type(most))))
    if palette and image.mode == "L":
        colours = np.zeros((256, 3), np.uint8)
        colours[values] = palette
        image.putpalette(colours.tobytes())
    return image
