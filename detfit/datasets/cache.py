"""Keeps the index of a large annotation file or of class masks, so that only the first run pays for reading them."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detfit.datasets.formats.raw import RawCategory
from detfit.datasets.index import Images, Objects, Ragged
from detfit.datasets.problems import Problems
from detfit.storage import atomic_write, cache_folder, stamp_of

LEAST_BYTES = 16 * 2**20  # a smaller file opens in a fraction of a second


class Indexed(NamedTuple):
    """One annotation set, located and repaired. Its labels are positions in `categories`."""

    images: Images
    objects: Objects
    categories: list[RawCategory]
    problems: Problems
    other_files: Sequence[str] = ()  # pictures that it refers to but does not hold: masks, and images that are left out
    every_pixel_labelled: bool = False

    @property
    def files(self) -> list[str]:
        return self.images.files.strings()


class IndexCache:
    """One entry for each annotation file, or `part` of a folder. It holds while that, `context` and the code stay.

    A cache that is stale, damaged or cannot be written only costs time.
    """

    def __init__(self, annotations: Path, context: object, part: str = "") -> None:
        self._path = cache_folder() / "indexes" / f"{_digest(str(annotations.absolute()) + part)}.npz"
        self._key = _digest([annotations.is_dir() or stamp_of(annotations), context, _readers_digest()])

    def load(self) -> Indexed | None:
        with suppress(Exception), self._path.open("rb") as file:  # damage raises many kinds, even tokenize's
            arrays = np.load(file)
            about = json.loads(arrays["about"].item())
            if about["key"] == self._key:
                categories = [RawCategory(*category) for category in about["categories"]]
                problems = Problems(**about["problems"])
                tables = _table(Images, arrays), _table(Objects, arrays)
                return Indexed(*tables, categories, problems, about["other_files"])
        return None

    def save(self, indexed: Indexed) -> None:
        about = {
            "key": self._key,
            "categories": indexed.categories,
            "problems": asdict(indexed.problems),
            "other_files": indexed.other_files,
        }
        arrays: dict[str, Any] = {"about": json.dumps(about)}
        for table in (indexed.images, indexed.objects):
            for name, column in vars(table).items():
                is_ragged = isinstance(column, Ragged)
                arrays |= {name: column.values, f"{name}_offsets": column.offsets} if is_ragged else {name: column}
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path, sync=False) as file:  # the archive's checksums show any damage
                np.savez(file, **arrays)


def _table(kind: Any, arrays: Any) -> Any:
    def column(name: str) -> np.ndarray | Ragged:
        return Ragged(arrays[name], arrays[f"{name}_offsets"]) if f"{name}_offsets" in arrays else arrays[name]

    return kind(**{field.name: column(field.name) for field in fields(kind)})


@cache
def _readers_digest() -> str:
    return _digest([path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
