"""Matching a legend to the values that the masks have."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from detfit.datasets.class_masks.coding import Coding
from detfit.datasets.class_masks.legends import Entry, Legend
from detfit.datasets.class_masks.noise import NOISE_REACH, Census
from detfit.datasets.class_masks.scans import NOISE_LEVELS
from detfit.datasets.numbering import background_of, is_background

_VOID_NAME = re.compile(r"[\W_]*(void|unlabell?ed|ignored?|ignore.?index|no.?data|don.?t.?care)[\W_]*", re.IGNORECASE)


def is_void_name(name: str) -> bool:
    return _VOID_NAME.fullmatch(name) is not None


def names_by_value(legend: Legend, census: Census, coding: Coding, ignored: Collection[int]) -> dict[int, str]:
    """Every class of the legend, or nothing if it is not for these masks. It need not name the `ignored` values."""
    entries = legend.entries
    by_value = {entry.value: entry.name for entry in entries if entry.value is not None}
    options = [] if coding.in_colours else [by_value]
    options.append(_by_colour(entries, census, coding))
    if not (coding.in_colours or by_value or census.is_noisy):
        options.append(_by_position(entries, census, ignored))
    if not census.are_indices and max(by_value, default=0) <= len(entries):
        options += _by_order(entries, census, coding, ignored)
    best = max(options, key=lambda names: (count_named(names, census, coding, ignored), bool(names)))
    has_foreground = set(census.drawn) - {0, *ignored}
    return {} if has_foreground and legend.is_complete and not count_named(best, census, coding, ignored) else best


def may_lack_background(legend: Legend, names: Mapping[int, str], census: Census) -> bool:
    """A bare list without a background, whose first name has fallen to a 0 that covers most of the pixels."""
    is_bare = not any(entry.has_key for entry in legend.entries)
    is_ground = 2 * census.pixels.get(0, 0) > sum(census.pixels.values())
    return (
        is_bare and is_ground and 0 in names and not is_void_name(names[0]) and background_of([*names.values()]) is None
    )


def count_named(names: Mapping[int, str], census: Census, coding: Coding, ignored: Collection[int]) -> int:
    """0 does not count, since every legend has it."""
    return len(names.keys() & (set(shown_values(names, census, coding)) - {0, *ignored}))


def shown_values(names: Mapping[int, str], census: Census, coding: Coding) -> list[int]:
    """The drawn values. One that noise has moved a little from a named value is that value."""
    if not census.is_noisy or not names:
        return census.drawn
    known, distances = list(names), coding.distances(census.drawn, list(names))
    pairs = zip(census.drawn, distances, strict=True)
    return [known[own.argmin()] if own.min() <= NOISE_REACH + NOISE_LEVELS else value for value, own in pairs]


def _by_colour(entries: Sequence[Entry], census: Census, coding: Coding) -> dict[int, str]:
    by_colour = {entry.colour: entry.name for entry in entries if entry.colour is not None}
    if coding.in_colours:
        return by_colour
    names, spare = {}, (value for value in count(1) if value not in census.pixels)
    for colour, name in by_colour.items():
        values = [value for value in range(256) if coding.colour_of(value) == colour]
        for value in [value for value in values if value in census.pixels] or values[:1]:
            names[value] = name
    for name in by_colour.values():  # a class whose colour the palette lacks
        if name not in names.values():
            names[next(value for value in spare if value not in names)] = name
    return names


def _by_position(entries: Sequence[Entry], census: Census, ignored: Collection[int]) -> dict[int, str]:
    """From 0, or from 1 if the list leaves out a background that the masks have at 0."""
    names, shown = [entry.name for entry in entries], set(census.drawn).difference(ignored)
    may_lack_zero = not any(map(is_background, names)) and not is_void_name(names[0])
    starts_at_one = (
        may_lack_zero and max(shown, default=0) == len(names) and (0 not in shown or next(iter(census.pixels)) == 0)
    )
    return dict(enumerate(names, 1 if starts_at_one else 0))


def _by_order(
    entries: Sequence[Entry], census: Census, coding: Coding, ignored: Collection[int]
) -> list[dict[int, str]]:
    """The names of 0, 1 and 2 for the values 0, 128 and 255. Colours have no order, but for black and one other."""
    if coding.in_colours and (len(census.drawn) != 2 or census.drawn[0] != 0):
        return []
    in_order = sorted(entries, key=lambda entry: (not is_background(entry.name), entry.value or 0))
    names, shown = [entry.name for entry in in_order], [value for value in census.drawn if value not in ignored]
    choices = [census.drawn, shown]
    if not is_background(names[0]):
        choices.append([value for value in shown if value])
    return [dict(zip(values, names, strict=True)) for values in choices if len(values) == len(names)]
