"""Classes with a side, such as `left_hand` or `turn_r`, which a mirror would mislabel."""

import re
from collections.abc import Sequence

import numpy as np

from detfit.config.schema import Augment, Config
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.messages import listing

_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*|\d+")
_JOINED_SIDE = re.compile(r"^(left|right)(?=[a-z]{3})|(?<=[a-z]{3})(left|right)$")
_MIRRORED = {"left": "right", "right": "left", "l": "r", "r": "l"}


def find_sides(classes: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The pairs that a mirror turns into each other, and the sided classes that have no partner."""
    words = [tuple(word.lower() for word in _WORD.findall(name)) for name in classes]
    pairs, lone = [], []
    for name, own in zip(classes, words, strict=True):
        mirrored = tuple(map(_mirrored, own))
        # Letters alone, as in an alphabet, are no sides.
        if mirrored != own and own not in (("l",), ("r",)) and words.count(mirrored) == words.count(own) == 1:
            if own < mirrored:
                pairs.append((name, classes[words.index(mirrored)]))
        elif len({"left", "right"} & set(own)) == 1:
            lone.append(name)
    return pairs, lone


def _mirrored(word: str) -> str:
    return _MIRRORED.get(word) or _JOINED_SIDE.sub(lambda side: _MIRRORED[side[0]], word)  # as in `lefthand`


def flipped_labels(classes: Sequence[str], config: Augment) -> np.ndarray:
    """What each label becomes in a mirror."""
    labels = np.arange(len(classes))
    for pair in config.flip_pairs:
        if unknown := [name for name in pair if name not in classes]:
            raise UserError(
                f"augment.flip_pairs names {unknown[0]!r}, which is no class. Choose from {listing(classes, 100)}."
            )
        left, right = map(classes.index, pair)
        labels[left], labels[right] = right, left
    return labels


def require_safe_flips(classes: Sequence[str], config: Config) -> None:
    pairs, lone = find_sides(classes)
    paired = {name for pair in config.augment.flip_pairs for name in pair}
    sided = [name for name in (*(name for pair in pairs for name in pair), *lone) if name not in paired]
    if config.augment.flip:
        problems = Problems.of(config.data)
        problems.add_many("sided_classes", len(sided), sided)
        problems.raise_refusals()
