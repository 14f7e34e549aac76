"""Merging the detections of an image's tiles, so that an object on a seam is found once and whole.

Two views can only be compared where both look. Detections that agree there are one object. It keeps the best of them
that no tile's edge has cut. Without one it keeps the union of its pieces, but only if that sharpens what the pass over
the whole image saw: a tile that shows a corner of an object often mistakes its shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detfit.images.views import View
from detfit.structures.rle import rle_edges, rle_of
from detfit.structures.rows import Row, corners_of
from detfit.structures.run_lengths import area_of, cropped, iou_of, union_of

_EDGE_SHARE = 0.01  # of a tile's side: a box that ends this near its edge counts as cut
_SAME_IOU = 0.5
_SAME_IOU_OF_PIECES = 0.3  # a piece's box spans what lies outside the shared region too
_COVERED_IOU = 0.7
_BLUR_SHARE, _BLUR_PIXELS = 1 / 56, 1.5  # of the whole image's pass: half a mask's cell, and pixels of its input
_FRAGMENT_SHARE = 0.7  # of its area, within another object

Member = tuple[int, int]
"""A view's number, and the number of a detection in it."""


class _Object(NamedTuple):
    row: Row
    box: np.ndarray  # x1 y1 x2 y2
    edges: np.ndarray | None
    view: View
    cut: bool


@dataclass(frozen=True)
class _Found:
    """One view's detections, in the image's pixels."""

    view: View
    objects: list[_Object]
    boxes: np.ndarray


def merge_views(found: Sequence[tuple[View, list[Row]]], overlap: float, whole_pixel: float) -> list[Row]:
    """One image's rows, the surest first.

    Args:
        overlap: The least that its tiles share, as a share of their side.
        whole_pixel: How many of the image's pixels make one in the pass over all of it.
    """
    if len(found) == 1:
        return found[0][1]
    found = sorted(found, key=lambda pair: (not pair[0].is_tile, pair[0].region[1::-1]))
    interiors = np.array([_interior(view) for view, _ in found])
    tiles = interiors[np.isfinite(interiors).any(axis=1)]
    always_whole = overlap * max(found[0][0].sides)
    parts = [_worth_keeping(*pair, own, tiles, always_whole) for pair, own in zip(found, interiors, strict=True)]
    groups = _groups(parts)
    objects = [_one_object(group, whole_pixel) for group in groups]
    large = [own for own, group in zip(objects, groups, strict=True) if not all(m.view.is_tile for m in group)]
    rows = [own.row for own in objects if not _is_fragment(own, large)]
    return sorted(rows, key=lambda row: -row["score"])


def _interior(view: View) -> np.ndarray:
    """What a box has to stay within to be whole. At the image's own edges there is no limit."""
    region, (height, width) = np.array(view.region), view.original
    inward = np.array([1, 1, -1, -1])
    margin = max(2, _EDGE_SHARE * max(view.sides))
    return np.where(region == (0, 0, width, height), -inward * np.inf, region + inward * margin)


def _worth_keeping(view: View, rows: list[Row], interior: np.ndarray, tiles: np.ndarray, always_whole: float) -> _Found:
    """Leaves out a piece that another tile sees more of, and the whole image's blurred view of a small object."""
    boxes = corners_of(rows)
    cut = ~_within(boxes, interior[None])[:, 0]
    if view.is_tile:
        keep = ~(cut & _within(boxes, tiles).any(axis=1))
    else:
        keep = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) > always_whole
    kept = np.flatnonzero(keep).tolist()
    rles = [rows[n]["segmentation"] for n in kept if "segmentation" in rows[n]]
    masks: Sequence[np.ndarray | None] = rle_edges(rles) if rles else [None for _ in kept]
    objects = [_Object(rows[n], boxes[n], edges, view, cut[n]) for n, edges in zip(kept, masks, strict=True)]
    return _Found(view, objects, boxes[keep])


def _groups(parts: list[_Found]) -> list[list[_Object]]:
    """The surest links first. A group takes one detection from a view, which has told its own objects apart."""
    groups = {(v, n): [(v, n)] for v, part in enumerate(parts) for n in range(len(part.objects))}
    for _, first, second in sorted(_links(parts), reverse=True):
        own, other = groups[first], groups[second]
        if not {view for view, _ in own} & {view for view, _ in other}:
            own += other
            groups |= dict.fromkeys(other, own)
    return [[parts[v].objects[n] for v, n in group] for member, group in groups.items() if group[0] == member]


def _links(parts: list[_Found]) -> Iterator[tuple[float, Member, Member]]:
    regions = np.array([part.view.region for part in parts])
    for a, first in enumerate(parts):
        shared = _clipped(regions, regions[a])
        for b in np.flatnonzero(_areas(shared)[:a] > 0).tolist() if first.objects else ():
            for i, j, overlap in _pairs(first, parts[b], shared[b]):
                own, other = first.objects[i], parts[b].objects[j]
                if overlap >= (_SAME_IOU_OF_PIECES if own.cut or other.cut else _SAME_IOU):
                    yield overlap * own.row["score"] * other.row["score"], (a, i), (b, j)


def _pairs(first: _Found, second: _Found, region: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Detections of one class that meet in `region`, with the IoU there of their boxes or of their masks, whichever
    agree more. Only masks show that a slanting object's pieces fit.
    """
    boxes = [_clipped(side.boxes, region) for side in (first, second)]
    ours, theirs = (np.flatnonzero(_areas(own) > 0) for own in boxes)
    overlaps = _box_iou(boxes[0][ours, None], boxes[1][theirs])
    for i, j in np.argwhere(overlaps > 0).tolist():
        own, other, overlap = first.objects[ours[i]], second.objects[theirs[j]], overlaps[i, j]
        if own.row["category_id"] != other.row["category_id"]:
            continue
        if own.edges is not None and other.edges is not None:
            masks = (cropped(edges, first.view.original[0], region) for edges in (own.edges, other.edges))
            overlap = max(overlap, iou_of(*masks))
        yield int(ours[i]), int(theirs[j]), overlap


def _one_object(group: list[_Object], whole_pixel: float) -> _Object:
    pieces = [own for own in group if own.view.is_tile]
    whole = [own for own in pieces if not own.cut]
    from_afar = next((own for own in group if not own.view.is_tile), None)
    if from_afar is None:
        return _surest(whole) if whole else _joined(pieces)
    blur = np.maximum(_BLUR_SHARE * (from_afar.box[2:] - from_afar.box[:2]), _BLUR_PIXELS * whole_pixel)
    # A tile that cannot show all of the object may still take a part for the whole.
    core = (from_afar.box + np.r_[blur, -blur])[None]
    if whole := [own for own in whole if _within(core, np.array([own.view.region])).all()]:
        return _surest(whole)
    best = _joined(pieces) if pieces and _sharpens(_joined(pieces), from_afar, blur) else from_afar
    return best._replace(row=best.row | {"score": _surest(group).row["score"]}, cut=False)


def _surest(objects: list[_Object]) -> _Object:
    return max(objects, key=lambda own: own.row["score"])


def _joined(pieces: list[_Object]) -> _Object:
    best, corners = _surest(pieces), np.array([own.box for own in pieces])
    box = np.r_[corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)]
    row = best.row | {"bbox": np.r_[box[:2], box[2:] - box[:2]].round(3).tolist()}
    if best.edges is None:
        return best._replace(row=row, box=box)
    edges = union_of([own.edges for own in pieces if own.edges is not None])
    return best._replace(row=row | {"segmentation": rle_of(edges, best.view.original)}, box=box, edges=edges)


def _sharpens(joined: _Object, from_afar: _Object, blur: np.ndarray) -> bool:
    """Whether it differs from `from_afar` no more than that does from itself when it is moved by its `blur`.

    So a thick object's pieces have to fit closely, and a crack's need not.
    """
    box_iou = _box_iou(joined.box, from_afar.box)
    if joined.edges is None or from_afar.edges is None:
        return bool(box_iou >= _box_iou(from_afar.box + np.tile(blur, 2), from_afar.box))
    (across, down), height = np.rint(blur).astype(int), joined.view.original[0]
    moved = min(iou_of(from_afar.edges + across * height + step, from_afar.edges) for step in (down, -down))
    return bool(box_iou >= _COVERED_IOU) and iou_of(joined.edges, from_afar.edges) >= moved


def _is_fragment(own: _Object, large: list[_Object]) -> bool:
    """Pieces that lie in an object which the whole image's pass found, where that pass saw nothing like them."""
    if not own.cut:
        return False
    for other in large:
        if 2 * other.row["score"] < own.row["score"] or not _areas(_clipped(own.box, other.box)):
            continue
        if own.edges is None or other.edges is None:
            area, inside = float(_areas(own.box)), float(_areas(_clipped(own.box, other.box)))
        else:
            area = area_of(own.edges)
            inside = area + area_of(other.edges) - area_of(union_of([own.edges, other.edges]))
        if inside >= _FRAGMENT_SHARE * area:
            return True
    return False


def _box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of (..., 4) boxes that broadcast."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(axis=-1)
    return shared / np.maximum(_areas(first) + _areas(second) - shared, 1e-9)


def _clipped(boxes: np.ndarray, region: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)


def _within(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """(boxes, regions) bool."""
    return np.all((boxes[:, None, :2] >= regions[:, :2]) & (boxes[:, None, 2:] <= regions[:, 2:]), axis=2)
