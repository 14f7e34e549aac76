"""A trained model, ready for images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from detfit.datasets.masks import rle_pixels
from detfit.errors import UserError
from detfit.images.decoding import UnreadableImageError, decode, to_rgb
from detfit.images.scaling import Raster, Scaling
from detfit.inference.runner import Runner
from detfit.inference.stored import StoredModel
from detfit.messages import listing
from detfit.models.build import ModelSpec
from detfit.structures.rows import Row
from detfit.tasks.task import Task, task_of

ImageLike = str | Path | Image.Image | np.ndarray
"""An array is (H, W), (H, W, 3) RGB or (H, W, 4), of uint8, of uint16, or of floats in 0..1.

For a model with a `data.pixel_range` or `data.bands`, it is (H, W) or (H, W, bands) with the values of a training file.
"""

_CHANNEL_AXES = ((), (1,), (3,), (4,))


@dataclass(frozen=True)
class Prediction:
    """One image's detections, the surest first, in its own pixels."""

    image: Image.Image
    _rows: list[Row]
    _spec: ModelSpec
    _task: Task

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        found = (f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True))
        return f"Prediction({listing(found)})"

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) x1 y1 x2 y2."""
        boxes = np.array([row["bbox"] for row in self._rows]).reshape(-1, 4)
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])

    @property
    def scores(self) -> np.ndarray:
        return np.array([row["score"] for row in self._rows])

    @property
    def names(self) -> list[str]:
        return [self._spec.classes[row["category_id"]] for row in self._rows]

    @property
    def category_ids(self) -> list[int | str]:
        """As in the training set."""
        return [self._spec.category_ids[row["category_id"]] for row in self._rows]

    @cached_property
    def masks(self) -> np.ndarray | None:
        """(N, H, W) bool, or None from a model without masks."""
        if not self._task.masks:
            return None
        pixels = [rle_pixels(row["segmentation"]) for row in self._rows]
        return np.array(pixels, bool).reshape(-1, self.image.height, self.image.width)

    def to_coco(self, image_id: int | str) -> list[Row]:
        rows = zip(self._rows, self.category_ids, strict=True)
        return [row | {"image_id": image_id, "category_id": own} for row, own in rows]

    def draw(self) -> Image.Image:
        return self._task.draw_rows(self.image, self._rows, self._spec.classes)


class Predictor:
    """From `detfit.load`. `threshold` is the least score that is kept: the run's best-F1 one, unless you change it."""

    def __init__(self, stored: StoredModel, device: torch.device) -> None:
        self.classes, self.threshold = stored.spec.classes, stored.threshold
        self._config, self._spec = stored.config, stored.spec
        self._runner = Runner(stored, device, stored.config.pass_size)

    def predict(self, images: ImageLike | Sequence[ImageLike], threshold: float | None = None) -> list[Prediction]:
        """A prediction for each image, in a list also for a single one."""
        single = isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
        pictures = [self._picture(image) for image in ([images] if single else images)]  # type: ignore[union-attr]
        ranked = self._runner.rows(pictures, self.threshold if threshold is None else threshold)
        return [Prediction(*pair, self._spec, task_of(self._config)) for pair in zip(pictures, ranked, strict=True)]

    def _picture(self, image: object) -> Image.Image:
        try:
            return self._decoded(image)
        except ValueError as error:
            raise UserError(f"Cannot predict on this image: {error}. Give one like the training images.") from error

    def _decoded(self, image: object) -> Image.Image:
        apply_exif, scaling = self._config.data.exif == "apply", Scaling.of(self._config.data)
        if isinstance(image, str | Path):
            try:
                return decode(Path(image), apply_exif=apply_exif, scaling=scaling)
            except UnreadableImageError as error:
                raise UserError(f"Cannot read {image}: {error}. Give the path of an image file.") from error
        if isinstance(image, Image.Image):
            return to_rgb(ImageOps.exif_transpose(image) if apply_exif else image.copy(), scaling)
        if isinstance(image, np.ndarray) and image.size and image.ndim in (2, 3) and image.dtype.kind in "uif":
            raster = Raster.of_array(image)
            if scaling.applies_to(raster.deep):
                if raster.size[0] < min(raster.size[1], raster.bands):
                    raise ValueError(f"it has the shape {image.shape}, and the bands have to come last")
                return scaling.picture(raster)
        if isinstance(image, np.ndarray) and image.size and image.ndim > 1 and image.shape[2:] in _CHANNEL_AXES:
            white = {"uint8": 255, "uint16": 65535}.get(image.dtype.name, 1)
            if image.min() >= 0 and image.max() <= white:
                pixels = np.rint(image * (255 / white)).astype(np.uint8)
                return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
        what = f"a {image.shape} {image.dtype} array" if isinstance(image, np.ndarray) else f"a {type(image).__name__}"
        raise UserError(
            f"Cannot predict on {what}. Give a path, a PIL image, or (H, W, 3) RGB of uint8 or of floats in 0..1."
        )
