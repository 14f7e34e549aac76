"""Matching classes by name, and keeping the positions and ids that `data.class_ids` gives them."""

import re
from collections.abc import Sequence
from itertools import count

from detfit.datasets.formats.raw import same_id
from detfit.datasets.index import UserId

ClassIds = Sequence[tuple[str, UserId]]

_BACKGROUND_NAME = re.compile(r"[\W_]*(back.?ground|bg)[\W_]*", re.IGNORECASE)


def is_background(name: str) -> bool:
    return _BACKGROUND_NAME.fullmatch(name) is not None


def background_of(classes: Sequence[str]) -> int | None:
    """Where every pixel has a class, the label that stands for all that has no class of its own."""
    return next((label for label, name in enumerate(classes) if is_background(name)), None)


def matching_classes(classes: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """{label in `classes`: label in `others`} for equal names, or else for names equal but for case and underscores."""
    if list(classes) == list(others):  # COCO's list has several "N/A", each with rows of its own
        return {label: label for label in range(len(classes))}

    def loose(name: str) -> str:
        return name.casefold().replace("_", " ")

    exactly, loosely = ({key(name): label for label, name in enumerate(others)} for key in (str, loose))
    pairs = {label: exactly.get(name, loosely.get(loose(name))) for label, name in enumerate(classes)}
    return {label: other for label, other in pairs.items() if other is not None}


def listed_first(classes: Sequence[str], class_ids: ClassIds) -> list[str]:
    places = _places(classes, class_ids)
    return sorted(classes, key=lambda name: places.get(name, len(class_ids)))


def kept_ids(classes: Sequence[str], ids: Sequence[UserId], class_ids: ClassIds) -> list[UserId]:
    """A listed class has its listed id. Another keeps its own, unless that has meant a listed class."""
    places = _places(classes, class_ids)
    if not places:
        return list(ids)
    taken = {same_id(listed) for _, listed in class_ids}
    staying = {name: own for name, own in zip(classes, ids, strict=True) if same_id(own) not in taken}
    staying |= {name: class_ids[place][1] for name, place in places.items()}
    numbers = [number for number in (*taken, *map(same_id, staying.values())) if isinstance(number, int)]
    unused = count(max(numbers, default=0) + 1)
    return [staying[name] if name in staying else next(unused) for name in classes]


def _places(classes: Sequence[str], class_ids: ClassIds) -> dict[str, int]:
    """From the list's side, so that no two classes get one place."""
    pairs = matching_classes([name for name, _ in class_ids], classes)
    return {classes[label]: place for place, label in pairs.items()}
