"""What the masks of a dataset hold: palette indices, grey levels or colours. Files may differ in how they store it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from detfit.datasets.class_masks.scans import Scan, channels
from detfit.datasets.formats.mask_files import BLACK, GREY, TRANSPARENT, WHITE, Mask
from detfit.datasets.index import UserId


@dataclass(frozen=True)
class Coding:
    in_colours: bool  # a value is 0xRRGGBB, and otherwise a plain number
    palette: np.ndarray | None  # the colour of each value, where values are indices
    transparent: int  # the colour that transparency counts as

    @classmethod
    def of(cls, scans: Sequence[Scan]) -> Self:
        shallow = [scan for scan in scans if not scan.is_deep]
        colours = [_colours(scan.tally.values, scan) for scan in shallow]
        is_black_on_nothing = any(TRANSPARENT in own and BLACK in own for own in colours)
        transparent = WHITE if is_black_on_nothing and not any(WHITE in own for own in colours) else BLACK
        palette = _shared_palette(shallow)
        return cls(palette is None and not all(map(_are_grey, colours)), palette, transparent)

    def values(self, stored: np.ndarray, file: Mask | Scan) -> np.ndarray:
        """The dataset's values for those that one file stores."""
        if file.is_deep or (file.palette is not None and self.palette is not None):
            return stored
        colours = _colours(stored, file)
        colours = np.where(colours == TRANSPARENT, self.transparent, colours)
        return colours if self.in_colours else colours & 0xFF

    def distances(self, first: ArrayLike, second: ArrayLike) -> np.ndarray:
        """(N, M): in levels, of the channel that differs most."""
        ours, theirs = np.asarray(first, np.int32), np.asarray(second, np.int32)
        if not self.in_colours:
            return np.abs(ours[:, None] - theirs)
        return np.abs(channels(ours).astype(np.int16)[..., None] - channels(theirs).astype(np.int16)[:, None]).max(
            axis=0
        )

    def colour_of(self, value: int) -> int | None:
        if self.in_colours:
            return value
        if not 0 <= value <= 255:
            return None
        return value * GREY if self.palette is None else max(BLACK, int(self.palette[value]))

    def user_id(self, value: int) -> UserId:
        return f"#{value:06x}" if self.in_colours else value


def _colours(stored: np.ndarray, file: Mask | Scan) -> np.ndarray:
    return stored if file.palette is None else file.palette[stored]


def _are_grey(colours: np.ndarray) -> bool:
    return bool((colours.clip(min=0) % GREY == 0).all())


def _shared_palette(scans: Sequence[Scan]) -> np.ndarray | None:
    """None if an index does not mean the same in every file, as after an optimiser has given each its own palette."""
    palette, colour_of, has_others = None, dict[int, int](), False
    for scan in scans:
        stored = scan.tally.values
        colours = _colours(stored, scan)
        if scan.palette is None:
            if not _are_grey(colours):
                return None
            has_others |= bool(colours.max() > BLACK)
        elif (colours != stored * GREY).any():  # a palette of plain greys says nothing
            palette = scan.palette.copy() if palette is None else palette
            for index, colour in zip(stored.tolist(), colours.tolist(), strict=True):
                if colour_of.setdefault(index, colour) != colour:
                    return None
    used = np.array(list(colour_of.values()))
    if palette is None or (has_others and _are_grey(used) and len(set(used)) == len(used)):
        return None
    palette[list(colour_of)] = used
    return palette
