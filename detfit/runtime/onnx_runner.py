"""An exported graph as a `Runner`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from detfit.images.views import View
from detfit.runtime.engines import Engine
from detfit.runtime.runner import Cap, Pass, Runner
from detfit.structures.detections import Detections
from detfit.structures.geometry import Resize, Size
from detfit.tasks.card import ModelCard

_EARLIER_CAP = Cap(100, 100)  # the least that a file of an earlier release has; it does not say
_REDUCING_GAP = 3  # as in `View.pixels`


class OnnxRunner(Runner):
    """`card` replaces the file's own. `batch_size` is for a graph that takes any."""

    def __init__(self, engine: Engine, card: ModelCard | None = None, batch_size: int = 1) -> None:
        own = ModelCard.from_metadata(engine.about, "masks" in engine.outputs)
        caps = [Cap(*cap) for cap in engine.about.get("caps", [_EARLIER_CAP])]
        super().__init__(card or own, caps if "max_detections" in engine.optional_inputs else caps[:1])
        self._engine, self._scaling, self._batch_size = engine, own.scaling, batch_size
        self._resize = Resize(**engine.about["resize"]) if "resize" in engine.about else None

    def passes(self, views: list[View], images: Sequence[Image.Image], most: int, least_score: float) -> Iterator[Pass]:
        limits = {"max_detections": np.array(most)} if "max_detections" in self._engine.optional_inputs else {}
        if "images" in self._engine.inputs:
            yield from self._in_batches(views, images, limits, least_score)
            return
        for view in views:
            size = self._size_to_give(view)
            values = self._scaling.values_for(np.asarray(view.pixels(images[view.position], size)))
            yield Pass(view, _detections(self._engine.run({"image": values} | limits), least_score), size)

    def _size_to_give(self, view: View) -> Size:
        """This graph resizes by itself. It gets the final size if it would leave that alone, or else a larger one."""
        if self._resize is None:
            return view.sides
        size = view.size(self._resize)
        if self._resize.of_view(size) == size:
            return size
        reduction = max(1, max(view.sides) // (_REDUCING_GAP * max(*size, self._resize.tile or 0)))
        return math.ceil(view.sides[0] / reduction), math.ceil(view.sides[1] / reduction)

    def _in_batches(
        self, views: list[View], images: Sequence[Image.Image], limits: dict[str, np.ndarray], least_score: float
    ) -> Iterator[Pass]:
        assert self._resize is not None
        count, height, width, _ = self._engine.inputs["images"]
        fixed, most = (height, width) if height and width else None, count or self._batch_size
        sizes = [self._resize.of_view(view.sides, fixed) for view in views]
        if fixed:
            numbers = list(range(len(views)))
            batches = [(fixed, numbers[first : first + most]) for first in numbers[::most]]
        else:
            batches = self._resize.batches(sizes, most)
        for shape, numbers in batches:
            canvas = np.zeros((count or len(numbers), *shape, 3), np.uint8)
            given = np.tile(shape, (len(canvas), 1))
            for slot, number in enumerate(numbers):
                view, size = views[number], sizes[number]
                canvas[slot, : size[0], : size[1]] = np.asarray(view.pixels(images[view.position], size))
                given[slot] = size
            outputs = self._engine.run({"images": canvas, "sizes": given} | limits)
            for slot, number in enumerate(numbers):
                yield Pass(views[number], _detections([own[slot] for own in outputs], least_score), sizes[number])


def _detections(outputs: Sequence[np.ndarray], least_score: float) -> Detections:
    """Padding has a score of 0. Each mask spans its box."""
    kept = (outputs[1] > 0) & (outputs[1] >= least_score)
    boxes, scores, labels, *masks = (array[kept] for array in outputs)
    return Detections(boxes, labels, scores, masks[0], boxes) if masks else Detections(boxes, labels, scores)
