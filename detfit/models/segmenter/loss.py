"""Cross-entropy and Dice, each normalised within one image, so that a step's loss does not depend on its passes."""

from torch import Tensor

from detfit.structures.batches import Instances

_DICE_SMOOTHING = 1.0  # in pixels


def image_losses(logits: Tensor, truth: Instances) -> tuple[Tensor, Tensor]:
    """For (C, H, W) logits. The truth's masks do not overlap, and a pixel that is in none is ignored.

    In the cross-entropy a class weighs by the root of its area, or a short run would not learn the small ones. Dice is
    the mean over the classes that the image shows. Both are zero for an image that is all ignored.
    """
    assert truth.masks is not None
    masks, log_probabilities = truth.masks.to(logits.dtype), logits.log_softmax(dim=0)
    probabilities = log_probabilities.exp()

    def by_class(values: Tensor) -> Tensor:
        """Sums within the masks, of which a mosaic can have several for a class."""
        return logits.new_zeros(len(logits)).index_add(0, truth.labels, (values * masks).sum(dim=(1, 2)))

    true, predicted = by_class(masks), (probabilities * masks.sum(dim=0)).sum(dim=(1, 2))
    weights = true.clamp(min=1).rsqrt()  # of each pixel
    surprise = -by_class(log_probabilities.index_select(0, truth.labels))
    cross_entropy = (weights * surprise).sum() / (weights * true).sum().clamp(min=1)
    shared, shown = by_class(probabilities.index_select(0, truth.labels)), true > 0
    dice = (2 * shared + _DICE_SMOOTHING) / (true + predicted + _DICE_SMOOTHING)
    return cross_entropy, ((1 - dice) * shown).sum() / shown.sum().clamp(min=1)
