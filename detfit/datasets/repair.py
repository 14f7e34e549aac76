"""From raw objects to sound ones. Repairs happen in memory, and each is counted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.formats.raw import RawObject, RawSplit
from detfit.datasets.index import Objects, Ragged
from detfit.datasets.masks import checked_rle
from detfit.datasets.problems import Problems

# COCO's own boxes stray by fractions of a pixel. Leaving those alone keeps scores equal to pycocotools'.
_EDGE_TOLERANCE_PIXELS = 1.0
_CONTRADICTION_PIXELS = 2.0
_CONTRADICTION_IOU = 0.7
_FARTHEST_POINT_IN_SIDES = 10
_FEW_BOXES = 2
_LARGELY_INSIDE = 0.65  # of its area; under _CONTRADICTION_IOU, by which a box may be smaller than its mask

_OBJECTS_AT_ONCE = 4096  # the arrays in between then stay in the processor's cache

Report = Callable[[str, np.ndarray], None]


@dataclass
class _MaskFacts:
    corners: np.ndarray  # (M, 4) x1 y1 x2 y2; NaN without a mask
    areas: np.ndarray


def repair_objects(raw_split: RawSplit, positions: np.ndarray, sizes: np.ndarray, problems: Problems) -> Objects:
    """`positions` maps the raw images into `sizes`. The labels returned are positions in its categories."""
    images = positions[np.array([item.image for item in raw_split.objects], np.int64)]
    kept = np.flatnonzero(images >= 0)
    items, images = [raw_split.objects[row] for row in kept.tolist()], images[kept]

    def report(kind: str, rows: np.ndarray, first: int = 0) -> None:
        problems.add_many(kind, len(rows), (raw_split.place_of(items[first + row]) for row in rows))

    pieces = [slice(first, first + _OBJECTS_AT_ONCE) for first in range(0, max(1, len(items)), _OBJECTS_AT_ONCE)]
    turn = problems.repairs("negative_extent")
    repaired = [_objects(items[p], images[p], sizes, raw_split, turn, partial(report, first=p.start)) for p in pieces]
    objects = Objects.concatenate([piece for piece, _ in repaired])
    sound = ~np.isnan(objects.boxes).any(axis=1)
    report("empty_box", np.flatnonzero(~sound))
    _judge_coordinates(objects, sum(outside for _, outside in repaired), raw_split, problems)
    if problems.repairs(kind := "duplicate_annotation" if raw_split.has_ids else "duplicate"):
        repeats = _duplicates(objects)
        report(kind, repeats)
        sound[repeats] = False
    if objects.has_mask.any():
        report("box_only", np.flatnonzero(sound & ~objects.has_mask))
    by_image = np.argsort(images, kind="stable")
    return objects.take(by_image[sound[by_image]])


def objects_as_given(raw_split: RawSplit, positions: np.ndarray, sizes: np.ndarray, problems: Problems) -> Objects:
    """Only what an object lacks is derived. What cannot be scored at all, such as a damaged mask, is dropped."""
    items = raw_split.objects
    images = positions[np.array([item.image for item in items], np.int64)]

    def report(kind: str, rows: np.ndarray) -> None:
        problems.add_many(kind, len(rows), (raw_split.place_of(items[row]) for row in rows))

    facts = _MaskFacts(np.full((len(items), 4), np.nan), np.zeros(len(items)))
    polygons = _polygons(items, sizes[images][:, ::-1].astype(np.float64), None, facts, report)
    rles = _rles(items, sizes[images], facts, report)
    boxes = np.array([item.box for item in items], np.float64).reshape(-1, 4)
    around_masks = np.hstack([facts.corners[:, :2], facts.corners[:, 2:] - facts.corners[:, :2]])
    boxes = np.where(np.isfinite(boxes).all(axis=1, keepdims=True), boxes, around_masks)
    areas = np.array([item.area for item in items], np.float64)
    areas = np.where(np.isfinite(areas), areas, np.where(facts.areas > 0, facts.areas, boxes[:, 2] * boxes[:, 3]))
    labels, crowd = np.array([item.category for item in items], np.int64), np.array([i.crowd for i in items], bool)
    has_box, by_image = ~np.isnan(boxes[:, 0]), np.argsort(images, kind="stable")
    report("empty_box", np.flatnonzero(~has_box))
    return Objects(images, labels, boxes, areas, crowd, polygons, rles).take(by_image[has_box[by_image]])


def _judge_coordinates(objects: Objects, outside: int, raw_split: RawSplit, problems: Problems) -> None:
    """A few such boxes are slips. When most are, the file means its numbers another way or describes other images."""
    tiny = int((objects.boxes[:, 2:].min(axis=1) < 1).sum())
    for kind, count in (("mostly_tiny", tiny), ("mostly_clipped", outside)):
        if count > max(_FEW_BOXES, len(objects.boxes) / 2):
            problems.add_many(kind, count, [str(raw_split.origin)])


def _duplicates(objects: Objects) -> np.ndarray:
    """The rows that repeat an earlier one exactly."""
    order = np.lexsort((objects.boxes[:, 0], objects.images))
    same = (np.diff(objects.images[order]) == 0) & (np.diff(objects.boxes[order, 0]) == 0)
    suspects = np.union1d(order[:-1][same], order[1:][same])
    columns = (objects.images, objects.labels, objects.boxes, objects.crowd)
    first: dict[tuple[bytes, ...], int] = {}
    for row in suspects.tolist():
        values = (*(column[row] for column in columns), objects.polygons.row(row), objects.rles.row(row))
        first.setdefault(tuple(value.tobytes() for value in values), row)
    return np.setdiff1d(suspects, list(first.values())).astype(np.int64)


def _objects(
    items: Sequence[RawObject], images: np.ndarray, sizes: np.ndarray, raw_split: RawSplit, turn: bool, report: Report
) -> tuple[Objects, int]:
    """An object of which nothing is left gets a box of NaN. Also returns how many lie largely outside their image."""
    frames = sizes[images][:, ::-1].astype(np.float64)  # width, height
    scales = frames if raw_split.normalised else None
    facts = _MaskFacts(np.full((len(items), 4), np.nan), np.zeros(len(items)))
    polygons = _polygons(items, frames, scales, facts, report)
    rles = _rles(items, sizes[images], facts, report)
    boxes = np.array([item.box for item in items], np.float64).reshape(-1, 4)
    with np.errstate(all="ignore"):
        if turn:
            report("negative_extent", np.flatnonzero((boxes[:, 2:] < 0).any(axis=1)))
            boxes = np.hstack([boxes[:, :2] + boxes[:, 2:].clip(max=0), np.abs(boxes[:, 2:])])
        given = boxes if scales is None else boxes * np.tile(scales, 2)
        boxes = _boxes(given, frames, facts, raw_split.minimal, report)
        whole = np.where(np.isnan(facts.corners[:, 0]), given[:, 2] * given[:, 3], _area(facts.corners))
        outside = int(np.sum(~(boxes[:, 2] * boxes[:, 3] >= _LARGELY_INSIDE * whole)))
        areas = np.array([item.area for item in items], np.float64)
        derived = np.where(facts.areas > 0, facts.areas, boxes[:, 2] * boxes[:, 3])
        areas = np.where(np.isfinite(areas) & (areas > 0), areas, derived)
    labels = np.array([item.category for item in items], np.int64)
    crowd = np.array([item.crowd for item in items], bool)
    return Objects(images, labels, boxes, areas, crowd, polygons, rles), outside


def _polygons(
    items: Sequence[RawObject], frames: np.ndarray, scales: np.ndarray | None, facts: _MaskFacts, report: Report
) -> Ragged:
    parts = [part for item in items for part in item.polygons]
    owners = np.repeat(np.arange(len(items)), [len(item.polygons) for item in items])
    lengths = np.array([len(part) for part in parts], np.int64) // np.float64().itemsize
    whole = (lengths >= 6) & (lengths % 2 == 0)
    report("bad_polygon", owners[~whole])
    owners, lengths = owners[whole], lengths[whole]
    if not len(owners):
        return Ragged.from_lengths(np.zeros(0), np.zeros(len(items), np.int64))
    points = np.frombuffer(b"".join(compress(parts, whole.tolist()))).reshape(-1, 2)
    counts = lengths // 2
    if scales is not None:
        points = points * np.repeat(scales[owners], counts, axis=0)

    starts = np.cumsum(counts) - counts
    corners = np.column_stack([end.reduceat(axis, starts) for end in (np.minimum, np.maximum) for axis in points.T])
    # The rasteriser walks along every edge, so one wild point could take all the memory there is.
    sane = np.abs(corners).max(axis=1) <= _FARTHEST_POINT_IN_SIDES * frames[owners].max(axis=1)
    if not sane.all():
        report("bad_polygon", owners[~sane])
        points, owners, counts, corners = points[np.repeat(sane, counts)], owners[sane], counts[sane], corners[sane]
        starts = np.cumsum(counts) - counts

    np.fmin.at(facts.corners[:, :2], owners, corners[:, :2])
    np.fmax.at(facts.corners[:, 2:], owners, corners[:, 2:])
    if len(owners):
        following = np.roll(points, -1, axis=0)
        following[starts + counts - 1] = points[starts]
        shoelace = np.add.reduceat(points[:, 0] * following[:, 1] - points[:, 1] * following[:, 0], starts)
        np.add.at(facts.areas, owners, np.abs(shoelace) / 2)
    values = np.insert(points.ravel(), 2 * (starts + counts), np.nan)
    return Ragged.from_lengths(values, np.bincount(owners, 2 * counts + 1, len(items)).astype(np.int64))


def _rles(items: Sequence[RawObject], sizes: np.ndarray, facts: _MaskFacts, report: Report) -> Ragged:
    strings, damaged = [""] * len(items), []
    for row, item in enumerate(items):
        if item.rle is None:
            continue
        height, width = sizes[row].tolist()
        fits = item.rle.size is None or list(item.rle.size) == [height, width]
        rle = checked_rle(item.rle.counts, (height, width)) if fits else None
        if rle is None or not (area := coco_mask.area(rle)):
            damaged.append(row)
            continue
        x, y, box_width, box_height = coco_mask.toBbox(rle)
        strings[row], facts.corners[row], facts.areas[row] = rle["counts"], (x, y, x + box_width, y + box_height), area
    report("bad_rle", np.array(damaged, np.int64))
    return Ragged.from_strings(strings)


def _boxes(boxes: np.ndarray, frames: np.ndarray, facts: _MaskFacts, minimal: bool, report: Report) -> np.ndarray:
    """Final x, y, width, height: the given numbers where they are sound, and NaN where nothing is left."""
    limits = np.tile(frames, 2)
    given = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    has_mask, has_box = ~np.isnan(facts.corners[:, 0]), np.isfinite(given).all(axis=1)

    inside, mask_inside = given.clip(0, limits), facts.corners.clip(0, limits)
    shared = _area(np.hstack([np.maximum(inside, mask_inside)[:, :2], np.minimum(inside, mask_inside)[:, 2:]]))
    overlaps = shared >= _CONTRADICTION_IOU * (_area(inside) + _area(mask_inside) - shared)
    close = (np.abs(inside - mask_inside).max(axis=1) <= _CONTRADICTION_PIXELS) & (_area(inside) > 0)
    derived, recomputed = has_mask & ~has_box, has_mask & has_box & ~overlaps & ~close
    corners = np.where((derived | recomputed)[:, None], facts.corners, given)

    visible = (_area(corners.clip(0, limits)) > 0) & (has_box | has_mask)
    clipped = visible & (np.abs(corners - corners.clip(0, limits)).max(axis=1) >= _EDGE_TOLERANCE_PIXELS)
    if not minimal:
        report("derived_box", np.flatnonzero(derived & visible))
    report("recomputed_box", np.flatnonzero(recomputed & visible))
    report("clipped_box", np.flatnonzero(clipped))

    corners = corners.clip(0, limits)
    changed = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    return np.where(visible[:, None], np.where((derived | recomputed | clipped)[:, None], changed, boxes), np.nan)


def _area(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).clip(min=0).prod(axis=1)
