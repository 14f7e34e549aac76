"""What each value of a dataset's masks stands for: a class, or pixels that are ignored."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from detfit.config.data import Data
from detfit.datasets.class_masks.coding import Coding
from detfit.datasets.class_masks.legends import Legend, colour_in
from detfit.datasets.class_masks.naming import (
    count_named,
    is_void_name,
    may_lack_background,
    names_by_value,
    shown_values,
)
from detfit.datasets.class_masks.noise import VOID_VALUES, Census, take_census
from detfit.datasets.class_masks.scans import Scan
from detfit.datasets.class_masks.standard_legends import standard_legend
from detfit.datasets.formats.mask_files import GREY
from detfit.datasets.formats.raw import RawCategory
from detfit.datasets.formats.shapes import UNNAMED_CLASS
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.messages import listing

IGNORED = -1  # in place of a label
MOST_CLASSES = 1000

_MOST_VOID_FOR_A_PIXEL = 50
_VOC_VOID = 0xE0E0C0
_VOID_GAPS = 4  # 255 is void if it is this many times further from the other values than they are from each other


class Classes(NamedTuple):
    coding: Coding
    census: Census
    categories: list[RawCategory]
    labels: dict[int, int]  # by value; any other value is a stray one


def find_classes(scans: Mapping[str, Scan], legends: Sequence[Legend], config: Data, problems: Problems) -> Classes:
    """`scans` has those of all splits, by the mask's name, so that a value means the same in each."""
    coding = Coding.of(list(scans.values()))
    census = take_census(list(scans.values()), coding)
    if not problems.repairs("stray_value"):
        census = Census(census.pixels, sorted(census.pixels), census.are_indices)
    _require_usable(census, scans)
    typed = [] if config.ignore_index in ("auto", None) else _as_list(config.ignore_index, coding)
    ignored, void = _typed_values(typed, census, coding), _void_by_value(census, coding)
    legend, names = _legend(legends, list(scans), census, coding, ignored | void, problems)
    shown = shown_values(names, census, coding)
    if legend and may_lack_background(legend, names, census):
        problems.add("first_class_is_0", f"0 is {names[0]} in {legend.file}")
    unnamed = [value for value in shown if value not in names and value not in ignored]
    by_mask = {file: set(coding.values(scan.tally.values, scan).tolist()) for file, scan in scans.items()}
    if legend and legend.is_complete:
        if 0 in unnamed:
            names[0] = "background"
            problems.add("unlisted_background", legend.file)
        if not coding.in_colours:
            void.update(value for value in unnamed if value in VOID_VALUES)
        strangers = [value for value in unnamed if value not in names and value not in void]
        examples = (f"{coding.user_id(value)} is not in {legend.file}" for value in strangers)
        problems.add_many("unnamed_value", len(strangers), examples)
        if problems.repairs("unnamed_value"):
            ignored.update(strangers)
    elif not legend and _merges_objects(by_mask, void, problems):
        names = {value: UNNAMED_CLASS for value in census.pixels if value and value not in void}
    if config.ignore_index == "auto" and 255 in unnamed and _merges_1_and_255(by_mask, census, problems):
        names[1] = names[255] = names.get(1, "1")
    void -= names.keys()
    for value in [*shown, *sorted(ignored)]:
        names.setdefault(value, str(coding.user_id(value)))
    if config.ignore_index == "auto":
        void |= _void_by_name(names, void, legend)
        present = sorted(void.intersection(shown))
        problems.add_many("ignored_value", len(present), (_described(value, names, coding) for value in present))
        ignored |= void
    ignored |= _typed_names(typed, names, is_only_source=not config.sources)
    return Classes(coding, census, *_numbered(names, ignored, coding))


def _require_usable(census: Census, scans: Mapping[str, Scan]) -> None:
    if census.is_destroyed:
        example = next(file for file, scan in scans.items() if scan.is_lossy)
        raise UserError(
            f"Masks such as {example} are JPEG files, and their values are so close together that JPEG's noise has "
            "mixed up the classes. Export the masks again, as PNG."
        )
    if not census.drawn:
        raise UserError(
            f"Pictures such as {next(iter(scans))} were taken for class masks, but look like photographs. Name the "
            "folder of the masks with data.train.annotations, or set data.format to that of the annotations."
        )


def _void_by_value(census: Census, coding: Coding) -> set[int]:
    """Pascal VOC's outline colour, negative numbers, and 255 or 65535 where it stands apart from several classes."""
    void = {value for value in census.drawn if value < 0 or coding.colour_of(value) == _VOC_VOID}
    *others, last = [value for value in census.drawn if value >= 0] or [0]
    if coding.in_colours or last not in VOID_VALUES or len(others) < 2:
        return void
    if last - others[-1] > _VOID_GAPS * np.diff(others).max() or (census.are_indices and others[-1] < last - 1):
        void.add(last)
    return void


def _as_list(typed: object, coding: Coding) -> list[str]:
    """For masks in colours, three numbers are one colour."""
    items = typed if isinstance(typed, list) else [typed]
    if coding.in_colours and len(items) == 3 and all(isinstance(item, int) for item in items):
        return [",".join(map(str, items))]
    return [str(item) for item in items]


def _typed_values(typed: Sequence[str], census: Census, coding: Coding) -> set[int]:
    values = set()
    for item in typed:
        if re.fullmatch(r"-?\d{1,5}", item):
            values.add(int(item) * GREY if coding.in_colours else int(item))
        elif (colour := _typed_colour(item)) is not None:
            values.update(value for value in [*census.pixels, *census.drawn] if coding.colour_of(value) == colour)
    return values


def _typed_colour(item: str) -> int | None:
    return None if item.isalpha() else colour_in(item)  # `facade` is a name


def _typed_names(typed: Sequence[str], names: Mapping[int, str], is_only_source: bool) -> set[int]:
    values = set()
    for item in typed:
        if not re.fullmatch(r"-?\d{1,5}", item) and _typed_colour(item) is None:
            own = {value for value, name in names.items() if name.casefold() == item.casefold()}
            if not own and is_only_source:
                raise UserError(
                    f"data.ignore_index has {item!r}, which is no value, colour or class of these masks. Give a "
                    f"number, a colour such as '\"#ff0000\"', auto, null, or one of {listing(names.values(), 100)}."
                )
            values |= own
    return values


def _legend(
    legends: Sequence[Legend], masks: list[str], census: Census, coding: Coding, ignored: set[int], problems: Problems
) -> tuple[Legend | None, dict[int, str]]:
    """The legend that names the most of the values, with its names."""
    fitting = [(legend, names) for legend in legends if (names := names_by_value(legend, census, coding, ignored))]
    if fitting:
        return max(fitting, key=lambda pair: count_named(pair[1], census, coding, ignored))
    problems.add_many("unused_class_list", len(legends), (legend.file for legend in legends))
    standard = standard_legend(masks, census.drawn)
    names = names_by_value(standard, census, coding, ignored) if standard else {}
    return standard if names else None, names


def _merges_objects(by_mask: Mapping[str, set[int]], void: set[int], problems: Problems) -> bool:
    """Values that count each mask's objects from 1, as those of instance masks do, are no classes."""
    numbers = {file: values - void - {0} for file, values in by_mask.items()}
    counts = {len(own) for own in numbers.values() if own}
    are_counted = all(own == set(range(1, len(own) + 1)) for own in numbers.values())
    if problems.repairs("numbered_objects") or (are_counted and len(counts) >= 3 and max(counts) >= 4):
        problems.add_many("numbered_objects", len(numbers), numbers)
    return problems.repairs("numbered_objects")


def _merges_1_and_255(by_mask: Mapping[str, set[int]], census: Census, problems: Problems) -> bool:
    """Beside 0 and 1, 255 is void. But two tools may have saved one binary set, and then it is the class."""
    if census.drawn != [0, 1, 255]:
        return False
    white = [file for file, values in by_mask.items() if {0, 255} <= values]
    never_meet = len(white) > 1 and not any({1, 255} <= values for values in by_mask.values())
    if not never_meet and census.pixels[1] * _MOST_VOID_FOR_A_PIXEL > census.pixels[255]:
        return False
    problems.add_many("unclear_255", len(white), white)
    return problems.repairs("unclear_255")


def _void_by_name(names: Mapping[int, str], void: set[int], legend: Legend | None) -> set[int]:
    """Beside a single class, `unlabelled` is its background."""
    named = {value for value, name in names.items() if is_void_name(name) or (legend and name in legend.void)}
    return named if len(names.keys() - void - named) > 1 else set()


def _described(value: int, names: Mapping[int, str], coding: Coding) -> str:
    written = str(coding.user_id(value))
    return written if names[value] == written else f"{written} ({names[value]})"


def _numbered(names: Mapping[int, str], ignored: set[int], coding: Coding) -> tuple[list[RawCategory], dict[int, int]]:
    """Values of one name are one class, which is written as the first of them."""
    labels = dict.fromkeys(ignored, IGNORED)
    label_of: dict[str, int] = {}
    categories: list[RawCategory] = []
    for value in names if coding.in_colours else sorted(names):
        if value not in ignored:
            labels[value] = label_of.setdefault(names[value], len(label_of))
            if labels[value] == len(categories):
                colour = None if coding.palette is None else coding.colour_of(value)
                categories.append(RawCategory(coding.user_id(value), names[value], colour))
    if len(categories) > MOST_CLASSES:
        raise UserError(f"The masks have over {MOST_CLASSES:,} classes. If they number objects, set data.format=masks.")
    return categories, labels
