"""Telling the values that somebody drew from those that JPEG, smoothing or a slip left, and mending the latter."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from detfit.datasets.class_masks.coding import Coding
from detfit.datasets.class_masks.scans import NOISE_LEVELS, Scan, Tally, blends
from detfit.datasets.formats.mask_files import Mask

NOISE_REACH = 2 * NOISE_LEVELS  # classes that are closer cannot be told from each other's noise
VOID_VALUES = (255, 65535)

_DRAWN_PIXELS, _DRAWN_SHARE = 32, 0.01  # of one mask; either makes a shape
_FEW_STRAYS = 8
_LOW_INDEX, _MOST_PLAIN_INDICES = 8, 64
_ROUNDING_LEVELS = 3
_NOTABLE_SHARE = 0.02  # of the pixels that do not have the commonest value
_SMOOTH_SHARE = 0.04  # a class of thin things has little that is not edge
_MOST_CANDIDATES = 4096
_AROUND = [(x * far, y * far) for far in (1, 2, 3, 5) for x, y in product((-1, 0, 1), repeat=2) if x or y]
_PIXELS_AT_ONCE = 2**16


class Census(NamedTuple):
    """The values of a dataset's masks."""

    pixels: dict[int, int]  # by value, the commonest first
    drawn: list[int]  # those that stand for something, in rising order
    are_indices: bool = False  # so that a value says nothing about those near it
    is_noisy: bool = False
    is_destroyed: bool = False  # by noise that is as large as the steps between the classes


def take_census(scans: Sequence[Scan], coding: Coding) -> Census:
    tally, has_shape = _summed(scans, coding)
    pixels = dict(zip(tally.values.tolist(), map(int, tally.pixels), strict=True))
    is_lossy = any(scan.is_lossy for scan in scans) and len(pixels) > 1
    if not coding.in_colours and _count_from_zero(pixels):
        return Census(pixels, sorted(pixels), are_indices=True, is_destroyed=is_lossy)
    is_narrow = coding.distances(tally.values, tally.values[:1]).max() <= NOISE_REACH
    has_noise = is_lossy or np.count_nonzero(~has_shape) > _FEW_STRAYS
    if has_noise and not is_narrow and not _has_close_areas(tally, has_shape, coding):
        return Census(pixels, sorted(set(_peaks(tally, has_shape, coding))), is_noisy=True)
    drawn = _without_rounding_errors(tally.values[has_shape].tolist(), pixels, coding)
    drawn += [value for value in pixels if value not in drawn][: max(0, 2 - len(drawn))]  # dots may be all there is
    are_indices = not coding.in_colours and sum(0 <= value < _LOW_INDEX for value in drawn) > 1
    if are_indices:  # then a value among the others is a class, however few pixels it has
        last = max(value for value in drawn if value not in VOID_VALUES)
        for value in sorted(pixels):
            if value <= last + 2:
                drawn.append(value)
                last = max(last, value)
    return Census(pixels, sorted(set(drawn)), are_indices, is_destroyed=is_lossy)


def nearest_values(mask: Mask, known: Sequence[int], coding: Coding, is_noisy: bool) -> tuple[np.ndarray, float]:
    """(height, width) positions in `known`, and the share of the pixels that are not near any of those values.

    Such a pixel goes by the values around it: the grey on an edge between 0 and 255 does not become the class 128.
    """
    (height, width), lengths = mask.size, np.diff(mask.edges)
    distinct, of_run = np.unique(coding.values(mask.values, mask), return_inverse=True)
    distances = coding.distances(distinct, known)
    is_far = (distances.min(axis=1) > NOISE_LEVELS)[of_run]
    is_doubtful = np.repeat(is_far | blends(mask) if is_noisy else is_far, lengths)
    nearest = np.repeat(distances.argmin(axis=1).astype(np.int16)[of_run], lengths)
    doubtful = np.flatnonzero(is_doubtful) if len(known) > 2 else np.zeros(0, np.int64)
    across, down = np.array(_AROUND).T
    for first in range(0, len(doubtful), _PIXELS_AT_ONCE):
        pixels = doubtful[first : first + _PIXELS_AT_ONCE]
        columns, rows = divmod(pixels[:, None], height)
        around = (columns + across).clip(0, width - 1) * height + (rows + down).clip(0, height - 1)
        costs = np.where(is_doubtful[around], np.inf, distances[of_run[mask.runs_at(pixels)][:, None], nearest[around]])
        best = around[np.arange(len(pixels)), costs.argmin(axis=1)]
        nearest[pixels] = nearest[np.where(is_doubtful[best], pixels, best)]
    return nearest.reshape(width, height).T, float(lengths[is_far].sum() / lengths.sum())


def _summed(scans: Sequence[Scan], coding: Coding) -> tuple[Tally, np.ndarray]:
    """Over all masks, the commonest value first. Also says of each value whether it makes a shape in any mask."""
    stored = np.concatenate([coding.values(scan.tally.values, scan) for scan in scans])
    values, places = np.unique(stored, return_inverse=True)
    _, *columns = zip(*(scan.tally for scan in scans), strict=True)
    sums = [np.bincount(places, np.concatenate(column)) for column in columns]
    shapes = [scan.tally.shaped >= min(_DRAWN_PIXELS, _DRAWN_SHARE * scan.size[0] * scan.size[1]) for scan in scans]
    tally = Tally(values, *sums)
    # On a smoothed edge, a few pixels of any value look like a shape.
    has_shape = (np.bincount(places, np.concatenate(shapes)) > 0) & (2 * tally.shaped >= tally.pixels)
    order = np.argsort(-tally.pixels, kind="stable")[:_MOST_CANDIDATES]
    return Tally(*(column[order] for column in tally)), has_shape[order]


def _count_from_zero(pixels: Mapping[int, int]) -> bool:
    """Whether the values are nearly all of 0, 1, 2 and so on, and those hold more of the foreground than void does."""
    low = [value for value in pixels if value not in VOID_VALUES]
    foreground = list(pixels)[1:]
    is_dense = len(low) > 1 and max(low) < _MOST_PLAIN_INDICES and len(low) >= 0.8 * max(low)
    return is_dense and 2 * sum(pixels[v] for v in foreground if v in low) > sum(pixels[v] for v in foreground)


def _without_rounding_errors(drawn: list[int], pixels: Mapping[int, int], coding: Coding) -> list[int]:
    """A little of 127 beside much of 128 is no class, where the classes are otherwise far apart."""
    if not coding.in_colours and all(0 <= value < _LOW_INDEX or value in VOID_VALUES for value in drawn):
        return drawn  # indices, however rare they are beside the void
    least = _NOTABLE_SHARE * sum(list(pixels.values())[1:])
    common = [value for value in drawn if pixels[value] >= least]
    is_close = coding.distances(drawn, common).min(axis=1, initial=255) <= _ROUNDING_LEVELS
    kept = [value for value, close in zip(drawn, is_close, strict=True) if value in common or not close]
    are_apart = np.count_nonzero(coding.distances(kept, kept) <= NOISE_REACH) == len(kept)
    return kept if are_apart else drawn


def _has_close_areas(tally: Tally, has_shape: np.ndarray, coding: Coding) -> bool:
    """Whether two values that each fill areas are within reach of each other's noise, as 1 and 2 are."""
    is_notable = tally.pixels >= _NOTABLE_SHARE * tally.pixels[1:].sum()
    areas = tally.values[has_shape & is_notable & (2 * tally.inner >= tally.pixels)]
    distances = coding.distances(areas, areas)
    # Two JPEG files can round one colour differently, which is no second class.
    least = np.where(coding.distances(areas, [0]) <= NOISE_REACH, 0, _ROUNDING_LEVELS)
    return bool(((least < distances) & (distances <= NOISE_REACH)).any())


def _peaks(tally: Tally, has_shape: np.ndarray, coding: Coding) -> list[int]:
    """The commonest value of each cluster that fills areas, and not only edges."""
    peaks: list[int] = []
    is_free = np.ones(len(tally.values), bool)
    for row, value in enumerate(tally.values.tolist()):
        if not is_free[row]:
            continue
        cluster = is_free & (coding.distances(tally.values, [value])[:, 0] <= NOISE_REACH)
        is_free &= ~cluster
        pixels, smooth = tally.pixels[cluster].sum(), tally.smooth[cluster].sum()
        is_clean_line = has_shape[row] and tally.shaped[row] >= 0.9 * pixels
        # The outer noise of a commoner value is smooth too.
        is_far = coding.distances([value], peaks).min(initial=255) > NOISE_REACH + NOISE_LEVELS
        is_apart = is_far or tally.inner[row] > pixels / 4
        if is_apart and (is_clean_line or smooth >= max(_DRAWN_PIXELS, _SMOOTH_SHARE * pixels)):
            peaks.append(_rounded(value, coding) if tally.pixels[row] < 0.99 * pixels else value)
    if len(peaks) == 1:  # thin lines on a background, which noise has dimmed
        farthest = int(tally.values[coding.distances(tally.values, peaks).argmax()])
        if not coding.in_colours and farthest <= 255:
            farthest = 255 if farthest > peaks[0] else 0
        peaks.append(farthest)
    return peaks


def _rounded(value: int, coding: Coding) -> int:
    """JPEG turns pure red into (254, 0, 0)."""
    if value > 255 and not coding.in_colours:
        return value
    levels = (value >> shift & 0xFF for shift in (16, 8, 0))
    usual = (0, 64, 128, 192, 255)
    return int.from_bytes(bytes(next((u for u in usual if abs(u - own) <= _ROUNDING_LEVELS), own) for own in levels))
