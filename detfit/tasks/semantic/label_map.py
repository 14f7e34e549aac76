"""An image's classes as runs of pixels, so that painting and comparing cost nothing for its size."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from detfit.structures.geometry import Size

NO_CLASS = -1


class LabelMap(NamedTuple):
    """Runs are counted down the columns, as in `run_lengths`."""

    starts: np.ndarray  # rising from 0
    labels: np.ndarray  # of each run
    size: Size

    @classmethod
    def painted(cls, masks: Sequence[tuple[int, np.ndarray]], size: Size, ground: int = NO_CLASS) -> Self:
        """From masks as a label and its edges. A later one covers the earlier ones."""
        starts = np.unique(np.concatenate([[0], *(edges for _, edges in masks)]))
        starts = starts[starts < size[0] * size[1]]
        labels = np.full(len(starts), ground)
        for label, edges in masks:
            if len(edges):
                span = slice(*starts.searchsorted([edges[0], edges[-1]]))
                labels[span][edges.searchsorted(starts[span], side="right") % 2 == 1] = label
        return cls(starts, labels, size)

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> Self:
        flat = pixels.ravel(order="F")
        starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]
        return cls(starts, flat[starts].astype(np.int64), (pixels.shape[0], pixels.shape[1]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=self.size[0] * self.size[1])

    def areas(self) -> Counter[int]:
        """Pixels by label."""
        return Counter(
            {label: int(self.lengths[self.labels == label].sum()) for label in np.unique(self.labels).tolist()}
        )

    def pixels(self, values: np.ndarray) -> np.ndarray:
        """(H, W, ...), with `values[label]` for each pixel. So the last value is that of `NO_CLASS`."""
        flat = values[self.labels].repeat(self.lengths, axis=0)
        return flat.reshape(*self.size[::-1], *values.shape[1:]).swapaxes(0, 1)

    def masks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each class that has pixels, with its edges."""
        borders = np.r_[self.starts, self.size[0] * self.size[1]]
        for label in np.unique(self.labels[self.labels != NO_CLASS]).tolist():
            yield label, borders[np.diff(self.labels == label, prepend=False, append=False)]

    def overlaid(self, other: "LabelMap") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The runs in which neither changes: this map's labels, the other's, and their lengths."""
        starts = np.union1d(self.starts, other.starts)
        own, others = (side.labels[side.starts.searchsorted(starts, side="right") - 1] for side in (self, other))
        return own, others, np.diff(starts, append=self.size[0] * self.size[1])
