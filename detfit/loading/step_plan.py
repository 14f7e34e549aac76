"""The step plan: which images a step trains on, and how the ranks share them out.

A step is a pure function of the config and its number. Nothing here knows a rank, a worker or an earlier step, so
any number of ranks trains on the same thing, and a resume needs no state but the step.
"""

import enum
import math
from dataclasses import dataclass

import numpy as np

from detfit.config.schema import Config
from detfit.datasets.index import Split

_SHAPES_PER_OCTAVE = 2
_MOST_REPEATS_OF_A_CLASS = 4


class Stream(enum.IntEnum):
    """Independent sources of randomness, so that changing one kind of draw leaves the others as they were."""

    SOURCE_ORDER = 0
    EPOCH_ORDER = 1
    AUGMENTATION = 2
    MODEL = 3
    SCALE = 4
    WHOLE_IMAGE = 5


def generator(seed: int, stream: Stream, *coordinates: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *coordinates])


@dataclass(frozen=True)
class Timeline:
    """Steps and epochs, both counted from 0. The origin moves only when a run goes on with changed data."""

    steps_per_epoch: int
    epochs: int
    origin_step: int = 0
    origin_epoch: int = 0

    @property
    def total_steps(self) -> int:
        return self.first_step(self.epochs)

    def first_step(self, epoch: int) -> int:
        return self.origin_step + (epoch - self.origin_epoch) * self.steps_per_epoch

    def epoch_of(self, step: int) -> int:
        return self.origin_epoch + (step - self.origin_step) // self.steps_per_epoch


def repeats_of(split: Split, balance: float, tile: int | None) -> np.ndarray:
    """How often an epoch draws each image: once for each tile that it covers, and more if it has a rare class.

    The factor for a class is LVIS's square root, against the commonest class, so that equal classes get none.
    """
    repeats, objects = np.ones(len(split)), split.objects
    if balance and not objects.crowd.all():
        labels, images = divmod(np.unique((objects.labels * len(split) + objects.images)[~objects.crowd]), len(split))
        counts = np.bincount(labels)
        np.maximum.at(repeats, images, np.sqrt(balance * counts.max() / counts[labels]))
    tiles = np.maximum(split.images.sizes / tile, 1).prod(axis=1) if tile else 1
    return np.rint(repeats.clip(max=_MOST_REPEATS_OF_A_CLASS) * tiles).astype(np.int64)


def repeats_for(split: Split, config: Config) -> np.ndarray:
    return repeats_of(split, config.data.balance, config.tiles.size)


def images_per_epoch(split: Split, repeats: np.ndarray | None = None) -> list[int]:
    """For each source, its images with their repeats, times its weight."""
    sizes = np.bincount(split.images.sources, repeats, len(split.sources)).tolist()
    return [max(1, round(size * source.weight)) for size, source in zip(sizes, split.sources, strict=True)]


def steps_per_epoch(split: Split, batch_size: int, repeats: np.ndarray | None = None) -> int:
    return math.ceil(sum(images_per_epoch(split, repeats)) / batch_size)


class StepPlan:
    def __init__(
        self, split: Split, seed: int, batch_size: int, timeline: Timeline, repeats: np.ndarray | None = None
    ) -> None:
        self._split, self._seed, self._batch_size, self._timeline = split, seed, batch_size, timeline
        self._repeats = np.ones(len(split), np.int64) if repeats is None else repeats
        self._cached: tuple[int, np.ndarray] | None = None

    def images(self, step: int) -> list[int]:
        """The positions of a step's images. The last step of an epoch takes what is left."""
        epoch = self._timeline.epoch_of(step)
        if self._cached is None or self._cached[0] != epoch:
            self._cached = epoch, self._epoch_order(epoch)
        start = (step - self._timeline.first_step(epoch)) * self._batch_size
        return self._cached[1][start : start + self._batch_size].tolist()

    def _epoch_order(self, epoch: int) -> np.ndarray:
        """Shuffled so that a step's images have about the same shape, which saves padding."""
        random = generator(self._seed, Stream.EPOCH_ORDER, epoch)
        counts = images_per_epoch(self._split, self._repeats)
        drawn = [self._draw(source, count, epoch) for source, count in enumerate(counts)]
        order = random.permutation(np.concatenate(drawn))
        in_full_steps = len(order) - len(order) % self._batch_size
        full, rest = order[:in_full_steps], order[in_full_steps:]
        heights, widths = self._split.images.sizes[full].T
        shapes = np.rint(_SHAPES_PER_OCTAVE * np.log2(widths / heights))
        steps = full[np.argsort(shapes, kind="stable")].reshape(-1, self._batch_size)
        return np.concatenate([random.permutation(steps).ravel(), rest])

    def _draw(self, source: int, count: int, epoch: int) -> np.ndarray:
        """The next `count` of an endless series of shuffles: each has every image as often as it repeats."""
        members = np.flatnonzero(self._split.images.sources == source)
        members = members.repeat(self._repeats[members])
        first, skip = divmod(epoch * count, len(members))
        passes = range(first, first + math.ceil((skip + count) / len(members)))
        shuffles = [generator(self._seed, Stream.SOURCE_ORDER, source, n).permutation(members) for n in passes]
        return np.concatenate(shuffles)[skip : skip + count]


@dataclass(frozen=True)
class Sharding:
    """How a step's images are dealt to `ranks` ranks, in forward passes of at most `pass_size` images.

    With `whole_passes`, the step is cut into passes first, so that the same images share a pass on any rank count.
    """

    ranks: int
    pass_size: int
    whole_passes: bool

    @classmethod
    def of(cls, config: Config, ranks: int) -> "Sharding":
        whole_passes = bool(config.loss_group_size or config.exact)
        return cls(ranks, config.loss_group_size or config.pass_size, whole_passes)

    def passes(self, images: int, rank: int) -> list[range]:
        """The slots within the step that `rank` works on, a range for each pass. An idle rank gets none."""
        unit = self.pass_size if self.whole_passes else 1
        units = _even_share(math.ceil(images / unit), rank, self.ranks)
        start, stop = units.start * unit, min(images, units.stop * unit)
        return [range(first, min(first + self.pass_size, stop)) for first in range(start, stop, self.pass_size)]

    def images_by_rank(self, images: int) -> list[int]:
        return [sum(map(len, self.passes(images, rank))) for rank in range(self.ranks)]


def _even_share(count: int, rank: int, ranks: int) -> range:
    """A rank's part of `range(count)`. The parts follow each other, and the first ones are the larger."""
    each, extra = divmod(count, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))
