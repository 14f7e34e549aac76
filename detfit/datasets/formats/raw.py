"""What a reader found in one split's files, before anything is located, checked or repaired."""

import re
import struct
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from detfit.datasets.index import UserId

NO_BOX = (float("nan"),) * 4


class RawImage(NamedTuple):
    id: UserId
    file: str  # as written in the annotations
    height: float | None = None
    width: float | None = None
    path: Path | None = None  # where the reader knows it already
    subfolder: str = ""  # of its own annotation file; the images may lie in folders of the same names


class RawRle(NamedTuple):
    counts: str | list[int]
    size: Sequence[float] | None


class RawObject(msgspec.Struct, gc=False):  # quicker to make than a NamedTuple, and there can be millions
    record: str  # where a user finds it: "annotation 7", "line 3"
    image: int  # position in `RawSplit.images`
    category: int  # position in `RawSplit.categories`
    box: Sequence[float]  # x, y, width, height; NO_BOX if there is none
    polygons: Sequence[bytes] = ()  # each part `packed`
    rle: RawRle | None = None
    area: float | None = None
    crowd: bool = False
    layer: int = 0  # CVAT's z_order


class RawCategory(NamedTuple):
    id: UserId | None
    name: str
    colour: int | None = None  # 0xRRGGBB, in the palette of its masks


@dataclass
class RawSplit:
    origin: Path
    images: list[RawImage] = field(default_factory=list)
    objects: list[RawObject] = field(default_factory=list)
    categories: list[RawCategory] = field(default_factory=list)
    normalised: bool = False  # coordinates are fractions of the image's sides
    minimal: bool = False  # the format leaves out sizes, or the boxes of masks, so deriving them is no repair
    sides_as_written: bool = False  # boxes are four bare numbers, which the writer may have meant another way
    has_ids: bool = False  # images and objects have the user's own ids
    maybe_unopened: list[int] = field(default_factory=list)  # images without objects that may be without labels
    lost_objects: list[int] = field(default_factory=list)  # the image of each object that could not be read
    from_cvat: bool = False  # which exports every frame of a task, opened or not
    mask_folders: frozenset[str] = frozenset()  # their pictures are annotations

    def empty_images(self) -> list[int]:
        return sorted(set(range(len(self.images))) - {item.image for item in self.objects})

    def place_of(self, item: RawObject) -> str:
        """Where a user finds an object."""
        return f"{self.images[item.image].file}, {item.record}"


def packed(numbers: Sequence[float]) -> bytes:
    """As float64, in a quarter of the memory of a list."""
    return _float64s(len(numbers)).pack(*numbers)


@lru_cache(maxsize=4096)  # struct keeps only 100 formats, and polygons come in more lengths than that
def _float64s(count: int) -> struct.Struct:
    return struct.Struct(f"{count}d")


def same_id(value: UserId | float) -> UserId:
    """One spelling for 1, 1.0 and "1"."""
    if isinstance(value, int):
        return value
    text = str(value).strip()
    number = re.fullmatch(r"(-?[0-9]{1,30})(\.0*)?", text)
    return int(number[1]) if number else text


def id_order(value: UserId) -> tuple[bool, UserId]:
    """Numbers ascending, then text."""
    key = same_id(value)
    return isinstance(key, str), key


def class_name(name: object) -> str:
    """One spelling for composed and decomposed accents."""
    return unicodedata.normalize("NFC", str(name).strip())


def ids_from_files(files: Sequence[str]) -> list[UserId]:
    """Ids for formats that have none: the file's stem, as a number if it is one, or its path if the stem repeats."""
    stems = [same_id(PurePosixPath(file).stem) for file in files]
    uses = Counter(stems)
    return [stem if uses[stem] == 1 else file for stem, file in zip(stems, files, strict=True)]


@dataclass
class RawOwnSplit(RawSplit):
    """Of a user's own dataset, whose images are no files."""

    fingerprints: dict[str, bytes] = field(default_factory=dict)  # by the item's name
    holdout_refusal: str | None = None  # why none of its items can be held out
