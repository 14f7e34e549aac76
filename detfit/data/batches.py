"""What loader workers build: one rank's share of a training step, or one batch for inference."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from detfit.config.schema import Augment
from detfit.data.augment import View, copy_paste
from detfit.data.images import UnreadableImageError
from detfit.data.plan import Sharing, StepPlan, Stream, generator
from detfit.data.samples import SampleReader
from detfit.structures import Batch, Resize, Sample


@dataclass(frozen=True)
class Share:
    """One loader item. It has no batches on an idle rank."""

    batches: list[Batch] = field(default_factory=list)
    step_images: int = 0  # in the whole step, over all ranks
    unreadable: dict[int, str] = field(default_factory=dict)  # the reason, by position

    def pin_memory(self) -> Self:
        return type(self)([batch.pin_memory() for batch in self.batches], self.step_images, self.unreadable)


@dataclass(frozen=True)
class TrainingShares:
    """`shares[step]` is this rank's part of that step."""

    reader: SampleReader
    plan: StepPlan
    sharing: Sharing
    rank: int
    resize: Resize
    augment: Augment
    seed: int

    def __getitem__(self, step: int) -> Share:
        positions = self.plan.images(step)
        randoms = [generator(self.seed, Stream.AUGMENTATION, step, slot) for slot in range(len(positions))]
        # One scale for the step, so that a shrunken image is not padded back to the size of its neighbours.
        scale = generator(self.seed, Stream.SCALE, step).uniform(*self.augment.scale)
        views = [self._view(position, scale, random) for position, random in zip(positions, randoms, strict=True)]
        # Padding reaches the features, so it comes from the whole step and not from this rank's images.
        padded = self.resize.padded([view.size for view in views])
        share = Share(step_images=len(positions))
        for slots in self.sharing.passes(len(positions), self.rank):
            samples = []
            for slot in slots:
                seed = int(generator(self.seed, Stream.MODEL, step, slot).integers(2**31))
                try:
                    samples.append(self._paste(self.reader.sample(positions[slot], views[slot], seed), randoms[slot]))
                except UnreadableImageError as error:
                    share.unreadable[positions[slot]] = str(error)
            if samples:
                share.batches.append(Batch.collate(samples, padded))
        return share

    def _view(self, position: int, scale: float, random: np.random.Generator) -> View:
        split = self.reader.split
        boxes = split.objects.boxes[split.object_rows(position)]
        return View.draw(split.size(position), boxes, self.resize, scale, self.augment, random)

    def _paste(self, sample: Sample, random: np.random.Generator) -> Sample:
        if random.random() >= self.augment.copy_paste:
            return sample
        donor = int(random.integers(len(self.reader.split)))
        try:
            return copy_paste(
                sample,
                self.reader.sample(donor, self._view(donor, random.uniform(*self.augment.scale), random)),
                random,
            )
        except UnreadableImageError:  # reported in its own step
            return sample


class InferenceShares:
    """This rank's batches of a split. No image is repeated to even the ranks out.

    Only images of one padded shape share a batch, so a prediction depends on its image alone. The batches are formed
    before they are dealt, so they are the same on any rank count.
    """

    def __init__(self, reader: SampleReader, resize: Resize, batch_size: int, rank: int = 0, ranks: int = 1) -> None:
        self._reader, self._resize = reader, resize
        batches = resize.batches([self._view(position).size for position in range(len(reader.split))], batch_size)
        self._batches = batches[rank::ranks]

    def __len__(self) -> int:
        # Lightning skips the validation hooks on a rank without batches, so such a rank gets one empty share.
        return max(1, len(self._batches))

    def __getitem__(self, number: int) -> Share:
        share = Share()
        if self._batches:
            padded, positions = self._batches[number]
            samples = []
            for position in positions:
                try:
                    samples.append(Sample(self._reader.image(position, self._view(position)), position))
                except UnreadableImageError as error:
                    share.unreadable[position] = str(error)
            if samples:
                share.batches.append(Batch.collate(samples, padded))
        return share

    def _view(self, position: int) -> View:
        return View.plain(self._reader.split.size(position), self._resize)
