"""A split's images and objects in flat arrays.

A forked loader worker copies every page whose reference counts it touches. Lists of dicts are therefore copied into
each worker over an epoch, and a few large arrays are not.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from detfit.config.fields import Target
from detfit.images.scaling import AS_VIEWED, Scaling
from detfit.structures.geometry import Size

UserId = int | str

_ROWS_AT_ONCE = 512  # the arrays in between then stay in the processor's cache


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths in one buffer: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray | Sequence[int]) -> Self:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> Self:
        rows = [string.encode(errors="surrogatepass") for string in strings]
        return cls.from_lengths(np.frombuffer(b"".join(rows), np.uint8), [len(row) for row in rows])

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> Self:
        return cls.from_lengths(np.concatenate([p.values for p in parts]), np.concatenate([p.lengths for p in parts]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def row(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def string(self, row: int) -> str:
        return self.row(row).tobytes().decode(errors="surrogatepass")

    def strings(self) -> list[str]:
        content = self.values.tobytes()
        return [content[start:end].decode(errors="surrogatepass") for start, end in pairwise(self.offsets.tolist())]

    def __getitem__(self, rows: np.ndarray) -> "Ragged":
        starts, lengths = self.offsets[rows], self.lengths[rows]
        result = Ragged.from_lengths(np.empty(lengths.sum(), self.values.dtype), lengths)
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(first, min(first + _ROWS_AT_ONCE, len(rows)))
            places = np.arange(result.offsets[some.start], result.offsets[some.stop])
            places += np.repeat(starts[some] - result.offsets[some], lengths[some])
            result.values[result.offsets[some.start] : result.offsets[some.stop]] = self.values[places]
        return result


class _Table:
    """Dataclass fields as columns of one length."""

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        columns: dict[str, Any] = {}
        for name, first in vars(tables[0]).items():
            parts = [getattr(table, name) for table in tables]
            columns[name] = Ragged.concatenate(parts) if isinstance(first, Ragged) else np.concatenate(parts)
        return cls(**columns)


@dataclass(frozen=True)
class Images(_Table):
    files: Ragged  # relative to the source's root, where they lie under it
    ids: Ragged  # the user's ids, as JSON
    sizes: np.ndarray  # (N, 2) height, width: the frame of the annotations
    sources: np.ndarray


@dataclass(frozen=True)
class Objects(_Table):
    images: np.ndarray  # ascending
    labels: np.ndarray
    boxes: np.ndarray  # (M, 4) x, y, width, height; float64, so that scores equal pycocotools' to the last digit
    areas: np.ndarray
    crowd: np.ndarray
    polygons: Ragged  # x, y, x, y, ... with a NaN after each part
    rles: Ragged  # compressed COCO counts

    @property
    def has_mask(self) -> np.ndarray:
        return (self.polygons.lengths > 0) | (self.rles.lengths > 0)

    def polygon_parts(self, row: int) -> list[np.ndarray]:
        values = self.polygons.row(row)
        ends = np.isnan(values).nonzero()[0].tolist()
        return [values[before + 1 : end] for before, end in pairwise([-1, *ends])]


@dataclass(frozen=True)
class SourceInfo:
    """Where some of a split's images come from. `category_ids[label]` is the id of that class there."""

    name: str
    root: Path
    weight: float
    category_ids: tuple[UserId, ...]
    datasets: Mapping[str, Target] = field(default_factory=dict)  # the user's own, by split
    fingerprints: Mapping[str, bytes] = field(default_factory=dict)  # of those datasets' items, by name
    unlabelled: frozenset[int] = frozenset()  # classes of other sources, which this one's images may show
    every_pixel_labelled: bool = False  # an object is all that an image shows of a class, and other pixels are ignored
    palette: Mapping[int, tuple[int, int, int]] = field(default_factory=dict)  # by category id, where masks have one


@dataclass(frozen=True)
class Split:
    """Inside detfit an image is its position here, and a class is its label, 0..C-1."""

    images: Images
    objects: Objects
    sources: tuple[SourceInfo, ...]
    scaling: Scaling = AS_VIEWED

    def __len__(self) -> int:
        return len(self.images.sizes)

    def source(self, position: int) -> SourceInfo:
        return self.sources[self.images.sources[position]]

    def path(self, position: int) -> Path:
        return self.source(position).root / self.images.files.string(position)

    def paths(self) -> list[str]:
        """Every image's `path`, at a fraction of the cost."""
        roots = [f"{source.root}/" for source in self.sources]
        files = zip(self.images.sources.tolist(), self.images.files.strings(), strict=True)
        return [file if file.startswith("/") else roots[source] + file for source, file in files]

    def name(self, position: int) -> str:
        """How messages refer to an image. It survives a move of the dataset."""
        file = self.images.files.string(position)
        return f"{self.source(position).name}: {file}" if len(self.sources) > 1 else file

    def image_id(self, position: int) -> UserId:
        return json.loads(self.images.ids.string(position))

    def size(self, position: int) -> Size:
        height, width = self.images.sizes[position].tolist()
        return height, width

    def object_rows(self, position: int) -> np.ndarray:
        """The rows of an image's objects, crowd regions left out."""
        rows = np.arange(*np.searchsorted(self.objects.images, [position, position + 1]))
        return rows[~self.objects.crowd[rows]]

    def objects_per_image(self) -> np.ndarray:
        return np.bincount(self.objects.images[~self.objects.crowd], minlength=len(self))

    def counts(self) -> dict[str, int]:
        per_image = self.objects_per_image()
        return {"images": len(self), "instances": int(per_image.sum()), "negatives": int((per_image == 0).sum())}

    def keep_images(self, keep: np.ndarray) -> "Split":
        """The images for which the boolean array `keep` is true, with their objects."""
        if keep.all():
            return self
        objects = self.objects.take(np.flatnonzero(keep[self.objects.images]))
        objects = replace(objects, images=(np.cumsum(keep) - 1)[objects.images])
        return replace(self, images=self.images.take(np.flatnonzero(keep)), objects=objects)

    def without_empty_sources(self) -> "Split":
        """An epoch draws from every source of the training split."""
        used, numbers = np.unique(self.images.sources, return_inverse=True)
        sources = tuple(self.sources[number] for number in used.tolist())
        return replace(self, images=replace(self.images, sources=numbers), sources=sources)

    def relabel(self, new_labels: Sequence[int], sources: Sequence[SourceInfo]) -> "Split":
        """Give class `i` the label `new_labels[i]`, dropping its objects where that is -1."""
        objects = replace(self.objects, labels=np.asarray(new_labels, np.int64)[self.objects.labels])
        if (objects.labels < 0).any():
            objects = objects.take(np.flatnonzero(objects.labels >= 0))
        return replace(self, objects=objects, sources=tuple(sources))

    @staticmethod
    def concatenate(splits: Sequence["Split"]) -> "Split":
        """Join splits of one source each."""
        if len(splits) == 1:
            return splits[0]
        starts = np.cumsum([0, *map(len, splits)])
        images = [replace(split.images, sources=split.images.sources + i) for i, split in enumerate(splits)]
        objects = [replace(split.objects, images=split.objects.images + starts[i]) for i, split in enumerate(splits)]
        sources = tuple(split.sources[0] for split in splits)
        return Split(Images.concatenate(images), Objects.concatenate(objects), sources, splits[0].scaling)

    def digest(self) -> str:
        """Changes with the file names, the annotations and the sampling weights, but not when the dataset moves."""
        names = [file.rpartition("/")[2] for file in self.images.files.strings()]
        digest = hashlib.sha256(json.dumps([names, [source.weight for source in self.sources]]).encode())
        if any(source.unlabelled for source in self.sources):
            digest.update(json.dumps([sorted(source.unlabelled) for source in self.sources]).encode())
        for column in (self.images.sizes, self.images.sources, *vars(self.objects).values()):
            for array in (column.values, column.offsets) if isinstance(column, Ragged) else (column,):
                digest.update(np.ascontiguousarray(array).reshape(-1).data)
        return digest.hexdigest()[:16]
