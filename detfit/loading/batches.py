"""What loader workers build: one rank's share of a training step, or one batch for inference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

import numpy as np
from PIL import Image

from detfit.config.schema import Augment, Tiles
from detfit.datasets.index import Split
from detfit.errors import DetfitError
from detfit.images.decoding import UnreadableImageError
from detfit.images.views import View, views_of
from detfit.loading.augment import TransformParams, copy_paste, window_size
from detfit.loading.buckets import bucket_for, choose_buckets
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Stream, generator
from detfit.loading.transforms import Transform, mosaic, transformed
from detfit.loading.views import view_pixels, view_transform
from detfit.structures.batches import Batch, ImageTruth, Sample
from detfit.structures.geometry import Resize, Size
from detfit.structures.rle import rle_edges

_STEPS_FOR_BUCKETS = 200
_LEAST_MOSAIC_SIDE = 4
_SMALL_WINDOW = 0.6  # of the image's side


@dataclass(frozen=True)
class RankBatch:
    """One loader item: a `Batch` for each forward pass. An idle rank's has none."""

    batches: list[Batch] = field(default_factory=list)
    step_images: int = 0  # in training: the images of the whole step, over all ranks
    views: list[View] = field(default_factory=list)  # at inference: what each image of the batches shows
    unreadable: dict[int, str] = field(default_factory=dict)  # the reason, by position
    failure: DetfitError | None = None  # why the step could not be loaded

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
    whole_image_share: float = 0.0  # of the steps, under tiles
    transforms: dict[str, Transform] = field(default_factory=dict)
    buckets: Sequence[Size] = ()

    def __getitem__(self, step: int) -> RankBatch:
        positions, scale, resize = self.plan.images(step), self._scale(step), self._resize(step)
        # Padding reaches the features, so it comes from the whole step and not from this rank's images.
        padded = bucket_for(self._padded_at(step), self.buckets)
        item = RankBatch(step_images=len(positions))
        for slots in self.sharding.passes(len(positions), self.rank):
            samples = []
            for slot in slots:
                seed = int(generator(self.seed, Stream.MODEL, step, slot).integers(2**31))
                random = generator(self.seed, Stream.AUGMENTATION, step, slot)
                try:
                    sample = self._paste(self._sample(positions[slot], resize, scale, random, seed), random)
                    if self.transforms:
                        sample = transformed(sample, self.transforms, int(random.integers(2**32)), padded)
                    samples.append(sample)
                except UnreadableImageError as error:
                    item.unreadable[positions[slot]] = str(error)
            if samples:
                item.batches.append(Batch.collate(samples, padded))
        return item

    def with_buckets(self, count: int, first_step: int) -> Self:
        """Pad to at most `count` sizes, fitted to the steps from `first_step` on."""
        needed = [self._padded_at(step) for step in range(first_step, first_step + _STEPS_FOR_BUCKETS)]
        sizes = np.unique(self.reader.split.images.sizes, axis=0).tolist()
        largest = self.resize.padded(
            [self._padded(sizes, r, self.augment.scale[1]) for r in (self.resize, self.resize.whole)]
        )
        return replace(self, buckets=choose_buckets(needed, largest, count))

    def _scale(self, step: int) -> float:
        """One for the whole step, so that a shrunken image is not padded back to the size of its neighbours."""
        return generator(self.seed, Stream.SCALE, step).uniform(*self.augment.scale)

    def _resize(self, step: int) -> Resize:
        """Under tiles, a few steps show what the pass over the whole image will."""
        is_whole = self.resize.tile and generator(self.seed, Stream.WHOLE_IMAGE, step).random() < self.whole_image_share
        return self.resize.whole if is_whole else self.resize

    def _padded_at(self, step: int) -> Size:
        originals = [self.reader.split.size(position) for position in self.plan.images(step)]
        return self._padded(originals, self._resize(step), self._scale(step))

    def _padded(self, originals: Sequence[Size], resize: Resize, scale: float) -> Size:
        sizes = [window_size(size, resize, scale, self.augment) for size in originals]
        if self.augment.quarter_turns:
            sizes += [(width, height) for height, width in sizes]
        return resize.padded(sizes)

    def _transform(
        self, position: int, resize: Resize, scale: float, random: np.random.Generator, limit: Size | None = None
    ) -> TransformParams:
        split = self.reader.split
        boxes = split.objects.boxes[split.object_rows(position)]
        # A scattered class's box is most of its image, and a small window in that box would seldom show the class.
        is_small = resize.tile or (self.augment.crop or 1) < _SMALL_WINDOW
        if split.source(position).every_pixel_labelled and is_small and len(boxes):
            boxes = _pixel_of_a_class(split, position, random)
        return TransformParams.draw(split.size(position), boxes, resize, scale, self.augment, random, limit)

    def _sample(self, position: int, resize: Resize, scale: float, random: np.random.Generator, seed: int) -> Sample:
        """A window of the image, or a mosaic of the same size in which it has one of the four places."""
        size = height, width = window_size(self.reader.split.size(position), resize, scale, self.augment)
        if not self.augment.mosaic or random.random() >= self.augment.mosaic or min(size) < _LEAST_MOSAIC_SIDE:
            return self.reader.sample(position, self._transform(position, resize, scale, random), seed)
        y, x = (random.uniform(0.3, 0.7, 2) * size).astype(int).tolist()
        places = random.permutation(list(product([(0, y), (y, height - y)], [(0, x), (x, width - x)]))).tolist()
        sources = [position, *random.integers(len(self.reader.split), size=3).tolist()]
        parts: list[tuple[Sample, int, int]] = []
        for source, ((top, rows), (left, columns)) in zip(sources, places, strict=True):
            transform = self._transform(source, resize, scale, random, (rows, columns))
            try:
                parts.append((self.reader.sample(source, transform, seed), top, left))
            except UnreadableImageError:
                if not parts:  # another image is reported in its own step
                    raise
        return mosaic(parts, size)

    def _paste(self, sample: Sample, random: np.random.Generator) -> Sample:
        if random.random() >= self.augment.copy_paste:
            return sample
        donor = int(random.integers(len(self.reader.split)))
        try:
            transform = self._transform(donor, self.resize, random.uniform(*self.augment.scale), random)
            return copy_paste(sample, self.reader.sample(donor, transform, sample.seed), random)
        except UnreadableImageError:  # reported in its own step
            return sample


def _pixel_of_a_class(split: Split, position: int, random: np.random.Generator) -> np.ndarray:
    """As a (1, 4) box. Each of the image's classes is as likely, and then each of its pixels."""
    (edges,) = rle_edges([{"counts": split.objects.rles.string(random.choice(split.object_rows(position)))}])
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    run = random.choice(len(starts), p=lengths / lengths.sum())
    x, y = divmod(starts[run] + random.integers(lengths[run]), split.size(position)[0])
    return np.array([[x, y, 1, 1]], float)


class InferenceBatches:
    """This rank's batches of the images that `read` gives by position. None is repeated to even the ranks out.

    Only views of one padded shape share a batch, so a prediction depends on its image alone. The batches are formed
    before they are dealt, so they are the same on any rank count. An image's tiles stay together and in order.
    """

    def __init__(
        self,
        sizes: Sequence[Size],
        read: Callable[[int], Image.Image],
        resize: Resize,
        batch_size: int,
        rank: int = 0,
        ranks: int = 1,
        tiles: Tiles | None = None,
        target: Callable[[int, TransformParams], ImageTruth] | None = None,
    ) -> None:
        """With `target`, the batches hold their truth too, for a loss."""
        self._read, self._resize, self._target = read, resize, target
        self._latest: dict[int, Image.Image | str] = {}

        def batched(views: list[View]) -> list[list[View]]:
            grouped = resize.batches([view.size(resize) for view in views], batch_size)
            return [[views[number] for number in numbers] for _, numbers in grouped]

        by_image = [views_of(position, size, tiles) for position, size in enumerate(sizes)]
        units = [[batch] for batch in batched([views[0] for views in by_image if len(views) == 1])]
        units += [batched(views) for views in by_image if len(views) > 1]
        self._batches = [batch for unit in units[rank::ranks] for batch in unit]

    def __len__(self) -> int:
        # Lightning skips the validation hooks on a rank without batches, so such a rank gets an empty one.
        return max(1, len(self._batches))

    def __getitem__(self, number: int) -> RankBatch:
        item, samples = RankBatch(), []
        for view in self._batches[number] if self._batches else ():
            if isinstance(image := self._image(view), str):
                item.unreadable[view.position] = image
            else:
                truth = self._target(view.position, view_transform(view, self._resize)) if self._target else None
                pixels = view_pixels(view, image, self._resize)
                samples.append(Sample(pixels, view.position, truth, seed=view.position))
                item.views.append(view)
        if samples:
            item.batches.append(Batch.collate(samples, self._resize.padded([item.views[0].size(self._resize)])))
        if number == len(self) - 1:
            self._latest.clear()
        return item

    def _image(self, view: View) -> Image.Image | str:
        """Or why it cannot be read. One image is kept, so that all its tiles come from one decode."""
        if view.position not in self._latest:
            self._latest.clear()
            try:
                self._latest[view.position] = self._read(view.position)
            except UnreadableImageError as error:
                self._latest[view.position] = str(error)
        return self._latest[view.position]
