"""What loader workers build: one rank's share of a training step, or one batch for inference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from PIL import Image

from detfit.config.schema import Augment
from detfit.data.augment import TransformParams, copy_paste, window_size
from detfit.data.buckets import bucket_for, choose_buckets
from detfit.data.images import UnreadableImageError
from detfit.data.plan import Sharding, StepPlan, Stream, generator
from detfit.data.samples import SampleReader
from detfit.structures import Batch, Resize, Sample, Size

_STEPS_FOR_BUCKETS = 200


@dataclass(frozen=True)
class RankBatch:
    """One loader item: a `Batch` for each forward pass. An idle rank's has none."""

    batches: list[Batch] = field(default_factory=list)
    step_images: int = 0  # in training: the images of the whole step, over all ranks
    original_sizes: dict[int, Size] = field(default_factory=dict)  # at inference, by position
    unreadable: dict[int, str] = field(default_factory=dict)  # the reason, by position

    def pin_memory(self) -> Self:
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])


@dataclass(frozen=True)
class TrainingBatches:
    """`batches[step]` is this rank's part of that step."""

    reader: SampleReader
    plan: StepPlan
    sharding: Sharding
    rank: int
    resize: Resize
    augment: Augment
    seed: int
    buckets: Sequence[Size] = ()

    def __getitem__(self, step: int) -> RankBatch:
        positions, scale = self.plan.images(step), self._scale(step)
        # Padding reaches the features, so it comes from the whole step and not from this rank's images.
        padded = bucket_for(self._padded([self.reader.split.size(p) for p in positions], scale), self.buckets)
        item = RankBatch(step_images=len(positions))
        for slots in self.sharding.passes(len(positions), self.rank):
            samples = []
            for slot in slots:
                seed = int(generator(self.seed, Stream.MODEL, step, slot).integers(2**31))
                random = generator(self.seed, Stream.AUGMENTATION, step, slot)
                try:
                    sample = self.reader.sample(positions[slot], self._transform(positions[slot], scale, random), seed)
                    samples.append(self._paste(sample, random))
                except UnreadableImageError as error:
                    item.unreadable[positions[slot]] = str(error)
            if samples:
                item.batches.append(Batch.collate(samples, padded))
        return item

    def with_buckets(self, count: int, first_step: int) -> Self:
        """Pad to at most `count` sizes, fitted to the steps from `first_step` on."""
        split, steps = self.reader.split, range(first_step, first_step + _STEPS_FOR_BUCKETS)
        needed = [self._padded([split.size(p) for p in self.plan.images(step)], self._scale(step)) for step in steps]
        largest = self._padded(np.unique(split.images.sizes, axis=0).tolist(), self.augment.scale[1])
        return replace(self, buckets=choose_buckets(needed, largest, count))

    def _scale(self, step: int) -> float:
        """One for the whole step, so that a shrunken image is not padded back to the size of its neighbours."""
        return generator(self.seed, Stream.SCALE, step).uniform(*self.augment.scale)

    def _padded(self, originals: Sequence[Size], scale: float) -> Size:
        return self.resize.padded([window_size(size, self.resize, scale, self.augment) for size in originals])

    def _transform(self, position: int, scale: float, random: np.random.Generator) -> TransformParams:
        split = self.reader.split
        boxes = split.objects.boxes[split.object_rows(position)]
        return TransformParams.draw(split.size(position), boxes, self.resize, scale, self.augment, random)

    def _paste(self, sample: Sample, random: np.random.Generator) -> Sample:
        if random.random() >= self.augment.copy_paste:
            return sample
        donor = int(random.integers(len(self.reader.split)))
        try:
            transform = self._transform(donor, random.uniform(*self.augment.scale), random)
            return copy_paste(sample, self.reader.sample(donor, transform), random)
        except UnreadableImageError:  # reported in its own step
            return sample


class InferenceBatches:
    """This rank's batches of the images that `read` gives by position. None is repeated to even the ranks out.

    Only images of one padded shape share a batch, so a prediction depends on its image alone. The batches are formed
    before they are dealt, so they are the same on any rank count.
    """

    def __init__(
        self,
        sizes: Sequence[Size],
        read: Callable[[int], Image.Image],
        resize: Resize,
        batch_size: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self._sizes, self._read, self._resize = sizes, read, resize
        self._batches = resize.batches([resize.resized(size) for size in sizes], batch_size)[rank::ranks]

    def __len__(self) -> int:
        # Lightning skips the validation hooks on a rank without batches, so such a rank gets an empty one.
        return max(1, len(self._batches))

    def __getitem__(self, number: int) -> RankBatch:
        padded, positions = self._batches[number] if self._batches else ((0, 0), [])
        samples, sizes, unreadable = [], {position: self._sizes[position] for position in positions}, {}
        for position, size in sizes.items():
            try:
                samples.append(Sample(TransformParams.plain(size, self._resize).image(self._read(position)), position))
            except UnreadableImageError as error:
                unreadable[position] = str(error)
        return RankBatch([Batch.collate(samples, padded)] if samples else [], 0, sizes, unreadable)
