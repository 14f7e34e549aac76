"""Objects in COCO's form."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

Row = dict[str, Any]
"""A COCO annotation or result. Until it is written out, its ids are an image's position and a class's label."""


def corners_of(rows: Iterable[Row]) -> np.ndarray:
    """(N, 4) x1 y1 x2 y2."""
    boxes = np.array([row["bbox"] for row in rows], float).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def by_image(rows: Iterable[Row]) -> dict[int, list[Row]]:
    """Detections come surest first."""
    grouped = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row.get("score", 0)):
        grouped[row["image_id"]].append(row)
    return grouped
