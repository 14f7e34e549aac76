"""Fitting objects into formats that hold less than COCO does. What has to change is counted in `changes`."""

from collections.abc import Iterator

import numpy as np

from detfit.datasets.problems import Problems
from detfit.datasets.writers.outlines import Ring, as_ring, simplify, trace
from detfit.datasets.writers.records import LabelledImage
from detfit.structures.rows import Row

_HOLES = "masks have holes, which a polygon cannot have. Each is joined to the outline by a cut of no width"
_CROWDS = "crowd regions were left out, because only COCO can mark them"


def outlined_objects(image: LabelledImage, changes: Problems) -> Iterator[tuple[Row, list[Ring]]]:
    """Each object with a ring for each of its parts, or with none if it has only a box."""
    for row in image.rows:
        if row.get("iscrowd"):
            changes.add(_CROWDS, image.file)
        else:
            yield row, rings_of(row.get("segmentation"), image, changes)


def rings_of(segmentation: object, image: LabelledImage, changes: Problems, simplified: bool = False) -> list[Ring]:
    """Polygons stay as they are, and RLE is traced."""
    if not isinstance(segmentation, dict):
        return [np.reshape(part, (-1, 2)) for part in segmentation] if isinstance(segmentation, list) else []
    parts = simplify(trace(segmentation)) if simplified else trace(segmentation)
    if any(part.interiors for part in parts):
        changes.add(_HOLES, image.file)
    return [as_ring(part) for part in parts]


def with_simple_polygons(image: LabelledImage, changes: Problems) -> LabelledImage:
    """For pre-labels: each RLE becomes polygons with few corners."""
    rows = []
    for row in image.rows:
        rings = rings_of(row.get("segmentation"), image, changes, simplified=True)
        rows.append(row | {"segmentation": [ring.ravel().tolist() for ring in rings]})
    return image._replace(rows=rows)
