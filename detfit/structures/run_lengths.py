"""Masks as their edges: the places, counted down the columns as in COCO's RLE, where a mask switches on or off.

A mask has an even number of edges, in rising order. A pixel is inside if an odd number of them are at or before it.
"""

import numpy as np


def edges_of(pixels: np.ndarray) -> np.ndarray:
    """Of one (height, width) mask."""
    return np.flatnonzero(np.diff(pixels.ravel(order="F") > 0, prepend=False, append=False))


def bounds_of(edges: np.ndarray, height: int) -> tuple[int, int, int, int]:
    """x1 y1 x2 y2 around a mask that is not empty."""
    (first_columns, first_rows), (last_columns, last_rows) = divmod(edges[::2], height), divmod(edges[1::2] - 1, height)
    wraps = (first_columns != last_columns).any()
    top, bottom = (0, height) if wraps else (first_rows.min(), last_rows.max() + 1)
    return first_columns[0], top, last_columns[-1] + 1, bottom


def area_of(edges: np.ndarray) -> int:
    return int((edges[1::2] - edges[::2]).sum())


def iou_of(first: np.ndarray, second: np.ndarray) -> float:
    both, only_one = area_of(first) + area_of(second), area_of(np.sort(np.concatenate([first, second])))
    return (both - only_one) / max(1, both + only_one)


def union_of(masks: list[np.ndarray]) -> np.ndarray:
    places = np.concatenate([*(edges[::2] for edges in masks), *(edges[1::2] for edges in masks)])
    order = np.argsort(places, kind="stable")  # a start comes before an end at the same place, so the runs join
    depths = np.where(order < len(places) // 2, 1, -1).cumsum()
    return places[order][np.diff(depths > 0, prepend=False)]


def cropped(edges: np.ndarray, height: int, box: np.ndarray) -> np.ndarray:
    """A mask within the whole numbers x1 y1 x2 y2, counted down the columns of that box. Some runs may be empty."""
    x1, y1, x2, y2 = box
    columns, rows = divmod(edges, height)
    return ((columns - x1) * (y2 - y1) + (rows - y1).clip(0, y2 - y1)).clip(0, (x2 - x1) * (y2 - y1))


def window_of(edges: np.ndarray, height: int, box: np.ndarray) -> np.ndarray:
    """The pixels of a mask within the whole numbers x1 y1 x2 y2, as uint8. The rest of it is never drawn."""
    x1, y1, x2, y2 = box
    runs = np.diff(cropped(edges, height, box), prepend=0, append=(x2 - x1) * (y2 - y1))
    return np.resize(np.array([0, 1], np.uint8), len(runs)).repeat(runs).reshape(x2 - x1, y2 - y1).T


def joined(masks: list[np.ndarray], spacing: int) -> np.ndarray:
    """One rising list for several masks, each `spacing` further on. That has to exceed a mask's pixels."""
    return np.concatenate([np.zeros(0, np.int64), *(edges + n * spacing for n, edges in enumerate(masks))])
