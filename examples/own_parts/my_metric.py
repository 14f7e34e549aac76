"""A metric is a function of the whole split's predictions and truth, each a list with a dict for each image."""

from statistics import mean


def count_error(predictions, truth, threshold=0.5):
    """By how many objects an image's count is off."""
    counts = (int((found["scores"] >= threshold).sum()) for found in predictions)
    return mean(abs(count - len(true["labels"])) for count, true in zip(counts, truth, strict=True))
