"""What `predict` has found, for a spreadsheet: each object, and each image's counts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from detfit.report.spreadsheet import write_csv
from detfit.structures.rle import rle_edges
from detfit.structures.rows import Row
from detfit.tasks.task import PLACE_COLUMNS, PredictedImage

OBJECTS, COUNTS = "objects.csv", "counts.csv"

_OBJECT_COLUMNS = (*PLACE_COLUMNS, "class", "score", "x", "y", "width", "height")
_MASK_COLUMNS = ("area", "centroid_x", "centroid_y", "major_axis", "minor_axis")
_COUNT_COLUMNS = (*PLACE_COLUMNS, "total", "note")


def write_objects(path: Path, images: Iterable[PredictedImage], classes: Sequence[str], masks: bool) -> None:
    def lines() -> Iterator[list[object]]:
        for image in images:
            for row in image.rows or ():
                line = [*image.place, classes[row["category_id"]], round(row["score"], 4), *row["bbox"]]
                yield line + _measures(row) if masks else line

    write_csv(path, _OBJECT_COLUMNS + _MASK_COLUMNS if masks else _OBJECT_COLUMNS, lines())


def write_counts(path: Path, images: Iterable[PredictedImage], classes: dict[int, str]) -> int:
    """Returns the sum of all. An image that could not be read has empty counts, which are not zeros."""
    everything = 0

    def lines() -> Iterator[list[object]]:
        nonlocal everything
        for image in images:
            counts = Counter(row["category_id"] for row in image.rows or ())
            cells = [counts.total(), *(counts[label] for label in classes)]
            everything += counts.total()
            yield [*image.place, *(None if image.rows is None else cell for cell in cells), image.note]

    names = [f"{name} (class)" if name in _COUNT_COLUMNS else name for name in classes.values()]
    write_csv(path, [*_COUNT_COLUMNS[:-1], *names, "note"], lines())
    return everything


def _measures(row: Row) -> list[float | None]:
    """The axes are those of the ellipse with the mask's second moments, as in scikit-image."""
    (edges,), height = rle_edges([row["segmentation"]]), row["segmentation"]["size"][0]
    if not len(edges):
        return [0, None, None, None, None]
    # A run that goes on into the next column is cut there.
    tops = np.arange(edges[0] // height + 1, edges[-1] // height + 1) * height
    starts, stops = np.sort(np.concatenate([edges, tops, tops])).reshape(-1, 2).T
    lengths = (stops - starts).astype(float)
    middles = np.stack([starts // height + 0.5, starts % height + lengths / 2])
    covariance = np.cov(middles, aweights=lengths, bias=True)
    covariance[1, 1] += np.average((lengths**2 - 1) / 12, weights=lengths)  # of the pixels within a run
    axes = 4 * np.sqrt(np.linalg.eigvalsh(covariance).clip(0))[::-1]
    return [int(lengths.sum()), *np.round([*np.average(middles, axis=1, weights=lengths), *axes], 2).tolist()]
