"""A trained model, ready for images."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from detfit.runtime.inputs import ImageLike, picture_of
from detfit.runtime.runner import CAPPED, CAPPED_REMEDY, Runner
from detfit.tasks.merging import predictions_of
from detfit.tasks.prediction import Prediction


class Predictor:
    """From `detfit.load`. It keeps the scores from the run's best-F1 `threshold` on, or from a class's own."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._card = runner, runner.card
        self._thresholds = runner.card.thresholds_for(None)
        self.classes = runner.card.classes

    @property
    def threshold(self) -> float:
        """Set it to have one for all classes."""
        return self._thresholds.common

    @threshold.setter
    def threshold(self, value: float) -> None:
        self._thresholds = self._card.thresholds_for(value)

    @property
    def class_thresholds(self) -> dict[str, float]:
        """Of the classes that have their own."""
        return {self.classes[label]: own for label, own in self._thresholds.by_label.items()}

    def predict(self, images: ImageLike | Sequence[ImageLike], threshold: float | None = None) -> list[Prediction]:
        """A prediction for each image, in a list also for a single one."""
        single = isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
        given = [images] if single else list(images)  # type: ignore[arg-type]
        card, thresholds = self._card, self._thresholds if threshold is None else self._card.thresholds_for(threshold)
        pictures = [picture_of(image, card.apply_exif, card.scaling) for image in given]
        new_prediction, predictions = predictions_of(card.task).Prediction, []
        for number, (found, capped) in enumerate(self._runner.find(pictures, thresholds.least, thresholds.least)):
            if capped:
                name = given[number] if isinstance(given[number], str | Path) else f"Image {number}"
                logging.getLogger("detfit").warning(f"{name} {CAPPED}. {CAPPED_REMEDY}")
            rows = thresholds.kept(found)[: card.max_detections]
            about = card.classes, card.category_ids, card.masks
            predictions.append(new_prediction(pictures[number], rows, *about, capped, card.palette))
        return predictions
