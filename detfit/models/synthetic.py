"""Made-up batches, for trying a model without a dataset."""

from collections.abc import Sequence

import torch

from detfit.structures.batches import Batch, Instances, Sample
from detfit.structures.geometry import Resize


def synthetic_batch(object_counts: Sequence[int], resize: Resize, class_count: int, masks: bool) -> Batch:
    """Bright rectangles on noise, an image for each count. Image `i` is the same whatever the other counts are."""
    height, width = size = resize.whole.resized((3, 4))
    samples = []
    for position, count in enumerate(object_counts):
        generator = torch.Generator().manual_seed(position)
        image = torch.randint(0, 60, (3, height, width), dtype=torch.uint8, generator=generator)
        boxes, pixels = torch.zeros(count, 4), torch.zeros((count, height, width), dtype=torch.uint8)
        labels = (torch.arange(count) + position) % class_count
        for number in range(count):
            margins = (0.1 + 0.15 * torch.rand(4, generator=generator)).tolist()
            x1, x2 = int(width * (number + margins[0]) / count), int(width * (number + 1 - margins[1]) / count)
            y1, y2 = int(height * margins[2]), int(height * (1 - margins[3]))
            boxes[number] = torch.tensor([x1, y1, max(x2, x1 + 1), y2])
            pixels[number, y1:y2, x1:x2] = 1
            image[int(labels[number]) % 3, y1:y2, x1:x2] = 255
        samples.append(Sample(image, position, Instances(boxes, labels, pixels if masks else None), seed=position))
    return Batch.collate(samples, resize.padded([size]))
