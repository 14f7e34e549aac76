"""A map-style dataset in torchvision's detection convention. This one is made on the fly."""

import torch
from torchvision.ops import masks_to_boxes


class Discs(torch.utils.data.Dataset):
    classes = ("red", "green", "blue")  # by label

    def __init__(self, length, seed, side=128):
        self.length, self.seed, self.side = length, seed, side

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        random = torch.Generator().manual_seed(self.seed * self.length + index)
        image = torch.randint(100, (3, self.side, self.side), dtype=torch.uint8, generator=random)
        labels = torch.randint(3, (index % 4,), generator=random)  # every fourth image is a negative
        masks = torch.zeros((len(labels), self.side, self.side), dtype=torch.bool)
        y, x = torch.meshgrid(*[torch.linspace(0, 1, self.side)] * 2, indexing="ij")
        for mask, label in zip(masks, labels, strict=True):
            across, down, size = torch.rand(3, generator=random)
            mask |= torch.hypot(x - across, y - down) < 0.1 + 0.1 * size
            image[label, mask] = 255
        # masks_to_boxes gives the last pixel, and a box ends after it.
        return image, {"boxes": masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1]), "labels": labels, "masks": masks}
