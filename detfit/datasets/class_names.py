"""Class names that were typed by hand: one class under several spellings, or with a number for each object."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from detfit.datasets.cache import Indexed
from detfit.datasets.problems import Problems

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")  # not the joiners, which some scripts spell with
_SEPARATORS = re.compile(r"(?<=[^\W_])[ _\-\u2010-\u2015]+(?=[^\W_])")
_SHORT_WORD = 2  # in these the case can be the meaning: `letter a`, `CO`
_NUMBERED = re.compile(r"(.*[^\W\d_])[ _#.\-]*(\d{1,3})")
_NUMBERED_CLASS_WORDS = re.compile(
    r"(?i).{1,2}|.*(class|cls|label|category|type|kind|grade|stage|level|phase|group|size|digit|number|limit|team)"
)


def respellings(parts: Sequence[Indexed], problems: Problems) -> dict[str, str]:
    """For each name, the spelling that most objects of its class have, with plain spaces."""
    if not problems.repairs("respelled_class"):
        return {}
    uses: Counter[str] = Counter()
    for part in parts:
        counts = np.bincount(part.objects.labels, minlength=len(part.categories))
        for category, count in zip(part.categories, counts.tolist(), strict=True):
            uses[category.name] += count
    chosen: dict[str, str] = {}
    # With a file for each image, one that has only a character or two of GBK is taken for another encoding.
    in_gbk = {name.encode("gb18030", "replace"): name for name in uses if not name.isascii()}
    meant = {raw.decode(taken, "replace"): name for raw, name in in_gbk.items() for taken in ("cp1252", "utf-8")}
    names = {}
    for name, _ in uses.most_common():
        names[name] = chosen.setdefault(_key(meant.get(name, name)), _plain(meant.get(name, name)))
    changed = [f"{name!r} -> {new!r}" for name, new in names.items() if name != new]
    problems.add_many("respelled_class", len(changed), changed)
    return names


def without_numbers(parts: Sequence[Indexed], problems: Problems) -> dict[str, str]:
    """`cow-1` and `cow-2` as `cow`, which is how LabelMe's first tutorials told objects apart."""
    families: dict[str, dict[str, int]] = defaultdict(dict)
    for name in dict.fromkeys(category.name for part in parts for category in part.categories):
        if (found := _NUMBERED.fullmatch(name)) and not _NUMBERED_CLASS_WORDS.fullmatch(found[1]):
            families[found[1]][name] = int(found[2])
    counted = {stem for stem, numbers in families.items() if len(numbers) > 1 and _count_objects(numbers, parts)}
    # Where one class is numbered so, another may never have a second object in an image.
    stems = counted | {stem for stem, numbers in families.items() if counted and max(numbers.values()) <= 1}
    names = {name: stem for stem, numbers in families.items() if stem in stems for name in numbers}
    problems.add_many("numbered_classes", len(names), names)
    return names if problems.repairs("numbered_classes") else {}


def renamed(part: Indexed, names: Mapping[str, str]) -> Indexed:
    """Categories of one name become one class when the sources are merged."""
    return part._replace(categories=[own._replace(name=names.get(own.name, own.name)) for own in part.categories])


def _plain(name: str) -> str:
    return " ".join(_INVISIBLE.sub("", name).split()) or name


def _key(name: str) -> str:
    words = _SEPARATORS.sub(" ", unicodedata.normalize("NFKC", _plain(name))).removesuffix(".").split()
    return " ".join(word.casefold() if len(word) > _SHORT_WORD else word for word in words)


def _count_objects(numbers: Mapping[str, int], parts: Sequence[Indexed]) -> bool:
    """Whether nearly every image that has any of these names has the first few of them, each once."""
    first, images, in_order, most = min(numbers.values()), 0, 0, 0
    for part in parts if first <= 1 else ():
        by_label = np.array([numbers.get(category.name, -1) for category in part.categories], np.int64)
        rows = np.flatnonzero(by_label[part.objects.labels] >= 0)
        starts = np.unique(part.objects.images[rows], return_index=True)[1]
        for own in np.split(by_label[part.objects.labels[rows]], starts)[1:]:
            images, most = images + 1, max(most, len(own))
            in_order += sorted(own.tolist()) == list(range(first, first + len(own)))
    return most > 1 and images > 1 and in_order >= 0.9 * images
