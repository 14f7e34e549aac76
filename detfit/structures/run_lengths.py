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


def window_of(edges: np.ndarray, height: int, box: np.ndarray) -> np.ndarray:
    """The pixels of a mask within the whole numbers x1 y1 x2 y2, as uint8. The rest of it is never drawn."""
    x1, y1, x2, y2 = box
    columns, rows = divmod(edges, height)
    places = ((columns - x1) * (y2 - y1) + (rows - y1).clip(0, y2 - y1)).clip(0, (x2 - x1) * (y2 - y1))
    runs = np.diff(places, prepend=0, append=(x2 - x1) * (y2 - y1))
    return np.resize(np.array([0, 1], np.uint8), len(runs)).repeat(runs).reshape(x2 - x1, y2 - y1).T


def joined(masks: list[np.ndarray], spacing: int) -> np.ndarray:
    """One rising list for several masks, each `spacing` further on. That has to exceed a mask's pixels."""
    return np.concatenate([np.zeros(0, np.int64), *(edges + n * spacing for n, edges in enumerate(masks))])
