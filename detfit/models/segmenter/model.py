"""The interface of a semantic segmentation model."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detfit.models.detector import Detector, Limits, PixelNorm, float32
from detfit.models.segmenter.loss import image_losses
from detfit.structures.batches import Batch, Instances
from detfit.structures.geometry import Size


class Segmenter(Detector):
    """A semantic segmentation model. A subclass gives `logits`, and gets the loss and the predictions from here.

    Args:
        mean, std: The normalisation that `logits` expects, for RGB in 0..1.
    """

    ignores_unlabelled = True
    traceable = True
    background: int | None = None  # the label of the class of that name; set by detfit

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.pixel_norm = PixelNorm(mean, std)

    @abstractmethod
    def logits(self, pixels: Tensor) -> Tensor:
        """From (B, 3, H, W) normalised images to (B, C, h, w), at any resolution."""

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.logits(self.pixel_norm(batch.images, batch.sizes))
        with float32(logits.device):
            logits = F.interpolate(logits.float().contiguous(), batch.images.shape[2:], mode="bilinear")
            if (unlabelled := batch.unlabelled_mask(logits.shape[1])) is not None:
                excused = unlabelled[:, :, None, None] & self._may_hide_classes(batch)[:, None]
                logits = logits.masked_fill(excused, torch.finfo(logits.dtype).min / 2)
            images = zip(logits, batch.targets, batch.sizes, strict=True)
            terms = [image_losses(own[:, :height, :width], truth) for own, truth, (height, width) in images]
        cross_entropy, dice = map(torch.stack, zip(*terms, strict=True))
        return {"cross_entropy": cross_entropy, "dice": dice}

    def _may_hide_classes(self, batch: Batch) -> Tensor:
        """(B, H, W) bool. A class that a source does not label may lie in its background or, without one, anywhere."""
        pixels = torch.full_like(batch.images[:, 0], self.background is None, dtype=torch.bool)
        if self.background is not None:
            for canvas, truth, (height, width) in zip(pixels, batch.targets, batch.sizes, strict=True):
                assert truth.masks is not None
                canvas[:height, :width] = (truth.masks.bool() & (truth.labels == self.background)[:, None, None]).any(
                    dim=0
                )
        return pixels

    def predict(self, batch: Batch) -> list[Instances]:
        found = self._all_classes(batch.images, batch.sizes)
        assert found.masks is not None and found.scores is not None
        images = zip(found.boxes, found.labels, found.masks, found.scores, strict=True)
        return [Instances(boxes, labels, masks, scores, boxes) for boxes, labels, masks, scores in images]

    def predict_traced(self, images: Tensor, sizes: Tensor, limits: Limits) -> Instances:
        return self._all_classes(images, sizes)

    def _all_classes(self, images: Tensor, sizes: Sequence[Size] | Tensor) -> Instances:
        """(B, C, ...). Every class is one instance, whose box and mask of probabilities span the padded image."""
        probabilities = self.logits(self.pixel_norm(images, sizes)).float().softmax(dim=1)
        ones = probabilities.new_ones(probabilities.shape[:2])
        boxes = torch.stack([0 * ones, 0 * ones, images.shape[3] * ones, images.shape[2] * ones], dim=2)
        labels = torch.arange(ones.shape[1], device=ones.device).expand_as(ones)
        return Instances(boxes, labels, probabilities, ones)
