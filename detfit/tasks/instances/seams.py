"""Merging the detections of an image's tiles, so that an object on a seam is found once and whole.

Two views can only be compared where both look. Detections that agree there are one object. It keeps the best of them
that no tile's edge has cut, or else the union of its pieces.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detfit.images.views import View
from detfit.structures.rows import Row

_EDGE_SHARE = 0.01  # of a tile's side: a box that ends this near its edge counts as cut
_SAME_IOU = 0.5
_SAME_IOU_OF_PIECES = 0.3  # a piece's box spans what lies outside the shared region too
_COVERED_IOU = 0.7

Member = tuple[int, int]
"""A view's number, and the number of a detection in it."""


@dataclass(frozen=True)
class _Found:
    """One view's detections, in the image's pixels."""

    view: View
    rows: list[Row]
    boxes: np.ndarray  # (N, 4) x1 y1 x2 y2
    cut: np.ndarray  # (N,) bool

    @property
    def is_tile(self) -> bool:
        return self.view.region != (0, 0, *self.view.original[::-1])


def merge_views(found: Sequence[tuple[View, list[Row]]], overlap: float) -> list[Row]:
    """One image's rows, the surest first. `overlap` is the least that its tiles share, as a share of their side."""
    views = [view for view, _ in found]
    if len(views) == 1:
        return found[0][1]
    interiors = np.array([_interior(view) for view in views])
    tiles = interiors[np.isfinite(interiors).any(axis=1)]
    x1, y1, x2, y2 = views[0].region
    always_whole = overlap * max(x2 - x1, y2 - y1)
    parts = [
        _worth_keeping(*pair, interior, tiles, always_whole) for pair, interior in zip(found, interiors, strict=True)
    ]
    return sorted((_one_object(group, parts) for group in _groups(parts)), key=lambda row: -row["score"])


def _interior(view: View) -> np.ndarray:
    """What a box has to stay within to be whole. At the image's own edges there is no limit."""
    region, (height, width) = np.array(view.region), view.original
    inward = np.array([1, 1, -1, -1])
    margin = max(2, _EDGE_SHARE * (region[2:] - region[:2]).max())
    return np.where(region == (0, 0, width, height), -inward * np.inf, region + inward * margin)


def _worth_keeping(view: View, rows: list[Row], interior: np.ndarray, tiles: np.ndarray, always_whole: float) -> _Found:
    """Leaves out a piece that another tile sees more of, and the whole image's blurred view of a small object."""
    boxes = _corners(rows)
    cut = ~_within(boxes, interior[None])[:, 0]
    if np.isfinite(interior).any():
        keep = ~(cut & _within(boxes, tiles).any(axis=1))
    else:
        keep = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) > always_whole
    return _Found(view, [row for row, kept in zip(rows, keep, strict=True) if kept], boxes[keep], cut[keep])


def _groups(parts: list[_Found]) -> list[list[Member]]:
    """The surest links first. A group takes one detection from a view, which has told its own objects apart."""
    groups = {(v, n): [(v, n)] for v, part in enumerate(parts) for n in range(len(part.rows))}
    for _, first, second in sorted(_links(parts), reverse=True):
        own, other = groups[first], groups[second]
        if not {view for view, _ in own} & {view for view, _ in other}:
            own += other
            groups |= dict.fromkeys(other, own)
    return [group for member, group in groups.items() if group[0] == member]


def _links(parts: list[_Found]) -> Iterator[tuple[float, Member, Member]]:
    regions = np.array([part.view.region for part in parts])
    for a, first in enumerate(parts):
        shared = _clipped(regions, regions[a])
        for b in np.flatnonzero(_areas(shared)[:a] > 0).tolist() if first.rows else ():
            second = parts[b]
            ours, theirs = (np.flatnonzero(_areas(_clipped(p.boxes, shared[b])) > 0) for p in (first, second))
            if not len(ours) or not len(theirs):
                continue
            rows, others = [first.rows[n] for n in ours], [second.rows[n] for n in theirs]
            overlaps = _iou_within(shared[b], rows, others, first.view)
            least = np.where(first.cut[ours, None] | second.cut[theirs], _SAME_IOU_OF_PIECES, _SAME_IOU)
            for i, j in np.argwhere(overlaps >= least).tolist():
                if rows[i]["category_id"] == others[j]["category_id"]:
                    strength = overlaps[i, j] * rows[i]["score"] * others[j]["score"]
                    yield strength, (a, int(ours[i])), (b, int(theirs[j]))


def _iou_within(region: np.ndarray, rows: list[Row], others: list[Row], view: View) -> np.ndarray:
    """Of the boxes or of the masks, whichever agree more. Only masks show that a slanting object's pieces fit."""
    boxes = (_as_coco(_clipped(_corners(side), region)) for side in (rows, others))
    overlaps = coco_mask.iou(*boxes, [0] * len(others))
    if "segmentation" not in rows[0]:
        return overlaps
    (frame,) = coco_mask.frPyObjects(_as_coco(region[None].astype(float)), *view.original)
    masks = ([coco_mask.merge([row["segmentation"], frame], intersect=True) for row in side] for side in (rows, others))
    return np.maximum(overlaps, coco_mask.iou(*masks, [0] * len(others)))


def _one_object(group: list[Member], parts: list[_Found]) -> Row:
    whole: list[Row] = []
    pieces: list[Row] = []
    from_afar: list[Row] = []
    for view, number in group:
        part = parts[view]
        (from_afar if not part.is_tile else pieces if part.cut[number] else whole).append(part.rows[number])
    if whole or not pieces:
        return max(whole or from_afar, key=lambda row: row["score"])
    corners, best = _corners(pieces), max(pieces + from_afar, key=lambda row: row["score"])
    box = _as_coco(np.r_[corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)][None])
    # The pieces are sharper, unless a tile has missed its part.
    if from_afar and coco_mask.iou(box, _as_coco(_corners(from_afar[:1])), [0])[0, 0] < _COVERED_IOU:
        return from_afar[0] | {"score": best["score"]}
    joined: dict[str, Any] = {"bbox": box[0].round(3).tolist()}
    if "segmentation" in best:
        mask = coco_mask.merge([row["segmentation"] for row in pieces])
        joined["segmentation"] = {"size": mask["size"], "counts": mask["counts"].decode()}
    return best | joined


def _corners(rows: list[Row]) -> np.ndarray:
    boxes = np.array([row["bbox"] for row in rows], float).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _as_coco(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _clipped(boxes: np.ndarray, region: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def _within(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """(boxes, regions) bool."""
    return np.all((boxes[:, None, :2] >= regions[:, :2]) & (boxes[:, None, 2:] <= regions[:, 2:]), axis=2)
