"""The parts of a report that every task has."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from detfit.datasets.dataset import Dataset
from detfit.datasets.masks import polygon_rle
from detfit.images.decoding import UnreadableImageError
from detfit.loading.samples import SampleReader
from detfit.report.drawing import Draw, shapes_of_rows
from detfit.report.sections import figure
from detfit.structures.geometry import Size
from detfit.structures.rows import Row

WORST_IMAGES = 6
_PICTURE_SIDE = 440


def pictures(dataset: Dataset, split: str, position: int, sides: Iterable[Iterable[Row]], draw: Draw) -> list[str]:
    """A small JPEG in base64 for each of `sides`."""
    try:
        image = SampleReader(dataset.splits[split], dataset.apply_exif).image(position, _PICTURE_SIDE)
    except UnreadableImageError:  # as when a results file is scored without its images
        return []
    size, encoded = dataset.splits[split].size(position), []
    scale = _PICTURE_SIDE / max(size)
    small = image.resize((max(1, round(size[1] * scale)), max(1, round(size[0] * scale))))
    for rows in sides:
        shapes = shapes_of_rows((_with_rle(row, size) for row in rows), size, scale)
        draw(small, shapes, dataset.classes).save(file := io.BytesIO(), "JPEG", quality=80)
        encoded.append(base64.b64encode(file.getvalue()).decode())
    return encoded


def _with_rle(row: Row, size: Size) -> Row:
    mask = row.get("segmentation")
    return row | {"segmentation": polygon_rle(mask, size)} if mask and isinstance(mask, list) else row


def scope_notes(findings: dict[str, Any], intervals: Mapping[str, Sequence[float] | None]) -> list[str]:
    """Which images were scored, and how far each score may be luck."""
    when = f", at step {findings['step']}, the best so far" if "step" in findings else ""
    return [f"On {findings['images']} images of the {findings['split']} split{when}."] + [
        f"{title} lies between {figure(bounds[0])} and {figure(bounds[1])} in 95% of resamples of these images."
        for title, bounds in intervals.items()
        if bounds
    ]
