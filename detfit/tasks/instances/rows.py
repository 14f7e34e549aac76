"""From a model's detections to COCO rows in the original image's pixels."""

import math
from collections.abc import Sequence

import numpy as np

from detfit.structures.detections import Detections
from detfit.structures.geometry import Size
from detfit.structures.rle import Rle, rle_of
from detfit.structures.rows import Row


def detection_rows(
    found: Detections, position: int, resized: Size, original: Size, region: Sequence[int] | None = None
) -> list[Row]:
    """`resized` is the size at which the model saw `region` (x1 y1 x2 y2), which is the whole image unless given.

    Masks become RLE here and now, so that no image-sized mask is ever held.
    """
    x1, y1, x2, y2 = region or (0, 0, *original[::-1])
    finite = np.isfinite(found.boxes).all(axis=1) & np.isfinite(found.scores)
    found = Detections._make(None if array is None else array[finite] for array in found)
    scale, origin = np.tile([(x2 - x1) / resized[1], (y2 - y1) / resized[0]], 2), np.tile([x1, y1], 2)
    corners = (origin + found.boxes * scale).clip(origin, (x2, y2) * 2)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(3)
    rows = [
        {"image_id": position, "category_id": label, "bbox": box, "score": score}
        for label, box, score in zip(found.labels.tolist(), boxes.tolist(), found.scores.tolist(), strict=True)
    ]
    if found.masks is not None:
        all_of_it = np.tile([x1, y1, x2, y2], (len(rows), 1))
        spans = all_of_it if found.mask_regions is None else origin + found.mask_regions * scale
        for row, mask, span in zip(rows, np.nan_to_num(found.masks.astype(np.float32, copy=False)), spans, strict=True):
            row["segmentation"] = mask_rle(mask, span, original)
    return rows


def mask_rle(probabilities: np.ndarray, region: np.ndarray, size: Size) -> Rle:
    """Stretch (h, w) probabilities bilinearly over `region` (x1 y1 x2 y2) of an image, threshold at a half, and encode.

    No pixel is drawn. Down a column the value is linear between cells, so each run's ends can be solved for.
    """
    height, width = size
    x1, y1, x2, y2 = region.tolist()
    left, columns = _stretch(np.ascontiguousarray(probabilities.T), x1, x2, width)
    cells = columns.shape[1]
    on = np.zeros((len(columns), cells + 2), bool)
    on[:, 1:-1] = columns > 0.5
    column, border = np.divmod(np.flatnonzero(on[:, 1:] != on[:, :-1]), cells + 1)
    depths = border.astype(np.float64)  # in cells; already right for the region's top and bottom
    inner = (border > 0) & (border < cells)
    above, below = columns[column[inner], border[inner] - 1], columns[column[inner], border[inner]]
    depths[inner] += (above - 0.5) / (above - below) - 0.5
    rows = np.ceil(y1 + depths * (max(0, y2 - y1) / cells) - 0.5).clip(0, height).astype(np.int64)
    edges, times = np.unique((left + column) * height + rows, return_counts=True)
    return rle_of(edges[times % 2 == 1], size)  # two switches at one pixel are none


def _stretch(values: np.ndarray, start: float, end: float, length: int) -> tuple[int, np.ndarray]:
    """Resample the first axis linearly onto the pixels from `start` to `end`. Also gives the first pixel."""
    if not end > start:
        return 0, values[:0]
    first, stop = max(0, math.ceil(start - 0.5)), min(length, math.ceil(end - 0.5))
    points = ((np.arange(first, stop) + 0.5 - start) * (len(values) / (end - start)) - 0.5).clip(0, len(values) - 1)
    below = points.astype(np.int64)
    weights = (points - below).astype(np.float32)[:, None]
    return first, values[below] + weights * np.diff(values, axis=0, append=values[-1:])[below]
