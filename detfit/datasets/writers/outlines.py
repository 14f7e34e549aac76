"""Masks as polygons, for formats that have no RLE and for people who drag corners."""

from collections.abc import Sequence
from functools import reduce

import contourpy
import numpy as np
import shapely

from detfit.structures.rle import Rle, rle_edges
from detfit.structures.run_lengths import bounds_of, window_of

Ring = np.ndarray
"""(N, 2) x, y. The last point is joined to the first."""

_TOLERANCES_PIXELS = (8, 4, 2, 1.4, 1, 0.7, 0.5)
_LEAST_IOU = 0.96
_SPECK_SHARE = 0.01


def trace(rle: Rle) -> list[shapely.Polygon]:
    """The parts of a mask, with their holes. The outlines run between the pixels inside and those outside."""
    (edges,), height = rle_edges([rle]), rle["size"][0]
    if not len(edges):
        return []
    bounds = np.array(bounds_of(edges, height))
    contours = contourpy.contour_generator(z=np.pad(window_of(edges, height, bounds), 1), fill_type="OuterOffset")
    corner = bounds[:2] - 0.5  # the centre of the padding's first pixel
    parts = (np.split(points + corner, starts[1:-1]) for points, starts in zip(*contours.filled(0.5, 2), strict=True))
    return [shapely.Polygon(outer, holes).simplify(0) for outer, *holes in parts]


def simplify(parts: Sequence[shapely.Polygon]) -> list[shapely.Polygon]:
    """Drop specks and pinholes, and then as many corners as leave the shape nearly as it was."""
    speck = _SPECK_SHARE * max((part.area for part in parts), default=0)
    shape = shapely.union_all(
        [
            shapely.Polygon(part.exterior, [hole for hole in part.interiors if shapely.Polygon(hole).area >= speck])
            for part in parts
            if part.area >= speck
        ]
    )
    rough = (shape.simplify(tolerance) for tolerance in _TOLERANCES_PIXELS)
    close = (other for other in rough if other.is_valid and (other & shape).area >= _LEAST_IOU * (other | shape).area)
    return list(shapely.get_parts(next(close, shape)))


def as_ring(part: shapely.Polygon) -> Ring:
    """No format's polygons have holes, so each hole is joined to the outline."""
    return join([np.array(ring.coords)[:-1] for ring in (part.exterior, *part.interiors)])


def join(rings: Sequence[Ring]) -> Ring:
    """One ring, which goes to each further ring and back along the same line. That line encloses no pixel."""
    return reduce(_bridge, rings)


def shared_area(rings: Sequence[Ring]) -> float:
    shapes = shapely.make_valid([shapely.Polygon(ring) for ring in rings])
    return shapely.area(shapes).sum() - shapely.union_all(shapes).area


def _bridge(ring: Ring, other: Ring) -> Ring:
    tree = shapely.STRtree(shapely.points(other))
    pairs, distances = tree.query_nearest(shapely.points(ring), return_distance=True)
    here, there = pairs[:, distances.argmin()]
    return np.vstack([ring[: here + 1], other[there:], other[: there + 1], ring[here:]])
