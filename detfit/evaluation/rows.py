"""From a model's detections to COCO rows in the original image's pixels."""

from typing import Any

import numpy as np
import torch
from pycocotools import mask as coco_mask

from detfit.structures import Instances, Row, Size


def detection_rows(found: Instances, position: int, resized: Size, original: Size) -> list[Row]:
    """Masks become RLE here and now, so that no image-sized mask is ever held."""
    found = found.to("cpu")
    assert found.scores is not None
    found = found[torch.isfinite(found.boxes).all(dim=1) & torch.isfinite(found.scores)]
    assert found.scores is not None
    scale = np.tile([original[1] / resized[1], original[0] / resized[0]], 2)
    corners = (found.boxes.double().numpy() * scale).clip(0, original[::-1] * 2)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(3)
    rows = [
        {"image_id": position, "category_id": label, "bbox": box, "score": score}
        for label, box, score in zip(found.labels.tolist(), boxes.tolist(), found.scores.tolist(), strict=True)
    ]
    if found.masks is not None:
        whole_image = np.tile([0, 0, original[1], original[0]], (len(found), 1))
        regions = whole_image if found.mask_regions is None else found.mask_regions.double().numpy() * scale
        for row, mask, region in zip(rows, found.masks.float().numpy(), regions, strict=True):
            row["segmentation"] = mask_rle(mask, region, original)
    return rows


def mask_rle(probabilities: np.ndarray, region: np.ndarray, size: Size) -> dict[str, Any]:
    """Stretch (h, w) probabilities over `region` (x1 y1 x2 y2) of an image, threshold at a half, and encode.

    Only the pixels that can be on are computed.
    """
    on = probabilities > 0.5
    top, rows = _stretch(probabilities, np.flatnonzero(on.any(axis=1)), region[1], region[3], size[0])
    left, columns = _stretch(
        np.ascontiguousarray(rows.T), np.flatnonzero(on.any(axis=0)), region[0], region[2], size[1]
    )
    return _encode(columns > 0.5, top, left, size)


def _stretch(values: np.ndarray, cells: np.ndarray, start: float, end: float, length: int) -> tuple[int, np.ndarray]:
    """Resample the first axis linearly onto the pixels near `cells`. Also gives the first pixel."""
    if not len(cells) or not end > start:
        return 0, values[:0]
    cell = (end - start) / len(values)
    low, high = max(start, start + (cells[0] - 0.5) * cell), min(end, start + (cells[-1] + 1.5) * cell)
    first, stop = max(0, int(np.ceil(low - 0.5))), min(length, int(np.ceil(high - 0.5)))
    points = ((np.arange(first, stop) + 0.5 - start) / cell - 0.5).clip(0, len(values) - 1)
    below = points.astype(np.int64)
    weights = (points - below).astype(np.float32)[:, None]
    return first, values[below] + weights * (values[np.minimum(below + 1, len(values) - 1)] - values[below])


def _encode(columns: np.ndarray, top: int, left: int, size: Size) -> dict[str, Any]:
    """RLE of an image that is empty but for `columns`, a (width, height) patch whose corner is at (`top`, `left`)."""
    height, width = size
    column, row = np.divmod(np.flatnonzero(np.diff(columns, axis=1, prepend=False, append=False)), columns.shape[1] + 1)
    # A run that ends at the foot of a column and one that starts at the head of the next are one run.
    edges, times = np.unique((column + left) * height + row + top, return_counts=True)
    edges = edges[(times == 1) & (edges < height * width)]
    counts = np.diff(edges, prepend=0, append=height * width).tolist()
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}
