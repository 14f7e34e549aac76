"""A model's output without torch."""

from typing import NamedTuple

import numpy as np


class Detections(NamedTuple):
    """The arrays of a predicted `Instances`, in pixels of the resized view."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    masks: np.ndarray | None = None
    mask_regions: np.ndarray | None = None
