"""A stored model on a device, for images that belong to no dataset."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from PIL import Image

from detfit.config.targets import GIVEN
from detfit.distributed.machine import require_working_driver
from detfit.images.views import View
from detfit.inference.detect import by_view, detect
from detfit.inference.stored import StoredModel
from detfit.loading.batches import RankBatch
from detfit.loading.views import view_pixels
from detfit.messages import logger
from detfit.models.build import resize_for
from detfit.models.detector import Detector
from detfit.models.precision import resolve_precision
from detfit.runtime.engines import OnnxRuntime
from detfit.runtime.onnx_runner import OnnxRunner
from detfit.runtime.runner import Pass, Runner, rising_caps
from detfit.structures.batches import Batch, Sample
from detfit.structures.geometry import Size


def runner_for(stored: StoredModel, device: torch.device, batch_size: int, threads: int = 0) -> Runner:
    """Passes of up to `batch_size` images. With 0 `threads`, the library shares each pass among its own."""
    if stored.graph is None:
        return TorchRunner(stored, device, batch_size, max(1, threads))
    providers: list[object] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        import onnxruntime

        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        else:
            logger.warning("This onnxruntime has no CUDA, so the ONNX file runs on the CPU. onnxruntime-gpu has it.")
    return OnnxRunner(OnnxRuntime(stored.graph, providers, threads), stored.card, batch_size)


class TorchRunner(Runner):
    """With several `threads`, that many passes run side by side, with one thread each."""

    def __init__(self, stored: StoredModel, device: torch.device, batch_size: int, threads: int = 1) -> None:
        self._stored, self._device, self._batch_size, self._threads = stored, device, batch_size, threads
        if device.type == "cuda":
            require_working_driver([device])
        model = stored.build().to(device)
        super().__init__(stored.card, rising_caps(stored.spec.max_detections, model.capacity))
        self._models = {stored.spec.max_detections: model}
        self._given = dict(GIVEN)
        self._resize = resize_for(stored.config, stored.spec, model.pad_multiple)
        self._precision = resolve_precision(stored.config, device.type == "cuda")
        self._pool = ThreadPoolExecutor(threads, initializer=partial(torch.set_num_threads, 1)) if threads > 1 else None

    def passes(self, views: list[View], images: Sequence[Image.Image], most: int, least_score: float) -> Iterator[Pass]:
        if most not in self._models:  # a model gets its caps when it is built, also one of the user's own
            self._models[most] = self._build_again(most).to(self._device)
        # Raised caps take more memory for each image.
        batch_size = self._batch_size if most == self._stored.spec.max_detections else 1
        batches = self._resize.batches([view.size(self._resize) for view in views], batch_size)
        one_pass = partial(self._one_pass, self._models[most], images, least_score)
        for first in range(0, len(batches), self._threads):
            some = [(shape, [views[n] for n in numbers]) for shape, numbers in batches[first : first + self._threads]]
            for passes in (self._pool.map if self._pool else map)(one_pass, some):
                yield from passes

    def _build_again(self, most: int) -> Detector:
        """With the objects that `detfit.load` was given, which it has let go of since."""
        missing = {key: value for key, value in self._given.items() if key not in GIVEN}
        GIVEN.update(missing)
        try:
            return self._stored.build(most)
        finally:
            for key in missing:
                del GIVEN[key]

    def _one_pass(
        self, model: Detector, images: Sequence[Image.Image], least_score: float, batch: tuple[Size, list[View]]
    ) -> list[Pass]:
        padded, views = batch
        samples = [Sample(view_pixels(view, images[view.position], self._resize), view.position) for view in views]
        item = RankBatch([Batch.collate(samples, padded)], views=views)
        detections = detect(model, item, self._precision, self._device, least_score)
        return [Pass(*own) for own in by_view(item, detections)]
