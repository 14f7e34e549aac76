"""A stored model on a device, for images that belong to no dataset."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from PIL import Image

from detfit.distributed.machine import require_working_driver
from detfit.inference.detect import by_view, detect
from detfit.inference.stored import StoredModel
from detfit.loading.batches import InferenceBatches, RankBatch
from detfit.models.build import resize_for
from detfit.models.precision import resolve_precision
from detfit.structures.batches import Instances
from detfit.structures.rows import Row
from detfit.tasks.merging import RowCollector


class Runner:
    """Forward passes of up to `batch_size` images, `threads` of them side by side with one thread each."""

    def __init__(self, stored: StoredModel, device: torch.device, batch_size: int, threads: int = 1) -> None:
        self._tiles, self._device, self._batch_size, self._threads = stored.config.tiles, device, batch_size, threads
        self._task = stored.config.task
        if device.type == "cuda":
            require_working_driver()
        self._model = stored.build().to(device)
        self._resize = resize_for(stored.config, stored.spec, self._model.pad_multiple)
        self._precision = resolve_precision(stored.config, device.type == "cuda")
        self._pool = ThreadPoolExecutor(threads, initializer=partial(torch.set_num_threads, 1)) if threads > 1 else None

    def rows(self, images: Sequence[Image.Image], least_score: float) -> list[list[Row]]:
        """Each image's detections, the surest first, with labels for category ids."""
        sizes = [(image.height, image.width) for image in images]
        batches = InferenceBatches(sizes, images.__getitem__, self._resize, self._batch_size, tiles=self._tiles)
        collector = RowCollector(self._task, self._tiles.overlap)
        found: dict[int, list[Row]] = {}
        # A piece under the threshold can belong to an object that is over it.
        for item, detections in self._passes(batches, None if self._tiles.size else least_score):
            found |= collector.add(by_view(item, detections))
        return [surest(found[number], least_score) for number in range(len(images))]

    def _passes(
        self, batches: InferenceBatches, least_score: float | None
    ) -> Iterator[tuple[RankBatch, list[Instances]]]:
        one_pass = partial(detect, self._model, precision=self._precision, device=self._device, least_score=least_score)
        for first in range(0, len(batches), self._threads):
            items = [batches[number] for number in range(len(batches))[first : first + self._threads]]
            yield from zip(items, (self._pool.map if self._pool else map)(one_pass, items), strict=True)


def surest(rows: list[Row], least_score: float) -> list[Row]:
    return sorted((row for row in rows if row["score"] >= np.float32(least_score)), key=lambda row: -row["score"])
