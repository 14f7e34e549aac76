import numpy as np
import torch

from detfit.loading.augment import copy_paste
from detfit.structures.batches import ImageTruth, Instances, Sample


def painted(*boxes):
    """Each box is an object of its own class, and white in that class's channel."""
    image = torch.zeros(3, 40, 40, dtype=torch.uint8)
    for channel, (x1, y1, x2, y2) in enumerate(boxes):
        image[channel, y1:y2, x1:x2] = 1
    objects = Instances(torch.tensor(boxes).float().reshape(-1, 4), torch.arange(len(boxes)), image[: len(boxes)])
    return Sample(255 * image, 0, ImageTruth.of(objects, (40, 40)))


def test_an_object_inside_a_pasted_one_keeps_its_label():
    cell, nucleus, other = (0, 0, 20, 20), (5, 5, 10, 10), (25, 25, 35, 35)
    results = [copy_paste(painted(), painted(cell, nucleus, other), np.random.default_rng(seed)) for seed in range(40)]
    labels = {tuple(result.target.labels.tolist()) for result in results}
    assert labels == {(), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)}
