"""A trained model, ready for images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from detfit.commands.stored import StoredModel
from detfit.data.augment import View
from detfit.data.drawing import draw, shapes_of_rows
from detfit.data.images import UnreadableImageError, decode, to_rgb
from detfit.data.masks import rle_pixels
from detfit.data.samples import as_tensor
from detfit.errors import UserError
from detfit.evaluation.rows import detection_rows
from detfit.messages import listing
from detfit.models.build import Blueprint, resize_for
from detfit.structures import Batch, Row, Sample, Size
from detfit.training.precision import autocast, resolve_precision

ImageLike = str | Path | Image.Image | np.ndarray
"""An array is (H, W), (H, W, 3) RGB or (H, W, 4), of uint8, of uint16, or of floats in 0..1."""


@dataclass(frozen=True)
class Prediction:
    """One image's detections, the surest first, in its own pixels."""

    image: Image.Image
    _rows: list[Row]
    _blueprint: Blueprint
    _has_masks: bool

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
        return [self._blueprint.classes[row["category_id"]] for row in self._rows]

    @property
    def category_ids(self) -> list[int | str]:
        """As in the training set."""
        return [self._blueprint.category_ids[row["category_id"]] for row in self._rows]

    @cached_property
    def masks(self) -> np.ndarray | None:
        """(N, H, W) bool, or None from a model without masks."""
        if not self._has_masks:
            return None
        pixels = [rle_pixels(row["segmentation"]) for row in self._rows]
        return np.array(pixels, bool).reshape(-1, self.image.height, self.image.width)

    def to_coco(self, image_id: int | str) -> list[Row]:
        return [
            row | {"image_id": image_id, "category_id": own}
            for row, own in zip(self._rows, self.category_ids, strict=True)
        ]

    def draw(self) -> Image.Image:
        return draw(
            self.image, shapes_of_rows(self._rows, (self.image.height, self.image.width)), self._blueprint.classes
        )


class Predictor:
    """From `detfit.load`. `threshold` is the least score that is kept: the run's best-F1 one, unless you change it."""

    def __init__(self, stored: StoredModel, device: torch.device) -> None:
        self.classes, self.threshold = stored.blueprint.classes, stored.threshold
        self._config, self._blueprint, self._device = stored.config, stored.blueprint, device
        self._model = stored.build().to(device)
        self._resize = resize_for(stored.config, stored.blueprint, self._model.pad_multiple)
        self._precision = resolve_precision(stored.config, device.type == "cuda")

    def predict(self, images: ImageLike | Sequence[ImageLike], threshold: float | None = None) -> list[Prediction]:
        """A prediction for each image, in a list also for a single one."""
        single = isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
        pictures = [self._picture(image) for image in ([images] if single else images)]  # type: ignore[union-attr]
        least = self.threshold if threshold is None else threshold
        found: dict[int, list[Row]] = {}
        for batch in self._batches(pictures):
            with torch.no_grad(), autocast(self._precision, self._device):
                results = self._model.predict(batch.to(self._device))
            for position, size, instances in zip(batch.positions, batch.sizes, results, strict=True):
                assert instances.scores is not None
                rows = detection_rows(instances[instances.scores >= least], position, size, _size(pictures[position]))
                found[position] = sorted(rows, key=lambda row: -row["score"])
        return [
            Prediction(picture, found[n], self._blueprint, self._config.model.masks)
            for n, picture in enumerate(pictures)
        ]

    def _batches(self, pictures: list[Image.Image]) -> Iterator[Batch]:
        views = [View.plain(_size(picture), self._resize) for picture in pictures]
        for padded, positions in self._resize.batches([view.size for view in views], self._config.micro_batch_size):
            yield Batch.collate([Sample(views[p].image(as_tensor(pictures[p])), p) for p in positions], padded)

    def _picture(self, image: object) -> Image.Image:
        apply_exif = self._config.data.exif == "apply"
        if isinstance(image, str | Path):
            try:
                return decode(Path(image), apply_exif=apply_exif)
            except UnreadableImageError as error:
                raise UserError(f"Cannot read {image}: {error}. Give the path of an image file.") from error
        if isinstance(image, Image.Image):
            return to_rgb(ImageOps.exif_transpose(image) if apply_exif else image)
        if (
            isinstance(image, np.ndarray)
            and image.size
            and (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4)))
        ):
            white = {"uint8": 255, "uint16": 65535}.get(image.dtype.name, 1)
            if image.min() >= 0 and image.max() <= white:
                pixels = np.rint(image * (255 / white)).astype(np.uint8)
                return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
        what = (
            f"an array of {image.shape} {image.dtype}" if isinstance(image, np.ndarray) else f"a {type(image).__name__}"
        )
        raise UserError(
            f"Cannot predict on {what}. Give a path, a PIL image, or (H, W, 3) RGB of uint8 or of floats in 0..1."
        )


def _size(picture: Image.Image) -> Size:
    return picture.height, picture.width
