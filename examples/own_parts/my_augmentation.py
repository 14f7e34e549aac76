"""An augmentation is a function of (image, target), as in torchvision."""

import torch


def cutout(image, target, share=0.1):
    """Grey out a square. detfit seeds torch's, NumPy's and Python's generators for each sample."""
    side = round(share * min(image.shape[1:]))
    top, left = (int(torch.randint(length - side + 1, ())) for length in image.shape[1:])
    image[:, top : top + side, left : left + side] = 128
    return image, target
