"""What the rules know of a dataset. It all comes from the annotations, so no image is read."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split

_QUANTILES = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Statistics:
    """Of the training split. Lengths are shares of the image's longer side, and every class counts alike, as in AP."""

    train: Split
    classes: tuple[str, ...]
    validation_images: int
    masks: bool  # in both splits
    image_side: int  # the usual longer side, in pixels
    small_side: float  # a tenth of the objects are smaller, by the root of their box's area
    large_side: float  # a tenth have a longer side than this
    spread: float  # within a class, the side of a large object over that of a small one
    shapes: tuple[float, float, float]  # height over width: a flat object, the median and a tall one
    crowd: float  # a tenth of the images have more objects than this
    most_objects: int  # in one image
    negatives: float  # the share of the images without objects

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        train, val = dataset.splits["train"], dataset.splits["val"]
        objects, counts, sides = train.objects, train.objects_per_image(), train.images.sizes.max(axis=1)
        labels, owners = objects.labels[~objects.crowd], objects.images[~objects.crowd]
        widths, heights = objects.boxes[~objects.crowd, 2:].T / sides[owners]
        weights = 1 / np.bincount(labels)[labels]

        def quantiles(values: np.ndarray) -> list[float]:
            return np.quantile(values, _QUANTILES, weights=weights, method="inverted_cdf").tolist()

        flat, usual, tall = quantiles(heights / widths)
        log_sides = np.log(widths * heights) / 2
        least, _, most = quantiles(log_sides - np.bincount(labels, log_sides * weights)[labels])
        return cls(
            train,
            dataset.classes,
            len(val),
            all((split.objects.has_mask & ~split.objects.crowd).any() for split in (train, val)),
            round(np.median(sides[counts > 0])),
            quantiles(np.sqrt(widths * heights))[0],
            quantiles(np.maximum(widths, heights))[-1],
            float(np.exp(most - least)),
            (flat, usual, tall),
            float(np.quantile(counts[counts > 0], _QUANTILES[-1])),
            int(counts.max()),
            float((counts == 0).mean()),
        )
