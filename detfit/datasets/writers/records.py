"""What every writer is given."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from detfit.datasets.index import UserId
from detfit.structures.geometry import Size
from detfit.structures.rows import Row


class LabelledImage(NamedTuple):
    id: int
    file: str  # its name in its own dataset; by the time a writer sees it, the name of its copy
    pixels: Path | Image.Image
    size: Size  # the frame of the rows
    rows: list[Row]  # with labels for category ids


class Categories(NamedTuple):
    """By label."""

    names: list[str]
    ids: list[UserId]


Splits = Mapping[str, Iterable[LabelledImage]]
"""Each is read once, so it can be a generator of more images than memory holds."""
