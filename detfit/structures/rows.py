"""Objects in COCO's form."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]
"""A COCO annotation or result. Until it is written out, its ids are an image's position and a class's label."""


def by_image(rows: Iterable[Row]) -> dict[int, list[Row]]:
    """Detections come surest first."""
    grouped = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row.get("score", 0)):
        grouped[row["image_id"]].append(row)
    return grouped
